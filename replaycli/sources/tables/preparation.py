"""Gives a table the columns that its roles call for: vectors joined, text comparable, and absent values understood."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from replaycli.sources import names
from replaycli.sources.cells import as_numbers
from replaycli.sources.columns import Column, Mapped, annotations_of, described, nan_counts, rows_where, with_one_table
from replaycli.sources.layout import Layout
from replaycli.sources.tables.joins import with_joins
from replaycli.sources.tables.table import Slot, Table
from replaycli.sources.user_map import UserMap, mapped_labels


def with_columns_for(table: Table, layout: Layout, user_map: UserMap) -> tuple[Table, dict[str, str]]:
    """The table, and the roles that --map or the layout gives its named columns, by label."""
    if not table.named:
        return _with_one_vocabulary(table), {}
    given = dict(zip(user_map.targets, user_map.names, strict=True)) if user_map.targets else dict(layout.columns)
    # A --map without pairs counts the columns, and a layout has listed them.
    by_position = bool(user_map.names and not user_map.targets)
    table = with_joins(table, given, usual=not layout.library, further=not by_position, complete=bool(layout.columns))
    if by_position and len(labels := mapped_labels(table)) == len(user_map.names):
        given = dict(zip(labels, user_map.names, strict=True))
    roles = {label: names.role_of(label) for label in table.slots}
    roles |= {label: role for label, (role, _) in table.known_roles.items()} | given
    slots = {label: _as_role_needs(slot, roles[label], is_given=label in given) for label, slot in table.slots.items()}
    return _with_one_vocabulary(replace(table, slots=slots)), given


def _as_role_needs(slot: Slot, role: str | None, *, is_given: bool) -> Slot:
    """Text that spells a reward or a flag as numbers; and an absent flag or next state as a None would be."""
    if list(slot.parts) != [""] or slot.after or role is None:
        return slot
    column = annotations_of(slot.column)
    if is_given and role in (*names.NUMBER_ROLES, *names.FLAG_ROLES) and column.labels and not column.doubt:
        # Absent text is empty, and its filler is never read.
        texts = [label or "0" if column.absent is not None else label for label in column.labels]
        if (numbers := as_numbers(texts)) is not None:
            column = annotations_of(described(column, values=Mapped(column.values, numbers.take), labels=None))
            slot = replace(slot, parts={"": described(column)})
    is_flag = role in names.END_ROLES and column.labels is None and (is_given or column.dtype.kind == "b")
    if column.absent is None or slot.missing is not None or not (is_flag or role == "next_observations"):
        return slot
    missing = np.array(column.absent[:])
    if column.dtype.kind == "f":
        # One sensor that failed leaves the rest of a next state known.
        missing[rows_where(column, lambda rows: nan_counts(rows) < slot.width)] = False
    return replace(slot, parts={"": described(column, absent=None)}, missing=missing) if missing.any() else slot


def _with_one_vocabulary(table: Table) -> Table:
    """The table with one code for a text in all columns, so that they can be compared, and 0 for none, a blank."""
    slots = [one for slot in table.slots.values() for one in (slot, slot.after) if one]
    texts = [part for slot in slots for part in slot.parts.values() if annotations_of(part).labels is not None]
    if not texts:
        return table
    blank = described(np.zeros(0, np.int32), labels=("",))
    recoded: Mapping[int, Column] = dict(zip(map(id, texts), with_one_table([blank, *texts])[1:], strict=True))

    def in_vocabulary(slot: Slot) -> Slot:
        parts = {suffix: recoded.get(id(part), part) for suffix, part in slot.parts.items()}
        return replace(slot, parts=parts, after=slot.after and in_vocabulary(slot.after))

    return replace(table, slots={label: in_vocabulary(slot) for label, slot in table.slots.items()})
