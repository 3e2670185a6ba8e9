"""The table of file formats, each recognised by its first bytes."""

from __future__ import annotations

import io
import math
import shutil
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import h5py
import numpy as np

from replaycli.errors import InputError
from replaycli.limiting import SMALLEST_INPUT_BYTES, current_limits, how_to_raise, most_expanded_bytes
from replaycli.sources.files.arrow_files import ARROW_MAGIC, PARQUET_MAGIC, load_arrow
from replaycli.sources.files.change_detection import Stamp, Watch
from replaycli.sources.files.compression import open_decompressed
from replaycli.sources.files.folders import load_folder
from replaycli.sources.files.hdf5_files import load_hdf5
from replaycli.sources.files.numpy_files import NPY_MAGIC, ZIP_MAGICS, load_npy_file, load_npz
from replaycli.sources.files.spool import Spool
from replaycli.sources.files.text_files import csv_header, load_csv, load_json, looks_like_json
from replaycli.sources.files.unsupported import refuse_foreign, refuse_unknown
from replaycli.sources.pickles import Instance, PickledArray, is_torch_file, load_pickles, load_torch, looks_like_pickle
from replaycli.store.hdf5 import HDF5_MAGIC, check_readable

# JOINED: Refuses loaded contents that stand for far more than their file holds, before anything walks through them.
# JOINED:
# JOINED: Two bytes of a pickle, or one link in an HDF5 file, can repeat a value of any size, and repeats can be repeate

# Deeper than any reader looks.
MOST_DEPTH = 100
SAMPLED_MEMBERS = 8
MOST_UNSAMPLED_KEYS = 64
_ATOMS = (bool, int, float, str, bytes, type(None))


def check_expansion(contents: Any, read_bytes: int) -> None:
    """A sample clears most files at once. Only a full count refuses one."""
    most_values = current_limits().sharing * max(read_bytes, SMALLEST_INPUT_BYTES)
    for sampled in (True, False):
        values, array_bytes = _Scale(sampled=sampled).weigh(contents, 0)
        if values <= most_values and array_bytes <= most_expanded_bytes(read_bytes):
            return
    if values > most_values:
        raise InputError(
            f"it reuses its values so heavily that {read_bytes:,} bytes stand for {values:,} values; "
            + how_to_raise("sharing")
        )
    raise InputError(
        f"its {read_bytes:,} bytes stand for {array_bytes / 1e6:,.0f} MB of arrays, which are repeated or compressed; "
        + how_to_raise("expansion")
    )


class _Scale:
    """Counts the values and the bytes of arrays as if every repeat were written out, but visits each only once."""

    def __init__(self, *, sampled: bool) -> None:
        self._sampled = sampled
        # The value is kept, so that its id stays its own. No weight means that it leads into a cycle, or is under way.
        self._known: dict[int, tuple[Any, tuple[int, int] | None]] = {}
        self._cycles = 0

    def weigh(self, value: Any, depth: int) -> tuple[int, int]:
        if isinstance(value, _ATOMS) or depth > MOST_DEPTH:
            # Bytes may be the data of an array, or a compressed frame.
            return 1, len(value) if isinstance(value, bytes) else 0
        if id(value) in self._known:
            weight = self._known[id(value)][1]
            # Objects that refer to each other, as an agent and its world do, are no rows, and count once.
            self._cycles += weight is None
            return weight or (1, 0)
        members = _members(value)
        if members is None:
            return 1, _array_bytes(value)
        self._known[id(value)], cycles = (value, None), self._cycles
        is_long = len(members) > (MOST_UNSAMPLED_KEYS if isinstance(value, dict) else 2 * SAMPLED_MEMBERS)
        chosen = members[:: len(members) // SAMPLED_MEMBERS] if self._sampled and is_long else members
        values = array_bytes = 0
        for member in chosen:
            more_values, more_bytes = self.weigh(member, depth + 1)
            values, array_bytes = values + more_values, array_bytes + more_bytes
        count = len(chosen) or 1
        weight = 1 + values * len(members) // count, array_bytes * len(members) // count
        if cycles == self._cycles:
            self._known[id(value)] = value, weight
        return weight


def _members(value: Any) -> list[Any] | tuple[Any, ...] | None:
    if isinstance(value, list | tuple):
        return value
    if isinstance(value, dict | deque):
        return list(value.values() if isinstance(value, dict) else value)
    if isinstance(value, Instance):
        return value.args, value.attributes or value.state, value.items, value.entries
    # A damaged array is refused later, and only if it is needed.
    with suppress(InputError):
        if isinstance(value, PickledArray) and value.dtype.kind == "O":
            return list(value.to_array().flat)
    return None


def _array_bytes(value: Any) -> int:
    with suppress(InputError):
        if isinstance(dtype := getattr(value, "dtype", None), np.dtype):
            rows, *row = value.shape or (1,)
            # Even rows that hold nothing get flags and numbers.
            return int(rows * max(math.prod(row) * dtype.itemsize, 1))
    return 0


HEAD_BYTES = 512


@dataclass(frozen=True)
class _File:
    path: Path
    stream: BinaryIO
    compressed: bool
    head: bytes
    spool: Spool

    def on_disk(self) -> Path:
        """The path of its plain bytes, for readers that seek."""
        if not self.compressed:
            return self.path
        with (copy := self.spool.new_file()).open("wb") as file:
            shutil.copyfileobj(self.stream, file)
        return copy


def _is_hdf5(file: _File) -> bool:
    return file.head.startswith(HDF5_MAGIC) or (not file.compressed and h5py.is_hdf5(file.path))


def _load_pickles(file: _File) -> Any:
    values = load_pickles(file.stream)
    return values[0] if len(values) == 1 else values


def _load_csv(file: _File) -> Any:
    header = csv_header(file.stream)
    assert header is not None
    return load_csv(file.stream, *header)


# In order: torch files are zip archives or pickles too, and text formats have no sure mark.
FORMATS: tuple[tuple[Callable[[_File], object], Callable[[_File], Any]], ...] = (
    (
        lambda file: file.head.startswith(NPY_MAGIC),
        lambda file: load_npy_file(file.stream, None if file.compressed else file.path, file.spool),
    ),
    (_is_hdf5, lambda file: load_hdf5(file.on_disk(), file.spool)),
    (
        lambda file: file.head.startswith((ARROW_MAGIC, PARQUET_MAGIC)),
        lambda file: load_arrow(file.on_disk(), file.spool),
    ),
    (lambda file: is_torch_file(file.stream), lambda file: load_torch(file.stream)),
    (lambda file: file.head.startswith(ZIP_MAGICS), lambda file: load_npz(file.stream, file.spool)),
    (lambda file: looks_like_json(file.head), lambda file: load_json(file.stream)),
    (lambda file: looks_like_pickle(file.head), _load_pickles),
    (lambda file: csv_header(file.stream), _load_csv),
)


def load(path: Path, open_files: ExitStack, watch: Watch | None = None) -> Any:
    """What a file or folder holds. Its large arrays stay on disk, and can be read until `open_files` closes.

    `watch` gains the files that those arrays lie in.
    """
    spool = Spool(open_files, watch or Watch())
    if path.is_dir():
        maps = [file for file in path.rglob("*.memmap") if file.is_file()]
        spool.watch.stamps += map(Stamp, maps)
        contents = load_folder(path, lambda file: _load_file(file, spool))
        read_bytes = spool.read_bytes + sum(file.stat().st_size for file in maps)
    else:
        check_readable(path)
        contents, read_bytes = _load_file(path, spool), spool.read_bytes
    check_expansion(contents, read_bytes)
    return contents


def _load_file(path: Path, spool: Spool) -> Any:
    with open_decompressed(path) as (stream, codec):
        file = _File(path, stream, codec is not None, stream.read(HEAD_BYTES), spool)
        refuse_foreign(file.head)
        for recognises, read in FORMATS:
            stream.seek(0)
            if recognises(file):
                stream.seek(0)
                spool.read_bytes += (stored := path.stat().st_size)
                # HDF5 is watched for as long as it is open, and in SWMR mode it may change.
                with nullcontext() if recognises is _is_hdf5 and not codec else spool.watch.loading(path):
                    contents = read(file)
                if isinstance(stream, io.BufferedReader) and file.compressed:
                    # A reader may have closed the stream, but its raw side still knows how much was unpacked.
                    spool.read_bytes += max(stream.raw.tell() - stored, 0)
                return contents
    refuse_unknown(file.head)
