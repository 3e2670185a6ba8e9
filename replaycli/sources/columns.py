"""Columns that are read a slice at a time, and views that reorder them without copying.

The functions here keep a column's annotations, such as its labels. The view classes need `apply_view`.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, TypeAlias

import numpy as np

from replaycli.dtypes import common_dtype, holds, stack_exactly
from replaycli.errors import InputError
from replaycli.labels import Labels, Vocabulary, joined_labels, recodings
from replaycli.schema import STANDARD_NAMES, Array, Field, absent_value, known_name, members
from replaycli.sources.facts import Fact, fact
from replaycli.sources.names import unused_name
from replaycli.store.buffer import block_rows

Span: TypeAlias = tuple[int, int]
"""Rows from a start up to, but without, a stop."""

NO_ROWS: Array = np.empty(0, np.int64)
# What messages call the value in an absent row, by the dtype's kind. Otherwise it is 0.
FILLERS = {"f": "NaN", "b": "false"}


class Column(Protocol):
    """A numpy array, or anything on disk that gives one for `column[start:stop]`."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype[Any]: ...

    def __getitem__(self, rows: slice, /) -> Array: ...


@dataclass(frozen=True, eq=False)
class AnnotatedColumn:
    """A column, with what its values can't show: which rows are absent, and what the numbers stand for."""

    values: Column
    absent: Column | None = None
    """True in the rows that the source lacks, which hold a filler."""
    rounded: bool = False
    """Whether integers were rounded, because no dtype holds them and the other values."""
    labels: Labels | None = None
    """For text, whose values are codes: the text of each."""
    categories: Labels = ()
    """Labels whose codes the source has stated, as a pandas Categorical does. The output keeps those codes."""
    verbatim: bool = False
    """Whether the categories are text even if they spell times or numbers."""
    names: tuple[str, ...] | None = None
    """For vectors: a name for each dimension."""
    times: bool = False
    """Whether the values are dates and times, as float64 seconds since 1970."""
    doubt: str | None = None
    """Why text may have been meant as numbers or dates, with the way out. Such a column can only be an extra."""
    lengths: Column | None = None
    """For ragged values, which are padded: how long each row is."""
    zeroed: bool = False
    """Whether absent rows hold zeros even among floats, where they would hold NaN."""

    @property
    def kind(self) -> str:
        """What the values are, in a word for messages."""
        return "text" if self.labels is not None else "times" if self.times else "numbers"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.values.dtype

    def __getitem__(self, rows: slice, /) -> Array:
        return self.values[rows]


def annotations_of(column: Column) -> AnnotatedColumn:
    """Any column as an annotated one."""
    return column if isinstance(column, AnnotatedColumn) else AnnotatedColumn(column)


def annotate(column: Column, absent: Column | None = None, *, rounded: bool = False) -> Column:
    """The column with these absent rows and this rounding added to its own."""
    old = annotations_of(column)
    if absent is not None and old.absent is not None:
        absent = absent[:] | old.absent[:]
    return described(old, absent=old.absent if absent is None else absent, rounded=old.rounded or rounded)


def described(column: Column, **annotations: Any) -> Column:
    """The column with these attributes of `AnnotatedColumn` replaced. With none left, it is just its values."""
    new = replace(annotations_of(column), **annotations)
    has_tables = any(one is not None for one in (new.absent, new.labels, new.lengths))
    return new if has_tables or new.rounded or new.names or new.times else new.values


def text_column(texts: Iterable[str], shape: tuple[int, ...]) -> Column:
    """Texts in C order as a column of codes with this shape. Raises TooManyLabelsError."""
    vocabulary = Vocabulary()
    return described(vocabulary.codes(texts).reshape(shape), labels=vocabulary.labels)


def with_one_table(columns: Sequence[Column], labels: Labels | None = None) -> list[Column]:
    """Columns of text with their codes into `labels`, which has all that their rows use, or else into a joint table."""
    tables = [annotations_of(column).labels or () for column in columns]
    labels = joined_labels(tables) if labels is None else labels
    found: list[Column] = []
    for column, codes in zip(map(annotations_of, columns), recodings(tables, labels), strict=True):
        values = column.values if codes is None else Mapped(column.values, codes.take)
        found.append(replace(column, values=values, labels=labels))
    return found


def with_nan(column: Column) -> Column:
    """Numbers with NaN in their absent rows, as floats if they have such rows and were not."""
    old = annotations_of(column)
    if old.absent is None or old.dtype.kind == "f" or not len(rows_where(old.absent, np.asarray)):
        return column
    rounds = not all(holds(np.dtype(np.float64), rows) for _, rows in slices(old))
    return replace(old, values=_Filled(old.values, old.absent, np.float64("nan")), rounded=old.rounded or rounds)


def filled_with(column: Column, filler: float) -> Column:
    """Numbers with this value in their absent rows, which are then no longer marked."""
    old = annotations_of(column)
    if old.absent is None:
        return column
    return described(old, values=_Filled(old.values, old.absent, old.dtype.type(filler)), absent=None)


def with_zeros(column: Column) -> Column:
    """A column whose absent rows hold zeros, and get a `_known` flag, whatever its dtype."""
    absent = annotations_of(column).absent
    is_nan = absent is not None and column.dtype.kind == "f"
    return described(filled_with(column, 0), absent=absent, zeroed=True) if is_nan else column


class _Filled:
    def __init__(self, values: Column, absent: Column, filler: np.generic) -> None:
        self._values, self._absent, self._filler = values, absent, filler
        self.shape, self.dtype = values.shape, filler.dtype

    def __getitem__(self, rows: slice, /) -> Array:
        found = self._values[rows].astype(self.dtype)
        found[self._absent[rows]] = self._filler
        return found


def absent_like(model: Column, rows: int) -> Column:
    """Rows of the model's type that are all absent. Absent text is the empty label."""
    labels = None if annotations_of(model).labels is None else ("",)
    fillers = constant(absent_value(model.dtype), model.dtype, (rows, *model.shape[1:]))
    return described(zeros_like(model, rows), values=fillers, absent=constant(True, bool, (rows,)), labels=labels)


def zeros_like(model: Column, rows: int) -> Column:
    return described(apply_view(model, lambda one: constant(0, one.dtype, (rows, *one.shape[1:]))), absent=None)


def apply_view(column: Column, view: Callable[[Column], Column]) -> Column:
    """Apply a view that picks or moves rows to a column, its mask of absent rows and its lengths."""
    if not isinstance(column, AnnotatedColumn):
        return view(column)
    absent, lengths = (None if one is None else view(one) for one in (column.absent, column.lengths))
    return replace(column, values=view(column.values), absent=absent, lengths=lengths)


def constant(value: float, dtype: Any, shape: tuple[int, ...]) -> Array:
    """An array of one value, which takes no room."""
    return np.broadcast_to(np.array(value, dtype), shape)


def absent_mask(column: Column) -> Column:
    """(N,) flags for the rows that the source lacks."""
    absent = annotations_of(column).absent
    return constant(False, bool, column.shape[:1]) if absent is None else absent


def joint_dtype(columns: Sequence[Column]) -> tuple[np.dtype[Any], bool]:
    """The dtype in which to join columns, and whether integers are rounded in it, or already were."""
    dtype, rounds = common_dtype(
        {column.dtype for column in columns},
        lambda dtype: (rows for column in columns if column.dtype == dtype for _, rows in slices(column)),
    )
    return dtype, rounds or any(isinstance(column, AnnotatedColumn) and column.rounded for column in columns)


class Spliced:
    """Stretches `(column, start, stop)` of other columns, one after another. The first gives the shape of a row."""

    def __init__(self, stretches: Sequence[tuple[Column, int, int]], dtype: np.dtype[Any]) -> None:
        self._stretches = [(column, start, stop) for column, start, stop in stretches if stop > start]
        self._bounds = np.cumsum([0, *(stop - start for _, start, stop in self._stretches)])
        self.dtype = dtype
        self.shape = (int(self._bounds[-1]), *(self._stretches or stretches)[0][0].shape[1:])

    def __getitem__(self, rows: slice, /) -> Array:
        start, stop, _ = rows.indices(self.shape[0])
        found = np.empty((max(stop - start, 0), *self.shape[1:]), self.dtype)
        row, number = start, int(np.searchsorted(self._bounds, start, side="right")) - 1
        while row < stop:
            column, first, _ = self._stretches[number]
            end, shift = min(stop, int(self._bounds[number + 1])), first - int(self._bounds[number])
            found[row - start : end - start] = column[row + shift : end + shift].reshape(end - row, *self.shape[1:])
            row, number = end, number + 1
        return found


class Mapped:
    """Another column with a function applied to each slice of it. The function keeps the number of rows."""

    def __init__(self, column: Column, function: Callable[[Array], Array]) -> None:
        self._column, self._function = column, function
        example = function(np.zeros((1, *column.shape[1:]), column.dtype))
        self.dtype = example.dtype
        self.shape = (column.shape[0], *example.shape[1:])

    def __getitem__(self, rows: slice, /) -> Array:
        start, stop, _ = rows.indices(self.shape[0])
        found = np.empty((max(stop - start, 0), *self.shape[1:]), self.dtype)
        # The rows behind may be much wider than the result's.
        step = block_rows([Field.of(self._column)])
        for row in range(start, stop, step):
            found[row - start : row - start + step] = self._function(self._column[row : min(row + step, stop)])
        return found


class SelectedRows:
    """Some rows of another column, by ascending row numbers."""

    def __init__(self, column: Column, rows: Array | range) -> None:
        self._column, self._rows = column, rows
        self.dtype = column.dtype
        self.shape = (len(rows), *column.shape[1:])

    def __getitem__(self, rows: slice, /) -> Array:
        wanted = np.asarray(self._rows[rows], np.int64)
        found = np.empty((len(wanted), *self.shape[1:]), self.dtype)
        done, step = 0, block_rows([Field.of(self._column)])
        while done < len(wanted):
            near = wanted[done : np.searchsorted(wanted, wanted[done] + step)]
            found[done : done + len(near)] = self._column[int(near[0]) : int(near[-1]) + 1][near - near[0]]
            done += len(near)
        return found


class Folded:
    """A column with each `width` of its rows as one."""

    def __init__(self, column: Column, width: int) -> None:
        self._column, self._width = column, width
        self.dtype, self.shape = column.dtype, (column.shape[0] // width, width, *column.shape[1:])

    def __getitem__(self, rows: slice, /) -> Array:
        start, stop, _ = rows.indices(self.shape[0])
        return self._column[start * self._width : stop * self._width].reshape(-1, *self.shape[1:])


class Unfolded:
    """A column with a row for each place along another's second axis."""

    def __init__(self, column: Column) -> None:
        self._column, self._width = column, column.shape[1]
        self.dtype, self.shape = column.dtype, (column.shape[0] * self._width, *column.shape[2:])

    def __getitem__(self, rows: slice, /) -> Array:
        start, stop, _ = rows.indices(self.shape[0])
        found = self._column[start // self._width : -(-stop // self._width)].reshape(-1, *self.shape[1:])
        return found[start % self._width :][: max(stop - start, 0)]


class RowAsColumn:
    """`column[number]`, read only when its rows are wanted."""

    def __init__(self, column: Column, number: int) -> None:
        self._column, self._number = column, number
        self.shape, self.dtype = column.shape[1:], column.dtype

    def __getitem__(self, rows: slice, /) -> Any:
        return self._column[self._number : self._number + 1][0][rows]


def spliced(stretches: Sequence[tuple[Column, int, int]]) -> Column:
    """Stretches `(column, start, stop)` as one column, in a dtype that holds them all. Tables of labels are joined."""
    stretches = [(column, start, stop) for column, start, stop in stretches if stop > start] or stretches[:1]
    dtype, rounded = joint_dtype([column for column, _, _ in stretches])
    if not any(isinstance(column, AnnotatedColumn) for column, _, _ in stretches):
        return annotate(Spliced(stretches, dtype), rounded=rounded)
    order = annotations_of(stretches[0][0]).names
    stretches = [(in_order_of(order, column), start, stop) for column, start, stop in stretches]
    parts, absent, labels = [annotations_of(column) for column, _, _ in stretches], None, None
    if len(kinds := sorted({part.kind for part in parts})) > 1:
        cause = next((f": {part.doubt}" for part in parts if part.doubt), "")
        raise InputError(f"a column holds {kinds[0]} in some rows, and {kinds[1]} in others{cause}")
    if any(part.absent is not None for part in parts):
        absent = Spliced([(absent_mask(column), start, stop) for column, start, stop in stretches], np.dtype(bool))
    if parts[0].labels is not None:
        columns = with_one_table(parts)
        labels = annotations_of(columns[0]).labels
        stretches = [(column, start, stop) for column, (_, start, stop) in zip(columns, stretches, strict=True)]
    if absent is not None and dtype.kind == "f":
        # Among floats an absent value is NaN, and a piece of integers has 0 there.
        stretches = [(with_nan(column), start, stop) for column, start, stop in stretches]
    names = parts[0].names if len({part.names for part in parts}) == 1 else None
    doubt = next((part.doubt for part in parts if part.doubt), None)
    own = [(part.lengths, *one[1:]) for part, one in zip(parts, stretches, strict=True) if part.lengths is not None]
    found = {"absent": absent, "labels": labels, "names": names, "lengths": spliced(own) if own else None}
    return described(parts[0], values=Spliced(stretches, dtype), rounded=rounded, doubt=doubt, **found)


def in_order_of(names: tuple[str, ...] | None, column: Column) -> Column:
    """A column of vectors with its dimensions in the order of these names, if it has the same ones."""
    own = annotations_of(column).names
    if not (names and own) or own == names or {*own} != {*names}:
        return column
    order = [own.index(name) for name in names]
    return described(_within_rows(column, lambda rows: rows.take(order, axis=1)), names=names)


def stacked(values: Sequence[Any]) -> Column:
    """Numbers, or arrays of one shape, as the rows of a column."""
    array, rounds = stack_exactly(values)
    return annotate(array, rounded=rounds)


def joined(columns: Sequence[Column]) -> Column:
    """Whole columns, one after another."""
    return columns[0] if len(columns) == 1 else spliced([(column, 0, column.shape[0]) for column in columns])


def spans_of(column: Column, spans: Sequence[Span]) -> Column:
    """The rows in `spans`, in that order."""
    if len(spans) == 1 and isinstance(column, np.ndarray):
        return column[spans[0][0] : spans[0][1]]
    return apply_view(column, lambda one: Spliced([(one, *span) for span in spans], np.result_type(one.dtype)))


def part_of(column: Column, key: int | slice) -> Column:
    """`column[:, key]`."""
    if isinstance(column, np.ndarray):
        return column[:, key]
    lengths = annotations_of(column).lengths
    inner = part_of(lengths, key) if lengths is not None and len(lengths.shape) > 1 else None
    return described(_within_rows(column, lambda rows: rows[:, key]), lengths=inner)


def reshaped(column: Column, row_shape: tuple[int, ...]) -> Column:
    """The column with each row in another shape of the same size. Ragged rows keep theirs."""
    if column.shape[1:] == row_shape or annotations_of(column).lengths is not None:
        return column
    if isinstance(column, np.ndarray):
        return column.reshape(len(column), *row_shape)
    return _within_rows(column, lambda rows: rows.reshape(len(rows), *row_shape))


def _within_rows(column: Column, function: Callable[[Array], Array]) -> Column:
    old = annotations_of(column)
    return described(old, values=Mapped(old.values, function), names=None)


def slices(column: Column) -> Iterator[tuple[int, Array]]:
    """The whole column as (first row, rows), a few megabytes at a time."""
    step = block_rows([Field.of(column)])
    for start in range(0, column.shape[0], step):
        yield start, column[start : min(start + step, column.shape[0])]


def rows_where(column: Column, test: Callable[[Array], Array]) -> Array:
    """The numbers of the rows that pass a test, which gives one bool a row."""
    found = [np.flatnonzero(test(rows)) + start for start, rows in slices(column)]
    return np.concatenate([NO_ROWS, *found])


def nan_counts(rows: Array) -> Array:
    """How many of each row's values are NaN."""
    return np.asarray(np.isnan(rows).reshape(len(rows), -1).sum(axis=1))


def rows_in_use(column: Column, start: int, stop: int) -> int:
    """How many of the rows from `start` to `stop` are left without the zeros or NaNs at their end."""
    step, size = block_rows([Field.of(column)]), 1
    while stop > start:
        first = max(stop - size, start)
        if len(used := np.flatnonzero(np.nan_to_num(column[first:stop]).reshape(stop - first, -1).any(axis=1))):
            return first + int(used[-1]) + 1 - start
        stop, size = first, min(size * 16, step)
    return 0


def head(column: Column, rows: int) -> Array:
    """The first rows, as (N, values)."""
    values = column[0 : min(rows, column.shape[0])]
    return values.reshape(len(values), Field.of(column).size)


def known_flags(
    columns: Mapping[str, tuple[str, Column]], taken: Collection[str], facts: list[Fact], *, are_fields: bool = True
) -> dict[str, Column]:
    """The `_known` flags to store, by name, for columns whose absent rows hold a filler that looks like a value.

    `columns` has the source's label and the column under each output name. `facts` gains one for each annotation.
    """
    flags: dict[str, Column] = {}
    for name, (label, column) in columns.items():
        if not isinstance(column, AnnotatedColumn):
            continue
        fields = [name] if are_fields else []
        if column.rounded:
            facts.append(fact("rounded", column=label, fields=fields))
        if column.absent is None or not (count := sum(int(rows.sum()) for _, rows in slices(column.absent))):
            continue
        flag = None
        if column.dtype.kind != "f" or column.zeroed:
            flag = unused_name(known_name(name), lambda one: one in STANDARD_NAMES or members(one, [*taken, *flags]))
            flags[flag] = Mapped(column.absent, np.logical_not)
        filler = "0" if column.zeroed else FILLERS.get(column.dtype.kind, "0")
        filler = filler if column.labels is None else "empty text"
        facts.append(fact("absent", column=label, count=count, filler=filler, fields=fields, known=flag))
    return flags
