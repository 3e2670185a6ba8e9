"""The fields of a format 2 file that is read as another tool's, because something else in it breaks the format."""

from functools import partial, reduce
from operator import getitem
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from replaycli.errors import FormatError
from replaycli.schema import Array
from replaycli.sources.columns import Column, SelectedRows
from replaycli.store.buffer import in_c_order
from replaycli.store.frames.pools import POOLS_ENTRY, numbers_path, read_pools
from replaycli.store.frames.reader import PoolReader, decoded_frames, pool_errors


def with_pooled_fields(root: Any, file: h5py.File, path: Path) -> None:
    """In the loaded tree, put each pooled field's rows in the place of its group."""
    for pool in read_pools(file, path):
        names = [pool.frames_path, *map(numbers_path, pool.names)]
        if found := pool_errors(pool, {name: file[name] for name in names if isinstance(file.get(name), h5py.Dataset)}):
            raise FormatError("; ".join(found))
        frames, *numbers = (reduce(getitem, name.split("/"), root) for name in names)
        decode = partial(decoded_frames, file[pool.frames_path], pool.frame, pool.frames_path, remember=True)
        reader = PoolReader(pool, frames.shape[0], decode if pool.encoded else partial(_taken, frames), str(path))
        for name, own in zip(pool.names, numbers, strict=True):
            *groups, key = name.split("/")
            reduce(getitem, groups, root)[key] = _PooledRows(own, reader)
    del root["metadata"][POOLS_ENTRY]


def _taken(frames: Column, numbers: Array) -> Array:
    wanted, places = np.unique(numbers, return_inverse=True)
    return SelectedRows(frames, wanted)[:].take(places.reshape(numbers.shape), 0)


class _PooledRows:
    def __init__(self, numbers: Column, reader: PoolReader) -> None:
        self._numbers, self._reader = numbers, reader
        self.shape, self.dtype = (numbers.shape[0], *reader.pool.field.shape), reader.pool.field.dtype

    def __getitem__(self, rows: slice, /) -> Array:
        return in_c_order(self._reader.rows({"": self._numbers[rows]}))[""]
