"""Preallocated buffers: which of their rows were written, and whether the oldest were overwritten."""

from __future__ import annotations

import numpy as np

from replaycli.errors import InputError
from replaycli.reporting import counted
from replaycli.schema import Field
from replaycli.sources.columns import Column
from replaycli.sources.names import squashed
from replaycli.sources.tables.holder import Holder
from replaycli.sources.tables.table import Pieces, Table
from replaycli.store.buffer import block_rows


def trim_unwritten(table: Table, holder: Holder | None) -> None:
    """Leave out the rows at the end of a table that were allocated but never written."""
    allocated = table.rows
    columns = [part for slot in table.slots.values() for part in slot.parts.values()]
    # Flags and priorities are often preallocated with ones, so judge by the widest column and its like.
    widest = max((Field.of(column).size for column in columns), default=0)
    telling = [column for column in columns if Field.of(column).size == widest]
    written = max((_rows_in_use(column) for column in telling), default=allocated)
    filled, witness = _stated_size(holder, written, allocated) if holder else (None, None)
    if filled is None:
        # With no counter, nothing may be set in a row; and one such row could be data.
        written = max((_rows_in_use(column) for column in columns), default=allocated)
        if allocated - written < 2 or not written or widest == 1:
            return
        filled = written
        table.remarks.warn(f"left out the last {counted(allocated - filled, 'row')}: all zeros, taken to be unwritten")
    elif not filled:
        raise InputError(f"the buffer is empty: its {witness} is 0")
    elif filled < allocated:
        table.remarks.note(f"{witness} is {filled:,}: left out {counted(allocated - filled, 'unwritten row')}")
    if filled < allocated:
        table.rearrange([[(0, filled)]])


def _stated_size(holder: Holder, written: int, allocated: int) -> tuple[int | None, str | None]:
    """The counter that the data bears out. Many count something else, so none is believed alone."""
    cursors, sizes = holder.cursors, holder.sizes
    if holder.full:
        return allocated, None
    counters = {key: value for key, value in {**sizes, **cursors}.items() if value < allocated}
    for key, value in counters.items():
        # The observation after the last step may have been written already.
        blank_beyond = written <= value or (written == value + 1 < allocated)
        agreed = key in sizes and any(other != key and cursor == value for other, cursor in cursors.items())
        agreed |= key in sizes and "size" in key.lower() and holder.capacity == allocated
        if blank_beyond or agreed or (holder.full is False and key in cursors):
            return value, key
    return (
        (allocated, None)
        if any(size >= allocated for size in sizes.values()) and written == allocated
        else (None, None)
    )


def _rows_in_use(column: Column) -> int:
    """One past the last row that holds anything but zeros."""
    step = block_rows([Field.of(column)])
    stop, size = column.shape[0], 1
    while stop > 0:
        start = max(stop - size, 0)
        used = np.flatnonzero(column[start:stop].reshape(stop - start, -1).any(axis=1))
        if len(used):
            return start + int(used[-1]) + 1
        stop, size = start, min(size * 16, step)
    return 0


def note_ring(table: Table, holder: Holder | None, slots: int, maxlen: int | None = None) -> None:
    """Record what is known of wrapping. `slots` is the length of the list or arrays, and `maxlen` a deque's."""
    used = len(table.bounds) - 1 if table.pieces is Pieces.EPISODES else table.rows
    if maxlen is not None:
        # A deque keeps time order, but a full one has dropped its oldest rows.
        table.starts_lost = table.pieces is Pieces.STREAMS and used == maxlen
        return
    capacity = holder.capacity if holder else None
    if used < slots or (capacity is not None and slots < capacity and not (holder and holder.full)):
        return
    cursors = {key: value for key, value in (holder.cursors if holder else {}).items() if value != used}
    if table.pieces is Pieces.STREAMS:
        table.may_have_wrapped = True
        table.other_counters = holder.counters(map(squashed, holder.members)) if holder else {}
        table.cursors = {key: value % used for key, value in cursors.items()}
    elif capacity == used and (turned := [(key, value % used) for key, value in cursors.items() if value % used]):
        key, oldest = turned[0]
        spans = table.spans
        table.rearrange([[span] for span in spans[oldest:] + spans[:oldest]])
        table.remarks.note(f"unrolled the ring of episodes, oldest first: {key} is {oldest:,}")
