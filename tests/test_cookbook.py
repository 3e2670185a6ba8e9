"""Runs the cookbook's recipes that look along an episode, as the page has them, and compares each with a plain loop."""

import functools
import math
import operator
import shlex
import statistics
from itertools import accumulate

import numpy as np
import pytest

import replaycli
from tests.support import ROOT, run
from tests.test_docs import examples_in

SAMPLE = "sample_data/buffer.h5"


def commands_by_output():
    """The words of each of the page's plain commands, by the file that it writes."""
    shell = "".join(code for language, code in examples_in(ROOT / "docs" / "cookbook.md") if language == "sh")
    commands = [shlex.split(line) for line in shell.replace("\\\n", "").splitlines() if line.startswith("replaycli ")]
    return {words[words.index("-o") + 1]: words[1:] for words in commands if "-o" in words}


@pytest.fixture(scope="module")
def episodes_of(tmp_path_factory):
    """Gives the episodes of a file that the page names, after running the commands that lead to it."""
    folder, commands = tmp_path_factory.mktemp("cookbook"), commands_by_output()

    @functools.cache
    def made(name):
        if name == SAMPLE:
            return ROOT / SAMPLE
        command, source, *options = commands[name]
        result = run(command, made(source), *(folder / name if word == name else word for word in options), "--strict")
        assert result.exit_code == 0, result.stderr
        return folder / name

    @functools.cache
    def episodes(name):
        with replaycli.open(made(name)) as buffer:
            rows = buffer[:]
        ids = rows["episode_ids"]
        return [{field: values[ids == one] for field, values in rows.items()} for one in np.unique(ids)]

    return episodes


def assert_field(episodes, name, expected, tolerance=1e-12):
    """`expected` has the values of each episode."""
    found = [episode[name] for episode in episodes]
    assert list(map(len, found)) == list(map(len, expected))
    np.testing.assert_allclose(np.concatenate(found), np.concatenate(expected), rtol=tolerance, atol=tolerance)


def sums_to_go(values):
    return list(accumulate(values[::-1]))[::-1]


def test_returns_and_costs_to_go(episodes_of):
    given, found = episodes_of(SAMPLE), episodes_of("to-go.h5")
    assert_field(found, "returns_to_go", [sums_to_go(episode["rewards"] / 1000) for episode in given])
    assert_field(found, "costs_to_go", [sums_to_go(episode["costs"]) for episode in given])


def test_rewards_scaled_by_the_range_of_returns(episodes_of):
    rewards = [episode["rewards"] for episode in episodes_of(SAMPLE)]
    spread = max(map(sum, rewards)) - min(map(sum, rewards))
    assert_field(episodes_of("iql.h5"), "rewards", [own / spread * 1000 for own in rewards])


def test_delayed_rewards(episodes_of):
    rewards = [episode["rewards"] for episode in episodes_of(SAMPLE)]
    assert_field(episodes_of("delayed.h5"), "rewards", [[0] * (len(own) - 1) + [sum(own)] for own in rewards])


def test_sparse_rewards(episodes_of):
    expected = [[0 if reward == 10 else -1 for reward in episode["rewards"]] for episode in episodes_of(SAMPLE)]
    assert_field(episodes_of("sparse.h5"), "rewards", expected)


def test_successful_episodes(episodes_of):
    successes = [episode["observations"] for episode in episodes_of(SAMPLE) if 10 in episode["rewards"]]
    assert_field(episodes_of("successes.h5"), "observations", successes)


def test_goals_from_the_last_state(episodes_of):
    paths = [episode["next_observations"][:, :2].tolist() for episode in episodes_of(SAMPLE)]
    rewards = [[0 if math.dist(place, path[-1]) <= 0.05 else -1 for place in path] for path in paths]
    assert_field(episodes_of("goals.h5"), "goals", [path[-1:] * len(path) for path in paths])
    assert_field(episodes_of("goals.h5"), "rewards", rewards)


@pytest.mark.parametrize(("name", "target"), [("relative.h5", "actions"), ("moved.h5", "next_observations")])
def test_delta_actions(episodes_of, name, target):
    expected = []
    for episode in episodes_of("robot.h5"):
        rows = zip(episode["observations"], episode[target], episode["actions"], strict=True)
        expected.append([(to[0] - state[0], to[1] - state[1], action[2]) for state, to, action in rows])
    assert_field(episodes_of(name), "actions", expected)


def test_clipping_at_a_quantile(episodes_of):
    actions = [episode["actions"].astype(float) for episode in episodes_of("moved.h5")]
    for dimension in range(2):
        low, *_, high = statistics.quantiles(np.concatenate(actions)[:, dimension].tolist(), n=100, method="inclusive")
        for own in actions:
            own[:, dimension] = np.interp(own[:, dimension], [low, high], [-1, 1])
    assert_field(episodes_of("clipped.h5"), "actions", actions, tolerance=1e-6)


def test_idle_steps(episodes_of):
    expected = []
    for episode in episodes_of("robot.h5"):
        busy, gripper = [], None
        for step, (*arm, command) in enumerate(episode["actions"].tolist()):
            if any(arm) or (busy and command != gripper):
                busy.append(step)
                gripper = command
        expected.append(episode["observations"][busy[0] : busy[-1] + 1])
    assert sum(map(len, expected)) < sum(len(episode["actions"]) for episode in episodes_of("robot.h5"))
    assert_field(episodes_of("busy.h5"), "observations", expected)


def test_importance_weights(episodes_of):
    weights, estimates = [], []
    for episode in episodes_of("logged.h5"):
        rows = zip(episode["target"], episode["actions"], episode["propensity"], strict=True)
        own = list(accumulate((target[action] / propensity for target, action, propensity in rows), operator.mul))
        estimate = sum(0.99**step * own[step] * reward for step, reward in enumerate(episode["rewards"]))
        weights.append(own)
        estimates.append([estimate] * len(own))
    found = episodes_of("weighted.h5")
    assert_field(found, "step_weights", weights)
    assert_field(found, "episode_weights", [own[-1:] * len(own) for own in weights])
    assert_field(found, "estimates", estimates)
