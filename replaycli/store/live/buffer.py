"""The buffer that a training loop appends to."""

from __future__ import annotations

import copy
import functools
import itertools
import os
import secrets
import threading
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from replaycli.arguments import checked_path
from replaycli.errors import OutputError, UsageError
from replaycli.public import checks_arguments, public
from replaycli.schema import Array, Block, Field
from replaycli.store.atomic import atomic_outputs, check_output, writing
from replaycli.store.buffer import Buffer, field_names
from replaycli.store.file_buffer import FileBuffer
from replaycli.store.live.appender import Appender
from replaycli.store.live.contents import Contents, FrozenView, OvertakenError, RingBuffer
from replaycli.store.live.fields import named
from replaycli.store.live.memory import MemoryFile, as_bytes, rings_from
from replaycli.store.live.resets import UNSTATED, resets_next_step
from replaycli.store.live.rings import Rings, live_rings
from replaycli.store.live.snapshot import Snapshot, copied_snapshot, open_finished_or_live, write_finished
from replaycli.store.live.state import CLOSED, MOVED, State
from replaycli.store.live.tracker import (
    BufferId,
    FileTracker,
    Fingerprints,
    ReplacedBuffer,
    fingerprints_of,
    has_id,
    is_same_buffer,
)
from replaycli.store.live.writer_file import WriterFile, deferred_signals

READ_ATTEMPTS = 20

_Arguments = ParamSpec("_Arguments")
_Read = TypeVar("_Read")
_Given = TypeVar("_Given")
_buffers: weakref.WeakSet[LiveBuffer] = weakref.WeakSet()


def _on_frozen_view(
    read: Callable[Concatenate[FrozenView, _Arguments], _Read],
) -> Callable[Concatenate[LiveBuffer, _Arguments], _Read]:
    """Make a read of several steps see the same rows in each. If a writer overtakes it, it starts again."""

    @functools.wraps(read)
    def retried(self: LiveBuffer, /, *arguments: _Arguments.args, **options: _Arguments.kwargs) -> _Read:
        # Names that come from a generator must last for a second try.
        if isinstance(options.get("fields"), Iterator):
            options["fields"] = list(options["fields"])  # type: ignore[call-overload]
        for _ in range(READ_ATTEMPTS - 1):
            with suppress(OvertakenError):
                return read(FrozenView(self.path, self._contents()), *arguments, **options)
        return read(FrozenView(self.path, self._contents()), *arguments, **options)

    return retried


@public
class LiveBuffer(RingBuffer):
    """From `replaycli.create`, or `replaycli.open(path, "a")`. A row that was added survives a kill of the process.

    It reads like any buffer, with rows numbered from 0 in episode order. A batch's `indices` are serial numbers
    instead, which stay with their rows: see `serials` and `by_serial`. A copy in another process, forked or pickled,
    follows the writer but can't write, as does `replaycli.open(path, "f")`. One in memory is pickled with its rows.
    """

    def __init__(self, tracker: FileTracker, rings: Rings, appender: Appender | None) -> None:
        self.path, self._absolute_path, self._tracker = tracker.path, tracker.location, tracker
        self._appender, self._file = appender, None if appender is None else appender.file
        self._in_memory = isinstance(self._file, MemoryFile)
        self._last = Contents(rings, rings.state())
        # A signal handler can close the buffer in the middle of any call, on the same thread.
        self._mutex, self._writing = threading.RLock(), False
        self._state_at_close: State | None = None
        self._unsaved: deque[tuple[Contents, Array, Array, Array]] = deque()
        _buffers.add(self)

    __getitem__ = _on_frozen_view(Buffer.__getitem__)
    read = _on_frozen_view(Buffer.read)
    episode = _on_frozen_view(Buffer.episode)
    to_pandas = _on_frozen_view(Buffer.to_pandas)
    checksum = property(_on_frozen_view(lambda view: view.checksum))

    def blocks(self, fields: Iterable[str] | None = None, *, rows: int | None = None) -> Iterator[Block]:
        """The rows that it has now, in order. It is an error if some are evicted before their turn."""
        names = field_names(self, fields)

        def begin(view: FrozenView) -> Iterator[Block]:
            blocks = view.blocks(names, rows=rows)
            return itertools.chain(list(itertools.islice(blocks, 1)), blocks)

        yield from _on_frozen_view(begin)(self)

    @property
    def fields(self) -> Mapping[str, Field]:  # type: ignore[override]
        """Empty until they are known, from `fields=` or from the first row. Tables of labels only ever grow."""
        rings = self._rings()
        return rings.fields(rings.state()) if rings.settings.fields_known else {}

    @property
    def capacity(self) -> int | None:
        """The most rows that it holds, besides those of the partition's own ring; None if it grows."""
        return self._rings().settings.capacity

    @property
    def serials(self) -> Array:
        """Each row's serial number: how many rows were stored before it."""
        return _on_frozen_view(FrozenView.serials)(self)

    def by_serial(self, serials: ArrayLike) -> Block:
        """The rows that a batch's `indices` stand for."""
        return _on_frozen_view(FrozenView.by_serial)(self, np.asarray(serials))

    def add(self, *values: Any, **row: Any) -> None:
        """Append one row, given by field name. A terminal or a timeout ends its episode.

        Values without names are the `observations`, `actions`, `rewards`, `next_observations`, `terminals` and
        `timeouts`, in that order.

        `timeouts` is false if left out, and `priorities` the largest so far. An extra field, such as an info key, may
        come and go. Text gets the next free code of its field when it first comes. A row that does not fit is
        refused whole. A terminal's next observation may be None, which makes its `next_known` false.

        `rewards`, `costs`, `terminals` and `timeouts` may be vectors or dicts, with a value for each agent, objective
        or constraint. Their parts are then stored beside the whole, as in `reward_parts`.
        """
        self._write(Appender.add, named(values, row) if values else row)

    def extend(self, source: Buffer | None = None, /, **rows: Any) -> None:
        """Append consecutive rows, as arrays with a leading row axis. If one is refused, all are.

        Rows read from another buffer can bring their `episode_ids` and `episode_steps`, which keeps their gaps. Give
        that buffer as `source`, and their codes are read as its text. Without `rows`, all of its own are added, and
        the next `add` starts a new episode.
        """
        if source is None:
            self._write(Appender.extend, rows)
        elif isinstance(source, Buffer):
            extend = Appender.extend if rows else Appender.extend_with_all
            self._write(lambda appender, given: extend(appender, given, source), rows or source[:])
        else:
            raise UsageError(
                f"extend takes a buffer, or rows by name as in extend(**rows), not {type(source).__name__}"
            )

    def add_step(self, env_ids: ArrayLike | None = None, /, *, autoreset: object = UNSTATED, **rows: Any) -> None:
        """Append one row from each parallel environment, as arrays with a leading environment axis.

        If only some have stepped, `env_ids` gives each row's environment: distinct numbers from 0, in any order.

        With `next_step`, gymnasium's default, the step after an episode's end only resets, and its row is left out.
        With `same_step` or `disabled` all rows are kept, and an episode's last must bring its true next observation.
        Without `autoreset`, the row after an end is left out only if it is seen to be a reset.
        """
        skips = resets_next_step(autoreset)
        if env_ids is None and "env_ids" in rows:
            warnings.warn(
                "env_ids= only names a field here; to say which environments have stepped, give them by position, as "
                "in add_step(env_ids, ...)",
                stacklevel=2,
            )
        self._write(lambda appender, given: appender.add_step(given, env_ids, skips), rows)

    def flush(self) -> None:
        """Wait until the rows and their priorities are on the disk."""
        with self._mutex:
            appender = self._writer()
            with writing(self.path):
                self._keep_file(appender)
                appender.rings.sync()

    @checks_arguments
    def snapshot(self, path: str | os.PathLike[str], *, force: bool = False) -> None:
        """Write the rows of this moment as an ordinary file, whole or not at all. The buffer stays live.

        The rows are first copied beside `path`, and other threads wait to add only while that lasts. `force` replaces
        a file that is there.
        """
        path = checked_path(path, "a snapshot's path")
        check_output(path, force=force, flag="path=", inputs=[self._tracker.location])
        with atomic_outputs([path], force=force) as (draft,), self._copied(draft.parent) as rows:
            write_finished(rows, draft)

    def suspend(self) -> None:
        """Stop writing, and leave the file live, so that neither this nor resuming it copies a row.

        Like `close`, it may be called from a signal handler or another thread, and a later `close` does nothing. It
        does not wait for the disk, as `flush` does.
        """
        with deferred_signals(ctrl_c=True), self._mutex:
            if self._appender is None:
                return
            self._keep_file(appender := self._writer())
            self._track_for_copies(numbered=False)
            self._contents()
            self._appender, appender.file.suspended = None, True
            # A write that a signal handler has interrupted may go on, and lets go of the file when it ends.
            if not self._writing:
                appender.file.lock.release()

    def clear(self) -> None:
        """Evict every row. Serial numbers, and the episode under way, carry on."""
        self._write(lambda appender, _: appender.clear(), None)

    def close(self) -> None:
        """Turn the file into an ordinary one. A signal handler, an exit handler or another thread may call this.

        If it fails, the file stays live, with all its rows, and it can be called again. A buffer in memory only stops
        taking rows.
        """
        if self._in_memory:
            return self.suspend()
        with deferred_signals(ctrl_c=False), self._mutex:
            if (appender := self._appender) is None:
                return
            if not appender.file.lock.held and appender.rings.state().flags & CLOSED:
                # After a close that failed, another writer has finished the file.
                return
            file, rings = self._writer().file, appender.rings
            assert isinstance(file, WriterFile)
            rows = Snapshot(self.path, rings, file.location)
            try:
                file.replace(rings, lambda draft: write_finished(rows, draft), self._finish_close)
            finally:
                self._state_at_close, self.path = rings.state(), file.path
                file.lock.release()

    def __reduce__(self) -> tuple[Any, ...]:
        if self._in_memory:
            return LiveBuffer._unpickle_rows, (finished_bytes(self),)
        self._track_for_copies(numbered=True)
        rings = self._last.rings if (appender := self._appender) is None else appender.rings
        return LiveBuffer._unpickle, (self._tracker.location, self._tracker.buffer_id, fingerprints_of(rings))

    @classmethod
    def _unpickle(cls, path: Path, buffer_id: BufferId = None, rows: Fingerprints | None = None) -> Buffer:
        """A copy that only reads; or the finished file, if it has been closed. Old pickles have only the path."""
        file = open_finished_or_live(path, live_rings)
        if not is_same_buffer(file, buffer_id, rows or {}):
            return ReplacedBuffer(path, (LiveBuffer._unpickle, (path, buffer_id, rows)))
        if isinstance(file, Rings):
            buffer_id = buffer_id if has_id(file, buffer_id) else None
            return LiveBuffer(FileTracker(path, path.absolute(), buffer_id or file.run or None), file, None)
        return file

    @classmethod
    def _unpickle_rows(cls, finished: bytes) -> LiveBuffer:
        return loaded_into_memory(finished)

    def _copied(self, folder: Path | None = None) -> Snapshot:
        """The rows of this moment, which no other thread evicts while they are copied."""
        with self._mutex:
            return copied_snapshot(self._rings(), self.path, folder)

    def _frozen_copy(self) -> Buffer:
        # Once it is closed, a copy is the finished file, which has the whole history.
        if self._rings().state().flags & CLOSED and isinstance(finished := copy.copy(self), FileBuffer):
            finished.path = self.path
            return finished
        return copied_snapshot(self._rings(), self.path)

    def _write(self, work: Callable[[Appender, _Given], None], given: _Given) -> None:
        """Call `work` under the mutex, unless this thread is in the middle of another write."""
        with self._mutex:
            if (appender := self._appender) is None or not appender.file.lock.held:
                appender = self._writer()
            if self._writing:
                raise UsageError(f"a signal handler can't add to {self.path} in the middle of another write to it")
            try:
                self._writing = True
                work(appender, given)
            finally:
                self._writing, self.path = False, appender.file.path
                if self._appender is None:
                    self._check_write_after_close(appender)

    def _writer(self) -> Appender:
        """The appender, with its lock held. Raises UsageError if this buffer is closed, or is a copy."""
        if self._file is None:
            raise UsageError(f"this copy of {self.path} can only read: the process that opened it is its one writer")
        self._file.check_open()
        assert self._appender is not None
        if not self._file.lock.held:
            # A close has failed, which leaves the file free for whoever comes first.
            assert isinstance(self._file, WriterFile)
            self._file.reclaim(self._appender.rings, self._state_at_close)
        return self._appender

    def _keep_file(self, appender: Appender) -> None:
        """Write a file that was deleted or replaced again, since its rows would go with the process."""
        if not self._in_memory and appender.rings.find(appender.file.location) is None and not self._writing:
            self._write(Appender.rewrite, appender.rings.types)

    def _finish_close(self, checksum: str) -> None:
        """Become a reader of the finished file, which has just taken the live one's place."""
        assert self._appender is not None
        file, rings = self._appender.file, self._appender.rings
        self._tracker = FileTracker(file.path, self._location(self._appender), rings.run or checksum)
        self._tracker.record_final_rows(rings)
        # A write that a signal handler has interrupted may go on.
        rings.commit = lambda state: file.check_open()
        self._last, self._appender, file.closed = Contents(rings, rings.state()), None, True
        file.lock.release()

    def _check_write_after_close(self, appender: Appender) -> None:
        """A signal handler has closed or suspended the file, and returned to a write that was about to commit."""
        if appender.file.suspended:
            return appender.file.lock.release()
        assert self._state_at_close is not None
        appender.rings.flag_replaced(MOVED | CLOSED)
        if appender.rings.state().next_serial != self._state_at_close.next_serial:
            appender.file.check_open()

    def _location(self, appender: Appender) -> Path:
        """The path that the user gave, for as long as that leads to the file."""
        file, given = appender.file, self._tracker.location
        place = appender.rings.find(file.location) or file.location
        return given if given.resolve() == place else place

    def _track_for_copies(self, *, numbered: bool) -> None:
        """Let copies find this buffer. Only a pickle, which can outlive all its rows, needs a random number for it."""
        with self._mutex:
            if self._appender is not None and not self._in_memory:
                rings = self._appender.rings
                if numbered and not rings.run:
                    rings.run = secrets.randbits(52) + 1
                self._tracker = FileTracker(self.path, self._location(self._appender), rings.run or None)

    def _rings(self) -> Rings:
        if (appender := self._appender) is not None:
            return appender.rings
        rings = self._last.rings
        # Without the mutex, for which a sampler must not wait.
        if rings.state().flags & MOVED and (newest := self._tracker.newest(rings)) is not rings:
            self._last, rings = Contents(newest, newest.state()), newest
        return rings

    def _contents(self) -> Contents:
        rings, last = self._rings(), self._last
        if (state := rings.state()) is not last.state or rings is not last.rings:
            self._last = last = Contents(rings, state)
        return last


def in_memory(write: Callable[[None], Rings], declared: Mapping[str, Field]) -> LiveBuffer:
    """The buffer of the rings that `write` builds in memory."""
    rings = (file := MemoryFile()).replace(None, write)
    return LiveBuffer(FileTracker(file.path, file.location, rings.run), rings, Appender(file, rings, declared))


def finished_bytes(live: LiveBuffer) -> bytes:
    """The rows of this moment, for `loaded_into_memory`."""
    with live._copied() as rows:
        return as_bytes(rows)


def loaded_into_memory(finished: bytes) -> LiveBuffer:
    """A buffer in memory of its own, from the bytes of a finished file."""
    return in_memory(lambda _: rings_from(finished), {})


# The name that the pickles of release 0.1 call.
_follow = LiveBuffer._unpickle


def _before_fork() -> None:
    for live in list(_buffers):
        live._track_for_copies(numbered=False)


def _after_fork() -> None:
    for live in list(_buffers):
        if live._appender is not None:
            live._contents()
            live._appender = live._file = None
        live._mutex, live._writing = threading.RLock(), False


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork)


# Samplers and adapters reach a live buffer's insides through these functions, which keeps them off the public class.


def cut_episodes(live: LiveBuffer, env_ids: Array | None = None) -> None:
    """End the running episodes of these environments of `add_step`, or for None that of `add`, as fragments.

    No stored row changes, so none becomes a timeout: samplers and followers read a row's flags once, when it comes.
    """
    live._write(Appender.cut, env_ids)


def is_writer(live: LiveBuffer) -> bool:
    """Whether this is, or was until it closed, the one that writes."""
    return live._file is not None


def contents_of(live: LiveBuffer) -> Contents:
    """The rows that it has now: the very same object for as long as nothing has changed."""
    return live._contents()


def queue_priorities(live: LiveBuffer, seen: Contents, slots: Array, raw: Array, serials: Array) -> None:
    """For `save_priorities`. `serials` are those of the slots in `seen`. A copy that can't write stores nothing."""
    if live._appender is not None:
        live._unsaved.append((seen, slots, raw, serials))


def save_priorities(live: LiveBuffer) -> None:
    """Store the queued priorities, which also makes them a field.

    Call this without a sampler's lock: a signal handler may ask for that in the middle of a write.
    """
    with live._mutex:
        while live._unsaved:
            _save(live, *live._unsaved.popleft())


def _save(live: LiveBuffer, seen: Contents, slots: Array, raw: Array, serials: Array) -> None:
    if (appender := live._appender) is None:
        return
    if not appender.file.lock.held:
        try:
            live._writer()
        except (OutputError, UsageError):
            return
    was_writing = live._writing
    try:
        live._writing = True
        if appender.rings is not seen.rings or appender.rings.state() is not seen.state:
            # Another thread has added rows since, which may have taken these slots.
            slots, present = live._contents().find(serials)
            slots, raw = slots[present], raw[present]
        appender.prioritize(slots, raw)
    except UsageError:
        # A signal handler has closed the file just now.
        pass
    finally:
        live._writing = was_writing
        if live._appender is None:
            live._check_write_after_close(appender)
