"""Counts the rows in the cells of maps that share their axes, and places an episode's rows on them."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import NamedTuple, TypeAlias

import numpy as np

from replaycli.errors import ExpressionError, InputError, UsageError
from replaycli.expressions import Expression
from replaycli.expressions.spelling import quoted
from replaycli.inputs.comparison import Comparison, Dataset, path_in_errors
from replaycli.plots.panels import Panel
from replaycli.reporting import Reporter, counted
from replaycli.schema import DEFAULT_PARTITION_RULE, Array
from replaycli.stats.accumulators import scan
from replaycli.stats.axes import (
    Axes,
    ExpressionAxes,
    choose_axes,
    principal_components,
    shared_axes,
    shared_fields,
)
from replaycli.stats.histograms import bin_edges
from replaycli.stats.points import CellCounts, PointExtents, Points, extents_of, slices_of
from replaycli.stats.text import LabelBins
from replaycli.store.buffer import Buffer, partition_of
from replaycli.store.derived import calls_among, warn_of_fragments
from replaycli.store.fillers import Fillers
from replaycli.store.sharding.tasks import blocks_in

Limits: TypeAlias = tuple[float, float] | None
RANGE_FLAGS = ("--x-range", "--y-range")
MOST_LABELS = 50


@dataclass(frozen=True)
class MapOptions:
    x: str | None = None
    y: str | None = None
    pca: bool = False
    bins: int | None = None
    range: Limits = None
    own_ranges: tuple[Limits, Limits] = (None, None)
    where: str | None = None
    value: str | None = None
    by: str | None = None
    by_partition: bool = False
    slices: int | None = None


class Axis(NamedTuple):
    """An axis as it is drawn. One of text has `ticks`."""

    label: str
    edges: Array
    ticks: tuple[str, ...] | None


class Plane:
    """Places one buffer's rows on its maps. The buffer must stay open."""

    def __init__(self, buffer: Buffer, points: Points, text_bins: Mapping[int, LabelBins]) -> None:
        self._buffer, self._points, self._text_bins = buffer, points, text_bins

    @cached_property
    def _calls(self) -> list[Expression]:
        return calls_among(self._points.inputs, self._buffer, Reporter())

    def path(self, rows: range) -> Iterator[Array]:
        """An episode's points as (N, axes) blocks, with NaN for a row that has none."""
        start = rows.start
        for block in blocks_in(self._buffer, rows, self._points.inputs, Reporter(), "", self._calls):
            placed = self._points.place(block, start)
            path = np.full((len(placed.kept), len(placed.axes)), np.nan)
            for axis, own in enumerate(placed.axes):
                path[placed.kept, axis] = self._text_bins[axis].place(own) if axis in self._text_bins else own
            start += len(path)
            yield path


class Maps(NamedTuple):
    axes: list[Axis]
    """A strip has one."""
    panels: list[Panel]
    """By file, then group, then part, then slice."""
    planes: list[Plane]
    """One for each file."""


def count_maps(compared: Comparison, options: MapOptions, reporter: Reporter) -> Maps:
    """Takes two passes, or one if the options give bins and ranges."""
    buffers = compared.buffers
    axes = _axes(buffers, options, reporter)
    placed = []
    for dataset, own in zip(compared.datasets, axes, strict=True):
        with path_in_errors(dataset.buffer, buffers):
            placed.append((dataset.buffer, _points(dataset, own, options, reporter)))
    for text in dict.fromkeys(filter(None, (options.x, options.y, options.where, options.value))):
        Expression(text, buffers[0].fields).reported(reporter)
        for buffer in buffers:
            warn_of_fragments(buffer, Expression(text, buffer.fields), reporter)
    edges, text_bins = _bins(placed, options, reporter)
    panels: list[Panel] = []
    fillers = 0
    for dataset, (buffer, points) in zip(compared.datasets, placed, strict=True):
        cells = scan(buffer, CellCounts(points, edges, text_bins), reporter, "counting")
        panels += _panels(dataset.name, points, cells)
        fillers += cells.fillers
        _report_left_out(f"{buffer.path}: " if len(buffers) > 1 else "", points, cells, reporter)
    if all(panel.rows == panel.non_finite for panel in panels):
        raise _nothing_to_draw(placed, sum(panel.non_finite for panel in panels), fillers)
    ticks = [text_bins[axis].ticks if axis in text_bins else None for axis in range(len(edges))]
    return Maps(list(map(Axis, axes[0].labels, edges, ticks)), panels, [Plane(*own, text_bins) for own in placed])


def _axes(buffers: Sequence[Buffer], options: MapOptions, reporter: Reporter) -> list[Axes]:
    if options.pca:
        return [principal_components(buffers, 2, reporter)] * len(buffers)
    x, y = options.x, options.y
    if x is None or y is None:
        x, y = choose_axes(shared_fields(buffers, reporter), x, y, reporter)
    axes = []
    for buffer in buffers:
        with path_in_errors(buffer, buffers):
            axes.append(ExpressionAxes([x] if y is None else [x, y], buffer.fields))
    return shared_axes(axes)


def _points(dataset: Dataset, axes: Axes, options: MapOptions, reporter: Reporter) -> Points:
    buffer = dataset.buffer
    where = None if options.where is None else Expression.condition(options.where, buffer.fields)
    value = None if options.value is None else Expression.single(options.value, buffer.fields)
    if value is not None and value.field.labels is not None:
        example = f"{value.text} == {quoted(next(filter(None, value.field.labels), ''))}"
        raise UsageError(
            f"--value takes a mean, and {value.text} is text; give it as --x or --y, or take one label's share "
            f"with --value {shlex.quote(example)}"
        )
    try:
        partition = partition_of(buffer) if options.by_partition or options.slices else None
    except ExpressionError as error:
        raise InputError(f"{buffer.path}: the stored partition rule does not fit the fields: {error}") from None
    if options.by_partition and partition is None:
        raise InputError(
            f"{buffer.path} has no partition: no costs, and no rule; "
            "give it one with `replaycli set --partition EXPR`, or choose rows with --where"
        )
    slices = slices_of(buffer, options.slices, partition, reporter) if options.slices else None
    return Points(
        axes,
        where,
        value,
        partition if options.by_partition else None,
        slices,
        Fillers(buffer.fields),
        dataset.grouping,
    )


def _bins(
    placed: list[tuple[Buffer, Points]], options: MapOptions, reporter: Reporter
) -> tuple[list[Array], dict[int, LabelBins]]:
    """Each axis's edges, and the bins of those of text. It takes a pass, unless the options give bins and ranges."""
    axes, ranges = placed[0][1].axes, PointExtents(placed[0][1])
    limits = _ranges(axes, options)
    if options.bins is None or None in limits:
        ranges = extents_of(placed, reporter)
        if ranges.extents[0].is_empty:
            raise _nothing_to_draw(placed, ranges.non_finite, ranges.fillers)
    edges, text_bins = [], {}
    for axis, (text, table, extent) in enumerate(zip(axes.labels, axes.tables, ranges.extents, strict=True)):
        if table is not None:
            text_bins[axis] = LabelBins(table, extent, max(options.bins or 0, MOST_LABELS)).reported(text, reporter)
        elif limits[axis] is None and extent.is_too_wide:
            flag = RANGE_FLAGS[axis]
            raise InputError(f"{text} runs from {extent.low:g} to {extent.high:g}, too far to draw; give {flag}")
        edges.append(bin_edges(extent, options.bins, limits[axis]) if table is None else text_bins[axis].edges)
    return edges, text_bins


def _ranges(axes: Axes, options: MapOptions) -> list[Limits]:
    """Each axis's range, if it was given one. `--range` is for those of numbers."""
    limits = []
    for text, table, own, flag in zip(axes.labels, axes.tables, options.own_ranges, RANGE_FLAGS, strict=False):
        if table is not None and (own or (options.range and None not in axes.tables)):
            raise UsageError(f"{text} is text, which takes no {flag if own else '--range'}; choose labels with --where")
        limits.append((own or options.range) if table is None else None)
    return limits


def _panels(name: str, points: Points, cells: CellCounts) -> Iterator[Panel]:
    grid, slices = cells.grid, points.slices
    parts: Sequence[str | None] = [None]
    if points.partition is not None:
        parts = ("safe", "violating") if points.partition.text == DEFAULT_PARTITION_RULE else ("rest", "partition")
    periods = [(None, None)] if slices is None else [(part + 1, slices.label(part)) for part in range(slices.count)]
    groups = [None] if points.grouping is None else [group.name for group in points.grouping.groups]
    for layer, (group, part, (number, period)) in enumerate(product(groups, parts, periods)):
        counts = grid.counts[layer].reshape(len(grid.edges[0]) - 1, -1)
        means = None
        if grid.sums is not None:
            means = np.where(counts > 0, grid.sums[layer].reshape(counts.shape) / np.maximum(counts, 1), np.nan)
        outside, non_finite = int(grid.outside[layer]), int(cells.non_finite[layer])
        yield Panel(name, part, number, period, counts, means, outside, non_finite, group)


def _report_left_out(prefix: str, points: Points, cells: CellCounts, reporter: Reporter) -> None:
    drawn, outside, non_finite = (int(part.sum()) for part in (cells.grid.counts, cells.grid.outside, cells.non_finite))
    total = counted(drawn + outside + non_finite, "row")
    if cells.fillers:
        reporter.note(f"{prefix}left out {counted(cells.fillers, 'row')}, where {_labels(points)} is padding or absent")
    if non_finite:
        reporter.warn(f"{prefix}left out {non_finite:,} of {total}, where {_labels(points)} is not finite")
    if outside and drawn:
        reporter.note(f"{prefix}left out {outside:,} of {total}, outside the range")
    elif outside:
        reporter.warn(
            f"{prefix}left out {outside:,} of {total}, outside the range, so the map is empty; "
            "without a range, it spans the data"
        )


def _nothing_to_draw(placed: list[tuple[Buffer, Points]], non_finite: int, fillers: int) -> InputError:
    points = placed[0][1]
    if non_finite:
        why = f"{_labels(points)} is NaN or infinite in every row"
    elif fillers:
        why = f"{_labels(points)} is padding or absent in every row"
    elif points.where is not None and any(len(buffer) for buffer, _ in placed):
        why = f"no row has {points.where.text}"
    else:
        why = "there are no rows"
    return InputError(f"nothing to draw in {' or '.join(str(buffer.path) for buffer, _ in placed)}: {why}")


def _labels(points: Points) -> str:
    return " or ".join([*points.axes.labels, *([] if points.value is None else [points.value.text])])
