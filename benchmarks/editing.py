"""The edits on 1M and 10M rows, beside `cat` and scripts that load everything. Every side syncs its output."""

import sys

import h5py
import numpy as np

from benchmarks.harness.clocks import time_commands
from benchmarks.harness.data import ROWS, make_rows, write_file
from benchmarks.harness.tables import OURS, ratio_table

PROGRAM = [sys.executable, "-m", "replaycli"]
SCRIPT = """
import os, sys
import h5py, numpy as np

with h5py.File(sys.argv[1]) as file:
    data = {{name: file[name][:] for name in file if name != "metadata"}}
rng, rows = np.random.default_rng(0), len(data["rewards"])
{edit}
with h5py.File(sys.argv[2], "w") as file:
    for name, values in data.items():
        file[name] = values
os.fsync(os.open(sys.argv[2], os.O_RDWR))
"""
KEEP = "data = {name: values[kept] for name, values in data.items()}"
EDITS = {
    "subsample --fraction 0.1 --seed 0": f"kept = np.sort(rng.choice(rows, rows // 10, replace=False))\n{KEEP}",
    "subsample --fraction 0.5 --seed 0": f"kept = np.sort(rng.choice(rows, rows // 2, replace=False))\n{KEEP}",
    "noise --std 0.1 --seed 0": 'data["observations"] += 0.1 * rng.standard_normal((rows, 17), np.float32)',
    "filter --where rewards>0": f'kept = np.flatnonzero(data["rewards"] > 0)\n{KEEP}',
}


def run(folder):
    sources = [write_file(folder / f"{seed}.h5", make_rows(seed=seed)) for seed in (0, 1)]
    yield from merging(folder, sources)
    yield from editing(folder, sources[0], EDITS, target=1)
    large = write_file(folder / "large.h5", make_rows(10 * ROWS))
    yield from editing(folder, large, {edit: code for edit, code in EDITS.items() if KEEP in code}, target=1.5)


def editing(folder, source, edits, target):
    peer = "h5py and numpy"
    outputs = {OURS: folder / "ours.h5", peer: folder / "peer.h5"}
    for edit, code in edits.items():
        commands = {
            OURS: [*PROGRAM, *edit.split(), source, "-o", outputs[OURS], "--quiet"],
            peer: [sys.executable, "-c", SCRIPT.format(edit=code), source, outputs[peer]],
        }
        usage = time_commands(commands, rounds=5, before_each=lambda name: outputs[name].unlink(missing_ok=True))
        assert count_rows(outputs[OURS]) == count_rows(outputs[peer])
        if KEEP in code:
            kept = [kept_rows(source, output) for output in outputs.values()]
            # Each side draws in its own way.
            assert "--seed" in edit or np.array_equal(*kept)
        title = f"{edit}, {count_rows(source):,} rows"
        yield ratio_table(title, "s", {name: used.seconds for name, used in usage.items()}, targets={peer: target})
        yield ratio_table(f"{title}, peak", "MB", {name: used.peak_bytes for name, used in usage.items()})


def kept_rows(source, output):
    """The numbers of the source's rows that the output has. It must have them whole, in order, and once each."""
    with h5py.File(source) as given, h5py.File(output) as made:
        rows = np.searchsorted(given["episode_ids"][:], made["episode_ids"][:]) + made["episode_steps"][:]
        assert (np.diff(rows) > 0).all()
        assert all(np.array_equal(given[name][:][rows], made[name][:]) for name in given if name != "metadata")
    return rows


def merging(folder, sources):
    """Start-up is the time that merge takes on two inputs of 100 rows."""
    tiny = [write_file(folder / f"tiny{seed}.h5", make_rows(100, seed)) for seed in (0, 1)]
    peer = "cat, then sync"
    outputs = {OURS: folder / "merged.h5", "start-up": folder / "tiny.h5", peer: folder / "joined"}
    commands = {
        OURS: [*PROGRAM, "merge", *sources, "-o", outputs[OURS], "--quiet"],
        "start-up": [*PROGRAM, "merge", *tiny, "-o", outputs["start-up"], "--quiet"],
        peer: ["sh", "-c", 'cat "$1" "$2" > "$0" && sync "$0"', outputs[peer], *sources],
    }
    usage = time_commands(commands, rounds=5, before_each=lambda name: outputs[name].unlink(missing_ok=True))
    assert count_rows(outputs[OURS]) == 2 * ROWS
    seconds = {OURS: usage[OURS].seconds - usage["start-up"].seconds, peer: usage[peer].seconds}
    yield ratio_table(f"merge, less {usage['start-up'].seconds:.2f} s of start-up", "s", seconds, targets={peer: 0.5})


def count_rows(path):
    with h5py.File(path) as file:
        return len(file["rewards"])
