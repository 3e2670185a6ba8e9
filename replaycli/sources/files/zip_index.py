"""Reads a zip archive of very many files. `zipfile` takes 500 bytes for each, and a robot dataset has one a frame."""

import os
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from replaycli.errors import InputError

_END = struct.Struct("<4s8xII2x")
_LARGE_END = struct.Struct("<4s36xQQ20x")
"""With the locator that follows it."""
_ENTRY = struct.Struct("<4s4xHH4xIIIHHH8xI")
_HEADER = struct.Struct("<26xHH")
MOST_COMMENT_BYTES = 0xFFFF
# A number with this value is given in the entry's extra field instead.
_TOO_LARGE = 0xFFFFFFFF
_ENCRYPTED = 1
_STORED, _DEFLATED = 0, 8


class _Entry(NamedTuple):
    name: str
    method: int | None
    crc: int
    size: int
    stored_size: int
    header: int


class ZipIndex:
    """The files by name, in `places`. Of several with one name, the last counts, as it does for zarr."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.places = dict(entries_in(path))

    def read(self, name: str) -> bytes:
        with self._path.open("rb") as file:
            entry = seek_entry(file, self.places[name])
            data = file.read(entry.stored_size)
        try:
            data = zlib.decompressobj(-15).decompress(data, entry.size + 1) if entry.method else data
        except zlib.error:
            data = b""
        if (len(data), zlib.crc32(data)) != (entry.size, entry.crc):
            raise InputError(f"{name} is damaged: it fails the zip archive's checksum")
        return data

    def extent(self, name: str) -> tuple[int, int] | None:
        """The offset and the size of a file's bytes, unless they are compressed."""
        with self._path.open("rb") as file:
            entry = seek_entry(file, self.places[name])
            return None if entry.method else (file.tell(), entry.stored_size)


def seek_entry(file: BinaryIO, place: int) -> _Entry:
    """Go to the start of the bytes of the file that the directory describes at `place`."""
    file.seek(place)
    entry = _next_entry(file)
    if entry.method not in (_STORED, _DEFLATED):
        raise InputError(f"{entry.name} is encrypted, or compressed in an unusual way; unpack the zip archive first")
    if entry.header + entry.stored_size > place:
        raise _damaged()
    file.seek(entry.header)
    file.seek(sum(_HEADER.unpack(file.read(_HEADER.size))), os.SEEK_CUR)
    return entry


def entries_in(path: Path) -> Iterator[tuple[str, int]]:
    """Each file's name, and where the archive's directory describes it."""
    with path.open("rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - _LARGE_END.size - _END.size - MOST_COMMENT_BYTES, 0))
        tail = file.read()
        if not 0 <= (end := tail.rfind(b"PK\5\6")) <= len(tail) - _END.size:
            raise _damaged()
        large = tail[max(end - _LARGE_END.size, 0) : end]
        is_large = len(large) == _LARGE_END.size and large.startswith(b"PK\6\6")
        _, size, start = _LARGE_END.unpack(large) if is_large else _END.unpack_from(tail, end)
        if start + size > file.tell():
            raise _damaged()
        file.seek(start)
        while (place := file.tell()) < start + size:
            if not (name := _next_entry(file).name).endswith("/"):
                yield name, place


def _next_entry(file: BinaryIO) -> _Entry:
    try:
        magic, flags, method, crc, stored_size, size, *lengths, header = _ENTRY.unpack(file.read(_ENTRY.size))
        name, extra, _ = map(file.read, lengths)
        if _TOO_LARGE in (numbers := [size, stored_size, header]):
            while (field := struct.unpack_from("<HH", extra))[0] != 1:
                extra = extra[4 + field[1] :]
            large = iter(struct.unpack_from(f"<{numbers.count(_TOO_LARGE)}Q", extra, 4))
            numbers = [next(large) if number == _TOO_LARGE else number for number in numbers]
    except struct.error:
        raise _damaged() from None
    if magic != b"PK\1\2":
        raise _damaged()
    # Some tools on Windows write backslashes.
    text = name.decode(errors="replace").replace("\\", "/")
    return _Entry(text, None if flags & _ENCRYPTED else method, crc, *numbers)


def _damaged() -> InputError:
    return InputError("it is a zip archive that is damaged or cut short")
