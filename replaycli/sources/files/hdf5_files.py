"""Loads other tools' HDF5 files, as nested mappings whose arrays stay on disk."""

import io
import math
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache, partial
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
from replaycli.sources.files.hdf5_headers import (
    TEXT_REFERENCE,
    ArrayHeader,
    Attribute,
    GroupHeader,
    HeaderReader,
    StoredArray,
    UnusualError,
)
from replaycli.sources.files.pooled_fields import with_pooled_fields
from replaycli.sources.files.spool import Spool
from replaycli.sources.files.text_arrays import MOST_PLAIN_BYTES, PIECE_VALUES, spooled_texts
from replaycli.sources.pickles.loader import load_pickle
from replaycli.sources.pickles.opcodes import HEAD_BYTES, looks_like_pickle
from replaycli.sources.pickles.stand_ins import opaque
from replaycli.sources.values import Frame
from replaycli.store.frames.pools import POOLS_ENTRY
from replaycli.store.hdf5 import check_nesting, check_written, member, open_hdf5, reading, subgroup

OPEN_DATASETS = 16
CHUNK_CACHE_BYTES = 1 << 21
METADATA_CACHE_BYTES = 1 << 21
SMALL_BYTES = 1 << 15
MOST_TEXT_VALUES = 1 << 16
PIECE_BYTES = 1 << 22
NAMES_ATTRIBUTES = ("names", "columns", "column_names", "feature_names")
NO_DTYPE = "value of an HDF5 type that numpy lacks"
MINARI_EPISODE = re.compile(rb"episode_\d+")
MINARI_FLAGS = ("terminations", "truncations")


class Group(dict[str, Any]):
    """A group's members, and its attributes as if they were members too. `attributes` names the latter."""

    attributes: tuple[str, ...] = ()

    def add_attributes(self, keys: Iterable[str], read: Callable[[str], Any]) -> None:
        self.attributes = tuple(key for key in keys if key not in self and key != "__data_type__")
        self.update({key: read(key) for key in self.attributes})


class DeferredGroup(Mapping[str, Any]):
    """One of Minari's episodes, which is loaded when it is first looked into. A file may have a million."""

    __slots__ = ("_address", "_group", "_key", "_loader")

    def __init__(self, loader: "_HeaderLoader", key: str, address: int) -> None:
        self._loader, self._key, self._address = loader, key, address
        self._group: Group | None = None

    @property
    def spool(self) -> Spool:
        return self._loader.spool

    @property
    def group(self) -> Group:
        if self._group is None:
            self._group = self._loader.load(self._key, self._address, kept=True)
        return self._group

    def read_once(self) -> Group:
        """As `group`, but nothing is kept, and small arrays are in memory."""
        return self._loader.load(self._key, self._address, kept=False)

    def __getitem__(self, key: str) -> Any:
        return self.group[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self.group)

    def __len__(self) -> int:
        return len(self.group)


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
            descriptor = file.id.get_vfd_handle() if sys.platform != "win32" else None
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
        loader = _Loader(source, path, spool)
        root = loader.group(source.file, deferred=_deferred_episodes(source, loader, path, spool))
        if f"metadata/{POOLS_ENTRY}" in source.file:
            with_pooled_fields(root, source.file, path)
        return root


class _Loader:
    def __init__(self, source: SourceFile, path: Path, spool: Spool) -> None:
        self._source, self._path, self._spool = source, path, spool
        self._reopen = lru_cache(OPEN_DATASETS)(source.file.__getitem__)
        self._plain_bytes = MOST_PLAIN_BYTES
        self._groups: dict[int, Group | None] = {}

    def group(self, group: h5py.Group, depth: int = 0, deferred: Mapping[str, Any] | None = None) -> Group:
        """`deferred` has every key of the group, with what stands for the member, or None."""
        check_nesting(depth, self._path)
        # Hard links can reach one group by many paths, or from inside itself.
        address = hash(group.id)
        if address in self._groups:
            if (known := self._groups[address]) is None:
                raise InputError(f"the group {group.name} contains itself")
            return known
        self._groups[address] = None
        loaded = Group()
        try:
            for key, stand_in in (deferred or dict.fromkeys(group)).items():
                loaded.update(self.member(group, key, depth) if stand_in is None else {key: stand_in})
        finally:
            # A deferred group that fails may be asked for again.
            del self._groups[address]
        loaded.add_attributes(group.attrs, partial(_attribute, group))
        self._groups[address] = loaded
        return loaded

    def member(self, group: h5py.Group, key: str, depth: int) -> dict[str, Any]:
        """A member under its key, or nothing if it only names a type."""
        item = member(group, key, self._path)
        if isinstance(item, h5py.Group):
            return {key: self.group(item, depth + 1)}
        return {key: self._dataset(item)} if isinstance(item, h5py.Dataset) else {}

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
            found = parts | {name: self.texts(name, parts[name]) for name in texts}
            return Frame(found) if dataset.ndim == 1 else found
        if h5py.check_string_dtype(dataset.dtype):
            return self.texts(dataset.name, column)
        # Opening a dataset costs more than reading a small one, and an episode's flags are read several times.
        is_small = dataset.dtype.kind in NUMERIC_KINDS and 0 < dataset.nbytes <= SMALL_BYTES
        values = self._spool.keep(dataset[()]) if is_small else column
        return described(values, names=_dimension_names(dataset)) if len(column.shape) == 2 else values

    def texts(self, name: str, column: Column) -> Any:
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


class _HeaderLoader:
    """Loads groups as `_Loader` does, but from their headers. It hands that whatever is unusual."""

    def __init__(self, file: h5py.File, loader: _Loader, path: Path, spool: Spool) -> None:
        self._file, self._loader, self._path, self.spool = file, loader, path, spool
        own = spool.open_files.enter_context(io.FileIO(os.dup(file.id.get_vfd_handle())))
        self._reader = HeaderReader(own, file.id.get_filesize())
        self._dtypes: dict[object, np.dtype[Any] | None] = {}
        # Damage can make groups contain each other. A sound file has far more bytes than this for each header.
        self._headers_left = file.id.get_filesize() // 16

    def load(self, key: str, address: int, kept: bool) -> Group:
        """A member of the root. Small arrays are read, and count towards the spool if it is to be `kept`."""
        with reading(self._path):
            found = self._member("", key, address, kept).get(key)
        if not isinstance(found, Group):
            raise InputError(f"{self._path}: {key} is not a group, as an episode should be")
        return found

    def _member(self, parent: str, key: str, address: int, kept: bool) -> dict[str, Any]:
        name, depth = f"{parent}/{key}", parent.count("/")
        self._headers_left -= 1
        with suppress(UnusualError, UnicodeError):
            header = self._reader.header(address) if self._headers_left > 0 else None
            if isinstance(header, GroupHeader):
                check_nesting(depth + 1, self._path)
                return {key: self._group(name, header, kept)}
            if header is not None:
                return {key: self._array(name, header, kept)}
        return self._loader.member(self._file[parent or "/"], key, depth)

    def _group(self, name: str, header: GroupHeader, kept: bool) -> Group:
        loaded = Group()
        for key, address in header.members.items():
            loaded.update(self._member(name, key.decode(), address, kept))
        attributes = {sys.intern(one.name.decode()): one for one in header.attributes}
        loaded.add_attributes(attributes, lambda key: self._attribute(name, key, attributes[key]))
        return loaded

    def _array(self, name: str, header: ArrayHeader, kept: bool) -> Any:
        if header.type not in self._dtypes:
            dataset = self._file[name].id
            self._dtypes[header.type] = TEXT_REFERENCE if _holds_strings(dataset) else _plain_dtype(dataset)
        if (dtype := self._dtypes[header.type]) is None or dtype.itemsize != header.itemsize:
            raise UnusualError
        column = StoredArray(self._reader, header, dtype)
        is_small = math.prod(header.shape) * header.itemsize <= SMALL_BYTES
        if dtype is not TEXT_REFERENCE:
            return column if not is_small else self.spool.keep(column[:]) if kept else column[:]
        if not is_small or (references := column[:]).size * int(references["size"].max()) > PIECE_BYTES:
            raise UnusualError
        texts = self._reader.texts(references)
        return self._loader.texts(name, texts) if kept else texts.astype("S")

    def _attribute(self, owner: str, key: str, stored: Attribute) -> Any:
        if stored.type is not None and stored.type not in self._dtypes:
            self._dtypes[stored.type] = _plain_dtype(self._file[owner].attrs.get_id(key))
        if (dtype := self._dtypes.get(stored.type)) is None:
            return _attribute(self._file[owner], key)
        return _scalar(np.frombuffer(stored.data, dtype, 1)[0])


def _deferred_episodes(source: SourceFile, loader: _Loader, path: Path, spool: Spool) -> dict[str, Any] | None:
    """For Minari's file: each key of the root, with a `DeferredGroup` if it is an episode's."""
    file, creation = source.file, source.file.id.get_create_plist()
    if sys.platform == "win32" or source.is_swmr or creation.get_userblock() or creation.get_sizes() != (8, 8):
        return None
    first = subgroup(file, "episode_0", path) if file.id.links.exists(b"episode_0") else None
    if first is None or not all(first.id.links.exists(key.encode()) for key in MINARI_FLAGS):
        return None
    headers, found = _HeaderLoader(file, loader, path, spool), dict[str, Any]()

    def add(name: bytes, link: Any) -> None:
        key, is_episode = name.decode(), link.type == h5py.h5l.TYPE_HARD and MINARI_EPISODE.fullmatch(name)
        found[key] = DeferredGroup(headers, key, link.u) if is_episode else None

    file.id.links.iterate(add, info=True)
    return found


def _holds_strings(dataset: h5py.h5d.DatasetID) -> bool:
    """Of any length."""
    kind = dataset.get_type()
    return isinstance(kind, h5py.h5t.TypeStringID) and bool(kind.is_variable_str())


def _plain_dtype(stored: h5py.h5d.DatasetID | h5py.h5a.AttrID) -> np.dtype[Any] | None:
    """The dtype of numbers whose bytes in the file are numpy's own."""
    with suppress(TypeError):
        dtype: np.dtype[Any] = stored.dtype
        if dtype.kind in NUMERIC_KINDS and stored.get_type() == h5py.h5t.py_create(dtype, logical=True):
            return dtype
    return None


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
