"""A flag for each row or episode of a dataset, packed into one bit."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from replaycli.schema import Array

PIECE = 1 << 16


@dataclass(frozen=True, eq=False)
class Bitmask:
    """Which of `total` items are set. `&`, `|` and `~` combine masks."""

    bits: Array
    total: int
    offset: int = 0
    """How many items come before the first bit. Only an excerpt has any."""

    @classmethod
    def of(cls, pieces: Iterable[Array]) -> Bitmask:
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
    def concatenate(cls, parts: Iterable[Bitmask]) -> Bitmask:
        return cls.of(flags for part in parts for flags in part.pieces(0, part.total))

    @classmethod
    def all(cls, total: int) -> Bitmask:
        return cls(np.full((total + 7) // 8, 0xFF, np.uint8), total)

    @classmethod
    def first(cls, count: int, total: int) -> Bitmask:
        return cls.of(np.arange(start, stop) < count for start, stop in piece_ranges(total))

    @cached_property
    def count(self) -> int:
        return sum(int(np.count_nonzero(flags)) for flags in self.pieces(0, self.total))

    def unpack(self, start: int, stop: int) -> Array:
        """(stop - start,) bools, as a new array."""
        start, stop = start - self.offset, stop - self.offset
        return np.unpackbits(self.bits[start // 8 : (stop + 7) // 8])[start % 8 :][: stop - start].view(bool)

    def excerpt(self, start: int, stop: int) -> Bitmask:
        """A small copy that answers `unpack` within this range, and nothing else."""
        return Bitmask(self.bits[start // 8 : (stop + 7) // 8], self.total, start // 8 * 8)

    def pieces(self, start: int, stop: int) -> Iterator[Array]:
        """`unpack`, a short piece at a time."""
        return (self.unpack(start + low, start + high) for low, high in piece_ranges(stop - start))

    def keep_first(self, count: int) -> Bitmask:
        """A mask in which only the first `count` set items stay set."""

        def pieces() -> Iterator[Array]:
            wanted = count
            for flags in self.pieces(0, self.total):
                flags[np.flatnonzero(flags)[wanted:]] = False
                wanted -= int(np.count_nonzero(flags))
                yield flags

        return Bitmask.of(pieces())

    def __invert__(self) -> Bitmask:
        return Bitmask(~self.bits, self.total)

    def __and__(self, other: Bitmask) -> Bitmask:
        return Bitmask(self.bits & other.bits, self.total)

    def __or__(self, other: Bitmask) -> Bitmask:
        return Bitmask(self.bits | other.bits, self.total)


def piece_ranges(total: int) -> Iterator[tuple[int, int]]:
    """Ranges that cover 0 to `total`, short enough that a number for each item stays in the processor's cache."""
    return ((start, min(start + PIECE, total)) for start in range(0, total, PIECE))
