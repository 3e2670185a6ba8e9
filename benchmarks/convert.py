"""Pickles of 1,000,000 rows in the usual shapes to HDF5, beside the usual script, each run in a new process."""

import os
import sys

import h5py
import numpy as np

from benchmarks.harness.clocks import time_commands
from benchmarks.harness.data import FIVE_FIELDS, ROWS, make_rows
from benchmarks.harness.pickles import SHAPES, USUAL, script_for, write_pickle
from benchmarks.harness.tables import OURS

PEER = "the script"


def run(folder):
    chosen = os.environ.get("REPLAYCLI_BENCHMARK_SHAPES", "")
    lines = ["| shape | size (MB) | replaycli (s) | ratio of the script | replaycli (MB) | the script (MB) |"]
    lines.append("|---" + "|---:" * 5 + "|")
    for name, shape in SHAPES.items():
        if chosen in name:
            size, ours, peer = _measured(folder, shape)
            times = f"{ours.seconds:.2f} | {peer.seconds / ours.seconds:.2f}"
            lines.append(
                f"| {name} | {size / 1e6:.0f} | {times} | {ours.peak_bytes / 1e6:.0f} | {peer.peak_bytes / 1e6:,.0f} |"
            )
    yield "\n".join(lines)


def _measured(folder, shape):
    data, source = make_rows(int(ROWS * shape.share)), folder / "old.pkl"
    write_pickle(source, data, shape)
    outputs = {OURS: folder / "ours.h5", PEER: folder / "peer.h5"}
    commands = {
        OURS: [sys.executable, "-m", "replaycli", "convert", source, "-o", outputs[OURS], "--quiet", *shape.flags],
        PEER: [sys.executable, "-c", script_for(shape), source, outputs[PEER]],
    }

    def before_each(name):
        outputs[name].unlink(missing_ok=True)
        os.sync()  # or we would wait for what the script left unwritten

    usage = time_commands(commands, rounds=5 if shape is USUAL else 1, before_each=before_each)
    for output in outputs.values():
        with h5py.File(output) as file:
            for name in FIVE_FIELDS:
                assert np.array_equal(file[name][:], data[name]), f"{output.name} has the wrong {name}"
    return source.stat().st_size, usage[OURS], usage[PEER]
