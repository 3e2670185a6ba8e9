"""Tells, from a few of its members, which way a value holds steps, if it does."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from enum import Enum, auto
from typing import Any

from replaycli.sources.names import role_of, roles_of
from replaycli.sources.tables.holder import Holder
from replaycli.sources.tables.many_steps import FEWEST_STEPS, are_trajectories
from replaycli.sources.values import (
    SEQUENCES,
    InOrder,
    children,
    form_of,
    is_array,
    is_filler,
    length_of,
    plain,
    spread,
)

MOST_SLOTS = 32


class Shape(Enum):
    ROWS = auto()
    LISTS_OF_ROWS = auto()
    HOLDERS_OF_ROWS = auto()
    """Episodes that each hold a list of rows, and perhaps a return or the like."""
    TRAJECTORIES = auto()
    """Episodes that each hold columns."""
    COLUMNS = auto()
    COLUMNS_OF_EPISODES = auto()
    PACKED = auto()


def shape_of(node: Any, wanted: Collection[str] = ()) -> Shape | None:
    """How a plain value holds steps. `wanted` are keys that the user has named as columns."""
    if is_array(node):
        return Shape.PACKED if len(node.shape) in (2, 3) and node.shape[-1] > 1 and node.shape[0] else None
    if isinstance(node, Mapping):
        if _has_named_columns(children(node), wanted) and not _holds_rows_elsewhere(children(node), wanted):
            return _columns_shape(node)
        episodes = numbered_members(node)
        if episodes is not None:
            shape = shape_of(episodes, wanted)
            return (
                shape if shape in (Shape.LISTS_OF_ROWS, Shape.HOLDERS_OF_ROWS, Shape.TRAJECTORIES, Shape.ROWS) else None
            )
        return None
    if not isinstance(node, SEQUENCES):
        return None
    items = sample_of(node)
    if not items:
        return None
    if all(is_list_of_rows(item, wanted) for item in items):
        return Shape.LISTS_OF_ROWS
    if len(items) > 1 and len(keys := {key_of_rows(item) for item in items}) == 1 and keys != {None}:
        return Shape.HOLDERS_OF_ROWS
    if len(node) <= MOST_SLOTS and _are_columns([plain(member) for member in node]):
        return _columns_shape(node)
    if all(is_array(item) and len(item.shape) in (1, 2) for item in items):
        alike = len({(len(item.shape), item.shape[-1]) for item in items}) == 1
        return Shape.PACKED if alike and items[0].shape[-1] > 1 and len(node) > 1 else None
    records = [item for item in items if _is_record(item, wanted)]
    # A few bad rows should get an error that names them.
    if 2 * len(records) <= len(items):
        return None
    if are_trajectories(records, node):
        return Shape.TRAJECTORIES
    return None if any(map(_holds_a_buffer, records)) else Shape.ROWS


def sample_of(items: Sequence[Any]) -> list[Any]:
    """A few plain items that are not fillers."""
    found = [item for item in (*items[:4], *spread(items)) if not is_filler(item)]
    found = found or [item for item in items if not is_filler(item)][:4]
    return [plain(item) for item in {id(item): item for item in found}.values()]


def numbered_members(node: Mapping[Any, Any]) -> list[Any] | None:
    """The values of `{0: ..., 1: ...}` or `{"demo_0": ..., "demo_10": ...}`, in numeric order."""
    if isinstance(node, InOrder):
        return list(node.values())
    members = children(node)
    matches = [re.fullmatch(r"(\D*)(\d{1,18})(\D*)", key) for key in members]
    numbered = [match for match in matches if match]
    others = [plain(members[key]) for key, match in zip(members, matches, strict=True) if not match]
    if not numbered or len({(match[1], match[3]) for match in numbered}) > 1 or any(map(length_of, others)):
        return None
    return [members[match[0]] for match in sorted(numbered, key=lambda match: int(match[2]))]


def is_list_of_rows(item: Any, wanted: Collection[str] = ()) -> bool:
    """Whether a plain value is a list of steps, rather than one step or one column."""
    if not isinstance(item, SEQUENCES):
        return False
    rows = sample_of(item)
    if not rows or not all(_is_record(row, wanted) for row in rows):
        return False
    if isinstance(rows[0], Mapping):
        return not are_trajectories(rows, item)
    forms = [form_of(row) for row in rows]
    if all(isinstance(form, tuple) for form in forms):
        # Rows of bare numbers look like the vectors of one step, or of a column of states.
        kinds = {type(plain(value)) for value in rows[0]}
        return len(set(forms)) == 1 and len(rows[0]) >= 3 and len(kinds) > 1 and isinstance(item, list)
    return not any(isinstance(form, tuple) for form in forms[:1]) and not are_trajectories(rows, item)


def key_of_rows(episode: Any) -> str | None:
    """Where a plain value keeps its one list of rows, unless it is a whole buffer with a cursor of its own."""
    if not isinstance(episode, (Mapping, *SEQUENCES)) or len(episode) > MOST_SLOTS:
        return None
    holder = Holder((), children(episode))
    lists = [key for key in holder.members if isinstance(holder.get(key), list) and is_list_of_rows(holder.get(key))]
    others = (
        [key for key in holder.members if key not in lists and length_of(holder.get(key)) == len(holder.get(lists[0]))]
        if lists
        else []
    )
    return lists[0] if len(lists) == 1 and not (others or holder.cursors or holder.capacity) else None


def _is_record(item: Any, wanted: Collection[str]) -> bool:
    if isinstance(item, Mapping):
        keys = children(item)
        return _names_steps(keys, wanted) or (3 <= len(keys) <= MOST_SLOTS and _has_twins(keys))
    return isinstance(item, SEQUENCES) and 2 <= len(item) <= MOST_SLOTS


def _names_steps(keys: Collection[str], wanted: Collection[str]) -> bool:
    roles = roles_of(keys)
    core = sum(role in roles for role in ("observations", "actions", "next_observations"))
    return (bool(wanted) and all(key in keys for key in wanted)) or (core >= 2 or (core == 1 and "rewards" in roles))


def _has_twins(members: dict[str, Any]) -> bool:
    """Whether two members have the same shape, as a state and its successor do."""
    forms = [form for value in members.values() if isinstance(form := form_of(value), tuple) and form]
    return len(set(forms)) < len(forms)


def _holds_a_buffer(record: Any) -> bool:
    return any(is_list_of_rows(member) and len(member) > 2 for member in map(plain, children(record).values()))


def _holds_rows_elsewhere(members: dict[str, Any], wanted: Collection[str]) -> bool:
    """An agent keeps its last `state` and its list of `actions` beside the memory, and is no table of them."""
    others = [plain(value) for key, value in members.items() if not role_of(key) and key not in wanted]
    inner = [plain(value) for other in others if isinstance(other, Mapping) for value in other.values()]
    steps = max(
        (length_of(plain(value)) or 0 for key, value in members.items() if role_of(key) == "actions"), default=0
    )
    return any(_holds_whole_steps(rows) and len(rows) != steps for rows in (*others, *inner))


def _has_named_columns(members: dict[str, Any], wanted: Collection[str]) -> bool:
    # Only look into what could be a column: a member may be a whole agent, or hold itself.
    plains = {key: plain(value) for key, value in members.items()}
    series = [
        key
        for key, value in plains.items()
        if (role_of(key) or key in wanted or not isinstance(value, Mapping)) and length_of(value) is not None
    ]
    if _names_steps(series, wanted):
        return True
    lengths = [length_of(plains[key]) for key in series if is_array(plains[key]) or not is_list_of_rows(plains[key])]
    usual = max(lengths, key=lengths.count, default=0) or 0
    columns = {key: plains[key] for key in series if length_of(plains[key]) == usual}
    return len(columns) >= 4 and usual >= FEWEST_STEPS and _has_twins(columns)


def _are_columns(members: list[Any]) -> bool:
    series = [member for member in members if is_array(member) or _is_series(member)]
    lengths = [length_of(member) or 0 for member in series]
    if len(series) < 2 or any(isinstance(member, SEQUENCES) and not _is_series(member) for member in members):
        return False
    if max(lengths) - min(lengths) > 1 or min(lengths) < 2 or any(map(_holds_whole_steps, series)):
        return False
    forms = {member.shape[1:] if is_array(member) else form_of(member[0]) for member in series}
    # More members than each has values are more likely rows or episodes.
    if len(series) > min(lengths):
        return False
    of_episodes = all(isinstance(member, list) and len(set(map(form_of, spread(member)))) > 1 for member in series)
    return len(forms) > 1 or of_episodes or (forms == {()} and min(lengths) > MOST_SLOTS)


def _holds_whole_steps(series: Any) -> bool:
    """Whether a list's items are rows in themselves, rather than the parts of a tuple observation."""
    items = sample_of(series) if isinstance(series, SEQUENCES) else []
    return (
        bool(items) and is_list_of_rows(list(series[:64])) and len(items[0]) >= 4 and not isinstance(items[0], Mapping)
    )


def _is_series(value: Any) -> bool:
    """Whether a list is too long for one row, or its items are alike, or are episodes that differ only in length."""
    if not isinstance(value, SEQUENCES) or not value:
        return False
    forms = {form_of(item) for item in spread(value)} - {"none"}
    if len(forms) == 1 or len(value) > MOST_SLOTS:
        return True
    all_arrays = all(isinstance(form, tuple) and form for form in forms)
    return isinstance(value, list) and all_arrays and len({form[1:] for form in forms}) == 1


def _columns_shape(node: Any) -> Shape:
    """Whether each column holds steps, or episodes of steps."""
    members = {key: plain(value) for key, value in children(node).items()}
    if isinstance(node, Mapping):
        members = {
            key: value for key, value in members.items() if role_of(key) in ("observations", "actions", "rewards")
        }
    members = {
        key: value
        for key, value in members.items()
        if (is_array(value) or isinstance(value, SEQUENCES)) and length_of(value)
    }
    # Beside episodes of unlike lengths, one number for each is its return.
    if sum(map(_lengths_vary, members.values())) >= 2:
        members = {key: value for key, value in members.items() if role_of(key) != "rewards" or _lengths_vary(value)}
    if len(members) < 2 or len({length_of(value) for value in members.values()}) > 1:
        return Shape.COLUMNS
    count = length_of(next(iter(members.values()))) or 0
    records = [
        {key: plain(value[number : number + 1][0]) for key, value in members.items()}
        for number in range(min(count, 16))
    ]
    if not all(length_of(value) for record in records for value in record.values()):
        return Shape.COLUMNS
    return Shape.COLUMNS_OF_EPISODES if are_trajectories(records, records, otherwise=False) else Shape.COLUMNS


def _lengths_vary(series: Any) -> bool:
    return isinstance(series, SEQUENCES) and len({length_of(plain(item)) for item in spread(series)} - {None, 1}) > 1
