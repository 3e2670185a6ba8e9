"""`replaycli.heatmap`: how often a buffer visits each part of a plane, as a picture and a CSV."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeAlias

import numpy as np

from replaycli.errors import InputError, UsageError
from replaycli.operations.files import open_input, output_path
from replaycli.plots.outputs import check_outputs, picture_format, write_outputs
from replaycli.reporting import Reporter, counted
from replaycli.schema import Array
from replaycli.stats.grid import Extent, Grid, bin_edges
from replaycli.stats.points import Points, choose_axes
from replaycli.store.opening import PathLike

MOST_BINS = 1000
# matplotlib's ticks overflow near the largest float.
LARGEST_LIMIT = 1e300
STRIP_EDGES = (0.0, 1.0)

Limits: TypeAlias = tuple[float, float] | None


@dataclass(frozen=True)
class Heatmap:
    """A map that was drawn, and where it was written."""

    picture: Path
    csv: Path
    x: str
    y: str | None
    """The expressions on the axes. `y` is None for a strip, which has one bin from 0 to 1."""
    counts: Array
    """`counts[i, j]` is the rows in x's bin i and y's bin j, as `numpy.histogram2d` gives."""
    x_edges: Array
    y_edges: Array
    outside: int
    """Rows left out because they lie outside the range."""
    non_finite: int
    """Rows left out because x or y is NaN or infinite."""


def heatmap(
    path: PathLike,
    output: PathLike | None = None,
    *,
    csv: PathLike | None = None,
    x: str | None = None,
    y: str | None = None,
    bins: int | None = None,
    range: Sequence[float] | None = None,
    x_range: Sequence[float] | None = None,
    y_range: Sequence[float] | None = None,
    where: str | None = None,
    log: bool = False,
    reporter: Reporter | None = None,
) -> Heatmap:
    """Count the rows in each cell of a grid over two expressions, by default the first two observation dimensions.

    `output` is a PNG, SVG or PDF, by default STEM.heatmap.png beside the input, and `csv` is by default beside that.
    `range` is (low, high) for both axes, and `x_range` and `y_range` win over it; an axis without one spans its data.
    The rows are streamed twice, or once if the bins and both ranges are given.
    """
    reporter = reporter or Reporter()
    if bins is not None and not (isinstance(bins, numbers.Integral) and 1 <= bins <= MOST_BINS):
        raise UsageError(f"--bins must be a whole number from 1 to {MOST_BINS}, not {bins!r}")
    both = _limits(range, "--range")
    x_limits, y_limits = _limits(x_range, "--x-range") or both, _limits(y_range, "--y-range") or both
    source, picture = Path(path), output_path(path, output, ".heatmap.png")
    file_format = picture_format(picture)
    table = picture.parent / f"{picture.stem}.csv" if csv is None else Path(csv)
    with open_input(source, reporter) as buffer:
        check_outputs(picture, table, source)
        x, y = choose_axes(buffer.fields, x, y, reporter)
        points = Points(buffer, x, y, where)
        grid = _empty_grid(points, bins, x_limits, y_limits, reporter)
        for block in points.scan(reporter, "counting"):
            grid.add(*block)
    _report_left_out(points, grid, reporter)

    from replaycli.plots.figures import render
    from replaycli.plots.map_drawing import draw_map

    title = [source.absolute().name, _caption(points, grid)]
    drawing = render(partial(draw_map, grid=grid, x=x, y=y, title=title, log=log), file_format)
    write_outputs(picture, drawing, table, _csv_lines(grid))
    return Heatmap(picture, table, x, y, grid.counts, grid.x_edges, grid.y_edges, grid.outside, points.non_finite)


def _limits(given: Sequence[float] | None, flag: str) -> Limits:
    if given is None:
        return None
    try:
        low, high = map(float, given)
    except (TypeError, ValueError):
        low = high = math.nan
    if not -LARGEST_LIMIT <= low < high <= LARGEST_LIMIT:
        raise UsageError(f"{flag} needs two finite numbers, the lower first, not {given!r}")
    return low, high


def _empty_grid(points: Points, bins: int | None, x_limits: Limits, y_limits: Limits, reporter: Reporter) -> Grid:
    """Lay out the cells, from a pass over the rows unless the options settle them."""
    x_extent, y_extent = Extent(), Extent()
    if bins is None or x_limits is None or (y_limits is None and points.y is not None):
        for x, y in points.scan(reporter, "finding the range"):
            x_extent.add(x)
            y_extent.add(y)

    def edges(text: str, extent: Extent, limits: Limits, flag: str) -> Array:
        if limits is None and max(-extent.low, extent.high) > LARGEST_LIMIT:
            raise InputError(f"{text} runs from {extent.low:g} to {extent.high:g}, too far to draw; give {flag}")
        return bin_edges(extent, bins, limits)

    return Grid(
        edges(points.x, x_extent, x_limits, "--x-range"),
        np.array(STRIP_EDGES) if points.y is None else edges(points.y, y_extent, y_limits, "--y-range"),
    )


def _report_left_out(points: Points, grid: Grid, reporter: Reporter) -> None:
    total = counted(points.selected, "row")
    if points.non_finite:
        reporter.warn(f"left out {points.non_finite:,} of {total}, where {points.axes} is not finite")
    if grid.outside:
        message = f"left out {grid.outside:,} of {total}, outside the range"
        if grid.counts.any():
            reporter.note(message)
        else:
            reporter.warn(f"{message}, so the map is empty; without a range, it spans the data")


def _caption(points: Points, grid: Grid) -> str:
    """The picture itself says what it leaves out, since it travels without the messages."""
    parts = [counted(points.selected, "row") + ("" if points.where is None else f" where {points.where}")]
    if grid.outside:
        parts.append(f"{grid.outside:,} out of range")
    if points.non_finite:
        parts.append(f"{points.non_finite:,} not finite")
    return ", ".join(parts)


def _csv_lines(grid: Grid) -> Iterator[str]:
    """One line a cell, by its lower edges, with every digit that is needed to get the same edges back."""
    yield "x,y,count\n"
    y_edges = [repr(edge) for edge in grid.y_edges[:-1].tolist()]
    for x_edge, counts in zip(map(repr, grid.x_edges[:-1].tolist()), grid.counts, strict=True):
        yield from (f"{x_edge},{y_edge},{count}\n" for y_edge, count in zip(y_edges, counts.tolist(), strict=True))
