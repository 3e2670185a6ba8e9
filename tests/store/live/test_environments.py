"""Real gymnasium environments: which rows only reset, and info keys that come and go."""

import pickle
import warnings

import numpy as np
import pytest

import replaycli
from tests.store.live.support import numbers_in, put, row

gym = pytest.importorskip("gymnasium")

TASKS = ["CartPole-v1", "Pendulum-v1", "FrozenLake-v1", "Blackjack-v1"]


def steps_of(task, way, count=3, seed=0, steps=60):
    """Each step's rows and infos, and which of its rows are real."""
    mode = {"same_step": "SameStep", "disabled": "Disabled"}.get(way, "NextStep")
    flatten = [gym.wrappers.FlattenObservation] * (task == "Blackjack-v1")
    envs = gym.make_vec(task, count, "sync", {"autoreset_mode": mode}, flatten, max_episode_steps=12)
    envs = gym.wrappers.vector.RecordEpisodeStatistics(envs)
    envs.action_space.seed(seed)
    states, real = envs.reset(seed=seed)[0], np.ones(count, bool)
    for step in range(steps):
        after, rewards, terminated, truncated, infos = envs.step(actions := envs.action_space.sample())
        final, ended = after.copy(), terminated | truncated
        for number in np.flatnonzero(ended) if way == "same_step" else ():
            final[number] = infos["final_obs"][number]
        rows = {"observations": states, "actions": actions, "rewards": rewards - 0.25 * (way == "shaped")}
        yield rows | {"next_observations": final, "terminals": terminated, "timeouts": truncated}, infos, real
        states, real = after, ~ended | (mode != "NextStep")
        if ended.any() and (way in ("disabled", "by_hand") or (way == "now_and_then" and step % 3 == 0)):
            states, real = envs.reset(options={"reset_mask": ended})[0], np.ones(count, bool)


def stored_and_real(path, steps, **options):
    expected = []
    with replaycli.create(path, 10_000, force=True) as live:
        for step, (rows, _, real) in enumerate(steps):
            tags = step * 100 + np.arange(len(real))
            live.add_step(**rows, tag=tags, **options)
            expected += tags[real].tolist()
        return sorted(live[:]["tag"].tolist()), expected


@pytest.mark.sweep(2)
@pytest.mark.filterwarnings("ignore:add_step can't be sure")
@pytest.mark.parametrize(
    ("task", "way"),
    [(task, way) for task in TASKS for way in ("next_step", "same_step", "disabled", "by_hand")]
    + [(task, "now_and_then") for task in TASKS[:2]]
    + [(task, "shaped") for task in TASKS],
)
def test_without_autoreset_just_the_real_rows_are_kept(tmp_path, task, way):
    stored, real = stored_and_real(tmp_path / "a.h5", steps_of(task, way))
    assert stored == real


def test_discrete_states_that_meet_by_chance(tmp_path):
    with pytest.warns(UserWarning, match="has guessed"):
        stored, real = stored_and_real(tmp_path / "a.h5", steps_of("Blackjack-v1", "same_step", 1, steps=50))
    assert stored == real


def test_only_a_guess_or_a_loss_is_warned_of(tmp_path):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for way in ("next_step", "same_step", "by_hand"):
            stored_and_real(tmp_path / "a.h5", steps_of("CartPole-v1", way))
        stored, real = stored_and_real(tmp_path / "a.h5", steps_of("CartPole-v1", "shaped"), autoreset="next_step")
        assert stored == real
    with pytest.warns(UserWarning, match="has guessed") as caught:
        stored_and_real(tmp_path / "a.h5", steps_of("CartPole-v1", "shaped"))
    assert [warning.filename for warning in caught] == [__file__]
    with pytest.warns(UserWarning, match="leave autoreset out"):
        stored_and_real(tmp_path / "a.h5", steps_of("CartPole-v1", "by_hand"), autoreset="next_step")


def disguised(steps, how):
    rng, memory = np.random.default_rng(0), np.zeros(3)
    for step, (rows, infos, real) in enumerate(steps):
        now, after = rows["observations"], rows["next_observations"]
        if how == "normalized":
            now, after = (states * (1 + 0.1 / (step + 1)) for states in (now, after))
        elif how == "noised":
            now, after = (states + rng.normal(0, 0.001, states.shape) for states in (now, after))
        elif how == "memory":
            now, after = {"state": now, "memory": memory}, {"state": after, "memory": memory + 0.3}
            memory = np.where(rows["terminals"] | rows["timeouts"] | ~real, 0, memory + 0.3)
        elif how == "one_hot":
            now, after = np.eye(500)[now], np.eye(500)[after]
        yield rows | {"observations": now, "next_observations": after, "rewards": np.full(3, -1.0)}, infos, real


@pytest.mark.sweep(2)
@pytest.mark.parametrize("way", ["next_step", "same_step", "by_hand"])
@pytest.mark.parametrize("how", ["normalized", "noised", "memory", "one_hot", "constant"])
def test_states_and_rewards_that_the_program_has_changed(tmp_path, how, way):
    steps = list(disguised(steps_of("FrozenLake-v1" if how == "one_hot" else "Pendulum-v1", way), how))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        stored, real = stored_and_real(tmp_path / "a.h5", steps)
        assert stored == real
        if way == "next_step":
            assert stored_and_real(tmp_path / "a.h5", steps, autoreset=way) == (real, real)
            assert ["has guessed" in str(warning.message) for warning in caught] == [True]


def test_states_in_fortran_order(tmp_path):
    steps = [
        (rows | {name: np.asfortranarray(rows[name]) for name in ("observations", "next_observations")}, infos, real)
        for rows, infos, real in steps_of("CartPole-v1", "next_step")
    ]
    stored, real = stored_and_real(tmp_path / "a.h5", steps)
    assert stored == real


@pytest.mark.parametrize("way", ["next_step", "same_step"])
def test_episode_statistics_of_a_vector_environment(tmp_path, way):
    if way == "same_step" and gym.__version__.startswith("1.1."):
        pytest.skip("this RecordEpisodeStatistics leaves out the first step after a reset")
    with replaycli.create(tmp_path / "a.h5", 1000) as live:
        for rows, infos, _ in steps_of("CartPole-v1", way):
            live.add_step(**rows, infos=infos, autoreset=way)
    rows = replaycli.open(live.path)[:]
    ended = rows["terminals"] | rows["timeouts"]
    lengths = np.where(ended, rows["episode_steps"] + 1, 0)
    np.testing.assert_array_equal(rows["infos/episode/r"], np.where(ended, lengths, np.nan))
    np.testing.assert_array_equal(rows["infos/episode/l"], lengths, strict=False)
    assert rows["infos/episode/l"].dtype == np.int64
    assert rows["infos/episode/l_known"].tolist() == rows["infos/_episode"].tolist() == ended.tolist()
    if way == "same_step":
        final = np.where(ended[:, None], rows["next_observations"], np.nan)
        np.testing.assert_array_equal(rows["infos/final_obs"], final)


@pytest.mark.sweep(1)
@pytest.mark.parametrize(
    "options", [{}, {"capacity": 30, "evict": "episodes"}, {"capacity": 9, "partition_capacity": 9}]
)
def test_episode_statistics_of_one_environment(tmp_path, options):
    env = gym.wrappers.RecordEpisodeStatistics(gym.make("CartPole-v1", max_episode_steps=14))
    fields = {"observations": env.observation_space, "actions": env.action_space, "costs": "float32"}
    state, _ = env.reset(seed=0)
    with replaycli.create(tmp_path / "a.h5", fields=fields, **options) as live:
        samplers = [replaycli.PrioritizedSampler(one, seed=0) for one in (live, pickle.loads(pickle.dumps(live)))]
        for step in range(45):
            after, _, terminated, truncated, info = env.step(step % 2)
            own = {"observations": state, "actions": step % 2, "next_observations": after, "costs": step % 2}
            live.add(**own, terminals=terminated, timeouts=truncated, infos=info)
            state = env.reset()[0] if terminated or truncated else after
            batches = [sampler.sample(200) for sampler in samplers]
    with replaycli.create(live.path, fields=fields, resume=True) as live:
        for rows in (*batches, live[:]):
            assert rows["timeouts"].any()
            np.testing.assert_array_equal(rows["infos/episode/r"], np.where(rows["timeouts"], 14, np.nan))
            assert rows["infos/episode/l"].tolist() == (14 * rows["timeouts"]).tolist()
            assert rows["infos/episode/l_known"].tolist() == rows["timeouts"].tolist()


def test_a_key_that_goes_and_rows_that_bring_their_flags(tmp_path):
    with replaycli.create(tmp_path / "a.h5", 9) as live, replaycli.create(tmp_path / "b.h5", 9) as other:
        live.add(**row(0), lives=np.int8(0), infos={"won": False})
        assert "lives_known" not in live.fields
        live.add(**row(1), infos={"won": None})
        live.add(**row(2), lives=3, infos={"won": True})
        put(other, [7]).extend(**live[:])
        rows = other[:]
    assert (rows["lives"].dtype, rows["lives"].tolist(), rows["infos/won"].tolist()) == (
        "i1",
        [0, 0, 0, 3],
        [0, 0, 0, 1],
    )
    assert rows["lives_known"].tolist() == rows["infos/won_known"].tolist() == [False, True, False, True]
    assert rows.keys() == live.fields.keys()


@pytest.mark.sweep(4)
@pytest.mark.parametrize(
    "change",
    [
        {"timeout": True},
        {"truncated": True},
        {"priority": 2.0},
        {"costs": 1.0},
        {"weights": 1.0},
        {"infos": {"name": b"bytes"}},
        {"infos": {"x": 1.0}, "actions": 0.5},
        {"infos": {"x": 1, "x_known": 0.5}},
    ],
    ids=str,
)
def test_a_refused_row_gains_no_field(tmp_path, change):
    with replaycli.create(tmp_path / "a.h5", 9) as live:
        fields = put(live, [0]).fields
        with pytest.raises(replaycli.UsageError):
            live.add(**row(1) | change)
        with pytest.raises(replaycli.UsageError, match="lacks rewards"):
            live.add(**{name.replace("rewards", "gain"): value for name, value in row(1).items()})
        assert (live.fields, numbers_in(live)) == (fields, [0])


def test_keys_that_keep_coming_meet_a_limit(tmp_path):
    with replaycli.create(tmp_path / "a.h5", 9) as live:
        with replaycli.limits(sparse_keys=2), pytest.raises(replaycli.UsageError, match="sparse_keys"):
            for number in range(9):
                live.add(**row(number), infos={f"key{number}": 0.5})
        with replaycli.limits(sparse_keys=3):
            live.add(**row(3), infos={"key3": 0.5})
        assert numbers_in(live) == [0, 1, 2, 3]


def test_masked_keys_that_every_step_brings_are_stored_as_given(tmp_path):
    with replaycli.create(tmp_path / "a.h5", 99) as live:
        for step, (rows, _, _) in enumerate(steps_of("CartPole-v1", "next_step", steps=2)):
            mask = np.array([True, False, True])
            infos = {"gain": mask * 0.5, "_gain": mask, "lives": mask * 3, "_lives": mask}
            live.add_step(**rows, infos=infos, **({"own": np.full(3, 2.0), "_own": mask} if step else {}))
        rows = live.by_serial([3, 4, 5])
    assert [rows[name].tolist() for name in ("infos/gain", "infos/lives", "own")] == [[0.5, 0, 0.5], [3, 0, 3], [2] * 3]
    assert "infos/lives_known" not in rows


@pytest.mark.parametrize("order", [1, -1])
def test_a_next_value_comes_with_its_twin_always_or_never(tmp_path, order):
    first, second = [{"memory": 1.0, "next_memory": 2.0}, {"memory": 2.0}][::order]
    with replaycli.create(tmp_path / "a.h5", 9) as live:
        live.add(**row(0), **first)
        with pytest.raises(replaycli.UsageError, match=r"(lacks|has) next_memory"):
            live.add(**row(1), **second)
        assert numbers_in(put(live, [2])) == [0, 2]
