"""What all operations share about their inputs and outputs."""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from replaycli.errors import InputError
from replaycli.inputs.originals import Originals
from replaycli.reporting import Reporter, counted, listed
from replaycli.store import opening
from replaycli.store.buffer import Buffer, detached
from replaycli.store.codecs import NONE
from replaycli.store.dataset_files import FolderFiles, converted_already, each_once, folder_files
from replaycli.store.opening import holds_shards, is_replaycli_file, open_shards
from replaycli.store.paths import (
    PathLike,
    Sources,
    is_glob,
    is_hdf5_name,
    name_of,
    named_paths,
    natural_key,
    uncompressed,
)
from replaycli.store.sharding.buffer import ShardedBuffer
from replaycli.store.sharding.sets import being_read, missing_shards
from replaycli.store.temporary import scratch


@contextmanager
def open_input(
    path: Sources, reporter: Reporter, *, as_stored: bool = False, rule: str | None = None
) -> Iterator[Buffer]:
    """Open whatever `convert` reads, or a list, glob or folder as one dataset. An open buffer is left as it is.

    Another tool's file is converted to a temporary one first. `rule` is a partition rule that is about to replace the
    inputs' own, which then need not agree.
    """
    if isinstance(path, Buffer):
        with detached(path) as buffer:
            if isinstance(buffer, ShardedBuffer):
                buffer.join_metadata(reporter, rule)
            yield buffer
        return
    opening.check_unreplaced(path)
    named = named_paths(path)
    folders = {one: folder_files(one, reporter) for one in named if holds_shards(one)}
    originals = Originals([file for found in folders.values() for file in found.ours])
    members = {folder: _members(folder, found, originals, reporter) for folder, found in folders.items()}
    paths = each_once([file for one in named for file in members.get(one, [one])], reporter)
    ours = {file for found in folders.values() for file in found.ours}
    files = {one: one for one in paths if one in ours or is_replaycli_file(one)}
    foreign = [one for one in paths if one not in files]
    twins = converted_already([one for one in foreign if one in named], list(files), reporter)
    with ExitStack() as stack:
        if wanted := [one for one in foreign if one not in twins]:
            temporary = stack.enter_context(scratch(folder=True))
            files |= {one: _converted(one, temporary, reporter, as_stored) for one in wanted if one in named}
            within = [one for one in wanted if one not in named]
            files |= _converted_members(within, temporary, originals, reporter, as_stored)
        shown_as = {files[one]: one for one in paths if one in files}
        stack.enter_context(being_read(shown_as))
        if len(shown_as) == 1 and not folders:
            (file,) = shown_as
            buffer = stack.enter_context(opening.open(file))
            # Messages and the history should name what the user named.
            buffer.path = shown_as[file]
        else:
            sets = {folder: found.ours for folder, found in folders.items()}
            buffer = stack.enter_context(open_shards(name_of(path), list(shown_as), sets, shown_as=shown_as))
            reporter.note(f"reading {buffer.path} as one dataset of {counted(len(buffer.shards), 'file')}")
            if lack := missing_shards(buffer.labels):
                reporter.warn(f"{buffer.path} {lack}")
            buffer.join_metadata(reporter, rule)
        yield buffer


def _members(folder: Path, found: FolderFiles, originals: Originals, reporter: Reporter) -> list[Path]:
    """What is read of a folder that has files of ours. The rest is named, with a warning if it holds rows."""
    others = [*found.namesakes, *(file for file in found.others if not is_hdf5_name(file))]
    # Of checkpoint_1.pt to checkpoint_99.pt, one is tried, unless it only repeats one of ours.
    alike: dict[str, list[Path]] = {}
    for file in others:
        alike.setdefault(re.sub("[0-9]+", "0", str(file)), []).append(file)
    buffers = [file for files in alike.values() for file in _with_new_rows(files, originals)]
    if buffers:
        reporter.warn(
            f"{folder} is read without the rows of {listed(buffers, 4)}; convert those to read them too, or name "
            f"'{folder / '**' / '*.h5'}' to leave them out"
        )
    if rest := sorted({*others, *found.outputs} - set(buffers), key=natural_key):
        reporter.note(f"{folder} is read without {listed((file.relative_to(folder) for file in rest), 4)}")
    return sorted([*found.ours, *found.unconverted, *filter(is_hdf5_name, found.others)], key=natural_key)


def _converted_members(
    paths: list[Path], folder: Path, originals: Originals, reporter: Reporter, as_stored: bool
) -> dict[Path, Path]:
    """The conversions of a folder's other sources. There may be thousands, so only the first one's notes are shown."""
    files: dict[Path, Path] = {}
    for path in paths:
        own = Reporter()
        try:
            converted = _converted(path, folder, own, as_stored)
        except InputError as error:
            # It may be no buffer at all, but a damaged HDF5 file among ours must stop the command.
            if is_hdf5_name(path):
                raise
            reporter.warn(f"{path} is left out, since it can't be read as it is:\n{error}")
            continue
        with opening.open(converted) as buffer:
            match = originals.of(len(buffer), buffer.blocks())
        if match and match.whole:
            reporter.note(f"{path} is left out, since it has the same rows as {listed(match.paths, 3)}")
            continue
        if match:
            own.warn(
                f"it starts as {match.paths[0]} does, so some episodes may be read twice; if it is an export or "
                "another checkpoint, move it out of the folder"
            )
        files[path] = converted
        for note in own.notes if len(files) == 1 else ():
            reporter.note(note)
        for warning in own.warnings:
            reporter.warn(f"{path}: {warning}")
    if len(files) > 1:
        reporter.note(f"converted {listed(list(files)[1:], 3)} for this command too")
    return files


def _with_new_rows(files: list[Path], originals: Originals) -> list[Path]:
    from replaycli.sources.reading import open_source
    from replaycli.sources.source import ReadOptions

    with suppress(InputError):
        for place, file in enumerate(files):
            with open_source(file, ReadOptions()) as source:
                if not (match := originals.of(source.rows, source.blocks())) or not match.whole:
                    return files[place:]
    return []


def is_ours(path: Path) -> bool:
    """Whether this is a replaycli file or a folder with some, which `open_input` reads as one dataset."""
    return is_replaycli_file(path) or holds_shards(path)


def _converted(path: Path, folder: Path, reporter: Reporter, as_stored: bool) -> Path:
    # Imported here, so that commands on our own files don't wait for every reader to load.
    from replaycli.operations.convert import convert_for_reading

    converted = Path(tempfile.mkdtemp(dir=folder)) / f"{stem_of(path)}.h5"
    convert_for_reading(path, converted, reporter, as_stored=as_stored)
    return converted


def kept_compression(*buffers: Buffer) -> str | None:
    """What an output is compressed with unless it is told otherwise: the same as its first compressed input."""
    return next((buffer.compression for buffer in buffers if buffer.compression != NONE), None)


def input_record(buffer: Buffer) -> tuple[str, str]:
    """An input's name and checksum, for the history."""
    return buffer.path.absolute().name, buffer.checksum


def stem_of(path: Path) -> str:
    """`old` for `runs/old.pkl.gz`."""
    if is_glob(path):
        # `part` for `part-*.h5`; where nothing comes before the wildcard, the folder's name.
        return _before_wildcard(path.name).rstrip("-_. ") or _plain_folder(path).resolve().name
    named = Path(path.resolve().name if path.name in ("", "..") else path.name)
    if path.is_dir():
        return named.name
    return uncompressed(named).stem


def output_path(source: Sources, output: PathLike | None, ending: str, *, sharded: bool = False) -> Path:
    """The output that was named, or else STEM + `ending` (such as `.noise.h5`) beside the source.

    If it is `sharded`, that ends in `.shards` instead.
    """
    if output is not None:
        return Path(output)
    path = name_of(source)
    if is_glob(path):
        # Among the files, it would be taken for one of them the next time. The current folder is never left, though.
        folder = _plain_folder(path)
        path = folder if folder.name else folder / path.name
    ending = ending.removesuffix(".h5") + ".shards" if sharded else ending
    return (path.resolve() if path.name in ("", "..") else path).parent / (stem_of(path) + ending)


def names_folder(output: PathLike) -> bool:
    """Whether an output ends in a slash, or is a folder already."""
    return os.fspath(output).endswith(("/", os.sep)) or os.path.isdir(output)  # noqa: PTH112


def _before_wildcard(name: str) -> str:
    return re.split(r"[*?\[]", name)[0]


def _plain_folder(pattern: Path) -> Path:
    """The deepest folder above a glob that is not a pattern itself."""
    return next(folder for folder in pattern.parents if not is_glob(folder))
