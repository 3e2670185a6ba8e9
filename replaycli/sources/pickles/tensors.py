"""Rebuilds torch's storages and tensors as numpy data, without torch."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from replaycli.schema import NUMERIC_KINDS
from replaycli.sources.columns import Column, Mapped
from replaycli.sources.pickles import arrays
from replaycli.sources.pickles.arrays import PickledArray, check_array_size, widen_bfloat16
from replaycli.sources.pickles.dtypes import ArrayLayout, checked_shape, layout_of
from replaycli.sources.pickles.stand_ins import stand_in, stand_in_name
from replaycli.sources.pickles.stored import StoredBytes, StridedColumn

# A memoryview of a storage costs more than a copy of this many bytes.
_COPIED_BYTES = 256

# Element types by torch's name. numpy has no bfloat16, which is the upper half of a float32.
_ELEMENTS: dict[str, np.dtype[Any]] = {
    name: np.dtype(name)
    for name in (
        *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
        *("float16", "float32", "float64", "complex64", "complex128"),
    )
} | {"bfloat16": np.dtype("uint16")}


@dataclass(slots=True, eq=False, repr=False)
class Storage:
    """The bytes that tensors view. In a legacy file they come after the pickle, so `data` starts as None."""

    element: str
    data: bytes | bytearray | memoryview | StoredBytes | None
    byte_order: Literal["<", ">"] = "<"

    @property
    def itemsize(self) -> int:
        return _ELEMENTS[self.element].itemsize

    def __setstate__(self, state: object) -> None:
        raise ValueError("a tensor's storage is given a state")


class _TensorView(PickledArray):
    """A tensor that is more than a run of bytes at hand: strided, bfloat16, negated, or still to be read."""

    __slots__ = ("_conjugated", "_element", "_negated", "_offset", "_strides")

    def __init__(
        self, storage: Storage, element: str, offset: int, shape: Any, strides: Any, flags: dict[str, bool]
    ) -> None:
        self._layout = layout_of(np.dtype("float32") if element == "bfloat16" else _ELEMENTS[element], shape, False)
        self._data = storage
        self._element = element
        self._offset = offset
        self._strides = checked_shape(strides)
        self._conjugated, self._negated = bool(dict.get(flags, "conj")), bool(dict.get(flags, "neg"))

    def __setstate__(self, state: Any) -> None:
        raise ValueError("a finished tensor is given a state")

    def to_column(self) -> Column:
        data, size = self._data.data, math.prod(self.shape) * self.dtype.itemsize
        is_stored = isinstance(data, StoredBytes) and self.shape and size >= arrays.COLUMN_BYTES
        if not is_stored or self.dtype.kind not in NUMERIC_KINDS or not self._fits():
            return self.to_array()
        return Mapped(self._stored(data), self._finished)

    def _read(self) -> NDArray[Any]:
        if (data := self._data.data) is None:
            raise ValueError("the file lacks its storage")
        if 0 in self.shape:
            return np.empty(self.shape, self.dtype)
        if not self._fits():
            raise ValueError("it reaches past the end of its storage")
        return self._finished(self._stored(data)[:].reshape(self.shape))

    def _fits(self) -> bool:
        last = self._offset + sum((n - 1) * stride for n, stride in zip(self.shape, self._strides, strict=True))
        return (last + 1) * _ELEMENTS[self._element].itemsize <= len(self._data.data)

    def _stored(self, data: Any) -> Column:
        """Its elements as the storage has them, with at least one axis."""
        stored = _ELEMENTS[self._element].newbyteorder(self._data.byte_order)
        # `expand` gives a tensor more elements than its storage has, so a few bytes can declare any size.
        if math.prod(self.shape) * stored.itemsize > len(data):
            check_array_size(self.shape, stored, len(data))
        shape, offset = self.shape or (1,), self._offset * stored.itemsize
        strides = [stride * stored.itemsize for stride in self._strides or (0,)]
        if isinstance(data, StoredBytes):
            return StridedColumn(data[offset:], stored, shape, strides)
        return np.ndarray(shape, stored, data, offset, strides)

    def _finished(self, array: NDArray[Any]) -> NDArray[Any]:
        if self._element == "bfloat16":
            array = widen_bfloat16(array)
        if self._conjugated:
            array = np.conjugate(array)
        if self._negated:
            array = np.negative(array)
        return np.asarray(array, self.dtype)


def tensor_from_buffer(data: memoryview, element: str, shape: tuple[int, ...]) -> PickledArray:
    """The tensor that lies in C order at the start of `data`."""
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(checked_shape(shape))))
    return _view(Storage(element, data), element, 0, shape, strides, None)


def _view(storage: Storage, element: str, offset: int, shape: Any, strides: Any, flags: Any) -> PickledArray:
    """The tensor at `offset` elements into a storage: a plain `PickledArray` where it can be, which stacks quickly."""
    if type(offset) is not int or offset < 0:
        raise ValueError("a tensor starts before its storage")
    sum(shape + strides)  # the quickest way to refuse nested tuples, which are not safe to hash
    layout, data = _contiguous_layout(element, shape, strides), storage.data
    if layout is None or data is None or flags or storage.byte_order != "<":
        return _TensorView(storage, element, offset, shape, strides, flags or {})
    if offset or len(data) != layout.length:
        start = offset * layout.dtype.itemsize
        run = (data if isinstance(data, StoredBytes) else memoryview(data))[start : start + layout.length]
        data = bytes(run) if layout.length <= _COPIED_BYTES else run
    return PickledArray(layout, data)


@lru_cache(maxsize=1024)
def _contiguous_layout(element: str, shape: tuple[int, ...], strides: tuple[int, ...]) -> ArrayLayout | None:
    """The layout of a tensor that is one run of bytes in C order, else None."""
    expected = 1
    for size, stride in zip(checked_shape(shape)[::-1], checked_shape(strides)[::-1], strict=True):
        if size != 1 and stride != expected:
            return None
        expected *= size
    return None if element == "bfloat16" else layout_of(_ELEMENTS[element].newbyteorder("<"), shape, False)


def _tensor(
    storage: object,
    offset: int,
    shape: object,
    strides: object,
    _requires_grad: object = False,
    _hooks: object = None,
    flags: object = None,
) -> object:
    if not isinstance(storage, Storage):
        return stand_in("torch.Tensor")(storage, offset, shape, strides)
    return _view(storage, storage.element, offset, shape, strides, flags)


def _tensor_with_dtype(
    storage: object,
    offset: int,
    shape: object,
    strides: object,
    _requires_grad: object,
    _hooks: object,
    dtype: object,
    flags: object = None,
) -> object:
    element = (stand_in_name(dtype) or "").removeprefix("torch.")
    if not isinstance(storage, Storage) or element not in _ELEMENTS:
        return stand_in(f"torch.Tensor of {element}")(storage, offset, shape, strides, dtype)
    return _view(storage, element, offset, shape, strides, flags)


def _first_argument(data: object, *_details: object) -> object:
    return data


def _tensor_subclass(rebuild: Any, _subclass: object, args: tuple[Any, ...], _state: object) -> object:
    return rebuild(*args)  # a file can get hold of no callable but stand-ins and these constructors


TENSOR_CONSTRUCTORS: dict[str, Callable[..., object]] = {
    "tensorflow.convert_to_tensor": _first_argument,
    "torch._rebuild_from_type": _tensor_subclass,
    "torch._rebuild_from_type_v2": _tensor_subclass,
    "torch._rebuild_device_tensor_from_cpu_tensor": _first_argument,
    "torch._rebuild_device_tensor_from_numpy": _first_argument,
    "torch._rebuild_parameter": _first_argument,
    "torch._rebuild_parameter_with_state": _first_argument,
    "torch._rebuild_tensor": _tensor,
    "torch._rebuild_tensor_v2": _tensor,
    "torch._rebuild_tensor_v3": _tensor_with_dtype,
}
