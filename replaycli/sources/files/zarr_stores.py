"""The files of zarr stores, in a folder or a zip archive, and which array each belongs to.

zarr is handed only bytes that were read here, so it can't take a lost file for a blank one, or open an unchecked one.
"""

import json
import os
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from replaycli.errors import InputError, cause_of
from replaycli.schema import Array
from replaycli.sources.files.opened import LFS_CURE, LFS_MAGIC
from replaycli.sources.files.zip_index import ZipIndex, entries_in

ARRAY, GROUP, ATTRIBUTES = ".zarray", ".zgroup", ".zattrs"
NODE = "zarr.json"
"""Takes the place of those three in format 3."""
ENDS = "meta/episode_ends"
"""Marks a store as Diffusion Policy's."""
KEYS_KEY = "replaycli_keys"
"""In an export's attributes, as JSON: the field that each key holds."""


class ZarrFiles:
    """All the files below a folder or in a zip archive, by their paths with slashes."""

    def __init__(self, path: Path) -> None:
        self.path, self._zip = path, None if path.is_dir() else ZipIndex(path)
        self.names = self._zip.places if self._zip else dict(_sizes_below(path))
        self.size = path.stat().st_size if self._zip else sum(self.names.values())

    def read(self, name: str) -> bytes:
        try:
            data = self._zip.read(name) if self._zip else (self.path / name).read_bytes()
        except OSError as error:
            raise InputError(f"can't read {name}: {cause_of(error)}") from error
        if data.startswith(LFS_MAGIC):
            raise InputError(f"{name} is a Git LFS pointer; {LFS_CURE}")
        return data

    def mapped(self, name: str) -> bytes | Array:
        """As `read`, for a large file of which little is needed."""
        extent = self._zip.extent(name) if self._zip else (0, self.names[name])
        if extent is None or extent[1] < 1 << 20:
            return self.read(name)
        try:
            return np.memmap(self.file_of(name), np.uint8, "r", *extent)
        except (OSError, ValueError) as error:
            raise InputError(f"can't read {name}: {cause_of(error)}") from error

    def file_of(self, name: str) -> Path:
        return self.path if self._zip else self.path / name

    def json(self, name: str) -> dict[str, Any]:
        """The object that a file holds, or an empty one if there is no such file."""
        with suppress(ValueError):
            if isinstance(value := json.loads(self.read(name)) if name in self.names else {}, dict):
                return value
        raise InputError(f"{name} is damaged: it is not a JSON object")

    def attributes(self, folder: str) -> dict[str, Any]:
        return {**self.json(folder + ATTRIBUTES), **(self.json(folder + NODE).get("attributes") or {})}

    def nodes(self, root: str) -> tuple[dict[str, str], list[str]]:
        """The arrays below a folder, each with the name of the file that describes it, and the groups.

        Here a folder is "" or ends in a slash, so that a file's name is the two joined.
        """
        arrays, groups = {}, {root}
        for name in sorted(name for name in self.names if name.startswith(root) and _is_description(name)):
            folder = name[: name.rfind("/") + 1]
            if name == folder + ARRAY or (name == folder + NODE and self.json(name).get("node_type") == "array"):
                arrays[folder] = name
            else:
                groups.add(folder)
        return arrays, sorted(groups - arrays.keys())

    def strays(self, arrays: Collection[str]) -> list[str]:
        """The files and folders that have no part in these arrays, nor describe a group."""
        holders = {folder for array in arrays for folder in _folders_above(array)}
        found = set()
        for name in self.names:
            for folder in _folders_above(name):
                if folder in arrays:
                    break
                if folder not in holders:
                    found.add(folder)
                    break
            else:
                found.add(name)
        return sorted(name for name in found if not _is_description(name) and not _is_litter(name))


def is_zarr(path: Path) -> bool:
    """Whether a folder is a group, or a zip archive holds one."""
    if path.is_dir():
        return any(os.path.isfile(path / name) for name in (GROUP, NODE))  # noqa: PTH113
    return any(map(_is_description, zipped_names(path)))


def zipped_names(path: Path) -> Iterator[str]:
    """The names in a file, if it is a sound zip archive."""
    with suppress(OSError, InputError):
        if path.is_file():
            with path.open("rb") as file:
                is_zip = file.read(2) == b"PK"
            yield from (name for name, _ in (entries_in(path) if is_zip else ()))


def _is_litter(name: str) -> bool:
    """Whether a file is hidden, or is what macOS adds to an archive."""
    return name.startswith((".", "__MACOSX/")) or "/." in name


def _is_description(name: str) -> bool:
    return name.rpartition("/")[2] in (ARRAY, GROUP, ATTRIBUTES, NODE)


def _folders_above(name: str) -> Iterator[str]:
    """`""`, `a/` and `a/b/` for `a/b/c`."""
    end = 0
    yield ""
    while end := name.find("/", end) + 1:
        yield name[:end]


def _sizes_below(folder: Path, prefix: str = "") -> Iterator[tuple[str, int]]:
    """A link that leads nowhere, as git-annex leaves for a file that it has not fetched, is listed too."""
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                if not entry.is_dir():
                    yield prefix + entry.name, entry.stat(follow_symlinks=entry.is_file()).st_size
                elif entry.name != ".git":
                    yield from _sizes_below(Path(entry), f"{prefix}{entry.name}/")
    except OSError as error:
        raise InputError(f"can't read {folder}: {cause_of(error)}") from error
