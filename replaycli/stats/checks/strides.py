"""Tells a reset from an ordinary step by its size alone, for files whose next observations can't show it."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from replaycli.schema import Array
from replaycli.seeds import random_stream
from replaycli.stats.checks.neighbours import ahead

FEWEST_STEPS = 4
# A quantile that the resets don't reach, even when episodes are short.
USUAL = 0.75
# A leap is this many interquartile ranges above the usual step (7 sigma for a Gaussian), within these multiples of it.
SPREADS, LEAST_MULTIPLE, MOST_MULTIPLE = 7, 3, 6
# It is also this many times each of the steps around it.
OVER_NEARBY = 2.5
NEARBY = (-2, -1, 1, 2)
# Only a bounce explains a step of this many times both.
BEYOND_DOUBT = 25
# Too little to call one step a reset, but telling when it comes at most flags.
SUDDEN = 2.5
# A leap proves a reset only if it is this many times the longest ordinary step.
CLEAR_GAP = 2


@dataclass(frozen=True)
class Strides:
    """How far the state moves in a step. Distances are in units of each dimension's usual change."""

    weights: Array
    angles: Array
    """The dimensions that span one turn in radians, and so wrap around."""
    usual: float
    least_leap: float
    unrelated: float
    """The usual distance between any two rows."""
    longest: float = 0
    """The longest step that is no leap."""

    @classmethod
    def fit(cls, states: Array, steps: Array) -> Strides | None:
        """From the pairs that `steps` marks. None if they are too few, or the state never moves."""
        finite = np.asarray(np.isfinite(states).all(axis=1))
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
        usual, short = _usual(distances[distances > 0]), np.quantile(distances[distances > 0], 1 - USUAL)
        least_leap = np.clip(usual + SPREADS * (usual - short), LEAST_MULTIPLE * usual, MOST_MULTIPLE * usual)
        found = cls(weights, angles, usual, float(least_leap), float(np.median(unrelated)))
        return replace(found, longest=float(distances[~found.leaps(states, steps)[0][rows]].max(initial=usual)))

    @property
    def smooth(self) -> bool:
        """Whether neighbouring rows are clearly more alike than any others."""
        return self.usual < 0.75 * self.unrelated

    def distances(self, states: Array) -> Array:
        """From each row to the following one; 0 in the last row, and where a value is not finite."""
        return _lengths(self._scaled_changes(states))

    def leaps(self, states: Array, pairs: Array) -> tuple[Array, Array]:
        """Of the `pairs` that came one after the other, those too far apart for one step; and the certain resets."""
        changes = self._scaled_changes(states)
        distances = _lengths(changes)
        leaps = distances > self.least_leap
        if not leaps.any():
            return leaps, leaps
        nearby = np.maximum.reduce([ahead(distances * pairs, offset) for offset in NEARBY])
        leaps &= (distances > OVER_NEARBY * nearby) & (sum(ahead(pairs, offset) for offset in NEARBY) >= 2)
        rows = np.flatnonzero(leaps[:-1])
        # A collision changes the velocities and leaves the positions be. A reset changes both, and lands anywhere.
        beside = np.maximum(*(changes[other] * pairs[other, None] for other in (rows - 1, rows + 1)))
        moved = (changes[rows] > np.maximum(1.5 * beside, 1)).sum(axis=1)
        widely = (2 * moved > (changes[rows] + beside > 0).sum(axis=1)) & (distances[rows] > 0.15 * self.unrelated)
        before, after = states[rows], states[rows + 1]
        rebounds = (before * after <= 0) & (np.abs(after) <= 1.1 * np.abs(before))
        bounce = (rebounds | (changes[rows] < self.least_leap)).all(axis=1)
        leaps[rows] = widely | (~bounce & (distances[rows] > BEYOND_DOUBT * np.maximum(nearby[rows], self.usual)))
        certain = np.zeros_like(leaps)
        certain[rows] = widely & (distances[rows] > CLEAR_GAP * self.longest)
        return leaps, certain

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
