"""Lightweight stand-ins for pickled numpy arrays, and the quick way to stack a column of them into one array."""

import math
import sys
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice, repeat, starmap
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaycli.errors import InputError
from replaycli.limiting import how_to_raise, most_expanded_bytes
from replaycli.schema import NUMERIC_KINDS
from replaycli.sources.columns import Column
from replaycli.sources.pickles.budget import require_memory, spend
from replaycli.sources.pickles.dtypes import (
    BFLOAT16,
    UNKNOWN_DTYPE,
    ArrayLayout,
    PickledDtype,
    checked_shape,
    layout_of,
)
from replaycli.sources.pickles.stand_ins import Instance, UnsupportedError
from replaycli.sources.pickles.stored import StoredBytes, StoredList, StridedColumn
from replaycli.sources.pickles.times import pickled_datetime, pickled_timedelta

# Columns are joined in pieces that stay in the processor's cache: `bytes.join` also needs 80 bytes for each part.
_PIECE_ROWS = 1024
_UNCHECKED_BYTES = 1 << 26
_PIECE_BYTES = 1 << 20
COLUMN_BYTES = 1 << 16
"""An array of this size is read a few rows at a time, if it was left in the file."""
_KINDS_WITH_NAN = "fcmM"


class PickledArray:
    """A numpy array, numpy scalar or torch tensor as the file holds it: cheaper to make than the real thing."""

    __slots__ = ("_data", "_layout")

    def __init__(self, layout: ArrayLayout, data: Any) -> None:
        """`data` is bytes or the like, a latin1 str from Python 2, or a list of objects."""
        if len(data) != layout.length and layout.dtype != UNKNOWN_DTYPE:
            raise ValueError(f"the data of an array does not fit its shape {layout.shape}")
        self._layout = layout
        self._data = data

    @property
    def layout(self) -> ArrayLayout:
        try:
            return self._layout
        except AttributeError:
            raise InputError("an array is damaged: the file announces it, but never gives its data") from None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.layout.dtype

    @property
    def data(self) -> Any:
        """What the file gives for the values, or None before it has."""
        return getattr(self, "_data", None)

    def to_column(self) -> Column:
        """`to_array`, unless it is large and was left in the file."""
        layout = self.layout
        is_stored = isinstance(self._data, StoredBytes) and layout.length >= COLUMN_BYTES
        if not (is_stored and layout.shape and layout.dtype.kind in NUMERIC_KINDS):
            return self.to_array()
        inner = (
            layout.shape[:axis] if layout.fortran else layout.shape[axis + 1 :] for axis in range(len(layout.shape))
        )
        strides = [layout.dtype.itemsize * math.prod(sizes) for sizes in inner]
        return StridedColumn(self._data, layout.dtype, layout.shape, strides)

    def to_array(self) -> NDArray[Any]:
        """The values, read-only, and without a copy where the file holds them as bytes."""
        shape = self.shape
        try:
            array = self._read()
        except (TypeError, ValueError, IndexError, OverflowError, BufferError, RecursionError) as error:
            raise InputError(f"an array of shape {shape} is damaged: {error}") from error
        array.flags.writeable = False
        return array

    def _read(self) -> NDArray[Any]:
        layout, data = self._layout, self._data
        if layout.dtype.hasobject:
            return _from_objects(data, layout.dtype).reshape(layout.shape)  # listed in C order, whatever the flag
        if layout.dtype.itemsize == 0:
            raise UnsupportedError(
                f"an array of shape {self.shape} has a dtype that is not one of numpy's own; save it as float32"
            )
        flat = np.frombuffer(as_buffer(data), layout.dtype)
        check_text(flat)
        if layout.dtype.names and layout.dtype == BFLOAT16:
            flat = widen_bfloat16(flat.view("<u2"))
        return flat.reshape(layout.shape, order="F" if layout.fortran else "C")

    def __repr__(self) -> str:
        return f"<{self.dtype} array of shape {self.shape}>"

    def __setstate__(self, state: Any) -> None:
        # This runs once for each array in the file, so the usual case takes the fewest steps that check it.
        try:
            _, shape, dtype, fortran, data = state
            layout = dtype.layout(shape)
            if not fortran and len(data) == layout.length:
                self._layout, self._data = layout, data
                return
        except (ValueError, AttributeError):
            pass
        PickledArray.__init__(self, *_parse_state(state))


class _MaskedArray(PickledArray):
    """A `numpy.ma` array. The values under its mask are not data, and come out as missing."""

    __slots__ = ()

    def __setstate__(self, state: Any) -> None:
        layout, data = _parse_state(state)
        values = PickledArray(layout, data)
        spend(len(state[5]))
        mask = np.frombuffer(as_buffer(state[5]), np.uint8) != 0
        keeps_dtype = layout.dtype.kind in _KINDS_WITH_NAN or layout.dtype.names or not mask.any()
        self._layout = layout if keeps_dtype else layout_of(np.dtype(object), layout.shape, False)
        self._data = values, mask  # not bytes, so no column joins it unchecked

    def _read(self) -> NDArray[Any]:
        values: PickledArray = self._data[0]
        mask = self._data[1]
        if not mask.any():
            return values._read()
        if values.dtype.names:
            raise UnsupportedError("an array of records has masked values; save it again with .filled(VALUE)")
        return with_missing(values._read(), mask.reshape(values.shape, order="F" if values.layout.fortran else "C"))


class ComputedArray(PickledArray):
    """An array that `make` builds each time it is read. Its size is limited by the `held_bytes` behind it."""

    __slots__ = ()

    def __init__(self, dtype: np.dtype[Any], shape: object, held_bytes: int, make: Callable[[], NDArray[Any]]) -> None:
        self._layout = layout_of(dtype, shape, False)
        self._data = held_bytes, make

    def _read(self) -> NDArray[Any]:
        check_array_size(self.shape, self.dtype, self._data[0])
        array: NDArray[Any] = self._data[1]()
        return array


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


def as_buffer(data: Any) -> Any:
    """An array's data, at hand and as bytes."""
    return data.read() if isinstance(data, StoredBytes) else data.encode("latin1") if isinstance(data, str) else data


def make_arrays(layout: ArrayLayout, data: list[Any]) -> list[PickledArray]:
    """An array for each item of `data`, whose lengths must fit `layout`. It is quicker than calling the class."""
    arrays: list[PickledArray] = list(starmap(object.__new__, repeat((PickledArray,), len(data))))
    for array, own in zip(arrays, data, strict=True):
        array._layout = layout
        array._data = own
    return arrays


def check_array_size(shape: tuple[int, ...], dtype: np.dtype[Any], held_bytes: int) -> None:
    """Refuse to make an array that is out of proportion to the bytes behind it, or that does not fit in memory."""
    size = math.prod(checked_shape(shape)) * dtype.itemsize
    if size > most_expanded_bytes(held_bytes):
        raise InputError(
            f"an array declares the shape {shape}, but holds only {held_bytes:,} bytes; {how_to_raise('expansion')}"
        )
    if size > _UNCHECKED_BYTES:
        require_memory(size)


def range_array(numbers: range) -> NDArray[Any]:
    """`numbers` as an array, within the limits on size: a few bytes can declare any range."""
    check_array_size((len(numbers),), np.dtype(np.int64), 0)
    return np.arange(numbers.start, numbers.stop, numbers.step)


def object_array(values: Sequence[Any]) -> NDArray[Any]:
    """An (N,) array of N objects, even if they are sequences."""
    return np.fromiter(values, object, len(values))


def with_missing(values: NDArray[Any], missing: NDArray[Any]) -> NDArray[Any]:
    """`values` with NaN or NaT where they are missing, or as objects with None if their dtype has neither."""
    if missing.dtype != bool:
        raise ValueError("its mask is not of flags")
    if not missing.any():
        return values
    filled = values.astype(values.dtype if values.dtype.kind in _KINDS_WITH_NAN else object)
    filled[missing] = None  # which numpy turns into NaN or NaT
    return filled


def widen_bfloat16(bfloat16: NDArray[Any]) -> NDArray[Any]:
    """bfloat16 values, given as uint16, as float32: they are its upper halves."""
    array = bfloat16.astype(np.uint32)
    array <<= np.uint32(16)
    return array.view(np.float32)


def stack_pickled(values: Sequence[object]) -> NDArray[Any] | None:
    """The (N, *shape) array of N `PickledArray`s of one numeric dtype and shape, or None if they are anything else."""
    first = next(iter(values), None)
    if not isinstance(first, PickledArray) or first.dtype.kind not in "biufc":
        return None
    try:
        stacked = np.empty((len(values), *first.shape), first.dtype)
    except (MemoryError, ValueError):
        return None  # the rest may be far smaller than the first
    # Rows that share their arrays take far more room once stacked. The system only counts pages as they are filled.
    if stacked.nbytes > _UNCHECKED_BYTES and getattr(values[-1], "shape", None) == first.shape:
        require_memory(stacked.nbytes)
    rows = max(1, min(_PIECE_ROWS, _PIECE_BYTES // max(1, first._layout.length)))
    remaining = iter(values)
    for start in range(0, len(values), rows):
        piece: list[Any] = list(islice(remaining, rows))
        target = stacked[start : start + rows]
        if _join_into(target, piece, first._layout):
            continue
        for row, value in enumerate(piece):
            if not isinstance(value, PickledArray) or value.shape != first.shape or value.dtype != first.dtype:
                return None
            target[row] = value.to_array()
    return stacked


def _join_into(target: NDArray[Any], piece: list[Any], layout: ArrayLayout) -> bool:
    """Fill `target` with one join, if every value is plain bytes in C order with this very layout."""
    try:
        parts = [value._data for value in piece if value._layout is layout]
        if layout.fortran or len(parts) != len(piece):
            return False
        joined = "".join(parts).encode("latin1") if isinstance(parts[0], str) else b"".join(parts)
        target[...] = np.frombuffer(joined, layout.dtype).reshape(target.shape)
    except (AttributeError, TypeError, ValueError):
        return False
    return True


def _parse_state(state: Any) -> tuple[ArrayLayout, Any]:
    # Subclasses of ndarray add their own values after numpy's five, or pair the five with them.
    _, shape, dtype, fortran, data = state[0] if isinstance(state[0], tuple) else state[:5]
    if isinstance(dtype, Instance):  # as numpy 2's StringDType, whose values are listed
        return layout_of(
            np.dtype(object) if isinstance(data, list | StoredList) else UNKNOWN_DTYPE, shape, fortran
        ), data
    return layout_of(dtype.resolved, shape, fortran), data


def check_text(array: NDArray[Any]) -> None:
    """numpy raises SystemError when it is asked for a character beyond Unicode."""
    for name in array.dtype.names or ():
        check_text(array[name])
    if array.dtype.kind == "U" and array.nbytes:
        characters = np.ascontiguousarray(array).view(array.dtype.str[0] + "u4")
        if characters.max() > sys.maxunicode:
            raise ValueError("its text is not Unicode")


def _from_objects(values: object, dtype: np.dtype[Any]) -> NDArray[Any]:
    if not isinstance(values, list | StoredList):
        raise ValueError("its objects are given as raw bytes")
    if dtype.names is None:
        return object_array(values)
    if len(values) * dtype.itemsize > most_expanded_bytes(len(values)):
        raise InputError(f"an array's records declare far more bytes than they hold; {how_to_raise('expansion')}")
    records = np.zeros(len(values), dtype)
    for row, record in enumerate(values):
        for name, value in zip(dtype.names, record, strict=True):
            if isinstance(value, Instance) and dtype[name].kind in "mM":
                value = pickled_datetime(value) if dtype[name].kind == "M" else pickled_timedelta(value)
            is_packed = isinstance(value, PickledArray) and dtype[name].kind != "O"
            records[name][row] = value.to_array() if is_packed else value
    return records


# These make an empty stand-in, which BUILD then fills, with no Python frame: `object.__new__` ignores further
# arguments for a class that has its own `__init__`.
_reconstruct = partial(object.__new__, PickledArray)
_reconstruct_masked = partial(object.__new__, _MaskedArray)


def _from_buffer(
    data: Any, dtype: PickledDtype, shape: tuple[int, ...], order: str, axes: tuple[int, ...] | None = None
) -> PickledArray:
    if order == "K" and axes is not None:
        return _TransposedArray(PickledArray(dtype.layout(shape), data), axes)
    if order == "C":
        return PickledArray(dtype.layout(shape), data)
    if order == "F":
        return PickledArray(layout_of(dtype.resolved, shape, True), data)
    raise ValueError("an array has an unknown memory order")


def _scalar(dtype: PickledDtype, data: Any) -> object:
    resolved = dtype.resolved
    if resolved.hasobject:
        return data  # already the object, or a 0-d array of the record
    if resolved.itemsize == 0 and resolved.kind in "SU":
        layout = layout_of(np.dtype(resolved.kind + "1"), (), False)  # as numpy makes an array of an empty string
        return PickledArray(layout, bytes(layout.length))
    return PickledArray(dtype.layout(()), data)


def _from_reduction(reconstruct: object, _args: object, state: object, _extras: object = None) -> PickledArray:
    """JAX and dill pass the parts of numpy's own pickle to a function of theirs."""
    array = _reconstruct_masked() if reconstruct is _reconstruct_masked else _reconstruct()
    array.__setstate__(state)
    return array


ARRAY_CONSTRUCTORS: dict[str, Callable[..., object]] = {
    "dill._create_array": _from_reduction,
    "jax._reconstruct_array": _from_reduction,
    "jax.reconstruct_device_array": _from_reduction,
    "numpy._frombuffer": _from_buffer,
    "numpy._mareconstruct": _reconstruct_masked,
    "numpy._reconstruct": _reconstruct,
    "numpy.dtype": lambda code, _align=False, _copy=True: PickledDtype(code),  # BUILD gives it its details
    "numpy.scalar": _scalar,
}
