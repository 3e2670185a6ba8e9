"""How an epoch is dealt out among ranks and workers."""

import subprocess
import sys

import numpy as np
import pytest

import replaycli
from replaycli.sampling.schedule import ROUNDS, Schedule, shuffled
from tests.support import make_rows, write_rows


def keys(seed):
    return np.random.default_rng(seed).integers(2**64, size=ROUNDS, dtype=np.uint64)


@pytest.mark.parametrize("count", [1, 2, 16, 17, 1000, 70_000])
def test_a_shuffle_is_a_permutation(count):
    np.testing.assert_array_equal(np.sort(shuffled(np.arange(count), count, keys(0))), np.arange(count))


@pytest.mark.campaign
def test_every_row_is_equally_likely_in_every_place():
    count, trials = 20, 2000
    seen = np.zeros((count, count))
    for seed in range(trials):
        seen[np.arange(count), shuffled(np.arange(count), count, keys(seed))] += 1
    assert np.abs(seen - trials / count).max() < 5 * (trials / count) ** 0.5


def test_a_shuffle_of_a_billion_rows_needs_no_memory_for_them():
    rows = shuffled(np.arange(10_000), 10**9, keys(0))
    assert len(set(rows)) == 10_000
    assert np.abs(np.bincount(rows // 10**8) - 1000).max() < 5 * 1000**0.5


@pytest.mark.sweep(5)
@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize(("batch_size", "world_size"), [(8, 1), (8, 2), (4, 4), (5, 3), (100, 2), (1, 3)])
def test_ranks_get_as_many_batches_and_no_row_twice(tmp_path, batch_size, world_size, drop_last):
    sampler = replaycli.UniformSampler(replaycli.open(write_rows(tmp_path / "a.h5", make_rows())))
    options = {"batches": None, "drop_last": drop_last, "seed": 0, "world_size": world_size}
    schedules = [Schedule.plan(sampler, batch_size, rank=rank, **options) for rank in range(world_size)]
    ranks = [[batch["indices"] for worker in range(3) for batch in one.read(0, worker, 3)] for one in schedules]
    assert {len(batches) for batches in ranks} == {one.batches for one in schedules} == {schedules[0].batches}
    sizes = {len(batch) for batches in ranks for batch in batches}
    assert sizes <= ({batch_size} if drop_last else set(range(1, batch_size + 1)))
    rows = [row for batches in ranks for batch in batches for row in batch]
    assert len(set(rows)) == len(rows) == (33 - 33 % (batch_size * world_size) if drop_last else 33)


def test_without_torch_the_error_says_what_to_install():
    code = "import sys; sys.modules['torch'] = None; import replaycli.torch"
    assert (
        'pip install "replaycli[torch]"'
        in subprocess.run([sys.executable, "-c", code], capture_output=True).stderr.decode()
    )
