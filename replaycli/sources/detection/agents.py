"""Finds what holds a source's agents, and tells agents from parallel environments where the data can."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from replaycli.sources import layout as layouts
from replaycli.sources import names
from replaycli.sources.agents import are_agent_names, shared_agents, shows_agents
from replaycli.sources.boundaries import mask_of
from replaycli.sources.detection import priors
from replaycli.sources.detection.nesting import nestings_of
from replaycli.sources.detection.readings import Reading
from replaycli.sources.layout import Layout
from replaycli.sources.row_sets import union
from replaycli.sources.steps import Steps
from replaycli.sources.tables.agent_levels import fields_of_agents, level_of, like, size_of
from replaycli.sources.tables.builder import keys_by_episode, numbered_items
from replaycli.sources.tables.table import MOST_AGENTS, Table
from replaycli.sources.values import SEQUENCES, plain

MOST_DEPTH, SAMPLE_ITEMS = 2, 64
NESTINGS = (layouts.ROWS, layouts.EPISODES_OF_ROWS, layouts.EPISODES_OF_COLUMNS)
NESTINGS_OF_COLUMNS = (layouts.WHOLE_COLUMNS, layouts.COLUMNS_OF_EPISODES)


def agent_nestings(node: Any, wanted: Collection[str], *, stated: bool) -> list[Layout]:
    """The layouts in which a level above the values holds agents: any if that is `stated`, else one with names."""
    found, siblings = list[Layout](), list[Any]()
    top = level = numbered_items(node)[0] if stated and isinstance(node, Mapping) and keys_by_episode(node) else node
    for depth in range(MOST_DEPTH + 1):
        # One agent's observations may be keyed by player too.
        is_named = depth and _names_agents(level) and 2 * sum(map(_names_agents, siblings)) > len(siblings)
        if is_named or (stated and _may_be_agents(level, is_top=not depth)):
            for layout in nestings_of(_one_agent(top, depth), wanted):
                if layout.axes in (*NESTINGS, *NESTINGS_OF_COLUMNS) and depth < len(layout.axes) and not layout.inside:
                    found.append(replace(layout, agents=layout.axes[depth - 1] if depth else layouts.FILE))
        if not (stated or isinstance(level, (Mapping, *SEQUENCES))):
            break
        siblings = [one for one in map(plain, _first_members(level).values()) if size_of(one)]
        level = _first_member(level)
    return found


def _may_be_agents(level: Any, *, is_top: bool) -> bool:
    """Whether several members hold something. Only the file's top has room for settings beside them."""
    sizes = list(map(size_of, level_of(level).values())) if size_of(level) <= MOST_AGENTS else []
    return sum(map(bool, sizes)) > 1 and (is_top or all(sizes))


def _names_agents(node: Any) -> bool:
    return isinstance(node, Mapping) and len(node) <= MOST_AGENTS and are_agent_names(list(map(str, node)))


def _first_members(node: Any) -> dict[str, Any]:
    return level_of(node, names.USUAL_SLOTS) if size_of(node) <= MOST_AGENTS or not isinstance(node, Mapping) else {}


def _first_member(node: Any) -> Any:
    """Of a record, the actions."""
    members = _first_members(node)
    keys = [key for key in members if names.role_of(key) == "actions"] or fields_of_agents(members) or members
    return next((member for key in keys if size_of(member := plain(members[key]))), None)


def _one_agent(node: Any, depth: int) -> Any:
    """The start of a value, with the first member in place of each level at this depth."""
    if not depth:
        return next((plain(member) for member in level_of(node, 1).values() if size_of(member)), node)
    members = level_of(node, SAMPLE_ITEMS)
    keys = fields_of_agents(members) if depth == 1 and any(map(names.role_of, members)) else members
    return like(node, members | {key: _one_agent(members[key], depth - 1) for key in keys}) if members else node


def agent_column(table: Table) -> str | None:
    """The label of a column that says which agent each row is about."""
    return next((label for label, slot in table.slots.items() if slot.is_scalar and names.names_agents(label)), None)


def with_agents(reading: Reading, pinned: Collection[str]) -> Reading | None:
    """The reading with `agents` set where its values show several. None if they should, and don't."""
    layout, table = reading.layout, reading.arranged()
    slots = {role: slot for label, role in layout.columns if (slot := table.slot(label)) and slot.parts}
    agents = shared_agents(slots)
    is_shown = agents and "agents" not in pinned and layout.order != layouts.NUMBERED and shows_agents(slots)
    if not (layout.agents or is_shown):
        return reading
    if not agents or (layout.agents and len(agents) > priors.MANY_PARTS and not reading.supported):
        return None
    holder = layout.agents or layouts.VALUES
    prior = priors.AGENTS_ABOVE if holder != layouts.VALUES else priors.AGENTS_UNSEEN * (not shows_agents(slots))
    return reading.with_layout(prior + priors.ODD * (len(agents) > priors.MANY_PARTS), agents=holder)


def judge_environments(reading: Reading, steps: Steps) -> tuple[bool, str]:
    """Whether what was read as parallel environments could be agents, and what shows that they are, if anything."""
    layout, table = reading.layout, steps.table
    counts = [one.data["count"] for one in table.facts if one.kind == "environments"]
    pieces = len(table.bounds) - 1
    are_runs = layouts.ENVIRONMENTS in layout.axes or len(steps.flags.ends) > 2 * pieces
    count = counts[-1] if counts else pieces if are_runs else 1
    if layout.library or layout.agents or layout.bandit:
        return False, ""
    if not 1 < count <= MOST_AGENTS or table.rows % count:
        return are_agent_names([path[-1] for path in table.used if path]), ""
    length = table.rows // count
    starts, rows = np.arange(count) * length, min(length, priors.SAMPLE_ROWS)
    if not np.isin(starts, table.bounds).all():
        return False, ""
    resets = union(steps.flags.ends, steps.breaks)
    ends = np.array([mask_of(resets, start, start + rows) for start in starts])
    joint = ends.all(axis=0)
    # An agent that is done stays so until all are, where an environment starts anew.
    if (ends & ~joint & ~np.roll(ends, -1, axis=1))[:, :-1].sum() > 1:
        return False, ""
    first, second = (steps.now.values_at(start + np.arange(min(rows, priors.FEW_ROWS))) for start in starts[:2])
    if np.array_equal(first, second):
        # Environments with one seed are copies of each other.
        return True, ""
    if (ends == joint).all() and len(np.unique(np.diff(np.flatnonzero(joint)))) > 3:
        return True, "they all end together, after any number of steps"
    if "rewards" in steps.slots:
        rewards = np.array([steps.slots["rewards"].column[start : start + rows].reshape(-1) for start in starts])
        is_varied = len(np.unique(np.diff(rewards[0].astype(np.float64)).round(6))) > max(rows / 2, priors.FEW_ROWS)
        if is_varied and (rewards == rewards[0]).all():
            return True, "they all get the same reward"
    return True, ""
