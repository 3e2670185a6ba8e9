"""ReplayDataset under a real DataLoader."""

import copy
import multiprocessing
import pickle
import time
import warnings
from functools import partial

import numpy as np
import pytest

import replaycli
from tests.support import make_rows, write_rows

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning", "ignore:This DataLoader will create")

from replaycli.torch import ReplayDataset  # noqa: E402

ROWS = make_rows((40, 33, 30))


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("torch") / "shards", ROWS, shard_size=30, compression="gzip")


def loader(dataset, workers=0, start="fork", **options):
    context = start if workers else None
    return torch.utils.data.DataLoader(
        dataset, batch_size=None, num_workers=workers, multiprocessing_context=context, **options
    )


def indices(batches):
    found = []
    for batch in batches:
        assert torch.equal(batch["observations"], torch.from_numpy(ROWS["observations"])[batch["indices"]])
        found.append(batch["indices"].tolist())
    return found


@pytest.mark.parametrize("batches", [None, 7])
@pytest.mark.parametrize(("workers", "persistent"), [(1, False), (3, False), (2, True)])
def test_epochs_differ_and_do_not_depend_on_the_workers(path, workers, persistent, batches):
    alone = ReplayDataset(path, 16, batches=batches, seed=3)
    expected = [indices(alone) for _ in range(3)]
    assert len({str(batch) for epoch in expected for batch in epoch}) == 3 * len(alone) == 21
    dataset = ReplayDataset(path, 16, batches=batches, seed=3)
    passes = loader(dataset, workers, persistent_workers=persistent)
    assert indices(passes) == expected[0]
    assert next(iter(passes))["indices"].tolist() == expected[1][0]
    assert indices(passes) == expected[2]
    dataset.set_epoch(1)
    assert indices(passes) == expected[1]
    assert indices(loader(dataset)) == expected[2]


def test_spawned_workers(path):
    alone, spawned = (ReplayDataset(path, 16, seed=3) for _ in range(2))
    passes = loader(spawned, 2, "spawn", persistent_workers=True)
    assert [indices(passes), indices(passes)] == [indices(alone), indices(alone)]
    assert indices(spawned) == indices(alone)


def start_first_worker_late(number):
    time.sleep(0.1 * (number == 0))


@pytest.mark.parametrize(
    ("workers", "start", "persistent", "late"),
    [
        (1, "fork", False, False),
        (3, "fork", False, False),
        (3, "fork", False, True),
        (2, "fork", True, False),
        (2, "forkserver", False, False),
    ],
)
def test_the_same_torch_seed_before_each_pass_gives_the_next_epoch(path, workers, start, persistent, late):
    alone, dataset = (ReplayDataset(path, 16, seed=3) for _ in range(2))
    # A fork server's workers are sent the dataset as spawned ones are, but need not each import torch.
    multiprocessing.set_forkserver_preload(["replaycli.torch"])
    init = start_first_worker_late if late else None
    passes = loader(dataset, workers, start, persistent_workers=persistent, worker_init_fn=init)
    for epoch in range(4):
        torch.manual_seed(0)
        if epoch == 2:
            assert indices([next(iter(passes))]) == indices(alone)[:1]
        else:
            assert indices(passes) == indices(alone)


def favour_row_5(sampler):
    sampler.update(np.arange(103), 1e30 * (np.arange(103) == 5))


@pytest.mark.parametrize(("start", "persistent"), [("fork", False), ("fork", True), ("forkserver", True)])
def test_a_change_that_workers_miss_gets_a_warning(path, start, persistent):
    multiprocessing.set_forkserver_preload(["replaycli.torch"])
    sampler = replaycli.PartitionedSampler(replaycli.open(path), alpha=1, seed=0)
    dataset = ReplayDataset(sampler, 4, batches=12)
    passes = loader(dataset, 2, start, persistent_workers=persistent)
    changes = {"update": favour_row_5}
    changes |= {
        name: partial(lambda name, one: setattr(one, name, 0.5), name) for name in ("alpha", "beta", "fraction")
    }
    for name, change in changes.items():
        with pytest.warns(UserWarning, match=f"`{name}` does not reach") as caught:
            for _ in passes:
                change(sampler)
        assert [one.filename for one in caught if "copies" in str(one.message)] == [__file__]
    next(iter(passes))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        favour_row_5(copy.deepcopy(dataset).sampler)
    if persistent:
        with pytest.warns(UserWarning, match="does not reach"):
            favour_row_5(sampler)


@pytest.mark.filterwarnings("error:.*does not reach")
@pytest.mark.parametrize("workers", [0, 2])
def test_the_changes_that_the_warning_advises_arrive(path, workers):
    sampler = replaycli.PrioritizedSampler(replaycli.open(path), alpha=1, seed=0)
    passes = loader(ReplayDataset(sampler, 4, batches=3), workers)
    batches = iter(passes)
    assert indices(batches if workers else [next(batches)])[0] != [5] * 4
    favour_row_5(sampler)
    assert indices(passes if workers else batches)[-2:] == [[5] * 4] * 2


def test_ranks_and_workers_share_out_an_epoch(path):
    epochs = [indices(loader(ReplayDataset(path, 17, seed=0, rank=rank, world_size=3), 2)) for rank in range(3)]
    assert [len(batches) for batches in epochs] == [3, 3, 3]
    assert sorted(row for batches in epochs for batch in batches for row in batch) == list(range(103))


def test_any_sampler_can_be_drawn_from(path):
    sampler = replaycli.PartitionedSampler(replaycli.open(path), fraction=0.5, seed=0)
    ranks = [list(loader(ReplayDataset(sampler, 8, batches=4, seed=1, rank=r, world_size=2), 2)) for r in range(2)]
    assert all((batch["costs"] > 0).sum() == 4 and "weights" in batch for batches in ranks for batch in batches)
    assert len({str(batch) for batches in ranks for batch in indices(batches)}) == 8
    with pytest.raises(replaycli.UsageError, match="batches=N"):
        ReplayDataset(sampler, 8)


def test_the_sampler_s_options_and_seed_hold(path):
    def epoch(seed):
        return indices(ReplayDataset(replaycli.UniformSampler(replaycli.open(path), seed=seed, where="costs > 0"), 99))

    assert epoch(1) == epoch(1) != epoch(2)
    assert sorted(epoch(1)[0]) == np.flatnonzero(ROWS["costs"]).tolist()


@pytest.mark.parametrize(
    "window", [replaycli.Steps(4), replaycli.NStep(3, gamma=0.9), replaycli.FrameStack(2)], ids=repr
)
def test_an_epoch_of_windows(path, window):
    sampler = replaycli.UniformSampler(replaycli.open(path), seed=0, window=window)
    drawn = torch.cat([batch["indices"] for batch in loader(ReplayDataset(sampler, 16), 2)])
    assert sorted(drawn.tolist()) == sorted(row for batch in sampler.epoch(16) for row in batch["indices"].tolist())


def test_a_pickled_copy_carries_on_by_itself(path):
    dataset = ReplayDataset(path, 50, seed=0)
    indices(dataset)
    twin = pickle.loads(pickle.dumps(dataset))
    assert [indices(loader(twin, 2)), indices(loader(twin, 2))] == [indices(dataset), indices(dataset)]


def test_the_rank_comes_from_torch_distributed(path, monkeypatch):
    for name, value in {"is_initialized": True, "get_rank": 1, "get_world_size": 2}.items():
        monkeypatch.setattr(torch.distributed, name, lambda value=value: value)
    assert indices(ReplayDataset(path, 9, seed=0)) == indices(ReplayDataset(path, 9, seed=0, rank=1, world_size=2))
    with pytest.raises(replaycli.UsageError, match="same seed"):
        ReplayDataset(path, 9)
