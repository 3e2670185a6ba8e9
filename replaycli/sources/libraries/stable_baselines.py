"""Stable-Baselines3's replay buffers: rings of shape (steps, environments, ...)."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from replaycli.errors import InputError, LayoutError
from replaycli.reporting import counted
from replaycli.sources.columns import Mapped, reshaped, rows_where, spans_of
from replaycli.sources.source import ReadOptions
from replaycli.sources.tables.columnar import table_of_columns
from replaycli.sources.tables.holder import Holder
from replaycli.sources.tables.lanes import separate_lanes
from replaycli.sources.tables.stacking import stack_slot
from replaycli.sources.tables.table import Table
from replaycli.sources.values import Where, children, is_array, length_of, plain

MARKS = ("observations", "actions", "rewards", "dones", "pos", "full", "buffer_size", "n_envs")
COLUMNS = ("observations", "next_observations", "actions", "rewards", "dones", "timeouts")
# HER's own index of the episodes, which the flags repeat.
BOOKKEEPING = ("ep_start", "ep_length")


def recognises(holder: Holder) -> bool:
    return holder.has(*MARKS)


def read(holder: Holder, options: ReadOptions, used: set[Where]) -> Table:
    keys = [key for key in COLUMNS if holder.get(key) is not None]
    table, _ = table_of_columns({key: holder.members[key] for key in keys})
    if absent := [key for key in MARKS[:4] if key not in table.slots or not table.slots[key].parts]:
        raise InputError(f"the buffer is damaged: its {absent[0]} are not an array of numbers")
    used.update(holder.paths(*keys, *BOOKKEEPING, "infos"))
    size, position, lanes = table.rows, holder.integer("pos", 0, table.rows), holder.integer("n_envs", 1)
    columns = [part for slot in table.slots.values() for part in slot.parts.values()]
    if any(column.shape[1:2] != (lanes,) for column in columns):
        raise InputError(f"the buffer's arrays do not all have an axis for its {counted(lanes, 'environment')}")
    full, saves_memory = holder.is_set("full"), "next_observations" not in table.slots
    if saves_memory:
        _add_next_observations(table, position)
    _add_infos(table, holder, lanes)
    # With one array for both, the slot at the cursor holds the newest next observation, and no row.
    spans = [(position + saves_memory, size), (0, position)] if full else [(0, position)]
    table.rearrange([[(min(start, stop), stop) for start, stop in spans]])
    if not table.rows:
        raise InputError("the buffer is empty")
    table.starts_lost = full
    separate_lanes(table, lanes)
    table.layout = f"a Stable-Baselines3 buffer of {counted(table.rows, 'row')}"
    if full and position:
        table.remarks.note(f"unrolled the ring, oldest row first: pos is {position:,}")
    if not holder.is_set("handle_timeout_termination"):
        table.remarks.warn("the buffer did not record time limits, so every done is taken for a terminal")
    _restore_actions(table, holder, unscale=options.unscale_actions)
    return table


def _add_next_observations(table: Table, position: int) -> None:
    """With optimize_memory_usage, the next slot holds the next observation, until a reset overwrites it."""
    following = table.slots["observations"].through(lambda column: spans_of(column, [(1, table.rows), (0, 1)]))
    lost = table.slots["dones"].column[:] != 0
    lost[position - 1] = False
    table.slots["next_observations"] = replace(following, label="next_observations", missing=lost)


def _add_infos(table: Table, holder: Holder, lanes: int) -> None:
    infos = holder.get("infos")
    if isinstance(infos, list) and len(infos) == table.rows and all(length_of(step) == lanes for step in infos):
        slot = stack_slot("infos", [info for step in infos for info in step], table.remarks)
        if slot.parts:
            table.slots["infos"] = slot.through(lambda column: column[:].reshape(-1, lanes, *column.shape[1:]))


def _restore_actions(table: Table, holder: Holder, *, unscale: bool) -> None:
    actions, space = table.slots["actions"], children(holder.get("action_space"))
    if "n" in space and actions.is_scalar:
        table.slots["actions"] = actions.through(lambda column: reshaped(column, ()))
    low, high = (plain(space.get(bound)) for bound in ("low", "high"))
    if not (
        is_array(low) and is_array(high) and low.size == high.size == actions.width and np.isfinite([low, high]).all()
    ):
        if unscale:
            raise LayoutError("--unscale-actions needs a bounded Box action space, which this buffer does not have")
        return
    low, high = low.reshape(-1), high.reshape(-1)
    bounds = f"[{low.min():g}, {high.max():g}]"
    beyond = len(rows_where(actions.column, lambda rows: np.abs(rows).max(axis=1) > 1 + 1e-6))
    if unscale and beyond:
        raise LayoutError(f"--unscale-actions does not fit: {counted(beyond, 'action')} lie outside [-1, 1] already")
    if unscale:
        restored = Mapped(actions.column, lambda rows: (low + (rows + 1) / 2 * (high - low)).astype(rows.dtype))
        table.slots["actions"] = replace(actions, parts={"": restored})
        table.remarks.note(f"scaled the actions from [-1, 1] back to the action space's {bounds}")
    elif not beyond and ((low != -1).any() or (high != 1).any()):
        table.remarks.note(
            f"the actions are kept as stored, within [-1, 1], but the action space is {bounds}; Stable-Baselines3's "
            "algorithms store them rescaled, which --unscale-actions undoes"
        )
