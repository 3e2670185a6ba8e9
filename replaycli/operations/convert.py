"""Turns another tool's buffer into a replaycli file."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from replaycli.arguments import check_choice, check_time_limit
from replaycli.errors import OutputError, UsageError
from replaycli.images import has_images
from replaycli.inputs.conversion import Converter, cast_floats, open_foreign, open_in_memory
from replaycli.inputs.opening import format_breach, is_ours, open_input
from replaycli.inputs.outputs import converted_path, input_record, output_path
from replaycli.inputs.resizing import parse_size, resized
from replaycli.public import public
from replaycli.reporting import Assignment, Reporter, Result, byte_size, listed, operation
from replaycli.schema import Field
from replaycli.sources.facts import NOTES, WARNINGS, sentences
from replaycli.sources.layout import ReadOptions, Source
from replaycli.sources.layout_file import read_layout, read_pin
from replaycli.sources.memory import InMemory, is_data, peeked
from replaycli.store import opening
from replaycli.store.atomic import atomic_output, check_parent
from replaycli.store.buffer import Buffer
from replaycli.store.frames.savings import estimate_saving
from replaycli.store.frames.stacks import find_pools
from replaycli.store.metadata import history_step
from replaycli.store.paths import PathLike, Sources, bytes_on_disk, dataset_name, named_paths
from replaycli.store.storage import Storage
from replaycli.store.verifier import Verifier
from replaycli.store.writer import Written, check_destination

FLOAT_TYPES = ("float16", "float32", "float64")
LEAST_NOTED_BYTES = 10**9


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
    source: Sources | Any,
    output: PathLike | None = None,
    *,
    map: str | None = None,
    select: str | None = None,
    assume_ordered: bool = False,
    unscale_actions: bool = False,
    agents: bool = False,
    bandit: bool = False,
    layout: PathLike | None = None,
    save_layout: PathLike | None = None,
    pin: Sequence[str] = (),
    no_guess: bool = False,
    time_limit: int | None = None,
    ends: str | None = None,
    dtype: str | None = None,
    resize: str | tuple[int, int] | None = None,
    compression: str | None = None,
    store_once: bool | None = None,
    shard_size: int | str | None = None,
    dry_run: bool = False,
    force: bool = False,
    reporter: Reporter | None = None,
) -> Conversion:
    """Read `source`, whatever made it, and write it to `output`: by default STEM.h5 beside it.

    `source` may be in memory: columns in a dict, rows or episodes in a list or an iterator, an array or a DataFrame.
    `map` names the slots (`"obs,action,reward,next_obs,done"` or `"obs=obs_buf"`), and `select` is the path to the
    buffer in a larger checkpoint. `assume_ordered` has each row follow the last even where the states don't chain.
    `unscale_actions` maps Stable-Baselines3's actions from [-1, 1] back to their space. `agents` says that an axis or a
    level holds agents, not environments. `bandit` makes each row an episode that terminates.
    `layout` is a file that says how to read the source, as `save_layout` writes it, even on a refusal. Each `pin` is
    one line of such a file, and wins over it. `no_guess` refuses whatever rests on custom alone. An end after
    `time_limit` steps is a timeout, and a longer run is cut. `ends` is "terminal" or "timeout", for ends with no flag.
    `dtype` is a float type for all float fields but the priorities. `resize` scales pictures to a height and width,
    as `"96x128"` or a pair. `compression` and `store_once` are by default as the input has them, and `shard_size` makes
    `output` a folder. A list, a glob or a folder of replaycli files is read as one dataset. No code in the file is run.
    """
    source, reporter = InMemory(source) if is_data(source) else source, reporter or Reporter()
    path, inputs = (source, []) if isinstance(source, InMemory) else (dataset_name(source), named_paths(source))
    if dtype is not None and dtype not in FLOAT_TYPES:
        raise UsageError(f"--dtype takes {listed(FLOAT_TYPES)}, not {dtype!r}")
    storage, size = Storage.asked(compression, store_once), None if resize is None else parse_size(resize)
    target = _target(path, output, sharded=shard_size is not None, dry_run=dry_run)
    if not dry_run and all(one.exists() for one in inputs):
        check_destination(target, force=force, shard_size=shard_size)
    reading = {
        "map": map,
        "select": select,
        "assume_ordered": assume_ordered,
        "unscale_actions": unscale_actions,
        "agents": agents,
        "bandit": bandit,
        "layout": layout and Path(layout),
        "pin": [pin] if isinstance(pin, str) else list(pin) or None,
        "no_guess": no_guess,
        "time_limit": time_limit,
        "ends": ends,
    }
    changes = {"dtype": dtype, "resize": resize if isinstance(resize, str) else size and "{}x{}".format(*size)}
    stored = {"compression": compression, "store_once": store_once, "no_store_once": store_once is False}
    writing: dict[str, Any] = {"shard_size": shard_size, "force": force}
    options = _read_options(reading, {"output": output, **changes, "dry_run": dry_run, **stored, **writing})
    save = None if save_layout is None else _layout_saver(Path(save_layout), [*inputs, target], force)
    verifier = Verifier()
    with _open(source, options, reading | changes, save, verifier, reporter) as converter:
        found = converter.source
        reporter.mapping(f"{path}: {found.description}", found.mapping)
        for note in sentences(found.facts, NOTES):
            reporter.note(note)
        for warning in sentences(found.facts, WARNINGS):
            reporter.warn(warning)
        converter = converter if size is None else resized(converter, size, reporter)
        _note_size(converter.source, storage, reporter)
        writing["final_metadata"] = partial(verifier.final_metadata, reporter=reporter)
        written = None if dry_run else converter.write(target, reporter, storage, **writing)
    if written and storage.or_else(converter.storage).store_once is None and has_images(written.fields):
        with opening.open(written.path) as buffer:
            if saving := estimate_saving(buffer, bytes_on_disk(written.path)):
                reporter.note(str(saving))
    return Conversion(found.description, found.mapping, converter.source.fields, found.rows, written)


def _note_size(source: Source, storage: Storage, reporter: Reporter) -> None:
    """Frames out of videos or JPEG files can take a hundred times the room of their source."""
    size = source.rows * sum(pool.frame.row_bytes for pool in find_pools(source.fields))
    if source.store_once and storage.compression is None and size >= LEAST_NOTED_BYTES:
        reporter.note(f"the frames take up to {byte_size(size)}; --compression jpeg or zstd and --resize take less")


def _target(path: Path | InMemory, output: PathLike | None, *, sharded: bool, dry_run: bool) -> Path:
    if isinstance(path, Path):
        is_default = output is None and not sharded
        return converted_path(path) if is_default else output_path(path, output, "", sharded=sharded)
    if output is None and not dry_run:
        raise UsageError(f"{path} has no file to name the output after; give one, as in convert(data, 'out.h5')")
    return Path(output or "")


@contextmanager
def _open(
    source: Sources | InMemory,
    options: ReadOptions,
    flags: Mapping[str, Any],
    save_layout: Callable[[str], None] | None,
    verifier: Verifier,
    reporter: Reporter,
) -> Iterator[Converter]:
    """One file of another tool is read as `options` say. Our own files, and any list, are copied as one dataset."""
    if isinstance(source := peeked(source) if isinstance(source, InMemory) else source, InMemory):
        with open_in_memory(source, options, flags, save_layout, reporter) as converter:
            yield converter
        return
    path, *others = named_paths(source)
    steered = options.pins or options.map or options.assume_ordered or options.agents or save_layout
    is_one_path = not others and not isinstance(source, Buffer)
    ours = isinstance(source, Buffer) or is_ours(path)
    if is_one_path and (not ours or (steered and format_breach(path))):
        with open_foreign(path, options, flags, save_layout, reporter) as converter:
            yield converter
        return
    if steered and ours:
        raise UsageError(
            f"{path} is a replaycli file already, so its fields need no mapping or selecting; replaycli repair "
            "has --time-limit too"
        )
    if steered:
        raise UsageError("to map or select in several files, convert each first, as with -o FOLDER/")
    with open_input(source, reporter) as buffer:
        description = "one dataset" if len(buffer.shards) > 1 else "a replaycli file"
        found = Source(description, (), buffer.fields, len(buffer), partial(verifier.blocks, buffer))
        metadata = buffer.metadata.after(history_step("convert", flags, [input_record(buffer)]))
        yield Converter(cast_floats(found, flags["dtype"]), metadata, Storage.of(buffer))


def _read_options(reading: Mapping[str, Any], others: Mapping[str, Any]) -> ReadOptions:
    """Flags win over pins, and pins over a layout file. `others` are the flags that advised commands repeat too."""
    limit, ends = reading["time_limit"], reading["ends"]
    check_time_limit(limit)
    if ends is not None:
        check_choice(ends, "--ends", "terminal", "timeout")
    pins, lines = ({}, {}) if reading["layout"] is None else read_layout(Path(reading["layout"]))
    given = dict(read_pin(text) for text in reading["pin"] or ())
    given |= {key: reading[key] for key in ("select", "unscale_actions", "bandit", "ends") if reading[key]}
    given |= {"agents": None} if reading["agents"] and not given.get("agents", pins.get("agents")) else {}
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
        reading["agents"],
        reading["no_guess"],
        command=tuple(flags),
        converting=True,
    )


def _layout_saver(path: Path, others: Iterable[Path], force: bool) -> Callable[[str], None]:
    """A function that writes a layout's text to `path`, which must be none of the `others`."""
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
