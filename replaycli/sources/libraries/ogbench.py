"""OGBench's datasets, whose `terminals` mark the ends of trajectories of one length, and no task's end."""

from __future__ import annotations

import numpy as np

from replaycli.reporting import counted
from replaycli.sources.columns import rows_where
from replaycli.sources.source import ReadOptions
from replaycli.sources.tables.columnar import table_of_columns
from replaycli.sources.tables.holder import Holder
from replaycli.sources.tables.table import Table
from replaycli.sources.values import Where, is_array

REQUIRED = ("observations", "actions", "terminals")
OPTIONAL = ("qpos", "qvel", "button_states")


def recognises(holder: Holder) -> bool:
    flags = holder.get("terminals")
    if not holder.has(*REQUIRED) or not set(holder.members) <= {*REQUIRED, *OPTIONAL} or not is_array(flags):
        return False
    if len(flags.shape) != 1:
        return False
    ends = rows_where(flags, lambda rows: rows != 0) + 1
    return len(ends) > 1 and ends[-1] == flags.shape[0] and len(set(np.diff(ends, prepend=0).tolist())) == 1


def read(holder: Holder, options: ReadOptions, used: set[Where]) -> Table:
    table, keys = table_of_columns(holder.members)
    used.update(holder.paths(*keys))
    table.layout = f"an OGBench dataset of {counted(table.rows, 'row')}"
    table.settled["terminals"] = ("timeouts", "ends trajectories that all have one length")
    return table
