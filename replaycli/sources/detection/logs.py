"""Finds how a log's rows make episodes: whether its files are parts, its ids group rows, and a column orders them.

Ids may also be reused, by each run or each file. So an arrangement that was not asked for is tried, and kept only if
it links rows that stood apart.
"""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import numpy as np

from replaycli.reporting import counted
from replaycli.sources import names
from replaycli.sources.agents import joined_by_column
from replaycli.sources.arrangement import items_in_use
from replaycli.sources.detection import priors
from replaycli.sources.detection.episode_ids import clocks, first_groups, with_hidden_ids
from replaycli.sources.detection.evidence import roughness, sample, states_recur
from replaycli.sources.detection.readings import Reading
from replaycli.sources.detection.slots import Slots
from replaycli.sources.grouping import Groups, as_one_piece
from replaycli.sources.layout import HOLDERS, NUMBERED, Layout, LayoutMismatchError
from replaycli.sources.layout_file import value_text
from replaycli.sources.row_sets import union, without
from replaycli.sources.spellings.times import DAY
from replaycli.sources.step_numbers import rises_of, step_slot
from replaycli.sources.steps import Steps
from replaycli.sources.tables.table import Slot, Table

# Shorter stretches of one id are bursts of events, and no episodes.
SHORT_RUN = 4
COMPARED_ROWS = 1 << 18
# By this factor, states that change less show an order.
SMOOTHER = 1.5
LEAST_UNIX_TIME = 10**9


def put_in_episodes(reading: Reading, given: Mapping[str, str], pinned: Collection[str]) -> Reading:
    """Fills in the layout's `parts`, `grouped` and `step`, unless `pinned`, and applies them to the reading's table.

    `given` has the user's role for each of some labels.
    """
    log = _Log(reading, given, pinned)
    if reading.layout.agents not in ("", *HOLDERS):
        reading = replace(reading, table=joined_by_column(log.table, reading.layout.agents, log.orders))
        log = _Log(reading, given, pinned)
    if reading.layout.order == NUMBERED or reading.layout.bandit or not (log.key or log.table.headed or log.is_asked):
        return reading
    if log.is_storage and not log.is_asked:
        return reading
    if log.may_hide_ids and (table := with_hidden_ids(log.table, log.roles, log.key)) is not log.table:
        log = _Log(replace(reading, table=table), given, pinned)
    return log.read()


class _Log:
    def __init__(self, reading: Reading, given: Mapping[str, str], pinned: Collection[str]) -> None:
        self._reading, self._given, self._pinned = reading, given, pinned
        self.table, self._layout = reading.table, reading.layout
        self.is_asked = bool(self._layout.parts or self._layout.grouped or self._layout.step)
        self._named_step = next((label for label, role in given.items() if role == names.STEP), "")

    @cached_property
    def key(self) -> Slot | None:
        """The column of episode ids."""
        known = (role for role, _ in self.table.known_roles.values() if self.table.headed)
        suggested = names.EPISODE_LABELS in {*self._given.values(), *known, *map(names.role_of, self.table.slots)}
        labels = [label for label, role in self.roles.items() if role == names.EPISODE_LABELS] if suggested else []
        slot = self.table.slot(labels[0]) if labels else None
        # Ids along an axis of environments are split with the other columns, later.
        is_key = slot and (slot.is_scalar or not slot.parts or slot.is_joined)
        return slot if slot and is_key and not slot.per_episode and not slot.after else None

    @property
    def orders(self) -> list[Slot]:
        """The episode ids and the steps, of those that there are."""
        steps = [self._named_step] if self._named_step else self._step_candidates()[:1]
        return [slot for slot in (self.key, *map(self.table.slot, steps)) if slot and slot.parts]

    @property
    def is_storage(self) -> bool:
        """Whether this may be a ring or a preallocated array, in which an id recurs at the seam or in the blanks."""
        table, layout = self.table, self._layout
        if table.counters is None or (table.headed and self._is_key_given):
            return False
        has_counters = table.counters.named((*names.CURSOR_NAMES, *names.SIZE_NAMES))
        is_pinned = (layout.written, layout.cursor, layout.environments) != (Layout.written, Layout.cursor, 1)
        return bool(has_counters or is_pinned or (self.key and self._has_blank_tail()))

    @property
    def may_hide_ids(self) -> bool:
        is_told = self._is_key_given or self._layout.library or {"columns", "grouped", "environments"} & {*self._pinned}
        return self.table.headed and not is_told

    @property
    def _is_newest_first(self) -> bool:
        times = (step_slot(self.table, label) for label in self._step_candidates() if _names_time(label))
        return self.table.rows > 2 and any(slot and _is_time(slot) and _falls(slot) for slot in times)

    def read(self) -> Reading:
        reading, layout = self._reading, self._layout
        table = as_one_piece(self.table) if layout.parts else self.table
        if layout.grouped and not self.key:
            raise LayoutMismatchError("grouped needs a column whose role is episode", "grouped")
        if self.key is None or ("grouped" in self._pinned and not layout.grouped):
            if "parts" not in self._pinned and self.key is None and self._pieces_chain():
                reading, table = reading.with_layout(parts=True), as_one_piece(table)
            if layout.step or self._named_step or self._is_newest_first:
                return self._in_order(reading, Groups(table, None))
            return self._with_restarts(replace(reading, table=table))
        try:
            groups = Groups(table, self.key)
        except LayoutMismatchError:
            if self._is_key_given or layout.grouped:
                raise
            return reading
        best, runs = self._in_order(reading.with_layout(grouped=True), groups), groups.runs
        if groups.are_scattered and not (self._is_key_given or layout.grouped):
            best = self._if_it_links(best, runs, len(groups.sizes)) or self._left_apart(groups)
        if "parts" in self._pinned or len(table.bounds) == 2:
            return best
        whole = Groups(as_one_piece(table), self.key)
        apart = len(groups.sizes) if best.layout.grouped else runs
        if len(whole.sizes) == apart:
            return best
        try:
            joined = self._in_order(reading.with_layout(parts=True, grouped=True), whole)
        except LayoutMismatchError:
            # Its steps repeat, so each piece numbers its own episodes.
            return best
        return self._if_it_links(joined, apart, len(whole.sizes)) or best

    @cached_property
    def roles(self) -> dict[str, str]:
        """The roles that are given or named, by label."""
        reading = self._reading.with_layout(columns=tuple(self._given.items()))
        slots = Slots(
            replace(reading, layout=Layout(columns=reading.layout.columns)), complete="columns" in self._pinned
        )
        flags = ((flag, role) for role in slots.label_of.keys() & names.END_ROLES for flag in slots.wholes_for(role))
        # Whether a flag means what its name says is found later.
        inverted = [
            flag.label
            for flag, role in flags
            if flag.as_flag(inverted=role in names.INVERTED_ROLES).mean() > priors.MOST
        ]
        return {label: role for label, role in slots.fixed.items() if label not in inverted}

    @property
    def _is_key_given(self) -> bool:
        return names.EPISODE_LABELS in self._given.values()

    def _has_blank_tail(self) -> bool:
        return items_in_use(self.table) < self.table.items - 1 and any(one.width > 1 for one in self.table.step_slots)

    def _steps(self, table: Table, step: str = "") -> Steps:
        """The table with only the roles that show which row follows which."""
        shown = ("observations", "next_observations", names.EPISODE_LABELS, *names.END_ROLES)
        slots = {label: slot for label in self.roles if (slot := table.slot(label)) and slot.parts and not slot.after}
        roles = {label: role for label, role in self.roles.items() if role in shown and label in slots}
        states = [slots[label] for label, role in roles.items() if role.endswith("observations")]
        if len(states) < 2 or states[0].shapes != states[1].shapes:
            roles = {label: role for label, role in roles.items() if not role.endswith("observations")}
            table = replace(table, slots={**table.slots, "": Slot("", {"": np.broadcast_to(0, table.rows)})})
            roles[""] = "observations"
        return Steps(table, Layout(agents=self._layout.agents, columns=tuple(roles.items()), step=step, ragged=True))

    def _pieces_chain(self) -> bool:
        """Whether the states go on from most files that end with no flag into the next."""
        if len(self.table.bounds) == 2 or (steps := self._steps(self.table)).after is None:
            return False
        rows = without(self.table.last_rows[:-1], steps.flags.ends).tolist()
        linked = sum(bool(steps.states_chain(row, row + 1)[0]) for row in rows)
        return 2 * linked > len(rows) and (linked > priors.FEW_ROWS or not states_recur(sample(steps.now)))

    def _in_order(self, reading: Reading, groups: Groups) -> Reading:
        """The reading with the groups' table, in the order of the steps if a column is given or found to hold them."""
        plain = replace(reading, table=groups.table)
        is_sure = self._named_step and (self.key or ((slot := self.table.slot(self._named_step)) and slot.is_time))
        if "step" in self._pinned or is_sure:
            step = self._layout.step if "step" in self._pinned else self._named_step
            return self._sorted(reading, groups, step) if step else plain
        for label in [self._named_step] if self._named_step else self._step_candidates():
            with suppress(LayoutMismatchError):
                if found := self._if_it_orders(self._sorted(reading, groups, label), plain):
                    return found
        return plain

    def _with_restarts(self, reading: Reading) -> Reading:
        """The reading with a counter as its step, if it shows where episodes start by going back to its first."""
        label = next((one for one in self._step_candidates() if names.stem(one) in names.STEP_STEMS), None)
        if label is None or "step" in self._pinned or self.key or "next_observations" in self.roles.values():
            return reading
        steps = self._steps(reading.table, label)
        if steps.step is None or not len(restarts := steps.faults.restarts) or len(steps.step.absent_rows(nan=True)):
            return reading
        firsts = steps.step.values_at(union(np.zeros(1, np.int64), restarts + 1))
        is_counter = steps.faults.is_exact and not len(steps.faults.repeats) and (firsts == firsts[0]).all()
        return reading.with_layout(step=label) if is_counter else reading

    def _sorted(self, reading: Reading, groups: Groups, label: str) -> Reading:
        steps = self._steps(table := groups.sorted_by(label), label)
        repeats = without(steps.faults.repeats, steps.flags.ends)
        if len(repeats) > max(priors.RARE * table.rows, priors.FEW_ROWS):
            raise LayoutMismatchError(
                f"{label} can't be the step: it repeats in {counted(len(repeats), 'row')} of {table.rows:,}, first "
                f"at {steps.where(int(repeats[0]))}. If another column tells those rows apart, add it, as in "
                "episode=unit+run; if they are in order already, leave step= out",
                "step",
            )
        return replace(reading.with_layout(step=label), table=table)

    def _step_candidates(self) -> list[str]:
        dates = [label for label, slot in self.table.slots.items() if label not in self.roles and slot.is_time]
        # Beside dates, a time is the time of day.
        days = [label for label in dates if names.stem(label) in ("date", "day")]
        named = [
            f"{days[0]}+{one.label}" if days and not one.is_time and _is_time_of_day(one) else one.label
            for one in clocks(self.table, self.roles)
        ]
        return list(dict.fromkeys([*named, *dates]))

    def _if_it_orders(self, ordered: Reading, plain: Reading) -> Reading | None:
        """A column that was not given as the step may be a duration, a countdown, or the logger's own clock."""
        label = ordered.layout.step
        steps = self._steps(ordered.table, label)
        is_counter = names.stem(label) in names.STEP_STEMS or label == self._named_step
        if ordered.table is plain.table:
            return ordered if steps.faults.is_exact or (is_counter and steps.faults.spacing) else None
        apart, apart_before = (_unlinked(self._steps(_first_rows(one.table))) for one in (ordered, plain))
        if apart != apart_before:
            return ordered if apart < apart_before else None
        # Ends and breaks that stay as many can't speak for it, but states that change less from row to row do.
        after, before = (self._roughness(one.table) for one in (ordered, plain))
        if SMOOTHER * after < before:
            return ordered
        step = step_slot(plain.table, label)
        assert step is not None
        # Backwards, states change just as much.
        is_in_order = before < min(after, 1 / SMOOTHER) and not _falls(step)
        # An hour that wraps, or a countdown, is as regular as it stands.
        if is_in_order or not (is_counter or _is_time(step) or (steps.faults.is_exact and not _is_regular(step))):
            return None
        if is_counter or (_is_time(step) and _names_time(label)):
            return _guessed(ordered, "step", "none")
        return ordered.with_layout(guess=True, step=label).with_fact("odd_step", column=label)

    def _roughness(self, table: Table) -> float:
        """Of neighbouring states, within the first episodes."""
        slot = table.slot(next((label for label, role in self.roles.items() if role == "observations"), ""))
        if slot is None or not slot.parts:
            return 1.0
        states, key = sample(slot), table.slot(self.key.label) if self.key else None
        groups = first_groups(table, key, len(states))
        # The sample may end within an episode, and so hold other rows of it in another order.
        is_whole = (groups != groups[-1]) | (len(states) == table.rows or groups[0] == groups[-1])
        rows = np.flatnonzero((groups[1:] == groups[:-1]) & is_whole[1:])
        return roughness(states, rows, rows + 1)

    def _if_it_links(self, grouped: Reading, apart: int, groups: int) -> Reading | None:
        """The grouped reading, if it links most of the stretches that stood `apart` to another of their group."""
        steps = self._steps(grouped.table, grouped.layout.step)
        if _unlinked(steps) > (apart + groups) / 2:
            return None
        is_shown = steps.after is not None or steps.faults.spacing or 2 * len(steps.flags.ends) >= groups
        if is_shown or self._is_key_given:
            return grouped
        return _guessed(grouped, "grouped", "no") if apart * SHORT_RUN > self.table.rows else None

    def _left_apart(self, groups: Groups) -> Reading:
        """The rows as they stand, with each stretch of one id as an episode."""
        assert self.key is not None
        reading = replace(self._reading, table=as_one_piece(self.table) if self._layout.parts else self.table)
        steps = self._steps(reading.table) if groups.runs * SHORT_RUN <= self.table.rows else None
        if steps and (steps.after is not None or 2 * len(steps.flags.ends) >= groups.runs):
            return reading
        return reading.with_fact("ids_recur", column=self.key.label, count=groups.runs - len(groups.sizes))


def _names_time(label: str) -> bool:
    return names.stem(label.rpartition("+")[2]) in names.TIME_STEMS


def _is_time(step: Slot) -> bool:
    return step.is_time or bool(sample(step).min() > LEAST_UNIX_TIME)


def _falls(step: Slot) -> bool:
    return bool((rises_of(sample(step)[:, 0]) < 0).mean() > priors.MOST)


def _is_regular(step: Slot) -> bool:
    rises = rises_of(sample(step)[:, 0])
    return bool(np.isclose(rises, np.median(rises)).mean() > 1 - priors.RARE)


def _is_time_of_day(slot: Slot) -> bool:
    values = sample(slot)
    return names.stem(slot.label) == "time" and values.dtype.kind == "f" and 0 <= values.min() <= values.max() <= DAY


def _unlinked(steps: Steps) -> int:
    """How many rows are not continued by the following one."""
    return len(union(steps.known_ends, steps.breaks, steps.gaps))


def _guessed(reading: Reading, key: str, otherwise: str) -> Reading:
    reading = reading.with_layout(guess=True, **{key: getattr(reading.layout, key)})
    return reading.with_fact(
        "guessed", setting=f"{key} = {value_text(reading.layout, key)}", undone=f"{key}={otherwise}"
    )


def _first_rows(table: Table) -> Table:
    """Enough to compare two orders by. In the wrong one every row is a break, and takes memory."""
    return table.rearranged(
        [[(start, min(stop, COMPARED_ROWS))] for start, stop in table.spans if start < COMPARED_ROWS]
    )
