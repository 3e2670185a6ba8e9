"""Format 1's own fields in another container, as `replaycli export` writes them. Nothing needs to be inferred."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from replaycli.schema import REQUIRED_NAMES
from replaycli.sources.columns import slices
from replaycli.sources.layout import NUMBERED
from replaycli.sources.names import role_of
from replaycli.sources.source import ReadOptions
from replaycli.sources.tables.columnar import Columns, table_of_columns
from replaycli.sources.tables.holder import Holder
from replaycli.sources.tables.table import Table
from replaycli.sources.values import is_array

NUMBERS = ("episode_ids", "episode_steps")
FIELDS = (*REQUIRED_NAMES, "rewards", "costs", "next_known", "priorities", "partition")


def recognises(holder: Holder) -> bool:
    if not holder.has(*REQUIRED_NAMES):
        return False
    ids, steps = (holder.get(name) for name in NUMBERS)
    if not all(is_array(column) and len(column.shape) == 1 and column.dtype.kind in "iu" for column in (ids, steps)):
        return False
    previous = 0
    for _, rows in slices(ids):
        if (np.diff(rows.astype(np.int64), prepend=previous) < 0).any():
            return False
        previous = int(rows[-1])
    return all(rows.min() >= 0 and rows.max() < 2**31 for _, rows in slices(steps))


def read(holder: Holder, options: ReadOptions) -> Table:
    table = table_of_columns(Columns(holder.members), holder.where)
    settled = {key: (role_of(key) or key, "its name") for key in FIELDS if key in table.slots}
    description = f"{table.description} with format 1's fields"
    return replace(table, description=description, settled=settled, proposed={"order": NUMBERED})
