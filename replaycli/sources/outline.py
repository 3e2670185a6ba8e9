"""A short tree of what a file holds, for a refusal."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from replaycli.reporting import counted
from replaycli.sources.pickles import Instance
from replaycli.sources.values import SEQUENCES, children, form_of, is_array, is_number, plain

MOST_LINES = 30
MOST_DEPTH = 4
MOST_MEMBERS = 12


def outline(value: Any) -> str:
    lines = list(islice(_lines("", value, 0), MOST_LINES + 1))
    return "\n".join(lines[:MOST_LINES] + ["  ..."] * (len(lines) > MOST_LINES))


def describe(value: Any) -> str:
    """`a list of 12 items`, `float32 (300, 4)`."""
    node = plain(value)
    if is_array(node):
        return f"{node.dtype} {node.shape}"
    if isinstance(value, Instance):
        return f"an object of class {value.kind}"
    if isinstance(node, Mapping):
        return f"a mapping with {counted(len(node), 'key')}"
    if isinstance(node, SEQUENCES):
        return f"a {'deque' if isinstance(value, deque) else type(node).__name__} of {counted(len(node), 'item')}"
    if is_number(node):
        return str(node) if abs(node) < 1e15 else "a number"
    return repr(node[:40]) if isinstance(node, str | bytes) else "None" if node is None else type(node).__name__


def _lines(key: str, value: Any, depth: int) -> Iterator[str]:
    yield "  " * (depth + 1) + (f"{key}: " if depth else "") + describe(value)
    node = plain(value)
    if depth == MOST_DEPTH or not isinstance(node, (Mapping, *SEQUENCES)):
        return
    if isinstance(node, SEQUENCES):
        alike = len(node) > MOST_MEMBERS or len({form_of(item) for item in node}) == 1
        node = node[:1] if alike and len(node) > 2 else node
    members = children(node)
    for name, member in islice(members.items(), MOST_MEMBERS):
        yield from _lines(name, member, depth + 1)
    if len(members) > MOST_MEMBERS:
        yield "  " * (depth + 2) + f"and {len(members) - MOST_MEMBERS:,} more"
