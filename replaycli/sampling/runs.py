"""Reaches any row of a live buffer's chain in one step, however long the chain is."""

import numpy as np

from replaycli.schema import Array

FIRST, STOP, ROOM = range(3)


class Runs:
    """Each chain's slots lie side by side in a pool. One that outgrows its room moves, and gets twice as much."""

    def __init__(self, size: int) -> None:
        # Once packed, the chains take at most a third, which leaves room for any one of them to move.
        self._pool: Array = np.empty(3 * size, np.int32 if size < 1 << 28 else np.int64)
        self._places: Array = np.full(size, -1, self._pool.dtype)
        self._chain_of: Array = np.zeros(size, self._pool.dtype)
        # By chain, places in the pool: of its first slot, after its last, and after its room.
        self._spans = np.zeros((64, 3), np.int64)
        self._chains = self._used = 0

    def append(self, slots: Array, previous: int) -> None:
        """Add consecutive rows to the chain that ends at `previous`, or as a new one if that is the first of them."""
        is_new = previous == slots[0]
        first, stop, room = (0, 0, 0) if is_new else self._spans[self._chain_of.item(previous)].tolist()
        rows = stop - first + len(slots)
        if (moves := first + rows > room) and self._used + 2 * rows > len(self._pool):
            self._pack()
        chain = self._new_chain(0, 0, 0) if is_new else self._chain_of.item(previous)
        if moves:
            slots = np.concatenate([self._pool[slice(*self._spans[chain, :ROOM])], slots])
            stop, self._used = self._used, self._used + (rows if is_new else 2 * rows)
            self._spans[chain] = stop, stop, self._used
        self._pool[stop : stop + len(slots)] = slots
        self._places[slots], self._chain_of[slots] = np.arange(stop, stop + len(slots)), chain
        self._spans[chain, STOP] = stop + len(slots)

    def remove(self, slot: int) -> None:
        """Take a row out, which cuts its chain in two."""
        if (place := self._places.item(slot)) < 0:
            return
        chain, self._places[slot] = self._chain_of.item(slot), -1
        # Old rows go first, so the earlier part is the short one.
        if (first := self._spans.item(chain, FIRST)) < place:
            self._chain_of[self._pool[first:place]] = self._new_chain(first, place, place)
        self._spans[chain, FIRST] = place + 1

    def reach(self, slots: Array) -> tuple[Array, Array]:
        places, spans = self._places.take(slots), self._spans.take(self._chain_of.take(slots), 0)
        return places - spans[..., FIRST], spans[..., STOP] - 1 - places

    def at(self, slots: Array, offsets: Array) -> Array:
        return self._pool.take(self._places.take(slots) + offsets).astype(np.int64)

    def _new_chain(self, first: int, stop: int, room: int) -> int:
        if self._chains == len(self._spans):
            self._spans = np.concatenate([self._spans, self._spans])
        self._spans[self._chains] = first, stop, room
        self._chains += 1
        return self._chains - 1

    def _pack(self) -> None:
        """Close the holes in the pool, and number the chains that still have rows anew."""
        spans = self._spans[: self._chains]
        spans = spans[spans[:, STOP] > spans[:, FIRST]]
        rows = spans[:, STOP] - spans[:, FIRST]
        stops, self._chains, self._used = np.cumsum(rows), len(spans), int(rows.sum())
        places = np.arange(self._used)
        self._pool[: self._used] = slots = self._pool.take(places + np.repeat(spans[:, STOP] - stops, rows))
        self._places[slots], self._chain_of[slots] = places, np.repeat(np.arange(self._chains), rows)
        self._spans[: self._chains] = np.stack([stops - rows, stops, stops], 1)
