"""Draws histograms and the scatter of cost against return, with a colour for each file or group."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import cycle, islice, product
from typing import Any, TypeAlias

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure, FigureBase
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from replaycli.display import short_labels, width_of
from replaycli.plots.figures import (
    COLUMN_INCHES,
    LINE_INCHES,
    MOST_INCHES,
    UNWRAPPED,
    WholeTicks,
    add_headings,
    add_key,
    best_columns,
    even_columns,
    inches_of,
    label,
    panel_grid,
    text_ticks,
    tick_columns,
)
from replaycli.plots.look import Look, Size, chosen
from replaycli.plots.style import colours, ink, text_scale
from replaycli.schema import Array

LINES = ("-", "--", ":", "-.")
MARKERS = "os^Dv"
EPISODE_LABELS = {"total_reward": "episode return", "total_cost": "episode cost", "length": "episode length (steps)"}
# Above this, a vector file would be slow to open, so the points become an image within it.
MOST_VECTOR_POINTS = 2000
NORMALIZED_LABEL = "normalized return"
BARS_INCHES = 3.0
KEY_COLUMNS = 96
KEY_LINE_INCHES = 0.19

Scores: TypeAlias = tuple[float, float] | None
"""The returns that are 0 and 100 on the normalized scale."""


def draw_histograms(
    figure: Figure,
    histograms: Mapping[str, tuple[Array, Array]],
    labels: Mapping[str, Sequence[str]],
    keys: Sequence[tuple[str, str]],
    *,
    title: str | None,
    names: Mapping[str, str],
    of_episodes: bool,
    log: bool,
    scores: Scores,
    look: Look,
    room: Size | None = None,
) -> None:
    """A panel for each column, with those of text below. Sizes are shares of a file's own values, so files compare."""
    shade = 0.5 / len(keys) if len(keys) <= 4 else 0
    styles: list[dict[str, Any]] = [
        {"edgecolor": colour, "facecolor": to_rgba(colour, shade), "linestyle": line}
        for line, colour in islice(cycle(product(LINES, colours())), len(keys))
    ]
    shares = {name: 100 * own / np.maximum(own.sum(axis=1, keepdims=True), 1) for name, (own, _) in histograms.items()}
    numeric = [name for name in histograms if name not in labels]
    if room:
        columns = best_columns(len(histograms), (room[0], room[1] - 0.3 - 0.1 * len(keys)), 0.7, (0.35, 0.5))
        # Bars have lines of their own, where their labels have room.
        across = min(len(labels), math.ceil(columns / 2)) or 1
        columns = min(columns, len(numeric)) or 1
        ticks = {name: text_ticks(own, columns=tick_columns(1.3 * room[0] / across)) for name, own in labels.items()}
        top, bottom = _halves(figure, math.ceil(len(numeric) / columns), math.ceil(len(labels) / across))
        grid, text_grid = panel_grid(top, len(numeric), columns), panel_grid(bottom, len(labels), across)
    else:
        lines = math.ceil(len(labels) / max(_text_columns(len(labels)), 1))
        ticks = {name: text_ticks(own, lines) for name, own in labels.items()}
        grid, text_grid, columns = _lay_out(
            figure, len(numeric), [[*own.values()] for own in ticks.values()], len(keys)
        )
    share, is_alone = "% of episodes" if of_episodes else "% of values", len(histograms) == 1
    # Among several panels, each keeps its name, and a given one is for them all.
    xlabel, below = (look.xlabel, None) if is_alone else (None, look.xlabel)
    shares_ylabel = bool(room and len(grid) > columns and not text_grid)
    heights = label(chosen(look.ylabel, share), width=UNWRAPPED if room else 28)
    for place, (axes, name) in enumerate(zip(grid, numeric, strict=True)):
        _draw_steps(axes, shares[name], histograms[name][1], styles, log=log)
        axes.set_xlabel(label(chosen(xlabel, names.get(name, name)), width=UNWRAPPED if room else 28))
        if place % columns == 0 and not shares_ylabel:
            axes.set_ylabel(heights)
        if scores and name == "total_reward":
            axes.secondary_xaxis("top", _normalized_scale(*scores), xlabel=NORMALIZED_LABEL)
    for axes, (name, texts) in zip(text_grid, ticks.items(), strict=True):
        _draw_bars(axes, shares[name], texts, styles, log=log)
        axes.set(
            title=label(names.get(name, name), width=UNWRAPPED if room else 36), xlabel=label(chosen(xlabel, share))
        )
    beside = heights if shares_ylabel or (look.ylabel and not grid) else None
    for axes in (*grid, *text_grid):
        axes.spines[["top", "right"]].set_visible(False)
    _add_key(figure, [Patch(linewidth=1, **style) for style in styles], _texts(keys, room), title, room)
    _add_headings(figure, look, room, below and label(below, width=UNWRAPPED), beside)


def _lay_out(figure: Figure, count: int, ticks: list[list[str]], files: int) -> tuple[list[Axes], list[Axes], int]:
    """Size the figure, and give axes for `count` histograms, axes for the text, and the histograms' columns."""
    columns = even_columns(max(count, 1))
    width, height = (2.7, 2.3) if count <= 3 else (2.1, 1.6)
    if count == 1 and files > len(colours()):
        # So that the key, which is as wide as the figure, is not many times as high.
        width *= 2
    width, height = columns * width + 0.4, math.ceil(count / columns) * height
    if not ticks:
        figure.set_size_inches(width, height + 0.4)
        return panel_grid(figure, count, columns), [], columns
    across = _text_columns(len(ticks))
    # A label's bars lie one under another, a bar for each file.
    line = max(LINE_INCHES, 0.08 * files + 0.06)
    heights = [line * max(2, *map(len, ticks[start : start + across])) for start in range(0, len(ticks), across)]
    below = min(sum(heights), MOST_INCHES) + 0.8 * len(heights)
    width = max(width, across * (BARS_INCHES + max(map(inches_of, ticks))))
    figure.set_size_inches(width, height + below + 0.4)
    figure.set_layout_engine("constrained")
    top, bottom = _halves(figure, height, below)
    return panel_grid(top, count, columns), panel_grid(bottom, len(ticks), across, heights), columns


def _halves(figure: Figure, above: float, below: float) -> tuple[FigureBase, FigureBase]:
    """Parts with heights in this proportion, each with its own margins. If one is empty, both are the figure."""
    if not (above and below):
        return figure, figure
    places = figure.add_gridspec(2, height_ratios=[above, below])
    return figure.add_subfigure(places[0], facecolor="none"), figure.add_subfigure(places[1], facecolor="none")


def _text_columns(panels: int) -> int:
    return min(panels, 2 if panels <= 6 else 4)


def _floor(shares: Array, *, log: bool) -> float:
    """A log scale has no zero, so there the bars stand on half of the least height."""
    return float(shares.min(where=shares > 0, initial=100)) / 2 if log else 0.0


def _draw_steps(axes: Axes, shares: Array, edges: Array, styles: list[dict[str, Any]], *, log: bool) -> None:
    floor = _floor(shares, log=log)
    for own, style in zip(shares, styles, strict=True):
        if own.any():
            axes.stairs(np.maximum(own, floor), edges, baseline=floor, fill=True, linewidth=1, **style)
    if len(edges) == 2:
        # One bin would fill the panel, and look like an even spread.
        axes.set_xlim(edges[0] - 2 * np.ptp(edges), edges[1] + 2 * np.ptp(edges))
    axes.xaxis.set_major_locator(WholeTicks() if (edges % 1 == 0.5).all() else MaxNLocator(4, steps=[1, 2, 5, 10]))
    if log:
        axes.set(yscale="log", ylim=(floor, max(1.5 * shares.max(), 12 * floor)))
        _plain_numbers(axes.yaxis)


def _draw_bars(axes: Axes, shares: Array, ticks: dict[int, str], styles: list[dict[str, Any]], *, log: bool) -> None:
    """Bars that lie on their sides, so that long labels can be read."""
    floor, thickness = _floor(shares, log=log), 0.8 / len(shares)
    for place, (own, style) in enumerate(zip(shares, styles, strict=True)):
        (seen,) = own.nonzero()
        axes.barh(
            seen - 0.4 + place * thickness, own[seen] - floor, thickness, floor, align="edge", linewidth=1, **style
        )
    axes.set_yticks(list(ticks), list(ticks.values()))
    axes.set_ylim(shares.shape[1] - 0.4, -0.6)
    if log:
        axes.set(xscale="log", xlim=(floor, max(1.5 * shares.max(), 12 * floor)))
        _plain_numbers(axes.xaxis)


def _plain_numbers(axis: Axis) -> None:
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter("")


def _normalized_scale(low: float, high: float) -> tuple[Callable[[Any], Any], Callable[[Any], Any]]:
    """From returns to the normalized scale, and back."""
    return lambda total: 100 * (total - low) / (high - low), lambda score: low + score * (high - low) / 100


def draw_outcomes(
    figure: Figure,
    points: Sequence[Array],
    keys: Sequence[tuple[str, str]],
    *,
    title: str | None,
    cost_limit: float | None,
    scores: Scores,
    look: Look,
    room: Size | None = None,
) -> None:
    """A point for each episode: its cost across and its return up."""
    if not room:
        figure.set_size_inches(5.0, 4.1)
    axes = figure.add_subplot()
    total, texts = sum(map(len, points)), _texts(keys, room)
    size, opacity = (18.0, 0.65) if total <= 500 else (8, 0.45) if total <= 5000 else (3, 0.3)
    size *= min(text_scale(), 1) ** 2
    handles: list[Artist] = []
    for own, colour, marker in zip(points, cycle(colours()), cycle(MARKERS)):
        dots = axes.scatter(own[:, 0], own[:, 1], s=size, color=colour, marker=marker, alpha=opacity, linewidths=0)
        dots.set_rasterized(total > MOST_VECTOR_POINTS)
        # Small files go on top, where large ones don't hide them.
        dots.set_zorder(2 - len(own) / (total + 1))
        handles.append(Line2D([], [], color=colour, marker=marker, markersize=5, linestyle=""))
    if cost_limit is not None:
        handles.append(axes.axvline(cost_limit, color=ink(0.75), linestyle="--", linewidth=0.9))
        texts.append(f"cost limit {cost_limit:g}")
    if all((own[:, 0] % 1 == 0).all() for own in points):
        axes.xaxis.set_major_locator(WholeTicks())
    x, y = chosen(look.xlabel, EPISODE_LABELS["total_cost"]), chosen(look.ylabel, EPISODE_LABELS["total_reward"])
    axes.set(xlabel=label(x, width=UNWRAPPED if room else 56), ylabel=label(y, width=UNWRAPPED if room else 44))
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)
    if scores:
        axes.secondary_yaxis("right", _normalized_scale(*scores), ylabel=NORMALIZED_LABEL)
    axes.grid(color=ink(0.08), linewidth=0.6)
    _add_key(figure, handles, texts, title, room)
    _add_headings(figure, look, room)


def _add_headings(figure: Figure, look: Look, room: Size | None, *labels: str | None) -> None:
    width = UNWRAPPED if room else round(figure.get_figwidth() / COLUMN_INCHES)
    add_headings(figure, look.title and label(look.title, width=width), *labels)


def _add_key(figure: Figure, handles: Sequence[Artist], texts: list[str], title: str | None, room: Size | None) -> None:
    """Above the panels, where it hides no data. The figure has room for one line of it, and grows for the rest."""
    if room:
        add_key(figure, handles, texts, room)
        figure.legends[0].set_title(label(title or "", width=UNWRAPPED))
        return
    longest = max(width_of(line) for text in texts for line in text.splitlines())
    across = max(int(figure.get_figwidth() / (0.07 * longest + 0.5)), 1)
    key = figure.legend(handles, texts, loc="outside upper center", ncols=across, frameon=False, handlelength=1.4)
    if title:
        key.set_title(label(title))
    lines = math.ceil(len(texts) / across) * max(text.count("\n") + 1 for text in texts) + bool(title)
    figure.set_figheight(figure.get_figheight() + KEY_LINE_INCHES * (lines - 1))


def _texts(keys: Sequence[tuple[str, str]], room: Size | None) -> list[str]:
    names = zip(short_labels([name for name, _ in keys], KEY_COLUMNS), keys, strict=True)
    # matplotlib leaves out a key that starts with an underscore.
    return [
        " " * name.startswith("_") + label(f"{name} ({size})" if given else size, width=UNWRAPPED if room else 64)
        for name, (given, size) in names
    ]
