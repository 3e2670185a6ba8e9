"""The partitioned sampler, on finished and live buffers."""

import numpy as np
import pytest

import replaycli
from replaycli import PartitionedSampler
from tests.sampling.reference import assert_frequencies
from tests.support import make_rows, write_rows

MARKED = np.isin(np.arange(20), [2, 3, 17])
ROWS = make_rows((12, 8)) | {"costs": MARKED * 1.0, "rewards": np.arange(20.0), "priorities": np.arange(20) % 4 + 1.0}


@pytest.fixture(params=["finished", "live"])
def buffer(request, tmp_path):
    return replaycli.open(write_rows(tmp_path / "a.h5", ROWS), "a" if request.param == "live" else "r")


def test_the_quota(buffer):
    cases = [(0.29, 100, 29), (np.float32(0.29), 100, 29), (1 / 3, 3, 1), (0.999, 10, 9), (0, 7, 0), (1, 7, 7)]
    for fraction, size, quota in [*cases, (None, 40, 6)]:
        batch = PartitionedSampler(buffer, fraction=fraction, strict=True).sample(size)
        assert (batch["in_partition"] == MARKED[batch["indices"]]).all()
        assert (len(batch["indices"]), batch["in_partition"].sum()) == (size, quota)


def test_weights_undo_the_quota(buffer):
    batch = PartitionedSampler(buffer, seed=0, fraction=0.5).sample(40_000)
    assert_frequencies(batch["indices"], np.where(MARKED, 1 / 3, 1 / 17))
    np.testing.assert_allclose(batch["weights"], np.where(batch["in_partition"], 0.3, 1.7))


def test_the_natural_share_holds_in_batches_too_small_for_it(buffer):
    sampler = PartitionedSampler(buffer, seed=0)
    assert_frequencies([sampler.sample(3)["indices"] for _ in range(1500)], np.ones(20))


@pytest.mark.parametrize("normalize", ["global", "batch"])
def test_each_side_by_priority(buffer, normalize):
    sampler = PartitionedSampler(buffer, seed=0, fraction=0.25, alpha=0.5, beta=1, eps=0, normalize=normalize)
    sampler.update([2], [9])
    masses = np.sqrt(sampler.priorities)
    chances = masses * np.where(MARKED, 0.25 / masses[MARKED].sum(), 0.75 / masses[~MARKED].sum())
    assert_frequencies(sampler.sample(40_000)["indices"], chances)
    for _ in range(10):
        batch = sampler.sample(4)
        drawn = chances[batch["indices"]]
        np.testing.assert_allclose(batch["weights"], (chances if normalize == "global" else drawn).min() / drawn)


@pytest.mark.sweep(4)
@pytest.mark.parametrize("alpha", [None, 1])
@pytest.mark.parametrize(
    ("options", "inside"),
    [
        ({"partition": "rewards > 99"}, 0),
        ({"partition": "rewards >= 0"}, 10),
        ({"replace": False}, 3),
        ({"replace": False, "partition": "rewards > 1"}, 8),
    ],
)
def test_one_side_fills_in_for_the_other(buffer, options, inside, alpha):
    batch = PartitionedSampler(buffer, fraction=0.5, alpha=alpha, **options).sample(10)
    assert (len(batch["indices"]), batch["in_partition"].sum()) == (10, inside)
    assert "replace" not in options or len(set(batch["indices"])) == 10
    assert (batch["weights"] > 0).all()
    with pytest.raises(replaycli.SamplingError, match="needs 5 rows"):
        PartitionedSampler(buffer, fraction=0.5, alpha=alpha, strict=True, **options).sample(10)


def test_a_partition_field_wins_and_no_rule_is_an_error(tmp_path):
    goals = replaycli.open(write_rows(tmp_path / "a.h5", ROWS | {"partition": np.arange(20) == 9}))
    assert set(PartitionedSampler(goals, fraction=1).sample(9)["indices"]) == {9}
    plain = replaycli.open(write_rows(tmp_path / "b.h5", {name: ROWS[name] for name in ROWS if name != "costs"}))
    with pytest.raises(replaycli.SamplingError, match="give a rule"):
        PartitionedSampler(plain)


def test_bad_options(buffer):
    for options in [{"fraction": 1.5}, {"fraction": -0.1}, {"fraction": "half"}, {"partition": MARKED}]:
        with pytest.raises(replaycli.UsageError):
            PartitionedSampler(buffer, **options)
    with pytest.raises(replaycli.UsageError, match="alpha="):
        PartitionedSampler(buffer).update([0], [1])
