"""Finds how much more memory this process can take before the system would kill it."""

from __future__ import annotations

import mmap
import re
from collections.abc import Iterator
from pathlib import Path

from replaycli.errors import InputError
from replaycli.limiting import current_limits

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
