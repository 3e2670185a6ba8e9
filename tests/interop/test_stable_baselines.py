"""Stable-Baselines3 trains on our rows, and the buffers that it saves convert exactly."""

import pickle

import numpy as np
import pytest

import replaycli
from tests.faults import clean
from tests.support import write_rows

sb3 = pytest.importorskip("stable_baselines3")
gymnasium = pytest.importorskip("gymnasium")
torch = pytest.importorskip("torch")

NAMES = ("observations", "actions", "rewards", "next_observations", "terminals", "timeouts")


class Spaces(gymnasium.Env):
    """Offline training needs no more of an environment."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (4,))
    action_space = gymnasium.spaces.Box(-1, 1, (2,))


class Recorder(gymnasium.Wrapper):
    """Keeps its own account of every step."""

    def __init__(self, environment):
        super().__init__(environment)
        self.steps = []

    def reset(self, **options):
        self.state, info = super().reset(**options)
        return self.state, info

    def step(self, action):
        after, reward, terminated, truncated, info = super().step(action)
        self.steps.append((self.state, action, reward, after, terminated, truncated and not terminated))
        self.state = after
        return after, reward, terminated, truncated, info


def test_sac_trains_on_an_export(tmp_path):
    rows = clean()
    path = write_rows(tmp_path / "data.h5", rows)
    exported = replaycli.export(path, to="pickle", map="obs,next_obs,action,reward,is_last,timeout")
    model = sb3.SAC("MlpPolicy", Spaces(), buffer_size=1000, policy_kwargs={"net_arch": [16]}, seed=0, device="cpu")
    model.set_logger(sb3.common.logger.Logger(None, []))
    for *row, timeout in pickle.loads(exported.path.read_bytes()):
        model.replay_buffer.add(*map(np.asarray, row), [{"TimeLimit.truncated": timeout}])

    seen = model.replay_buffer._get_samples(np.arange(len(rows["rewards"])))
    np.testing.assert_array_equal(seen.next_observations, rows["next_observations"])
    np.testing.assert_array_equal(seen.dones[:, 0], rows["terminals"])
    before = torch.nn.utils.parameters_to_vector(model.critic.parameters()).detach()
    model.train(gradient_steps=5, batch_size=32)
    after = torch.nn.utils.parameters_to_vector(model.critic.parameters()).detach()
    assert after.isfinite().all()
    assert not torch.equal(before, after)


@pytest.mark.parametrize(("environments", "capacity"), [(1, 1000), (1, 170), (3, 1000), (3, 210)])
def test_a_saved_buffer_converts_exactly(tmp_path, environments, capacity):
    recorders = [Recorder(gymnasium.make("CartPole-v1", max_episode_steps=20)) for _ in range(environments)]
    vector = sb3.common.vec_env.DummyVecEnv([lambda recorder=recorder: recorder for recorder in recorders])
    model = sb3.DQN("MlpPolicy", vector, buffer_size=capacity, learning_starts=250, seed=0, device="cpu")
    model.learn(300).save_replay_buffer(tmp_path / "buffer.pkl")

    steps = [step for recorder in recorders for step in recorder.steps[-(capacity // environments) :]]
    with replaycli.open(replaycli.convert(tmp_path / "buffer.pkl").written.path) as buffer:
        rows = buffer[:]
    for name, column in zip(NAMES, zip(*steps, strict=True), strict=True):
        np.testing.assert_array_equal(rows[name].reshape(np.shape(column)), column, err_msg=name)
    assert replaycli.validate(tmp_path / "buffer.pkl")["findings"] == []
