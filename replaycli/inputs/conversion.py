"""Reads another tool's file into format 1's fields, blocks and metadata, and writes those.

`convert` and every command that is given such a file share this. Importing it loads every reader.
"""

import itertools
import os
import shlex
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from replaycli.dtypes import cast_checked
from replaycli.errors import InputError
from replaycli.images import has_images
from replaycli.inputs.outputs import converted_path
from replaycli.parallel.prefetch import prefetched
from replaycli.reporting import Reporter, listed, with_progress
from replaycli.schema import FIXED_DTYPES, Block, Field, members
from replaycli.sources.boundaries import SUSPECT_END_FACTS
from replaycli.sources.facts import NOTES, WARNINGS, fact, sentences
from replaycli.sources.files.folders import files_in
from replaycli.sources.layout import Layout, ReadOptions, Source
from replaycli.sources.memory import InMemory
from replaycli.sources.names import HISTORY_KEY
from replaycli.sources.reader import convert_command, open_source
from replaycli.store import opening
from replaycli.store.buffer import Buffer
from replaycli.store.checksums import FieldChecksum, buffer_checksum, file_checksum
from replaycli.store.codecs import NONE, compression_in
from replaycli.store.dataset_files import is_replaycli_file
from replaycli.store.hdf5 import open_hdf5, reading
from replaycli.store.joins import NORMALIZATION
from replaycli.store.metadata import Metadata, history_step, pools_in
from replaycli.store.storage import PLAIN, Storage
from replaycli.store.temporary import SUFFIX, scratch
from replaycli.store.writer import Written, write_buffer


@dataclass(frozen=True)
class Converter:
    """An open source, with the metadata of its output and how that is stored by default."""

    source: Source
    metadata: Metadata
    storage: Storage

    def write(self, path: Path, reporter: Reporter, asked: Storage = PLAIN, **options: Any) -> Written:
        """Stream the rows to a file. `options` are those of `write_buffer`."""
        source = self.source
        options |= {"rows": source.rows, "storage": asked.or_else(self.storage), "reporter": reporter}
        with closing(prefetched(source.blocks())) as blocks:
            return write_buffer(path, source.fields, blocks, self.metadata, **options)


@contextmanager
def open_foreign(
    path: Path,
    options: ReadOptions,
    flags: Mapping[str, Any],
    save_layout: Callable[[str], None] | None = None,
    reporter: Reporter | None = None,
) -> Iterator[Converter]:
    """Open another tool's file or folder, or one of ours as if it were that.

    `flags` are the options of `convert` that the history records. Their `dtype` is applied.
    """
    if is_pooled := is_replaycli_file(path):
        with open_hdf5(path) as file:
            # A later format may mean something else by the same names, and so may format 2 without its pools.
            is_pooled = bool(pools_in(file, path))
    # Hashing releases the interpreter's lock, so it costs no time beside loading a pickle.
    record = _record_in_background(path)
    with open_source(path, options, save_layout, reporter) as source:
        source = cast_floats(source, flags.get("dtype"))
        storage = Storage(_image_compression(path, source.fields), source.store_once or is_pooled or None)
        yield Converter(source, _metadata(source, flags, record.result()), storage)


@contextmanager
def open_in_memory(
    data: InMemory,
    options: ReadOptions,
    flags: Mapping[str, Any],
    save_layout: Callable[[str], None] | None,
    reporter: Reporter,
) -> Iterator[Converter]:
    """As `open_foreign`. With no bytes to hash, the history has the checksum of the rows as they were read."""
    with open_source(data, options, save_layout, reporter) as source:
        sums = {name: FieldChecksum() for name in source.fields}
        for block in with_progress(source.blocks(), reporter, "reading", source.rows):
            for name, checksum in sums.items():
                checksum.add(block[name])
        record = data.name, buffer_checksum(source.fields, source.rows, {name: str(one) for name, one in sums.items()})
        source = cast_floats(source, flags.get("dtype"))
        yield Converter(source, _metadata(source, flags, record), PLAIN)


def convert_for_reading(path: Path, output: Path, reporter: Reporter, *, as_stored: bool = False) -> None:
    """Convert on behalf of another command, which shows the guesses and warnings but not the whole mapping."""
    options = ReadOptions(as_stored=as_stored, command=_output_flag(path))
    with open_foreign(path, options, {"as_stored": as_stored}, reporter=reporter) as converter:
        source = converter.source
        guesses = [
            f"{one.origin} {one.reason if one.origin == 'observations' else 'as ' + one.target}"
            for one in source.mapping
            if one.guessed
        ]
        guessing = f", guessing {listed(guesses)}" if guesses else ""
        command = shlex.join(convert_command(path, "--dry-run"))
        reporter.note(f"read {path} as {source.description}{guessing}; to see how, run: {command}")
        # A file that is read as stored is about to be validated, ends and all.
        facts = [one for one in source.facts if not (as_stored and one.kind in SUSPECT_END_FACTS)]
        for warning in sentences(facts, WARNINGS):
            reporter.warn(warning)
        converter.write(output, reporter)


@contextmanager
def open_malformed(path: Path, reporter: Reporter) -> Iterator[Buffer]:
    """A file that breaks format 1, read as another tool's HDF5 file would be. Raises InputError if even that fails."""
    with scratch(folder=True) as folder:
        with open_foreign(path, ReadOptions(as_stored=True), {"as_stored": True}) as converter:
            for warning in sentences(converter.source.facts, WARNINGS):
                reporter.warn(warning)
            written = converter.write(folder / "converted.h5", Reporter())
        with opening.open(written.path) as buffer:
            buffer.path = path
            yield buffer


def foreign_record(path: Path) -> tuple[str, str]:
    """The name and checksum of another tool's file or folder, for the history. Reads every byte."""
    return path.resolve().name if path.is_dir() else path.name, file_checksum(files_in(path))


def cast_floats(source: Source, dtype: str | None) -> Source:
    """The source with all floats but priorities and times as `dtype`. Its blocks raise InputError on overflow."""
    fixed = [*FIXED_DTYPES, *(name for one in source.facts if one.kind == "times" for name in one.data["fields"])]
    floats = [name for name, field in source.fields.items() if field.dtype.kind == "f" and name not in fixed]
    if dtype is None or not (names := [name for name in floats if source.fields[name].dtype != dtype]):
        return source
    return replace(
        source,
        fields={**source.fields, **{name: replace(source.fields[name], dtype=np.dtype(dtype)) for name in names}},
        facts=(*source.facts, fact("cast", fields=names, dtype=dtype)),
        blocks=lambda: _cast_blocks(source.blocks(), names, dtype),
    )


def _cast_blocks(blocks: Iterable[Block], names: list[str], dtype: str) -> Iterator[Block]:
    start = 0
    for block in blocks:
        cast = {}
        for name in names:
            cast[name], too_large = cast_checked(block[name], np.dtype(dtype))
            if len(lost := np.argwhere(too_large)):
                value = block[name][tuple(lost[0])]
                raise InputError(f"{name} holds {value:g} in row {start + lost[0][0]}, too large for --dtype {dtype}")
        yield block | cast
        start += len(block["terminals"])


def _metadata(source: Source, flags: Mapping[str, Any], record: tuple[str, str]) -> Metadata:
    """The source's own values, and a history of one step that says how it was read."""
    step = history_step("convert", flags, [record])
    step["mapping"] = {one.origin: one.target for one in source.mapping}
    step["layout"] = asdict(source.layout or Layout())
    step["facts"] = [{"kind": one.kind, **one.data} for one in source.facts]
    # A command would give the source's folder away.
    facts = [replace(one, command=()) for one in source.facts]
    step["notes"] = [*sentences(facts, NOTES), *sentences(facts, WARNINGS)]
    if flags.get("layout"):
        step["layout_checksum"] = file_checksum([Path(flags["layout"])])
    values = {f"source/{name}": value for name, value in source.values.items()}
    if HISTORY_KEY in source.values:
        # The rows of an export are still normalized, and would otherwise pass for raw ones.
        values |= {name: source.values[name] for name in members(NORMALIZATION, source.values)}
    return Metadata(values=values, card=source.card).after(step)


def _image_compression(path: Path, fields: Mapping[str, Field]) -> str | None:
    """That of an HDF5 source of images. Smaller rows gain little, and are sampled a hundred times faster without it."""
    if not has_images(fields) or not h5py.is_hdf5(path):
        return None
    with open_hdf5(path) as file, reading(path):
        return None if (found := compression_in(file)) == NONE else found


def _output_flag(path: Path) -> tuple[str, ...]:
    """The -o that an advised command needs, where the default is taken, can't be written, or is temporary."""
    default = converted_path(path)
    if not default.exists() and os.access(default.parent, os.W_OK) and not default.parent.name.endswith(SUFFIX):
        return ()
    names = (f"{default.stem}{f'.{number}' * (number > 1)}.h5" for number in itertools.count(1))
    return "-o", next(name for name in names if not Path(name).exists())


def _record_in_background(path: Path) -> Future[tuple[str, str]]:
    """`foreign_record` on a thread that, unlike an executor's, nobody waits for when the conversion fails."""
    future: Future[tuple[str, str]] = Future()

    def run() -> None:
        try:
            future.set_result(foreign_record(path))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
