"""`set --rename`: the fields' new names, and all else that knows them by name."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import TypeAlias

from replaycli.edits.partition_changes import condition_or_none
from replaycli.errors import UsageError
from replaycli.expressions import resolve_name
from replaycli.expressions.errors import type_of
from replaycli.expressions.names import full_name
from replaycli.padding import lengths_name, ragged_fields
from replaycli.schema import (
    DEFAULT_PARTITION_RULE,
    FIXED_DTYPES,
    NUMBERING,
    REQUIRED_NAMES,
    SCALAR_NAMES,
    Field,
    has_placeholders,
    is_next,
    known_flag,
    known_name,
    members,
    next_partners,
    root_of,
)
from replaycli.store.joins import FORMER_SCALES, NORMALIZATION
from replaycli.store.metadata import Metadata, with_groups

Origins: TypeAlias = dict[str, str]
"""For each field of the output, the name that it had."""


def origins_after(renames: Mapping[str, str], fields: Mapping[str, Field]) -> Origins:
    """All the renames at once, so that two can swap. Partners, lengths and flags follow, unless they are named too."""
    moves: dict[str, str] = {}
    for typed, wanted in renames.items():
        if not wanted.strip():
            raise UsageError(f"--rename {typed}= lacks the new name; to leave a field out, use --drop")
        old, new = resolve_name(typed, fields), full_name(wanted, fields)
        for name in members(old, fields):
            if name in moves:
                raise UsageError(f"--rename is given twice for {name}")
            moves[name] = new + name[len(old) :]
    partners, ragged = next_partners(fields), ragged_fields(fields)
    for now in sorted(partners, key=len):
        after = partners[now]
        if now in moves:
            moves.setdefault(after, _next_name(moves[now], at_root=after.startswith("next_")))
        elif is_next(moves.get(after, "")):
            moves[now] = f"/{moves[after]}".replace("/next_", "/", 1)[1:]
    targets = {name: [moves[name]] for name in moves}
    for name in fields:
        new, flag = moves.get(name, name), known_flag(name, fields)
        if name in ragged and ragged[name] not in moves:
            targets[ragged[name]] = [lengths_name(new)]
        if flag is not None and flag not in moves:
            targets[flag] = ["next_known" if _marks_placeholders(name, new, fields) else known_name(new)]
        # The members of the next observations share one flag, so those that part ways each take a copy.
        if has_placeholders(name, fields) and "next_known" not in moves:
            stays = flag is not None or root_of(new) == "next_observations"
            targets.setdefault("next_known", []).append("next_known" if stays else known_name(new))
    # Whatever becomes the next observations was likely made from the old ones, placeholders and all.
    if "next_known" in targets.keys() - moves and not any("next_known" in new for new in targets.values()):
        targets["next_known"].append("next_known")
    origins: Origins = {}
    for old, new in ((name, target) for name in fields for target in targets.get(name, [name])):
        if (other := origins.setdefault(new, old)) != old:
            way_out = f"rename that too, or add --drop {new}" if new in (old, other) else "give them different names"
            taken = f"{new} exists already" if new in (old, other) else f"{other} would get that name too"
            raise UsageError(f"{other if new == old else old} can't become {new}, since {taken}; {way_out}")
        if old != new:
            _check_role(old, new, fields[old])
    for name in REQUIRED_NAMES:
        if members(name, fields) and not members(name, origins):
            raise UsageError(f"every dataset has {name}, so that can be renamed only if another field takes its name")
    return origins


def with_new_names(metadata: Metadata, origins: Origins, fields: Mapping[str, Field]) -> Metadata:
    """The metadata of a dataset with these `fields`, once its attributes, statistics and partition rule follow them."""
    moves = {old: new for new, old in origins.items() if origins.get(old) != old}
    if not moves:
        return metadata
    owners = moves | _moved_groups(moves, origins.values())
    stored = {
        f"{group}/{old}{part}": f"{group}/{new}{part}"
        for group in (NORMALIZATION, FORMER_SCALES)
        for old, new in owners.items()
        for part in ("", "/mean", "/std")
    }
    owners |= {f"metadata/{old}": f"metadata/{new}" for old, new in stored.items()}
    # A field that takes the name of a dropped one must not inherit its attributes.
    attributes = {owner: found for owner, found in metadata.attributes.items() if origins.get(owner, owner) == owner}
    attributes = {owner: found for owner, found in attributes.items() if owner not in owners}
    attributes |= {new: metadata.attributes[old] for old, new in owners.items() if old in metadata.attributes}
    values = {name: value for name, value in metadata.values.items() if name not in stored}
    values |= {new: metadata.values[old] for old, new in stored.items() if old in metadata.values}
    rule = metadata.partition_rule
    # The default rule is about whichever field is the costs.
    if (rule != DEFAULT_PARTITION_RULE or "costs" not in origins) and (condition := condition_or_none(rule, fields)):
        rule = condition.renamed(moves)
    return replace(metadata, values=values, attributes=attributes, partition_rule=rule)


def _moved_groups(moves: Mapping[str, str], kept: Collection[str]) -> dict[str, str]:
    """The groups whose members all go to one other group, under the same keys."""
    found = {}
    for group in set(with_groups(moves)) - set(moves):
        pairs = [(name[len(group) :], moves.get(name, name)) for name in members(group, kept)]
        targets = {new.removesuffix(key) if new.endswith(key) else group for key, new in pairs}
        if len(targets) == 1 and group not in targets:
            found[group] = targets.pop()
    return found


def _next_name(name: str, *, at_root: bool) -> str:
    """`next_infos/x`, or else `infos/next_x` where that is a partner's name."""
    group, slash, key = name.rpartition("/")
    inner = f"{group}{slash}next_{key}"
    return inner if not at_root and is_next(inner) else f"next_{name}"


def _marks_placeholders(old: str, new: str, fields: Mapping[str, Field]) -> bool:
    """Whether a field's flag becomes `next_known`. One that its partner has too tells of an absent agent instead."""
    arrives = root_of(new) == "next_observations" != root_of(old)
    return arrives and known_name(old.replace("next_", "", 1)) not in fields


def _check_role(old: str, new: str, field: Field) -> None:
    if old in NUMBERING or new in NUMBERING:
        raise UsageError(f"{old} can't become {new}: {' and '.join(NUMBERING)} can't be renamed or replaced")
    is_flag = new in FIXED_DTYPES and FIXED_DTYPES[new].kind == "b"
    if new in SCALAR_NAMES and (field.size > 1 or field.labels is not None or (is_flag and field.dtype.kind != "b")):
        raise UsageError(
            f"{old} is {type_of(field)}, so it can't become {new}, which holds one {'flag' if is_flag else 'number'} "
            f"a row; compute that with '{new} = EXPR'"
        )
