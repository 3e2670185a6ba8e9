"""TorchRL's buffers and rollouts: what follows each step is under `next`, and the counters count the first axis."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from replaycli.episodes.succession import same_states
from replaycli.errors import InputError
from replaycli.schema import Array
from replaycli.sources.arrangement import items_in_use
from replaycli.sources.columns import rows_in_use
from replaycli.sources.facts import Fact, fact
from replaycli.sources.layout import ENVIRONMENTS, GAPPED, WHOLE_COLUMNS, ReadOptions
from replaycli.sources.pickles.stand_ins import UnsupportedError
from replaycli.sources.tables.buffer_object import Container
from replaycli.sources.tables.columnar import episodes_in_columns, table_of_columns, table_of_episodes
from replaycli.sources.tables.stacking import series_slot, stack_slot
from replaycli.sources.tables.table import Counters, Table
from replaycli.sources.values import LISTS, children, is_array, nested, numbered_members, plain, plain_members

COUNTERS = ("len", "cursor", "write_count")
FLAGS = ("done", "terminated", "truncated")
STATES = ("observations", "next_observations")
NOT_OBSERVATIONS = (*FLAGS, "reward", "action", "step_count", "is_init", "episode_reward", "collector", "index")
NOT_STEPS = ("storage_metadata", "__batch_size", "__device", "__tensordict__")
PACKED_KEYS = ("is_full", "shift", "_storage_shape")


def recognises(saved: Container) -> bool:
    storage, stored = _storage_of(saved)
    now, after = _before_and_after(stored[0] if isinstance(stored, LISTS) and stored else stored)
    has_action = "action" in now or ("done" in after and _has_agents(now))
    has_outcome = bool(_observation_keys(now, after)) or {"reward", "done"} <= after.keys()
    return _is_packed(storage) or (has_action and has_outcome)


def read(saved: Container, options: ReadOptions) -> Table:
    storage, stored = _storage_of(saved)
    if _is_packed(storage):
        raise UnsupportedError(
            "it was saved by TorchRL's Flat, Nested or H5 checkpointer, whose packing replaycli does not read; load it "
            "in TorchRL, set buffer.storage.checkpointer = TensorStorageCheckpointer(), and call buffer.dumps() again"
        )
    # These are where a folder, a pickle and a state_dict() keep them. A pickle has `len__context` for `_len`.
    owners = storage.child("storage_metadata"), storage, saved.child("writer").child("metadata")
    numbers = {
        name: value
        for owner in (*owners, saved.child("_writer"))
        for key, value in owner.counters().numbers.items()
        if (name := key.strip("_").partition("__")[0]) in COUNTERS
    }
    items, facts = list(map(_columns, stored if isinstance(stored, LISTS) else [stored])), list[Fact]()
    columns, is_stored = items[0], bool(numbers) or "index" in items[0]
    if len({_batch_shape(item) for item in items}) > 1:
        table = _of_stretches(items, _ring_counters(numbers, len(items)), is_stored=is_stored)
    else:
        if isinstance(stored, LISTS):
            columns = nested({key[1:]: part for key, part in stack_slot("", items, facts).parts.items()})
        table = _of_batch(columns, numbers, options, is_stored=is_stored)
    facts += [fact("not_kept", column=key, why="it is not per step") for key in columns if key not in table.slots]
    # MultiStep and its transform add this key.
    facts += [fact("summed")] * ("steps_to_next_obs" in columns)
    # TensorDictReplayBuffer writes each slot's own number there.
    if is_array(index := columns.get("index", ())) and _holds_slot_numbers(index[0:2]):
        table = replace(table, slots={key: slot for key, slot in table.slots.items() if key != "index"})
    used = storage.paths(*(["_storage"] if storage.has("_storage") else set(storage.members) - {"storage_metadata"}))
    return replace(table, facts=(*table.facts, *facts)).described_as("a TorchRL buffer").with_used(*used)


def _storage_of(saved: Container) -> tuple[Container, Any]:
    """The storage and its steps: in a folder from `dumps`, a pickle or `state_dict()`, or bare TensorDicts."""
    storage = next((saved.child(key) for key in ("storage", "_storage") if saved.child(key).members), saved)
    if storage.has("_storage"):
        return storage, storage.get("_storage")
    is_list = storage.child(next(iter(storage.members), "")).has("next", "action")
    numbered = (is_list and numbered_members(storage.members)) or {}
    return storage, list(numbered.values()) if len(numbered) == len(storage.members) else storage.members


def _is_packed(storage: Container) -> bool:
    return storage.has(*PACKED_KEYS) or storage.child("checkpoint").has(*PACKED_KEYS)


def _has_agents(now: Mapping[str, Any]) -> bool:
    return any("action" in _members(group) for group in now.values())


def _holds_slot_numbers(index: Array) -> bool:
    return all((values == slot).all() or not values.any() for slot, values in enumerate(index))


def _before_and_after(steps: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The values from before the step, and those under `next`."""
    now = _members(steps)
    if any(f"next.{key}" in now for key in now):
        # `state_dict()` joins nested keys with dots. Elsewhere a dot is part of a name.
        after = {key.removeprefix("next."): now.pop(key) for key in list(now) if key.startswith("next.")}
        now, after = (nested({key.replace(".", "/"): one for key, one in side.items()}) for side in (now, after))
    else:
        after = _members(now.pop("next", None))
    return now, after


def _members(steps: Any) -> dict[str, Any]:
    members = children(node) if isinstance(node := plain(steps), Mapping) else {}
    return {key: value for key, value in members.items() if key not in NOT_STEPS}


def _observation_keys(now: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    return [key for key in now if key in after and key not in NOT_OBSERVATIONS]


def _columns(steps: Any) -> dict[str, Any]:
    """A TensorDict's values as columns. The keys that are both at the top and under `next` are the observations."""
    now, after = map(plain_members, _before_and_after(steps))
    if "action" not in now and _has_agents(now):
        groups = [key for key, group in now.items() if "action" in _members(group)]
        now, after = (_ungrouped(side, groups) for side in (now, after))
        now = {key: value for key, value in now.items() if key.removeprefix("agents_") not in FLAGS}
    observed, columns = _observation_keys(now, after), {}
    for name, side in zip(STATES, (now, after), strict=True) if observed else ():
        columns[name] = side[observed[0]] if len(observed) == 1 else {key: side[key] for key in observed}
    columns |= {key: value for key, value in after.items() if key in (*FLAGS, "reward")}
    # Flags at the top describe the state before the step, if there are others under next.
    skipped = (*observed, *(FLAGS if after.keys() & set(FLAGS) else ()))
    columns |= {f"root_{key}" if key in columns else key: value for key, value in now.items() if key not in skipped}
    return columns | {f"next_{key}": value for key, value in after.items() if key not in (*observed, *FLAGS, "reward")}


def _ungrouped(side: dict[str, Any], groups: list[str]) -> dict[str, Any]:
    """With the keys of groups of agents at the top. Of several groups, each key holds a dict by group."""
    found = {key: value for key, value in side.items() if key not in groups}
    members = {group: _members(side.get(group)) for group in groups}
    for key in dict.fromkeys(key for own in members.values() for key in own):
        values = {group: own[key] for group, own in members.items() if key in own}
        # The flags at the top are those for all agents, and show the batch's axes.
        found[f"agents_{key}" if key in side else key] = values if len(groups) > 1 else values[groups[0]]
    return found


def _batch_shape(columns: Mapping[str, Any]) -> tuple[int, ...]:
    """The batch axes, as the shape of the flag or the reward shows them."""
    shape: tuple[int, ...] = getattr(columns.get("done", columns.get("reward")), "shape", ())
    return shape[:-1] if shape[-1:] == (1,) else shape


def _ring_counters(numbers: Mapping[str, int], size: int) -> dict[str, int]:
    """`len`, and a `cursor` that equals it unless the ring has wrapped."""
    length = min(numbers.get("len", size), size)
    has_wrapped = length == size and numbers.get("write_count") != size
    return {"len": length, "cursor": numbers.get("cursor", length) if has_wrapped else length}


def _of_batch(columns: dict[str, Any], numbers: dict[str, int], options: ReadOptions, *, is_stored: bool) -> Table:
    """Columns of (steps), of (steps, environments), or of stretches: (items, steps) or (items, environments, steps)."""
    table, batch = table_of_columns(columns, ()), _batch_shape(columns)
    size, width = table.rows, int(np.prod(batch[1:]))
    by_step = len(batch) < 2 or _time_comes_first(columns)
    if len(batch) == 2 and "axes" in options.pins:
        by_step = options.pins["axes"][-1] == ENVIRONMENTS
    # With ndim=2, `len` counts steps, where the cursor still counts the first axis.
    length = numbers.get("len", 0)
    is_unwrapped = length < size or numbers.get("write_count", 0 if by_step else size) < size
    if length > size or (is_unwrapped and 0 < length == width * numbers.get("cursor", by_step * length // width)):
        numbers = {**numbers, "len": length // width}
    if not by_step:
        ring = _ring_counters({"len": items_in_use(table), **numbers}, size)
        return _of_stretches(episodes_in_columns(columns, (), ring["len"]), ring, is_stored=is_stored)
    if len(batch) > 2:
        raise UnsupportedError("its environments lie along several axes; flatten them into one, and save it again")
    layout: dict[str, Any] = {"axes": (*WHOLE_COLUMNS, ENVIRONMENTS)} if len(batch) == 2 else {}
    layout |= {key: name for key, name in (("written", "len"), ("cursor", "cursor")) if name in numbers}
    ring = _ring_counters(numbers, size)
    if len(batch) < 2 and (ids := table.slot("collector/traj_ids")):
        # A collector's batches, flattened, leave each trajectory and come back to it, which is no reset.
        order = np.roll(ids.column[0 : ring["len"]].reshape(-1), -ring["cursor"])
        layout |= {"order": GAPPED} if np.count_nonzero(np.diff(order)) >= len(np.unique(order)) else {}
    counters = Counters({name: value for name, value in ring.items() if name in numbers})
    return replace(table, counters=counters, library_layout=layout, used=frozenset())


def _time_comes_first(columns: Mapping[str, Any]) -> bool:
    """Whether next states lead along the first axis more often than along the last, among a few steps."""
    batch = _batch_shape(columns)
    if batch[1:] == (1,):
        return True
    if not all(name in columns for name in STATES):
        raise UnsupportedError("it has several batch axes, and no next observations to show which of them is time")
    now, after = (
        np.concatenate(
            [part[0:8].reshape(-1, *batch[1:], int(np.prod(part.shape[len(batch) :])))[:, :32] for part in parts], -1
        )
        for parts in (series_slot("", columns[name], []).sorted_parts for name in STATES)
    )

    def share(axis: int) -> float:
        earlier, later = np.moveaxis(after, axis, 0)[:-1], np.moveaxis(now, axis, 0)[1:]
        written = earlier.any(axis=-1) & later.any(axis=-1)
        return float(same_states(earlier[written], later[written]).sum() / max(written.sum(), 1))

    return share(0) >= share(-2) and batch[0] > 1


def _of_stretches(items: list[Any], ring: Mapping[str, int], *, is_stored: bool) -> Table:
    """Reads items that each hold consecutive steps, which may begin and end anywhere in an episode."""
    if not items:
        raise InputError("the buffer is empty")
    items = items[ring["cursor"] :] + items[: ring["cursor"]]
    while len(_batch_shape(items[0])) > 1:
        items = [stretch for item in items for stretch in episodes_in_columns(item, ())]
    table = _without_padding(replace(table_of_episodes(items), episodic=False))
    flags = [table.slots[key] for key in FLAGS if key in table.slots]
    is_open = ~np.any([flag.values_at(table.last_rows).any(axis=1) for flag in flags], axis=0)
    if environments := _environment_count(table, is_open):
        pieces = [table.spans[first::environments] for first in range(environments)]
        table = table.rearranged(pieces).with_fact("joined", count=environments)
        lost = ring["cursor"] != ring["len"]
    else:
        # Stored slices look just like rollouts that were stopped.
        lost = bool(is_open.any()) and (is_stored or "collector" in table.slots)
    if counts := table.slots.get("step_count"):
        return replace(table, starts_lost=counts.values_at(table.bounds[:-1])[:, 0] != 0)
    if firsts := table.slots.get("is_init"):
        return replace(table, starts_lost=firsts.values_at(table.bounds[:-1])[:, 0] == 0)
    return replace(table.with_fact("stretches") if lost and not environments else table, starts_lost=lost)


def _without_padding(table: Table) -> Table:
    """`split_trajectories` pads with zeros, and marks the true steps. Another column may be called mask too."""
    mask = table.slot("collector/mask") or table.slot("mask")
    if mask is None or not mask.is_scalar:
        return table
    cuts = [(start, start + int(np.count_nonzero(mask.column[start:stop])), stop) for start, stop in table.spans]
    columns = [part for slot in table.step_slots for part in slot.parts.values()]
    if any(rows_in_use(column, cut, stop) for _, cut, stop in cuts for column in columns):
        return table
    kept = table.rearranged([[(start, cut)] for start, cut, _ in cuts])
    kept = replace(kept, slots={key: slot for key, slot in kept.slots.items() if key != mask.label})
    return kept.with_fact("padding", key=mask.label, count=table.rows - kept.rows)


def _environment_count(table: Table, is_open: Array) -> int:
    """The lag in items at which every unfinished item goes on, as with a collector's environments; or else 0."""
    if not all(name in table.slots for name in STATES):
        return 0
    firsts = table.slots["observations"].values_at(table.bounds[:-1])
    lasts = table.slots["next_observations"].values_at(table.last_rows)
    unfinished = np.flatnonzero(is_open)
    for lag in range(1, len(firsts) // 2 + 1):
        items = unfinished[: np.searchsorted(unfinished, len(firsts) - lag)]
        # Trying one item first keeps the search linear.
        if len(items) and all(same_states(lasts[some], firsts[some + lag]).all() for some in (items[:1], items)):
            return lag
    return 0
