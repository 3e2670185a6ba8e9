"""A table's slots as the scores see them: those with a role from the user, the structure or a name, and the rest."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from replaycli.episodes.succession import same_states
from replaycli.schema import Array
from replaycli.sources import names
from replaycli.sources.arranging import range_of
from replaycli.sources.detection import priors
from replaycli.sources.detection.candidates import Reading
from replaycli.sources.detection.evidence import (
    Profile,
    alike,
    association,
    chain_gain,
    distances,
    fingerprints,
    influence,
    likeliest_lag,
    likeness,
    occurrences,
    sample_size,
    traits_if,
)
from replaycli.sources.facts import called
from replaycli.sources.names import CONTINUES, MASKS, TERMINAL_ROLES, roles_of, stem
from replaycli.sources.tables.table import NOTHING, PACKED, Table

# JOINED: A guess at which slots are the states, with what the sample shows for it, and where those states break off.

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
            self.backwards = self._gain(second, first, 1) > 2 * self.gain + priors.CHAIN / 2
            lag = 1 if self.backwards else likeliest_lag(first, second)
            is_usual = lag > 1 and (second[:-lag] == first[lag:]).mean() > 1 - priors.MOST
            if is_usual and (gain := self._gain(first, second, lag)) > max(self.gain, priors.CHAIN):
                self.lag, self.gain = lag, gain
        self.chained = (after is None and self._following is not None) or self.gain > priors.CHAIN / 2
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
        return 0.0 if is_log else min(likeness(*self._steps[1:]), priors.LIKENESS)

    @cached_property
    def traits(self) -> frozenset[str]:
        related = self.after is None or self.chained or self.likeness or alike(*self._steps[1:])
        return self.now.traits | traits_if(unlike=not (related or self.backwards), lagging=self.lag > 1)

    @cached_property
    def evidence(self) -> float:
        gain = priors.CHAIN if self.chained and self.after is None else min(self.gain, priors.CHAIN)
        # `appendleft` keeps the newest row first.
        gain = priors.CHAIN + priors.NEWEST_FIRST if self.backwards else gain
        return gain + self.likeness + priors.trait_score("observations", self.traits)

    @property
    def shown(self) -> bool:
        """Whether anything but their places speaks for these being states at all."""
        is_vector = not self.now.slot.is_scalar
        twins = self.after is not None and (is_vector or self.gain > 0 or self.backwards)
        return self.chained or (bool(self.likeness or twins) and not priors.is_odd("observations", self.traits))

    def reasons(self) -> tuple[str, str]:
        """For the observations, and for the next ones."""
        if self.after is None:
            return "one more of them than steps in each episode" if self.chained else "changes smoothly", ""
        now, successor = called(self.now.label), f"{called(self.after.label)} is its successor"
        if not self.chained:
            return successor, f"lies near {now} in each row" if self.likeness else f"has the shape of {now}"
        which = "the following row" if self.lag == 1 else f"the row {self.lag} further on"
        share = same_states(self.after.values[: -self.lag], self.now.values[self.lag :]).mean()
        return successor, f"equals {now} of {which} in {share:.0%} of rows"

    def _influence(self, slot: Profile) -> float:
        """The share of the states' change that a slot explains."""
        rows, now, after = (one[:INFLUENCE_ROWS] for one in self._steps)
        return influence(slot.values[rows], now, after) if len(rows) else 0.0

    def action_evidence(self, slot: Profile) -> float:
        return priors.INFLUENCE * min(self.influence(slot) / priors.RARE, 1)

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
            early = self.breaks & (occurrences(self._keys[1], self._keys[1]) >= priors.FEW_ROWS)
        return np.asarray(early & (early.sum() > 2))

    def _flag(self, slot: Profile, role: str) -> Flag:
        marked = np.roll(slot.marks(inverted=role == MASKS), -self._table.offsets.get(slot.label, 0))
        marked &= self._last | (not slot.slot.per_episode)
        on_breaks = self._on_breaks(marked)
        # Episodes of one step are borne out by as many breaks.
        as_many = (self.chained or self._episodic) and self.breaks.sum() >= priors.MOST * marked[self.judged].sum() > 0
        common = marked.mean() > 1 - priors.RARE and on_breaks < 0.5 and not as_many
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
        if self._following is None or ((self.breaks & ~marked).sum() <= 2 and marked.mean() < priors.RARE):
            return False
        is_telling = (occurrences(self._keys[1], self._keys[0]) == 1) | (self.chained and marked.mean() > priors.MOST)
        going_on = marked & self.judged & ~self.breaks & is_telling
        return bool(2 * going_on.sum() > marked.sum())

    def _is_steady(self, slot: Profile) -> bool:
        """Whether a slot changes only between episodes, as a goal or a task's number does."""
        changes = ~same_states(slot.values[:-1], slot.values[1:]) & self.judged[:-1]
        at_breaks = self.chained and changes.any() and self.breaks[:-1][changes].all()
        return bool(at_breaks and self.breaks.mean() < priors.RARE and "binary" not in slot.traits)


# A row's usual slots are among its first.
MOST_FREE = 12
# These names say what a column is even when its values are at fault. Others, such as `t` and `mask`, are often meant
# otherwise, and count only if the values fit.
PLAIN_STEMS = ("reward", "rew", "done", "terminal", "terminated", "termination", "isterminal", "isdone", "notdone")


class Slots:
    """`given` are the user's roles, by label. Nothing is added to `complete` ones."""

    def __init__(self, reading: Reading, *, complete: bool) -> None:
        self.table = table = reading.arranged()
        self.given = given = {label: role for label, role in reading.layout.columns if role}
        usable = [slot for slot in (*table.slots.values(), *map(table.slot, given)) if slot and slot.parts]
        rows = sample_size(max((slot.width for slot in usable), default=1))
        packed = PACKED in reading.table.slots or any(":" in label for label in table.slots)
        self.profiles = {slot.label: Profile(slot, rows, packed=packed) for slot in usable}
        self.fixed = dict(given)
        if not complete:
            settled = {label: role for label, (role, _) in table.settled.items()}
            self.fixed = {label: role for label, role in settled.items() if role not in _taken(given)} | given
            self.fixed |= self._by_name() if table.named else {}
        self.label_of = {role: label for label, roles in self.fixed.items() for role in roles.split("+")}
        core = self.label_of.keys() & {"observations", "actions", "next_observations"}
        self.by_position = not (core or given) if table.named else not core >= {"observations", "actions"}
        self.order = [label for label in table.slots if (table.named or range_of(label)) and label not in table.settled]
        free = [self.profiles[label] for label in self.order if label in self.profiles and label not in self.fixed]
        self.free = [] if complete else free[:MOST_FREE] if self.by_position else free
        self.states = cache(self._states)

    def _states(self, now: Profile, after: Profile | None) -> States:
        return States(now, after, self.table)

    def options(self, role: str, *used: Profile | None) -> list[Profile]:
        """The slot that has a role already, or else those that could take it."""
        if role in self.label_of:
            return [slot] if (slot := self.profiles.get(self.label_of[role])) else []
        return [slot for slot in self.free if slot not in used and not slot.slot.per_episode]

    def place(self, slot: Profile) -> int:
        return self.order.index(slot.label)

    def _by_name(self) -> dict[str, str]:
        slots, found = self.table.slots, {}
        suggested = roles_of(label for label in slots if label not in self.fixed)
        for role, labels in suggested.items():
            fitting = [label for label in labels if self._fits(label, role)]
            if role == "next_observations" and "observations" in suggested:
                fitting.sort(key=lambda label: slots[label].shapes != slots[suggested["observations"][0]].shapes)
            if fitting and role not in _taken(self.fixed):
                found[role] = fitting[0]
            # Beside a mask that leaves out time limits, `not_done` marks every end.
            if role == MASKS and (others := [label for label in fitting[1:] if stem(label) == "notdone"]):
                found[CONTINUES] = others[0]
        *flags, mask = (self.profiles.get(found.get(role, "")) for role in TERMINAL_ROLES)
        # Beside a done flag, a mask may say which ends are real, or may be about something else.
        if mask and any(flags) and not any(flag and _leaves_out_time_limits(mask, flag) for flag in flags):
            del found[MASKS]
        return {label: role for role, label in found.items()}

    def _fits(self, label: str, role: str) -> bool:
        slot, profile, is_plain = self.table.slots[label], self.profiles.get(label), stem(label) in PLAIN_STEMS
        if role in ("observations", "next_observations", "actions"):
            return not slot.per_episode
        if profile is None:
            # A role for values that can't be used makes an error, which names the row.
            return slot.ragged or (is_plain and slot.unusable != NOTHING)
        if role == names.EPISODE_LABELS:
            return slot.is_scalar and "bool" not in profile.traits
        if role in names.FLAG_ROLES:
            has_holes = role == "timeouts" and slot.missing is not None
            return profile.share_set is not None or (slot.is_scalar and (is_plain or has_holes))
        return slot.is_scalar and not slot.per_episode and (label.lower() != "c" or profile.values.min() >= 0)


def _leaves_out_time_limits(mask: Profile, flag: Profile) -> bool:
    """Whether a mask falls at each of a flag's ends, but for those of the longest episodes."""
    falls, ends = mask.marks(inverted=True), np.flatnonzero(flag.marks())
    lengths = np.diff(ends, prepend=-1)
    early = (lengths < lengths.max(initial=0))[1:] & ~falls[ends[1:]]
    # A ring's seam cuts one short.
    return bool(flag.marks()[falls].all() and early.sum() <= 1)


def _taken(roles: Mapping[str, str]) -> set[str]:
    """A flag that was chosen is not outranked by one with a better name."""
    taken = {role for parts in roles.values() for role in parts.split("+")}
    return taken | {"terminals", MASKS} if taken & set(TERMINAL_ROLES) else taken
