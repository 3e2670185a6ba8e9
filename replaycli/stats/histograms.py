"""Bins, counts in their cells as `numpy.histogramdd` gives them, and the accumulators that `plot` draws."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from replaycli.arguments import checked_count
from replaycli.errors import UsageError
from replaycli.limiting import current_limits, how_to_raise
from replaycli.schema import Array, Block
from replaycli.stats.text import LabelBins

DEFAULT_BINS = 50
# Beyond this, a float64 can't hold a half, and every value looks whole.
LARGEST_WHOLE = 2.0**51
# Beyond this, the width of a range, or matplotlib's ticks, may overflow.
LARGEST_LIMIT = 1e300
# Multiplying by this odd number shuffles the 64-bit integers.
SCRAMBLER = np.uint64(0x9E3779B97F4A7C15)


class Extent:
    """The least and greatest of the finite values seen on an axis, and whether all were whole numbers."""

    def __init__(self) -> None:
        self.low, self.high, self.whole = math.inf, -math.inf, True

    def add(self, values: Array) -> None:
        if len(values):
            self.low, self.high = min(self.low, float(values.min())), max(self.high, float(values.max()))
            self.whole = self.whole and max(-self.low, self.high) < LARGEST_WHOLE and _all_whole(values)

    def merge(self, other: Extent) -> None:
        self.low, self.high = min(self.low, other.low), max(self.high, other.high)
        self.whole = self.whole and other.whole

    @property
    def is_empty(self) -> bool:
        return self.low > self.high

    @property
    def is_too_wide(self) -> bool:
        return max(-self.low, self.high) > LARGEST_LIMIT


def check_bins(bins: int | None, *, maps: int = 1) -> None:
    """Memory goes with the cells that are drawn, so several maps share those that one may have."""
    if bins is None:
        return
    if checked_count(bins, "--bins", least=1) > (most := math.isqrt(current_limits().bins ** 2 // maps)):
        raise UsageError(f"{f'with {maps} maps, ' * (maps > 1)}--bins can be at most {most}; {how_to_raise('bins')}")


def bin_edges(
    extent: Extent, bins: int | None, limits: tuple[float, float] | None, *, default: int = DEFAULT_BINS
) -> Array:
    """The edges of equal bins over `limits`, or else over the extent.

    With `bins`, they are numpy's. Without, a constant gets one bin, and whole numbers get bins that each hold equally
    many of them, since other edges would draw stripes that are not in the data. Anything else gets `default` bins.
    """
    low, high = limits or (extent.low, extent.high)
    if bins is None and extent.whole and max(-low, high) < LARGEST_WHOLE:
        first = math.ceil(low)
        levels = math.floor(high) - first + 1
        if 0 < levels <= 2 * default:
            return first - 0.5 + np.arange(levels + 1.0)
        if limits is None:
            width = math.ceil(levels / default)
            return first - 0.5 + width * np.arange(math.ceil(levels / width) + 1.0)
    if low == high:
        margin = 0.5 if abs(low) < LARGEST_WHOLE else abs(low) * 1e-6
        return np.linspace(low - margin, high + margin, (bins or 1) + 1)
    return np.linspace(low, high, (bins or default) + 1)


class Grid:
    """Counts points in cells, and sums a value for each. A bin holds its lower edge, and the last one both.

    `counts[layer, i, j]` is a layer's points in the first axis's bin i and the second's bin j, and likewise for any
    number of axes. `outside[layer]` is those that fell in no cell.
    """

    def __init__(self, edges: Sequence[Array], *, layers: int = 1, summing: bool = False) -> None:
        self.edges = list(edges)
        self.counts = np.zeros((layers, *(len(axis) - 1 for axis in edges)), np.int64)
        self.sums = np.zeros(self.counts.shape) if summing else None
        self.outside = np.zeros(layers, np.int64)

    def add(self, axes: Sequence[Array], layers: Array | None = None, values: Array | None = None) -> None:
        """Count finite float64 points, given as one array an axis. Without `layers`, they are in the first."""
        inside = np.ones(len(axes[0]), bool)
        for places, edges in zip(axes, self.edges, strict=True):
            inside &= (places >= edges[0]) & (places <= edges[-1])
        kept = slice(None) if inside.all() else inside
        self.outside += count_by_layer(~inside, layers, len(self.outside))
        cells: Any = 0 if layers is None else layers[kept]
        for places, edges in zip(axes, self.edges, strict=True):
            cells = cells * (len(edges) - 1) + _bins_of(places[kept], edges)
        self.counts += np.bincount(cells, minlength=self.counts.size).reshape(self.counts.shape)
        if self.sums is not None and values is not None:
            with np.errstate(over="ignore", invalid="ignore"):
                self.sums += np.bincount(cells, values[kept], self.counts.size).reshape(self.counts.shape)

    def merge(self, other: Grid) -> None:
        self.counts += other.counts
        self.outside += other.outside
        if self.sums is not None and other.sums is not None:
            self.sums += other.sums


def count_by_layer(marked: Array, layers: Array | None, size: int) -> Array:
    """How many of the marked points are in each of `size` layers."""
    return np.array([np.count_nonzero(marked)]) if layers is None else np.bincount(layers[marked], minlength=size)


class FiniteExtent(Extent):
    """Leaves out the values that are not finite."""

    def add(self, values: Array) -> None:
        super().add(_finite(values))


class Histogram:
    """A column's finite values by bin, and the number of the others. With `text`, the values are codes."""

    def __init__(self, edges: Array, text: LabelBins | None = None) -> None:
        self.grid, self.non_finite, self._text = Grid([edges]), 0, text

    def add(self, values: Array) -> None:
        finite = _finite(values) if self._text is None else self._text.place(values)
        self.non_finite += len(values) - len(finite)
        self.grid.add([finite])

    def merge(self, other: Histogram) -> None:
        self.grid.merge(other.grid)
        self.non_finite += other.non_finite


class OutcomeSample:
    """The costs and returns of at most `most` episodes. Which ones depends only on where they start."""

    def __init__(self, most: int) -> None:
        self._most = most
        self.table = {"first_row": np.empty(0, np.int64), "total_cost": np.empty(0), "total_reward": np.empty(0)}
        self.non_finite = 0

    def add(self, table: Block) -> None:
        finite = np.isfinite(table["total_cost"]) & np.isfinite(table["total_reward"])
        self.non_finite += int(np.count_nonzero(~finite))
        joined = {name: np.concatenate([column, table[name][finite]]) for name, column in self.table.items()}
        kept = np.sort(np.argsort(joined["first_row"].astype(np.uint64) * SCRAMBLER)[: self._most])
        self.table = {name: column[kept] for name, column in joined.items()}

    def merge(self, other: OutcomeSample) -> None:
        self.add(other.table)
        self.non_finite += other.non_finite


def _finite(values: Array) -> Array:
    values = values.astype(np.float64, copy=False)
    finite = np.isfinite(values)
    return values if finite.all() else values[finite]


def _bins_of(values: Array, edges: Array) -> Array:
    """Division finds a bin several times faster than a search, which is left the values that it rounds wrongly."""
    last = len(edges) - 2
    bins: Array = np.minimum(((values - edges[0]) / (edges[-1] - edges[0]) * (last + 1)).astype(np.intp), last)
    doubtful = np.flatnonzero((values < edges.take(bins)) | (values >= edges[1:].take(bins)))
    bins[doubtful] = np.minimum(np.searchsorted(edges, values[doubtful], side="right") - 1, last)
    return bins


def _all_whole(values: Array) -> bool:
    return bool((np.floor(values) == values).all())
