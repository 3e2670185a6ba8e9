"""Stable-Baselines3's replay buffers: rings of shape (steps, environments, ...)."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from replaycli.errors import InputError, LayoutError
from replaycli.reporting import counted
from replaycli.schema import Array
from replaycli.sources.arranging import separated
from replaycli.sources.columns import Mapped, reshaped, rows_where, spans_of
from replaycli.sources.source import ReadOptions
from replaycli.sources.tables.columnar import Columns, table_of_columns
from replaycli.sources.tables.holder import Holder
from replaycli.sources.tables.stacking import stack_slot
from replaycli.sources.tables.table import Table
from replaycli.sources.values import children, is_array, length_of, plain

MARKS = ("observations", "actions", "rewards", "dones", "pos", "full", "buffer_size", "n_envs")
COLUMNS = ("observations", "next_observations", "actions", "rewards", "dones", "timeouts")
# HER's own index of the episodes, which the flags repeat.
BOOKKEEPING = ("ep_start", "ep_length")
GOAL_KEYS = ("observation", "achieved_goal", "desired_goal")


def recognises(holder: Holder) -> bool:
    return holder.has(*MARKS)


def read(holder: Holder, options: ReadOptions) -> Table:
    table = _read_old_her(holder) if holder.has("_buffer", "episode_lengths") else _read_ring(holder)
    if not holder.is_set("handle_timeout_termination"):
        table = table.noting("no_time_limits")
    table = replace(table, description=f"a Stable-Baselines3 buffer of {counted(table.rows, 'row')}")
    table = _with_actions_restored(table, holder, unscale=options.pins.get("unscale_actions", False))
    return table.using(*holder.paths(*COLUMNS, *BOOKKEEPING, "infos", "_buffer", "info_buffer"))


def _read_ring(holder: Holder) -> Table:
    table = table_of_columns(Columns({key: holder.members[key] for key in COLUMNS if holder.has(key)}), holder.where)
    if absent := [key for key in MARKS[:4] if key not in table.slots or not table.slots[key].parts]:
        raise InputError(f"the buffer's {absent[0]} are not an array of numbers")
    size, position, lanes = table.rows, holder.integer("pos", 0, table.rows), holder.integer("n_envs", 1)
    if any(part.shape[1:2] != (lanes,) for slot in table.slots.values() for part in slot.parts.values()):
        raise InputError(f"the buffer's arrays do not all have an axis for its {counted(lanes, 'environment')}")
    full, saves_memory = holder.is_set("full"), "next_observations" not in table.slots
    if saves_memory:
        # With optimize_memory_usage, the next slot holds the next observation, until a reset overwrites it.
        following = table.slots["observations"].through(lambda column: spans_of(column, [(1, size), (0, 1)]))
        lost = table.slots["dones"].column[:] != 0
        lost[position - 1] = False
        table = table.with_slot(replace(following, label="next_observations", missing=lost))
    infos, facts = holder.get("infos"), list(table.facts)
    if isinstance(infos, list) and len(infos) == size and all(length_of(step) == lanes for step in infos):
        slot = stack_slot("infos", [info for step in infos for info in step], facts)
        slot = slot.through(lambda column: column[:].reshape(-1, lanes, *column.shape[1:]))
        table = replace(table.with_slot(slot) if slot.parts else table, facts=tuple(facts))
    # With one array for both, the slot at the cursor holds the newest next observation, and no row.
    spans = [(min(position + saves_memory, size), size), (0, position)] if full else [(0, position)]
    table = replace(table.rearranged([spans]), starts_lost=full)
    if not table.rows:
        raise InputError("the buffer is empty")
    return separated(table.noting("unrolled", key="pos", value=position) if full and position else table, lanes)


def _read_old_her(holder: Holder) -> Table:
    """Up to 1.7, HER keeps padded episodes in `_buffer`, `pos` counts episodes, and `done` leaves out time limits."""
    stored, lengths = (
        {key: plain(one) for key, one in children(holder.get("_buffer")).items()},
        holder.integers("episode_lengths"),
    )
    position, running = holder.integer("pos", 0, len(lengths) - 1), holder.integer("current_idx", 0)
    # The running episode is overwriting the oldest.
    order = [
        *range(position + bool(running), len(lengths) if holder.is_set("full") else 0),
        *range(position + bool(running)),
    ]
    lengths[position] = running or lengths[position]
    if not order:
        raise InputError("the buffer is empty")

    def rows(key: str) -> Array:
        steps = np.concatenate([stored[key][number, : lengths[number]] for number in order])
        return steps[:, 0] if key != "action" else steps

    columns: dict[str, Any] = {
        name: rows(key) for name, key in [("actions", "action"), ("rewards", "reward"), ("terminals", "done")]
    }
    columns["observations"] = {key: rows(key) for key in GOAL_KEYS}
    columns["next_observations"] = {
        key: rows("next_obs" if key == "observation" else f"next_{key}") for key in GOAL_KEYS
    }
    ends = np.cumsum([lengths[number] for number in order])[: len(order) - bool(running)] - 1
    columns["episode_ends"] = np.isin(np.arange(len(columns["actions"])), ends)
    return table_of_columns(Columns(columns), holder.where)


def _with_actions_restored(table: Table, holder: Holder, *, unscale: bool) -> Table:
    actions, space = table.slots["actions"], children(holder.get("action_space"))
    if "n" in space and actions.is_scalar:
        table = replace(table, slots={**table.slots, "actions": actions.through(lambda column: reshaped(column, ()))})
    low, high = (plain(space.get(bound)) for bound in ("low", "high"))
    if not (
        is_array(low) and is_array(high) and low.size == high.size == actions.width and np.isfinite([low, high]).all()
    ):
        if unscale:
            raise LayoutError("--unscale-actions needs a bounded Box action space, which this buffer does not have")
        return table
    low, high = low.reshape(-1), high.reshape(-1)
    bounds = f"[{low.min():g}, {high.max():g}]"
    beyond = len(rows_where(actions.column, lambda rows: np.abs(rows).max(axis=1) > 1 + 1e-6))
    if unscale and beyond:
        raise LayoutError(f"--unscale-actions does not fit: {counted(beyond, 'action')} lie outside [-1, 1] already")
    if unscale:
        restored = Mapped(actions.column, lambda rows: (low + (rows + 1) / 2 * (high - low)).astype(rows.dtype))
        slots = {**table.slots, "actions": replace(actions, parts={"": restored})}
        return replace(table, slots=slots).noting("unscaled", bounds=bounds)
    return table.noting("scaled", bounds=bounds) if not beyond and ((low != -1).any() or (high != 1).any()) else table
