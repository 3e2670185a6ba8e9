"""Unwraps and describes whatever a file holds, a level at a time: numbers, arrays, sequences and mappings."""

import re
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import filterfalse, islice
from typing import Any, TypeAlias

import numpy as np

from replaycli.reporting import counted
from replaycli.schema import NUMERIC_KINDS
from replaycli.sources.columns import annotations_of
from replaycli.sources.pickles.arrays import PickledArray
from replaycli.sources.pickles.contents import contents_of
from replaycli.sources.pickles.data_frames import FrameColumns
from replaycli.sources.pickles.stand_ins import Instance
from replaycli.sources.pickles.streaming.lists import DEQUES, LiftedList, PickledList, PickledTuple

KeyPath: TypeAlias = tuple[str, ...]
"""The keys and positions that lead from the top of a file to a value."""

NUMBERS = (bool, int, float, np.bool_, np.integer, np.floating)
LISTS, SEQUENCES = (list, PickledList), (list, tuple, LiftedList)
NUMBERED_KEY = re.compile(r"(\D*)(\d{1,18})(\D*)")
# How much of a file an outline shows.
MOST_LINES = 30
MOST_DEPTH = 4
MOST_MEMBERS = 12


class InOrder(dict[str, Any]):
    """Members that are a sequence, though they have names: the files of a folder, in natural order."""


class Frame(dict[str, Any]):
    """A table's columns by name, each with one value a row, as in a CSV file. A column with no values is None."""


@dataclass(frozen=True)
class UnusableColumn:
    """Takes the place of a column that can't be kept. A `ragged` one has rows that disagree."""

    rows: int
    reason: str
    """A clause, such as `it holds bytes`."""
    ragged: bool = False


def plain(value: Any) -> Any:
    """A pickled object as a dict, tuple or list; an array of objects as a list; a 0-d array as its one value."""
    if isinstance(value, PickledArray):
        if isinstance(value.data, LiftedList) and value.dtype.kind == "O" and len(value.shape) == 1:
            return value.data
        value = value.to_column()
    if isinstance(value, np.ndarray | np.void):
        if value.dtype.names:
            members = {name: value[name] for name in value.dtype.names}
            return Frame(members) if value.ndim == 1 else members
        if value.ndim == 0:
            return plain(value[()]) if isinstance(value, np.ndarray) else None
        return value.tolist() if value.dtype.hasobject else value
    if isinstance(value, deque):
        return list(value)
    if isinstance(value, Instance):
        contents = contents_of(value)
        if type(contents) is FrameColumns:
            return Frame(contents)
        return plain(contents) if isinstance(contents, (PickledArray, np.ndarray)) else contents
    return value


def plain_type(value: Any) -> type:
    """That of a plain value, or for one that was left on disk, the type that it stands for."""
    if isinstance(value, LiftedList):
        return tuple if isinstance(value, PickledTuple) else list
    return np.ndarray if is_array(value) else type(value)


def is_number(value: Any) -> bool:
    return isinstance(value, NUMBERS)


def is_integer(value: Any) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def is_array(value: Any) -> bool:
    """Whether a plain value is an array of numbers with at least one axis, in memory or on disk."""
    if isinstance(value, (*SEQUENCES, dict, str, type)) or not getattr(value, "shape", None):
        return False
    return isinstance(getattr(value, "dtype", None), np.dtype) and value.dtype.kind in NUMERIC_KINDS


def is_text_or_times(value: Any) -> bool:
    """Whether a plain value is a numpy array of strings, bytes, times or durations, which is not yet a column."""
    return isinstance(value, np.ndarray) and value.dtype.kind in "SUMm"


def is_filler(value: Any) -> bool:
    """Whether this is what a preallocated list holds where no row was written."""
    return value is None or (type(value) in (int, float, tuple, list) and not value)


def children(node: Any) -> dict[str, Any]:
    """The members of a plain mapping or sequence, by key or position."""
    if isinstance(node, InOrder):
        return node
    if isinstance(node, Mapping):
        members: dict[str, Any] = {}
        for key, value in node.items():
            text = key if type(key) is str else _key_text(key)
            # 1 and "1" are two keys, and the text keeps its name.
            while text in members or (type(key) is not str and text != key and text in node):
                text += "_"
            members[text] = value
        return members
    return {str(position): value for position, value in enumerate(node)} if isinstance(node, SEQUENCES) else {}


def plain_members(node: Any) -> dict[str, Any]:
    """`children`, each made `plain`."""
    return {key: plain(value) for key, value in children(node).items()}


def nested(members: dict[str, Any]) -> dict[str, Any]:
    """`{"infos/qpos": x}` as `{"infos": {"qpos": x}}`. A key that would clash stays as it is."""
    tree: dict[str, Any] = {}
    for key, value in members.items():
        *groups, name = key.split("/")
        if any("/".join(groups[: depth + 1]) in members for depth in range(len(groups))):
            groups, name = [], key
        node = tree
        for group in groups:
            node = node.setdefault(group, {})
        node[name] = value
    return tree


def _key_text(key: Any) -> str:
    key = plain(key)
    if isinstance(key, bytes):
        return key.decode("latin1")
    if isinstance(key, tuple) and all(isinstance(part, (str, *NUMBERS)) for part in key):
        return "_".join(map(str, key))
    return str(key) if isinstance(key, str) or is_number(key) else f"<{type(key).__name__}>"


def length_of(node: Any, seen: set[int] | None = None) -> int | None:
    """How many steps a plain value could hold: its length, or the commonest one among a mapping's members."""
    if is_array(node) or is_text_or_times(node):
        return int(node.shape[0])
    if isinstance(node, SEQUENCES):
        return len(node)
    if isinstance(node, UnusableColumn):
        return node.rows
    if isinstance(node, Mapping):
        # Settings may point back at their parent.
        seen = set() if seen is None else seen
        members = {id(member): member for member in node.values() if id(member) not in seen}
        seen.update(members)
        lengths = [(length_of(one, seen), is_text_or_times(one)) for one in map(plain, members.values())]
        # Text beside numbers may be a list of names.
        known = [length for length, is_text in lengths if length is not None and not is_text]
        known = known or [length for length, _ in lengths if length is not None]
        return max(set(known), key=known.count) if known else None
    return None


def structure_of(value: Any, depth: int = 2) -> Any:
    """A hashable summary of a value's shape, equal for values that could stand in one column.

    For numbers at any nesting it is a tuple, without axes of length 1. For anything else it is a word.
    """
    value = plain(value)
    if is_number(value):
        return ()
    if is_array(value):
        return tuple(size for size in value.shape if size != 1)
    if isinstance(value, Mapping):
        return "mapping"
    if isinstance(value, SEQUENCES) and value and depth:
        forms = [structure_of(member, depth - 1) for member in value[:32]]
        if isinstance(forms[0], tuple) and forms.count(forms[0]) == len(forms):
            return forms[0] if len(value) == 1 else (len(value), *forms[0])
        return f"record of {len(value)}"
    return "none" if value is None else "other"


def spaced_sample(items: Any, most: int = 16, *, first: int = 0) -> list[Any]:
    """At most `most` items, evenly spaced along a sequence; and its `first` few."""
    positions = np.linspace(0, len(items) - 1, min(most, len(items)), dtype=int)
    positions = np.union1d(np.arange(min(first, len(items))), positions)
    return items.take(positions) if isinstance(items, LiftedList) else [items[position] for position in positions]


def sample_of(items: Sequence[Any]) -> list[Any]:
    """A few plain items that are not fillers."""
    found = [item for item in spaced_sample(items, first=4) if not is_filler(item)]
    found = found or list(islice(filterfalse(is_filler, items), 4))
    return [plain(item) for item in {id(item): item for item in found}.values()]


def numbered_members(node: Mapping[Any, Any]) -> dict[str, Any] | None:
    """The members of `{0: ..., 1: ...}` or `{"demo_0": ..., "demo_10": ...}`, in numeric order."""
    if isinstance(node, InOrder):
        return node
    members = children(node)
    matches = [NUMBERED_KEY.fullmatch(key) for key in members]
    numbered = [match for match in matches if match]
    others = [plain(members[key]) for key, match in zip(members, matches, strict=True) if not match]
    if not numbered or len({(match[1], match[3]) for match in numbered}) > 1 or any(map(length_of, others)):
        return None
    return {match[0]: members[match[0]] for match in sorted(numbered, key=lambda match: int(match[2]))}


def path_text(where: KeyPath) -> str:
    return "/".join(where)


def describe(value: Any) -> str:
    """`a list of 12 items`, `float32 (300, 4)`."""
    node = plain(value)
    if is_array(node) or is_text_or_times(node):
        is_text = node.dtype.kind in "SU" or annotations_of(node).labels is not None
        return f"{'text' if is_text else node.dtype} {node.shape}"
    if isinstance(value, Instance):
        return f"an object of class {value.kind}"
    if isinstance(node, Mapping):
        return f"a mapping with {counted(len(node), 'key')}"
    if isinstance(node, SEQUENCES):
        noun = "deque" if isinstance(value, DEQUES) else plain_type(node).__name__
        return f"a {noun} of {counted(len(node), 'item')}"
    if is_number(node):
        return str(node) if abs(node) < 1e15 else "a number"
    return repr(node[:40]) if isinstance(node, str | bytes) else "None" if node is None else type(node).__name__


def outline(value: Any) -> str:
    """A short, indented tree of what a value holds, for an error message."""
    lines = list(islice(_outline_lines("", value, 0), MOST_LINES + 1))
    return "\n".join(lines[:MOST_LINES] + ["  ..."] * (len(lines) > MOST_LINES))


def _outline_lines(key: str, value: Any, depth: int) -> Iterator[str]:
    yield "  " * (depth + 1) + (f"{key}: " if depth else "") + describe(value)
    node = plain(value)
    if depth == MOST_DEPTH or not isinstance(node, (Mapping, *SEQUENCES)):
        return
    if isinstance(node, SEQUENCES):
        alike = len(node) > MOST_MEMBERS or len({structure_of(item) for item in node}) == 1
        node = node[:1] if alike and len(node) > 2 else node
    members = children(node)
    for name, member in islice(members.items(), MOST_MEMBERS):
        yield from _outline_lines(name, member, depth + 1)
    if len(members) > MOST_MEMBERS:
        yield "  " * (depth + 2) + f"and {len(members) - MOST_MEMBERS:,} more"
