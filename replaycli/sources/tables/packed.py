"""Tables from one array whose last axis packs all of a row's values side by side."""

from __future__ import annotations

from itertools import pairwise

import numpy as np

from replaycli.reporting import counted
from replaycli.schema import Array
from replaycli.sources.columns import Column, head, joined, part_of, reshaped
from replaycli.sources.flat_columns import SideBySide
from replaycli.sources.tables.table import Pieces, Slot, Table, bounds_of

PACKED = "packed"
SAMPLE_ROWS = 2000


def table_of_packed(episodes: list[Column], *, whole: bool) -> Table:
    """A table of one slot, from arrays of shape (T, values): one for each episode, or the `whole` recording."""
    column = joined(episodes)
    layout = f"an array of {counted(column.shape[0], 'row')} and {counted(column.shape[1], 'column')}"
    if not whole:
        layout += f" in {counted(len(episodes), 'episode')}"
    bounds = bounds_of([episode.shape[0] for episode in episodes])
    return Table(
        {PACKED: Slot(PACKED, {"": column})}, bounds, layout, False, Pieces.STREAMS if whole else Pieces.EPISODES
    )


def pack(table: Table) -> None:
    """Join unnamed slots that each hold one number, so that a field may span several of them."""
    slots = [slot for label, slot in table.slots.items() if label.isdigit()]
    if slots and not table.named and all(slot.is_scalar and slot.missing is None and not slot.after for slot in slots):
        column = SideBySide([reshaped(slot.column, ()) for slot in slots], (len(slots),))
        table.slots = {PACKED: Slot(PACKED, {"": column})} | {
            label: slot for label, slot in table.slots.items() if not label.isdigit()
        }


def is_packed(table: Table) -> bool:
    return PACKED in table.slots and not table.named


def unpack(table: Table, ranges: list[tuple[int, int]]) -> None:
    """Cut the packed slot at these column ranges. Columns outside them become slots too, so that none is lost."""
    column = table.slots.pop(PACKED).column
    edges = sorted({0, column.shape[1], *(edge for span in ranges for edge in span)})
    rest = [
        (start, stop) for start, stop in pairwise(edges) if not any(first <= start < last for first, last in ranges)
    ]
    slots = {}
    for start, stop in sorted({*ranges, *rest}):
        label = range_label(start, stop)
        slots[label] = Slot(label, {"": part_of(column, start if stop == start + 1 else slice(start, stop))})
    table.slots = slots | table.slots


def range_label(start: int, stop: int) -> str:
    return str(start) if stop == start + 1 else f"{start}:{stop}"


def ranges_by_evidence(table: Table) -> list[tuple[int, int]] | None:
    """Column ranges for `[state, action, reward, next state]` and its kin, where the states are seen to chain."""
    values = head(table.slots[PACKED].column, SAMPLE_ROWS)
    width = values.shape[1]
    if len(values) < 8:
        return None

    def follows(now: int, after: int) -> bool:
        return bool((values[:-1, after] == values[1:, now]).mean() > 0.6)

    moving = [column for column in range(width // 2) if (values[1:, column] != values[:-1, column]).mean() > 0.6]
    shifts = [
        shift
        for shift in range(1, width)
        if moving and moving[0] + shift < width and follows(moving[0], moving[0] + shift)
    ]
    if len(shifts) != 1:
        return None
    shift, size = shifts[0], 0
    while size < min(shift, width - shift) and follows(size, size + shift):
        size += 1
    # An action that seldom changes may seem to chain with a flag; a state ends with a column that is no flag.
    while size > 1 and np.isin(values[:, shift + size - 1], (0, 1)).all() and shift + size == width:
        size -= 1
    others = [column for column in range(size, width) if not shift <= column < shift + size]
    if not size or len(others) < 2:
        return None
    flagged = len(others) > 2 and np.isin(values[:, others[-1]], (0, 1)).all()
    actions, singles = (others[:-2], others[-2:]) if flagged else (others[:-1], others[-1:])
    # Several action columns could as well be an action, a reward and a cost, unless a flag closes the row.
    if actions[-1] - actions[0] >= len(actions) or (len(actions) > 1 and not flagged and shift + size < width):
        return None
    # Or the flag is a sparse reward, and the reward the action's last column.
    if flagged and _on_one_scale(values[:, actions[-1]], values[:, singles[0]]):
        return None
    return [(0, size), (shift, shift + size), (actions[0], actions[-1] + 1), *((n, n + 1) for n in singles)]


def _on_one_scale(one: Array, other: Array) -> bool:
    spreads = sorted([float(one.std()), float(other.std())])
    return spreads[1] < 3 * spreads[0] and abs(float(one.mean() - other.mean())) < spreads[1]
