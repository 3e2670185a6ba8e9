"""Puts a finished scan into words: what is wrong, what it does to training, and what mends it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from replaycli.episodes.numbering import ending_at_rewards
from replaycli.reporting import counted, listed
from replaycli.schema import root_of
from replaycli.validation.scan import Scan
from replaycli.validation.verdicts import CORE, Tally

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
    "non_finite_extras": (WARNING, "A loss that reads the field becomes NaN.", ""),
    "interleaved": (
        WARNING,
        "Windows and copied next observations mix environments, and ends can't be judged.",
        "",
    ),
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
    "reset_rows": (
        WARNING,
        "Each is a transition that never happened, from one episode's final state to the next one's first.",
        "drops the rows",
    ),
    "shifted_flags": (
        WARNING,
        "The wrong step is taken for the end, and the true end bootstraps, perhaps from another episode.",
        "moves the flags onto the resets",
    ),
    "terminal_runs": (
        WARNING,
        "Each counts as an episode of one step, which skews returns and lengths.",
        "keeps only the last terminal of each run",
    ),
    "false_timeouts": (
        WARNING,
        "One episode counts as two, which skews returns and cuts windows short.",
        "clears them, and joins the pieces",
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
    "one_step_episodes": (WARNING, "They drag the mean return and length down, and hold no window.", ""),
    "enormous_episodes": (
        WARNING,
        "Their returns dwarf the rest, which spoils reward scaling and returns-to-go.",
        "",
    ),
    "undrawn_rewards": (WARNING, "No sampler draws these rows, so the agent never sees these rewards.", ""),
}
PLACING = ("inverted_flag", "reset_rows", "shifted_flags")
"""The checks on where the flags belong."""
_UNJUDGED = "; other ends are not judged meanwhile"
UNPROVED = {
    "non_finite_extras": "if the rows are of no use, repair drops them with --mend non_finite_extras",
    "inverted_flag": f"if the flag means 'not done', repair inverts it with --mend inverted_flag{_UNJUDGED}",
    "reset_rows": "if a vector environment only reset there, repair drops them with --mend reset_rows; if the flags "
    f"are a row early, --mend shifted_flags moves them{_UNJUDGED}",
    "shifted_flags": f"if the flags are out of place, repair moves them with --mend shifted_flags{_UNJUDGED}",
    "terminal_runs": "nothing, if the flag marks each step at a goal; repair ends each episode at its first terminal "
    "with --drop-one-step, or keeps only the last with --mend terminal_runs",
    "false_timeouts": "if no reset took place, repair joins the pieces with --mend false_timeouts",
    "jumps": "if they are resets, repair ends the episodes there with --mend jumps",
    "borrowed_next": "if they are resets, repair marks them as unknown with --mend borrowed_next",
    "inner_flags": "if they are true ends, repair starts new episodes with --mend inner_flags",
}
"""What `--mend` takes, and the advice where the evidence does not prove such a finding."""


@dataclass(frozen=True)
class Finding:
    """One kind of fault. `flags` are those that `repair` needs to mend it, and None if it can't."""

    check: str
    found: Tally
    message: str
    flags: tuple[str, ...] | None = ()
    advice: str = "no command can mend this; copy or make the file again"
    """What is said in place of a command. `FILE` stands for the input."""
    mismatches: Mapping[Path, list[str]] = field(default_factory=dict)
    """The fields of each file that fail their checksums."""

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
    return in_order(finding for finding in (*_of_rows(scan), *_of_values(scan), *_of_episodes(scan)) if finding.found)


def in_order(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: list(CHECKS).index(finding.check))


def notes_on(scan: Scan) -> Iterator[str]:
    """What could not be checked, and what is odd but not wrong."""
    basis = scan.basis
    if basis.noised:
        yield "the history has noise added to the states, so ends were not checked against them"
    elif not basis.ordered and scan.stop > 1:
        yield "the states don't show which rows follow each other, so the flags and episodes can't be judged by them"
    elif not basis.recorded and scan.stop > 1:
        yield "the next observations don't show resets, so these were sought by the size of steps: small ones go unseen"
    if (continuing := scan.faults["continuing"]) and not basis.left:
        yield f"the states go on after {counted(continuing.count, 'flagged end')}, as at a new goal or a lost life"
    if (masked := scan.faults["masked"]) and not scan.faults["non_finite_extras"]:
        yield f"{counted(masked.count, 'row')} {_non_finite(scan, core=False)}: taken for masked or absent values"


def _non_finite(scan: Scan, *, core: bool) -> str:
    return (
        f"with NaN or infinity, in {listed(sorted(n for n in scan.non_finite_fields if (root_of(n) in CORE) == core))}"
    )


def _of_rows(scan: Scan) -> Iterator[Finding]:
    basis = scan.basis
    side = {1: "one row after", -1: "one row before"}.get(basis.shift, "one row off from")
    cause = ", as if rows had been dropped" if basis.gapped else ""
    flags: dict[str, tuple[str, ...]] = {"false_timeouts": ("--mend", "false_timeouts")}
    # Among few states, a reset can land on the one that was just left.
    if (not basis.recorded or basis.recurring) and (period := scan.lengths.period()):
        cause = f", and likely more: all come at multiples of {period:,} steps"
        flags["jumps"] = scan.lengths.cutting(period)
    wording = {
        "numbering": ("row", "with an episode id or step that goes backwards"),
        "non_finite": ("row", _non_finite(scan, core=True)),
        "inverted_flag": ("row", f"with {' and '.join(basis.inverted)} set, as if the flag were inverted: not done"),
        "padding": ("row", ALL_ZEROS),
        "reset_rows": ("row", "after an end, in which the environment seems only to reset"),
        "shifted_flags": ("flag", f"{side} the reset"),
        "terminal_runs": ("terminal", "in a run, with another terminal next and no reset between them"),
        "false_timeouts": ("timeout", "in the middle of an episode, where the states go straight on"),
        "jumps": ("jump", f"in state with no flag{cause}"),
        "borrowed_next": ("end", "whose next observation is the following episode's first"),
        "inner_flags": ("flagged end", "after which the episode id stays the same"),
    }
    for check, (noun, rest) in wording.items():
        found = scan.faults[check]
        yield Finding(check, found, f"{counted(found.count, noun)} {rest}", flags.get(check, ()))
    if basis.turns > 1:
        message = f"each state is most like the one {basis.turns} rows on, as if {basis.turns} environments took turns"
        advice = f"if they do, convert the source with --pin environments={basis.turns}"
        yield Finding("interleaved", Tally(basis.turns), message, None, advice)


def _of_values(scan: Scan) -> Iterator[Finding]:
    found = scan.faults["non_finite_extras"]
    message = f"{counted(found.count, 'row')} {_non_finite(scan, core=False)}"
    yield Finding("non_finite_extras", found, message, None, UNPROVED["non_finite_extras"])
    bounds = dict(zip(("low", "high"), scan.basis.rewards, strict=True))
    sides = {
        side: bound
        for side, bound in bounds.items()
        if scan.faults[f"undrawn {side}"] and not scan.doubts[f"undrawn {side}"]
    }
    found = sum((scan.faults[f"undrawn {side}"] for side in sides), Tally())
    message = f"{counted(found.count, 'reward')} unlike any other, on last rows whose next observation is unknown"
    advice = f"if the task ends there, replaycli set FILE '{ending_at_rewards(**sides)}' lets them be drawn"
    yield Finding("undrawn_rewards", found, message, None, advice)


def _of_episodes(scan: Scan) -> Iterator[Finding]:
    basis, lengths = scan.basis, scan.lengths
    found = Tally.of(scan.census.duplicates())
    message = f"{counted(found.count, 'episode')} with the same rows as an earlier one"
    if basis.recurring or basis.fixed_start:
        advice = "a policy can repeat itself from the same start; if they are copies, repair has --drop-duplicates"
        yield Finding("duplicate_episodes", found, message, None, advice)
    else:
        yield Finding("duplicate_episodes", found, message, ("--drop-duplicates",))
    # Lengths mean nothing while it is in doubt where episodes end.
    if basis.left - {"borrowed_next"}:
        return
    if not basis.provenance.filtered and (piled := lengths.time_limit()):
        limit, found, total = piled
        some = f"all {total:,}" if found.count == total else f"{found.count:,} of {total:,}"
        message = f"{some} terminals come at step {limit:,}, which no episode passes: likely a time limit"
        if scan.doubts["time_limit"]:
            advice = f"rewards stand out there, as at a goal; if it is a limit, repair has --time-limit {limit}"
            yield Finding("time_limit", found, message, None, advice)
        else:
            yield Finding("time_limit", found, message, ("--time-limit", str(limit)))
    if basis.recurring and not basis.provenance.filtered and (period := lengths.period()):
        found = lengths.longer_than(period)
        message = f"{counted(found.count, 'episode')} over {period:,} steps, where all timeouts come at its multiples"
        yield Finding("hidden_resets", found, message, lengths.cutting(period))
    found = Tally() if basis.brief and (lengths.longest > 1 or basis.provenance.filtered) else lengths.one_step()
    message = f"{counted(found.count, 'episode')} of one step"
    if found.count < lengths.episodes:
        advice = "nothing, if the task can end at once; else repair drops them with --drop-one-step"
        yield Finding("one_step_episodes", found, message, None, advice)
    else:
        advice = "nothing, if the task has a single step; if the flag means 'not done', convert has --map mask=FLAG"
        yield Finding("one_step_episodes", found, f"{message}, and no others", None, advice)
    found, limit = lengths.enormous()
    message = f"{counted(found.count, 'enormous episode')}, of up to {lengths.longest:,} rows: ends may be missing"
    advice = f"if so, repair cuts them with --time-limit {limit}; put in the task's own limit if you know it"
    yield Finding("enormous_episodes", found, message, None, advice)
