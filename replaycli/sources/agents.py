"""Which agents a row's values run over, and how rows or members of one agent each become joint ones."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import combinations

import numpy as np

from replaycli.episodes.succession import equal_rows
from replaycli.parts import counted_names
from replaycli.schema import Array, absent_value, root_of
from replaycli.sources.columns import (
    Column,
    SelectedRows,
    annotate,
    annotations_of,
    apply_view,
    described,
)
from replaycli.sources.flat_columns import side_by_side
from replaycli.sources.layout import LayoutMismatchError
from replaycli.sources.names import EPISODE_LABELS, ORDER_STEMS, TERMINAL_ROLES, role_of, safe_name, stem
from replaycli.sources.ragged import with_one_width
from replaycli.sources.tables.stacking import fill_missing
from replaycli.sources.tables.table import MOST_AGENTS, Slot, Table

_AGENT_WORDS = re.compile(r"agent|player|adversary", re.IGNORECASE)


def are_agent_names(keys: Sequence[str]) -> bool:
    """Whether keys are like `agent_0` and `adversary_0`. `agent_pos` beside `agent_view` is one agent's."""
    return len(keys) > 1 and all(key[-1:].isdigit() for key in keys) and any(map(_AGENT_WORDS.search, keys))


def share_members(one: Slot | None, other: Slot | None) -> bool:
    """Whether two slots have a value for each of the same things, as far as their keys or their number show."""
    first, second = (slot.members if slot else () for slot in (one, other))
    if not (first and second) or _are_positions(first) or _are_positions(second):
        return len(first) == len(second) > 1
    return len({*first} & {*second}) >= min(2, max(len(first), len(second)))


def shows_agents(slots: Mapping[str, Slot]) -> bool:
    """Whether the slots, by role, are alike in a way that only several agents explain."""
    states, actions, rewards = (slots.get(role) for role in ("observations", "actions", "rewards"))
    flag = next((slots[role] for role in TERMINAL_ROLES if role in slots), None)
    outcomes = [share_members(actions, one) for one in (rewards, flag, slots.get("costs"))]
    if not (states and actions and (any(outcomes) or are_agent_names(actions.members))):
        return False
    has_levels = share_members(states, actions) and len(states.shapes.get("", (0, 0))) > 1
    return has_levels or all(outcomes[:2]) or not _are_positions(actions.members)


def shared_agents(slots: Mapping[str, Slot]) -> tuple[str, ...]:
    """The agents that two of these slots, by role, have in common. Empty if no two have any."""
    ranked = [slots[role] for role in ("actions", "rewards", *TERMINAL_ROLES, "observations") if role in slots]
    first = next((one for one, other in combinations(ranked, 2) if share_members(one, other)), None)
    if first is None:
        return ()
    groups = [one for one in ranked if "" not in one.parts and (one is first or share_members(first, one))]
    named = [one.members for one in groups if not _are_positions(one.members)]
    return next(iter(named), first.members if groups else counted_names("agent", len(first.members)))


def _are_positions(keys: Sequence[str]) -> bool:
    return all(map(str.isdigit, keys))


def with_agents_stacked(table: Table) -> Table:
    """The table with an axis in place of each group of agents that are alike, have no names, and are never absent."""
    return replace(table, slots={label: _stacked(slot) for label, slot in table.slots.items()})


def _stacked(slot: Slot) -> Slot:
    agents = slot.members if "" not in slot.parts else ()
    if not agents or agents != tuple(map(str, range(len(agents)))):
        return slot
    suffixes = [key.removeprefix("/0") for key in slot.parts if root_of(key[1:]) == "0"]
    if slot.parts.keys() != {f"/{agent}{suffix}" for agent in agents for suffix in suffixes}:
        return slot
    parts = {}
    for suffix in suffixes:
        own = [annotations_of(slot.parts[f"/{agent}{suffix}"]) for agent in agents]
        forms = {(part.kind, *Slot("", {"": part}).shapes[""], len(part.shape)) for part in own}
        if len(forms) > 1 or any(part.absent is not None for part in own):
            return slot
        alike = [annotations_of(part) for part in with_one_width(own)]
        parts[suffix] = _on_an_axis(alike)
        if lengths := [part.lengths for part in alike if part.lengths is not None]:
            parts[suffix] = described(parts[suffix], lengths=_on_an_axis(lengths))
    return replace(slot, parts=parts, after=slot.after and _stacked(slot.after), boxed=True)


def _on_an_axis(columns: Sequence[Column]) -> Column:
    return side_by_side(columns, (len(columns), *columns[0].shape[1:]))


def joint_rows(table: Table, agents: Mapping[str, Array], places: Array) -> Table:
    """A table whose rows each hold all agents, from one whose rows hold one each.

    `agents` has each one's rows, ascending, and `places` the joint row that each row goes to. A column that orders
    the rows stays one value a row if the agents agree on it.
    """
    count = int(places.max()) + 1
    firsts = np.unique(places, return_index=True)[1]

    def joint(slot: Slot) -> Slot:
        slot = fill_missing(slot)
        after = slot.after and joint(slot.after)
        orders = role_of(slot.label) == EPISODE_LABELS or stem(slot.label) in ORDER_STEMS
        if orders and slot.is_scalar and equal_rows(values := slot.column[:], values[firsts][places]).all():
            return replace(slot.with_view(lambda column: column[:][firsts]), after=after)
        parts = {
            f"/{agent}{suffix}": _spread(apply_view(part, partial(SelectedRows, rows=rows)), places[rows], count)
            for agent, rows in agents.items()
            for suffix, part in slot.parts.items()
        }
        return replace(slot, parts=parts, after=after)

    bounds = np.append(np.minimum.reduceat(places, table.bounds[:-1]), count)
    return with_agents_stacked(
        replace(table, slots={key: joint(one) for key, one in table.slots.items()}, bounds=bounds)
    )


def joined_by_column(table: Table, label: str, orders: Sequence[Slot]) -> Table:
    """`joint_rows` of a log whose column `label` names each row's agent. `orders` are its episode ids and its steps."""
    if (column := table.slots.get(label)) is None or not column.is_scalar or len(column.absent_rows(nan=True)):
        raise LayoutMismatchError(
            f"agents is {label}, but no column of that name has a name or id in each row", "agents"
        )
    ids = _numbered(column.keys(0, table.rows))
    if (count := int(ids.max()) + 1) > MOST_AGENTS:
        raise LayoutMismatchError(f"{label} names {count:,} agents, more than {MOST_AGENTS:,}", "agents")
    places = np.searchsorted(table.bounds, np.arange(table.rows), "right")
    for slot in orders:
        places = _numbered(places * table.rows + _numbered(slot.keys(0, table.rows)))
    # Where that leaves an agent several rows, its first goes with the others' first, and so on.
    own = places * count + ids
    order = np.argsort(own, kind="stable")
    turns = np.empty_like(order)
    turns[order] = np.arange(table.rows) - np.searchsorted(own[order], own[order])
    if turns.any() and not any(role_of(slot.label) == EPISODE_LABELS for slot in orders) and np.ptp(np.bincount(ids)):
        raise LayoutMismatchError(
            f"the agents in {label} have unlike numbers of rows, and no episode and step show which belong together",
            "agents",
        )
    rows = [np.flatnonzero(ids == agent) for agent in range(count)]
    keys = [safe_name(column.shown(int(own[0])).strip("'\"")) for own in rows]
    agents = dict(sorted(zip(keys, rows, strict=True), key=lambda one: int(one[0]) if one[0].isdigit() else 0))
    others = {key: slot for key, slot in table.slots.items() if key != label}
    return joint_rows(replace(table, slots=others), agents, _numbered(places * table.rows + turns))


def _numbered(keys: Array) -> Array:
    """A number for each key, counting them in the order of their first appearance."""
    _, firsts, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return np.asarray(np.argsort(np.argsort(firsts))[inverse.reshape(-1)])


def _spread(column: Column, places: Array, count: int) -> Column:
    """A column of `count` rows, which has this one's at some places, and is absent elsewhere."""
    if len(places) == count and (np.diff(places) > 0).all():
        return column
    absent = np.ones(count, bool)
    absent[places] = False

    def spread(one: Column) -> Array:
        rows = np.full((count, *one.shape[1:]), absent_value(one.dtype), one.dtype)
        rows[places] = one[:]
        return rows

    found = apply_view(column, spread)
    return annotate(found, absent) if absent.any() else found
