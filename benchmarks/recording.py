"""What the Recorder adds to a step of a gymnasium environment."""

from functools import partial

import ale_py
import gymnasium

from benchmarks.harness.clocks import time_calls
from replaycli.gym import Recorder

gymnasium.register_envs(ale_py)

ENVIRONMENTS = {
    "CartPole": partial(gymnasium.make, "CartPole-v1"),
    "CartPole with episode statistics": lambda: gymnasium.wrappers.RecordEpisodeStatistics(
        gymnasium.make("CartPole-v1")
    ),
    "16 CartPoles, sync": partial(gymnasium.make_vec, "CartPole-v1", 16, "sync"),
    "Pong, 100 kB frames and 3 infos": partial(gymnasium.make, "ALE/Pong-v5"),
}


def stepper(env):
    env.reset(seed=0)
    action, is_single = env.action_space.sample(), isinstance(env, gymnasium.Env)

    def step():
        _, _, terminated, truncated, _ = env.step(action)
        if is_single and (terminated or truncated):
            env.reset()

    return step


def run(folder):
    lines = ["| environment | a step (µs) | recorded (µs) |", "|---|---:|---:|"]
    for name, make in ENVIRONMENTS.items():
        with Recorder(make(), folder / "run.h5", force=True) as recorder:
            seconds = time_calls({"plain": stepper(make()), "recorded": stepper(recorder)})
        lines.append(f"| {name} | {seconds['plain'] * 1e6:.0f} | {seconds['recorded'] * 1e6:.0f} |")
    yield "\n".join(lines)
