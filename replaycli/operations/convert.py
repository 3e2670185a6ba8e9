"""Turns another tool's buffer into a format-1 file."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from replaycli.errors import InputError, UsageError
from replaycli.operations.files import input_record, is_ours, kept_compression, open_input, output_path
from replaycli.reporting import Assignment, Reporter, listed
from replaycli.schema import FIXED_DTYPES, Block, Field
from replaycli.sources.files.folders import files_in
from replaycli.sources.reading import open_source
from replaycli.sources.source import ReadOptions, Source
from replaycli.store import opening
from replaycli.store.checksums import file_checksum
from replaycli.store.codecs import NONE, compression_in
from replaycli.store.hdf5 import open_hdf5, reading
from replaycli.store.metadata import Metadata, history_step
from replaycli.store.opening import PathLike, Sources, is_replaycli_file
from replaycli.store.shard_paths import name_of, named_paths
from replaycli.store.writer import Written, check_destination, write_buffer

FLOAT_TYPES = ("float16", "float32", "float64")
# Smaller rows gain little from compression, and are sampled a hundred times faster without it.
LEAST_IMAGE_BYTES = 1024


@dataclass(frozen=True)
class Conversion:
    """How a file was read, and where it went."""

    layout: str
    mapping: tuple[Assignment, ...]
    fields: Mapping[str, Field]
    rows: int
    notes: tuple[str, ...]
    warnings: tuple[str, ...]
    written: Written | None
    """None after a dry run."""


def convert(
    source: Sources,
    output: PathLike | None = None,
    *,
    map: str | None = None,
    select: str | None = None,
    assume_ordered: bool = False,
    unscale_actions: bool = False,
    dtype: str | None = None,
    compression: str | None = None,
    shard_size: int | str | None = None,
    dry_run: bool = False,
    force: bool = False,
    reporter: Reporter | None = None,
) -> Conversion:
    """Read `source`, whatever made it, and write it to `output`: by default STEM.h5 beside it.

    `map` names the slots (`"obs,action,reward,next_obs,done"` or `"obs=obs_buf"`), and `select` is the path to the
    buffer in a larger checkpoint. `assume_ordered` has each row follow the last even where the states don't chain.
    `unscale_actions` maps Stable-Baselines3's actions from [-1, 1] back to their space.
    `dtype` is a float type for all float fields but the priorities. No code in the file is run.
    `compression` is by default the input's, and `shard_size` makes `output` a folder. A list, a glob or a folder of
    replaycli files is read as one dataset.
    """
    path, reporter = name_of(source), reporter or Reporter()
    if dtype is not None and dtype not in FLOAT_TYPES:
        raise UsageError(f"--dtype takes {listed(FLOAT_TYPES)}, not {dtype!r}")
    sharded = shard_size is not None
    target = default_output(path) if output is None and not sharded else output_path(path, output, "", sharded=sharded)
    if not dry_run and all(one.exists() for one in named_paths(source)):
        check_destination(target, force=force, compression=compression, shard_size=shard_size)
    options = ReadOptions(map, select, assume_ordered, unscale_actions)
    with _opened(source, options, dtype, reporter) as (found, metadata, kept):
        reporter.mapping(f"{path}: {found.layout}", found.mapping)
        _relay(found.remarks, reporter)
        writing = {"compression": compression or kept, "shard_size": shard_size, "force": force}
        written = None if dry_run else _write(found, metadata, target, reporter, **writing)
    notes, warnings = tuple(found.remarks.notes), tuple(found.remarks.warnings)
    return Conversion(found.layout, found.mapping, found.fields, found.rows, notes, warnings, written)


def default_output(path: Path) -> Path:
    """STEM.h5, unless that is the input's own kind of name."""
    return output_path(path, None, ".convert.h5" if path.suffix == ".h5" else ".h5")


def is_converted(path: Path, output: Path, options: Mapping[str, Any]) -> bool:
    """Whether `output` is what converting these very bytes with these options made."""
    if not path.exists() or not is_replaycli_file(output):
        return False
    with opening.open(output) as buffer:
        step = buffer.metadata.history[-1] if buffer.metadata.history else {}
        if options.get("compression") not in (None, buffer.compression):
            return False
    # Unless a compression is asked for, the one that was kept from the input will do.
    options = {**options, "compression": step.get("options", {}).get("compression")}
    if is_ours(path):
        with opening.open(path) as buffer:
            record = input_record(buffer)
    else:
        record = (_name_of(path), file_checksum(files_in(path)))
    wanted = history_step("convert", {name: value for name, value in options.items() if name != "force"}, [record])
    return all(step.get(key) == wanted[key] for key in ("command", "options", "inputs"))


def _name_of(path: Path) -> str:
    return path.resolve().name if path.is_dir() else path.name


def convert_for_reading(path: Path, output: Path, reporter: Reporter, *, as_stored: bool = False) -> None:
    """Convert on behalf of another command, which shows the guesses and warnings but not the whole mapping."""
    with _opened(path, ReadOptions(as_stored=as_stored), None, reporter) as (found, metadata, kept):
        guesses = [f"{one.origin} as {one.target}" for one in found.mapping if one.guessed]
        guessing = f", guessing {listed(guesses)}" if guesses else ""
        reporter.note(f"read {path} as {found.layout}{guessing}; replaycli convert --dry-run shows how")
        for warning in found.remarks.warnings:
            reporter.warn(warning)
        _write(found, metadata, output, reporter, compression=kept)


@contextmanager
def _opened(
    source: Sources, options: ReadOptions, dtype: str | None, reporter: Reporter
) -> Iterator[tuple[Source, Metadata, str | None]]:
    """The source, the metadata of the file that it will become, and the compression that that keeps."""
    recorded = {**vars(options), "dtype": dtype}
    path, *others = named_paths(source)
    if others or is_ours(path):
        if options != ReadOptions() and is_ours(path):
            raise UsageError(f"{path} is a replaycli file already, so its fields need no mapping or selecting")
        if options != ReadOptions():
            raise UsageError("to map or select in several files, convert each first, as with -o FOLDER/")
        with open_input(source, reporter) as buffer:
            layout = "one dataset" if len(buffer.shards) > 1 else "a replaycli file"
            found = Source(layout, (), buffer.fields, len(buffer), buffer.blocks, {}, Reporter())
            metadata = buffer.metadata.after(history_step("convert", recorded, [input_record(buffer)]))
            yield _cast(found, dtype), metadata, kept_compression(buffer)
        return
    # Hashing releases the interpreter's lock, so it costs no time beside loading a pickle.
    checksum = _in_background(lambda: file_checksum(files_in(path)))
    with open_source(path, options) as found:
        found = _cast(found, dtype)
        step = history_step("convert", recorded, [(_name_of(path), checksum.result())])
        step["mapping"] = {one.origin: one.target for one in found.mapping}
        step["notes"] = [*found.remarks.notes, *found.remarks.warnings]
        metadata = Metadata(values={f"source/{name}": value for name, value in found.values.items()}).after(step)
        yield found, metadata, _compression_of_images(path, found.fields)


def _compression_of_images(path: Path, fields: Mapping[str, Field]) -> str | None:
    if max(field.row_bytes for field in fields.values()) < LEAST_IMAGE_BYTES or not h5py.is_hdf5(path):
        return None
    with open_hdf5(path) as file, reading(path):
        return None if (found := compression_in(file)) == NONE else found


def _relay(remarks: Reporter, reporter: Reporter) -> None:
    for note in remarks.notes:
        reporter.note(note)
    for warning in remarks.warnings:
        reporter.warn(warning)


def _write(found: Source, metadata: Metadata, target: Path, reporter: Reporter, **writing: Any) -> Written:
    return write_buffer(target, found.fields, found.blocks(), metadata, rows=found.rows, reporter=reporter, **writing)


def _cast(found: Source, dtype: str | None) -> Source:
    names = [
        name
        for name, field in found.fields.items()
        if dtype is not None and field.dtype.kind == "f" and field.dtype != dtype and name not in FIXED_DTYPES
    ]
    if dtype is None or not names:
        return found
    found.remarks.note(f"--dtype makes {listed(names)} {dtype}")
    fields = {
        name: replace(field, dtype=np.dtype(dtype)) if name in names else field for name, field in found.fields.items()
    }
    return replace(found, fields=fields, blocks=lambda: _cast_blocks(found.blocks(), names, dtype))


def _cast_blocks(blocks: Iterable[Block], names: list[str], dtype: str) -> Iterator[Block]:
    start = 0
    for block in blocks:
        with np.errstate(over="ignore"):
            cast = {name: block[name].astype(dtype) for name in names}
        for name, rows in cast.items():
            if len(lost := np.argwhere(np.isinf(rows) & np.isfinite(block[name]))):
                value = block[name][tuple(lost[0])]
                raise InputError(f"{name} holds {value:g} in row {start + lost[0][0]}, too large for --dtype {dtype}")
        yield block | cast
        start += len(block["terminals"])


def _in_background(work: Callable[[], str]) -> Future[str]:
    """Run on a thread that, unlike an executor's, nobody waits for when the conversion fails."""
    future: Future[str] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
