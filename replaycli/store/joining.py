"""The rules for joining datasets, which `merge` shares with the reading of several files as one."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from replaycli.reporting import Reporter, listed
from replaycli.schema import DEFAULT_PARTITION_RULE, Field, known_name, root_of
from replaycli.store.buffer import Buffer
from replaycli.store.metadata import APART, Metadata, same_value, with_groups
from replaycli.store.origins import (
    Entries,
    Origin,
    absorb,
    joined_runs,
    last_merge,
    listed_ids,
    origins_of,
    shifted,
    table_text,
)

SOURCE_IDS = "source_ids"
NORMALIZATION = "normalization"
FLAG = Field(np.dtype(bool))


@dataclass(frozen=True)
class Input:
    """One of the datasets that are joined."""

    path: Path
    metadata: Metadata
    checksum: str
    ids: range
    """Those of its sources, before the `shift` is added."""
    shift: int
    lacks_priorities: bool = False


def known_flags(fields: Mapping[str, Field]) -> dict[str, str]:
    """Each flag that says where a field has a value, with that field. A file without the flag has one in every row."""
    bases = {known_name(name): name for name in fields}
    bases["next_known"] = "next_observations"
    return {flag: name for flag, name in bases.items() if fields.get(flag) == FLAG}


def source_range(buffer: Buffer) -> range | None:
    """The ids that a dataset's sources take up. None unless `source_ids` has a whole number from 0 up in each row."""
    field = buffer.fields.get(SOURCE_IDS)
    if field is None or field.dtype.kind not in "iu" or field.shape:
        return None
    ends = [int(end(block[SOURCE_IDS])) for block in buffer.blocks([SOURCE_IDS]) for end in (np.min, np.max)]
    if (known := listed_ids(buffer.metadata)) or last_merge(buffer.metadata) or not ends:
        ends += [0, max(known - 1, 0)]
    return range(min(ends), max(ends) + 1) if min(ends) >= 0 else None


def joint_history(histories: Iterable[Sequence[dict[str, Any]]]) -> tuple[dict[str, Any], ...]:
    """Several histories in turn, with the steps that they have in common once."""
    return tuple({repr(step): step for history in histories for step in history}.values())


def joint_metadata(inputs: Sequence[Input], reporter: Reporter, *, priority: float | None = None) -> Metadata:
    """What all origins agree on stays in place. Other values go to `inputs/K/NAME`, and attributes to `NAME.K`.

    `priority` is what rows without one are given, if that changes. The result has no checksums.
    """
    check_normalized_alike({one.path: one.metadata for one in inputs}, reporter)
    rule = _joint_rule([one.metadata.partition_rule for one in inputs], reporter)
    origins = _distinct_origins(inputs, priority)
    for origin in origins:
        if same_value(origin.values.get("partition_rule"), rule or DEFAULT_PARTITION_RULE):
            del origin.values["partition_rule"]
    shared = agreed(origin.values for origin in origins)
    shared = {name: value for name, value in shared.items() if root_of(name) not in (APART, "partition_rule")}
    in_place = set(with_groups(shared))
    own: dict[int, Origin] = {}
    attributes: dict[str, Entries] = {}
    for origin in origins:
        values = {name: value for name, value in origin.values.items() if name not in shared}
        # Parts of one merged file have the same numbers, though they may have been given unlike values since.
        absorb(own.setdefault(origin.number, Origin("", ())), Origin("", (), values=values))
        moved = {f"metadata/{name}" for name in with_groups(values) if name not in in_place}
        for owner, found in origin.attributes.items():
            place = f"metadata/{APART}/{origin.number}/{owner.removeprefix('metadata/')}" if owner in moved else owner
            kept = attributes.setdefault(place, {})
            for name, value in found.items():
                while not same_value(kept.setdefault(name, value), value):
                    name += f".{origin.number}"
    apart = {f"{APART}/{number}/{name}": value for number, one in own.items() for name, value in one.values.items()}
    history = joint_history(one.metadata.history for one in inputs)
    return Metadata(history, {}, rule, shared | apart, attributes, table_text(origins))


def agreed(everyone: Iterable[Mapping[str, Any]]) -> Entries:
    """The entries that are the same in all."""
    first, *others = everyone
    return {
        name: value
        for name, value in first.items()
        if all(name in other and same_value(other[name], value) for other in others)
    }


def same_entries(one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    return len(one) == len(other) == len(agreed([one, other]))


def same_contents(one: Metadata | Origin, other: Metadata | Origin) -> bool:
    """Whether the two have the same values and attributes."""
    return (
        same_entries(one.values, other.values)
        and one.attributes.keys() == other.attributes.keys()
        and all(same_entries(found, other.attributes[owner]) for owner, found in one.attributes.items())
    )


def check_normalized_alike(inputs: Mapping[Path, Metadata], reporter: Reporter) -> None:
    (first, usual), *others = (
        (path, {name: value for name, value in metadata.values.items() if root_of(name) == NORMALIZATION})
        for path, metadata in inputs.items()
    )
    if unlike := [path for path, statistics in others if not same_entries(usual, statistics)]:
        reporter.warn(
            f"the inputs were not normalized alike ({first} against {listed(unlike, 3)}), so their rows are on unlike "
            "scales; merge the raw files and then normalize, or normalize each with the same --stats-from"
        )


def _distinct_origins(inputs: Sequence[Input], priority: float | None) -> list[Origin]:
    """A dataset that comes several times is one origin with several ids."""
    distinct: list[Origin] = []
    places: dict[tuple[str, float | None], list[int]] = {}
    for one in inputs:
        for origin in origins_of(one.metadata, one.checksum, one.ids):
            if priority is not None and (one.lacks_priorities or origin.priority is not None):
                origin = replace(origin, priority=priority)
            origin, alike = shifted(origin, one.shift), places.setdefault((origin.checksum, origin.priority), [])
            place = next((place for place in alike if same_contents(distinct[place], origin)), None)
            if place is None:
                alike.append(len(distinct))
                distinct.append(origin)
            else:
                distinct[place] = replace(origin, ids=joined_runs([*distinct[place].ids, *origin.ids]))
    return distinct


def _joint_rule(stored: Sequence[str | None], reporter: Reporter) -> str | None:
    """The first rule that someone chose."""
    rules = dict.fromkeys(rule for rule in stored if rule is not None)
    chosen = next((rule for rule in rules if rule != DEFAULT_PARTITION_RULE), None)
    if len(rules) > 1:
        reporter.warn(
            f"the inputs have unlike partition rules ({listed(f'`{rule}`' for rule in rules)}); using `{chosen}`; "
            "replaycli set FILE --partition RULE gives a file another"
        )
    return chosen
