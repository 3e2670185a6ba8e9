"""What holds for every selector, with every window, on every kind of buffer."""

import pickle
from functools import partial

import numpy as np
import pytest

import replaycli
from tests.sampling.reference import WINDOWS, assert_right_batch, expected_windows, feed, row_numbers
from tests.support import assert_same_rows

SELECTORS = {
    "uniform": replaycli.UniformSampler,
    "prioritized": replaycli.PrioritizedSampler,
    "partitioned": partial(replaycli.PartitionedSampler, fraction=0.5),
    "both": partial(replaycli.PartitionedSampler, fraction=0.5, alpha=0.7),
}
KINDS = ["finished", "unmapped", "shards", "live", "parallel", "being written", "left live"]
KINDS += ["stored once", "live, stored once", "in memory", "followed"]


@pytest.fixture(scope="module", params=KINDS)
def buffer(request, tmp_path_factory):
    kind, folder, rng = request.param, tmp_path_factory.mktemp("contract"), np.random.default_rng(3)
    options = {"partition_capacity": 50 if kind == "parallel" else None, "store_once": kind.endswith("once")}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("replaycli.store.frames.stacks.LEAST_ROW_BYTES", 8)
        live = replaycli.create(None if kind == "in memory" else folder / "a.h5", 120, **options)
        for _ in range(70):
            feed(live, rng, environments=0 if kind in ("finished", "live") else 3)
        if kind == "stored once":
            live.close()
            assert replaycli.open(live.path)._pools
    if kind in ("live", "parallel", "live, stored once", "in memory"):
        return live
    if kind == "followed":
        return replaycli.open(live.path, "f")
    if kind == "being written":
        return replaycli.open(live.path)
    if kind == "left live":
        del live
    else:
        live.close()
    if kind == "shards":
        replaycli.convert(folder / "a.h5", folder / "shards", shard_size=40)
        return replaycli.open(folder / "shards")
    return replaycli.open(folder / "a.h5", mapped=kind != "unmapped")


@pytest.mark.sweep(1)
@pytest.mark.parametrize("selector", SELECTORS)
def test_contract(buffer, selector):
    rows = buffer[:]
    for number, window in enumerate(WINDOWS):
        options = {"window": window, "where": "actions != 2", "replace": bool(number % 2), "allow_short": True}
        sampler = SELECTORS[selector](buffer, seed=1, **options)
        windows = {row: found for row, found in expected_windows(rows, window).items() if rows["actions"][row] != 2}
        assert sampler.num_windows == len(windows) > 0

        batch = sampler.sample(6)
        assert_right_batch(batch, buffer, window, windows)
        assert ("weights" in batch) == (selector != "uniform")
        if "in_partition" in batch:
            assert (batch["in_partition"] == (rows["costs"][row_numbers(buffer, batch["indices"])] > 0)).all()
        if selector in ("prioritized", "both"):
            sampler.update(batch["indices"], np.arange(len(batch["indices"])) + 0.5)
        for values in batch.values():
            values[...] = 0

        resumed, copy = SELECTORS[selector](buffer, seed=2, **options), pickle.loads(pickle.dumps(sampler))
        resumed.load_state_dict(pickle.loads(pickle.dumps(sampler.state_dict())))
        batch = sampler.sample(9)
        assert_right_batch(batch, buffer, window, windows)
        assert_same_rows(resumed.sample(9), batch)
        # A buffer in memory loads as one of its own, which numbers its episodes anew.
        renumbered = {"episode_ids": batch["episode_ids"]} if str(buffer.path) == "<memory>" else {}
        assert_same_rows(copy.sample(9) | renumbered, batch)
