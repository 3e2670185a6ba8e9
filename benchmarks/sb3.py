"""Stable-Baselines3 training through our buffer and through its own, in processor time."""

import time

import numpy as np
import torch
from stable_baselines3 import DQN, SAC
from stable_baselines3.common.env_util import make_vec_env

from benchmarks.harness.tables import OURS, ratio_table, versions
from replaycli.sb3 import ReplayBuffer

THEIRS, ON_DISK = "Stable-Baselines3's own", f"{OURS}, in a file"
ROWS, ROUNDS = 5_000, 25
# The algorithm, the environment, how many of it, the steps of a turn, and n.
CASES = {
    "DQN on CartPole": (DQN, "CartPole-v1", 1, 128, 1),
    "DQN on 8 CartPoles": (DQN, "CartPole-v1", 8, 512, 1),
    "DQN on CartPole, 3-step returns": (DQN, "CartPole-v1", 1, 128, 3),
    "SAC on Pendulum": (SAC, "Pendulum-v1", 1, 6, 1),
}


def run(folder):
    torch.set_num_threads(1)
    for name, (kind, env_id, count, steps, n) in CASES.items():
        returns = {"n_steps": n, "gamma": 0.99} if n > 1 else {}
        ours = {"replay_buffer_class": ReplayBuffer}
        contenders = {
            OURS: ours | {"replay_buffer_kwargs": returns},
            ON_DISK: ours | {"replay_buffer_kwargs": returns | {"path": folder / f"{name}.h5"}},
            THEIRS: returns,
        }
        models = {who: filled(kind, make_vec_env(env_id, count, seed=0), own) for who, own in contenders.items()}
        yield ratio_table(f"{name}, a step", "µs", step_times(models, steps), targets={THEIRS: 1})
    yield versions("stable-baselines3", "torch")


def filled(kind, env, options):
    return kind("MlpPolicy", env, buffer_size=ROWS, learning_starts=ROWS, seed=0, device="cpu", **options).learn(ROWS)


def step_times(models, steps):
    """Each model's median seconds for a step of one environment, over interleaved turns."""
    turns = {name: [] for name in models}
    for _ in range(ROUNDS):
        for name, model in models.items():
            start = time.process_time()
            model.learn(steps, reset_num_timesteps=False)
            turns[name].append((time.process_time() - start) / steps)
    return {name: np.median(seconds) for name, seconds in turns.items()}
