"""A table whose columns have their roles, and the rows at which its flags and its states end episodes.

Each measurement takes one pass, block by block, and is kept as row numbers, so memory is per episode.
"""

import shlex
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from replaycli.episodes.succession import same_states
from replaycli.reporting import counted
from replaycli.schema import Array, Field
from replaycli.sources import names
from replaycli.sources.agents import shared_agents
from replaycli.sources.columns import NO_ROWS, Column, Spliced, annotations_of, rows_where, zeros_like
from replaycli.sources.facts import column_name
from replaycli.sources.flag_values import invalid_flag_rows, is_raised, is_set
from replaycli.sources.layout import Layout, LayoutMismatchError
from replaycli.sources.ragged import odd_length, with_one_width
from replaycli.sources.row_sets import are_in, common, union, without
from replaycli.sources.step_numbers import StepFaults, step_faults, step_slot
from replaycli.sources.tables.joins import no_column
from replaycli.sources.tables.table import NOTHING, Slot, Table
from replaycli.sources.wholes import PARTED_ROLES, has_parts, odd_parts, raised_parts, whole_slot
from replaycli.store.buffer import block_rows

STEP_ROLES = ("actions", *names.NUMBER_ROLES, *names.FLAG_ROLES)


@dataclass(frozen=True)
class Flags:
    """What a source's flags say, whatever their sense and overlap, as ascending row numbers."""

    terminals: Array
    timeouts: Array
    id_changes: Array
    """Rows after which the source's own episode number changes."""
    stated: bool
    """Whether the source has any flag at all."""
    complete: bool
    """Whether it has a flag that time limits are sure to set."""
    from_none: bool
    """Whether the terminals are the rows whose next state is None."""

    @property
    def ends(self) -> Array:
        return union(self.terminals, self.timeouts)


class Steps:
    """An arranged table's slots by role. `now` is the observations, and `after` the next ones if the source has them.

    Raises LayoutMismatchError, naming any row at fault, if a column can't have the role that the layout gives it.
    """

    def __init__(self, table: Table, layout: Layout) -> None:
        self.table, self._has_agents = table, bool(layout.agents)
        self.slots: dict[str, Slot] = {}
        """By role. Of a value in parts, this is the whole."""
        self.parted: dict[str, Slot] = {}
        """The slots that hold parts, by role."""
        self.by_label: dict[str, Slot] = {}
        # Whether the agents' time is up depends on their other flags.
        for label, role in sorted(layout.columns, key=lambda pair: pair[1] == "timeouts"):
            if (slot := _slot_for(role, label, table)) is None:
                raise LayoutMismatchError(no_column(label, table.slots), f"column {label}")
            if has_parts(slot, role):
                _check_parts(slot, role, table, layout)
                self.parted[role], slot = slot, whole_slot(slot, role, self.parted)
            if role != names.DROPPED:
                _check_fit(slot, role, table, layout)
            self.slots |= dict.fromkeys(role.split("+"), slot)
            self.by_label[label] = slot
        self.step = step_slot(table, layout.step) if layout.step else None
        self.now = self.slots["observations"]
        self.after = self.slots.get("next_observations", self.now.after)
        if self.after and (self.after.shapes, self.after.is_text) != (self.now.shapes, self.now.is_text):
            fault = f"it is {self.after.describe()}, where the observations are {self.now.describe()}"
            raise _unfit_but_renamable(self.after, "next_observations", fault)
        if self.after and self.now.is_padded:
            pairs = {key: with_one_width([part, self.after.parts[key]]) for key, part in self.now.parts.items()}
            self.now = replace(self.now, parts={key: pair[0] for key, pair in pairs.items()})
            self.after = replace(self.after, parts={key: pair[1] for key, pair in pairs.items()})

    @cached_property
    def agents(self) -> tuple[str, ...]:
        """Their names, if the values hold several."""
        return shared_agents(self.slots | self.parted)

    @cached_property
    def flags(self) -> Flags:
        flagged = {role: self.flagged_rows(role) for role in names.END_ROLES if role in self.slots}
        terminals, dones = flagged.get("terminals", flagged.get(names.MASKS)), flagged.get(names.DONES)
        timeouts, labels = flagged.get("timeouts", NO_ROWS), self.slots.get(names.EPISODE_LABELS)
        ends = [flagged[role] for role in (names.EPISODE_ENDS, names.CONTINUES) if role in flagged]
        if names.EPISODE_STARTS in flagged:
            ends.append(without(flagged[names.EPISODE_STARTS], self.table.bounds) - 1)
        nones = self.slots["next_observations"].missing if "next_observations" in self.slots else None
        from_none = terminals is None and dones is None and nones is not None
        if terminals is not None:
            # Beside terminals, done marks every end.
            ends += [] if dones is None else [dones]
        elif dones is not None:
            # A done flag that is set at every timeout means "either"; otherwise it means "terminated".
            terminals = without(dones, timeouts) if are_in(timeouts, dones).all() else dones
        else:
            terminals = NO_ROWS if nones is None else np.flatnonzero(nones)
        timeouts = union(timeouts, without(union(NO_ROWS, *ends), terminals))
        complete = "timeouts" in flagged or bool(ends) or labels is not None
        id_changes = NO_ROWS if labels is None else labels.changes()
        return Flags(terminals, timeouts, id_changes, complete or bool(flagged) or from_none, complete, from_none)

    @cached_property
    def known_ends(self) -> Array:
        """The rows after which the flags, the file's structure or its steps end an episode."""
        restarts = self._unchained(self.faults.restarts)
        return union(self.flags.ends, self.flags.id_changes, self.table.last_rows, restarts)

    @cached_property
    def faults(self) -> StepFaults:
        if self.step is None:
            return StepFaults()
        return step_faults(self.step, union(self.flags.id_changes, self.table.last_rows), self.flags.ends)

    @cached_property
    def gaps(self) -> Array:
        """The rows within an episode that the following row does not continue, since a step is missing or repeated."""
        return self._unchained(union(self.faults.gaps, without(self.faults.repeats, self.flags.ends)))

    @cached_property
    def breaks(self) -> Array:
        """Every row but the `gaps` whose next state is not the following row's state. The last row is not judged."""
        return without(self._all_breaks, self.gaps)

    def where(self, row: int) -> str:
        """A row by the source's own step and episode, for a message."""
        slots = (self.step, self.slots.get(names.EPISODE_LABELS))
        return " of ".join(f"{slot.label} {slot.shown(row)}" for slot in slots if slot)

    def _unchained(self, rows: Array) -> Array:
        """Those of some rows that the states don't show to go on."""
        return rows if self.after is None or not len(rows) else common(rows, self._all_breaks)

    @cached_property
    def _all_breaks(self) -> Array:
        step, last = block_rows(map(Field.of, self.now.parts.values())), self.table.rows - 1
        starts = range(0, last if self.after else 0, step)
        found = [row + np.flatnonzero(~self.states_chain(row, row + 1, min(step, last - row))) for row in starts]
        return np.concatenate([NO_ROWS, *found])

    def states_chain(self, start: int, following: int, rows: int = 1) -> Array:
        """(rows,) flags for whether the next state of row `start + i` is the state of row `following + i`."""
        assert self.after is not None
        equal = np.ones(rows, bool) if self.after.missing is None else ~self.after.missing[start : start + rows]
        for key, part in self.after.parts.items():
            same = same_states(part[start : start + rows], self.now.parts[key][following : following + rows])
            # An agent that leaves has a last next state, and then no state; one that joins has had none.
            for column, row in ((part, start), (self.now.parts[key], following)) if self._has_agents else ():
                same |= False if (absent := annotations_of(column).absent) is None else absent[row : row + rows]
            equal &= same
        return equal

    def flagged_rows(self, role: str) -> Array:
        """The rows in which the flag with this role is raised, moved back by its offset. Odd values don't count."""
        slot, bounds = self.slots[role], self.table.bounds
        rows = rows_where(slot.column, partial(is_raised, role=role))
        if slot.missing is not None:
            rows = rows[~slot.missing[rows]]
        if slot.per_episode:
            return common(rows, bounds - 1)
        moved = rows - self.table.offsets.get(slot.label, 0)
        return np.asarray(moved[np.searchsorted(bounds, moved, "right") == np.searchsorted(bounds, rows, "right")])

    def flag_parts(self, role: str) -> Column:
        """As `flagged_rows` for each agent: flags in the shape of the parts."""
        slot, rows = self.parted[role], self.table.rows
        parts = annotations_of(raised_parts(slot, role))
        if slot.per_episode:
            is_last = np.isin(np.arange(rows), self.table.last_rows)
            return replace(parts, values=(parts[:].T & is_last).T)
        if late := self.table.offsets.get(slot.label, 0):
            none = zeros_like(parts, abs(late))
            spans = [(parts, late, rows), (none, 0, late)] if late > 0 else [(none, 0, -late), (parts, 0, rows + late)]
            return replace(parts, values=Spliced(spans, parts.dtype))
        return parts


def _slot_for(role: str, label: str, table: Table) -> Slot | None:
    """Of T + 1 infos, the first is as a rule the reset's. A time limit in the one before the last shows otherwise."""
    slot = table.slot(label)
    is_early = (
        role == "timeouts" and slot and label not in table.slots and is_set(slot.values_at(table.last_rows)).any()
    )
    return table.slot(label, as_outcome=True) if role in ("costs", "timeouts") and not is_early else slot


def check_lengths(slot: Slot, role: str | None, layout: Layout) -> None:
    """Raises LayoutMismatchError if so few of a slot's rows differ in length that they are likelier to be at fault."""
    if not layout.ragged and (fault := next(filter(None, map(odd_length, slot.parts.values())), None)):
        advice = () if role in names.END_ROLES else ("--pin", "ragged=yes")
        way_out = f"; if that is as it should be, {' '.join(advice)} pads the rows" if advice else ""
        message = f"{column_name(slot.label)} is ragged: {fault}{way_out}"
        raise LayoutMismatchError(message, f"column {slot.label}", advice)


def _check_parts(slot: Slot, role: str, table: Table, layout: Layout) -> None:
    check_lengths(slot, role, layout)
    if role in names.END_ROLES and 2 * len(odd_parts(slot, role)) > table.rows:
        fault = f"it is {slot.describe()}, not one number a row, nor a flag of 0 or 1 for each agent"
        raise _unfit_but_renamable(slot, role, fault)


def _check_fit(slot: Slot, role: str, table: Table, layout: Layout) -> None:
    if not slot.parts:
        raise _unfit(slot, role, slot.unusable or NOTHING)
    if slot.doubt and role in (*names.VECTOR_ROLES, *names.NUMBER_ROLES, *names.FLAG_ROLES):
        raise _unfit(slot, role, slot.doubt)
    if role in (*names.NUMBER_ROLES, *names.FLAG_ROLES) and slot.is_text:
        raise _unfit_but_renamable(slot, role, f"it holds text, such as {slot.shown(0)}, not numbers")
    if role in (*names.VECTOR_ROLES, *PARTED_ROLES):
        check_lengths(slot, role, layout)
    if role in (*names.NUMBER_ROLES, *names.FLAG_ROLES) and not slot.is_scalar:
        raise _unfit_but_renamable(slot, role, f"it is {slot.describe()}, not one number a row")
    if slot.missing is not None and role in ("observations", "actions", *names.NUMBER_ROLES):
        fault = f"row {int(slot.missing.argmax())} holds None"
        if not layout.agents and any(map(names.names_agents, table.slots)):
            raise _unfit(slot, role, f"{fault}; if agents take turns, --agents joins their rows", "--agents")
        raise _unfit(slot, role, fault)
    # A float has NaN for that, and text the empty label.
    is_whole = slot.column.dtype.kind != "f" and not slot.is_text
    if role in ("observations", "actions") and is_whole and len(rows := slot.absent_rows()):
        raise _unfit(slot, role, f"it has no value in {counted(len(rows), 'row')}, first in row {rows[0]}")
    if role == "actions" and layout.agents and "" not in slot.parts and len(rows := slot.empty_rows()):
        raise _unfit(slot, role, f"no agent has one in {counted(len(rows), 'row')}, first in row {rows[0]}")
    if role == names.EPISODE_LABELS and len(rows := slot.absent_rows(nan=True)):
        fault = f"it has no value in {counted(len(rows), 'row')}, first in row {rows[0]}"
        raise _unfit_but_renamable(slot, role, fault)
    if role in names.FLAG_ROLES and role != "timeouts" and 2 * len(odd := invalid_flag_rows(slot)) > table.rows:
        raise _unfit(slot, role, f"it holds other values than 0 and 1, first in row {odd[0]}")
    if slot.after and role in STEP_ROLES:
        labels = [label for label, other in layout.columns if other in STEP_ROLES]
        spare = [(label, 0) for label in labels if getattr(table.slot(label), "after", None)]
        pin = "offsets=" + ", ".join(f"{label} {offset:+}" for label, offset in (*layout.offsets, *spare))
        fault = f"there is one more of them than steps; --pin {shlex.quote(pin)} leaves out the last, and +1 the first"
        raise _unfit(slot, role, fault, "--pin", pin)
    if slot.label in table.offsets and role not in names.END_ROLES:
        fault = "it has no spare value, so an offset would leave a row without one; final_rows = yes makes room"
        raise _unfit(slot, role, fault)


def _unfit_but_renamable(slot: Slot, role: str, fault: str) -> LayoutMismatchError:
    pair = f"extra={slot.label}"
    return _unfit(slot, role, f"{fault}; --map can give it another name, as in {pair}", "--map", pair)


def _unfit(slot: Slot, role: str, fault: str, *advice: str) -> LayoutMismatchError:
    message = f"{column_name(slot.label)} can't be the {role.replace('_', ' ')}: {fault}"
    return LayoutMismatchError(message, f"column {slot.label}", advice)
