"""What `validate` and `repair` share: opening a file as it is stored, and running every check on it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial, reduce
from pathlib import Path

from replaycli.errors import FormatError, InputError, ReplayError
from replaycli.reporting import Reporter
from replaycli.sharing.running import run_tasks
from replaycli.sharing.tasks import Task
from replaycli.sources.facts import WARNINGS, sentences
from replaycli.sources.reading import open_source
from replaycli.sources.source import ReadOptions
from replaycli.stats.checks.basis import Basis, find_basis
from replaycli.stats.checks.findings import Finding
from replaycli.stats.checks.integrity import integrity_findings
from replaycli.stats.checks.proof import settle
from replaycli.stats.checks.scan import Scan, scan_rows
from replaycli.stats.checks.tally import Tally
from replaycli.stats.checks.verdicts import MARGIN
from replaycli.store import opening
from replaycli.store.buffer import Buffer
from replaycli.store.checksums import file_checksum
from replaycli.store.hdf5 import open_hdf5
from replaycli.store.metadata import Metadata, check_format, history_step
from replaycli.store.scratch import scratch
from replaycli.store.shard_tasks import over_shards
from replaycli.store.shards import ShardedBuffer
from replaycli.store.writer import write_buffer


def examine(buffer: Buffer, reporter: Reporter, asked: Collection[str] = ()) -> tuple[Scan, list[Finding]]:
    """One pass for the checksums, and one for all else unless a finding is in doubt. `asked` checks need no proof."""

    def scan_with(basis: Basis) -> Scan:
        return reduce(Scan.extend, over_shards(buffer, partial(_scan, basis), reporter, "checking", margin=MARGIN))

    damage = list(_integrity(buffer, reporter))
    scan, findings = settle(find_basis(buffer), scan_with, asked)
    return scan, damage + findings


def findings_by_file(paths: Sequence[Path], reporter: Reporter, *, despite_damage: bool = False) -> list[Finding]:
    """Check each file against itself, so that a bad one is named. `despite_damage` makes findings of errors too."""

    def unreadable(number: int, error: ReplayError) -> list[Finding]:
        if not despite_damage or not isinstance(error, InputError):
            raise error
        message = str(error).replace(str(paths[number].absolute()), str(paths[number]))
        return [Finding("format", Tally(1), message, flags=None)]

    tasks = (Task(path, partial(_findings_in, path.absolute(), path)) for path in paths)
    results = run_tasks(tasks, len(paths), reporter, "checksums", len(paths), failed=unreadable)
    return [finding for findings in results for finding in findings]


def _scan(basis: Basis, buffer: Buffer, rows: range, reporter: Reporter) -> Scan:
    with reporter.progress("checking", len(rows)) as advance:
        return scan_rows(buffer, basis, rows.start, rows.stop, advance)


def _integrity(buffer: Buffer, reporter: Reporter) -> Iterable[Finding]:
    if not isinstance(buffer, ShardedBuffer):
        return integrity_findings(buffer, reporter)
    return findings_by_file(list(filter(opening.is_replaycli_file, buffer.shards)), reporter)


def _findings_in(path: Path, shown_as: Path, reporter: Reporter) -> list[Finding]:
    with opening.open(path) as shard:
        shard.path = shown_as
        return [replace(one, message=f"{shown_as}: {one.message}") for one in integrity_findings(shard, reporter)]


@contextmanager
def salvaged(path: Path, reporter: Reporter) -> Iterator[Buffer]:
    """A file that breaks format 1, read as another tool's HDF5 file would be. Raises InputError if even that fails."""
    with open_hdf5(path) as file:
        # A later format may mean something else by the same names.
        check_format(file, path)
    with scratch(folder=True) as folder:
        with open_source(path, ReadOptions(as_stored=True)) as found:
            for warning in sentences(found.facts, WARNINGS):
                reporter.warn(warning)
            step = history_step("convert", {"as_stored": True}, [(path.name, file_checksum([path]))])
            step["facts"] = [{"kind": one.kind, **one.data} for one in found.facts]
            metadata = Metadata(values={f"source/{name}": value for name, value in found.values.items()}).after(step)
            written = write_buffer(folder / "salvaged.h5", found.fields, found.blocks(), metadata, rows=found.rows)
        with opening.open(written.path) as buffer:
            buffer.path = path
            yield buffer


def format_breach(path: Path) -> FormatError | None:
    """Why a file that declares itself ours can't be opened as it is. Damage to the file itself is raised."""
    try:
        if opening.is_replaycli_file(path):
            with opening.open(path) as buffer:
                _ = buffer.metadata
    except FormatError as breach:
        return breach
    return None


class Lenient(Reporter):
    """Passes a reader's warnings on as notes, since the findings are the warnings here."""

    def __init__(self, reporter: Reporter) -> None:
        super().__init__()
        self._reporter = reporter

    def note(self, message: str) -> None:
        self._reporter.note(message)

    def warn(self, message: str) -> None:
        super().warn(message)
        self._reporter.note(message)

    def progress(self, label: str, total: int | None) -> AbstractContextManager[Callable[[int], None]]:  # type: ignore[override]
        return self._reporter.progress(label, total)
