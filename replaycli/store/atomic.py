"""Files and folders that appear whole or not at all: written in a temporary folder, synced, then renamed."""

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
from replaycli.store.sharding.labels import would_join_set
from replaycli.store.temporary import scratch

FLUSH_SECONDS = 0.02
# For Linux's renameat2.
_AT_FDCWD = -100
_RENAME_EXCHANGE = 2


class WriteError(OutputError):
    """Keeps the path apart from the cause, so that a failure to write a draft can be blamed on its output."""

    def __init__(self, path: Path | str, cause: str) -> None:
        super().__init__(f"can't write {path}: {cause}")
        self.path, self.cause = path, cause

    def __reduce__(self) -> tuple[object, ...]:
        return WriteError, (self.path, self.cause)


@contextmanager
def atomic_output(path: Path, *, force: bool) -> Iterator[Path]:
    """Yields an empty file to write and close. It takes the place of `path` only if the body finishes."""
    with atomic_outputs([path], force=force) as (draft,), _flushing(draft):
        yield draft


@contextmanager
def atomic_outputs(paths: Sequence[Path], *, force: bool) -> Iterator[list[Path]]:
    """As `atomic_output`, for files that appear together. If one can't take its place, the others are taken back."""
    for path in paths:
        check_output(path, force=force)
    # Write through a symbolic link, as a shell's redirection does.
    targets = [path.resolve() for path in paths]
    with writing(" and ".join(map(str, paths))), ExitStack() as folders, ExitStack() as undo:
        drafts = [folders.enter_context(_draft_of(path, target)) for path, target in zip(paths, targets, strict=True)]
        for draft in drafts:
            draft.touch()
        yield drafts
        for draft in drafts:
            sync(draft)
        raise_if_interrupted()
        for path, draft, target in zip(paths, drafts, targets, strict=True):
            if force:
                with suppress(OSError):
                    shutil.copymode(target, draft)
            if len(paths) > 1:
                undo.callback(_prepare_rollback(draft, target, force=force))
            if force:
                draft.replace(target)
            elif not rename_if_free(draft, target):
                raise already_exists(path)
        undo.pop_all()
    for target in targets:
        sync_folder(target.parent)


@contextmanager
def atomic_folder(path: Path, check: Callable[..., None], *, force: bool) -> Iterator[Path]:
    """Yields an empty folder to fill. It takes the place of `path` only if the body finishes.

    `check(path, force=force)` refuses a `path` that holds what must not be replaced.
    """
    check(path, force=force)
    target = path.resolve()
    with writing(path), _draft_of(path, target) as draft:
        draft.mkdir()
        yield draft
        for entry in (*draft.rglob("*"), draft):
            if entry.is_dir():
                sync_folder(entry)
            else:
                sync(entry)
        raise_if_interrupted()
        # Hours may have passed.
        check(path, force=force)
        _replace_folder(draft, target, force=force)


def check_output(path: Path, *, force: bool, flag: str = "-o", inputs: Iterable[Path] = ()) -> None:
    """Refuse an output that can't be written, so that callers can fail before they do the work.

    `flag` is what names it on the command line. Not even `force` lets it replace one of the `inputs`.
    """
    with writing(path):
        if path.is_dir():
            raise WriteError(path, f"it is a folder; name a file with {flag}")
        if path.exists() and any(source.exists() and path.samefile(source) for source in inputs):
            raise WriteError(path, f"it is the input; name another file with {flag}")
        if path.exists() and not path.is_file():
            raise WriteError(path, "it is not a regular file; use -o - for standard output")
        # This comes first, since --force is no way round it.
        if would_join_set(target := path.resolve()):
            folder = path.parent if path.parent.name and path.parent.resolve() == target.parent else target.parent
            raise WriteError(
                path, f"its folder is a set of shards, which that would break; name an output outside {folder} with -o"
            )
        if path.exists() and not force:
            raise already_exists(path)
    check_parent(path)
    check_no_writer(path)


def check_parent(path: Path) -> None:
    """Refuse an output whose folder is missing or can't be written to."""
    with writing(path):
        folder = path.resolve().parent
        if not folder.is_dir():
            raise WriteError(path, f"there is no folder {path.parent}")
        if not os.access(folder, os.W_OK):
            raise WriteError(path, "no permission to write in its folder; choose another with -o")


def already_exists(path: Path) -> OutputError:
    return OutputError(f"{path} already exists; pass --force to replace it, or name another output with -o")


@contextmanager
def writing(path: Path | str) -> Iterator[None]:
    """Turn a failure of the system or of h5py into a WriteError that names the output."""
    try:
        yield
    # RuntimeError is h5py's for some failed writes, and before Python 3.13, pathlib's for a loop of symbolic links.
    except (OSError, RuntimeError) as error:
        raise WriteError(path, cause_of(error)) from error


def sync(path: Path) -> None:
    """Wait until a file or folder is on the disk."""
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def rename_if_free(draft: Path, target: Path) -> bool:
    """Give `draft` the name `target`, unless that exists, and say whether it did. `draft` may keep its own name too."""
    try:
        # Unlike a rename, a link fails if another job has made the target meanwhile.
        os.link(draft, target)
    except OSError:
        if target.exists():
            return False
        draft.replace(target)
    return True


def sync_folder(folder: Path) -> None:
    """`sync`, where the system can do that for a folder."""
    with suppress(OSError):
        sync(folder)


@contextmanager
def _draft_of(path: Path, target: Path) -> Iterator[Path]:
    """An unused path in a temporary folder next to `target`. Failures to write at or below it are blamed on `path`."""
    # The folder carries the scratch lock. On a file, it would clash with HDF5's, and turn readers away.
    with scratch(target.parent, folder=True) as folder:
        draft = folder / target.name
        try:
            yield draft
        except WriteError as error:
            if not Path(error.path).is_relative_to(draft):
                raise
            raise WriteError(path / Path(error.path).relative_to(draft), error.cause) from error.__cause__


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


def _prepare_rollback(draft: Path, target: Path, *, force: bool) -> Callable[[], None]:
    """Keep what is at `target`, and give a function that puts it back, whether or not `draft` got there."""
    old, new = draft.with_name("old" if draft.name != "old" else "older"), draft.stat()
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


def _replace_folder(draft: Path, target: Path, *, force: bool) -> None:
    """Unlike a file, a folder can't be renamed over another. The old one ends up in the draft's temporary folder."""
    if target.exists():
        shutil.copymode(target, draft)
    if not (force and target.exists()):
        with suppress(FileNotFoundError):
            target.rmdir()
        draft.rename(target)
    elif not _exchange(draft, target):
        _replace_in_two_steps(draft, target)
    sync_folder(target.parent)


def _exchange(one: Path, other: Path) -> bool:
    """Swap two names in one step, which only Linux can, and not on every file system."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    return bool(rename and rename(_AT_FDCWD, os.fsencode(one), _AT_FDCWD, os.fsencode(other), _RENAME_EXCHANGE) == 0)


def _replace_in_two_steps(draft: Path, target: Path) -> None:
    # Should we be killed between the renames, the old folder is in plain sight, where no later run removes it.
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
