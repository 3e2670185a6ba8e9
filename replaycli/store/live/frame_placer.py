"""Gives arriving frames their places in a live file's pools: those of the episode's last row, or new ones."""

import math
from collections.abc import Mapping

import numpy as np

from replaycli.schema import Array, Block
from replaycli.store.frames.matching import matched
from replaycli.store.frames.pools import Pool
from replaycli.store.live.frame_rings import SPARE_FRAMES, PoolSizes, room_for, spans_name
from replaycli.store.live.rings import Rings
from replaycli.store.live.state import State

LEAST_GROWTH = 1.25
# A frame is used again only while it is among those that this many rows of each stream may bring.
REUSED_ROWS = 4


class FramePlacer:
    """For all pools of some rings. Nothing that it writes counts until the rows are committed."""

    def __init__(self, rings: Rings) -> None:
        self._rings = rings
        self._placers = [[_Placer(rings, pool, ring) for pool in rings.pools] for ring in (0, 1) if rings.sizes[ring]]
        self.staged: dict[str, dict[int, Array]] = {name: {} for pool in rings.pools for name in pool.names}
        """Takes the place of the pools' columns, for the one row that is being checked."""

    def has_room(self, state: State) -> bool:
        """Whether any one row would fit, in a buffer that has rows to go by."""
        return state.rows > 0 and all(one.has_room(state) for placers in self._placers for one in placers)

    def place_staged(self, state: State, staged_in: int, ring: int, episode: int) -> None:
        """Store the `staged` row as the next of a ring, which `has_room`."""
        row = {name: values.pop(staged_in) for name, values in self.staged.items()}
        for placer in self._placers[ring]:
            placer.place(row, episode, *state.span(ring))

    def planned(self, block: Block, marked: Array | None, state: State, streams: int) -> tuple[Block, PoolSizes | None]:
        """The block as the rings hold it, and the larger sizes that the pools need for it, if they do.

        `marked` flags the rows for the partition's ring, and `streams` is how many episodes take turns.
        """
        count, planned, sizes = len(block["episode_ids"]), dict(block), self._rings.pool_sizes
        for pool in sizes:
            planned |= {name: pool.numbers.empty(count) for name in pool.names}
            planned |= {spans_name(pool): np.empty((count, 2), np.int64), _new_name(pool): np.empty(count, object)}
        wanted = {pool: list(own) for pool, own in sizes.items()}
        for ring, placers in enumerate(self._placers):
            rows = np.flatnonzero((np.zeros(count, bool) if marked is None else marked) == bool(ring))
            for placer in placers if len(rows) else ():
                wanted[placer.pool][ring] = placer.plan(block, rows, planned, *state.span(ring), streams)
        larger = {pool: (main, other) for pool, (main, other) in wanted.items()}
        return planned, None if larger == sizes else larger

    def store(self, ring: int, planned: Block) -> None:
        """Write the new frames of some rows that were `planned` for a ring."""
        for pool, frames in self._rings.pools.items():
            for new, (_, head) in zip(planned[_new_name(pool)], planned[spans_name(pool)].tolist(), strict=True):
                frames.store(ring, new, head)


def _new_name(pool: Pool) -> str:
    return f"{spans_name(pool)}/new"


class _Placer:
    """For one pool beside one ring, which holds the rows from `lo` up to `hi`."""

    def __init__(self, rings: Rings, pool: Pool, ring: int) -> None:
        self.pool, self._rings, self._ring, self._spans_name = pool, rings, ring, spans_name(pool)
        self._most_new, self._streams = len(pool.names) * pool.count, 1
        self._last_rows: dict[int, tuple[list[bytes], list[int]]] = {}
        """By episode, the frames of its last row and their counts."""
        self._hi = -1
        """What the ring's `hi` is once those rows are committed."""

    def has_room(self, state: State) -> bool:
        frames = self._rings.pools[self.pool]
        return frames.in_use(self._ring, *state.span(self._ring)) + self._most_new <= frames.sizes[self._ring]

    def place(self, row: Mapping[str, Array], episode: int, lo: int, hi: int) -> None:
        rings, ring, count = self._rings, self._ring, self.pool.count
        counts, span, new = self._counted([row[name] for name in self.pool.names], episode, self._begin(lo, hi, 1))
        rings.pools[self.pool].store(ring, new, span[1])
        slot = hi % rings.sizes[ring] + ring * rings.sizes[0]
        for place, name in enumerate(self.pool.names):
            rings.columns[name][slot] = counts[place * count : (place + 1) * count]
        rings.columns[self._spans_name][slot] = span

    def plan(self, block: Block, rows: Array, planned: Block, lo: int, hi: int, streams: int) -> int:
        """Fill in these rows of `planned`, and give the size that the ring of frames should have for them."""
        pool, ring, frames = self.pool, self._ring, self._rings.pools[self.pool]
        span, all_counts, all_spans = self._begin(lo, hi, len(rows)), [], []
        self._streams = max(self._streams, streams)
        for row, episode in zip(rows.tolist(), block["episode_ids"][rows].tolist(), strict=True):
            counts, span, planned[_new_name(pool)][row] = self._counted(
                [block[name][row] for name in pool.names], episode, span
            )
            all_counts.append(counts)
            all_spans.append(span)
        for name, own in zip(
            pool.names, np.reshape(all_counts, (len(rows), -1, pool.count)).swapaxes(0, 1), strict=True
        ):
            planned[name][rows] = own
        planned[self._spans_name][rows] = spans = np.array(all_spans)
        # While a row is stored, the frames of all that are still in their slots must stay.
        slots, numbers = frames.slots[ring], np.arange(hi, hi + len(rows))
        oldest = np.maximum(numbers - slots + 1, lo)
        stored = frames.spans[oldest % slots + ring * frames.slots[0], 0]
        needs = spans[:, 1] - np.where(oldest < hi, stored, spans[np.maximum(oldest - hi, 0), 0]) + self._most_new
        if (need := int(needs.max())) <= frames.sizes[ring]:
            return frames.sizes[ring]
        rate = needs[-1] / (numbers[-1] + 1 - oldest[-1])
        return max(math.ceil(need * LEAST_GROWTH) + SPARE_FRAMES, room_for(slots, min(rate, self._most_new)))

    def _begin(self, lo: int, hi: int, rows: int) -> tuple[int, int]:
        """The span that the next row goes on from."""
        if hi != self._hi:
            # The last rows were refused or interrupted, and their frames never counted.
            self._last_rows.clear()
        self._hi = hi + rows
        floor, head = self._rings.pools[self.pool].span(self._ring, hi - 1)
        return floor if hi > lo else head, head

    def _counted(
        self, values: list[Array], episode: int, span: tuple[int, int]
    ) -> tuple[list[int], tuple[int, int], list[bytes]]:
        """The counts of a row's frames, its span, and its new frames."""
        # A frame that never changes is stored again now and then, or it would keep the ring from turning.
        head, new = span[1], list[bytes]()
        floor = max(span[0], head - REUSED_ROWS * (self.pool.count + 1) * self._streams)
        earlier, counts = self._last_rows.pop(episode, ([], []))
        if counts and min(counts) < floor:
            earlier = [frame for frame, count in zip(earlier, counts, strict=True) if count >= floor]
            counts = [count for count in counts if count >= floor]

        def next_count(frame: bytes) -> int:
            new.append(frame)
            return head + len(new) - 1

        frames = [frame for value in values for frame in self.pool.split(value)]
        counts = matched(frames, earlier, counts, next_count)
        self._last_rows[episode] = frames, counts
        if len(self._last_rows) > 2 * self._streams:
            del self._last_rows[next(iter(self._last_rows))]
        return counts, (floor, head + len(new)), new
