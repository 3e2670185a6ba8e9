"""A live buffer in memory. Its rings are those of any live file, in one that has no name and goes with the process."""

import os
import secrets
import weakref
from collections.abc import Callable
from pathlib import Path

from replaycli.errors import OutputError, UsageError, cause_of
from replaycli.store.file_buffer import FileBuffer
from replaycli.store.live.loader import load_rings
from replaycli.store.live.rings import IN_MEMORY, Rings
from replaycli.store.live.settings import stored_settings
from replaycli.store.live.snapshot import Snapshot, write_finished
from replaycli.store.live.state import MOVED
from replaycli.store.live.writer_file import deferred_signals
from replaycli.store.temporary import scratch


class _NoLock:
    """No second writer can find the rings."""

    held = True

    def release(self) -> None:
        """There is nothing to let go of."""


class MemoryFile:
    """Takes the place of a `WriterFile`. On Linux, `location` leads a forked copy to the newest rings."""

    path, lock = IN_MEMORY, _NoLock()

    def __init__(self) -> None:
        self.closed = self.suspended = False
        self._descriptor = os.open(os.devnull, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        self.location = Path(f"/proc/{os.getpid()}/fd/{self._descriptor}")

    def check_open(self) -> None:
        if self.suspended:
            raise UsageError("this buffer in memory is closed; to carry on, extend a new one with it: new.extend(old)")

    def replace(
        self, old: Rings | None, write: Callable[[None], Rings], adopt: Callable[[Rings], object] | None = None
    ) -> Rings:
        """As `WriterFile.replace`. The draft is None, for which `build_rings` takes memory."""
        with deferred_signals(ctrl_c=False):
            try:
                rings = write(None)
            except (OSError, RuntimeError) as error:
                raise OutputError(f"can't keep the rows in memory: {cause_of(error)}") from error
            # The descriptor's number may be another buffer's later, so copies need to tell them apart.
            rings.run = secrets.randbits(52) + 1 if old is None else old.run
            with deferred_signals(ctrl_c=True):
                os.dup2(rings.descriptor, self._descriptor, inheritable=False)
                if old is not None:
                    old.flag_replaced(MOVED)
                if adopt is not None:
                    adopt(rings)
        return rings


def as_bytes(rows: Snapshot) -> bytes:
    """For a pickle: a finished file, which every later release reads."""
    with scratch(folder=True) as folder:
        write_finished(rows, path := folder / "rows.h5")
        return path.read_bytes()


def rings_from(finished: bytes) -> Rings:
    """Undo `as_bytes`, into memory."""
    with scratch(folder=True) as folder:
        (path := folder / "rows.h5").write_bytes(finished)
        with FileBuffer(path) as file:
            settings, counters = stored_settings(file.metadata, path)
            return load_rings(file, None, settings, file.metadata, counters)
