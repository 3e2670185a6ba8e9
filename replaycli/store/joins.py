"""The metadata and source ids of joined datasets, for `merge` and for reading several files as one.

Metadata that was joined before is first taken apart into its origins: that of each dataset that went into it. A join
always starts from these, so joining in steps gives the same as joining at once, and nothing nests.
"""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count, pairwise
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from replaycli.reporting import Reporter, listed
from replaycli.schema import DEFAULT_PARTITION_RULE, Block, Field, root_of
from replaycli.store.buffer import Buffer
from replaycli.store.descriptions import NAMES_ENTRY, descriptions_checksum
from replaycli.store.joined_cards import difference, entries_of_origins, joined_card, own_entries
from replaycli.store.metadata import CARD_ENTRY, INPUTS_GROUP, Metadata, same_value, with_groups

SOURCE_IDS = "source_ids"
NORMALIZATION = "normalization"
FORMER_SCALES = "former_scales"
"""The metadata group for statistics that a later edit has made untrue."""

Entries: TypeAlias = dict[str, Any]
"""Values or attributes, by name."""
Prefix: TypeAlias = tuple[int, ...]
"""The numbers in a prefix such as `inputs/0/inputs/2/`."""

_PREFIXED = re.compile(rf"((?:{INPUTS_GROUP}/(?:0|[1-9][0-9]{{0,9}})/)*)(.+)", re.DOTALL)


@dataclass(frozen=True)
class JoinInput:
    """One of the datasets that are joined."""

    path: Path
    fields: Mapping[str, Field]
    metadata: Metadata
    checksum: str
    ids: range
    """Its source ids, before the `shift` is added."""
    shift: int
    lacks_priorities: bool = False


@dataclass(frozen=True)
class Origin:
    """A dataset that was joined with others, however many times. Without ids, it only collects entries."""

    checksum: str = ""
    ids: tuple[range, ...] = ()
    """Its `source_ids`, or in a file without that field, its positions among the inputs."""
    priority: float | None = None
    """The priority that its rows were given, if they had none."""
    values: Entries = field(default_factory=dict)
    attributes: dict[str, Entries] = field(default_factory=dict)
    descriptions: str = ""
    """The checksum of its labels and names, which that of its rows leaves out."""

    @property
    def number(self) -> int:
        """The K of its `inputs/K/`."""
        return self.ids[0].start


def joint_metadata(
    inputs: Sequence[JoinInput], fields: Mapping[str, Field], reporter: Reporter, *, priority: float | None = None
) -> Metadata:
    """The metadata of the joined `fields`, without checksums. Warns of unlike normalization, partition rules and cards.

    What all origins agree on stays in place. Other values go to `inputs/K/NAME`, and attributes to `NAME.K`.
    `priority` is what rows without one are given, if that changes.
    """
    check_normalized_alike({one.path: one.metadata for one in inputs}, reporter)
    rule = _joint_rule([one.metadata.partition_rule for one in inputs], reporter)
    card = joint_card([(one.path, one.metadata) for one in inputs], reporter)
    origins = _distinct_origins(inputs, priority, fields, card)
    for origin in origins:
        if same_value(origin.values.get("partition_rule"), rule or DEFAULT_PARTITION_RULE):
            del origin.values["partition_rule"]
    shared = common_entries(origin.values for origin in origins)
    apart = (INPUTS_GROUP, "partition_rule", CARD_ENTRY, NAMES_ENTRY)
    shared = {name: value for name, value in shared.items() if root_of(name) not in apart}
    in_place = set(with_groups(shared))
    own: dict[int, Origin] = {}
    attributes: dict[str, Entries] = {}
    for origin in origins:
        values = {name: value for name, value in origin.values.items() if name not in shared}
        # Parts of one merged file have the same numbers, though they may have been given unlike values since.
        _absorb(own.setdefault(origin.number, Origin()), Origin(values=values))
        moved = {f"metadata/{name}" for name in with_groups(values) if name not in in_place}
        for owner, found in origin.attributes.items():
            own_path = f"metadata/{INPUTS_GROUP}/{origin.number}/{owner.removeprefix('metadata/')}"
            kept = attributes.setdefault(own_path if owner in moved else owner, {})
            for name, value in found.items():
                while not same_value(kept.setdefault(name, value), value):
                    name += f".{origin.number}"
    separate = {_prefix_text((k,)) + name: value for k, one in own.items() for name, value in one.values.items()}
    history = joint_history(one.metadata.history for one in inputs)
    return Metadata(history, {}, rule, shared | separate, attributes, _origins_json(origins), card)


def joint_card(inputs: Sequence[tuple[Path, Metadata]], reporter: Reporter) -> dict[str, Any]:
    """The card of these datasets as one. All that they were joined from have a say."""
    cards = [(path, list(entries_of_origins(CARD_ENTRY, one.card, one.values))) for path, one in inputs]
    if all(own == cards[0][1] for _, own in cards):
        return cards[0][1][0]
    names = (name for _, one in inputs for name in one.values)
    return joined_card([(path, card) for path, own in cards for card in own], reporter, names)


def joint_history(histories: Iterable[Sequence[dict[str, Any]]]) -> tuple[dict[str, Any], ...]:
    """Several histories in turn, with the steps that they have in common once."""
    return tuple({repr(step): step for history in histories for step in history}.values())


def unlike_normalization(inputs: Sequence[Metadata]) -> list[int]:
    """The places of those whose normalization statistics are not the first one's."""
    stats = [{name: value for name, value in one.values.items() if root_of(name) == NORMALIZATION} for one in inputs]
    return [number for number, own in enumerate(stats) if not _same_entries(stats[0], own)]


def check_normalized_alike(inputs: Mapping[Path, Metadata], reporter: Reporter) -> None:
    """Warn unless all the inputs have the same normalization statistics, or all have none."""
    first, *_ = paths = list(inputs)
    if unlike := [str(paths[number]) for number in unlike_normalization(list(inputs.values()))]:
        reporter.warn(
            f"the inputs were not normalized alike ({first} against {listed(unlike, 3)}), so their rows are on unlike "
            "scales; merge the raw files and then normalize, or normalize each with the same --stats-from"
        )


def source_range(buffer: Buffer, blocks: Iterable[Block] | None = None) -> range | None:
    """The ids that a dataset's sources take up. None unless `source_ids` has a whole number from 0 up in each row.

    `blocks` are those of that field, if the caller has a quicker way to read them.
    """
    field = buffer.fields.get(SOURCE_IDS)
    if field is None or field.dtype.kind not in "iu" or field.shape:
        return None
    ends = [int(end(block[SOURCE_IDS])) for block in blocks or buffer.blocks([SOURCE_IDS]) for end in (np.min, np.max)]
    if (known := stored_id_count(buffer.metadata)) or last_merge(buffer.metadata) or not ends:
        ends += [0, max(known - 1, 0)]
    return range(min(ends), max(ends) + 1) if min(ends) >= 0 else None


def stored_origins(metadata: Metadata) -> list[Origin]:
    """The origins in `Metadata.origins`, without values or attributes; none if that is not well formed."""
    try:
        origins = [
            Origin(
                str(one["checksum"]),
                tuple(range(*run) for run in one["ids"]),
                float(one["priority"]) if "priority" in one else None,
                descriptions=str(one.get("descriptions", "")),
            )
            for one in json.loads(metadata.origins or "[]")
        ]
    except (TypeError, ValueError, KeyError, RecursionError, OverflowError):
        return []
    sound = all(one.ids and all(0 <= run.start < run.stop < 1 << 32 and run for run in one.ids) for one in origins)
    return origins if sound else []


def stored_id_count(metadata: Metadata) -> int:
    """How many source ids `Metadata.origins` accounts for. Some may have no rows."""
    return max((run[-1] + 1 for one in stored_origins(metadata) for run in one.ids), default=0)


def last_merge(metadata: Metadata) -> dict[str, Any] | None:
    """The history's latest `merge` step, if it has one."""
    return next((step for step in reversed(metadata.history) if step.get("command") == "merge"), None)


def common_entries(mappings: Iterable[Mapping[str, Any]]) -> Entries:
    """The entries that are the same in all."""
    first, *others = mappings
    return {
        name: value
        for name, value in first.items()
        if all(name in other and same_value(other[name], value) for other in others)
    }


def same_contents(one: Metadata | Origin, other: Metadata | Origin) -> bool:
    """Whether the two have the same values and attributes."""
    return (
        _same_entries(one.values, other.values)
        and one.attributes.keys() == other.attributes.keys()
        and all(_same_entries(found, other.attributes[owner]) for owner, found in one.attributes.items())
    )


def _same_entries(one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    return len(one) == len(other) == len(common_entries([one, other]))


def _joint_rule(stored: Sequence[str | None], reporter: Reporter) -> str | None:
    """The first partition rule that is not the default, with a warning if they differ."""
    rules = dict.fromkeys(rule for rule in stored if rule is not None)
    chosen = next((rule for rule in rules if rule != DEFAULT_PARTITION_RULE), None)
    if len(rules) > 1:
        reporter.warn(
            f"the inputs have unlike partition rules ({listed(f'`{rule}`' for rule in rules)}); using `{chosen}`; "
            "replaycli set FILE --partition RULE gives a file another"
        )
    return chosen


def _distinct_origins(
    inputs: Sequence[JoinInput], priority: float | None, fields: Mapping[str, Field], card: Mapping[str, Any]
) -> list[Origin]:
    """The inputs' origins, with shifted ids. A dataset that comes several times is one origin with several ids.

    Their values say how their own cards and names differ from the joined `card`, and from the names of `fields`.
    """
    distinct: list[Origin] = []
    joined_names = {name: own.names for name, own in fields.items() if own.names}
    positions: dict[tuple[str, str, float | None], list[int]] = {}
    for one in inputs:
        names = {name: own.names for name, own in one.fields.items() if own.names and name in fields}
        entries = {CARD_ENTRY: (one.metadata.card, card), NAMES_ENTRY: (names, joined_names)}
        for origin in _origins_of(one):
            for entry, (given, joined) in entries.items():
                if text := difference(own_entries(given, origin.values.pop(entry, None)), joined):
                    origin.values[entry] = text
            if priority is not None and (one.lacks_priorities or origin.priority is not None):
                origin = replace(origin, priority=priority)
            ids = tuple(range(run.start + one.shift, run.stop + one.shift, run.step) for run in origin.ids)
            alike = positions.setdefault((origin.checksum, origin.descriptions, origin.priority), [])
            same = next((position for position in alike if same_contents(distinct[position], origin)), None)
            if same is None:
                alike.append(len(distinct))
                distinct.append(replace(origin, ids=ids))
            else:
                distinct[same] = replace(origin, ids=_joined_runs([*distinct[same].ids, *ids]))
    return distinct


def _joined_runs(runs: Iterable[range]) -> tuple[range, ...]:
    """The same ids in few ranges, so that a dataset which is merged again and again takes no more room."""
    joined: list[range] = []
    for run in sorted(set(runs), key=lambda run: run.start):
        step = run.start - joined[-1][-1] if joined else 0
        if step > 0 and all(len(one) == 1 or one.step == step for one in (joined[-1], run)):
            run = range(joined.pop().start, run[-1] + 1, step)
        joined.append(run)
    return tuple(joined)


def _origins_json(origins: Iterable[Origin]) -> str:
    """What `Metadata.origins` holds."""
    return json.dumps(
        [
            {"checksum": one.checksum, "ids": [[run.start, run.stop, run.step] for run in one.ids]}
            | ({} if one.priority is None else {"priority": one.priority})
            | ({"descriptions": one.descriptions} if one.descriptions else {})
            for one in origins
        ]
    )


def _origins_of(dataset: JoinInput) -> list[Origin]:
    """A dataset's origins, each with all the values that it brought."""
    metadata, checksum, ids = dataset.metadata, dataset.checksum, dataset.ids
    prefixes = _by_prefix(metadata)
    if origins := stored_origins(metadata):
        if (known := stored_id_count(metadata)) < ids.stop:
            origins.append(Origin(checksum, (range(known, ids.stop),)))
        leaves: list[Prefix] = [(one.number,) for one in origins]
    elif leaves := _source_prefixes(metadata, prefixes, len(ids)):
        origins = [Origin(f"{checksum}/{id_}", (range(id_, id_ + 1),)) for id_ in ids[: len(leaves)]]
    else:
        return [_flattened(prefixes, Origin(checksum, (ids,), descriptions=descriptions_checksum(dataset.fields)))]
    # Each prefix belongs to the deepest leaf at or above it, or else is shared by all the leaves below it.
    nodes: dict[Prefix, Origin] = {leaf[:depth]: Origin() for leaf in leaves for depth in range(len(leaf) + 1)}
    for prefix, found in prefixes.items():
        depth = next(depth for depth in range(len(prefix), -1, -1) if prefix[:depth] in nodes)
        _copy_entries(found, nodes[prefix[:depth]], _prefix_text(prefix[depth:]))
    _distribute_attributes(nodes)
    for origin, leaf in zip(origins, leaves, strict=True):
        for depth in range(len(leaf) + 1):
            _absorb(origin, nodes[leaf[:depth]])
    return origins


def _by_prefix(metadata: Metadata) -> dict[Prefix, Origin]:
    """The values and attributes under each prefix, by their names without it."""
    prefixes: dict[Prefix, Origin] = {}

    def find(name: str) -> tuple[Origin, str]:
        match = _PREFIXED.fullmatch(name)
        assert match is not None
        return prefixes.setdefault(tuple(map(int, match[1].split("/")[1::2])), Origin()), match[2]

    for path, value in metadata.values.items():
        entries, name = find(path)
        entries.values[name] = value
    for owner, found in metadata.attributes.items():
        entries, name = find(owner.removeprefix("metadata/"))
        entries.attributes[f"metadata/{name}" if owner.startswith("metadata/") else owner] = dict(found)
    if metadata.partition_rule is not None:
        find("partition_rule")[0].values["partition_rule"] = metadata.partition_rule
    return prefixes


def _source_prefixes(metadata: Metadata, prefixes: Iterable[Prefix], sources: int) -> list[Prefix]:
    """Each source's prefix in a merged file that has no `origins`, or none if that can't be told.

    Release 0.1 numbered the inputs of each merge, and nested one merge's prefix in the next one's.
    """
    inputs = (last_merge(metadata) or {}).get("inputs")
    if sources < 2 or not isinstance(inputs, list):
        return []
    if len(inputs) == sources:
        return [(number,) for number in range(sources)]
    leaves = [prefix for prefix, after in pairwise([*sorted(prefixes), ()]) if prefix != after[: len(prefix)]]
    return leaves if len(leaves) == sources else []


def _flattened(prefixes: Mapping[Prefix, Origin], whole: Origin) -> Origin:
    """One origin with all that a file has, under one level of `inputs/K/` at most."""
    nested = max(map(len, prefixes), default=0) > 1
    for number, prefix in enumerate(sorted(prefixes.keys() - {()})):
        _copy_entries(prefixes[prefix], whole, _prefix_text((number,) if nested else prefix))
    if () in prefixes:
        _absorb(whole, prefixes[()])
    return whole


def _distribute_attributes(nodes: Mapping[Prefix, Origin]) -> None:
    """An attribute `NAME.K` beside `NAME` is the `NAME` of origin K."""
    for owner, found in nodes[()].attributes.items():
        for full in list(found):
            name, _, number = full.rpartition(".")
            if name in found and re.fullmatch("[1-9][0-9]{0,9}", number) and (int(number),) in nodes:
                nodes[int(number),].attributes.setdefault(owner, {})[name] = found.pop(full)


def _absorb(origin: Origin, other: Origin) -> None:
    """Give an origin another's values, and attributes in place of its own. A value that clashes goes to `other/N/`."""
    groups = set(with_groups(origin.values)) if other.values else set()

    def is_free(name: str) -> bool:
        if name in origin.values:
            return name == "partition_rule" or same_value(origin.values[name], other.values[name])
        return name not in groups and origin.values.keys().isdisjoint(with_groups([name]))

    clashing = {name for name in other.values if not is_free(name)}
    spare = next(f"other/{number}" for number in count() if f"other/{number}" not in groups)
    origin.values.update({f"{spare}/{name}" if name in clashing else name: one for name, one in other.values.items()})
    for owner, found in other.attributes.items():
        name = owner.removeprefix("metadata/")
        owner = f"metadata/{spare}/{name}" if name != owner and name in clashing else owner
        origin.attributes[owner] = {**origin.attributes.get(owner, {}), **found}


def _copy_entries(found: Origin, target: Origin, prefix: str) -> None:
    """Copy values and attributes to `target`, under a prefix."""
    target.values.update({prefix + name: value for name, value in found.values.items()})
    for owner, attributes in found.attributes.items():
        target.attributes[owner.replace("metadata/", f"metadata/{prefix}", 1)] = attributes


def _prefix_text(prefix: Prefix) -> str:
    return "".join(f"{INPUTS_GROUP}/{number}/" for number in prefix)
