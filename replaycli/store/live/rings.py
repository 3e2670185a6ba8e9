"""A live file, mapped: one array of slots for each column. HDF5 lays it out once, and never writes to it again."""

from __future__ import annotations

import errno
import math
import mmap
import os
import tempfile
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import h5py
import numpy as np

from replaycli.errors import FormatError
from replaycli.schema import Array, Block, Field, format_errors, in_standard_order
from replaycli.store.buffer import Gather, block_rows
from replaycli.store.frames.pools import Pool, by_field
from replaycli.store.hdf5 import create_hdf5, datasets_in, member, reading, subgroup
from replaycli.store.heaps import check_heaps
from replaycli.store.live.frame_rings import SPAN, FrameRings, PoolSizes, pool_group, spans_name
from replaycli.store.live.label_log import LabelLog, make_room
from replaycli.store.live.lock import identity_at, last_path
from replaycli.store.live.settings import ENTRY, Settings, StoredCounters, parse_settings
from replaycli.store.live.state import CLOSED, MOVED, PRIORITIZED, RECORD_BYTES, REORDERS, State, StateRecord, fence
from replaycli.store.metadata import Metadata, pools_in, read_metadata, write_metadata

IN_MEMORY = Path("<memory>")
"""What messages call a buffer that has no file."""
GROUP = "live"
ROWS = "live/rows/"
ALIGNMENT = 64
IDS_PER_STREAM = 10**12
"""The episode ids of each source of rows start at a multiple of this: see `numbering`."""
NEVER = np.iinfo(np.int64).max
INT64 = Field(np.dtype(np.int64))
OWN_COLUMNS = {
    "episode_ids": INT64,
    "episode_steps": Field(np.dtype(np.int32)),
    "priorities": Field(np.dtype(np.float64)),
    "serial": INT64,
}
"""What the buffer fills in itself."""


class NotLiveError(FormatError):
    """The file is a finished one, perhaps only since a moment ago."""


class Rings:
    """The columns and state of a live file. Ring 0, the main one, has the first slots, and the partition's the rest."""

    def __init__(self, path: Path | IO[bytes], *, writable: bool = False, shown_as: Path | None = None) -> None:
        shown_as, self._writable = shown_as or (path if isinstance(path, Path) else IN_MEMORY), writable
        self.columns: dict[str, Array] = {}
        """The column of a pool's field holds the counts of its frames."""
        self.pools: dict[Pool, FrameRings] = {}
        self.retired: Array | None = None
        """A row of the main ring is a hole once `lo` has passed this."""
        # HDF5 and the map share one descriptor, in case the file is replaced meanwhile.
        with path.open("r+b" if writable else "rb") if isinstance(path, Path) else path as stream, reading(shown_as):
            with h5py.File(stream, "r") as file:
                if metadata := subgroup(file, "metadata", shown_as):
                    check_heaps(datasets_in(metadata, shown_as).values(), stream)
                self._pools = pools_in(file, shown_as)
                if GROUP not in file:
                    raise NotLiveError(f"{shown_as} is not a live buffer")
                datasets = datasets_in(member(file, GROUP, shown_as), shown_as)
                self._layout = {name: _layout_of(dataset, shown_as) for name, dataset in datasets.items()}
                types = {name[5:]: Field.of(dataset) for name, dataset in datasets.items() if name.startswith("rows/")}
                if any(types.get(name) != pool.numbers for name, pool in by_field(self._pools).items()):
                    raise FormatError(f"{shown_as} is a damaged live buffer: its rows don't fit its pools")
                types |= {name: pool.field for name, pool in by_field(self._pools).items()}
                self.metadata = _with_prefix(read_metadata(file, shown_as, [ROWS + name for name in types]), ROWS, "")
                self.labels = LabelLog(file, in_standard_order(types), shown_as)
            self.settings, _ = parse_settings(self.metadata.values[ENTRY], shown_as)
            arrays = self._map(stream)
            status = os.fstat(stream.fileno())
        self.identity = status.st_dev, status.st_ino
        if found := self._find_damage(arrays["state"]):
            raise FormatError(f"{shown_as} is a damaged live buffer: {'; '.join(found)}")

    @property
    def types(self) -> dict[str, Field]:
        """Each column's type. Its table has the text of the rows of any state that was read before."""
        return self.labels.fields()

    @property
    def pool_sizes(self) -> PoolSizes:
        return {pool: frames.sizes for pool, frames in self.pools.items()}

    @property
    def run(self) -> int:
        """See `StateRecord.run`."""
        return self._record.run[0]

    @run.setter
    def run(self, number: int) -> None:
        self._record.run[0] = number

    @property
    def mapped(self) -> bool:
        return not self._memory.closed

    def flag_replaced(self, flags: int) -> None:
        """Set `MOVED` and `CLOSED` as they are in `flags`."""
        state, both = self.state(), MOVED | CLOSED
        if state.flags & both != flags:
            self._record.commit(state._replace(flags=state.flags & ~both | flags))

    def places(self, expected: Path) -> Iterator[Path]:
        """Where to look for the file, or for the one that replaced it."""
        yield expected
        if self.mapped and (place := last_path(self.descriptor)) and place != expected:
            yield place

    def find(self, expected: Path) -> Path | None:
        """The file's path, also after a rename; None if it was deleted or replaced."""
        return next((place for place in self.places(expected) if identity_at(place) == self.identity), None)

    def map(self, path: Path) -> None:
        """Undo `unmap`."""
        with path.open("r+b" if self._writable else "rb") as stream:
            self._map(stream)

    def unmap(self) -> None:
        """Let go of the file, and keep only its state. Nobody may hold on to a column."""
        offset = self._layout["state"][0]
        self._use_record(StateRecord(bytearray(self._memory[offset : offset + RECORD_BYTES]), 0))
        self.labels.fields()
        self.labels.memory = None
        self.columns.clear()
        self.pools.clear()
        self.retired = None
        try:
            self._memory.close()
        except BufferError:
            raise PermissionError("another thread is reading it") from None
        self._close_descriptor()

    def fields(self, state: State) -> dict[str, Field]:
        """The columns that users see."""
        hidden = ("serial",) if state.flags & PRIORITIZED else ("serial", "priorities")
        return {name: field for name, field in self.types.items() if name not in hidden}

    def counters(self, state: State) -> StoredCounters:
        return StoredCounters(state.next_serial, (state.hi, state.marked_hi), state.top_priority, self.run)

    def slots(self, ring: int, start: int, stop: int) -> Array:
        """Where a ring keeps the rows that it counts from `start` up to `stop`."""
        size, base = self.sizes[ring], self.sizes[0] if ring else 0
        first = start % size if size else 0
        if first + stop - start <= size:
            return np.arange(base + first, base + first + stop - start)
        return np.arange(start, stop) % size + base

    def held(self, state: State) -> Array:
        """The slots that hold rows, ring by ring and oldest first."""
        main = self.slots(0, state.lo, state.hi)
        if state.holes:
            main = main[~self.is_hole(main, state)]
        return np.concatenate([main, self.slots(1, *state.span(1))])

    def is_hole(self, main_slots: Array, state: State) -> Array:
        assert self.retired is not None
        return self.retired.take(main_slots) < state.lo

    def overwritten(self, slots: Array | list[Array], state: State) -> Array | None:
        """Which slots may no longer hold the row that they did in `state`; None if none. Ask after reading them."""
        if REORDERS:
            fence()
        now = self.state()
        if now.lo == state.lo and now.marked_lo == state.marked_lo:
            return None
        (main, marked), slots = self.sizes, np.concatenate(slots, axis=None) if isinstance(slots, list) else slots
        lost = (slots - state.lo) % main < now.lo - state.lo
        if marked:
            lost = np.where(
                slots < main, lost, (slots - main - state.marked_lo) % marked < now.marked_lo - state.marked_lo
            )
        return lost if lost.any() else None

    def gatherer(self, names: list[str]) -> Gather:
        columns, pools = self.columns, self.pools
        pooled = {pool: own for pool in pools if (own := [name for name in pool.names if name in names])}

        def gather(slots: Array) -> Block:
            block = {name: columns[name].take(slots, 0) for name in names}
            for pool, own in pooled.items():
                block.update(zip(own, pools[pool].rows(np.array([block[name] for name in own]), slots), strict=True))
            return block

        return gather

    def copy_to(self, target: Rings, ring: int, start: int, stop: int) -> Iterator[tuple[int, int]]:
        """Copy a ring's rows, oldest first, and yield each range that is done."""
        step = block_rows(self.types.values())
        for first in range(start, stop, step):
            last = min(first + step, stop)
            here, there = self.slots(ring, first, last), target.slots(ring, first, last)
            for name, column in self.columns.items():
                target.columns[name][there] = column.take(here, 0)
            for pool, frames in self.pools.items():
                frames.copy_to(target.pools[pool], ring, there)
            if not ring and self.retired is not None and target.retired is not None:
                target.retired[there] = self.retired.take(here)
            yield first, last

    def sync(self) -> None:
        self._memory.flush()

    def _map(self, stream: IO[Any]) -> dict[str, Array]:
        self._memory = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_WRITE if self._writable else mmap.ACCESS_READ)
        self.labels.memory = self._memory
        self.descriptor = os.dup(stream.fileno())
        self._close_descriptor = weakref.finalize(self, os.close, self.descriptor)
        # The program's own exit handlers may still close the buffer.
        self._close_descriptor.atexit = False
        arrays = {
            name: np.frombuffer(self._memory, dtype, math.prod(shape), offset).reshape(shape)
            for name, (offset, dtype, shape) in self._layout.items()
        }
        self.columns.update({name[5:]: array for name, array in arrays.items() if name.startswith("rows/")})
        self.sizes = _pair(arrays["sizes"])
        for pool in self._pools:
            frames, spans, sizes = (arrays[f"{pool_group(pool)}/{name}"] for name in ("frames", "spans", "sizes"))
            offset, self.columns[spans_name(pool)] = self._layout[f"{pool_group(pool)}/frames"][0], spans
            self.pools[pool] = FrameRings(pool, frames, spans, _pair(sizes), self.sizes, self._memory, offset)
        self.retired = arrays["retired"] if self.settings.evicts_episodes else None
        self._use_record(StateRecord(self._memory, self._layout["state"][0]))
        return arrays

    def _use_record(self, record: StateRecord) -> None:
        self._record, self.state, self.commit = record, record.read, record.commit

    def _find_damage(self, record: Array) -> list[str]:
        state, found = self.state(), format_errors(self.types)
        found += [f"{name} is not {field}" for name, field in OWN_COLUMNS.items() if self.types.get(name) != field]
        lengths = {len(column) for column in self.columns.values()}
        retired = self.sizes[0] if self.retired is None else len(self.retired)
        if lengths != {sum(self.sizes)} or retired != self.sizes[0] or self.sizes[0] < 1 or self.sizes[1] < 0:
            found.append("its arrays don't have the rings' sizes")
        found += [f"the pool of {pool.names[0]} is unsound" for pool, one in self.pools.items() if not one.is_sound()]
        spans = all(
            0 <= lo <= hi <= lo + size for size, (lo, hi) in zip(self.sizes, map(state.span, (0, 1)), strict=True)
        )
        most_holes = 0 if self.retired is None else state.hi - state.lo
        if record.nbytes < RECORD_BYTES or not spans or not 0 <= state.holes <= most_holes:
            found.append("its state record is impossible")
        return found


def live_rings(path: Path, *, writable: bool = False) -> Rings | None:
    """The rings of a live file; None if the file is a finished one."""
    try:
        return Rings(path, writable=writable)
    except NotLiveError:
        return None


def build_rings(
    path: Path | None,
    types: Mapping[str, Field],
    sizes: tuple[int, int],
    pools: PoolSizes,
    settings: Settings,
    metadata: Metadata,
) -> Rings:
    """Lay out a live file without rows in a temporary file, or for None in memory, to write to. Raises OSError."""
    slots = sum(sizes)
    shapes = {ROWS + name: ((slots, *field.shape), field.dtype) for name, field in types.items()}
    for pool, own in pools.items():
        shapes |= {ROWS + name: ((slots, pool.count), pool.numbers.dtype) for name in pool.names}
        shapes[spans_name(pool)] = (slots, *SPAN.shape), SPAN.dtype
        shapes[f"live/{pool_group(pool)}/frames"] = (sum(own), *pool.frame.shape), pool.frame.dtype
    if settings.evicts_episodes:
        shapes["live/retired"] = ((sizes[0],), INT64.dtype)
    place = path or _nameless_file(sum(math.prod(shape) * dtype.itemsize for shape, dtype in shapes.values()))
    with (
        create_hdf5(place, alignment=ALIGNMENT)
        if isinstance(place, Path)
        else h5py.File(place, "w", alignment_threshold=1, alignment_interval=ALIGNMENT)
    ) as file:
        file.create_dataset("live/state", data=np.zeros(RECORD_BYTES, np.uint8), track_times=False)
        file.create_dataset("live/sizes", data=np.array(sizes, np.int64), track_times=False)
        for pool, own in pools.items():
            file.create_dataset(f"live/{pool_group(pool)}/sizes", data=np.array(own, np.int64), track_times=False)
        values = {**metadata.values, ENTRY: settings.to_json()}
        for name, (shape, dtype) in shapes.items():
            creation = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
            creation.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
            file.create_dataset(name, shape, dtype, dcpl=creation, fill_time="never", track_times=False)
        write_metadata(file, _with_prefix(replace(metadata, values=values, checksums={}), "", ROWS), types, list(pools))
        make_room(file, types, slots * sum(field.row_bytes for field in types.values()))
    if path is not None:
        reserve_space(path)
    return Rings(place, writable=True)


def _nameless_file(size: int) -> IO[bytes]:
    """Memory that maps as a file does. As with `np.empty`, a page is taken when it is first written to."""
    try:
        # The system weighs such a map against the memory that it has, and not that of a file.
        mmap.mmap(-1, size).close()
    except (OSError, OverflowError):
        raise OSError(f"the rings need {size / 1e9:,.1f} GB, more than there is; lower the capacity") from None
    if hasattr(os, "memfd_create"):
        return os.fdopen(os.memfd_create("replaycli"), "r+b")
    return tempfile.TemporaryFile()


def reserve_space(path: Path) -> None:
    """Allocate the file's blocks. On a full disk, a store into a mapped page without one would kill the process."""
    if not hasattr(os, "posix_fallocate"):
        return
    with path.open("r+b") as stream:
        status, disk = os.fstat(stream.fileno()), os.fstatvfs(stream.fileno())
        # A failed attempt would fill the disk first, for everyone.
        if disk.f_blocks and status.st_size - status.st_blocks * 512 > disk.f_bavail * disk.f_frsize:
            raise OSError(f"the rings need {status.st_size / 1e9:,.1f} GB, more than is free; lower the capacity")
        try:
            os.posix_fallocate(stream.fileno(), 0, status.st_size)
        except OSError as error:
            if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL):
                raise


def _pair(sizes: Array) -> tuple[int, int]:
    main, marked = map(int, sizes)
    return main, marked


def _layout_of(dataset: h5py.Dataset, path: Path) -> tuple[int, np.dtype[Any], tuple[int, ...]]:
    """The byte offset, dtype and shape of a dataset that can be mapped."""
    offset, dtype = dataset.id.get_offset(), dataset.dtype
    if offset is None or not dtype.isnative or dtype.kind not in "biuf" or offset % 8:
        raise FormatError(f"{path}: another tool has rewritten {dataset.name}, which a live buffer can't survive")
    # h5py's dtypes equal numpy's own, but only those take its fastest copies.
    return offset, np.dtype(dtype.name), dataset.shape


def _with_prefix(metadata: Metadata, old: str, new: str) -> Metadata:
    """The metadata with its fields' attributes under the prefix `new` instead of `old`."""
    attributes = {
        owner if owner.partition("/")[0] in ("", "metadata") else new + owner.removeprefix(old): found
        for owner, found in metadata.attributes.items()
    }
    return replace(metadata, attributes=attributes)
