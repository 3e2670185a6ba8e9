"""What `replaycli.heatmap` returns, and the titles and colours of its panels, for the picture and the preview."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from replaycli.public import public
from replaycli.reporting import Result, counted
from replaycli.schema import Array

# matplotlib is slow to load, so it waits until there is something to colour.
if TYPE_CHECKING:
    from matplotlib.colors import Colormap, Normalize

# Light and without hue, where the rarest cells are dark purple.
UNVISITED = "#eeeeee"
# The middle of the diverging map is itself grey.
UNVISITED_BESIDE_DIFFERENCE = "#ffffff"


@public
@dataclass(frozen=True)
class Panel:
    """One map: a file's rows, or those of them in one part and one slice."""

    file: str
    part: str | None
    """With `by_partition`: `safe` or `violating`, or under another rule than `costs > 0`, `rest` or `partition`."""
    slice: int | None
    """With `slices`: which one, from 1."""
    period: str | None
    """The slice in words, such as `rows 0 to 999`."""
    counts: Array
    """`counts[i, j]` is the rows in x's bin i and y's bin j, as `numpy.histogram2d` gives."""
    means: Array | None
    """With `value`: its mean in each cell, and NaN where there are no rows."""
    outside: int
    """Rows left out because they lie outside the range."""
    non_finite: int
    """Rows left out because x, y or the value is NaN or infinite."""

    @property
    def rows(self) -> int:
        """The rows that met `where`, whether they were drawn or left out."""
        return int(self.counts.sum()) + self.outside + self.non_finite

    @property
    def shares(self) -> Array:
        """The counts as fractions of `rows`."""
        return self.counts / max(self.rows, 1)


@public
@dataclass(frozen=True)
class Heatmap(Result):
    """The maps that were drawn, and where they were written. `counts` and the rows left out are of all the panels."""

    picture: Path
    csv: Path
    x: str
    y: str | None
    """What is on the axes. `y` is None for a strip, which has one bin from 0 to 1."""
    x_edges: Array
    y_edges: Array
    panels: tuple[Panel, ...]
    value: str | None = None
    where: str | None = None
    difference: Array | None = None
    """With `diff`: the second panel's shares, or means, less the first's. NaN where there is nothing to compare."""

    @property
    def counts(self) -> Array:
        return np.asarray(sum(panel.counts for panel in self.panels))

    @property
    def outside(self) -> int:
        return sum(panel.outside for panel in self.panels)

    @property
    def non_finite(self) -> int:
        return sum(panel.non_finite for panel in self.panels)


def difference_of(first: Panel, second: Panel) -> Array:
    """The second's means less the first's, or else its shares: in counts, the larger file is ahead everywhere."""
    if first.means is not None and second.means is not None:
        with np.errstate(over="ignore", invalid="ignore"):
            return np.asarray(second.means - first.means)
    return np.where(first.counts + second.counts > 0, second.shares - first.shares, np.nan)


def has_several_files(heatmap: Heatmap) -> bool:
    return len(heatmap.panels) > len({(panel.part, panel.slice) for panel in heatmap.panels})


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


def colour_groups(heatmap: Heatmap, *, log: bool) -> list[ColourGroup]:
    """The panels, all on one scale, and then their difference if there is one."""
    panels = heatmap.panels
    whole = heatmap.value is None and len(panels) == 1
    if heatmap.value is not None:
        label, cells = f"mean of {heatmap.value}", [np.asarray(panel.means) for panel in panels]
    else:
        # In counts, a small file beside a large one would be dark all over.
        label = "rows in the cell" if whole else "% of the map's rows"
        cells = [np.where(own.counts > 0, own.counts if whole else 100 * own.shares, np.nan) for own in panels]
    maps = [([*_name(panel, heatmap), _caption(panel)], own) for panel, own in zip(panels, cells, strict=True)]
    scale = _scale(np.concatenate([own[np.isfinite(own)] for own in cells]), whole=whole, log=log)
    found = [ColourGroup(label, maps, scale, _colours("viridis", heatmap), whole)]
    if heatmap.difference is not None:
        found.append(_difference(heatmap, heatmap.difference, log=log))
    return found


def unvisited_colour(heatmap: Heatmap) -> str:
    return UNVISITED if heatmap.difference is None else UNVISITED_BESIDE_DIFFERENCE


def shared_title(heatmap: Heatmap) -> str:
    """What holds for all panels, and so is not in each one's title."""
    one_file = len(heatmap.panels) == 1 or not has_several_files(heatmap)
    parts = [heatmap.panels[0].file if one_file else "", "" if heatmap.where is None else f"where {heatmap.where}"]
    return ", ".join(filter(None, parts))


def _difference(heatmap: Heatmap, difference: Array, *, log: bool) -> ColourGroup:
    from matplotlib.colors import Normalize, SymLogNorm

    label, cells = "difference (% points)", 100 * difference
    if heatmap.value is not None:
        label, cells = "difference in the mean", difference
    sizes = abs(cells[np.isfinite(cells) & (cells != 0)])
    most = float(sizes.max()) if len(sizes) else 1.0
    scale = SymLogNorm(_linear_part(sizes), vmin=-most, vmax=most) if log and len(sizes) else Normalize(-most, most)
    first, second = (", ".join(_name(panel, heatmap)) for panel in heatmap.panels)
    return ColourGroup(label, [([second, f"minus {first}"], cells)], scale, _colours("coolwarm", heatmap))


def _colours(name: str, heatmap: Heatmap) -> Colormap:
    from matplotlib import colormaps

    return colormaps[name].with_extremes(bad=unvisited_colour(heatmap))


def _scale(shown: Array, *, whole: bool, log: bool) -> Normalize:
    from matplotlib.colors import LogNorm, Normalize, SymLogNorm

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
    lines = [panel.file if has_several_files(heatmap) else "", ", ".join(filter(None, (panel.part, panel.period)))]
    return list(filter(None, lines))


def _caption(panel: Panel) -> str:
    """The picture itself says what it leaves out, since it travels without the messages."""
    parts = [counted(panel.rows, "row")]
    if panel.outside:
        parts.append(f"{panel.outside:,} out of range")
    if panel.non_finite:
        parts.append(f"{panel.non_finite:,} not finite")
    return ", ".join(parts)
