"""What a log's own column of steps, as numbers or times, shows of its rows: which are missing, and which repeated."""

from dataclasses import dataclass, field

import numpy as np

from replaycli.schema import Array
from replaycli.sources.columns import NO_ROWS, SelectedRows, head, reshaped, slices
from replaycli.sources.names import STEP_STEMS, stem
from replaycli.sources.row_sets import are_in, union
from replaycli.sources.tables.table import Slot

SAMPLE_ROWS = 10_000
# How far a spacing may be from the usual one, and from a multiple of that, as a share of it.
JITTER, LATE = 0.1, 0.25


@dataclass(frozen=True)
class StepFaults:
    """Where the following row is not the following step, as ascending row numbers."""

    gaps: Array = field(default_factory=NO_ROWS.copy)
    skipped: Array = field(default_factory=NO_ROWS.copy)
    """How many steps are missing at each gap."""
    repeats: Array = field(default_factory=NO_ROWS.copy)
    restarts: Array = field(default_factory=NO_ROWS.copy)
    late_starts: Array = field(default_factory=NO_ROWS.copy)
    """The first rows of the episodes that lack the step with which most begin."""
    spacing: float | None = None
    """None where the steps are spaced unevenly, so that none can be seen to be missing."""
    is_exact: bool = False
    """Whether most steps are exactly that far apart, as a clock's readings never are."""


def step_faults(slot: Slot, lasts: Array, flagged: Array) -> StepFaults:
    """`lasts` are the last rows of the groups, and `flagged` the rows after which any step may follow."""
    column, starts = reshaped(slot.column, ()), np.append(0, lasts[:-1] + 1)
    firsts, ends = SelectedRows(column, starts)[:], union(lasts, flagged)
    starts_alike = not slot.is_time and 2 * (firsts == firsts.min()).sum() > len(firsts) > 1
    rises = np.delete(_differences(values := head(column, SAMPLE_ROWS)[:, 0]), ends[ends < len(values) - 1])
    rises = np.sort(rises[rises > 0])
    counts = starts_alike and stem(slot.label) in STEP_STEMS and 1 in rises[:1]
    spacing, found = 1.0 if counts else _usual_spacing(rises), list[tuple[Array, Array]]()
    for start, values in slices(column):
        rises_here = _differences(np.concatenate([column[max(start - 1, 0) : start], values]))
        odd = np.flatnonzero((rises_here <= 0) | (rises_here > 1.5 * (spacing or np.inf)))
        rows = odd + max(start - 1, 0)
        inner = ~are_in(rows, lasts)
        found.append((rows[inner], rises_here[odd[inner]]))
    rows, sizes = (np.concatenate(parts) for parts in zip(*found, strict=True))
    goes_on = ~are_in(rows, flagged)
    is_gap = (sizes > 0) & goes_on
    # Steps are stored in 32 bits, and one long pause could take more.
    skipped = np.minimum(np.round(sizes[is_gap] / (spacing or 1)) - 1, (1 << 30) // max(is_gap.sum(), 1))
    return StepFaults(
        gaps=rows[is_gap],
        skipped=skipped.astype(np.int64),
        repeats=rows[sizes == 0],
        restarts=rows[(sizes < 0) & goes_on],
        late_starts=starts[firsts > firsts.min()] if starts_alike and spacing else NO_ROWS,
        spacing=spacing,
        is_exact=spacing is not None and 2 * (rises == spacing).sum() >= len(rises),
    )


def _differences(values: Array) -> Array:
    """As floats, but taken exactly: times may be integers of 19 digits."""
    return np.diff(values if values.dtype.kind == "f" else values.astype(np.int64)).astype(np.float64)


def _usual_spacing(rises: Array) -> float | None:
    """The median of sorted spacings, if half of them are like it, and nearly all are multiples of it."""
    if not len(rises):
        return None
    multiples = rises / (usual := float(rises[(len(rises) - 1) // 2]))
    on_the_grid = np.abs(multiples - np.maximum(np.round(multiples), 1)) <= LATE
    return usual if (np.abs(multiples - 1) <= JITTER).mean() >= 0.5 and on_the_grid.mean() >= 0.9 else None
