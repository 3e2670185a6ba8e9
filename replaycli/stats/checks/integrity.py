"""Checks a format-1 file against what it says of itself: its checksums and its partition rule."""

from __future__ import annotations

from collections.abc import Iterator

from replaycli.errors import ExpressionError, InputError
from replaycli.expressions import Expression
from replaycli.reporting import Reporter, listed, tracked
from replaycli.stats.checks.findings import Finding
from replaycli.stats.checks.tally import Tally
from replaycli.store.buffer import Buffer
from replaycli.store.verifying import Verifier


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
