"""The options of windows and their combinations. The contract test compares their batches with a plain loop."""

import numpy as np
import pytest

import replaycli
from replaycli import Episodes, FrameStack, Goals, NStep, Offsets, Steps, UniformSampler, UsageError
from replaycli.sampling.combining import parse_window
from tests.sampling.reference import hindsight
from tests.support import make_rows, write_rows


@pytest.fixture
def buffer(tmp_path):
    return replaycli.open(write_rows(tmp_path / "a.h5", make_rows((5, 3)) | {"count": np.ones(8, np.uint8)}))


@pytest.mark.parametrize(
    "windows",
    [
        (NStep(2), NStep(3)),
        (Steps(2), Episodes()),
        (Steps(2), Offsets({"actions": [0]})),
        (hindsight(), Goals()),
        (hindsight(), Episodes()),
    ],
)
def test_a_combination_without_meaning_is_refused_by_name(buffer, windows):
    with pytest.raises(UsageError, match=" and ".join(type(one).__name__ for one in windows) + " don't combine"):
        UniformSampler(buffer, window=[FrameStack(2), *windows])


def test_combinations_as_text():
    assert parse_window("frames:4+nstep:3,gamma=0.9") == [FrameStack(4), NStep(3, 0.9)]
    assert parse_window("steps:8,pad=left + goals:actions") == [Steps(8, pad="left"), Goals("actions")]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Steps(3, pad="false"), "left or edge"),
        (lambda: Steps(3, fill={"actions": 1}), "add pad=True"),
        (lambda: Episodes(fill=1), "a value for each field"),
        (lambda: Episodes(fill={"count": -10}), "count can't be filled with -10"),
        (lambda: Episodes(fill={"count": 0.5}), "count can't be filled"),
        (lambda: Episodes(fill={"rewards": [1, 2]}), "rewards can't be filled"),
        (lambda: Episodes(fill={"rewards": "1"}), "rewards can't be filled"),
        (lambda: Offsets({"actions": 3}), "a list of whole numbers"),
        (lambda: Offsets({"actions": []}), "a list of whole numbers"),
        (lambda: Offsets({"actions": [0.5]}), "a list of whole numbers"),
        (lambda: Offsets({"observations": [0], "obs": [1]}), "names observations twice"),
        (lambda: Goals(gamma=1), "below 1"),
    ],
)
def test_wrong_options_are_named(buffer, make, message):
    with pytest.raises(UsageError, match=message):
        UniformSampler(buffer, window=make())


def test_offsets_draw_every_row_of_a_demonstration(tmp_path):
    np.savez(tmp_path / "a.npz", observations=np.arange(6.0)[:, None], actions=np.arange(6.0), episode_ends=[4, 6])
    replaycli.convert(tmp_path / "a.npz", tmp_path / "a.h5")
    demonstration = replaycli.open(tmp_path / "a.h5")
    sampler = UniformSampler(demonstration, window=Offsets({"actions": range(3)}), replace=False)
    batch = sampler.sample(6)
    order = batch["indices"].argsort()
    assert batch["actions"][order].tolist() == [[0, 1, 2], [1, 2, 3], [2, 3, 3], [3, 3, 3], [4, 5, 5], [5, 5, 5]]
    assert batch["mask/actions"][order].sum(1).tolist() == [3, 3, 2, 1, 2, 1]
    assert batch["next_known"].sum() == 4
    window = Offsets({"next_observations": [0, 1]})
    batch = UniformSampler(demonstration, window=window, fields=["actions"], where="actions == 2").sample(1)
    assert batch["next_known"].tolist() == [[True, False]]


def test_dtype_is_that_of_every_float_and_of_nothing_else(buffer):
    sampler = replaycli.PrioritizedSampler(buffer, window=NStep(2), dtype=np.float16)
    for batch in (sampler.sample(4), next(UniformSampler(buffer, window=NStep(2), dtype="float16").epoch(4))):
        assert {rows.dtype.name for rows in batch.values() if rows.dtype.kind == "f"} == {"float16"}
        assert (batch["count"].dtype, batch["terminals"].dtype) == (np.uint8, bool)
    with pytest.raises(UsageError, match="float32"):
        UniformSampler(buffer, dtype="int8")
