"""Decides, once all rows are scanned, which findings the evidence proves. `repair` leaves the others unless asked.

A check is proved or left as a whole, so that a file is never half mended.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import replace

from replaycli.validation.baseline import Basis
from replaycli.validation.findings import PLACING, UNPROVED, Finding, findings_of, in_order
from replaycli.validation.lengths import Lengths
from replaycli.validation.scan import Scan

ON_FLAGS = (*PLACING, "terminal_runs", "false_timeouts", "jumps", "borrowed_next", "inner_flags")
"""The checks that change flags or what follows from them, in the order in which they work."""


def settle(basis: Basis, scan_with: Callable[[Basis], Scan], asked: Collection[str]) -> tuple[Scan, list[Finding]]:
    """The scan of what `repair` will do, and all findings. The rows are scanned again for each check that is left."""
    held: list[Finding] = []
    basis = replace(basis, drops_extras="non_finite_extras" in asked)
    if basis.turns > 1:
        basis = replace(basis, left=frozenset(ON_FLAGS) - set(asked))
    while True:
        scan = scan_with(basis)
        findings = findings_of(scan)
        if _shows_gaps(scan) and "jumps" not in asked:
            basis = replace(basis, gapped=True)
            continue
        open_checks = (one for one in findings if one.check in ON_FLAGS and one.check not in asked)
        if (left := next(filter(None, (_left(one, scan, scan_with) for one in open_checks)), None)) is None:
            return scan, in_order(held + findings)
        held.append(left)
        # While it is in doubt where the flags belong, nothing that rests on them can be judged.
        checks = ON_FLAGS[ON_FLAGS.index(left.check) :] if left.check in PLACING else [left.check]
        basis = replace(basis, left=basis.left | set(checks) - set(asked))


def _left(finding: Finding, scan: Scan, scan_with: Callable[[Basis], Scan]) -> Finding | None:
    """The finding as it is reported if plain `repair` must leave it, and else None."""
    # Jumps in rows that alone have no reward may be reset rows, which end nothing.
    may_reset = finding.check == "jumps" and 2 * scan.doubts["idle_jumps"].count > finding.found.count
    has_period = finding.check == "jumps" and finding.flags
    if not may_reset and (has_period or _is_proved(finding.check, scan, scan_with)):
        return finding if finding.flags else None
    return replace(finding, flags=None, advice=UNPROVED[finding.check])


def _is_proved(check: str, scan: Scan, scan_with: Callable[[Basis], Scan]) -> bool:
    basis, lengths, doubts = scan.basis, scan.lengths, scan.doubts[check].count

    def as_stored() -> Lengths:
        return scan_with(replace(basis, left=basis.left | {check})).lengths

    if check in basis.doubted:
        return False
    if check in ("shifted_flags", "terminal_runs", "false_timeouts") and scan.doubts["stray"]:
        return False
    if check == "false_timeouts" and doubts:
        # The states may go on by chance, but then the pieces would not add up to the time limit.
        gained = lengths.timeouts_at(lengths.longest) - as_stored().timeouts_at(lengths.longest)
        return lengths.is_regular() and 2 * gained > doubts
    if check == "jumps":
        count = scan.faults[check].count
        if 2 * scan.doubts["stray"].count >= count:
            return False
        if basis.gapped or lengths.is_regular():
            return True
        return 2 * doubts <= count if basis.recorded else not doubts and not lengths.cut_short(count)
    if check == "terminal_runs" and not doubts:
        # A goal flag that stays on until the time limit: the last terminal of each run is the least real.
        at_limit = lengths.terminals_at_limit()
        return lengths.ends_early() and (not at_limit or at_limit <= as_stored().terminals_at(lengths.longest))
    return not doubts


def _shows_gaps(scan: Scan) -> bool:
    """Whether the step counter ran on across the breaks, which were then no resets."""
    jumps, basis = scan.faults["jumps"].count, scan.basis
    return basis.recorded and not basis.gapped and jumps > 0 and scan.lengths.cut_short(jumps)
