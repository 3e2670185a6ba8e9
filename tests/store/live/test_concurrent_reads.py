"""A real process writes, and is read meanwhile."""

import json
import pickle
import subprocess
import sys

import numpy as np
import pytest

import replaycli
from benchmarks.campaign.rows import assert_whole, rows_of
from tests.support import ROOT


@pytest.mark.campaign
@pytest.mark.parametrize("options", [{"capacity": 300}, {"capacity": 300, "partition_capacity": 50}], ids=str)
def test_reading_beside_a_busy_writer(tmp_path, options):
    path = tmp_path / "run.h5"
    with replaycli.create(path, **options) as live:
        live.extend(**rows_of(np.arange(400)))
        copy = pickle.dumps(live)
    with subprocess.Popen(
        [sys.executable, "-m", "tests.store.live.writer", path, json.dumps(options)], cwd=ROOT, stdout=subprocess.PIPE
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
