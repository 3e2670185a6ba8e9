"""Time and peak memory of export on 1,000,000 rows, each run in a new process."""

import sys

from benchmarks.harness.clocks import time_commands
from benchmarks.harness.data import make_rows, write_file
from replaycli.sinks.targets import TARGETS


def run(folder):
    path = write_file(folder / "buffer.h5", make_rows())
    commands = {to: [sys.executable, "-m", "replaycli", "--quiet", "export", path, "--to", to] for to in TARGETS}
    lines = ["| `--to` | time (s) | peak (MB) |", "|---|---:|---:|"]
    for to, used in time_commands(commands, rounds=1).items():
        lines.append(f"| {to} | {used.seconds:.1f} | {used.peak_bytes / 1e6:.0f} |")
    yield "\n".join(lines)
