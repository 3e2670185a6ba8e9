"""Builds the table that a value holds, nested as a layout says."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from replaycli.errors import InputError, LayoutError
from replaycli.reporting import counted
from replaycli.sources import layout as layouts
from replaycli.sources.agents import with_agents_stacked
from replaycli.sources.columns import Column, RowAsColumn, joined, stacked
from replaycli.sources.facts import Fact
from replaycli.sources.flat_columns import are_successive
from replaycli.sources.layout import Layout, LayoutMismatchError
from replaycli.sources.names import CURSOR_NAMES, END_ROLES, SIZE_NAMES, role_of, roles_of
from replaycli.sources.pickles.arrays import PickledArray
from replaycli.sources.pickles.streaming.holes import ArrayHole
from replaycli.sources.pickles.streaming.lists import DEQUES, LiftedList, concatenated
from replaycli.sources.pickles.streaming.series import numeric_column
from replaycli.sources.tables.agent_levels import LEVELS, level_of, size_of, with_agents_last
from replaycli.sources.tables.buffer_object import Container, with_priorities, with_side_columns
from replaycli.sources.tables.columnar import episodes_in_columns, table_of_columns, table_of_episodes, with_tasks
from replaycli.sources.tables.sequences import flagged, flags_of, unwrapped
from replaycli.sources.tables.stacking import filled_positions, series_slot, stack_slot, table_of_rows
from replaycli.sources.tables.table import PACKED, Counters, Slot, Table, bounds_of
from replaycli.sources.targets import mentions
from replaycli.sources.values import (
    NUMBERED_KEY,
    SEQUENCES,
    Frame,
    InOrder,
    KeyPath,
    children,
    describe,
    is_array,
    is_filler,
    length_of,
    numbered_members,
    outline,
    path_text,
    plain,
)

# The label of the column that says which of two lists a row came from.
LIST_LABEL = "the list"


@dataclass(frozen=True)
class Place:
    """A value in a file, and the objects around it, nearest first."""

    value: Any
    where: KeyPath = ()
    containers: tuple[Container, ...] = ()

    def container(self) -> Container:
        return Container(self.where, children(plain(self.value)))

    def members(self) -> dict[str, Place]:
        own = self.container()
        return {key: Place(one, (*self.where, key), (own, *self.containers)) for key, one in own.members.items()}

    def inner(self, path: str, key: str) -> Place:
        """The place that a path leads to from here. `key` is the field of the layout that gives the path."""
        place, rest = self, path.strip("/")
        while rest:
            members = place.members()
            # A key may hold a dot or a slash itself, so take the longest that fits.
            fitting = [name for name in members if re.match(rf"{re.escape(name)}($|[./])", rest)]
            if not fitting:
                parent, setting = path_text(place.where) or "the file", "--select" if key == "select" else key
                raise LayoutMismatchError(f"{setting} finds no {rest!r}; {parent} holds\n{outline(place.value)}", key)
            name = max(fitting, key=len)
            place, rest = members[name], rest[len(name) + 1 :]
        return place


def build_table(place: Place, layout: Layout, wanted: Collection[str] = ()) -> Table:
    """The table at `place`, by the layout's `axes`, `inside` and `partition`. Arrays on disk stay there.

    `wanted` are keys that the user has named as columns.
    """
    if layout.agents in LEVELS:
        return with_agents_stacked(_of_agents(place, layout, wanted))
    node = plain(place.value)
    if layout.inside and layout.nesting[0] != layouts.EPISODES:
        raise LayoutMismatchError("inside needs axes that start with episodes or environments", "inside")
    if layout.partition:
        table = _from_two_lists(place, layout.partition)
    elif layout.nesting[0] == layouts.FIELDS:
        table = _from_columns(place, node, layout, wanted)
    else:
        table = _from_items(place, node, layout)
    return replace(table, headed=table.named and holds_frames(node))


def _of_agents(place: Place, layout: Layout, wanted: Collection[str]) -> Table:
    """The table of a value in which a level of its own holds the agents."""
    node, joint = plain(place.value), replace(layout, agents="")
    if layout.agents != layouts.FILE:
        value = with_agents_last(node, layout.nesting, layout.agents)
        return build_table(replace(place, value=_as_deque(value, place.value)), joint, wanted)
    if isinstance(node, Mapping) and keys_by_episode(node):
        items, keys = numbered_items(node)
        table = build_table(Place(with_agents_last(items, layout.nesting, layouts.FILE)), joint, wanted)
        return replace(table, used=frozenset(place.container().paths(*keys)))
    members = place.members() or {key: Place(one, place.where) for key, one in level_of(node).items()}
    agents = {key: one for key, one in members.items() if size_of(one.value)}
    agents = {key: one.inner(layout.inside, "inside") for key, one in agents.items()}
    value = with_agents_last({key: one.value for key, one in agents.items()}, layout.nesting, layouts.FILE)
    # The buffers are filled in step, so the first one's counters serve for all.
    first = next(iter(agents.values()))
    table = build_table(replace(first, value=_as_deque(value, first.value)), replace(joint, inside=""), wanted)
    own = [path[len(first.where) :] for path in table.used if path[: len(first.where)] == first.where]
    return table.with_used(*((*agent.where, *path) for agent in agents.values() for path in own))


def _as_deque(value: Any, model: Any) -> Any:
    return deque(value, model.maxlen) if isinstance(model, DEQUES) else value


def holds_frames(node: Any) -> bool:
    """Whether a plain value is a table with headings, or a sequence of them."""
    items = list(node.values()) if isinstance(node, InOrder) else node if isinstance(node, SEQUENCES) else [node]
    return bool(items) and all(isinstance(plain(item), Frame) for item in items)


def _from_items(place: Place, node: Any, layout: Layout) -> Table:
    """A table whose outermost axis is time, episodes or environments."""
    items, keys = numbered_items(node)
    if isinstance(items, Mapping) and layout.nesting[0] == layouts.EPISODES:
        # Episodes under ids or names, which only a layout can tell from several buffers.
        items, keys = list(children(items).values()), list(children(items))
    used = [(*place.where, key) for key in keys] or [place.where]
    is_packed = layouts.COLUMNS in layout.axes
    if not (isinstance(items, SEQUENCES) or (is_packed and is_array(items))):
        raise LayoutError(f"it is {describe(place.value)}, which has no axis of {layout.axes[0]}")
    places = length_of(items) or 0
    if is_packed:
        table = _from_packed(items, layout).with_used(*used)
    elif layout.nesting == layouts.ROWS:
        table = table_of_rows([items]).with_used(*used)
    else:
        filled = flagged(items, ~flags_of(items, is_filler))
        table = _from_nested(filled, layout).with_used(*used)
        table = table.with_fact("unfilled", count=places - len(filled)) if len(filled) < places else table
    if layout.nesting in (layouts.ROWS, layouts.PACKED_ROWS):
        positions = range(places) if table.rows == places else filled_positions(items)
        table = with_side_columns(table, place.containers, positions, places)
    if isinstance(place.value, DEQUES) or table.items < places:
        return replace(table, starts_lost=not table.episodic and _is_full_deque(place.value))
    return replace(table, counters=place.containers[0].counters() if place.containers else Counters())


def _is_full_deque(value: Any) -> bool:
    """A deque keeps time order, but a full one has dropped its oldest rows."""
    return isinstance(value, DEQUES) and len(value) == value.maxlen


def _from_nested(items: Sequence[Any], layout: Layout) -> Table:
    """A table from items that each hold several steps: episodes, windows, or one step of each environment."""
    facts: list[Fact] = []
    details = []
    if isinstance(items, LiftedList) and layout.nesting == layouts.EPISODES_OF_COLUMNS and not layout.inside:
        episodes = items.parts(unwrapped)
        if all(isinstance(one, (Mapping, *SEQUENCES)) for one in episodes.examples):
            return table_of_episodes(episodes)
    items = list(map(plain, items))
    if layout.inside:
        details = [{key: one for key, one in children(item).items() if key != layout.inside} for item in items]
        items = [plain(children(item).get(layout.inside)) for item in items]
    kinds = (Mapping, *SEQUENCES) if layout.nesting == layouts.EPISODES_OF_COLUMNS else SEQUENCES
    if odd := [number for number, item in enumerate(items) if not isinstance(item, kinds)]:
        raise InputError(f"item {odd[0]} is {describe(items[odd[0]])}, where steps were expected")
    if layout.nesting == layouts.EPISODES_OF_COLUMNS:
        table = table_of_episodes(items)
    elif layout.nesting == layouts.WINDOWS:
        table = table_of_rows([[window[0] for window in items]]).with_fact("windows")
    elif layout.nesting == layouts.ROWS_BY_STEP:
        if len(set(map(len, items))) > 1:
            raise InputError("the steps do not all hold the same number of environments")
        table = _from_steps(items).with_fact("environments", count=len(items[0]))
    else:
        table = table_of_rows(items)
        table = replace(table, episodic=True, description=f"{table.description} in {counted(len(items), 'list')}")
    if details:
        table = with_tasks(table, stack_slot("the episodes' other values", details, facts))
    return replace(table, facts=(*table.facts, *facts))


def _from_steps(steps: Sequence[Any]) -> Table:
    """A piece for each environment, from lists that hold a row of each, or a filler."""
    if flags_of(concatenated(steps), is_filler).any():
        return table_of_rows(list(zip(*steps, strict=True)))
    table = table_of_rows(steps)
    return replace(table, bounds=bounds_of([table.rows])).in_turns(len(steps[0]))


def _from_two_lists(place: Place, key: str) -> Table:
    """The ordinary rows, and then those that the buffer keeps apart in a list beside them."""
    lists: list[Any] = [plain(place.value), place.containers[0].get(key) if place.containers else None]
    if not all(isinstance(rows, SEQUENCES) for rows in lists):
        raise LayoutMismatchError(f"there is no list called {key} beside a list of rows", "partition")
    table, first = table_of_rows(lists), len(filled_positions(lists[0]))
    one, other = ({"0": "the first list", "1": "the second"}.get(name, name) for name in (place.where[-1], key))
    description = f"{table.description}: {first:,} in {one}, then {table.rows - first:,} in {other}"
    table = replace(table, description=description, starts_lost=_is_full_deque(place.value))
    in_second = Slot(LIST_LABEL, {"": np.arange(table.rows) >= first})
    table = table.with_slot(in_second, "partition", f"true for the rows of {other}")
    return table.with_used(place.where, (*place.where[:-1], key))


def _from_packed(items: Any, layout: Layout) -> Table:
    """A table of one slot, from arrays whose last axis holds all of a row's values side by side."""
    episodic = layout.nesting == layouts.PACKED_EPISODES
    if is_array(items):
        arrays = [RowAsColumn(items, number) for number in range(items.shape[0])] if episodic else [items]
    elif not episodic and (lifted := _packed_rows(items)) is not None:
        arrays = [lifted]
    else:
        arrays = [plain(item) for item in items if not is_filler(item)]
        if odd := [n for n, one in enumerate(arrays) if not is_array(one) or one.shape[-1] != arrays[0].shape[-1]]:
            raise InputError(f"the arrays are ragged: item {odd[0]} does not have the first one's shape")
        arrays = arrays if episodic else [stacked([array[:] for array in arrays])]
    if any(len(array.shape) != 2 for array in arrays):
        raise LayoutError(f"its numbers do not have the axes {', '.join(layout.axes)}")
    column = joined(arrays)
    description = f"an array of {counted(column.shape[0], 'row')} and {counted(column.shape[1], 'column')}"
    description += f" in {counted(len(arrays), 'episode')}" if episodic else ""
    bounds = bounds_of([array.shape[0] for array in arrays])
    return Table({PACKED: Slot(PACKED, {"": column})}, bounds, description, False, episodic)


def _packed_rows(items: Any) -> Column | None:
    """Those that a pickle has left on disk, if they are arrays of one shape."""
    rows = flagged(items, ~flags_of(items, is_filler)) if isinstance(items, LiftedList) else None
    if not isinstance(rows, LiftedList) or not rows:
        return None
    shapes = {one.layout.shape if isinstance(one, ArrayHole | PickledArray) else None for one in rows.examples}
    found = numeric_column(rows) if len(shapes) == 1 and None not in shapes else None
    return found[0] if found else None


def _from_columns(place: Place, node: Any, layout: Layout, wanted: Collection[str]) -> Table:
    """A table whose outermost axis is the fields."""
    own = Container(place.where, children(node))
    # Arrays may have been saved without names, as `arr_0` and so on.
    is_unnamed = isinstance(node, Mapping) and not wanted and not any(map(role_of, own.members))
    if is_unnamed and (arrays := numbered_members(node)):
        return _from_columns(place, list(arrays.values()), layout, wanted).with_used(*own.paths(*arrays))
    if layout.nesting == layouts.WHOLE_COLUMNS:
        table = table_of_columns(node, place.where, wanted, layout.lengths)
        table = with_priorities(table, [own, *place.containers], range(table.rows), table.rows)
    else:
        records = episodes_in_columns(node, wanted)
        table = table_of_episodes(records).with_used(*own.paths(*children(records[0])))
    if deques := [one for key, one in own.members.items() if key in table.slots and isinstance(one, DEQUES)]:
        return replace(table, starts_lost=not table.episodic and _is_full_deque(deques[0]))
    # The counters stand beside the columns, or one level further out.
    is_own = own.counters().named((*CURSOR_NAMES, *SIZE_NAMES)) or not place.containers
    counters = (own if is_own else place.containers[0]).counters()
    if table.episodic and layout.nesting == layouts.WHOLE_COLUMNS:
        # These count rows. Those that fall between episodes can count episodes.
        pieces = {row: piece for piece, row in enumerate(table.bounds.tolist())}
        counters = replace(counters, numbers={key: pieces[n] for key, n in counters.numbers.items() if n in pieces})
    return replace(table, counters=counters)


def numbered_items(node: Any) -> tuple[Any, list[str]]:
    """The sequence that a mapping holds under keys such as `demo_0`, or `states_0` and `actions_0`; and those keys.

    Any other value comes back as it is, with no keys.
    """
    if not isinstance(node, Mapping):
        return node, []
    if members := numbered_members(node):
        return list(members.values()), list(members)
    members, episodes = children(node), keys_by_episode(node)
    items = [{name: members[key] for name, key in keys.items()} for keys in episodes]
    return items or node, [key for keys in episodes for key in keys.values()]


def keys_by_episode(node: Mapping[Any, Any], wanted: Collection[str] = ()) -> list[dict[str, str]]:
    """Each episode's keys by name, if the numbers in `states_0`, `actions_0`, `states_1` and so on count episodes."""
    members = children(node)
    numbers = {key: match for key in members if (match := NUMBERED_KEY.fullmatch(key))}
    if not numbers or isinstance(node, Frame) or mentions(wanted, numbers):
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
