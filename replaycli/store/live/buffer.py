"""The buffer that a training loop appends to."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from replaycli.errors import OutputError, RowIndexError, UsageError
from replaycli.schema import Array, Block, Field
from replaycli.store.atomic import cause_of
from replaycli.store.buffer import Buffer
from replaycli.store.live.appender import Appender
from replaycli.store.live.contents import Contents, RingBuffer
from replaycli.store.live.copying import open_either
from replaycli.store.live.lanes import resets_next_step
from replaycli.store.live.rings import NotLiveError, Rings
from replaycli.store.live.snapshot import Snapshot
from replaycli.store.live.state import MOVED
from replaycli.store.metadata import Metadata


class LiveBuffer(RingBuffer):
    """From `replaycli.create`, or `replaycli.open(path, "a")`. A row that was added survives a kill of the process.

    It reads like any buffer, with rows numbered from 0 in episode order. A batch's `indices` are serial numbers
    instead, which stay with their rows: see `serials` and `by_serial`. A copy in another process, forked or pickled,
    follows the writer but can't write.
    """

    def __init__(self, path: Path, rings: Rings, appender: Appender | None) -> None:
        self.path, self._location = path, path.absolute()
        self._appender, self._closed = appender, False
        self._last = Contents(rings, rings.state())
        self._mutex = threading.Lock()

    @property
    def fields(self) -> Mapping[str, Field]:  # type: ignore[override]
        """Empty until they are known, from `fields=` or from the first row."""
        rings = self._rings()
        return rings.fields(rings.state()) if rings.settings.fields_known else {}

    @property
    def metadata(self) -> Metadata:
        return self._rings().metadata

    @property
    def capacity(self) -> int | None:
        """The most rows that it holds, besides those of the partition's own ring; None if it grows."""
        return self._rings().settings.capacity

    @property
    def serials(self) -> Array:
        """Each row's serial number: how many rows were stored before it."""
        contents = self._contents()
        return self._read_slots(contents, contents.all_slots(), ["serial"])["serial"]

    def by_serial(self, serials: ArrayLike) -> Block:
        """The rows that a batch's `indices` stand for."""
        wanted, contents = np.asarray(serials), self._contents()
        if wanted.size and wanted.dtype.kind not in "iu":
            raise RowIndexError(f"serial numbers must be integers, not {wanted.dtype}")
        slots, present = contents.find(wanted.astype(np.int64).reshape(-1))
        if not present.all():
            raise RowIndexError(f"{self.path} has no row with the serial number {wanted.flat[present.argmin()]} now")
        return self._read_slots(contents, slots.reshape(wanted.shape), list(self.fields))

    def add(self, **row: Any) -> None:
        """Append one row, given by field name. A terminal or a timeout ends its episode.

        `timeouts` is false if left out, and `priorities` the largest so far. A row that does not fit is refused whole.
        """
        appender = self._writer()
        with self._mutex:
            appender.add(row)

    def extend(self, **rows: Any) -> None:
        """Append consecutive rows, as arrays with a leading row axis. If one is refused, all are.

        Rows read from another buffer can bring their `episode_ids` and `episode_steps`, which keeps their gaps.
        """
        appender = self._writer()
        with self._mutex:
            appender.extend(rows)

    def add_step(self, *, autoreset: object = "next_step", **rows: Any) -> None:
        """Append one row from each parallel environment, as arrays with a leading environment axis.

        With `next_step`, gymnasium's default, the step after an episode's end only resets, and its row is left out.
        With `same_step` or `disabled` all rows are kept, and an episode's last must bring its true next observation.
        """
        appender, skips = self._writer(), resets_next_step(autoreset)
        with self._mutex:
            appender.add_step(rows, resets_next_step=skips)

    def flush(self) -> None:
        """Wait until the rows and their priorities are on the disk."""
        try:
            self._writer().rings.sync()
        except OSError as error:
            raise OutputError(f"can't write {self.path}: {cause_of(error)}") from error

    def clear(self) -> None:
        """Evict every row. Serial numbers, and the episode under way, carry on."""
        appender = self._writer()
        with self._mutex:
            appender.clear()

    def close(self) -> None:
        """Turn the file into an ordinary one. If that fails, it stays live, with all its rows."""
        if self._appender is None or not self._appender.lock.held:
            return
        with self._mutex:
            rings, lock = self._contents().rings, self._appender.lock
            try:
                with lock.replacing(), Snapshot(self.path, rings, self._location) as rows:
                    rows.write(self._location)
            finally:
                self._appender, self._closed = None, True
                lock.release()

    def __reduce__(self) -> tuple[Any, ...]:
        return _follow, (self._location,)

    def _checked(self, key: Any) -> Array:
        try:
            return super()._checked(key)
        except RowIndexError as error:
            raise RowIndexError(f"{error} (for the indices of a batch, use by_serial)") from None

    def _writer(self) -> Appender:
        if self._appender is not None and self._appender.lock.held:
            return self._appender
        if self._closed:
            raise UsageError(f"{self.path} is closed; replaycli.open(path, 'a') carries on with it")
        raise UsageError(f"this copy of {self.path} can only read: the process that opened it is its one writer")

    def _rings(self) -> Rings:
        rings = self._last.rings if self._appender is None else self._appender.rings
        if rings.state().flags & MOVED and (rings := self._last.rings).state().flags & MOVED:
            with suppress(NotLiveError, FileNotFoundError):
                rings = Rings(self._location, shown_as=self.path)
                self._last = Contents(rings, rings.state())
        return rings

    def _contents(self) -> Contents:
        rings, last = self._rings(), self._last
        if (state := rings.state()) is not last.state or rings is not last.rings:
            self._last = last = Contents(rings, state)
        return last


def _follow(path: Path) -> Buffer:
    """A copy that only reads; or the finished file, if the writer has closed it."""

    def follower(path: Path) -> LiveBuffer | None:
        with suppress(NotLiveError):
            return LiveBuffer(path, Rings(path), None)
        return None

    return open_either(path, follower)


# Samplers reach a live buffer's insides through these functions, which keeps them off the public class.


def contents_of(live: LiveBuffer) -> Contents:
    """The very same object for as long as nothing has changed."""
    return live._contents()


def save_priorities(live: LiveBuffer, rings: Rings, slots: Array, raw: Array) -> None:
    """Store priorities, which also makes them a field. A copy that can't write stores nothing."""
    appender = live._appender
    if appender is not None and appender.lock.held:
        with live._mutex:
            if appender.rings is rings:
                appender.prioritize(slots, raw)
