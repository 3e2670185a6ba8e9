"""The record that says which of a live file's slots hold rows. It changes atomically."""

import mmap
import platform
import struct
import threading
from typing import NamedTuple

RECORD_BYTES = 256
MIXED = 1
"""Rows may have arrived out of episode order."""
PRIORITIZED = 2
"""`priorities` is a field."""
MOVED = 4
"""Another file has taken this one's place, or was about to."""
CLOSED = 8
"""That file is a finished one."""

_STATE = struct.Struct("<9qd")
_COPY_OFFSETS = (8, 128)
_RUN_OFFSET = 208
# Only x86 lets other cores see a core's stores in the order in which it made them, and keeps its loads in order.
REORDERS = platform.machine().lower() not in ("x86_64", "amd64", "x86", "i386", "i686")


class State(NamedTuple):
    """A ring counts the rows that it was ever given. It holds those from `lo` up to `hi`, row c in slot c % size."""

    lo: int = 0
    hi: int = 0
    marked_lo: int = 0
    marked_hi: int = 0
    """The same for the partition's ring."""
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
        """`lo` and `hi` of the main ring for 0, and of the partition's ring for 1."""
        return (self.marked_lo, self.marked_hi) if ring else (self.lo, self.hi)


class StateRecord:
    """Two copies of the state, and a turn whose last bit says which counts.

    The writer fills the other copy and then stores the next turn, one aligned word. So a kill leaves the old state or
    the new, and a reader that sees the same turn before and after has a whole one.
    """

    def __init__(self, memory: mmap.mmap | bytearray, offset: int) -> None:
        self._memory = memory
        self._turn = memoryview(memory)[offset : offset + 8].cast("q")
        self._copies = [offset + start for start in _COPY_OFFSETS]
        self.run = memoryview(memory)[offset + _RUN_OFFSET : offset + _RUN_OFFSET + 8].cast("q")
        """One number, which tells this buffer from others; 0 until a pickle needs it."""
        self._known: tuple[int | None, State] = (None, State())

    def read(self) -> State:
        """The current state: the very same object for as long as nothing has changed."""
        turn, state = self._known
        while (now := self._turn[0]) != turn:
            if REORDERS:
                fence()
            turn, state = now, State._make(_STATE.unpack_from(self._memory, self._copies[now & 1]))
            if REORDERS:
                fence()
            if self._turn[0] == turn:
                self._known = turn, state
        return state

    def commit(self, state: State) -> None:
        turn = self._turn[0] + 1
        _STATE.pack_into(self._memory, self._copies[turn & 1], *state)
        if REORDERS:
            fence()
        self._turn[0] = turn
        if REORDERS:
            fence()
        self._known = turn, state


def fence() -> None:
    """Finish every load and store before any later one begins.

    Python has no barrier of its own. On 64-bit ARM, a release and then an acquire of one lock make a full one.
    """
    lock = threading.Lock()
    lock.acquire()
    lock.release()
    lock.acquire()
