"""A pickled list of 1,000,000 (state, action, reward, next state, done) tuples to HDF5, each run in a new process."""

import pickle
import sys

import h5py
import numpy as np

from benchmarks.harness.clocks import time_commands
from benchmarks.harness.data import FIVE_FIELDS, make_rows
from benchmarks.harness.tables import OURS, ratio_table

PEER = "pickle.load, np.array, h5py"
SCRIPT = f"""
import pickle, sys
import h5py, numpy as np

with open(sys.argv[1], "rb") as file:
    rows = pickle.load(file)
with h5py.File(sys.argv[2], "w") as file:
    for slot, name in enumerate({FIVE_FIELDS}):
        file[name] = np.array([row[slot] for row in rows])
"""


def run(folder):
    data, source = make_rows(), folder / "old.pkl"
    write_pickle(source, data)
    outputs = {OURS: folder / "ours.h5", PEER: folder / "peer.h5"}
    commands = {
        OURS: [sys.executable, "-m", "replaycli", "convert", source, "-o", outputs[OURS], "--quiet"],
        PEER: [sys.executable, "-c", SCRIPT, source, outputs[PEER]],
    }
    usage = time_commands(commands, before_each=lambda name: outputs[name].unlink(missing_ok=True))
    for output in outputs.values():
        with h5py.File(output) as file:
            for name in FIVE_FIELDS:
                assert np.array_equal(file[name][:], data[name]), f"{output.name} has the wrong {name}"
    yield f"The pickle has {source.stat().st_size / 1e6:.0f} MB."
    yield ratio_table("wall time", "s", {name: used.seconds for name, used in usage.items()}, targets={PEER: 1.5})
    peaks = {name: used.peak_bytes for name, used in usage.items()}
    yield ratio_table("peak memory", "MB", peaks, targets={PEER: 1 / 0.85})


def write_pickle(path, data):
    """Every state is an array of its own, as when a training loop copies what it stores."""
    columns = [data[name] if data[name].ndim > 1 else data[name].tolist() for name in FIVE_FIELDS]
    with path.open("wb") as file:
        pickle.dump(list(zip(*columns, strict=True)), file, protocol=4)
