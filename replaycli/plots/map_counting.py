"""From open buffers and a heatmap's options to its panels, on bins that they share."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import TypeAlias

import numpy as np

from replaycli.errors import ExpressionError, InputError
from replaycli.expressions import Expression
from replaycli.operations.comparing import naming, partition_of, short_names
from replaycli.plots.maps import Panel
from replaycli.reporting import Reporter, counted
from replaycli.schema import DEFAULT_PARTITION_RULE, Array
from replaycli.stats.axes import Axes, ExpressionAxes, choose_axes
from replaycli.stats.components import principal_components
from replaycli.stats.grid import bin_edges
from replaycli.stats.periods import slices_of
from replaycli.stats.points import Points, Reach, Visits
from replaycli.stats.scanning import scan
from replaycli.store.buffer import Buffer

Limits: TypeAlias = tuple[float, float] | None
RANGE_FLAGS = ("--x-range", "--y-range")


@dataclass(frozen=True)
class MapOptions:
    x: str | None
    y: str | None
    pca: bool
    bins: int | None
    limits: tuple[Limits, Limits]
    where: str | None
    value: str | None
    by_partition: bool
    slices: int | None


def count_panels(
    buffers: Sequence[Buffer], options: MapOptions, reporter: Reporter
) -> tuple[list[str], list[Array], list[Panel]]:
    """The label and the edges of each axis (a strip has one), and the panels: by file, then part, then slice."""
    axes = _axes(buffers, options, reporter)
    placed = []
    for buffer, own in zip(buffers, axes, strict=True):
        with naming(buffer, buffers):
            placed.append((buffer, _points(buffer, own, options, reporter)))
    for text in dict.fromkeys(filter(None, (options.x, options.y, options.where, options.value))):
        Expression(text, buffers[0].fields).reported(reporter)
    edges = _edges(placed, options, reporter)
    panels: list[Panel] = []
    for name, (buffer, points) in zip(short_names([buffer.path for buffer in buffers]), placed, strict=True):
        visits = scan(buffer, Visits(points, edges), reporter, "counting")
        panels += _panels(name, points, visits)
        _report_left_out(f"{buffer.path}: " if len(buffers) > 1 else "", points, visits, reporter)
    if all(panel.rows == panel.non_finite for panel in panels):
        raise _nothing_to_draw(placed, sum(panel.non_finite for panel in panels))
    return axes[0].labels, edges, panels


def _axes(buffers: Sequence[Buffer], options: MapOptions, reporter: Reporter) -> list[Axes]:
    if options.pca:
        return [principal_components(buffers, 2, reporter)] * len(buffers)
    texts = [text for text in choose_axes(buffers[0].fields, options.x, options.y, reporter) if text is not None]
    axes: list[Axes] = []
    for buffer in buffers:
        with naming(buffer, buffers):
            axes.append(ExpressionAxes(texts, buffer.fields))
    return axes


def _points(buffer: Buffer, axes: Axes, options: MapOptions, reporter: Reporter) -> Points:
    where = None if options.where is None else Expression.condition(options.where, buffer.fields)
    value = None if options.value is None else Expression.number(options.value, buffer.fields)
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
    return Points(axes, where, value, partition if options.by_partition else None, slices)


def _edges(placed: list[tuple[Buffer, Points]], options: MapOptions, reporter: Reporter) -> list[Array]:
    """Lay out the cells, from a pass over the rows unless the options settle them."""
    labels, reach = placed[0][1].axes.labels, Reach(placed[0][1])
    if options.bins is None or None in options.limits[: len(labels)]:
        for buffer, points in placed:
            reach.merge(scan(buffer, Reach(points), reporter, "finding the range"))
        if reach.extents[0].is_empty:
            raise _nothing_to_draw(placed, reach.non_finite)
    edges = []
    for text, extent, limits, flag in zip(labels, reach.extents, options.limits, RANGE_FLAGS, strict=False):
        if limits is None and extent.is_too_wide:
            raise InputError(f"{text} runs from {extent.low:g} to {extent.high:g}, too far to draw; give {flag}")
        edges.append(bin_edges(extent, options.bins, limits))
    return edges


def _panels(name: str, points: Points, visits: Visits) -> Iterator[Panel]:
    grid, slices = visits.grid, points.slices
    parts: Sequence[str | None] = [None]
    if points.partition is not None:
        parts = ("safe", "violating") if points.partition.text == DEFAULT_PARTITION_RULE else ("rest", "partition")
    periods = [(None, None)] if slices is None else [(part + 1, slices.label(part)) for part in range(slices.count)]
    for layer, (part, (number, period)) in enumerate(product(parts, periods)):
        counts = grid.counts[layer].reshape(len(grid.edges[0]) - 1, -1)
        means = None
        if grid.sums is not None:
            means = np.where(counts > 0, grid.sums[layer].reshape(counts.shape) / np.maximum(counts, 1), np.nan)
        yield Panel(name, part, number, period, counts, means, int(grid.outside[layer]), int(visits.non_finite[layer]))


def _report_left_out(prefix: str, points: Points, visits: Visits, reporter: Reporter) -> None:
    drawn, outside, non_finite = (
        int(part.sum()) for part in (visits.grid.counts, visits.grid.outside, visits.non_finite)
    )
    total = counted(drawn + outside + non_finite, "row")
    if non_finite:
        reporter.warn(f"{prefix}left out {non_finite:,} of {total}, where {_numbers(points)} is not finite")
    if outside and drawn:
        reporter.note(f"{prefix}left out {outside:,} of {total}, outside the range")
    elif outside:
        reporter.warn(
            f"{prefix}left out {outside:,} of {total}, outside the range, so the map is empty; "
            "without a range, it spans the data"
        )


def _nothing_to_draw(placed: list[tuple[Buffer, Points]], non_finite: int) -> InputError:
    points = placed[0][1]
    if non_finite:
        why = f"{_numbers(points)} is NaN or infinite in every row"
    elif points.where is not None and any(len(buffer) for buffer, _ in placed):
        why = f"no row has {points.where.text}"
    else:
        why = "there are no rows"
    return InputError(f"nothing to draw in {' or '.join(str(buffer.path) for buffer, _ in placed)}: {why}")


def _numbers(points: Points) -> str:
    return " or ".join([*points.axes.labels, *([] if points.value is None else [points.value.text])])
