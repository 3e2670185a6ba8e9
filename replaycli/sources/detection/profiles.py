"""What a sample shows of one slot, of a slot as a flag, and of a pair of slots as the states.

Their traits are the words that `priors.TRAITS` puts a cost on. Each measurement is made on first use, and cached.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import accumulate, pairwise

import numpy as np

from replaycli.episodes.succession import same_states
from replaycli.schema import Array, Field
from replaycli.sources.columns import part_of, reshaped, slices
from replaycli.sources.detection import evidence, priors
from replaycli.sources.facts import column_name
from replaycli.sources.flag_values import invalid_flag_rows, is_odd, is_set
from replaycli.sources.names import MASKS
from replaycli.sources.tables.table import Slot, Table
from replaycli.sources.wholes import has_parts, parts_of, whole_slot

INFLUENCE_ROWS = 2000


class Profile:
    """A slot and a sample of its first `rows` rows. A `packed` one was cut from an array, so its dtype says nothing."""

    def __init__(self, slot: Slot, rows: int | None = None, *, packed: bool = False) -> None:
        self.slot, self.label, self.packed, self._rows = slot, slot.label, packed, rows
        self.is_number = slot.is_number and not (slot.per_episode or slot.after)
        self.in_parts: Profile | None = None
        """The slot as it is stored, if this is the whole that its parts make."""
        self._wholes: dict[str, Profile] = {}

    def whole(self, role: str) -> Profile | None:
        """Itself if it is one value a row; or else the whole that its parts make in this role, if they can."""
        if not has_parts(self.slot, role):
            return self if self.slot.is_scalar else None
        if role not in self._wholes:
            self._wholes[role] = Profile(whole_slot(self.slot, role, {}), self._rows)
            self._wholes[role].in_parts = self
        return self._wholes[role]

    @cached_property
    def first_part(self) -> Profile:
        """Of a whole, one of its parts, since a sum hides what kind of numbers they are. Otherwise, itself."""
        if self.in_parts is None:
            return self
        parts = parts_of(self.in_parts.slot, "rewards")
        column = part_of(reshaped(parts, (Field.of(parts).size,)), 0)
        return Profile(replace(self.slot, parts={"": column}), self._rows)

    @cached_property
    def values(self) -> Array:
        return evidence.sample(self.slot, self._rows)

    @cached_property
    def present(self) -> Array:
        return np.ones(len(self.values), bool) if self.slot.missing is None else ~self.slot.missing[: len(self.values)]

    @cached_property
    def share_set(self) -> float | None:
        """The share of all rows that hold 1 or a discount, or None if it can't be a flag. A flag takes a full pass."""
        if not self.slot.is_number:
            return None
        values, rows = self.values[:, 0], self.slot.column.shape[0]
        most_odd = max(priors.FAULTY * rows, rows >= 2 * priors.FEW_ROWS)
        if len(np.unique(values[is_set(values)])) > 1 or is_odd(values).sum() > most_odd:
            return None
        # A column of ids starts as a flag does, and listing its odd rows would take 16 bytes for each row.
        counts = accumulate(int(is_odd(block).sum()) for _, block in slices(self.slot.column))
        if self.slot.column.dtype.kind != "b" and any(count > most_odd for count in counts):
            return None
        if (odd := len(invalid_flag_rows(self.slot))) > most_odd:
            return None
        return sum(int(is_set(block).sum()) for _, block in slices(self.slot.column)) / (rows - odd)

    def as_flag(self, *, inverted: bool = False) -> Array:
        """(rows,) bools for the sampled rows in which it is set, or with `inverted` in which it is 0."""
        return np.asarray((self.values[:, 0] == 0 if inverted else is_set(self.values[:, 0])) & self.present)

    @cached_property
    def constant(self) -> float | None:
        """Its one value, if it is one number that never changes."""
        same = self.slot.is_scalar and (self.values == self.values[0]).all() and self.share_set in (None, 0, 1)
        return float(self.values[0, 0]) if same else None

    @cached_property
    def content_key(self) -> object:
        """Equal for two slots that hold the same numbers."""
        return (evidence.as_floats(self.values).tobytes(), self.share_set) if self.slot.is_scalar else self.label

    @cached_property
    def traits(self) -> frozenset[str]:
        slot, kind = self.slot, self.slot.column.dtype.kind
        general = traits_if(spare=slot.after, group=list(slot.parts) != [""], steady=slot.per_episode)
        if not slot.is_scalar:
            even = [evidence.same_scale(*pair) for pair in pairwise(self.values.T)] if self.packed else [True]
            return general | traits_if(
                matrix=len(slot.shapes.get("", ())) == 2,
                ragged=slot.is_padded,
                whole_vector=kind in "iu" and not self.packed,
                uneven=not all(even[:-1]),
                uneven_end=not even[-1],
            )
        values, share = evidence.as_floats(self.values[:, 0]), self.share_set
        whole, many = bool((values == np.round(values)).all()), len(values) >= priors.FEW_ROWS
        binary, bare = share is not None and 0 < share < 1, not (self.packed or slot.boxed)
        rises = (steps := np.diff(values))[steps > 0]
        counts_steps = len(rises) > (1 - priors.RARE) * len(steps) and np.allclose(rises, rises[:1])
        counts_episodes = kind in "iu" and len(rises) > 1 and steps.min() >= 0
        has_favourite = np.unique(values, return_counts=True)[1].max() >= priors.MOST * len(values)
        return general | traits_if(
            bool=kind == "b",
            number=kind != "b" and not self.packed,
            floated=kind == "f" and whole and bare,
            real=not whole and bare,
            signed=whole and values.min() < 0 and not slot.boxed,
            discrete=(discrete := many and whole and values.min() >= 0 and not has_favourite),
            choices=discrete and kind in "iu",
            counter=many and not binary and (counts_steps or counts_episodes),
            constant=many and self.constant is not None,
            ones=many and self.constant == 1 and not slot.is_text,
            setting=many and self.constant not in (None, -1, 0, 1),
            blank=self.packed and self.constant == 0,
            binary=binary,
            chance=not whole and values.min() > 0 and values.max() <= 1,
            rare=many and binary and (share or 0) < priors.RARE,
            mostly=many and binary and (share or 0) > 1 - priors.RARE,
            faulty=share is not None and len(invalid_flag_rows(slot)),
        )


@dataclass(frozen=True)
class Flag:
    """A slot read as a flag with `role`. `marked` has a bool for each sampled row, true where it ends an episode."""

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
    """The hypothesis that `now` holds the observations and `after` the next ones, or without `after` the following row.

    The states are `chained` if each next state is the state `lag` rows on, and `backwards` if that holds with the two
    swapped. `influence`, `is_steady` and `flag` measure another slot against them.
    """

    def __init__(self, now: Profile, after: Profile | None, table: Table) -> None:
        self.now, self.after, self._offsets, self._episodic = now, after, table.offsets, table.episodic
        rows = len(now.values)
        self._last = np.isin(np.arange(rows), [*(table.bounds - 1), rows - 1])
        self._next = Profile(now.slot.after, rows) if after is None and now.slot.after else after
        self.has_next = self._next is not None
        self.influence, self.is_steady, self.flag = cache(self._influence), cache(self._is_steady), cache(self._flag)
        self.lag, self.gain, self.backwards = 1, 0.0, False
        if self._next is not None:
            self._fingerprints = first, second = evidence.fingerprints(now.values, self._next.values)
            self.gain = self._gain(first, second, 1)
            self.backwards = self._gain(second, first, 1) > 2 * self.gain + priors.CHAIN / 2
            lag = 1 if self.backwards else evidence.likeliest_lag(first, second)
            is_usual = lag > 1 and (second[:-lag] == first[lag:]).mean() > 1 - priors.MOST
            if is_usual and (gain := self._gain(first, second, lag)) > max(self.gain, priors.CHAIN):
                self.lag, self.gain = lag, gain
        self.chained = (after is None and self._next is not None) or self.gain > priors.CHAIN / 2
        self.chained &= not self.backwards

    def _gain(self, now: Array, after: Array, lag: int) -> float:
        """The `chain_gain` over all rows, or over those in which the state moves, whichever is less.

        A state that stays put equals its successor in any order of slots.
        """
        pieces: Array = np.cumsum(self._last) - self._last
        tried = (pieces == np.roll(pieces, -lag)) & (self._next or self.now).present
        gain = evidence.chain_gain(now, after, tried, lag)
        return gain and min(gain, evidence.chain_gain(now, after, tried & (now != after), lag))

    @cached_property
    def _transitions(self) -> tuple[Array, Array, Array]:
        """The rows whose next state is known, their states, and those next states."""
        if self._next is None:
            rows = np.flatnonzero(~self._last)
            return rows, self.now.values[rows], self.now.values[rows + 1]
        rows = np.flatnonzero(self._next.present)
        return rows, self.now.values[rows], self._next.values[rows]

    @cached_property
    def similarity(self) -> float:
        # One real number that changes smoothly is more often a loss than a state.
        is_log = self._next is None and self.now.traits & {"real", "counter"}
        return (
            0.0
            if is_log or self.now.slot.is_text
            else min(evidence.similarity(*self._transitions[1:]), priors.SIMILARITY)
        )

    @cached_property
    def traits(self) -> frozenset[str]:
        related = self.after is None or self.chained or self.similarity
        related = related or evidence.same_distribution(*self._transitions[1:])
        return self.now.traits | traits_if(unlike=not (related or self.backwards), lagging=self.lag > 1)

    @cached_property
    def evidence(self) -> float:
        gain = priors.CHAIN if self.chained and self.after is None else min(self.gain, priors.CHAIN)
        # `appendleft` keeps the newest row first.
        gain = priors.CHAIN + priors.NEWEST_FIRST if self.backwards else gain
        return gain + self.similarity + priors.trait_score("observations", self.traits)

    @property
    def supported(self) -> bool:
        """Whether anything but their positions shows that these are states at all."""
        is_vector = not (self.now.slot.is_scalar or self.now.slot.is_text)
        is_pair = self.after is not None and (is_vector or self.gain > 0 or self.backwards)
        return self.chained or (bool(self.similarity or is_pair) and not priors.is_odd("observations", self.traits))

    @property
    def go_on(self) -> bool:
        """Whether each next state comes of its state, and is no mere copy of it."""
        return self.chained or (bool(self.similarity) and not self.stay)

    @cached_property
    def stay(self) -> bool:
        """Whether each next state is a copy of its state, as where a row has none."""
        return self.has_next and not self.chained and np.array_equal(*self._transitions[1:])

    def reasons(self) -> tuple[str, str]:
        """Why `now` is the observations, and why `after` is the next ones."""
        if self.after is None:
            return "one more of them than steps in each episode" if self.chained else "changes smoothly", ""
        now, successor = column_name(self.now.label), f"{column_name(self.after.label)} is its successor"
        if not self.chained:
            return successor, f"lies near {now} in each row" if self.similarity else f"has the shape of {now}"
        which = "the following row" if self.lag == 1 else f"the row {self.lag} further on"
        share = same_states(self.after.values[: -self.lag], self.now.values[self.lag :]).mean()
        return successor, f"equals {now} of {which} in {share:.0%} of rows"

    def _influence(self, slot: Profile) -> float:
        """The share of the states' change that a slot explains."""
        rows, now, after = (one[:INFLUENCE_ROWS] for one in self._transitions)
        return evidence.influence(slot.values[rows], now, after) if len(rows) else 0.0

    @cached_property
    def judged(self) -> Array:
        """(rows,) bools: where it is known whether the states go on."""
        rows = np.arange(len(self._last))
        return np.asarray((rows < len(rows) - self.lag) & (self._episodic | ~self._last))

    @cached_property
    def breaks(self) -> Array:
        """(rows,) bools: where the next state is not the following row's state, or if they don't chain, any row's."""
        if self._next is None:
            return self._last & self.judged
        now, after = self._fingerprints
        goes_on = after == np.roll(now, -self.lag) if self.chained else evidence.occurrences(after, now) > 0
        return np.asarray(~(goes_on & self._next.present) | (self._last & self._episodic)) & self.judged

    def cut_short(self, ends: Array) -> Array:
        """Which of the (rows,) `ends` come too soon to be a time limit. A recording may start inside an episode."""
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
        elif self._next is None:
            early = np.zeros_like(self.breaks)
        else:
            # In any order of rows, a state that is often reached and never left is an end.
            _, after = self._fingerprints
            early = self.breaks & (evidence.occurrences(after, after) >= priors.FEW_ROWS)
        return np.asarray(early & (early.sum() > 2))

    def _flag(self, slot: Profile, role: str) -> Flag:
        marked = np.roll(slot.as_flag(inverted=role == MASKS), -self._offsets.get(slot.label, 0))
        marked &= self._last | (not slot.slot.per_episode)
        on_breaks = self._on_breaks(marked)
        # Episodes of one step are borne out by as many breaks.
        as_many = (self.chained or self._episodic) and self.breaks.sum() >= priors.MOST * marked[self.judged].sum() > 0
        common = marked.mean() > 1 - priors.RARE and on_breaks < 0.5 and not as_many
        if self.stay and slot.constant == 1 and slot.values.dtype.kind == "b":
            # Rows that lead nowhere, beside a flag that is always true, are one step each.
            common = role == MASKS
        traits = traits_if(common=common, contradicted=self._contradicts(marked))
        return Flag(slot, role, marked, on_breaks, slot.traits | traits)

    def _on_breaks(self, marked: Array) -> float:
        breaks, marked = [self.breaks[self.judged]], marked[self.judged]
        if self._next is None and marked.any():
            # With no next states, the longest strides stand for the resets.
            strides = self._strides[self.judged]
            breaks = [strides >= np.quantile(strides, 1 - marked.mean())]
        elif self._next is not None and not self.chained:
            # Episodes of one step leave too few links to chain, but those few are where the flag is not.
            breaks.append((self._fingerprints[1] != np.roll(self._fingerprints[0], -1))[self.judged])
        return max((evidence.association(marked, one) for one in breaks), key=abs)

    @cached_property
    def _strides(self) -> Array:
        strides = evidence.distances(self.now.values, np.roll(self.now.values, -1, axis=0), self.now.values)
        return np.where(self._last, strides.max() + 1, strides)

    def _contradicts(self, marked: Array) -> bool:
        """Whether most marked rows go on to a state that occurs only there.

        Lost lives and autoresets do, but they are rare, and leave no break without a mark.
        """
        if self._next is None or ((self.breaks & ~marked).sum() <= 2 and marked.mean() < priors.RARE):
            return False
        occurs_once = evidence.occurrences(self._fingerprints[1], self._fingerprints[0]) == 1
        is_telling = occurs_once | (self.chained and marked.mean() > priors.MOST)
        going_on = marked & self.judged & ~self.breaks & is_telling
        return bool(2 * going_on.sum() > marked.sum())

    def _is_steady(self, slot: Profile) -> bool:
        """Whether a slot changes only between episodes, as a goal or a task's number does."""
        changes = ~same_states(slot.values[:-1], slot.values[1:]) & self.judged[:-1]
        at_breaks = self.chained and changes.any() and self.breaks[:-1][changes].all()
        return bool(at_breaks and self.breaks.mean() < priors.RARE and "binary" not in slot.traits)


def traits_if(**conditions: object) -> frozenset[str]:
    """The names of the conditions that hold."""
    return frozenset(trait for trait, holds in conditions.items() if holds)
