"""One uniform batch of 256 from 1,000,000 rows in one file and in shards: five fields, warm cache."""

import resource
import time

import replaycli
from benchmarks.harness.clocks import time_calls
from benchmarks.harness.data import FIVE_FIELDS, ROWS, make_rows, write_file
from benchmarks.harness.tables import ratio_table

BATCH_SIZE = 256
ONE_FILE = "one file"
MOST_RATIO = 3
OPEN_FILES = 256


def run(folder):
    data = make_rows()
    # Shards end with an episode, so these sizes give 16 of them, and just over 1,000.
    paths = [write_file(folder / str(size), data, shard_size=size) for size in (ROWS // 16, 400)]
    contenders = {ONE_FILE: batches_from(replaycli.open(write_file(folder / "one.h5", data)))}
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (OPEN_FILES, limits[1]))
    try:
        for path in paths:
            start = time.perf_counter()
            buffer = replaycli.open(path)
            name = f"{len(buffer.shards):,} shards"
            contenders[name] = batches_from(buffer)
            yield f"{name}: {time.perf_counter() - start:.2f} s to the first batch, under {OPEN_FILES} open files"
        results = time_calls(contenders)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    yield ratio_table("one batch", "µs", results, ours=ONE_FILE)
    met = results["16 shards"] <= MOST_RATIO * results[ONE_FILE]
    yield f"16 shards, at most {MOST_RATIO}: {'met' if met else 'MISSED'}"


def batches_from(buffer):
    sampler = replaycli.UniformSampler(buffer, seed=0, fields=FIVE_FIELDS)
    sampler.sample(BATCH_SIZE)
    return lambda: sampler.sample(BATCH_SIZE)
