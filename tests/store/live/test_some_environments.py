"""`add_step(env_ids, ...)`, against a plain loop over environments that step at their own pace."""

import numpy as np
import pytest

import replaycli


def columns(rows):
    return {name: np.array([one[name] for one in rows]) for name in rows[0]}


def play(live, resets, **mode):
    """Gives the real rows. A state is (environment, episode, step), and an action is its row's place among them."""
    rng, real = np.random.default_rng(0), []
    states, over = np.array([[env, 1, 0] for env in range(5)], float), np.zeros(5, bool)
    for turn in range(150):
        # The environments with higher numbers join later.
        count, rows = min(2 + turn // 10, 5), []
        chosen = rng.permutation(count)[: rng.integers(1, count + 1)]
        for env in chosen:
            now, start = states[env].copy(), [env, states[env, 1] + 1, 0]
            after = np.array(start) if over[env] else now + np.array([0, 0, 1])
            done = not over[env] and after[2] == 3 + env
            reward = float(not over[env])
            rows.append({"observations": now, "actions": len(real), "rewards": reward, "next_observations": after})
            rows[-1]["terminals"] = done
            real += [] if over[env] else rows[-1:]
            states[env], over[env] = start if done and not resets else after, done and resets
        live.add_step(chosen, **columns(rows), **mode)
    return columns(real)


@pytest.mark.sweep(4)
@pytest.mark.filterwarnings("ignore:add_step can't be sure")
@pytest.mark.parametrize(
    ("resets", "mode"),
    [(True, {"autoreset": "next_step"}), (False, {"autoreset": "same_step"}), (True, {}), (False, {})],
)
@pytest.mark.parametrize("options", [{}, {"capacity": 60}, {"capacity": 60, "evict": "episodes"}])
def test_each_environment_keeps_its_episodes(tmp_path, resets, mode, options):
    live = replaycli.create(tmp_path / "run.h5", **options)
    sampler = replaycli.UniformSampler(live, window=replaycli.Steps(3), seed=0)
    real, rows = play(live, resets, **mode), live[:]
    assert rows["actions"].tolist() == live.serials.tolist()
    assert live.serials.max() == len(real["actions"]) - 1
    np.testing.assert_array_equal(rows["observations"], real["observations"][live.serials])
    envs, episodes, steps = rows["observations"].T
    np.testing.assert_array_equal(rows["episode_steps"], steps)
    np.testing.assert_array_equal(rows["episode_ids"], (envs + 1) * 10**12 + episodes - 1)
    held = set(map(tuple, rows["observations"]))
    assert sampler.num_windows == sum((env, episode, step + 2) in held for env, episode, step in held)
    assert (np.diff(sampler.sample(64)["observations"], axis=1) == [0, 0, 1]).all()
    live.close()
    np.testing.assert_array_equal(replaycli.open(live.path)[:]["observations"], rows["observations"])


def step(count):
    states = np.zeros((count, 2))
    return {"observations": states, "actions": states, "next_observations": states, "terminals": np.zeros(count, bool)}


@pytest.mark.parametrize("ids", [[0, 0], [0, -1], [0], [0, 1 << 40], [0.0, 1.0], [True, False], [[0, 1]], ["a", "b"]])
def test_bad_ids_are_refused(ids):
    live = replaycli.create(None)
    with pytest.raises(replaycli.UsageError, match="env_ids"):
        live.add_step(ids, **step(2))
    assert not live.fields


def test_steps_of_all_and_of_some_mix_and_env_ids_can_name_a_field():
    live = replaycli.create(None)
    live.add_step([1], **step(1), env_ids=[7])
    live.add_step([], **step(0), env_ids=np.zeros(0, int))
    with pytest.warns(UserWarning, match="by position"):
        live.add_step(**step(3), env_ids=[4, 5, 6])
    assert live[:]["env_ids"].tolist() == [4, 7, 5, 6]
    assert live[:]["episode_steps"].tolist() == [0, 0, 1, 0]
    with pytest.raises(replaycli.UsageError, match="says which have stepped"):
        live.add_step(**step(2))
