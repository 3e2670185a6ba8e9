"""What `replaycli.heatmap` returns, and the same as lines of CSV."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from replaycli.operations.comparing import csv_text
from replaycli.schema import Array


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


@dataclass(frozen=True)
class Heatmap:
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
    """Shares are compared, not counts, since the larger file would otherwise be ahead everywhere."""
    if first.means is not None and second.means is not None:
        with np.errstate(over="ignore", invalid="ignore"):
            return np.asarray(second.means - first.means)
    return np.where(first.counts + second.counts > 0, second.shares - first.shares, np.nan)


def has_several_files(heatmap: Heatmap) -> bool:
    return len(heatmap.panels) > len({(panel.part, panel.slice) for panel in heatmap.panels})


def csv_lines(heatmap: Heatmap) -> Iterator[str]:
    """One line a cell, by its lower edges, with every digit that is needed to get the same numbers back."""
    if heatmap.difference is not None:
        first, second = (_measures(panel) for panel in heatmap.panels)
        pairs = {f"{name}_{place}": own[name] for name in first for place, own in enumerate((first, second), 1)}
        tables = [({**pairs, "difference": heatmap.difference}, dict[str, str]())]
    else:
        tables = [(_measures(panel), _keys(panel, with_file=has_several_files(heatmap))) for panel in heatmap.panels]
    yield ",".join(["x", "y", *tables[0][0], *tables[0][1]]) + "\n"
    y_edges = _cells(heatmap.y_edges[:-1])
    for measures, keys in tables:
        ending = "".join(f",{key}" for key in keys.values()) + "\n"
        for place, x_edge in enumerate(_cells(heatmap.x_edges[:-1])):
            for line in zip(y_edges, *(_cells(measure[place]) for measure in measures.values()), strict=True):
                yield f"{x_edge},{','.join(line)}{ending}"


def _measures(panel: Panel) -> dict[str, Array]:
    return {"count": panel.counts} | ({} if panel.means is None else {"mean": panel.means})


def _keys(panel: Panel, *, with_file: bool) -> dict[str, str]:
    keys = {"file": csv_text(panel.file) if with_file else None, "part": panel.part, "slice": panel.slice}
    return {name: str(key) for name, key in keys.items() if key is not None}


def _cells(numbers: Array) -> list[str]:
    return ["" if text == "nan" else text for text in map(repr, numbers.tolist())]
