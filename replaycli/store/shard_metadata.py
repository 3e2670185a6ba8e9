"""The metadata of several shards as that of one buffer."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterator, Mapping
from itertools import chain
from typing import Any

from replaycli.errors import InputError
from replaycli.schema import DEFAULT_PARTITION_RULE, Field
from replaycli.store.buffer import Buffer
from replaycli.store.checksums import buffer_checksum, joined_checksum
from replaycli.store.metadata import Metadata, history_step, same_value


def joint_metadata(
    shards: Iterator[Buffer], fields: Mapping[str, Field], *, changed: Collection[str], one_set: bool
) -> Metadata:
    """What the shards agree on, with the checksums that one file of all their rows would have.

    The `changed` fields don't read as they are stored, and get none. The history of `one_set` is the one that its
    shards share. Otherwise it has each distinct history of theirs, and then the `convert` step that would join them.
    """
    first = next(shards)
    rule, values, attributes = first.metadata.partition_rule, first.metadata.values, first.metadata.attributes
    checksums = {name: "crc32:00000000" for name in fields if name not in changed}
    histories: dict[str, tuple[dict[str, Any], ...]] = {}
    inputs, rows = [], 0
    for shard in chain([first], shards):
        own = shard.metadata
        _check_same_rule(first, shard)
        values = _shared(values, own.values)
        attributes = {owner: _shared(found, own.attributes.get(owner, {})) for owner, found in attributes.items()}
        sums = {
            name: joined_checksum(so_far, own.checksums.get(name), len(shard) * fields[name].row_bytes)
            for name, so_far in checksums.items()
        }
        checksums = {name: checksum for name, checksum in sums.items() if checksum is not None}
        histories.setdefault(json.dumps(_ending_in(own.history, None)), own.history)
        inputs.append((shard.path.name, buffer_checksum(shard.fields, len(shard), own.checksums)))
        rows += len(shard)
    history = tuple(chain.from_iterable(histories.values()))
    if not one_set or len(histories) > 1:
        history = (*history, history_step("convert", {}, inputs))
    checksum = buffer_checksum(fields, rows, checksums) if len(checksums) == len(fields) else None
    attributes = {owner: found for owner, found in attributes.items() if found}
    return Metadata(_ending_in(history, checksum), checksums, rule, values, attributes)


def _check_same_rule(first: Buffer, other: Buffer) -> None:
    rules = [shard.metadata.partition_rule or DEFAULT_PARTITION_RULE for shard in (first, other)]
    if rules[0] != rules[1]:
        raise InputError(
            f"shards must have the same partition rule, but it is `{rules[0]}` in {first.path} and `{rules[1]}` in "
            f"{other.path}; give them one with `replaycli set --partition`"
        )


def _shared(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in ours.items() if name in theirs and same_value(value, theirs[name])}


def _ending_in(history: tuple[dict[str, Any], ...], checksum: str | None) -> tuple[dict[str, Any], ...]:
    """The history with another checksum for the result of its last step, or with none."""
    if not history:
        return history
    last = {key: value for key, value in history[-1].items() if key != "checksum"}
    return (*history[:-1], last if checksum is None else {**last, "checksum": checksum})
