"""Reads the MAT-files that `save -v7.3` writes: HDF5, with axes reversed and with cells as references."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from replaycli.errors import InputError
from replaycli.interrupts import raise_if_interrupted
from replaycli.schema import NUMERIC_KINDS, Array
from replaycli.sources.files.hdf5_files import SourceFile
from replaycli.sources.files.spool import Spool
from replaycli.sources.matlab.values import (
    DTYPES,
    Matrix,
    cells_of,
    matrix_of,
    sparse_matrix,
    structs_of,
    text_of,
    unreadable,
)
from replaycli.store.hdf5 import check_inside, check_nesting, member, reading

# Opening a dataset again costs more than holding a few numbers.
SMALL_BYTES = 1 << 12
_UNDER_WAY = object()


def load_version73(path: Path, spool: Spool) -> dict[str, Any]:
    """The variables by name. Their large arrays stay on disk."""
    source = SourceFile(path, spool)
    with reading(path):
        loader = _Loader(source, path, spool)
        # The others hold what cells refer to, and the insides of objects.
        names = [name for name in source.file if not name.startswith("#")]
        return {name: loader.member(source.file, name, 0) for name in names}


class _Loader:
    def __init__(self, source: SourceFile, path: Path, spool: Spool) -> None:
        self._source, self._path, self._spool = source, path, spool
        self._known: dict[int, Any] = {}
        self._read_bytes = 0

    def member(self, group: h5py.Group, key: str, depth: int) -> Any:
        item = member(group, key, self._path)
        return self._once(h5py.h5o.get_info(item.id).addr, lambda: item, depth)

    def _once(self, address: int, find: Callable[[], Any], depth: int) -> Any:
        """Links and references can reach one value by many paths, or from inside itself."""
        if address not in self._known:
            check_nesting(depth, self._path)
            raise_if_interrupted()
            self._known[address] = _UNDER_WAY
            self._known[address] = self._value(find(), depth + 1)
        if self._known[address] is _UNDER_WAY:
            raise InputError("one of its cells or structs contains itself")
        return self._known[address]

    def _value(self, item: Any, depth: int) -> Any:
        kind = _class_of(item)
        if isinstance(item, h5py.Dataset) and _has(item, b"MATLAB_empty") and item.attrs["MATLAB_empty"]:
            return "" if kind == "char" else None
        if kind not in (*DTYPES, "char", "cell", "struct", ""):
            return unreadable(kind)
        if isinstance(item, h5py.Group):
            return self._sparse(item, kind) if _has(item, b"MATLAB_sparse") else self._struct(item, depth)
        shape, dtype = (*item.shape[::-1], 1, 1)[: max(len(item.shape), 2)], item.dtype
        if not math.prod(shape):
            return None
        if dtype.hasobject and h5py.check_ref_dtype(dtype) is h5py.Reference:
            return cells_of(self._referred(item, depth), shape)
        if dtype.kind not in NUMERIC_KINDS:
            return unreadable("complex array" if dtype.names or dtype.kind == "c" else "value of an unknown type")
        if kind == "char":
            return text_of(self._whole(item), shape, {1: "utf-8", 2: "utf-16-le", 4: "utf-32-le"}[dtype.itemsize])
        if math.prod(shape) * dtype.itemsize <= SMALL_BYTES or len(item.shape) < 2:
            return matrix_of(self._whole(item), shape, DTYPES.get(kind, dtype))
        self._source.check(item, "an array")
        return Matrix(shape, np.dtype(DTYPES.get(kind, dtype)), partial(_read, self._source.file, item.ref, self._path))

    def _whole(self, dataset: h5py.Dataset) -> Array:
        """A dataset's values in MATLAB's order."""
        size = math.prod(dataset.shape) * dataset.dtype.itemsize
        self._read_bytes += size
        self._spool.check_size(self._read_bytes)
        if size > SMALL_BYTES or dataset.id.get_create_plist().get_layout() == h5py.h5d.CHUNKED:
            self._source.check(dataset, "an array")
        values = np.empty(dataset.shape, dataset.dtype)
        dataset.id.read(h5py.h5s.ALL, h5py.h5s.ALL, values)
        return values.reshape(-1)

    def _referred(self, dataset: h5py.Dataset, depth: int) -> list[Any]:
        references, addresses = self._whole(dataset), np.empty(dataset.shape, np.uint64)
        dataset.id.read(h5py.h5s.ALL, h5py.h5s.ALL, addresses, h5py.h5t.STD_REF_OBJ)
        pairs = zip(addresses.reshape(-1).tolist(), references, strict=True)
        return [self._once(address, partial(self._followed, reference), depth) for address, reference in pairs]

    def _followed(self, reference: h5py.Reference) -> Any:
        item = self._source.file[reference]
        check_inside(item, "a cell", self._path)
        return item

    def _struct(self, group: h5py.Group, depth: int) -> Any:
        stated = [b"".join(name).decode(errors="replace") for name in group.attrs.get("MATLAB_fields", ())]
        items = {name: member(group, name, self._path) for name in dict.fromkeys([*stated, *group])}
        if items and all(map(_is_field_of_array, items.values())):
            fields = {name: self._referred(one, depth) for name, one in items.items()}
            return structs_of(fields, next(iter(items.values())).shape[::-1])
        return structs_of({name: [self.member(group, name, depth)] for name in items}, (1, 1))

    def _sparse(self, group: h5py.Group, kind: str) -> Any:
        parts = {key: self._whole(member(group, key, self._path)) for key in ("ir", "jc", "data") if key in group}
        shape, none = (int(group.attrs["MATLAB_sparse"]), len(parts["jc"]) - 1), np.empty(0, np.int64)
        if parts.get("data", none).dtype.names:
            return unreadable("complex array")
        rows, values = parts.get("ir", none).astype(np.int64), parts.get("data", none)
        return sparse_matrix(shape, rows, parts["jc"], values, DTYPES.get(kind, "f8")) if all(shape) else None


def _is_field_of_array(item: Any) -> bool:
    """A struct array has, for each field, references with no class."""
    return isinstance(item, h5py.Dataset) and item.dtype.hasobject and not _class_of(item)


def _has(item: Any, attribute: bytes) -> bool:
    return bool(h5py.h5a.exists(item.id, attribute))


def _class_of(item: Any) -> str:
    name = item.attrs["MATLAB_class"] if _has(item, b"MATLAB_class") else ""
    return name.decode(errors="replace") if isinstance(name, bytes) else str(name)


def _read(file: h5py.File, reference: h5py.Reference, path: Path, index: tuple[slice, ...]) -> Array:
    with reading(path):
        values: Array = file[reference][index[::-1]]
    return values.T
