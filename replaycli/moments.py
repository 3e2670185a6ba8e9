"""Statistics of a field that are taken block by block and combined."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from replaycli.public import public
from replaycli.schema import Array, Field

LINE_VALUES = 1 << 11


@public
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
        size = len(self.count)
        # numpy reduces a short last axis slowly, so several rows are laid end to end in each line.
        fold = 1 << (max(LINE_VALUES // size, 1).bit_length() - 1)
        folded = len(rows) - len(rows) % fold
        with np.errstate(over="ignore", invalid="ignore"):
            if folded:
                self._add_lines(rows[:folded].reshape(-1, fold * size), fold)
            if folded < len(rows):
                self._add_lines(rows[folded:].reshape(1, -1), len(rows) - folded)

    def merge(self, other: Moments) -> None:
        """Take in all that `other` has seen."""
        with np.errstate(over="ignore", invalid="ignore"):
            self._absorb(other.rows, other.count, other.low, other.high, other.mean, other.squares)

    def _add_lines(self, lines: Array, fold: int) -> None:
        def by_dimension(join: np.ufunc, values: Array, **options: Any) -> Array:
            return np.asarray(join.reduce(join.reduce(values, axis=0, **options).reshape(fold, -1), axis=0))

        rows, values = len(lines) * fold, lines.astype(np.float64)
        count, left_out = np.full(len(self.count), rows), None
        low, high = (by_dimension(join, lines).astype(np.float64) for join in (np.minimum, np.maximum))
        if not (np.isfinite(low).all() and np.isfinite(high).all()):
            finite = np.isfinite(values)
            count, left_out = by_dimension(np.add, finite), ~finite
            low = by_dimension(np.minimum, values, where=finite, initial=np.inf)
            high = by_dimension(np.maximum, values, where=finite, initial=-np.inf)
            values[left_out] = 0
        divisor = np.maximum(count, 1)
        mean = by_dimension(np.add, values) / divisor
        if not np.isfinite(mean).all():
            # The sum overflowed, though the mean can't.
            mean = by_dimension(np.add, values / np.tile(divisor, fold))
        # Rounding must not give a constant dimension a tiny spread, which someone would then divide by.
        mean = np.where(count > 0, np.minimum(np.maximum(mean, low), high), 0.0)
        values -= np.tile(mean, fold)
        if left_out is not None:
            values[left_out] = 0
        squares = np.einsum("ij,ij->j", values, values).reshape(fold, -1).sum(axis=0)
        self._absorb(rows, count, low, high, mean, squares)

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
