"""A field's statistics as plain numbers: over all of its values and, for a short row, by dimension."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from replaycli.moments import FieldStats, Moments
from replaycli.schema import Array, Block, Field

MOST_DIMENSIONS = 64
# Moments copies what it is given to float64, which for a block of images is eight times the size.
PIECE_VALUES = 1 << 20


class FieldSummary:
    """Takes in a field's rows, and reports on their finite values. A statistic that has no value is None."""

    def __init__(self, field: Field) -> None:
        self._field = field
        self._by_dimension = 2 <= field.size <= MOST_DIMENSIONS
        self._width = field.size if self._by_dimension else 1
        self._moments = Moments(Field(field.dtype, (self._width,)))

    def add(self, rows: Array) -> None:
        lines, step = rows.reshape(-1, self._width), PIECE_VALUES // self._width
        for start in range(0, len(lines), step):
            self._moments.add(lines[start : start + step])

    def merge(self, other: FieldSummary) -> None:
        self._moments.merge(other._moments)

    def result(self) -> dict[str, Any]:
        """`min`, `max`, `mean`, `std` and `non_finite`, and `per_dimension` with a flat list under each of those."""
        stats = self._moments.result()
        summary: dict[str, Any] = {name: values[0] for name, values in self._plain(_pooled(stats)).items()}
        if self._by_dimension:
            summary["per_dimension"] = self._plain(stats)
        return summary

    def _plain(self, stats: FieldStats) -> dict[str, list[float | None]]:
        def numbers(values: Array, kind: type) -> list[float | None]:
            return [kind(value) if math.isfinite(value) else None for value in values.tolist()]

        own_kind = float if self._field.dtype.kind == "f" else int
        # Rounding would give a constant a tiny deviation.
        constant = stats.min == stats.max
        return {
            "min": numbers(stats.min, own_kind),
            "max": numbers(stats.max, own_kind),
            "mean": numbers(np.where(constant, stats.min, stats.mean), float),
            "std": numbers(np.where(constant, 0.0, stats.std), float),
            "non_finite": numbers(stats.non_finite, int),
        }


class Summaries:
    """A tally with a `FieldSummary` for each of some columns."""

    def __init__(self, fields: Mapping[str, Field]) -> None:
        self._summaries = {name: FieldSummary(field) for name, field in fields.items()}

    def take(self, table: Block) -> None:
        for name, summary in self._summaries.items():
            summary.add(table[name])

    def merge(self, other: Summaries) -> None:
        for name, summary in self._summaries.items():
            summary.merge(other._summaries[name])

    def result(self) -> dict[str, dict[str, Any]]:
        return {name: summary.result() for name, summary in self._summaries.items()}


def _pooled(stats: FieldStats) -> FieldStats:
    """The statistics of all dimensions taken as one."""
    seen = stats.count > 0
    low = high = mean = std = np.nan
    if seen.any():
        shares, means = stats.count[seen] / stats.count.sum(), stats.mean[seen]
        low, high = stats.min[seen].min(), stats.max[seen].max()
        with np.errstate(over="ignore", invalid="ignore"):
            mean = (shares * means).sum()
            std = np.sqrt((shares * (stats.std[seen] ** 2 + (means - mean) ** 2)).sum())
    return FieldStats(*np.atleast_1d(stats.count.sum(), stats.non_finite.sum(), low, high, mean, std))
