"""A small copy of a heatmap in a terminal's own characters."""

import numpy as np
from rich.color import Color
from rich.console import Console
from rich.style import Style
from rich.text import Text

from replaycli.cli.text import printable
from replaycli.cli.views.tables import number
from replaycli.plots.heatmap import Heatmap
from replaycli.plots.map_drawing import cell_colours
from replaycli.schema import Array

# One character shows two cells: the upper in its own colour, the lower in its background's.
UPPER_HALF = "\N{UPPER HALF BLOCK}"
MOST_COLUMNS = 64
MOST_LINES = 25
LABEL_WIDTH = 10


def show_preview(console: Console, heatmap: Heatmap, *, log: bool) -> None:
    """Print the map, where the terminal has the colours and the characters for it."""
    if console.no_color or console.color_system not in ("256", "truecolor") or console.options.ascii_only:
        return
    columns = max(min(MOST_COLUMNS, console.width - LABEL_WIDTH - 1), 1)
    counts = _fitted(_fitted(heatmap.counts, columns).T, 4 if heatmap.y is None else 2 * MOST_LINES)
    colours = cell_colours(counts[::-1], log=log).tolist()
    # An odd last line is doubled, to fill its characters.
    pairs = list(zip(colours[::2], [*colours[1::2], colours[-1]], strict=False))
    labels = {}
    if heatmap.y is not None:
        console.print(" " * LABEL_WIDTH + printable(heatmap.y))
        labels = {0: number(heatmap.y_edges[-1]), len(pairs) - 1: number(heatmap.y_edges[0])}
    for place, (upper, lower) in enumerate(pairs):
        line = Text(f"{labels.get(place, '')} ".rjust(LABEL_WIDTH))
        for above, below in zip(upper, lower, strict=True):
            line.append(UPPER_HALF, Style(color=Color.from_rgb(*above), bgcolor=Color.from_rgb(*below)))
        console.print(line)
    low, high = number(heatmap.x_edges[0]), number(heatmap.x_edges[-1])
    middle = f" {printable(heatmap.x)} ".center(counts.shape[1] - len(low) - len(high))
    console.print(" " * LABEL_WIDTH + low + middle + high)


def _fitted(counts: Array, most: int) -> Array:
    """Repeat the lines of `counts`, or merge them, to come near `most`. A merged cell is its most visited part."""
    if len(counts) <= most:
        return np.repeat(counts, most // len(counts), axis=0)
    return np.maximum.reduceat(counts, np.arange(most) * len(counts) // most, axis=0)
