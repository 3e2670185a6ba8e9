"""A real process writes, is read meanwhile, and is killed at random moments."""

import json
import multiprocessing
import pickle
import subprocess
import sys
import time

import numpy as np
import pytest

import replaycli
from tests.store.live import writer

OPTIONS = [
    {"capacity": 50},
    {"capacity": 40, "partition_capacity": 20},
    {"capacity": 50, "evict": "episodes"},
    {"capacity": None},
]


def assert_whole(rows):
    for name, values in writer.rows_of(rows["actions"].reshape(-1)).items():
        assert (rows[name].reshape(values.shape) == values).all(), name


def assert_nothing_lost(path, options, flushed):
    with replaycli.open(path) as buffer:
        rows = buffer[:]
    if not len(rows["actions"]):
        assert not flushed
        return
    assert_whole(rows)
    count = rows["actions"].max() + 1
    assert count >= flushed
    given = np.arange(count)
    marked = (given % 5 == 0) & ("partition_capacity" in options)
    kept = np.union1d(given[~marked][-(options["capacity"] or count) :], given[marked][-20:])
    if "evict" in options:
        # The rest of the oldest row's episode, of up to 7 rows, went with it.
        assert rows["episode_steps"][0] == 0
        kept = kept[kept >= min(rows["actions"][0], kept[0] + 6)]
    assert rows["actions"].tolist() == kept.tolist()


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_kills(tmp_path, options, kills=12):
    rng, context = np.random.default_rng(0), multiprocessing.get_context("fork")
    for kill in range(kills):
        path = tmp_path / f"{kill // 3}.h5"
        ours, theirs = context.Pipe()
        process = context.Process(target=writer.write, args=(path, options, theirs.send))
        process.start()
        try:
            assert ours.poll(60)
            time.sleep(rng.uniform(0, 0.08))
            assert process.is_alive()
        finally:
            process.kill()
            process.join()
        said = [ours.recv() for _ in iter(ours.poll, False)]
        assert_nothing_lost(path, options, max([0, *(word for word in said if word != "ready")]))


@pytest.mark.parametrize("options", [{"capacity": 300}, {"capacity": 300, "partition_capacity": 50}], ids=str)
def test_reading_beside_a_busy_writer(tmp_path, options):
    path = tmp_path / "run.h5"
    with replaycli.create(path, **options) as live:
        live.extend(**writer.rows_of(np.arange(400)))
        copy = pickle.dumps(live)
    with subprocess.Popen(
        [sys.executable, writer.__file__, path, json.dumps(options)], stdout=subprocess.PIPE
    ) as process:
        try:
            assert process.stdout.readline()
            for _ in range(10):
                with replaycli.open(path) as snapshot:
                    assert_whole(snapshot[:])
                    assert (np.diff(snapshot[:]["actions"]) > 0).all()
                follower = pickle.loads(copy)
                sampler = replaycli.PrioritizedSampler(follower, window=replaycli.Steps(3))
                for _ in range(20):
                    batch = sampler.sample(8)
                    assert_whole(batch)
                    assert (np.diff(batch["actions"]) == 1).all()
            assert replaycli.inspect(path)
            assert process.poll() is None
        finally:
            process.kill()
