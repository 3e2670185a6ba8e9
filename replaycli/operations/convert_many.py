"""Converts many files, each to a file of its own. One bad file does not stop the rest."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from replaycli.errors import OutputError, ReplayError, StrictError, UsageError
from replaycli.operations.convert import Conversion, convert, default_output, is_converted
from replaycli.operations.files import stem_of
from replaycli.reporting import Reporter, counted, listed
from replaycli.store import opening
from replaycli.store.atomic import cause_of
from replaycli.store.opening import PathLike


@dataclass(frozen=True)
class Outcome:
    """What became of one input. With neither a conversion nor an error, its output was there already."""

    source: Path
    output: Path
    conversion: Conversion | None = None
    error: ReplayError | None = None


def convert_many(
    sources: Iterable[PathLike], folder: PathLike | None = None, *, reporter: Reporter | None = None, **options: Any
) -> list[Outcome]:
    """Convert each source with `convert`'s options, into `folder` by its relative path, or else beside it.

    An output that was made from the same bytes with the same options is left alone, so a rerun does only what is left.
    A failure is returned in its outcome, not raised.
    """
    reporter = reporter or Reporter()
    paths = list({Path(os.path.abspath(source)): Path(source) for source in sources}.values())  # noqa: PTH100
    if not paths:
        raise UsageError("there is nothing to convert")
    outputs = _outputs(paths, None if folder is None else Path(folder))
    outcomes = []
    with reporter.progress("converting files", len(paths)) as advance:
        for path, output in zip(paths, outputs, strict=True):
            outcomes.append(convert_one(path, output, options, strict=reporter.strict))
            _relay(outcomes[-1], reporter)
            advance(1)
    _compare(outcomes, reporter)
    return outcomes


def convert_one(source: Path, output: Path, options: dict[str, Any], *, strict: bool) -> Outcome:
    made = [] if options.get("dry_run") else [folder for folder in output.parents if not folder.exists()]
    try:
        if not options.get("force") and not options.get("dry_run") and is_converted(source, output, options):
            return Outcome(source, output)
        try:
            if made:
                output.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise OutputError(f"can't make the folder {output.parent}: {cause_of(error)}") from error
        return Outcome(source, output, convert(source, output, reporter=Reporter(strict=strict), **options))
    except UsageError:
        raise
    except ReplayError as error:
        named = StrictError(f"{source}: {error}") if isinstance(error, StrictError) else error
        return Outcome(source, output, error=named)


def _outputs(paths: list[Path], folder: Path | None) -> list[Path]:
    if folder is None:
        outputs = [default_output(path) for path in paths]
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


def _relay(outcome: Outcome, reporter: Reporter) -> None:
    if outcome.conversion is not None:
        for warning in outcome.conversion.warnings:
            reporter.warn(f"{outcome.source}: {warning}")


def _compare(outcomes: list[Outcome], reporter: Reporter) -> None:
    """Show each distinct reading once, and warn where files with the same slots were not read the same way."""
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
            reporter.warn(
                f"like files were read in unlike ways: {origin} went to {here} in {listed(sources, 3)}, but to {there} "
                f"in {counted(len(most), 'other')}, such as {most[0]}; --map reads them all one way"
            )
