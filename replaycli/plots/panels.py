"""What `replaycli.heatmap` returns: a panel for each map. It needs no matplotlib."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from replaycli.plots.look import Drawn
from replaycli.public import public
from replaycli.schema import Array


@public
@dataclass(frozen=True)
class Panel:
    """One map: a file's rows, or those of them in one group, part and slice."""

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
    group: str | None = None
    """With `by`: its value, as text."""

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
class Heatmap(Drawn):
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
    x_labels: tuple[str, ...] | None = None
    y_labels: tuple[str, ...] | None = None
    """For an axis of text: the label of each bin. The bins are centred on 0, 1, 2 and so on."""
    by: str | None = None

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
    panels = heatmap.panels
    # One file may be named twice, and two files may share no group.
    return len({own.file for own in panels}) > 1 or len(panels) > len(
        {(own.group, own.part, own.slice) for own in panels}
    )
