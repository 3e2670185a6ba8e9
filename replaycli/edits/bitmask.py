"""A yes or no for each row or episode of a dataset, held in one bit."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from replaycli.schema import Array

PIECE = 1 << 16


def pieces_of(total: int) -> Iterator[tuple[int, int]]:
    """Ranges that cover 0 to `total`, short enough that a number for each item stays in the processor's cache."""
    return ((start, min(start + PIECE, total)) for start in range(0, total, PIECE))


@dataclass(frozen=True, eq=False)
class Marks:
    """Which of `total` items are marked. `&`, `|` and `~` combine them."""

    bits: Array
    total: int
    skipped: int = 0
    """How many items come before the first bit. Only an excerpt has any."""

    @classmethod
    def of(cls, pieces: Iterable[Array]) -> Marks:
        """From consecutive bool arrays of any lengths."""
        packed, total, left_over = [], 0, np.empty(0, bool)
        for piece in pieces:
            total += len(piece)
            flags = np.concatenate([left_over, piece])
            whole_bytes = len(flags) // 8 * 8
            packed.append(np.packbits(flags[:whole_bytes]))
            left_over = flags[whole_bytes:]
        return cls(np.concatenate([*packed, np.packbits(left_over)]), total)

    @classmethod
    def all(cls, total: int) -> Marks:
        return cls(np.full((total + 7) // 8, 0xFF, np.uint8), total)

    @classmethod
    def first(cls, count: int, total: int) -> Marks:
        return cls.of(np.arange(start, stop) < count for start, stop in pieces_of(total))

    @cached_property
    def count(self) -> int:
        return sum(int(np.count_nonzero(flags)) for flags in self.pieces(0, self.total))

    def between(self, start: int, stop: int) -> Array:
        """A bool for each item in the range."""
        start, stop = start - self.skipped, stop - self.skipped
        return np.unpackbits(self.bits[start // 8 : (stop + 7) // 8])[start % 8 :][: stop - start].view(bool)

    def excerpt(self, start: int, stop: int) -> Marks:
        """A small copy that answers `between` within this range, and nothing else."""
        return Marks(self.bits[start // 8 : (stop + 7) // 8], self.total, start // 8 * 8)

    def pieces(self, start: int, stop: int) -> Iterator[Array]:
        """`between`, a short piece at a time."""
        return (self.between(start + low, start + high) for low, high in pieces_of(stop - start))

    def earliest(self, count: int) -> Marks:
        """The first `count` marks alone."""

        def pieces() -> Iterator[Array]:
            wanted = count
            for flags in self.pieces(0, self.total):
                flags[np.flatnonzero(flags)[wanted:]] = False
                wanted -= int(np.count_nonzero(flags))
                yield flags

        return Marks.of(pieces())

    def __invert__(self) -> Marks:
        return Marks(~self.bits, self.total)

    def __and__(self, other: Marks) -> Marks:
        return Marks(self.bits & other.bits, self.total)

    def __or__(self, other: Marks) -> Marks:
        return Marks(self.bits | other.bits, self.total)
