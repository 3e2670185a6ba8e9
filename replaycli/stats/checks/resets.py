"""Where a sample's resets lie beside its flags, and so what is wrong with the flags as a rule."""

from __future__ import annotations

import numpy as np

from replaycli.schema import Array
from replaycli.stats.checks.neighbours import Neighbours, ahead
from replaycli.stats.checks.strides import SUDDEN, Strides

FLAGS = ("terminals", "timeouts")
# What happens by chance less often than this is taken for proved.
CHANCE = 1e-4
FEWEST_MOVES = 20


class Resets:
    """`pairs` marks the rows that the following row came after. `flags` are by name, the right way up."""

    def __init__(self, near: Neighbours, pairs: Array, flags: dict[str, Array], *, recurring: bool) -> None:
        self._near, self._pairs, self._flags = near, pairs, flags
        self._flagged = flagged = flags["terminals"] | flags["timeouts"]
        calm = pairs & ~flagged
        self.strides = Strides.fit(near.states, calm)
        tested = calm & near.known
        self.chained = bool(tested.any() and near.chains[tested].mean() >= 0.5)
        breaks = tested & ~near.chains
        # Inside a run of flags, nothing is expected to reset.
        self._ends = flagged & pairs & near.known & ~ahead(flagged)
        # An end with no neighbour to compare with, as subsampling leaves, at least has a next observation of its own.
        own, chaining = (flagged & near.known & ~near.chains & ~near.blank)[:-1].sum(), (self._ends & near.chains).sum()
        # Lost lives and new goals are flagged more often than resets come.
        self.recorded = self.chained and bool(breaks.sum() + own > 0.25 * chaining or own > 2 + 0.05 * chaining)
        lone = (breaks & ahead(breaks)).sum()
        self.gapped = self.chained and bool(lone >= 5 and 0.03 * breaks.sum() <= lone)
        self._inside = calm & ~ahead(flagged) & ~ahead(flagged, -1)
        self._sizes = step_sizes(near, self._inside, self.strides, recurring=recurring)
        self.doubted: set[str] = set()
        """The checks for which the sample shows a likely fault, and no proof."""
        self.reset_rows = tuple(name for name in FLAGS if self._has_reset_rows(name))
        self.shift, self.shift_proved = (0, False) if self.gapped else self._shift()
        self.borrowing = self._is_borrowing()
        self.plain = self._sudden_share(flagged & pairs) >= 0.75

    def _sudden_share(self, rows: Array) -> float:
        return float((self._sizes[rows] > SUDDEN).mean()) if self._sizes is not None and rows.any() else 0.0

    def _after(self, flag: Array) -> Array:
        """The rows after those ends at which no break in the states is seen."""
        return ahead(flag & self._pairs & (self._near.chains | ~self._near.known), -1)

    def _are_idle(self, rows: Array) -> bool:
        return bool(rows.any() and self._near.unrewarded[rows].all() and not self._flagged[rows].any())

    def _has_reset_rows(self, name: str) -> bool:
        """Whether each such end is followed by a row with no reward, in which the environment only resets."""
        near, rows = self._near, self._after(self._flags[name])
        ends = ahead(rows)
        # Were the flag early instead, the states would break off after this row.
        if not self._are_idle(rows) or (rows & self._pairs & near.known & ~near.chains).any():
            return False
        # One kind of end may be too rare to tell by itself.
        alike = self._after(self._flagged) if self._are_idle(self._after(self._flagged)) else rows
        unusual = (near.unrewarded[~alike].sum() + 1) / ((~alike).sum() + 1)
        unusual = bool(unusual ** int(alike.sum()) < CHANCE)
        known = bool(near.known[ends].all())
        if self._sizes is None:
            # Some tasks never pay for their first step.
            likely, proved = unusual, known and not near.unrewarded[0]
        else:
            here, before = (np.minimum(self._sizes[mask], 50).sum() for mask in (alike & self._pairs, ahead(alike)))
            leaps = self._sudden_share(alike & self._pairs) >= 0.5 and here > before
            likely, proved = leaps or (unusual and here >= before), leaps and (known or unusual)
        self.doubted |= {"reset_rows"} if likely and not proved else set()
        return likely

    def _shift(self) -> tuple[int, bool]:
        """How many rows after the resets the flags lie as a rule, and whether enough of each kind do to prove it."""
        near, pairs, flagged, terminals = self._near, self._pairs, self._flagged, self._flags["terminals"]
        if self.recorded:
            sudden = pairs & near.known & ~near.chains
        else:
            sudden = pairs & (self._sizes is not None and self._sizes > SUDDEN)
        alone = pairs & flagged & ~ahead(terminals) & ~ahead(terminals, -1)
        # `convert` gives a timeout to a reset that has no flag, which leaves the misplaced flag beside it.
        alone &= ~(sudden & (ahead(flagged) | ahead(flagged, -1)))
        if alone.sum() < 2:
            return 0, False
        unflagged_ends = ~near.same_episode & ~near.adjacent & ~flagged
        resets = {by: ahead(sudden, -by) | (near.linked & ahead(unflagged_ends, -by)) for by in (0, -1, 1)}

        def rule_of(rows: Array) -> int:
            shares = {by: found[rows].mean() for by, found in resets.items()}
            best = max(shares, key=lambda by: shares[by])
            return best if shares[best] >= 0.5 and shares[best] > 3 * max(shares[0], shares[-best]) else 0

        shift = rule_of(alone)
        kinds = [alone & flag for flag in self._flags.values() if (alone & flag).any()]
        return shift, bool(resets[shift][alone].sum() >= 3) and {*map(rule_of, kinds)} == {shift}

    def _is_borrowing(self) -> bool:
        """Flags on one continuous path chain too, but the state takes an ordinary step there."""
        if not self.chained or self.recorded or self.shift or self.reset_rows or not self._ends.any():
            return False
        if self._sizes is None:
            self.doubted |= {"borrowed_next"} if self._are_idle(self._after(self._flagged)) else set()
            return True
        ends = self._ends
        sizes, before = self._sizes[ends], ahead(self._sizes, -1)[ends]
        # By chance, a quarter of the steps are above the usual size.
        larger = (sizes > np.maximum(1, 1.5 * before)).sum()
        return (
            bool(larger > max(0.5 * len(sizes), 0.25 * len(sizes) + 2 * np.sqrt(len(sizes))))
            or self._sudden_share(ends) >= 0.5
        )


def step_sizes(near: Neighbours, ordinary: Array, strides: Strides | None, *, recurring: bool) -> Array | None:
    """Each step as a multiple of the usual one, or None if that would say nothing of resets.

    Among a few discrete states distance means little, so a move counts as large if no `ordinary` step makes it.
    """
    if recurring and ordinary.sum() >= FEWEST_MOVES:
        moves = np.unique(np.round(ahead(near.states) - near.states, 3), axis=0, return_inverse=True)[1].reshape(-1)
        seen = np.bincount(moves[ordinary], minlength=moves.max() + 1)
        if (seen == 1).sum() < 0.1 * ordinary.sum():
            return np.where(seen[moves] > 0, 1.0, 2 * SUDDEN)
    return strides.distances(near.states) / strides.usual if strides is not None and strides.smooth else None


def is_inverted(near: Neighbours, name: str, pairs: Array, *, noised: bool, recurring: bool) -> tuple[bool, bool]:
    """Whether a flag seems to be set where episodes go on, and whether that is proved."""
    flag: Array = getattr(near, name)
    marked, clear = flag & pairs, ~flag & pairs
    if marked.sum() < 4 or not np.ptp(near.states, axis=0).any():
        return False, False
    chained = not noised and bool(near.chains[marked].mean() > (0.9 if recurring else 0.5))
    breaks = bool(clear.any() and (near.known & ~near.chains)[clear].mean() > 0.5)
    if chained and breaks:
        return True, True
    # An agent that sits at its goal also sets most flags, but leaves long stretches without any.
    if flag[~near.blank].mean() <= 0.5 or (clear & ahead(clear)).sum() > 0.5 * clear.sum():
        return False, False
    strides = Strides.fit(near.states, marked)
    if strides is None or not strides.smooth:
        # With no next observations, only the share of flags is left to go by.
        unseen = not near.known[marked].any() and 0.8 < flag.mean() < 1
        if unseen and (others := Strides.fit(near.states, clear)) is not None and others.smooth:
            return False, False
        return chained or unseen, chained and not (clear & near.chains).any()
    ends = clear if clear.any() else pairs & near.timeouts & (name == "terminals")
    if not ends.any():
        return True, chained
    return True, bool((strides.distances(near.states)[ends] > strides.usual).mean() > 0.5)
