"""Columns that stay on disk, and a temporary file for arrays that can only be read from front to back."""

import math
import threading
from collections.abc import Iterable
from contextlib import ExitStack
from functools import cached_property
from io import FileIO
from pathlib import Path
from typing import Any

import numpy as np

from replaycli.errors import InputError, OutputError, cause_of
from replaycli.limiting import how_to_raise, most_expanded_bytes
from replaycli.schema import Array
from replaycli.sources.columns import Column, apply_view
from replaycli.sources.files.change_detection import FileWatcher
from replaycli.store.temporary import scratch

MEMORY_BYTES = 1 << 23


class RawColumn:
    """Rows that lie in a file as plain bytes. They are read, not mapped, so they don't count as our memory."""

    __slots__ = ("_offset", "_path", "dtype", "shape")

    def __init__(self, path: Path, offset: int, dtype: np.dtype[Any], shape: tuple[int, ...]) -> None:
        self._path, self._offset = path, offset
        self.dtype, self.shape = dtype, shape
        needed, size = offset + math.prod(shape) * dtype.itemsize, path.stat().st_size
        if size < needed:
            raise InputError(f"it is truncated: {path.name} has {size:,} of {needed:,} bytes")

    def __getitem__(self, rows: slice, /) -> Array:
        start, stop, _ = rows.indices(self.shape[0])
        found = np.empty((max(stop - start, 0), *self.shape[1:]), self.dtype)
        try:
            with FileIO(self._path) as file:
                _read_into(found, file, self._offset + start * math.prod(self.shape[1:]) * self.dtype.itemsize)
        except OSError as error:
            raise InputError(f"can't read {self._path}: it changed while it was read") from error
        return found


class _ArraysFile:
    """The temporary file, which stays open: a table may lie in it as many thousands of pieces."""

    def __init__(self, file: FileIO) -> None:
        self._file, self._lock = file, threading.Lock()
        self.size = 0

    def append(self, piece: bytes | memoryview) -> None:
        with self._lock:
            self._file.seek(self.size)
            rest = memoryview(piece)
            while rest:
                rest = rest[self._file.write(rest) :]
            self.size += len(piece)

    def read_into(self, array: Array, offset: int) -> None:
        with self._lock:
            _read_into(array, self._file, offset)


class SpooledColumn:
    __slots__ = ("_file", "_offset", "dtype", "shape")

    def __init__(self, file: _ArraysFile, offset: int, dtype: np.dtype[Any], shape: tuple[int, ...]) -> None:
        self._file, self._offset = file, offset
        self.dtype, self.shape = dtype, shape

    def __getitem__(self, rows: slice, /) -> Array:
        start, stop, _ = rows.indices(self.shape[0])
        found = np.empty((max(stop - start, 0), *self.shape[1:]), self.dtype)
        self.read_into(found, start)
        return found

    def read_into(self, rows: Array, start: int) -> None:
        self._file.read_into(rows, self._offset + start * math.prod(self.shape[1:]) * self.dtype.itemsize)


class Spool:
    """Keeps the first few megabytes of arrays in memory, and the rest in one temporary file."""

    def __init__(self, open_files: ExitStack, watch: FileWatcher) -> None:
        self.open_files, self.watch = open_files, watch
        self.read_bytes = 0
        """The size of the input's files so far, which bounds what they may stand for."""
        self._memory_left, self._kept_bytes = MEMORY_BYTES, 0

    def check_size(self, size: int) -> None:
        """Refuse to unpack `size` bytes more, if that is out of proportion to the input."""
        if self._kept_bytes + size > most_expanded_bytes(self.read_bytes):
            raise InputError(
                f"its {self.read_bytes:,} bytes declare {(self._kept_bytes + size) / 1e6:,.0f} MB of arrays or more; "
                + how_to_raise("expansion")
            )

    def keep(self, array: Array) -> Column:
        """A copy of `array` as a column, in memory or on disk."""
        return self.keep_bytes([_bytes_of(np.ascontiguousarray(array))], array.dtype, array.shape)

    def keep_column(self, column: Column) -> Column:
        """As `keep`, with the column's annotations."""
        return apply_view(column, lambda one: self.keep(one[:]))

    def keep_bytes(self, pieces: Iterable[bytes | memoryview], dtype: np.dtype[Any], shape: tuple[int, ...]) -> Column:
        """A column from an array's bytes in C order."""
        size = math.prod(shape) * dtype.itemsize
        self.check_size(size)
        self._kept_bytes += size
        if size <= self._memory_left:
            self._memory_left -= size
            return np.frombuffer(join_exactly(pieces, size), dtype, math.prod(shape)).reshape(shape)
        folder = self._folder
        try:
            file = self._arrays_file
            offset = file.size
            for piece in pieces:
                file.append(piece)
        except OSError as error:
            raise OutputError(f"can't unpack into {folder.parent}: {cause_of(error)}; set TMPDIR") from error
        _check_whole(file.size - offset, size)
        return SpooledColumn(file, offset, dtype, shape)

    def new_file(self) -> Path:
        """A name for an unpacked copy of a whole file."""
        return self._folder / str(len(list(self._folder.iterdir())))

    @cached_property
    def _arrays_file(self) -> _ArraysFile:
        return _ArraysFile(self.open_files.enter_context((self._folder / "values").open("w+b", buffering=0)))

    @cached_property
    def _folder(self) -> Path:
        return self.open_files.enter_context(scratch(folder=True))


def join_exactly(pieces: Iterable[bytes | memoryview], size: int) -> bytes:
    """An array's bytes, which are refused as truncated if there are fewer than `size`."""
    data = b"".join(pieces)
    _check_whole(len(data), size)
    return data


def _check_whole(found: int, size: int) -> None:
    if found < size:
        raise InputError(f"it is truncated: an array has {found:,} of {size:,} bytes")


def _read_into(array: Array, file: FileIO, offset: int) -> None:
    file.seek(offset)
    rest = _bytes_of(array)
    while rest:
        if not (count := file.readinto(rest)):
            raise InputError(f"can't read {file.name}: it changed while it was read")
        rest = rest[count:]


def _bytes_of(contiguous: Array) -> memoryview:
    return contiguous.reshape(-1).view(np.uint8).data
