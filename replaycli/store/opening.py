"""`replaycli.open`: from a path to the right kind of buffer."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, overload

from replaycli.errors import InputError, UsageError
from replaycli.reporting import Reporter, listed
from replaycli.store.buffer import Buffer
from replaycli.store.dataset_files import each_once, folder_files
from replaycli.store.dataset_files import is_replaycli_file as is_replaycli_file
from replaycli.store.hdf5 import check_hdf5
from replaycli.store.live.copying import close_with, finished_copy, open_either, open_snapshot
from replaycli.store.shard_paths import PathLike as PathLike
from replaycli.store.shard_paths import Sources as Sources
from replaycli.store.shard_paths import hdf5_files_in, is_hdf5_name, name_of, named_paths, natural_key
from replaycli.store.shard_sets import ShardLabel, label_at, missing_shards
from replaycli.store.shards import ShardedBuffer

if TYPE_CHECKING:
    from replaycli.store.live.buffer import LiveBuffer


@overload
def open(path: Sources, mode: Literal["r"] = "r", *, mapped: bool = True) -> Buffer: ...
@overload
def open(path: PathLike, mode: Literal["a"], **options: Any) -> LiveBuffer: ...
def open(path: Sources, mode: str = "r", *, mapped: bool = True, **options: Any) -> Buffer:
    """Open a replaycli file without reading its rows. The buffer can be pickled, and is safe across a fork.

    A list, a glob or a folder of files is opened as one buffer, in natural order: part2 comes before part10. A file
    that is named twice is read once. That, and files that were not normalized alike, give a `UserWarning`.
    `mapped=False` reads everything through h5py: slower, for file systems where memory maps misbehave.

    A live file is read as it is at this moment. Mode `"a"` makes any one file a live buffer instead. Its `options` are
    `capacity`, `evict`, `partition`, `partition_capacity` and `admit`, as for `create`; the file remembers the others.
    """
    if mode == "a" and isinstance(path, str | os.PathLike) and not os.path.isdir(path):  # noqa: PTH112
        # Every command opens a file, and none should wait for the code that appends.
        from replaycli.store.live.starting import open_to_append

        return open_to_append(Path(path), options)
    if mode == "a":
        raise UsageError("mode 'a' needs one file; `replaycli merge` makes one from several")
    if mode != "r":
        raise UsageError(f"mode must be 'r' or 'a', not {mode!r}; replaycli.create makes a new buffer")
    if options:
        raise UsageError(f"{min(options)} is not an option for reading; a live buffer's options need mode 'a'")
    paths, reporter = named_paths(path), _PythonWarnings()
    if len(paths) == 1 and not os.path.isdir(paths[0]):  # noqa: PTH112
        return _open_file(paths[0], mapped=mapped)
    folders = {one: _readable_files(one, reporter) for one in paths if os.path.isdir(one)}  # noqa: PTH112
    files = each_once([file for one in paths for file in folders.get(one, [one])], reporter)
    buffer = open_shards(name_of(path if isinstance(path, str | os.PathLike) else paths), files, folders, mapped=mapped)
    buffer.check_scales(reporter)
    return buffer


class _PythonWarnings(Reporter):
    """`open` takes no reporter, so it warns as Python does."""

    def warn(self, message: str) -> None:
        warnings.warn(message, stacklevel=4)


def _readable_files(folder: Path, reporter: Reporter) -> list[Path]:
    found = folder_files(folder, reporter)
    # Another tool's HDF5 file is kept, so that opening it says what it is.
    files = [*found.ours, *filter(is_hdf5_name, (*found.unconverted, *found.others))]
    if not files:
        raise InputError(f"{folder} is a folder without .h5 files; make one from it with `replaycli convert`")
    if left_out := [one for one in found.unconverted if not is_hdf5_name(one)]:
        reporter.warn(
            f"{folder} is opened without {listed(left_out, 4)}, which are not converted; replaycli.convert makes one "
            "file of the whole folder"
        )
    return sorted(files, key=natural_key)


def open_shards(
    name: Path,
    files: Sequence[Path],
    folders: Mapping[Path, Sequence[Path]],
    *,
    mapped: bool = True,
    shown_as: Mapping[Path, Path] | None = None,
) -> ShardedBuffer:
    """Files as one buffer. Each of the `folders` that they came from must hold all of any set that it has a part of."""
    for file in files:
        check_hdf5(file)
    buffer = _join(name, files, mapped=mapped, shown_as=shown_as or {})
    labels = dict(zip(files, buffer.labels, strict=True))
    for folder, own in folders.items():
        _check_folder(folder, {file: labels[file] if file in labels else label_at(file) for file in own})
    return buffer


def holds_shards(path: Path) -> bool:
    """Whether this is a folder with a replaycli file in it. Any other folder is another tool's."""
    return os.path.isdir(path) and any(map(is_replaycli_file, hdf5_files_in(path)))  # noqa: PTH112


def _check_folder(folder: Path, labels: Mapping[Path, ShardLabel | None]) -> None:
    pattern = "*.h5" if all(file.parent == folder for file in labels) else "**/*.h5"
    way_out = f"to read its files as they are, name them: '{folder / pattern}'"
    if lack := missing_shards(labels.values()):
        raise InputError(f"{folder} {lack}; copy it again, or {way_out}")
    # Such as shard-00003.noise.h5, whose rows would be read twice.
    if any(labels.values()) and (stranger := next((file for file, label in labels.items() if not label), None)):
        name = stranger.relative_to(folder)
        raise InputError(f"{folder} holds {name}, which is not one of its shards; move that out, or {way_out}")
    seen: dict[ShardLabel | None, Path] = {}
    for file, label in labels.items():
        if label and seen.setdefault(label, file) != file:
            first, second = seen[label].relative_to(folder), file.relative_to(folder)
            raise InputError(f"{folder} holds one shard twice, as {first} and {second}; remove one")


def _open_file(path: Path, *, mapped: bool) -> Buffer:
    check_hdf5(path)
    return open_either(path, open_snapshot, mapped=mapped)


def _join(name: Path, files: Sequence[Path], *, mapped: bool, shown_as: Mapping[Path, Path]) -> ShardedBuffer:
    """Finished copies stand in for any live files, for as long as the buffer is in use."""
    try:
        return ShardedBuffer(name, files, mapped=mapped, shown_as=shown_as)
    except InputError:
        with ExitStack() as stack:
            copies = [finished_copy(file, stack) or file for file in files]
            names = {copy: shown_as.get(file, file) for copy, file in zip(copies, files, strict=True)}
            buffer = ShardedBuffer(name, copies, mapped=mapped, shown_as=names)
            close_with(buffer, stack)
        return buffer
