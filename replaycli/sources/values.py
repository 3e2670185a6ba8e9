"""One view of whatever a file holds: numbers, arrays, sequences and mappings, unwrapped a level at a time."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from replaycli.schema import NUMERIC_KINDS
from replaycli.sources.pickles import Instance, PickledArray, contents_of

Where: TypeAlias = tuple[str, ...]
"""The keys and positions that lead from the top of a file to a value."""

NUMBERS = (bool, int, float, np.bool_, np.integer, np.floating)
SEQUENCES = (list, tuple)


class InOrder(dict[str, Any]):
    """Members that are a sequence, though they have names: the files of a folder, in natural order."""


def plain(value: Any) -> Any:
    """A pickled object as a dict, tuple or list; an array of objects as a list; a 0-d array as its one value."""
    if isinstance(value, PickledArray):
        value = value.to_array()
    if isinstance(value, np.ndarray | np.void):
        if value.dtype.names:
            return {name: value[name] for name in value.dtype.names}
        if value.ndim == 0:
            return plain(value[()]) if isinstance(value, np.ndarray) else None
        return value.tolist() if value.dtype.hasobject else value
    if isinstance(value, deque):
        return list(value)
    if isinstance(value, Instance):
        return _contents_of(value)
    return value


def _contents_of(instance: Instance) -> Any:
    contents = contents_of(instance)
    return plain(contents) if isinstance(contents, (PickledArray, np.ndarray)) else contents


def is_number(value: Any) -> bool:
    return isinstance(value, NUMBERS)


def is_integer(value: Any) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def is_array(value: Any) -> bool:
    """Whether a plain value is an array of numbers with at least one axis, in memory or on disk."""
    if isinstance(value, (*SEQUENCES, dict, str, type)) or not getattr(value, "shape", None):
        return False
    return isinstance(getattr(value, "dtype", None), np.dtype) and value.dtype.kind in NUMERIC_KINDS


def is_filler(value: Any) -> bool:
    """Whether this is what a preallocated list holds where no row was written."""
    return value is None or (type(value) in (int, float, tuple, list) and not value)


def children(node: Any) -> dict[str, Any]:
    """The members of a plain mapping or sequence, by key or position."""
    if isinstance(node, InOrder):
        return node
    if isinstance(node, Mapping):
        return {key_text(key): value for key, value in node.items()}
    return {str(position): value for position, value in enumerate(node)} if isinstance(node, SEQUENCES) else {}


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


def key_text(key: Any) -> str:
    key = plain(key)
    if isinstance(key, bytes):
        return key.decode("latin1")
    return str(key) if isinstance(key, str) or is_number(key) else f"<{type(key).__name__}>"


def length_of(node: Any) -> int | None:
    """How many steps a plain value could hold: its length, or the one length of all members of a mapping."""
    if is_array(node):
        return int(node.shape[0])
    if isinstance(node, SEQUENCES):
        return len(node)
    if isinstance(node, Mapping):
        lengths = [length_of(plain(member)) for member in node.values()]
        known = [length for length in lengths if length is not None]
        return max(set(known), key=known.count) if known else None
    return None


def form_of(value: Any, depth: int = 2) -> Any:
    """A hashable sketch of a value, equal for values that could stand in one column."""
    value = plain(value)
    if is_number(value):
        return ()
    if is_array(value):
        return tuple(size for size in value.shape if size != 1)
    if isinstance(value, Mapping):
        return "mapping"
    if isinstance(value, SEQUENCES) and value and depth:
        forms = [form_of(member, depth - 1) for member in value[:32]]
        if isinstance(forms[0], tuple) and forms.count(forms[0]) == len(forms):
            return forms[0] if len(value) == 1 else (len(value), *forms[0])
        return f"record of {len(value)}"
    return "none" if value is None else "other"


def spread(items: Any, most: int = 16) -> list[Any]:
    """A few items from all along a sequence, to judge it by."""
    return [items[position] for position in np.unique(np.linspace(0, len(items) - 1, min(most, len(items)), dtype=int))]


def path_text(where: Where) -> str:
    return "/".join(where)
