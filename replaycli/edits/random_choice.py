"""Draws an exact number of rows or episodes without replacement, in little memory.

Each item holds a ticket that follows from the seed and its number alone, and the lowest tickets win. So a smaller draw
lies within a larger one.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from replaycli.edits.bitmask import Marks, pieces_of
from replaycli.interrupts import raise_if_interrupted
from replaycli.schema import Array
from replaycli.seeds import random_stream

BUCKET_BITS = 12
_BUCKET_SHIFT = np.uint64(64 - BUCKET_BITS)


def scrambled(numbers: Array) -> Array:
    """SplitMix64's mixing step, in place: unlike uint64s stay unlike, and look random."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        numbers ^= numbers >> np.uint64(shift)
        numbers *= np.uint64(factor)
    numbers ^= numbers >> np.uint64(31)
    return numbers


class Lottery:
    """The tickets for one seed and purpose."""

    def __init__(self, seed: int, purpose: str, *position: int) -> None:
        self._salt = np.uint64(random_stream(seed, purpose, *position).bit_generator.random_raw())

    def tickets(self, numbers: Array) -> Array:
        """A uint64 for each of these int64 item numbers. No two items share one."""
        return scrambled(numbers.view(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + self._salt)

    def draw(self, count: int, among: Marks) -> Marks:
        """`count` of the marked items, or all of them if there are no more."""
        if count >= among.count:
            return among
        if not count:
            return among & ~among

        def entered() -> Iterator[Array]:
            for start, stop in pieces_of(among.total):
                raise_if_interrupted()
                yield self.tickets(np.flatnonzero(among.between(start, stop)) + start)

        last = nth_lowest(entered, count)
        return among & Marks.of(self.tickets(np.arange(*piece)) <= last for piece in pieces_of(among.total))


def nth_lowest(tickets: Callable[[], Iterable[Array]], place: int) -> np.uint64:
    """The ticket at `place`, from 1. One pass finds the bucket that it lies in, and a second sorts that bucket."""
    counts = np.zeros(1 << BUCKET_BITS, np.int64)
    for piece in tickets():
        counts += np.bincount((piece >> _BUCKET_SHIFT).view(np.int64), minlength=len(counts))
    bucket = int(np.searchsorted(np.cumsum(counts), place))
    inside = np.concatenate([piece[piece >> _BUCKET_SHIFT == np.uint64(bucket)] for piece in tickets()])
    inside.sort()
    return np.uint64(inside[place - 1 - counts[:bucket].sum()])
