"""Logs of one-step decisions, and SCOPE-RL's datasets."""

import numpy as np
import pandas as pd
import pytest

import replaycli
from tests.homemade import as_rows, assert_holds, commands_in, converted, rollout, save
from tests.sources.test_agents import read
from tests.support import run

ROWS, ARMS = 300, 5
RNG = np.random.default_rng(0)
CONTEXTS = RNG.normal(size=(ROWS, 4)).round(4)
CHANCES = RNG.dirichlet(np.full(ARMS, 5.0), ROWS)
ACTIONS = np.array([RNG.choice(ARMS, p=row) for row in CHANCES])
PROPENSITIES = CHANCES[np.arange(ROWS), ACTIONS]
REWARDS = {
    "click": RNG.random(ROWS) < 0.2,
    "count": (RNG.random(ROWS) < 0.4).astype(int),
    "rating": RNG.integers(1, 6, ROWS).astype(float),
    "share": RNG.uniform(0.3, 1, ROWS),
    "revenue": RNG.normal(size=ROWS),
}


def assert_bandit(path, rewards, propensity="propensity"):
    with replaycli.open(path) as buffer:
        found = buffer[:]
        assert len(replaycli.UniformSampler(buffer, seed=0).sample(8)["actions"]) == 8
    for name, values in {
        "observations": CONTEXTS,
        "actions": ACTIONS,
        "rewards": rewards,
        propensity: PROPENSITIES,
    }.items():
        np.testing.assert_allclose(found[name], values, err_msg=name)
    assert found["terminals"].all() and not found["timeouts"].any() and not found["episode_steps"].any()
    assert found["episode_ids"].tolist() == list(range(ROWS))
    assert not replaycli.validate(path)["findings"]


@pytest.mark.parametrize("reward", REWARDS)
@pytest.mark.parametrize("reward_first", [True, False])
def test_rows_are_refused_with_the_command_that_reads_them(tmp_path, reward, reward_first):
    outcomes = [REWARDS[reward].tolist(), PROPENSITIES.tolist()][:: 1 if reward_first else -1]
    rows = list(zip(CONTEXTS, ACTIONS.tolist(), *outcomes, strict=True))
    with pytest.raises(replaycli.LayoutError) as refusal:
        converted(save(tmp_path, rows))
    command = commands_in(refusal.value)[0]
    assert "--bandit" in command and run(*command).exit_code == 0
    assert_bandit(tmp_path / "converted.h5", REWARDS[reward])
    assert_bandit(read(tmp_path, rows, bandit=True)[0], REWARDS[reward])


def test_a_map_may_call_them_contexts(tmp_path):
    rows = list(zip(CONTEXTS, ACTIONS.tolist(), REWARDS["revenue"].tolist(), PROPENSITIES.tolist(), strict=True))
    assert "--bandit" in converted(save(tmp_path, rows), map="context,action,reward,p")[1]
    assert_bandit(read(tmp_path, rows, map="context,action,reward,p", bandit=True)[0], REWARDS["revenue"], "p")


def test_open_bandit_pipeline(tmp_path):
    feedback = {"n_rounds": ROWS, "n_actions": ARMS, "context": CONTEXTS, "action_context": np.eye(ARMS)}
    feedback |= {"action": ACTIONS, "position": None, "reward": REWARDS["count"], "pi_b": CHANCES[..., None]}
    assert "--bandit" in converted(save(tmp_path, feedback | {"pscore": PROPENSITIES}))[1]
    assert_bandit(read(tmp_path, feedback | {"pscore": PROPENSITIES}, bandit=True)[0], REWARDS["count"], "pscore")


def test_a_log(tmp_path):
    log = pd.DataFrame(CONTEXTS).add_prefix("context_")
    log = log.assign(user_id=np.arange(ROWS) % 7, action=ACTIONS, reward=REWARDS["count"], propensity=PROPENSITIES)
    log.assign(done=REWARDS["click"]).to_csv(tmp_path / "log.csv", index=False)
    found, _ = converted(tmp_path / "log.csv", bandit=True)
    assert_bandit(tmp_path / "converted.h5", REWARDS["count"])
    assert found["done"].tolist() == REWARDS["click"].tolist()
    log.rename(columns=lambda name: name.replace("context_", "age")).to_csv(tmp_path / "log.csv", index=False)
    with pytest.raises(replaycli.LayoutError, match="--bandit"):
        converted(tmp_path / "log.csv")


@pytest.mark.parametrize("name", ["terminated", "terminals", "done"])
@pytest.mark.parametrize("following", [None, np.zeros_like(CONTEXTS), CONTEXTS[::-1], CONTEXTS])
def test_a_flag_that_is_always_true_is_not_inverted(tmp_path, name, following):
    columns = {"obs": CONTEXTS, "action": ACTIONS, "reward": REWARDS["revenue"], name: np.ones(ROWS, bool)}
    found, _ = converted(save(tmp_path, columns | ({} if following is None else {"next_obs": following})))
    assert found["terminals"].all()


def test_a_done_that_is_always_one_is_a_mask_where_the_states_go_on(tmp_path):
    steps = rollout("swing")
    keys = ("obs", "action", "reward", "next_obs", "done")
    assert_holds(
        converted(save(tmp_path, [dict(zip(keys, row, strict=True)) for row in as_rows(steps, "sarnm")]))[0], steps
    )


def test_scope_rl(tmp_path):
    steps = np.arange(ROWS) % 20
    limit, ended = steps == 19, np.isin(np.arange(ROWS), (7, 45))
    dataset = {"size": ROWS, "n_trajectories": 15, "step_per_trajectory": 20, "state_keys": list("wxyz"), "info": {}}
    dataset |= {"state": CONTEXTS, "action": ACTIONS, "reward": REWARDS["revenue"], "pscore": PROPENSITIES}
    with replaycli.open(
        read(tmp_path, dataset | {"done": (limit | ended) * 1.0, "terminal": limit * 1.0})[0]
    ) as buffer:
        found, names = buffer[:], buffer.fields["observations"].names
    assert found["terminals"].tolist() == ended.tolist() and found["timeouts"].tolist() == limit.tolist()
    assert names == tuple("wxyz") and len(set(found["episode_ids"])) == 17


def test_a_slate_has_a_reward_for_each_item(tmp_path):
    slates = [list(range(1 + n % 4)) for n in range(ROWS)]
    rows = [
        {"context": one, "action": slate, "reward": [0.5] * len(slate)}
        for one, slate in zip(CONTEXTS, slates, strict=True)
    ]
    found, _ = converted(save(tmp_path, rows), bandit=True)
    assert (2 * found["rewards"]).tolist() == found["lengths/reward_parts"].tolist() == list(map(len, slates))


def test_arms_without_a_context(tmp_path):
    saved = {"action": ACTIONS, "reward": REWARDS["share"], "propensity": PROPENSITIES}
    with replaycli.open(read(tmp_path, saved, bandit=True)[0]) as buffer:
        assert not buffer[:]["observations"].any() and buffer[:]["actions"].tolist() == ACTIONS.tolist()


def test_a_context_that_comes_last_is_not_taken_for_the_action(tmp_path):
    rows = list(zip(ACTIONS.tolist(), (-1.0 * REWARDS["count"]).tolist(), PROPENSITIES.tolist(), CONTEXTS, strict=True))
    converted(save(tmp_path, rows), bandit=True)
    assert_bandit(tmp_path / "converted.h5", -REWARDS["count"])


def test_a_pickle_of_its_rows_is_read_back(tmp_path):
    converted(save(tmp_path, {"context": CONTEXTS, "action": ACTIONS, "reward": REWARDS["revenue"]}), bandit=True)
    assert converted(replaycli.export(tmp_path / "converted.h5", to="pickle").path)[0]["terminals"].all()
