"""The checks of a format-1 file against what it says of itself: its format, checksums and partition rule."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from replaycli.errors import ExpressionError, InputError, ReplayError
from replaycli.expressions import Expression
from replaycli.parallel.tasks import Task
from replaycli.parallel.workers import run_tasks
from replaycli.reporting import Reporter, listed, with_progress
from replaycli.store import opening
from replaycli.store.buffer import Buffer
from replaycli.store.dataset_files import is_replaycli_file
from replaycli.store.sharding.buffer import ShardedBuffer
from replaycli.store.verifier import Verifier
from replaycli.validation.checks import Finding, RowCount


def file_findings(buffer: Buffer, reporter: Reporter) -> list[Finding]:
    """Reads every row that has a checksum. Raises InputError if some can't be read."""
    if isinstance(buffer, ShardedBuffer):
        return findings_by_file(list(filter(is_replaycli_file, buffer.shards)), reporter)
    return list(_check_file(buffer, reporter))


def findings_by_file(paths: Sequence[Path], reporter: Reporter, *, despite_damage: bool = False) -> list[Finding]:
    """Check each file in a task of its own, so that a bad one is named. `despite_damage` makes findings of errors."""

    def unreadable(number: int, error: ReplayError) -> list[Finding]:
        if not despite_damage or not isinstance(error, InputError):
            raise error
        # A task opens the absolute path, so a failure to open names that. Here, it names the path as it was given.
        try:
            opening.open(paths[number]).close()
        except InputError as failure:
            error = failure
        return [Finding("format", RowCount(1), str(error), flags=None)]

    tasks = (Task(path, partial(_check_path, path.absolute(), path)) for path in paths)
    results = run_tasks(tasks, len(paths), reporter, "checksums", len(paths), failed=unreadable)
    return [finding for findings in results for finding in findings]


def unfit_partition_rule(buffer: Buffer) -> str | None:
    """Why the stored rule can't be worked out, if it can't."""
    try:
        if buffer.partition_rule is not None:
            Expression.rule(buffer.partition_rule, buffer.fields)
    except ExpressionError as error:
        return error.problem
    return None


def _check_path(path: Path, shown_as: Path, reporter: Reporter) -> list[Finding]:
    with opening.open(path) as shard:
        shard.path = shown_as
        return [replace(one, message=f"{shown_as}: {one.message}") for one in _check_file(shard, reporter)]


def _check_file(buffer: Buffer, reporter: Reporter) -> Iterator[Finding]:
    """The `format` and `checksum` checks of one file."""
    if (reason := unfit_partition_rule(buffer)) is not None:
        yield Finding("format", RowCount(1), f"the partition rule does not fit the fields: {reason}")
    stored = buffer.metadata.checksums
    checked, verifier = [name for name in buffer.fields if name in stored], Verifier()
    if unchecked := [name for name in buffer.fields if name not in stored]:
        reporter.note(f"no checksum is stored for {listed(unchecked) if checked else 'any field'}")
    try:
        for _ in with_progress(verifier.blocks(buffer, checked), reporter, "checksums", len(buffer)) if checked else ():
            pass
    except InputError as error:
        unreadable = listed(name for name in checked if not _is_readable(buffer, name))
        raise InputError(f"{error} (in {unreadable})") from error
    lost = [name for name in stored if name not in buffer.fields]
    changed = [name for names in verifier.mismatches.values() for name in names if name not in lost]
    for names, message in (
        (lost, f"a checksum is stored for {listed(lost)}, but no such field"),
        (changed, f"the checksum does not match the rows of {listed(changed, 20)}"),
    ):
        if names:
            yield Finding("checksum", RowCount(len(names)), message, mismatches={buffer.path: names})


def _is_readable(buffer: Buffer, name: str) -> bool:
    try:
        for _ in buffer.blocks([name]):
            pass
    except InputError:
        return False
    return True
