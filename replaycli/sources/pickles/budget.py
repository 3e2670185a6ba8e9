"""Keeps the work and the memory of one load in proportion to the bytes that it has read."""

from __future__ import annotations

import mmap
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from replaycli.errors import InputError
from replaycli.limiting import SMALLEST_INPUT_BYTES, current_limits, how_to_raise

# JOINED: Finds how much more memory this process can take before the system would kill it.

_PROC = Path("/proc")
_CGROUPS = Path("/sys/fs/cgroup")
_RESERVE_BYTES = 32 << 20


def require_memory(wanted: int = 0) -> int | None:
    """The bytes left after `wanted` more are taken, or None where the system doesn't say. Refuses if there are none."""
    statm = _read(_PROC / "self/statm").split()
    if not statm:
        return None
    used, limit = int(statm[1]) * mmap.PAGESIZE, current_limits().memory
    free = min(_free_bytes(), default=None) if limit is None else limit - used
    if free is None:
        return None
    # The unpickler's tables double in one step, so some room is kept in proportion to what is loaded.
    left = free - wanted - _RESERVE_BYTES - used // 16
    if left < 0:
        need = f"it declares {wanted / 1e6:,.0f} MB more" if wanted else "there is more to read"
        raise InputError(
            f"the pickle does not fit in memory: {used / 1e6:,.0f} MB are in use, {max(free, 0) / 1e6:,.0f} MB are "
            f"left, and {need}. Convert it on a larger machine, or say how much may be used with --limit memory=VALUE"
        )
    return left


def _free_bytes() -> Iterator[int]:
    """What the machine has left, and what each control group around this process has."""
    machine = _counts(_PROC / "meminfo")
    if "MemAvailable" in machine:
        yield (machine["MemAvailable"] + machine.get("SwapFree", 0)) * 1024
    for controllers, group in re.findall(r"^\d+:([^:]*):/(.*)$", _read(_PROC / "self/cgroup"), re.MULTILINE):
        # Inside a container the group's own folder may be mounted as the root, which is the last of the parents.
        for folder in (Path(group), *Path(group).parents):
            if not controllers:
                yield from _free_in_group(_CGROUPS / folder, "memory.max", "memory.current", "")
            elif "memory" in controllers.split(","):
                version_1 = "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"
                yield from _free_in_group(_CGROUPS / "memory" / folder, *version_1)


def _free_in_group(folder: Path, limit_file: str, usage_file: str, prefix: str) -> Iterator[int]:
    limit, usage = _read(folder / limit_file).strip(), _read(folder / usage_file).strip()
    if limit.isdigit() and usage.isdigit():
        counts = _counts(folder / "memory.stat")
        cached = counts.get(f"{prefix}active_file", 0) + counts.get(f"{prefix}inactive_file", 0)
        yield int(limit) - int(usage) + cached  # cached files count as used, but are given up on demand


def _counts(path: Path) -> dict[str, int]:
    return {name: int(count) for name, count in re.findall(r"^(\w+):? +(\d+)", _read(path), re.MULTILINE)}


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8", errors="replace")
    except OSError:
        return ""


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
