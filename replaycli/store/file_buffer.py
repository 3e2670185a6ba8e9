"""A finished file, open for reading."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import h5py
import numpy as np

from replaycli.errors import FormatError, InputError
from replaycli.public import public
from replaycli.schema import FORMAT_VERSION, POOLED_VERSION, Array, Block, Field, format_errors, in_standard_order
from replaycli.store.buffer import Buffer, Gather, in_c_order
from replaycli.store.chunks import Chunks, MappedRows, Prefetcher, Spans, find_chunks, map_field, map_file, read_direct
from replaycli.store.codecs import JPEG, NONE, compression_of, largest_compression
from replaycli.store.descriptions import read_descriptions
from replaycli.store.frames.pools import Pool, by_field, numbers_path, parse_pools, pools_text
from replaycli.store.frames.reader import (
    PoolReader,
    decoded_frames,
    pool_errors,
    stored_paths,
    through_pools,
    with_frames,
)
from replaycli.store.hdf5 import check_row_sizes, check_written, datasets_in, member, open_hdf5, reading
from replaycli.store.metadata import Metadata, pools_in, read_metadata
from replaycli.store.sharding.labels import ShardLabel, read_label

# Through h5py, one slice over this many bytes of unwanted rows costs about as much as a second call.
SKIP_BYTES = 1 << 14
MOST_SLICE_BYTES = 1 << 24
# A shorter read would not repay finding a field's chunks.
LEAST_DIRECT_BYTES, LEAST_DIRECT_ROWS = 1 << 19, 1 << 14

Stamp: TypeAlias = tuple[int, int]
"""A file's size, and when it was last written."""


class Outline(NamedTuple):
    """What a `FileBuffer` reads as it opens."""

    rows: int
    fields: Mapping[str, Field]
    pools: tuple[Pool, ...]
    compression: str


@public
class FileBuffer(Buffer):
    """Gathers from a memory map where the layout allows, and otherwise through h5py, with the same results.

    Scans go through plain reads, which leave nothing mapped in the process. The file is opened anew after unpickling
    and after `close`.
    """

    def __init__(self, path: Path, *, mapped: bool = True) -> None:
        self.path = path
        self._absolute_path: Path = path.absolute()
        self._mapped = mapped
        self._open: _OpenFile | None = self._open_file(path)
        self._stamp = self._open.stamp
        self.file_size = self._stamp[0]
        try:
            with reading(path):
                self._pools = pools_in(self._open.handle, path)
                self._open.datasets = datasets_in(self._open.handle, path, skip=("metadata",))
            fields, self._rows = _fields_and_rows(self._open.datasets, self._pools, path, self.file_size)
            with reading(path):
                self.fields = read_descriptions(self._open.handle, fields, path)
            # Found now, so that asking does not reopen a file that was closed to spare descriptors.
            is_encoded = any(pool.encoded for pool in self._pools)
            self._compression = JPEG if is_encoded else largest_compression(self._open.datasets.values())
        except BaseException:
            self.close()
            raise

    def __len__(self) -> int:
        return self._rows

    @cached_property
    def metadata(self) -> Metadata:
        with reading(self.path):
            return read_metadata(self._file().handle, self.path, self.fields)

    @property
    def compression(self) -> str:
        return self._compression

    @property
    def store_once(self) -> bool:
        return bool(self._pools)

    def label(self) -> ShardLabel | None:
        """The file's place in a set of shards, if it has one."""
        return read_label(self._file().handle, self.path)

    def has_metadata(self, name: str) -> bool:
        """Whether `metadata/NAME` exists, without reading the metadata."""
        return f"metadata/{name}" in self._file().handle

    def descriptor(self) -> int:
        """The file descriptor that HDF5 reads. The offsets from `chunks` hold for it, even if the path was replaced."""
        return self._file().descriptor()

    def chunks(self, name: str) -> Chunks | None:
        """Where a dataset lies in the file, or None if it must be read through h5py or is a field of a pool."""
        file = self._file()
        with reading(self.path):
            if file.memory is None or name in by_field(self._pools):
                return None
            return find_chunks(self._dataset(name), len(file.memory))

    def close(self) -> None:
        if self._open is not None:
            self._open.handle.close()
        self._open = None

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name != "metadata"}
        return state | {"_open": None, "_pools": pools_text(self._pools)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _pools=parse_pools(state.get("_pools", "[]")))

    def _read(self, start: int, stop: int, names: list[str]) -> Block:
        file = self._file()
        with reading(self.path):
            paths = stored_paths(names, self._pools)
            block = {name: self._read_dataset(file, path, start, stop) for name, path in paths.items()}
            block = in_c_order(with_frames(block, self._pool_readers(names, scanning=True)))
            # HDF5 reads zeros past the end of a file that has become shorter.
            status = os.fstat(self.descriptor()) if sys.platform != "win32" else None
        if status and status.st_size < file.stamp[0]:
            raise InputError(f"{self.path} changed while it was read; open it again")
        return block

    def _read_dataset(self, file: _OpenFile, name: str, start: int, stop: int) -> Array:
        dataset = self._dataset(name)
        field = self.fields.get(name) or Field.of(dataset)
        if name not in file.direct and stop - start >= min(LEAST_DIRECT_BYTES / field.row_bytes, LEAST_DIRECT_ROWS):
            chunks = self.chunks(name) if compression_of(dataset) == NONE and hasattr(os, "preadv") else None
            file.direct[name] = int(chunks.offsets[0]) if chunks and chunks.are_end_to_end(field.row_bytes) else None
        if (offset := file.direct.get(name)) is None:
            return np.asarray(dataset[start:stop], field.dtype)
        return read_direct(self.descriptor(), field, offset, start, stop)

    def _gatherer(self, names: list[str]) -> Gather:
        paths, prefetcher = stored_paths(names, self._pools), self._file().prefetcher
        mapped = {name: self._mapped_rows(path) for name, path in paths.items()}
        gatherers = [
            (name, rows.gather if rows else partial(self._gather_through_h5py, paths[name]))
            for name, rows in mapped.items()
        ]

        def gather_stored(indices: Array) -> Block:
            return {name: gather_field(indices) for name, gather_field in gatherers}

        spans: list[Spans] = [rows.spans for rows in mapped.values() if rows]
        gather, spans = through_pools(gather_stored, spans, dict(gatherers), self._pool_readers(names, scanning=False))
        return gather if prefetcher is None else prefetcher.wrap(gather, spans)

    def _pool_readers(self, names: list[str], *, scanning: bool) -> list[PoolReader]:
        readers = []
        for pool in (pool for pool in self._pools if not {*pool.names}.isdisjoint(names)):
            path = pool.frames_path
            if pool.encoded:
                mapped, fetch = None, partial(self._decode, pool, scanning)
            else:
                mapped, fetch = None if scanning else self._mapped_rows(path), partial(self._gather_through_h5py, path)
            readers.append(PoolReader(pool, frame_count(self, pool), mapped or fetch, str(self.path)))
        return readers

    def _decode(self, pool: Pool, remember: bool, numbers: Array) -> Array:
        with reading(self.path):
            dataset, shown_as = self._dataset(pool.frames_path), f"{self.path}: {pool.frames_path}"
            return decoded_frames(dataset, pool.frame, shown_as, numbers, remember=remember)

    def _mapped_rows(self, name: str) -> MappedRows | None:
        file = self._file()
        if file.memory is not None and name not in file.mapped:
            with reading(self.path):
                file.mapped[name] = map_field(self._dataset(name), file.memory, f"{self.path}: {name}")
        return file.mapped.get(name)

    def _gather_through_h5py(self, name: str, indices: Array) -> Array:
        """Read slices around the wanted rows, since h5py's own fancy indexing is slow and refuses repeats."""
        dataset = self._dataset(name)
        field = Field.of(dataset)
        wanted, places = np.unique(indices, return_inverse=True)
        rows = field.empty(len(wanted))
        apart = np.diff(wanted) * field.row_bytes > SKIP_BYTES
        if dataset.chunks and dataset.id.get_create_plist().get_nfilters():
            # A filtered chunk is decoded whole, so decode it once.
            apart &= np.diff(wanted // dataset.chunks[0]) > 0
        apart |= np.diff(wanted * field.row_bytes // MOST_SLICE_BYTES) > 0
        with reading(self.path):
            done = 0
            for near in np.split(wanted, np.flatnonzero(apart) + 1) if len(wanted) else ():
                rows[done : done + len(near)] = dataset[near[0] : near[-1] + 1][near - near[0]]
                done += len(near)
        return rows.take(places.reshape(indices.shape), 0)

    def _dataset(self, name: str) -> h5py.Dataset:
        """Opened when it is needed, since a shard is often reopened for just one field."""
        file = self._file()
        if name not in file.datasets:
            with reading(self.path):
                dataset = member(file.handle, name, self.path)
                if name in self.fields and (Field.of(dataset), len(dataset)) != (self.fields[name], self._rows):
                    raise self._changed()
            file.datasets[name] = dataset
        return file.datasets[name]

    def _file(self) -> _OpenFile:
        # A forked child keeps the parent's handle: it is read-only, and still reaches a file that was since replaced.
        if self._open is None:
            reopened = self._open_file(self._absolute_path)
            if reopened.stamp != self._stamp:
                reopened.handle.close()
                raise self._changed()
            self._open = reopened
        return self._open

    def _open_file(self, path: Path) -> _OpenFile:
        return _OpenFile(open_hdf5(path), path, self.path, self._mapped)

    def _changed(self) -> InputError:
        return InputError(f"{self.path} has changed since it was opened; open it again")


class StreamedFile(FileBuffer):
    """A file that HDF5 reads through a stream, which sees all that it reads."""

    def __init__(self, path: Path, stream: io.RawIOBase) -> None:
        self._stream = stream
        super().__init__(path, mapped=False)

    def outline(self) -> Outline:
        return Outline(self._rows, self.fields, self._pools, self._compression)

    def datasets(self) -> dict[str, h5py.Dataset]:
        """Those outside `metadata/`."""
        return self._file().datasets

    def _open_file(self, path: Path) -> _OpenFile:
        with reading(path):
            return _OpenFile(h5py.File(self._stream, "r", rdcc_nbytes=0), path, path, False, self._stream.fileno)


class _OpenFile:
    """The parts of a buffer that can't be pickled."""

    def __init__(
        self, handle: h5py.File, path: Path, shown_as: Path, mapped: bool, descriptor: Callable[[], int] | None = None
    ) -> None:
        self.handle = handle
        self.descriptor: Callable[[], int] = descriptor or handle.id.get_vfd_handle
        try:
            with reading(shown_as):
                status = os.fstat(self.descriptor()) if sys.platform != "win32" else path.stat()
        except BaseException:
            self.handle.close()
            raise
        self.datasets: dict[str, h5py.Dataset] = {}
        self.stamp = stamp_of(status)
        self.memory = map_file(self.handle) if mapped else None
        self.mapped: dict[str, MappedRows | None] = {}
        self.direct: dict[str, int | None] = {}
        """The offsets of the fields that `read_direct` can read."""
        self.prefetcher = None if self.memory is None else Prefetcher(self.memory)


def stamp_of(status: os.stat_result) -> Stamp:
    return status.st_size, status.st_mtime_ns


def closed_file(path: Path, stamp: Stamp, outline: Outline, metadata: Metadata | None) -> FileBuffer:
    """The buffer of a file that is known already. HDF5 opens it only when something else is asked of it."""
    file = object.__new__(FileBuffer)
    file.path, file._absolute_path, file._mapped, file._open = path, path.absolute(), True, None
    file._stamp, file.file_size = stamp, stamp[0]
    file._rows, file.fields, file._pools, file._compression = outline
    if metadata is not None:
        vars(file)["metadata"] = metadata
    return file


def identity_of(file: FileBuffer) -> tuple[Path, Stamp]:
    """Where the file was when it was opened, and its stamp then."""
    return file._absolute_path, file._stamp


def pools_of(file: FileBuffer) -> tuple[Pool, ...]:
    return file._pools


def frame_count(file: FileBuffer, pool: Pool) -> int:
    return len(file._dataset(pool.frames_path))


def _fields_and_rows(
    datasets: dict[str, h5py.Dataset], pools: tuple[Pool, ...], path: Path, file_size: int
) -> tuple[dict[str, Field], int]:
    """The fields in standard order, and the number of rows. Raises InputError unless they are sound."""
    with reading(path):
        check_written(datasets, path, file_size)
        check_row_sizes(datasets, path)
        found = [f"{name} has no row axis" for name, dataset in datasets.items() if not dataset.shape]
        found = found or [error for pool in pools for error in pool_errors(pool, datasets)]
        if not found:
            frames, numbers = (
                {pool.frames_path for pool in pools},
                {numbers_path(name): name for name in by_field(pools)},
            )
            datasets = {numbers.get(name, name): dataset for name, dataset in datasets.items() if name not in frames}
            fields = {name: Field.of(dataset) for name, dataset in datasets.items()}
            fields = in_standard_order(fields | {name: pool.field for name, pool in by_field(pools).items()})
            found = format_errors(fields)
        if not found:
            rows = len(datasets["terminals"])
            found = [
                f"{name} has {len(dataset):,} rows, but terminals has {rows:,}"
                for name, dataset in datasets.items()
                if len(dataset) != rows
            ]
    if found:
        raise FormatError(f"{path} breaks format {POOLED_VERSION if pools else FORMAT_VERSION}: {'; '.join(found)}")
    return fields, rows
