"""Moves a level of agents in nested data to below the fields, so that each value holds all agents."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from replaycli.errors import InputError
from replaycli.reporting import listed
from replaycli.sources.layout import EPISODES, FIELDS, FILE, TIME, Axes, LayoutMismatchError
from replaycli.sources.tables.table import MOST_AGENTS
from replaycli.sources.texts import item_in
from replaycli.sources.values import (
    SEQUENCES,
    InOrder,
    children,
    describe,
    is_array,
    is_filler,
    length_of,
    plain,
    plain_type,
)

LEVELS = (FILE, EPISODES, TIME, FIELDS)
"""The values of a layout's `agents` that stand for a level of their own."""


def level_of(value: Any, most: int | None = None) -> dict[str, Any]:
    """The members of a mapping, or the first `most` items of a sequence or an array, by key or position."""
    if is_array(node := plain(value)):
        return {str(row): item_in(node, row) for row in range(node.shape[0])[:most]}
    return children(node[:most] if isinstance(node, SEQUENCES) else node)


def size_of(value: Any) -> int:
    """How many members its `level_of` has."""
    node = plain(value)
    return len(node) if isinstance(node, (Mapping, *SEQUENCES)) else node.shape[0] if is_array(node) else 0


def like(model: Any, members: dict[str, Any]) -> Any:
    """Some members in the kind of container that the model is."""
    node = plain(model)
    if isinstance(node, Mapping):
        return InOrder(members) if isinstance(node, InOrder) else members
    return tuple(members.values()) if plain_type(node) is tuple else list(members.values())


def with_agents_last(value: Any, nesting: Axes, holder: str, *, in_episode: bool = False) -> Any:
    """A value that has this nesting, but for the agents that each item of the `holder` has, with those moved down."""
    if holder == FILE:
        if not 0 < size_of(value) <= MOST_AGENTS:
            raise LayoutMismatchError(f"where the agents should be, there is {describe(value)}", "agents")
        return _zipped({key: plain(one) for key, one in level_of(value).items()}, nesting, in_episode)
    if holder not in nesting:
        raise LayoutMismatchError(f"agents is {holder}, but the axes have none of that name", "agents")
    axis, members = nesting[0], level_of(value)
    inner, in_episode = FILE if axis == holder else holder, in_episode or axis == EPISODES
    keys = fields_of_agents(members) if axis == holder == FIELDS else [key for key in members if size_of(members[key])]
    members |= {key: with_agents_last(members[key], nesting[1:], inner, in_episode=in_episode) for key in keys}
    return like(value, members)


def fields_of_agents(fields: Mapping[str, Any]) -> list[str]:
    """Those of some fields whose first level could be agents. Others, such as a global state, are for all of them."""
    sizes = {key: size for key, one in fields.items() if (size := size_of(one))}
    fewest = min((size for size, count in Counter(sizes.values()).items() if size > 1 < count), default=0)
    return [key for key, size in sizes.items() if size == fewest or isinstance(plain(fields[key]), Mapping)]


def _zipped(agents: Mapping[str, Any], nesting: Axes, in_episode: bool) -> Any:
    """One value with this nesting, from each agent's own. An agent whose steps stop early is absent from then on."""
    if not nesting:
        return dict(agents)
    first, is_column = next(iter(agents.values())), FIELDS not in nesting
    if is_column and not any(map(length_of, agents.values())):
        # A counter or a setting beside the columns.
        is_shared = all(isinstance(one, int | float | str) and one == first for one in agents.values())
        return first if is_shared else dict(agents)
    if nesting[0] == FIELDS:
        levels = {agent: _fields_of(agent, one, first) for agent, one in agents.items()}
    else:
        sizes = {agent: length_of(one) if is_column else size_of(one) for agent, one in agents.items()}
        if len(set(sizes.values())) > 1 and not (in_episode and nesting[0] == TIME and all(sizes.values())):
            lengths = listed(f"{agent} has {size or 0:,}" for agent, size in sizes.items())
            raise InputError(f"the agents' items differ in number, so nothing shows which belong together: {lengths}")
        if nesting == (TIME,) and len(set(sizes.values())) == 1:
            return dict(agents)
        levels = {agent: _items_of(one, sizes[agent] or 0, is_column) for agent, one in agents.items()}
    members = {
        key: _zipped(
            {agent: plain(own[key]) for agent, own in levels.items() if key in own},
            nesting[1:],
            in_episode or nesting[0] == EPISODES,
        )
        for key in dict.fromkeys(key for own in levels.values() for key in own)
    }
    return like(first, members) if nesting[0] == FIELDS else list(members.values())


def _fields_of(agent: str, record: Any, first: Any) -> dict[str, Any]:
    if not isinstance(record, Mapping if isinstance(first, Mapping) else SEQUENCES):
        raise LayoutMismatchError(f"{agent} is {describe(record)}, where an agent's fields should be", "agents")
    return children(record)


def _items_of(series: Any, size: int, is_column: bool) -> dict[str, Any]:
    """One agent's steps or episodes. A column may be a dict of columns."""
    if not is_column:
        return {str(n): one for n, one in enumerate(level_of(series).values()) if not is_filler(one)}
    if not isinstance(series, Mapping):
        return level_of(series)
    inner = {key: _items_of(plain(one), size, is_column) for key, one in children(series).items()}
    return {str(n): {key: own.get(str(n)) for key, own in inner.items()} for n in range(size)}
