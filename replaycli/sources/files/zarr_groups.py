"""Loads a zarr group as nested mappings whose arrays stay on disk, and finds the arrays that can't be trusted."""

import math
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np

from replaycli.errors import InputError
from replaycli.reporting import byte_size
from replaycli.sources.columns import Mapped
from replaycli.sources.files.change_detection import FileStamp
from replaycli.sources.files.hdf5_files import MOST_TEXT_VALUES, Group
from replaycli.sources.files.opened import Loading, needed_library
from replaycli.sources.files.text_arrays import PIECE_VALUES, spooled_texts
from replaycli.sources.files.zarr_arrays import ZarrColumn
from replaycli.sources.files.zarr_stores import ATTRIBUTES, ENDS, ZarrFiles
from replaycli.sources.targets import as_term
from replaycli.sources.values import UnusableColumn

LARGE_CHUNK_BYTES = 90_000_000
"""A chunk is in memory as stored, as decoded, and as zarr's copy of that."""


class FaultyArray(UnusableColumn):
    """Takes the place of an array that is incomplete, damaged, or unsafe to decode."""


def load_zarr(path: Path, loading: Loading) -> Group:
    """A store with no known layout, as `load_hdf5` would give the same tree."""
    files = ZarrFiles(path)
    stores = [path / name.partition(ENDS)[0] for name in files.names if f"/{ENDS}/" in f"/{name}"]
    stores += [path.resolve().parent] * (path.resolve().parent / ENDS).is_dir()
    if stores and "library" not in loading.pins:
        raise InputError(f"read this way, it would lose its episodes, which are in {ENDS}; give {stores[0]}")
    group, arrays = load_group(files, "", loading)
    if strays := files.strays(arrays):
        loading.note("unread_files", paths=strays[:100])
    for name, array in arrays.items():
        if isinstance(array, FaultyArray) and not loading.named([key := name.rstrip("/").rpartition("/")[2]]):
            raise refusal(name, key, array)
    return group


def load_group(files: ZarrFiles, root: str, loading: Loading) -> tuple[Group, dict[str, Any]]:
    """The group in the folder `root`, and its arrays by their folders."""
    needed_library("zarr", "zarr stores")
    descriptions, folders = files.nodes(root)
    if root in descriptions:
        raise InputError("it is one zarr array; give the group that holds the steps")
    spool = loading.spool
    spool.read_bytes += files.size
    # A writer that replaces or resizes an array writes its description anew.
    spool.watch.stamps += map(FileStamp, {files.file_of(name) for name in descriptions.values()})
    arrays = {folder: _loaded(files, folder, name, loading) for folder, name in descriptions.items()}
    top = Group()
    for folder in (*arrays, *folders):
        node, keys = top, folder.removeprefix(root).split("/")[:-1]
        for key in keys[: -1 if folder in arrays else None]:
            if not isinstance(node := node.setdefault(key, Group()), Group):
                raise InputError(f"{folder} lies inside an array")
        if folder in arrays:
            node[keys[-1]] = arrays[folder]
        else:
            attributes = {key: value for key, value in files.attributes(folder).items() if key not in node}
            node.attributes = tuple(attributes)
            node.update(attributes)
    return top, arrays


def refusal(name: str, key: str, array: UnusableColumn) -> InputError:
    """`key` is what --map calls the array."""
    return InputError(
        f"{name.rstrip('/')} can't be read: {array.reason}\nTo do without it, pass --map _={as_term(key)}"
    )


def _loaded(files: ZarrFiles, folder: str, description: str, loading: Loading) -> Any:
    rows = 0
    try:
        column = ZarrColumn(files, description, loading.spool)
        rows, values = next(iter(column.shape), 0), math.prod(column.shape)
        loading.spool.check_size(max(values * column.dtype.itemsize, column.chunk_bytes))
        _check_chunks(files, folder, column, loading)
        if column.chunk_bytes > LARGE_CHUNK_BYTES:
            loading.note("large_chunks", column=folder.rstrip("/"), size=byte_size(column.chunk_bytes))
        if not column.shape:
            return column.decoded(())[()]
        if column.dtype.names:
            return {name: Mapped(column, itemgetter(name)) for name in column.dtype.names}
        if column.dtype.kind in "Mm":
            return column[:]
        if column.dtype.kind in "OSU":
            return _texts(folder.rstrip("/"), column, loading)
    except InputError as error:
        return FaultyArray(rows, str(error))
    return column


def _check_chunks(files: ZarrFiles, folder: str, column: ZarrColumn, loading: Loading) -> None:
    """Refuse an array that lacks a chunk, unless that is likely to be blank, or is said to be."""
    if first := next((key for key in column.keys() if folder + key in files.names), None):  # noqa: SIM118
        # This finds a clone without its large files before any work is done.
        files.mapped(folder + first)
    if not (absent := next((key for key in column.keys() if folder + key not in files.names), None)):  # noqa: SIM118
        return
    # zarr 3 leaves blank chunks out, and gives each array attributes. zarr 2 does neither unless it is asked to.
    may_be_omitted = column.format == 3 or folder + ATTRIBUTES in files.names
    # Rewards and flags are often blank for long. States and frames seldom are.
    is_likely = may_be_omitted and math.prod(column.shape[1:]) == 1
    if not (is_stated := loading.pins.get("blank_chunks")) and not is_likely:
        raise InputError(
            f"it lacks chunks, first {absent}, as after a partial download or copy; if they were left out because "
            f"they hold only {column.fill_value}, pass --pin blank_chunks=yes"
        )
    kind = "blank_chunks" if is_stated else "absent_chunks"
    loading.note(kind, column=folder.rstrip("/"), key=absent, fill=str(column.fill_value))


def _texts(name: str, column: ZarrColumn, loading: Loading) -> Any:
    """Strings as an array if they are few, since they may be metadata, or else as a column."""
    rows, width = column.shape[0], max(math.prod(column.shape[1:]), 1)
    step = max(PIECE_VALUES // width, 1)

    def piece(row: int, count: int) -> Any:
        values = column[row : row + count]
        # Where no text was written, zarr 2 has the number 0.
        return np.where(values.astype(bool), values, "") if values.dtype.hasobject else values

    if rows * width <= MOST_TEXT_VALUES and all(isinstance(text, str) for text in piece(0, 1).flat):
        return np.array(piece(0, rows).tolist(), str)
    return spooled_texts(name, (piece(row, step) for row in range(0, rows, step)), rows, loading.spool)
