"""Separates parallel environments, or episodes of one length, that a table holds along a second axis."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from replaycli.reporting import counted
from replaycli.schema import Array, Field
from replaycli.sources.columns import Column, joined, part_of, reshaped
from replaycli.sources.names import role_of
from replaycli.sources.tables.table import Pieces, Table

SAMPLE_STEPS = 64
# Neighbours in time must be this much closer than neighbours along the other axis for that to decide.
CLEARLY_CLOSER = 0.8


def lane_count(table: Table) -> int | None:
    """The length of a second axis that all of a table's columns share, if it is not part of their values."""
    columns = [part for slot in table.slots.values() if not slot.per_episode for part in slot.parts.values()]
    if len(columns) < 2 or any(len(column.shape) < 2 for column in columns):
        return None
    lanes = columns[0].shape[1]
    if any(column.shape[1] != lanes for column in columns):
        return None
    has_rewards = any(role_of(label) == "rewards" and slot.parts for label, slot in table.slots.items())
    wider = any(len(column.shape) > 2 for column in columns)
    return lanes if wider or (has_rewards and lanes > 1) else None


def time_runs_along_rows(columns: Iterable[Column]) -> bool | None:
    """For arrays of shape (A, B, ...): whether A is time, judged by where the widest changes least."""
    column = max(columns, key=lambda column: Field.of(column).size)
    rows = max(2, min(SAMPLE_STEPS, (1 << 22) // Field.of(column).size))
    sample: Array = np.nan_to_num(column[0 : min(rows, column.shape[0])][:, :SAMPLE_STEPS].astype(np.float64))
    if min(sample.shape[:2]) < 2:
        return bool(sample.shape[1] == 1)
    with np.errstate(all="ignore"):
        along, across = (float(np.abs(np.diff(sample, axis=axis)).mean()) for axis in (0, 1))
    if min(along, across) >= CLEARLY_CLOSER * max(along, across):
        return None
    return along < across


def separate_lanes(table: Table, lanes: int) -> None:
    """Put each environment's rows together, one environment after another."""
    lengths = np.tile(np.diff(table.bounds), lanes)

    def by_lane(column: Column) -> Column:
        if len(column.shape) < 2 or column.shape[1] != lanes:
            return joined([column] * lanes)
        return reshaped(column, column.shape[2:]) if lanes == 1 else joined([part_of(column, n) for n in range(lanes)])

    table.view(by_lane, lengths)
    if lanes > 1:
        kind = "agents or environments" if table.pieces is Pieces.EPISODES else "environments"
        table.remarks.note(f"separated {counted(lanes, 'parallel environment', f'parallel {kind}')}, one after another")
