"""The uniform sampler: its frequencies, its options and its seeds."""

import multiprocessing
import pickle
import random
import subprocess
import sys

import numpy as np
import pytest

import replaycli
from replaycli import UniformSampler
from replaycli.sampling.finished import FixedRows
from tests.support import DATA, assert_same_rows, make_rows, write_rows

ROWS = make_rows((7, 12, 5, 9))
# Row 6 is terminal, and row 18 a timeout.
ROWS["next_known"] = ~np.isin(np.arange(33), [6, 18, 20])
USABLE = ~np.isin(np.arange(33), [18, 20])


@pytest.fixture(scope="module")
def buffer(tmp_path_factory):
    return replaycli.open(write_rows(tmp_path_factory.mktemp("uniform") / "a.h5", ROWS))


def assert_uniform(indices, drawable):
    """Within five standard deviations of the expected count, which a row that is never drawn is far outside."""
    counts, chance = np.bincount(indices, minlength=len(drawable)), 1 / drawable.sum()
    expected = len(indices) * chance
    tolerance = 5 * np.sqrt(expected * (1 - chance))
    assert tolerance < expected / 2
    assert not counts[~drawable].any()
    assert np.abs(counts[drawable] - expected).max() < tolerance


def test_a_batch_is_the_rows_at_its_indices_and_is_the_caller_s_own(buffer):
    sampler = UniformSampler(buffer, seed=0)
    for _ in range(2):
        batch = sampler.sample(100)
        indices = batch["indices"].copy()
        assert (indices.dtype, indices.shape) == (np.int64, (100,))
        assert_same_rows(batch, {name: values[indices] for name, values in ROWS.items()} | {"indices": indices})
        for values in batch.values():
            values[...] = 0


@pytest.mark.sweep(2)
@pytest.mark.parametrize("replace", [True, False])
@pytest.mark.parametrize(
    ("options", "drawable"),
    [
        ({}, USABLE),
        ({"fields": ["next_obs"]}, USABLE),
        ({"fields": ["obs", "rewards"]}, np.ones(33, bool)),
        ({"where": "rewards > 0"}, USABLE & (ROWS["rewards"] > 0)),
        ({"where": "episode_ids == 1", "fields": "actions"}, ROWS["episode_ids"] == 1),
        ({"where": "1 < 2"}, USABLE),
    ],
)
def test_frequencies(buffer, options, drawable, replace):
    sampler = UniformSampler(buffer, seed=1, replace=replace, **options)
    batches = np.array([sampler.sample(5)["indices"] for _ in range(4000)])
    assert_uniform(batches.ravel(), drawable)
    assert_uniform(batches[:, 0], drawable)
    assert any(len(set(batch)) < 5 for batch in batches) == replace


@pytest.mark.parametrize("replace", [True, False])
def test_positions_reach_all_of_a_range_too_large_to_list(replace):
    rows = FixedRows.of_runs(np.array([0]), np.array([10**12]))
    positions = rows.draw(np.random.default_rng(0), 10_000, replace=replace)
    assert_uniform(positions // 10**11, np.ones(10, bool))
    assert_uniform(positions % 10, np.ones(10, bool))


def test_a_restriction_across_many_blocks(tmp_path):
    big = replaycli.open(write_rows(tmp_path / "a.h5", make_rows([70_000, 70_000])))
    sampler = UniformSampler(big, seed=0, where="terminals or timeouts", replace=False)
    assert sorted(sampler.sample(2)["indices"]) == [69_999, 139_999]


def test_a_group_of_fields():
    sampler = UniformSampler(replaycli.open(DATA / "format1" / "buffer.h5"), seed=0, fields=["next_observations"])
    batch = sampler.sample(500)
    assert list(batch) == ["next_observations/pixels", "next_observations/position", "indices"]
    assert set(batch["indices"]) == set(range(8))


def test_too_few_rows_without_replacement(buffer):
    with pytest.raises(replaycli.SamplingError, match=r"32 rows without replacement: 31 of the 33 .* unknown for 2"):
        UniformSampler(buffer, replace=False).sample(32)
    batch = UniformSampler(buffer, replace=False, allow_short=True).sample(32)
    assert sorted(batch["indices"]) == np.flatnonzero(USABLE).tolist()


def test_readiness_counts_drawable_rows(buffer):
    assert UniformSampler(buffer, min_rows=31).ready
    for options, words in [({"min_rows": 32}, "min_rows is 32"), ({"where": "costs > 5"}, "false for 33")]:
        sampler = UniformSampler(buffer, allow_short=True, **options)
        assert not sampler.ready
        with pytest.raises(replaycli.SamplingError, match=words):
            sampler.sample(1)


def test_no_rows_and_one_row(tmp_path):
    none, one = (write_rows(tmp_path / f"{n}.h5", {name: rows[:n] for name, rows in ROWS.items()}) for n in (0, 1))
    with pytest.raises(replaycli.SamplingError, match="has 0 rows"):
        UniformSampler(replaycli.open(none)).sample(1)
    assert UniformSampler(replaycli.open(one)).sample(3)["indices"].tolist() == [0, 0, 0]


@pytest.mark.parametrize(
    "options", [{"seed": -1}, {"min_rows": -1}, {"fields": ["nope"]}, {"where": "rewards"}, {"where": USABLE}]
)
def test_bad_options(buffer, options):
    with pytest.raises(replaycli.UsageError):
        UniformSampler(buffer, **options)


def test_bad_arguments(buffer):
    with pytest.raises(replaycli.UsageError, match=r"replaycli\.open"):
        UniformSampler("a.h5")
    for size in (0, -1, 2.0, True, None):
        with pytest.raises(replaycli.UsageError, match="batch_size"):
            UniformSampler(buffer).sample(size)


def draw(sampler):
    return tuple(sampler.sample(20)["indices"].tolist())


def test_seeds_repeat_and_global_state_is_left_alone(buffer):
    def global_state():
        return pickle.dumps((random.getstate(), np.random.get_state()))  # noqa: NPY002

    before, unseeded = global_state(), UniformSampler(buffer)
    assert draw(unseeded) == draw(UniformSampler(buffer, seed=unseeded.seed)) != draw(unseeded)
    assert draw(UniformSampler(buffer, seed=1)) != draw(UniformSampler(buffer, seed=2))
    assert global_state() == before


def test_a_checkpoint_carries_on(buffer):
    sampler = UniformSampler(buffer, seed=0, where="rewards > 0")
    draw(sampler)
    assert draw(pickle.loads(pickle.dumps(sampler))) == draw(sampler)


def test_forked_workers_draw_their_own_batches_reproducibly(buffer):
    def batches():
        sampler, context = UniformSampler(buffer, seed=0), multiprocessing.get_context("fork")
        results = context.SimpleQueue()
        for _ in range(3):
            worker = context.Process(target=lambda: results.put(draw(sampler)))
            worker.start()
            worker.join()
            assert worker.exitcode == 0
        return [results.get() for _ in range(3)] + [draw(sampler)]

    first = batches()
    assert len(set(first)) == 4
    assert first == batches()
    assert first[-1] == draw(UniformSampler(buffer, seed=0))


def test_copies_sent_to_a_spawned_worker_draw_their_own_batches(buffer):
    sampler = UniformSampler(buffer, seed=0)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        batches = [tuple(pool.apply(sampler.sample, (20,))["indices"].tolist()) for _ in range(2)]
    assert len({*batches, draw(sampler)}) == 3


def test_an_epoch_visits_each_row_once_and_can_be_resumed(buffer):
    sampler, resumed = UniformSampler(buffer, seed=0), UniformSampler(buffer)
    epoch = sampler.epoch(8)
    first = next(epoch)["indices"].tolist()
    resumed.load_state_dict(sampler.state_dict())
    rest = [batch["indices"].tolist() for batch in epoch]
    assert [len(batch) for batch in rest] == [8, 8, 7]
    assert sorted(np.concatenate([first, *rest])) == np.flatnonzero(USABLE).tolist()
    assert [batch["indices"].tolist() for batch in resumed.epoch(8)] == rest
    assert next(resumed.epoch(8))["indices"].tolist() == next(sampler.epoch(8))["indices"].tolist() != first


def test_an_epoch_of_a_live_buffer_skips_rows_that_are_evicted_meanwhile(tmp_path):
    with replaycli.create(tmp_path / "a.h5", 33) as live:
        sampler = UniformSampler(live, seed=0, min_rows=33)
        assert not sampler.ready
        live.extend(**make_rows())
        epoch = sampler.epoch(8)
        first = set(next(epoch)["indices"])
        live.extend(**make_rows((10,)))
        assert sorted(np.concatenate([batch["indices"] for batch in epoch])) == sorted(set(range(10, 33)) - first)
        assert_uniform(sampler.sample(20_000)["indices"], np.arange(43) >= 10)


KEPT_BY_A_SAMPLER = """
import sys, tracemalloc
import replaycli

big = replaycli.open(*sys.argv[1:])
replaycli.UniformSampler(big).sample(1)
tracemalloc.start()
sampler = replaycli.UniformSampler(big)
sampler.sample(256)
print(tracemalloc.get_traced_memory()[0], len(big))
big.close()
"""


@pytest.mark.campaign
def test_memory_does_not_grow_with_the_rows(tmp_path):
    rows = make_rows([1000] * 200)
    path = write_rows(tmp_path / "a.h5", rows | {"next_known": ~rows["timeouts"]})
    for arguments in ([path], [write_rows(tmp_path / "b.h5", rows), "a"]):
        # tracemalloc counts the whole process, so it gets one that no other test has used.
        report = subprocess.check_output([sys.executable, "-c", KEPT_BY_A_SAMPLER, *arguments])
        kept, length = map(int, report.split())
        assert kept < length / 4
