"""Reads what `torch.save` writes, and rebuilds its storages and tensors as numpy data, without torch.

The file is a zip archive, or before torch 1.6 a run of pickles and raw bytes: the legacy format.
"""

import io
import math
import re
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import IO, Any, Literal

import numpy as np
from numpy.typing import NDArray

from replaycli.errors import InputError
from replaycli.limiting import how_to_raise, most_expanded_bytes
from replaycli.sources.pickles.arrays import PickledArray, check_array_size, widen_bfloat16
from replaycli.sources.pickles.budget import count_bytes, nested_read, spend
from replaycli.sources.pickles.dtypes import ArrayLayout, checked_shape, layout_of
from replaycli.sources.pickles.stand_ins import UnsupportedError, stand_in, stand_in_name

Unpickle = Callable[..., Any]
"""Loads one pickle from a stream. The loader passes it in, since it needs the constructors here."""

_ZIP_MAGIC = b"PK\x03\x04"
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_LEGACY_START = re.compile(
    rb"(?:\x80[\x02-\x05](?:\x95.{8})?\x8a\x0a%s|L%dL\n)\."
    % (re.escape(_LEGACY_MAGIC.to_bytes(10, "little")), _LEGACY_MAGIC),
    re.DOTALL,
)
# Each tensor in a plain pickle nests a whole legacy file. Matching its usual form saves five unpicklers a tensor.
_LONE_STORAGE = re.compile(
    _LEGACY_START.pattern + rb"\x80\x02M\xe9\x03\.\x80\x02\}.{100,130}?uu\."
    rb"\x80\x02\(X\x07\0\0\0storageq.ctorch\n(?P<type>\w+)\nq.(?P<key>X.\0\0\0\d+)q.X.\0\0\0[a-z0-9:]+q."
    rb"(?:K.|M..|J....)Ntq.Q\.\x80\x02\]q.(?P=key)q.a\.(?P<count>.{8})",
    re.DOTALL,
)
_READ_BYTES = 1 << 22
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
_STORAGE_ELEMENTS = {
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


def is_torch_file(stream: IO[bytes]) -> bool:
    """Whether `torch.save` wrote what follows, even if it is cut short. The stream is left where it was."""
    start = stream.tell()
    head = stream.read(1024)
    try:
        if not head.startswith(_ZIP_MAGIC):
            return _LEGACY_START.match(head) is not None
        if head[30 : 30 + int.from_bytes(head[26:28], "little")].endswith(b"/data.pkl"):
            return True
        with zipfile.ZipFile(stream) as archive:
            return _folder_of(archive) is not None
    except (zipfile.BadZipFile, NotImplementedError, OSError, ValueError):
        return False
    finally:
        stream.seek(start)


def read_torch(stream: IO[bytes], unpickle: Unpickle) -> object:
    """The saved object, from either format. Bad input may raise any exception."""
    start = stream.tell()
    is_zip = stream.read(len(_ZIP_MAGIC)) == _ZIP_MAGIC
    stream.seek(start)
    return _read_zip(stream, unpickle) if is_zip else _read_legacy(stream, unpickle)


def read_nested_storage(blob: bytes | str, unpickle: Unpickle) -> object:
    """The storage of a tensor in a plain pickle, where `blob` is a whole legacy file."""
    if isinstance(blob, str):
        spend(len(blob))
        blob = blob.encode("latin1")
    match = _LONE_STORAGE.match(blob)
    if match and (element := _STORAGE_ELEMENTS.get(match["type"].decode())):
        # The unpickler keeps the blob until it ends, so a copy of a large one would double the memory.
        data = blob[match.end() :] if len(blob) < 1024 else memoryview(blob)[match.end() :]
        storage = Storage(element, data)
        if int.from_bytes(match["count"], "little") * storage.itemsize == len(data):
            return storage
    try:
        with nested_read():
            return _read_legacy(io.BytesIO(blob), unpickle)
    except EOFError as error:
        raise ValueError("a tensor's storage ends early") from error


def _read_legacy(stream: IO[bytes], unpickle: Unpickle) -> object:
    if unpickle(stream) != _LEGACY_MAGIC:
        raise ValueError("torch's magic number is missing")
    unpickle(stream)  # the format's version, which has never changed
    unpickle(stream)  # the writer's platform; the data is little-endian on all of them
    storages: dict[str | int, Storage] = {}

    def load_stored(reference: tuple[Any, ...]) -> object:
        if reference[0] == "module":
            return reference[1]  # the class of a network, saved with its source
        _, storage_type, key, _device, _count, *view = reference
        if any(view):
            raise UnsupportedError("it holds views of storages, from torch 0.4 or older; save it with a newer torch")
        return storages.setdefault(_storage_key(key), Storage(_element_of(storage_type), None))

    value = unpickle(stream, load_stored=load_stored)
    for key in map(_storage_key, unpickle(stream)):
        count = int.from_bytes(_read_exactly(stream, 8), "little")
        storages[key].data = _read_exactly(stream, count * storages[key].itemsize)
    if any(storage.data is None for storage in storages.values()):
        raise ValueError("a tensor's storage is missing")
    return value


def _read_zip(stream: IO[bytes], unpickle: Unpickle) -> object:
    try:
        archive = zipfile.ZipFile(stream)
    except zipfile.BadZipFile as error:
        raise EOFError from error  # a zip archive's directory is at its end
    folder = _folder_of(archive)
    if folder is None:
        raise InputError("not a torch file: the zip archive has no data.pkl")
    if f"{folder}/constants.pkl" in archive.namelist():
        raise UnsupportedError("it is a TorchScript model, which is not read; save the buffer with torch.save")
    if sum(entry.file_size for entry in archive.infolist()) > most_expanded_bytes(stream.seek(0, io.SEEK_END)):
        raise InputError(f"the zip archive expands to far more than its size; {how_to_raise('expansion')}")
    byte_order = f"{folder}/byteorder"
    is_big_endian = byte_order in archive.namelist() and _read_member(archive, byte_order) == b"big"
    contents: dict[str, bytearray] = {}

    def load_stored(reference: tuple[Any, ...]) -> Storage:
        _, storage_type, key, _device, _count = reference
        if _storage_key(key) not in contents:
            contents[key] = _read_member(archive, f"{folder}/data/" + key)
        return Storage(_element_of(storage_type), contents[key], ">" if is_big_endian else "<")

    with archive:
        # Read whole, so that its checksum is verified first.
        pickled = io.BytesIO(_read_member(archive, f"{folder}/data.pkl"))
        return unpickle(pickled, load_stored=load_stored)


def _read_member(archive: zipfile.ZipFile, name: str) -> bytearray:
    try:
        entry = archive.getinfo(name)
    except KeyError:
        raise ValueError("a tensor's storage is missing") from None
    if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # zipfile unpacks the others unbounded
        raise UnsupportedError("it was zipped again, in a way that torch can't read either; zip it with deflate")
    with archive.open(entry) as member:
        return _read_exactly(member, entry.file_size)


def _storage_key(key: object) -> str | int:
    if not isinstance(key, str | int):
        raise ValueError("a tensor's storage has no name")
    return key


def _folder_of(archive: zipfile.ZipFile) -> str | None:
    paths = (name.partition("/") for name in archive.namelist())
    return next((folder for folder, _, rest in paths if rest == "data.pkl"), None)


def _element_of(storage_type: object) -> str:
    name = (stand_in_name(storage_type) or "").rpartition(".")[2]
    if name not in _STORAGE_ELEMENTS:
        raise UnsupportedError(f"a tensor's storage has the type {name!r}, which is not read")
    return _STORAGE_ELEMENTS[name]


def _read_exactly(stream: IO[bytes], size: int) -> bytearray:
    """Read `size` bytes. The buffer grows with the data that is there, so that a false `size` allocates nothing."""
    data = bytearray()
    while len(data) < size:
        part = stream.read(min(size - len(data), _READ_BYTES))
        if not part:
            raise EOFError
        count_bytes(len(part))
        data += part
    return data


@dataclass(slots=True, eq=False, repr=False)
class Storage:
    """The bytes that tensors view. In a legacy file they come after the pickle, so `data` starts as None."""

    element: str
    data: bytes | bytearray | memoryview | None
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

    def _read(self) -> NDArray[Any]:
        storage: Storage = self._data
        if storage.data is None:
            raise ValueError("the file lacks its storage")
        size = math.prod(self.shape)
        if size == 0:
            return np.empty(self.shape, self.dtype)
        stored = _ELEMENTS[self._element].newbyteorder(storage.byte_order)
        last = self._offset + sum((n - 1) * stride for n, stride in zip(self.shape, self._strides, strict=True))
        if (last + 1) * stored.itemsize > len(storage.data):
            raise ValueError("it reaches past the end of its storage")
        # `expand` gives a tensor more elements than its storage has, so a few bytes can declare any size.
        if size * stored.itemsize > len(storage.data):
            check_array_size(self.shape, stored, len(storage.data))
        strides = [stride * stored.itemsize for stride in self._strides]
        array: NDArray[Any] = np.ndarray(self.shape, stored, storage.data, self._offset * stored.itemsize, strides)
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
        run = memoryview(data)[start : start + layout.length]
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
