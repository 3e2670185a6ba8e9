"""Stand-ins for the classes that dill and cloudpickle write out whole, of which only names and fields are kept."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from replaycli.sources.pickles.budget import spend
from replaycli.sources.pickles.containers import CONTAINER_CONSTRUCTORS
from replaycli.sources.pickles.stand_ins import LONGEST_NAME, Instance, name_of, stand_in

# What a class costs, in the values that the budget counts.
_CLASS_VALUES = 256


class _ByValue(Instance):
    """Its subclasses belong to one load, which may therefore change them."""

    __slots__ = ()


def _new_class(name: str, bases: tuple[Any, ...], *_definition: object) -> type[Instance]:
    spend(_CLASS_VALUES + len(bases))
    fields = next((base.fields for base in bases if name_of(base) and base.fields), ())
    kind = "__main__." + name[-LONGEST_NAME:]
    return type("StandIn", (_ByValue,), {"__slots__": (), "kind": kind, "fields": fields})


def _filled(cls: type[Instance], members: dict[str, Any]) -> type[Instance]:
    fields = dict.get(members, "_fields")
    if isinstance(fields, tuple) and issubclass(cls, _ByValue):
        spend(len(fields))
        if all(isinstance(field, str) for field in fields) and len(set(fields)) == len(fields):
            cls.fields = fields
    return cls


def _type(*args: Any) -> object:
    if len(args) != 3:  # `type(None)` is how NoneType is pickled
        return stand_in("builtins.type")(*args)
    return _filled(_new_class(*args), args[2])


def _skeleton(_metaclass: object, name: str, bases: tuple[Any, ...], *_definition: object) -> type[Instance]:
    return _new_class(name, bases)


def _skeleton_enum(bases: tuple[Any, ...], name: str, *_definition: object) -> type[Instance]:
    return _new_class(name, bases)


def _namedtuple(name: str, fields: object, *_definition: object) -> type[Instance]:
    return _filled(_new_class(name, ()), {"_fields": fields})


def _with_state(cls: type[Instance], state: tuple[Any, ...]) -> type[Instance]:
    return _filled(cls, state[0])


def _whole_type(_metaclass: object, *definition: object) -> object:
    return _type(*definition)


def _builtin_type(name: str) -> object:
    kind = "builtins." + name[-LONGEST_NAME:]
    kind = {"builtins.ClassType": "builtins.type", "builtins.PartialType": "functools.partial"}.get(kind, kind)
    return CLASS_CONSTRUCTORS.get(kind) or CONTAINER_CONSTRUCTORS.get(kind) or stand_in(kind)


CLASS_CONSTRUCTORS: dict[str, Callable[..., object]] = {
    "abc.ABCMeta": _type,
    "builtins.type": _type,
    "cloudpickle._builtin_type": _builtin_type,
    "cloudpickle._class_setstate": _with_state,
    "cloudpickle._make_skeleton_class": _skeleton,
    "cloudpickle._make_skeleton_enum": _skeleton_enum,
    "cloudpickle._rehydrate_skeleton_class": _filled,
    "dill._create_namedtuple": _namedtuple,
    "dill._create_type": _whole_type,
    "dill._load_type": _builtin_type,
    "types.new_class": _new_class,
}
