"""Bytes that stay in a file, and the ways to read arrays from them a few rows at a time."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from replaycli.schema import Array
from replaycli.sources.columns import Column
from replaycli.sources.files.spool import Spool, SpooledColumn

LARGE_BYTES = 1 << 12
"""A value of this size is left in the file."""
_READ_BYTES = 1 << 22
# Reading over a gap of this size costs about as much as a further read.
_GAP_BYTES = 1 << 15


# A true subclass of an abstract class would slow each of the millions of `isinstance` calls that name it.
if TYPE_CHECKING:
    _Sequence = Sequence[Any]
else:
    _Sequence = object


class StoredList(_Sequence):
    """A list whose items stay on disk."""

    __hash__ = None  # type: ignore[assignment]


@dataclass(frozen=True, slots=True, eq=False)
class StoredBytes:
    """A stretch of a column of bytes. Slicing it reads nothing."""

    source: Column
    offset: int
    size: int

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, part: slice, /) -> StoredBytes:
        start, stop, _ = part.indices(self.size)
        return StoredBytes(self.source, self.offset + start, max(stop - start, 0))

    def __bytes__(self) -> bytes:
        return self.read().tobytes()

    def read(self) -> Array:
        return self.source[self.offset : self.offset + self.size]

    def pieces(self) -> Iterator[bytes]:
        return (bytes(self[start : start + _READ_BYTES]) for start in range(0, self.size, _READ_BYTES))


class StoredText(StoredBytes):
    """A `str` as latin1. Below protocol 3, that is how an array's data is written."""

    __slots__ = ()


class StridedColumn:
    """An array that lies in stored bytes, with any strides that are not negative."""

    def __init__(self, data: StoredBytes, dtype: np.dtype[Any], shape: tuple[int, ...], strides: Sequence[int]) -> None:
        self._data, self._strides = data, strides
        self.dtype, self.shape = dtype, shape

    def __getitem__(self, rows: slice, /) -> Array:
        start, stop, _ = rows.indices(self.shape[0])
        return self._read(start * self._strides[0], [max(stop - start, 0), *self.shape[1:]])

    def _read(self, offset: int, shape: list[int]) -> Array:
        if 0 in shape:
            return np.empty(shape, self.dtype)
        reaches = [(size - 1) * stride for size, stride in zip(shape, self._strides, strict=True)]
        if (span := sum(reaches) + self.dtype.itemsize) <= max(2 * math.prod(shape) * self.dtype.itemsize, _READ_BYTES):
            return np.ndarray(shape, self.dtype, self._data[offset : offset + span].read(), 0, self._strides)
        axis = reaches.index(max(reaches))
        halves = (0, shape[axis] // 2), (shape[axis] // 2, shape[axis] - shape[axis] // 2)
        parts = [
            self._read(offset + first * self._strides[axis], [*shape[:axis], size, *shape[axis + 1 :]])
            for first, size in halves
        ]
        return np.concatenate(parts, axis, dtype=self.dtype)


class GrowingColumn:
    """A column in the spool, to which rows are added in pieces."""

    def __init__(self, spool: Spool, dtype: Any, row_shape: tuple[int, ...] = ()) -> None:
        self._spool, self._pieces, self._bounds = spool, list[Column](), [0]
        self.dtype, self.shape = np.dtype(dtype), (0, *row_shape)

    def append(self, rows: Array) -> None:
        self._pieces.append(self._spool.keep(rows.astype(self.dtype, copy=False)))
        self._bounds.append(self.shape[0] + len(rows))
        self.shape = (self._bounds[-1], *self.shape[1:])

    def __getitem__(self, rows: slice, /) -> Array:
        start, stop, _ = rows.indices(self.shape[0])
        found, row = np.empty((max(stop - start, 0), *self.shape[1:]), self.dtype), start
        while row < stop:
            number = bisect_right(self._bounds, row) - 1
            piece, first, end = self._pieces[number], self._bounds[number], min(self._bounds[number + 1], stop)
            if isinstance(piece, SpooledColumn):
                piece.read_into(found[row - start : end - start], row - first)
            else:
                found[row - start : end - start] = piece[row - first : end - first]
            row = end
        return found


def gathered(column: Column, rows: Array, width: int | None = None) -> Array:
    """`column[rows]` for rows in any order. With a `width`, that many bytes from each of them on."""
    if not len(rows):
        return column[:0]
    first, reach = int(rows[0]), width or 1
    if width is None and int(rows[-1]) - first == len(rows) - 1 and (rows[1:] > rows[:-1]).all():
        return column[first : first + len(rows)]
    found = np.empty((len(rows), *(column.shape[1:] if width is None else [width])), column.dtype)
    row_bytes, order = max(math.prod(column.shape[1:]) * column.dtype.itemsize, 1), np.argsort(rows, kind="stable")
    ordered = rows[order]
    is_far = np.diff(ordered) > _GAP_BYTES // row_bytes + reach
    cuts = np.flatnonzero(is_far | (np.diff(ordered // (_READ_BYTES // row_bytes + 1)) > 0)) + 1
    for start, stop in pairwise([0, *cuts.tolist(), len(rows)]):
        span = column[int(ordered[start]) : int(ordered[stop - 1]) + reach]
        places = ordered[start:stop] - ordered[start]
        found[order[start:stop]] = span[places] if width is None else runs_at(span, places, width)
    return found


def stretches_of(source: Column, starts: Array, sizes: Array) -> Iterator[memoryview]:
    """So many bytes from each of `starts` on. Those that follow each other closely are read at once."""
    ends = starts + sizes
    gaps = starts[1:] - ends[:-1]
    cuts = np.flatnonzero((gaps < 0) | (gaps > _GAP_BYTES) | (np.diff(starts // _READ_BYTES) != 0)) + 1
    for first, stop in pairwise([0, *cuts.tolist(), len(starts)] if len(starts) else []):
        span, base = source[int(starts[first]) : int(ends[stop - 1])].data, starts[first]
        yield from map(span.__getitem__, map(slice, *((own[first:stop] - base).tolist() for own in (starts, ends))))


def runs_at(data: Array, starts: Array, width: int) -> Array:
    """The (N, width) bytes of `data` from each of `starts` on."""
    # numpy copies a row several times faster as one value than as `width` of them.
    runs = np.ndarray(len(data) - width + 1, f"V{width}", data, strides=(1,))
    return runs[starts].view(np.uint8).reshape(len(starts), width)
