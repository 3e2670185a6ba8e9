"""Cuts an axis into bins, and counts points in the cells of two such axes as `numpy.histogram2d` does."""

from __future__ import annotations

import math

import numpy as np

from replaycli.schema import Array

DEFAULT_BINS = 50
MOST_WHOLE_BINS = 2 * DEFAULT_BINS
# Beyond this, a float64 can't hold a half, and every value looks whole.
LARGEST_WHOLE = 2.0**51


class Extent:
    """The least and greatest of the finite values seen on an axis, and whether all were whole numbers."""

    def __init__(self) -> None:
        self.low, self.high, self.whole = math.inf, -math.inf, True

    def add(self, values: Array) -> None:
        if len(values):
            self.low, self.high = min(self.low, float(values.min())), max(self.high, float(values.max()))
            self.whole = self.whole and max(-self.low, self.high) < LARGEST_WHOLE and _all_whole(values)


def bin_edges(extent: Extent, bins: int | None, limits: tuple[float, float] | None) -> Array:
    """The edges of equal bins over `limits`, or else over the extent.

    With `bins`, they are numpy's. Without, a constant gets one bin, and whole numbers get bins that each hold equally
    many of them, since other edges would draw stripes that are not in the data.
    """
    low, high = limits or (extent.low, extent.high)
    if bins is None and extent.whole and max(-low, high) < LARGEST_WHOLE:
        first = math.ceil(low)
        levels = math.floor(high) - first + 1
        if 0 < levels <= MOST_WHOLE_BINS:
            return first - 0.5 + np.arange(levels + 1.0)
        if limits is None:
            width = math.ceil(levels / DEFAULT_BINS)
            return first - 0.5 + width * np.arange(math.ceil(levels / width) + 1.0)
    if low == high:
        margin = 0.5 if abs(low) < LARGEST_WHOLE else abs(low) * 1e-6
        return np.linspace(low - margin, high + margin, (bins or 1) + 1)
    return np.linspace(low, high, (bins or DEFAULT_BINS) + 1)


class Grid:
    """`counts[i, j]` is the points in x's bin i and y's bin j. A bin holds its lower edge, and the last one both."""

    def __init__(self, x_edges: Array, y_edges: Array) -> None:
        self.x_edges, self.y_edges = x_edges, y_edges
        self.counts = np.zeros((len(x_edges) - 1, len(y_edges) - 1), np.int64)
        self.outside = 0

    def add(self, x: Array, y: Array) -> None:
        """Count finite float64 points."""
        inside = (x >= self.x_edges[0]) & (x <= self.x_edges[-1]) & (y >= self.y_edges[0]) & (y <= self.y_edges[-1])
        if not inside.all():
            x, y = x[inside], y[inside]
            self.outside += len(inside) - len(x)
        cells = _bins_of(x, self.x_edges) * self.counts.shape[1] + _bins_of(y, self.y_edges)
        self.counts += np.bincount(cells, minlength=self.counts.size).reshape(self.counts.shape)


def _bins_of(values: Array, edges: Array) -> Array:
    """Division finds a bin several times faster than a search, which is left the values that it rounds wrongly."""
    last = len(edges) - 2
    bins: Array = np.minimum(((values - edges[0]) / (edges[-1] - edges[0]) * (last + 1)).astype(np.intp), last)
    doubtful = np.flatnonzero((values < edges.take(bins)) | (values >= edges[1:].take(bins)))
    bins[doubtful] = np.minimum(np.searchsorted(edges, values[doubtful], side="right") - 1, last)
    return bins


def _all_whole(values: Array) -> bool:
    return bool((np.floor(values) == values).all())
