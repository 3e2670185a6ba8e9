"""inspect on 1,000,000 rows, and heatmap and inspect on 10,000,000, each run in a new process."""

import sys

import numpy as np

from benchmarks.harness.clocks import time_commands
from benchmarks.harness.data import ROWS, make_rows, write_file
from benchmarks.harness.tables import OURS, ratio_table
from replaycli.schema import Field
from replaycli.store.metadata import Metadata
from replaycli.store.writer import write_buffer

COPIES = 10
IMPORT = 'python -c "import h5py"'
PEER = "h5py, histogram2d, pyplot"
SCRIPT = """
import sys
import h5py, matplotlib, numpy as np
matplotlib.use("agg")
import matplotlib.pyplot as plt

with h5py.File(sys.argv[1]) as file:
    observations = file["observations"][:]
counts, x_edges, y_edges = np.histogram2d(observations[:, 0], observations[:, 1], 50)
plt.pcolormesh(x_edges, y_edges, counts.T)
plt.colorbar()
plt.savefig(sys.argv[2])
"""


def run(folder):
    data, ours = make_rows(), [sys.executable, "-m", "replaycli", "--quiet"]
    small, large = write_file(folder / "small.h5", data), write_copies(folder / "large.h5", data)

    usage = time_commands({OURS: [*ours, "inspect", small], IMPORT: [sys.executable, "-c", "import h5py"]}, rounds=11)
    seconds = {name: used.seconds for name, used in usage.items()}
    yield ratio_table("inspect, 1M rows", "s", seconds, targets={IMPORT: 1 / 4})

    script = [sys.executable, "-c", SCRIPT, large, folder / "peer.png"]
    usage = time_commands({OURS: [*ours, "heatmap", large], PEER: script}, rounds=5)
    assert np.loadtxt(folder / "large.heatmap.csv", delimiter=",", skiprows=1)[:, 2].sum() == COPIES * ROWS
    seconds = {name: used.seconds for name, used in usage.items()}
    yield ratio_table("heatmap, 10M rows", "s", seconds, targets={PEER: 1})
    yield ratio_table("heatmap's peak memory", "MB", {name: used.peak_bytes for name, used in usage.items()})

    peak = time_commands({OURS: [*ours, "inspect", large]}, rounds=1)[OURS].peak_bytes
    yield f"inspect's peak memory on 10M rows is {peak / 1e6:.0f} MB."


def write_copies(path, data):
    fields = {name: Field.of(values) for name, values in data.items()}
    blocks = (data | {"episode_ids": data["episode_ids"] + copy * ROWS} for copy in range(COPIES))
    return write_buffer(path, fields, blocks, Metadata(), rows=COPIES * ROWS).path
