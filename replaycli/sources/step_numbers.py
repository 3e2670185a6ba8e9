"""What a log's own column of steps, as numbers or times, shows of its rows: which are missing, and which repeated."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from replaycli.schema import Array
from replaycli.sources.columns import NO_ROWS, Column, Mapped, SelectedRows, described, head, reshaped, slices
from replaycli.sources.flat_columns import side_by_side
from replaycli.sources.names import STEP_STEMS, stem
from replaycli.sources.row_sets import are_in, union
from replaycli.sources.spellings.times import DAY
from replaycli.sources.tables.table import Slot, Table

SAMPLE_ROWS = 10_000
# How far a spacing may be from the usual one, and from a multiple of that, as a share of it.
JITTER, LATE = 0.1, 0.25
FIRST_DATE, LAST_DATE = 1900_01_01, 2199_12_31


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


def step_slot(table: Table, label: str) -> Slot | None:
    """The column of this name, or for `date+time` those two as one."""
    return table.slot(label) or date_and_time(label, [table.slot(name) for name in label.split("+")])


def date_and_time(label: str, slots: Sequence[Slot | None]) -> Slot | None:
    """The sum of a column of dates and one of times of day, if that is what they are."""
    columns = [slot.column for slot in slots if slot and slot.is_number and not slot.after]
    # Times of day are seconds, as floats. A whole number may count hours or shifts.
    columns = [column for column in columns if column.dtype.kind == "f"]
    if len(columns) != 2 or sorted(bool(slot and slot.is_time) for slot in slots) != [False, True]:
        return None
    total = Mapped(side_by_side(columns, (2,)), lambda rows: rows.sum(axis=1))
    return Slot(label, {"": described(total, times=True)})


def rises_of(values: Array) -> Array:
    """From each step to the next, as floats. A time of day that falls by over half a day has passed midnight."""
    if values.dtype.kind != "f":
        # Taken exactly: times may be integers of 19 digits.
        return np.diff(values.astype(np.int64)).astype(np.float64)
    rises = np.diff(values).astype(np.float64, copy=False)
    falls = np.flatnonzero(rises < -DAY / 2)
    falls = falls[(values[falls] < DAY) & (values[falls + 1] >= 0)]
    if len(falls) and (rises > 0).any():
        # Elapsed seconds start again at 0, wherever they had got to.
        falls = falls[(values[falls + 1] > 0) | (rises[falls] + DAY <= 1.5 * np.median(rises[rises > 0]))]
    rises[falls] += DAY
    return rises


def step_faults(slot: Slot, lasts: Array, flagged: Array) -> StepFaults:
    """`lasts` are the last rows of the groups, and `flagged` the rows after which any step may follow."""
    column, starts = _in_days(reshaped(slot.column, ())), np.append(0, lasts[:-1] + 1)
    firsts, ends = SelectedRows(column, starts)[:], union(lasts, flagged)
    starts_alike = not slot.is_time and 2 * (firsts == firsts.min()).sum() > len(firsts) > 1
    rises = np.delete(rises_of(values := head(column, SAMPLE_ROWS)[:, 0]), ends[ends < len(values) - 1])
    rises = np.sort(rises[rises > 0])
    counts = starts_alike and stem(slot.label) in STEP_STEMS and 1 in rises[:1]
    spacing, found = 1.0 if counts else _usual_spacing(rises), list[tuple[Array, Array]]()
    for start, values in slices(column):
        rises_here = rises_of(np.concatenate([column[max(start - 1, 0) : start], values]))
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


def _in_days(column: Column) -> Column:
    """Dates that are written as 20240131 as a count of days, or else the column as it is."""

    def days(dates: Array) -> Array:
        months = (dates // 10_000 - 1970) * 12 + dates // 100 % 100 - 1
        return np.asarray(months.astype("M8[M]").astype("M8[D]").astype(np.int64) + dates % 100)

    def are_dates(values: Array) -> bool:
        months, days = values // 100 % 100, values % 100
        is_in_range = values.min() >= FIRST_DATE and values.max() <= LAST_DATE
        return bool(is_in_range and ((months >= 1) & (months <= 12) & (days >= 1) & (days <= 31)).all())

    is_wide = column.dtype.kind in "iu" and column.dtype.itemsize >= 4
    if is_wide and all(are_dates(rows) for _, rows in slices(column)):
        return Mapped(column, lambda rows: days(rows.astype(np.int64)))
    return column


def _usual_spacing(rises: Array) -> float | None:
    """The median of sorted spacings, if half of them are like it, and nearly all are multiples of it."""
    if not len(rises):
        return None
    multiples = rises / (usual := float(rises[(len(rises) - 1) // 2]))
    on_the_grid = np.abs(multiples - np.maximum(np.round(multiples), 1)) <= LATE
    return usual if (np.abs(multiples - 1) <= JITTER).mean() >= 0.5 and on_the_grid.mean() >= 0.9 else None
