"""Keeps a live file to one writer, and finds an open file again after it or its folder was renamed.

The lock is on a hidden file next to it. On the file itself it would turn HDF5's readers away, and be lost whenever the
file is replaced. The kernel drops it when the writer dies.
"""

from __future__ import annotations

import os
import sys
import time
import weakref
from contextlib import suppress
from pathlib import Path

from replaycli.errors import OutputError

# A reader holds the lock for an instant, to see whether there is a writer.
LOCK_WAIT_SECONDS = 0.2

_locks: weakref.WeakSet[WriterLock] = weakref.WeakSet()


class WriterLock:
    """The lock of a path, held until it is released or dropped. A forked child does not hold it."""

    def __init__(self, path: Path) -> None:
        self.held = False
        self._path = _lock_path(path)
        deadline = time.monotonic() + LOCK_WAIT_SECONDS
        while not self._take():
            if time.monotonic() > deadline:
                raise _in_use(path)
            time.sleep(0.005)
        self.held = True
        _locks.add(self)

    def covers(self, path: Path) -> bool:
        """Whether it is the lock of this path. It goes with its folder when that is renamed."""
        return self.held and self._is_at(_lock_path(path))

    def release(self) -> None:
        if self.held:
            # By now, another writer's lock may have the path.
            with suppress(OSError):
                for place in filter(None, (self._path, last_path(self._descriptor))):
                    # Ours is empty, so a file with contents is the user's.
                    if self._is_at(place) and not place.stat().st_size:
                        place.unlink()
        self._close()

    def __del__(self) -> None:
        self.release()

    def _close(self) -> None:
        if self.held:
            self.held = False
            os.close(self._descriptor)

    def _is_at(self, place: Path) -> bool:
        status = os.fstat(self._descriptor)
        return identity_at(place) == (status.st_dev, status.st_ino)

    def _take(self) -> bool:
        self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
        # The last writer may have removed the file between our opening and locking it.
        if _try_lock(self._descriptor, shared=False) is not False and self._is_at(self._path):
            return True
        os.close(self._descriptor)
        return False


def has_writer(path: Path) -> bool | None:
    """Whether a writer holds the file's lock; None where the file system has no locks to tell by."""
    try:
        descriptor = os.open(_lock_path(path), os.O_RDONLY)
    except FileNotFoundError:
        return False
    except OSError:
        return None
    try:
        free = _try_lock(descriptor, shared=True)
        return None if free is None else not free
    finally:
        os.close(descriptor)


def check_no_writer(path: Path) -> None:
    """Refuse to replace a file that a training loop is appending to."""
    if has_writer(path):
        raise _in_use(path)


def identity_at(path: Path) -> tuple[int, int] | None:
    """The device and inode, which tell files apart whatever their names; None if nothing is there."""
    try:
        status = path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    return status.st_dev, status.st_ino


def last_path(descriptor: int) -> Path | None:
    """Where an open file is, or was when it was deleted or replaced; None if the system does not say."""
    found = None
    with suppress(OSError):
        if sys.platform == "darwin":
            import fcntl

            found = Path(os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0")))
        else:
            found = Path(str(Path(f"/proc/self/fd/{descriptor}").readlink()).removesuffix(" (deleted)"))
    # These file systems give a deleted file such a name for as long as it is open.
    return None if found is None or found.name.startswith((".nfs", ".fuse_hidden")) else found


def _lock_path(path: Path) -> Path:
    target = path.resolve()
    return target.with_name(f".{target.name}.lock")


def _in_use(path: Path) -> OutputError:
    return OutputError(f"{path} is a live buffer that another writer has open; close it there, or use another path")


def _try_lock(descriptor: int, *, shared: bool) -> bool | None:
    """Whether the lock was free; None where there are no locks."""
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    except OSError:
        return None
    return True


def _close_all() -> None:
    for lock in list(_locks):
        lock._close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_all)
