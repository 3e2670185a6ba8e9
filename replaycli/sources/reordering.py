"""Moves a table's rows into another order in bounded memory, through a temporary file."""

import math
import tempfile
import threading
import weakref
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from replaycli.errors import OutputError, cause_of
from replaycli.interrupts import raise_if_interrupted
from replaycli.parallel.prefetch import prefetched
from replaycli.schema import Array, Field
from replaycli.sources.columns import Column, SelectedRows, joined

MEMORY_BYTES = 1 << 23
BUCKET_BYTES = 1 << 22
MOST_BUCKET_ROWS = 1 << 17
MOST_PASSES = 4


class Scratch:
    """Room for arrays: in memory while they are small, and then in a nameless file, which goes when they do."""

    def __init__(self) -> None:
        self._memory_left, self._size, self._lock = MEMORY_BYTES, 0, threading.Lock()

    def array(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        """An uninitialised array, to be read and written in slices of rows."""
        size = math.prod(shape) * dtype.itemsize
        if size <= self._memory_left:
            self._memory_left -= size
            return np.empty(shape, dtype)
        self._size += size
        return _DiskArray(self, self._size - size, shape, dtype)

    def transfer(self, offset: int, rows: Array, *, write: bool) -> None:
        """Write contiguous rows at a byte offset, or fill them from there."""
        data = rows.reshape(-1).view(np.uint8).data
        try:
            with self._lock:
                self._file.seek(offset)
                self._file.write(data) if write else self._file.readinto(data)
        except OSError as error:
            raise OutputError(
                f"can't sort the rows in {tempfile.gettempdir()}: {cause_of(error)}; set TMPDIR"
            ) from error

    @cached_property
    def _file(self) -> Any:
        file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, _discard, file)
        return file


def _discard(file: Any) -> None:
    # Closing the buffer would flush it, and a full disk has been reported already.
    file.raw.close()


class _DiskArray:
    def __init__(self, scratch: Scratch, offset: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self._scratch, self._offset, self.shape, self.dtype = scratch, offset, shape, dtype
        self._row_bytes = Field.of(self).row_bytes

    def __getitem__(self, rows: slice, /) -> Array:
        start, stop, _ = rows.indices(self.shape[0])
        found = np.empty((max(stop - start, 0), *self.shape[1:]), self.dtype)
        self._scratch.transfer(self._offset + start * self._row_bytes, found, write=False)
        return found

    def __setitem__(self, rows: slice, values: Array) -> None:
        values = np.ascontiguousarray(values, self.dtype)
        self._scratch.transfer(self._offset + rows.start * self._row_bytes, values, write=True)


class Permutation:
    """Sends row i to row `destinations[i]`. A column is moved when it is first read, in two passes.

    The first deals each block's rows to buckets of neighbouring destinations, and the second orders each bucket.
    """

    def __init__(self, destinations: Column, scratch: Scratch) -> None:
        self._destinations, self._scratch = destinations, scratch
        self._plans: dict[int, _Plan] = {}

    def __call__(self, column: Column) -> Column:
        return _Moved(self, column)

    def apply(self, column: Column) -> Column:
        fitting = min(max(BUCKET_BYTES // Field.of(column).row_bytes, 1), MOST_BUCKET_ROWS)
        size = 1 << (fitting.bit_length() - 1)
        if size not in self._plans:
            self._plans[size] = _Plan(self._destinations, size, self._scratch)
        plan, moved = self._plans[size], self._scratch.array(column.shape, np.dtype(column.dtype))
        rows = column.shape[0]
        with closing(_taken(column, plan.by_bucket, size)) as blocks:
            for block, pieces in zip(blocks, plan.pieces, strict=True):
                _deal(block, pieces, moved)
        with closing(_taken(moved, plan.in_bucket, size)) as buckets:
            for bucket, place in zip(buckets, _blocks(rows, size), strict=True):
                moved[place] = bucket
        return moved  # type: ignore[no-any-return]


def in_lanes(bounds: Array, count: int) -> Callable[[Column], Column]:
    """A view with every `count`th row of each piece together: those from its first row on, then from its second."""
    spans = list(pairwise(bounds.tolist()))
    lanes = [range(start + lane, stop, count) for start, stop in spans for lane in range(min(count, stop - start))]
    permutation = Permutation(_Lanes(bounds, count), Scratch())

    def view(column: Column) -> Column:
        if is_dealt(column, count):
            return permutation(column)
        return joined([SelectedRows(column, lane) for lane in lanes])

    return view


def is_dealt(column: Column, lanes: int) -> bool:
    """Whether it is quicker to move a column's rows than to read all of it for each lane."""
    return lanes > MOST_PASSES and not isinstance(column, np.ndarray)


class _Lanes:
    """The destinations for `in_lanes`."""

    def __init__(self, bounds: Array, count: int) -> None:
        self._bounds, self._count = bounds, count
        self.shape, self.dtype = (int(bounds[-1]),), np.dtype(np.int64)

    def __getitem__(self, rows: slice, /) -> Array:
        numbers = np.arange(*rows.indices(self.shape[0]))
        pieces = np.searchsorted(self._bounds, numbers, "right") - 1
        starts = self._bounds[pieces]
        turns, lanes = np.divmod(numbers - starts, self._count)
        rounds, longer = np.divmod(self._bounds[pieces + 1] - starts, self._count)
        return np.asarray(starts + lanes * rounds + np.minimum(lanes, longer) + turns)


class _Plan:
    """The work that all columns with one size of bucket share."""

    def __init__(self, destinations: Column, size: int, scratch: Scratch) -> None:
        rows, index = destinations.shape[0], np.dtype(np.int32)
        self.by_bucket = scratch.array((rows,), index)
        """For each block, the order that brings its rows for one bucket together."""
        self.pieces: list[Array] = []
        """For each block, how many of its rows go to each bucket that gets any, and the row at which they go."""
        self.in_bucket = scratch.array((rows,), index)
        """For each bucket, the order that finishes it."""
        free = np.arange(0, rows, size)
        for block in _blocks(rows, size):
            buckets, places = np.divmod(destinations[block], size)
            # numpy sorts 16 bits by radix.
            order = np.argsort(buckets.astype(np.uint16) if len(free) <= 1 << 16 else buckets, kind="stable")
            used = np.flatnonzero(counts := np.bincount(buckets))
            self.by_bucket[block] = order
            self.pieces.append(np.stack([counts[used], free[used]], axis=1))
            _deal(places[order], self.pieces[-1], self.in_bucket)
            free[used] += counts[used]
        for bucket in _blocks(rows, size):
            order = np.empty(bucket.stop - bucket.start, index)
            order[self.in_bucket[bucket]] = np.arange(len(order))
            self.in_bucket[bucket] = order


class _Moved:
    def __init__(self, permutation: Permutation, column: Column) -> None:
        self._permutation: Permutation | None = permutation
        self._column, self.shape, self.dtype = column, column.shape, column.dtype

    def __getitem__(self, rows: slice, /) -> Array:
        # No cached_property: before Python 3.12 all instances share its lock, and a thread may be reading another.
        if self._permutation is not None:
            self._column, self._permutation = self._permutation.apply(self._column), None
        return self._column[rows]


def _blocks(rows: int, size: int) -> Iterator[slice]:
    for start in range(0, rows, size):
        raise_if_interrupted()
        yield slice(start, min(start + size, rows))


def _taken(column: Column, orders: Column, size: int) -> Generator[Array, None, None]:
    """Each block of a column in its own order, made on a thread if there are several."""
    blocks = (column[block].take(orders[block], axis=0) for block in _blocks(column.shape[0], size))
    return prefetched(blocks) if column.shape[0] > size else blocks


def _deal(rows: Array, pieces: Array, target: Any) -> None:
    done = 0
    for count, first in pieces.tolist():
        target[first : first + count] = rows[done : done + count]
        done += count
