"""normalize: its stored statistics, constant dimensions, and overflow."""

import numpy as np
import pytest

import replaycli
from replaycli import InputError
from tests.edits.support import edit, edit_in_full, follow, read
from tests.faults import taken
from tests.support import assert_same_rows

pytestmark = pytest.mark.usefixtures("rows")


def test_normalize_stores_and_lends_its_statistics(rows):
    states = rows["observations"].astype(float)
    mean, std = states.mean(axis=0), states.std(axis=0)
    own = replaycli.normalize("a.h5").path
    np.testing.assert_allclose(read(own)["next_observations"], (rows["next_observations"] - mean) / std, atol=1e-5)
    with replaycli.open(replaycli.normalize(own).path) as twice:
        np.testing.assert_allclose(twice.metadata.values["normalization/observations/mean"], mean, atol=1e-5)
    for lender in ("a.h5", own):
        assert_same_rows(edit("normalize", taken(rows, slice(7)), stats_from=lender), taken(read(own), slice(7)))


@pytest.mark.sweep(2)
@pytest.mark.parametrize(
    ("command", "options", "lost"),
    [
        ("set", {"assignments": "rewards = rewards - 1"}, "rewards"),
        ("set", {"assignments": "next_memory = next_memory * 2"}, "memory"),
        ("set", {"drop": "memory"}, "memory"),
        ("noise", {"fields": "rewards", "uniform": 9, "mode": "replace"}, "rewards"),
        ("noise", {"fields": "rewards", "std": 0.1}, None),
        ("set", {"assignments": ["rewards = float16(rewards)", "x = memory * 2"]}, None),
    ],
)
def test_statistics_stay_only_while_they_are_true(command, options, lost):
    _, stored, _ = edit_in_full("normalize", output="n.h5", fields=["rewards", "memory"])
    _, values, said = edit_in_full(command, "n.h5", **options)
    places = {key: key.replace(f"normalization/{lost}/", f"former_scales/{lost}/") for key in stored}
    assert set(values) == set(places.values())
    assert all(np.array_equal(values[place], stored[key]) for key, place in places.items())
    assert bool(said.warnings) == (lost is not None and "drop" not in options)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_a_spread_within_rounding_counts_as_none(rows, dtype):
    steps = (np.arange(100) % 2)[:, None] * np.finfo(dtype).eps * np.array([1, 3, 8])
    rows["observations"] = rows["next_observations"] = (1 + steps).astype(dtype)
    std = edit_in_full("normalize", rows)[1]["normalization/observations/std"]
    assert std[0] == std[1] == 1 and std[2] == pytest.approx(4 * np.finfo(dtype).eps, rel=0.2, abs=0)


def test_normalize_never_overflows_in_silence(rows):
    rows["observations"] = (rows["observations"] / 1000).astype(np.float16)
    rows["next_observations"] = rows["observations"].copy()
    rows["next_observations"][40] = 1000
    with pytest.raises(InputError, match="in row 40, which its float16 can't hold") as refusal:
        edit_in_full("normalize", rows)
    follow(str(refusal.value), "given.h5", "wide.h5")
    made, _, said = edit_in_full("normalize", "wide.h5")
    assert np.isfinite(made["next_observations"]).all()
    assert "10,000 standard deviations from the mean in 1 row" in said.warnings[0]
    with pytest.raises(InputError, match="spread of rewards overflows"):
        edit_in_full("normalize", rows | {"rewards": rows["rewards"] * 1e200}, fields="rewards")
