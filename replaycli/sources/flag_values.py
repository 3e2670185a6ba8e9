"""Which of a flag's values count as set, and which are no flag's at all."""

import numpy as np

from replaycli.schema import Array
from replaycli.sources.columns import NO_ROWS, rows_where
from replaycli.sources.names import INVERTED_ROLES
from replaycli.sources.row_sets import union
from replaycli.sources.tables.table import Slot

# A mask may hold the discount in place of 1.
LOWEST_DISCOUNT = 0.8


def is_set(values: Array) -> Array:
    """Where a flag's values count as 1."""
    return values if values.dtype.kind == "b" else (values >= LOWEST_DISCOUNT) & (values <= 1)


def is_odd(values: Array) -> Array:
    """Where a flag's values are neither 0 nor 1."""
    return np.asarray((values != 0) & ~is_set(values))


def is_raised(values: Array, role: str) -> Array:
    """Where a flag with this role marks a row."""
    return values == 0 if role in INVERTED_ROLES else is_set(values)


def invalid_flag_rows(slot: Slot) -> Array:
    """The rows of a flag that hold None, or a number that is neither 0 nor 1."""
    rows = NO_ROWS if slot.column.dtype.kind == "b" else rows_where(slot.column, is_odd)
    # A flag that is mostly None, and else set, has None for false.
    if slot.missing is None or (slot.missing.mean() > 0.5 and is_set(slot.column[:])[~slot.missing].all()):
        return rows
    return union(rows, np.flatnonzero(slot.missing))
