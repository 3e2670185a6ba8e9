"""Sets of slots whose members are all equally likely to be drawn."""

from __future__ import annotations

from abc import ABC, abstractmethod

import numpy as np

from replaycli.schema import Array

# With runs this long on average, looking up a run is about as quick as looking up a row.
LEAST_MEAN_RUN = 64


class Group(ABC):
    """Its members have the positions 0 to `count` - 1, in an order that depends only on who they are."""

    count: int

    @abstractmethod
    def at(self, positions: Array) -> Array:
        """The members' slots, as int64."""

    def draw(self, generator: np.random.Generator, size: int, *, replace: bool) -> Array:
        return self.at(uniform_positions(generator, self.count, size, replace=replace))


class FixedRows(Group):
    """Rows of a finished buffer: as runs where those are long, and otherwise one by one."""

    def __init__(self, starts: Array, stops: Array, *, listed: bool = False) -> None:
        self._ends = np.cumsum(stops - starts)
        self._shifts = stops - self._ends
        self.count = int(self._ends[-1]) if len(starts) else 0
        self._rows: Array | None = None
        if len(starts) > 1 and (listed or self.count < LEAST_MEAN_RUN * len(starts)):
            dtype = np.min_scalar_type(stops[-1])
            self._rows = np.repeat(self._shifts.astype(dtype), stops - starts)
            self._rows += np.arange(self.count, dtype=dtype)
            self._ends = self._shifts = np.empty(0, np.int64)

    def at(self, positions: Array) -> Array:
        if self._rows is not None:
            return self._rows.take(positions).astype(np.int64)
        if len(self._shifts) == 1:
            return positions + self._shifts[0] if self._shifts[0] else positions
        rows: Array = positions + self._shifts.take(self._ends.searchsorted(positions, "right"))
        return rows


class SlotQueue(Group):
    """Slots of a live buffer in order of their serial numbers. Changes near either end cost little."""

    def __init__(self) -> None:
        self._serials, self._slots = np.empty(0, np.int64), np.empty(0, np.int64)
        self._head = self.count = 0

    def at(self, positions: Array) -> Array:
        return self._slots[self._head :].take(positions)

    def insert(self, serials: Array, slots: Array) -> None:
        """Add rows that are not members, in ascending order."""
        if self._head + self.count + len(slots) > len(self._slots):
            self._make_room(len(slots))
        start = tail = self._head + self.count
        self.count += len(slots)
        if tail > self._head and serials[0] < self._serials[tail - 1]:
            start = self._head + int(self._serials[self._head : tail].searchsorted(serials[0]))
            serials = np.concatenate([self._serials[start:tail], serials])
            order = serials.argsort(kind="stable")
            serials, slots = serials[order], np.concatenate([self._slots[start:tail], slots])[order]
        self._serials[start : start + len(slots)] = serials
        self._slots[start : start + len(slots)] = slots

    def remove(self, serials: Array) -> None:
        """Take members out, in ascending order. The older ones close the holes."""
        head, gone = self._head, len(serials)
        if self._serials[head + gone - 1] != serials[-1]:
            places = self._serials[head : head + self.count].searchsorted(serials)
            first, stop = int(places[0]), int(places[-1]) + 1
            for values in (self._serials[head:], self._slots[head:]):
                if stop - first > gone:
                    values[first + gone : stop] = np.delete(values[first:stop], places - first)
                values[gone : gone + first] = values[:first]
        self._head += gone
        self.count -= gone

    def insert_one(self, serial: int, slot: int) -> None:
        tail = self._head + self.count
        if self.count and tail < len(self._slots) and serial > self._serials.item(tail - 1):
            self._serials[tail], self._slots[tail] = serial, slot
            self.count += 1
        else:
            self.insert(np.array([serial]), np.array([slot]))

    def remove_one(self, serial: int) -> None:
        if self._serials.item(self._head) == serial:
            self._head += 1
            self.count -= 1
        else:
            self.remove(np.array([serial]))

    def _make_room(self, more: int) -> None:
        members, spare = slice(self._head, self._head + self.count), np.empty(more + self.count // 4 + 64, np.int64)
        self._serials = np.concatenate([self._serials[members], spare])
        self._slots = np.concatenate([self._slots[members], spare])
        self._head = 0


def uniform_positions(generator: np.random.Generator, count: int, size: int, *, replace: bool) -> Array:
    """`size` int64 numbers below `count`, in random order. The cost follows `size`, however large `count` is."""
    if not replace:
        return generator.choice(count, size, replace=False)
    # Quicker than `integers` for a batch. The product stays below `count`, and the bias is at most count / 2**53.
    scaled = generator.random(size)
    scaled *= count
    return scaled.astype(np.int64)
