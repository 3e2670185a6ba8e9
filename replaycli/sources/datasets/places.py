"""Finds the folders that hold a dataset, at or below the one that the user gives, and names them for --select."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from replaycli.errors import InputError

# As in DATA/NAME/CONFIG/VERSION, and GAME/RUN/replay_logs.
MOST_DEPTH = 3


def folders_where(holds: Callable[[Path, list[str]], bool], path: Path, depth: int = MOST_DEPTH) -> Iterator[Path]:
    """The folders that pass a test, which is also given the names of their files. None is searched further."""
    try:
        with os.scandir(path) as entries:
            is_folder = {entry.name: entry.is_dir() for entry in entries if not entry.name.startswith(".")}
    except OSError:
        return
    if holds(path, [name for name in is_folder if not is_folder[name]]):
        yield path
    elif depth:
        for name in sorted(filter(is_folder.get, is_folder)):
            yield from folders_where(holds, path / name, depth - 1)


def choice_name(name: str, folder: Path, folders: list[Path], path: Path) -> str:
    """What selects a split or a checkpoint: its name, after its folder's path if there are several."""
    return (folder.relative_to(path) / name).as_posix() if len(folders) > 1 else name


def in_file(name: str, error: InputError) -> InputError:
    """The error, with the name of the dataset's file that it is about."""
    return type(error)(f"{name}: {error}")
