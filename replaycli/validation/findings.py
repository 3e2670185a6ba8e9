"""Runs every check on a buffer, and decides which findings the evidence proves. `repair` mends others only if asked.

A check is proved or skipped as a whole, so that a file is never half mended.
"""

import shlex
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from functools import partial, reduce

from replaycli.episodes.numbering import ending_at_rewards
from replaycli.parts import PARTS
from replaycli.reporting import Reporter, counted, listed
from replaycli.schema import root_of
from replaycli.store.buffer import Buffer
from replaycli.store.sharding.tasks import over_shards
from replaycli.validation.baseline import Baseline, estimate_baseline
from replaycli.validation.checks import CHECKS, Finding, RowCount
from replaycli.validation.episode_checks import Lengths, episode_findings
from replaycli.validation.evidence import CORE
from replaycli.validation.file_checks import file_findings
from replaycli.validation.row_checks import MARGIN
from replaycli.validation.scan import Scan, scan_rows

PLACEMENT_CHECKS = ("inverted_flag", "reset_rows", "shifted_flags")
"""The checks on where the flags belong."""
FLAG_CHECKS = (*PLACEMENT_CHECKS, "terminal_runs", "false_timeouts", "jumps", "borrowed_next", "inner_flags")
"""The checks that change flags or what follows from them, in the order in which they work."""


def run_checks(buffer: Buffer, reporter: Reporter, asked: Collection[str] = ()) -> tuple[Scan, list[Finding]]:
    """The scan of what `repair` will do, and all findings. The `asked` checks need no proof.

    Takes one pass for the checksums, one for all else, and more for each finding that is in doubt.
    """

    def scan_with(baseline: Baseline) -> Scan:
        parts = over_shards(buffer, partial(scan_rows, baseline), reporter, "checking", margin=MARGIN)
        return reduce(Scan.extend, parts)

    damage = file_findings(buffer, reporter)
    baseline = replace(estimate_baseline(buffer), drops_extras="non_finite_extras" in asked)
    if baseline.environments > 1:
        baseline = replace(baseline, skipped=frozenset(FLAG_CHECKS) - set(asked))
    unmended: list[Finding] = []
    while True:
        scan = scan_with(baseline)
        findings = findings_of(scan)
        if _shows_gaps(scan) and "jumps" not in asked:
            baseline = replace(baseline, gapped=True)
            continue
        unasked = (one for one in findings if one.check in FLAG_CHECKS and one.check not in asked)
        if (
            first := next(filter(None, (_left_by_default_repair(one, scan, scan_with) for one in unasked)), None)
        ) is None:
            return scan, damage + _in_order(unmended + findings)
        unmended.append(first)
        # While it is in doubt where the flags belong, nothing that rests on them can be judged.
        checks = FLAG_CHECKS[FLAG_CHECKS.index(first.check) :] if first.check in PLACEMENT_CHECKS else [first.check]
        baseline = replace(baseline, skipped=baseline.skipped | set(checks) - set(asked))


def findings_of(scan: Scan) -> list[Finding]:
    """The findings of a scan of all rows, proved or not, in the order of `CHECKS`."""
    # Asking for the lengths counts the last episode, which may be a duplicate.
    lengths, duplicates = scan.lengths, RowCount.of(scan.episodes.duplicates())
    of_episodes = episode_findings(
        scan.baseline, lengths, duplicates, goal_at_limit=bool(scan.counter_evidence["time_limit"])
    )
    return _in_order(one for one in (*_row_findings(scan), *_value_findings(scan), *of_episodes) if one.found)


def notes_on(scan: Scan) -> Iterator[str]:
    """What could not be checked, and what is odd but not wrong."""
    baseline = scan.baseline
    if baseline.history.noised:
        yield "the history has noise added to the states, so ends were not checked against them"
    elif not baseline.ordered and scan.stop > 1:
        yield "the states don't show which rows follow each other, so the flags and episodes can't be judged by them"
    elif not baseline.recorded and scan.stop > 1:
        yield "the next observations don't show resets, so these were sought by the size of steps: small ones go unseen"
    if (continuing := scan.faults["continuing"]) and not baseline.skipped:
        yield f"the states go on after {counted(continuing.count, 'flagged end')}, as at a new goal or a lost life"
    if (masked := scan.faults["masked"]) and not scan.faults["non_finite_extras"]:
        yield f"{_in_extra_fields(masked, scan)}: taken for masked or absent values"


def _in_order(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: list(CHECKS).index(finding.check))


def _row_findings(scan: Scan) -> Iterator[Finding]:
    baseline = scan.baseline
    details = {
        "fields": _non_finite_places(scan, core=True),
        "inverted": " and ".join(baseline.inverted),
        "side": {1: "one row after", -1: "one row before"}.get(baseline.shift, "one row off from"),
        "cause": ", as if rows had been dropped" if baseline.gapped else "",
    }
    flags: dict[str, tuple[str, ...]] = {"false_timeouts": ("--mend", "false_timeouts")}
    # Among few states, a reset can land on the one that was just left.
    if (not baseline.recorded or baseline.few_states) and (period := scan.lengths.period()):
        details["cause"] = f", and likely more: all come at multiples of {period:,} steps"
        flags["jumps"] = scan.lengths.flags_to_cut(period)
    for name, check in CHECKS.items():
        if check.symptom:
            found, (noun, rest) = scan.faults[name], check.symptom
            yield Finding(name, found, f"{counted(found.count, noun)} {rest.format(**details)}", flags.get(name, ()))
    if (count := baseline.environments) > 1:
        message = f"each state is most like the one {count} rows on, as if {count} environments took turns"
        advice = f"if they do, convert the source with --pin environments={count}"
        yield Finding("interleaved", RowCount(count), message, None, advice)


def _value_findings(scan: Scan) -> Iterator[Finding]:
    if found := scan.faults["unlabelled_codes"]:
        names = sorted(scan.faulty_fields["unlabelled_codes"])
        message = f"{counted(found.count, 'row')} with a code that has no label, in {listed(names)}"
        plain = shlex.join(word for name in names for word in ("--labels", f"{name}="))
        advice = f"give each code a label with set --labels, or keep the bare codes: replaycli set FILE {plain}"
        yield Finding("unlabelled_codes", found, message, None, advice)
    if found := scan.faults["lengths"]:
        names = sorted(scan.faulty_fields["lengths"])
        message = (
            f"{counted(found.count, 'row')} with a length that is negative or beyond the padding, in {listed(names)}"
        )
        advice = "convert the source again, or if you know the lengths, assign them with replaycli set"
        yield Finding("lengths", found, message, None, advice)
    if found := scan.faults["parts"]:
        parts = [PARTS[whole] for whole in sorted(scan.faulty_fields["parts"])]
        wholes = listed(sorted(scan.faulty_fields["parts"]))
        anew = shlex.join(f"{name} = {name}" for name in parts)
        advice = (
            f"if the whole is right, set --drop leaves out {listed(parts)}; if the parts are: replaycli set FILE {anew}"
        )
        yield Finding("parts", found, f"{counted(found.count, 'row')} whose parts don't make {wholes}", None, advice)
    found = scan.faults["non_finite_extras"]
    yield Finding("non_finite_extras", found, _in_extra_fields(found, scan), None, CHECKS["non_finite_extras"].unproved)
    sides = {
        side: bound
        for side, bound in zip(("low", "high"), scan.baseline.rewards, strict=True)
        if scan.faults[f"undrawn {side}"] and not scan.counter_evidence[f"undrawn {side}"]
    }
    found = sum((scan.faults[f"undrawn {side}"] for side in sides), RowCount())
    message = f"{counted(found.count, 'reward')} unlike any other, on last rows whose next observation is unknown"
    advice = f"if the task ends there, replaycli set FILE '{ending_at_rewards(**sides)}' lets them be drawn"
    yield Finding("undrawn_rewards", found, message, None, advice)


def _in_extra_fields(found: RowCount, scan: Scan) -> str:
    return f"{counted(found.count, 'row')} with NaN or infinity, in {_non_finite_places(scan, core=False)}"


def _non_finite_places(scan: Scan, *, core: bool) -> str:
    """The core or the extra fields that are hit, each with its named dimensions that are."""
    hit = {name: sorted(found) for name, found in scan.non_finite_fields.items() if (root_of(name) in CORE) == core}
    names = {name: listed((scan.baseline.names[name][place] for place in hit[name]), 4) for name in sorted(hit)}
    return listed(f"{name} ({dimensions})" if dimensions else name for name, dimensions in names.items())


def _left_by_default_repair(finding: Finding, scan: Scan, scan_with: Callable[[Baseline], Scan]) -> Finding | None:
    """The finding as it is reported if plain `repair` must leave it, and else None."""
    # Jumps in rows that alone have no reward may be reset rows, which end nothing.
    may_reset = finding.check == "jumps" and 2 * scan.counter_evidence["reset_jumps"].count > finding.found.count
    has_period = finding.check == "jumps" and finding.flags
    if not may_reset and (has_period or _is_proved(finding.check, scan, scan_with)):
        return finding if finding.flags else None
    return replace(finding, flags=None, advice=CHECKS[finding.check].unproved)


def _is_proved(check: str, scan: Scan, scan_with: Callable[[Baseline], Scan]) -> bool:
    baseline, lengths, counter_evidence = scan.baseline, scan.lengths, scan.counter_evidence[check].count

    def as_stored() -> Lengths:
        return scan_with(replace(baseline, skipped=baseline.skipped | {check})).lengths

    if check in baseline.unproved:
        return False
    if check in ("shifted_flags", "terminal_runs", "false_timeouts") and scan.counter_evidence["stray"]:
        return False
    if check == "false_timeouts" and counter_evidence:
        # The states may go on by chance, but then the pieces would not add up to the time limit.
        gained = lengths.timeout[lengths.longest] - as_stored().timeout[lengths.longest]
        return lengths.is_regular() and 2 * gained > counter_evidence
    if check == "jumps":
        count = scan.faults[check].count
        if 2 * scan.counter_evidence["stray"].count >= count:
            return False
        if baseline.gapped or lengths.is_regular():
            return True
        return (
            2 * counter_evidence <= count
            if baseline.recorded
            else not counter_evidence and not lengths.has_early_timeouts(count)
        )
    if check == "terminal_runs" and not counter_evidence:
        # A goal flag that stays on until the time limit: the last terminal of each run is the least real.
        at_limit = lengths.terminals_at_limit()
        return lengths.ends_early() and (not at_limit or at_limit <= as_stored().terminal[lengths.longest])
    return not counter_evidence


def _shows_gaps(scan: Scan) -> bool:
    """Whether the step counter ran on across the breaks, which were then no resets."""
    jumps, baseline = scan.faults["jumps"].count, scan.baseline
    return baseline.recorded and not baseline.gapped and jumps > 0 and scan.lengths.has_early_timeouts(jumps)
