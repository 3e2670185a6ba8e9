"""noise: what it touches, linked draws, the corrupted flag, and the limits of each dtype."""

import numpy as np
import pytest

from tests.edits.support import LENGTHS, edit, edit_in_full
from tests.support import assert_same_rows, make_rows

pytestmark = pytest.mark.usefixtures("rows")


@pytest.mark.usefixtures("large_blocks")
def test_noise_touches_only_the_observations():
    rows = make_rows([70_000])
    noised = edit("noise", rows, std=0.5, mean=2, seed=0)
    added = noised["observations"] - rows["observations"]
    assert (added.mean(), added.std()) == pytest.approx((2, 0.5), abs=4 * 0.5 / np.sqrt(added.size))
    assert len(np.unique(added, axis=0)) == len(added)
    assert_same_rows(noised | {"observations": rows["observations"]}, rows)


@pytest.mark.parametrize("rate", [None, 0.3])
def test_linked_noise_chains_and_keeps_placeholders(rows, rate):
    rows["next_known"] = ~rows["timeouts"]
    rows["next_observations"][rows["timeouts"]] = rows["observations"][rows["timeouts"]]
    noised = edit("noise", rows, std=1, linked=True, relative=True, rate=rate, seed=0)
    now, after, inside = noised["observations"], noised["next_observations"], np.diff(rows["episode_ids"]) == 0
    assert np.array_equal(after[:-1][inside], now[1:][inside])
    assert np.array_equal(after[rows["timeouts"]], now[rows["timeouts"]])
    changed = ((now != rows["observations"]) | (after != rows["next_observations"])).any(axis=1)
    assert np.array_equal(changed, noised.get("corrupted", np.ones(100, bool)))


def test_corruption_replaces_and_clips(rows):
    noised = edit("noise", uniform=30, fields="rewards", mode="replace", rate=0.3, clip=(-20, np.inf), seed=0)
    assert np.array_equal(noised["corrupted"], noised["rewards"] != rows["rewards"])
    assert noised["corrupted"].sum() == 30
    assert noised["rewards"].min() == -20
    assert 10 < noised["rewards"].max() <= 30


def test_only_rows_that_change_are_marked_as_corrupted(rows):
    rows |= {"pixels": np.full((100, 2), 9, np.uint8), "gap": np.full(100, np.nan)}
    for name in "pixels", "gap":
        made, _, said = edit_in_full("noise", rows, fields=name, std=0.05, rate=0.5, seed=0)
        assert not made["corrupted"].any() and f"changes no value of {name}" in said.warnings[0]
    made, _, said = edit_in_full("noise", rows, fields="pixels", std=0.4, rate=0.5, seed=0)
    assert np.array_equal(made["corrupted"], (made["pixels"] != 9).any(axis=1))
    assert 0 < made["corrupted"].sum() < 50 and not said.warnings
    assert not edit_in_full("noise", std=0)[2].warnings and not edit_in_full("noise", std=1, rate=0)[2].warnings


@pytest.mark.sweep(2)
@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.int64, np.uint64])
@pytest.mark.parametrize("shift", [2.6, -2.6, 1e30])
def test_integers_round_and_saturate(rows, dtype, shift):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    values = [low, low + 5, high - 5, high] * 25
    noised = edit("noise", rows | {"n": np.array(values, dtype)}, std=0, mean=shift, fields="n")["n"]
    assert noised.dtype == dtype
    assert noised.tolist() == [min(max(value + round(shift), low), high) for value in values]


@pytest.mark.sweep(3)
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.uint8, np.int64])
def test_noise_stops_at_the_limits_and_says_so(rows, dtype):
    floats = np.dtype(dtype).kind == "f"
    most = (np.finfo if floats else np.iinfo)(dtype).max
    rows["x"] = np.array([most] * 7 + [0] * 93, dtype)
    made, _, said = edit_in_full("noise", rows, fields="x", std=0, mean=float(most) / 2)
    assert (made["x"][:7] == most).all()
    assert any("7 values of x would overflow" in text for text in (said.warnings if floats else said.notes))


@pytest.mark.parametrize(("shift", "linked"), [(0, True), (1e-3, False)])
def test_linked_noise_follows_a_state_into_the_next_episode_despite_rounding(rows, shift, linked):
    states = np.random.default_rng(0).normal(size=(101, 3))
    rows["observations"], rows["next_observations"] = states[:-1], states[1:].astype(np.float32) + np.float64(shift)
    noised = edit("noise", rows, std=1, linked=True, seed=0)
    now, after = (noised[name] - rows[name] for name in ("observations", "next_observations"))
    ends = np.cumsum(LENGTHS)[:-1] - 1
    assert np.allclose(after[ends], now[ends + 1]) == linked
