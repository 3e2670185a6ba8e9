"""Tallies for plots: the spans and histograms of columns of numbers, and a bounded choice of episodes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Generic, NamedTuple

import numpy as np

from replaycli.expressions import Expression
from replaycli.schema import Array, Block, Field
from replaycli.stats.grid import Extent, Grid
from replaycli.stats.scanning import AnyTally

PIECE_VALUES = 1 << 18
# Multiplying by this odd number shuffles the 64-bit integers.
SCRAMBLER = np.uint64(0x9E3779B97F4A7C15)


class Spans:
    """The extent of each column's finite values."""

    def __init__(self, names: Iterable[str]) -> None:
        self.extents = {name: Extent() for name in names}

    def take(self, table: Block) -> None:
        for name in self.extents.keys() & table.keys():
            self.extents[name].add(_finite(table[name]))

    def merge(self, other: Spans) -> None:
        for name, extent in self.extents.items():
            extent.merge(other.extents[name])


class Histograms:
    """Each column's finite values by bin, and the number of the others."""

    def __init__(self, edges: Mapping[str, Array]) -> None:
        self.grids = {name: Grid([own]) for name, own in edges.items()}
        self.non_finite = dict.fromkeys(edges, 0)

    def take(self, table: Block) -> None:
        for name in self.grids.keys() & table.keys():
            values = _finite(table[name])
            self.non_finite[name] += len(table[name]) - len(values)
            self.grids[name].add([values])

    def merge(self, other: Histograms) -> None:
        for name, grid in self.grids.items():
            grid.merge(other.grids[name])
            self.non_finite[name] += other.non_finite[name]


class Outcomes:
    """The costs and returns of at most `most` episodes. Which ones depends only on where they start."""

    def __init__(self, most: int) -> None:
        self._most = most
        self.table = {"first_row": np.empty(0, np.int64), "total_cost": np.empty(0), "total_reward": np.empty(0)}
        self.non_finite = 0

    def take(self, table: Block) -> None:
        finite = np.isfinite(table["total_cost"]) & np.isfinite(table["total_reward"])
        self.non_finite += int(np.count_nonzero(~finite))
        joined = {name: np.concatenate([column, table[name][finite]]) for name, column in self.table.items()}
        kept = np.sort(np.argsort(joined["first_row"].astype(np.uint64) * SCRAMBLER)[: self._most])
        self.table = {name: column[kept] for name, column in joined.items()}

    def merge(self, other: Outcomes) -> None:
        self.take(other.table)
        self.non_finite += other.non_finite


class Column(NamedTuple):
    """One value of an expression's row, by its flat `place`, or all of them together where that is None."""

    label: str
    text: str
    place: int | None


class OverValues(Generic[AnyTally]):
    """An accumulator that gives a tally some columns of the rows, under their labels."""

    def __init__(self, fields: Mapping[str, Field], columns: Sequence[Column], tally: AnyTally) -> None:
        self._columns, self._tally = list(columns), tally
        self._expressions = {text: Expression(text, fields) for text in dict.fromkeys(own.text for own in columns)}
        self.inputs = [name for expression in self._expressions.values() for name in expression.inputs]

    def add(self, block: Block, first_row: int) -> None:
        results = {text: expression.evaluate(block) for text, expression in self._expressions.items()}
        for label, text, place in self._columns:
            rows = results[text]
            values = rows.reshape(-1) if place is None else rows.reshape(len(rows), -1)[:, place]
            for start in range(0, len(values), PIECE_VALUES):
                self._tally.take({label: values[start : start + PIECE_VALUES]})

    def merge(self, other: OverValues[AnyTally]) -> None:
        self._tally.merge(other._tally)

    def finish(self) -> AnyTally:
        return self._tally


def _finite(values: Array) -> Array:
    values = values.astype(np.float64, copy=False)
    finite = np.isfinite(values)
    return values if finite.all() else values[finite]
