"""Gaussian and uniform noise, which keeps each field's dtype."""

import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from replaycli.edits.noising.plan import NoisePlan
from replaycli.edits.plan import Counts
from replaycli.reporting import Reporter, counted, listed
from replaycli.schema import Array, Block, Field
from replaycli.seeds import random_stream

PAGE_VALUES = 1 << 17
"""Rows are cut into pages of at most this many values, each with a random stream of its own."""


@dataclass(frozen=True)
class NumberNoise(NoisePlan):
    """Adds noise to fields, or replaces them with it."""

    scales: Mapping[str, Array]
    """What to multiply some fields' noise by."""
    mean: float
    spread: Array
    """The standard deviation, or half the width if `uniform`: one, or one for each place along the last axis."""
    uniform: bool
    replace: bool
    clip: tuple[float, float] | None

    @property
    def action(self) -> str:
        return f"replacing {listed(self.names)} with noise" if self.replace else f"adding noise to {listed(self.names)}"

    def report(self, counts: Counts, reporter: Reporter) -> None:
        for name in self.names:
            if stopped := counts["stopped", name]:
                dtype = self.fields[name].dtype
                # A pixel is expected to stop at white, but no float is meant to come near its largest value.
                (reporter.warn if dtype.kind == "f" else reporter.note)(
                    f"{counted(stopped, 'value')} of {name} would overflow {dtype}, and stopped at its limits"
                )
        # No noise at all is the first setting of many a sweep.
        asked = (self.spread.any() or self.mean) and (self.hit is None or self.hit.count)
        if unchanged := [name for name in self.names if asked and not counts["changed", name]]:
            reporter.warn(
                f"the noise changes no value of {listed(f'{name} ({self.fields[name].dtype})' for name in unchanged)}; "
                "it is lost in rounding, or cut off at a limit"
            )
        super().report(counts, reporter)

    def _draws(self, name: str, start: int, stop: int) -> Array:
        """The noise of a field for these rows, of shape (stop - start, *field.shape)."""
        field = self.fields[name]
        dtype = np.float32 if np.can_cast(field.dtype, np.float32) else np.float64
        noise = np.empty((stop - start, *field.shape), dtype)
        # A power of two, so that blocks line up with pages.
        page_rows = 1 << (max(PAGE_VALUES // field.size, 1).bit_length() - 1)
        for page in range(start // page_rows, -(-stop // page_rows)):
            stream = random_stream(self.seed, "noise", zlib.crc32(name.encode()), page)
            draw = stream.random if self.uniform else stream.standard_normal
            first = max(start, page * page_rows)
            # The draws of the page's earlier rows are thrown away.
            draw((first - page * page_rows) * field.size, dtype)
            part = noise[first - start : (page + 1) * page_rows - start]
            draw(dtype=dtype, out=part)
            self._scale_draws(part, self.scales.get(name))
        return noise

    def _scale_draws(self, draws: Array, scale: Array | None) -> None:
        with np.errstate(over="ignore", invalid="ignore"):
            if self.uniform:
                draws *= 2
                draws -= 1
            draws *= self.spread.astype(draws.dtype)
            if self.mean:
                draws += self.mean
            if scale is not None:
                draws *= scale.astype(draws.dtype)

    def _noised(self, name: str, block: Block, draws: Array, where: Array, counts: Counts) -> Array:
        values = block[name]
        if where.all():
            result, stopped = self._add(values, draws)
        else:
            result = values.copy()
            result[where], stopped = self._add(values[where], draws[where])
        counts["stopped", name] += stopped
        return result

    def _add(self, values: Array, noise: Array) -> tuple[Array, int]:
        """The new values, and how many stopped at the limits of their type."""
        if values.dtype.kind != "f":
            moved, stopped = _saturating_sum(np.zeros_like(values) if self.replace else values, noise)
            if self.clip is None:
                return moved, stopped
            low, high = np.array(integer_bounds(self.clip, Field.of(values)), values.dtype)
            reaches_limits = self.clip[0] < low - 1.0 or self.clip[1] > high + 1.0
            return np.asarray(np.clip(moved, low, high)), stopped if reaches_limits else 0
        with np.errstate(over="ignore", invalid="ignore"):
            if not self.replace:
                noise += values
            if self.clip is not None:
                np.clip(noise, *np.array(self.clip, noise.dtype), out=noise)
            result = noise.astype(values.dtype, copy=False)
        if (finite := np.isfinite(result)).all():
            return result, 0
        lost = ~finite & (np.isfinite(values) | self.replace)
        # Noise that overflows can also be NaN, as an infinite draw times a scale of 0 is.
        result[lost] = np.where(np.isnan(result[lost]), values[lost], np.nan_to_num(result[lost]))
        return result, int(np.count_nonzero(lost))


def integer_bounds(clip: tuple[float, float], field: Field) -> tuple[int, int]:
    """The least and greatest value of an integer field within `clip`. If it has none, the first exceeds the second."""
    limits = np.iinfo(field.dtype)
    low, high = (min(max(bound, limits.min - 1), limits.max + 1) for bound in clip)
    return max(math.ceil(low), limits.min), min(math.floor(high), limits.max)


def _saturating_sum(values: Array, noise: Array) -> tuple[Array, int]:
    """The rounded sum, and how many of its values stopped at the type's limits."""
    limits, steps = np.iinfo(values.dtype), np.rint(noise)
    if values.dtype.itemsize < 8:
        steps += values
        beyond = np.count_nonzero(steps < limits.min) + np.count_nonzero(steps > limits.max)
        return np.asarray(np.clip(steps, limits.min, limits.max, out=steps).astype(values.dtype)), int(beyond)
    # No float holds every 64-bit integer, so each step is cut to the room that is left, which a uint64 always holds.
    size = np.minimum(np.abs(steps), np.nextafter(2.0**64, 0)).astype(np.uint64)
    size[np.abs(steps) >= 2.0**64] = np.iinfo(np.uint64).max
    bits = values.astype(np.uint64)
    taken = np.minimum(size, np.where(steps > 0, np.uint64(limits.max) - bits, bits + np.uint64(-limits.min)))
    moved = np.where(steps > 0, bits + taken, bits - taken)
    return np.asarray(moved, values.dtype), int(np.count_nonzero(taken < size))
