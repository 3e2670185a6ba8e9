"""Reads what `torch.save` writes, without torch.

The file is a zip archive, or before torch 1.6 a run of pickles and raw bytes: the legacy format.
"""

import io
import re
import zipfile
import zlib
from array import array
from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path
from typing import IO, Any, BinaryIO

from replaycli.errors import InputError
from replaycli.limiting import how_to_raise, most_expanded_bytes
from replaycli.sources.files.zip_index import entries_in, seek_entry
from replaycli.sources.pickles.budget import count_bytes, nested_read, spend
from replaycli.sources.pickles.stand_ins import UnsupportedError, stand_in_name
from replaycli.sources.pickles.stored import LARGE_BYTES, StoredBytes
from replaycli.sources.pickles.streaming.machine import IrregularError
from replaycli.sources.pickles.streaming.outline import Streamer
from replaycli.sources.pickles.tensors import Storage

Unpickle = Callable[..., Any]
"""Loads one pickle from a stream. The loader passes it in, since it needs the constructors here."""

_ZIP_MAGIC = b"PK\x03\x04"
_STORAGE_NAME = re.compile(r"data/(0|[1-9][0-9]{0,11})")
_LEAST_ENTRY_BYTES = 80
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
_LONE_HEAD_BYTES = 512
_READ_BYTES = 1 << 22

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
    if is_zip:
        return _read_zip(stream, unpickle)
    return _read_legacy(partial(unpickle, stream), partial(_read_exactly, stream))


def stream_torch(path: Path, data: StoredBytes, streamer_of: Callable[[StoredBytes], Streamer]) -> object:
    """As `read_torch`, but large storages are left in the file, whose bytes `data` is."""
    if bytes(data[: len(_ZIP_MAGIC)]) != _ZIP_MAGIC:
        streamer = streamer_of(data)
        return _read_legacy(streamer.load, streamer.take)
    with path.open("rb") as file:
        archive = _StoredArchive(path, file, data)
        return streamer_of(archive.pickled).load(archive.load_stored)


def read_nested_storage(blob: bytes | str | StoredBytes, unpickle: Unpickle) -> object:
    """The storage of a tensor in a plain pickle, where `blob` is a whole legacy file."""
    if isinstance(blob, str):
        spend(len(blob))
        blob = blob.encode("latin1")
    match = _LONE_STORAGE.match(bytes(blob[:_LONE_HEAD_BYTES]))
    if match and (element := _STORAGE_ELEMENTS.get(match["type"].decode())):
        # The unpickler keeps the blob until it ends, so a copy of a large one would double the memory.
        data = (memoryview(blob) if isinstance(blob, bytes) and len(blob) >= 1024 else blob)[match.end() :]
        storage = Storage(element, data)
        if int.from_bytes(match["count"], "little") * storage.itemsize == len(data):
            return storage
    try:
        with nested_read():
            stream = io.BytesIO(bytes(blob))
            return _read_legacy(partial(unpickle, stream), partial(_read_exactly, stream))
    except EOFError as error:
        raise ValueError("a tensor's storage ends early") from error


def _read_legacy(unpickle: Unpickle, take: Callable[[int], Any]) -> object:
    """`unpickle` gives the file's next pickle, and `take` its next so many bytes."""
    if unpickle() != _LEGACY_MAGIC:
        raise ValueError("torch's magic number is missing")
    unpickle()  # the format's version, which has never changed
    unpickle()  # the writer's platform; the data is little-endian on all of them
    storages: dict[str | int, Storage] = {}

    def load_stored(reference: tuple[Any, ...]) -> object:
        if reference[0] == "module":
            return reference[1]  # the class of a network, saved with its source
        _, storage_type, key, _device, _count, *view = reference
        if any(view):
            raise UnsupportedError("it holds views of storages, from torch 0.4 or older; save it with a newer torch")
        return storages.setdefault(_storage_key(key), Storage(_element_of(storage_type), None))

    value = unpickle(load_stored=load_stored)
    for key in map(_storage_key, unpickle()):
        storages[key].data = take(int.from_bytes(take(8), "little") * storages[key].itemsize)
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


class _StoredArchive:
    """A zip archive just as torch writes it, which may have a file for each of millions of tensors."""

    def __init__(self, path: Path, file: BinaryIO, data: StoredBytes) -> None:
        self._file, self._data, self._unchecked_bytes = file, data, len(data)
        self._places = array("q")
        """Where the directory describes each storage, by its number. Negative once its checksum is verified."""
        self._shared_storage = lru_cache(maxsize=64)(self._storage)
        folders, named = set[str](), dict[str, int]()
        for name, place in entries_in(path):
            folder, _, rest = name.partition("/")
            folders.add(folder)
            if not (match := _STORAGE_NAME.fullmatch(rest)) or int(match[1]) > len(data) // _LEAST_ENTRY_BYTES:
                named[rest] = place
                continue
            self._places.frombytes(bytes(8 * max(int(match[1]) + 1 - len(self._places), 0)))
            self._places[int(match[1])] = place
        if len(folders) > 1 or "constants.pkl" in named:
            raise IrregularError
        self._is_big_endian = "byteorder" in named and bytes(self._contents(named["byteorder"])[:4]) == b"big"
        self.pickled = self._contents(named["data.pkl"])

    def load_stored(self, reference: tuple[Any, ...]) -> Storage:
        _, storage_type, key, _device, _count = reference
        if not _STORAGE_NAME.fullmatch("data/" + key) or not (place := self._places[int(key)]):
            raise IrregularError
        self._places[int(key)] = -abs(place)
        data = self._storage(place) if place > 0 else self._shared_storage(place)
        return Storage(_element_of(storage_type), data, ">" if self._is_big_endian else "<")

    def _storage(self, place: int) -> StoredBytes | bytes:
        contents = self._contents(place)
        return contents if len(contents) >= LARGE_BYTES else self._read(contents)

    def _contents(self, place: int) -> StoredBytes:
        entry, crc = seek_entry(self._file, abs(place)), 0
        contents = self._data[self._file.tell() : self._file.tell() + entry.size]
        if place > 0:
            self._unchecked_bytes -= entry.size  # or many files could be the same bytes
            if entry.method or entry.stored_size != entry.size or self._unchecked_bytes < 0:
                raise IrregularError
            for start in range(0, entry.size, _READ_BYTES):
                crc = zlib.crc32(self._read(contents[start : start + _READ_BYTES]), crc)
            count_bytes(entry.size)
            if crc != entry.crc:
                raise IrregularError
        return contents

    def _read(self, contents: StoredBytes) -> bytes:
        self._file.seek(contents.offset)
        return self._file.read(len(contents))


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
