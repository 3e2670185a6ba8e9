"""A small copy of a heatmap in a terminal's own characters."""

import math

import numpy as np
from rich.color import Color
from rich.console import Console
from rich.style import Style
from rich.text import Text

from replaycli.cli.formatting import number, printable
from replaycli.plots.heatmap_drawing import ColourGroup, colour_groups
from replaycli.plots.panels import Heatmap
from replaycli.schema import Array

# One character shows two cells: the upper in its own colour, the lower in its background's.
UPPER_HALF = "\N{UPPER HALF BLOCK}"
MOST_COLUMNS = 64
LEAST_COLUMNS = 16
MOST_LINES = 25
LABEL_WIDTH = 10
BAR_WIDTH = 16
MARGIN = " " * LABEL_WIDTH
GAP = "  "


def show_preview(console: Console, heatmap: Heatmap, *, log: bool) -> None:
    """Print the maps and their colour bars, where the terminal has the colours and the characters for it."""
    if console.no_color or console.color_system not in ("256", "truecolor") or console.options.ascii_only:
        return
    groups = colour_groups(heatmap, log=log)
    maps = [(title, cells, group) for group in groups for title, cells in group.maps]
    room = console.width - LABEL_WIDTH + len(GAP)
    across = math.ceil(len(maps) / math.ceil(len(maps) / max(room // (LEAST_COLUMNS + len(GAP)), 1)))
    columns = max(min(MOST_COLUMNS, room // across - len(GAP)), 1)
    if heatmap.y is not None:
        console.print(MARGIN + printable(heatmap.y))
    for start in range(0, len(maps), across):
        _show_side_by_side(console, heatmap, maps[start : start + across], columns, titled=len(maps) > 1)
    for group in groups:
        console.print(_colour_bar(group))


def _show_side_by_side(
    console: Console, heatmap: Heatmap, maps: list[tuple[list[str], Array, ColourGroup]], columns: int, *, titled: bool
) -> None:
    height = 4 if heatmap.y is None else min(2 * MOST_LINES, columns)
    pictures = [group.colours_of(_resized(_resized(cells, columns).T, height)[::-1]) for _, cells, group in maps]
    width = pictures[0].shape[1]
    for place in range(max(len(title) for title, _, _ in maps) if titled else 0):
        words = (printable("".join(title[place : place + 1])) for title, _, _ in maps)
        console.print(MARGIN + GAP.join(own[:width].ljust(width) for own in words).rstrip())
    lines = list(zip(*map(_characters, pictures), strict=True))
    labels = {} if heatmap.y is None else {0: number(heatmap.y_edges[-1]), len(lines) - 1: number(heatmap.y_edges[0])}
    for place, parts in enumerate(lines):
        console.print(Text(f"{labels.get(place, '')} ".rjust(LABEL_WIDTH)) + Text(GAP).join(parts))
    low, high = number(heatmap.x_edges[0]), number(heatmap.x_edges[-1])
    middle = f" {printable(heatmap.x)} ".center(width - len(low) - len(high))
    console.print(MARGIN + low + middle + high)


def _characters(colours: Array) -> list[Text]:
    cells = colours.tolist()
    # An odd last line is doubled, to fill its characters.
    return [
        Text.assemble(
            *(
                (UPPER_HALF, Style(color=Color.from_rgb(*above), bgcolor=Color.from_rgb(*below)))
                for above, below in zip(upper, lower, strict=True)
            )
        )
        for upper, lower in zip(cells[::2], [*cells[1::2], cells[-1]], strict=False)
    ]


def _colour_bar(group: ColourGroup) -> Text:
    (bar,) = _characters(np.asarray(group.colours(np.linspace(0, 1, BAR_WIDTH), bytes=True))[None, :, :3])
    low, high = number(group.scale.vmin), number(group.scale.vmax)
    return Text(f"{low} ".rjust(LABEL_WIDTH)) + bar + f" {high}  {printable(group.label)}"


def _resized(cells: Array, most: int) -> Array:
    """Repeat the lines of `cells`, or merge them, to come near `most`. A merged cell is its part furthest from 0."""
    if len(cells) <= most:
        return np.repeat(cells, most // len(cells), axis=0)
    starts = np.arange(most) * len(cells) // most
    low, high = np.fmin.reduceat(cells, starts, axis=0), np.fmax.reduceat(cells, starts, axis=0)
    return np.where(abs(low) > abs(high), low, high)
