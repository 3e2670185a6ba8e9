"""Outputs that appear whole or not at all: written to a temporary folder beside them, synced, then renamed."""

from __future__ import annotations

import ctypes
import os
import secrets
import shutil
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from replaycli.errors import OutputError, cause_of
from replaycli.interrupts import raise_if_interrupted
from replaycli.store.live.lock import check_no_writer
from replaycli.store.temporary import scratch

FLUSH_SECONDS = 0.02


def check_output(path: Path, *, force: bool, flag: str = "-o", inputs: Iterable[Path] = ()) -> None:
    """Refuse an output that can't be written, so that callers can fail before they do the work.

    `flag` is what names it on the command line. Not even `force` lets it replace one of the `inputs`.
    """
    # Imported here, since shards are themselves written through this module.
    from replaycli.store.sharding.sets import check_outside_sets

    try:
        if path.is_dir():
            raise OutputError(f"can't write {path}: it is a folder; name a file with {flag}")
        if path.exists() and any(source.exists() and path.samefile(source) for source in inputs):
            raise OutputError(f"can't write {path}: it is the input; name another file with {flag}")
        if path.exists() and not path.is_file():
            raise OutputError(f"can't write {path}: it is not a regular file; use -o - for standard output")
        # This comes first, since --force is no way round it.
        check_outside_sets(path)
        if path.exists() and not force:
            raise _already_exists(path)
    except (OSError, RuntimeError) as error:
        raise OutputError(f"can't write {path}: {cause_of(error)}") from error
    check_parent(path)
    check_no_writer(path)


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
    with atomic_outputs([path], force=force) as (temporary,), _flushing(temporary):
        yield temporary


@contextmanager
def atomic_outputs(paths: Sequence[Path], *, force: bool) -> Iterator[list[Path]]:
    """As `atomic_output`, for files that appear together. If one can't take its place, the others are taken back."""
    for path in paths:
        check_output(path, force=force)
    # Write through a symbolic link, as a shell's redirection does.
    targets = [path.resolve() for path in paths]
    temporaries: list[Path] = []
    try:
        with ExitStack() as folders, ExitStack() as undo:
            for target in targets:
                # The folder carries the scratch lock. On the file, it would clash with HDF5's, and turn readers away.
                temporaries.append(folders.enter_context(scratch(target.parent, folder=True)) / target.name)
                temporaries[-1].touch()
            yield temporaries
            for temporary in temporaries:
                sync(temporary)
            raise_if_interrupted()
            for path, temporary, target in zip(paths, temporaries, targets, strict=True):
                if force:
                    with suppress(OSError):
                        shutil.copymode(target, temporary)
                if len(paths) > 1:
                    undo.callback(_way_back(temporary, target, force=force))
                if force:
                    temporary.replace(target)
                elif not rename_if_free(temporary, target):
                    raise _already_exists(path)
            undo.pop_all()
    except OutputError as error:
        for path, temporary in zip(paths, temporaries, strict=False):
            error.args = (str(error).replace(str(temporary), str(path)),)
        raise
    # h5py reports some failed writes as RuntimeError.
    except (OSError, RuntimeError) as error:
        raise OutputError(f"can't write {' and '.join(map(str, paths))}: {cause_of(error)}") from error
    for target in targets:
        # Not every system can sync a folder.
        with suppress(OSError):
            sync(target.parent)


def _way_back(temporary: Path, target: Path, *, force: bool) -> Callable[[], None]:
    """Keep what is at `target`, and give a function that puts it back, whether or not `temporary` got there."""
    old, new = temporary.with_name("old" if temporary.name != "old" else "older"), temporary.stat()
    if force and target.exists():
        try:
            os.link(target, old)
        except OSError:
            shutil.copy2(target, old)

    def restore() -> None:
        with suppress(FileNotFoundError):
            if os.path.samestat(target.stat(), new):
                old.replace(target) if old.exists() else target.unlink()

    return restore


@contextmanager
def _flushing(path: Path) -> Iterator[None]:
    """Have the disk write while the file is still being filled, which leaves little for the last sync."""
    done = threading.Event()

    def flush() -> None:
        while not done.wait(FLUSH_SECONDS):
            sync(path)

    with ThreadPoolExecutor(1) as thread:
        flushing = thread.submit(flush)
        try:
            yield
        finally:
            done.set()
    # The system reports a failed write once, so the last sync might not.
    flushing.result()


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def rename_if_free(temporary: Path, target: Path) -> bool:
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


# JOINED: Folders that appear whole or not at all. Unlike a file, a new one can't simply be renamed over the old.

_AT_FDCWD = -100
_RENAME_EXCHANGE = 2


@contextmanager
def drafted_folder(path: Path, check: Callable[..., None], *, force: bool) -> Iterator[Path]:
    """Yields an empty folder to fill. It takes the place of `path` only if the body finishes.

    `check(path, force=force)` refuses a `path` that holds what must not be replaced.
    """
    check(path, force=force)
    target = path.resolve()
    try:
        with scratch(target.parent, folder=True) as holder:
            (draft := holder / target.name).mkdir()
            yield draft
            for entry in (*draft.rglob("*"), draft):
                # Not every system can sync a folder.
                with suppress(*[OSError] * entry.is_dir()):
                    sync(entry)
            raise_if_interrupted()
            # Hours may have passed.
            check(path, force=force)
            _put_in_place(draft, target, force=force)
    # h5py reports some failed writes as RuntimeError.
    except (OSError, RuntimeError) as error:
        raise OutputError(f"can't write {path}: {cause_of(error)}") from error


def _put_in_place(draft: Path, target: Path, *, force: bool) -> None:
    """`draft` lies in a scratch folder, and the old contents of `target` end up there."""
    if target.exists():
        shutil.copymode(target, draft)
    if not (force and target.exists()):
        with suppress(FileNotFoundError):
            target.rmdir()
        draft.rename(target)
    elif not _exchange(draft, target):
        _replace_in_two_steps(draft, target)
    with suppress(OSError):
        sync(target.parent)


def _exchange(one: Path, other: Path) -> bool:
    """Swap two names in one step, which only Linux can, and not on every file system."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    return bool(rename and rename(_AT_FDCWD, os.fsencode(one), _AT_FDCWD, os.fsencode(other), _RENAME_EXCHANGE) == 0)


def _replace_in_two_steps(draft: Path, target: Path) -> None:
    # Should we be killed between the renames, the old folder is in plain sight, where no later run sweeps it away.
    old = target.with_name(f"{target.name[:200]}.replaced-{secrets.token_hex(4)}")
    try:
        target.rename(old)
        draft.rename(target)
    except BaseException:
        if old.exists() and not target.exists():
            old.rename(target)
        raise
    with suppress(OSError):
        old.rename(draft)
