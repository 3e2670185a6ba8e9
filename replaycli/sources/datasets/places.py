"""Finds the folders that hold a dataset, at or below the one that the user gives, and names them for --select."""

import os
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from replaycli.errors import InputError
from replaycli.sources.files.opened import Loading

# As in DATA/NAME/CONFIG/VERSION, and GAME/RUN/replay_logs.
MOST_DEPTH = 3
MOST_NAMED = 100
_STEPS_FILE = re.compile(r"\.(np[yz]|pkl|pickle|pth?|h5|hdf5|parquet|arrow|csv|jsonl|mat)(\.\w+)?$")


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


def holds_steps(path: Path) -> bool:
    """Whether a folder has a file that is named as those of a buffer are."""
    try:
        with os.scandir(path) as entries:
            return any(_STEPS_FILE.search(entry.name) and entry.is_file() for entry in entries)
    except OSError:
        return False


def choice_name(name: str, folder: Path, folders: list[Path], path: Path) -> str:
    """What selects a split or a checkpoint: its name, after its folder's path if there are several."""
    return (folder.relative_to(path) / name).as_posix() if len(folders) > 1 else name


def beside(place: Path, path: Path, others: Collection[Path]) -> list[str]:
    """What else lies on the way down from `path` to a dataset's `place`, but for what holds `others` of its kind."""
    ways = {way for one in (place, *others) for way in (one, *one.parents)}
    folders = [folder for folder in place.parents if folder.is_relative_to(path)]
    entries = (entry for folder in folders for entry in sorted(folder.iterdir()) if entry.name[0] != ".")
    return [entry.relative_to(path).as_posix() for entry in entries if entry not in ways]


def warn_of_unread(names: list[str], loading: Loading) -> None:
    if names:
        loading.note("unread_files", paths=names[:MOST_NAMED])


def in_file(name: str, error: InputError) -> InputError:
    """The error, with the name of the dataset's file that it is about."""
    return type(error)(f"{name}: {error}")
