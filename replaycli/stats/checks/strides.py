"""Tells a reset from an ordinary step by its size alone, for files whose next observations can't show it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from replaycli.schema import Array
from replaycli.seeds import random_stream
from replaycli.stats.checks.neighbours import ahead

FEWEST_STEPS = 4
# A quantile that the resets don't reach, even when episodes are short.
USUAL = 0.75
# A leap is this many times the usual step, and this many times each of the steps around it.
OVER_USUAL, OVER_NEARBY = 6, 3.5
NEARBY = (-2, -1, 1, 2)
# No heavy tail or collision explains a step of this many times both.
BEYOND_DOUBT = 25


@dataclass(frozen=True)
class Strides:
    """How far the state moves in a step. Distances are in units of each dimension's usual change."""

    weights: Array
    angles: Array
    """The dimensions that span one turn in radians, and so wrap around."""
    usual: float
    unrelated: float
    """The usual distance between any two rows."""

    @classmethod
    def fit(cls, states: Array, steps: Array) -> Strides | None:
        """From the pairs that `steps` marks. None if they are too few, or the state never moves."""
        finite = np.isfinite(states).all(axis=1)
        rows = np.flatnonzero(steps & finite & ahead(finite))
        if len(rows) < FEWEST_STEPS:
            return None
        span = np.ptp(states[finite], axis=0)
        angles = (span > 0.95 * 2 * np.pi) & (span < 1.0001 * 2 * np.pi)
        changes = _changes(states[rows], states[rows + 1], angles)
        weights = np.array([1 / _usual(change[change > 0]) if change.any() else 0.0 for change in changes.T])
        if not weights.any():
            return None
        distances = _lengths(changes * weights)
        # A fixed shuffle, so that a file is always judged the same way.
        others = random_stream(0, "validate").permutation(rows)
        unrelated = _lengths(_changes(states[rows], states[others], angles) * weights)
        return cls(weights, angles, _usual(distances[distances > 0]), float(np.median(unrelated)))

    @property
    def smooth(self) -> bool:
        """Whether neighbouring rows are clearly more alike than any others."""
        return self.usual < 0.75 * self.unrelated

    def distances(self, states: Array) -> Array:
        """From each row to the following one; 0 in the last row, and where a value is not finite."""
        return _lengths(self._scaled_changes(states))

    def leaps(self, states: Array, calm: Array) -> Array:
        """The pairs that are too far apart for one step. `calm` marks the pairs that are fit to compare with."""
        changes = self._scaled_changes(states)
        distances = _lengths(changes)
        leaps = distances > OVER_USUAL * self.usual
        if not leaps.any():
            return leaps
        nearby = np.maximum.reduce([ahead(distances * calm, offset) for offset in NEARBY])
        leaps &= (distances > OVER_NEARBY * nearby) & (sum(ahead(calm, offset) for offset in NEARBY) >= 2)
        rows = np.flatnonzero(leaps & (distances < BEYOND_DOUBT * np.maximum(nearby, self.usual)))
        # A collision changes the velocities and leaves the positions be. A reset changes both, and lands anywhere.
        before, after = np.maximum(rows - 1, 0), np.minimum(rows + 1, len(calm) - 1)
        beside = np.maximum(changes[before] * calm[before, None], changes[after] * calm[after, None])
        moved, moving = (changes[rows] > 1.5 * beside).sum(axis=1), (changes[rows] + beside > 0).sum(axis=1)
        leaps[rows] = (2 * moved > moving) & (distances[rows] > 0.15 * self.unrelated)
        return leaps

    def _scaled_changes(self, states: Array) -> Array:
        changes = np.zeros_like(states)
        changes[:-1] = _changes(states[:-1], states[1:], self.angles) * self.weights
        changes[~np.isfinite(changes)] = 0
        return changes


def _changes(before: Array, after: Array, angles: Array) -> Array:
    changes: Array = np.abs(after - before)
    changes[:, angles] = np.minimum(changes[:, angles], np.abs(2 * np.pi - changes[:, angles]))
    return changes


def _lengths(changes: Array) -> Array:
    return np.asarray(np.sqrt(np.einsum("ij,ij->i", changes, changes)))


def _usual(values: Array) -> float:
    return float(np.quantile(values, USUAL, method="lower"))
