"""Statistics of a field that are taken block by block and combined."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from replaycli.schema import Array, Field


@dataclass(frozen=True)
class FieldStats:
    """Statistics of the finite values in each dimension. Every array has the shape of one row.

    A dimension with no finite value has a `count` of 0, and NaN for its statistics. `std` divides by `count`.
    """

    count: Array
    non_finite: Array
    min: Array
    max: Array
    mean: Array
    std: Array


class Moments:
    """Running counts, extremes, means and squared deviations of one field, in float64."""

    def __init__(self, field: Field) -> None:
        self.shape = field.shape
        self.rows = 0
        self.count = np.zeros(field.size, np.int64)
        self.low = np.full(field.size, np.inf)
        self.high = np.full(field.size, -np.inf)
        self.mean = np.zeros(field.size)
        self.squares = np.zeros(field.size)

    def add(self, rows: Array) -> None:
        """Take in an array of shape (N, *shape)."""
        if not len(rows):
            return
        # One dimension to a line, since numpy reduces a short last axis slowly.
        lines = rows.reshape(len(rows), -1).T.astype(np.float64, order="C")
        count = np.full(len(lines), len(rows))
        low, high = lines.min(axis=1), lines.max(axis=1)
        with np.errstate(over="ignore", invalid="ignore"):
            if np.isfinite(low).all() and np.isfinite(high).all():
                mean = _mean(lines, count, low, high)
                lines -= mean[:, None]
            else:
                finite = np.isfinite(lines)
                count = finite.sum(axis=1)
                low = lines.min(axis=1, where=finite, initial=np.inf)
                high = lines.max(axis=1, where=finite, initial=-np.inf)
                mean = _mean(np.where(finite, lines, 0.0), count, low, high)
                lines = np.where(finite, lines - mean[:, None], 0.0)
            self._absorb(len(rows), count, low, high, mean, np.einsum("ij,ij->i", lines, lines))

    def merge(self, other: Moments) -> None:
        """Take in all that `other` has seen."""
        with np.errstate(over="ignore", invalid="ignore"):
            self._absorb(other.rows, other.count, other.low, other.high, other.mean, other.squares)

    def _absorb(self, rows: int, count: Array, low: Array, high: Array, mean: Array, squares: Array) -> None:
        # The pairwise update of Chan, Golub and LeVeque, which a large mean does not upset.
        share = count / np.maximum(self.count + count, 1)
        shift = mean - self.mean
        self.squares = self.squares + squares + shift * (shift * (self.count * share))
        self.mean = self.mean + shift * share
        self.low, self.high = np.minimum(self.low, low), np.maximum(self.high, high)
        self.count = self.count + count
        self.rows += rows

    def result(self) -> FieldStats:
        def where_seen(values: Array) -> Array:
            return np.where(self.count > 0, values, np.nan).reshape(self.shape)

        return FieldStats(
            count=self.count.reshape(self.shape),
            non_finite=(self.rows - self.count).reshape(self.shape),
            min=where_seen(self.low),
            max=where_seen(self.high),
            mean=where_seen(self.mean),
            std=where_seen(np.sqrt(self.squares / np.maximum(self.count, 1))),
        )


def _mean(lines: Array, count: Array, low: Array, high: Array) -> Array:
    divisor = np.maximum(count, 1)
    mean = lines.sum(axis=1) / divisor
    if not np.isfinite(mean).all():
        # The sum overflowed, though the mean can't.
        mean = (lines / divisor[:, None]).sum(axis=1)
    # Rounding must not give a constant dimension a tiny spread, which someone would then divide by.
    return np.where(count > 0, np.clip(mean, low, high), 0.0)
