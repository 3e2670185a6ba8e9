"""Outputs that appear whole or not at all: written to a temporary folder beside them, synced, then renamed."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from replaycli.errors import OutputError
from replaycli.interrupts import raise_if_interrupted
from replaycli.store.scratch import scratch


def check_output(path: Path, *, force: bool) -> None:
    """Refuse an output that can't be written, so that callers can fail before they do the work."""
    try:
        if path.is_dir():
            raise OutputError(f"can't write {path}: it is a folder; name a file with -o")
        if path.exists() and not path.is_file():
            raise OutputError(f"can't write {path}: it is not a regular file; use -o - for standard output")
        if path.exists() and not force:
            raise _already_exists(path)
    except OSError as error:
        raise OutputError(f"can't write {path}: {cause_of(error)}") from error
    check_parent(path)


def check_parent(path: Path) -> None:
    try:
        folder = path.resolve().parent
        if not folder.is_dir():
            raise OutputError(f"can't write {path}: there is no folder {path.parent}")
        if not os.access(folder, os.W_OK):
            raise OutputError(f"can't write {path}: no permission to write in its folder; choose another with -o")
    # Before Python 3.13, a loop of symbolic links is a RuntimeError.
    except (OSError, RuntimeError) as error:
        raise OutputError(f"can't write {path}: {cause_of(error)}") from error


@contextmanager
def atomic_output(path: Path, *, force: bool) -> Iterator[Path]:
    """Yields an empty file to write and close. It takes the place of `path` only if the body finishes."""
    check_output(path, force=force)
    # Write through a symbolic link, as a shell's redirection does.
    target = path.resolve()
    try:
        # The folder carries the scratch lock. On the file, it would clash with HDF5's own, and then turn readers away.
        with scratch(target.parent, folder=True) as folder:
            temporary = folder / target.name
            temporary.touch()
            yield temporary
            sync(temporary)
            raise_if_interrupted()
            if force:
                with suppress(OSError):
                    shutil.copymode(target, temporary)
                temporary.replace(target)
            elif not _rename_if_free(temporary, target):
                raise _already_exists(path)
    # h5py reports some failed writes as RuntimeError.
    except (OSError, RuntimeError) as error:
        raise OutputError(f"can't write {path}: {cause_of(error)}") from error
    # Not every system can sync a folder.
    with suppress(OSError):
        sync(target.parent)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def cause_of(error: BaseException) -> str:
    """The operating system's words for a failure, without the rest of HDF5's long message."""
    quoted = re.search(r"errno = (\d+)", str(error))
    number = int(quoted[1]) if quoted else getattr(error, "errno", None)
    words = os.strerror(number) if number else str(error)
    return words[:1].lower() + words[1:]


def _rename_if_free(temporary: Path, target: Path) -> bool:
    try:
        # Unlike a rename, a link fails if another job has made the target meanwhile.
        os.link(temporary, target)
    except OSError:
        if target.exists():
            return False
        temporary.replace(target)
    return True


def _already_exists(path: Path) -> OutputError:
    return OutputError(f"{path} already exists; pass --force to replace it, or name another output with -o")
