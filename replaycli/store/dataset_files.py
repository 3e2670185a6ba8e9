"""Decides which files a dataset is read from, so that no rows are left out in silence and none are read twice."""

import os
import zipfile
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import h5py

from replaycli.errors import InputError
from replaycli.reporting import Reporter, listed
from replaycli.store.checksums import file_checksum
from replaycli.store.hdf5 import check_readable, open_hdf5, reading
from replaycli.store.metadata import FORMAT_ATTRIBUTE, inputs_of, read_metadata
from replaycli.store.paths import format_suffix, is_hdf5_name, is_shard_name, visible_files
from replaycli.store.sharding.index import Index

# A larger source is not read to see whether it has changed, if it is older than its conversion beside it.
MOST_HASHED_BYTES = 1 << 26
OUTPUT_ENDINGS = (".export", ".sample", ".heatmap")


@dataclass
class FolderFiles:
    """A folder's files by kind. The sources that our files were made from are in none of the lists."""

    ours: list[Path]
    unconverted: list[Path] = field(default_factory=list)
    """Files and folders of the same kind as the sources of ours."""
    outputs: list[Path] = field(default_factory=list)
    """Batches, and exports and tables with the names that a command gives them."""
    same_stem: list[Path] = field(default_factory=list)
    """Named after one of ours and newer, as an export may be, but so may another run."""
    others: list[Path] = field(default_factory=list)


@dataclass(frozen=True)
class _Source:
    """Another tool's file or folder, as the history of one of ours records it."""

    name: str
    checksum: str
    output: Path
    """Our file, or set of shards, that was made from it."""
    only_converted: bool
    """Whether that has no edits in its history."""


def folder_files(folder: Path, index: Index, reporter: Reporter) -> FolderFiles:
    """Sort the files in and below a folder. Warns of a source that is left out, unless its conversion is there."""
    index.add(files := visible_files(folder))
    found = FolderFiles(
        [file for file in files if file in index or (is_hdf5_name(file) and not _is_foreign_hdf5(file))]
    )
    ours = set(found.ours)
    rest = [file for file in files if file not in ours and os.path.isfile(file)]  # noqa: PTH113
    if not ours or not rest:
        return FolderFiles(found.ours, others=rest)
    sources = _sources_of(found.ours, index)
    rest, found.unconverted = _without_source_folders(folder, rest, found.ours, sources, reporter)
    kinds = {format_suffix(Path(source.name)) for source in sources} - {""}
    by_checksum = {source.checksum: source for source in sorted(sources, key=lambda one: one.only_converted)}
    by_path = {source.output.parent / source.name: source for source in sources}
    stems = {file.with_suffix(""): file for file in ours}
    for file in rest:
        own, alike = by_path.get(file), format_suffix(file) in kinds
        if own and _is_unchanged(file, own):
            continue
        if (own or alike) and (source := by_checksum.get(_checksum([file]))):
            _warn_if_edited(file, source, reporter)
        elif own and _is_named_after(own.output, file):
            reporter.warn(
                f"{file} is left out, though it has changed since {own.output} was made from it; to read its new rows, "
                f"run replaycli convert {file} -o {own.output} --force"
            )
        elif file.suffix == ".npz" and _is_batch(file):
            found.outputs.append(file)
        elif any(stem in stems and _is_older(stems[stem], file) for stem in _stems(file)):
            (found.outputs if Path(file.stem).suffix in OUTPUT_ENDINGS else found.same_stem).append(file)
        else:
            (found.unconverted if alike else found.others).append(file)
    return found


def is_replaycli_file(path: Path) -> bool:
    """Whether the file declares itself one of ours, of any version. A damaged HDF5 file raises InputError."""
    # Unlike `Path.is_file`, this is false for a name that is too long, or inside a folder that is closed to us.
    if not os.path.isfile(path):  # noqa: PTH113
        return False
    check_readable(path)
    if not h5py.is_hdf5(path):
        return False
    with open_hdf5(path) as file, reading(path):
        return FORMAT_ATTRIBUTE in file.attrs


def without_repeats(paths: Sequence[Path], reporter: Reporter) -> list[Path]:
    """The paths without any that repeats another, by any name, or lies within another. Warns of those."""
    if len(paths) < 2:
        return list(paths)
    contents = [visible_files(path) if os.path.isdir(path) else [path] for path in paths]  # noqa: PTH112
    owner_of: dict[object, int] = {}
    repeats: dict[int, str] = {}
    for number in sorted(range(len(paths)), key=lambda number: -len(contents[number])):
        owners = [owner_of.setdefault(_identity(file), number) for file in contents[number]]
        if owners and number not in owners:
            first = paths[owners[0]]
            repeats[number] = str(first) if first == paths[number] else f"{paths[number]} (also as {first})"
    if repeats:
        reporter.warn(
            f"named more than once, and read once: {listed(dict.fromkeys(repeats.values()), 4)}; to repeat a file's "
            "rows, name it twice to replaycli merge"
        )
    return [path for number, path in enumerate(paths) if number not in repeats]


def converted_already(foreign: Sequence[Path], ours: Sequence[Path], index: Index, reporter: Reporter) -> list[Path]:
    """Those of other tools' files whose conversions are among ours, as under a pattern such as `runs/*`."""
    sources = {one.checksum: one for one in _sources_of(ours, index) if one.only_converted} if foreign else {}
    checksums = {path: _checksum(visible_files(path) if path.is_dir() else [path]) for path in foreign if sources}
    conversions = {path: sources[checksum].output for path, checksum in checksums.items() if checksum in sources}
    if conversions:
        pairs = (f"{path} (as {output})" for path, output in conversions.items())
        reporter.warn(f"named beside its own conversion, and read once: {listed(pairs, 4)}")
    return list(conversions)


def _is_foreign_hdf5(file: Path) -> bool:
    """Whether it is another tool's. What is not HDF5 at all passes for ours, so that opening it names the damage."""
    return not is_shard_name(file) and not is_replaycli_file(file) and file.is_file() and h5py.is_hdf5(file)


def _is_batch(file: Path) -> bool:
    """Whether `sample` wrote it, which says so in the archive's comment."""
    with suppress(OSError, ValueError, NotImplementedError, zipfile.BadZipFile), zipfile.ZipFile(file) as archive:
        return b'"command": "sample"' in archive.comment
    return False


def _sources_of(ours: Iterable[Path], index: Index) -> list[_Source]:
    sources = []
    # The shards of a set have one history.
    for output, path in {file.parent if is_shard_name(file) else file: file for file in ours}.items():
        history = _history_of(path, index)
        only_converted = all(step.get("command") == "convert" for step in history)
        sources += [
            _Source(name, checksum, output, only_converted)
            for step in history
            for name, checksum in inputs_of(step)
            if checksum.startswith("sha256:")
        ]
    return sources


def _history_of(path: Path, index: Index) -> tuple[dict[str, Any], ...]:
    """Empty for a file that can't be read."""
    if path in index and (metadata := index[path].summary.metadata):
        return metadata.history
    with suppress(InputError), open_hdf5(path) as file, reading(path):
        return read_metadata(file, path, ()).history
    return ()


def _without_source_folders(
    folder: Path, files: list[Path], ours: list[Path], sources: list[_Source], reporter: Reporter
) -> tuple[list[Path], list[Path]]:
    """The files that lie in no folder which is a source, and the unconverted folders beside those that are."""
    below: dict[Path, list[Path]] = {}
    for file in files:
        for parent in file.relative_to(folder).parents:
            below.setdefault(folder / parent, []).append(file)
    named: dict[str, list[_Source]] = {}
    for source in sorted(sources, key=lambda one: not one.only_converted):
        named.setdefault(source.name, []).append(source)
    converted = set()
    for inner, own in below.items():
        candidates = named.get(inner.resolve().name, [])
        checksum = _checksum(own) if candidates else None
        if same := next((one for one in candidates if one.checksum == checksum), None):
            _warn_if_edited(inner, same, reporter)
        elif stale := next((one for one in candidates if one.output.parent in (inner, inner.parent)), None):
            way_out = f"move {stale.output} out of it"
            if stale.output.parent != inner:
                way_out = f"run replaycli convert {inner} -o {stale.output} --force"
            reporter.warn(
                f"the other files of {inner} are left out, though they have changed since {stale.output} was made from "
                f"them; to read them, {way_out}"
            )
        else:
            continue
        converted.add(inner)
    above, with_ours = {one.parent for one in converted - {folder}}, {one for file in ours for one in file.parents}
    unconverted = [inner for inner in below if inner.parent in above and inner not in with_ours | converted]
    taken = {file for inner in (*converted, *unconverted) for file in below[inner]}
    return [file for file in files if file not in taken], unconverted


def _warn_if_edited(path: Path, source: _Source, reporter: Reporter) -> None:
    if not source.only_converted:
        reporter.warn(f"{path} is left out, since {source.output} was edited from it; name it to read its own rows")


def _is_unchanged(file: Path, source: _Source) -> bool:
    """Whether a large source can be taken as unchanged without hashing it."""
    large = file.stat().st_size > MOST_HASHED_BYTES
    return large and source.only_converted and _is_named_after(source.output, file) and _is_older(file, source.output)


def _is_named_after(output: Path, source: Path) -> bool:
    return not set(_stems(output)).isdisjoint([source, *_stems(source)])


def _stems(file: Path) -> list[Path]:
    """`a.export` and `a` for `a.export.npz`. In `lr0.5.npz`, the 5 is no ending."""
    stem = file.with_suffix("")
    return [stem, stem.with_suffix("")] if stem.suffix[1:].isalpha() else [stem]


def _is_older(one: Path, other: Path) -> bool:
    return one.stat().st_mtime_ns <= other.stat().st_mtime_ns


def _checksum(files: Iterable[Path]) -> str:
    """The files' checksum; empty if they can't be read, which whoever reads them next will explain."""
    with suppress(OSError):
        return file_checksum(files)
    return ""


def _identity(file: Path) -> object:
    with suppress(OSError):
        # Some network file systems give every file the inode 0.
        if (status := file.stat()).st_ino:
            return status.st_dev, status.st_ino
    return os.path.realpath(file)
