"""Keeps the work and the memory of one load in proportion to the bytes that it has read."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from replaycli.errors import InputError
from replaycli.limiting import SMALLEST_INPUT_BYTES, current_limits, how_to_raise
from replaycli.sources.pickles.memory import require_memory

# Work on fewer values than this is no dearer than the opcodes that ask for it, and is not counted.
FEW_VALUES = 128

# No byte of a pickle makes more memory than this, so nothing can run out between two looks at what is left.
_MOST_GROWTH = 512
_FIRST_LOOK_BYTES = 1 << 18


class Budget:
    """Two bytes can refer to a value of any size, so whatever copies or hashes a value pays for it here."""

    def __init__(self) -> None:
        self._bytes_read = 0
        self._values_used = 0
        self.nested_reads = 0
        self._next_look = _FIRST_LOOK_BYTES

    def read(self, count: int) -> None:
        if self.nested_reads:
            self.spend(count)
        else:
            self._bytes_read += count
            self._watch_memory()

    def spend(self, values: int) -> None:
        self._values_used += values
        if self._values_used > current_limits().sharing * max(self._bytes_read, SMALLEST_INPUT_BYTES):
            raise InputError(
                f"the pickle reuses its values so heavily that {self._bytes_read:,} bytes stand for "
                f"{self._values_used:,} values or more; {how_to_raise('sharing')}"
            )
        self._watch_memory()

    def _watch_memory(self) -> None:
        progress = self._bytes_read + self._values_used
        if progress >= self._next_look:
            self._next_look = progress + (require_memory() or 1 << 40) // _MOST_GROWTH


_current: ContextVar[Budget] = ContextVar("budget")


@contextmanager
def budgeted() -> Iterator[None]:
    """One budget for a whole file, with the pickles that are nested in it."""
    token = _current.set(Budget())
    try:
        yield
    finally:
        _current.reset(token)


@contextmanager
def rereading() -> Iterator[None]:
    """Bytes that are read from a value in the pickle, and not from the file, are spent rather than earned."""
    budget = _current.get()
    budget.nested_reads += 1
    try:
        yield
    finally:
        budget.nested_reads -= 1


def count_bytes(count: int) -> None:
    _current.get().read(count)


def spend(values: int) -> None:
    if values > FEW_VALUES:
        _current.get().spend(values)
