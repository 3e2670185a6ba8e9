"""Keeps the time and memory of one load in proportion to the bytes read, and within the memory that is free."""

from __future__ import annotations

import mmap
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from replaycli.errors import InputError
from replaycli.limiting import current_limits, how_to_raise, most_shared_values

# Work on fewer values than this is no dearer than the opcodes that ask for it, and is not counted.
FEW_VALUES = 128

# No byte of a pickle makes more memory than this, so nothing can run out between two checks of what is left.
_MOST_GROWTH = 512
_FIRST_CHECK_BYTES = 1 << 18
_RESERVE_BYTES = 32 << 20
_PROC = Path("/proc")
_CGROUPS = Path("/sys/fs/cgroup")

# Keys whose hashes are salted, cached, or of too few values to be made to collide.
_SAFE_KEY_TYPES = frozenset({str, bytes, bool, type(None)})
_MOST_COLLISIONS = 256

_current: ContextVar[_Budget] = ContextVar("budget")


class _Budget:
    """Reading bytes earns, and copying or hashing values spends: two bytes can refer to a value of any size."""

    def __init__(self) -> None:
        self._bytes_read = 0
        self._values_used = 0
        self.nested_reads = 0
        self._next_check = _FIRST_CHECK_BYTES
        # Colliding keys are counted over the whole file, since a dict is filled a few keys at a time.
        self.keys: tuple[set[Any], Counter[int]] = set(), Counter()

    def read(self, count: int) -> None:
        if self.nested_reads:
            self.spend(count)
        else:
            self._bytes_read += count
            self._check_memory()

    def spend(self, values: int) -> None:
        self._values_used += values
        if self._values_used > most_shared_values(self._bytes_read):
            raise InputError(
                f"the pickle reuses its values so heavily that {self._bytes_read:,} bytes stand for "
                f"{self._values_used:,} values or more; {how_to_raise('sharing')}"
            )
        self._check_memory()

    def _check_memory(self) -> None:
        progress = self._bytes_read + self._values_used
        if progress >= self._next_check:
            self._next_check = progress + (require_memory() or 1 << 40) // _MOST_GROWTH


@contextmanager
def budgeted() -> Iterator[None]:
    """Open one budget for a whole file, with the pickles that are nested in it."""
    token = _current.set(_Budget())
    try:
        yield
    finally:
        _current.reset(token)


@contextmanager
def nested_read() -> Iterator[None]:
    """Bytes that are read from a value in the pickle, and not from the file, are spent rather than earned."""
    budget = _current.get()
    budget.nested_reads += 1
    try:
        yield
    finally:
        budget.nested_reads -= 1


def count_bytes(count: int) -> None:
    """Record that `count` bytes were read. Raises `InputError` if memory runs low."""
    _current.get().read(count)


def spend(values: int) -> None:
    """Charge for copying or hashing this many values. Raises `InputError` past the `sharing` limit."""
    if values > FEW_VALUES:
        _current.get().spend(values)


def checked_keys(keys: Sequence[Any]) -> Sequence[Any]:
    """Return dict keys or set members once they are safe to hash, which C does with no limit on depth or time."""
    if _SAFE_KEY_TYPES.issuperset(map(type, keys)):
        return keys
    seen, hashes = _current.get().keys
    for key in filter(_is_compound, keys):
        size = _hash_cost(key)
        spend(size)
        if key not in seen:
            seen.add(key)
            hashes[hash(key)] += 1
        if (collisions := hashes[hash(key)]) > _MOST_COLLISIONS:
            spend(collisions * size)
    return keys


def _hash_cost(key: object) -> int:
    """How many values hashing or comparing `key` visits. A shared part counts each time, but is looked at once."""
    size = 1
    level: dict[int, tuple[Any, int]] = {id(key): (key, 1)}
    for _depth in range(current_limits().nesting):
        below: dict[int, tuple[Any, int]] = {}
        for part, uses in level.values():
            members, length = ((), part.bit_length() // 64) if type(part) is int else (part, len(part))
            size += uses * length
            for member in filter(_is_compound, members):
                below[id(member)] = member, uses + below.get(id(member), (None, 0))[1]
        if not below:
            return size
        level = below
    raise InputError(f"a dict's key or a set's member is nested too deeply; {how_to_raise('nesting')}")


def _is_compound(value: object) -> bool:
    return type(value) in (tuple, frozenset) or (type(value) is int and value.bit_length() > 60)


def require_memory(wanted: int = 0) -> int | None:
    """The bytes left after `wanted` more are taken, or None where the system doesn't say. Refuses if there are none."""
    statm = _read_text(_PROC / "self/statm").split()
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
    machine = _read_counts(_PROC / "meminfo")
    if "MemAvailable" in machine:
        yield (machine["MemAvailable"] + machine.get("SwapFree", 0)) * 1024
    for controllers, group in re.findall(r"^\d+:([^:]*):/(.*)$", _read_text(_PROC / "self/cgroup"), re.MULTILINE):
        # Inside a container the group's own folder may be mounted as the root, which is the last of the parents.
        for folder in (Path(group), *Path(group).parents):
            if not controllers:
                yield from _free_in_group(_CGROUPS / folder, "memory.max", "memory.current", "")
            elif "memory" in controllers.split(","):
                version_1 = "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"
                yield from _free_in_group(_CGROUPS / "memory" / folder, *version_1)


def _free_in_group(folder: Path, limit_file: str, usage_file: str, prefix: str) -> Iterator[int]:
    limit, usage = _read_text(folder / limit_file).strip(), _read_text(folder / usage_file).strip()
    if limit.isdigit() and usage.isdigit():
        counts = _read_counts(folder / "memory.stat")
        cached = counts.get(f"{prefix}active_file", 0) + counts.get(f"{prefix}inactive_file", 0)
        yield int(limit) - int(usage) + cached  # cached files count as used, but are given up on demand


def _read_counts(path: Path) -> dict[str, int]:
    return {name: int(count) for name, count in re.findall(r"^(\w+):? +(\d+)", _read_text(path), re.MULTILINE)}


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8", errors="replace")
    except OSError:
        return ""
