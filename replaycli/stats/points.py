"""A buffer's rows as points: how far they reach, and how many fall in each cell of a grid."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from replaycli.expressions import Expression
from replaycli.schema import Array, Block
from replaycli.stats.axes import Axes
from replaycli.stats.grid import Extent, Grid, count_by_layer
from replaycli.stats.periods import Slices


class Placed(NamedTuple):
    """The finite points of a block, and how many in each layer were not finite."""

    axes: list[Array]
    layers: Array | None
    values: Array | None
    non_finite: Array


@dataclass(frozen=True)
class Points:
    """Places the rows that meet `where`, and sorts them into layers: by partition first, and then by slice."""

    axes: Axes
    where: Expression | None = None
    value: Expression | None = None
    partition: Expression | None = None
    slices: Slices | None = None

    @property
    def inputs(self) -> list[str]:
        parts = (self.axes, self.where, self.value, self.partition, self.slices)
        return [name for part in parts if part is not None for name in part.inputs]

    @property
    def layers(self) -> int:
        return (2 if self.partition else 1) * (self.slices.count if self.slices else 1)

    def place(self, block: Block, first_row: int) -> Placed:
        numbers = self.axes.place(block)
        if self.value is not None:
            numbers.append(self.value.evaluate(block).astype(np.float64, copy=False))
        layers = self._layers_of(block, first_row)
        kept = np.isfinite(numbers[0])
        for column in numbers[1:]:
            kept &= np.isfinite(column)
        lost = ~kept
        if self.where is not None:
            wanted = self.where.evaluate(block)
            kept, lost = kept & wanted, lost & wanted
        non_finite = count_by_layer(lost, layers, self.layers)
        if not kept.all():
            numbers, layers = [column[kept] for column in numbers], None if layers is None else layers[kept]
        values = None if self.value is None else numbers.pop()
        return Placed(numbers, layers, values, non_finite)

    def _layers_of(self, block: Block, first_row: int) -> Array | None:
        layers = None if self.slices is None else self.slices.of(block, first_row)
        if self.partition is None:
            return layers
        offsets: Array = self.partition.evaluate(block) * np.intp(self.layers // 2)
        return offsets if layers is None else offsets + layers


class Reach:
    """An accumulator of the points' extent on each axis."""

    def __init__(self, points: Points) -> None:
        self._points = points
        self.inputs = points.inputs
        self.extents = [Extent() for _ in points.axes.labels]
        self.non_finite = 0

    def add(self, block: Block, first_row: int) -> None:
        placed = self._points.place(block, first_row)
        self.non_finite += int(placed.non_finite.sum())
        for extent, places in zip(self.extents, placed.axes, strict=True):
            extent.add(places)

    def merge(self, other: Reach) -> None:
        self.non_finite += other.non_finite
        for extent, more in zip(self.extents, other.extents, strict=True):
            extent.merge(more)


class Visits:
    """An accumulator of the points in each cell."""

    def __init__(self, points: Points, edges: Sequence[Array]) -> None:
        self._points = points
        self.inputs = points.inputs
        self.grid = Grid(edges, layers=points.layers, summing=points.value is not None)
        self.non_finite = np.zeros(points.layers, np.int64)

    def add(self, block: Block, first_row: int) -> None:
        placed = self._points.place(block, first_row)
        self.non_finite += placed.non_finite
        self.grid.add(placed.axes, placed.layers, placed.values)

    def merge(self, other: Visits) -> None:
        self.non_finite += other.non_finite
        self.grid.merge(other.grid)
