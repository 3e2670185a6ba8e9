"""One uniform batch of 256 compressed 84x84 frames from 20,000 rows: warm cache."""

import h5py
import numpy as np

import replaycli
from benchmarks.harness.clocks import time_calls
from benchmarks.harness.data import write_file
from benchmarks.harness.frames import make_frame_rows
from benchmarks.harness.tables import OURS, ratio_table, versions

ROWS = 20_000
BATCH_SIZE = 256
BETTER = "h5py, the better of the two"
TARGETS = {"gzip": 1.5, "zstd": 3, "lzf": None}


def run(folder):
    data = make_frame_rows(ROWS)
    for compression, target in TARGETS.items():
        path = write_file(folder / f"{compression}.h5", data, compression=compression)
        # h5py is quicker without its chunk cache, which scattered rows rarely hit.
        with h5py.File(path, rdcc_nbytes=0) as file:
            frames = file["observations"]
            loop, fancy = row_loop(frames), fancy_indexing(frames)
            contenders = {OURS: ours(path, data), "h5py, row loop": loop, "h5py, fancy indexing": fancy}
            results = time_calls(contenders, rounds=9)
        results[BETTER] = min(seconds for name, seconds in results.items() if name != OURS)
        shrinkage = sum(values.nbytes for values in data.values()) / path.stat().st_size
        yield f"{compression}: the file is {shrinkage:.1f} times smaller than its rows"
        yield ratio_table("one batch", "ms", results, targets={BETTER: target})
    yield versions("deflate", "zstandard", "hdf5plugin")


def ours(path, data):
    sampler = replaycli.UniformSampler(replaycli.open(path), seed=0, fields=["observations"])
    batch = sampler.sample(BATCH_SIZE)
    assert np.array_equal(batch["observations"], data["observations"][batch["indices"]])
    return lambda: sampler.sample(BATCH_SIZE)


def row_loop(frames):
    rng = np.random.default_rng(0)

    def sample():
        batch = np.empty((BATCH_SIZE, *frames.shape[1:]), frames.dtype)
        for place, row in enumerate(rng.integers(ROWS, size=BATCH_SIZE).tolist()):
            batch[place] = frames[row]
        return batch

    return sample


def fancy_indexing(frames):
    rng = np.random.default_rng(0)
    return lambda: frames[np.unique(rng.integers(ROWS, size=BATCH_SIZE))]
