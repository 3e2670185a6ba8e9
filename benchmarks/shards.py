"""1,000,000 rows in one file and in shards: a command's first batch of 256, and each later one; warm cache."""

import os
import resource
import sys
from unittest import mock

import replaycli
from benchmarks.harness.clocks import time_calls, time_commands
from benchmarks.harness.data import FIVE_FIELDS, ROWS, make_rows, write_file
from benchmarks.harness.tables import ratio_table

BATCH_SIZE = 256
ONE_FILE = "one file"
MOST_RATIO = 3
OPEN_FILES = 256
FILES = 1000


def run(folder):
    data = make_rows()
    one = write_file(folder / "one.h5", data)
    # Shards end with an episode, so these sizes give 16 of them, and just over 1,000.
    sets = [write_file(folder / str(size), data, shard_size=size) for size in (ROWS // 16, 400)]
    paths = {ONE_FILE: one} | {f"{len(list(path.iterdir())):,} shards": path for path in sets}
    (runs := folder / "runs").mkdir()
    for number in range(FILES):
        rows = slice(number * ROWS // FILES, (number + 1) * ROWS // FILES)
        own = {name: values[rows] for name, values in data.items()}
        write_file(runs / f"run{number}.h5", own | {"episode_ids": own["episode_ids"] - own["episode_ids"][0]})
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (OPEN_FILES, limits[1]))
    try:
        with mock.patch.dict(os.environ, REPLAYCLI_CACHE=str(folder / "cache")):
            yield from first_batches(paths, runs, folder / "batch.npz")
            results = time_calls({name: batches_from(replaycli.open(path)) for name, path in paths.items()})
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    yield ratio_table("one batch of five fields", "µs", results, ours=ONE_FILE)
    yield verdict(results, "16 shards")


def first_batches(paths, runs, output):
    """`replaycli sample` in a new process. The separate files have no footers, so their first run fills the cache."""
    *_, many = paths
    indexed = f"{FILES:,} separate files"
    sources = paths | {f"{many}, by a pattern": paths[many] / "*.h5", indexed: runs}
    flags = ["--batch-size", BATCH_SIZE, "--seed", 0, "-o", output, "--force", "--quiet"]
    commands = {name: [sys.executable, "-m", "replaycli", "sample", path, *flags] for name, path in sources.items()}
    first = time_commands({f"{indexed}, the first time": commands[indexed]}, rounds=1)
    results = {name: usage.seconds for name, usage in (time_commands(commands, rounds=7) | first).items()}
    yield ratio_table("`replaycli sample`", "s", results, ours=ONE_FILE)
    yield "\n".join(verdict(results, name) for name in list(sources)[2:])


def verdict(results, name):
    met = results[name] <= MOST_RATIO * results[ONE_FILE]
    return f"{name}, at most {MOST_RATIO}: {'met' if met else 'MISSED'}"


def batches_from(buffer):
    # The commands have taken long enough for a system to drop idle pages from its cache.
    buffer.read(fields=FIVE_FIELDS)
    sampler = replaycli.UniformSampler(buffer, seed=0, fields=FIVE_FIELDS)
    sampler.sample(BATCH_SIZE)
    return lambda: sampler.sample(BATCH_SIZE)
