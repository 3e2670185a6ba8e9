"""The pools of a live file. Each ring of rows has a ring of frames, which keeps frame c in place c % size.

A row holds the counts of its frames, and a span: the floor, below which neither it nor any later row uses a frame, and
the head, which counts all frames up to its own. So the frames in use run from the oldest row's floor to the newest's
head, and the one commit that counts or evicts rows does the same for their frames.
"""

from __future__ import annotations

import math
import mmap
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from replaycli.schema import Array, Field
from replaycli.store.frames.pools import Pool

SPAN = Field(np.dtype(np.int64), (2,))
# Each episode starts with a few frames more than rows.
HEADROOM, SPARE_FRAMES = 1.08, 64

PoolSizes: TypeAlias = Mapping[Pool, tuple[int, int]]
"""How many frames each pool has room for, beside the main ring and beside the partition's."""


def pool_group(pool: Pool) -> str:
    """Where its `frames`, `sizes` and `spans` are, under `live/`."""
    return f"pools/{pool.names[0]}"


def spans_name(pool: Pool) -> str:
    """Its spans among the columns. No field can have that name."""
    return f"live/{pool_group(pool)}/spans"


def room_for(slots: int, frames_per_row: float) -> int:
    return slots and math.ceil(slots * frames_per_row * HEADROOM) + SPARE_FRAMES


def first_sizes(pools: Iterable[Pool], slots: tuple[int, int]) -> PoolSizes:
    """Room for one new frame a row. Rows of the partition seldom follow each other, and bring all of theirs."""
    return {pool: (room_for(slots[0], 1), room_for(slots[1], pool.count + 1)) for pool in pools}


@dataclass(frozen=True)
class FrameRings:
    """One pool, mapped. `slots` are the sizes of the rings of rows. The frames lie at `offset` in `memory`."""

    pool: Pool
    frames: Array
    spans: Array
    sizes: tuple[int, int]
    slots: tuple[int, int]
    memory: mmap.mmap
    offset: int

    def rows(self, counts: Array, slots: Array) -> Array:
        """The values of the rows in these slots, which hold these counts."""
        main, marked = self.sizes
        places = counts % main
        if marked:
            places = np.where(slots[..., None] < self.slots[0], places, counts % marked + main)
        return self.pool.joined(self.frames.take(places, 0))

    def span(self, ring: int, row: int) -> list[int]:
        """The floor and the head of the row that a ring counts as `row`."""
        span: list[int] = self.spans[row % self.slots[ring] + ring * self.slots[0]].tolist()
        return span

    def in_use(self, ring: int, lo: int, hi: int) -> int:
        """How many frames the rows from `lo` up to `hi` keep from being replaced."""
        return self.span(ring, hi - 1)[1] - self.span(ring, lo)[0] if hi > lo else 0

    def store(self, ring: int, frames: list[bytes], head: int) -> None:
        """Write the frames that the ring counts just below `head`."""
        for count, frame in enumerate(frames, head - len(frames)):
            start = self.offset + (count % self.sizes[ring] + ring * self.sizes[0]) * len(frame)
            self.memory[start : start + len(frame)] = frame

    def copy_to(self, target: FrameRings, ring: int, slots: Array) -> None:
        """Copy the frames of consecutive rows, which are in these slots of the target already."""
        # A row that a writer has overtaken has a later span, so those that remain are still covered.
        spans = target.spans[slots]
        start = int(spans[:, 0].min())
        counts = np.arange(start, min(int(spans[-1, 1]), start + min(self.sizes[ring], target.sizes[ring])))
        here, there = (counts % one.sizes[ring] + ring * one.sizes[0] for one in (self, target))
        target.frames[there] = self.frames.take(here, 0)

    def is_sound(self) -> bool:
        has_room = all(
            (size > 0) == (slots > 0) and size >= 0 for size, slots in zip(self.sizes, self.slots, strict=True)
        )
        types = Field.of(self.frames), Field.of(self.spans), self.pool.encoded
        return has_room and len(self.frames) == sum(self.sizes) and types == (self.pool.frame, SPAN, False)
