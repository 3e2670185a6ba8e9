"""`MixedSampler`: its shares, its updates, its state, and what it refuses to join."""

import pickle

import numpy as np
import pytest

import replaycli
from replaycli import Episodes, MixedSampler, PrioritizedSampler, SamplingError, UniformSampler, UsageError
from tests.sampling.reference import WINDOWS, assert_right_batch, expected_windows, kinds_in, random_rows
from tests.support import assert_same_rows, make_rows, write_rows


def filled(count, seed=0, **more):
    live = replaycli.create(None, 500)
    live.extend(**random_rows(np.random.default_rng(seed), count) | {"next_known": np.ones(count, bool)} | more)
    return live


def mix(shares=None, make=UniformSampler, **options):
    return MixedSampler([make(filled(90), seed=0, **options), UniformSampler(filled(30, 1), seed=1, **options)], shares)


@pytest.mark.sweep(4)
@pytest.mark.parametrize("window", WINDOWS, ids=lambda window: str(WINDOWS.index(window)))
def test_each_part_is_a_batch_of_its_own_sampler(window):
    mixed = mix([0.29, 0.71], PrioritizedSampler, window=window)
    batch = mixed.sample(100)
    assert batch.pop("source").tolist() == [0] * 29 + [1] * 71
    assert (batch["weights"] == 1).all()
    for sampler, rows in zip(mixed.samplers, (slice(29), slice(29, None)), strict=True):
        part = {name: values[rows] for name, values in batch.items()}
        if Episodes in kinds_in(window):
            steps = part["mask"].sum(2).max()
            part = {name: values[:, :, :steps] if values.ndim > 2 else values for name, values in part.items()}
        assert_right_batch(part, sampler.buffer, window, expected_windows(sampler.buffer[:], window))


def test_episodes_are_filled_to_the_longest_of_the_mix():
    ends = [{"terminals": np.arange(6) % length == length - 1, "timeouts": np.zeros(6, bool)} for length in (2, 6)]
    samplers = [UniformSampler(filled(6, **own), window=Episodes(fill={"actions": -1})) for own in ends]
    batch = MixedSampler(samplers, [1, 1]).sample(2)
    assert batch["mask"].sum(2).tolist() == [[2], [6]]
    assert np.array_equal(batch["actions"] == -1, ~batch["mask"])


@pytest.mark.parametrize(("shares", "mean"), [(None, 7.5), ([1, 2], 10 / 3)])
def test_a_share_between_two_counts_holds_on_average(shares, mean):
    mixed = mix(shares)
    counts = [(mixed.sample(10)["source"] == 0).sum() for _ in range(600)]
    assert set(counts) == {int(mean), int(mean) + 1}
    assert np.mean(counts) == pytest.approx(mean, abs=0.08)


def test_an_empty_buffer_holds_up_only_a_mix_that_gives_it_a_share():
    samplers = [UniformSampler(filled(9)), UniformSampler(replaycli.create(None, 9))]
    mixed = MixedSampler(samplers, [0.5, 0.5])
    assert not mixed.ready
    with pytest.raises(SamplingError, match="sampler 1 of the mix: there is nothing"):
        mixed.sample(4)
    for mixed.shares in (None, [1, 0]):
        assert mixed.ready
        assert not mixed.sample(4)["source"].any()


def test_priorities_go_back_to_their_own_sampler():
    samplers = [PrioritizedSampler(filled(3, seed), eps=0, replace=False) for seed in range(2)]
    mixed = MixedSampler([*samplers, UniformSampler(filled(3))], [1, 1, 1])
    old, batch = mixed.sample(6), mixed.sample(9)
    mixed.update(batch["indices"], 10 * batch["source"] + batch["indices"])
    assert [one.priorities.tolist() for one in samplers] == [[0, 1, 2], [10, 11, 12]]
    with pytest.raises(UsageError, match="source="):
        mixed.update(old["indices"], 1)
    with pytest.raises(replaycli.RowIndexError):
        mixed.update([0, 3], 5, source=[0, 1])
    mixed.update([2, 0], 7, source=[0, 1])
    assert [one.priorities.tolist() for one in samplers] == [[0, 1, 7], [7, 11, 12]]


def test_a_state_and_a_pickle_carry_on_exactly():
    mixed, resumed = mix([1, 2], PrioritizedSampler), mix(None, PrioritizedSampler)
    assert_same_rows(mixed.sample(8), mix([1, 2], PrioritizedSampler).sample(8))
    mixed.update(mixed.sample(50)["indices"], np.arange(50))
    resumed.load_state_dict(pickle.loads(pickle.dumps(mixed.state_dict())))
    copy, batch = pickle.loads(pickle.dumps(mixed)), mixed.sample(50)
    assert_same_rows(resumed.sample(50), batch)
    assert_same_rows(copy.sample(50), batch)


def test_a_state_is_taken_whole_or_not_at_all():
    mixed = mix(None, PrioritizedSampler)
    state = mixed.state_dict()
    state["samplers"][0]["beta"], state["samplers"][1]["sampler"] = 0.9, "Other"
    with pytest.raises(UsageError, match="Other"):
        mixed.load_state_dict(state)
    assert mixed.samplers[0].beta == 0.4


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ({}, {"speed": np.ones(4)}, "sampler 0 .* has no speed"),
        ({}, {"actions": np.ones(4)}, "actions is int64 in sampler 0 .* and float64 in sampler 1"),
        ({}, {"goal": np.ones((4, 3))}, "goal is "),
        ({"task": list("abab")}, {"task": list("baba")}, "the codes of task"),
        ({"source": np.ones(4)}, {"source": np.ones(4)}, "adds `source`"),
    ],
)
def test_fields_that_do_not_agree_are_named(first, second, message):
    buffers = filled(4, **first), filled(4, **second)
    with pytest.raises(UsageError, match=message):
        MixedSampler([UniformSampler(one) for one in buffers]).sample(8)
    assert MixedSampler([UniformSampler(one, fields=["rewards"]) for one in buffers]).sample(8)


def test_floats_are_joined_in_the_wider_type_unless_one_is_given():
    samplers = [UniformSampler(filled(4, goal=np.ones(4, dtype))) for dtype in ("f4", "f8")]
    assert MixedSampler(samplers).sample(4)["goal"].dtype == np.float64
    assert MixedSampler(samplers, dtype="float32").sample(4)["goal"].dtype == np.float32


def test_dimensions_that_are_named_otherwise_are_refused():
    parts = [{"speed": np.ones(4), "safety": np.ones(4)}, {"safety": np.ones(4), "speed": np.ones(4)}]
    with pytest.raises(UsageError, match=r"reward_parts is .*speed.*safety.* and .*safety.*speed"):
        MixedSampler([UniformSampler(filled(4, rewards=own)) for own in parts]).sample(1)


def test_the_text_of_goals_must_agree_too():
    window = replaycli.Goals("task")
    samplers = [UniformSampler(filled(2, task=list(own)), fields=[], window=window) for own in ("ab", "ba")]
    with pytest.raises(UsageError, match="the codes of goals"):
        MixedSampler(samplers).sample(1)


def test_a_file_beside_a_live_buffer(tmp_path):
    rows = make_rows((9, 9))
    offline, live = replaycli.open(write_rows(tmp_path / "a.h5", rows)), replaycli.create(None, 99)
    live.extend(**rows, next_known=~rows["terminals"])
    mixed = MixedSampler([UniformSampler(offline), PrioritizedSampler(live, replace=False)], [1, 1])
    mixed.beta = 0.9
    assert mixed.samplers[1].beta == 0.9
    assert mixed.sample(36)["next_known"].sum() == 36 - rows["terminals"].sum() < 36
    replaycli.normalize(offline.path, tmp_path / "b.h5")
    with pytest.warns(UserWarning, match="not normalized alike"):
        MixedSampler([UniformSampler(replaycli.open(tmp_path / "b.h5")), UniformSampler(live)])


def test_a_field_that_one_buffer_gains_later_is_left_out():
    mixed = mix([0.5, 0.5])
    keys, live = list(mixed.sample(8)), mixed.samplers[1].buffer
    live.extend(**random_rows(np.random.default_rng(5), 3), bonus=np.ones(3))
    for one in (mixed, pickle.loads(pickle.dumps(mixed))):
        with pytest.warns(UserWarning, match="leaves out bonus") as caught:
            assert list(one.sample(8)) == list(one.sample(8)) == keys
        assert [warning.filename for warning in caught] == [__file__]
