"""Draws a heatmap's panels: x across, y up, and a colour for each cell that was visited."""

from __future__ import annotations

import math

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LogNorm, SymLogNorm
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from replaycli.plots.figures import even_columns, label, panel_grid, whole_ticks
from replaycli.plots.panels import ColourGroup, Heatmap, colour_groups, shared_title, unvisited_colour
from replaycli.schema import Array

# The width of a map that stands alone, and of one among several.
ALONE_INCHES = 4.2
PANEL_INCHES = 2.5
STRIP_ASPECT = 0.3
CHARACTERS_PER_INCH = 13


def draw_maps(figure: Figure, heatmap: Heatmap, *, log: bool) -> None:
    """Fill the figure with the maps, their colour bars and the key."""
    groups = colour_groups(heatmap, log=log)
    count = sum(len(group.maps) for group in groups)
    columns = count if heatmap.difference is not None else _columns(heatmap)
    rows, inches, aspect = math.ceil(count / columns), ALONE_INCHES if count == 1 else PANEL_INCHES, _aspect(heatmap)
    shared, width = shared_title(heatmap), round(inches * CHARACTERS_PER_INCH)
    if count == 1:
        # The file is cropped to what is drawn, so one map needs no layout, which would take as long as the drawing.
        figure.set_layout_engine("none")
        figure.set_size_inches(inches, inches * aspect)
        grid = [figure.add_axes((0, 0, 1, 1))]
    else:
        title_lines = max(len(title) for group in groups for title, _ in group.maps)
        # The height sets the maps' size. Spare width is cropped, where spare height would part them from the heading.
        figure.set_size_inches(
            columns * (inches + 0.6) + 2 * len(groups),
            rows * (inches * aspect + 0.17 * title_lines + 0.2) + 0.45 + 0.25 * bool(shared),
        )
        figure.set_layout_engine("compressed", w_pad=0.09, wspace=0)
        grid = panel_grid(figure, count, columns)
    if shared and count > 1:
        figure.suptitle(label(shared, width=width * columns))
    free = iter(grid)
    for group in groups:
        own = [next(free) for _ in group.maps]
        for axes, (title, cells) in zip(own, group.maps, strict=True):
            _draw_cells(axes, heatmap, group, cells)
            axes.set_box_aspect(aspect)
            lines = [shared, *title] if count == 1 else title
            axes.set_title("\n".join(label(line, width=width) for line in lines))
        neighbour = own[-1] if rows == 1 else own[count // columns * columns - 1]
        bar = _add_colour_bar(figure, neighbour, group, width=inches, height=inches * aspect)
    for place, axes in enumerate(grid):
        lowest, leftmost = place + columns >= count, place % columns == 0
        axes.tick_params(labelbottom=lowest, labelleft=leftmost)
        if lowest:
            axes.set_xlabel(label(heatmap.x, width=width))
        if leftmost and heatmap.y is not None:
            axes.set_ylabel(label(heatmap.y, width=round(width * aspect)))
    if not all(panel.counts.all() for panel in heatmap.panels):
        key = Patch(facecolor=unvisited_colour(heatmap), edgecolor="black", linewidth=0.6, label="not visited")
        bar.legend(
            handles=[key],
            loc="upper left",
            bbox_to_anchor=(0, -0.24 / (inches * aspect)),
            frameon=False,
            borderpad=0,
            borderaxespad=0,
            handlelength=1.1,
        )


def _columns(heatmap: Heatmap) -> int:
    """A line of maps for each file or part where they are cut further, and otherwise even lines."""
    panels = heatmap.panels
    across = len({panel.slice for panel in panels})
    if across == 1:
        across = 1 if panels[0].part is None else 2
    return across if 1 < across < len(panels) else even_columns(len(panels))


def _aspect(heatmap: Heatmap) -> float:
    """A map's height over its width. Axes of a like span are probably a position, which should not be stretched."""
    if heatmap.y is None:
        return STRIP_ASPECT
    spans = float(np.ptp(heatmap.y_edges)) / float(np.ptp(heatmap.x_edges))
    return spans if 0.5 <= spans <= 1.5 else 0.9


def _draw_cells(axes: Axes, heatmap: Heatmap, shading: ColourGroup, cells: Array) -> None:
    for axis, edges in ((axes.xaxis, heatmap.x_edges), (axes.yaxis, heatmap.y_edges)):
        if (edges % 1 == 0.5).all():
            axis.set_major_locator(whole_ticks())
    if heatmap.y is None:
        axes.set_yticks([])
    # As shapes, cells would show hairlines between them in most PDF viewers.
    shown = np.ma.masked_invalid(cells.T)
    axes.pcolormesh(heatmap.x_edges, heatmap.y_edges, shown, cmap=shading.colours, norm=shading.scale, rasterized=True)


def _add_colour_bar(figure: Figure, neighbour: Axes, shading: ColourGroup, *, width: float, height: float) -> Axes:
    """A bar as high as the map that it stands beside, whose size is given in inches."""
    bar = figure.colorbar(
        ScalarMappable(shading.scale, shading.colours),
        cax=neighbour.inset_axes((1 + 0.14 / width, 0, 0.14 / width, 1)),
        label=label(shading.label, width=max(round(height * CHARACTERS_PER_INCH), 14)),
    )
    low, high = bar.ax.get_ylim()
    if isinstance(shading.scale, LogNorm):
        if high / low > 5 or shading.whole:
            bar.locator = LogLocator(subs=(1, 2, 5) if high / low < 1000 else (1,))
            bar.ax.yaxis.set_minor_formatter(NullFormatter())
        bar.formatter = StrMethodFormatter("{x:g}")
    elif isinstance(shading.scale, SymLogNorm):
        bar.formatter = StrMethodFormatter("{x:g}")
    elif shading.whole:
        bar.locator = whole_ticks()
    if shading.whole:
        bar.formatter = StrMethodFormatter("{x:,.0f}")
    return bar.ax
