"""Puts a table's rows in time order and cuts its columns, as a layout says. The results are views, not copies."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from replaycli.errors import InputError
from replaycli.schema import Array, Field
from replaycli.sources.agents import joint_rows
from replaycli.sources.columns import (
    Column,
    Mapped,
    Unfolded,
    absent_like,
    annotations_of,
    joined,
    part_of,
    reshaped,
    rows_in_use,
    rows_where,
)
from replaycli.sources.flat_columns import side_by_side
from replaycli.sources.layout import ALL, ENVIRONMENTS, NONBLANK, NONE, TURNS, UNKNOWN, Layout, LayoutMismatchError
from replaycli.sources.names import DONES, EPISODE_LABELS, EPISODE_STARTS, USUAL_SLOTS, bare_name, role_of
from replaycli.sources.ragged import open_shape
from replaycli.sources.reordering import in_lanes, is_dealt
from replaycli.sources.row_sets import union
from replaycli.sources.tables.table import PACKED, Slot, Table, holds_infos


def arranged(table: Table, layout: Layout) -> Table:
    """The table with the layout's fields from `written` to `columns` applied, or else a LayoutMismatchError."""
    if ENVIRONMENTS in layout.axes[:-1]:
        table = replace(table, episodic=False)
    for step in (_without_unwritten, _cut_to_lengths, _unrolled, _by_environment, _without_final_rows, _with_offsets):
        table = step(table, layout)
    return _unpacked(table, layout)


def _counter_value(table: Table, text: str, key: str) -> int:
    """The value of the layout's `key`, whose `text` is a number, a counter's name, or a name followed by `+ 1`."""
    numbers = table.counters.numbers if table.counters else {}
    name = text if text in numbers else re.sub(r"\s*\+\s*1$", "", text)
    if name not in numbers and not (text.isdecimal() and len(text) < 19):
        raise LayoutMismatchError(f"{key} is {text}, but there is no counter of that name beside the data", key)
    if name not in numbers and not (key == "written") <= int(text) <= table.items:
        raise LayoutMismatchError(f"{key} is {text}, but there are {table.items:,}", key)
    return numbers[name] + (name != text) if name in numbers else int(text)


def items_in_use(table: Table) -> int:
    """One past the last episode, or the last row of any environment, in which something is not zero."""
    columns = [part for slot in table.step_slots for part in slot.parts.values()]
    # Flags and masks are often preallocated with ones, so beside a vector they are blank while they don't change.
    if any(Field.of(column).size > 1 for column in columns):
        columns = [column if Field.of(column).size > 1 else _differs_from_last(column) for column in columns]
    spans = [(0, table.rows)] if table.episodic else table.spans
    in_use = max((rows_in_use(column, start, stop) for column in columns for start, stop in spans), default=0)
    return int(np.searchsorted(table.bounds, in_use)) if table.episodic else in_use


def _differs_from_last(column: Column) -> Column:
    last = np.nan_to_num(column[column.shape[0] - 1 : column.shape[0]])
    return Mapped(column, lambda rows: np.nan_to_num(rows) != last)


def items_of(table: Table, ranges: Sequence[tuple[int, int]]) -> Table:
    """The table with only these ranges of its episodes, or of each environment's rows, in this order."""
    spans = table.spans
    if table.episodic:
        return table.rearranged([[span] for start, stop in ranges for span in spans[start:stop]])
    return table.rearranged([[(first + start, first + stop) for start, stop in ranges] for first, _ in spans])


def _without_unwritten(table: Table, layout: Layout) -> Table:
    text = layout.written
    if text == ALL or (table.counters and table.counters.full and text in table.counters.numbers):
        return table
    count = items_in_use(table) if text == NONBLANK else _counter_value(table, text, "written")
    if not count:
        raise InputError("the buffer is empty: " + ("it is all zeros" if text == NONBLANK else f"its {text} is 0"))
    if count >= table.items:
        return table
    kept = items_of(table, [(0, count)])
    if text == NONBLANK:
        return kept.with_fact("blank_rows", count=table.rows - kept.rows)
    key = "written" if text.isdecimal() else text
    return kept.with_fact("unwritten", key=key, value=count, count=table.rows - kept.rows)


def _cut_to_lengths(table: Table, layout: Layout) -> Table:
    """Leave out the padding of episodes, or divide a recording at a flag. A short list of lengths is not a column."""
    key = layout.lengths if layout.lengths in table.slots else layout.lengths.removesuffix(" - 1")
    if not key or any(one.kind == "divided" for one in table.facts):
        return table
    if key == ALL and not table.episodic:
        return replace(table, episodic=True, facts=tuple(one for one in table.facts if one.kind != "stretches"))
    if key == NONBLANK:
        kept = _first_steps(table, steps_in_use(table))
        return kept.with_fact("blank_steps", count=table.rows - kept.rows) if kept.rows < table.rows else table
    slot, steps, starts = table.slots.get(key), np.diff(table.bounds), table.bounds[:-1]
    if slot is not None and EPISODE_LABELS in (role_of(key), dict(layout.columns).get(key)):
        return replace(table, bounds=union(table.bounds, slot.changes() + 1), episodic=True)
    if slot is not None and slot.parts and "actions" in (role_of(key), dict(layout.columns).get(key)):
        return replace(table, bounds=union(table.bounds, slot.empty_rows() + 1), episodic=True)
    if slot is None or not slot.is_number:
        raise LayoutMismatchError(f"lengths is {key}, but no column of that name holds lengths or a flag", "lengths")
    is_start_flag = role_of(key) == EPISODE_STARTS or bare_name(key) == "steptype"
    if is_start_flag or not table.episodic:
        flagged = rows_where(slot.column, lambda rows: (rows == 0) == (bare_name(key) == "steptype"))
        bounds = union(table.bounds[[0, -1]] if table.episodic else table.bounds, flagged + (not is_start_flag))
        return replace(table, bounds=bounds, episodic=True).with_fact("divided", key=key, count=len(bounds) - 1)
    if slot.per_episode:
        lengths = np.maximum(slot.column[:].reshape(-1)[starts].astype(np.int64) - (key != layout.lengths), 0)
        table = replace(table, slots={label: other for label, other in table.slots.items() if label != key})
    else:
        lengths = leading_runs(table, slot)
    if (lengths > steps).any() or not lengths.any():
        raise LayoutMismatchError(f"lengths is {layout.lengths}, but the episodes do not have those lengths", "lengths")
    if (lengths == steps).all():
        return table
    kept = _first_steps(table, lengths)
    last, padded = kept.last_rows, (lengths < steps)[lengths > 0]
    slots = {label: _without_blank_finals(one, last, padded) for label, one in kept.slots.items()}
    return replace(kept, slots=slots).with_fact("padding", key=key, count=table.rows - kept.rows)


def _first_steps(table: Table, lengths: Array) -> Table:
    return table.rearranged([[(start, start + n)] for start, n in zip(table.bounds[:-1], lengths, strict=True)])


def leading_runs(table: Table, flag: Slot) -> Array:
    """For each piece, how many steps come before a flag differs from its very first value."""
    first = bool(flag.column[0:1].any())
    flags = ((flag.column[start:stop].reshape(-1) != 0) == first for start, stop in table.spans)
    return np.array([np.append(values, False).argmin() for values in flags])


def steps_in_use(table: Table) -> Array:
    """For each piece, one past the last step in which anything is set."""
    columns = [part for slot in table.step_slots if not slot.after for part in slot.parts.values()]
    columns.sort(key=lambda column: -len(column.shape))

    def in_use(start: int, stop: int) -> int:
        if any(column[stop - 1 : stop].any() for column in columns):
            return stop - start
        return max((rows_in_use(column, start, stop) for column in columns), default=stop - start)

    return np.array([in_use(*span) for span in table.spans])


def _without_blank_finals(slot: Slot, last: Array, padded: Array) -> Slot:
    """Where the state after the last step is padding too, it is unknown rather than zero."""
    if slot.after is None or not padded.any():
        return slot
    blank = (slot.after.values_at(last) == 0).all(axis=1)
    missing = np.isin(np.arange(slot.column.shape[0]), last[blank])
    return replace(slot, after=replace(slot.after, missing=missing)) if blank[padded].all() else slot


def _unrolled(table: Table, layout: Layout) -> Table:
    """Unroll a ring, oldest first. A counter that equals the number of items has not wrapped."""
    if layout.cursor in (NONE, UNKNOWN):
        return replace(table, starts_lost=not table.episodic) if layout.cursor == UNKNOWN else table
    value, items = _counter_value(table, layout.cursor, "cursor"), table.items
    if value == items:
        return table
    if oldest := value % items:
        key = "the cursor" if layout.cursor.isdecimal() else layout.cursor
        table = items_of(table, [(oldest, items), (0, oldest)]).with_fact("unrolled", key=key, value=value)
    return replace(table, starts_lost=not table.episodic)


def shared_axis(table: Table) -> int | None:
    """The length of the second axis, if the columns all have one of the same length."""
    slots = table.step_slots
    own = [place for place, slot in enumerate(slots) if len(slot.shapes.get("", ())) == 1 and _is_flag(slot, table)]
    if not table.named:
        # What follows the flags, such as a counter or the infos, need not have the axis.
        slots = slots[: next((place + 1 for place in own if place > 2), USUAL_SLOTS)]
    elif own:
        # Beside a flag for each, one time limit may serve all.
        slots = [slot for slot in slots if not (slot.is_scalar and _is_flag(slot, table))]
    known = [slot for slot in slots if role_of(slot.label)]
    columns = [part for slot in (known if len(known) > 2 else slots) for part in slot.parts.values()]
    sizes = {open_shape(column)[:1] for column in columns}
    return next(iter(sizes.pop()), None) if len(slots) > 1 and len(sizes) == 1 and (-1,) not in sizes else None


def _is_flag(slot: Slot, table: Table) -> bool:
    return role_of(slot.label) in ("terminals", DONES, "timeouts") if table.named else slot.column.dtype.kind == "b"


def _by_environment(table: Table, layout: Layout) -> Table:
    """Put each environment's rows together, whether they lie along an axis or take turns."""
    count = shared_axis(table)
    if layout.axes[-1] == ENVIRONMENTS:
        if count is None:
            raise LayoutMismatchError("the columns have no second axis in common that could be environments", "axes")
        table = split_environments(table, count)
    elif count == 1 and any(len(slot.column.shape) > 2 for slot in table.slots.values() if slot.parts):
        table = split_environments(table, 1)
    if (turns := layout.environments) == 1:
        return table
    if turns > table.rows:
        raise LayoutMismatchError(f"environments is {turns}, but there are only {table.rows:,} rows", "environments")
    if layout.agents == TURNS:
        # Where the oldest rows are lost, only whole rounds show which agent comes first.
        if (table.bounds[: None if np.any(table.starts_lost) else -1] % turns).any():
            raise LayoutMismatchError(f"{turns} agents can't take turns in {table.rows:,} rows", "agents")
        rows = np.arange(table.rows)
        return joint_rows(table, {str(agent): rows[agent::turns] for agent in range(turns)}, rows // turns)
    table = table.in_turns(turns)
    table = replace(table, episodic=False, starts_lost=bool(np.any(table.starts_lost)))
    return table.with_fact("environments", count=turns)


def split_environments(table: Table, count: int) -> Table:
    """The environments along the second axis, one after another."""
    dealt = in_lanes(np.array([0, table.rows * count]), count)

    def by_environment(column: Column) -> Column:
        if open_shape(column)[:1] != (count,):
            return joined([column] * count)
        if is_dealt(column, count):
            return dealt(Unfolded(column))
        return reshaped(column, column.shape[2:]) if count == 1 else joined([part_of(column, n) for n in range(count)])

    lanes = tuple(map(str, range(count)))
    listed = {
        key: _own_dicts(one, lanes) for key, one in table.slots.items() if holds_infos(one) and _is_listed(one, lanes)
    }
    table = table.view(by_environment, np.tile(np.diff(table.bounds), count))
    table = replace(table, slots={**table.slots, **listed})
    filled = {key: replace(one, boxed=len(one.column.shape) > 1) for key, one in table.slots.items() if one.parts}
    table = replace(table, slots={**table.slots, **filled})
    return table.with_fact("environments", count=count) if count > 1 else table


def _is_listed(slot: Slot, lanes: tuple[str, ...]) -> bool:
    """Whether a slot is a list with a dict for each environment, as Stable-Baselines3's infos are."""
    is_plain = not (slot.after or slot.is_padded) and slot.missing is None
    if not (is_plain and slot.parts and {*slot.members} <= {*lanes} and all(key.count("/") > 1 for key in slot.parts)):
        return False
    forms = {(key.split("/", 2)[2], part.shape[1:], annotations_of(part).kind) for key, part in slot.parts.items()}
    return len(forms) == len({form[0] for form in forms})


def _own_dicts(slot: Slot, lanes: tuple[str, ...]) -> Slot:
    """Each environment's own dict, one environment after another."""
    models = {"/" + suffix.split("/", 2)[2]: part for suffix, part in slot.parts.items()}
    parts = {
        key: joined([slot.parts.get(f"/{lane}{key}", absent_like(model, model.shape[0])) for lane in lanes])
        for key, model in models.items()
    }
    return replace(slot, parts=parts)


def _without_final_rows(table: Table, layout: Layout) -> Table:
    if not layout.final_rows:
        return table
    spans = [(start, stop - 1) for start, stop in table.spans]
    if table.rows == len(spans):
        raise LayoutMismatchError("with final_rows, no steps are left: every episode has one row", "final_rows")
    slots = {label: slot.with_following(spans) for label, slot in table.slots.items()}
    bounds = np.unique(table.bounds - np.arange(len(table.bounds)))
    return replace(table, slots=slots, bounds=bounds).with_fact("final_rows")


def _with_offsets(table: Table, layout: Layout) -> Table:
    """Choose the first or the last T of T + 1 values. Flags without a spare value are moved when they are read."""
    slots, chosen = dict(table.slots), dict[int, list[str]]()
    for label, offset in layout.offsets:
        if (slot := slots.get(label)) is None or (slot.after and offset not in (0, 1)):
            raise LayoutMismatchError(f"offsets has {label} {offset:+}, but no such column has values there", "offsets")
        if slot.after:
            slots[label] = slot.after if offset else replace(slot, after=None)
            chosen.setdefault(offset, []).append(label)
    for offset, labels in chosen.items():
        table = table.with_fact("spare", columns=labels, which="first" if offset else "last")
    offsets = {label: offset for label, offset in layout.offsets if not table.slots[label].after and offset}
    return replace(table, slots=slots, offsets=offsets)


def packed_column(table: Table) -> Column | None:
    """The array that holds a row's values side by side: as stored, or made from unnamed single numbers."""
    if table.named or PACKED in table.slots:
        return None if table.named else table.slots[PACKED].column
    slots = [slot for label, slot in table.slots.items() if label.isdigit()]
    are_numbers = all(slot.is_number and slot.missing is None and not slot.after for slot in slots)
    return _packed(slots) if are_numbers else None


def _packed(slots: list[Slot]) -> Column:
    return side_by_side([reshaped(slot.column, ()) for slot in slots], (len(slots),))


def _unpacked(table: Table, layout: Layout) -> Table:
    """Cut a packed array at the layout's column ranges. Columns outside them become slots too, so none is lost."""
    ranges = [span for label, _ in layout.columns if (span := range_of(label))]
    cuts = PACKED in table.slots or any(":" in label for label, _ in layout.columns)
    if not (ranges and cuts) or (column := packed_column(table)) is None:
        return table
    ranges = [(start, stop) for start, stop in ranges if start < stop <= column.shape[1]]
    edges = sorted({0, column.shape[1], *(edge for span in ranges for edge in span)})
    rest = [span for span in pairwise(edges) if not any(start <= span[0] < stop for start, stop in ranges)]
    slots = {}
    for start, stop in sorted({*ranges, *rest}):
        label = range_label(start, stop)
        part = part_of(column, start if stop == start + 1 else slice(start, stop))
        if PACKED not in table.slots and annotations_of(column).rounded:
            # Numbers that have no dtype in common with all the others may have one with their neighbours.
            part = reshaped(_packed([table.slots[str(place)] for place in range(start, stop)]), part.shape[1:])
        slots[label] = Slot(label, {"": part})
    others = {label: slot for label, slot in table.slots.items() if label != PACKED and not label.isdigit()}
    return replace(table, slots=slots | others)


def range_of(label: str) -> tuple[int, int] | None:
    """The start and stop that a label such as `4` or `0:4` stands for, or None for any other label."""
    match = re.fullmatch(r"(\d{1,9})(?::(\d{1,9}))?", label)
    return (int(match[1]), int(match[2] or int(match[1]) + 1)) if match else None


def range_label(start: int, stop: int) -> str:
    return str(start) if stop == start + 1 else f"{start}:{stop}"
