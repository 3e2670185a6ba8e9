"""Draws a heatmap's panels: x across, y up, and a colour for each visited cell. The preview shares the colours."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib import colormaps, rcParams
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Colormap, LogNorm, Normalize, SymLogNorm, to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from replaycli.display import short_labels
from replaycli.plots.figures import (
    COLUMN_INCHES,
    LINE_INCHES,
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
from replaycli.plots.look import PLAIN, Look, Size, chosen
from replaycli.plots.panels import Heatmap, Panel, has_several_files
from replaycli.plots.style import colour_map, ink
from replaycli.reporting import counted
from replaycli.schema import Array

# The width of a map that stands alone, and of one among several.
ALONE_INCHES = 4.2
PANEL_INCHES = 2.5
STRIP_ASPECT = 0.3
CHARACTERS_PER_INCH = 13
GROUP_COLUMNS, LEAST_LEVEL_COLUMNS = 56, 7
# Light and without hue, where the rarest cells are dark purple.
UNVISITED = "#eeeeee"
# The middle of the diverging map is itself grey.
UNVISITED_BESIDE_DIFFERENCE = "#ffffff"
# For colour maps that have those.
OTHER_UNVISITED = ("#999999", "#f3e2b3", "#b3d4f3")
NOT_VISITED = "not visited"


def draw_maps(figure: Figure, heatmap: Heatmap, *, log: bool, look: Look = PLAIN, room: Size | None = None) -> None:
    """Fill the figure with the maps, their colour bars and the key."""
    groups = colour_groups(heatmap, log=log, counts_rows=look.title is None or len(heatmap.panels) > 1)
    shared = chosen(look.title, _shared_title(heatmap))
    if room:
        _draw_in_room(figure, heatmap, groups, shared, look, room)
    else:
        _draw_freely(figure, heatmap, groups, shared, look)


def _draw_in_room(
    figure: Figure, heatmap: Heatmap, groups: list[ColourGroup], title: str, look: Look, room: Size
) -> None:
    """The maps share the axes' names, and their colour bars take room from them."""
    count, aspect = sum(len(group.maps) for group in groups), _aspect(heatmap)
    columns = _columns(heatmap) or best_columns(count, (room[0] - 1.2, room[1] - 0.8), aspect, (0.15, 0.45))
    bars: dict[str, Any] = {
        "pad": 0.03,
        "fraction": 0.06,
        "panchor": False,
        "aspect": 12 + 4 * math.ceil(count / columns),
    }
    if heatmap.difference is not None:
        columns, bars = count, {"location": "bottom", "pad": 0.03, "fraction": 0.08}
    # This brings the bar to the maps' height. In several lines it would narrow the titles, which then take the room.
    if columns == count and _is_position(heatmap):
        figure.set_layout_engine("compressed")
    grid = panel_grid(figure, count, columns)
    up = text_ticks(heatmap.y_labels or (), columns=tick_columns(room[0]))
    inches = (room[0] - 1.1 - inches_of(up.values())) / columns
    across, angle = _ticks_under(heatmap.x_labels or (), inches, room[1])
    free = iter(grid)
    for group in groups:
        own = [next(free) for _ in group.maps]
        for axes, (lines, cells) in zip(own, group.maps, strict=True):
            _draw_cells(axes, heatmap, group, cells)
            axes.set_box_aspect(aspect if _is_position(heatmap) else None)
            heading = ["second minus first"] if group is not groups[0] and inches_of(lines) > 2 * inches else lines
            text = "\n".join(label(line, width=UNWRAPPED) for line in heading)
            axes.set_title(text, size=rcParams["xtick.labelsize"] if count > 1 else rcParams["axes.titlesize"])
        _add_colour_bar(figure, group, UNWRAPPED, ax=own, **{"aspect": 12 * len(own)} | bars)
    for place, axes in enumerate(grid):
        _set_ticks(axes, across, up, angle)
        axes.tick_params(labelbottom=place + columns >= count, labelleft=place % columns == 0)
    x, y = (label(text or "", width=UNWRAPPED) for text in (heatmap.x, heatmap.y or look.ylabel))
    if count == 1:
        grid[0].set(xlabel=x, ylabel=y)
    add_headings(figure, label(title, width=UNWRAPPED), *((x, y) if count > 1 else ()))
    if keys := _unvisited_key(heatmap):
        add_key(figure, keys, [NOT_VISITED], room, above=False)


def _draw_freely(figure: Figure, heatmap: Heatmap, groups: list[ColourGroup], shared: str, look: Look) -> None:
    """The figure grows to suit the maps."""
    count = sum(len(group.maps) for group in groups)
    columns = count if heatmap.difference is not None else _columns(heatmap) or even_columns(count)
    rows = math.ceil(count / columns)
    across, up = text_ticks(heatmap.x_labels or (), columns), text_ticks(heatmap.y_labels or (), rows)
    inches, aspect = ALONE_INCHES if count == 1 else PANEL_INCHES, _aspect(heatmap)
    if across or up:
        height, inches = max(inches * aspect, len(up) * LINE_INCHES), max(inches, len(across) * LINE_INCHES)
        aspect = height / inches
    angle = _angle(list(across.values()), inches)
    width = round(inches * CHARACTERS_PER_INCH)
    if count == 1:
        # The file is cropped to what is drawn, so one map needs no layout, which would take as long as the drawing.
        figure.set_layout_engine("none")
        figure.set_size_inches(inches, inches * aspect)
        grid = [figure.add_axes((0, 0, 1, 1))]
    else:
        title_lines = max(
            sum(label(line, width=width).count("\n") + 1 for line in title) for own in groups for title, _ in own.maps
        )
        # The height sets the maps' size. Spare width is cropped, where spare height would part them from the heading.
        figure.set_size_inches(
            columns * (inches + 0.6) + 2 * len(groups) + inches_of(up.values()),
            rows * (inches * aspect + 0.17 * title_lines + 0.2)
            + 0.45
            + 0.25 * bool(shared)
            + inches_of(across.values()) * math.sin(math.radians(angle)),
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
            lines = [shared, *title] if count == 1 and shared else title
            axes.set_title("\n".join(label(line, width=width) for line in lines))
        neighbour = own[-1] if rows == 1 else own[count // columns * columns - 1]
        beside = neighbour.inset_axes((1 + 0.14 / inches, 0, 0.14 / inches, 1))
        bar = _add_colour_bar(figure, group, max(round(inches * aspect * CHARACTERS_PER_INCH), 14), cax=beside)
    for place, axes in enumerate(grid):
        lowest, leftmost = place + columns >= count, place % columns == 0
        _set_ticks(axes, across, up, angle)
        axes.tick_params(labelbottom=lowest, labelleft=leftmost)
        if lowest:
            axes.set_xlabel(label(heatmap.x, width=width))
        if leftmost and (y := heatmap.y or look.ylabel):
            axes.set_ylabel(label(y, width=round(width * aspect)))
    if keys := _unvisited_key(heatmap):
        bar.legend(
            handles=keys,
            loc="upper left",
            bbox_to_anchor=(0, -0.24 / (inches * aspect)),
            frameon=False,
            borderpad=0,
            borderaxespad=0,
            handlelength=1.1,
        )


def _ticks_under(labels: Sequence[str], inches: float, height: float) -> tuple[dict[int, str], int]:
    """The ticks under a map of this width, and their angle: level on a few lines if they have room, or else upright."""
    if (width := int(inches / max(len(labels), 1) / COLUMN_INCHES) - 1) >= LEAST_LEVEL_COLUMNS:
        return {place: label(text, width=width) for place, text in text_ticks(labels, columns=3 * width).items()}, 0
    ticks = text_ticks(labels, columns=tick_columns(height))
    return ticks, _angle(list(ticks.values()), inches) and 90


def _set_ticks(axes: Axes, across: dict[int, str], up: dict[int, str], angle: int) -> None:
    """For those axes that are of text."""
    if across:
        turned: dict[str, Any] = {"rotation": angle, "ha": "right", "va": "center", "rotation_mode": "anchor"}
        axes.set_xticks(list(across), list(across.values()), **(turned if angle else {}))
    if up:
        axes.set_yticks(list(up), list(up.values()))
        # Text is read from the top.
        axes.invert_yaxis()


def _unvisited_key(heatmap: Heatmap) -> list[Patch]:
    if all(panel.counts.all() for panel in heatmap.panels):
        return []
    return [Patch(facecolor=_unvisited_colour(heatmap), edgecolor=ink(), linewidth=0.6, label=NOT_VISITED)]


def _columns(heatmap: Heatmap) -> int | None:
    """A line of maps for each file, group or part, if they are cut further."""
    panels = heatmap.panels
    across = len({panel.slice for panel in panels})
    if across == 1:
        across = 1 if panels[0].part is None else 2
    groups = list(dict.fromkeys(panel.group for panel in panels))
    if across == 1 and [panel.group for panel in panels] == groups * (len(panels) // len(groups)):
        across = len(groups)
    return across if 1 < across < len(panels) else None


def _angle(ticks: list[str], inches: float) -> int:
    """How far the labels under a map of this width are turned, so that they don't run into each other."""
    if (inches_of(ticks) + 0.1) * len(ticks) <= inches:
        return 0
    return 45 if 0.3 * len(ticks) <= inches else 90


def _is_position(heatmap: Heatmap) -> bool:
    """Axes of a like span are probably a position, which should not be stretched."""
    is_numeric = heatmap.y is not None and not (heatmap.x_labels or heatmap.y_labels)
    return is_numeric and 0.5 <= _spans(heatmap) <= 1.5


def _spans(heatmap: Heatmap) -> float:
    return float(np.ptp(heatmap.y_edges)) / float(np.ptp(heatmap.x_edges))


def _aspect(heatmap: Heatmap) -> float:
    """A map's height over its width."""
    return STRIP_ASPECT if heatmap.y is None else _spans(heatmap) if _is_position(heatmap) else 0.9


def _draw_cells(axes: Axes, heatmap: Heatmap, group: ColourGroup, cells: Array) -> None:
    for axis, edges in ((axes.xaxis, heatmap.x_edges), (axes.yaxis, heatmap.y_edges)):
        if (edges % 1 == 0.5).all():
            axis.set_major_locator(WholeTicks())
    if heatmap.y is None:
        axes.set_yticks([])
    axes.grid(False)
    # As shapes, cells would show hairlines between them in most PDF viewers.
    shown = np.ma.masked_invalid(cells.T)
    axes.pcolormesh(heatmap.x_edges, heatmap.y_edges, shown, cmap=group.colours, norm=group.scale, rasterized=True)


def _add_colour_bar(figure: Figure, group: ColourGroup, columns: int, **place: Any) -> Axes:
    """`columns` is the width of its label."""
    bar = figure.colorbar(ScalarMappable(group.scale, group.colours), label=label(group.label, width=columns), **place)
    axis = bar.ax.yaxis if bar.orientation == "vertical" else bar.ax.xaxis
    low, high = axis.get_view_interval()
    if isinstance(group.scale, LogNorm) and (high / low > 5 or group.whole):
        bar.locator = LogLocator(subs=(1, 2, 5) if high / low < 1000 else (1,))
        axis.set_minor_formatter(NullFormatter())
    elif group.whole:
        bar.locator = WholeTicks()
    if group.whole or isinstance(group.scale, LogNorm | SymLogNorm):
        bar.formatter = StrMethodFormatter("{x:,.0f}" if group.whole else "{x:g}")
    return bar.ax


@dataclass(frozen=True)
class ColourGroup:
    """Maps that share a colour bar. Each is its title's lines and its cells, which are NaN where nothing is shown."""

    label: str
    maps: list[tuple[list[str], Array]]
    scale: Normalize
    colours: Colormap
    whole: bool = False
    """Whether the cells are counts."""

    def colours_of(self, cells: Array) -> Array:
        """Bytes of red, green and blue, along a new last axis."""
        shades = self.scale(np.ma.masked_invalid(cells.reshape(-1)))
        return np.asarray(self.colours(shades, bytes=True))[:, :3].reshape(*cells.shape, 3)


def colour_groups(heatmap: Heatmap, *, log: bool, counts_rows: bool = True) -> list[ColourGroup]:
    """The panels, all on one scale, and then their difference if there is one. `counts_rows` is for their titles."""
    panels = heatmap.panels
    whole = heatmap.value is None and len(panels) == 1
    if heatmap.value is not None:
        quantity, cells = f"mean of {heatmap.value}", [np.asarray(panel.means) for panel in panels]
    else:
        # In counts, a small file beside a large one would be dark all over.
        quantity = "rows in the cell" if whole else "% of the map's rows"
        cells = [np.where(own.counts > 0, own.counts if whole else 100 * own.shares, np.nan) for own in panels]
    titles = [_name(panel, heatmap) + _caption(panel, counts_rows=counts_rows) for panel in panels]
    maps = list(zip(titles, cells, strict=True))
    scale = _scale(np.concatenate([own[np.isfinite(own)] for own in cells]), whole=whole, log=log)
    found = [ColourGroup(quantity, maps, scale, _colours(colour_map(), heatmap), whole)]
    if heatmap.difference is not None:
        found.append(_difference(heatmap, heatmap.difference, log=log))
    return found


def _unvisited_colour(heatmap: Heatmap) -> str:
    """The first that no cell can be taken for, or else the least like any."""
    shades = colour_map()(np.linspace(0, 1, 64))[:, :3]
    usual = UNVISITED if heatmap.difference is None else UNVISITED_BESIDE_DIFFERENCE
    return max((usual, *OTHER_UNVISITED), key=lambda own: min(abs(shades - to_rgb(own)).max(axis=1).min(), 0.15))


def _shared_title(heatmap: Heatmap) -> str:
    """What holds for all panels, and so is not in each one's title."""
    file = None if has_several_files(heatmap) else heatmap.panels[0].file
    return ", ".join(
        filter(None, (file, heatmap.by and f"by {heatmap.by}", heatmap.where and f"where {heatmap.where}"))
    )


def _difference(heatmap: Heatmap, difference: Array, *, log: bool) -> ColourGroup:
    quantity, cells = "difference (% points)", 100 * difference
    if heatmap.value is not None:
        quantity, cells = "difference in the mean", difference
    sizes = abs(cells[np.isfinite(cells) & (cells != 0)])
    most = float(sizes.max()) if len(sizes) else 1.0
    scale = SymLogNorm(_linear_part(sizes), vmin=-most, vmax=most) if log and len(sizes) else Normalize(-most, most)
    first, second = (", ".join(_name(panel, heatmap)) for panel in heatmap.panels)
    return ColourGroup(quantity, [([second, f"minus {first}"], cells)], scale, _colours(colormaps["coolwarm"], heatmap))


def _colours(colours: Colormap, heatmap: Heatmap) -> Colormap:
    return colours.with_extremes(bad=_unvisited_colour(heatmap))


def _scale(shown: Array, *, whole: bool, log: bool) -> Normalize:
    if whole:
        return (LogNorm if log else Normalize)(1, shown.max(initial=2))
    low, high = (float(shown.min()), float(shown.max())) if len(shown) else (0.0, 0.0)
    if low == high:
        return Normalize(min(low, 0), max(high, 0) if high else 1)
    if not log:
        return Normalize(low, high)
    # A mean may be zero or negative, which has no logarithm.
    return LogNorm(low, high) if low > 0 else SymLogNorm(_linear_part(abs(shown[shown != 0])), vmin=low, vmax=high)


def _linear_part(sizes: Array) -> float:
    """The power of ten below which a log scale turns linear: near the least size, but within three of the greatest."""
    return float(10 ** np.ceil(np.log10(max(sizes.min(), sizes.max() / 1000)) - 0.5))


def _name(panel: Panel, heatmap: Heatmap) -> list[str]:
    groups = list(dict.fromkeys(own.group for own in heatmap.panels if own.group is not None))
    group = "" if panel.group is None else short_labels(groups, GROUP_COLUMNS)[groups.index(panel.group)]
    lines = [
        panel.file if has_several_files(heatmap) else "",
        group,
        ", ".join(filter(None, (panel.part, panel.period))),
    ]
    return list(filter(None, lines))


def _caption(panel: Panel, *, counts_rows: bool) -> list[str]:
    """The picture itself says what it leaves out, since it travels without the messages."""
    parts = [counted(panel.rows, "row")]
    if panel.outside:
        parts.append(f"{panel.outside:,} out of range")
    if panel.non_finite:
        parts.append(f"{panel.non_finite:,} not finite")
    return [", ".join(parts)] if counts_rows or len(parts) > 1 else []
