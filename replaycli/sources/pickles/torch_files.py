"""The two containers that `torch.save` writes: a zip archive, and before torch 1.6 a run of pickles and raw bytes."""

from __future__ import annotations

import io
import re
import zipfile
from typing import IO, Any

from replaycli.errors import InputError
from replaycli.limiting import how_to_raise, most_expanded_bytes
from replaycli.sources.pickles.budget import count_bytes, rereading, spend
from replaycli.sources.pickles.instances import name_of
from replaycli.sources.pickles.tensors import STORAGE_ELEMENTS, Storage
from replaycli.sources.pickles.unpickler import Vocabulary, unpickle
from replaycli.sources.pickles.unsupported import UnsupportedError

_ZIP_MAGIC = b"PK\x03\x04"
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_LEGACY_START = re.compile(
    rb"(?:\x80[\x02-\x05](?:\x95.{8})?\x8a\x0a%s|L%dL\n)\."
    % (re.escape(_LEGACY_MAGIC.to_bytes(10, "little")), _LEGACY_MAGIC),
    re.DOTALL,
)
_READ_BYTES = 1 << 22

# Each tensor in a plain pickle nests a whole legacy file. Matching its usual form saves five unpicklers a tensor.
_LONE_STORAGE = re.compile(
    _LEGACY_START.pattern + rb"\x80\x02M\xe9\x03\.\x80\x02\}.{100,130}?uu\."
    rb"\x80\x02\(X\x07\0\0\0storageq.ctorch\n(?P<type>\w+)\nq.(?P<key>X.\0\0\0\d+)q.X.\0\0\0[a-z0-9:]+q."
    rb"(?:K.|M..|J....)Ntq.Q\.\x80\x02\]q.(?P=key)q.a\.(?P<count>.{8})",
    re.DOTALL,
)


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


def read_torch(stream: IO[bytes], vocabulary: Vocabulary) -> object:
    start = stream.tell()
    is_zip = stream.read(len(_ZIP_MAGIC)) == _ZIP_MAGIC
    stream.seek(start)
    return _read_zip(stream, vocabulary) if is_zip else _read_legacy(stream, vocabulary)


def read_nested_storage(blob: bytes | str, vocabulary: Vocabulary) -> object:
    """The storage of a tensor in a plain pickle."""
    if isinstance(blob, str):
        spend(len(blob))
        blob = blob.encode("latin1")
    match = _LONE_STORAGE.match(blob)
    if match and (element := STORAGE_ELEMENTS.get(match["type"].decode())):
        # The unpickler keeps the blob until it ends, so a copy of a large one would double the memory.
        data = blob[match.end() :] if len(blob) < 1024 else memoryview(blob)[match.end() :]
        storage = Storage(element, data)
        if int.from_bytes(match["count"], "little") * storage.itemsize == len(data):
            return storage
    try:
        with rereading():
            return _read_legacy(io.BytesIO(blob), vocabulary)
    except EOFError as error:
        raise ValueError("a tensor's storage ends early") from error


def _read_legacy(stream: IO[bytes], vocabulary: Vocabulary) -> object:
    if unpickle(stream, vocabulary) != _LEGACY_MAGIC:
        raise ValueError("torch's magic number is missing")
    unpickle(stream, vocabulary)  # the format's version, which has never changed
    unpickle(stream, vocabulary)  # the writer's platform; the data is little-endian on all of them
    storages: dict[str | int, Storage] = {}

    def find_stored(reference: tuple[Any, ...]) -> object:
        if reference[0] == "module":
            return reference[1]  # the class of a network, saved with its source
        _, storage_type, key, _device, _count, *view = reference
        if any(view):
            raise UnsupportedError("it holds views of storages, from torch 0.4 or older; save it with a newer torch")
        return storages.setdefault(_storage_key(key), Storage(_element_of(storage_type), None))

    value = unpickle(stream, vocabulary, find_stored=find_stored)
    for key in map(_storage_key, unpickle(stream, vocabulary)):
        count = int.from_bytes(_read_exactly(stream, 8), "little")
        storages[key].data = _read_exactly(stream, count * storages[key].itemsize)
    if any(storage.data is None for storage in storages.values()):
        raise ValueError("a tensor's storage is missing")
    return value


def _read_zip(stream: IO[bytes], vocabulary: Vocabulary) -> object:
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

    def find_stored(reference: tuple[Any, ...]) -> Storage:
        _, storage_type, key, _device, _count = reference
        if _storage_key(key) not in contents:
            contents[key] = _read_member(archive, f"{folder}/data/" + key)
        return Storage(_element_of(storage_type), contents[key], ">" if is_big_endian else "<")

    with archive:
        # Read whole, so that its checksum is verified first.
        pickled = io.BytesIO(_read_member(archive, f"{folder}/data.pkl"))
        return unpickle(pickled, vocabulary, find_stored=find_stored)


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
    for name in archive.namelist():
        folder, _, rest = name.partition("/")
        if rest == "data.pkl":
            return folder
    return None


def _element_of(storage_type: object) -> str:
    name = (name_of(storage_type) or "").rpartition(".")[2]
    if name not in STORAGE_ELEMENTS:
        raise UnsupportedError(f"a tensor's storage has the type {name!r}, which is not read")
    return STORAGE_ELEMENTS[name]


def _read_exactly(stream: IO[bytes], size: int) -> bytearray:
    """Grows with the data that is there, so that a false `size` allocates nothing."""
    data = bytearray()
    while len(data) < size:
        part = stream.read(min(size - len(data), _READ_BYTES))
        if not part:
            raise EOFError
        count_bytes(len(part))
        data += part
    return data
