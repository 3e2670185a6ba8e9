"""Gives a table the columns that its roles call for: vectors joined, text comparable, and absent values understood."""

import re
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from replaycli.sources import names
from replaycli.sources.cells import as_numbers
from replaycli.sources.columns import (
    Column,
    Mapped,
    SelectedRows,
    annotations_of,
    described,
    in_order_of,
    nan_counts,
    rows_where,
    with_one_table,
)
from replaycli.sources.layout import Layout
from replaycli.sources.row_sets import common, without
from replaycli.sources.tables.joins import with_joins
from replaycli.sources.tables.table import PACKED, Slot, Table
from replaycli.sources.user_map import UserMap, mapped_labels

NO_CONTEXT = "no context"
_NEXT = re.compile(r"next|[\W_]")


def with_columns_for(table: Table, layout: Layout, user_map: UserMap) -> tuple[Table, dict[str, str]]:
    """The table, and the roles that --map or the layout gives its named columns, by label."""
    given = dict(zip(user_map.targets, user_map.names, strict=True)) if user_map.targets else dict(layout.columns)
    if not table.named:
        if joins := {label: role for label, role in given.items() if "+" in label and PACKED not in table.slots}:
            table = with_joins(table, joins, usual=False, further=False, complete=True)
        return _with_one_vocabulary(table), given if all(map(table.slot, given)) else {}
    # A --map without pairs counts the columns, and a layout has listed them.
    by_position = bool(user_map.names and not user_map.targets)
    targets = {label: role for label, role in given.items() if label != NO_CONTEXT}
    table = with_joins(table, targets, usual=not layout.library, further=not by_position, complete=bool(layout.columns))
    if by_position and len(labels := mapped_labels(table)) == len(user_map.names):
        given = dict(zip(labels, user_map.names, strict=True))
    roles = {label: names.role_of(label) for label in table.slots}
    roles |= {label: role for label, (role, _) in table.known_roles.items()} | given
    others = [label for label, role in roles.items() if label != NO_CONTEXT and role in (None, "observations")]
    if layout.bandit and all(
        names.stem(label) in (*names.PROPENSITY_STEMS, *names.ORDER_STEMS) and not roles[label] for label in others
    ):
        table = table.with_slot(
            Slot(NO_CONTEXT, {"": np.zeros((table.rows, 1), np.float32)}), "observations", "the source has none"
        )
        roles[NO_CONTEXT] = "observations"
    slots = {label: _as_role_needs(slot, roles[label], is_given=label in given) for label, slot in table.slots.items()}
    for label in (label for label in slots if roles[label] == names.EPISODE_LABELS):
        if filled := _filled_down(slots[label]):
            table, slots[label] = table.with_fact("filled_down", column=label), filled
    now, after = (
        next((label for label, own in reversed(roles.items()) if own == role and label in slots), None)
        for role in names.VECTOR_ROLES[:2]
    )
    if now and after:
        slots[after] = _in_order_of(slots[now], slots[after])
    table = _with_one_vocabulary(replace(table, slots=slots))
    return _without_other_records(table, roles) if table.headed else table, given


def _without_other_records(table: Table, roles: Mapping[str, str | None]) -> Table:
    """The table without the rows that have keys of their own and none of a step's, such as a line of settings."""
    of_steps = ("observations", "actions", "rewards", *names.END_ROLES)
    core = [slot for label, slot in table.slots.items() if roles.get(label) in of_steps]
    if len(core) < 2 or not len(rows := core[0].absent_rows()):
        return table
    for slot in core[1:]:
        rows = common(rows, slot.absent_rows())
    if not len(rows) or 2 * len(rows) > table.rows:
        return table
    sparse = (slot for slot in table.slots.values() if slot not in core and slot.parts)
    own = [slot.label for slot in sparse if len(without(slot.absent_rows(), rows)) == table.rows - len(rows)]
    blank = rows
    for label in own:
        blank = common(blank, table.slots[label].absent_rows())
    # A row with no value at all may be a step that was lost, and so must part its neighbours.
    if not len(rows := without(rows, blank)):
        return table
    pieces = []
    for start, stop in table.spans:
        cuts = rows[np.searchsorted(rows, start) : np.searchsorted(rows, stop)].tolist()
        pieces.append(list(zip([start, *(row + 1 for row in cuts)], [*cuts, stop], strict=True)))
    steps = replace(table, slots={label: slot for label, slot in table.slots.items() if label not in own})
    return steps.rearranged(pieces).with_fact("other_records", count=len(rows), row=int(rows[0]), keys=own)


def _as_role_needs(slot: Slot, role: str | None, *, is_given: bool) -> Slot:
    """Text that spells a reward or a flag as numbers; and an absent flag or next state as a None would be."""
    if not slot.parts or slot.after:
        return slot
    if is_given and role in (*names.NUMBER_ROLES, *names.FLAG_ROLES) and slot.is_scalar and not slot.doubt:
        slot = replace(slot, parts={"": _spelled(slot.column)})
    is_flag = role in names.END_ROLES and slot.is_number and (is_given or slot.column.dtype.kind == "b")
    parts = [annotations_of(part) for part in slot.parts.values()]
    masks = [part.absent for part in parts if part.absent is not None]
    if len(masks) < len(parts) or slot.missing is not None or not (is_flag or role == "next_observations"):
        return slot
    missing = np.ones(masks[0].shape[0], bool)
    for part, absent in zip(parts, masks, strict=True):
        missing &= absent[:]
        if part.dtype.kind == "f":
            # One sensor that failed leaves the rest of a next state known.
            missing[rows_where(part, lambda rows: nan_counts(rows) < rows[0].size)] = False
    if not missing.any():
        return slot
    others = {key: absent[:] & ~missing for key, absent in zip(slot.parts, masks, strict=True)}
    kept = {key: described(slot.parts[key], absent=rows if rows.any() else None) for key, rows in others.items()}
    return replace(slot, parts=kept, missing=missing)


def _filled_down(ids: Slot) -> Slot | None:
    """Ids in every row, if each is written only once, in its episode's first row, as in a printed report."""
    if not ids.is_scalar or ids.after or not len(blanks := ids.absent_rows(nan=True)) or blanks[0] == 0:
        return None
    firsts = without(np.arange(rows := ids.column.shape[0]), blanks)
    values = SelectedRows(ids.column, firsts)[:]
    if len(np.unique(values)) < len(values) or len(blanks) < len(firsts):
        return None
    column = described(ids.column, values=values.repeat(np.diff(firsts, append=rows), axis=0), absent=None)
    return replace(ids, parts={"": column}, missing=None)


def _in_order_of(now: Slot, after: Slot) -> Slot:
    """The next states with their dimensions in the states' order, if their names show that it is another."""
    parts = dict(after.parts)
    for key in now.parts.keys() & after.parts.keys():
        own, other = (
            tuple(_NEXT.sub("", name.lower()) for name in annotations_of(one.parts[key]).names or ())
            for one in (now, after)
        )
        if own != other and sorted(own) == sorted(other) and len(set(own)) == len(own):
            parts[key] = described(in_order_of(own, described(parts[key], names=other)), names=None)
    return replace(after, parts=parts)


def _spelled(column: Column) -> Column:
    """Text as the numbers or flags that it spells, if all of it does."""
    text = annotations_of(column)
    # Absent text is empty, and its filler is never read.
    words = [label or "0" if text.absent is not None else label for label in text.labels or ()]
    numbers = as_numbers(words) if words else None
    return column if numbers is None else described(text, values=Mapped(text.values, numbers.take), labels=None)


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
