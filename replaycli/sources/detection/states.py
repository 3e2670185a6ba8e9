"""A guess at which slots are the states, with what the sample shows for it, and where those states break off."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from replaycli.schema import Array
from replaycli.sources.columns import same_rows
from replaycli.sources.detection import habits
from replaycli.sources.detection.evidence import (
    alike,
    association,
    chain_gain,
    distances,
    fingerprints,
    influence,
    likeliest_lag,
    likeness,
    occurrences,
)
from replaycli.sources.detection.profiles import Profile, traits_if
from replaycli.sources.facts import called
from replaycli.sources.names import MASKS
from replaycli.sources.tables.table import Table

INFLUENCE_ROWS = 2000


@dataclass(frozen=True)
class Flag:
    """A slot as a flag, with what the states show for it."""

    slot: Profile
    role: str
    marked: Array
    on_breaks: float
    """How well the marked rows sit where the states break off, from -1 to 1."""
    traits: frozenset[str]

    def reason(self) -> str:
        if self.slot.constant is not None:
            return f"always {self.slot.constant:g}, so " + ("every row ends" if self.marked.any() else "no row ends")
        rows, share = self.slot.slot.column.shape[0], self.slot.share_set or 0
        count = round(rows * (1 - share if self.role == MASKS else share))
        where = ", where the states break off" if self.on_breaks > 0 else ""
        return f"{int(self.role != MASKS)} in {count:,} of {rows:,} rows{where}"


class States:
    """`now` as the observations, and `after` as the next ones. Without `after`, the following row holds those."""

    def __init__(self, now: Profile, after: Profile | None, table: Table) -> None:
        self.now, self.after, self._table, self._episodic = now, after, table, table.episodic
        rows = len(now.values)
        self._last = np.isin(np.arange(rows), [*(table.bounds - 1), rows - 1])
        self._following = Profile(now.slot.after, rows) if after is None and now.slot.after else after
        self.has_next = self._following is not None
        self.influence, self.is_steady, self.flag = cache(self._influence), cache(self._is_steady), cache(self._flag)
        self.lag, self.gain, self.backwards = 1, 0.0, False
        if self._following is not None:
            self._keys = first, second = fingerprints(now.values, self._following.values)
            self.gain = self._gain(first, second, 1)
            self.backwards = self._gain(second, first, 1) > 2 * self.gain + habits.CHAIN / 2
            lag = 1 if self.backwards else likeliest_lag(first, second)
            is_usual = lag > 1 and (second[:-lag] == first[lag:]).mean() > 1 - habits.MOST
            if is_usual and (gain := self._gain(first, second, lag)) > max(self.gain, habits.CHAIN):
                self.lag, self.gain = lag, gain
        self.chained = (after is None and self._following is not None) or self.gain > habits.CHAIN / 2
        self.chained &= not self.backwards

    def _gain(self, now: Array, after: Array, lag: int) -> float:
        """A state that stays put equals its successor in any order of slots, so it must chain where it moves too."""
        pieces: Array = np.cumsum(self._last) - self._last
        tried = (pieces == np.roll(pieces, -lag)) & (self._following or self.now).present
        return min(chain_gain(now, after, tried, lag), chain_gain(now, after, tried & (now != after), lag))

    @cached_property
    def _steps(self) -> tuple[Array, Array, Array]:
        """The rows whose next state is known, their states, and those next states."""
        if self._following is None:
            rows = np.flatnonzero(~self._last)
            return rows, self.now.values[rows], self.now.values[rows + 1]
        rows = np.flatnonzero(self._following.present)
        return rows, self.now.values[rows], self._following.values[rows]

    @cached_property
    def likeness(self) -> float:
        # One real number that changes smoothly is more often a loss than a state.
        is_log = self._following is None and self.now.traits & {"real", "counter"}
        return 0.0 if is_log else min(likeness(*self._steps[1:]), habits.LIKENESS)

    @cached_property
    def traits(self) -> frozenset[str]:
        related = self.after is None or self.chained or self.likeness or alike(*self._steps[1:])
        return self.now.traits | traits_if(unlike=not (related or self.backwards), lagging=self.lag > 1)

    @cached_property
    def evidence(self) -> float:
        gain = habits.CHAIN if self.chained and self.after is None else min(self.gain, habits.CHAIN)
        # `appendleft` keeps the newest row first.
        gain = habits.CHAIN + habits.NEWEST_FIRST if self.backwards else gain
        return gain + self.likeness + habits.trait_score("observations", self.traits)

    @property
    def shown(self) -> bool:
        """Whether anything but their places speaks for these being states at all."""
        is_vector = not self.now.slot.is_scalar
        twins = self.after is not None and (is_vector or self.gain > 0 or self.backwards)
        return self.chained or (bool(self.likeness or twins) and not habits.is_odd("observations", self.traits))

    def reasons(self) -> tuple[str, str]:
        """For the observations, and for the next ones."""
        if self.after is None:
            return "one more of them than steps in each episode" if self.chained else "changes smoothly", ""
        now, successor = called(self.now.label), f"{called(self.after.label)} is its successor"
        if not self.chained:
            return successor, f"lies near {now} in each row" if self.likeness else f"has the shape of {now}"
        which = "the following row" if self.lag == 1 else f"the row {self.lag} further on"
        share = same_rows(self.after.values[: -self.lag], self.now.values[self.lag :]).mean()
        return successor, f"equals {now} of {which} in {share:.0%} of rows"

    def _influence(self, slot: Profile) -> float:
        """The share of the states' change that a slot explains."""
        rows, now, after = (one[:INFLUENCE_ROWS] for one in self._steps)
        return influence(slot.values[rows], now, after) if len(rows) else 0.0

    def action_evidence(self, slot: Profile) -> float:
        return habits.INFLUENCE * min(self.influence(slot) / habits.RARE, 1)

    @cached_property
    def judged(self) -> Array:
        """The rows of which it is known whether the states go on."""
        rows = np.arange(len(self._last))
        return np.asarray((rows < len(rows) - self.lag) & (self._episodic | ~self._last))

    @cached_property
    def breaks(self) -> Array:
        """Where the states don't go on: in the following row if they chain, and else in any row."""
        if self._following is None:
            return self._last & self.judged
        now, after = self._keys
        goes_on = after == np.roll(now, -self.lag) if self.chained else occurrences(after, now) > 0
        return np.asarray(~(goes_on & self._following.present) | (self._last & self._episodic)) & self.judged

    def cut_short(self, ends: Array) -> Array:
        """Which of these ends come too soon to be a time limit. A recording may start in the middle of an episode."""
        by_environment = np.argsort(np.arange(len(ends)) % self.lag, kind="stable")
        places = np.flatnonzero((ends | ~self.judged)[by_environment])
        rows, lengths, short = by_environment[places], np.diff(places, prepend=-1), np.zeros(len(ends), bool)
        short[rows] = (lengths < max(lengths.max(), 2)) & np.append(self._episodic, self.judged[rows[:-1]])
        return np.asarray(short & ends)

    @cached_property
    def early_breaks(self) -> Array:
        """The breaks that are no time limits, if there are more than a ring's seam explains."""
        if self.chained or self._episodic:
            early = self.cut_short(self.breaks)
        elif self._following is None:
            early = np.zeros_like(self.breaks)
        else:
            # In any order of rows, a state that is often reached and never left is an end.
            early = self.breaks & (occurrences(self._keys[1], self._keys[1]) >= habits.FEW_ROWS)
        return np.asarray(early & (early.sum() > 2))

    def _flag(self, slot: Profile, role: str) -> Flag:
        marked = np.roll(slot.marks(inverted=role == MASKS), -self._table.offsets.get(slot.label, 0))
        marked &= self._last | (not slot.slot.per_episode)
        on_breaks = self._on_breaks(marked)
        # Episodes of one step are borne out by as many breaks.
        as_many = (self.chained or self._episodic) and self.breaks.sum() >= habits.MOST * marked[self.judged].sum() > 0
        common = marked.mean() > 1 - habits.RARE and on_breaks < 0.5 and not as_many
        traits = traits_if(common=common, contradicted=self._contradicts(marked))
        return Flag(slot, role, marked, on_breaks, slot.traits | traits)

    def _on_breaks(self, marked: Array) -> float:
        breaks, marked = [self.breaks[self.judged]], marked[self.judged]
        if self._following is None and marked.any():
            # With no next states, the longest strides stand for the resets.
            strides = self._strides[self.judged]
            breaks = [strides >= np.quantile(strides, 1 - marked.mean())]
        elif self._following is not None and not self.chained:
            # Episodes of one step leave too few links to chain, but those few are where the flag is not.
            breaks.append((self._keys[1] != np.roll(self._keys[0], -1))[self.judged])
        return max((association(marked, one) for one in breaks), key=abs)

    @cached_property
    def _strides(self) -> Array:
        strides = distances(self.now.values, np.roll(self.now.values, -1, axis=0), self.now.values)
        return np.where(self._last, strides.max() + 1, strides)

    def _contradicts(self, marked: Array) -> bool:
        """Whether most marked rows go on to a state that occurs only there.

        Lost lives and autoresets do, but they are rare, and leave no break without a mark.
        """
        if self._following is None or ((self.breaks & ~marked).sum() <= 2 and marked.mean() < habits.RARE):
            return False
        is_telling = (occurrences(self._keys[1], self._keys[0]) == 1) | (self.chained and marked.mean() > habits.MOST)
        going_on = marked & self.judged & ~self.breaks & is_telling
        return bool(2 * going_on.sum() > marked.sum())

    def _is_steady(self, slot: Profile) -> bool:
        """Whether a slot changes only between episodes, as a goal or a task's number does."""
        changes = ~same_rows(slot.values[:-1], slot.values[1:]) & self.judged[:-1]
        at_breaks = self.chained and changes.any() and self.breaks[:-1][changes].all()
        return bool(at_breaks and self.breaks.mean() < habits.RARE and "binary" not in slot.traits)
