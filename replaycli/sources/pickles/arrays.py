"""Light stand-ins for pickled numpy arrays, and the quick way to turn a column of them into one array."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaycli.errors import InputError
from replaycli.sources.pickles.dtypes import UNKNOWN_DTYPE, PickledDtype, checked_shape, make_dtype
from replaycli.sources.pickles.instances import Instance

# Columns are joined in pieces that stay in the processor's cache: `bytes.join` also needs 80 bytes for each part.
_PIECE_ROWS = 1024
_PIECE_BYTES = 1 << 20


@dataclass(frozen=True, slots=True, eq=False)
class Layout:
    """How to read an array's data. Like arrays share one, so that a row costs only two pointers."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    fortran: bool
    length: int  # of the data: in bytes, or in elements where it is a list of objects


@lru_cache(maxsize=4096)
def layout_of(dtype: np.dtype[Any], shape: tuple[int, ...], fortran: bool) -> Layout:
    if dtype.subdtype is not None:
        raise ValueError("an array has an impossible dtype")
    size = math.prod(checked_shape(shape))
    return Layout(dtype, shape, bool(fortran) and len(shape) > 1, size if dtype.hasobject else size * dtype.itemsize)


class PickledArray:
    """A numpy array, numpy scalar or torch tensor as the file holds it: cheaper to make than the real thing."""

    __slots__ = ("_data", "_layout")

    _layout: Layout
    _data: Any  # bytes or the like, a latin1 str from Python 2, or a list of objects

    @property
    def shape(self) -> tuple[int, ...]:
        return self._layout.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._layout.dtype

    def to_array(self) -> NDArray[Any]:
        """The values, read-only, and without a copy where the file holds them as bytes."""
        try:
            array = self._read()
        except (TypeError, ValueError, OverflowError, BufferError, RecursionError) as error:
            raise InputError(f"an array of shape {self.shape} is damaged: {error}") from error
        array.flags.writeable = False
        return array

    def _read(self) -> NDArray[Any]:
        layout, data = self._layout, self._data
        if layout.dtype.hasobject:
            return _from_objects(data, layout.dtype).reshape(layout.shape)  # listed in C order, whatever the flag
        if layout.dtype.itemsize == 0:
            if layout.dtype.kind in "SU" and layout.shape == ():
                return np.zeros((), layout.dtype)
            raise InputError(f"an array of shape {self.shape} has a dtype that is not one of numpy's own")
        flat = np.frombuffer(data.encode("latin1") if isinstance(data, str) else data, layout.dtype)
        return flat.reshape(layout.shape, order="F" if layout.fortran else "C")

    def __repr__(self) -> str:
        return f"<{self.dtype} array of shape {self.shape}>"

    def __setstate__(self, state: Any) -> None:
        # This runs once for each array in the file, so the usual case comes first and the rest is an exception.
        try:
            _, shape, dtype, fortran, data = state
            layout = layout_of(dtype.resolved, shape, fortran)
        except (ValueError, AttributeError):
            layout, data = _unusual_state(state)
        if len(data) != layout.length:
            _refuse_length(layout)
        self._layout = layout
        self._data = data


class _MaskedArray(PickledArray):
    """Readable only while nothing is masked: the values under a mask are not data."""

    __slots__ = ("_mask",)

    def __setstate__(self, state: Any) -> None:
        super().__setstate__(state[:5])
        self._mask = state[5]

    def _read(self) -> NDArray[Any]:
        mask = getattr(self, "_mask", b"")
        if np.frombuffer(mask.encode("latin1") if isinstance(mask, str) else mask, np.uint8).any():
            raise InputError(
                f"a masked array of shape {self.shape} has masked values; save it again with .filled(VALUE)"
            )
        return super()._read()


class _TransposedArray(PickledArray):
    """An array whose memory is contiguous in some other order of its axes."""

    __slots__ = ("_axes",)

    def __init__(self, stored: PickledArray, axes: tuple[int, ...]) -> None:
        if sorted(checked_shape(axes)) != list(range(len(stored.shape))):
            raise ValueError("an array has an impossible order of axes")
        self._layout = layout_of(stored.dtype, tuple(stored.shape[axis] for axis in axes), False)
        self._data = stored
        self._axes = axes

    def __setstate__(self, state: Any) -> None:
        raise ValueError("a finished array is given a state")

    def _read(self) -> NDArray[Any]:
        stored: PickledArray = self._data
        return stored._read().transpose(self._axes)


def array_from(layout: Layout, data: Any) -> PickledArray:
    if len(data) != layout.length:
        _refuse_length(layout)
    array = PickledArray()
    array._layout = layout
    array._data = data
    return array


def stack_arrays(values: Sequence[object]) -> NDArray[Any] | None:
    """The (N, *shape) array of N `PickledArray`s of one numeric dtype and shape, or None if they are anything else."""
    first = next(iter(values), None)
    if not isinstance(first, PickledArray) or first.dtype.kind not in "biufc":
        return None
    try:
        stacked = np.empty((len(values), *first.shape), first.dtype)
    except (MemoryError, ValueError):
        return None  # the rest may be far smaller than the first
    rows = max(1, min(_PIECE_ROWS, _PIECE_BYTES // max(1, first._layout.length)))
    remaining = iter(values)
    for start in range(0, len(values), rows):
        piece: list[Any] = list(islice(remaining, rows))
        target = stacked[start : start + rows]
        if _join_into(target, piece):
            continue
        for row, value in enumerate(piece):
            if not isinstance(value, PickledArray) or value.shape != first.shape or value.dtype != first.dtype:
                return None
            target[row] = value.to_array()
    return stacked


def _join_into(target: NDArray[Any], piece: list[Any]) -> bool:
    """Fill `target` with no Python-level loop, if every value is plain bytes in C order that fit one of its rows."""
    if set(map(type, piece)) != {PickledArray}:
        return False
    for layout in set(map(attrgetter("_layout"), piece)):
        if layout.fortran or layout.shape != target.shape[1:] or layout.dtype != target.dtype:
            return False
    parts = list(map(attrgetter("_data"), piece))
    try:
        joined = "".join(parts).encode("latin1") if isinstance(parts[0], str) else b"".join(parts)
        target[...] = np.frombuffer(joined, target.dtype).reshape(target.shape)
    except (TypeError, ValueError):
        return False
    return True


def _refuse_length(layout: Layout) -> None:
    if layout.dtype != UNKNOWN_DTYPE:
        raise ValueError(f"the data of an array does not fit its shape {layout.shape}")


def _unusual_state(state: Any) -> tuple[Layout, Any]:
    """Subclasses of ndarray add their own values after numpy's five, or pair the five with them."""
    if isinstance(state[0], tuple) and len(state[0]) == 5:
        state = state[0]
    _, shape, dtype, fortran, data = state[:5]
    if isinstance(dtype, Instance):  # as numpy 2's StringDType, whose values are listed
        return layout_of(np.dtype(object) if isinstance(data, list) else UNKNOWN_DTYPE, shape, fortran), data
    return layout_of(dtype.resolved, shape, fortran), data


def _from_objects(values: object, dtype: np.dtype[Any]) -> NDArray[Any]:
    if not isinstance(values, list):
        raise ValueError("its objects are given as raw bytes")
    if dtype.names is None:
        return np.fromiter(values, object, len(values))
    records = np.zeros(len(values), dtype)
    for row, record in enumerate(values):
        for name, value in zip(dtype.names, record, strict=True):
            is_packed = isinstance(value, PickledArray) and dtype[name].kind != "O"
            records[name][row] = value.to_array() if is_packed else value
    return records


_NO_STATE = layout_of(UNKNOWN_DTYPE, (0,), False)


def _reconstruct(_subtype: object, _shape: object, _code: object) -> PickledArray:
    array = PickledArray()
    array._layout = _NO_STATE
    array._data = b""
    return array


def _reconstruct_masked(*_arguments: object) -> PickledArray:
    array = _MaskedArray()
    array._layout = _NO_STATE
    array._data = b""
    return array


def _from_buffer(
    data: Any, dtype: PickledDtype, shape: tuple[int, ...], order: str, axes: tuple[int, ...] | None = None
) -> PickledArray:
    if order not in ("C", "F") and (order != "K" or axes is None):
        raise ValueError("an array has an unknown memory order")
    array = array_from(layout_of(dtype.resolved, shape, order == "F"), data)
    return array if axes is None else _TransposedArray(array, axes)


def _scalar(dtype: PickledDtype, data: Any) -> object:
    resolved = dtype.resolved
    if resolved.hasobject:
        return data  # already the object, or a 0-d array of the record
    if resolved.itemsize == 0:
        data = b""  # an empty string is written with one character of padding
    return array_from(layout_of(resolved, (), False), data)


ARRAY_CONSTRUCTORS: dict[str, Callable[..., object]] = {
    "numpy.dtype": make_dtype,
    "numpy.core.multiarray._reconstruct": _reconstruct,
    "numpy._core.multiarray._reconstruct": _reconstruct,
    "numpy.core.multiarray.scalar": _scalar,
    "numpy._core.multiarray.scalar": _scalar,
    "numpy.core.numeric._frombuffer": _from_buffer,
    "numpy._core.numeric._frombuffer": _from_buffer,
    "numpy.ma.core._mareconstruct": _reconstruct_masked,
}
