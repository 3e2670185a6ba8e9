"""Folders of files: one for each episode, one for each column, or TorchRL's memory maps."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from replaycli.errors import InputError
from replaycli.sources.columns import joined
from replaycli.sources.files.spool import RawColumn
from replaycli.sources.names import CURSOR_NAMES, SIZE_NAMES, role_of, squashed
from replaycli.sources.values import InOrder, is_array, plain
from replaycli.store.shard_paths import natural_key

MOST_DEPTH = 8
SUFFIXES = re.compile(r"(\.[A-Za-z][A-Za-z0-9]{0,7})?(\.(gz|bz2|xz))?$")


class UnknownFormatError(InputError):
    """A file is of no format that replaycli reads."""


class Unread:
    """A file in a folder that is of no known format."""


def files_in(path: Path, depth: int = 0) -> list[Path]:
    """The file itself, or all the visible files below a folder, in natural order."""
    if not path.is_dir():
        return [path]
    return [file for entry in _entries(path, depth) for file in files_in(entry, depth + 1)]


def load_folder(folder: Path, load_file: Callable[[Path], Any], depth: int = 0) -> dict[str, Any]:
    members: dict[str, Any] = {}
    for entry in _entries(folder, depth):
        key = entry.name if entry.is_dir() else SUFFIXES.sub("", entry.name)
        key = entry.name if key in members else key
        try:
            if entry.is_dir():
                members[key] = load_folder(entry, load_file, depth + 1)
            else:
                members[key] = entry if entry.suffix == ".memmap" else load_file(entry)
        except UnknownFormatError:
            members[key] = Unread()
        except InputError as error:
            raise error if str(error).startswith(str(folder)) else InputError(f"{entry}: {error}") from error
    members = _with_memory_maps(members)
    return _as_episodes(members) or _as_column_sets(members) or members


def _entries(folder: Path, depth: int) -> list[Path]:
    if depth > MOST_DEPTH:
        raise InputError(f"{folder} is more than {MOST_DEPTH} folders deep; name the one that holds the buffer")
    entries = [entry for entry in folder.iterdir() if entry.name[0] != "." and (entry.is_file() or entry.is_dir())]
    return sorted(entries, key=natural_key)


def _with_memory_maps(members: dict[str, Any]) -> dict[str, Any]:
    """tensordict keeps each array's shape and dtype in the meta.json beside it."""
    meta = members.get("meta")
    maps = {key: path for key, path in members.items() if isinstance(path, Path)}
    if not isinstance(meta, dict) or not (maps or "_type" in meta):
        return members | {key: Unread() for key in maps}
    opened: dict[str, Any] = {key: value for key, value in members.items() if key != "meta"}
    for key, path in maps.items():
        try:
            shape = tuple(int(size) for size in meta[key]["shape"])
            dtype = np.dtype({"bool": "?"}.get(name := meta[key]["dtype"].removeprefix("torch."), name))
        except (LookupError, TypeError, ValueError, AttributeError):
            raise InputError(f"{path}: meta.json does not give it a shape and a dtype that numpy has") from None
        opened[key] = (
            RawColumn(path, 0, dtype, shape) if shape and min(shape) > 0 and dtype.kind in "biuf" else Unread()
        )
    for key, entry in meta.items():
        if isinstance(entry, dict) and "dtype" in entry and key not in maps and 0 not in entry.get("shape", ()):
            raise InputError(f"meta.json lists {key}, but {key}.memmap is missing")
    return opened


def _as_episodes(members: dict[str, Any]) -> dict[str, Any] | None:
    """Files whose names differ only in their numbers, and whatever else lies beside them."""
    patterns = [re.sub(r"\d+", "#", key) for key in members]
    usual = max(set(patterns), key=patterns.count, default="")
    keys = [key for key, pattern in zip(members, patterns, strict=True) if pattern == usual]
    if "#" not in usual or usual == "#" or 2 * len(keys) < len(members) or len(keys) < 2:
        return None
    episodes = InOrder((key, members[key]) for key in keys)
    if unread := [key for key, value in episodes.items() if isinstance(value, Unread)]:
        if len(unread) == len(keys):
            return None
        raise InputError(f"{unread[0]} is empty, or not of the format of the files beside it")
    others = {key: value for key, value in members.items() if key not in episodes}
    return {"episodes": episodes, **others} if others else episodes


def _as_column_sets(members: dict[str, Any]) -> dict[str, Any] | None:
    """Files called PREFIX_state, PREFIX_next_state and so on, as one mapping for each prefix."""
    prefixes = [key[: match.start()] for key in members if (match := re.search(r"(?<=[_.-])(actions?|acts?)$", key))]
    sets: dict[str, Any] = {}
    for key, value in members.items():
        prefix = max((prefix for prefix in prefixes if key.startswith(prefix)), key=len, default=None)
        if prefix is None:
            sets[key] = value
        else:
            sets.setdefault(prefix[:-1], {})[key.removeprefix(prefix)] = value
    for prefix in prefixes:
        if not isinstance(columns := sets[prefix[:-1]], Mapping) or not any(_is_known(key) for key in columns):
            return None
        sets[prefix[:-1]] = _with_pieces_joined(columns)
    return sets if prefixes else None


def _is_known(key: str) -> bool:
    return role_of(key) is not None or squashed(key) in (*CURSOR_NAMES, *SIZE_NAMES)


def _with_pieces_joined(columns: Mapping[str, Any]) -> dict[str, Any]:
    """A large column may be saved as state_100000, state_200000, and so on, each named for its end."""
    pieces: dict[str, list[str]] = {}
    for key, value in columns.items():
        if (match := re.fullmatch(r"(\D+)_(\d+)", key)) and match[1] not in columns and is_array(plain(value)):
            pieces.setdefault(match[1], []).append(key)
    whole = dict(columns)
    for name, keys in pieces.items():
        ends = np.cumsum([plain(columns[key]).shape[0] for key in keys])
        if [f"{name}_{end}" for end in ends] == keys:
            whole[name] = joined([plain(whole.pop(key)) for key in keys])
    return whole
