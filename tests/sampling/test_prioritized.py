"""The prioritized sampler, on finished and live buffers."""

from unittest.mock import MagicMock

import numpy as np
import pytest

import replaycli
from replaycli import PrioritizedSampler
from replaycli.sampling.sampler import worker_ids
from tests.sampling.reference import assert_frequencies
from tests.store.live.support import put
from tests.support import assert_same_rows, make_rows, write_rows

STORED = np.array([1.0, 0, 4, 0.5, 9, 2, 0, 3])
ROWS = make_rows((5, 3)) | {"priorities": STORED}
ROW = {"observations": 0.0, "actions": 0, "next_observations": 0.0, "terminals": False}


@pytest.fixture(params=["finished", "live"])
def buffer(request, tmp_path):
    return replaycli.open(write_rows(tmp_path / "a.h5", ROWS), "a" if request.param == "live" else "r")


@pytest.mark.parametrize("normalize", ["global", "batch"])
def test_frequencies_and_weights_as_alpha_and_beta_change(buffer, normalize):
    sampler = PrioritizedSampler(buffer, seed=0, normalize=normalize)
    assert (sampler.alpha, sampler.beta) == (0.6, 0.4)
    for sampler.alpha, sampler.beta in [(0.6, 0.4), (1, 1), (0, 0.5), (0.3, 0)]:
        chances = np.where(STORED > 0, STORED**sampler.alpha, 0)
        chances /= chances.sum()
        assert_frequencies(sampler.sample(20_000)["indices"], chances)
        for _ in range(10):
            batch = sampler.sample(3)
            weights = (6 * chances[batch["indices"]]) ** -sampler.beta
            largest = weights.max() if normalize == "batch" else (6 * chances[3]) ** -sampler.beta
            np.testing.assert_allclose(batch["weights"], weights / largest)
    assert sampler.priorities.tolist() == buffer[:]["priorities"].tolist() == STORED.tolist()


def test_the_largest_weight_is_that_of_a_drawable_row(buffer):
    batch = PrioritizedSampler(buffer, alpha=1, beta=1, where="priorities > 1", replace=False).sample(4)
    np.testing.assert_allclose(batch["weights"], 2 / STORED[batch["indices"]])


def test_update_adds_eps_and_the_last_duplicate_wins(buffer):
    sampler = PrioritizedSampler(buffer, seed=0, alpha=1, eps=0.5)
    sampler.update([4, 1, 4, 4], np.array([[7], [0], [8], [1]], np.float32))
    sampler.update([], [])
    expected = [1, 0.5, 4, 0.5, 1.5, 2, 0, 3]
    assert sampler.priorities.tolist() == expected
    assert_frequencies(sampler.sample(20_000)["indices"], expected)


@pytest.mark.sweep(5)
@pytest.mark.parametrize(
    ("indices", "priorities"),
    [([0, 1], [5, bad]) for bad in (-1, np.nan, np.inf, "x", None)]
    + [([0, bad], [5, 5]) for bad in (-1, 8, 1.5)]
    + [([0, 1], [5]), ([True, False], [5, 5])],
)
def test_a_bad_update_is_refused_whole(buffer, indices, priorities):
    sampler = PrioritizedSampler(buffer)
    with pytest.raises(replaycli.ReplayError):
        sampler.update(indices, priorities)
    assert sampler.priorities.tolist() == STORED.tolist()


def test_zeros_are_never_drawn(buffer):
    sampler = PrioritizedSampler(buffer, seed=0, alpha=2, eps=0, replace=False, allow_short=True)
    sampler.update([0, 2], [1e-300, 1e100])
    assert sorted(sampler.sample(8)["indices"]) == [0, 2, 3, 4, 5, 7]
    sampler.update(np.arange(8), 0)
    with pytest.raises(replaycli.SamplingError, match="priorities are zero"):
        sampler.sample(1)
    sampler.update([0], [1e300])
    with pytest.raises(replaycli.SamplingError, match="scale them down"):
        sampler.sample(1)


def test_a_finished_file_starts_at_1_and_stays_untouched(tmp_path):
    path = write_rows(tmp_path / "a.h5", make_rows((3,)))
    before, sampler = path.read_bytes(), PrioritizedSampler(replaycli.open(path), eps=0)
    sampler.update([1], [5])
    assert (sampler.priorities.tolist(), path.read_bytes()) == ([1, 5, 1], before)


def test_bad_options_and_stored_priorities(buffer, tmp_path):
    for options in [{"alpha": -1}, {"alpha": None}, {"beta": np.nan}, {"eps": -1}, {"normalize": "max"}]:
        with pytest.raises(replaycli.UsageError):
            PrioritizedSampler(buffer, **options)
    with pytest.raises(replaycli.InputError, match="priority of row 0 is -1"):
        PrioritizedSampler(replaycli.open(write_rows(tmp_path / "b.h5", ROWS | {"priorities": -STORED})))


def test_new_rows_get_the_largest_priority_so_far_and_evicted_rows_none(tmp_path):
    live = replaycli.create(tmp_path / "a.h5", 3)
    sampler = PrioritizedSampler(live, seed=0, alpha=1, eps=0)
    live.add(**ROW)
    live.add(**ROW, priorities=0.25)
    assert sampler.priorities.tolist() == [1, 0.25]
    sampler.update([0], [6])
    sampler.update([0], [2])
    live.add(**ROW)
    live.add(**ROW, priorities=3)
    sampler.update([0, 1], [100, 1])
    live.add(**ROW)
    assert sampler.priorities.tolist() == [6, 3, 6]
    assert_frequencies(sampler.sample(10_000)["indices"], [0, 0, 6, 3, 6])
    live.flush()
    assert replaycli.open(live.path)[:]["priorities"].tolist() == [6, 3, 6]


def test_a_capacity_of_one(tmp_path):
    live = replaycli.create(tmp_path / "a.h5", 1)
    sampler = PrioritizedSampler(live)
    for serial in range(4):
        live.add(**ROW)
        batch = sampler.sample(2)
        assert (batch["indices"].tolist(), batch["weights"].tolist()) == ([serial] * 2, [1, 1])
        sampler.update(batch["indices"], [0, 3])


@pytest.mark.sweep(1)
@pytest.mark.parametrize("options", [{"capacity": 20}, {"capacity": 20, "partition_capacity": 3}, {"capacity": None}])
def test_a_run_resumes_exactly_after_closing(tmp_path, monkeypatch, options):
    monkeypatch.setattr("replaycli.store.live.settings.FIRST_GROWING_BYTES", 500)

    def train(live, sampler):
        for seed in range(5):
            live.extend(**make_rows((9,), seed=seed))
            batch = sampler.sample(8)
            sampler.update(batch["indices"], abs(batch["rewards"]))
        return batch | {"episode_ids": batch["episode_steps"]}

    whole, stopped = (replaycli.create(tmp_path / name, **options) for name in "ab")
    first, second = (PrioritizedSampler(live, seed=0) for live in (whole, stopped))
    assert_same_rows(train(whole, first), train(stopped, second))
    first.beta = second.beta = 0.9
    state = second.state_dict()
    stopped.close()
    resumed = replaycli.open(stopped.path, "a")
    second = PrioritizedSampler(resumed)
    second.load_state_dict(state)
    assert_same_rows(train(whole, first), train(resumed, second))


def test_the_wrong_state_is_refused(buffer, tmp_path):
    longer = PrioritizedSampler(replaycli.open(write_rows(tmp_path / "b.h5", make_rows())))
    sampler = PrioritizedSampler(buffer)
    for state in (
        longer.state_dict(),
        replaycli.UniformSampler(buffer).state_dict(),
        {"sampler": "PrioritizedSampler"},
    ):
        with pytest.raises(replaycli.UsageError):
            sampler.load_state_dict(state)
    assert sampler.priorities.tolist() == STORED.tolist()


def test_a_setting_that_stays_the_same_gets_no_warning_of_workers(tmp_path, monkeypatch):
    with put(replaycli.create(tmp_path / "a.h5", 9), [0]) as live:
        sampler = replaycli.PrioritizedSampler(live, beta=0.4)
    worker_ids[sampler] = MagicMock(__int__=lambda _: 7)
    monkeypatch.setattr("multiprocessing.active_children", lambda: [MagicMock(pid=7)])
    with pytest.warns(UserWarning, match="does not reach") as caught:
        sampler.beta, sampler.alpha = 0.4, sampler.alpha
        sampler.beta = 0.5
    assert len(caught) == 1


@pytest.mark.parametrize("added", [0, 3])
@pytest.mark.parametrize("reordered", [False, True])
def test_an_update_of_the_last_batch_follows_its_indices_in_a_live_buffer(added, reordered):
    with replaycli.create(None, 8) as live:
        live.extend(**make_rows((11,)))
        sampler = replaycli.PrioritizedSampler(live, eps=0, seed=0, replace=False)
        indices = sampler.sample(8)["indices"]
        for _ in range(added):
            live.add(**{name: value for name, value in live[0].items() if "episode" not in name} | {"priorities": 1})
        if reordered:
            indices.sort()
        sampler.update(indices, indices * 10.0)
        assert sampler.priorities.tolist() == [10.0 * serial for serial in range(3 + added, 11)] + [1] * added
