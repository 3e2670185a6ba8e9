"""Opens whatever a command is given as one buffer: our own files as they are, and others through a conversion."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from replaycli.errors import FormatError, InputError
from replaycli.inputs.fingerprints import Fingerprints
from replaycli.inputs.outputs import stem_of
from replaycli.reporting import Reporter, counted, listed
from replaycli.store import opening
from replaycli.store.buffer import Buffer, frozen_copy
from replaycli.store.dataset_files import (
    FolderFiles,
    converted_already,
    folder_files,
    is_replaycli_file,
    without_repeats,
)
from replaycli.store.opening import holds_shards, open_shards
from replaycli.store.paths import Sources, dataset_name, is_hdf5_name, named_paths, natural_key
from replaycli.store.sharding.buffer import ShardedBuffer
from replaycli.store.sharding.index import Index
from replaycli.store.sharding.labels import missing_shards
from replaycli.store.sharding.sets import protecting_inputs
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
        with frozen_copy(path) as buffer, protecting_inputs(buffer.shards):
            if isinstance(buffer, ShardedBuffer):
                _join(buffer, reporter, rule)
            yield buffer
        return
    opening.check_unreplaced(path)
    named, index = named_paths(path), Index()
    folders = {one: folder_files(one, index, reporter) for one in named if _holds_ours(one)}
    known = Fingerprints([file for found in folders.values() for file in found.ours])
    members = {folder: _folder_members(folder, found, known, reporter) for folder, found in folders.items()}
    paths = without_repeats([file for one in named for file in members.get(one, [one])], reporter)
    ours = {file for found in folders.values() for file in found.ours}
    index.add(paths)
    files = {one: one for one in paths if one in ours or one in index or is_replaycli_file(one)}
    foreign = [one for one in paths if one not in files]
    superseded = converted_already([one for one in foreign if one in named], list(files), index, reporter)
    with ExitStack() as stack:
        if wanted := [one for one in foreign if one not in superseded]:
            temporary = stack.enter_context(scratch(folder=True))
            files |= {one: _convert(one, temporary, reporter, as_stored) for one in wanted if one in named}
            within = [one for one in wanted if one not in named]
            files |= _convert_members(within, temporary, known, reporter, as_stored)
        shown_as = {files[one]: one for one in paths if one in files}
        stack.enter_context(protecting_inputs(shown_as))
        if len(shown_as) == 1 and not folders:
            (file,) = shown_as
            buffer = stack.enter_context(opening.open(file))
            # Messages and the history should name what the user named.
            buffer.path = shown_as[file]
        else:
            sets = {folder: found.ours for folder, found in folders.items()}
            buffer = open_shards(dataset_name(path), list(shown_as), sets, index, shown_as=shown_as)
            stack.enter_context(buffer)
            _join(buffer, reporter, rule)
        yield buffer


def is_ours(path: Path) -> bool:
    """Whether this is a replaycli file or a folder with some, which `open_input` reads as one dataset."""
    return is_replaycli_file(path) or _holds_ours(path)


def _holds_ours(path: Path) -> bool:
    """A published dataset's folder stays that, though a conversion of it was put inside."""
    if not holds_shards(path):
        return False
    if all(map(is_hdf5_name, path.iterdir())):
        return True
    from replaycli.sources.datasets import DATASETS

    return not any(one.recognises(path, 0) for one in DATASETS.values())


def format_breach(source: Sources) -> FormatError | None:
    """Why a file that declares itself ours can't be opened as it is. Damage to the file itself is raised."""
    try:
        if not isinstance(source, Buffer) and is_replaycli_file(path := dataset_name(source)):
            with opening.open(path) as buffer:
                _ = buffer.metadata
    except FormatError as breach:
        return breach
    return None


def _join(buffer: ShardedBuffer, reporter: Reporter, rule: str | None) -> None:
    """Say that several files are one dataset, and join their metadata."""
    reporter.note(f"reading {buffer.path} as one dataset of {counted(len(buffer.shards), 'file')}")
    if lack := missing_shards(buffer.labels):
        reporter.warn(f"{buffer.path} {lack}")
    buffer.join_metadata(reporter, rule)


def _folder_members(folder: Path, found: FolderFiles, known: Fingerprints, reporter: Reporter) -> list[Path]:
    """The files to read in a folder that has some of ours. The rest are named, with a warning if they hold rows."""
    others = [*found.same_stem, *(file for file in found.others if not is_hdf5_name(file))]
    # Of checkpoint_1.pt to checkpoint_99.pt, one is tried, unless it only repeats one of ours.
    alike: dict[str, list[Path]] = {}
    for file in others:
        alike.setdefault(re.sub("[0-9]+", "0", str(file)), []).append(file)
    buffers = [file for files in alike.values() for file in _with_new_rows(files, known)]
    if buffers:
        reporter.warn(
            f"{folder} is read without the rows of {listed(buffers, 4)}; convert those to read them too, or name "
            f"'{folder / '**' / '*.h5'}' to leave them out"
        )
    if rest := sorted({*others, *found.outputs} - set(buffers), key=natural_key):
        reporter.note(f"{folder} is read without {listed((file.relative_to(folder) for file in rest), 4)}")
    return sorted([*found.ours, *found.unconverted, *filter(is_hdf5_name, found.others)], key=natural_key)


def _convert_members(
    paths: list[Path], folder: Path, known: Fingerprints, reporter: Reporter, as_stored: bool
) -> dict[Path, Path]:
    """The conversions of a folder's other sources. There may be thousands, so only the first one's notes are shown."""
    files: dict[Path, Path] = {}
    for path in paths:
        own = Reporter()
        try:
            converted = _convert(path, folder, own, as_stored)
        except InputError as error:
            # It may be no buffer at all, but a damaged HDF5 file among ours must stop the command.
            if is_hdf5_name(path):
                raise
            reporter.warn(f"{path} is left out, since it can't be read as it is:\n{error}")
            continue
        with opening.open(converted) as buffer:
            match = known.match(len(buffer), buffer.fields, buffer.blocks())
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


def _with_new_rows(files: list[Path], known: Fingerprints) -> list[Path]:
    """The files from the first whose rows are not those of ours. Empty if one up to there can't be read."""
    # Imported here, as in `_convert`.
    from replaycli.sources.layout import ReadOptions
    from replaycli.sources.reader import open_source

    with suppress(InputError):
        for place, file in enumerate(files):
            with open_source(file, ReadOptions()) as source:
                if not (match := known.match(source.rows, source.fields, source.blocks())) or not match.whole:
                    return files[place:]
    return []


def _convert(path: Path, folder: Path, reporter: Reporter, as_stored: bool) -> Path:
    """Convert another tool's file into the temporary `folder`, and give the new file."""
    # Imported here, so that commands on our own files don't wait for every reader to load.
    from replaycli.inputs.conversion import convert_for_reading

    converted = Path(tempfile.mkdtemp(dir=folder)) / f"{stem_of(path)}.h5"
    convert_for_reading(path, converted, reporter, as_stored=as_stored)
    return converted
