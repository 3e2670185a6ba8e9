"""Folders that appear whole or not at all. Unlike a file, a new one can't simply be renamed over the old."""

from __future__ import annotations

import ctypes
import os
import secrets
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from replaycli.errors import OutputError
from replaycli.interrupts import raise_if_interrupted
from replaycli.store.atomic import cause_of, sync
from replaycli.store.scratch import scratch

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
