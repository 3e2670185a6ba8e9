"""TorchRL's buffers: what follows each step is under `next`, and the counters are in files beside the storage."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from replaycli.errors import InputError, LayoutError
from replaycli.reporting import counted
from replaycli.sources.source import ReadOptions
from replaycli.sources.tables.columnar import table_of_columns
from replaycli.sources.tables.holder import Holder
from replaycli.sources.tables.lanes import separate_lanes
from replaycli.sources.tables.table import Table
from replaycli.sources.values import Where, children, is_array, plain

FLAGS = ("done", "terminated", "truncated")
NOT_OBSERVATIONS = (*FLAGS, "reward", "action", "step_count", "is_init", "episode_reward", "collector", "index")


def recognises(holder: Holder) -> bool:
    steps = children(holder.get("storage")) if holder.has("storage") else holder.members
    return "action" in steps and isinstance(plain(steps.get("next")), Mapping)


def read(holder: Holder, options: ReadOptions, used: set[Where]) -> Table:
    storage = holder.child("storage") if holder.has("storage") else holder
    now = {key: plain(value) for key, value in storage.members.items() if key not in ("next", "storage_metadata")}
    after = {key: plain(value) for key, value in children(storage.get("next")).items()}
    observed = [key for key in now if key in after and key not in NOT_OBSERVATIONS]
    if not observed:
        raise LayoutError("no key is both at the top and under next, so nothing shows which are the observations")
    columns: dict[str, Any] = {}
    for name, side in (("observations", now), ("next_observations", after)):
        columns[name] = side[observed[0]] if len(observed) == 1 else {key: side[key] for key in observed}
    columns |= {key: value for key, value in after.items() if key in (*FLAGS, "reward")}
    # The flags at the top describe the state before the step, and `index` is the slot's own number.
    columns |= {key: value for key, value in now.items() if key not in (*observed, *FLAGS, "index", *columns)}
    columns |= {f"next_{key}": value for key, value in after.items() if key not in (*observed, *FLAGS, "reward")}
    streams = _as_streams(columns)
    table, _ = table_of_columns(streams or columns)
    used.update(storage.paths(*now, "next"))
    _unroll(table, holder, storage)
    if streams:
        separate_lanes(table, table.slots["action"].column.shape[1])
    table.layout = f"a TorchRL buffer of {counted(table.rows, 'row')}"
    return table


def _as_streams(columns: dict[str, Any]) -> dict[str, Any] | None:
    """A storage with ndim=2 has the shape (environments, steps, ...); the general reader wants steps first."""
    reward = columns.get("reward", columns.get("done"))
    if reward is None or not is_array(reward) or len(reward.shape) != 3:
        return None

    def turned(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: turned(plain(member)) for key, member in value.items()}
        return np.swapaxes(value[:], 0, 1) if is_array(value) and len(value.shape) > 1 else value

    return {key: turned(value) for key, value in columns.items()}


def _unroll(table: Table, holder: Holder, storage: Holder) -> None:
    size, stored = table.rows, storage.child("storage_metadata")
    lanes = (
        table.slots["reward"].column.shape[1]
        if "reward" in table.slots and len(table.slots["reward"].column.shape) == 3
        else 1
    )
    length = stored.integer("len", 0, size * lanes) // lanes if stored.has("len") else size
    writer = holder.child("writer").child("metadata")
    if not length:
        raise InputError("the buffer is empty")
    if length < size:
        table.rearrange([[(0, length)]])
        table.remarks.note(f"len is {length:,}: left out {counted(size - length, 'unwritten row')}")
    else:
        table.may_have_wrapped = True
        table.cursors = {"the writer's cursor": writer.integer("cursor", 0) % size} if writer.has("cursor") else {}
