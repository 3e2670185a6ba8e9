"""Uniform batches of 256 from 10,000,000 rows, cold and warm, and what each sampler keeps for a row. Linux only."""

import gc
import os
import resource
import statistics
import time
import tracemalloc

import h5py
import numpy as np

import replaycli
from benchmarks.harness.clocks import time_calls
from benchmarks.harness.data import FIVE_FIELDS, ROWS, make_rows, write_file
from benchmarks.harness.tables import OURS, ratio_table
from replaycli.schema import Field
from replaycli.store.metadata import Metadata
from replaycli.store.writer import write_buffer

BATCH_SIZE = 256
COPIES = 10
COLD_ROUNDS = 5
COLD_BATCHES = 3
MEMMAP = "np.memmap"
SAMPLERS = {
    "uniform": (replaycli.UniformSampler, {}),
    "uniform, `where` true of a random half": (replaycli.UniformSampler, {"where": "rewards > 0"}),
    "uniform, `Steps(32)`": (replaycli.UniformSampler, {"window": replaycli.Steps(32)}),
    "partitioned, a random sixth marked": (
        replaycli.PartitionedSampler,
        {"fraction": 0.25, "partition": "rewards > 1"},
    ),
    "prioritized": (replaycli.PrioritizedSampler, {}),
    "partitioned, with `alpha`": (replaycli.PartitionedSampler, {"partition": "rewards > 1", "alpha": 0.6}),
}


def run(folder):
    data = make_rows()
    paths = {"1M rows": write_file(folder / "small.h5", data), "10M rows": write_copies(folder / "large.h5", data)}
    yield from cold(paths["10M rows"])
    for path in paths.values():
        read_through(path)
    contenders = {name: ours(path) for name, path in paths.items()}
    contenders |= {f"{MEMMAP}, {name}": memmap_gather(path) for name, path in paths.items()}
    yield ratio_table("one warm batch", "µs", time_calls(contenders), ours="1M rows")
    yield "\n".join(memory_lines(paths))


def write_copies(path, data):
    fields = {name: Field.of(values) for name, values in data.items()}
    episodes = data["episode_ids"][-1] + 2
    blocks = (data | {"episode_ids": data["episode_ids"] + copy * episodes} for copy in range(COPIES))
    return write_buffer(path, fields, blocks, Metadata(), rows=COPIES * ROWS).path


def cold(path):
    """Each contender opens the file anew, has it evicted, and draws a few batches."""
    seconds, read = {OURS: [], MEMMAP: []}, {OURS: [], MEMMAP: []}
    for seed in range(COLD_ROUNDS):
        for name, make in {OURS: ours, MEMMAP: memmap_gather}.items():
            sample = make(path, seed)
            evict(path)
            start, before = time.perf_counter(), bytes_read()
            for _ in range(COLD_BATCHES):
                sample()
            seconds[name].append((time.perf_counter() - start) / COLD_BATCHES)
            read[name].append((bytes_read() - before) / COLD_BATCHES)
            # Pages that are still mapped can't be evicted.
            del sample
            gc.collect()
    if not min(read[OURS]):
        yield "This folder's files can't be evicted; set TMPDIR to one on a disk."
        return
    yield ratio_table("one cold batch", "ms", medians(seconds), targets={MEMMAP: 5})
    yield ratio_table("read for it", "MB", medians(read))


def ours(path, seed=0):
    sampler = replaycli.UniformSampler(replaycli.open(path), seed=seed, fields=FIVE_FIELDS)
    return lambda: sampler.sample(BATCH_SIZE)


def memmap_gather(path, seed=0):
    """From the same bytes of the same file, where each field's chunks lie end to end."""
    with h5py.File(path) as file:
        datasets = {name: file[name] for name in FIVE_FIELDS}
        maps = {
            name: np.asarray(np.memmap(path, rows.dtype, "r", rows.id.get_chunk_info(0).byte_offset, rows.shape))
            for name, rows in datasets.items()
        }
        assert all(np.array_equal(maps[name][-1], rows[-1]) for name, rows in datasets.items())
    rng = np.random.default_rng(seed)

    def sample():
        rows = rng.integers(len(maps["rewards"]), size=BATCH_SIZE)
        return {name: values.take(rows, 0) for name, values in maps.items()}

    return sample


def memory_lines(paths):
    """What stays allocated after a sampler's first batch. Mapped pages are the kernel's, which takes them back."""
    yield f"| sampler | {' | '.join(f'{name} (MB)' for name in paths)} | bytes for each further row |"
    yield "|---|---:|---:|---:|"
    for name, (kind, options) in SAMPLERS.items():
        kept = []
        for path in paths.values():
            tracemalloc.start()
            sampler = kind(replaycli.open(path), seed=0, fields=FIVE_FIELDS, **options)
            sampler.sample(BATCH_SIZE)
            kept.append(tracemalloc.get_traced_memory()[0])
            tracemalloc.stop()
        small, large = kept
        yield f"| {name} | {small / 1e6:.2f} | {large / 1e6:.2f} | {(large - small) / (COPIES - 1) / ROWS:.2f} |"


def evict(path):
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_through(path):
    """Bring the whole file into the page cache, the same way for each."""
    evict(path)
    with path.open("rb") as file:
        while file.read(1 << 24):
            pass


def bytes_read():
    return resource.getrusage(resource.RUSAGE_SELF).ru_inblock * 512


def medians(results):
    return {name: statistics.median(values) for name, values in results.items()}
