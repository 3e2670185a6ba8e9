"""Loads other tools' HDF5 files, as nested mappings whose arrays stay on disk."""

import io
import math
import os
from collections.abc import Callable
from functools import lru_cache
from operator import itemgetter
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from replaycli.errors import InputError
from replaycli.limiting import most_expanded_bytes
from replaycli.schema import NUMERIC_KINDS, Array
from replaycli.sources.columns import Column, Mapped, described
from replaycli.sources.dimension_names import as_names
from replaycli.sources.files.change_detection import FileStamp
from replaycli.sources.files.pooled_fields import with_pooled_fields
from replaycli.sources.files.spool import Spool
from replaycli.sources.files.text_arrays import MOST_PLAIN_BYTES, PIECE_VALUES, spooled_texts
from replaycli.sources.pickles.loader import load_pickle
from replaycli.sources.pickles.opcodes import HEAD_BYTES, looks_like_pickle
from replaycli.sources.pickles.stand_ins import opaque
from replaycli.sources.values import Frame
from replaycli.store.frames.pools import POOLS_ENTRY
from replaycli.store.hdf5 import check_nesting, check_written, member, open_hdf5, reading

OPEN_DATASETS = 16
CHUNK_CACHE_BYTES = 1 << 21
METADATA_CACHE_BYTES = 1 << 21
SMALL_BYTES = 1 << 15
MOST_TEXT_VALUES = 1 << 16
PIECE_BYTES = 1 << 22
NAMES_ATTRIBUTES = ("names", "columns", "column_names", "feature_names")
NO_DTYPE = "value of an HDF5 type that numpy lacks"


class Group(dict[str, Any]):
    """A group's members, and its attributes as if they were members too. `attributes` names the latter."""

    attributes: tuple[str, ...] = ()


class Hdf5Column:
    """A dataset that is opened by name when read. A file may have a million, and each open one costs kilobytes."""

    def __init__(self, dataset: h5py.Dataset, reopen: Callable[[str], h5py.Dataset], path: Path) -> None:
        self._name, self._reopen, self._path = dataset.name, reopen, path
        self.shape, self.dtype = dataset.shape, dataset.dtype

    def __getitem__(self, rows: slice, /) -> Array:
        with reading(self._path):
            values: Array = self._reopen(self._name)[rows]
        return values


class StoredPickle:
    """A pickle in a dataset, loaded only if a reader asks: Tianshou's repeat the whole buffer."""

    def __init__(self, column: Hdf5Column) -> None:
        self._column = column

    def load(self) -> object:
        return load_pickle(io.BytesIO(self._column[:].tobytes()))


class SourceFile:
    """An HDF5 file that stays open, and watched for changes, until `spool.open_files` closes."""

    def __init__(self, path: Path, spool: Spool) -> None:
        self.file = file = spool.open_files.enter_context(open_hdf5(path, chunk_cache_bytes=CHUNK_CACHE_BYTES))
        with reading(path):
            descriptor = file.id.get_vfd_handle() if os.name == "posix" else None
            self.is_swmr = bool(file.id.get_intent() & h5py.h5f.ACC_SWMR_READ)
            spool.watch.stamps.append(FileStamp(path, descriptor, swmr=self.is_swmr))
            # HDF5's cache of metadata takes several times its nominal size, and one pass gains nothing from it.
            cache = file.id.get_mdc_config()
            cache.set_initial_size = True
            cache.initial_size = cache.min_size = cache.max_size = METADATA_CACHE_BYTES
            file.id.set_mdc_config(cache)
            self._path, self._size = path, file.id.get_filesize()
        self._allowance = most_expanded_bytes(self._size)

    def check(self, dataset: h5py.Dataset, name: str) -> None:
        """Refuse a dataset if, with the earlier ones, it declares too much that was never written."""
        self._allowance -= check_written({name: dataset}, self._path, self._size, allowance=self._allowance)


def load_hdf5(path: Path, spool: Spool) -> Group:
    """The root group, whose arrays can be read until `spool.open_files` closes."""
    source = SourceFile(path, spool)
    with reading(path):
        root = _Loader(source, path, spool).group(source.file)
        if f"metadata/{POOLS_ENTRY}" in source.file:
            with_pooled_fields(root, source.file, path)
        return root


class _Loader:
    def __init__(self, source: SourceFile, path: Path, spool: Spool) -> None:
        self._source, self._path, self._spool = source, path, spool
        self._reopen = lru_cache(OPEN_DATASETS)(source.file.__getitem__)
        self._plain_bytes = MOST_PLAIN_BYTES
        self._groups: dict[int, Group | None] = {}

    def group(self, group: h5py.Group, depth: int = 0) -> Group:
        check_nesting(depth, self._path)
        # Hard links can reach one group by many paths, or from inside itself.
        address = hash(group.id)
        if address in self._groups:
            if (known := self._groups[address]) is None:
                raise InputError(f"the group {group.name} contains itself")
            return known
        self._groups[address] = None
        loaded = Group()
        for key in group:
            item = member(group, key, self._path)
            if isinstance(item, h5py.Group | h5py.Dataset):
                loaded[key] = self.group(item, depth + 1) if isinstance(item, h5py.Group) else self._dataset(item)
        loaded.attributes = tuple(key for key in group.attrs if key not in loaded and key != "__data_type__")
        loaded.update((key, _attribute(group, key)) for key in loaded.attributes)
        self._groups[address] = loaded
        return loaded

    def _dataset(self, dataset: h5py.Dataset) -> Any:
        if self._source.is_swmr:
            self._check_complete(dataset)
        try:
            _ = dataset.dtype
        except TypeError:
            return opaque(NO_DTYPE)
        self._source.check(dataset, dataset.name.lstrip("/"))
        if not dataset.shape:
            return _scalar(dataset[()])
        column = Hdf5Column(dataset, self._reopen, self._path)
        if dataset.dtype == np.int8 and dataset.attrs.get("__data_type__", "ndarray") not in ("ndarray", "Tensor"):
            return StoredPickle(column)
        if dataset.dtype.names:
            parts = {name: Mapped(column, itemgetter(name)) for name in dataset.dtype.names}
            texts = [name for name in parts if h5py.check_string_dtype(dataset.dtype[name].base)]
            found = parts | {name: self._texts(name, parts[name]) for name in texts}
            return Frame(found) if dataset.ndim == 1 else found
        if h5py.check_string_dtype(dataset.dtype):
            return self._texts(dataset.name, column)
        # Opening a dataset costs more than reading a small one, and an episode's flags are read several times.
        is_small = dataset.dtype.kind in NUMERIC_KINDS and 0 < dataset.nbytes <= SMALL_BYTES
        values = self._spool.keep(dataset[()]) if is_small else column
        return described(values, names=_dimension_names(dataset)) if len(column.shape) == 2 else values

    def _texts(self, name: str, column: Column) -> Any:
        """Strings as an array of bytes if they are few, or else as a column."""
        rows, width = column.shape[0], max(math.prod(column.shape[1:]), 1)
        if rows * width <= MOST_TEXT_VALUES:
            values = column[:]
            if (size := values.size * max(map(len, values.flat), default=0)) <= self._plain_bytes:
                self._plain_bytes -= size
                return np.array(values, "S")
        step = max(min(PIECE_VALUES, PIECE_BYTES // column.dtype.itemsize) // width, 1)
        return spooled_texts(name, (column[row : row + step] for row in range(0, rows, step)), rows, self._spool)

    def _check_complete(self, dataset: h5py.Dataset) -> None:
        """HDF5 does not check the length of a file that may still grow, and reads zeros past its end."""
        ends = [] if dataset.chunks else [(dataset.id.get_offset() or 0) + dataset.id.get_storage_size()]
        if dataset.chunks:
            dataset.id.chunk_iter(lambda chunk: ends.append(chunk.byte_offset + chunk.size))
        if max(ends, default=0) > self._path.stat().st_size:
            raise InputError(f"it is truncated: it ends before the data of {dataset.name.lstrip('/')} does")


def _dimension_names(dataset: h5py.Dataset) -> tuple[str, ...] | None:
    """The names that an attribute gives a matrix's columns."""
    keys = [key for key in NAMES_ATTRIBUTES if key in dataset.attrs] if h5py.h5a.get_num_attrs(dataset.id) else []
    lists = (as_names(_attribute(dataset, key)) for key in keys)
    return next((names for names in lists if names and len(names) == dataset.shape[1]), None)


def _attribute(group: h5py.HLObject, key: str) -> Any:
    try:
        return _scalar(group.attrs[key])
    except TypeError:
        return opaque(NO_DTYPE)


def _scalar(value: Any) -> Any:
    """An attribute, or a dataset of one value. Opaque bytes that hold a pickle are loaded."""
    if isinstance(value, np.void) and not value.dtype.names:
        data = value.tobytes()
        return load_pickle(io.BytesIO(data)) if looks_like_pickle(data[:HEAD_BYTES]) else data
    if isinstance(value, h5py.Empty):
        return None
    # Seeds come as int64 and as uint64, which numpy would join as floats.
    return int(value) if isinstance(value, np.integer) else value
