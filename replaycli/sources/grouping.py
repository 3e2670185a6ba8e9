"""Brings a log's episodes together and orders their rows, on disk. Memory is per episode, not per row."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import pairwise

import numpy as np

from replaycli.reporting import counted
from replaycli.schema import Array
from replaycli.sources.columns import Column, reshaped
from replaycli.sources.layout import LayoutMismatchError
from replaycli.sources.reordering import Permutation, Scratch
from replaycli.sources.step_numbers import rises_of, step_slot
from replaycli.sources.tables.table import NOTHING, Slot, Table

BLOCK_BITS = 17
BLOCK_ROWS = 1 << BLOCK_BITS


def as_one_piece(table: Table) -> Table:
    """The table with its files or batches as parts of one recording, rather than as episodes."""
    if (count := len(table.bounds) - 1) == 1:
        return table
    return replace(table, bounds=table.bounds[[0, -1]], episodic=False).with_fact("parts", count=count)


class Groups:
    """The rows of each piece of a table that have the same `key`, numbered in order of first appearance.

    With no key, each piece is one group. Raises LayoutMismatchError if a row has none.
    """

    def __init__(self, table: Table, key: Slot | None) -> None:
        self._table, self._key, self._scratch = table, key, Scratch()
        self.runs = len(table.bounds) - 1
        """How many stretches of rows with one key there are, as they stand."""
        self.sizes: Array = np.diff(table.bounds)
        if key is not None:
            _check_whole(key, "episode")
            self._numbers = self._scratch.array((table.rows,), np.dtype(np.int32))
            self._number_rows(key)

    @property
    def are_scattered(self) -> bool:
        return self.runs > len(self.sizes)

    @cached_property
    def table(self) -> Table:
        """The table with each group's rows together, in the order that they had."""
        if not (self.are_scattered and self._key):
            return self._table
        moved = _moved(self._table, Permutation(self._destinations(), self._scratch))
        return moved.with_fact("grouped", column=self._key.label, count=len(self.sizes))

    def sorted_by(self, label: str) -> Table:
        """That table with each group in the order of a column of numbers or times. It is the same if none moves."""
        if (slot := step_slot(self.table, label)) is None or not slot.is_number:
            fault = "there is no such column" if slot is None else slot.doubt or slot.unusable or _no_step(slot)
            raise LayoutMismatchError(f"{label} can't be the step: {fault}", "step")
        _check_whole(slot, "step")
        steps, destinations, unordered = reshaped(slot.column, ()), None, 0
        for start, sizes in self._batches():
            values, groups = steps[start : start + int(sizes.sum())], np.repeat(np.arange(len(sizes)), sizes)
            falls = np.flatnonzero((rises_of(values) < 0) & (groups[1:] == groups[:-1])) + 1
            if len(falls) and len(moving := _groups_to_sort(values, groups, falls)):
                destinations, unordered = (
                    self._unmoved() if destinations is None else destinations,
                    unordered + len(moving),
                )
                places = np.empty(len(values), np.int64)
                places[np.lexsort((np.where(np.isin(groups, moving), values, 0), groups))] = np.arange(len(values))
                destinations[start : start + len(values)] = start + places
        if destinations is None:
            return self.table
        moved = _moved(self.table, Permutation(destinations, self._scratch))
        return moved.with_fact("sorted", column=label, count=unordered)

    def _number_rows(self, key: Slot) -> None:
        sizes, self.runs = list[Array](), 0
        first = 0
        for start, stop in self._table.spans:
            numbering, last = _KeyNumbering(), -1
            for row in range(start, stop, BLOCK_ROWS):
                numbers = numbering.add(key.keys(row, min(row + BLOCK_ROWS, stop)))
                self.runs += int(np.count_nonzero(np.diff(numbers, prepend=last)))
                self._numbers[row : row + len(numbers)], last = first + numbers, numbers[-1]
            sizes.append(numbering.sizes)
            first += len(numbering.sizes)
        self.sizes = np.concatenate(sizes)

    def _destinations(self) -> Column:
        rows, free = self._table.rows, np.cumsum(self.sizes) - self.sizes
        destinations: Array = self._scratch.array((rows,), np.dtype(np.int64))
        for row in range(0, rows, BLOCK_ROWS):
            numbers = self._numbers[row : row + BLOCK_ROWS].astype(np.int64)
            # Sorting the numbers with each one's place is several times as fast as a stable argsort.
            ranked = np.sort(numbers << BLOCK_BITS | (places := np.arange(len(numbers))))
            firsts = np.flatnonzero(np.diff(numbers := ranked >> BLOCK_BITS, prepend=-1))
            groups, counts, found = numbers[firsts], np.diff(firsts, append=len(places)), np.empty_like(places)
            found[ranked & (BLOCK_ROWS - 1)] = np.repeat(free[groups] - firsts, counts) + places
            destinations[row : row + len(found)] = found
            free[groups] += counts
        return destinations

    def _unmoved(self) -> Array:
        destinations: Array = self._scratch.array((rows := self._table.rows,), np.dtype(np.int64))
        for row in range(0, rows, BLOCK_ROWS):
            destinations[row : row + BLOCK_ROWS] = np.arange(row, min(row + BLOCK_ROWS, rows))
        return destinations

    def _batches(self) -> Iterator[tuple[int, Array]]:
        """The first row and the sizes of some whole groups at a time."""
        starts = np.cumsum(self.sizes) - self.sizes
        for first, stop in pairwise([*np.flatnonzero(np.diff(starts >> BLOCK_BITS, prepend=-1)), len(starts)]):
            yield int(starts[first]), self.sizes[first:stop]


class _KeyNumbering:
    """Numbers keys in order of first appearance, and counts their rows."""

    def __init__(self) -> None:
        self._sorted: Array | None = None
        self._numbers: Array = np.empty(0, np.int64)
        self.sizes: Array = np.empty(0, np.int64)

    def add(self, keys: Array) -> Array:
        """The number of each of some more rows' keys."""
        firsts = np.flatnonzero(np.append(True, keys[1:] != keys[:-1]))
        lengths, keys = np.diff(firsts, append=len(keys)), keys[firsts]
        known = keys[:0] if self._sorted is None else self._sorted
        places = np.searchsorted(known, keys)
        is_new = known.take(places, mode="clip") != keys if len(known) else np.ones(len(keys), bool)
        numbers = self._numbers.take(places, mode="clip") if len(known) else places
        if is_new.any():
            new, seen_at, which = np.unique(keys[is_new], return_index=True, return_inverse=True)
            given, places = len(known) + np.argsort(np.argsort(seen_at)), np.searchsorted(known, new)
            numbers[is_new] = given[which]
            self._sorted, self._numbers = np.insert(known, places, new), np.insert(self._numbers, places, given)
        sizes = np.bincount(numbers, lengths, len(self._numbers)).astype(np.int64)
        sizes[: len(self.sizes)] += self.sizes
        self.sizes = sizes
        return np.repeat(numbers, lengths)


def _groups_to_sort(values: Array, groups: Array, falls: Array) -> Array:
    """The groups whose steps fall somewhere, but for those in which they only start again, as when ids are reused."""
    firsts = np.flatnonzero(np.diff(groups, prepend=-1))
    least, fallen = np.minimum.reduceat(values, firsts), groups[falls]
    restarts = (values[falls] == least[fallen]) & (values[firsts] == least)[fallen]
    return np.unique(fallen[~restarts])


def _no_step(slot: Slot) -> str:
    held = f"text, such as {slot.shown(0)}" if slot.is_text else slot.describe()
    return f"it is not one number or time a row, but {held}; if the rows are in order already, leave step= out"


def _moved(table: Table, permutation: Permutation) -> Table:
    return table.view(permutation, np.diff(table.bounds))


def _check_whole(slot: Slot, word: str) -> None:
    if not slot.parts:
        raise LayoutMismatchError(
            f"{slot.label} can't be the {word}: {slot.unusable or NOTHING}", f"column {slot.label}"
        )
    if len(rows := slot.absent_rows(nan=True)):
        message = (
            f"{slot.label} can't be the {word}: it has no value in {counted(len(rows), 'row')}, first in row {rows[0]}"
        )
        raise LayoutMismatchError(message, f"column {slot.label}")
