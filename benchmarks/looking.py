"""inspect on 1,000,000 rows, heatmap on 10,000,000, and the memory of all that looks, each in a new process."""

import sys

import numpy as np

from benchmarks.harness.clocks import time_commands
from benchmarks.harness.data import ROWS, make_rows, write_file
from benchmarks.harness.tables import OURS, ratio_table
from replaycli.schema import Field
from replaycli.store.metadata import Metadata
from replaycli.store.writer import write_buffer

COPIES = 10
MOST_MEGABYTES = 300
FRAMES = 20_000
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

    frames = write_frames(folder / "frames.h5", data)
    yield memory_table(
        ours,
        {
            "inspect": ["inspect", large],
            "inspect, beside 1M rows": ["inspect", large, small],
            "inspect --episodes --csv": ["inspect", large, "--episodes", "--csv"],
            "heatmap --pca": ["heatmap", large, "--pca"],
            "heatmap --slices 4 --by-partition --value": [
                *("heatmap", large, "--slices", "4", "--by-partition", "--value", "rewards")
            ],
            "plot --kind returns": ["plot", large],
            "plot --kind cost-return": ["plot", large, "--kind", "cost-return"],
            "plot --kind fields": ["plot", large, "--kind", "fields"],
            f"heatmap --pca, {FRAMES:,} frames of 84x84x4": ["heatmap", frames, "--pca"],
        },
    )


def memory_table(program, commands):
    lines = ["| on 10M rows | wall time (s) | peak memory (MB) | target |", "|---|---:|---:|---|"]
    for name, used in time_commands({name: program + words for name, words in commands.items()}, rounds=1).items():
        verdict = "met" if used.peak_bytes <= MOST_MEGABYTES * 1e6 else "MISSED"
        lines.append(
            f"| {name} | {used.seconds:.1f} | {used.peak_bytes / 1e6:.0f} | at most {MOST_MEGABYTES}: {verdict} |"
        )
    return "\n".join(lines)


def write_frames(path, data):
    frames = np.random.default_rng(0).integers(0, 256, (1000, 84, 84, 4), np.uint8)
    blocks = [
        {name: values[at : at + len(frames)] for name, values in data.items()}
        | {"observations": frames, "next_observations": frames}
        for at in range(0, FRAMES, len(frames))
    ]
    fields = {name: Field.of(values) for name, values in blocks[0].items()}
    return write_buffer(path, fields, blocks, Metadata(), rows=FRAMES).path


def write_copies(path, data):
    data = data | {"costs": (data["rewards"] < -2).astype(np.float32)}
    fields = {name: Field.of(values) for name, values in data.items()}
    blocks = (data | {"episode_ids": data["episode_ids"] + copy * ROWS} for copy in range(COPIES))
    return write_buffer(path, fields, blocks, Metadata(), rows=COPIES * ROWS).path
