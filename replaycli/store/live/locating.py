"""Tells files apart whatever their names, and finds an open file after it or its folder was renamed."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from pathlib import Path


def identity_at(path: Path) -> tuple[int, int] | None:
    """The device and inode; None if nothing is there."""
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
