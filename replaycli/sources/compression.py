"""Opens a file through gzip, bz2 or xz when its first bytes say so, whatever its name."""

from __future__ import annotations

import bz2
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from replaycli.errors import InputError

_BUFFER_BYTES = 1 << 17

# Decompressors fill a buffer by way of a copy, which for one huge array would double the memory.
_MAX_READ_BYTES = 1 << 22

_CODECS: dict[str, tuple[bytes, Callable[[BinaryIO], io.BufferedIOBase]]] = {
    "gzip": (rb"\x1f\x8b\x08", lambda file: gzip.GzipFile(fileobj=file)),
    "bz2": (rb"BZh[1-9](1AY&SY|\x17rE8P\x90)", bz2.BZ2File),
    "xz": (rb"\xfd7zXZ\x00", lzma.LZMAFile),
}


@contextmanager
def open_decompressed(path: Path) -> Iterator[tuple[BinaryIO, str | None]]:
    """A buffered, seekable stream of the file's contents, and the name of its codec if it is compressed.

    Reads raise `InputError`, without the file's name, where the compressed data is cut short or corrupt. Checksums come
    last, so only a caller that reads to the end has had them verified. Seeking backwards decompresses from the start.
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
        for codec, (magic, open_codec) in _CODECS.items():
            if re.match(magic, head):
                with io.BufferedReader(_Decompressed(open_codec(file), codec), _BUFFER_BYTES) as stream:
                    yield stream, codec
                return
        yield file, None


class _Decompressed(io.RawIOBase):
    """A decompressor whose failures are `InputError`s. It has no `fileno`, so nothing can map the compressed bytes."""

    def __init__(self, source: io.BufferedIOBase, codec: str) -> None:
        self._source = source
        self._codec = codec
        self._failure: InputError | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        with self._failures_explained(), memoryview(buffer) as view:
            return self._source.readinto(view[:_MAX_READ_BYTES])

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        with self._failures_explained():
            return self._source.seek(offset, whence)

    def tell(self) -> int:
        return self._source.tell()

    def close(self) -> None:
        self._source.close()
        super().close()

    @contextmanager
    def _failures_explained(self) -> Iterator[None]:
        # A failure is final: the unpickler may swallow it while reading ahead, and the next read must not seem fine.
        if self._failure is not None:
            raise self._failure
        try:
            yield
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            fault = "truncated: it ends before its data does" if isinstance(error, EOFError) else f"damaged: {error}"
            self._failure = InputError(f"the {self._codec} stream is {fault}")
            raise self._failure from error
