"""Builds the table that a value holds, whichever way it holds it."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from replaycli.errors import InputError
from replaycli.reporting import counted
from replaycli.sources.columns import Column, spans_of
from replaycli.sources.flat_columns import regrouped
from replaycli.sources.names import role_of
from replaycli.sources.tables.beside import add_neighbours, add_priorities
from replaycli.sources.tables.columnar import table_of_columns
from replaycli.sources.tables.holder import Holder
from replaycli.sources.tables.lanes import lane_count, separate_lanes
from replaycli.sources.tables.packed import table_of_packed
from replaycli.sources.tables.rings import note_ring, trim_unwritten
from replaycli.sources.tables.rows import filled_positions, table_of_rows
from replaycli.sources.tables.shapes import Shape, key_of_rows, numbered_members
from replaycli.sources.tables.stacking import stack_slot
from replaycli.sources.tables.table import Pieces, Slot, Table
from replaycli.sources.tables.trajectories import table_of_trajectories
from replaycli.sources.values import SEQUENCES, Where, children, is_array, is_filler, length_of, plain


def build_table(
    value: Any, shape: Shape, where: Where, holders: Sequence[Holder], wanted: Collection[str], used: set[Where]
) -> Table:
    """The table in `value`, which lies in `holders`, nearest first. What goes into it is added to `used`."""
    node = plain(value)
    if shape in (Shape.COLUMNS, Shape.COLUMNS_OF_EPISODES):
        table = _from_columns(node, shape, where, holders, wanted, used)
    else:
        if isinstance(node, Mapping):
            members = numbered_members(node) or []
            taken = {id(member) for member in members}
            used.update((*where, key) for key, member in children(node).items() if id(member) in taken)
            node = members
        else:
            used.add(where)
        table = _from_items(node, shape, holders, used, value.maxlen or -1 if isinstance(value, deque) else None)
    if shape in (Shape.LISTS_OF_ROWS, Shape.HOLDERS_OF_ROWS) and table.pieces is Pieces.EPISODES:
        _split_off_final_rows(table)
    if table.named:
        _join_numbered_columns(table)
    if (lanes := lane_count(table)) is not None:
        separate_lanes(table, lanes)
    return table


def _split_off_final_rows(table: Table) -> None:
    """An episode may end in a row that holds its final state, and None for the action."""
    holes = {label: np.flatnonzero(slot.missing) for label, slot in table.slots.items() if slot.missing is not None}
    ended = [label for label, rows in holes.items() if np.array_equal(rows, table.bounds[1:] - 1)]
    others = [slot for label, slot in table.slots.items() if label not in ended]
    # Where only the next state is None, the last row is a step like the others.
    if (
        not ended
        or np.diff(table.bounds).min() < 2
        or any(table.slots[label].shapes == others[0].shapes for label in ended if others)
    ):
        return
    later = [(start + 1, stop) for start, stop in table.spans]
    following = {slot.label: slot.through(lambda column: spans_of(column, later)).parts for slot in others}
    table.rearrange([[(start, stop - 1)] for start, stop in table.spans])
    table.slots |= {label: replace(table.slots[label], after=parts or None) for label, parts in following.items()}
    table.remarks.note("each episode's last row holds no step, only the values after the one before")


def _join_numbered_columns(table: Table) -> None:
    plain_slots = {
        label: slot for label, slot in table.slots.items() if slot.is_scalar and slot.missing is None and not slot.after
    }
    columns = regrouped({label: plain_slots[label].column if label in plain_slots else None for label in table.slots})
    table.slots = {label: table.slots.get(label) or Slot(label, {"": column}) for label, column in columns.items()}


def _from_items(items: Any, shape: Shape, holders: Sequence[Holder], used: set[Where], maxlen: int | None) -> Table:
    holder = holders[0] if holders else None
    slots = length_of(items) or 0
    if shape is Shape.PACKED:
        table = _from_packed(items)
        if table.pieces is Pieces.STREAMS:
            trim_unwritten(table, holder)
            add_neighbours(table, holders, np.arange(table.rows), slots, used)
    elif shape is Shape.ROWS:
        table = table_of_rows([items], Pieces.STREAMS)
        positions = np.arange(slots) if table.rows == slots else filled_positions(items)
        add_neighbours(table, holders, positions, slots, used)
    else:
        filled = [plain(item) for item in items if not is_filler(item)]
        if shape is Shape.TRAJECTORIES:
            table = table_of_trajectories(filled)
        elif shape is Shape.HOLDERS_OF_ROWS:
            table = _from_holders_of_rows(filled)
        elif odd := [number for number, item in enumerate(filled) if not isinstance(item, SEQUENCES)]:
            raise InputError(f"item {odd[0]} is a {type(filled[odd[0]]).__name__}, where others are lists of rows")
        elif _are_windows(filled):
            table = table_of_rows([[window[0] for window in filled]], Pieces.STREAMS)
            table.remarks.note("each item is a window that starts one step later, so its first row was taken")
        else:
            table = table_of_rows(filled, Pieces.EPISODES)
        if len(filled) < slots:
            table.remarks.note(f"skipped {counted(slots - len(filled), 'unfilled slot')} of the outer list")
    note_ring(table, holder, slots, maxlen)
    return table


def _are_windows(lists: list[Any]) -> bool:
    """Whether each list starts with the very row that came second in the last, as PFRL keeps its n-step returns."""
    overlapping = all(one[1] is other[0] for one, other in pairwise(lists) if len(one) > 1)
    return len(lists) > 2 and overlapping


def _from_holders_of_rows(episodes: list[Any]) -> Table:
    key = key_of_rows(episodes[0])
    members = [children(episode) for episode in episodes]
    lists = [plain(episode.get(key or "")) for episode in members]
    if odd := [number for number, rows in enumerate(lists) if not isinstance(rows, SEQUENCES)]:
        raise InputError(f"item {odd[0]} holds no list of rows, as the others do")
    table = table_of_rows(lists, Pieces.EPISODES)
    details = [{name: value for name, value in episode.items() if name != key} for episode in members]
    table.keep_for_episodes(stack_slot("the episodes' other values", details, table.remarks))
    return table


def _from_packed(items: Any) -> Table:
    if is_array(items) and len(items.shape) == 2:
        return table_of_packed([items], whole=True)
    if is_array(items):
        return table_of_packed([_Member(items, number) for number in range(items.shape[0])], whole=False)
    members = [plain(item) for item in items if not is_filler(item)]
    for number, member in enumerate(members):
        if not is_array(member) or (len(member.shape), member.shape[-1]) != (
            len(members[0].shape),
            members[0].shape[-1],
        ):
            raise InputError(f"the arrays are ragged: item {number} does not have the first one's shape")
    if len(members[0].shape) == 1:
        return table_of_packed([np.array([member[:] for member in members])], whole=True)
    return table_of_packed(members, whole=False)


def _from_columns(
    node: Any, shape: Shape, where: Where, holders: Sequence[Holder], wanted: Collection[str], used: set[Where]
) -> Table:
    own = Holder(where, children(node))
    if shape is Shape.COLUMNS:
        table, keys = table_of_columns(node, wanted)
    else:
        table, keys = _from_columns_of_episodes(own.members, named=isinstance(node, Mapping))
    used.update((*where, key) for key in keys)
    # The counters stand beside the columns, or one level further out.
    holder = own if own.cursors or own.sizes or not holders else holders[0]
    slots = table.rows
    if table.pieces is Pieces.STREAMS:
        trim_unwritten(table, holder)
        add_priorities(table, [own, *holders], np.arange(table.rows), slots, used)
        deques = [member for key, member in own.members.items() if key in keys and isinstance(member, deque)]
        note_ring(table, holder, slots, deques[0].maxlen or -1 if deques else None)
    elif shape is Shape.COLUMNS_OF_EPISODES:
        _trim_unwritten_episodes(table, holder)
    return table


def _from_columns_of_episodes(members: dict[str, Any], *, named: bool) -> tuple[Table, list[str]]:
    columns = {key: plain(value) for key, value in members.items()}
    lengths = {key: length_of(value) for key, value in columns.items()}
    count = next(
        size
        for key, size in lengths.items()
        if size and (not named or role_of(key) in ("observations", "actions", "rewards"))
    )
    keys = [key for key, size in lengths.items() if size == count]
    records = [{key: _episode_of(columns[key], number) for key in keys} for number in range(count)]
    return table_of_trajectories(records if named else [tuple(record.values()) for record in records]), keys


def _episode_of(column: Any, number: int) -> Any:
    if isinstance(column, Mapping):
        return {key: _episode_of(plain(member), number) for key, member in column.items()}
    if isinstance(column, (*SEQUENCES, np.ndarray)):
        return column[number] if number < len(column) else None
    if is_array(column):
        return _Member(column, number) if len(column.shape) > 1 else column[number : number + 1][0]
    return None


def _trim_unwritten_episodes(table: Table, holder: Holder) -> None:
    spans = table.spans
    columns = [part for slot in table.slots.values() for part in slot.parts.values() if len(part.shape) > 1]
    filled = len(spans)
    while filled > 1 and columns and not any(column[slice(*spans[filled - 1])].any() for column in columns):
        filled -= 1
    if filled < len(spans):
        table.rearrange([[span] for span in spans[:filled]])
        table.remarks.note(f"left out the last {counted(len(spans) - filled, 'episode')}: all zeros, so unwritten")
    note_ring(table, holder, len(spans))


class _Member:
    """`column[number]`, read only when its rows are wanted."""

    def __init__(self, column: Column, number: int) -> None:
        self._column, self._number = column, number
        self.shape, self.dtype = column.shape[1:], column.dtype

    def __getitem__(self, rows: slice, /) -> Any:
        return self._column[self._number : self._number + 1][0][rows]
