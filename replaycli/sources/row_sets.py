"""Sets of row numbers, as ascending arrays. numpy's own functions hash them, which takes thirty times as long."""

import numpy as np

from replaycli.schema import Array


def union(*sets: Array) -> Array:
    # A stable sort merges runs that are in order already.
    rows = np.sort(np.concatenate(sets), kind="stable")
    return rows[np.append(True, rows[1:] != rows[:-1])] if len(rows) else rows


def are_in(rows: Array, others: Array) -> Array:
    """A flag for each of `rows`, which may be in any order."""
    if not len(others):
        return np.zeros(len(rows), bool)
    return np.asarray(others.take(np.searchsorted(others, rows), mode="clip") == rows)


def without(rows: Array, others: Array) -> Array:
    return rows[~are_in(rows, others)] if len(others) else rows


def common(rows: Array, others: Array) -> Array:
    return rows[are_in(rows, others)]
