"""A buffer as pandas tables."""

import numpy as np
import pytest

import replaycli
from tests.support import make_rows, write_rows

ROWS = make_rows()


def test_episodes_are_indexed_as_episode_takes_them(tmp_path):
    with replaycli.open(write_rows(tmp_path / "a.h5", {name: values[2:] for name, values in ROWS.items()})) as buffer:
        table = buffer.episodes()
        assert (table["length"].tolist(), table["complete"].tolist()) == ([5, 12, 5, 9], [False, True, True, True])
        best = table["total_reward"].idxmax()
        assert buffer.episode(best)["rewards"].sum() == pytest.approx(table["total_reward"].max())


def test_rows_keep_their_values_dtypes_and_numbers(tmp_path):
    with replaycli.open(write_rows(tmp_path / "a.h5", ROWS)) as buffer:
        table = buffer.to_pandas()
        assert table.shape == (33, sum(field.size for field in buffer.fields.values()))
        np.testing.assert_array_equal(table["observations[2]"].to_numpy(), ROWS["observations"][:, 2], strict=True)
        last = buffer.to_pandas(-2, fields=["act", "terminals"])
        assert (list(last), list(last.index)) == (["actions[0]", "actions[1]", "terminals"], [31, 32])


def test_images_are_refused_unless_they_are_named(tmp_path):
    with replaycli.open(write_rows(tmp_path / "a.h5", ROWS | {"image": np.ones((33, 40, 40), np.uint8)})) as buffer:
        with pytest.raises(replaycli.UsageError, match=r"image \(1,600 values\).*fields="):
            buffer.to_pandas()
        assert buffer.to_pandas(0, 2, fields=["image"])["image[39][39]"].tolist() == [1, 1]


def test_no_rows(tmp_path):
    with replaycli.open(write_rows(tmp_path / "a.h5", {name: values[:0] for name, values in ROWS.items()})) as buffer:
        assert (len(buffer.episodes()["length"]), len(buffer.to_pandas()["rewards"])) == (0, 0)
