"""Draws an exact number of rows or episodes without replacement, in little memory.

Each item gets a random key from a hash of the seed and its number, and the smallest keys are drawn. So a smaller draw
lies within a larger one.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from replaycli.edits.bitmask import Bitmask, piece_ranges
from replaycli.interrupts import raise_if_interrupted
from replaycli.schema import Array
from replaycli.seeds import random_stream, splitmix64

BUCKET_BITS = 12
_BUCKET_SHIFT = np.uint64(64 - BUCKET_BITS)


class RandomKeys:
    """The sort keys of all items, for one seed and purpose. They are computed on demand, and never stored."""

    def __init__(self, seed: int, purpose: str, *position: int) -> None:
        self._salt = np.uint64(random_stream(seed, purpose, *position).bit_generator.random_raw())

    def of(self, numbers: Array) -> Array:
        """A uint64 for each of these int64 item numbers. No two items share one."""
        return splitmix64(numbers.view(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + self._salt)

    def draw(self, count: int, among: Bitmask) -> Bitmask:
        """`count` of the items that are set in `among`, or all of them if there are no more."""
        if count >= among.count:
            return among
        if not count:
            return among & ~among

        def candidate_keys() -> Iterator[Array]:
            for start, stop in piece_ranges(among.total):
                raise_if_interrupted()
                yield self.of(np.flatnonzero(among.unpack(start, stop)) + start)

        last = nth_smallest(candidate_keys, count)
        return among & Bitmask.of(self.of(np.arange(*piece)) <= last for piece in piece_ranges(among.total))


def nth_smallest(keys: Callable[[], Iterable[Array]], place: int) -> np.uint64:
    """The uint64 at `place`, from 1, in the sorted order of the pieces that `keys()` yields.

    It takes two passes: one finds the bucket that the key lies in, and the other sorts that bucket.
    """
    counts = np.zeros(1 << BUCKET_BITS, np.int64)
    for piece in keys():
        counts += np.bincount((piece >> _BUCKET_SHIFT).view(np.int64), minlength=len(counts))
    bucket = int(np.searchsorted(np.cumsum(counts), place))
    inside = np.concatenate([piece[piece >> _BUCKET_SHIFT == np.uint64(bucket)] for piece in keys()])
    inside.sort()
    return np.uint64(inside[place - 1 - counts[:bucket].sum()])
