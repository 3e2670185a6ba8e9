"""The record that says which of a live file's slots hold rows, and changes in one step."""

from __future__ import annotations

import mmap
import struct
from typing import NamedTuple

RECORD_BYTES = 256
MIXED = 1
"""Rows may have arrived out of episode order."""
PRIORITIZED = 2
"""`priorities` is a field."""
MOVED = 4
"""A larger file has taken this one's place."""

_STATE = struct.Struct("<9qd")
_COPY_OFFSETS = (8, 128)


class State(NamedTuple):
    """A ring counts the rows that it was ever given. It holds those from `lo` up to `hi`, row c in slot c % size."""

    lo: int = 0
    hi: int = 0
    marked_lo: int = 0
    marked_hi: int = 0
    next_serial: int = 0
    holes: int = 0
    """How many rows between `lo` and `hi` have been evicted early, with their episode."""
    holes_end: int = 0
    """All of those come before this one."""
    sweeps: int = 0
    """How often holes were made."""
    flags: int = 0
    top_priority: float = 0.0
    """The largest so far; 0 before any."""

    @property
    def rows(self) -> int:
        return self.hi - self.lo - self.holes + self.marked_hi - self.marked_lo

    def span(self, ring: int) -> tuple[int, int]:
        return (self.marked_lo, self.marked_hi) if ring else (self.lo, self.hi)


class Record:
    """Two copies of the state, and a turn whose last bit says which counts.

    The writer fills the other copy and then stores the next turn, one aligned word. So a kill leaves the old state or
    the new, and a reader that sees the same turn before and after has a whole one.
    """

    def __init__(self, memory: mmap.mmap, offset: int) -> None:
        self._memory = memory
        self._turn = memoryview(memory)[offset : offset + 8].cast("q")
        self._copies = [offset + start for start in _COPY_OFFSETS]
        self._known: tuple[int | None, State] = (None, State())

    def read(self) -> State:
        """The very same object for as long as nothing has changed."""
        turn, state = self._known
        while (now := self._turn[0]) != turn:
            turn, state = now, State._make(_STATE.unpack_from(self._memory, self._copies[now & 1]))
            if self._turn[0] == turn:
                self._known = turn, state
        return state

    def commit(self, state: State) -> None:
        turn = self._turn[0] + 1
        _STATE.pack_into(self._memory, self._copies[turn & 1], *state)
        self._turn[0] = turn
        self._known = turn, state
