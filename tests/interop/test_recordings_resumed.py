"""A recording that is carried on with, by another Recorder or by Stable-Baselines3."""

import gymnasium
import pytest
import torch
from stable_baselines3 import SAC

import replaycli
from replaycli.gym import Recorder
from replaycli.sb3 import ReplayBuffer


@pytest.fixture
def path(tmp_path):
    with Recorder(gymnasium.make("Pendulum-v1", g=9.0), tmp_path / "a.h5") as env:
        env.reset(seed=0)
        for _ in range(5):
            env.step(env.action_space.sample())
    return tmp_path / "a.h5"


def test_an_environment_with_other_arguments_does_not_take_over_the_card(path):
    with pytest.raises(replaycli.UsageError, match="another env_spec"):
        Recorder(gymnasium.make("Pendulum-v1", g=2.0), path, resume=True)
    Recorder(gymnasium.make("Pendulum-v1", g=9.0), path, resume=True).close()
    assert replaycli.open(path).card["env_spec"]["kwargs"] == {"g": 9.0}


def test_training_carries_on_in_a_recording(path):
    options = {"replay_buffer_class": ReplayBuffer, "replay_buffer_kwargs": {"path": path, "resume": True}}
    buffer = SAC("MlpPolicy", "Pendulum-v1", buffer_size=99, **options).learn(3).replay_buffer
    assert len(buffer.live) == 8
    assert buffer.sample(4).rewards.dtype == torch.float32
