"""The metadata of several files as that of one buffer."""

import json
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from replaycli.errors import InputError
from replaycli.reporting import Reporter, listed
from replaycli.schema import DEFAULT_PARTITION_RULE, Block, Field
from replaycli.store.buffer import Buffer
from replaycli.store.checksums import buffer_checksum, joined_checksums
from replaycli.store.descriptions import same_descriptions
from replaycli.store.joins import (
    SOURCE_IDS,
    JoinInput,
    common_entries,
    joint_card,
    joint_history,
    joint_metadata,
    last_merge,
    same_contents,
    source_range,
    stored_id_count,
)
from replaycli.store.metadata import Metadata, history_step, inputs_of
from replaycli.store.sharding.labels import ShardLabel, of_one_set

# A join asks for each file's three times.
_checksums: WeakKeyDictionary[Buffer, str] = WeakKeyDictionary()


@dataclass(frozen=True)
class SourceNumbering:
    """The ids of a file's sources, and what is added to them."""

    ids: range
    shift: int
    in_rows: bool
    """Whether they are its `source_ids`. If not, they only number its metadata."""
    set: str | None
    """The set of shards that the file belongs to."""


def number_sources(
    shards: Iterable[Buffer], ids_of: Callable[[int], Iterable[Block]], labels: Sequence[ShardLabel | None]
) -> list[SourceNumbering]:
    """Each file's source ids. Those that would collide are raised, as by `merge`.

    The parts of one set, or of one merged file, are raised together. `ids_of` reads the `source_ids` of a file.
    """
    found: list[tuple[object, range, bool]] = []
    spans: dict[object, range] = {}
    one_set = of_one_set(labels)
    for number, (shard, label) in enumerate(zip(shards, labels, strict=True)):
        stored, merge = None if one_set else source_range(shard, ids_of(number)), last_merge(shard.metadata)
        family: object = label.set if label else number
        if stored and merge:
            family = repr((merge.get("inputs"), merge.get("options"), merge.get("seed"), shard.metadata.origins))
        ids = stored or range(max(stored_id_count(shard.metadata), 1))
        span = spans.get(family, ids)
        spans[family] = range(min(span.start, ids.start), max(span.stop, ids.stop))
        found.append((family, ids, stored is not None))
    shifts, taken, free = {}, list[range](), 0
    for family, span in spans.items():
        collides = span.start < free and any(span.start < one.stop and one.start < span.stop for one in taken)
        shifts[family] = shift = free if collides else 0
        taken.append(range(span.start + shift, span.stop + shift))
        free = max(free, span.stop + shift)
    in_rows = all(stored for *_, stored in found)
    if in_rows and free - 1 > np.iinfo(dtype := shard.fields[SOURCE_IDS].dtype).max:
        raise InputError(
            f"the {SOURCE_IDS} of {shard.path} and the files before it collide, and {dtype} has no room to number them "
            "in turn; `replaycli merge` widens them"
        )
    return [
        SourceNumbering(ids, shifts[family], in_rows, label.set if label else None)
        for (family, ids, _), label in zip(found, labels, strict=True)
    ]


def common_metadata(shards: Sequence[Buffer]) -> Metadata:
    """The rule, values and attributes that all the shards have, and their joined card."""
    parts = [shard.metadata for shard in shards]
    rules = [metadata.partition_rule or DEFAULT_PARTITION_RULE for metadata in parts]
    for shard, rule in zip(shards, rules, strict=True):
        if rule != rules[0]:
            raise InputError(
                f"shards must have the same partition rule, but it is `{rules[0]}` in {shards[0].path} and `{rule}` in "
                f"{shard.path}; give them one with `replaycli set --partition`"
            )
    attributes = {
        owner: common_entries(one.attributes.get(owner, {}) for one in parts) for owner in parts[0].attributes
    }
    return replace(
        parts[0],
        values=common_entries(one.values for one in parts),
        attributes={owner: found for owner, found in attributes.items() if found},
        origins=parts[0].origins if len({one.origins for one in parts}) == 1 else None,
        card=joint_card([(shard.path, shard.metadata) for shard in shards], Reporter()),
    )


def merged_metadata(
    shards: Sequence[Buffer],
    fields: Mapping[str, Field],
    numberings: Sequence[SourceNumbering],
    reporter: Reporter,
    rule: str | None,
) -> Metadata:
    """All the shards' values and attributes, as `merge` would keep them, under `rule` if one is given."""
    _warn_of_shared_rows(shards, numberings, reporter)
    parts = [shard.metadata if rule is None else replace(shard.metadata, partition_rule=rule) for shard in shards]
    first = parts[0]
    if not any(one.shift for one in numberings) and all(
        (one.partition_rule, one.origins, one.card) == (first.partition_rule, first.origins, first.card)
        and same_contents(one, first)
        and all(own.names == fields[name].names for name, own in shard.fields.items())
        for shard, one in zip(shards, parts, strict=True)
    ):
        return first
    inputs = [
        JoinInput(shard.path, shard.fields, metadata, own.set or _stored_checksum(shard), own.ids, own.shift)
        for shard, metadata, own in zip(shards, parts, numberings, strict=True)
    ]
    return joint_metadata(inputs, fields, reporter)


def with_provenance(
    metadata: Metadata, shards: Sequence[Buffer], fields: Mapping[str, Field], changed: Collection[str], whole_set: bool
) -> Metadata:
    """The metadata with the shards' history, and the checksums that one file of all their rows would have.

    The `changed` fields don't read as they are stored, and get none. The history of a `whole_set` is the one that its
    shards share. Otherwise it has each distinct step of theirs, and then the `convert` step that would join them.
    """
    unchanged = {name: field for name, field in fields.items() if name not in changed}
    checksums = joined_checksums(unchanged, [*map(len, shards)], [shard.metadata.checksums for shard in shards])
    histories: dict[str, tuple[dict[str, Any], ...]] = {}
    for shard in shards:
        histories.setdefault(json.dumps(_ending_in(shard.metadata.history, None)), shard.metadata.history)
    history = shards[0].metadata.history
    if not whole_set or len(histories) > 1:
        inputs = [(shard.path.name, _stored_checksum(shard)) for shard in shards]
        history = (*joint_history(histories.values()), history_step("convert", {}, inputs))
    checksum = buffer_checksum(fields, sum(map(len, shards)), checksums) if len(checksums) == len(fields) else None
    return replace(metadata, history=_ending_in(history, checksum), checksums=checksums)


def _warn_of_shared_rows(shards: Sequence[Buffer], numberings: Sequence[SourceNumbering], reporter: Reporter) -> None:
    """Warn if one file is a copy or an edit of another. Checksums and histories show that, with no rows read."""
    families = [numbering.set or number for number, numbering in enumerate(numberings)]
    if len(set(families)) == 1:
        return
    having: dict[str, list[int]] = {}
    found: dict[object, str] = {}
    for number, shard in enumerate(shards):
        if len(shard) and shard.fields.keys() <= shard.metadata.checksums.keys():
            (alike := having.setdefault(_stored_checksum(shard), [])).append(number)
            first = next(one for one in alike if same_descriptions(shards[one].fields, shard.fields))
            if families[first] != families[number]:
                found.setdefault(families[number], f"{shard.path} has the same rows as {shards[first].path}")
    for shard, family in zip(shards, families, strict=True):
        for step in shard.metadata.history:
            # The second input of `normalize` gives statistics, and no rows.
            for _, checksum in inputs_of(step)[: 1 if step.get("command") == "normalize" else None]:
                source = next((one for one in having.get(checksum, ()) if _shares_text(shards[one], shard)), None)
                if source is not None and families[source] != family:
                    found.setdefault(family, f"{shard.path} was made from {shards[source].path}")
    if found:
        reporter.warn(
            f"some episodes are read twice, so a split may put them on both sides: {listed(found.values(), 4)}"
        )


def _shares_text(source: Buffer, made: Buffer) -> bool:
    """Whether `made` has the labels that an edit of `source` would. A history knows its inputs only by their codes."""
    tables = [(own.labels, made.fields[name].labels) for name, own in source.fields.items() if name in made.fields]
    return all({*before} <= {*after} or {*after} <= {*before} for before, after in tables if before and after)


def _stored_checksum(shard: Buffer) -> str:
    if shard not in _checksums:
        _checksums[shard] = buffer_checksum(shard.fields, len(shard), shard.metadata.checksums)
    return _checksums[shard]


def _ending_in(history: tuple[dict[str, Any], ...], checksum: str | None) -> tuple[dict[str, Any], ...]:
    """The history with another checksum for the result of its last step, or with none."""
    if not history:
        return history
    last = {key: value for key, value in history[-1].items() if key != "checksum"}
    return (*history[:-1], last if checksum is None else {**last, "checksum": checksum})
