"""Proposes, from a few of its members, how a value could nest steps: as rows, columns or episodes of either."""

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from itertools import pairwise
from typing import Any

from replaycli.sources import layout as layouts
from replaycli.sources import names
from replaycli.sources.columns import spans_of
from replaycli.sources.detection import priors
from replaycli.sources.layout import Layout
from replaycli.sources.pickles.streaming.lists import heads
from replaycli.sources.tables.buffer_object import Container
from replaycli.sources.tables.builder import Place, keys_by_episode, numbered_items
from replaycli.sources.tables.columnar import Columns, episodes_in_columns, members_of_episodes
from replaycli.sources.targets import columns_named, mentions
from replaycli.sources.values import (
    LISTS,
    SEQUENCES,
    is_array,
    is_text_or_times,
    length_of,
    plain,
    plain_members,
    plain_type,
    sample_of,
    spaced_sample,
    structure_of,
)

MOST_SLOTS, MOST_ITEMS = 32, 256


def nestings_of(node: Any, wanted: Collection[str] = ()) -> list[Layout]:
    """A layout for each nesting that the types allow, likeliest first. `wanted` are keys that --map names."""
    if is_array(node):
        axes = {2: layouts.PACKED_ROWS, 3: layouts.PACKED_EPISODES}.get(len(node.shape))
        return [Layout(axes=axes)] if axes and node.shape[-1] > 1 and node.shape[0] else []
    is_table = isinstance(node, Mapping) and _are_named_columns(plain_members(node), wanted)
    if is_table and not keys_by_episode(node, wanted):
        return _of_columns(node, wanted)
    items, _ = numbered_items(node)
    if not isinstance(items, SEQUENCES) or not (some := sample_of(items)):
        return []
    as_columns = _of_columns(items, wanted) if len(items) <= MOST_SLOTS and _are_columns(items) else []
    if all(is_array(item) and len(item.shape) <= 2 for item in some):
        alike = len({(len(item.shape), item.shape[-1]) for item in some}) == 1 and some[0].shape[-1] > 1
        axes = layouts.PACKED_ROWS if len(some[0].shape) == 1 else layouts.PACKED_EPISODES
        return as_columns or [Layout(axes=axes)] * (alike and len(items) > 1 and items is node)
    keys = {_steps_inside(item, wanted) for item in some}
    if len(some) > 1 and len(keys) == 1 and (key := keys.pop()):
        inner = nestings_of([plain_members(item)[key] for item in some], wanted)
        if found := [replace(one, inside=key) for one in inner if one.axes[0] == layouts.EPISODES]:
            return found
    return [Layout(axes=axes) for axes in _of_items(items, some, wanted)] + as_columns


def _of_items(items: Any, some: list[Any], wanted: Collection[str]) -> list[layouts.Axes]:
    """The axes that a sequence of rows, windows or episodes could have, judged by `some` of its items."""
    found: list[layouts.Axes] = []
    if all(_is_list_of_rows(item, wanted) for item in some):
        if _are_windows(heads(items, MOST_ITEMS, 2)):
            return [layouts.WINDOWS]
        found += [layouts.EPISODES_OF_ROWS, layouts.ROWS_BY_STEP][: 1 + (len(set(map(len, some))) == 1 < len(items))]
    # A few bad rows should get an error that names them. Steps beside other things are a checkpoint, to be entered.
    records = [item for item in some if _is_record(item, wanted)]
    if 2 * len(records) > len(some) and not any(_is_list_of_rows(item) and len(item) > MOST_SLOTS for item in some):
        spaced = map(plain, spaced_sample(items, MOST_ITEMS))
        longest = max(spaced, key=lambda item: length_of(plain_members(item)) or 0)
        found += [layouts.EPISODES_OF_COLUMNS] * _are_episodes([*records, longest])
        holds_buffers = any(_holds_steps(member) for record in records for member in plain_members(record).values())
        found += [layouts.ROWS] * (not holds_buffers and not all(map(_holds_steps, some)))
    return found


def _of_columns(node: Any, wanted: Collection[str]) -> list[Layout]:
    """The layouts of a value whose members are columns, each either whole or divided into episodes."""
    columns = Columns(node, wanted)
    whole = Layout(axes=layouts.WHOLE_COLUMNS, lengths=next(filter(columns.divides_rows, columns.sizes), ""))
    # The items of an array are all of one length, so a few show as much as many.
    some = 4 if all(is_array(columns.members[key]) for key in columns.sizes) else MOST_ITEMS
    episodes = episodes_in_columns(node, wanted, some) if columns.rows and not whole.lengths else []
    is_nested = episodes and (columns.named or all(map(length_of, plain_members(episodes[0]).values())))
    return [Layout(axes=layouts.COLUMNS_OF_EPISODES), whole] if is_nested and _are_episodes(episodes) else [whole]


def partition_lists(node: Any) -> tuple[str, str] | None:
    """The keys of the ordinary and the rare rows, if a plain value holds two lists that could be those."""
    if not isinstance(node, Mapping) and not (isinstance(node, SEQUENCES) and len(node) == 2):
        return None
    lists = {key: sample_of(rows) for key, rows in plain_members(node).items() if isinstance(rows, SEQUENCES)}
    widths = {key: len(rows[0]) for key, rows in lists.items() if _is_list_of_rows(rows) and len(rows[0]) > 2}
    rare = [key for key in lists if names.RARE_WORDS.search(key.lower()) or (key == "1" and len(node) == 2)]
    ordinary = [key for key in lists if key not in rare and (key in widths or key == "0")]
    pairs = [(ordinary[0], key) for key in rare if len(ordinary) == 1]
    sizes = {pair: {widths.get(key) for key in pair if lists[key]} for pair in pairs}
    pairs = [pair for pair in pairs if len(sizes[pair]) == 1 and None not in sizes[pair]]
    # An empty list of successes or failures may be a log, so prefer one that has rows.
    pairs = [pair for pair in pairs if lists[pair[1]]] or pairs
    return pairs[0] if len(pairs) == 1 else None


def _are_episodes(records: list[Any]) -> bool:
    """Whether records could each hold the steps of an episode, rather than one step."""
    members = members_of_episodes(records)
    sizes = [{key: size for key, value in record.items() if (size := length_of(value))} for record in members]
    longest = max(sizes, key=lambda size: max(size.values(), default=0))
    example = members[sizes.index(longest)]
    roles = {role: keys[0] for role, keys in names.roles_of(example).items()}
    steps = longest.get(roles["actions"], 0) if "actions" in roles else max(longest.values(), default=0)
    series = [key for key, size in longest.items() if abs(size - steps) <= 1]
    if steps < 2 or len(series) < 2 or roles.get("observations", series[0]) not in series:
        return False
    if all(len({size.get(key) for size in sizes}) > 1 for key in series[:2]):
        return True
    forms = {structure_of(example[key]) for key in series}
    of_vectors = any(not isinstance(form, tuple) or len(form) > 1 for form in forms)
    if len(series) == len(example) or roles.get("rewards") in series:
        return True
    # A step's two states are alike, and come with a reward; an episode's arrays differ.
    return of_vectors and "rewards" not in roles and len(forms) > 1


def _is_record(item: Any, wanted: Collection[str]) -> bool:
    """Whether a plain value could hold the fields of one step or episode."""
    if isinstance(item, Mapping):
        keys = plain_members(item)
        return _names_steps(keys, wanted) or (3 <= len(keys) <= MOST_SLOTS and _has_equal_shapes(keys))
    return isinstance(item, SEQUENCES) and 2 <= len(item) <= MOST_SLOTS


def _is_list_of_rows(item: Any, wanted: Collection[str] = ()) -> bool:
    """Whether a plain value could be a list of steps. Rows of bare numbers look just like a column of vectors."""
    rows = sample_of(item) if isinstance(item, SEQUENCES) else []
    types = {plain_type(row) for row in rows}
    if len(types) != 1 or not all(_is_record(row, wanted) for row in rows):
        return False
    if isinstance(form := structure_of(rows[0]), tuple):
        return len(form) == 1 and {len(row) for row in rows} == {form[0]} and form[0] > 2
    # A list of episodes is no list of steps.
    return len({length_of(plain_members(row)) for row in rows} - {None}) < 2 or not _are_episodes(rows)


def _holds_steps(node: Any) -> bool:
    """Whether a plain value is surely a list of steps, and no column of tuple observations."""
    if not isinstance(node, LISTS) or not _is_list_of_rows(node):
        return False
    row = sample_of(node)[0]
    if isinstance(row, Mapping):
        return _names_steps(plain_members(row), ())
    return len(row) > 2 and (
        not isinstance(structure_of(row), tuple) or len({plain_type(plain(one)) for one in row}) > 1
    )


def _are_windows(lists: Any) -> bool:
    """Whether each list starts with the very row that came second in the last, as PFRL keeps its n-step returns."""
    if len(lists) < 3 or not all(isinstance(item, list) and item for item in lists):
        return False
    overlap = all(one[1] is other[0] for one, other in pairwise(lists) if len(one) > 1)
    return overlap and isinstance(lists[0][0], Mapping | tuple)


def _steps_inside(episode: Any, wanted: Collection[str]) -> str | None:
    """The key under which an episode keeps its steps. None if it has no such key, or is a buffer with a cursor."""
    if not isinstance(episode, (Mapping, *SEQUENCES)) or len(episode) > MOST_SLOTS:
        return None
    members = plain_members(episode)
    mappings = {key: plain_members(one) for key, one in members.items() if isinstance(one, Mapping)}
    columns = [key for key, inner in mappings.items() if _names_steps(inner, wanted)]
    keys = [key for key, one in members.items() if _holds_steps(one)] + columns
    if len(keys) != 1 or _names_steps(members, wanted) or not (size := length_of(members[keys[0]])):
        return None
    counters = (Container((), owner).counters() for owner in (members, *(mappings[key] for key in columns)))
    is_buffer = any(one.named((*names.CURSOR_NAMES, *names.CAPACITY_NAMES)) for one in counters)
    return None if is_buffer or list(map(length_of, members.values())).count(size) > 1 else keys[0]


def _names_steps(keys: Collection[str], wanted: Collection[str]) -> bool:
    """Whether keys name enough of a step's fields, or include all that are `wanted`."""
    roles = names.roles_of(keys)
    core = sum(role in roles for role in ("observations", "actions", "next_observations"))
    has_wanted = all(
        found or re.split(r"[/\[]", term)[0] in keys
        for one in wanted
        for term, found in columns_named(one, keys).items()
    )
    return (bool(wanted) and has_wanted) or core >= 2 or (core == 1 and "rewards" in roles)


def _has_equal_shapes(members: dict[str, Any]) -> bool:
    """Whether two members have the same shape, as a state and its successor do."""
    forms = [form for value in members.values() if isinstance(form := structure_of(value), tuple) and form]
    return len(set(forms)) < len(forms)


def _are_named_columns(members: dict[str, Any], wanted: Collection[str]) -> bool:
    """Whether a mapping's members are a table's columns, by their names or else by their lengths and shapes."""
    mentioned = set(mentions(wanted, members))
    known = [key for key in members if names.role_of(key) or key in mentioned]
    # Only look into what could be a column: a member may be a whole agent.
    sizes = {key: length_of(one) for key, one in members.items() if key in known or not isinstance(one, Mapping)}
    lengths = {key: size for key, size in sizes.items() if size is not None and not _holds_steps(members[key])}
    if not _names_steps([key for key, size in sizes.items() if size is not None], wanted):
        usual = max(lengths.values(), key=list(lengths.values()).count, default=0)
        columns = {key: members[key] for key, size in lengths.items() if size == usual}
        if len(columns) < 4 or usual < priors.FEW_ROWS - 1 or not _has_equal_shapes(columns):
            return False
    # An agent keeps its last `state` and its list of `actions` beside the memory, and is no table of them.
    others = [value for key, value in members.items() if key not in known]
    others += [value for other in others if isinstance(other, Mapping) for value in plain_members(other).values()]
    steps = max((size for key, size in lengths.items() if names.role_of(key) == "actions"), default=0)
    return not any(_holds_steps(rows) and len(sample_of(rows)[0]) > 3 and len(rows) != steps for rows in others)


def _are_columns(members: Any) -> bool:
    """Whether a sequence's members are columns, rather than rows or episodes."""
    series = [member for member in map(plain, members) if is_array(member) or isinstance(member, SEQUENCES)]
    lengths = [length_of(member) or 0 for member in series]
    if len(series) < 2 or max(lengths) - min(lengths) > 1 or min(lengths) < 2 or all(map(_holds_steps, series)):
        return False
    # Rows with flags beside them are a buffer in themselves.
    if len(series) == 2 and _holds_steps(series[0]) and len(sample_of(series[0])[0]) > 3:
        return False
    forms = [{one.shape[1:]} if is_array(one) else set(map(structure_of, spaced_sample(one))) for one in series]
    # Members that are all alike are rows or episodes, unless they are too long for that.
    return any(one != forms[0] for one in forms) or min(lengths) > len(series) or len(forms[0]) > 1


def sample_place(place: Place, layout: Layout, wanted: Collection[str]) -> tuple[Place, Layout]:
    """The first few items of a place, and the layout that reads them, so that trying a wrong nesting costs little."""
    node = plain(place.value)
    if layout.nesting == layouts.COLUMNS_OF_EPISODES:
        count = _sample_count(episodes_in_columns(node, wanted, 1)[0])
        return Place(episodes_in_columns(node, wanted, count)), replace(layout, axes=layouts.EPISODES_OF_COLUMNS)
    if layout.nesting == layouts.WHOLE_COLUMNS:
        columns = Columns(node, wanted)
        spare = {key: size - columns.rows for key, size in columns.sizes.items() if size - columns.rows in (0, 1)}
        count = _sample_count(_first_rows({key: columns.members[key] for key in spare}, 1))
        members = {key: _first_rows(columns.members[key], count + more) for key, more in spare.items()}
        return Place(members if columns.named else list(members.values())), replace(layout, lengths="")
    items, _ = numbered_items(node)
    return Place(items[: _sample_count(sample_of(items)[0])]), layout


def _sample_count(item: Any) -> int:
    """How many items like this one make a sample."""

    def values_in(node: Any, depth: int) -> int:
        if isinstance(node, SEQUENCES) and len(node) > MOST_SLOTS and depth:
            return len(node) * values_in(plain(node[0]), depth - 1)
        members = plain_members(node).values() if depth else ()
        return math.prod(node.shape) if is_array(node) else 1 + sum(values_in(one, depth - 1) for one in members)

    return max(4, min(priors.SAMPLE_VALUES // 4 // max(values_in(item, 4), 1), MOST_ITEMS))


def _first_rows(column: Any, rows: int, depth: int = 8) -> Any:
    if isinstance(column, Mapping):
        return {key: _first_rows(member, rows, depth - 1) for key, member in plain_members(column).items() if depth}
    if is_array(column):
        return spans_of(column, [(0, min(rows, column.shape[0]))])
    return column[:rows] if isinstance(column, SEQUENCES) or is_text_or_times(column) else column
