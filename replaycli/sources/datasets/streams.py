"""Columns over data that can only be decoded from front to back, and views that read those in one sweep."""

from collections import deque
from collections.abc import Callable, Iterator
from itertools import chain

import numpy as np

from replaycli.schema import Array, Field
from replaycli.sources.boundaries import mask_of
from replaycli.sources.columns import Column


class Streamed:
    """Rows `bounds[k]` to `bounds[k + 1]` come from `pieces(k)`, a few at a time.

    It keeps the rows that were read last, so reads that overlap decode nothing twice. Going back further starts that
    part again.
    """

    def __init__(self, pieces: Callable[[int], Iterator[Array]], bounds: Array, field: Field) -> None:
        self.shape, self.dtype = (int(bounds[-1]), *field.shape), field.dtype
        self._pieces, self._bounds = pieces, bounds
        self._start_at(0)

    def _start_at(self, part: int) -> None:
        self._coming = chain.from_iterable(map(self._pieces, range(part, len(self._bounds) - 1)))
        self._kept = deque[Array]()
        self._first = self._end = int(self._bounds[part])

    def __getitem__(self, rows: slice, /) -> Array:
        start, stop, _ = rows.indices(self.shape[0])
        if start >= stop:
            return np.empty((0, *self.shape[1:]), self.dtype)
        part = int(np.searchsorted(self._bounds, start, "right")) - 1
        if start < self._first or self._bounds[part] > self._end:
            self._start_at(part)
        while True:
            while self._kept and self._first + len(self._kept[0]) <= start:
                self._first += len(self._kept.popleft())
            if self._end >= stop:
                return np.concatenate(self._kept, dtype=self.dtype)[start - self._first : stop - self._first]
            self._kept.append(next(self._coming))
            self._end += len(self._kept[-1])


class Stretches:
    """Rows `bounds[k]` to `bounds[k + 1]` are another column's from `starts[k]` on. The gaps between must be short.

    Unlike `spans_of`, it takes no room for each stretch, and reads many of them at once.
    """

    def __init__(self, column: Column, starts: Array, bounds: Array) -> None:
        self._column, self._starts, self._bounds = column, starts, bounds
        self.shape, self.dtype = (int(bounds[-1]), *column.shape[1:]), column.dtype

    def __getitem__(self, rows: slice, /) -> Array:
        if not len(wanted := np.arange(*rows.indices(self.shape[0]))):
            return self._column[:0]
        stretch = np.searchsorted(self._bounds, wanted, "right") - 1
        wanted += self._starts[stretch] - self._bounds[stretch]
        first, last = int(wanted[0]), int(wanted[-1])
        found = self._column[first : last + 1]
        return found if len(found) == len(wanted) and stretch[0] == stretch[-1] else found[wanted - first]


class Marks:
    """Flags that are set in some rows, which are given by their ascending numbers."""

    def __init__(self, marked: Array, rows: int) -> None:
        self._marked, self.shape, self.dtype = marked, (rows,), np.dtype(bool)

    def __getitem__(self, rows: slice, /) -> Array:
        return mask_of(self._marked, *rows.indices(self.shape[0])[:2])
