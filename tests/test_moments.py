"""Block-wise statistics against numpy's on the whole array."""

import numpy as np
import pytest

from replaycli.moments import Moments
from replaycli.schema import Field


def stats_of(values, blocks):
    moments = Moments(Field.of(values))
    for block in np.array_split(values, blocks):
        moments.add(block)
    return moments.result()


@pytest.mark.parametrize("blocks", [1, 7, 400])
@pytest.mark.parametrize("dtype", [np.float16, np.float64, np.uint8, bool])
def test_any_dtype_in_any_blocks(dtype, blocks):
    values = np.random.default_rng(0).integers(0, 200, (300, 2, 3)).astype(dtype)
    before, stats = values.copy(), stats_of(values, blocks)
    for name in ("min", "max", "mean", "std"):
        np.testing.assert_allclose(getattr(stats, name), getattr(before.astype(float), name)(axis=0), rtol=1e-12)
    np.testing.assert_array_equal(values, before)


@pytest.mark.parametrize("blocks", [1, 2, 4])
def test_values_that_are_not_finite_are_counted_apart(blocks):
    stats = stats_of(np.array([[np.nan, np.nan], [1, np.inf], [-np.inf, np.nan], [3, np.nan]]), blocks)
    assert (stats.count.tolist(), stats.non_finite.tolist()) == ([2, 0], [2, 4])
    np.testing.assert_array_equal(
        [stats.min, stats.max, stats.mean, stats.std], [[1, np.nan], [3, np.nan], [2, np.nan], [1, np.nan]]
    )


def test_a_large_mean_does_not_swamp_the_spread():
    assert stats_of(1e12 + np.tile([-1.0, 1.0], 500), 9).std == pytest.approx(1, rel=1e-4)


@pytest.mark.parametrize("value", [0.1, 1 / 3, 1.7e308])
def test_a_constant_has_no_spread_at_all(value):
    stats = stats_of(np.full(1000, value), 7)
    assert (stats.mean, stats.std) == (value, 0)


def test_a_sum_that_overflows_still_has_a_mean():
    assert stats_of(np.array([1.0e308, 1.5e308]), 1).mean == pytest.approx(1.25e308)


def test_long_blocks_with_a_remainder_and_a_gap_match_numpy():
    rows = np.random.default_rng(0).normal(5, 2, size=(5003, 3)).astype(np.float32)
    rows[[7, 5001], 1] = np.nan
    moments = Moments(Field.of(rows))
    moments.add(rows)
    found, exact = moments.result(), rows.astype(float)
    assert found.non_finite.tolist() == [0, 2, 0]
    for name in ("min", "max", "mean", "std"):
        np.testing.assert_allclose(getattr(found, name), getattr(np, f"nan{name}")(exact, axis=0), rtol=1e-12)
