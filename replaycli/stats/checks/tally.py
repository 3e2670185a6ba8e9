"""A count of rows that remembers only the first few."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from replaycli.schema import Array

FIRST_ROWS = 10


@dataclass(frozen=True)
class Tally:
    count: int = 0
    rows: tuple[int, ...] = ()

    @classmethod
    def of(cls, rows: Array) -> Tally:
        """From ascending row numbers."""
        return cls(len(rows), tuple(rows[:FIRST_ROWS].tolist()))

    @classmethod
    def where(cls, mask: Array, start: int) -> Tally:
        return cls.of(np.flatnonzero(mask) + start)

    def __add__(self, other: Tally) -> Tally:
        return Tally(self.count + other.count, tuple(sorted(self.rows + other.rows)[:FIRST_ROWS]))

    def __bool__(self) -> bool:
        return self.count > 0
