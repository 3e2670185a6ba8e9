"""Takes a snapshot of a live file, which a writer may be appending to at the same time."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import TypeVar

from replaycli.errors import InputError
from replaycli.store.atomic import cause_of
from replaycli.store.file_buffer import FileBuffer
from replaycli.store.live.lock import has_writer
from replaycli.store.live.rings import Rings, build_rings, live_rings
from replaycli.store.live.snapshot import Snapshot
from replaycli.store.live.state import State, fence
from replaycli.store.scratch import scratch

OPEN_ATTEMPTS = 3
COPY_ATTEMPTS = 100
COPY_SPARE_ROWS = 1 << 14

_Live = TypeVar("_Live")
# In a forked child, keeps the garbage collector from removing the parent's temporary files.
_inherited: list[ExitStack] = []


def open_snapshot(path: Path) -> Snapshot | None:
    """Without a writer, the rows are read where they are. With one, they are copied to a temporary file first.

    None if the file is not live.
    """
    if (rings := live_rings(path)) is None:
        return None
    if has_writer(path) is False:
        return Snapshot(path, rings, path)
    with ExitStack() as stack:
        try:
            location = stack.enter_context(scratch(folder=True)) / "snapshot.h5"
            copy = _copy(rings, location, path)
        except (OSError, RuntimeError) as error:
            raise InputError(
                f"can't copy {path}, which is being written, to the temporary folder: {cause_of(error)}; "
                "TMPDIR names another"
            ) from error
        snapshot = Snapshot(path, copy, location)
        snapshot.on_close = close_with(snapshot, stack)
    return snapshot


def open_either(path: Path, open_live: Callable[[Path], _Live | None], *, mapped: bool = True) -> FileBuffer | _Live:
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


def close_with(owner: object, stack: ExitStack) -> Callable[[], object]:
    """Keep the stack open until the owner is gone, or the result is called. A forked child never closes it."""
    process, kept = os.getpid(), stack.pop_all()
    return weakref.finalize(owner, lambda: kept.close() if os.getpid() == process else _inherited.append(kept))


def _copy(rings: Rings, location: Path, path: Path) -> Rings:
    copy = None
    for attempt in range(COPY_ATTEMPTS):
        state = rings.state()
        spans = [hi - lo for lo, hi in map(state.span, (0, 1))]
        if copy is None or spans[0] > copy.sizes[0] or spans[1] > copy.sizes[1]:
            location.unlink(missing_ok=True)
            main, marked = (min(rings.sizes[ring], spans[ring] + COPY_SPARE_ROWS) for ring in (0, 1))
            copy = build_rings(location, rings.types, (main, marked), rings.settings, rings.metadata)
            continue
        copied = _copy_rows(rings, copy, state)
        # A small ring can turn over while it is copied. Later attempts settle for less of it.
        if copied.rows >= state.rows * (1 - (attempt + 1) / (COPY_ATTEMPTS + 1)):
            copy.commit(copied)
            copy.run = rings.run
            return copy
    raise InputError(f"{path} evicts its rows faster than they can be copied; try again")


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
