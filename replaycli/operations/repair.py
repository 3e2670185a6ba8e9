"""`replaycli.repair`: a copy of a buffer with what `validate` finds mended."""

from __future__ import annotations

import numbers
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from replaycli.errors import InputError, UsageError
from replaycli.operations.editing import Destination, Writing, recorded
from replaycli.operations.examining import examine, format_breach, salvaged
from replaycli.operations.files import kept_compression, open_input
from replaycli.reporting import Reporter, counted
from replaycli.schema import FIXED_DTYPES, Block, Field
from replaycli.stats.checks.findings import Finding
from replaycli.stats.checks.integrity import unfit_partition_rule
from replaycli.stats.checks.lengths import Lengths
from replaycli.stats.checks.mending import Mender
from replaycli.stats.checks.scan import Scan
from replaycli.stats.checks.verdicts import judge_rows
from replaycli.store.buffer import Buffer
from replaycli.store.metadata import Metadata
from replaycli.store.opening import PathLike, Sources, is_replaycli_file
from replaycli.store.shard_paths import name_of
from replaycli.store.writer import Written, write_buffer

if TYPE_CHECKING:
    from typing_extensions import Unpack

DONE = {
    "format": "dropped the partition rule, which does not fit the fields",
    "numbering": "numbered the rows anew, since ids or steps went backwards in {rows}",
    "non_finite": "dealt with {rows} holding NaN or infinity: dropped, unless only a needless next observation was hit",
    "inverted_flag": "inverted {inverted}",
    "padding": "dropped {rows} of all zeros",
    "shifted_flags": "moved the flags of {rows} onto the resets",
    "jumps": "ended the episode in {rows} where the state jumps",
    "borrowed_next": "marked the next observation of {rows} as unknown, since it was the following episode's",
    "terminal_runs": "cleared the terminal of {rows}, keeping the last of each run",
    "inner_flags": "started a new episode after {rows} with a flag",
}
"""What is said of the findings that are always mended."""


def repair(
    source: Sources,
    output: PathLike | None = None,
    *,
    time_limit: int | None = None,
    drop_duplicates: bool = False,
    drop_one_step: bool = False,
    reporter: Reporter | None = None,
    **writing: Unpack[Writing],
) -> Written:
    """Write a mended copy of `source`, by default as `STEM.repair.h5`. The notes say what changed.

    Flags are put right, jumps become timeouts, and rows of padding, NaN or infinity are dropped. What could be meant is
    left unless asked for: `time_limit` makes every episode's step of that number a timeout, and the other two drop
    whole episodes. `compression`, `shard_size` and `force` are as for every edit.
    """
    reporter = reporter or Reporter()
    if time_limit is not None and (not isinstance(time_limit, numbers.Integral) or time_limit < 1):
        raise UsageError(f"--time-limit takes a whole number of steps from 1 up, not {time_limit!r}")
    destination = Destination.of(source, output, ".repair.h5", writing)
    options = {"time_limit": time_limit, "drop_duplicates": drop_duplicates, "drop_one_step": drop_one_step}
    with ExitStack() as stack:
        buffer, scan, findings = _examined(source, stack, reporter, needs_order=time_limit is not None)
        duplicates = scan.census.duplicates() if drop_duplicates else np.empty(0, np.int64)
        cuts = time_limit is not None and Lengths(scan.census.last_rows).longest > time_limit
        marks_next = scan.loses_next or (cuts and not scan.basis.recorded)
        mender = Mender(
            scan.basis, time_limit=time_limit, duplicates=duplicates, drop_one_step=drop_one_step, marks_next=marks_next
        )

        def blocks() -> Iterator[Block]:
            kept = 0
            for verdicts in judge_rows(buffer, scan.basis, 0, len(buffer)):
                yield (block := mender.mend(verdicts))
                kept += len(block["terminals"])
            if len(buffer) and not kept:
                raise InputError(
                    f"{buffer.path}: no row would be left; replaycli validate shows what is wrong with them"
                )
            _tell_changes(scan, findings, mender, options, reporter)

        fields = {**buffer.fields, **({"next_known": Field(FIXED_DTYPES["next_known"])} if marks_next else {})}
        metadata = _as_one_step(recorded(buffer, "repair", options))
        if unfit_partition_rule(buffer) is not None:
            metadata = replace(metadata, partition_rule=None)
        drops = drop_one_step or len(duplicates) or scan.faults["padding"] or scan.faults["non_finite"]
        rows = None if drops else len(buffer)
        return write_buffer(
            destination.path,
            fields,
            blocks(),
            metadata,
            rows=rows,
            compression=destination.compression or kept_compression(buffer),
            shard_size=destination.shard_size,
            force=destination.force,
            reporter=reporter,
        )


def _as_one_step(metadata: Metadata) -> Metadata:
    """Reading a file as stored is part of `repair`, and no command of its own that could be run again."""
    *earlier, step = metadata.history
    if len(earlier) != 1 or not earlier[0].get("options", {}).get("as_stored"):
        return metadata
    return replace(metadata, history=({**earlier[0], **step, "inputs": earlier[0]["inputs"]},))


def _examined(
    source: Sources, stack: ExitStack, reporter: Reporter, *, needs_order: bool
) -> tuple[Buffer, Scan, list[Finding]]:
    if (breach := format_breach(name_of(source))) is not None:
        try:
            buffer = stack.enter_context(salvaged(name_of(source), reporter))
        except InputError as error:
            raise breach from error
        reporter.note(f"{breach}; it was read as another tool's file would be")
        return buffer, *examine(buffer, reporter)
    buffer = stack.enter_context(open_input(source, reporter, as_stored=True))
    scan, findings = examine(buffer, reporter)
    basis = scan.basis
    unchained = not basis.chained and "next_known" not in buffer.fields
    if unchained and not (needs_order or basis.inverted or is_replaycli_file(buffer.shards[0])):
        # As stored, each row follows the last. That is no claim to write down for rows that may be shuffled.
        reporter.note("the states don't chain, so the episodes are those that convert finds")
        buffer = stack.enter_context(open_input(source, Reporter()))
        scan, findings = examine(buffer, reporter)
    return buffer, scan, findings


def _tell_changes(
    scan: Scan, findings: list[Finding], mender: Mender, options: Mapping[str, int | None], reporter: Reporter
) -> None:
    told = len(reporter.notes) + len(reporter.warnings)
    for finding in findings:
        rows = counted(finding.found.count, "row")
        if finding.check in DONE:
            reporter.note(DONE[finding.check].format(rows=rows, inverted=" and ".join(scan.basis.inverted)))
        if finding.check == "checksum":
            reporter.warn(f"{finding.message}; the copy takes the values as they are now, right or wrong")
        elif finding.check == "jumps" and finding.flags and options["time_limit"] is None:
            reporter.note(f"smaller jumps are likely left; {' '.join(finding.flags)} would end those episodes too")
        elif finding.flags and not options[finding.flags[0].removeprefix("--").replace("-", "_")]:
            reporter.note(f"left as it is: {finding.message}; {' '.join(finding.flags)} {finding.remedy}")
        elif finding.check == "duplicate_episodes":
            reporter.note(f"dropped {finding.message}")
    changes, limit = mender.changes, options["time_limit"]
    if changes["one_step"]:
        reporter.note(f"dropped {counted(changes['one_step'], 'episode')} of one step")
    if changes["turned"]:
        reporter.note(f"turned {counted(changes['turned'], 'terminal')} at step {limit:,} into timeouts")
    if changes["cut"]:
        reporter.warn(
            f"cut episodes longer than {limit:,} steps in {counted(changes['cut'], 'place')} where no reset was seen; "
            "check that this is the task's time limit"
        )
    if limit is not None and not changes["turned"] and not changes["cut"]:
        reporter.note(f"--time-limit changed nothing: no episode has a terminal at step {limit:,}, or goes past it")
    if told == len(reporter.notes) + len(reporter.warnings):
        reporter.note("found nothing to mend")
