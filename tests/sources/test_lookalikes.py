"""One agent's buffers that look like those of agents, of parts or of a bandit, and are read as they are."""

import numpy as np
import pytest

import replaycli
from tests.homemade import as_rows, assert_holds, columns_of, converted, episodes_of, rollout, save

STEPS = rollout("walk")
ROWS, COLUMNS = as_rows(STEPS), columns_of(STEPS)
S, A, R, N, D, T = COLUMNS.values()
NOISE = np.random.default_rng(0).normal(size=(len(STEPS), 3))

SAME_STEPS = {
    "a context beside states": {"grid": S, "action": A, "reward": R, "grid_after": N, "done": D, "context": NOISE},
    "n-step columns": {"s": S, "a": A, "r": R, "s_": N, "d": D, "reward_n": NOISE[:, 0], "state_n": -S, "done_n": ~D},
    "t and t + 1": {"obs_0": S, "action_0": A, "reward_0": R, "obs_1": N, "done_0": D, "reward_1": np.roll(R, -1)},
    "returns over 1 and 3 steps": {"state0": S, "action": A, "reward1": R, "state1": N, "done": D, "reward3": 3 * R},
    "the step's outcome in a tuple": [(s, a, (n, r), d) for s, a, r, n, d in ROWS],
    "a ragged cost in the infos": [(*row, {"cost": [1.0] * (1 + (n == 5))}) for n, row in enumerate(ROWS)],
}


@pytest.mark.parametrize("form", SAME_STEPS)
def test_the_steps_stay(tmp_path, form):
    found, said = converted(save(tmp_path, SAME_STEPS[form]))
    assert_holds(found, STEPS)
    assert "reward_parts" not in found and "agent" not in said


def test_states_and_actions_with_the_keys_of_players(tmp_path):
    now, after = ({"player_1": one[:, :1], "player_2": one[:, 1:]} for one in (S, N))
    found, said = converted(save(tmp_path, (now, A, R, after, D)))
    assert found["terminals"].tolist() == D.tolist() and "agent" not in said
    rows = [{"obs": s, "action": {"arm": a[0], "grip": a[1]}, "reward": r, "cost": a} for s, a, r, _, _ in ROWS]
    assert converted(save(tmp_path, rows))[0]["cost_parts"].shape == (len(ROWS), 2)


def test_an_episode_of_one_step_is_no_batch(tmp_path):
    episodes = [STEPS[:1], *episodes_of(STEPS[1:])]
    saved = [dict(list(columns_of(episode).items())[:4]) for episode in episodes]
    np.testing.assert_array_equal(converted(save(tmp_path, saved))[0]["observations"], S[: sum(map(len, episodes))])


@pytest.mark.parametrize("further", [7, [{"lives": 3}] * 3])
def test_environments_with_a_further_slot_for_all(tmp_path, further):
    lanes = [as_rows(rollout("balance", 120, seed=seed)) for seed in range(3)]
    steps = [(*map(np.array, zip(*step, strict=True)), further) for step in zip(*lanes, strict=True)]
    assert converted(save(tmp_path, steps))[0]["terminals"].tolist() == [row[4] for lane in lanes for row in lane]


def test_a_list_of_infos_has_each_environment_s_own(tmp_path):
    lanes = [rollout("swing", 120, seed=seed, limit=20 + seed) for seed in range(3)]
    steps = []
    for step in zip(*lanes, strict=True):
        infos = [{"TimeLimit.truncated": True, "cost": 1.0} if own[5] else {} for own in step]
        steps.append((*map(np.array, list(zip(*step, strict=True))[:4]), np.array([own[5] for own in step]), infos))
    found, _ = converted(save(tmp_path, steps))
    assert found["timeouts"].tolist() == found["costs"].tolist() == [own[5] for lane in lanes for own in lane]
    assert not found["terminals"].any()


def test_a_pair_of_flags_is_not_one_for_each_of_two_agents(tmp_path):
    rows = [((s, s[:1]), (a, a[:1]), r, (n, n[:1]), (d, t)) for s, a, r, n, d, t in STEPS]
    with pytest.raises(replaycli.LayoutError, match="can't tell what is what"):
        converted(save(tmp_path, rows))


@pytest.mark.parametrize("spare", [0, 20])
def test_the_spare_info_may_come_first_or_last(tmp_path, spare):
    episodes = [columns_of(one) for one in episodes_of(rollout("swing", 100, limit=20))]
    saved = [
        {"obs": one["observations"], "action": one["actions"], "done": one["timeouts"]}
        | {"infos": {"truncated": np.insert(one["timeouts"], spare, False)}}
        for one in episodes
    ]
    found, _ = converted(save(tmp_path, saved))
    assert np.flatnonzero(found["timeouts"]).tolist() == list(range(19, 100, 20)) and not found["terminals"].any()
