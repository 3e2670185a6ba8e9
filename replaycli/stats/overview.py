"""All that `inspect` counts, from one pass over the rows."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from replaycli.episodes.table import EpisodeScanner
from replaycli.expressions import Expression
from replaycli.moments import FieldStats, Moments
from replaycli.parts import parts_in, shown_names
from replaycli.schema import DEFAULT_PARTITION_RULE, Array, Block, Field
from replaycli.stats.accumulators import ByColumn, OverEpisodes
from replaycli.stats.text import LabelCounts
from replaycli.store.fillers import Fillers

MOST_DIMENSIONS = 64
COMMONEST = 10
# A table of ids may have hundreds of thousands, which would bury the rest of a report.
MOST_REPORTED_LABELS = 1000
# Moments copies what it is given to float64, which for a block of images is eight times the size.
PIECE_VALUES = 1 << 20
COUNTED_ROWS = {
    "terminals": ("terminals", "terminals"),
    "timeouts": ("timeouts", "timeouts"),
    "violations": ("costs", DEFAULT_PARTITION_RULE),
    "next_unknown": ("next_known", "not next_known"),
}
"""Each count's field, without which it is 0, and the condition that its rows meet."""
EPISODE_COLUMNS = ("total_reward", "total_cost", "length", "total_reward_parts", "total_cost_parts")
# Codes are no quantities.
STATISTICS_OF_TEXT = {"min": None, "max": None, "mean": None, "std": None, "non_finite": 0}


class Overview:
    """An accumulator of counts, and of the statistics of fields and episodes."""

    def __init__(self, fields: Mapping[str, Field], partition: Expression | None) -> None:
        self._fields = dict(fields)
        self.inputs = list(fields)
        self._summaries = ByColumn[Any](
            {name: FieldSummary(name, own) if own.labels is None else TextSummary(own) for name, own in fields.items()}
        )
        self._fillers = Fillers(fields)
        columns = EpisodeScanner(fields).columns
        summarised = {name: FieldSummary(name, columns[name]) for name in EPISODE_COLUMNS if name in columns}
        self._episodes = OverEpisodes(fields, ByColumn(summarised))
        self._conditions = {
            name: Expression.condition(text, fields) for name, (field, text) in COUNTED_ROWS.items() if field in fields
        }
        if partition is not None:
            self._conditions["partition"] = partition
        self._counts: dict[str, Any] = dict.fromkeys(["rows", *COUNTED_ROWS, *self._conditions], 0)
        if parts := parts_in(fields).get("costs"):
            self._conditions["part_violations"] = Expression(f"{parts} > 0", fields)
            self._counts["part_violations"] = np.zeros(fields[parts].shape, np.int64)

    def add(self, block: Block, first_row: int) -> None:
        self._counts["rows"] += len(block["terminals"])
        self._episodes.add(block, first_row)
        for name, summary in self._summaries.items():
            summary.add(block[name], self._fillers.real(name, block))
        for name, condition in self._conditions.items():
            self._counts[name] += condition.evaluate(block).sum(axis=0)

    def merge(self, other: Overview) -> None:
        self._episodes.merge(other._episodes)
        self._summaries.merge(other._summaries)
        for name, count in other._counts.items():
            self._counts[name] += count

    def result(self) -> dict[str, Any]:
        """Plain values. `partition` is its number of rows, or None without a rule."""
        counts = {name: np.ravel(own).tolist() if np.ndim(own) else int(own) for name, own in self._counts.items()}
        episodes = self._episodes
        fields = {name: self._described(name) | summary.result() for name, summary in self._summaries.items()}
        per_episode = {name: summary.result() for name, summary in episodes.finish().items()}
        return {
            **counts,
            "partition": counts.get("partition"),
            "part_violations": counts.get("part_violations"),
            "episodes": episodes.complete + episodes.fragments,
            "complete_episodes": episodes.complete,
            "fragments": episodes.fragments,
            "fragment_rows": episodes.fragment_rows,
            "per_episode": per_episode,
            "effective_sample_size": _effective_size(fields.get("priorities"), counts["rows"]),
            "fields": fields,
        }

    def _described(self, name: str) -> dict[str, Any]:
        field, lengths = self._fields[name], self._fillers.lengths.get(name)
        found: dict[str, Any] = {"dtype": field.dtype.name, "shape": list(field.shape)}
        if field.names:
            found["names"] = list(field.names)
        if lengths:
            found["ragged"] = {"axis": len(self._fields[lengths].shape), "lengths": lengths}
        if self._fillers.inputs(name):
            found["fillers"] = int(np.sum(self._summaries[name].fillers))
        return found


def type_text(field: Mapping[str, Any]) -> str:
    """Such as `float32 <=7x4`, for one of the `fields` in an `Overview`'s result."""
    kind, ragged = "text" if "labels" in field else field["dtype"], field.get("ragged", {}).get("axis")
    sizes = ("<=" * (axis == ragged) + str(size) for axis, size in enumerate(field["shape"]))
    return f"{kind} {'x'.join(sizes)}".rstrip()


class TextSummary(LabelCounts):
    """Takes in the rows of a field of text, and reports on its labels."""

    def __init__(self, field: Field) -> None:
        self._field, self.fillers = field, 0
        super().__init__(field.labels or ())

    def add(self, codes: Array, real: Array | None = None) -> None:
        kept = codes if real is None else codes[real]
        self.fillers += codes.size - kept.size
        super().add(kept)

    def merge(self, other: Any) -> None:
        self.fillers += other.fillers
        super().merge(other)

    def result(self) -> dict[str, Any]:
        labels, counts = self._field.labels or (), self.counts[:-1]
        is_short = len(labels) <= MOST_REPORTED_LABELS
        return STATISTICS_OF_TEXT | {
            "labels": list(labels) if is_short else None,
            "counts": counts.tolist() if is_short else None,
            "distinct": int(np.count_nonzero(counts)),
            "commonest": [{"label": labels[code], "count": int(counts[code])} for code in self.commonest(COMMONEST)],
            "unlabelled": int(self.counts[-1]),
        }


class FieldSummary:
    """Takes in a field's rows, and reports on their finite values. A statistic that has no value is None."""

    def __init__(self, name: str, field: Field) -> None:
        self._field = field
        self._by_dimension = 2 <= field.size <= MOST_DIMENSIONS or shown_names(name, field) is not None
        self._width = field.size if self._by_dimension else 1
        self._moments = Moments(Field(field.dtype, (self._width,)))
        self.fillers = np.zeros(self._width, np.int64)

    def add(self, rows: Array, real: Array | None = None) -> None:
        """`real` is false for the values to leave out."""
        lines, step = rows.reshape(-1, self._width), max(PIECE_VALUES // self._width, 1)
        fillers = None if real is None else ~real.reshape(lines.shape)
        for start in range(0, len(lines), step):
            piece = lines[start : start + step]
            if fillers is not None:
                # Moments leaves out NaN. These are taken off its count of them at the end.
                piece = np.where(fillers[start : start + step], np.nan, piece)
            self._moments.add(piece)
        if fillers is not None:
            self.fillers += fillers.sum(axis=0)

    def merge(self, other: FieldSummary) -> None:
        self.fillers += other.fillers
        self._moments.merge(other._moments)

    def result(self) -> dict[str, Any]:
        """`min`, `max`, `mean`, `std` and `non_finite`, and `per_dimension` with a flat list under each of those."""
        stats = self._moments.result()
        stats = replace(stats, non_finite=stats.non_finite - self.fillers)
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


def _effective_size(priorities: dict[str, Any] | None, rows: int) -> float | None:
    """Kish's (sum of p)^2 / (sum of p^2) over the finite priorities, from their mean and deviation."""
    if priorities is None or not priorities["mean"] or priorities["std"] is None or priorities["min"] < 0:
        return None
    counted = rows - priorities["non_finite"] - priorities.get("fillers", 0)
    return float(counted / (1 + (priorities["std"] / priorities["mean"]) ** 2))
