"""`replaycli.validate`: what is wrong with a buffer, and the commands that mend it."""

import shlex
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from replaycli.errors import InputError
from replaycli.inputs.opening import format_breach, is_ours, open_input
from replaycli.parallel.workers import workers
from replaycli.public import checks_arguments
from replaycli.reporting import Recorder, Reporter
from replaycli.store.buffer import Buffer
from replaycli.store.dataset_files import is_replaycli_file
from replaycli.store.paths import Sources, as_arguments, dataset_name, given_names, hdf5_files_in, named_paths
from replaycli.validation.checks import ALL_ZEROS, CHECKS, ERROR, Finding, RowCount
from replaycli.validation.file_checks import findings_by_file
from replaycli.validation.findings import notes_on, run_checks
from replaycli.validation.malformed import open_despite_breach

LISTED_ROWS = 10


@checks_arguments
def validate(
    source: Sources, *, jobs: int | None = None, scheduler: str | None = None, reporter: Reporter | None = None
) -> dict[str, Any]:
    """Check a buffer, or anything that `convert` reads. Another tool's file is judged by the values stored in it.

    The result is what `replaycli validate --json` prints. Its `valid` is false if there are errors, or with a strict
    reporter any findings at all. A damaged HDF5 file is a finding; a file that is missing, or is no buffer, raises.
    `jobs` or `scheduler` shares the shards among Dask workers.
    """
    reporter = reporter or Reporter()
    with workers(jobs, scheduler, reporter):
        return validated(source, source, reporter, LISTED_ROWS)


def validated(source: Sources, read: Sources, reporter: Reporter, most_rows: int) -> dict[str, Any]:
    """As `validate`, with up to `most_rows` of each finding. `read` may be a buffer that `source` was opened as."""
    rows, findings = _check(read, _WarningsAsNotes(recorder := Recorder(reporter)))
    names, arguments = given_names(source), as_arguments(source)
    errors = sum(CHECKS[finding.check].severity == ERROR for finding in findings)
    return {
        "file": names[0] if len(names) == 1 else str(dataset_name(source)),
        "rows": rows,
        "valid": not (findings if reporter.strict else errors),
        "errors": errors,
        "warnings": len(findings) - errors,
        "findings": [
            {
                "check": finding.check,
                "severity": CHECKS[finding.check].severity,
                "count": finding.found.count,
                "rows": list(finding.found.rows[:most_rows]),
                "message": finding.message,
                "effect": CHECKS[finding.check].effect,
                "command": _command(arguments, [finding]),
                "remedy": finding.remedy.replace("FILE", shlex.join(arguments)),
            }
            for finding in findings
        ],
        "command": _command(arguments, findings),
        "notes": recorder.notes,
    }


class _WarningsAsNotes(Recorder):
    """Passes a reader's warnings on as notes, since the findings are the warnings here."""

    def warn(self, message: str) -> None:
        self.note(message)


def _check(source: Sources, reporter: Reporter) -> tuple[int | None, list[Finding]]:
    """The number of rows, or None if they can't be read, and the findings."""
    path = dataset_name(source)
    findings: list[Finding] = []
    with ExitStack() as stack:
        try:
            if (breach := format_breach(source)) is not None:
                findings.append(Finding("format", RowCount(1), str(breach)))
            buffer = stack.enter_context(
                open_despite_breach(path, reporter) if breach else open_input(source, reporter, as_stored=True)
            )
            scan, found = run_checks(buffer, reporter)
            found += _unwritten_rows(buffer)
        except InputError as error:
            if damaged := _damaged_shards(source, reporter):
                return None, damaged
            if not _is_ours_or_damaged(path):
                raise
            return None, [Finding("format", RowCount(1), findings[0].message if findings else str(error), flags=None)]
    for note in notes_on(scan):
        reporter.note(note)
    return scan.stop, findings + found


def _damaged_shards(source: Sources, reporter: Reporter) -> list[Finding]:
    """If some of a dataset's files can't be read, what is wrong with each file alone. One must not hide the others."""
    named = [path for path in named_paths(source) if _is_ours_or_damaged(path)]
    files = [file for path in named for file in (hdf5_files_in(path) if path.is_dir() else [path])]
    findings = findings_by_file(files, reporter, despite_damage=True) if len(files) > 1 else []
    return findings if any(finding.flags is None for finding in findings) else []


def _unwritten_rows(buffer: Buffer) -> list[Finding]:
    """The zeros at the end of another tool's file, which its reader leaves out."""
    if all(map(is_replaycli_file, buffer.shards)):
        return []
    steps = [step for step in buffer.metadata.history if step.get("options", {}).get("as_stored")]
    counts = [fact["count"] for step in steps for fact in step.get("facts", ()) if fact["kind"] == "blank_rows"]
    rows = len(buffer)
    return [Finding("padding", RowCount.of(np.arange(rows, rows + n)), f"{n:,} rows {ALL_ZEROS}") for n in counts]


def _is_ours_or_damaged(path: Path) -> bool:
    try:
        return is_ours(path)
    except InputError:
        return path.is_dir() or bool(h5py.is_hdf5(path))


def _command(arguments: list[str], findings: Iterable[Finding]) -> str | None:
    """The one `repair` command that mends all of these that can be mended."""
    chosen: dict[str, tuple[str, ...]] = {}
    mendable = [finding.flags for finding in findings if finding.flags is not None]
    for flags in filter(None, mendable):
        chosen.setdefault(flags[0], flags)
    words = ["replaycli", "repair", *arguments, *(word for flags in chosen.values() for word in flags)]
    return shlex.join(words) if mendable else None
