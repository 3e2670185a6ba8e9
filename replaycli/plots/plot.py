"""`replaycli.plot`: distributions of episodes and fields, and cost against return, by file or group; or an episode."""

import math
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from replaycli.arguments import as_list, checked_number
from replaycli.card import normalized_return
from replaycli.episodes.table import TOTALS
from replaycli.errors import InputError, UsageError
from replaycli.expressions import Expression
from replaycli.expressions.spelling import expression_for
from replaycli.inputs.comparison import Comparison, datasets_to_compare, open_all, path_in_errors, series_names
from replaycli.inputs.outputs import output_path
from replaycli.plots.look import Drawn, checked_look
from replaycli.plots.outputs import LEAST_FPS, MOST_FPS, MOVIE_FORMATS, check_picture, picture_format
from replaycli.public import public
from replaycli.reporting import Reporter, counted, listed, operation
from replaycli.schema import Array, Field, members
from replaycli.stats.accumulators import ByColumn, Column, OverEpisodes, OverValues
from replaycli.stats.axes import dimension_labels, shared_field, shared_name, spelled_out
from replaycli.stats.histograms import LARGEST_LIMIT, FiniteExtent, Histogram, OutcomeSample, bin_edges, check_bins
from replaycli.stats.text import LabelBins, LabelCounts, shared_table
from replaycli.store.atomic import atomic_output
from replaycli.store.buffer import Buffer
from replaycli.store.derived import warn_of_fragments
from replaycli.store.paths import OneSource, PathLike, Sources

KINDS = ("returns", "cost-return", "fields", "episode")
USUAL_FIELDS = ("observations", "actions", "rewards", "costs")
EPISODE_BINS = 30
VALUE_BINS = 50
MOST_LABELS = 30
MOST_DIMENSIONS = 32
MOST_HISTOGRAMS = 72
MOST_POINTS = 20_000


@public
@dataclass(frozen=True)
class Plot(Drawn):
    """What was drawn, and where it was written. Each list, and each line of counts, is in the order of `files`."""

    picture: Path
    files: list[str]
    histograms: dict[str, tuple[Array, Array]] = field(default_factory=dict)
    """By column, such as `total_reward` or `obs[0]`: the counts, of shape (files, bins), and the bins' edges."""
    points: list[Array] = field(default_factory=list)
    """For `cost-return`: arrays of shape (episodes, 2), with each episode's cost and return."""
    labels: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """For each of `histograms` that is of text: the label of each bin. The bins are centred on 0, 1, 2 and so on.

    For each of `traces` that is of text: the label of each code.
    """
    groups: list[str] = field(default_factory=list)
    """With `by`: each series' value, as text. `files` then names a file once for each of its groups."""
    episode: int | None = None
    """For `episode`: its number, from 0."""
    steps: Array | None = None
    traces: dict[str, Array] = field(default_factory=dict)
    """For `episode`: each row's step, and by dimension the values that were drawn, with NaN where there is none."""


@operation
def plot(
    source: OneSource | Sequence[Sources],
    output: PathLike | None = None,
    *,
    kind: str = "returns",
    fields: Sequence[str] | None = None,
    by: str | None = None,
    bins: int | None = None,
    cost_limit: float | None = None,
    log: bool = False,
    episode: int | None = None,
    fps: float | None = None,
    title: str | None = None,
    labels: Sequence[str] | None = None,
    xlabel: str | None = None,
    ylabel: str | None = None,
    size: Sequence[float] | None = None,
    force: bool = False,
    reporter: Reporter | None = None,
) -> Plot:
    """Draw `returns`, `cost-return` or `fields` with a colour for each file, or for each value of `by` in each.

    `output` is a PNG, SVG or PDF, by default STEM.plot.png beside the first input. `fields` are names or expressions.
    Episodes are the complete ones only. `force` replaces a file of the default name that is no earlier picture.
    The kind `episode` draws the one of that number over time, with its cameras. Its `output` may also be a GIF or an
    MP4, which plays at `fps`. `title`, `labels` (one for each file), `xlabel` and `ylabel` replace the picture's own
    texts, and `size` is its width and height in inches. The result's `figure` can be edited and saved again.
    """
    reporter, sources = reporter or Reporter(), datasets_to_compare(source)
    _check(kind, fields, bins, cost_limit, log=log)
    picture = output_path(sources[0], output, ".plot.png")
    file_format = picture_format(picture, movies=kind == "episode")
    _check_episode(kind, episode, fps, file_format, is_one=len(sources) == 1 and by is None)
    look, fields = checked_look(len(sources), title, labels, xlabel, ylabel, size), as_list(fields, "--field")
    with open_all(sources, reporter) as buffers:
        check_picture(picture, [file for buffer in buffers for file in buffer.shards], force=force)
        compared = Comparison(sources, buffers, reporter, by)
        names = [series.dataset.name for series in compared.series]
        groups = [series.group.name for series in compared.series if series.group]
        shown = look.names(compared, buffers)
        if kind == "episode":
            from replaycli.plots.episode import write_episode

            story, figure = write_episode(buffers[0], episode or 0, fields, shown[0], picture, fps, look, reporter)
            traces = {trace.label: own for trace, own in zip(story.traces, story.values.values.T, strict=True)}
            tables = {trace.label: trace.labels for trace in story.traces if trace.labels is not None}
            steps, number = story.values.steps, story.episode.number
            return Plot(picture, names, labels=tables, episode=number, steps=steps, traces=traces, figure=figure)
        if kind == "cost-return":
            points, sizes = _outcomes(compared, reporter)
            drawn = Plot(picture, names, points=points, groups=groups)
        elif kind == "returns":
            histograms, sizes = episode_histograms(compared, bins, reporter)
            drawn = Plot(picture, names, histograms, groups=groups)
        else:
            histograms, tables, sizes = _field_histograms(compared, fields, bins, reporter)
            drawn = Plot(picture, names, histograms, labels=tables, groups=groups)
        named = {text: shared_name(text, buffers) for text in fields if text in drawn.histograms}
        scores = None if kind == "fields" else _reference_scores(compared.buffers, reporter)

    from replaycli.plots.figures import Picture, render
    from replaycli.plots.fonts import with_fonts
    from replaycli.plots.plot_drawing import EPISODE_LABELS, draw_histograms, draw_outcomes

    keys = list(zip(series_names(shown, groups or [None] * len(shown)), sizes, strict=True))
    heading = by and (f"by {by}" if len(set(shown)) > 1 else f"{shown[0]}, by {by}")
    shared: dict[str, Any] = {"keys": keys, "title": heading if title is None else None, "scores": scores, "look": look}
    if kind == "cost-return":
        draw = partial(draw_outcomes, points=drawn.points, cost_limit=cost_limit, **shared)
    else:
        draw = partial(
            draw_histograms,
            histograms=drawn.histograms,
            labels=drawn.labels,
            names=EPISODE_LABELS if kind == "returns" else named,
            of_episodes=kind == "returns",
            log=log,
            **shared,
        )
    texts = [*shown, *groups, by or "", *drawn.histograms, *named.values(), *look.texts]
    texts += [text for own in drawn.labels.values() for text in own]
    drawing = render(with_fonts(draw, texts, reporter), figure := Picture(look, reporter), reporter, file_format)
    with atomic_output(picture, force=True) as draft:
        draft.write_bytes(drawing)
    return replace(drawn, figure=figure)


def _check_episode(kind: str, episode: object, fps: object, file_format: str, *, is_one: bool) -> None:
    if episode is not None and kind != "episode":
        raise UsageError("--episode goes with --kind episode")
    if isinstance(episode, bool) or not isinstance(episode, numbers.Integral | None):
        raise UsageError(f"--episode takes a whole number, as `inspect --episodes` lists them, not {episode!r}")
    if kind == "episode" and not is_one:
        raise UsageError("--kind episode draws one episode of one file, without --by; --as-one joins several files")
    if fps is not None and file_format not in MOVIE_FORMATS:
        raise UsageError("--fps is for a movie: --kind episode with -o NAME.gif or -o NAME.mp4")
    if fps is not None and not LEAST_FPS <= checked_number(fps, "--fps") <= MOST_FPS:
        raise UsageError(f"--fps must be from {LEAST_FPS} to {MOST_FPS}, not {fps!r}")


def _check(kind: str, fields: Sequence[str] | None, bins: int | None, cost_limit: float | None, *, log: bool) -> None:
    if kind not in KINDS:
        raise UsageError(f"--kind must be one of {listed(KINDS)}, not {kind!r}")
    check_bins(bins)
    if fields and kind not in ("fields", "episode"):
        raise UsageError("--field goes with --kind fields or --kind episode")
    if cost_limit is not None and kind != "cost-return":
        raise UsageError("--cost-limit goes with --kind cost-return")
    if cost_limit is not None and not abs(cost_limit) <= LARGEST_LIMIT:
        raise UsageError(f"--cost-limit must be a finite number, not {cost_limit}")
    if kind in ("cost-return", "episode") and (bins is not None or log):
        raise UsageError("--bins and --log are for histograms: --kind returns or --kind fields")


def _reference_scores(buffers: Sequence[Buffer], reporter: Reporter) -> tuple[float, float] | None:
    """The returns that are 0 and 100 on the normalized scale, if all the files have the same."""
    cards = [buffer.card for buffer in buffers]
    scores = {
        None if normalized_return(own, 0) is None else (own["ref_min_score"], own["ref_max_score"]) for own in cards
    }
    if len(scores) > 1:
        reporter.note("there is no normalized scale, since the files don't all have the same reference scores")
        return None
    return scores.pop()


def _outcomes(compared: Comparison, reporter: Reporter) -> tuple[list[Array], list[str]]:
    """For each series, its (episodes, 2) costs and returns, and their number in words."""
    for buffer in compared.buffers:
        if missing := [name for name in TOTALS.values() if name not in buffer.fields]:
            raise InputError(
                f"{buffer.path} has no {' or '.join(missing)}, which cost-return needs; try --kind returns"
            )
    scans = compared.scan(lambda buffer: OverEpisodes(buffer.fields, OutcomeSample(MOST_POINTS), TOTALS))
    sizes, points = _episodes_found(compared, scans, reporter), []
    for place, (series, episodes) in enumerate(zip(compared.series, scans, strict=True)):
        outcomes = episodes.finish()
        points.append(np.column_stack([outcomes.table["total_cost"], outcomes.table["total_reward"]]))
        if outcomes.non_finite:
            reporter.warn(f"{series}: left out {counted(outcomes.non_finite, 'episode')} without finite totals")
        if len(points[-1]) < episodes.complete:
            sizes[place] = f"{len(points[-1]):,} of {sizes[place]}"
            reporter.note(f"{series}: drawing {sizes[place]}")
    return points, sizes


def episode_histograms(
    compared: Comparison, bins: int | None, reporter: Reporter
) -> tuple[dict[str, tuple[Array, Array]], list[str]]:
    """The counts and edges of the complete episodes' totals and lengths, and each series' number of them in words."""

    def scanned(inner: Any) -> list[OverEpisodes[Any]]:
        return compared.scan(lambda buffer: OverEpisodes(buffer.fields, inner, TOTALS))

    buffers = compared.buffers
    names = [total for total, name in TOTALS.items() if any(name in buffer.fields for buffer in buffers)] + ["length"]
    for buffer in buffers:
        if "rewards" not in buffer.fields:
            reporter.note(f"{buffer.path} has no rewards, and so no returns")
    scans = scanned(ByColumn({name: FiniteExtent() for name in names}))
    sizes = _episodes_found(compared, scans, reporter)
    return _histograms(compared, _merged(scans), scanned, bins, EPISODE_BINS, {}, reporter), sizes


def _episodes_found(compared: Comparison, scans: Sequence[OverEpisodes[Any]], reporter: Reporter) -> list[str]:
    """Each series' number of complete episodes, in words. Says what was left out."""
    for episodes in scans:
        episodes.finish()
    compared.note_cut_episodes()
    if not any(episodes.complete for episodes in scans):
        within = "" if compared.by is None else "any group of "
        raise InputError(
            f"no complete episode in {within}{listed(buffer.path for buffer in compared.buffers)}, only "
            f"{counted(sum(episodes.fragments for episodes in scans), 'fragment')}; --kind fields needs none"
        )
    for series, episodes in zip(compared.series, scans, strict=True):
        if not episodes.complete:
            reporter.warn(f"{series} has no complete episode to draw, and {counted(episodes.fragments, 'fragment')}")
        elif episodes.fragments:
            reporter.note(f"{series}: left out {counted(episodes.fragments, 'fragment')}")
    return [counted(episodes.complete, "episode") for episodes in scans]


def _field_histograms(
    compared: Comparison, wanted: Sequence[str] | None, bins: int | None, reporter: Reporter
) -> tuple[dict[str, tuple[Array, Array]], dict[str, tuple[str, ...]], list[str]]:
    """The histograms, the labels of those that are of text, and each series' number of rows in words."""

    def scanned(inner: Any) -> list[OverValues[Any]]:
        return compared.scan(lambda buffer: OverValues(buffer.fields, columns, inner))

    buffers = compared.buffers
    texts = _expressions(buffers, wanted, reporter)
    columns = list({own.label: own for text in texts for own in _columns(text, buffers, reporter)}.values())
    if len(columns) > MOST_HISTOGRAMS:
        reporter.note(f"drawing the first {MOST_HISTOGRAMS} of {len(columns):,} histograms; --field chooses others")
        del columns[MOST_HISTOGRAMS:]
    empty = ByColumn[Any](
        {own.label: FiniteExtent() if own.table is None else LabelCounts(own.table) for own in columns}
    )
    scans = scanned(empty)
    ranges, sizes = _merged(scans), [counted(own.rows, "row") for own in scans]
    text = {
        label: LabelBins(table, ranges[label], max(bins or 0, MOST_LABELS)).reported(label, reporter)
        for label, _, _, table in columns
        if table is not None and not ranges[label].is_empty
    }
    histograms = _histograms(compared, ranges, scanned, bins, VALUE_BINS, text, reporter)
    return histograms, {label: own.ticks for label, own in text.items()}, sizes


def _expressions(buffers: Sequence[Buffer], wanted: Sequence[str] | None, reporter: Reporter) -> list[str]:
    """What was asked for, with groups spelled out, or else the usual fields that all of the files have alike."""
    first = buffers[0]
    if wanted:
        return spelled_out(wanted, first)
    names = dict.fromkeys(name for own in buffers for root in USUAL_FIELDS for name in members(root, own.fields))
    shared = [name for name in names if len({_form(own.fields.get(name)) for own in buffers}) == 1]
    if not shared:
        raise InputError("the files share no observations, actions, rewards or costs of one shape; choose with --field")
    if len(shared) < len(names):
        reporter.note(
            f"left out what the files don't have alike: {listed(name for name in names if name not in shared)}"
        )
    return [expression_for(name, first.fields) for name in shared]


def _form(field: Field | None) -> object:
    return field and (field.shape, field.labels is None)


def _columns(text: str, buffers: Sequence[Buffer], reporter: Reporter) -> Iterator[Column]:
    """A column for each dimension of a vector, and one for all the values of an image."""
    expressions = []
    for buffer in buffers:
        with path_in_errors(buffer, buffers):
            expressions.append(Expression(text, buffer.fields))
        warn_of_fragments(buffer, expressions[-1], reporter)
    shapes = {own.field.shape for own in expressions}
    if len(shapes) > 1:
        raise InputError(
            f"{text} has unlike shapes in these files: {listed(sorted(shapes))}; pick a part with an index"
        )
    (shape,) = shapes
    expressions[0].reported(reporter)
    size, table = math.prod(shape), shared_table(expressions)
    if size > MOST_DIMENSIONS and len(shape) > 1:
        yield Column(f"{text}, all values", text, None, table)
        return
    if size > MOST_DIMENSIONS:
        more = f"{text}[{MOST_DIMENSIONS}:{min(2 * MOST_DIMENSIONS, size)}]"
        reporter.note(f"drawing the first {MOST_DIMENSIONS} of {size:,} dimensions of {text}; --field '{more}' goes on")
    shared = shared_field(text, [own.field for own in expressions], reporter)
    for place, name in islice(dimension_labels(expressions[0], shared), MOST_DIMENSIONS):
        yield Column(name, text, place, table)


def _merged(scans: Sequence[OverEpisodes[ByColumn[Any]] | OverValues[ByColumn[Any]]]) -> ByColumn[Any]:
    whole, *others = (own.finish() for own in scans)
    for other in others:
        whole.merge(other)
    return whole


def _histograms(
    compared: Comparison,
    ranges: ByColumn[Any],
    scanned: Callable[[ByColumn[Histogram]], Sequence[OverEpisodes[Any] | OverValues[Any]]],
    bins: int | None,
    default_bins: int,
    text: Mapping[str, LabelBins],
    reporter: Reporter,
) -> dict[str, tuple[Array, Array]]:
    """Count each column in a second pass, on bins that span its `ranges` in all of the series."""
    edges = {}
    for name, extent in ranges.items():
        if name in text:
            edges[name] = text[name].edges
        elif extent.is_empty or extent.is_too_wide:
            reporter.warn(f"left out {name}, which has no finite range")
        else:
            edges[name] = bin_edges(extent, bins, None, default=default_bins)
    if not edges:
        paths = listed(buffer.path for buffer in compared.buffers)
        raise InputError(f"nothing to draw in {paths}: there are no finite values")
    empty = ByColumn({name: Histogram(own, text.get(name)) for name, own in edges.items()})
    filled = [own.finish() for own in scanned(empty)]
    for series, own in zip(compared.series, filled, strict=True):
        if lost := [f"{column.non_finite:,} in {name}" for name, column in own.items() if column.non_finite]:
            reporter.warn(f"{series}: left out values that are not finite: {listed(lost)}")
    return {name: (np.concatenate([own[name].grid.counts for own in filled]), edges[name]) for name in edges}
