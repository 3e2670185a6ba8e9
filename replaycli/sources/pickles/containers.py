"""Checked constructors for the standard library's containers, and for the helpers that pickle makes objects with."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from replaycli.errors import InputError
from replaycli.limiting import current_limits, how_to_raise
from replaycli.sources.pickles.budget import spend
from replaycli.sources.pickles.stand_ins import LONGEST_NAME, Instance, name_of, stand_in

# JOINED: Checks dict keys and set members before they are hashed, which C does with no limit on depth or time.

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


class _OrderedEntries(dict[Any, Any]):
    """An OrderedDict without attributes, which would let a file shadow its methods. Torch's state dicts carry one."""

    __slots__ = ()

    def __setstate__(self, state: object) -> None:
        pass


class _Deque(deque[Any]):
    """Python frees nested instances of a subclass a few at a time, where plain deques would overflow the stack."""

    __slots__ = ()


def _listed(values: object) -> list[Any] | tuple[Any, ...]:
    if not isinstance(values, list | tuple):
        raise ValueError("a container is made from something other than a list")
    spend(len(values))
    return values


def _ordered_dict(pairs: object = ()) -> dict[Any, Any]:
    entries = [(key, value) for key, value in map(_listed, _listed(pairs))]
    checked_keys([key for key, _ in entries])
    return _OrderedEntries(entries)


def _default_dict(_factory: object = None) -> dict[Any, Any]:
    return {}


def _deque(values: object = (), maxlen: int | None = None) -> deque[Any]:
    return _Deque(_listed(values), maxlen)


def _set(values: object = ()) -> set[Any]:
    return set(checked_keys(_listed(values)))


def _frozenset(values: object = ()) -> frozenset[Any]:
    return frozenset(checked_keys(_listed(values)))


def _bytes(data: object = b"", encoding: object = None) -> bytes:
    if isinstance(data, str) and encoding in ("latin1", "latin-1"):
        spend(len(data))
        return data.encode("latin1")
    if isinstance(data, bytes) and encoding is None:
        return data
    raise ValueError("bytes are made from something other than bytes or latin1 text")


def _new_object(cls: Any, *args: object) -> Instance:
    return _new_object_with_keywords(cls, args, {})


def _new_object_with_keywords(cls: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Instance:
    if name_of(cls) is None:
        raise TypeError("an object's class is made in a way that replaycli does not know")
    instance: Instance = Instance.__new__(cls, *_listed(args), **keywords)
    return instance


def _reconstructor(cls: object, base: object, value: Any) -> Instance:
    """How protocols 0 and 1 make an object: `value` is its contents as the built-in type `base`."""
    base_name = name_of(base)
    if base_name == "builtins.tuple":
        return _new_object_with_keywords(cls, value, {})
    instance = _new_object(cls)
    if base_name == "builtins.list":
        instance.extend(_listed(value))
    elif base_name == "builtins.dict":
        spend(len(checked_keys(list(dict.keys(value)))))
        instance.update(dict.items(value))
    elif value is not None:
        instance.args = (value,)
    return instance


def _getattr(owner: object, name: object, *default: object) -> object:
    """Below protocol 4 a nested class is written as an attribute of the outer one, and it must come back as a class."""
    owner_name = name_of(owner)
    if owner_name is not None and isinstance(name, str):
        return stand_in(f"{owner_name}.{name[-LONGEST_NAME:]}")
    return stand_in("builtins.getattr")(owner, name, *default)


class _Member(Instance):
    """An attribute of a class: a method, or an enum member whose value is not in the file. `args` is its name."""

    __slots__ = ("owner",)
    owner: str

    def __call__(self, /, *args: Any) -> Instance:
        return stand_in(f"{self.owner}.{self.args[0]}")(*args)


def _member(owner: object, name: object, *default: object) -> object:
    """`getattr` from protocol 4 on, where it never gives a class."""
    owner_name = name_of(owner)
    if owner_name is None or not isinstance(name, str):
        return _getattr(owner, name, *default)
    member = _Member(name[-LONGEST_NAME:])
    member.owner = owner_name
    return member


class _Partial(Instance):
    """A `functools.partial`, which is how TensorFlow gives a variable its value."""

    __slots__ = ()
    kind = "functools.partial"

    def __call__(self, /, *args: Any) -> Instance:
        state: Any = self.state or (None,) * 4
        function, first, keywords, _ = state
        if name_of(function) is None:
            return super().__call__(*args)
        instance: Instance = function(*first, *args, **(keywords or {}))
        return instance


def _with_state(cls: object, state: object) -> Instance:
    instance = _new_object(cls)
    instance.state = state
    return instance


MEMBER = "getattr from protocol 4 on"
CONTAINER_CONSTRUCTORS: dict[str, Callable[..., object]] = {
    MEMBER: _member,
    "_codecs.encode": _bytes,
    "builtins.bytearray": _bytes,
    "builtins.bytes": _bytes,
    "builtins.frozenset": _frozenset,
    "builtins.getattr": _getattr,
    "builtins.set": _set,
    "collections.OrderedDict": _ordered_dict,
    "collections.defaultdict": _default_dict,
    "collections.deque": _deque,
    "copyreg.__newobj__": _new_object,
    "copyreg.__newobj_ex__": _new_object_with_keywords,
    "copyreg._reconstructor": _reconstructor,
    "functools.partial": lambda *args: _Partial(*args),
    "tensordict._make_td": _with_state,
}
