"""The sum tree against plain arrays."""

import itertools
import math

import numpy as np
import pytest

from replaycli.sampling.sum_tree import SumTree
from tests.sampling.reference import assert_frequencies


@pytest.mark.parametrize("size", [1, 3, 1025, 16_385, 300_001])
def test_frequencies_at_any_depth(size):
    rng, masses = np.random.default_rng(size), np.zeros(size)
    slots = np.unique([0, size - 1, *rng.integers(size, size=20)])
    masses[slots] = rng.uniform(0.5, 3, len(slots))
    built, filled = SumTree(masses), SumTree(np.zeros(size))
    filled.set(slots, masses[slots])
    for tree in (built, filled):
        assert_frequencies(tree.draw(rng, 40_000, replace=True), masses)


@pytest.mark.parametrize("peak", [3, 200, 20_000])
def test_frequencies_from_whichever_level_a_draw_starts_at(peak):
    rng = np.random.default_rng(peak)
    masses = np.tile([0.0, 1, 2, 3, 1], 16_000) * np.repeat([1, 2], 40_000)
    tree = SumTree(np.ones(len(masses)))
    tree.draw(rng, 1, replace=True)
    masses[rng.integers(len(masses), size=40)] = peak
    tree.set(np.arange(len(masses)), masses)
    drawn = np.concatenate([tree.draw(rng, 1000, replace=True) for _ in range(200)])
    for bins in (np.arange(len(masses)) // 5000, np.unique(masses, return_inverse=True)[1]):
        assert_frequencies(bins[drawn], np.bincount(bins, masses))


@pytest.mark.sweep(1)
@pytest.mark.parametrize("turns", [100, 1000])
def test_many_updates_leave_no_drift(turns):
    rng, masses = np.random.default_rng(0), np.zeros(20_000)
    tree = SumTree(masses)
    for turn in range(turns):
        slots = rng.integers(len(masses), size=2048)
        masses[slots] = 10 ** rng.uniform(-30, 30, 2048) * (rng.random(2048) < 0.8)
        tree.set(slots, masses[slots])
        if turn % 7 == 0:
            assert (tree.count, tree.smallest) == (np.count_nonzero(masses), masses[masses > 0].min())
            assert tree.total == pytest.approx(math.fsum(masses), rel=1e-12)
    masses[:] = 0
    masses[[5, 19_999]] = 1e-40, 3e-40
    tree.set(np.arange(len(masses)), masses)
    assert tree.total == masses.sum()
    assert_frequencies(tree.draw(rng, 5000, replace=True), masses)


@pytest.mark.sweep(1)
@pytest.mark.parametrize("tiny_slots", [0, 2000])
def test_without_replacement_is_one_draw_after_another(tiny_slots):
    rng, masses = np.random.default_rng(0), np.array([1.0, 2, 5])
    tree = SumTree(np.append(masses, np.full(tiny_slots, 1e-20)))
    pairs = np.array([tree.draw(rng, 2, replace=False) for _ in range(4000)])
    chances = [(a != b) * masses[a] * masses[b] / (8 - masses[a]) for a, b in itertools.product(range(3), repeat=2)]
    assert_frequencies(pairs @ [3, 1], chances)
    assert len(set(tree.draw(rng, min(50, tree.count), replace=False))) == min(50, tree.count)
    assert (tree.total, tree.count) == (8, 3 + tiny_slots)
