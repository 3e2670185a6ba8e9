from pathlib import Path

import numpy as np
import pytest

import replaycli
from replaycli import InputError, Reporter, StrictError
from replaycli.store import buffer as buffer_module
from replaycli.store.metadata import Metadata
from tests.support import assert_same_rows, make_rows, write_rows


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(buffer_module, "MOST_BLOCK_ROWS", 8)


def merged(*inputs, **options):
    paths = [write_rows(f"{number}.h5", rows, force=True) for number, rows in enumerate(inputs)]
    with replaycli.open(replaycli.merge(paths, "out.h5", force=True, **options).path) as buffer:
        return buffer.read()


def test_merging_in_steps_is_as_merging_at_once():
    a, b, c = (make_rows(seed=seed) for seed in range(3))
    whole = merged(a, b, c, reporter=Reporter(strict=True))
    assert np.unique(whole["episode_ids"]).tolist() == [0, 1, 2, 3, 5, 6, 7, 8, 10, 11, 12, 13]
    assert np.array_equal(whole["source_ids"], np.repeat([0, 1, 2], 33))
    assert np.array_equal(whole["actions"], np.concatenate([one["actions"] for one in (a, b, c)]))
    assert_same_rows(merged(merged(a, b), c), whole)
    assert_same_rows(merged(a, merged(b, c)), whole)


@pytest.mark.parametrize("seed", range(3))
def test_a_ratio_is_exact_and_cuts_only_each_input_s_last_episode(seed):
    mix = merged(make_rows([10] * 9), make_rows([10] * 9, seed=1), ratio=[0.75, 0.25], size=61, seed=seed)
    assert np.unique(mix["episode_ids"], return_counts=True)[1].tolist() == [10, 10, 10, 10, 6, 10, 5]
    assert np.bincount(mix["source_ids"]).tolist() == [46, 15]
    with pytest.raises(InputError, match="has 33"):
        merged(make_rows(), ratio=[1], size=34)


def test_types_widen_and_absent_fields_are_filled():
    a = make_rows() | {"n": np.full(33, 2**40), "priorities": np.arange(33.0), "next_known": np.zeros(33, bool)}
    both = merged(a, make_rows(seed=1) | {"n": np.full(33, 0.5, np.float32)})
    assert both["n"].tolist() == [2**40] * 33 + [0.5] * 33
    assert (both["priorities"][33:] == 32).all()
    assert both["next_known"].tolist() == [False] * 33 + [True] * 33


@pytest.mark.parametrize("other", [{}, {"n": np.zeros((33, 1))}, {"n": np.zeros(33)}])
def test_unlike_fields_give_a_table(other):
    inputs = make_rows() | {"n": np.full(33, 2**60 + 1)}, make_rows(seed=1) | other
    with pytest.raises(InputError, match=r"(?s)n +int64 +0.h5.*1.h5.*Pass --common-fields"):
        merged(*inputs)
    assert "n" not in merged(*inputs, common_fields=True)


def test_overlapping_checkpoints_get_a_warning():
    rows = make_rows()
    later = {name: values[7:] for name, values in rows.items()}
    earlier = {name: values[:24] for name, values in rows.items()}
    with pytest.raises(StrictError, match=r"1\.h5 repeats 2 episodes of 0\.h5"):
        merged(earlier, later, reporter=Reporter(strict=True))
    assert not Path("out.h5").exists()


def test_metadata_is_kept():
    for number in (0, 1):
        values, attributes = {"env": "maze", "gamma": number}, {"rewards": {"unit": "m", "by": number}}
        metadata = Metadata(({"command": f"step{number}"},), {}, "rewards > 0", values, attributes)
        write_rows(f"{number}.h5", make_rows(seed=number), metadata=metadata)
    with replaycli.open(replaycli.merge(["0.h5", "1.h5"], "out.h5").path) as buffer:
        assert buffer.metadata.values == {"env": "maze", "inputs/0/gamma": 0, "inputs/1/gamma": 1}
        assert buffer.metadata.attributes == {"rewards": {"unit": "m", "by": 0, "by.1": 1}}
        assert [step["command"] for step in buffer.metadata.history] == ["step0", "step1", "merge"]
        assert buffer.partition_rule == "rewards > 0"
