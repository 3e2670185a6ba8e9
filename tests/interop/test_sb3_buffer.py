"""`replaycli.sb3.ReplayBuffer`, beside Stable-Baselines3's own buffers and under its algorithms."""

import pickle
import subprocess
import sys

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import DQN, SAC, TD3
from stable_baselines3.common import buffers
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

import replaycli
from replaycli.sb3 import ReplayBuffer
from tests.support import ROOT
from tests.test_docs import run_examples

VECTOR, IMAGE = spaces.Box(-9, 9, (3,)), spaces.Box(0, 255, (36, 36, 3), np.uint8)
CHOICE, FORCE = spaces.Discrete(3), spaces.Box(np.float32([0, -3]), np.float32([10, 1]))
MIXED = spaces.Dict(room=spaces.Discrete(5), view=IMAGE, speed=spaces.Box(-1, 1, (2,), np.float64))
needs_n_steps = pytest.mark.skipif(not hasattr(buffers, "NStepReplayBuffer"), reason="needs Stable-Baselines3 2.7")


class Noise(gymnasium.Env):
    """Random states, with terminals and time limits. Each reward is distinct, and so names its transition."""

    def __init__(self, states, actions):
        self.observation_space, self.action_space = pickle.loads(pickle.dumps((states, actions)))
        self.taken = []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        self.steps = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.steps += 1
        self.taken.append(action)
        reward, chance = self.np_random.normal(), self.np_random.random()
        return self.observation_space.sample(), reward, chance < 0.1, self.steps == 7, {}


class Target(gymnasium.Env):
    """The first state shows a sign. Only the second step pays, for the first action, so values must be backed up."""

    observation_space = spaces.Box(-1, 1, (2,))

    def __init__(self, actions):
        self.action_space = actions

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sign, self.score = self.np_random.integers(2), None
        return np.float32([self.sign * 2 - 1, 0]), {}

    def step(self, action):
        if self.score is not None:
            return np.float32([0, 0]), self.score, True, False, {}
        is_choice = isinstance(self.action_space, spaces.Discrete)
        self.score = float(action == self.sign) if is_choice else 1 - abs(action[0] - (2 + 6 * self.sign)) / 10
        return np.float32([0, self.score]), 0.0, False, False, {}


def noise(states=VECTOR, actions=FORCE, count=1):
    return make_vec_env(lambda: Noise(states, actions), count, seed=0)


def model_of(env, kind=None, *, own=False, settings=None, **options):
    """By default it only explores, so that it takes the same steps with any buffer."""
    kind = kind or (DQN if isinstance(env.action_space, spaces.Discrete) else SAC)
    policy = "MultiInputPolicy" if isinstance(env.observation_space, spaces.Dict) else "MlpPolicy"
    usual = {"buffer_size": 200, "learning_starts": 10_000, "train_freq": 1, "policy_kwargs": {"net_arch": [16]}}
    chosen = {"replay_buffer_class": None if own else ReplayBuffer, "replay_buffer_kwargs": options}
    return kind(policy, env, seed=0, device="cpu", **chosen, **usual | (settings or {}))


def transitions(buffer, env=None):
    """Every transition that batches hold, once, in order of reward. Missing one of 200 has a chance below 1e-6."""
    batch, flat = buffer.sample(4000, env), {}
    rows = np.unique(batch.rewards.numpy(), return_index=True)[1]
    for name, value in batch._asdict().items():
        parts = value if isinstance(value, dict) else {} if value is None else {"": value}
        flat |= {f"{name}/{key}": part[rows] for key, part in parts.items()}
    return flat


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-5)


def assert_unbroken(rows):
    inside = np.diff(rows["episode_ids"]) == 0
    assert inside.any()
    assert (rows["next_observations"][:-1] == rows["observations"][1:])[inside].all()


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def record(path, states=VECTOR, actions=FORCE, rows=50, card=None):
    """A dataset from a plain loop, whose last episode has no end."""
    env = Noise(states, actions)
    env.action_space.seed(5)
    state, _ = env.reset(seed=5)
    with replaycli.create(path, card=card) as live:
        for row in range(rows):
            after, reward, *flags, _ = env.step(action := env.action_space.sample())
            flags = [flag and row < rows - 1 for flag in flags]
            live.add(state, action, reward, after, *flags, costs=0)
            state = env.reset()[0] if any(flags) else after
    return replaycli.open(path)


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize(
    ("states", "actions"),
    [
        (VECTOR, FORCE),
        (VECTOR, spaces.Box(-1, 1, (2, 2), np.float64)),
        (spaces.Discrete(9), CHOICE),
        (spaces.MultiDiscrete([3, 4]), CHOICE),
        (IMAGE, CHOICE),
        (MIXED, FORCE),
    ],
    ids=["vector", "matrix of actions", "discrete", "multi-discrete", "image", "dict"],
)
def test_batches_hold_what_its_own_do_after_eviction(states, actions, count):
    models = [model_of(noise(states, actions, count), own=own, settings={"buffer_size": 40}) for own in (False, True)]
    ours, theirs = (model.learn(60).replay_buffer for model in models)
    assert (ours.size(), ours.full, ours.buffer_size) == (theirs.size(), True, theirs.buffer_size)
    assert_same(transitions(ours), transitions(theirs))


@pytest.mark.parametrize("handled", [True, False])
def test_the_file_tells_timeouts_apart_however_they_are_learnt_from(handled):
    ours, theirs = (
        model_of(noise(count=2), own=own, handle_timeout_termination=handled).learn(100).replay_buffer
        for own in (False, True)
    )
    assert_same(transitions(ours), transitions(theirs))
    rows = ours.live[:]
    assert rows["terminals"].any() and rows["timeouts"].any()
    assert (rows["timeouts"] == (rows["episode_steps"] == 6) & ~rows["terminals"]).all()


@pytest.mark.parametrize("normalized", [False, True])
@pytest.mark.parametrize("n_steps", [1, pytest.param(3, marks=needs_n_steps)])
def test_n_steps_and_vec_normalize(n_steps, normalized):
    found = []
    for own in (False, True):
        env = VecNormalize(noise(count=2), clip_reward=1.0) if normalized else noise(count=2)
        steps = {"n_steps": n_steps, "gamma": 0.9} if n_steps > 1 else {}
        model = model_of(env, own=own, settings={"buffer_size": 80} | (steps if own else {}), **({} if own else steps))
        batch = model.learn(120).replay_buffer.sample(4000, env if normalized else None)
        rows = np.unique(batch.observations.numpy(), axis=0, return_index=True)[1]
        found.append([None if value is None else value[rows] for value in batch])
    assert len(rows) == 80
    assert_same(*found)


@pytest.mark.parametrize("count", [1, 2])
def test_the_file_has_the_environment_s_own_actions(count):
    env = noise(count=count)
    model_of(VecNormalize(env), TD3, path="run.h5", settings={"learning_starts": 30}).learn(
        40
    ).replay_buffer.live.close()
    with replaycli.open("run.h5") as file:
        assert np.array_equal(file[:]["actions"], np.concatenate(env.get_attr("taken")))
        assert file.card["action_space"]["high"] == [10, 1]
    assert replaycli.validate("run.h5")["errors"] == 0


@pytest.mark.parametrize("path", [None, "run.h5"])
@pytest.mark.parametrize("count", [1, 2])
def test_a_reset_by_learn_cuts_the_episode(count, path):
    model = model_of(noise(count=count), path=path)
    for _ in range(8):
        model.learn(4 * count)
    model.learn(20 * count, reset_num_timesteps=False)
    rows = model.replay_buffer.live[:]
    assert len(rows["rewards"]) == 52 * count
    assert_unbroken(rows)
    unended = ~(rows["terminals"] | rows["timeouts"])[:-1]
    chained = (rows["next_observations"][:-1] == rows["observations"][1:]).all(1)
    assert (np.diff(rows["episode_ids"])[unended & chained] == 0).all()
    assert (rows["episode_steps"][rows["timeouts"]] == 6).all()


@needs_n_steps
@pytest.mark.parametrize("count", [1, 2])
def test_no_n_step_return_crosses_a_reset(count):
    model = model_of(noise(count=count), n_steps=3, gamma=0.5)
    for _ in range(10):
        batch = model.learn(count).replay_buffer.sample(50)
    assert (batch.discounts == 0.5).all()


def test_environments_keep_their_numbers_through_resets():
    live = model_of(noise(count=2)).learn(2).learn(2).learn(2).replay_buffer.live
    assert (live[:]["episode_ids"] // 10**12).tolist() == [1, 1, 1, 2, 2, 2]
    assert not live[:]["episode_steps"].any()


def test_reset_empties_it():
    model = model_of(noise(count=2)).learn(20)
    model.replay_buffer.sample(4)
    model.replay_buffer.reset()
    assert (model.replay_buffer.size(), model.replay_buffer.pos, model.replay_buffer.full) == (0, 0, False)
    assert len(transitions(model.learn(6, reset_num_timesteps=False).replay_buffer)["rewards/"]) == 6


@pytest.mark.parametrize(("states", "count"), [(VECTOR, 1), (MIXED, 3)], ids=["vector", "dict"])
def test_a_saved_buffer_outlives_its_file(tmp_path, states, count):
    model = model_of(noise(states, count=count), path="run.h5", store_once=True).learn(60)
    model.save_replay_buffer("buffer.pkl")
    saved = transitions(model.replay_buffer)
    model.learn(30).replay_buffer.live.close()
    (tmp_path / "run.h5").unlink()
    with pytest.warns(UserWarning, match="in memory"):
        model.load_replay_buffer("buffer.pkl")
    assert_same(transitions(model.replay_buffer), saved)
    assert len(model.learn(30).replay_buffer.live) == 90
    assert not (tmp_path / "run.h5").exists()


@pytest.mark.parametrize("steps", [0, 200])
def test_a_loaded_buffer_evicts_its_oldest_episodes_first(steps):
    model = model_of(noise(count=2)).learn(steps)
    newest = model.replay_buffer.live.by_serial(np.arange(steps * 3 // 4, steps))["rewards"] if steps else []
    model.replay_buffer = pickle.loads(pickle.dumps(model.replay_buffer))
    rows = model.learn(100).replay_buffer.live[:]
    assert len(rows["rewards"]) == max(steps, 100)
    assert np.isin(newest, rows["rewards"]).all()
    assert_unbroken(rows)


def test_a_loaded_model_leaves_the_file_alone_unless_it_resumes(tmp_path):
    record("data.h5")
    model = model_of(noise(), path="run.h5", dataset="data.h5").learn(20)
    model.save("model")
    # The first model still writes to the file.
    assert FORCE.contains(SAC.load("model").predict(VECTOR.sample())[0])
    model.replay_buffer.live.close()
    before = (tmp_path / "run.h5").read_bytes()
    with pytest.raises(replaycli.OutputError, match="resume=True"):
        SAC.load("model", noise()).learn(5)
    assert (tmp_path / "run.h5").read_bytes() == before
    options = model.replay_buffer_kwargs | {"resume": True}
    rows = SAC.load("model", noise(), replay_buffer_kwargs=options).learn(5).replay_buffer.live[:]
    assert len(rows["rewards"]) == 75
    assert_unbroken(rows)


def test_resuming_another_environment_s_file_is_refused():
    model_of(noise(), path="run.h5").learn(20).replay_buffer.live.close()
    with pytest.raises(replaycli.UsageError, match="wrap the environment"):
        model_of(noise(actions=spaces.Box(-20, 20, (2,))), path="run.h5", resume=True).learn(5)


@pytest.mark.parametrize("count", [1, 2])
def test_a_dataset_is_scaled_for_batches_and_never_changed(tmp_path, count):
    rows, before = record("data.h5")[:], (tmp_path / "data.h5").read_bytes()
    model = model_of(noise(count=count), dataset="data.h5")
    found, order = transitions(model.replay_buffer), rows["rewards"].argsort()
    assert np.allclose(found["actions/"], model.policy.scale_action(rows["actions"][order]), atol=1e-6)
    assert np.array_equal(found["dones/"][:, 0], rows["terminals"][order])
    after = model.learn(20).replay_buffer.live[:]
    assert np.array_equal(after["actions"][:50], rows["actions"])
    assert len(after["actions"]) == 70
    assert_unbroken(after)
    assert (tmp_path / "data.h5").read_bytes() == before


def test_a_dataset_s_images_get_their_channels_first():
    dataset = record("data.h5", MIXED, CHOICE, 10)
    rows, found = dataset[:], transitions(model_of(noise(MIXED, CHOICE), dataset=dataset).replay_buffer)
    for name in ("observations/view", "next_observations/view"):
        assert np.array_equal(found[name], rows[name][rows["rewards"].argsort()].transpose(0, 3, 1, 2))
    assert len(dataset[:]["rewards"]) == 10


def test_an_unknown_next_observation_is_not_learnt_from():
    rows = record("data.h5")[:]
    known = np.arange(50) % 5 > 0
    with replaycli.create("gaps.h5") as live:
        live.extend(**rows, next_known=known)
    buffer = model_of(noise(), dataset="gaps.h5").learn(10).replay_buffer
    assert len(transitions(buffer)["rewards/"]) == (known | rows["terminals"]).sum() + 10


def test_actions_that_stable_baselines_scaled_are_not_taken_for_the_environment_s():
    env = noise(actions=spaces.Box(-2, 2, (1,)))
    own = model_of(env, own=True).learn(50)
    own.save_replay_buffer("own.pkl")
    replaycli.convert("own.pkl", "scaled.h5")
    replaycli.convert("own.pkl", "unscaled.h5", unscale_actions=True)
    assert_same(transitions(model_of(env, dataset="unscaled.h5").replay_buffer), transitions(own.replay_buffer))
    replaycli.merge(["unscaled.h5", "scaled.h5"], "both.h5")
    for dataset in ("scaled.h5", "both.h5", ["unscaled.h5", "scaled.h5"]):
        with pytest.raises(replaycli.UsageError, match="--unscale-actions"):
            model_of(env, dataset=dataset).learn(1)
    replaycli.set("scaled.h5", "stated.h5", meta={"action_space": "Box(-2, 2, (1,))"})
    assert model_of(env, dataset="stated.h5").replay_buffer.size() == 50


@pytest.mark.parametrize(
    ("recorded", "message"),
    [
        ({"states": spaces.Box(-1, 1, (4,))}, "does not fit the environment's observations"),
        ({"actions": spaces.Box(-1, 1, (2,))}, "actions holds -0"),
        ({"card": {"action_space": spaces.Box(-10, 10, (2,))}}, "wrap the environment"),
        ({"rows": 201}, "would lose some"),
        ({}, "is normalized"),
    ],
)
def test_a_dataset_that_does_not_fit_is_refused(tmp_path, recorded, message):
    record("data.h5", **recorded).close()
    if not recorded:
        replaycli.normalize("data.h5", "normalized.h5")
    with pytest.raises(replaycli.UsageError, match=message):
        model_of(noise(), dataset="data.h5" if recorded else "normalized.h5", path="run.h5").learn(1)
    assert not (tmp_path / "run.h5").exists()


def test_a_dataset_that_fails_halfway_leaves_no_file(tmp_path):
    rows = record("data.h5")[:]
    with replaycli.create("huge.h5") as live:
        live.extend(**rows | {"rewards": np.full(50, 1e300)})
    with pytest.raises(replaycli.UsageError, match="can't hold"):
        model_of(noise(), dataset="huge.h5", path="run.h5").learn(1)
    assert not (tmp_path / "run.h5").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimize_memory_usage": True}, "store_once"),
        ({"resume": True}, "path"),
        ({"n_steps": 0}, "n_steps"),
        pytest.param({"n_steps": 3}, "gamma", marks=needs_n_steps),
        ({"store_once": "no"}, "True or False"),
        ({"file": "run.h5"}, "it takes"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(replaycli.UsageError, match=message):
        ReplayBuffer(10, VECTOR, FORCE, **options)


def test_stacked_frames_are_stored_once(tmp_path):
    found, frame = [], spaces.Box(0, 255, (36, 36, 1), np.uint8)
    for once in (False, True):
        model = model_of(VecFrameStack(noise(frame, CHOICE, 2), 4), path=f"{once}.h5", store_once=once).learn(100)
        found.append(transitions(model.replay_buffer))
        model.replay_buffer.live.close()
    assert_same(*found)
    assert (tmp_path / "True.h5").stat().st_size < (tmp_path / "False.h5").stat().st_size / 4


@pytest.mark.parametrize(
    ("kind", "states", "actions"), [(DQN, spaces.Discrete(4), CHOICE), (DQN, MIXED, CHOICE), (TD3, MIXED, FORCE)]
)
def test_networks_train_on_its_batches(kind, states, actions):
    model = model_of(noise(states, actions, 2), kind, settings={"learning_starts": 10, "batch_size": 4})
    before = model.policy.parameters_to_vector()
    after = model.learn(20).policy.parameters_to_vector()
    assert np.isfinite(after).all() and (before != after).any()


@pytest.mark.parametrize("kind", [DQN, SAC, TD3])
def test_an_agent_learns(kind):
    """Random actions earn 0.5 or 0.66, and no constant one earns over 0.7."""
    env = make_vec_env(lambda: Target(spaces.Discrete(2) if kind is DQN else spaces.Box(0, 10, (1,))), seed=0)
    settings = {"learning_starts": 300, "learning_rate": 0.005, "buffer_size": 1000, "batch_size": 64, "tau": 0.1}
    settings |= {DQN: {"target_update_interval": 1}, SAC: {"ent_coef": 0.01}, TD3: {}}[kind]
    model = model_of(env, kind, settings=settings | {"policy_kwargs": {"net_arch": [32, 32]}}).learn(700)
    assert evaluate_policy(model, env, 20)[0] > 0.9


def test_the_manual_s_examples_run():
    assert run_examples(ROOT / "docs" / "frameworks.md")["model"].replay_buffer.size() == 130


def test_without_the_library_the_error_names_the_extra():
    code = "import sys; sys.modules['stable_baselines3'] = None; import replaycli; import replaycli.sb3"
    assert "replaycli[sb3]" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
