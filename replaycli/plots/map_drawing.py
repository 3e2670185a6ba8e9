"""Draws a grid of counts: x across, y up, and a colour for each cell that was visited."""

from __future__ import annotations

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import QuadMesh
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter, StrMethodFormatter

from replaycli.plots.figures import label
from replaycli.schema import Array
from replaycli.stats.grid import Grid

# Light and without hue, where the rarest cells are dark purple.
UNVISITED = "#eeeeee"
COLOURS = matplotlib.colormaps["viridis"].with_extremes(bad=UNVISITED)
MAP_INCHES = (5.6, 4.8)
STRIP_INCHES = (5.6, 2.6)


def draw_map(figure: Figure, grid: Grid, *, x: str, y: str | None, title: list[str], log: bool) -> None:
    """Fill the figure with one map, its colour bar and its key. Without a `y`, the map is a strip."""
    figure.set_size_inches(STRIP_INCHES if y is None else MAP_INCHES)
    axes = figure.add_subplot()
    mesh = _draw_cells(axes, grid, _colour_scale(grid.counts, log=log))
    axes.set_title("\n".join(map(label, title)))
    axes.set_xlabel(label(x))
    if y is None:
        axes.set_yticks([])
    else:
        axes.set_ylabel(label(y, width=44))
        # Axes of a like span are probably a position, whose shapes should not be stretched.
        if 0.5 <= np.ptp(grid.x_edges) / np.ptp(grid.y_edges) <= 2:
            axes.set_aspect("equal")
    _add_colour_bar(figure, axes, mesh, log=log)
    if not grid.counts.all():
        key = Patch(facecolor=UNVISITED, edgecolor="black", linewidth=0.6, label="not visited")
        figure.legend(handles=[key], loc="outside lower right", frameon=False, handlelength=1, borderpad=0)


def cell_colours(counts: Array, *, log: bool) -> Array:
    """The colours that a picture would give these counts, as bytes of red, green and blue along a new last axis."""
    shades = _colour_scale(counts, log=log)(np.ma.masked_equal(counts, 0))
    return np.asarray(COLOURS(shades, bytes=True))[..., :3]


def _colour_scale(counts: Array, *, log: bool) -> Normalize:
    return (LogNorm if log else Normalize)(1, max(int(counts.max()), 2))


def _draw_cells(axes: Axes, grid: Grid, scale: Normalize) -> QuadMesh:
    for axis, edges in ((axes.xaxis, grid.x_edges), (axes.yaxis, grid.y_edges)):
        if (edges % 1 == 0.5).all():
            axis.set_major_locator(_whole_ticks())
    cells = np.ma.masked_equal(grid.counts.T, 0)
    # As shapes, cells would show hairlines between them in most PDF viewers.
    return axes.pcolormesh(grid.x_edges, grid.y_edges, cells, cmap=COLOURS, norm=scale, rasterized=True)


def _add_colour_bar(figure: Figure, axes: Axes, mesh: QuadMesh, *, log: bool) -> None:
    ticks = LogLocator(subs=(1, 2, 5) if mesh.get_clim()[1] < 1000 else (1,)) if log else _whole_ticks()
    bar = figure.colorbar(mesh, ax=axes, label="rows in the cell", ticks=ticks, format=StrMethodFormatter("{x:,.0f}"))
    bar.ax.yaxis.set_minor_formatter(NullFormatter())


def _whole_ticks() -> MaxNLocator:
    return MaxNLocator("auto", integer=True, min_n_ticks=1, steps=[1, 2, 5, 10])
