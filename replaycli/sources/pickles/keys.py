"""Checks dict keys and set members before they are hashed, which C does with no limit on depth or time."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from replaycli.errors import InputError
from replaycli.limiting import current_limits, how_to_raise
from replaycli.sources.pickles.budget import spend

# Their hashes are salted, cached, or of too few values to be made to collide.
_PLAIN = frozenset({str, bytes, bool, type(None)})
_MOST_COLLISIONS = 256

_seen: ContextVar[tuple[set[Any], Counter[int]]] = ContextVar("keys")


@contextmanager
def keys_counted() -> Iterator[None]:
    """Count colliding keys over a whole file, since a dict is filled a few keys at a time."""
    token = _seen.set((set(), Counter()))
    try:
        yield
    finally:
        _seen.reset(token)


def checked_keys(keys: Sequence[Any]) -> Sequence[Any]:
    """`keys`, once they are known to be quick to hash and to tell apart."""
    if _PLAIN.issuperset(map(type, keys)):
        return keys
    seen, hashes = _seen.get()
    for key in filter(_is_compound, keys):
        size = _size_of(key)
        spend(size)
        if key not in seen:
            seen.add(key)
            hashes[hash(key)] += 1
        if (rivals := hashes[hash(key)]) > _MOST_COLLISIONS:
            spend(rivals * size)
    return keys


def _size_of(key: object) -> int:
    """How many values hashing or comparing `key` visits. A shared part counts each time, but is looked at once."""
    size = 1
    level: dict[int, tuple[Any, int]] = {id(key): (key, 1)}
    for _depth in range(current_limits().nesting):
        below: dict[int, tuple[Any, int]] = {}
        for part, uses in level.values():
            members, length = ((), part.bit_length() // 64) if type(part) is int else (part, len(part))
            size += uses * length
            for member in filter(_is_compound, members):
                below[id(member)] = member, uses + below.get(id(member), (None, 0))[1]
        if not below:
            return size
        level = below
    raise InputError(f"a dict's key or a set's member is nested too deeply; {how_to_raise('nesting')}")


def _is_compound(value: object) -> bool:
    return type(value) in (tuple, frozenset) or (type(value) is int and value.bit_length() > 60)
