"""Stacks rows into arrays, choosing each dtype and shape over all rows. A row is a tuple, list, dict or object."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from operator import attrgetter, itemgetter, methodcaller
from typing import Any, TypeAlias

import numpy as np

from replaycli.dtypes import stack_exactly
from replaycli.errors import InputError
from replaycli.labels import joined_labels
from replaycli.limiting import current_limits
from replaycli.reporting import counted
from replaycli.schema import NUMERIC_KINDS, Array, Field, absent_value
from replaycli.sources.columns import (
    AnnotatedColumn,
    Column,
    Folded,
    Mapped,
    absent_mask,
    annotate,
    annotations_of,
    described,
    filled_with,
    joined,
    stacked,
)
from replaycli.sources.facts import Fact, fact
from replaycli.sources.names import role_of, safe_names
from replaycli.sources.pickles.contents import stack_arrays
from replaycli.sources.pickles.stand_ins import Instance, enum_member_name
from replaycli.sources.pickles.streaming.holes import AtomHole, Constant, PointerHole
from replaycli.sources.pickles.streaming.lists import LiftedList, Subset, concatenated
from replaycli.sources.pickles.streaming.series import Scattered, numeric_column
from replaycli.sources.ragged import padded, varying_axis
from replaycli.sources.tables.sequences import examples_of, flagged, flags_of, members_in, parts_of, unwrapped
from replaycli.sources.tables.table import NOTHING, Slot, Table, bounds_of
from replaycli.sources.texts import column_of_array, column_of_texts, item_in, spelled, with_row_mask
from replaycli.sources.values import (
    SEQUENCES,
    UnusableColumn,
    children,
    is_array,
    is_filler,
    is_number,
    is_text_or_times,
    length_of,
    plain,
    plain_type,
    structure_of,
)

RowName: TypeAlias = Callable[[int], str]
"""Says where a row is in the file, for messages."""

ROW_NUMBER: RowName = "row {}".format
BATCH_ROWS = 2048
MOST_DEPTH = 16
MOST_NAMED_KEYS = 3
MOST_SHARED_MEMBERS = 200
NO_NUMBERS = "it holds no numbers"
TEXTS = (str, bytes)


class _UnusableError(Exception):
    def __init__(self, reason: str, *, ragged: bool) -> None:
        super().__init__(reason)
        self.ragged = ragged


def filled_positions(items: Sequence[Any]) -> Array:
    """Where a list holds rows, rather than the None or 0 that it was preallocated with."""
    return np.flatnonzero(~flags_of(items, is_filler))


def table_of_rows(lists: Sequence[Sequence[Any]]) -> Table:
    """A table with one piece from each list of rows. Fillers are skipped."""
    facts: list[Fact] = []
    items, starts = concatenated(lists), np.cumsum([0, *map(len, lists)])
    if len(lists) == 1 and not isinstance(items, LiftedList) and (slots := _regular_slots(items)):
        description = f"{counted(len(items), 'row')} of {counted(len(slots), 'slot')}"
        return Table(slots, bounds_of([len(items)]), description, False)
    filled = ~flags_of(items, is_filler)
    rows, gaps = flagged(items, filled), np.flatnonzero(~filled)
    if len(gaps):
        facts.append(fact("unfilled", count=len(gaps)))
    if not rows:
        raise InputError("the buffer is empty")
    firsts = starts - np.searchsorted(gaps, starts)

    def row_name(row: int) -> str:
        number = int(np.searchsorted(firsts, row, side="right")) - 1
        return f"row {Subset(filled)[row] - starts[number]}" + (f" of list {number}" if len(lists) > 1 else "")

    rows = rows.parts(unwrapped) if isinstance(rows, LiftedList) else rows
    if not all(isinstance(row, tuple | list | dict) for row in examples_of(rows)):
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
        if facts or not all(map(_is_one_array, slots)):
            return None
        columns = columns or [Field.of(slot.column).empty(len(rows)) for slot in slots]
        boxed = boxed or [slot.boxed for slot in slots]
        for column, slot in zip(columns, slots, strict=True):
            if Field.of(column) != Field.of(slot.column):
                return None
            column[start : start + BATCH_ROWS] = slot.column[:]
    return {str(place): Slot(str(place), {"": column}, boxed=boxed[place]) for place, column in enumerate(columns)}


def _is_one_array(slot: Slot) -> bool:
    return list(slot.parts) == [""] and slot.missing is None and isinstance(slot.column, np.ndarray)


def _named_slots(rows: Sequence[Any], facts: list[Fact], row_name: RowName) -> dict[str, Slot]:
    if not all(isinstance(row, Mapping) for row in examples_of(rows)):
        number, row = next((number, row) for number, row in enumerate(rows) if not isinstance(row, Mapping))
        raise InputError(f"{row_name(number)} is a {plain_type(row).__name__}, where the first row has named values")
    if not all(type(key) is str for key in set().union(*examples_of(rows))):
        rows = parts_of(rows, children)
    keys = kept_keys("", rows, facts)
    return {key: stack_slot(key, parts_of(rows, methodcaller("get", key)), facts, row_name) for key in keys}


def _positional_slots(rows: Sequence[Any], facts: list[Fact], row_name: RowName) -> dict[str, Slot]:
    if not all(issubclass(kind, SEQUENCES) for kind in set(map(type, examples_of(rows)))):
        number = next(number for number, row in enumerate(rows) if not isinstance(row, SEQUENCES))
        raise InputError(f"{row_name(number)} is a {plain_type(rows[number]).__name__}, where other rows are tuples")
    if len(set(map(len, examples_of(rows)))) > 1:
        usual = Counter(map(len, rows)).most_common(1)[0][0]
        number = next(number for number, row in enumerate(rows) if len(row) != usual)
        raise InputError(
            f"the rows are ragged: {row_name(number)} has {counted(len(rows[number]), 'slot')}, where most have {usual}"
        )
    slots = [stack_slot(str(n), parts_of(rows, itemgetter(n)), facts, row_name) for n in range(len(rows[0]))]
    return {str(n): replace(slot, label=str(n)) for n, slot in enumerate(_flattened(slots))}


def _flattened(slots: list[Slot]) -> list[Slot]:
    """Open up nested rows, such as `[[s, a, r, s2], done]`. A tuple that comes twice is an observation, and stays.

    So does one with a value for each agent, as other slots have.
    """
    opened = []
    for slot in slots:
        # States and actions may have as many values as a step's outcome by chance, but its members are unlike.
        ranks = {len(part.shape) if suffix.count("/") == 1 else None for suffix, part in slot.parts.items()}
        has_agents = sum(one.members == slot.members for one in slots) > (2 if len(ranks) == 1 else 3)
        keys = list(dict.fromkeys(suffix.split("/")[1] for suffix in slot.parts if suffix))
        has_twin = sum(other.shapes == slot.shapes for other in slots) > 1
        if has_twin or has_agents or keys != [str(position) for position in range(len(keys))] or len(keys) < 2:
            opened.append(slot)
            continue
        for key in keys:
            parts = {suffix[len(key) + 1 :]: part for suffix, part in slot.parts.items() if suffix.split("/")[1] == key}
            boxed = any(len(part.shape) > 1 for part in parts.values())
            opened.append(replace(slot, parts=parts, boxed=boxed))
    return opened if len(opened) == len(slots) else _flattened(opened)


def stack_slot(label: str, values: Sequence[Any], facts: list[Fact], row_name: RowName = ROW_NUMBER) -> Slot:
    """A slot from one value a row. Values that don't stack give a slot that says why."""
    try:
        return _Stacker(facts, row_name).stack(label, values, ())
    except _UnusableError as error:
        return Slot(label, unusable=str(error), ragged=error.ragged)


def series_slot(
    label: str, value: Any, facts: list[Fact], row_name: RowName = ROW_NUMBER, parents: tuple[int, ...] = ()
) -> Slot:
    """A slot from a whole column: an array, a list of values, or a mapping of those."""
    series = plain(value)
    if is_text_or_times(series):
        series = column_of_array(label, series)
    elif isinstance(series, AnnotatedColumn) and series.categories and not series.verbatim:
        series = meanings if (meanings := spelled(label, series)) is not None else series
    if is_array(series):
        if 0 in series.shape[1:]:
            return Slot(label, unusable=NOTHING)
        return Slot(label, {"": series}, boxed=len(series.shape) > 1)
    if isinstance(series, UnusableColumn):
        return Slot(label, unusable=series.reason, ragged=series.ragged)
    if isinstance(series, SEQUENCES):
        return stack_slot(label, series, facts, row_name)
    if series is None or id(value) in parents or (isinstance(series, Mapping) and not series):
        return Slot(label, unusable=NOTHING)
    if not isinstance(series, Mapping):
        return Slot(label, unusable=NO_NUMBERS)
    rows, parts, names = length_of(series), dict[str, Column](), safe_names(members := children(series))
    for key, member in members.items():
        inner = series_slot(f"{label}/{key}", member, facts, row_name, (*parents, id(value)))
        if inner.parts and inner.column.shape[0] != rows:
            inner = Slot(label, unusable=f"it has {counted(inner.column.shape[0], 'row')}, not {rows}", ragged=True)
        if inner.unusable not in (None, NOTHING):
            facts.append(fact("not_kept", column=f"{label}/{key}", why=inner.unusable))
        parts |= _prefixed_parts(names[key], inner)
    return Slot(label, parts) if parts else Slot(label, unusable=NO_NUMBERS)


def fill_missing(slot: Slot) -> Slot:
    """An optional value with fillers in the rows that hold None, and those rows marked as absent."""
    if slot.missing is None:
        return slot
    parts = {}
    for key, part in slot.parts.items():
        old = annotations_of(part)
        labels = None if old.labels is None else joined_labels([old.labels, ("",)])
        filler = absent_value(old.dtype) if labels is None else labels.index("")
        values = filled_with(annotate(old.values, slot.missing), filler)
        parts[key] = annotate(replace(old, values=values, labels=labels), slot.missing)
    return replace(slot, parts=parts, missing=None)


def _prefixed_parts(name: str, slot: Slot) -> dict[str, Column]:
    return {f"/{name}{suffix}": part for suffix, part in fill_missing(slot).parts.items()}


class _Stacker:
    """Stacks values recursively, a dict or tuple member by member. Raises _UnusableError for what does not stack."""

    def __init__(self, facts: list[Fact], row_name: RowName) -> None:
        self._facts, self._row_name = facts, row_name

    def stack(self, label: str, values: Sequence[Any], parents: tuple[Any, ...]) -> Slot:
        """`parents` are the first row's values that hold these, since an object may point back at its owner."""
        inside = (*parents, *values[:1])
        if len(parents) > MOST_DEPTH or any(inside[-1] is parent for parent in parents):
            raise _UnusableError("it contains itself, or is nested too deeply", ragged=False)
        if isinstance(values, LiftedList) and (slot := self._lifted(label, values.parts(unwrapped), parents, inside)):
            return slot
        if (column := stack_arrays(values)) is not None and 0 not in column.shape:
            return Slot(label, {"": column}, boxed=len(column.shape) > 1)
        values = list(values) if isinstance(values, LiftedList) else values
        types = set(map(type, values))
        if types and types <= {bool, int, float}:
            return Slot(label, {"": self._numbers(values)})
        if types == {np.ndarray} and (array := _like_arrays(values)) is not None:
            return Slot(label, {"": array}, boxed=array.ndim > 1)
        if not types <= {list, tuple, dict, *TEXTS}:
            values = [plain(value) for value in values]
            types = set(map(type, values))
        if types and all(issubclass(kind, TEXTS) for kind in types):
            return _usable(label, column_of_texts(label, [values], (len(values),)))
        if types and types <= {set, frozenset} and (ordered := _in_order(values)) is not None:
            return self.stack(label, ordered, parents)
        if types == {type} and all(members := list(map(enum_member_name, values))):
            return self.stack(label, members, parents)
        if types in ({np.datetime64}, {np.timedelta64}):
            return _usable(label, column_of_array(label, np.array(values)))
        if not types <= {list, tuple, dict}:
            values = _with_gaps_as_none(values, types)
        if not (present := flags_of(values, _is_given)).all():
            return self._with_missing(label, values, present, parents)
        values = self._without_reset_infos(label, values)
        if any(map(_is_coded, values)):
            return self.stack(label, [_uncoded(value) for value in values], parents)
        if all(isinstance(value, Mapping) for value in values):
            return self._group(label, values, inside)
        if all(isinstance(value, SEQUENCES) for value in values):
            return self._sequences(label, values, inside)
        if all(map(is_number, values)):
            return Slot(label, {"": self._numbers(values)})
        return Slot(label, {"": self._arrays(values)}, boxed=not any(map(is_number, values)))

    def _lifted(self, label: str, values: LiftedList, parents: tuple[Any, ...], inside: tuple[Any, ...]) -> Slot | None:
        """As the rest of `stack`, with the values left on disk. None where they must be made into objects."""
        examples = values.examples
        if found := numeric_column(values):
            return Slot(label, {"": found[0]}, boxed=found[1])
        if all(isinstance(example, Mapping) for example in examples):
            return self._group(label, values, inside)
        if any(example is None for example in examples):
            # Among text, NaN is absent too.
            is_mixed = any(map(_is_text, examples)) and not all(one is None or _is_text(one) for one in examples)
            return None if is_mixed else self._with_missing(label, values, values.flags(_is_given), parents)
        if any(type(one) is tuple and len(one) == 2 and _may_be_dict(one[1]) for one in examples):
            return None
        if (states := self._without_reset_infos(label, values)) is not values:
            return self.stack(label, states, parents)
        if set(map(type, examples)) <= {list, tuple} and len(set(map(len, examples))) == 1:
            return self._sequences(label, values, inside)
        return self._few_values(label, values, parents)

    def _few_values(self, label: str, values: LiftedList, parents: tuple[Any, ...]) -> Slot | None:
        """Text or enum members, which many rows share, from the column of the distinct ones."""
        if not all(_is_text(one) or isinstance(one, Instance | type) for one in values.examples):
            return None
        if (found := values.distinct(current_limits().labels)) is None or 2 * len(found[0]) > len(values):
            return None
        facts: list[Fact] = []
        with suppress(_UnusableError):
            slot = _Stacker(facts, self._row_name).stack(label, found[0], parents)
            if not facts and slot.is_scalar and not slot.boxed and slot.missing is None:
                return slot.with_view(lambda column: Mapped(found[1], column[:].take))
        return None

    def _numbers(self, values: Sequence[Any]) -> Column:
        try:
            return stacked(values)
        except OverflowError:
            row = max((row for row, value in enumerate(values) if type(value) is int), key=lambda row: abs(values[row]))
            raise _UnusableError(f"{self._row_name(row)} holds an integer too large to keep", ragged=True) from None

    def _with_missing(self, label: str, values: Sequence[Any], present: Array, parents: tuple[Any, ...]) -> Slot:
        if not (rows := Subset(present)):
            raise _UnusableError(NOTHING, ragged=False)
        inner = _Stacker(self._facts, lambda row: self._row_name(rows[row]))
        slot = inner.stack(label, flagged(values, present), parents)
        return replace(slot.with_view(lambda column: Scattered(column, rows)), missing=~present)

    def _without_reset_infos(self, label: str, values: Sequence[Any]) -> Sequence[Any]:
        """gymnasium's reset gives (observation, info), and many loops store the pair as the first state."""
        if not 0 < sum(map(_is_reset_pair, examples := examples_of(values))) < len(examples):
            return values
        self._facts.append(fact("reset_infos", column=label, count=int(flags_of(values, _is_reset_pair).sum())))
        unwrap = unwrapped if isinstance(values, LiftedList) else plain
        return parts_of(values, lambda value: unwrap(value[0]) if _is_reset_pair(value) else value)

    def _sequences(self, label: str, values: Sequence[Any], parents: tuple[Any, ...]) -> Slot:
        if len(set(map(len, examples_of(values)))) > 1:
            return self._ragged_sequences(label, values, np.array(list(map(len, values))), parents)
        width = len(values[0])
        if not width:
            raise _UnusableError(NOTHING, ragged=False)
        if not isinstance(structure_of(values[0]), tuple) and not all(map(_is_words, values)):
            # Rows that point to their buffer would each bring all the rows.
            if width > MOST_SHARED_MEMBERS and len(values) > 1 and values[0] is values[-1]:
                raise _UnusableError(f"the rows all refer to one list of {width:,} items", ragged=False)
            return self._group(label, values, parents)
        inner = _Stacker(self._facts, lambda position: self._row_name(position // width))
        flat = inner.stack(label, members_in(values, width), parents)
        if flat.missing is not None:
            raise _UnusableError(f"{self._row_name(int(flat.missing.argmax()) // width)} holds None", ragged=True)
        rows = flat.with_view(lambda part: Folded(part, width))
        parts = {key: with_row_mask(described(part, names=None)) for key, part in rows.parts.items()}
        return replace(rows, parts=parts, boxed=True)

    def _ragged_sequences(self, label: str, values: Sequence[Any], lengths: Array, parents: tuple[Any, ...]) -> Slot:
        ends = np.cumsum(lengths)
        inner = _Stacker(self._facts, lambda place: self._row_name(int(np.searchsorted(ends, place, "right"))))
        try:
            flat = fill_missing(inner.stack(label, [member for value in values for member in value], parents))
        except _UnusableError as error:
            raise _UnusableError(self._odd_one(lengths.tolist(), "length"), ragged=True) from error
        return Slot(label, {key: self._padded(part, lengths) for key, part in flat.parts.items()}, boxed=True)

    def _ragged_arrays(self, arrays: list[Array]) -> Column:
        # An empty array may have any dtype and shape.
        filled = [array for array in arrays if array.size]
        shapes = {array.shape for array in filled}
        if (axis := varying_axis(shapes) if len(shapes) > 1 else 0) is None or () in shapes:
            raise _UnusableError(self._odd_one([array.shape for array in arrays], "shape"), ragged=True)
        before, after = filled[0].shape[:axis], filled[0].shape[axis + 1 :]
        pieces = [array.reshape(-1, *after) for array in filled]
        flat = np.concatenate(pieces) if len({piece.dtype for piece in pieces}) == 1 else joined(pieces)
        lengths = np.array([array.shape[axis] if array.size else 0 for array in arrays])
        return self._padded(flat, np.broadcast_to(lengths.reshape(-1, *[1] * axis), (len(arrays), *before)))

    def _padded(self, flat: Column, lengths: Array) -> Column:
        try:
            return padded(flat, lengths, self._row_name)
        except InputError as error:
            raise _UnusableError(str(error), ragged=True) from None

    def _group(self, label: str, values: Sequence[Any], parents: tuple[Any, ...]) -> Slot:
        parts, records = dict[str, Column](), parts_of(values, children)
        names = safe_names(keys := kept_keys(label, records, self._facts))
        is_lost = not keys and any(examples_of(records))
        for key in keys:
            try:
                member = self.stack(f"{label}/{key}", parts_of(records, methodcaller("get", key)), parents)
            except _UnusableError as error:
                # A tuple's parts belong together, where an info dict may hold anything.
                if error.ragged and key.isdigit():
                    raise
                if str(error) != NOTHING:
                    is_lost = True
                    self._facts.append(fact("not_kept", column=f"{label}/{key}", why=str(error)))
                continue
            parts |= _prefixed_parts(names[key], member)
        if not parts:
            raise _UnusableError(NO_NUMBERS if is_lost else NOTHING, ragged=False)
        if len(parts) > len(keys):
            # Nested dicts may each be within the limit, and over it together.
            sparse = {key: part for key, part in parts.items() if annotations_of(part).absent is not None}
            rows = {key: np.flatnonzero(~absent_mask(part)[:]) for key, part in sparse.items()}
            left_out = rows.keys() - _within_limit(label, rows, self._facts)
            parts = {key: part for key, part in parts.items() if key not in left_out}
        return Slot(label, parts)

    def _arrays(self, values: Sequence[Any]) -> Column:
        rounded: list[bool] = []
        arrays = [_as_array(value, rounded) for value in values]
        usable = [array for array in arrays if array is not None]
        if len(usable) < len(arrays):
            row = next(row for row, array in enumerate(arrays) if array is None)
            kind = _kind_of(values[row])
            if odd := [n for n, value in enumerate(values) if not usable and _kind_of(value) != kind][:1]:
                fault = f"{self._row_name(odd[0])} holds {_kind_of(values[odd[0]])}, where the first holds {kind}"
                raise _UnusableError(fault, ragged=False)
            if not usable:
                raise _UnusableError(f"it holds {kind}, not numbers", ragged=False)
            raise _UnusableError(f"{self._row_name(row)} holds {kind}, where others hold numbers", ragged=True)
        shapes = [array.shape for array in usable]
        if not any(array.size for array in usable):
            raise _UnusableError(NOTHING, ragged=False)
        if len({tuple(n for n in shape if n != 1) for shape in set(shapes)}) > 1:
            return annotate(self._ragged_arrays(usable), rounded=any(rounded))
        shape = Counter(shapes).most_common(1)[0][0]
        column = stacked([array if array.shape == shape else array.reshape(shape) for array in usable])
        return annotate(column, rounded=any(rounded))

    def _odd_one(self, traits: list[Any], noun: str) -> str:
        usual = Counter(traits).most_common(1)[0][0]
        row = next(row for row, trait in enumerate(traits) if trait != usual)
        return f"{self._row_name(row)} has {noun} {traits[row]}, where most have {usual}"


def _is_given(value: Any) -> bool:
    return value is not None


def _is_reset_pair(value: Any) -> bool:
    return isinstance(value, tuple) and len(value) == 2 and isinstance(value[1], dict)


def _is_text(example: Any) -> bool:
    return isinstance(example.atoms[0] if isinstance(example, AtomHole) else example, TEXTS)


def _may_be_dict(member: Any) -> bool:
    """Whether a member of an example is a dict in some rows, though the example does not show it."""
    if isinstance(member, PointerHole):
        return any(isinstance(tree := member.kinds.trees[kind], dict) or _may_be_dict(tree) for kind in member.targets)
    return isinstance(member, Constant) and isinstance(member.value, dict)


def _usable(label: str, column: Column | UnusableColumn) -> Slot:
    if isinstance(column, UnusableColumn):
        raise _UnusableError(column.reason, ragged=column.ragged)
    return Slot(label, {"": column}, boxed=len(column.shape) > 1)


def _like_arrays(arrays: Sequence[Array]) -> Array | None:
    """The quick way for arrays of numbers that have one dtype and shape."""
    forms = set(map(attrgetter("dtype", "shape"), arrays))
    return np.array(arrays) if len(forms) == 1 and arrays[0].dtype.kind in NUMERIC_KINDS and arrays[0].size else None


def _in_order(sets: Sequence[Any]) -> list[Any] | None:
    """Sets of numbers or of text, such as the legal actions, as sorted lists."""
    kinds = {isinstance(member, str) or (is_number(member) and "number") for one in sets for member in one}
    return list(map(sorted, sets)) if len(kinds) == 1 and all(kinds) else None


def _with_gaps_as_none(values: Sequence[Any], types: set[type]) -> Sequence[Any]:
    """pandas marks absent text with NaN."""
    if not any(issubclass(kind, TEXTS) for kind in types):
        return values
    return [None if isinstance(value, float | np.floating) and value != value else value for value in values]


def _is_words(value: Any, depth: int = 2) -> bool:
    """Whether a value is text, or sequences of nothing else."""
    if isinstance(value := plain(value), SEQUENCES):
        return bool(value and depth) and all(_is_words(member, depth - 1) for member in value)
    return isinstance(value, TEXTS)


def _is_coded(value: Any) -> bool:
    """Whether one row's value is an array of text or times, whose numbers would mean nothing among another row's."""
    return is_text_or_times(value) or (isinstance(value, AnnotatedColumn) and value.kind != "numbers")


def _uncoded(value: Any) -> Any:
    if not _is_coded(value):
        return value
    if isinstance(value, np.ndarray):
        return list(value)
    return [item_in(value, row) for row in range(value.shape[0])]


def _kind_of(value: Any) -> str:
    return "text" if isinstance(value, TEXTS) else f"a {plain_type(value).__name__}"


def _as_array(value: Any, rounded: list[bool]) -> Array | None:
    """One row's value, if it is numbers. `rounded` gains whether integers were rounded in it."""
    if isinstance(value, SEQUENCES) and not value:
        return np.empty(0, bool)
    if isinstance(value, SEQUENCES):
        is_regular = isinstance(structure_of(value), tuple)
        members = [_as_array(plain(member), rounded) for member in value] if is_regular else [None]
        if any(member is None or member.shape != members[0].shape for member in members):  # type: ignore[union-attr]
            return None
        whole, rounds = stack_exactly(members)
        rounded.append(rounds)
        return whole
    array = np.asarray(value) if is_number(value) else value[:] if is_array(value) and not _is_coded(value) else None
    return array if array is not None and array.dtype.kind in NUMERIC_KINDS else None


def kept_keys(label: str, records: Sequence[Iterable[str]], facts: list[Fact]) -> list[str]:
    """The keys of some rows in order of appearance, without those that are over the limit `sparse_keys`.

    Each key fills every row, so dicts whose keys keep changing would otherwise cost rows times keys.
    """
    keys = list(dict.fromkeys(key for record in examples_of(records) for key in record))
    if len(keys) <= current_limits().sparse_keys:
        return keys
    rows: dict[str, list[int]] = {key: [] for key in keys}
    for row, record in enumerate(records):
        for key in record:
            rows[key].append(row)
    return _within_limit(label, rows, facts)


def _within_limit(label: str, rows: Mapping[str, Any], facts: list[Fact]) -> list[str]:
    """`kept_keys`, from the ascending numbers of the rows that have each key.

    Keys with a role stay, as do the fullest row's, and then those that recur over the longest stretch of rows.
    """
    limit, present = current_limits().sparse_keys, {key: own for key, own in rows.items() if len(own)}
    if len(present) <= limit:
        return list(rows)
    fullest = np.bincount(np.concatenate(list(present.values()))).argmax()
    others = {key: own for key, own in present.items() if fullest not in own and not role_of(key.lstrip("/"))}
    stretches = {key: own[-1] - own[0] for key, own in others.items()}
    if len(stretches) <= limit:
        return list(rows)
    # Keys that tie share one fate, since a few of them would be of no use.
    too_short = sorted(stretches.values(), reverse=True)[limit]
    left_out = {key: None for key, stretch in stretches.items() if stretch <= too_short}
    examples = [key.lstrip("/") for key in list(left_out)[:MOST_NAMED_KEYS]]
    facts.append(fact("sparse_keys", column=label or "the buffer", count=len(left_out), keys=examples, limit=limit))
    return [key for key in rows if key not in left_out]
