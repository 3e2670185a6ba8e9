"""Sums up the verdicts on a range of rows, in a form that can be pickled and joined to the next range's."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from functools import cached_property

from replaycli.store.buffer import Buffer
from replaycli.validation.baseline import Basis
from replaycli.validation.lengths import Census, Lengths
from replaycli.validation.verdicts import Tally, Verdicts, judge_rows


class Scan:
    """What is wrong in rows `start` to `stop`. Joined scans equal one scan of all their rows, wherever cut."""

    def __init__(self, basis: Basis, start: int = 0) -> None:
        self.basis = basis
        self.start = self.stop = start
        self.faults: defaultdict[str, Tally] = defaultdict(Tally)
        self.doubts: defaultdict[str, Tally] = defaultdict(Tally)
        self.non_finite_fields: set[str] = set()
        self.loses_next = False
        """Whether mending makes some next observation unknown."""
        self.census = Census(recurring=basis.recurring)

    @cached_property
    def lengths(self) -> Lengths:
        """Only for a scan of all rows."""
        self.census.finish()
        return Lengths(self.census.last_rows)

    def add(self, verdicts: Verdicts) -> None:
        self.stop += len(verdicts.rows["terminals"])
        for check, mask in verdicts.faults.items():
            self.faults[check] += Tally.where(mask, verdicts.start)
        for check, mask in verdicts.doubts.items():
            self.doubts[check] += Tally.where(mask, verdicts.start)
        self.non_finite_fields |= {name for name, mask in verdicts.non_finite.items() if mask.any()}
        self.loses_next |= bool((verdicts.mended["next_lost"] & ~verdicts.mended["dropped"]).any())
        self.census.add(verdicts)

    def extend(self, later: Scan) -> Scan:
        """Take in the scan that starts where this one stops, and give this one."""
        if later.start != self.stop:
            raise ValueError(f"a scan that stops at row {self.stop} can't go on at row {later.start}")
        self.stop = later.stop
        for check, tally in later.faults.items():
            self.faults[check] += tally
        for check, tally in later.doubts.items():
            self.doubts[check] += tally
        self.non_finite_fields |= later.non_finite_fields
        self.loses_next |= later.loses_next
        self.census.extend(later.census)
        return self


def scan_rows(
    buffer: Buffer, basis: Basis, start: int, stop: int, advance: Callable[[int], None] = lambda rows: None
) -> Scan:
    """Reads the range, and a few rows on either side of it. `advance` is told each number of rows done."""
    scan = Scan(basis, start)
    for verdicts in judge_rows(buffer, basis, start, stop):
        scan.add(verdicts)
        advance(len(verdicts.rows["terminals"]))
    return scan
