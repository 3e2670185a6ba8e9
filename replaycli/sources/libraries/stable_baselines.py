"""Stable-Baselines3's replay buffers: rings of shape (steps, environments, ...)."""

from dataclasses import replace

import numpy as np

from replaycli.errors import InputError, LayoutError
from replaycli.reporting import counted
from replaycli.sources.arrangement import split_environments
from replaycli.sources.columns import Mapped, reshaped, rows_where, spans_of
from replaycli.sources.layout import GAPPED, ReadOptions
from replaycli.sources.pickles.stand_ins import UnsupportedError
from replaycli.sources.tables.buffer_object import Container
from replaycli.sources.tables.columnar import table_of_columns
from replaycli.sources.tables.stacking import stack_slot
from replaycli.sources.tables.table import Table
from replaycli.sources.values import LISTS, children, is_array, length_of, plain, plain_members

REQUIRED = ("observations", "actions", "rewards", "pos", "full", "buffer_size")
# A buffer also has one of these sets: with next observations, without them, or as a RolloutBuffer.
KINDS = (("dones", "next_observations"), ("dones", "optimize_memory_usage"), ("generator_ready",))
COLUMNS = ("observations", "next_observations", "actions", "rewards", "dones", "timeouts")
# HER's own index of the episodes, which the flags repeat.
BOOKKEEPING = ("ep_start", "ep_length")
GOAL_KEYS = ("observation", "achieved_goal", "desired_goal")


def recognises(saved: Container) -> bool:
    # Homemade buffers share these names, but seldom the axis for environments.
    return (
        saved.has(*REQUIRED)
        and getattr(saved.get("rewards"), "shape", ())[1:] == (saved.numbers().get("n_envs", 1),)
        and any(saved.has(*keys) for keys in KINDS)
    )


def read(saved: Container, options: ReadOptions) -> Table:
    if saved.has("generator_ready"):
        raise UnsupportedError(
            "it is a Stable-Baselines3 RolloutBuffer, which can't tell terminals from time limits, and whose rewards "
            "have value estimates added at time limits; record the steps in a ReplayBuffer instead"
        )
    if (inner := saved.child("replay_buffer")).has(*REQUIRED):
        # HER with offline sampling: its own arrays only repeat the running episode.
        table = read(inner, options).with_fact("hindsight").with_used(*saved.paths(*COLUMNS, "_buffer"))
        return replace(table, library_layout={"order": GAPPED})
    table = _read_old_her(saved) if saved.has("episode_lengths", "info_buffer") else _read_ring(saved)
    if not saved.is_set("handle_timeout_termination") and not table.slot("infos/TimeLimit.truncated"):
        table = table.with_fact("no_time_limits")
    table = _with_actions_restored(table, saved, unscale=options.pins.get("unscale_actions", False))
    return table.described_as("a Stable-Baselines3 buffer").with_used(*saved.paths(*COLUMNS, *BOOKKEEPING, "infos"))


def _read_ring(saved: Container) -> Table:
    """The written rows, oldest first, one environment after another."""
    size, n_envs = saved.get("rewards").shape
    # A subclass may have further columns, such as costs.
    columns = {
        key: value
        for key, value in plain_members(saved.members).items()
        if key in COLUMNS or (is_array(value) and value.shape[:2] == (size, n_envs) and key not in BOOKKEEPING)
    }
    if n_envs == 1 and is_array(actions := columns["actions"]) and len(actions.shape) == 2:
        # The first DictReplayBuffers had no axis for environments here.
        columns["actions"] = reshaped(actions, (1, actions.shape[1]))
    table, position = table_of_columns(columns, saved.where), saved.integer("pos", 0, size)
    if absent := [key for key in (*REQUIRED[:3], "dones") if key not in table.slots or not table.slots[key].parts]:
        raise InputError(f"the buffer's {absent[0]} are not an array of numbers")
    if any(part.shape[1:2] != (n_envs,) for slot in table.slots.values() for part in slot.parts.values()):
        raise InputError(f"the buffer's arrays do not all have an axis for its {counted(n_envs, 'environment')}")
    full, saves_memory = saved.is_set("full"), "next_observations" not in table.slots
    if saves_memory:
        # With optimize_memory_usage, the next slot holds the next observation, until a reset overwrites it.
        following = table.slots["observations"].with_view(lambda column: spans_of(column, [(1, size), (0, 1)]))
        lost = table.slots["dones"].column[:] != 0
        lost[position - 1] = False
        table = table.with_slot(replace(following, label="next_observations", missing=lost))
    infos, facts = saved.get("infos"), list(table.facts)
    if isinstance(infos, LISTS) and len(infos) == size and all(length_of(step) == n_envs for step in infos):
        slot = stack_slot("infos", [info for step in infos for info in step], facts)
        slot = slot.with_view(lambda column: column[:].reshape(-1, n_envs, *column.shape[1:]))
        table = replace(table.with_slot(slot) if slot.parts else table, facts=tuple(facts))
    # With one array for both, the slot at the cursor holds the newest next observation, and no row.
    spans = [(min(position + saves_memory, size), size), (0, position)] if full else [(0, position)]
    table = replace(table.rearranged([spans]), starts_lost=full)
    if not table.rows:
        raise InputError("the buffer is empty")
    table = table.with_fact("unrolled", key="pos", value=position) if full and position else table
    return split_environments(table, n_envs)


def _read_old_her(saved: Container) -> Table:
    """Up to 1.7, HER keeps padded episodes, `pos` counts those, and an episode may end without `done`."""
    name = "_buffer" if saved.has("_buffer") else "buffer"
    stored, lengths = plain_members(saved.get(name)), saved.integers("episode_lengths")
    position, running = saved.integer("pos", 0, len(lengths) - 1), saved.integer("current_idx", 0)
    finished = [*range(position, len(lengths) if saved.is_set("full") else 0), *range(position)]
    # The running episode has overwritten the first steps of the oldest.
    steps = [(number, step) for number in finished for step in range(running * (number == position), lengths[number])]
    ends = [step == lengths[number] - 1 for number, step in steps] + [False] * running
    # The oldest episode's infos are cleared as soon as it is overwritten.
    kept_infos = [plain(infos) for infos in saved.get("info_buffer")]
    infos = [None if running and n == position else kept_infos[n][step : step + 1] for n, step in steps]
    infos += [[info] for info in kept_infos[position][:running]]
    steps += [(position, step) for step in range(running)]
    if not steps:
        raise InputError("the buffer is empty")
    rows = {key: column[:][tuple(np.transpose(steps))] for key, column in stored.items()}
    columns = {
        "actions": rows["action"],
        "rewards": rows["reward"],
        "dones": rows["done"],
        "observations": {key: rows[key][:, 0] for key in GOAL_KEYS},
        "next_observations": {key: rows[f"next_{key.replace('observation', 'obs')}"][:, 0] for key in GOAL_KEYS},
        "episode_ends": np.array(ends),
        # Each step has a list, with the info of its one environment.
        "infos": [info[0][0] if info and info[0] else {} for info in infos],
    }
    table = table_of_columns(columns, saved.where).with_used(*saved.paths(name, "info_buffer"))
    is_cut = steps[0][1] > 0
    if is_cut and not saved.is_set("handle_timeout_termination"):
        table = table.with_fact("first_end_unknown")
    return replace(table, starts_lost=is_cut)


def _with_actions_restored(table: Table, saved: Container, *, unscale: bool) -> Table:
    """Makes discrete actions scalars. Box actions are stored in [-1, 1], and `unscale` maps them back."""
    actions, space = table.slots["actions"], children(saved.get("action_space"))
    if "n" in space and actions.is_scalar:
        table = replace(table, slots={**table.slots, "actions": actions.with_view(lambda column: reshaped(column, ()))})
    low, high = (one[:] if is_array(one := plain(space.get(bound))) else one for bound in ("low", "high"))
    has_bounds = is_array(low) and is_array(high) and low.size == high.size == actions.width
    if not (has_bounds and np.isfinite([low, high]).all()):
        if unscale:
            raise LayoutError("--unscale-actions needs a bounded Box action space, which this buffer does not have")
        return table
    low, high = low.reshape(-1), high.reshape(-1)
    bounds = f"[{low.min():g}, {high.max():g}]"
    beyond = len(rows_where(actions.column, lambda rows: np.abs(rows).max(axis=1) > 1 + 1e-6))
    if not unscale:
        seems_scaled = not beyond and ((low != -1).any() or (high != 1).any())
        # The bounds are then the environment's, but perhaps not those of the stored actions.
        return replace(table, card={"action_space": None}).with_fact("scaled", bounds=bounds) if seems_scaled else table
    if beyond:
        raise LayoutError(f"--unscale-actions does not fit: {counted(beyond, 'action')} lie outside [-1, 1] already")
    restored = Mapped(actions.column, lambda rows: (low + (rows + 1) / 2 * (high - low)).astype(rows.dtype))
    slots = {**table.slots, "actions": replace(actions, parts={"": restored})}
    return replace(table, slots=slots).with_fact("unscaled", bounds=bounds)
