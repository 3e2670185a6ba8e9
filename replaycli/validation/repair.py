"""`replaycli.repair`: a copy of a buffer with what `validate` finds mended."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from replaycli.arguments import as_list, check_choice, check_time_limit
from replaycli.edits.output import Destination, metadata_with_step
from replaycli.episodes.succession import ended
from replaycli.errors import InputError, UsageError
from replaycli.inputs.opening import format_breach, open_input
from replaycli.padding import state_names
from replaycli.parts import ALL_PARTS, fitted_parts, fitted_timeout_parts, for_each_part, parts_in, whole_in
from replaycli.reporting import Reporter, counted, operation
from replaycli.schema import END_FLAGS, FIXED_DTYPES, NUMBERING, Array, Block, Field
from replaycli.store.buffer import Buffer
from replaycli.store.dataset_files import is_replaycli_file
from replaycli.store.metadata import Metadata
from replaycli.store.paths import PathLike, Sources, dataset_name
from replaycli.store.storage import Storage
from replaycli.store.verifier import with_mismatches
from replaycli.store.writer import Written, write_buffer
from replaycli.validation.baseline import Baseline
from replaycli.validation.checks import CHECKS, Finding
from replaycli.validation.file_checks import unfit_partition_rule
from replaycli.validation.findings import run_checks
from replaycli.validation.malformed import open_despite_breach
from replaycli.validation.row_checks import Verdicts, check_rows
from replaycli.validation.scan import Scan


@operation
def repair(
    source: Sources,
    output: PathLike | None = None,
    *,
    time_limit: int | None = None,
    keep_terminals: bool = False,
    drop_duplicates: bool = False,
    drop_one_step: bool = False,
    mend: str | Iterable[str] | None = None,
    compression: str | None = None,
    store_once: bool | None = None,
    shard_size: int | str | None = None,
    force: bool = False,
    reporter: Reporter | None = None,
) -> Written:
    """Write a mended copy of `source`, by default as `STEM.repair.h5`. The notes say what changed.

    Only what the evidence proves is changed: flags are put right, jumps become timeouts, and rows that are no steps or
    are not finite are dropped. The rest is left unless asked for: `time_limit` makes every episode's step of that
    number a timeout, or with `keep_terminals` only those that are no terminal; the next two drop whole episodes; and
    `mend` names checks to mend without proof. The options for the output are those of every edit.
    """
    reporter = reporter or Reporter()
    check_time_limit(time_limit)
    if keep_terminals and time_limit is None:
        raise UsageError("--keep-terminals goes with --time-limit N")
    asked = as_list(mend, "--mend")
    for check in asked:
        check_choice(check, "--mend", *(name for name, one in CHECKS.items() if one.unproved))
    storage = Storage.asked(compression, store_once)
    destination = Destination.of(source, output, ".repair.h5", storage, shard_size, force)
    options = {"time_limit": time_limit, "drop_duplicates": drop_duplicates, "drop_one_step": drop_one_step}
    options["keep_terminals"] = keep_terminals
    with ExitStack() as stack:
        buffer, scan, findings = _open_and_check(source, stack, reporter, asked, needs_order=time_limit is not None)
        duplicates = scan.episodes.duplicates() if drop_duplicates else np.empty(0, np.int64)
        cuts = time_limit is not None and scan.lengths.longest > time_limit
        adds_next_known = scan.loses_next or (cuts and not scan.baseline.recorded)
        parts = {whole: name for whole, name in parts_in(buffer.fields, ALL_PARTS).items() if whole in END_FLAGS}
        mender = _Mender(scan.baseline, time_limit, duplicates, drop_one_step, adds_next_known, keep_terminals, parts)

        def blocks() -> Iterator[Block]:
            kept = 0
            for verdicts in check_rows(buffer, scan.baseline, 0, len(buffer)):
                yield (block := mender.mend(verdicts))
                kept += len(block["terminals"])
            if len(buffer) and not kept:
                advice = "replaycli validate shows what is wrong with them"
                raise InputError(f"{buffer.path}: no row would be left; {advice}")
            _report_changes(scan, findings, mender, options, reporter)

        fields = {**buffer.fields, **({"next_known": Field(FIXED_DTYPES["next_known"])} if adds_next_known else {})}
        metadata = _as_one_step(metadata_with_step(buffer, "repair", {**options, "mend": asked or None}))
        mismatches: defaultdict[Path, list[str]] = defaultdict(list)
        for path, names in (item for finding in findings for item in finding.mismatches.items()):
            mismatches[path] += names
        metadata = with_mismatches(metadata, mismatches)
        if unfit_partition_rule(buffer) is not None:
            metadata = replace(metadata, partition_rule=None)
        dropping = ["padding", "reset_rows", "non_finite", *["masked"] * scan.baseline.drops_extras]
        drops = drop_one_step or len(duplicates) or any(scan.faults[check] for check in dropping)
        return write_buffer(
            destination.path,
            fields,
            blocks(),
            metadata,
            rows=None if drops else len(buffer),
            storage=storage.or_else(Storage.of(buffer)),
            shard_size=destination.shard_size,
            force=destination.force,
            reporter=reporter,
        )


@dataclass
class _Mender:
    """Turns the verdicts on all rows, given in order, into blocks with mended flags, new numbers and no bad rows.

    A dropped row leaves a gap in its episode's steps, and a dropped episode leaves one in the ids. `changes` counts
    what the options did.
    """

    baseline: Baseline
    time_limit: int | None
    duplicates: Array
    """The first rows of the episodes to drop, ascending."""
    drop_one_step: bool
    adds_next_known: bool
    """Whether the rows always have `next_known`."""
    keep_terminals: bool
    """Whether a terminal at the time limit stays one."""
    parts: Mapping[str, str]
    """The field with each agent's flag, for the flags that have one."""

    def __post_init__(self) -> None:
        self.changes: Counter[str] = Counter()
        self._previous: Block = {}
        self._after_end = True

    def mend(self, verdicts: Verdicts) -> Block:
        mended = verdicts.mended
        rows = {**verdicts.rows, "terminals": mended["terminals"], "timeouts": mended["timeouts"]}
        steps, id_rises = self._renumbered(verdicts)
        dropped = mended["dropped"] | self._in_duplicates(verdicts)
        if self.drop_one_step:
            alone = (steps == 0) & ended(rows) & ~dropped
            self.changes["one_step"] += int(alone.sum())
            dropped |= alone
        lost = mended["next_lost"]
        if self.time_limit is not None:
            pieces, steps = np.divmod(steps, self.time_limit)
            id_rises = np.where(mended["begins"], id_rises, pieces - self._before("pieces", pieces))
            cut = self._apply_time_limit(rows, (steps == self.time_limit - 1) & ~dropped)
            # Without recorded next observations, this one was copied from across the reset.
            lost = lost | (cut & (not self.baseline.recorded))
        ids = np.cumsum(id_rises) + self._previous.get("ids", verdicts.rows["episode_ids"][:1].clip(0))
        self._previous["ids"] = ids[-1:]
        rows |= {"episode_ids": ids, "episode_steps": steps.astype(np.int32)}
        self._fit_parts(rows, verdicts)
        self._set_next_observations(rows, verdicts, lost)
        return {name: values[~dropped] for name, values in rows.items()} if dropped.any() else rows

    def _before(self, name: str, values: Array) -> Array:
        """Each row's predecessor's value, reaching back into the last block. The file's first row gets its own."""
        earlier, self._previous[name] = self._previous.get(name, values[:1]), values[-1:]
        return np.concatenate([earlier, values[:-1]])

    def _renumbered(self, verdicts: Verdicts) -> tuple[Array, Array]:
        """The steps, and how much the id rises at each row. Gaps in either are kept."""
        begins, stored_ids = verdicts.mended["begins"], verdicts.rows["episode_ids"]
        stored_steps = verdicts.rows["episode_steps"].astype(np.int64)
        id_rises = stored_ids - self._before("stored_ids", stored_ids)
        step_rises = stored_steps - self._before("stored_steps", stored_steps)
        known = verdicts.mended["start_known"] | self._follows_padded_end(verdicts)
        set_apart = id_rises != 0
        set_apart[0] |= verdicts.start == 0
        first_steps = np.where(known, 0, np.where(set_apart, stored_steps.clip(1), 1))
        step_rises = np.where(id_rises == 0, step_rises, 1) * ~begins
        id_rises = np.where(id_rises > 0, id_rises, np.where(known & (id_rises == 0), 1, 2)) * begins
        id_rises[0] *= verdicts.start > 0
        # The episodes on either side of a reset row did follow each other.
        id_rises *= ~(verdicts.mended["no_step"] & verdicts.faults["reset_rows"])
        totals = np.cumsum(step_rises)
        offsets = np.concatenate([self._previous.get("steps", np.zeros(1, np.int64)), (first_steps - totals)[begins]])
        steps = totals + offsets[np.cumsum(begins)]
        self._previous["steps"] = steps[-1:]
        return steps, id_rises

    def _follows_padded_end(self, verdicts: Verdicts) -> Array:
        """The rows that only padding or a reset row parts from a flagged end, or from the start of the file."""
        padding = verdicts.mended["no_step"]
        ends = np.append(self._after_end, ended(verdicts.mended)[~padding])
        self._after_end = bool(ends[-1])
        return np.asarray(self._before("padding", padding) & ~padding & ends[np.cumsum(~padding) - ~padding])

    def _in_duplicates(self, verdicts: Verdicts) -> Array:
        begins = verdicts.mended["begins"]
        firsts = np.flatnonzero(begins) + verdicts.start
        low, high = np.searchsorted(self.duplicates, [verdicts.start, verdicts.start + len(begins)])
        nearby = self.duplicates[low:high]
        repeats = np.concatenate([self._previous.get("repeats", np.zeros(1, bool)), np.isin(firsts, nearby)])
        self._previous["repeats"] = repeats[-1:]
        return np.asarray(repeats[np.cumsum(begins)])

    def _apply_time_limit(self, rows: Block, at_limit: Array) -> Array:
        """Make these rows timeouts, and give those that were no end before."""
        at_limit = at_limit & ~(rows["terminals"] & self.keep_terminals)
        cut = at_limit & ~rows["terminals"] & ~rows["timeouts"]
        self.changes["turned"] += int((at_limit & rows["terminals"]).sum())
        self.changes["cut"] += int(cut.sum())
        rows["terminals"], rows["timeouts"] = rows["terminals"] & ~at_limit, rows["timeouts"] | at_limit
        return np.asarray(cut)

    def _fit_parts(self, rows: Block, verdicts: Verdicts) -> None:
        """Make each agent's flags agree with those of the row, where these have changed."""
        stored, inverted = verdicts.rows, () if "inverted_flag" in self.baseline.skipped else self.baseline.inverted
        for whole, name in self.parts.items():
            changed = (rows["terminals"] != stored["terminals"]) | (rows["timeouts"] != stored["timeouts"])
            parts, shape = stored[name], stored[name].shape[1:]
            if whole in inverted:
                # Parts that make an inverted flag are inverted too.
                parts = ((parts != 0) ^ for_each_part(whole_in(whole, stored) == stored[whole], shape)).astype(
                    parts.dtype
                )
            if whole == "terminals":
                fitted = fitted_parts(parts, rows[whole], self._before(name, parts)[0], verdicts.mended["begins"])
                # A late timeout has brought the flags of the episode before into this one's first row.
                fitted[verdicts.mended["begins"] & ~ended(rows)] = False
            else:
                fitted = fitted_timeout_parts(rows | {name: parts})
            rows[name] = np.where(for_each_part(changed, shape), fitted, parts)

    def _set_next_observations(self, rows: Block, verdicts: Verdicts, lost: Array) -> None:
        if not (self.adds_next_known or "next_known" in rows):
            return
        found = np.flatnonzero(verdicts.mended["next_found"] & ~lost)
        known = rows["next_known"] = rows.get("next_known", True) & ~lost
        known[found] = True
        for name, now in state_names(rows).items() if len(found) or lost.any() else ():
            if name != now and (now in rows or rows[name].dtype == bool):
                after = rows[name] = rows[name].copy()
                # A state that has no flag is always known.
                after[found] = verdicts.following[now][found] if now in rows else True
                # The placeholder is the row's own observation, as `convert` leaves it.
                after[lost] = rows[now][lost] if now in rows else True


def _as_one_step(metadata: Metadata) -> Metadata:
    """Reading a file as stored is part of `repair`, and no command of its own that could be run again."""
    *earlier, step = metadata.history
    if len(earlier) != 1 or not earlier[0].get("options", {}).get("as_stored"):
        return metadata
    return replace(metadata, history=({**earlier[0], **step, "inputs": earlier[0]["inputs"]},))


def _open_and_check(
    source: Sources, stack: ExitStack, reporter: Reporter, asked: list[str], *, needs_order: bool
) -> tuple[Buffer, Scan, list[Finding]]:
    """The buffer to mend, which `stack` closes, and what `run_checks` makes of it."""
    if (breach := format_breach(source)) is not None:
        try:
            buffer = stack.enter_context(open_despite_breach(dataset_name(source), reporter))
        except InputError as error:
            raise breach from error
        reporter.note(f"{breach}; it was read as another tool's file would be")
        return buffer, *run_checks(buffer, reporter, asked)
    buffer = stack.enter_context(open_input(source, reporter, as_stored=True))
    scan, findings = run_checks(buffer, reporter, asked)
    baseline = scan.baseline
    unchained = not baseline.chained and "next_known" not in buffer.fields
    if unchained and not (needs_order or baseline.inverted or is_replaycli_file(buffer.shards[0])):
        # As stored, each row follows the last. That is no claim to write down for rows that may be shuffled.
        converted = stack.enter_context(open_input(source, Reporter()))
        if converted.metadata.checksums.items() >= {
            (name, checksum) for name, checksum in buffer.metadata.checksums.items() if name not in NUMBERING
        }:
            reporter.note("the states don't chain, so the episodes are those that convert finds")
            return converted, *run_checks(converted, reporter, asked)
    return buffer, scan, findings


def _report_changes(
    scan: Scan, findings: list[Finding], mender: _Mender, options: Mapping[str, int | None], reporter: Reporter
) -> None:
    told = len(reporter.notes) + len(reporter.warnings)
    wanted = {"duplicate_episodes": "drop_duplicates", "one_step_episodes": "drop_one_step"}
    wanted |= dict.fromkeys(("time_limit", "hidden_resets", "enormous_episodes"), "time_limit")
    for finding in findings:
        check, rows = finding.check, counted(finding.found.count, "row")
        option = "time_limit" if check == "jumps" and finding.flags else wanted.get(check)
        if check == "checksum":
            reporter.warn(f"{finding.message}; the copy takes the values as they are now, right or wrong")
        elif CHECKS[check].done and check not in scan.baseline.skipped:
            reporter.note(CHECKS[check].done.format(rows=rows, inverted=" and ".join(scan.baseline.inverted)))
        elif option and options[option]:
            if check == "duplicate_episodes":
                reporter.note(f"dropped {finding.message}")
        elif check != "non_finite_extras" or not scan.baseline.drops_extras:
            how = " ".join([*(finding.flags or ()), finding.remedy])
            reporter.note(f"left as it is: {finding.message}; {how}")
    if scan.baseline.drops_extras and (found := scan.faults["masked"]):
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
