"""Choosing rows: bit masks, the random draws and passes that make them, and the plan that keeps a mask's rows."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from replaycli.edits.plan import Counts, Plan, scan
from replaycli.episodes.succession import episode_starts
from replaycli.expressions import Expression
from replaycli.interrupts import raise_if_interrupted
from replaycli.reporting import Reporter
from replaycli.schema import Array, Block, Field
from replaycli.seeds import random_stream, splitmix64
from replaycli.store.buffer import Buffer
from replaycli.store.derived import measured
from replaycli.store.sharding.tasks import RangeWork, blocks_in, over_shards

PIECE = 1 << 16
MARGIN_DEVIATIONS = 6
BUCKET_BITS = 12
_BUCKET_SHIFT = np.uint64(64 - BUCKET_BITS)


@dataclass(frozen=True)
class Selection(Plan):
    """Keeps some rows as they are. Ids and steps stay too, so that the gaps can be seen."""

    kept: Bitmask

    @classmethod
    def of(cls, fields: Mapping[str, Field], kept: Bitmask) -> Selection:
        return cls(dict(fields), kept.count, kept)

    def needs(self, start: int, stop: int) -> bool:
        return bool(self.kept.unpack(start, stop).any())

    def rewrites(self, name: str) -> bool:
        return False

    def within(self, start: int, stop: int) -> Selection:
        rows = sum(int(np.count_nonzero(flags)) for flags in self.kept.pieces(start, stop))
        return replace(self, rows=rows, kept=self.kept.excerpt(start, stop))

    def apply(self, block: Block, first_row: int, counts: Counts) -> Block:
        flags = self.kept.unpack(first_row, first_row + len(block["terminals"]))
        if flags.all():
            return block
        places = np.flatnonzero(flags)
        return {name: rows.take(places, 0) for name, rows in block.items()}


@dataclass(frozen=True, eq=False)
class Bitmask:
    """Which of `total` rows or episodes are set, at one bit each. `&`, `|` and `~` combine masks."""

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
    def by_shard(cls, buffer: Buffer, work: RangeWork[Bitmask], reporter: Reporter, *, margin: int = 0) -> Bitmask:
        """The masks that `work` gives `over_shards`, end to end. Workers may share the shards."""
        parts = over_shards(buffer, work, reporter, "reading", margin=margin)
        return cls.of(flags for part in parts for flags in part.pieces(0, part.total))

    @classmethod
    def all(cls, total: int) -> Bitmask:
        return cls(np.full((total + 7) // 8, 0xFF, np.uint8), total)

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
        return (self.unpack(start + low, start + high) for low, high in _piece_ranges(stop - start))

    def keep_first(self, count: int) -> Bitmask:
        """A mask in which only the first `count` set items stay set."""

        def pieces() -> Iterator[Array]:
            wanted = count
            for flags in self.pieces(0, self.total):
                flags[np.flatnonzero(flags)[wanted:]] = False
                wanted -= int(np.count_nonzero(flags))
                yield flags

        return Bitmask.of(pieces())

    def with_items(self, numbers: Array) -> Bitmask:
        """A mask in which these items are set too."""
        bits = self.bits.copy()
        np.bitwise_or.at(bits, numbers // 8, (0x80 >> numbers % 8).astype(np.uint8))
        return Bitmask(bits, self.total)

    def __invert__(self) -> Bitmask:
        return Bitmask(~self.bits, self.total)

    def __and__(self, other: Bitmask) -> Bitmask:
        return Bitmask(self.bits & other.bits, self.total)

    def __or__(self, other: Bitmask) -> Bitmask:
        return Bitmask(self.bits | other.bits, self.total)


def _piece_ranges(total: int) -> Iterator[tuple[int, int]]:
    """Ranges that cover 0 to `total`, short enough that a number for each item stays in the processor's cache."""
    return ((start, min(start + PIECE, total)) for start in range(0, total, PIECE))


class RandomKeys:
    """Draws an exact number of rows or episodes without replacement, in little memory.

    Each item's key is a hash of the seed and its number, computed on demand. The smallest keys are drawn, so a smaller
    draw lies within a larger one.
    """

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
        # The keys are spread evenly, so the last one to be drawn is close to its share of their range.
        margin = MARGIN_DEVIATIONS * math.isqrt(count)
        while True:
            low, high = (min(max(int(count) + side, 0) * 2**64 // among.count, 2**64 - 1) for side in (-margin, margin))
            drawn, near = self._sorted_out(among, np.uint64(low), np.uint64(high))
            if 0 <= (lacking := count - drawn.count) <= len(near):
                return drawn.with_items(near[self.of(near).argsort()[:lacking]])
            margin = 2 * margin + 1

    def _sorted_out(self, among: Bitmask, low: np.uint64, high: np.uint64) -> tuple[Bitmask, Array]:
        """Of the items in `among`: those with keys below `low`, and the numbers of those from there to `high`."""
        near = []

        def below() -> Iterator[Array]:
            for start, stop in _piece_ranges(among.total):
                raise_if_interrupted()
                keys, flags = self.of(np.arange(start, stop)), among.unpack(start, stop)
                is_below = keys < low
                near.append(np.flatnonzero(flags & ~is_below & (keys <= high)) + start)
                yield flags & is_below

        return Bitmask.of(below()), np.concatenate(near)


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


def rows_where(buffer: Buffer, condition: Expression, reporter: Reporter) -> Bitmask:
    measured(buffer, [condition], reporter)
    return Bitmask.by_shard(buffer, partial(_rows_where, condition), reporter)


def _rows_where(condition: Expression, buffer: Buffer, rows: range, reporter: Reporter) -> Bitmask:
    blocks = blocks_in(buffer, rows, condition.inputs, reporter, "reading", [condition])
    return Bitmask.of(map(condition.evaluate, blocks))


def episode_numbers(buffer: Buffer, reporter: Reporter) -> Iterator[Array]:
    """For each block, the (N,) number of the episode or fragment that each row is in, counting from 0."""
    number, last_id = -1, None
    for block in scan(buffer, ["episode_ids"], reporter):
        ids = block["episode_ids"]
        numbers = np.cumsum(episode_starts(ids, last_id), dtype=np.int64) + number
        number, last_id = numbers[-1], ids[-1]
        yield numbers


def count_episodes(buffer: Buffer, reporter: Reporter) -> int:
    """How many episodes and fragments there are."""
    return max((int(numbers[-1]) + 1 for numbers in episode_numbers(buffer, reporter)), default=0)


def rows_of_episodes(buffer: Buffer, episodes: Bitmask, reporter: Reporter) -> Bitmask:
    """A mask of rows from a mask of episodes."""
    return Bitmask.of(
        episodes.unpack(numbers[0], numbers[-1] + 1)[numbers - numbers[0]]
        for numbers in episode_numbers(buffer, reporter)
    )


def episodes_of_rows(buffer: Buffer, rows: Bitmask, reporter: Reporter) -> Bitmask:
    """A mask of the episodes that hold any of these rows."""
    found, start = np.zeros(count_episodes(buffer, reporter), bool), 0
    for numbers in episode_numbers(buffer, reporter):
        found[numbers[rows.unpack(start, start + len(numbers))]] = True
        start += len(numbers)
    return Bitmask.of([found])
