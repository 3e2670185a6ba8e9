"""How goals are drawn. That each comes from its row's own chain is part of the contract."""

import numpy as np
import pytest

import replaycli
from replaycli import Goals, Hindsight, UniformSampler, UsageError
from replaycli.sampling.runs import Runs
from tests.sampling.reference import assert_frequencies

STEPS = 6


def reached(achieved, desired):
    return (achieved == desired).all(-1)


def walk(path=None, **more):
    """One episode in which step t goes from t to t + 1."""
    live, at = replaycli.create(path, 99), np.arange(STEPS, dtype=np.float32)[:, None]
    goal = np.full_like(at, -1)
    rows = {
        "observations": {"achieved_goal": at, "desired_goal": goal},
        "actions": np.zeros(STEPS, int),
        "rewards": np.full(STEPS, -5.0),
        "next_observations": {"achieved_goal": at + 1, "desired_goal": goal},
        "terminals": np.arange(STEPS) == STEPS - 1,
    }
    live.extend(**rows | more)
    return live


@pytest.mark.parametrize(
    ("strategy", "chances"),
    [("future", [0, 0, 0, 1, 1, 1, 1]), ("episode", [0, 1, 1, 1, 1, 1, 1]), ("final", [0, 0, 0, 0, 0, 0, 1])],
)
def test_hindsight_draws_evenly_among_the_goals_of_its_strategy(strategy, chances):
    window = Hindsight(reward=reached, strategy=strategy)
    batch = UniformSampler(walk(), seed=0, window=window, where="episode_steps == 2").sample(6000)
    goals, relabelled = batch["observations/desired_goal"][:, 0], batch["relabelled"]
    assert_frequencies(relabelled.astype(int), [0.2, 0.8])
    assert_frequencies(goals[relabelled].astype(int), chances)
    assert np.array_equal(batch["next_observations/desired_goal"][:, 0], goals)
    assert np.array_equal(batch["rewards"], np.where(relabelled, goals == 3, -5))
    assert (goals[~relabelled] == -1).all()


def test_a_terminal_s_placeholder_is_never_a_goal_whatever_the_fields():
    live = walk(next_known=np.arange(STEPS) < STEPS - 1)
    window = Hindsight(reward=reached, strategy="final", ratio=1)
    sampler = UniformSampler(live, window=window, fields=["observations", "rewards"])
    assert sampler.num_windows == STEPS - 1
    assert (sampler.sample(50)["observations/desired_goal"] == STEPS - 1).all()


def test_goal_steps_are_geometric_up_to_the_last_state():
    sampler = UniformSampler(walk(), seed=0, window=Goals(gamma=0.5), where="episode_steps == 2")
    batch = sampler.sample(6000)
    assert_frequencies(batch["goal_steps"], [0, 4, 2, 1, 1])
    assert np.array_equal(batch["goals/achieved_goal"][:, 0], 2 + batch["goal_steps"])
    assert UniformSampler(walk(), window=Goals("observations/achieved_goal")).sample(3)["goals"].shape == (3, 1)


@pytest.mark.parametrize(
    ("window", "field"), [(Goals(), "goals"), (Goals(), "goal_steps"), (Hindsight(reward=reached), "relabelled")]
)
def test_only_the_window_that_adds_a_key_refuses_a_field_of_that_name(window, field):
    live = walk(**{field: np.ones(STEPS)})
    assert field in UniformSampler(live).sample(1)
    with pytest.raises(UsageError, match=f"adds `{field}`.*fields="):
        UniformSampler(live, window=window)
    assert UniformSampler(live, window=window, fields=["actions"]).sample(1)


@pytest.mark.parametrize(
    ("window", "message"),
    [
        (Hindsight(reward=lambda a, d: np.linalg.norm(a - d)), "a number for each of 4 goals"),
        (Hindsight("observations", reward=reached), "is a group"),
        (Hindsight("actions", reward=reached), "no next_ field"),
        (Hindsight(desired="actions", reward=reached), "can't put"),
    ],
)
def test_hindsight_names_what_does_not_fit(window, message):
    with pytest.raises(UsageError, match=message):
        UniformSampler(walk(), seed=1, window=replaycli.Hindsight(**vars(window) | {"ratio": 1})).sample(4)


def test_runs_follow_chains_through_moves_cuts_and_packing():
    rng, runs, free, chains, growing = np.random.default_rng(0), Runs(24), list(range(24)), [], []
    for _ in range(1500):
        if len(free) > 2:
            slots = [free.pop(rng.integers(len(free))) for _ in range(rng.integers(1, 4))]
            if not growing or rng.random() < 0.15:
                chains.append(new := [])
                growing = [*growing[-1:], new]
            chain = growing[rng.integers(len(growing))]
            runs.append(np.array(slots), (chain or slots[:1])[-1])
            chain += slots
        else:
            chain = chains[rng.integers(len(chains))]
            cut = rng.integers(len(chain))
            runs.remove(chain[cut])
            free.append(chain[cut])
            chains.append(chain[:cut])
            del chain[: cut + 1]
        chains, growing = list(filter(None, chains)), list(filter(None, growing))
        for chain in chains:
            before, after = runs.reach(np.array(chain))
            assert before.tolist() == after.tolist()[::-1] == list(range(len(chain)))
            assert runs.at(np.array(chain[0]), before).tolist() == chain


def test_ragged_goals_come_with_their_lengths_or_are_refused():
    lengths = {"achieved_goal": np.arange(STEPS) % 2}
    live = walk(lengths={"observations": lengths, "next_observations": {"achieved_goal": 1 - lengths["achieved_goal"]}})
    batch = UniformSampler(live, window=Goals(gamma=0.5), seed=0).sample(99)
    assert np.array_equal(batch["lengths/goals/achieved_goal"], (batch["indices"] + batch["goal_steps"]) % 2)
    with pytest.raises(UsageError, match="whole in every row"):
        UniformSampler(live, window=Hindsight(reward=reached))


def test_a_reward_function_that_wants_infos_is_told_how_to_be_wrapped():
    with pytest.raises(UsageError, match="compute_reward"):
        Hindsight(reward=lambda achieved, desired, info: 0)
