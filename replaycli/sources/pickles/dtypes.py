"""Rebuilds numpy dtypes from their pickled parts, through the checks of `np.dtype` and never its `__setstate__`."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from functools import lru_cache
from operator import index
from typing import Any

import numpy as np

from replaycli.errors import InputError
from replaycli.limiting import current_limits, how_to_raise
from replaycli.sources.pickles.budget import spend
from replaycli.sources.pickles.stand_ins import stand_in_name

# A type that another library adds to numpy. It may sit in a part of the file that nobody needs, so only reading fails.
UNKNOWN_DTYPE: np.dtype[Any] = np.dtype("V0")
# JAX's and TensorFlow's bfloat16, under a name that marks it to be widened.
BFLOAT16: np.dtype[Any] = np.dtype([("ml_dtypes.bfloat16", "<u2")])

_CACHED_LAYOUTS = 4096
_VALUES_PER_FIELD = 16
_TYPE_CODE = re.compile(r"[biufcmMOSUV][0-9]{1,10}")
_TIME_UNIT = re.compile(r"[A-Za-z]{1,7}")


@dataclass(frozen=True, slots=True, eq=False)
class ArrayLayout:
    """How to read an array's data. Like arrays share one, so that a row costs only two pointers."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    fortran: bool
    length: int  # of the data: in bytes, or in elements where it is a list of objects


def layout_of(dtype: np.dtype[Any], shape: object, fortran: object) -> ArrayLayout:
    """The shared layout for a dtype, and a shape and order that come unchecked from the file."""
    return _cached_layout(dtype, checked_shape(shape), bool(fortran))


@lru_cache(maxsize=_CACHED_LAYOUTS)
def _cached_layout(dtype: np.dtype[Any], shape: tuple[int, ...], fortran: bool) -> ArrayLayout:
    if dtype.subdtype is not None:
        raise ValueError("an array has an impossible dtype")
    size = math.prod(shape)
    return ArrayLayout(dtype, shape, fortran and len(shape) > 1, size if dtype.hasobject else size * dtype.itemsize)


class _LayoutsByShape(dict[tuple[int, ...], ArrayLayout]):
    """One dtype's layouts in C order. A lookup here is several times quicker than a call of `layout_of`."""

    def __init__(self, dtype: np.dtype[Any]) -> None:
        self._dtype = dtype

    def __missing__(self, shape: tuple[int, ...]) -> ArrayLayout:
        layout = layout_of(self._dtype, shape, False)
        if len(self) >= _CACHED_LAYOUTS:
            self.clear()
        self[shape] = layout
        return layout


# Arrays that came from other processes each carry a dtype of their own, and these must not each cost a table.
_shared_layouts = lru_cache(maxsize=64)(_LayoutsByShape)


class PickledDtype:
    """The stand-in for a dtype. Arrays take `resolved` when they are built, so a later BUILD can't change them."""

    __slots__ = ("_code", "_depth", "_layouts", "_size", "resolved")

    def __init__(self, code: object) -> None:
        if stand_in_name(code) == "numpy.record":
            code = "V0"
        self._code = code if isinstance(code, str) and _TYPE_CODE.fullmatch(code) else None
        self.resolved = BFLOAT16 if (stand_in_name(code) or "").endswith(".bfloat16") else UNKNOWN_DTYPE
        self._layouts = _shared_layouts(self.resolved)
        self._depth = self._size = 1

    def layout(self, shape: tuple[int, ...]) -> ArrayLayout:
        """The layout of an array of this dtype in C order."""
        sum(shape)  # the quickest way to refuse nested tuples, which are not safe to hash
        return self._layouts[shape]

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        if self._code is None:
            return
        _version, byte_order, subarray, names, fields, itemsize, *rest = state
        if subarray is not None:
            base, shape = subarray
            self._count_parts([base])
            self.resolved = np.dtype((base.resolved, checked_shape(shape)))
        elif names is not None:
            self._count_parts([fields[_text(name)][0] for name in names])
            self.resolved = _structured(names, fields, itemsize)
        elif self._code[0] in "mM":
            self.resolved = _simple(_text(byte_order), self._code + _time_unit(*rest[2][1][:2]))
        else:
            self.resolved = _simple(_text(byte_order), self._code)
        self._layouts = _shared_layouts(self.resolved)

    def _count_parts(self, parts: list[PickledDtype]) -> None:
        """numpy walks a dtype's fields in C, however deep they go and however often they share a part."""
        self._depth = 1 + max((part._depth for part in parts), default=0)
        self._size = 1 + sum(part._size for part in parts)
        if self._depth > current_limits().nesting:
            raise InputError(f"a dtype is nested too deeply; {how_to_raise('nesting')}")
        spend(self._size * _VALUES_PER_FIELD)


def checked_shape(shape: object) -> tuple[int, ...]:
    """`shape`, once it is known to be a tuple of sizes."""
    if not isinstance(shape, tuple) or len(shape) > 32 or not all(type(n) is int and 0 <= n < 2**63 for n in shape):
        raise ValueError("an array has an impossible shape")
    return tuple(shape)


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError("a dtype has something other than text for a name")
    return value


@lru_cache(maxsize=256)
def _simple(byte_order: str, code: str) -> np.dtype[Any]:
    if byte_order not in ("<", ">", "|", "="):
        raise ValueError("a dtype has no byte order")
    return np.dtype(object if code[0] == "O" else byte_order + code)


def _time_unit(unit: bytes | str, count: int) -> str:
    name = unit.decode("ascii") if isinstance(unit, bytes) else unit
    if not _TIME_UNIT.fullmatch(name) or count < 1:
        raise ValueError("a dtype has an impossible unit of time")
    return "" if name == "generic" else f"[{count:d}{name}]"


def _structured(names: tuple[str, ...], fields: dict[str, tuple[Any, ...]], itemsize: int) -> np.dtype[Any]:
    formats = [fields[name][0].resolved for name in names]
    if any(part is UNKNOWN_DTYPE or part is BFLOAT16 for part in formats):
        return UNKNOWN_DTYPE
    description: Any = {"names": list(names), "formats": formats}
    # Records that hold objects come as tuples, not bytes, so the file need not say where a pointer lies.
    if not any(part.hasobject for part in formats):
        offsets = [index(fields[name][1]) for name in names]
        description |= {"offsets": offsets, "itemsize": index(itemsize)}
    dtype: np.dtype[Any] = np.dtype(description)
    return dtype
