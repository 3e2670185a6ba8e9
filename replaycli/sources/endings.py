"""From a source's flags, whatever their sense and overlap, to the rows that are terminals and timeouts."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from replaycli.reporting import counted
from replaycli.schema import Array
from replaycli.sources.columns import Column, rows_where, slices
from replaycli.sources.names import CONTINUES, DONES, EPISODE_ENDS, EPISODE_LABELS, EPISODE_STARTS, MASKS, role_of
from replaycli.sources.roles.role import Roles, slot_with
from replaycli.sources.tables.table import Table

NO_ROWS: Array = np.empty(0, np.int64)


@dataclass(frozen=True)
class Endings:
    """Ascending row numbers."""

    terminals: Array
    timeouts: Array
    relabelled: Array
    """Rows after which the source's own episode number changes."""
    stated: bool
    """Whether the source has any flag at all."""
    complete: bool
    """Whether it has a flag that time limits are sure to set."""
    notes: tuple[str, ...]


def read_endings(table: Table, roles: Roles) -> Endings:
    def rows_of(role: str, *, zero: bool = False) -> Array | None:
        slot = slot_with(role, table, roles)
        return None if slot is None else _set_rows(slot.column, zero=zero)

    notes = []
    terminals, dones, timeouts = rows_of("terminals"), rows_of(DONES), rows_of("timeouts")
    if terminals is None:
        terminals = rows_of(MASKS, zero=True)
    if timeouts is None and (found := _timeouts_in_infos(table, roles)):
        timeouts = found[1]
        notes.append(f"{found[0]} gives the timeouts")
    ends, starts = rows_of(EPISODE_ENDS), rows_of(EPISODE_STARTS)
    if ends is None:
        ends = rows_of(CONTINUES, zero=True)
    if starts is not None:
        ends = np.union1d(NO_ROWS if ends is None else ends, np.setdiff1d(starts, table.bounds) - 1)
    labels = slot_with(EPISODE_LABELS, table, roles)
    complete = timeouts is not None or ends is not None or labels is not None
    timeouts = NO_ROWS if timeouts is None else timeouts

    after = slot_with("next_observations", table, roles)
    if terminals is None and dones is None and after is not None and after.missing is not None:
        terminals = np.flatnonzero(after.missing)
        notes.append(f"the next state is None in {counted(len(terminals), 'row')}, which are taken for terminals")
    stated = complete or terminals is not None or dones is not None
    if terminals is None and dones is not None:
        # A done flag that is set at every timeout means "either"; otherwise it means "terminated".
        terminals = np.setdiff1d(dones, timeouts) if np.isin(timeouts, dones).all() else dones
    elif dones is not None:
        ends, complete = np.union1d(NO_ROWS if ends is None else ends, dones), True
    terminals = NO_ROWS if terminals is None else terminals
    if ends is not None:
        timeouts = np.union1d(timeouts, np.setdiff1d(ends, terminals))
    relabelled = NO_ROWS if labels is None else _changes(labels.column)
    return Endings(terminals, timeouts, relabelled, stated, complete, tuple(notes))


def flagged_ends(table: Table, roles: Roles) -> Array:
    endings = read_endings(table, roles)
    return np.union1d(endings.terminals, endings.timeouts)


def _set_rows(column: Column, *, zero: bool = False) -> Array:
    # NaN stands for a value that a row's dict did not have.
    return rows_where(column, lambda rows: rows == 0 if zero else np.nan_to_num(rows) != 0)


def _timeouts_in_infos(table: Table, roles: Roles) -> tuple[str, Array] | None:
    """gym's TimeLimit wrapper reports in the info dict."""
    for label, slot in table.slots.items():
        for suffix, part in slot.parts.items() if label not in roles else ():
            if suffix and role_of(suffix[1:]) == "timeouts" and len(part.shape) == 1:
                return label + suffix, _set_rows(part)
    return None


def _changes(column: Column) -> Array:
    found, previous = [NO_ROWS], None
    for start, rows in slices(column):
        values = rows.reshape(-1)
        if previous is not None and values[0] != previous:
            found.append(np.array([start - 1]))
        found.append(np.flatnonzero(values[1:] != values[:-1]) + start)
        previous = values[-1]
    return np.concatenate(found)
