"""Replaces a writer's file with a rewritten one, wherever that file is by now, and never replaces another file."""

import itertools
import os
import shutil
import signal
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import TypeVar

from replaycli.errors import OutputError, UsageError, cause_of
from replaycli.interrupts import raise_if_interrupted
from replaycli.store.atomic import WriteError, sync, sync_folder
from replaycli.store.live.lock import WriterLock, has_writer, identity_at
from replaycli.store.live.rings import Rings
from replaycli.store.live.state import CLOSED, MOVED, State
from replaycli.store.temporary import scratch

_Written = TypeVar("_Written")


class WriterFile:
    """A writer's file and its lock. `path` is what the user calls it, and `location` is where it was last seen."""

    def __init__(self, path: Path) -> None:
        self.path, self.location = path, path.resolve()
        self.lock = WriterLock(path)
        self.closed = self.suspended = False

    def check_open(self) -> None:
        if self.closed or self.suspended:
            state = "closed" if self.closed else "suspended"
            raise UsageError(f"{self.path} is {state}; replaycli.open(path, 'a') carries on with it")

    def reclaim(self, rings: Rings, left: State | None) -> None:
        """Take the lock again, unless another writer has changed the file's state from what it was `left` in."""
        try:
            if (place := rings.find(self.location)) is not None:
                self.lock = WriterLock(place)
            if rings.state() != left:
                self.lock.release()
                raise UsageError(f"another writer has had {self.path} since; replaycli.open(path, 'a') carries on")
            self._claim(rings)
        except OSError as error:
            raise self._failure(error) from error

    def replace(
        self, old: Rings | None, write: Callable[[Path], _Written], adopt: Callable[[_Written], object] | None = None
    ) -> _Written:
        """Have `write` fill a draft, which then takes the place of `old`; for None, of whatever is at the path.

        It gives the draft's rings if that is live. No signal comes between the rename and `adopt`. Raises OutputError,
        and then nothing has changed.
        """
        with deferred_signals(ctrl_c=False):
            try:
                while True:
                    self._claim(old)
                    found = identity_at(self.location)
                    try:
                        return self._replace(old, found, write, adopt)
                    # h5py reports some failed writes as RuntimeError.
                    except (OSError, RuntimeError):
                        # Unless the file was moved or replaced meanwhile, another try would end alike.
                        if old is None or identity_at(self.location) == found:
                            raise
            except (OSError, RuntimeError) as error:
                raise self._failure(error) from error

    def _claim(self, rings: Rings | None) -> None:
        """Hold the lock of the place that a rewrite goes to, and make that `location`.

        That is where the file is now. If it is gone, that is its old path, or else a free name beside it.
        """
        self.check_open()
        if rings is None:
            return
        place = rings.find(self.location) or self.location
        numbers = itertools.chain([""], map("-{}".format, itertools.count(2)))
        fallbacks = (place.with_name(f"{place.stem}.recovered{number}{place.suffix}") for number in numbers)
        target = next(path for path in itertools.chain([place], fallbacks) if self._may_take(path, rings))
        if not self.lock.covers(target):
            self.lock, before = WriterLock(target), self.lock
            before.release()
        if target != self.location:
            self.path = self.location = target
        if target != place:
            warnings.warn(f"another file or writer has taken {place}, so this buffer goes to {target}", stacklevel=2)

    def _failure(self, error: Exception) -> OutputError:
        gone = isinstance(error, FileNotFoundError) and not self.location.parent.exists()
        cause = f"its folder is gone; make {self.location.parent} and try again" if gone else cause_of(error)
        return WriteError(self.path, cause)

    def _may_take(self, path: Path, rings: Rings) -> bool:
        return identity_at(path) in (None, rings.identity) and (self.lock.covers(path) or not has_writer(path))

    def _replace(
        self,
        old: Rings | None,
        found: tuple[int, int] | None,
        write: Callable[[Path], _Written],
        adopt: Callable[[_Written], object] | None,
    ) -> _Written:
        target = self.location
        with scratch(target.parent, folder=True) as folder:
            written = write(draft := folder / target.name)
            sync(draft)
            raise_if_interrupted()
            with suppress(OSError):
                shutil.copymode(target, draft)
            with deferred_signals(ctrl_c=True):
                self.check_open()
                if identity_at(target) != found:
                    raise FileExistsError("another program has changed what is there")
                _swap(draft, target, old, written if isinstance(written, Rings) else None)
                if adopt is not None:
                    adopt(written)
        sync_folder(target.parent)
        return written


@contextmanager
def deferred_signals(*, ctrl_c: bool) -> Iterator[None]:
    """Make signal handlers written in Python wait until the block ends. Python's own, for Ctrl-C, waits with `ctrl_c`.

    A handler often closes the buffer. In the middle of a rewrite it would begin another, which needs room and time of
    its own, and a signal that is sent again and again would let none finish.
    """
    handlers: dict[int, Callable[[int, FrameType | None], object]] = {}
    received: dict[int, FrameType | None] = {}
    deferring: int | None = os.getpid()
    number: int

    def defer(number: int, frame: FrameType | None) -> None:
        # A fork, or an exception while the handlers are put back, can leave this in place. It then passes signals on.
        if deferring == os.getpid():
            received[number] = frame
        else:
            handlers[number](number, frame)

    try:
        for number in signal.valid_signals() if threading.current_thread() is threading.main_thread() else ():
            if callable(handler := signal.getsignal(number)) and (ctrl_c or handler is not signal.default_int_handler):
                handlers[number] = handler
                signal.signal(number, defer)
        yield
    finally:
        deferring = None
        with ExitStack() as calls:
            for number, frame in reversed(received.items()):
                calls.callback(handlers[number], number, frame)
            for number, handler in handlers.items():
                signal.signal(number, handler)


def _swap(draft: Path, target: Path, old: Rings | None, new: Rings | None) -> None:
    # Followers are told first, or a kill could leave them with a file that nobody writes to again.
    if old is not None:
        old.flag_replaced(MOVED if new else MOVED | CLOSED)
    try:
        _rename(draft, target, old, new)
    except OSError:
        if old is not None:
            old.flag_replaced(0)
        raise


def _rename(draft: Path, target: Path, old: Rings | None, new: Rings | None) -> None:
    with suppress(PermissionError):
        draft.replace(target)
        return
    # Windows renames neither a file that is open nor over one.
    try:
        for rings in filter(None, (new, old)):
            rings.unmap()
        draft.replace(target)
    except OSError:
        if old is not None:
            old.map(target)
        raise
    if new is not None:
        new.map(target)
