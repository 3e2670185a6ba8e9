"""Format 1's own fields in another container, as `replaycli export` writes them. Nothing needs to be inferred."""

from __future__ import annotations

import numpy as np

from replaycli.schema import REQUIRED_NAMES
from replaycli.sources.columns import slices
from replaycli.sources.source import ReadOptions
from replaycli.sources.tables.columnar import table_of_columns
from replaycli.sources.tables.holder import Holder
from replaycli.sources.tables.table import Table
from replaycli.sources.values import Where, is_array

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


def read(holder: Holder, options: ReadOptions, used: set[Where]) -> Table:
    table, keys = table_of_columns(holder.members)
    used.update(holder.paths(*keys))
    table.layout += " with format 1's fields"
    table.settled = {key: (key, "its name") for key in FIELDS if key in table.slots}
    table.numbered = True
    return table
