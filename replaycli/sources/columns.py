"""Columns that are read a slice at a time, and views that reorder them without copying."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np

from replaycli.schema import Array, Field
from replaycli.store.buffer import block_rows


class Column(Protocol):
    """A numpy array, or anything on disk that gives one for `column[start:stop]`."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype[Any]: ...

    def __getitem__(self, rows: slice, /) -> Array: ...


Span: TypeAlias = tuple[int, int]


class Spliced:
    """Stretches `(column, start, stop)` of other columns, one after another, in a dtype that holds them all."""

    def __init__(self, stretches: Sequence[tuple[Column, int, int]]) -> None:
        self._stretches = [(column, start, stop) for column, start, stop in stretches if stop > start]
        used = self._stretches or stretches
        self._bounds = np.cumsum([0, *(stop - start for _, start, stop in self._stretches)])
        self.dtype = np.result_type(*{column.dtype for column, _, _ in used})
        self.shape = (int(self._bounds[-1]), *used[0][0].shape[1:])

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


class Chosen:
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


def joined(columns: Sequence[Column]) -> Column:
    return columns[0] if len(columns) == 1 else Spliced([(column, 0, column.shape[0]) for column in columns])


def spans_of(column: Column, spans: Sequence[Span]) -> Column:
    if len(spans) == 1 and isinstance(column, np.ndarray):
        return column[spans[0][0] : spans[0][1]]
    return Spliced([(column, start, stop) for start, stop in spans])


def part_of(column: Column, key: int | slice) -> Column:
    """`column[:, key]`."""
    return column[:, key] if isinstance(column, np.ndarray) else Mapped(column, lambda rows: rows[:, key])


def reshaped(column: Column, row_shape: tuple[int, ...]) -> Column:
    if column.shape[1:] == row_shape:
        return column
    if isinstance(column, np.ndarray):
        return column.reshape(len(column), *row_shape)
    return Mapped(column, lambda rows: rows.reshape(len(rows), *row_shape))


def slices(column: Column) -> Iterator[tuple[int, Array]]:
    """The whole column as (first row, rows), a few megabytes at a time."""
    step = block_rows([Field.of(column)])
    for start in range(0, column.shape[0], step):
        yield start, column[start : min(start + step, column.shape[0])]


def rows_where(column: Column, test: Callable[[Array], Array]) -> Array:
    """The numbers of the rows that pass a test, which gives one bool a row."""
    found = [np.flatnonzero(test(rows)) + start for start, rows in slices(column)]
    return np.concatenate([np.empty(0, np.int64), *found])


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


def same_rows(left: Array, right: Array) -> Array:
    """Which rows are equal. Floats are compared as float32, since a buffer may round one copy and not the other."""
    if not len(left):
        return np.zeros(0, bool)
    left, right = left.reshape(len(left), -1), right.reshape(len(right), -1)
    equal: Array = (left == right).all(axis=1)
    floats = [array.dtype for array in (left, right) if array.dtype.kind == "f"]
    if floats and not equal.all():
        coarse = min([np.dtype(np.float32), *floats], key=lambda dtype: dtype.itemsize)
        with np.errstate(over="ignore"):
            one, other = left[~equal].astype(coarse), right[~equal].astype(coarse)
        equal[~equal] = ((one == other) | (np.isnan(one) & np.isnan(other))).all(axis=1)
    return equal
