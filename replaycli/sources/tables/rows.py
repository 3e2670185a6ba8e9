"""Tables from lists of rows, each a tuple, list, namedtuple, dict or object."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from operator import itemgetter
from typing import Any

import numpy as np

from replaycli.errors import InputError
from replaycli.reporting import counted
from replaycli.schema import Array, Field
from replaycli.sources.columns import AnnotatedColumn
from replaycli.sources.facts import Fact, fact
from replaycli.sources.tables.stacking import RowName, kept_keys, stack_slot
from replaycli.sources.tables.table import Slot, Table, bounds_of
from replaycli.sources.values import SEQUENCES, children, is_filler, plain

BATCH_ROWS = 2048


def filled_positions(items: Sequence[Any]) -> Array:
    """Where a list holds rows, rather than the None or 0 that it was preallocated with."""
    return np.flatnonzero([not is_filler(item) for item in items])


def table_of_rows(lists: Sequence[Sequence[Any]]) -> Table:
    """A table with one piece from each list of rows. Fillers are skipped, and all rows are copied into arrays."""
    facts: list[Fact] = []
    if len(lists) == 1 and (slots := _regular_slots(lists[0])):
        description = f"{counted(len(lists[0]), 'row')} of {counted(len(slots), 'slot')}"
        return Table(slots, bounds_of([len(lists[0])]), description, False)
    positions = [filled_positions(items) for items in lists]
    rows: list[Any] = []
    for items, filled in zip(lists, positions, strict=True):
        rows += items if len(filled) == len(items) else [items[position] for position in filled]
    if unfilled := sum(map(len, lists)) - len(rows):
        facts.append(fact("unfilled", count=unfilled))
    if not rows:
        raise InputError("the buffer is empty")
    firsts = np.cumsum([0, *map(len, positions)])

    def row_name(row: int) -> str:
        number = int(np.searchsorted(firsts, row, side="right")) - 1
        return f"row {positions[number][row - firsts[number]]}" + (f" of list {number}" if len(lists) > 1 else "")

    if not set(map(type, rows)) <= {tuple, list, dict}:
        rows = [plain(row) for row in rows]
    named = isinstance(rows[0], Mapping)
    slots = _named_slots(rows, facts, row_name) if named else _positional_slots(rows, facts, row_name)
    description = f"{counted(len(rows), 'row')} of {counted(len(slots), 'named value' if named else 'slot')}"
    return Table(slots, bounds_of(np.diff(firsts)), description, named, facts=tuple(facts))


def _regular_slots(rows: Sequence[Any]) -> dict[str, Slot] | None:
    """The quick way for a long list of like tuples: a few at a time, so that each row is fetched from memory once.

    None if anything is irregular, which the careful way then deals with or names.
    """
    columns: list[Array] = []
    boxed: list[bool] = []
    for start in range(0, len(rows) if len(rows) > BATCH_ROWS else 0, BATCH_ROWS):
        batch, facts = rows[start : start + BATCH_ROWS], list[Fact]()
        if not set(map(type, batch)) <= {tuple, list}:
            batch = [plain(row) for row in batch]
        if not set(map(type, batch)) <= {tuple, list} or set(map(len, batch)) != {len(columns or batch[0])}:
            return None
        slots = [stack_slot("", values, facts) for values in zip(*batch, strict=True)]
        if facts or any(list(slot.parts) != [""] or slot.missing is not None for slot in slots):
            return None
        columns = columns or [Field.of(slot.column).empty(len(rows)) for slot in slots]
        boxed = boxed or [slot.boxed for slot in slots]
        for column, slot in zip(columns, slots, strict=True):
            if Field.of(column) != Field.of(slot.column) or isinstance(slot.column, AnnotatedColumn):
                return None
            column[start : start + BATCH_ROWS] = slot.column[:]
    return {str(place): Slot(str(place), {"": column}, boxed=boxed[place]) for place, column in enumerate(columns)}


def _named_slots(rows: list[Any], facts: list[Fact], row_name: RowName) -> dict[str, Slot]:
    for number, row in enumerate(rows):
        if not isinstance(row, Mapping):
            raise InputError(f"{row_name(number)} is a {type(row).__name__}, where the first row has named values")
    if not all(type(key) is str for key in set().union(*rows)):
        rows = [children(row) for row in rows]
    keys = kept_keys("", rows, facts)
    return {key: stack_slot(key, [row.get(key) for row in rows], facts, row_name) for key in keys}


def _positional_slots(rows: list[Any], facts: list[Fact], row_name: RowName) -> dict[str, Slot]:
    if not set(map(type, rows)) <= set(SEQUENCES):
        number = next(number for number, row in enumerate(rows) if not isinstance(row, SEQUENCES))
        raise InputError(f"{row_name(number)} is a {type(rows[number]).__name__}, where other rows are tuples")
    if len(set(map(len, rows))) > 1:
        usual = Counter(map(len, rows)).most_common(1)[0][0]
        number = next(number for number, row in enumerate(rows) if len(row) != usual)
        raise InputError(
            f"the rows are ragged: {row_name(number)} has {counted(len(rows[number]), 'slot')}, where most have {usual}"
        )
    slots = [
        stack_slot(str(position), list(map(itemgetter(position), rows)), facts, row_name)
        for position in range(len(rows[0]))
    ]
    return {str(position): replace(slot, label=str(position)) for position, slot in enumerate(_flattened(slots))}


def _flattened(slots: list[Slot]) -> list[Slot]:
    """Open up nested rows, such as `[[s, a, r, s2], done]`. A tuple that comes twice is an observation, and stays."""
    opened = []
    for slot in slots:
        keys = list(dict.fromkeys(suffix.split("/")[1] for suffix in slot.parts if suffix))
        has_twin = sum(other.shapes == slot.shapes for other in slots) > 1
        if has_twin or keys != [str(position) for position in range(len(keys))] or len(keys) < 2:
            opened.append(slot)
            continue
        for key in keys:
            parts = {suffix[len(key) + 1 :]: part for suffix, part in slot.parts.items() if suffix.split("/")[1] == key}
            boxed = any(len(part.shape) > 1 for part in parts.values())
            opened.append(replace(slot, parts=parts, boxed=boxed))
    return opened if len(opened) == len(slots) else _flattened(opened)
