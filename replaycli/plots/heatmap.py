"""`replaycli.heatmap`: how often buffers visit each part of a plane, as a picture and a CSV."""

import math
import numbers
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np

from replaycli.errors import ExpressionError, InputError, UsageError
from replaycli.expressions import Expression
from replaycli.expressions.spelling import quoted
from replaycli.inputs.comparison import Comparison, Dataset, datasets_to_compare, open_all, path_in_errors
from replaycli.inputs.outputs import output_path
from replaycli.limiting import current_limits, how_to_raise
from replaycli.parallel.workers import workers
from replaycli.plots.heatmap_csv import check_outputs, csv_lines, digest_of, write_outputs
from replaycli.plots.look import checked_look, chosen
from replaycli.plots.outputs import picture_format
from replaycli.plots.panels import Heatmap, Panel, difference_of
from replaycli.reporting import Reporter, counted, operation
from replaycli.schema import DEFAULT_PARTITION_RULE, Array
from replaycli.stats.accumulators import scan
from replaycli.stats.axes import (
    Axes,
    ExpressionAxes,
    choose_axes,
    principal_components,
    shared_axes,
    shared_fields,
    shared_name,
)
from replaycli.stats.histograms import LARGEST_LIMIT, bin_edges, check_bins
from replaycli.stats.points import CellCounts, PointExtents, Points, extents_of, slices_of
from replaycli.stats.text import LabelBins
from replaycli.store.buffer import Buffer, partition_of
from replaycli.store.derived import warn_of_fragments
from replaycli.store.fillers import Fillers
from replaycli.store.paths import OneSource, PathLike, Sources

Limits: TypeAlias = tuple[float, float] | None
RANGE_FLAGS = ("--x-range", "--y-range")
MOST_PANELS = 36
MOST_LABELS = 50
STRIP_EDGES = (0.0, 1.0)


@dataclass(frozen=True)
class _Options:
    x: str | None
    y: str | None
    pca: bool
    bins: int | None
    range: Limits
    own_ranges: tuple[Limits, Limits]
    where: str | None
    value: str | None
    by: str | None
    by_partition: bool
    slices: int | None


class _Axis(NamedTuple):
    """An axis as it is drawn. One of text has `ticks`."""

    label: str
    edges: Array
    ticks: tuple[str, ...] | None


@operation
def heatmap(
    source: OneSource | Sequence[Sources],
    output: PathLike | None = None,
    *,
    csv: PathLike | None = None,
    x: str | None = None,
    y: str | None = None,
    pca: bool = False,
    bins: int | None = None,
    range: Sequence[float] | None = None,
    x_range: Sequence[float] | None = None,
    y_range: Sequence[float] | None = None,
    where: str | None = None,
    value: str | None = None,
    by: str | None = None,
    by_partition: bool = False,
    slices: int | None = None,
    diff: bool = False,
    log: bool = False,
    title: str | None = None,
    labels: Sequence[str] | None = None,
    xlabel: str | None = None,
    ylabel: str | None = None,
    size: Sequence[float] | None = None,
    force: bool = False,
    jobs: int | None = None,
    scheduler: str | None = None,
    reporter: Reporter | None = None,
) -> Heatmap:
    """Count the rows in each cell of a grid over two expressions, by default the first two observation dimensions.

    `output` is a PNG, SVG or PDF, by default STEM.heatmap.png beside the first input, and `csv` is by default beside
    that. `range` is (low, high) for both axes, and `x_range` and `y_range` win over it; an axis without one spans its
    data, and text has a bin for each label. A list of paths, `by` (a field or an expression), `by_partition` and
    `slices` each give several panels on the same bins, and `diff` adds the second less the first of two. The rows are
    streamed twice, or once if the bins and both ranges are given, and once more for `by`.
    `jobs` or `scheduler` shares a dataset's shards among Dask workers. A CSV that is not as this function wrote it is
    replaced only with `force`. `title`, `labels` (one for each file), `xlabel` and `ylabel` replace the picture's own
    texts, and `size` is its width and height in inches. The result's `figure` can be edited and saved again.
    """
    reporter, sources = reporter or Reporter(), datasets_to_compare(source)
    both, own = _limits(range, "--range"), (_limits(x_range, "--x-range"), _limits(y_range, "--y-range"))
    options = _Options(x, y, pca, bins, both, own, where, value, by, by_partition, slices)
    _check(options)
    look = checked_look(len(sources), title, labels, xlabel, ylabel, size)
    if by is None:
        _check_panels(options, len(sources), diff=diff)
    picture = output_path(sources[0], output, ".heatmap.png")
    file_format = picture_format(picture)
    table = picture.parent / f"{picture.stem}.csv" if csv is None else Path(csv)
    with workers(jobs, scheduler, reporter), open_all(sources, reporter) as buffers:
        inputs = [file for buffer in buffers for file in buffer.shards]
        check_outputs(picture, table, inputs, force=force)
        compared = Comparison([buffer.path for buffer in buffers], buffers, reporter, by, where)
        _check_panels(options, len(compared.series), diff=diff)
        (across, *others), panels = _count_panels(compared, options, reporter)
        files = look.names(compared, buffers)
        typed = [own for own in (x, y, value) if own is not None]
        named = {text: shared_name(text, buffers) for text in typed}
    y, y_edges, y_labels = others[0] if others else (None, np.array(STRIP_EDGES), None)
    difference = difference_of(*panels) if diff else None
    drawn = Heatmap(
        picture,
        table,
        across.label,
        y,
        across.edges,
        y_edges,
        tuple(panels),
        value,
        where,
        difference,
        across.ticks,
        y_labels,
        by,
    )

    from replaycli.plots.figures import Picture, render
    from replaycli.plots.fonts import with_fonts
    from replaycli.plots.heatmap_drawing import draw_maps

    digest = digest_of(line.encode() for line in csv_lines(drawn))
    shown = replace(
        drawn,
        x=chosen(xlabel, named.get(drawn.x, drawn.x)),
        y=y and chosen(ylabel, named.get(y, y)),
        value=value and named[value],
        panels=tuple(replace(own, file=files[n * len(files) // len(panels)]) for n, own in enumerate(panels)),
    )
    texts = [shown.x, shown.y, shown.value, where, by, *files, *(panel.group for panel in panels), *look.texts]
    texts += [*(across.ticks or ()), *(y_labels or ())]
    draw = with_fonts(partial(draw_maps, heatmap=shown, log=log, look=look), filter(None, texts), reporter)
    drawing = render(draw, figure := Picture(look, reporter), reporter, file_format, digest)
    # Counting may have taken hours.
    check_outputs(picture, table, inputs, force=force)
    write_outputs(picture, drawing, table, csv_lines(drawn))
    return replace(drawn, figure=figure)


def _check(options: _Options) -> None:
    slices = options.slices
    if slices is not None and not (isinstance(slices, numbers.Integral) and 1 <= slices <= MOST_PANELS):
        raise UsageError(f"--slices must be a whole number from 1 to {MOST_PANELS}, not {slices!r}")
    if options.pca and (options.x is not None or options.y is not None):
        raise UsageError("--pca chooses both axes; leave out --x and --y, or --pca")


def _check_panels(options: _Options, series: int, *, diff: bool) -> None:
    """`series` is the number of files, or with `by`, of their groups."""
    panels = series * (2 if options.by_partition else 1) * (options.slices or 1)
    if diff and panels != 2:
        advice = "name two files, or one with --by-partition or --slices 2"
        if options.by is not None:
            advice = f"--by {options.by} makes {counted(series, 'group')}, and --where chooses among them"
        raise UsageError(f"--diff compares two maps, not {panels}: {advice}")
    if panels > (most := MOST_PANELS if options.by is None else max(MOST_PANELS, current_limits().groups)):
        advice = "to draw many files as one dataset, name their folder or quote the pattern"
        if options.by is not None:
            advice = f"choose groups with --where, or {how_to_raise('groups')}, and the maps with it"
        raise UsageError(f"that makes {panels} maps, and a picture holds {most}; {advice}")
    check_bins(options.bins, maps=panels + diff)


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


def _count_panels(compared: Comparison, options: _Options, reporter: Reporter) -> tuple[list[_Axis], list[Panel]]:
    """The axes (a strip has one), and the panels: by file, then group, then part, then slice."""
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
    return list(map(_Axis, axes[0].labels, edges, ticks)), panels


def _axes(buffers: Sequence[Buffer], options: _Options, reporter: Reporter) -> list[Axes]:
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


def _points(dataset: Dataset, axes: Axes, options: _Options, reporter: Reporter) -> Points:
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
    placed: list[tuple[Buffer, Points]], options: _Options, reporter: Reporter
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


def _ranges(axes: Axes, options: _Options) -> list[Limits]:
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
