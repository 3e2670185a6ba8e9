"""Finds the sequence that a mapping holds under numbered keys."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from replaycli.sources.flat_columns import are_successive
from replaycli.sources.names import END_ROLES, role_of, roles_of
from replaycli.sources.tables.stacking import series_slot
from replaycli.sources.values import NUMBERED_KEY, children, length_of, numbered_members, plain


class Numbered(NamedTuple):
    """The items in order, and the keys that they came from. Both are empty if the keys number nothing."""

    items: list[Any]
    keys: list[str]


def numbered_items(node: Mapping[Any, Any]) -> Numbered:
    if members := numbered_members(node):
        return Numbered(list(members.values()), list(members))
    members, episodes = children(node), keys_by_episode(node)
    items = [{name: members[key] for name, key in keys.items()} for keys in episodes]
    return Numbered(items, [key for keys in episodes for key in keys.values()])


def keys_by_episode(node: Mapping[Any, Any], wanted: Collection[str] = ()) -> list[dict[str, str]]:
    """Each episode's keys by name, if the numbers in `states_0`, `actions_0`, `states_1` and so on count episodes."""
    members = children(node)
    numbers = {key: match for key in members if (match := NUMBERED_KEY.fullmatch(key))}
    if not numbers or any(key in numbers for key in wanted):
        return []
    words = {key: re.findall(r"[^\W_]+", f"{match[1]} {match[3]}") for key, match in numbers.items()}
    # A word that all have, such as `episode`, is no part of a name.
    shared = set.intersection(*map(set, words.values()))
    numbered: dict[int, dict[str, str]] = {}
    for key, match in numbers.items():
        keys = numbered.setdefault(int(match[2]), {})
        if keys.setdefault("_".join(word for word in words[key] if word not in shared), key) != key:
            return []
    episodes = [numbered[number] for number in sorted(numbered)]
    named = [(keys, roles_of(keys)) for keys in episodes]
    whole = [(keys, roles) for keys, roles in named if "observations" in roles and "actions" in roles]
    columns = [plain(members[keys[roles["observations"][0]]]) for keys, roles in whole]
    if len(states := [column for column in columns if length_of(column)]) < 2:
        return []
    if len(sizes := set(map(length_of, columns))) > 1:
        return episodes
    # Columns of one length may make a single table, in which the numbers count agents, dimensions or times.
    common = {key: key for key in members if key not in numbers and length_of(plain(members[key])) in sizes}
    if any(map(role_of, common)) or len({frozenset(roles) for _, roles in whole}) > 1:
        return []
    one, other = (series_slot("states", column, []) for column in states[:2])
    if one.is_scalar and not all({"rewards", *END_ROLES} & set(roles) for _, roles in named):
        return []
    are_times = one.parts and one.shapes == other.shapes and are_successive(one.column, other.column)
    return [] if are_times else [common | keys for keys in episodes]
