"""Converts many files, each to a file of its own. One bad file does not stop the rest."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from replaycli.errors import OutputError, ReplayError, StrictError, UsageError, cause_of
from replaycli.inputs.conversion import foreign_record
from replaycli.inputs.opening import is_ours
from replaycli.inputs.outputs import converted_path, input_record, stem_of
from replaycli.operations.convert import Conversion, convert
from replaycli.parallel.tasks import Task
from replaycli.parallel.workers import run_tasks, workers
from replaycli.public import checks_arguments, public
from replaycli.reporting import Reporter, Result, counted, listed
from replaycli.sources.memory import is_data
from replaycli.store import opening
from replaycli.store.buffer import Buffer
from replaycli.store.checksums import file_checksum
from replaycli.store.dataset_files import is_replaycli_file
from replaycli.store.metadata import history_step
from replaycli.store.paths import ONE_SOURCE, OneSource, PathLike, dataset_name, hdf5_files_in, is_glob
from replaycli.store.sharding.labels import label_at, missing_shards, of_one_set, shard_name
from replaycli.store.sharding.sets import parse_shard_size

# The others are passed on to `convert`.
OWN_ARGUMENTS = ("sources", "folder", "jobs", "scheduler", "reporter")


@public
@dataclass(frozen=True)
class Outcome(Result):
    """What became of one input. With neither a conversion nor an error, its output was there already."""

    source: Path
    output: Path
    conversion: Conversion | None = None
    error: ReplayError | None = None


@checks_arguments
def convert_many(
    sources: OneSource | Iterable[OneSource],
    folder: PathLike | None = None,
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
    jobs: int | None = None,
    scheduler: str | None = None,
    reporter: Reporter | None = None,
) -> list[Outcome]:
    """Convert each source with `convert`'s options, into `folder` by its relative path, or else beside it.

    An output that was made from the same bytes with the same options is left alone, so a rerun does only what is left.
    A failure is returned in its outcome, not raised. `jobs` or `scheduler` shares the files among Dask workers.
    """
    options = {name: value for name, value in locals().items() if name not in OWN_ARGUMENTS}
    if is_data(sources) and not isinstance(sources, Iterator):
        raise UsageError("convert_many takes files; pass data that is in memory to convert, with an output")
    reporter, sources = reporter or Reporter(), [sources] if isinstance(sources, ONE_SOURCE) else list(sources)
    opening.check_unreplaced(sources)
    # Each source is read by its name, and such a buffer's name may match other files too.
    if joined := [one.path for one in sources if isinstance(one, Buffer) and is_glob(dataset_name(one))]:
        raise UsageError(f"{joined[0]} is an open buffer of several files, not of one folder; pass it to convert")
    paths = list({os.path.abspath(dataset_name(one)): dataset_name(one) for one in sources}.values())  # noqa: PTH100
    if not paths:
        raise UsageError("there is nothing to convert")
    if save_layout and len(paths) > 1:
        raise UsageError("--save-layout takes one source; save it from one file, and pass it to the rest with --layout")
    outputs = _outputs(paths, None if folder is None else Path(folder))
    tasks: Iterable[Task[Conversion | ReplayError | None]] = (
        Task(path, partial(convert_one, path, output, options, Path.cwd()))
        for path, output in zip(paths, outputs, strict=True)
    )
    outcomes = []
    with workers(jobs, scheduler, reporter):
        results = run_tasks(tasks, len(paths), reporter, "converting files", len(paths), failed=lambda _, error: error)
        for result, path, output in zip(results, paths, outputs, strict=True):
            outcomes.append(_outcome(path, output, result))
            for warning in outcomes[-1].warnings:
                reporter.warn(f"{path}: {warning}")
    unlike = _compare(outcomes, reporter)
    return [replace(one, warnings=(*one.warnings, *unlike.get(one.source, ()))) for one in outcomes]


def convert_one(
    source: Path, output: Path, options: dict[str, Any], start: Path, reporter: Reporter
) -> Conversion | None:
    """None if the output is there already. Relative paths begin at `start`."""
    if Path.cwd() != start:
        # A cluster's worker has a current folder of its own.
        source, output = start / source, start / output
        options = options | {name: start / options[name] for name in ("layout", "save_layout") if options.get(name)}
    skips = not any(options.get(name) for name in ("force", "dry_run", "save_layout"))
    if skips and _is_done(source, output, options):
        return None
    try:
        if not options.get("dry_run"):
            output.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise OutputError(f"can't make the folder {output.parent}: {cause_of(error)}") from error
    try:
        return convert(source, output, reporter=Reporter(strict=reporter.strict), **options)
    except OutputError:
        # A worker that was taken for dead may have finished this file meanwhile.
        if skips and _is_done(source, output, options):
            return None
        raise
    except StrictError as error:
        raise StrictError(f"{source}: {error}") from error


def _is_done(source: Path, output: Path, options: dict[str, Any]) -> bool:
    """Whether `output` is what converting these very bytes with these options made. A set of shards must be whole."""
    recorded = {name: value for name, value in options.items() if name not in ("force", "save_layout") and value}
    if (size := options.get("shard_size")) is not None:
        labels = list(map(label_at, hdf5_files_in(output))) if output.is_dir() else [None]
        if not of_one_set(labels) or missing_shards(labels):
            return False
        # Each shard has the set's history, which has a number of rows as a number, however it was given.
        number, of_bytes = parse_shard_size(size)
        output, recorded["shard_size"] = output / shard_name(0), size if of_bytes else number
    if not source.exists() or not is_replaycli_file(output):
        return False
    with opening.open(output) as buffer:
        step = buffer.metadata.history[-1] if buffer.metadata.history else {}
        if options.get("compression") not in (None, buffer.compression):
            return False
    stored = {name: step.get("options", {}).get(name) or None for name in ("compression", "store_once")}
    if options.get("store_once") not in (None, bool(stored["store_once"])):
        return False
    # Unless a way to store the rows is asked for, the one that was kept from the input will do.
    recorded |= stored
    if is_ours(source):
        with opening.open(source) as buffer:
            record = input_record(buffer)
    else:
        record = foreign_record(source)
    if layout := options.get("layout"):
        recorded["layout"] = Path(layout)
        # It may have been edited since.
        if step.get("layout_checksum") != file_checksum([Path(layout)]):
            return False
    wanted = history_step("convert", recorded, [record])
    return all(step.get(key) == wanted[key] for key in ("command", "options", "inputs"))


def _outcome(source: Path, output: Path, result: Conversion | ReplayError | None) -> Outcome:
    if isinstance(result, ReplayError):
        # A cluster's worker heads its error with the full path. The rest may quote the data, and stays as it is.
        if (cause := str(result).removeprefix(f"{source.absolute()}: ")) != str(result):
            result.args = (f"{source}: {cause}",)
        return Outcome(source, output, error=result)
    if result is None:
        return Outcome(source, output)
    if result.written is not None:
        result = replace(result, written=replace(result.written, path=output))
    return Outcome(source, output, result, notes=result.notes, warnings=result.warnings)


def _outputs(paths: list[Path], folder: Path | None) -> list[Path]:
    """An output for each path, no two alike."""
    if folder is None:
        outputs = [converted_path(path) for path in paths]
    else:
        parents = [Path(os.path.abspath(path)).parent for path in paths]  # noqa: PTH100
        common = os.path.commonpath(parents)
        outputs = [
            folder / parent.relative_to(common) / f"{stem_of(path)}.h5"
            for path, parent in zip(paths, parents, strict=True)
        ]
    # old.pkl and old.npz must not both become old.h5.
    uses = Counter(outputs)
    return [
        output.with_name(f"{path.name}.h5") if uses[output] > 1 else output
        for path, output in zip(paths, outputs, strict=True)
    ]


def _compare(outcomes: list[Outcome], reporter: Reporter) -> dict[Path, list[str]]:
    """Show each distinct mapping once, and warn of files mapped unlike most with their slots. Gives those warnings."""
    warnings: dict[Path, list[str]] = {}
    shown: set[tuple[Any, ...]] = set()
    readings: dict[tuple[str, ...], dict[tuple[str, ...], list[Path]]] = {}
    for outcome in outcomes:
        if outcome.conversion is not None:
            mapping = {one.origin: one.target for one in outcome.conversion.mapping}
            if (key := tuple((one.origin, one.holds, one.target) for one in outcome.conversion.mapping)) not in shown:
                shown.add(key)
                reporter.mapping(f"{outcome.source}: {outcome.conversion.layout}", outcome.conversion.mapping)
        elif outcome.error is None:
            with opening.open(outcome.output) as buffer:
                mapping = buffer.metadata.history[-1].get("mapping", {})
        else:
            continue
        readings.setdefault(tuple(mapping), {}).setdefault(tuple(mapping.values()), []).append(outcome.source)
    for origins, ways in readings.items():
        (usual, most), *others = sorted(ways.items(), key=lambda way: -len(way[1]))
        for targets, sources in others:
            origin, here, there = next(cell for cell in zip(origins, targets, usual, strict=True) if cell[1] != cell[2])
            warning = (
                f"like files were read in unlike ways: {origin} went to {here} in {listed(sources, 3)}, but to {there} "
                f"in {counted(len(most), 'other')}, such as {most[0]}; --map reads them all one way"
            )
            reporter.warn(warning)
            warnings |= {source: [warning] for source in sources}
    return warnings
