"""Follows a live buffer from file to file, as its writer grows, closes and resumes it, and never to another buffer.

Buffers are told apart by an id, and by their rows: in a buffer and its copies, a serial number stands for one row.
"""

import os
import zlib
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from replaycli.card import Card
from replaycli.errors import InputError, cause_of
from replaycli.parts import agents_in, owners_of
from replaycli.schema import Array, Block, known_name, root_of
from replaycli.store.buffer import Buffer
from replaycli.store.file_buffer import FileBuffer
from replaycli.store.live.loader import load_rings
from replaycli.store.live.rings import IN_MEMORY, INT64, Rings, live_rings
from replaycli.store.live.settings import StoredCounters, stored_settings
from replaycli.store.live.snapshot import close_when_collected, open_finished_or_live
from replaycli.store.live.state import CLOSED, MOVED
from replaycli.store.temporary import scratch

SAMPLED_ROWS = 64

BufferId = int | str | None
"""A buffer's run number, or else the checksum that it was closed with. None stands for any buffer."""
Fingerprints = dict[int, int]
"""The checksums of some rows, by serial number."""


class FileTracker:
    """Finds the newest file of a buffer whose mapped one was replaced."""

    def __init__(self, path: Path, location: Path, buffer_id: BufferId) -> None:
        self.path, self.location, self.buffer_id = path, location, buffer_id
        # By place: the file that was last seen there, and whether it is this buffer's. It had no newer rows.
        self._seen: dict[Path, tuple[tuple[int, ...], bool]] = {}

    def newest(self, rings: Rings) -> Rings:
        """The buffer's newest rings, which may be these. Asking again costs one `stat`, until the file changes."""
        for place in rings.places(self.location):
            if (found := self._find_at(place, rings)) is not None:
                self.location = place
                return found
        if rings.state().flags & CLOSED and rings.mapped:
            return rings
        if self.path == IN_MEMORY:
            raise InputError("this forked copy can't reach its writer's memory any more; give the buffer a path")
        raise InputError(f"{self.path} goes on in a file that is no longer there; open that one to follow it")

    def first(self) -> Rings:
        """The rings of whichever buffer is at the path, which is the one to follow from now on."""
        file = open_finished_or_live(self.path, live_rings)
        if isinstance(file, Rings):
            self.buffer_id = file.run or None
            return file
        with file:
            self.buffer_id = _counters(file).run or file.checksum
            return self._temporary_rings(file)

    def record_final_rows(self, rings: Rings) -> None:
        """Cache that the file has just these rows, so that no daemon thread reopens it at exit, and hangs in HDF5."""
        if rings.mapped:
            with suppress(OSError):
                self._seen[self.location] = _stamp(self.location.stat(), rings), True

    def _find_at(self, place: Path, rings: Rings) -> Rings | None:
        """The newest rings, if the buffer is at this place; otherwise None."""
        try:
            status = place.stat()
        except OSError:
            return None
        if (status.st_dev, status.st_ino) == rings.identity and rings.mapped:
            return rings
        stamp, seen = _stamp(status, rings), self._seen.get(place)
        if seen is not None and seen[0] == stamp:
            return rings if seen[1] else None
        found = self._open(place, rings)
        if found is None or found is rings:
            self._seen[place] = stamp, found is rings
        return found

    def _open(self, place: Path, rings: Rings) -> Rings | None:
        given = rings.state().next_serial
        try:
            file = open_finished_or_live(place, live_rings)
        except (InputError, FileNotFoundError):
            return None
        # Without an id, all that shows a closed buffer to have been resumed is another step in the history.
        unproven = self.buffer_id is None and rings.state().flags & CLOSED and rings.mapped
        ours = is_same_buffer(file, self.buffer_id, fingerprints_of(rings)) and not (
            unproven and len(file.metadata.history) <= len(rings.metadata.history)
        )
        if isinstance(file, Rings):
            return file if ours and file.state().next_serial >= given else None
        with file:
            if not ours:
                return None
            newer = _counters(file).next_serial > given
            return self._temporary_rings(file) if newer or not rings.mapped else rings

    def _temporary_rings(self, file: FileBuffer) -> Rings:
        """For rows that were added and closed since the last look. Only rings give them their serial numbers."""
        settings, counters = stored_settings(file.metadata, file.path)
        with ExitStack() as stack:
            try:
                copy = stack.enter_context(scratch(folder=True)) / "rings.h5"
                rings = load_rings(file, copy, settings, file.metadata, counters)
            except (OSError, RuntimeError) as error:
                raise InputError(
                    f"can't copy {self.path} to the temporary folder: {cause_of(error)}; TMPDIR names another"
                ) from error
            rings.flag_replaced(MOVED | CLOSED)
            close_when_collected(rings, stack)
        return rings


class ReplacedBuffer(Buffer):
    """A pickled live buffer whose path another has taken. It refuses each use, but the rest of a checkpoint loads."""

    def __init__(self, path: Path, pickled: tuple[Any, ...]) -> None:
        self.path, self._pickled = path, pickled

    def __reduce__(self) -> tuple[Any, ...]:
        return self._pickled

    def close(self) -> None:
        """It holds nothing."""

    def __repr__(self) -> str:
        return f"<replaycli buffer {str(self.path)!r}, whose path another has taken>"

    def _refuse(self, *_: object) -> NoReturn:
        raise InputError(
            f"{self.path} is not the live buffer that was pickled: a pickle holds no rows, only the path, and another "
            "buffer has taken that; put the first one back and load the pickle again, or use replaycli.open"
        )

    __len__ = _read = _gatherer = _episode_bounds = _refuse  # type: ignore[assignment]
    fields = metadata = property(_refuse)


def is_same_buffer(file: Rings | Buffer, buffer_id: BufferId, rows: Fingerprints) -> bool:
    """Whether this is the buffer that had that id and those rows, or an earlier copy of it.

    The id alone won't do: a copy may be older than it, and runs that start from copies of one file share it.
    """
    given = _counters(file).next_serial
    same = _same_rows(file, given, rows)
    return same is not False if has_id(file, buffer_id) else bool(same) and given <= max(rows) + 1


def has_id(file: Rings | Buffer, buffer_id: BufferId) -> bool:
    """Whether this is the buffer with that id, or was made from it."""
    if isinstance(buffer_id, str):
        return any(step.get("checksum") == buffer_id for step in file.metadata.history)
    return buffer_id is None or buffer_id == _counters(file).run


def fingerprints_of(rings: Rings) -> Fingerprints:
    """Those of `SAMPLED_ROWS` rows, spread from the oldest to the newest."""
    return _ring_fingerprints(rings, None) if rings.mapped else {}


def _same_rows(file: Rings | Buffer, next_serial: int, wanted: Fingerprints) -> bool | None:
    """Whether the file has the same rows under those numbers; None if it has none of them."""
    history = file.metadata.history
    # An edit may have renumbered or changed the rows.
    if not wanted or not history or history[-1].get("command") not in ("create", "append"):
        return None
    if isinstance(file, Rings):
        found = _ring_fingerprints(file, list(wanted))
    else:
        stored = file.fields.get("serial") == INT64
        serials = file.read(fields=["serial"])["serial"] if stored else np.arange(next_serial - len(file), next_serial)
        rows = np.flatnonzero(np.isin(serials, list(wanted)))
        found = _checksums(serials[rows], file[rows], file.metadata.card)
    return found.items() <= wanted.items() if found else None


def _ring_fingerprints(rings: Rings, wanted: list[int] | None) -> Fingerprints:
    slots = rings.held(state := rings.state())
    serials = rings.columns["serial"].take(slots)
    if wanted is not None:
        slots = slots[np.isin(serials, wanted)]
    elif len(slots):
        slots = slots[np.append(np.linspace(0, len(slots) - 1, SAMPLED_ROWS, dtype=np.int64), serials.argmax())]
    block = rings.gatherer(list(rings.types))(slots)
    if (lost := rings.overwritten(slots, state)) is not None:
        block = {name: values[~lost] for name, values in block.items()}
    return _checksums(block["serial"], block, rings.metadata.card)


def _checksums(serials: Array, block: Block, card: Card) -> Fingerprints:
    """An absent agent takes no part, since rows gain its fields when it joins."""
    names = sorted(name for name in block if root_of(name) in ("observations", "actions"))
    known = {name: block[flag] for name in owners_of(names, agents_in(card)) if (flag := known_name(name)) in block}
    return {
        serial: zlib.crc32(
            b"".join(block[name][row].tobytes() for name in names if name not in known or known[name][row])
        )
        for row, serial in enumerate(serials.tolist())
    }


def _stamp(status: os.stat_result, rings: Rings) -> tuple[int, ...]:
    """A key for a file and the rows that it was compared with, since threads may ask with different ones."""
    return status.st_ino, status.st_size, status.st_ctime_ns, rings.state().next_serial


def _counters(file: Rings | Buffer) -> StoredCounters:
    return file.counters(file.state()) if isinstance(file, Rings) else stored_settings(file.metadata, file.path)[1]
