"""Checked constructors for Python's own values: standard containers, objects, and classes pickled by value.

dill and cloudpickle write some classes out whole. Of those, only the name and a namedtuple's fields are kept.
"""

import pickle
from collections import deque
from collections.abc import Callable
from typing import Any

from replaycli.sources.pickles.budget import checked_keys, spend
from replaycli.sources.pickles.opcodes import PERSISTENT_IDS
from replaycli.sources.pickles.stand_ins import LONGEST_NAME, Instance, UnsupportedError, stand_in, stand_in_name
from replaycli.sources.pickles.stored import StoredBytes, StoredText

# A key of `PYTHON_CONSTRUCTORS` that no pickle can spell, since it has no dot.
PROTOCOL_4_GETATTR = "getattr from protocol 4 on"
# What a class costs, in the values that the budget counts.
_CLASS_VALUES = 256


class _OrderedEntries(dict[Any, Any]):
    """An OrderedDict without attributes, which would let a file shadow its methods. Torch's state dicts carry one."""

    __slots__ = ()

    def __setstate__(self, state: object) -> None:
        pass


class _Deque(deque[Any]):
    """A subclass, since Python frees those a few at a time, where nested plain deques would overflow the stack."""

    __slots__ = ()


def _checked_sequence(values: object) -> list[Any] | tuple[Any, ...]:
    if not isinstance(values, list | tuple):
        raise ValueError("a container is made from something other than a list")
    spend(len(values))
    return values


def _ordered_dict(pairs: object = ()) -> dict[Any, Any]:
    entries = [(key, value) for key, value in map(_checked_sequence, _checked_sequence(pairs))]
    checked_keys([key for key, _ in entries])
    return _OrderedEntries(entries)


def _bytes(data: object = b"", encoding: object = None) -> bytes | StoredBytes:
    if isinstance(data, StoredText) and encoding in ("latin1", "latin-1"):
        return StoredBytes(data.source, data.offset, data.size)
    if isinstance(data, str) and encoding in ("latin1", "latin-1"):
        spend(len(data))
        return data.encode("latin1")
    if (isinstance(data, bytes) or type(data) is StoredBytes) and encoding is None:
        return data
    raise ValueError("bytes are made from something other than bytes or latin1 text")


def _new_object(cls: Any, *args: object) -> Instance:
    return _new_object_with_keywords(cls, args, {})


def _new_object_with_keywords(cls: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Instance:
    if stand_in_name(cls) is None:
        raise TypeError("an object's class is made in a way that replaycli does not know")
    return Instance.__new__(cls, *_checked_sequence(args), **keywords)


def _object_with_state(cls: object, state: object) -> Instance:
    instance = _new_object(cls)
    instance.state = state
    return instance


def _reconstructor(cls: object, base: object, value: Any) -> Instance:
    """How protocols 0 and 1 make an object: `value` is its contents as the built-in type `base`."""
    base_name = stand_in_name(base)
    if base_name == "builtins.tuple":
        return _new_object_with_keywords(cls, value, {})
    instance = _new_object(cls)
    if base_name == "builtins.list":
        instance.extend(_checked_sequence(value))
    elif base_name == "builtins.dict":
        spend(len(checked_keys(list(dict.keys(value)))))
        instance.update(dict.items(value))
    elif value is not None:
        instance.args = (value,)
    return instance


def _getattr(owner: object, name: object, *default: object) -> object:
    """Below protocol 4 a nested class is written as an attribute of the outer one, and it must come back as a class."""
    owner_name = stand_in_name(owner)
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
    owner_name = stand_in_name(owner)
    if owner_name is None or not isinstance(name, str):
        return _getattr(owner, name, *default)
    member = _Member(name[-LONGEST_NAME:])
    member.owner = owner_name
    return member


class _Partial(Instance):
    """A `functools.partial`, which is how TensorFlow gives a variable its value."""

    __slots__ = ()
    kind = "functools.partial"

    def __call__(self, /, *args: Any) -> Any:
        state: Any = self.state or (None,) * 4
        function, first, keywords, _ = state
        if stand_in_name(function) is None:
            return super().__call__(*args)
        return function(*first, *args, **(keywords or {}))


class _ClassByValue(Instance):
    """The base of classes that were pickled by value. Each belongs to one load, which may therefore change it."""

    __slots__ = ()


def _new_class(name: str, bases: tuple[Any, ...], *_definition: object) -> type[Instance]:
    spend(_CLASS_VALUES + len(bases))
    fields = next((base.fields for base in bases if stand_in_name(base) and base.fields), ())
    kind = "__main__." + name[-LONGEST_NAME:]
    return type("StandIn", (_ClassByValue,), {"__slots__": (), "kind": kind, "fields": fields})


def _with_fields(cls: type[Instance], members: dict[str, Any]) -> type[Instance]:
    """Give a class that was pickled by value the namedtuple fields among its `members`, if it has any."""
    fields = dict.get(members, "_fields")
    if isinstance(fields, tuple) and issubclass(cls, _ClassByValue):
        spend(len(fields))
        if all(isinstance(field, str) for field in fields) and len(set(fields)) == len(fields):
            cls.fields = fields
    return cls


def _type(*args: Any) -> object:
    if len(args) != 3:  # `type(None)` is how NoneType is pickled
        return stand_in("builtins.type")(*args)
    return _with_fields(_new_class(*args), args[2])


def _builtin_type(name: str) -> object:
    kind = "builtins." + name[-LONGEST_NAME:]
    kind = {"builtins.ClassType": "builtins.type", "builtins.PartialType": "functools.partial"}.get(kind, kind)
    return PYTHON_CONSTRUCTORS.get(kind) or stand_in(kind)


def run_intercepted(code: bytes, operands: Any, load_stored: Callable[[Any], object] | None) -> object:
    """Do the work of an opcode that hashes values, or that asks `load_stored` for data outside the pickle."""
    if code in (pickle.SETITEMS, pickle.SETITEM):
        return _with_entries(*operands)
    if code == pickle.DICT:
        return _with_entries({}, operands)
    if code == pickle.ADDITEMS:
        set.update(operands[0], checked_keys(operands[1]))
        return operands[0]
    if code == pickle.FROZENSET:
        return frozenset(checked_keys(operands))
    if load_stored is None:
        raise UnsupportedError(PERSISTENT_IDS)
    return load_stored(operands)


def _with_entries(target: Any, keys_and_values: tuple[Any, ...]) -> object:
    if len(keys_and_values) % 2:
        raise ValueError("a dict has a key without a value")
    if not isinstance(target, (dict, Instance)):
        raise ValueError("something other than a dict is given keys")
    target.update(zip(checked_keys(keys_and_values[::2]), keys_and_values[1::2]))  # noqa: B905 (a keyword is slow)
    return target


PYTHON_CONSTRUCTORS: dict[str, Callable[..., object]] = {
    PROTOCOL_4_GETATTR: _member,
    "_codecs.encode": _bytes,
    "abc.ABCMeta": _type,
    "builtins.bytearray": _bytes,
    "builtins.bytes": _bytes,
    "builtins.frozenset": lambda values=(): frozenset(checked_keys(_checked_sequence(values))),
    "builtins.getattr": _getattr,
    "builtins.set": lambda values=(): set(checked_keys(_checked_sequence(values))),
    "builtins.type": _type,
    "cloudpickle._builtin_type": _builtin_type,
    "cloudpickle._class_setstate": lambda cls, state: _with_fields(cls, state[0]),
    "cloudpickle._make_skeleton_class": lambda _metaclass, name, bases, *_: _new_class(name, bases),
    "cloudpickle._make_skeleton_enum": lambda bases, name, *_: _new_class(name, bases),
    "cloudpickle._rehydrate_skeleton_class": _with_fields,
    "collections.OrderedDict": _ordered_dict,
    "collections.defaultdict": lambda _factory=None: {},
    "collections.deque": lambda values=(), maxlen=None: _Deque(_checked_sequence(values), maxlen),
    "copyreg.__newobj__": _new_object,
    "copyreg.__newobj_ex__": _new_object_with_keywords,
    "copyreg._reconstructor": _reconstructor,
    "dill._create_namedtuple": lambda name, fields, *_: _with_fields(_new_class(name, ()), {"_fields": fields}),
    "dill._create_type": lambda _metaclass, *definition: _type(*definition),
    "dill._load_type": _builtin_type,
    "functools.partial": lambda *args: _Partial(*args),
    "tensordict._make_td": _object_with_state,
    "types.new_class": _new_class,
}
