"""Turns another tool's buffer into a format-1 file."""

from __future__ import annotations

import itertools
import numbers
import os
import shlex
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from replaycli.dtypes import cast_checked
from replaycli.errors import FormatError, InputError, OutputError, UsageError
from replaycli.inputs.opening import input_record, is_ours, kept_compression, open_input, output_path
from replaycli.public import public
from replaycli.reporting import Assignment, Reporter, Result, listed, operation
from replaycli.schema import FIXED_DTYPES, Block, Field, members
from replaycli.sources import boundaries
from replaycli.sources.export_keys import HISTORY_KEY
from replaycli.sources.facts import NOTES, WARNINGS, fact, sentences
from replaycli.sources.files.folders import files_in
from replaycli.sources.layout import Layout
from replaycli.sources.layout_file import read_layout, read_pin
from replaycli.sources.reading import convert_command, open_source
from replaycli.sources.source import ReadOptions, Source
from replaycli.store import opening
from replaycli.store.atomic import atomic_output, check_parent
from replaycli.store.buffer import Buffer
from replaycli.store.checksums import file_checksum
from replaycli.store.codecs import NONE, compression_in
from replaycli.store.hdf5 import open_hdf5, reading
from replaycli.store.joining import NORMALIZATION
from replaycli.store.metadata import Metadata, check_format, history_step
from replaycli.store.opening import is_replaycli_file
from replaycli.store.paths import PathLike, Sources, name_of, named_paths
from replaycli.store.temporary import SUFFIX
from replaycli.store.verifier import Verifier
from replaycli.store.writer import Written, check_destination, write_buffer

FLOAT_TYPES = ("float16", "float32", "float64")
# Smaller rows gain little from compression, and are sampled a hundred times faster without it.
LEAST_IMAGE_BYTES = 1024


@public
@dataclass(frozen=True)
class Conversion(Result):
    """How a file was read, and where it went."""

    layout: str
    mapping: tuple[Assignment, ...]
    fields: Mapping[str, Field]
    rows: int
    written: Written | None
    """None after a dry run."""


@operation
def convert(
    source: Sources,
    output: PathLike | None = None,
    *,
    map: str | None = None,
    select: str | None = None,
    assume_ordered: bool = False,
    unscale_actions: bool = False,
    layout: PathLike | None = None,
    save_layout: PathLike | None = None,
    pin: Sequence[str] = (),
    no_guess: bool = False,
    time_limit: int | None = None,
    ends: str | None = None,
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
    `layout` is a file that says how to read the source, as `save_layout` writes it, even on a refusal. Each `pin` is
    one line of such a file, and wins over it. `no_guess` refuses whatever rests on custom alone. An end after
    `time_limit` steps is a timeout, and a longer run is cut. `ends` is "terminal" or "timeout", for ends with no flag.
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
    reading: dict[str, Any] = {
        "map": map,
        "select": select,
        "assume_ordered": assume_ordered,
        "unscale_actions": unscale_actions,
    }
    reading |= {"layout": layout and Path(layout), "pin": [pin] if isinstance(pin, str) else list(pin) or None}
    reading |= {"no_guess": no_guess, "time_limit": time_limit, "ends": ends}
    writing = {"compression": compression, "shard_size": shard_size, "force": force}
    options = _read_options(reading, {"output": output, "dtype": dtype, "dry_run": dry_run, **writing})
    save = None if save_layout is None else _layout_saver(Path(save_layout), [*named_paths(source), target], force)
    verifier = Verifier()
    with _opened(source, options, {**reading, "dtype": dtype}, reporter, save, verifier) as (found, metadata, kept):
        reporter.mapping(f"{path}: {found.description}", found.mapping)
        for note in sentences(found.facts, NOTES):
            reporter.note(note)
        for warning in sentences(found.facts, WARNINGS):
            reporter.warn(warning)
        writing["compression"] = compression or kept
        conclude = partial(verifier.conclude, reporter=reporter)
        written = None if dry_run else _write(found, metadata, target, reporter, conclude=conclude, **writing)
    return Conversion(found.description, found.mapping, found.fields, found.rows, written)


def _read_options(reading: Mapping[str, Any], others: Mapping[str, Any]) -> ReadOptions:
    """Flags win over pins, and pins over a layout file."""
    limit, ends = reading["time_limit"], reading["ends"]
    if limit is not None and (not isinstance(limit, numbers.Integral) or limit < 1):
        raise UsageError(f"--time-limit takes a whole number of steps from 1 up, not {limit!r}")
    if ends not in (None, "terminal", "timeout"):
        raise UsageError(f"--ends takes terminal or timeout, not {ends!r}")
    pins, lines = ({}, {}) if reading["layout"] is None else read_layout(Path(reading["layout"]))
    given = dict(read_pin(text) for text in reading["pin"] or ())
    given |= {key: reading[key] for key in ("select", "unscale_actions", "ends") if reading[key]}
    given |= {"time_limit": int(limit)} if limit else {}
    given |= {"columns": None} if reading["map"] else {}
    flags = []
    for name, value in {**reading, **others, "map": None, "select": None}.items():
        values = value if isinstance(value, list) else [value]
        flag = "-o" if name == "output" else "--" + name.replace("_", "-")
        flags += [word for one in values if one for word in ([flag] if one is True else [flag, str(one)])]
    return ReadOptions(
        {key: value for key, value in (pins | given).items() if value is not None},
        {key: line for key, line in lines.items() if key not in given},
        reading["map"],
        reading["assume_ordered"],
        reading["no_guess"],
        command=tuple(flags),
        converting=True,
    )


def _layout_saver(path: Path, others: Iterable[Path], force: bool) -> Callable[[str], None]:
    check_parent(path)
    if path.resolve() in [other.resolve() for other in others]:
        raise UsageError(f"--save-layout needs a file of its own, not {path}")

    def save(text: str) -> None:
        if path.is_file() and not force:
            # A layout that differs may have been edited by hand.
            if path.stat().st_size != len(text.encode()) or path.read_bytes() != text.encode():
                raise OutputError(f"{path} already exists; pass --force to replace it, or save the layout elsewhere")
            return
        with atomic_output(path, force=force) as draft:
            draft.write_bytes(text.encode())

    return save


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
    recorded = {name: value for name, value in options.items() if name not in ("force", "save_layout") and value}
    recorded |= {"layout": Path(options["layout"])} if options.get("layout") else {}
    wanted = history_step("convert", recorded, [record])
    # A layout file may have been edited since.
    if options.get("layout") and step.get("layout_checksum") != file_checksum([Path(options["layout"])]):
        return False
    return all(step.get(key) == wanted[key] for key in ("command", "options", "inputs"))


def _name_of(path: Path) -> str:
    return path.resolve().name if path.is_dir() else path.name


def convert_for_reading(path: Path, output: Path, reporter: Reporter, *, as_stored: bool = False) -> None:
    """Convert on behalf of another command, which shows the guesses and warnings but not the whole mapping."""
    options = ReadOptions(as_stored=as_stored, command=_free_output(path))
    with _opened(path, options, {"as_stored": as_stored}, reporter) as (found, metadata, kept):
        guesses = [f"{one.origin} as {one.target}" for one in found.mapping if one.guessed]
        guessing = f", guessing {listed(guesses)}" if guesses else ""
        command = shlex.join(convert_command(path, "--dry-run"))
        reporter.note(f"read {path} as {found.description}{guessing}; to see how, run: {command}")
        # A file that is read as stored is about to be judged, ends and all.
        facts = [one for one in found.facts if not (as_stored and one.kind in boundaries.KINDS)]
        for warning in sentences(facts, WARNINGS):
            reporter.warn(warning)
        _write(found, metadata, output, reporter, compression=kept)


def _free_output(path: Path) -> tuple[str, ...]:
    """The -o that an advised command needs, where the default is taken, can't be written, or is temporary."""
    default = default_output(path)
    if not default.exists() and os.access(default.parent, os.W_OK) and not default.parent.name.endswith(SUFFIX):
        return ()
    names = (f"{default.stem}{f'.{number}' * (number > 1)}.h5" for number in itertools.count(1))
    return "-o", next(name for name in names if not Path(name).exists())


def _breaks_format(path: Path) -> bool:
    """Whether a file of our own format and version can only be read as another tool's is."""
    if not path.is_file():
        return False
    with open_hdf5(path) as file:
        check_format(file, path)
    try:
        with opening.open(path) as buffer:
            _ = buffer.metadata
    except FormatError:
        return True
    return False


@contextmanager
def _opened(
    source: Sources,
    options: ReadOptions,
    recorded: Mapping[str, Any],
    reporter: Reporter,
    save_layout: Callable[[str], None] | None = None,
    verifier: Verifier | None = None,
) -> Iterator[tuple[Source, Metadata, str | None]]:
    """The source, the metadata of the file that it will become, and the compression that that keeps."""
    path, *others = named_paths(source)
    steered = options.pins or options.map or options.assume_ordered or options.as_stored or save_layout
    ours = isinstance(source, Buffer) or is_ours(path)
    if others or isinstance(source, Buffer) or (ours and not (steered and _breaks_format(path))):
        if steered and ours:
            raise UsageError(
                f"{path} is a replaycli file already, so its fields need no mapping or selecting; replaycli repair "
                "has --time-limit too"
            )
        if steered:
            raise UsageError("to map or select in several files, convert each first, as with -o FOLDER/")
        with open_input(source, reporter) as buffer:
            description = "one dataset" if len(buffer.shards) > 1 else "a replaycli file"
            found = Source(
                description, (), buffer.fields, len(buffer), partial((verifier or Verifier()).blocks, buffer)
            )
            metadata = buffer.metadata.after(history_step("convert", recorded, [input_record(buffer)]))
            yield _cast(found, recorded.get("dtype")), metadata, kept_compression(buffer)
        return
    # Hashing releases the interpreter's lock, so it costs no time beside loading a pickle.
    checksum = _in_background(lambda: file_checksum(files_in(path)))
    with open_source(path, options, save_layout) as found:
        found = _cast(found, recorded.get("dtype"))
        step = history_step("convert", recorded, [(_name_of(path), checksum.result())])
        step["mapping"] = {one.origin: one.target for one in found.mapping}
        step["layout"] = asdict(found.layout or Layout())
        step["facts"] = [{"kind": one.kind, **one.data} for one in found.facts]
        # A command would give the source's folder away.
        facts = [replace(one, command=()) for one in found.facts]
        step["notes"] = [*sentences(facts, NOTES), *sentences(facts, WARNINGS)]
        if recorded.get("layout"):
            step["layout_checksum"] = file_checksum([Path(recorded["layout"])])
        values = {f"source/{name}": value for name, value in found.values.items()}
        if HISTORY_KEY in found.values:
            # The rows of an export are still normalized, and would otherwise pass for raw ones.
            values |= {name: found.values[name] for name in members(NORMALIZATION, found.values)}
        yield found, Metadata(values=values).after(step), _compression_of_images(path, found.fields)


def _compression_of_images(path: Path, fields: Mapping[str, Field]) -> str | None:
    if max(field.row_bytes for field in fields.values()) < LEAST_IMAGE_BYTES or not h5py.is_hdf5(path):
        return None
    with open_hdf5(path) as file, reading(path):
        return None if (found := compression_in(file)) == NONE else found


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
    facts = (*found.facts, fact("cast", fields=names, dtype=dtype))
    fields = {
        name: replace(field, dtype=np.dtype(dtype)) if name in names else field for name, field in found.fields.items()
    }
    return replace(found, fields=fields, facts=facts, blocks=lambda: _cast_blocks(found.blocks(), names, dtype))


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
