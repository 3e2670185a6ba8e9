"""Results as Markdown tables of ratios."""

import os
import platform
import re
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

OURS = "replaycli"
UNITS = {"µs": 1e-6, "ms": 1e-3, "s": 1, "kB": 1e3, "MB": 1e6}


def ratio_table(measure, unit, results, *, targets=None, ours=OURS):
    """Each contender's result, in seconds or bytes, and its ratio to ours. `targets` holds the least ratios wanted."""
    lines = [f"| | {measure} ({unit}) | ratio to {ours} | target |", "|---|---:|---:|---|"]
    for name, value in results.items():
        ratio, target = value / results[ours], (targets or {}).get(name)
        verdict = "" if target is None else f"at least {target:.3g}: {'met' if ratio >= target else 'MISSED'}"
        lines.append(f"| {name} | {_rounded(value / UNITS[unit])} | {_rounded(ratio)} | {verdict} |")
    return "\n".join(lines)


def describe_machine():
    processor = platform.processor() or platform.machine()
    with suppress(OSError):
        if named := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            processor = named[1]
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return (
        f"{processor}, {os.cpu_count()} cores, {memory / 1e9:.0f} GB, {platform.system()}; "
        f"Python {platform.python_version()}, {versions('numpy', 'h5py')}"
    )


def versions(*packages):
    return ", ".join(f"{package} {version(package)}" for package in packages)


def _rounded(value):
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"
