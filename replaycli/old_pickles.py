"""Loads the buffers and samplers that release 0.1 pickled, by the names of its modules and private classes.

Today's pickles name only public classes, so this does not grow. The private classes of modules that are gone load as
`Record`s, and `upgrade_sampler` picks today's plain state out of them. The names in `KEPT` must stay where they are,
and no new module may take a name in `GONE`.
"""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# The key of a sampler's private parts in its state. It is no identifier, so no subclass has such an attribute.
SAMPLER_PARTS = "replaycli parts"

GONE = {
    "replaycli.operations.editing",
    "replaycli.plots.maps",
    "replaycli.sampling.births",
    "replaycli.sampling.chains",
    "replaycli.sampling.extremes",
    "replaycli.sampling.following",
    "replaycli.sampling.groups",
    "replaycli.sampling.randomness",
    "replaycli.store.live.following",
    "replaycli.store.shard_metadata",
    "replaycli.store.shard_sets",
    "replaycli.store.shards",
}
NOW_PUBLIC = ("Edited", "Heatmap", "Panel", "ShardedBuffer")
KEPT = {
    "replaycli.expressions.expression": ["Expression"],
    "replaycli.sampling.finished": ["FinishedPopulation"],
    "replaycli.sampling.partitioned": ["PartitionedSampler", "_Layout"],
    "replaycli.sampling.population": ["Criteria"],
    "replaycli.sampling.priorities": ["Priorities"],
    "replaycli.sampling.prioritized": ["PrioritizedSampler"],
    "replaycli.sampling.schedule": ["Schedule"],
    "replaycli.sampling.sum_tree": ["SumTree"],
    "replaycli.sampling.uniform": ["UniformSampler"],
    "replaycli.sampling.windows": ["Episodes", "FrameStack", "Needs", "NStep", "Steps"],
    "replaycli.schema": ["Field"],
    "replaycli.store.file_buffer": ["FileBuffer"],
    "replaycli.store.live.buffer": ["_follow"],
    "replaycli.store.live.snapshot": ["Snapshot"],
    "replaycli.store.live.state": ["State"],
    "replaycli.store.metadata": ["Metadata"],
}


def install() -> None:
    """Make the modules in `GONE` importable."""
    sys.meta_path.append(_GoneModules())


class Record(dict[str, Any]):
    """The attributes of an object whose class is gone. A function that is gone gives an empty one."""

    def __init__(self, *arguments: object) -> None:
        super().__init__()

    def __setstate__(self, state: dict[str, Any] | tuple[int, dict[str, Any]]) -> None:
        # A random stream came with the id of the process that pickled it.
        self.update(state if isinstance(state, dict) else {"sender": state[0], **state[1]})


def upgrade_sampler(state: dict[str, Any]) -> dict[str, Any]:
    """A sampler's state as `Sampler.__getstate__` gives it today."""
    if "_population" not in state:
        return state
    stream, population = state["_stream"], state["_population"]
    replaced = ("_criteria", "_stream", "_population", "_layout", "_unsettled")
    parts = {
        "criteria": vars(state["_criteria"]),
        "stream": {
            "generator": stream["generator"].bit_generator.state,
            "lineage": stream["_lineage"],
            "copies": stream["_copies"],
            "sender": stream["sender"],
        },
        # The population of a live buffer was pickled as a call of a function that is gone.
        "index": None if isinstance(population, Record | None) else _index_of(vars(population)),
    }
    return {name: value for name, value in state.items() if name not in replaced} | {SAMPLER_PARTS: parts}


def upgrade_schedule(schedule: object) -> dict[str, Any]:
    """The schedule of a `ReplayDataset`, as the keywords that make it today."""
    return schedule if isinstance(schedule, dict) else {name.lstrip("_"): one for name, one in vars(schedule).items()}


def _index_of(population: dict[str, Any]) -> dict[str, Any]:
    """From the attributes of a `FinishedPopulation`, what its `index` gives today."""
    rule, priorities, chains = population["_rule"], population["priorities"], population.get("_succession")
    return {
        "rows": population["_rows"],
        "partition": rule and rule.text,
        "left_out": population["_left_out"],
        "groups": [(group["_ends"], group["_shifts"], group["_rows"]) for group in population["_uniform"]],
        "chains": chains and (chains["_bounds"], chains["_opens"], chains["_leads"]),
        "priorities": priorities and (priorities.raw, priorities.sides),
    }


class _GoneModules:
    """The finder and loader of the modules in `GONE`."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in GONE else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = _old_name


def _old_name(name: str) -> object:
    if name.startswith("__"):
        raise AttributeError(name)
    return getattr(sys.modules["replaycli"], name) if name in NOW_PUBLIC else Record
