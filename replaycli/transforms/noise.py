"""Adds noise to fields. Each draw follows from the seed, the field's name and the row's number alone."""

from __future__ import annotations

import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from replaycli.schema import Array, Block, Field, root_of
from replaycli.seeds import random_stream
from replaycli.transforms.assignment import check_priorities
from replaycli.transforms.marks import Marks
from replaycli.transforms.plan import Plan

CORRUPTED = "corrupted"
PAGE_VALUES = 1 << 17
"""Rows are cut into pages of at most this many values, each with a random stream of its own."""


@dataclass(frozen=True)
class Noise(Plan):
    seed: int
    scales: Mapping[str, Array | None]
    """The fields to noise, each with what to multiply its noise by, if anything."""
    mean: float
    spread: float
    """The standard deviation, or half the width if `uniform`."""
    uniform: bool
    replace: bool
    clip: tuple[float, float] | None
    hit: Marks | None
    """The rows to noise, if not all."""
    chained: Marks | None
    """For linked noise, the rows whose next observation is the observation of the row after."""

    def within(self, start: int, stop: int) -> Noise:
        # Linked noise looks one row ahead.
        hit, chained = (marks and marks.excerpt(start, stop + 1) for marks in (self.hit, self.chained))
        return replace(self, rows=stop - start, hit=hit, chained=chained)

    def apply(self, block: Block, first_row: int) -> Block:
        start, stop = first_row, first_row + len(block["terminals"])
        hit = np.ones(stop - start, bool) if self.hit is None else self.hit.between(start, stop)
        result, touched = dict(block), hit.copy()
        for name in self.scales:
            if root_of(name) != "next_observations":
                noise, where = self._draws(name, start, stop), hit
            elif self.chained is None:
                noise, where = self._draws(name, start, stop), hit & block.get("next_known", True)
            else:
                noise, where = self._linked(name, block, self.chained, hit, start)
            result[name] = self._noised(block[name], noise, where)
            touched |= where
        if "priorities" in self.scales:
            check_priorities(result["priorities"], first_row, "add --clip 0 inf")
        if self.hit is not None:
            result[CORRUPTED] = touched | block.get(CORRUPTED, False)
        return result

    def _linked(self, name: str, block: Block, chained: Marks, hit: Array, start: int) -> tuple[Array, Array]:
        """The noise of next observations, and where it applies: both as for the same state as an observation."""
        stop = start + len(hit)
        states = self._draws(name.removeprefix("next_"), start, stop + 1)
        noise, where = self._draws(name, start, stop), hit.copy()
        known = block.get("next_known", np.ones_like(hit))
        links = np.flatnonzero(chained.between(start, stop) & known)
        noise[links] = states[links + 1]
        if self.hit is not None:
            where[links] = self.hit.between(start, min(stop + 1, self.hit.total))[links + 1]
        # A placeholder stays a copy of its row's own observation.
        noise[~known] = states[:-1][~known]
        return noise, where

    def _draws(self, name: str, start: int, stop: int) -> Array:
        field = self.fields[name]
        dtype = np.float32 if np.can_cast(field.dtype, np.float32) else np.float64
        noise = np.empty((stop - start, *field.shape), dtype)
        page_rows = _page_rows(field)
        for page in range(start // page_rows, -(-stop // page_rows)):
            stream = random_stream(self.seed, "noise", zlib.crc32(name.encode()), page)
            draw = stream.random if self.uniform else stream.standard_normal
            first = max(start, page * page_rows)
            # The draws of the page's earlier rows are thrown away.
            draw((first - page * page_rows) * field.size, dtype)
            part = noise[first - start : (page + 1) * page_rows - start]
            draw(dtype=dtype, out=part)
            self._shape(part, self.scales[name])
        return noise

    def _shape(self, draws: Array, scale: Array | None) -> None:
        with np.errstate(over="ignore", invalid="ignore"):
            if self.uniform:
                draws *= 2
                draws -= 1
            draws *= self.spread
            if self.mean:
                draws += self.mean
            if scale is not None:
                draws *= scale.astype(draws.dtype)

    def _noised(self, values: Array, noise: Array, where: Array) -> Array:
        if where.all():
            return self._combined(values, noise)
        result = values.copy()
        result[where] = self._combined(values[where], noise[where])
        return result

    def _combined(self, values: Array, noise: Array) -> Array:
        if values.dtype.kind != "f":
            moved = _saturating_sum(np.zeros_like(values) if self.replace else values, noise)
            if self.clip is None:
                return moved
            low, high = np.array(whole_bounds(self.clip, Field.of(values)), values.dtype)
            return np.asarray(np.clip(moved, low, high))
        with np.errstate(over="ignore", invalid="ignore"):
            if not self.replace:
                noise += values
            if self.clip is not None:
                np.clip(noise, *np.array(self.clip, noise.dtype), out=noise)
            if values.dtype == np.float16:
                most = float(np.finfo(np.float16).max)
                np.clip(noise, -most, most, out=noise, where=np.isfinite(noise))
            return noise.astype(values.dtype, copy=False)


def whole_bounds(clip: tuple[float, float], field: Field) -> tuple[int, int]:
    """The least and greatest value of an integer field within `clip`. If it has none, the first exceeds the second."""
    limits = np.iinfo(field.dtype)
    low, high = (min(max(bound, limits.min - 1), limits.max + 1) for bound in clip)
    return max(math.ceil(low), limits.min), min(math.floor(high), limits.max)


def _page_rows(field: Field) -> int:
    """A power of two, so that blocks line up with pages."""
    return 1 << (max(PAGE_VALUES // field.size, 1).bit_length() - 1)


def _saturating_sum(values: Array, noise: Array) -> Array:
    limits, steps = np.iinfo(values.dtype), np.rint(noise)
    if values.dtype.itemsize < 8:
        return np.asarray(np.clip(steps + values, limits.min, limits.max).astype(values.dtype))
    # No float holds every 64-bit integer, so each step is cut to the room that is left, which a uint64 always holds.
    size = np.minimum(np.abs(steps), np.nextafter(2.0**64, 0)).astype(np.uint64)
    size[np.abs(steps) >= 2.0**64] = np.iinfo(np.uint64).max
    bits = values.astype(np.uint64)
    up = np.minimum(size, np.uint64(limits.max) - bits)
    down = np.minimum(size, bits + np.uint64(-limits.min))
    return np.asarray(np.where(steps > 0, bits + up, bits - down), values.dtype)
