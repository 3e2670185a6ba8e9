"""`replaycli.open`: from a path to the right kind of buffer."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from types import EllipsisType
from typing import TYPE_CHECKING, Literal, overload

from replaycli.errors import InputError, UsageError
from replaycli.public import checks_arguments
from replaycli.reporting import Reporter, listed
from replaycli.store.buffer import Buffer, frozen_copy
from replaycli.store.dataset_files import folder_files, is_replaycli_file, without_repeats
from replaycli.store.descriptions import same_descriptions
from replaycli.store.file_buffer import FileBuffer
from replaycli.store.hdf5 import check_hdf5
from replaycli.store.live.rings import IN_MEMORY
from replaycli.store.live.snapshot import (
    Snapshot,
    close_when_collected,
    finished_copy,
    open_finished_or_live,
    open_snapshot,
)
from replaycli.store.paths import PathLike, Sources, dataset_name, hdf5_files_in, is_hdf5_name, named_paths, natural_key
from replaycli.store.sharding.buffer import ShardedBuffer, warn_of_names
from replaycli.store.sharding.index import Index
from replaycli.store.sharding.labels import ShardLabel, label_at, missing_shards

if TYPE_CHECKING:
    from replaycli.store.live.buffer import LiveBuffer


@overload
def open(path: Sources, mode: Literal["r"] = "r", *, mapped: bool = True) -> Buffer: ...
@overload
def open(path: PathLike, mode: Literal["f"]) -> LiveBuffer: ...
@overload
def open(
    path: PathLike,
    mode: Literal["a"],
    *,
    capacity: int | EllipsisType | None = ...,
    evict: str | EllipsisType = ...,
    partition: str | EllipsisType | None = ...,
    partition_capacity: int | EllipsisType | None = ...,
    admit: str | EllipsisType | None = ...,
    store_once: bool | EllipsisType = ...,
) -> LiveBuffer: ...
@checks_arguments
def open(
    path: Sources,
    mode: str = "r",
    *,
    mapped: bool = True,
    capacity: int | EllipsisType | None = ...,
    evict: str | EllipsisType = ...,
    partition: str | EllipsisType | None = ...,
    partition_capacity: int | EllipsisType | None = ...,
    admit: str | EllipsisType | None = ...,
    store_once: bool | EllipsisType = ...,
) -> Buffer:
    """Open a replaycli file without reading its rows. The buffer can be pickled, and is safe across a fork.

    A list, a glob or a folder of files is opened as one buffer, in natural order: part2 comes before part10. A file
    that is named twice is read once. That gives a `UserWarning`, as do files that were not normalized alike or
    name their dimensions otherwise. Codes of text are read as those of one table.
    `mapped=False` reads everything through h5py: slower, for file systems where memory maps misbehave.

    A live file is read as it is at this moment. Mode `"a"` makes any one file a live buffer instead. It takes the
    capacities and rules of `create`, and the file remembers those that are left out. Mode `"f"` follows the file's
    writer, and only reads. An open `Buffer` gives another with the rows that it has now.
    """
    rules = {"evict": evict, "partition": partition, "admit": admit, "store_once": store_once}
    capacities = {"capacity": capacity, "partition_capacity": partition_capacity}
    options = {name: value for name, value in (rules | capacities).items() if value is not ...}
    if mode not in ("r", "a", "f"):
        raise UsageError(f"mode must be 'r', 'a' or 'f', not {mode!r}; replaycli.create makes a new buffer")
    if options and mode != "a":
        raise UsageError(f"{min(options)} is not an option for reading; a live buffer's options need mode 'a'")
    if mode != "r":
        if not isinstance(path, str | os.PathLike) or os.path.isdir(path):  # noqa: PTH112
            way_out = "`replaycli merge` makes one from several" if mode == "a" else "follow each one by its path"
            raise UsageError(f"mode {mode!r} needs one file; {way_out}")
        # Every command opens a file, and none should wait for the code that appends.
        from replaycli.store.live.create import open_to_append, open_to_follow

        return open_to_append(Path(path), options) if mode == "a" else open_to_follow(Path(path))
    if isinstance(path, Buffer):
        return frozen_copy(path)
    check_unreplaced(path)
    paths, reporter = named_paths(path), _PythonWarnings()
    if len(paths) == 1 and not os.path.isdir(paths[0]):  # noqa: PTH112
        check_hdf5(paths[0])
        return open_finished_or_live(paths[0], open_snapshot, mapped=mapped)
    index = Index(enabled=mapped)
    folders = {one: _readable_files(one, index, reporter) for one in paths if os.path.isdir(one)}  # noqa: PTH112
    files = without_repeats([file for one in paths for file in folders.get(one, [one])], reporter)
    index.add(files)
    name = dataset_name(path if isinstance(path, str | os.PathLike) else paths)
    buffer = open_shards(name, files, folders, index, mapped=mapped)
    buffer.check_scales(reporter)
    warn_of_names(buffer, reporter)
    return buffer


def check_unreplaced(sources: Sources) -> None:
    """The open buffers in a list are read through their paths, so refuse one whose path leads to other rows by now.

    A live buffer is meant to change, and keeps its path up to date.
    """
    for buffer in sources if isinstance(sources, list | tuple) else ():
        if isinstance(buffer, Buffer) and buffer.path == IN_MEMORY:
            raise UsageError(
                "a list is read through its files, and a buffer in memory has none; use its snapshot(path)"
            )
        if isinstance(buffer, FileBuffer | ShardedBuffer | Snapshot):
            with frozen_copy(buffer) as held, open(held.shards) as found:
                if held.checksum != found.checksum or not same_descriptions(held.fields, found.fields):
                    raise InputError(f"{buffer.path} has changed since it was opened; open it again")


def open_shards(
    name: Path,
    files: Sequence[Path],
    folders: Mapping[Path, Sequence[Path]],
    index: Index,
    *,
    mapped: bool = True,
    shown_as: Mapping[Path, Path] | None = None,
) -> ShardedBuffer:
    """Files as one buffer. Each of the `folders` that they came from must hold all of any set that it has a part of."""
    for file in files:
        if file not in index:
            check_hdf5(file)
    shown_as = shown_as or {}
    try:
        buffer = ShardedBuffer(name, files, mapped=mapped, shown_as=shown_as, index=index)
    except InputError:
        # Finished copies stand in for any live files, for as long as the buffer is in use.
        with ExitStack() as stack:
            copies = [file if file in index else finished_copy(file, stack) or file for file in files]
            names = {copy: shown_as.get(file, file) for copy, file in zip(copies, files, strict=True)}
            buffer = ShardedBuffer(name, copies, mapped=mapped, shown_as=names, index=index)
            close_when_collected(buffer, stack)
    labels = dict(zip(files, buffer.labels, strict=True))
    for folder, own in folders.items():
        _check_whole_sets(folder, {file: labels[file] if file in labels else label_at(file) for file in own})
    return buffer


def holds_shards(path: Path) -> bool:
    """Whether this is a folder with a replaycli file in it. Any other folder is another tool's."""
    return os.path.isdir(path) and any(map(is_replaycli_file, hdf5_files_in(path)))  # noqa: PTH112


class _PythonWarnings(Reporter):
    """`open` takes no reporter, so it warns as Python does."""

    def warn(self, message: str) -> None:
        warnings.warn(message, stacklevel=4)


def _readable_files(folder: Path, index: Index, reporter: Reporter) -> list[Path]:
    """The files that `open` reads of a folder. It converts nothing, and warns of sources that it leaves out."""
    found = folder_files(folder, index, reporter)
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


def _check_whole_sets(folder: Path, labels: Mapping[Path, ShardLabel | None]) -> None:
    """Refuse a folder that lacks a shard, has one twice, or has another file among its shards."""
    pattern = "*.h5" if all(file.parent == folder for file in labels) else "**/*.h5"
    way_out = f"to read its files as they are, name them: '{folder / pattern}'"
    if lack := missing_shards(labels.values()):
        raise InputError(f"{folder} {lack}; copy it again, or {way_out}")
    # Such as shard-00003.noise.h5, whose rows would be read twice.
    if any(labels.values()) and (extra := next((file for file, label in labels.items() if not label), None)):
        name = extra.relative_to(folder)
        raise InputError(f"{folder} holds {name}, which is not one of its shards; move that out, or {way_out}")
    seen: dict[ShardLabel | None, Path] = {}
    for file, label in labels.items():
        if label and seen.setdefault(label, file) != file:
            first, second = seen[label].relative_to(folder), file.relative_to(folder)
            raise InputError(f"{folder} holds one shard twice, as {first} and {second}; remove one")
