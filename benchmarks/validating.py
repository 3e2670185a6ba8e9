"""Peak memory of validate and repair on 10,000,000 rows, each run in a new process. The limit is 300 MB."""

import sys

import numpy as np

from benchmarks.harness.clocks import time_commands
from benchmarks.harness.data import ROWS, make_rows
from replaycli.schema import Field
from replaycli.store.metadata import Metadata
from replaycli.store.writer import write_buffer

COPIES = 10
LIMIT = 300e6


def run(folder):
    data, ours = make_rows(), [sys.executable, "-m", "replaycli", "--quiet"]
    steps = np.arange(ROWS, dtype=np.int32) % 4
    # The worst case for finding duplicates, which remembers every episode.
    short = {"episode_ids": np.arange(ROWS) // 4, "episode_steps": steps, "timeouts": steps == 3}
    files = {"episodes of about 750 rows": data, "episodes of 4 rows": data | short | {"terminals": steps < 0}}
    lines = ["| 10M rows, 9M of them duplicates | command | time (s) | peak (MB) | |", "|---|---|---:|---:|---|"]
    for label, rows in files.items():
        path = write_copies(folder / "large.h5", rows)
        commands = {
            "validate": [*ours, "validate", path],
            "repair --drop-duplicates": [*ours, "repair", path, "--drop-duplicates", "--force"],
        }
        for name, used in time_commands(commands, rounds=1).items():
            verdict = "met" if used.peak_bytes <= LIMIT else "MISSED"
            lines.append(f"| {label} | {name} | {used.seconds:.1f} | {used.peak_bytes / 1e6:.0f} | {verdict} |")
    yield "\n".join(lines)


def write_copies(path, data):
    fields = {name: Field.of(values) for name, values in data.items()}
    blocks = (data | {"episode_ids": data["episode_ids"] + copy * ROWS} for copy in range(COPIES))
    return write_buffer(path, fields, blocks, Metadata(), rows=COPIES * ROWS, force=True).path
