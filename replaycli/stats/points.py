"""A buffer's rows as points on some axes, in layers by group, partition and time: extents, counts and coverage."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from replaycli.errors import InputError
from replaycli.expressions import Expression
from replaycli.reporting import Reporter, counted
from replaycli.schema import Array, Block
from replaycli.stats.accumulators import scan
from replaycli.stats.axes import (
    Axes,
    ExpressionAxes,
    observation_dimensions,
    observation_shapes,
    principal_components,
    shared_axes,
    shared_fields,
)
from replaycli.stats.groups import Grouping
from replaycli.stats.histograms import Extent, Grid, bin_edges, count_by_layer
from replaycli.stats.text import LabelBins, LabelCounts
from replaycli.store.buffer import Buffer
from replaycli.store.fillers import Fillers

SERIAL = "serial"
# Periods differ when an end is further off than this share of the whole period,
TOLERANCE = 0.05
# and rows spread evenly would leave so wide a gap less often than this.
CHANCE = 0.001
# By the number of axes. With many more cells, each row would have its own, and coverage would only count the rows.
COVERAGE_BINS = {1: 100, 2: 50, 3: 20, 4: 10}
MOST_AXES = max(COVERAGE_BINS)


class Placed(NamedTuple):
    """The finite points of a block, and how many in each layer were not finite. `fillers` counts rows with no point."""

    axes: list[Array]
    layers: Array | None
    values: Array | None
    non_finite: Array
    fillers: int
    kept: Array
    """Flags for the rows that have a point."""


@dataclass(frozen=True)
class Points:
    """Places the rows that meet `where`, and sorts them into layers: by group, then by partition, then by slice."""

    axes: Axes
    where: Expression | None = None
    value: Expression | None = None
    partition: Expression | None = None
    slices: Slices | None = None
    fillers: Fillers | None = None
    """With these, a row has no point where an axis or the value is a filler."""
    grouping: Grouping | None = None

    @property
    def inputs(self) -> list[str]:
        parts = (self.axes, self.where, self.value, self.partition, self.slices, self.grouping)
        marks = [name for own in self.drawn for name in self.fillers.inputs(own.source)] if self.fillers else []
        return [name for part in parts if part is not None for name in part.inputs] + marks

    @property
    def drawn(self) -> list[Expression]:
        return [*self.axes.expressions, *([self.value] if self.value else [])]

    @property
    def layers(self) -> int:
        groups = len(self.grouping.groups) if self.grouping else 1
        return groups * (2 if self.partition else 1) * (self.slices.count if self.slices else 1)

    def place(self, block: Block, first_row: int) -> Placed:
        numbers = self.axes.place(block)
        if self.value is not None:
            numbers.append(self.value.evaluate(block).astype(np.float64, copy=False))
        layers = self._layers_of(block, first_row)
        kept = np.isfinite(numbers[0])
        for column in numbers[1:]:
            kept &= np.isfinite(column)
        lost, (wanted, fillers) = ~kept, self._wanted(block)
        if wanted is not None:
            kept, lost = kept & wanted, lost & wanted
        non_finite = count_by_layer(lost, layers, self.layers)
        if not kept.all():
            numbers, layers = [column[kept] for column in numbers], None if layers is None else layers[kept]
        values = None if self.value is None else numbers.pop()
        return Placed(numbers, layers, values, non_finite, fillers, kept)

    def _wanted(self, block: Block) -> tuple[Array | None, int]:
        """Flags for the rows to place, unless that is all, and how many that meet `where` have fillers."""
        wanted, fillers = None if self.where is None else self.where.evaluate(block), 0
        for expression in self.drawn:
            if self.fillers and (real := self.fillers.real_results(expression, block)) is not None:
                wanted = np.ones_like(real) if wanted is None else wanted
                fillers += int(np.count_nonzero(wanted & ~real))
                wanted = wanted & real
        return wanted, fillers

    def _layers_of(self, block: Block, first_row: int) -> Array | None:
        layers = None if self.grouping is None else self.grouping.of(block)
        if self.partition is not None:
            inside = self.partition.evaluate(block).astype(np.intp)
            layers = inside if layers is None else 2 * layers + inside
        if self.slices is not None:
            periods = self.slices.of(block, first_row)
            layers = periods if layers is None else self.slices.count * layers + periods
        return layers


class PointExtents:
    """An accumulator of the points' extent on each axis. That of text is the counts of its labels."""

    def __init__(self, points: Points) -> None:
        self._points = points
        self.inputs = points.inputs
        self.extents: list[Any] = [Extent() if table is None else LabelCounts(table) for table in points.axes.tables]
        self.non_finite = self.fillers = 0

    def add(self, block: Block, first_row: int) -> None:
        placed = self._points.place(block, first_row)
        self.non_finite += int(placed.non_finite.sum())
        self.fillers += placed.fillers
        for extent, places in zip(self.extents, placed.axes, strict=True):
            extent.add(places)

    def merge(self, other: PointExtents) -> None:
        self.non_finite += other.non_finite
        self.fillers += other.fillers
        for extent, more in zip(self.extents, other.extents, strict=True):
            extent.merge(more)


class CellCounts:
    """An accumulator of the points in each cell. `text` has the bins of the axes of text, by the axis's number."""

    def __init__(self, points: Points, edges: Sequence[Array], text: Mapping[int, LabelBins] | None = None) -> None:
        self._points, self._text = points, text or {}
        self.inputs = points.inputs
        self.grid = Grid(edges, layers=points.layers, summing=points.value is not None)
        self.non_finite, self.fillers = np.zeros(points.layers, np.int64), 0

    def add(self, block: Block, first_row: int) -> None:
        placed = self._points.place(block, first_row)
        self.non_finite += placed.non_finite
        self.fillers += placed.fillers
        for axis, bins in self._text.items():
            placed.axes[axis] = bins.place(placed.axes[axis])
        self.grid.add(placed.axes, placed.layers, placed.values)

    def merge(self, other: CellCounts) -> None:
        self.non_finite += other.non_finite
        self.fillers += other.fillers
        self.grid.merge(other.grid)


def extents_of(placed: Sequence[tuple[Buffer, Points]], reporter: Reporter) -> PointExtents:
    """The extents of several buffers' points together, from a pass over each."""
    whole = PointExtents(placed[0][1])
    for buffer, points in placed:
        whole.merge(scan(buffer, PointExtents(points), reporter, "finding the range"))
    return whole


@dataclass(frozen=True)
class Slices:
    """`count` equally long parts of the period from `first` to `last`. Time is `serial`, or else the row's number."""

    by_serial: bool
    first: int
    last: int
    count: int

    @property
    def inputs(self) -> list[str]:
        return [SERIAL] if self.by_serial else []

    @property
    def bounds(self) -> list[int]:
        """Where each slice starts, and then one past the end."""
        return [self.first + part * (self.last + 1 - self.first) // self.count for part in range(self.count + 1)]

    def of(self, block: Block, first_row: int) -> Array:
        """Each row's slice, from 0."""
        return np.searchsorted(self.bounds[1:-1], _times(block, first_row, self.by_serial), side="right")

    def label(self, part: int) -> str:
        start, stop = self.bounds[part : part + 2]
        return f"{'serial' if self.by_serial else 'rows'} {start:,} to {stop - 1:,}"


class Periods:
    """An accumulator of the times that the partition's rows span, and those that the rest do."""

    def __init__(self, partition: Expression | None, *, by_serial: bool) -> None:
        self._partition, self._by_serial = partition, by_serial
        self.inputs = [*([SERIAL] if by_serial else []), *(partition.inputs if partition else ())]
        self.partition, self.rest, self.partition_rows = Extent(), Extent(), 0

    def add(self, block: Block, first_row: int) -> None:
        times = _times(block, first_row, self._by_serial)
        inside = self._partition.evaluate(block) if self._partition else np.zeros(len(times), bool)
        self.partition.add(times[inside])
        self.rest.add(times[~inside])
        self.partition_rows += int(np.count_nonzero(inside))

    def merge(self, other: Periods) -> None:
        self.partition.merge(other.partition)
        self.rest.merge(other.rest)
        self.partition_rows += other.partition_rows


def slices_of(buffer: Buffer, count: int, partition: Expression | None, reporter: Reporter) -> Slices:
    """Cut a buffer's period into slices, and say so if the partition's rows would make them misleading."""
    serial = buffer.fields.get(SERIAL)
    by_serial = serial is not None and serial.dtype.kind in "iu" and not serial.shape
    if serial is not None and not by_serial:
        reporter.warn(f"{buffer.path}: {SERIAL} is {serial}, not one whole number a row, so the slices go by row")
    if len(buffer) < count:
        raise InputError(f"{buffer.path} has {counted(len(buffer), 'row')}, too few for --slices {count}")
    periods = scan(buffer, Periods(partition, by_serial=by_serial), reporter, "finding the period")
    own, rest = periods.partition, periods.rest
    slices = Slices(by_serial, int(min(own.low, rest.low)), int(max(own.high, rest.high)), count)
    if not own.is_empty and not rest.is_empty:
        _compare_periods(buffer, periods, slices, reporter)
    return slices


def _compare_periods(buffer: Buffer, periods: Periods, slices: Slices, reporter: Reporter) -> None:
    own, rest, length = periods.partition, periods.rest, slices.last + 1 - slices.first

    def falls_short(span: Extent, rows: int) -> bool:
        gap = max(span.low - slices.first, slices.last - span.high) / length
        return gap > TOLERANCE and (1 - gap) ** rows < CHANCE

    spans = (
        f"{buffer.path}: the partition's rows span a different period ({'serial' if slices.by_serial else 'rows'} "
        f"{own.low:,.0f} to {own.high:,.0f}) from the rest ({rest.low:,.0f} to {rest.high:,.0f})"
    )
    apart = periods.partition_rows > 1 and (own.low > rest.high or own.high < rest.low)
    shorter = falls_short(own, periods.partition_rows)
    # A serial is a sign of separate rings. Without one, a policy that stops violating is the likelier cause.
    if apart or falls_short(rest, len(buffer) - periods.partition_rows) or (shorter and slices.by_serial):
        reporter.warn(f"{spans}, so the slices may show what was kept, not how the policy moved; see --by-partition")
    elif shorter:
        reporter.note(spans)


def _times(block: Block, first_row: int, by_serial: bool) -> Array:
    return block[SERIAL] if by_serial else np.arange(first_row, first_row + len(next(iter(block.values()))))


def coverage(buffers: Sequence[Buffer], groupings: Sequence[Grouping | None], reporter: Reporter) -> dict[str, Any]:
    """The grid's `axes` and `bins`, the `cells` that any buffer visits, and under `files`, each one's part in those.

    A buffer with a grouping has a part for each group. The axes are the observation dimensions, or the first principal
    components of more than four. Raises InputError where the buffers can share no grid.
    """
    if any(observation_shapes(buffer) != observation_shapes(buffers[0]) for buffer in buffers):
        raise InputError("the files' observations have unlike keys or shapes")
    fields, parts = buffers[0].fields, observation_shapes(buffers[0])
    axes: list[Axes]
    if sum(fields[name].size for name in parts) > MOST_AXES:
        numbers = sum(fields[name].size for name, (_, is_text) in parts.items() if not is_text)
        if not numbers:
            raise InputError(f"the observations are more than {MOST_AXES} texts")
        axes = [principal_components(buffers, min(numbers, MOST_AXES), reporter)] * len(buffers)
    else:
        dimensions = list(observation_dimensions(shared_fields(buffers, reporter)))
        axes = shared_axes([ExpressionAxes(dimensions, buffer.fields) for buffer in buffers])
    placed = [
        (buffer, Points(own, grouping=groups)) for buffer, own, groups in zip(buffers, axes, groupings, strict=True)
    ]
    extents = extents_of(placed, reporter).extents
    if any(extent.is_empty or (isinstance(extent, Extent) and extent.is_too_wide) for extent in extents):
        raise InputError("the observations have no finite range")
    bins = COVERAGE_BINS[len(extents)]
    # As many labels as there may be whole numbers.
    text = {axis: LabelBins(own, extents[axis], 2 * bins) for axis, own in enumerate(axes[0].tables) if own is not None}
    edges = [
        text[axis].edges if axis in text else bin_edges(own, None, None, default=bins)
        for axis, own in enumerate(extents)
    ]
    grids = (scan(buffer, CellCounts(points, edges, text), reporter, "counting").grid for buffer, points in placed)
    visited = [layer > 0 for grid in grids for layer in grid.counts]
    visitors = np.sum(visited, axis=0)
    cells = int(np.count_nonzero(visitors))
    return {
        "axes": axes[0].labels,
        "bins": [len(axis) - 1 for axis in edges],
        "cells": cells,
        "files": [
            {"cells": int(own.sum()), "share": int(own.sum()) / cells, "alone": int((own & (visitors == 1)).sum())}
            for own in visited
        ],
    }
