"""Loads a folder of files: one for each episode or column, the parts of a table, or TorchRL's memory maps."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from replaycli.errors import InputError
from replaycli.schema import NUMERIC_KINDS
from replaycli.sources.columns import joined
from replaycli.sources.files import huggingface, parts
from replaycli.sources.files.opened import Loading
from replaycli.sources.files.spool import RawColumn
from replaycli.sources.files.zarr_groups import load_zarr
from replaycli.sources.files.zarr_stores import is_zarr
from replaycli.sources.names import CURSOR_NAMES, SIZE_NAMES, bare_name, role_of, unused_name
from replaycli.sources.pickles.stand_ins import Opaque, UnsupportedError
from replaycli.sources.values import Frame, InOrder, is_array, length_of, plain
from replaycli.store.paths import natural_key

MOST_DEPTH = 16
MOST_REASONS = 5
SUFFIXES = re.compile(r"(\.[A-Za-z][A-Za-z0-9]{0,7})?(\.(gz|bz2|xz|z|lzma|lz4|zst|zip))?$")
TEXT_SUFFIX = re.compile(r"\.([ct]sv|(nd)?json|jsonl|part)(\.\w+)?$|^[^.]*$")
TABLE_SUFFIX = re.compile(rf"\.(parquet|parq|pq|arrows?|feather|ipc)(\.\w+)?$|{TEXT_SUFFIX.pattern}")
# What a table is called if its parts' names don't say.
TABLE = "table"
SERIALS = re.compile(rf"{parts.UUID}|\d+")


class UnknownFormatError(UnsupportedError):
    """A file is of no format that replaycli reads. In a folder, that alone does not stop the load."""


class EmptyFileError(UnknownFormatError):
    """Among the parts of a table in a text format, such a file is one without rows."""


class SideTableError(UnknownFormatError):
    """A table that is read only with `Loading.any_table`."""


class Unread(Opaque):
    """Takes the place of a file in a folder that can't be read, and says why."""

    def __init__(self, reason: str = "it has no values, or nothing gives its shape and dtype") -> None:
        self.reason = reason


class _Empty(Unread):
    """Takes the place of a file with no bytes."""


class _SideTable(Unread):
    """Takes the place of a table that may only describe the steps in other files."""


class _Folder(dict[str, Any]):
    """A folder's members. Those in `side_keys` hold no steps. With `has_manifest`, a library chose the layout."""

    side_keys: set[str]
    has_manifest: bool


class _MemberError(InputError):
    """An error in a file of a folder, whose message names that file already."""


class _UnsupportedMemberError(_MemberError, UnsupportedError):
    """One whose cause was an `UnsupportedError`."""


def files_in(path: Path, depth: int = 0) -> list[Path]:
    """The file itself, or all the visible files below a folder, in natural order."""
    if not path.is_dir():
        return [path]
    return [file for entry in _entries(path, depth) for file in files_in(entry, depth + 1)]


def load_folder(folder: Path, load_file: Callable[[Path], Any], loading: Loading) -> Any:
    """The folder's members by their names without suffixes, grouped into tables, episodes or column sets."""
    members = _load_folder(folder, _member_loader(folder, load_file, loading), loading, 0)
    if isinstance(members, dict) and members and all(isinstance(value, Unread) for value in members.values()):
        examples = {value.reason: key for key, value in reversed(members.items())}
        lines = [f"  {key}: {reason}" for reason, key in reversed(examples.items())]
        raise UnknownFormatError("\n".join(["none of its files can be read:", *lines[:MOST_REASONS]]))
    return members


def _member_loader(folder: Path, load_file: Callable[[Path], Any], loading: Loading) -> Callable[[Path], Any]:
    """Loads each file once. A table with no usual names is read if it is selected, or if no other file holds steps."""
    selected = loading.pins.get("select", "").split("/")

    @cache
    def loaded(file: Path, any_table: bool) -> Any:
        loading.any_table = any_table or _stem(file) in selected
        return _load_member(file, load_file)

    @cache
    def has_steps() -> bool:
        return not all(_is_side_file(file, loaded(file, False)) for file in files_in(folder))

    return lambda file: loaded(file, isinstance(loaded(file, False), _SideTable) and not has_steps())


def _load_member(file: Path, load_file: Callable[[Path], Any]) -> Any:
    try:
        with _named(file):
            return file if file.suffix == ".memmap" else load_file(file)
    except SideTableError:
        return _SideTable("it is a table with no usual names, beside other files of steps; --select reads it")
    except UnknownFormatError as error:
        return (_Empty if isinstance(error, EmptyFileError) else Unread)(str(error))


@contextmanager
def _named(entry: Path) -> Iterator[None]:
    try:
        yield
    except (UnknownFormatError, _MemberError):
        raise
    except InputError as error:
        named = _UnsupportedMemberError if isinstance(error, UnsupportedError) else _MemberError
        raise named(f"{entry}: {error}") from error


def _load_folder(folder: Path, load_file: Callable[[Path], Any], loading: Loading, depth: int) -> Any:
    if depth and (name := loading.published_as(folder)):
        loading.note("dataset_below", name=folder.name, format=name)
        return Unread(f"it is a {name} dataset; give {folder}")
    entries = _entries(folder, depth)
    with _named(folder):
        if is_zarr(folder):
            return load_zarr(folder, loading)
        parts.check_plain(entries)
        if (files := huggingface.saved_files(folder)) is not None:
            table = _table_of_parts({file: load_file(file) for file in files}, loading)
            return huggingface.with_description(table, folder, loading)
        has_marker = any(parts.MARKERS.fullmatch(entry.name) for entry in entries)
        entries = [entry for entry in entries if not parts.MARKERS.fullmatch(entry.name)]
        partitions = _partitions(entries, depth)
        loaded = {
            entry: _load_folder(entry, load_file, loading, depth + 1) if entry.is_dir() else load_file(entry)
            for entry in entries
            if not (partitions and "=" in entry.name)
        }
        if partitions:
            tables = {
                place.relative_to(folder).parts: _table_of_parts({file: load_file(file) for file in files}, loading)
                for place, files in partitions.items()
            }
            loaded[folder / TABLE] = parts.with_partition_keys(tables, loading)
        elif not any(map(_is_manifest, loaded.values())):
            loaded = _with_parts_joined(loaded, folder, loading, has_marker=has_marker)
    if list(loaded) == [folder / TABLE] and not (folder / TABLE).exists():
        return loaded[folder / TABLE]
    return _grouped(loaded)


def _partitions(entries: list[Path], depth: int) -> dict[Path, list[Path]]:
    """The files in each hive partition, such as `day=3/unit=a`. Empty if any is not named as a table's part is."""
    found: dict[Path, list[Path]] = {}
    for top in (entry for entry in entries if "=" in entry.name):
        for file in files_in(top, depth + 1):
            if parts.MARKERS.fullmatch(file.name):
                continue
            name = parts.table_named(_part_name(file), in_partition=True)
            if name is None or not (top.is_dir() and TABLE_SUFFIX.search(file.name)):
                return {}
            if any("=" not in folder for folder in file.parent.relative_to(top).parts):
                return {}
            found.setdefault(file.parent, []).append(file)
    return found


def _with_parts_joined(loaded: dict[Path, Any], folder: Path, loading: Loading, *, has_marker: bool) -> dict[Path, Any]:
    """The members, with each table's parts replaced by the whole, under a path that bears the table's name."""
    tables: dict[str, dict[Path, Any]] = {}
    for entry, value in loaded.items():
        name = parts.table_named(_part_name(entry)) if entry.is_file() else None
        if name is not None and (isinstance(value, Frame) or TABLE_SUFFIX.search(entry.name)):
            tables.setdefault(name, {})[entry] = value
        elif isinstance(value, Frame) and value.keys() >= parts.RLLIB_COLUMNS:
            tables.setdefault("", {})[entry] = value
    # A file without a suffix may be anything.
    tables = {
        name: files
        for name, files in tables.items()
        if any(file.suffix or isinstance(one, Frame) for file, one in files.items())
    }
    if has_marker and not tables:
        suffixes = {entry.suffix for entry, value in loaded.items() if isinstance(value, Frame) and entry.is_file()}
        marked = {entry: value for entry, value in loaded.items() if entry.suffix in suffixes and entry.is_file()}
        tables = {"": marked} if marked else {}
    for name, files in tables.items():
        loaded = {entry: value for entry, value in loaded.items() if entry not in files}
        key = TABLE if len(tables) == 1 and not loaded else name or TABLE
        taken = {entry.name for entry in loaded}
        loaded[folder / unused_name(key, taken.__contains__)] = _table_of_parts(files, loading)
    return dict(sorted(loaded.items(), key=lambda item: natural_key(item[0]))) if tables else loaded


def _table_of_parts(files: dict[Path, Any], loading: Loading) -> Any:
    if twice := [stem for stem, count in Counter(map(_stem, files)).items() if count > 1]:
        raise InputError(f"it holds {twice[0]} in several formats; give a folder with one copy of each part")
    parts.check_complete(list(map(_stem, files)))
    for file, value in files.items():
        if isinstance(value, Unread) and not (isinstance(value, _Empty) and TEXT_SUFFIX.search(file.name)):
            raise _MemberError(f"{file}: this part of the table can't be read: {value.reason}")
    found = [files[file] for file in parts.by_job(list(files)) if not isinstance(files[file], Unread)]
    return parts.joined_parts(found, loading)


def _part_name(file: Path) -> str:
    return file.name if file.suffix == ".part" else _stem(file)


def _stem(file: Path) -> str:
    return SUFFIXES.sub("", file.name)


def _grouped(loaded: dict[Path, Any]) -> dict[str, Any]:
    side_files = {entry for entry, value in loaded.items() if _is_side_file(entry, value)}
    keys: dict[Path, str] = {}
    taken = set[str]()
    # Of episode_1.npz and episode_1.json, the one with the steps gets the short name.
    for entry in sorted(loaded, key=lambda entry: (entry in side_files, not entry.is_dir())):
        key = entry.name if not entry.is_file() else _stem(entry)
        while key in taken:
            key = entry.name if entry.name not in taken else key + "_"
        keys[entry] = key
        taken.add(key)
    members = _Folder(_with_memory_maps({keys[entry]: value for entry, value in loaded.items()}))
    members.side_keys = {keys[entry] for entry in side_files} & members.keys()
    members.has_manifest = any(map(_is_manifest, loaded.values()))
    return _as_episodes(members) or _as_column_sets(members) or members


def _is_side_file(entry: Path, value: Any) -> bool:
    """Whether a file only describes steps that lie elsewhere, or is of no known format."""
    if isinstance(value, _Folder):
        return value.side_keys == value.keys()
    if not isinstance(value, dict) or entry.is_dir() or (isinstance(value, Frame) and length_of(value)):
        return isinstance(value, Unread)
    if ".json" in entry.suffixes:
        return not _holds_steps(value, role_of(_stem(entry)) is not None)
    return all(member is None or np.isscalar(member) for member in value.values())


def _holds_steps(value: Any, is_field: bool) -> bool:
    """JSON has lists for settings too, so only those count that hold records or bear a field's name."""
    if isinstance(value, dict):
        return any(_holds_steps(member, is_field or role_of(key) is not None) for key, member in value.items())
    return isinstance(value, list) and (is_field or any(isinstance(item, dict | list) for item in value[:1]))


def _is_manifest(value: Any) -> bool:
    """Whether this is the file with which Minari or tensordict describes a folder."""
    return type(value) is dict and ("data_format" in value or "_type" in value)


def _is_minari(episode: _Folder) -> bool:
    """Whether it is one of Minari's episodes in Arrow, whose last row is padding, though the manifest is lost."""
    own, table = episode.get("metadata"), episode.get(TABLE)
    return type(own) is dict and "total_steps" in own and isinstance(table, Frame) and "truncations" in table


def _entries(folder: Path, depth: int) -> list[Path]:
    if depth > MOST_DEPTH:
        raise InputError(f"{folder} is more than {MOST_DEPTH} folders deep; name the one that holds the buffer")
    entries = [entry for entry in folder.iterdir() if entry.name[0] != "." and (entry.is_file() or entry.is_dir())]
    return sorted(entries, key=natural_key)


def _with_memory_maps(members: dict[str, Any]) -> dict[str, Any]:
    """Replace each .memmap path by a column. tensordict keeps the shapes and dtypes in the folder's meta.json."""
    meta = members.get("meta")
    maps = {key: path for key, path in members.items() if isinstance(path, Path)}
    if not isinstance(meta, dict) or not (maps or "_type" in meta):
        return members | {key: Unread() for key in maps}
    opened: dict[str, Any] = {key: value for key, value in members.items() if key != "meta"}
    if any(isinstance(entry, dict) and entry.get("is_nested") for entry in meta.values()):
        return opened | {key: Unread("it lies among nested tensors, whose rows have unlike shapes") for key in maps}
    for key, path in maps.items():
        try:
            shape = tuple(int(size) for size in meta[key]["shape"])
            dtype = np.dtype(meta[key]["dtype"].removeprefix("torch."))
        except (LookupError, TypeError, ValueError, AttributeError):
            raise UnsupportedError(f"meta.json does not give {path.name} a shape and a dtype that numpy has") from None
        has_numbers = shape and min(shape) > 0 and dtype.kind in NUMERIC_KINDS
        opened[key] = RawColumn(path, 0, dtype, shape) if has_numbers else Unread()
    for key, entry in meta.items():
        if isinstance(entry, dict) and "dtype" in entry and key not in maps and 0 not in entry.get("shape", ()):
            raise InputError(f"meta.json lists {key}, but {key}.memmap is missing")
    return opened


def _as_episodes(members: _Folder) -> dict[str, Any] | None:
    """Group the members whose names differ only in numbers and UUIDs as episodes, or give None if too few do."""
    patterns = {key: SERIALS.sub("#", key) for key in members}
    counted = [key for key in members if key not in members.side_keys]
    if len({patterns[key] for key in counted}) == len(counted):  # then the steps may be in files that look like notes
        counted = [key for key, value in members.items() if not isinstance(value, Unread)]
    counts = Counter(patterns[key] for key in counted).most_common()
    if not counts or "#" not in counts[0][0] or (len(counts) > 1 and counts[1][1] == counts[0][1] > 1):
        return None
    episodes = InOrder((key, members[key]) for key, pattern in patterns.items() if pattern == counts[0][0])
    are_folders = all(isinstance(value, _Folder) for value in episodes.values())
    # Files that are only numbered may as well be columns.
    if counts[0][0] == "#" and (not are_folders or members.has_manifest or all(map(_is_minari, episodes.values()))):
        return None
    if len(episodes) < 2 or 2 * counts[0][1] < len(counted):
        return None
    for key, value in episodes.items():
        if isinstance(value, Unread):
            raise InputError(f"{key} is not of the format of the files beside it: {value.reason}")
    others = {key: value for key, value in members.items() if key not in episodes}
    if are_folders and not any(folder.has_manifest for folder in episodes.values()):
        others |= _take_side_files(episodes, "side_files" + "_" * ("side_files" in others))
    return {"episodes" + "_" * ("episodes" in others): episodes, **others} if others else episodes


def _take_side_files(episodes: InOrder, name: str) -> dict[str, Any]:
    """Leave only the steps in each episode's folder, and give the rest under `name`, if there is any."""
    names = dict.fromkeys(key for folder in episodes.values() for key in folder if key not in folder.side_keys)
    side_files = {}
    for episode, folder in episodes.items() if names else ():
        for key in names:
            if isinstance(file := folder.get(key), Unread):
                raise InputError(f"{episode}/{key} is not of the format of the other folders' files: {file.reason}")
        steps = {key: value for key, value in folder.items() if key in names}
        if not steps:
            raise InputError(f"{episode} has no file of steps, as the folders beside it have; remove it")
        if len(steps) < len(folder):
            side_files[episode] = {key: value for key, value in folder.items() if key not in names}
        episodes[episode] = _merge_episode_files(steps)
    return {name: side_files} if side_files else {}


def _merge_episode_files(files: dict[str, Any]) -> Any:
    """The one file that holds an episode, with any further columns from the other files of its folder."""
    tables = [key for key in files if role_of(key) is None]
    if len(files) == len(tables) == 1:
        return files[tables[0]]
    for key in tables:
        table, rest = files[key], {other: value for other, value in files.items() if other != key}
        names = [name for name in table if isinstance(name, str)] if isinstance(table, dict) else []
        if "actions" in map(role_of, names) and rest.keys().isdisjoint(names):
            return table | rest
    return files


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
        if not isinstance(columns := sets[prefix[:-1]], Mapping) or not any(map(_is_known_name, columns)):
            return None
        sets[prefix[:-1]] = _with_pieces_joined(columns)
    return sets if prefixes else None


def _is_known_name(key: str) -> bool:
    return role_of(key) is not None or bare_name(key) in (*CURSOR_NAMES, *SIZE_NAMES)


def _with_pieces_joined(columns: Mapping[str, Any]) -> dict[str, Any]:
    """Join a large column that was saved as state_100000, state_200000, and so on, each piece named for its end."""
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
