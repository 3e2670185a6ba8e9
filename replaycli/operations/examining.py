"""What `validate` and `repair` share: opening a file as it is stored, and running every check on it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path

from replaycli.errors import FormatError
from replaycli.reporting import Reporter
from replaycli.sources.reading import open_source
from replaycli.sources.source import ReadOptions
from replaycli.stats.checks.basis import find_basis
from replaycli.stats.checks.findings import Finding, findings_of
from replaycli.stats.checks.integrity import integrity_findings
from replaycli.stats.checks.scan import Scan, scan_rows
from replaycli.store import opening
from replaycli.store.buffer import Buffer
from replaycli.store.checksums import file_checksum
from replaycli.store.hdf5 import open_hdf5
from replaycli.store.metadata import Metadata, check_format, history_step
from replaycli.store.scratch import scratch
from replaycli.store.shards import ShardedBuffer
from replaycli.store.writer import write_buffer


def examine(buffer: Buffer, reporter: Reporter) -> tuple[Scan, list[Finding]]:
    """One pass for the checksums, and one for all else."""
    findings = list(_integrity(buffer, reporter))
    with reporter.progress("checking", len(buffer)) as advance:
        scan = scan_rows(buffer, find_basis(buffer), 0, len(buffer), advance)
    return scan, findings + findings_of(scan)


def _integrity(buffer: Buffer, reporter: Reporter) -> Iterator[Finding]:
    if not isinstance(buffer, ShardedBuffer):
        yield from integrity_findings(buffer, reporter)
        return
    # One at a time, so that the damaged shard is named.
    for path in filter(opening.is_replaycli_file, buffer.shards):
        with opening.open(path) as shard:
            yield from (replace(one, message=f"{path}: {one.message}") for one in integrity_findings(shard, reporter))


@contextmanager
def salvaged(path: Path, reporter: Reporter) -> Iterator[Buffer]:
    """A file that breaks format 1, read as another tool's HDF5 file would be. Raises InputError if even that fails."""
    with open_hdf5(path) as file:
        # A later format may mean something else by the same names.
        check_format(file, path)
    with scratch(folder=True) as folder:
        with open_source(path, ReadOptions(as_stored=True)) as found:
            for warning in found.remarks.warnings:
                reporter.warn(warning)
            step = history_step("convert", {"as_stored": True}, [(path.name, file_checksum([path]))])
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
