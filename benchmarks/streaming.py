"""The peak memory and time of each edit on 1,000,000 and 10,000,000 rows. It needs 5 GB of disk."""

import shlex
import sys

import numpy as np

from benchmarks.harness.clocks import time_commands
from benchmarks.harness.data import ROWS, make_rows
from replaycli.schema import Field
from replaycli.store.metadata import Metadata
from replaycli.store.writer import write_buffer

MOST_BYTES = 300e6
EDITS = (
    "merge small.h5",
    "subsample --fraction 0.5 --seed 0",
    "subsample --fraction 0.5 --seed 0 --strategy prioritized",
    "noise --std 0.1 --seed 0",
    "filter --top 0.5",
    "split --fraction 0.9 --seed 0 --rest rest.h5",
    "normalize",
    "set 'rewards = rewards - 1'",
)


def run(folder):
    data = make_rows() | {"priorities": np.random.default_rng(0).random(ROWS)}
    sources = {copies: write_copies(folder / f"{copies}.h5", data, copies) for copies in (1, 10)}
    write_copies(folder / "small.h5", make_rows(1000, seed=1), 1)

    def clear(_):
        for name in ("out.h5", "rest.h5"):
            (folder / name).unlink(missing_ok=True)

    lines = [
        "| | 1M (MB) | 10M (MB) | at most 300 MB | 1M (s) | 10M (s) | ratio |",
        "|---|---:|---:|---|---:|---:|---:|",
    ]
    for edit in EDITS:
        name, *options = (folder / word if word.endswith(".h5") else word for word in shlex.split(edit))
        commands = {
            copies: [sys.executable, "-m", "replaycli", name, source, *options, "-o", folder / "out.h5", "--quiet"]
            for copies, source in sources.items()
        }
        small, large = time_commands(commands, rounds=1, before_each=clear).values()
        verdict = "met" if max(small.peak_bytes, large.peak_bytes) <= MOST_BYTES else "MISSED"
        lines.append(
            f"| {edit} | {small.peak_bytes / 1e6:.0f} | {large.peak_bytes / 1e6:.0f} | {verdict} "
            f"| {small.seconds:.2f} | {large.seconds:.2f} | {large.seconds / small.seconds:.1f} |"
        )
    yield "\n".join(lines)


def write_copies(path, data, copies):
    ids = data["episode_ids"]
    blocks = (data | {"episode_ids": ids + copy * (ids[-1] + 2)} for copy in range(copies))
    fields = {name: Field.of(values) for name, values in data.items()}
    return write_buffer(path, fields, blocks, Metadata(), rows=copies * len(ids)).path
