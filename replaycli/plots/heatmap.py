"""`replaycli.heatmap`: how often buffers visit each part of a plane, as a picture and a CSV."""

import math
import numbers
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from replaycli.errors import UsageError
from replaycli.inputs.comparison import Comparison, datasets_to_compare, open_all
from replaycli.inputs.outputs import output_path
from replaycli.limiting import current_limits, how_to_raise
from replaycli.parallel.workers import workers
from replaycli.plots.heatmap_counts import Limits, MapOptions, count_maps
from replaycli.plots.heatmap_csv import check_outputs, csv_lines, digest_of, write_outputs
from replaycli.plots.look import checked_look, chosen
from replaycli.plots.outputs import picture_format
from replaycli.plots.panels import Heatmap, difference_of
from replaycli.reporting import Reporter, counted, operation
from replaycli.stats.axes import shared_name
from replaycli.stats.histograms import LARGEST_LIMIT, check_bins
from replaycli.store.paths import OneSource, PathLike, Sources

MOST_PANELS = 36
STRIP_EDGES = (0.0, 1.0)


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
    options = MapOptions(x, y, pca, bins, both, own, where, value, by, by_partition, slices)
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
        (across, *others), panels, _ = count_maps(compared, options, reporter)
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


def _check(options: MapOptions) -> None:
    slices = options.slices
    if slices is not None and not (isinstance(slices, numbers.Integral) and 1 <= slices <= MOST_PANELS):
        raise UsageError(f"--slices must be a whole number from 1 to {MOST_PANELS}, not {slices!r}")
    if options.pca and (options.x is not None or options.y is not None):
        raise UsageError("--pca chooses both axes; leave out --x and --y, or --pca")


def _check_panels(options: MapOptions, series: int, *, diff: bool) -> None:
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
