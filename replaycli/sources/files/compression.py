"""Opens a file through gzip, bz2 or xz when its first bytes say so, whatever its name."""

from __future__ import annotations

import bz2
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from replaycli.errors import InputError
from replaycli.limiting import how_to_raise, most_expanded_bytes

_BUFFER_BYTES = 1 << 17
_MAGIC = {"gzip": rb"\x1f\x8b\x08", "bz2": rb"BZh[1-9](1AY&SY|\x17rE8P\x90)", "xz": rb"\xfd7zXZ\x00"}


@contextmanager
def open_decompressed(path: Path) -> Iterator[tuple[BinaryIO, str | None]]:
    """A buffered, seekable stream of the file's contents, and the name of its codec if it is compressed.

    Reads raise `InputError`, without the file's name, where the compressed data is cut short, corrupt, or expands past
    the limit. Checksums come last, so only a caller that reads to the end has had them verified. Seeking backwards
    decompresses from the start.
    """
    try:
        file = path.open("rb", buffering=_BUFFER_BYTES)
    except OSError as error:
        raise InputError(f"the file can't be opened: {error.strerror}") from error
    with file:
        if not file.seekable():
            raise InputError("a pipe can't be read twice, as finding its format needs; save it to a file first")
        head = file.read(10)
        file.seek(0)
        for codec, magic in _MAGIC.items():
            if re.match(magic, head):
                with io.BufferedReader(_Decompressed(file, codec), _BUFFER_BYTES) as stream:
                    yield stream, codec
                return
        yield file, None


class _Decompressed(io.RawIOBase):
    """A file's decompressed bytes. It has no `fileno`, so nothing can map the compressed ones by mistake."""

    def __init__(self, file: BinaryIO, codec: str) -> None:
        self._file = file
        self._codec = codec
        self._failure: InputError | None = None
        self._most_bytes = most_expanded_bytes(file.seek(0, io.SEEK_END))
        self._rewind()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        piece = self._take(len(buffer))
        buffer[: len(piece)] = piece
        return len(piece)

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        while whence == io.SEEK_END and self._take(_BUFFER_BYTES):
            pass
        target = offset if whence == io.SEEK_SET else max(0, self._position + offset)
        if target < self._position:
            self._rewind()
        while self._position < target and self._take(target - self._position):
            pass
        return self._position

    def _rewind(self) -> None:
        self._file.seek(0)
        self._pieces = _decompress(self._file, self._codec)
        self._pending = memoryview(b"")
        self._position = 0

    def _take(self, limit: int) -> memoryview:
        # A failure is final: a caller may swallow it while reading ahead, and the next read must not look like the end.
        if self._failure is not None:
            raise self._failure
        try:
            pending = self._pending or memoryview(next(self._pieces, b""))
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            fault = "truncated: it ends before its data does" if isinstance(error, EOFError) else f"damaged: {error}"
            self._failure = InputError(f"the {self._codec} stream is {fault}")
            raise self._failure from error
        piece, self._pending = pending[:limit], pending[limit:]
        self._position += len(piece)
        if self._position > self._most_bytes:
            self._failure = InputError(
                f"the {self._codec} stream expands to more than {self._most_bytes / 1e6:,.0f} MB; "
                + how_to_raise("expansion")
            )
            raise self._failure
        return piece


def _decompress(file: BinaryIO, codec: str) -> Iterator[bytes]:
    """The contents in small pieces, none of them empty, through every member that was appended to the file."""
    if codec == "gzip":
        members = gzip.GzipFile(fileobj=file)
        yield from iter(lambda: members.read(_BUFFER_BYTES), b"")
        return
    # BZ2File and LZMAFile take a later member whose start is damaged for trailing junk, and stop without a word.
    data = b""
    while data := data or file.read(_BUFFER_BYTES):
        if not (data := data.lstrip(b"\0")):  # members may be padded
            continue
        member = bz2.BZ2Decompressor() if codec == "bz2" else lzma.LZMADecompressor(lzma.FORMAT_XZ)
        while not member.eof:
            if member.needs_input and not (data := data or file.read(_BUFFER_BYTES)):
                raise EOFError
            if piece := member.decompress(data, _BUFFER_BYTES):
                yield piece
            data = b""
        data = member.unused_data
