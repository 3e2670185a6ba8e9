"""What needs gymnasium: the example that learns, and real parallel environments."""

import runpy

import numpy as np
import pytest

import replaycli
from tests.support import ROOT

gymnasium = pytest.importorskip("gymnasium")


@pytest.mark.campaign
def test_the_agent_learns(tmp_path, capsys):
    runpy.run_path(str(ROOT / "examples" / "cartpole.py"))["main"](tmp_path / "run.h5")
    before, after = (float(line.split()[-1]) for line in capsys.readouterr().out.splitlines())
    assert before < 30
    assert after > 150


def example(name):
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))["main"]


@pytest.mark.campaign
def test_hindsight_learns_more_than_plain_replay():
    assert example("hindsight")(ratio=0.8) > 0.6
    assert example("hindsight")(ratio=0) < 0.4


@pytest.mark.campaign
def test_the_mix_learns_a_route_that_the_offline_rows_lack(tmp_path):
    assert example("offline_to_online")(tmp_path / "offline.h5") == [11, 4]


@pytest.mark.campaign
def test_a_policy_learns_action_chunks():
    pytest.importorskip("torch")
    first, *_, last = example("action_chunks")(ROOT / "sample_data" / "buffer.h5")
    assert last < 0.9 * first


def test_a_vector_environment(tmp_path):
    envs = gymnasium.make_vec("CartPole-v1", 3, "sync", max_episode_steps=15)
    envs.action_space.seed(0)
    states, _ = envs.reset(seed=0)
    fields = {"observations": envs.single_observation_space, "actions": envs.single_action_space, "rewards": float}
    with replaycli.create(tmp_path / "run.h5", 200, fields=fields) as live:
        for _ in range(100):
            actions = envs.action_space.sample()
            after, rewards, terminated, truncated, _ = envs.step(actions)
            row = {"observations": states, "actions": actions, "rewards": rewards, "next_observations": after}
            live.add_step(**row, terminals=terminated, timeouts=truncated, autoreset=envs.metadata["autoreset_mode"])
            states = after
    rows = replaycli.open(live.path)[:]
    # The step that only resets has a reward of 0.
    assert rows["rewards"].tolist() == [1] * 200
    same = np.diff(rows["episode_ids"]) == 0
    assert (rows["next_observations"][:-1][same] == rows["observations"][1:][same]).all()
    assert (rows["episode_steps"][rows["timeouts"]] == 14).all()
