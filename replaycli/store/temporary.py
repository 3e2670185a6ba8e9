"""Temporary files and folders that a later run can tell from those of a job that is still running.

The owner holds a lock on each. The kernel drops it when the owner dies, however it dies, so whatever can be locked is
stale. Where there are no locks (Windows, some network file systems), nothing is removed as stale. A lock may hold on
one machine only, so a name says which machine made it, and no other removes it.
"""

import os
import platform
import secrets
import shutil
import sys
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

SUFFIX = ".replaycli-tmp"
MACHINE = f"-{zlib.crc32(os.fsencode(platform.node())):08x}"


@contextmanager
def scratch(parent: Path | None = None, *, folder: bool = False) -> Iterator[Path]:
    """A new hidden file or folder in `parent` (by default the system's place for them), removed on exit."""
    private = parent is None
    parent = Path(tempfile.gettempdir()) if parent is None else parent
    _remove_stale(parent)
    while True:
        path = parent / f".{secrets.token_hex(8)}{MACHINE}{SUFFIX}"
        lock = None
        try:
            if folder:
                path.mkdir(mode=0o700 if private else 0o777)
            else:
                path.touch(mode=0o600 if private else 0o666, exist_ok=False)
            # Another run may take the path for stale before we lock it.
            try:
                lock = _lock(path)
            except (BlockingIOError, FileNotFoundError):
                continue
            if path.exists():
                yield path
                return
        finally:
            _remove(path)
            if lock is not None:
                os.close(lock)


def _lock(path: Path) -> int | None:
    """A descriptor that holds the lock, or None where locks don't work. Raises BlockingIOError if it is taken."""
    if sys.platform == "win32":
        return None
    import fcntl

    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        os.close(descriptor)
        if isinstance(error, BlockingIOError):
            raise
        return None
    return descriptor


def _remove_stale(parent: Path) -> None:
    for path in parent.glob(f".*{MACHINE}{SUFFIX}"):
        with suppress(OSError):
            if (lock := _lock(path)) is not None:
                _remove(path)
                os.close(lock)


def _remove(path: Path) -> None:
    with suppress(OSError):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
