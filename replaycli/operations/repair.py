"""`replaycli.repair`: a copy of a buffer with what `validate` finds mended."""

from __future__ import annotations

import numbers
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from replaycli.errors import InputError, UsageError
from replaycli.operations.arguments import as_list, check_choice
from replaycli.operations.editing import Destination, Writing, recorded
from replaycli.operations.examining import examine, format_breach, salvaged
from replaycli.operations.files import kept_compression, open_input
from replaycli.reporting import Reporter, counted
from replaycli.schema import FIXED_DTYPES, Block, Field
from replaycli.stats.checks.findings import UNPROVED, Finding
from replaycli.stats.checks.integrity import unfit_partition_rule
from replaycli.stats.checks.mending import Mender
from replaycli.stats.checks.scan import Scan
from replaycli.stats.checks.verdicts import judge_rows
from replaycli.store.buffer import Buffer
from replaycli.store.metadata import Metadata
from replaycli.store.opening import PathLike, Sources, is_replaycli_file
from replaycli.store.shard_paths import name_of
from replaycli.store.verifying import with_mismatches
from replaycli.store.writer import Written, write_buffer

if TYPE_CHECKING:
    from typing_extensions import Unpack

NUMBERING = ("episode_ids", "episode_steps")
DONE = {
    "format": "dropped the partition rule, which does not fit the fields",
    "numbering": "numbered the rows anew, since ids or steps went backwards in {rows}",
    "non_finite": "dealt with {rows} holding NaN or infinity: dropped, unless only a needless next observation was hit",
    "inverted_flag": "inverted {inverted}",
    "padding": "dropped {rows} of all zeros",
    "reset_rows": "dropped {rows} in which the environment only reset",
    "shifted_flags": "moved the flags of {rows} onto the resets",
    "jumps": "ended the episode in {rows} where the state jumps",
    "borrowed_next": "marked the next observation of {rows} as unknown, since it was the following episode's",
    "terminal_runs": "cleared the terminal of {rows}, keeping the last of each run",
    "false_timeouts": "cleared the timeout of {rows} where the states go on",
    "inner_flags": "started a new episode after {rows} with a flag",
}
"""What is said of the findings that need no flag of their own."""


def repair(
    source: Sources,
    output: PathLike | None = None,
    *,
    time_limit: int | None = None,
    keep_terminals: bool = False,
    drop_duplicates: bool = False,
    drop_one_step: bool = False,
    mend: str | Iterable[str] | None = None,
    reporter: Reporter | None = None,
    **writing: Unpack[Writing],
) -> Written:
    """Write a mended copy of `source`, by default as `STEM.repair.h5`. The notes say what changed.

    Only what the evidence proves is changed: flags are put right, jumps become timeouts, and rows that are no steps or
    are not finite are dropped. The rest is left unless asked for: `time_limit` makes every episode's step of that
    number a timeout, or with `keep_terminals` only those that are no terminal; the next two drop whole episodes; and
    `mend` names checks to mend without proof. `compression`, `shard_size` and `force` are as for every edit.
    """
    reporter = reporter or Reporter()
    if time_limit is not None and (not isinstance(time_limit, numbers.Integral) or time_limit < 1):
        raise UsageError(f"--time-limit takes a whole number of steps from 1 up, not {time_limit!r}")
    if keep_terminals and time_limit is None:
        raise UsageError("--keep-terminals goes with --time-limit N")
    asked = as_list(mend, "--mend")
    for check in asked:
        check_choice(check, "--mend", *UNPROVED)
    destination = Destination.of(source, output, ".repair.h5", writing)
    options = {"time_limit": time_limit, "drop_duplicates": drop_duplicates, "drop_one_step": drop_one_step}
    options["keep_terminals"] = keep_terminals
    with ExitStack() as stack:
        buffer, scan, findings = _examined(source, stack, reporter, asked, needs_order=time_limit is not None)
        duplicates = scan.census.duplicates() if drop_duplicates else np.empty(0, np.int64)
        cuts = time_limit is not None and scan.lengths.longest > time_limit
        marks_next = scan.loses_next or (cuts and not scan.basis.recorded)
        mender = Mender(scan.basis, time_limit, duplicates, drop_one_step, marks_next, keep_terminals)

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
        metadata = _as_one_step(recorded(buffer, "repair", {**options, "mend": asked or None}))
        mismatches: defaultdict[Path, list[str]] = defaultdict(list)
        for path, names in (item for finding in findings for item in finding.mismatches.items()):
            mismatches[path] += names
        metadata = with_mismatches(metadata, mismatches)
        if unfit_partition_rule(buffer) is not None:
            metadata = replace(metadata, partition_rule=None)
        dropping = ["padding", "reset_rows", "non_finite", *["masked"] * scan.basis.drops_extras]
        drops = drop_one_step or len(duplicates) or any(scan.faults[check] for check in dropping)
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
    source: Sources, stack: ExitStack, reporter: Reporter, asked: list[str], *, needs_order: bool
) -> tuple[Buffer, Scan, list[Finding]]:
    if (breach := format_breach(name_of(source))) is not None:
        try:
            buffer = stack.enter_context(salvaged(name_of(source), reporter))
        except InputError as error:
            raise breach from error
        reporter.note(f"{breach}; it was read as another tool's file would be")
        return buffer, *examine(buffer, reporter, asked)
    buffer = stack.enter_context(open_input(source, reporter, as_stored=True))
    scan, findings = examine(buffer, reporter, asked)
    basis = scan.basis
    unchained = not basis.chained and "next_known" not in buffer.fields
    if unchained and not (needs_order or basis.inverted or is_replaycli_file(buffer.shards[0])):
        # As stored, each row follows the last. That is no claim to write down for rows that may be shuffled.
        converted = stack.enter_context(open_input(source, Reporter()))
        if converted.metadata.checksums.items() >= {
            (name, checksum) for name, checksum in buffer.metadata.checksums.items() if name not in NUMBERING
        }:
            reporter.note("the states don't chain, so the episodes are those that convert finds")
            return converted, *examine(converted, reporter, asked)
    return buffer, scan, findings


def _tell_changes(
    scan: Scan, findings: list[Finding], mender: Mender, options: Mapping[str, int | None], reporter: Reporter
) -> None:
    told = len(reporter.notes) + len(reporter.warnings)
    wanted = {"duplicate_episodes": "drop_duplicates", "one_step_episodes": "drop_one_step"}
    wanted |= dict.fromkeys(("time_limit", "hidden_resets", "enormous_episodes"), "time_limit")
    for finding in findings:
        check, rows = finding.check, counted(finding.found.count, "row")
        option = "time_limit" if check == "jumps" and finding.flags else wanted.get(check)
        if check == "checksum":
            reporter.warn(f"{finding.message}; the copy takes the values as they are now, right or wrong")
        elif check in DONE and check not in scan.basis.left:
            reporter.note(DONE[check].format(rows=rows, inverted=" and ".join(scan.basis.inverted)))
        elif option and options[option]:
            if check == "duplicate_episodes":
                reporter.note(f"dropped {finding.message}")
        elif check != "non_finite_extras" or not scan.basis.drops_extras:
            how = " ".join([*(finding.flags or ()), finding.remedy])
            reporter.note(f"left as it is: {finding.message}; {how}")
    if scan.basis.drops_extras and (found := scan.faults["masked"]):
        reporter.note(f"dropped {counted(found.count, 'row')} with NaN or infinity in an extra field")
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
