"""TorchRL's buffers: what follows each step is under `next`, and the counters are in files beside the storage."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from replaycli.errors import LayoutError
from replaycli.reporting import counted
from replaycli.sources.facts import Fact
from replaycli.sources.layout import ENVIRONMENTS, WHOLE_COLUMNS
from replaycli.sources.source import ReadOptions
from replaycli.sources.tables.building import episodes_in_columns
from replaycli.sources.tables.columnar import Columns, table_of_columns
from replaycli.sources.tables.episodes import table_of_episodes
from replaycli.sources.tables.holder import Counters, Holder
from replaycli.sources.tables.stacking import series_slot, stack_slot
from replaycli.sources.tables.table import Table
from replaycli.sources.values import children, nested, plain

COUNTERS = ("len", "cursor")
FLAGS = ("done", "terminated", "truncated")
NOT_OBSERVATIONS = (*FLAGS, "reward", "action", "step_count", "is_init", "episode_reward", "collector", "index")


def recognises(holder: Holder) -> bool:
    steps = _steps_in(_storage_of(holder)[1])
    steps = _steps_in(steps[0]) if isinstance(steps, list) and steps else steps
    return isinstance(steps, Mapping) and "action" in steps and isinstance(plain(steps.get("next")), Mapping)


def read(holder: Holder, options: ReadOptions) -> Table:
    storage, stored = _storage_of(holder)
    steps, facts = _steps_in(stored), list[Fact]()
    if isinstance(steps, list):
        steps = nested(
            {key[1:]: part for key, part in stack_slot("", list(map(_steps_in, steps)), facts).parts.items()}
        )
    columns = _columns(steps)
    numbers = {**storage.child("storage_metadata").counters().numbers, **storage.counters().numbers}
    numbers |= {
        **holder.child("writer").child("metadata").counters().numbers,
        **holder.child("_writer").counters().numbers,
    }
    numbers = {name: value for key, value in numbers.items() if (name := key.strip("_").partition("__")[0]) in COUNTERS}
    batch: tuple[int, ...] = getattr(columns.get("reward", columns.get("done")), "shape", ())[:-1]
    proposed: dict[str, Any] = {"written": "len"} if "len" in numbers else {}
    if len(batch) == 2 and not _time_comes_first(columns):
        # Each item is a stretch of steps, and the counters count items.
        items = episodes_in_columns(columns, ())[: numbers.get("len")]
        oldest = numbers.get("cursor", 0) % max(len(items), 1)
        table = replace(table_of_episodes(items[oldest:] + items[:oldest]), episodic=False)
    else:
        if len(batch) == 2:
            proposed["axes"] = (*WHOLE_COLUMNS, ENVIRONMENTS)
            numbers |= {"len": numbers["len"] // batch[1]} if "len" in numbers and "_len" not in storage.members else {}
        table = replace(
            table_of_columns(Columns(columns), storage.where), counters=Counters(numbers), proposed=proposed
        )
    used = storage.paths(*(["_storage"] if storage.has("_storage") else set(storage.members) - {"storage_metadata"}))
    description = f"a TorchRL buffer of {counted(table.rows, 'row')}"
    return replace(table, description=description, facts=(*table.facts, *facts)).using(*used)


def _storage_of(holder: Holder) -> tuple[Holder, Any]:
    """The storage and its steps: in a folder from `dumps`, a pickle or `state_dict()`, or a bare TensorDict."""
    storage = next((holder.child(key) for key in ("storage", "_storage") if holder.child(key).members), holder)
    return storage, storage.get("_storage") if storage.has("_storage") else storage.members


def _steps_in(stored: Any) -> Any:
    """`state_dict()` joins nested keys with dots."""
    stored = plain(stored)
    return (
        nested({key.replace(".", "/"): one for key, one in children(stored).items()})
        if isinstance(stored, Mapping)
        else stored
    )


def _columns(steps: Mapping[str, Any]) -> dict[str, Any]:
    now = {key: plain(value) for key, value in steps.items() if key not in ("next", "storage_metadata")}
    after = {key: plain(value) for key, value in children(plain(steps["next"])).items()}
    observed = [key for key in now if key in after and key not in NOT_OBSERVATIONS]
    if not observed:
        raise LayoutError("no key is both at the top and under next, so nothing shows which are the observations")
    columns: dict[str, Any] = {}
    for name, side in (("observations", now), ("next_observations", after)):
        columns[name] = side[observed[0]] if len(observed) == 1 else {key: side[key] for key in observed}
    columns |= {key: value for key, value in after.items() if key in (*FLAGS, "reward")}
    # Flags at the top describe the state before the step if there are others under next; `index` is the slot's number.
    skipped = (*observed, "index", *columns, *(FLAGS if after.keys() & set(FLAGS) else ()))
    columns |= {key: value for key, value in now.items() if key not in skipped}
    return columns | {f"next_{key}": value for key, value in after.items() if key not in (*observed, *FLAGS, "reward")}


def _time_comes_first(columns: Mapping[str, Any]) -> bool:
    """A storage with ndim=2 is (steps, environments); a rollout, or a storage of trajectories, has time second."""
    now, after = (series_slot("", columns[key], []).column[0:8][:, :8] for key in ("observations", "next_observations"))
    return bool((after[:-1] == now[1:]).sum() * now[:, 1:].size > (after[:, :-1] == now[:, 1:]).sum() * now[1:].size)
