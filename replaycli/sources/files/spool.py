"""Columns that stay on disk, and a temporary file for arrays that can only be read from front to back."""

import math
from collections.abc import Iterable
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from replaycli.errors import InputError, OutputError, cause_of
from replaycli.limiting import how_to_raise, most_expanded_bytes
from replaycli.schema import Array
from replaycli.sources.columns import Column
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
        count, width = max(stop - start, 0), math.prod(self.shape[1:])
        offset = self._offset + start * width * self.dtype.itemsize
        try:
            return np.fromfile(self._path, self.dtype, count * width, offset=offset).reshape(count, *self.shape[1:])
        except (OSError, ValueError) as error:
            raise InputError(f"can't read {self._path}: it changed while it was read") from error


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
        return self.keep_bytes([np.ascontiguousarray(array).tobytes()], array.dtype, array.shape)

    def keep_bytes(self, pieces: Iterable[bytes], dtype: np.dtype[Any], shape: tuple[int, ...]) -> Column:
        """A column from an array's bytes in C order."""
        size = math.prod(shape) * dtype.itemsize
        self.check_size(size)
        self._kept_bytes += size
        if size <= self._memory_left:
            self._memory_left -= size
            return np.frombuffer(join_exactly(pieces, size), dtype, math.prod(shape)).reshape(shape)
        path = self._arrays_file
        try:
            with path.open("ab") as file:
                offset = file.tell()
                file.writelines(pieces)
        except OSError as error:
            raise OutputError(f"can't unpack into {path.parent.parent}: {cause_of(error)}; set TMPDIR") from error
        return RawColumn(path, offset, dtype, shape)

    def new_file(self) -> Path:
        """A name for an unpacked copy of a whole file."""
        return self._folder / str(len(list(self._folder.iterdir())))

    @cached_property
    def _arrays_file(self) -> Path:
        """One object for all columns, of which there may be a million."""
        return self._folder / "values"

    @cached_property
    def _folder(self) -> Path:
        return self.open_files.enter_context(scratch(folder=True))


def join_exactly(pieces: Iterable[bytes], size: int) -> bytes:
    """An array's bytes, which are refused as truncated if there are fewer than `size`."""
    data = b"".join(pieces)
    if len(data) < size:
        raise InputError(f"it is truncated: an array has {len(data):,} of {size:,} bytes")
    return data
