"""Where the environment was reset, by the states alone, and how a sample's flags lie against those resets.

A recorded next observation shows a reset as a break: it differs from the following row's observation. Without one, a
reset shows only as a jump: a step that is far longer than those around it.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from replaycli.episodes.succession import ended
from replaycli.schema import END_FLAGS, Array
from replaycli.seeds import random_stream
from replaycli.validation.features import RowFeatures, ahead

# What happens by chance less often than this is taken for proved.
CHANCE = 1e-4
FEWEST_MOVES = 20
NEARLY_ALL, RARELY = 0.8, 0.2
FEWEST_STEPS = 4
# A quantile that the resets don't reach, even when episodes are short.
USUAL_STEP_QUANTILE = 0.75
# A jump is this many interquartile ranges above the usual step (7 sigma for a Gaussian), within these multiples of it.
SPREADS, LEAST_MULTIPLE, MOST_MULTIPLE = 7, 3, 6
# It is also this many times each of the steps around it.
OVER_NEARBY = 2.5
NEARBY = (-2, -1, 1, 2)
# Only a bounce explains a step of this many times both the usual step and those around it.
CERTAIN_JUMP_RATIO = 25
# A multiple of the usual step that is too little for one reset, but telling when it comes at most flags.
SUDDEN = 2.5
# A jump proves a reset only if it is this many times the longest ordinary step.
CLEAR_GAP = 2


class ResetPattern:
    """What holds as a rule at the ends in a sample. `Baseline` describes the public attributes.

    `pairs` marks the rows that the following row came after. `flags` are by name, with any inversion undone.
    """

    def __init__(self, sample: RowFeatures, pairs: Array, flags: dict[str, Array], *, few_states: bool) -> None:
        self._sample, self._pairs, self._flags = sample, pairs, flags
        self._flagged = flagged = ended(flags)
        unflagged = pairs & ~flagged
        self.scale = StepScale.fit(sample.states, unflagged)
        tested = unflagged & sample.known
        self.chained = bool(tested.any() and sample.chains[tested].mean() >= 0.5)
        breaks = tested & ~sample.chains
        # Inside a run of flags, nothing is expected to reset.
        self._ends = flagged & pairs & sample.known & ~ahead(flagged)
        # An end with no neighbour to compare with, as subsampling leaves, at least has a next observation of its own.
        own = (flagged & sample.known & ~sample.chains & ~sample.blank)[:-1].sum()
        chaining = (self._ends & sample.chains).sum()
        # Lost lives and new goals are flagged more often than resets come.
        self.recorded = self.chained and bool(breaks.sum() + own > 0.25 * chaining or own > 2 + 0.05 * chaining)
        in_a_row = (breaks & ahead(breaks)).sum()
        self.gapped = self.chained and bool(in_a_row >= 5 and 0.03 * breaks.sum() <= in_a_row)
        self._inside = unflagged & ~ahead(flagged) & ~ahead(flagged, -1)
        self._sizes = _relative_steps(sample, self._inside, self.scale, few_states=few_states)
        self.unproved: set[str] = set()
        self.reset_reward = self._reset_reward()
        self.reset_rows = tuple(name for name in END_FLAGS if self._has_reset_rows(name))
        # Without its reset rows, such a file breaks off at every end.
        self.recorded |= bool(self.reset_rows and not self.unproved and self.chained and sample.known.all())
        self.shift, self.shift_proved = (0, False) if self.gapped else self._shift()
        # After early flags come rows that lead to a start. If they share one reward, they may be reset rows instead.
        if self.shift < 0 and not self.recorded and len(np.unique(sample.rewards[self._after(flagged)])) == 1:
            self.unproved.add("shifted_flags")
        self.borrows_next = self._last_next_is_reset_state()
        self.visible_ends = self._sudden_share(flagged & pairs) >= 0.75

    def _sudden_share(self, rows: Array) -> float:
        return float((self._sizes[rows] > SUDDEN).mean()) if self._sizes is not None and rows.any() else 0.0

    def _after(self, flag: Array) -> Array:
        """The rows after those ends at which no break in the states is seen."""
        return ahead(flag & self._pairs & (self._sample.chains | ~self._sample.known), -1)

    def _look_like_reset_rows(self, rows: Array) -> bool:
        """Whether nearly all of these rows have the reward of a reset, and end nothing."""
        idle = (self._sample.rewards == self.reset_reward) & ~self._flagged
        return bool(rows.any() and idle[rows].mean() >= NEARLY_ALL)

    def _reset_reward(self) -> float:
        """Zero, unless rewards were shifted: then the rows after ends share a value that other rows seldom have."""
        rewards, rows = self._sample.rewards, self._after(self._flagged)
        values, counts = np.unique(rewards[rows], return_counts=True)
        usual = values[counts.argmax()] if rows.any() else 0.0
        return float(usual) if self._is_unusual(usual, rows) and counts.max(initial=0) > 1 else 0.0

    def _is_unusual(self, reward: float, rows: Array) -> bool:
        has_it = self._sample.rewards == reward
        return bool(((has_it[~rows].sum() + 1) / ((~rows).sum() + 1)) ** int(has_it[rows].sum()) < CHANCE)

    def _has_reset_rows(self, name: str) -> bool:
        """Whether each such end is followed by a row in which the environment only resets."""
        sample, rows = self._sample, self._after(self._flags[name])
        # Were the flag early instead, the states would break off after this row.
        if not rows.any() or (rows & self._pairs & sample.known & ~sample.chains).mean() > RARELY * rows.mean():
            return False
        idle, known = self._look_like_reset_rows(rows), bool(sample.known[ahead(rows)].all())
        # One kind of end may be too rare to tell by itself.
        alike = self._after(self._flagged) if self._look_like_reset_rows(self._after(self._flagged)) else rows
        unusual = idle and self._is_unusual(self.reset_reward, alike)
        if self._sizes is None:
            # Some tasks never pay for their first step.
            likely, proved = unusual, known and sample.rewards[0] != self.reset_reward
        else:
            here, before = (np.minimum(self._sizes[mask], 50).sum() for mask in (alike & self._pairs, ahead(alike)))
            jumps = self._sudden_share(alike & self._pairs) >= 0.5 and here > before
            # With stored next observations that lead through the flag, any reward may have been shaped.
            likely = (jumps and (idle or (known and not self.recorded))) or (unusual and here >= before)
            # Any reward but zero may be that of a goal or a crash, after an early flag.
            proved = jumps and idle and (known or (unusual and not self.reset_reward))
        self.unproved |= {"reset_rows"} if likely and not proved else set()
        return likely

    def _shift(self) -> tuple[int, bool]:
        """How many rows after the resets the flags lie as a rule, and whether enough of each kind do to prove it."""
        sample, pairs, flagged, terminals = self._sample, self._pairs, self._flagged, self._flags["terminals"]
        if self.recorded:
            sudden = pairs & sample.known & ~sample.chains
        else:
            sudden = pairs & (self._sizes is not None and self._sizes > SUDDEN)
        alone = pairs & flagged & ~ahead(terminals) & ~ahead(terminals, -1)
        # `convert` gives a timeout to a reset that has no flag, which leaves the misplaced flag beside it.
        alone &= ~(sudden & (ahead(flagged) | ahead(flagged, -1)))
        if alone.sum() < 2:
            return 0, False
        unflagged_ends = ~sample.same_episode & ~sample.adjacent & ~flagged
        resets = {by: ahead(sudden, -by) | (sample.linked & ahead(unflagged_ends, -by)) for by in (0, -1, 1)}

        def rule_of(rows: Array) -> int:
            shares = {by: found[rows].mean() for by, found in resets.items()}
            best = max(shares, key=lambda by: shares[by])
            return best if shares[best] >= 0.5 and shares[best] > 3 * max(shares[0], shares[-best]) else 0

        shift = rule_of(alone)
        kinds = [alone & flag for flag in self._flags.values() if (alone & flag).any()]
        return shift, bool(resets[shift][alone].sum() >= 3) and {*map(rule_of, kinds)} == {shift}

    def _last_next_is_reset_state(self) -> bool:
        """Whether an episode's last next observation is really the next episode's first.

        Flags on one continuous path chain too, but the state takes an ordinary step there.
        """
        if not self.chained or self.recorded or self.shift or self.reset_rows or not self._ends.any():
            return False
        if self._sizes is None:
            self.unproved |= {"borrowed_next"} if self._look_like_reset_rows(self._after(self._flagged)) else set()
            return True
        ends = self._ends
        sizes, before = self._sizes[ends], ahead(self._sizes, -1)[ends]
        # By chance, a quarter of the steps are above the usual size.
        larger = (sizes > np.maximum(1, 1.5 * before)).sum()
        if larger > max(0.5 * len(sizes), 0.25 * len(sizes) + 2 * np.sqrt(len(sizes))):
            return True
        # Among few states, most resets can pass for a move.
        sudden = self._sudden_share(ends)
        return sudden >= 0.5 or bool(sudden * len(sizes) >= 5 and sudden > RARELY + self._sudden_share(self._inside))


def _relative_steps(sample: RowFeatures, ordinary: Array, scale: StepScale | None, *, few_states: bool) -> Array | None:
    """Each step as a multiple of the usual one, or None if that would say nothing of resets.

    Among a few discrete states distance means little, so a move counts as large if no `ordinary` step makes it.
    """
    if few_states and ordinary.sum() >= FEWEST_MOVES:
        changes = np.hstack([np.round(ahead(sample.states) - sample.states, 3), sample.texts, ahead(sample.texts)])
        moves = np.unique(changes, axis=0, return_inverse=True)[1].reshape(-1)
        seen = np.bincount(moves[ordinary], minlength=moves.max() + 1)
        if (seen == 1).sum() < 0.1 * ordinary.sum():
            return np.where(seen[moves] > 0, 1.0, 2 * SUDDEN)
    return scale.distances(sample.states) / scale.usual if scale is not None and scale.smooth else None


def is_inverted(sample: RowFeatures, name: str, pairs: Array, *, noised: bool, few_states: bool) -> tuple[bool, bool]:
    """Whether a flag seems to be set where episodes go on, and whether that is proved."""
    flag: Array = getattr(sample, name)
    marked, clear = flag & pairs, ~flag & pairs
    if marked.sum() < 4 or not np.ptp(sample.identities, axis=0).any():
        return False, False
    chained = not noised and bool(sample.chains[marked].mean() > (0.9 if few_states else 0.5))
    ends = clear if clear.any() else pairs & sample.timeouts & (name == "terminals")
    breaks = sample.known & ~sample.chains
    if chained and ends.any() and breaks[ends].mean() > 0.5:
        return True, True
    # An agent that sits at its goal also sets most flags, but leaves long stretches without any.
    if flag[~sample.blank].mean() <= 0.5 or (clear & ahead(clear)).sum() > 0.5 * clear.sum():
        return False, False
    if (scale := StepScale.fit(sample.states, marked)) is None:
        return chained, False
    sizes = scale.distances(sample.states)
    if ends.any() and sizes[ends].mean() < NEARLY_ALL * sizes[marked].mean():
        return False, False
    if not scale.smooth:
        # With no next observations, only the share of flags is left to go by.
        return chained or (not sample.known[marked].any() and NEARLY_ALL < flag.mean() < 1), False
    return True, bool((sizes[ends] > scale.usual).mean() > 0.5 if ends.any() else chained and breaks[pairs].any())


@dataclass(frozen=True)
class StepScale:
    """How far the state moves in a step. Distances are in units of each dimension's usual change."""

    weights: Array
    angles: Array
    """The dimensions that span one turn in radians, and so wrap around."""
    usual: float
    least_jump: float
    unrelated: float
    """The usual distance between any two rows."""
    longest: float = 0
    """The longest step that is no jump."""

    @classmethod
    def fit(cls, states: Array, steps: Array) -> StepScale | None:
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
        distances = _norms(changes * weights)
        # A fixed shuffle, so that a file is always judged the same way.
        others = random_stream(0, "validate").permutation(rows)
        unrelated = _norms(_changes(states[rows], states[others], angles) * weights)
        usual, short = _usual(distances[distances > 0]), np.quantile(distances[distances > 0], 1 - USUAL_STEP_QUANTILE)
        least_jump = np.clip(usual + SPREADS * (usual - short), LEAST_MULTIPLE * usual, MOST_MULTIPLE * usual)
        found = cls(weights, angles, usual, float(least_jump), float(np.median(unrelated)))
        return replace(found, longest=float(distances[~found.jumps(states, steps)[0][rows]].max(initial=usual)))

    @property
    def smooth(self) -> bool:
        """Whether neighbouring rows are clearly more alike than any others."""
        return self.usual < 0.75 * self.unrelated

    def distances(self, states: Array) -> Array:
        """From each row to the following one; 0 in the last row, and where a value is not finite."""
        return _norms(self._scaled_changes(states))

    def jumps(self, states: Array, pairs: Array) -> tuple[Array, Array]:
        """Two (N,) masks: the rows that are too far from the following one for a step, and the certain resets."""
        changes = self._scaled_changes(states)
        distances = _norms(changes)
        jumps = distances > self.least_jump
        if not jumps.any():
            return jumps, jumps
        nearby = np.maximum.reduce([ahead(distances * pairs, offset) for offset in NEARBY])
        jumps &= (distances > OVER_NEARBY * nearby) & (sum(ahead(pairs, offset) for offset in NEARBY) >= 2)
        rows = np.flatnonzero(jumps[:-1])
        # A collision changes the velocities and leaves the positions be. A reset changes both, and lands anywhere.
        around = np.maximum(*(changes[other] * pairs[other, None] for other in (rows - 1, rows + 1)))
        moved = (changes[rows] > np.maximum(1.5 * around, 1)).sum(axis=1)
        widely = (2 * moved > (changes[rows] + around > 0).sum(axis=1)) & (distances[rows] > 0.15 * self.unrelated)
        before, after = states[rows], states[rows + 1]
        rebounds = (before * after <= 0) & (np.abs(after) <= 1.1 * np.abs(before))
        bounce = (rebounds | (changes[rows] < self.least_jump)).all(axis=1)
        jumps[rows] = widely | (~bounce & (distances[rows] > CERTAIN_JUMP_RATIO * np.maximum(nearby[rows], self.usual)))
        certain = np.zeros_like(jumps)
        certain[rows] = widely & (distances[rows] > CLEAR_GAP * self.longest)
        return jumps, certain

    def _scaled_changes(self, states: Array) -> Array:
        changes = np.zeros_like(states)
        changes[:-1] = _changes(states[:-1], states[1:], self.angles) * self.weights
        changes[~np.isfinite(changes)] = 0
        return changes


def _changes(before: Array, after: Array, angles: Array) -> Array:
    changes: Array = np.abs(after - before)
    changes[:, angles] = np.minimum(changes[:, angles], np.abs(2 * np.pi - changes[:, angles]))
    return changes


def _norms(changes: Array) -> Array:
    return np.asarray(np.sqrt(np.einsum("ij,ij->i", changes, changes)))


def _usual(values: Array) -> float:
    return float(np.quantile(values, USUAL_STEP_QUANTILE, method="lower"))
