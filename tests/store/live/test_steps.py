"""`add_step`'s short way for arrays that fit as they are, and cutting the episodes under way."""

import itertools
import signal
from contextlib import suppress

import numpy as np
import pytest

import replaycli
from replaycli.store.live import fields
from replaycli.store.live.appender import Appender
from replaycli.store.live.buffer import cut_episodes
from tests.store.live.support import numbers_in, put
from tests.store.live.test_interruptions import signalled


def step(first, count=3, ends=()):
    numbers = np.arange(first, first + count)
    now = np.repeat(numbers, 3).reshape(count, 3).astype(np.float32)
    flags = {"terminals": np.isin(numbers, ends), "timeouts": np.zeros(count, bool)}
    return {"observations": now, "actions": numbers, "rewards": np.ones(count), "next_observations": now + 1} | flags


def stepped(live, firsts, **options):
    for first in firsts:
        live.add_step(**step(first, **options), autoreset="same_step")
    return live


@pytest.fixture
def short_steps(monkeypatch):
    taken, append = [], Appender._append_usual
    monkeypatch.setattr(Appender, "_append_usual", lambda *given: taken.append(append(*given)))
    return taken


@pytest.mark.filterwarnings("ignore:.*add_step")
@pytest.mark.parametrize("some", [False, True])
@pytest.mark.parametrize("autoreset", [{}, {"autoreset": "next_step"}, {"autoreset": "same_step"}])
@pytest.mark.parametrize("options", [{}, {"capacity": 20}, {"capacity": 20, "evict": "episodes"}])
def test_arrays_are_stored_as_lists_are(monkeypatch, short_steps, options, autoreset, some):
    monkeypatch.setattr("replaycli.store.live.settings.FIRST_GROWING_BYTES", 2000)
    rng, (arrays, lists) = np.random.default_rng(0), (replaycli.create(None, **options) for _ in range(2))
    ends = np.flatnonzero(rng.random(120) < 0.2)
    for first in range(0, 120, 3):
        env_ids = rng.permutation(5)[:3] if some else None
        rows = step(first, ends=ends) | {"tag": rng.random(3)} | ({"priorities": [2, 7, 3]} if first == 30 else {})
        arrays.add_step(env_ids, **rows, **autoreset)
        lists.add_step(env_ids, **rows | {"actions": rows["actions"].tolist()}, **autoreset)
        np.testing.assert_equal((arrays[:], arrays.serials), (lists[:], lists.serials))
    assert 10 < len(short_steps) < 40


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"actions": np.full(3, 0.5)}, "can't hold 0.5"),
        ({"observations": np.zeros((3, 1), np.float32)}, "must have the shape"),
        ({"rewards": np.ones(1)}, "must have the shape"),
        ({"terminals": np.array(False)}, "one flag for each row"),
        ({"truncated": np.zeros(3, bool)}, "has truncated"),
        (step(9, 2), "from 3 environments, and now 2"),
    ],
)
def test_a_wrong_step_after_usual_ones_is_refused(short_steps, change, message):
    live = stepped(replaycli.create(None, 100), [0, 3, 6])
    assert short_steps
    with pytest.raises(replaycli.UsageError, match=message):
        live.add_step(**step(9) | change, autoreset="same_step")
    assert stepped(live, [9])[:]["episode_steps"].tolist() == [0, 1, 2, 3] * 3


@pytest.mark.filterwarnings("ignore:.*add_step")
def test_the_caller_may_reuse_its_arrays():
    live, rows = stepped(replaycli.create(None, 100), [0, 3]), step(6, ends=[7])
    live.add_step(**rows, autoreset="next_step")
    for name, values in step(9).items():
        rows[name][:] = values
    live.add_step(**rows, autoreset="next_step")
    assert sorted(numbers_in(live)) == [*range(10), 11]


def test_an_interrupted_step_is_stored_whole_or_not_at_all(short_steps):
    live = stepped(replaycli.create(None, 9), [0, 3, 6])
    for point in itertools.count():
        before, first = sorted(numbers_in(live)), 9 + 3 * point
        with signalled(point, signal.default_int_handler) as sent, suppress(KeyboardInterrupt):
            stepped(live, [first])
        assert sorted(numbers_in(live)) in (before, [*before[3:], first, first + 1, first + 2])
        if not sent:
            break
    assert len(short_steps) > 1


def test_a_dtype_that_is_only_equal_needs_no_check(monkeypatch):
    live, state = replaycli.create(None, 9), np.zeros(3, np.dtype(np.float32).newbyteorder("="))
    live.add(state, 0, 0.0, state, False)
    monkeypatch.delattr(fields, "checked_array")
    live.add(state, np.int64(1), 0.0, state, False)
    assert live[:]["actions"].tolist() == [0, 1]


def test_a_cut_parts_only_the_chosen_environments(tmp_path):
    live = replaycli.create(tmp_path / "a.h5", 100)
    cut_episodes(live, np.arange(3))
    follower = replaycli.open(live.path, "f")
    stepped(live, [0, 3], ends=[5])
    samplers = [replaycli.UniformSampler(one, window=replaycli.Steps(2)) for one in (live, follower)]
    assert [sampler.num_windows for sampler in samplers] == [3, 3]
    for _ in range(2):
        cut_episodes(live, np.array([2, 0, 7]))
    rows = stepped(live, [6, 9])[:]
    assert numbers_in(rows) == [0, 3, 6, 9, 1, 4, 7, 10, 2, 5, 8, 11]
    assert rows["episode_steps"].tolist() == [0, 1, 0, 1, 0, 1, 2, 3, 0, 1, 0, 1]
    assert (rows["episode_ids"] % 10).tolist() == [0, 0, 2, 2, 0, 0, 0, 0, 0, 0, 1, 1]
    assert not rows["timeouts"].any()
    assert [sampler.num_windows for sampler in samplers] == [7, 7]
    live.close()


def test_after_a_cut_no_row_only_resets():
    live = stepped(replaycli.create(None), [0], ends=[0])
    cut_episodes(live, np.array([0]))
    live.add_step(**step(3), autoreset="next_step")
    assert numbers_in(live) == [0, 3, 1, 4, 2, 5]


def test_a_cut_without_environments_is_for_add():
    live = put(replaycli.create(None), range(2))
    cut_episodes(live)
    rows = put(live, range(2, 4))[:]
    assert (rows["episode_ids"].tolist(), rows["episode_steps"].tolist()) == ([0, 0, 2, 2], [0, 1, 0, 1])


def test_the_placeholder_of_a_ragged_observation_has_its_length():
    live = replaycli.create(None, 9)
    live.add([1.0, 2.0, 0.0], 0, 1.0, None, True, lengths={"observations": 2})
    assert live[:]["lengths/next_observations"].tolist() == [2]
