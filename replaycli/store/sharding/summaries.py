"""What HDF5 tells of a file when it is opened as a shard, with a seal of the very bytes that it read to tell that."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import deflate
import h5py

from replaycli.errors import InputError
from replaycli.schema import Block
from replaycli.store.chunks import PackedChunks, find_chunks, has_true_offsets, read_packed
from replaycli.store.file_buffer import FileBuffer, Outline, StreamedFile, identity_of, stamp_of
from replaycli.store.hdf5 import reading
from replaycli.store.joins import NORMALIZATION
from replaycli.store.metadata import Metadata
from replaycli.store.sharding.labels import ShardLabel

# One read over this many unwanted bytes costs about as much as a second read.
SKIP_BYTES = 1 << 11


class Seal(NamedTuple):
    """The CRC-32 of some spans of a file. While that holds, HDF5 would say of the file what it said before."""

    size: int
    """The file's length, without a footer."""
    spans: Sequence[Sequence[int]]
    """Each is an offset and a length."""
    crc: int

    def holds(self, descriptor: int) -> bool:
        crc = 0
        for offset, length in self.spans:
            crc = deflate.crc32(os.pread(descriptor, length, offset), crc)
        return crc == self.crc


@dataclass(frozen=True)
class Summary:
    """All that a dataset of many files needs of one, up to its first batch."""

    seal: Seal
    outline: Outline
    label: ShardLabel | None
    ids: tuple[int, int] | None
    """The first and last episode id, unless it has no rows."""
    normalized: bool
    metadata: Metadata | None
    """None if it has to be read from the file."""
    chunks: Mapping[str, PackedChunks]
    """By dataset. HDF5 has to be asked for any that is missing."""
    frames: Mapping[str, int]
    """How many each pool has, by the path of its frames."""


def place_of(shard: FileBuffer) -> tuple[ShardLabel | None, tuple[int, int] | None, bool]:
    """The `label`, `ids` and `normalized` of a summary."""
    ends = (0, len(shard) - 1) if len(shard) else ()
    ids = [int(shard.read(row, row + 1, fields=["episode_ids"])["episode_ids"][0]) for row in ends]
    return shard.label(), (ids[0], ids[1]) if ids else None, shard.has_metadata(NORMALIZATION)


def summarize(path: Path, descriptor: int, size: int, most_chunks: int) -> Summary | None:
    """Read a file through HDF5. None unless it is a sound, finished one that did not change meanwhile.

    Whoever opens it next will explain what is wrong. With more than `most_chunks`, its chunks are not listed.
    """
    stream = _Recorder(descriptor, size)
    with suppress(InputError), reading(path), StreamedFile(path, stream) as file:
        metadata, datasets = None, file.datasets()
        with suppress(InputError):
            metadata = file.metadata
        frames = {pool.frames_path: len(datasets[pool.frames_path]) for pool in file.outline().pools}
        chunks = _packed_chunks(datasets, size, most_chunks)
        place = place_of(file)
        if seal := stream.seal():
            return Summary(seal, file.outline(), *place, metadata, chunks, frames)
    return None


def read_rows(shard: FileBuffer, summary: Summary, wanted: range, names: list[str]) -> Block | None:
    """Consecutive rows without HDF5, or None if it has to be asked. They need not be writable."""
    if not hasattr(os, "preadv") or not all(name in summary.chunks for name in names):
        return None
    with suppress(OSError), opened_as_sealed(shard, summary) as descriptor:
        found = {
            name: read_packed(descriptor, shard.fields[name], summary.chunks[name], len(shard), wanted)
            for name in names
        }
        if len(block := {name: rows for name, rows in found.items() if rows is not None}) == len(found):
            return block
    return None


@contextmanager
def opened_as_sealed(shard: FileBuffer, summary: Summary) -> Iterator[int]:
    """A descriptor of the shard's file. Raises OSError unless the summary is true of that very file."""
    path, stamp = identity_of(shard)
    with opened(path) as descriptor:
        if stamp_of(os.fstat(descriptor)) != stamp or not summary.seal.holds(descriptor):
            raise OSError("it has changed since it was opened")
        yield descriptor


@contextmanager
def opened(path: Path) -> Iterator[int]:
    """A descriptor to read from. Raises BlockingIOError if HDF5 has the file open for writing anywhere."""
    assert sys.platform != "win32"
    import fcntl

    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            raise
        except OSError:
            # Not every file system has locks.
            pass
        else:
            # A map of the file would keep the lock.
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        yield descriptor
    finally:
        os.close(descriptor)


def _chunk_count(dataset: h5py.Dataset) -> int:
    return int(-(-len(dataset) // dataset.chunks[0])) if dataset.chunks else 1


def _packed_chunks(datasets: Mapping[str, h5py.Dataset], size: int, most: int) -> dict[str, PackedChunks]:
    if sum(map(_chunk_count, datasets.values())) > most or not has_true_offsets(datasets["terminals"].file):
        return {}
    found = {name: find_chunks(dataset, size) for name, dataset in datasets.items() if not dataset.dtype.hasobject}
    return {name: chunks.packed() for name, chunks in found.items() if chunks}


class _Recorder(io.RawIOBase):
    """The first `size` bytes of a file, for HDF5 to read. It keeps what was read."""

    def __init__(self, descriptor: int, size: int) -> None:
        self._descriptor, self._size, self._position = descriptor, size, 0
        self._reads: list[tuple[int, bytes]] = []

    def fileno(self) -> int:
        return self._descriptor

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, target: Any) -> int:
        read = os.pread(self._descriptor, max(min(len(target), self._size - self._position), 0), self._position)
        memoryview(target).cast("B")[: len(read)] = read
        self._reads += [(self._position, read)] if read else []
        self._position += len(read)
        return len(read)

    def seal(self) -> Seal | None:
        """None if the file no longer has what was read."""
        runs: list[list[tuple[int, bytes]]] = []
        spans: list[list[int]] = []
        for offset, read in sorted(self._reads):
            if not spans or offset > sum(spans[-1]) + SKIP_BYTES:
                spans.append([offset, 0])
                runs.append([])
            spans[-1][1] = max(spans[-1][1], offset + len(read) - spans[-1][0])
            runs[-1].append((offset, read))
        crc = 0
        for (start, length), run in zip(spans, runs, strict=True):
            found = os.pread(self._descriptor, length, start)
            if not all(found.startswith(read, offset - start) for offset, read in run):
                return None
            crc = deflate.crc32(found, crc)
        return Seal(self._size, spans, crc)
