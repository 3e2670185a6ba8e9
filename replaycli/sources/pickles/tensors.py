"""Torch's storages and tensors, rebuilt as numpy data without torch."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaycli.sources.pickles.arrays import PickledArray, check_size, widened
from replaycli.sources.pickles.dtypes import Layout, checked_shape, layout_of
from replaycli.sources.pickles.instances import name_of, stand_in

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

STORAGE_ELEMENTS = {
    "BFloat16Storage": "bfloat16",
    "BoolStorage": "bool",
    "ByteStorage": "uint8",
    "CharStorage": "int8",
    "ComplexDoubleStorage": "complex128",
    "ComplexFloatStorage": "complex64",
    "DoubleStorage": "float64",
    "FloatStorage": "float32",
    "HalfStorage": "float16",
    "IntStorage": "int32",
    "LongStorage": "int64",
    "QInt32Storage": "int32",
    "QInt8Storage": "int8",
    "QUInt2x4Storage": "uint8",
    "QUInt4x2Storage": "uint8",
    "QUInt8Storage": "uint8",
    "ShortStorage": "int16",
    "UntypedStorage": "uint8",
}


class Storage:
    """The bytes that tensors view. In a legacy file they come after the pickle, so `data` starts as None."""

    __slots__ = ("byte_order", "data", "element")

    def __init__(self, element: str, data: bytes | bytearray | memoryview | None, byte_order: str = "<") -> None:
        self.element = element
        self.data = data
        self.byte_order = byte_order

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

    def _read(self) -> NDArray[Any]:
        storage: Storage = self._data
        if storage.data is None:
            raise ValueError("the file lacks its storage")
        size = math.prod(self.shape)
        if size == 0:
            return np.empty(self.shape, self.dtype)
        stored = _ELEMENTS[self._element].newbyteorder(">" if storage.byte_order == ">" else "<")
        last = self._offset + sum((n - 1) * stride for n, stride in zip(self.shape, self._strides, strict=True))
        if (last + 1) * stored.itemsize > len(storage.data):
            raise ValueError("it reaches past the end of its storage")
        # `expand` gives a tensor more elements than its storage has, so a few bytes can declare any size.
        if size * stored.itemsize > len(storage.data):
            check_size(self.shape, stored, len(storage.data))
        strides = [stride * stored.itemsize for stride in self._strides]
        array: NDArray[Any] = np.ndarray(self.shape, stored, storage.data, self._offset * stored.itemsize, strides)
        if self._element == "bfloat16":
            array = widened(array)
        if self._conjugated:
            array = np.conjugate(array)
        if self._negated:
            array = np.negative(array)
        return np.asarray(array, self.dtype)


@lru_cache(maxsize=1024)
def _contiguous_layout(element: str, shape: tuple[int, ...], strides: tuple[int, ...]) -> Layout | None:
    """The layout of a tensor that is one run of bytes in C order, else None."""
    expected = 1
    for size, stride in zip(checked_shape(shape)[::-1], checked_shape(strides)[::-1], strict=True):
        if size != 1 and stride != expected:
            return None
        expected *= size
    return None if element == "bfloat16" else layout_of(_ELEMENTS[element].newbyteorder("<"), shape, False)


def _view(storage: Storage, element: str, offset: int, shape: Any, strides: Any, flags: Any) -> PickledArray:
    if type(offset) is not int or offset < 0:
        raise ValueError("a tensor starts before its storage")
    sum(shape + strides)  # the quickest way to refuse nested tuples, which are not safe to hash
    layout, data = _contiguous_layout(element, shape, strides), storage.data
    if layout is None or data is None or flags or storage.byte_order != "<":
        return _TensorView(storage, element, offset, shape, strides, flags or {})
    if offset or len(data) != layout.length:
        start = offset * layout.dtype.itemsize
        run = memoryview(data)[start : start + layout.length]
        data = bytes(run) if layout.length <= _COPIED_BYTES else run
    return PickledArray(layout, data)


def tensor_in(data: memoryview, element: str, shape: tuple[int, ...]) -> PickledArray:
    """The tensor that lies in C order at the start of `data`."""
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(checked_shape(shape))))
    return _view(Storage(element, data), element, 0, shape, strides, None)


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
    element = (name_of(dtype) or "").removeprefix("torch.")
    if not isinstance(storage, Storage) or element not in _ELEMENTS:
        return stand_in(f"torch.Tensor of {element}")(storage, offset, shape, strides, dtype)
    return _view(storage, element, offset, shape, strides, flags)


def _wrapped(data: object, *_details: object) -> object:
    return data


def _tensor_subclass(rebuild: Any, _subclass: object, args: tuple[Any, ...], _state: object) -> object:
    return rebuild(*args)  # a file can get hold of no callable but stand-ins and these constructors


TENSOR_CONSTRUCTORS: dict[str, Callable[..., object]] = {
    "tensorflow.convert_to_tensor": _wrapped,
    "torch._rebuild_from_type": _tensor_subclass,
    "torch._rebuild_from_type_v2": _tensor_subclass,
    "torch._rebuild_device_tensor_from_cpu_tensor": _wrapped,
    "torch._rebuild_device_tensor_from_numpy": _wrapped,
    "torch._rebuild_parameter": _wrapped,
    "torch._rebuild_parameter_with_state": _wrapped,
    "torch._rebuild_tensor": _tensor,
    "torch._rebuild_tensor_v2": _tensor,
    "torch._rebuild_tensor_v3": _tensor_with_dtype,
}
