"""Draws histograms and the scatter of cost against return, with a colour for each file."""

import math
from collections.abc import Mapping, Sequence
from itertools import cycle, islice, product
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from replaycli.plots.figures import even_columns, label, panel_grid, whole_ticks
from replaycli.schema import Array

# Okabe and Ito's colours, which readers with any common colour blindness can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
LINES = ("-", "--", ":", "-.")
MARKERS = "os^Dv"
EPISODE_LABELS = {"total_reward": "episode return", "total_cost": "episode cost", "length": "episode length (steps)"}
# Above this, a vector file would be slow to open, so the points become an image within it.
MOST_VECTOR_POINTS = 2000


def draw_histograms(
    figure: Figure,
    histograms: Mapping[str, tuple[Array, Array]],
    keys: Sequence[tuple[str, str]],
    *,
    of_episodes: bool,
    log: bool,
) -> None:
    """A panel for each column. Heights are shares of a file's own values, so that files of any size compare."""
    count = len(histograms)
    columns = even_columns(count)
    width, height = (2.7, 2.3) if count <= 3 else (2.1, 1.6)
    figure.set_size_inches(columns * width + 0.4, math.ceil(count / columns) * height + 0.4)
    grid = panel_grid(figure, count, columns)
    shade = 0.5 / len(keys) if len(keys) <= 4 else 0
    styles: list[dict[str, Any]] = [
        {"edgecolor": colour, "facecolor": to_rgba(colour, shade), "linestyle": line}
        for line, colour in islice(cycle(product(LINES, COLOURS)), len(keys))
    ]
    for place, (axes, (name, (counts, edges))) in enumerate(zip(grid, histograms.items(), strict=True)):
        shares = 100 * counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
        # A log scale has no zero, so there the bars stand on half of the least height.
        floor = float(shares.min(where=shares > 0, initial=100)) / 2 if log else 0.0
        for own, style in zip(shares, styles, strict=True):
            if own.any():
                axes.stairs(np.maximum(own, floor), edges, baseline=floor, fill=True, linewidth=1, **style)
        if len(edges) == 2:
            # One bin would fill the panel, and look like an even spread.
            axes.set_xlim(edges[0] - 2 * np.ptp(edges), edges[1] + 2 * np.ptp(edges))
        axes.xaxis.set_major_locator(whole_ticks() if (edges % 1 == 0.5).all() else MaxNLocator(4, steps=[1, 2, 5, 10]))
        axes.spines[["top", "right"]].set_visible(False)
        axes.set_xlabel(label(EPISODE_LABELS[name] if of_episodes else name, width=28))
        if log:
            axes.set_yscale("log")
            axes.set_ylim(floor, max(1.5 * shares.max(), 12 * floor))
            axes.yaxis.set_major_formatter("{x:g}")
            axes.yaxis.set_minor_formatter("")
        if place % columns == 0:
            axes.set_ylabel("% of episodes" if of_episodes else "% of values")
    _add_key(figure, [Patch(linewidth=1, **style) for style in styles], _texts(keys))


def draw_outcomes(
    figure: Figure, points: Sequence[Array], keys: Sequence[tuple[str, str]], *, cost_limit: float | None
) -> None:
    """A point for each episode: its cost across and its return up."""
    figure.set_size_inches(5.0, 3.9 + 0.2 * len(keys))
    axes = figure.add_subplot()
    total, texts = sum(map(len, points)), _texts(keys)
    size, opacity = (18, 0.65) if total <= 500 else (8, 0.45) if total <= 5000 else (3, 0.3)
    handles: list[Artist] = []
    for own, colour, marker in zip(points, cycle(COLOURS), cycle(MARKERS)):
        dots = axes.scatter(own[:, 0], own[:, 1], s=size, color=colour, marker=marker, alpha=opacity, linewidths=0)
        dots.set_rasterized(total > MOST_VECTOR_POINTS)
        # Small files go on top, where large ones don't hide them.
        dots.set_zorder(2 - len(own) / (total + 1))
        handles.append(Line2D([], [], color=colour, marker=marker, markersize=5, linestyle=""))
    if cost_limit is not None:
        handles.append(axes.axvline(cost_limit, color="0.25", linestyle="--", linewidth=0.9))
        texts.append(f"cost limit {cost_limit:g}")
    if all((own[:, 0] % 1 == 0).all() for own in points):
        axes.xaxis.set_major_locator(whole_ticks())
    axes.set(xlabel=EPISODE_LABELS["total_cost"], ylabel=EPISODE_LABELS["total_reward"], axisbelow=True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="0.92", linewidth=0.6)
    _add_key(figure, handles, texts)


def _add_key(figure: Figure, handles: Sequence[Artist], texts: list[str]) -> None:
    """Above the panels, where it hides no data."""
    longest = max(len(line) for text in texts for line in text.splitlines())
    across = max(int(figure.get_figwidth() / (0.07 * longest + 0.5)), 1)
    figure.legend(handles, texts, loc="outside upper center", ncols=across, frameon=False, handlelength=1.4)


def _texts(keys: Sequence[tuple[str, str]]) -> list[str]:
    # matplotlib leaves out a key that starts with an underscore.
    return [(" " if name.startswith("_") else "") + label(f"{name} ({size})", width=64) for name, size in keys]
