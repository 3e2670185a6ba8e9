"""Opens a file through gzip, zlib, bz2, xz, lzma, lz4, zstd or zip when its first bytes say so, whatever its name."""

import bz2
import gzip
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from replaycli.errors import InputError
from replaycli.limiting import how_to_raise, most_expanded_bytes
from replaycli.sources.pickles.stand_ins import UnsupportedError

_BUFFER_BYTES = 1 << 17
_HEAD_BYTES = 512
# zlib's magic number may be the `x^` of a text.
_TEXT = re.compile(rb"x[\s -~]*")
_MAGIC = {
    "gzip": rb"\x1f\x8b\x08",
    "zlib": rb"\x78[\x01\x5e\x9c\xda]",
    "bz2": rb"BZh[1-9](1AY&SY|\x17rE8P\x90)",
    "xz": rb"\xfd7zXZ\x00",
    # It has no magic number. These are the usual settings, and the unknown size that Python writes.
    "lzma": rb"\x5d\0\0..\xff{8}",
    "lz4": rb"\x04\x22\x4d\x18",
    "zstd": rb"\x28\xb5\x2f\xfd",
}
_ZIP_MAGIC = b"PK\3\4"
_ZIPPED_TABLE = re.compile(r"(.*/)?[^./]+|.*\.([ct]sv|(nd)?json|jsonl|parquet|arrow|feather)", re.IGNORECASE)
# zstd's decompressor takes no limit on its output, which may be 32,000 times its input.
_ZSTD_PIECE_BYTES = 1 << 11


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
        head = file.read(_HEAD_BYTES)
        file.seek(0)
        codecs = [name for name, magic in _MAGIC.items() if re.match(magic, head, re.DOTALL)]
        codecs += ["zip"] if head.startswith(_ZIP_MAGIC) and _zipped_table(file) else []
        if not codecs or _TEXT.fullmatch(head):
            file.seek(0)
            yield file, None
            return
        with io.BufferedReader(_Decompressed(file, codecs[0]), _BUFFER_BYTES) as stream:
            yield stream, codecs[0]


def _zipped_table(file: BinaryIO) -> str | None:
    """The name of an archive's only file, if that is a table's. Other archives are formats of their own, as npz is."""
    try:
        names = zipfile.ZipFile(file).namelist()
    except (zipfile.BadZipFile, OSError, ValueError, RuntimeError):
        return None
    names = [name for name in names if not (name.endswith("/") or name.startswith("__MACOSX/"))]
    return names[0] if len(names) == 1 and _ZIPPED_TABLE.fullmatch(names[0]) else None


def decompressed(data: bytes, codec: str) -> bytes:
    """Compressed bytes that lie within a file, with the same errors and limit as for a whole one."""
    return _Decompressed(io.BytesIO(data), codec).readall()


def stored_position(stream: BinaryIO) -> int:
    """How far a stream from `open_decompressed` has come through the bytes on disk."""
    raw = getattr(stream, "raw", None)
    return raw.stored.tell() if isinstance(raw, _Decompressed) else stream.tell()


class _Decompressed(io.RawIOBase):
    """A file's decompressed bytes. It has no `fileno`, so nothing can map the compressed ones by mistake."""

    def __init__(self, file: BinaryIO, codec: str) -> None:
        self.stored = file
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

    def readall(self) -> bytes:
        return b"".join(iter(lambda: self._take(_BUFFER_BYTES), b""))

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
        self.stored.seek(0)
        self._pieces = _decompress(self.stored, self._codec)
        self._pending = memoryview(b"")
        self._position = 0

    def _take(self, limit: int) -> memoryview:
        # A failure is final: a caller may swallow it while reading ahead, and the next read must not look like the end.
        if self._failure is not None:
            raise self._failure
        try:
            pending = self._pending or memoryview(next(self._pieces, b""))
            piece, self._pending = pending[:limit], pending[limit:]
            self._position += len(piece)
            if self._position > self._most_bytes:
                size = f"{self._most_bytes / 1e6:,.0f} MB"
                raise InputError(f"the {self._codec} stream expands to more than {size}; {how_to_raise('expansion')}")
        except InputError as error:
            self._failure = error
            raise
        except (EOFError, OSError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, RuntimeError) as error:
            fault = "truncated: it ends before its data does" if isinstance(error, EOFError) else f"damaged: {error}"
            self._failure = InputError(f"the {self._codec} stream is {fault}")
            raise self._failure from error
        return piece


def _decompress(file: BinaryIO, codec: str) -> Iterator[bytes]:
    """The contents in small pieces, none of them empty, through every member that was appended to the file."""
    if codec in ("gzip", "zip"):
        name = _zipped_table(file) if codec == "zip" else None
        with zipfile.ZipFile(file).open(name) if name else gzip.GzipFile(fileobj=file) as members:
            yield from iter(lambda: members.read(_BUFFER_BYTES), b"")
        return
    # BZ2File and LZMAFile take a later member whose start is damaged for trailing junk, and stop without a word.
    data = b""
    while data := data or file.read(_BUFFER_BYTES):
        if not (data := data.lstrip(b"\0")):  # members may be padded
            continue
        member = _decompressor(codec)
        while not member.eof:
            if member.needs_input and not (data := data or file.read(_BUFFER_BYTES)):
                raise EOFError
            if piece := member.decompress(data, _BUFFER_BYTES):
                yield piece
            data = b""
        data = member.unused_data or b""


def _decompressor(codec: str) -> Any:
    try:
        if codec == "lz4":
            import lz4.frame

            return lz4.frame.LZ4FrameDecompressor()
        if codec == "zstd":
            return _ZstdFrame()
    except ImportError:
        library = "lz4" if codec == "lz4" else "zstandard"
        advice = f"pip install {library}, or with all readers: pip install 'replaycli[formats]'"
        raise UnsupportedError(f"it is compressed with {codec}; install that with: {advice}") from None
    if codec in ("xz", "lzma"):
        return lzma.LZMADecompressor(lzma.FORMAT_XZ if codec == "xz" else lzma.FORMAT_ALONE)
    return bz2.BZ2Decompressor() if codec == "bz2" else _Inflater()


class _Inflater:
    """zlib's decompressor, with the interface that the others share."""

    def __init__(self) -> None:
        self._zlib = zlib.decompressobj()
        self.eof, self.needs_input, self.unused_data = False, True, b""

    def decompress(self, data: bytes, most_bytes: int) -> bytes:
        piece = self._zlib.decompress(self._zlib.unconsumed_tail + data, most_bytes)
        self.eof, self.needs_input, self.unused_data = self._zlib.eof, len(piece) < most_bytes, self._zlib.unused_data
        return piece


class _ZstdFrame:
    """zstandard's decompressor, with the same interface."""

    def __init__(self) -> None:
        import zstandard

        self._zstd, self._error = zstandard.ZstdDecompressor().decompressobj(), zstandard.ZstdError
        self._pending = memoryview(b"")
        self.eof, self.needs_input, self.unused_data = False, True, b""

    def decompress(self, data: bytes, most_bytes: int) -> bytes:
        pending = self._pending or memoryview(data)
        try:
            piece: bytes = self._zstd.decompress(pending[:_ZSTD_PIECE_BYTES])
        except self._error as error:
            raise OSError(str(error)) from error
        self._pending = pending[_ZSTD_PIECE_BYTES:]
        self.eof, self.needs_input = self._zstd.eof, not self._pending
        self.unused_data = self._zstd.unused_data + self._pending if self.eof else b""
        return piece
