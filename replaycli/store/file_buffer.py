"""A finished format-1 file, open for reading."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from replaycli.errors import FormatError, InputError
from replaycli.schema import Array, Block, Field, breaches, in_standard_order
from replaycli.store.buffer import Buffer, Gather
from replaycli.store.hdf5 import datasets_in, open_hdf5, reading
from replaycli.store.mapped import map_field, map_file
from replaycli.store.metadata import Metadata, check_format, read_metadata

# Through h5py, one slice over this many bytes of unwanted rows costs about as much as a second call.
SKIP_BYTES = 1 << 14
MOST_SLICE_BYTES = 1 << 24


class FileBuffer(Buffer):
    """Gathers from a memory map where the layout allows, and otherwise through h5py, with the same results.

    Scans go through plain reads, which leave nothing mapped in the process. The file is opened anew after unpickling
    and after `close`.
    """

    def __init__(self, path: Path, *, mapped: bool = True) -> None:
        self.path = path
        self._absolute_path = path.absolute()
        self._mapped = mapped
        self._open: _OpenFile | None = _OpenFile(path, path, mapped)
        self._stamp = self._open.stamp
        self.fields, self._rows = _describe(self._open.datasets, path)
        self._bounds: Array | None = None

    def __len__(self) -> int:
        return self._rows

    @cached_property
    def metadata(self) -> Metadata:
        with reading(self.path):
            return read_metadata(self._file().handle, self.path, self.fields)

    def close(self) -> None:
        if self._open is not None:
            self._open.handle.close()
        self._open = None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_open": None}

    def _read(self, start: int, stop: int, names: list[str]) -> Block:
        datasets = self._file().datasets
        with reading(self.path):
            return {name: datasets[name][start:stop].astype(self.fields[name].dtype, copy=False) for name in names}

    def _gatherer(self, names: list[str]) -> Gather:
        gatherers = [(name, self._field_gatherer(name)) for name in names]
        return lambda indices: {name: gather(indices) for name, gather in gatherers}

    def _episode_bounds(self) -> Array:
        if self._bounds is None:
            self._bounds = self._scan_episode_bounds()
        return self._bounds

    def _field_gatherer(self, name: str) -> Callable[[Array], Array]:
        file = self._file()
        if name not in file.gatherers:
            with reading(self.path):
                rows = map_field(file.datasets[name], file.memory) if file.memory is not None else None
            file.gatherers[name] = None if rows is None else rows.gather
        return file.gatherers[name] or (lambda indices: self._gather_through_h5py(name, indices))

    def _gather_through_h5py(self, name: str, indices: Array) -> Array:
        """Read slices around the wanted rows, since h5py's own fancy indexing is slow and refuses repeats."""
        field, dataset = self.fields[name], self._file().datasets[name]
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

    def _file(self) -> _OpenFile:
        # A forked child keeps the parent's handle: it is read-only, and still reaches a file that was since replaced.
        if self._open is None:
            reopened = _OpenFile(self._absolute_path, self.path, self._mapped)
            if reopened.stamp != self._stamp:
                reopened.handle.close()
                raise InputError(f"{self.path} has changed since it was opened; open it again")
            self._open = reopened
        return self._open


class _OpenFile:
    """The parts of a buffer that can't be pickled."""

    def __init__(self, path: Path, shown_as: Path, mapped: bool) -> None:
        self.handle = open_hdf5(path)
        try:
            with reading(shown_as):
                check_format(self.handle, shown_as)
                self.datasets = datasets_in(self.handle, shown_as, skip=("metadata",))
                status = os.fstat(self.handle.id.get_vfd_handle()) if os.name == "posix" else path.stat()
        except BaseException:
            self.handle.close()
            raise
        self.stamp = (status.st_size, status.st_mtime_ns)
        self.memory = map_file(self.handle) if mapped else None
        self.gatherers: dict[str, Callable[[Array], Array] | None] = {}


def _describe(datasets: dict[str, h5py.Dataset], path: Path) -> tuple[dict[str, Field], int]:
    with reading(path):
        found = [f"{name} has no row axis" for name, dataset in datasets.items() if not dataset.shape]
        if not found:
            fields = in_standard_order({name: Field.of(dataset) for name, dataset in datasets.items()})
            found = breaches(fields)
        if not found:
            rows = len(datasets["terminals"])
            found = [
                f"{name} has {len(dataset):,} rows, but terminals has {rows:,}"
                for name, dataset in datasets.items()
                if len(dataset) != rows
            ]
    if found:
        raise FormatError(f"{path} breaks format 1: {'; '.join(found)}")
    return fields, rows
