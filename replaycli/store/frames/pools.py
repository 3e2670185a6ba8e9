"""How a wide field's rows are cut into frames, and the JSON under `metadata/` that says so."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from replaycli.errors import FormatError
from replaycli.images import is_picture
from replaycli.schema import NUMERIC_KINDS, Array, Field
from replaycli.store.hdf5 import MOST_ROW_BYTES, check_loadable, member, subgroup

POOLS_ENTRY = "frame_pools"
FIRST, LAST = 0, -1


@dataclass(frozen=True)
class Pool:
    """The frames of a field and its `next_` partner. A row is `count` of them, joined along its first or last axis."""

    names: tuple[str, ...]
    field: Field
    axis: int = FIRST
    count: int = 1
    encoded: bool = False
    """Whether each frame is a JPEG or PNG file."""

    def __hash__(self) -> int:
        # A live buffer looks its pools up for each row, and a dtype is slow to hash.
        return hash(self.names)

    @cached_property
    def frame(self) -> Field:
        shape = list(self.field.shape)
        shape[self.axis] //= self.count
        return Field(self.field.dtype, tuple(shape))

    @property
    def numbers(self) -> Field:
        """The type of what a row holds in place of its frames."""
        return Field(np.dtype(np.int64), (self.count,))

    @property
    def frames_path(self) -> str:
        return f"{self.names[0]}/frames"

    def split(self, row: Array) -> list[bytes]:
        """The bytes of each of a row's frames."""
        if self.axis == FIRST:
            return [frame.tobytes() for frame in row.reshape(self.count, -1)]
        frames = np.empty((self.count, *self.frame.shape), self.field.dtype)
        for channel in range(self.field.shape[LAST]):
            place, own = divmod(channel, self.frame.shape[LAST])
            frames[place, ..., own] = row[..., channel]
        return [frame.tobytes() for frame in frames]

    def joined(self, frames: Array) -> Array:
        """Rows from (..., count, *frame shape) frames, whose memory they may share. They need not be in C order."""
        outer = frames.shape[: frames.ndim - len(self.frame.shape) - 1]
        if self.axis == FIRST:
            return frames.reshape(outer + self.field.shape)
        if (width := self.frame.shape[LAST]) == 1:
            # To interleave the frames would take several times as long as to gather them.
            return np.moveaxis(frames[..., 0], len(outer), -1)
        planes = frames.reshape(-1, self.count, self.frame.size // width, width)
        rows = np.empty((len(planes), planes.shape[2], self.count, width), frames.dtype)
        # numpy copies along the last axis, so one transposition would move a few bytes at a time.
        for place, own in np.ndindex(self.count, width):
            rows[:, :, place, own] = planes[:, place, :, own]
        return rows.reshape(outer + self.field.shape)


def numbers_path(name: str) -> str:
    return f"{name}/numbers"


def by_field(pools: Iterable[Pool]) -> dict[str, Pool]:
    return {name: pool for pool in pools for name in pool.names}


def pools_text(pools: Iterable[Pool]) -> str:
    """What `POOLS_ENTRY` holds."""
    entries = [
        {"fields": one.names, "dtype": one.field.dtype.name, "shape": one.field.shape}
        | {"axis": one.axis, "count": one.count, "encoded": one.encoded}
        for one in pools
    ]
    return json.dumps(entries)


def parse_pools(text: str | bytes) -> tuple[Pool, ...]:
    return tuple(map(_parsed, json.loads(text)))


def read_pools(file: h5py.File, path: Path) -> tuple[Pool, ...]:
    """Those of a file of format 2. Raises FormatError if its entry is missing or unsound."""
    group = subgroup(file, "metadata", path)
    entry = member(group, POOLS_ENTRY, path) if group is not None and POOLS_ENTRY in group else None
    if isinstance(entry, h5py.Dataset):
        check_loadable({POOLS_ENTRY: entry}, path, file.id.get_filesize())
    try:
        pools = parse_pools(entry[()])  # type: ignore[index]
    except (AttributeError, LookupError, TypeError, ValueError, RecursionError) as error:
        raise FormatError(f"{path}: metadata/{POOLS_ENTRY}, which format 2 needs, is missing or damaged") from error
    if len(by_field(pools)) < sum(len(pool.names) for pool in pools):
        raise FormatError(f"{path}: metadata/{POOLS_ENTRY} is damaged: it names a field twice")
    return pools


def _parsed(entry: dict[str, Any]) -> Pool:
    field = Field(np.dtype(str(entry["dtype"])), tuple(entry["shape"]))
    pool = Pool(tuple(map(str.__str__, entry["fields"])), field, entry["axis"], entry["count"], bool(entry["encoded"]))
    is_sound = (
        pool.names
        and all(type(size) is int and size > 0 for size in (*field.shape, pool.count))
        and field.dtype.kind in NUMERIC_KINDS
        and field.row_bytes <= MOST_ROW_BYTES
        and pool.axis in (FIRST, LAST)
        and not field.shape[pool.axis] % pool.count
        and (not pool.encoded or is_picture(pool.frame))
    )
    if not is_sound:
        raise ValueError("its types don't fit")
    return pool
