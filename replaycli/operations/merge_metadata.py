"""The metadata of a merged file. What all inputs agree on stays in place, and nothing else is lost."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from replaycli.operations.editing import joint_history
from replaycli.operations.normalize import STORED_UNDER
from replaycli.reporting import Reporter, listed
from replaycli.schema import DEFAULT_PARTITION_RULE, root_of
from replaycli.store.buffer import Buffer
from replaycli.store.metadata import Metadata, same_value

APART = "inputs"


def merged_metadata(buffers: Sequence[Buffer], reporter: Reporter) -> Metadata:
    """A value that is not the same in all goes to `inputs/K/NAME`, and an attribute that clashes to `NAME.K`."""
    everyone = [buffer.metadata for buffer in buffers]
    shared = {
        name
        for name, value in everyone[0].values.items()
        if root_of(name) != APART
        and all(name in one.values and same_value(one.values[name], value) for one in everyone)
    }
    values: dict[str, Any] = {}
    attributes: dict[str, dict[str, Any]] = {}
    for number, metadata in enumerate(everyone):
        own = {name: f"{APART}/{number}/{name}" for name in metadata.values if name not in shared}
        values |= {own.get(name, name): value for name, value in metadata.values.items()}
        for owner, found in metadata.attributes.items():
            inner = owner.removeprefix("metadata/")
            if inner != owner and not any(name == inner or name.startswith(f"{inner}/") for name in shared):
                owner = f"metadata/{APART}/{number}/{inner}"
            kept = attributes.setdefault(owner, {})
            for name, value in found.items():
                while not same_value(kept.setdefault(name, value), value):
                    name += f".{number}"
    if any(root_of(name) == STORED_UNDER and name not in shared for one in everyone for name in one.values):
        reporter.warn("the inputs were not normalized alike; merge first and then normalize, or use --stats-from")
    rule = _rule(buffers, reporter)
    for number, metadata in enumerate(everyone):
        if rule is not None and metadata.partition_rule not in (None, rule):
            values[f"{APART}/{number}/partition_rule"] = metadata.partition_rule
    return Metadata(history=joint_history(buffers), partition_rule=rule, values=values, attributes=attributes)


def _rule(buffers: Sequence[Buffer], reporter: Reporter) -> str | None:
    """The first rule that someone chose."""
    rules = dict.fromkeys(rule for buffer in buffers if (rule := buffer.metadata.partition_rule) is not None)
    chosen = next((rule for rule in rules if rule != DEFAULT_PARTITION_RULE), None)
    if len(rules) > 1:
        reporter.warn(
            f"the inputs have unlike partition rules ({listed(f'`{rule}`' for rule in rules)}); keeping `{chosen}`, "
            "which replaycli set --partition can change"
        )
    return chosen
