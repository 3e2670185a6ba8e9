"""What `validate` and `repair` share: opening a file as it is stored, and running every check on it."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial, reduce
from pathlib import Path

from replaycli.errors import ExpressionError, FormatError, InputError, ReplayError
from replaycli.expressions import Expression
from replaycli.parallel.tasks import Task
from replaycli.parallel.workers import run_tasks
from replaycli.reporting import Recorder, Reporter, listed, tracked
from replaycli.sources.facts import WARNINGS, sentences
from replaycli.sources.reading import open_source
from replaycli.sources.source import ReadOptions
from replaycli.store import opening
from replaycli.store.buffer import Buffer
from replaycli.store.checksums import file_checksum
from replaycli.store.hdf5 import open_hdf5
from replaycli.store.metadata import Metadata, check_format, history_step
from replaycli.store.paths import Sources, name_of
from replaycli.store.sharding.buffer import ShardedBuffer
from replaycli.store.sharding.tasks import over_shards
from replaycli.store.temporary import scratch
from replaycli.store.verifier import Verifier
from replaycli.store.writer import write_buffer
from replaycli.validation.baseline import Basis, find_basis
from replaycli.validation.findings import Finding
from replaycli.validation.proof import settle
from replaycli.validation.scan import Scan, scan_rows
from replaycli.validation.verdicts import MARGIN, Tally

# JOINED: Checks a format-1 file against what it says of itself: its checksums and its partition rule.


def integrity_findings(buffer: Buffer, reporter: Reporter) -> Iterator[Finding]:
    """Reads every row. Raises InputError if some can't be read."""
    if (reason := unfit_partition_rule(buffer)) is not None:
        yield Finding("format", Tally(1), f"the partition rule does not fit the fields: {reason}")
    stored = buffer.metadata.checksums
    checked, verifier = [name for name in buffer.fields if name in stored], Verifier()
    if unchecked := [name for name in buffer.fields if name not in stored]:
        reporter.note(f"no checksum is stored for {listed(unchecked) if checked else 'any field'}")
    try:
        for _ in tracked(verifier.blocks(buffer, checked), reporter, "checksums", len(buffer)) if checked else ():
            pass
    except InputError as error:
        raise InputError(f"{error} (in {listed(name for name in checked if not _readable(buffer, name))})") from error
    lost = [name for name in stored if name not in buffer.fields]
    changed = [name for names in verifier.mismatches.values() for name in names if name not in lost]
    for names, message in (
        (lost, f"a checksum is stored for {listed(lost)}, but no such field"),
        (changed, f"the checksum does not match the rows of {listed(changed, 20)}"),
    ):
        if names:
            yield Finding("checksum", Tally(len(names)), message, mismatches={buffer.path: names})


def unfit_partition_rule(buffer: Buffer) -> str | None:
    """Why the stored rule can't be worked out, if it can't."""
    try:
        if buffer.partition_rule is not None:
            Expression.condition(buffer.partition_rule, buffer.fields)
    except ExpressionError as error:
        return str(error).splitlines()[0]
    return None


def _readable(buffer: Buffer, name: str) -> bool:
    try:
        for _ in buffer.blocks([name]):
            pass
    except InputError:
        return False
    return True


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


def format_breach(source: Sources) -> FormatError | None:
    """Why a file that declares itself ours can't be opened as it is. Damage to the file itself is raised."""
    try:
        if not isinstance(source, Buffer) and opening.is_replaycli_file(path := name_of(source)):
            with opening.open(path) as buffer:
                _ = buffer.metadata
    except FormatError as breach:
        return breach
    return None


class Lenient(Recorder):
    """Passes a reader's warnings on as notes, since the findings are the warnings here."""

    def warn(self, message: str) -> None:
        self._reporter.note(message)
        self.warnings.append(message)
