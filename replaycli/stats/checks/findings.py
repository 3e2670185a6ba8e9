"""Puts a finished scan into words: what is wrong, what it does to training, and what mends it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from replaycli.reporting import counted, listed
from replaycli.stats.checks.lengths import Lengths
from replaycli.stats.checks.scan import Scan
from replaycli.stats.checks.tally import Tally

ERROR, WARNING = "error", "warning"
ALL_ZEROS = "of all zeros, like the unused slots of a buffer"

# Each check's severity, its effect on training, and what `repair` does about it.
CHECKS = {
    "format": (
        ERROR,
        "Loaders fail on the file, or pair values that don't belong together.",
        "rewrites it as format 1",
    ),
    "checksum": (
        ERROR,
        "Training would use values other than those that were written.",
        "accepts the values as they are now; unless you changed them, copy the file again instead",
    ),
    "numbering": (ERROR, "Windows, n-step returns and episode totals join the wrong rows.", "numbers the rows anew"),
    "non_finite": (ERROR, "One such row in a batch makes the loss, and then every weight, NaN.", "drops the rows"),
    "inverted_flag": (
        WARNING,
        "Values bootstrap only at the true ends, so the agent learns one-step rewards alone.",
        "inverts the flag",
    ),
    "padding": (
        WARNING,
        "Batches fill with a transition that never happened, and statistics shrink.",
        "drops the rows",
    ),
    "shifted_flags": (
        WARNING,
        "The wrong step is taken for the end, and the true end bootstraps, perhaps from another episode.",
        "moves the flags onto the resets",
    ),
    "jumps": (
        WARNING,
        "Returns, windows and n-step targets run on from one episode into the next.",
        "ends the episodes there",
    ),
    "borrowed_next": (
        WARNING,
        "Timeouts bootstrap from an unrelated state, and a model of the dynamics learns to teleport.",
        "marks those next observations as unknown",
    ),
    "terminal_runs": (
        WARNING,
        "Each counts as an episode of one step, which skews returns and lengths.",
        "keeps only the last terminal of each run",
    ),
    "inner_flags": (WARNING, "Returns and windows run on past the end.", "starts a new episode after each"),
    "time_limit": (
        WARNING,
        "Values are cut to zero at states that are not final, and so come out too low.",
        "turns them into timeouts",
    ),
    "hidden_resets": (
        WARNING,
        "Returns, windows and n-step targets run on from one episode into the next.",
        "cuts them at that length",
    ),
    "duplicate_episodes": (
        WARNING,
        "They are drawn more often than the rest, and can leak across a split.",
        "keeps the first of each",
    ),
    "one_step_episodes": (WARNING, "They drag the mean return and length down, and hold no window.", "drops them"),
    "enormous_episodes": (
        WARNING,
        "Their returns dwarf the rest, which spoils reward scaling and returns-to-go.",
        "cuts them at that length; put in the task's own time limit if you know it",
    ),
}


@dataclass(frozen=True)
class Finding:
    """One kind of fault. `flags` are those that `repair` needs to mend it, and None if it can't."""

    check: str
    found: Tally
    message: str
    flags: tuple[str, ...] | None = ()
    advice: str = "no command can mend this; copy or make the file again"
    """What is said in place of a command."""

    @property
    def severity(self) -> str:
        return CHECKS[self.check][0]

    @property
    def effect(self) -> str:
        return CHECKS[self.check][1]

    @property
    def remedy(self) -> str:
        return self.advice if self.flags is None else CHECKS[self.check][2]


def findings_of(scan: Scan) -> list[Finding]:
    """The findings of a scan of all rows, in the order of `CHECKS`."""
    scan.census.finish()
    lengths = Lengths(scan.census.last_rows)
    found = [finding for finding in (*_of_rows(scan, lengths), *_of_episodes(scan, lengths)) if finding.found]
    return sorted(found, key=lambda finding: list(CHECKS).index(finding.check))


def notes_on(scan: Scan) -> Iterator[str]:
    """What could not be checked, and what is odd but not wrong."""
    basis = scan.basis
    if basis.noised:
        yield "the history has noise added to the states, so ends were not checked against them"
    elif not basis.ordered and scan.stop > 1:
        yield "the states don't show which rows follow each other, so a missing or misplaced flag may go unseen"
    elif not basis.recorded and scan.stop > 1:
        yield "the next observations don't show resets, so these were sought by the size of steps: small ones go unseen"
    if continuing := scan.faults["continuing"]:
        yield f"the states go on after {counted(continuing.count, 'flagged end')}, as at a new goal or a lost life"


def _of_rows(scan: Scan, lengths: Lengths) -> Iterator[Finding]:
    basis = scan.basis
    side = {1: "one row after", -1: "one row before"}.get(basis.shift, "one row off from")
    cause = ", as if rows had been dropped" if basis.gapped else ""
    flags: dict[str, tuple[str, ...]] = {}
    if not basis.recorded and (period := lengths.period()):
        cause, flags = (
            f", and likely more: all come at multiples of {period:,} steps",
            {"jumps": ("--time-limit", str(period))},
        )
    wording = {
        "numbering": ("row", "with an episode id or step that goes backwards"),
        "non_finite": ("row", f"with NaN or infinity, in {listed(sorted(scan.non_finite_fields))}"),
        "inverted_flag": ("row", f"with {' and '.join(basis.inverted)} set, as if the flag were inverted: not done"),
        "padding": ("row", ALL_ZEROS),
        "shifted_flags": ("flag", f"{side} the reset"),
        "jumps": ("jump", f"in state with no flag{cause}"),
        "borrowed_next": ("end", "whose next observation is the following episode's first"),
        "terminal_runs": ("terminal", "in a run, with another terminal next and no reset between them"),
        "inner_flags": ("flagged end", "after which the episode id stays the same"),
    }
    for check, (noun, rest) in wording.items():
        found = scan.faults[check]
        yield Finding(check, found, f"{counted(found.count, noun)} {rest}", flags.get(check, ()))


def _of_episodes(scan: Scan, lengths: Lengths) -> Iterator[Finding]:
    if not scan.basis.filtered and (piled := lengths.time_limit()):
        limit, found, total = piled
        some = f"all {total:,}" if found.count == total else f"{found.count:,} of {total:,}"
        message = f"{some} terminals come at step {limit:,}, which no episode passes: likely a time limit"
        yield Finding("time_limit", found, message, ("--time-limit", str(limit)))
    # Among few states, a reset can land on the one that was just left.
    if scan.basis.recurring and not scan.basis.filtered and (period := lengths.period()):
        found = lengths.longer_than(period)
        message = f"{counted(found.count, 'episode')} over {period:,} steps, where all timeouts come at its multiples"
        yield Finding("hidden_resets", found, message, ("--time-limit", str(period)))
    found = Tally.of(scan.census.duplicates())
    message = f"{counted(found.count, 'episode')} with the same rows as an earlier one"
    yield Finding("duplicate_episodes", found, message, ("--drop-duplicates",))
    found = Tally() if scan.basis.brief and (lengths.longest > 1 or scan.basis.filtered) else lengths.one_step()
    message = f"{counted(found.count, 'episode')} of one step"
    if found.count < lengths.episodes:
        yield Finding("one_step_episodes", found, message, ("--drop-one-step",))
    else:
        advice = "nothing, if the task has a single step; else the flag may be inverted: see convert's --map"
        yield Finding("one_step_episodes", found, f"{message}, and no others", None, advice)
    found, limit = lengths.enormous()
    message = f"{counted(found.count, 'enormous episode')}, of up to {lengths.longest:,} rows: ends may be missing"
    yield Finding("enormous_episodes", found, message, ("--time-limit", str(limit)))
