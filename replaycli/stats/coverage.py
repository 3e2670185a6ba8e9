"""How much of the state space each of several buffers visits, on bins that they share."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import islice
from typing import Any

import numpy as np

from replaycli.errors import InputError
from replaycli.reporting import Reporter
from replaycli.stats.accumulators import scan
from replaycli.stats.axes import Axes, ExpressionAxes, observation_dimensions, observation_shapes, principal_components
from replaycli.stats.histograms import bin_edges
from replaycli.stats.points import CellCounts, Points, extents_of
from replaycli.store.buffer import Buffer

# By the number of axes. With many more cells, each row would have its own, and coverage would only count the rows.
BINS = {1: 100, 2: 50, 3: 20, 4: 10}
MOST_AXES = max(BINS)


def coverage(buffers: Sequence[Buffer], reporter: Reporter) -> dict[str, Any]:
    """The grid's `axes` and `bins`, the `cells` that any buffer visits, and under `files`, each one's part in those.

    The axes are the observation dimensions, or the first principal components of more than four. Raises InputError
    where the buffers can share no grid.
    """
    if any(observation_shapes(buffer) != observation_shapes(buffers[0]) for buffer in buffers):
        raise InputError("the files' observations have unlike keys or shapes")
    dimensions = list(islice(observation_dimensions(buffers[0].fields), MOST_AXES + 1))
    axes: list[Axes]
    if len(dimensions) > MOST_AXES:
        axes = [principal_components(buffers, MOST_AXES, reporter)] * len(buffers)
    else:
        axes = [ExpressionAxes(dimensions, buffer.fields) for buffer in buffers]
    placed = [(buffer, Points(own)) for buffer, own in zip(buffers, axes, strict=True)]
    extents = extents_of(placed, reporter).extents
    if any(extent.is_empty or extent.is_too_wide for extent in extents):
        raise InputError("the observations have no finite range")
    edges = [bin_edges(extent, None, None, default=BINS[len(extents)]) for extent in extents]
    grids = (scan(buffer, CellCounts(points, edges), reporter, "counting").grid for buffer, points in placed)
    visited = [grid.counts > 0 for grid in grids]
    visitors = np.sum(visited, axis=0)
    cells = int(np.count_nonzero(visitors))
    return {
        "axes": axes[0].labels,
        "bins": [len(axis) - 1 for axis in edges],
        "cells": cells,
        "files": [
            {"cells": int(own.sum()), "share": int(own.sum()) / cells, "alone": int((own & (visitors == 1)).sum())}
            for own in visited
        ],
    }
