"""`replaycli.heatmap`: how often buffers visit each part of a plane, as a picture and a CSV."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from replaycli.errors import UsageError
from replaycli.operations.comparing import open_all, paths_in
from replaycli.operations.files import output_path
from replaycli.plots.map_counting import Limits, MapOptions, count_panels
from replaycli.plots.maps import Heatmap, csv_lines, difference_of
from replaycli.plots.outputs import check_bins, check_count, check_outputs, picture_format, write_outputs
from replaycli.plots.ownership import mark_of
from replaycli.reporting import Reporter
from replaycli.sharing.running import workers
from replaycli.stats.grid import LARGEST_LIMIT
from replaycli.store.opening import PathLike, Sources

MOST_PANELS = 36
STRIP_EDGES = (0.0, 1.0)


def heatmap(
    source: PathLike | Sequence[Sources],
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
    by_partition: bool = False,
    slices: int | None = None,
    diff: bool = False,
    log: bool = False,
    force: bool = False,
    jobs: int | None = None,
    scheduler: str | None = None,
    reporter: Reporter | None = None,
) -> Heatmap:
    """Count the rows in each cell of a grid over two expressions, by default the first two observation dimensions.

    `output` is a PNG, SVG or PDF, by default STEM.heatmap.png beside the first input, and `csv` is by default beside
    that. `range` is (low, high) for both axes, and `x_range` and `y_range` win over it; an axis without one spans its
    data. A list of paths, `by_partition` and `slices` each give several panels on the same bins, and `diff` adds the
    second less the first of two. The rows are streamed twice, or once if the bins and both ranges are given.
    `jobs` or `scheduler` shares a dataset's shards among Dask workers. A CSV that is not as this function wrote it is
    replaced only with `force`.
    """
    reporter, sources = reporter or Reporter(), paths_in(source)
    both = _limits(range, "--range")
    limits = _limits(x_range, "--x-range") or both, _limits(y_range, "--y-range") or both
    options = MapOptions(x, y, pca, bins, limits, where, value, by_partition, slices)
    _check(options, len(sources), diff=diff)
    picture = output_path(sources[0], output, ".heatmap.png")
    file_format = picture_format(picture)
    table = picture.parent / f"{picture.stem}.csv" if csv is None else Path(csv)
    with workers(jobs, scheduler, reporter), open_all(sources, reporter) as buffers:
        inputs = [file for buffer in buffers for file in buffer.shards]
        check_outputs(picture, table, inputs, force=force)
        labels, edges, panels = count_panels(buffers, options, reporter)
    y, y_edges = (labels[1], edges[1]) if len(labels) > 1 else (None, np.array(STRIP_EDGES))
    difference = difference_of(*panels) if diff else None
    drawn = Heatmap(picture, table, labels[0], y, edges[0], y_edges, tuple(panels), value, where, difference)

    from replaycli.plots.figures import render
    from replaycli.plots.map_drawing import draw_maps

    mark = mark_of(line.encode() for line in csv_lines(drawn))
    drawing = render(partial(draw_maps, heatmap=drawn, log=log), file_format, mark)
    # Counting may have taken hours.
    check_outputs(picture, table, inputs, force=force)
    write_outputs(picture, drawing, table, csv_lines(drawn))
    return drawn


def _check(options: MapOptions, files: int, *, diff: bool) -> None:
    check_count(options.slices, "--slices", MOST_PANELS)
    if options.pca and (options.x is not None or options.y is not None):
        raise UsageError("--pca chooses both axes; leave out --x and --y, or --pca")
    panels = files * (2 if options.by_partition else 1) * (options.slices or 1)
    if diff and panels != 2:
        raise UsageError(
            f"--diff compares two maps, not {panels}: name two files, or one with --by-partition or --slices 2"
        )
    if panels > MOST_PANELS:
        raise UsageError(
            f"that makes {panels} maps, and a picture holds {MOST_PANELS}; "
            "to draw many files as one dataset, name their folder or quote the pattern"
        )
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
