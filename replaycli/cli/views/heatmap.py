"""A small copy of a heatmap in a terminal's own characters."""

import math
import string
from collections.abc import Sequence

import numpy as np
from rich.color import Color
from rich.console import Console
from rich.style import Style
from rich.text import Text

from replaycli.cli.formatting import filled, number
from replaycli.display import padded, printable, short_labels, start_of, width_of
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
MOST_TICK_WIDTH = 24
# Up to this many labels get a line each.
MOST_TEXT_LINES = 50
# These stand under the map for labels that have no room there.
MARKS = string.ascii_letters + string.digits
GAP = "  "


def show_preview(console: Console, heatmap: Heatmap, *, log: bool) -> None:
    """Print the maps and their colour bars, where the terminal has the colours and the characters for it."""
    if console.no_color or console.color_system not in ("256", "truecolor") or console.options.ascii_only:
        return
    groups = colour_groups(heatmap, log=log)
    maps = [(title, cells, group) for group in groups for title, cells in group.maps]
    margin = max(LABEL_WIDTH, *(width_of(text) + 1 for text in _ticks(heatmap.y_labels or [""])))
    room = console.width - margin + len(GAP)
    least = max(LEAST_COLUMNS, len(heatmap.x_labels or ()))
    across = math.ceil(len(maps) / math.ceil(len(maps) / max(room // (least + len(GAP)), 1)))
    columns = max(min(MOST_COLUMNS, room // across - len(GAP)), 1)
    if heatmap.y is not None:
        console.print(" " * margin + printable(heatmap.y))
    for start in range(0, len(maps), across):
        key = _show_side_by_side(console, heatmap, maps[start : start + across], columns, margin, titled=len(maps) > 1)
    for line in filled(printable(heatmap.x), key, console.width - margin, len(GAP)) if key else ():
        console.print(" " * margin + line.rstrip())
    for group in groups:
        console.print(_colour_bar(group, margin))


def _show_side_by_side(
    console: Console,
    heatmap: Heatmap,
    maps: list[tuple[list[str], Array, ColourGroup]],
    columns: int,
    margin: int,
    *,
    titled: bool,
) -> list[str]:
    """Print some maps, and give the key to the marks under them, if there are any."""
    height = 4 if heatmap.y is None else min(2 * MOST_LINES, columns)
    if heatmap.y_labels:
        height = 2 * min(len(heatmap.y_labels), MOST_TEXT_LINES)
    # Numbers run up, and text is read from the top.
    order = slice(None, None, 1 if heatmap.y_labels else -1)
    pictures = [group.colours_of(_resized(_resized(cells, columns).T, height)[order]) for _, cells, group in maps]
    width, indent = pictures[0].shape[1], " " * margin
    for place in range(max(len(title) for title, _, _ in maps) if titled else 0):
        words = (printable("".join(title[place : place + 1])) for title, _, _ in maps)
        console.print(indent + GAP.join(padded(start_of(own, width), width) for own in words).rstrip())
    lines = list(zip(*map(_characters, pictures), strict=True))
    labels = _beside(heatmap, len(lines))
    for place, parts in enumerate(lines):
        console.print(Text(padded(f"{labels.get(place, '')} ", margin, left=False)) + Text(GAP).join(parts))
    below, key = _below(heatmap, width, len(maps))
    for line in below:
        console.print(indent + line.rstrip())
    return key


def _beside(heatmap: Heatmap, lines: int) -> dict[int, str]:
    """The ticks of y, by line."""
    if heatmap.y_labels is None:
        return {} if heatmap.y is None else {0: number(heatmap.y_edges[-1]), lines - 1: number(heatmap.y_edges[0])}
    ticks = _ticks(heatmap.y_labels)
    return dict(enumerate(ticks)) if len(ticks) == lines else {0: ticks[0], lines - 1: ticks[-1]}


def _below(heatmap: Heatmap, width: int, maps: int) -> tuple[list[str], list[str]]:
    """The ticks of x under some maps of this width, with its name, and the key to any marks among them."""
    name, ticks = printable(heatmap.x), _ticks(heatmap.x_labels or ())
    if not ticks or len(ticks) > min(width, len(MARKS)):
        low, high = (ticks[0], ticks[-1]) if ticks else map(number, heatmap.x_edges[[0, -1]])
        return [low + _centred(f" {name} ", width - width_of(low + high)) + high], []
    each = width // len(ticks)
    if max(map(width_of, ticks)) < each:
        return [GAP.join(["".join(_centred(text, each) for text in ticks)] * maps), _centred(name, width)], []
    marks = "".join(mark.center(each) for mark in MARKS[: len(ticks)])
    return [GAP.join([marks] * maps)], [f"({mark}) {text}" for mark, text in zip(MARKS, ticks, strict=False)]


def _ticks(labels: Sequence[str]) -> list[str]:
    return short_labels([printable(label) for label in labels], MOST_TICK_WIDTH)


def _centred(text: str, width: int) -> str:
    return text.center(width - width_of(text) + len(text))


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


def _colour_bar(group: ColourGroup, margin: int) -> Text:
    (bar,) = _characters(np.asarray(group.colours(np.linspace(0, 1, BAR_WIDTH), bytes=True))[None, :, :3])
    low, high = number(group.scale.vmin), number(group.scale.vmax)
    return Text(f"{low} ".rjust(margin)) + bar + f" {high}  {printable(group.label)}"


def _resized(cells: Array, most: int) -> Array:
    """Repeat the lines of `cells`, or merge them, to come near `most`. A merged cell is its part furthest from 0."""
    if len(cells) <= most:
        return np.repeat(cells, most // len(cells), axis=0)
    starts = np.arange(most) * len(cells) // most
    low, high = np.fmin.reduceat(cells, starts, axis=0), np.fmax.reduceat(cells, starts, axis=0)
    return np.where(abs(low) > abs(high), low, high)
