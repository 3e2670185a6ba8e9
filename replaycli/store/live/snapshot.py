"""Reads a live file as the finished file that closing it now would give, even while a writer appends to it."""

import os
import weakref
import zlib
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from replaycli.episodes.numbering import ID_GAP
from replaycli.errors import InputError, cause_of
from replaycli.public import public
from replaycli.schema import DEFAULT_PARTITION_RULE, Array, Block, in_standard_order
from replaycli.store.atomic import atomic_output
from replaycli.store.file_buffer import FileBuffer
from replaycli.store.live.contents import Contents, RingBuffer
from replaycli.store.live.frame_rings import PoolSizes
from replaycli.store.live.lock import has_writer
from replaycli.store.live.rings import IDS_PER_STREAM, INT64, Rings, build_rings, live_rings
from replaycli.store.live.settings import ENTRY
from replaycli.store.live.state import State, fence
from replaycli.store.metadata import Metadata
from replaycli.store.storage import Storage
from replaycli.store.temporary import scratch
from replaycli.store.writer import with_storage_options, write_file

OPEN_ATTEMPTS = 3
COPY_ATTEMPTS = 100
COPY_SPARE_ROWS, COPY_SPARE_FRAMES = 1 << 14, 1 << 10

_Live = TypeVar("_Live")
# In a forked child, keeps the garbage collector from removing the parent's temporary files.
_inherited: list[ExitStack] = []


@public
class Snapshot(RingBuffer):
    """The rows in episode order, with the environments' ids run together, and `serial` unless it just counts up."""

    # Old pickles have none.
    _fingerprint: int | None = None

    def __init__(self, path: Path, rings: Rings, location: Path) -> None:
        self.path, self._location, self._identity = path, location.absolute(), rings.identity
        self._absolute_path = path.absolute()
        self._state = state = rings.state()
        self._open: Contents | None = Contents(rings, state)
        self.on_close: Callable[[], object] | None = None
        self._fingerprint = _fingerprint_of(self._open)
        fields = rings.fields(state)
        self._id_shifts, counts_up = self._scan_numbering(self._open)
        self.fields = fields if counts_up else in_standard_order(fields | {"serial": INT64})

    @property
    def metadata(self) -> Metadata:
        rings = self._contents().rings
        values = {**rings.metadata.values, ENTRY: rings.settings.to_json(rings.counters(self._state))}
        default = DEFAULT_PARTITION_RULE if "costs" in self.fields else None
        rule = rings.metadata.partition_rule if rings.settings.fields_known else None
        return replace(rings.metadata, values=values, partition_rule=rule or default)

    def write(self, path: Path) -> None:
        """As a finished file, which replaces whatever is there."""
        with atomic_output(Path(path), force=True) as draft:
            write_finished(self, draft)

    def close(self) -> None:
        self._open = None
        if self.on_close is not None:
            self.on_close()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_state": tuple(self._state), "_open": None, "on_close": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _state=State(*state["_state"]))

    def _contents(self) -> Contents:
        if self._open is None:
            rings = Rings(self._location, shown_as=self.path) if self._location.exists() else None
            if (
                rings is None
                or (rings.identity, rings.state()) != (self._identity, self._state)
                or self._fingerprint not in (None, _fingerprint_of(Contents(rings, self._state)))
            ):
                raise InputError(f"{self.path} has changed since it was opened; open it again")
            self._open = Contents(rings, self._state)
        return self._open

    def _read_slots(self, contents: Contents, slots: Array, names: list[str]) -> Block:
        block = super()._read_slots(contents, slots, names)
        if "episode_ids" in block and self._id_shifts is not None:
            block["episode_ids"] += self._id_shifts.take(block["episode_ids"] // IDS_PER_STREAM)
        return block

    def _scan_numbering(self, contents: Contents) -> tuple[Array | None, bool]:
        """What to add to each stream's ids, and whether the serial numbers count up to the last that was given."""
        state, rows = contents.state, contents.state.rows
        if not rows:
            return None, True
        places = np.array([0, rows - 1]) if contents.in_arrival_order else np.arange(rows)
        block = RingBuffer._read_slots(self, contents, contents.slots_at(places), ["episode_ids", "serial"])
        counts_up = np.array_equal(block["serial"], places + (state.next_serial - rows))
        ids = block["episode_ids"]
        if ids[-1] < IDS_PER_STREAM:
            return None, counts_up
        streams, firsts = np.unique(ids // IDS_PER_STREAM, return_index=True)
        lows, highs = ids[firsts], ids[np.append(firsts[1:], len(ids)) - 1]
        spans = highs - lows + ID_GAP
        shifts = np.zeros(streams[-1] + 1, np.int64)
        shifts[streams] = lows[0] % IDS_PER_STREAM + spans.cumsum() - spans - lows
        return shifts, counts_up


def open_snapshot(path: Path) -> Snapshot | None:
    """A snapshot of a live file; None if the file is not live.

    Without a writer, the rows are read where they are. With one, they are copied to a temporary file first.
    """
    if (rings := live_rings(path)) is None:
        return None
    if has_writer(path) is False:
        return Snapshot(path, rings, path)
    return copied_snapshot(rings, path)


def copied_snapshot(rings: Rings, path: Path, folder: Path | None = None) -> Snapshot:
    """The rows that `rings` hold now, in a temporary file that lasts as long as the snapshot, perhaps in `folder`."""
    with ExitStack() as stack:
        try:
            location = stack.enter_context(scratch(folder, folder=True)) / "snapshot.h5"
            copy = _copy(rings, location, path)
        except (OSError, RuntimeError) as error:
            if folder is not None:
                raise
            raise InputError(
                f"can't copy {path}, which is being written, to the temporary folder: {cause_of(error)}; "
                "TMPDIR names another"
            ) from error
        snapshot = Snapshot(path, copy, location)
        snapshot.on_close = close_when_collected(snapshot, stack)
    return snapshot


def open_finished_or_live(
    path: Path, open_live: Callable[[Path], _Live | None], *, mapped: bool = True
) -> FileBuffer | _Live:
    """A finished file, or else what `open_live` makes of it. A writer may turn one into the other at any moment."""
    for _ in range(OPEN_ATTEMPTS):
        try:
            return FileBuffer(path, mapped=mapped)
        except InputError:
            if path.exists() and (live := open_live(path)) is not None:
                return live
    return FileBuffer(path, mapped=mapped)


def finished_copy(path: Path, stack: ExitStack) -> Path | None:
    """A live file's rows in an ordinary, temporary file; None if it is not live."""
    if (snapshot := open_snapshot(path)) is None:
        return None
    with snapshot:
        copy = stack.enter_context(scratch(folder=True)) / path.name
        snapshot.write(copy)
    return copy


def close_when_collected(owner: object, stack: ExitStack) -> Callable[[], object]:
    """Keep the stack open until the owner is gone, or the result is called. A forked child never closes it."""
    process, kept = os.getpid(), stack.pop_all()
    return weakref.finalize(owner, lambda: kept.close() if os.getpid() == process else _inherited.append(kept))


def write_finished(snapshot: Snapshot, draft: Path) -> str:
    """Write `draft` as a finished file, and give its checksum. It starts no thread, so an exit handler can use it."""
    settings = snapshot._contents().rings.settings
    storage = Storage(store_once=settings.store_once).or_else(Storage(settings.compression))
    metadata = with_storage_options(snapshot.metadata, storage, None)
    return write_file(draft, snapshot.fields, snapshot.blocks(), len(snapshot), storage, lambda: metadata).checksum


def _fingerprint_of(contents: Contents) -> int:
    """A checksum of the newest rows: another run's file can have the inode of a deleted one, and as many rows."""
    rings, (lo, hi) = contents.rings, contents.state.span(0)
    block = rings.gatherer([name for name in rings.types if name != "priorities"])(rings.slots(0, max(lo, hi - 4), hi))
    return zlib.crc32(b"".join(rows.tobytes() for rows in block.values()))


def _copy(rings: Rings, location: Path, path: Path) -> Rings:
    copy = None
    for attempt in range(COPY_ATTEMPTS):
        state = rings.state()
        spans = [hi - lo for lo, hi in map(state.span, (0, 1))]
        if (
            copy is None
            or spans[0] > copy.sizes[0]
            or spans[1] > copy.sizes[1]
            or not copy.labels.catch_up(rings.types)
        ):
            location.unlink(missing_ok=True)
            main, marked = (min(rings.sizes[ring], spans[ring] + COPY_SPARE_ROWS) for ring in (0, 1))
            copy = build_rings(
                location, rings.types, (main, marked), _pool_sizes(rings, state), rings.settings, rings.metadata
            )
            continue
        copied = _copy_rows(rings, copy, state)
        if any(
            one.in_use(ring, *copied.span(ring)) > one.sizes[ring] for one in copy.pools.values() for ring in (0, 1)
        ):
            copy = None
        # A small ring can turn over while it is copied. Later attempts accept less of it.
        elif copied.rows >= state.rows * (1 - (attempt + 1) / (COPY_ATTEMPTS + 1)):
            copy.commit(copied)
            copy.run = rings.run
            return copy
    raise InputError(f"{path} evicts its rows faster than they can be copied; try again")


def _pool_sizes(rings: Rings, state: State) -> PoolSizes:
    """Room for the frames that are in use, and for some that come before they are copied."""
    sizes = {}
    for pool, frames in rings.pools.items():
        in_use = (max(frames.in_use(ring, *state.span(ring)), 0) for ring in (0, 1))
        main, marked = (
            min(size, used + used // 4 + COPY_SPARE_FRAMES) for size, used in zip(frames.sizes, in_use, strict=True)
        )
        sizes[pool] = main, marked
    return sizes


def _copy_rows(rings: Rings, copy: Rings, state: State) -> State:
    """Copy the rows of `state`, and give the state of those that the writer did not reach first."""
    los = []
    for ring in (0, 1):
        lo, hi = state.span(ring)
        for first, _ in rings.copy_to(copy, ring, lo, hi):
            fence()
            if (now := rings.state().span(ring)[0]) > first:
                lo = min(now, hi)
        los.append(lo)
    copied = state._replace(lo=los[0], marked_lo=los[1])
    if copy.retired is None:
        return copied
    return copied._replace(holes=int(copy.is_hole(copy.slots(0, *copied.span(0)), copied).sum()))
