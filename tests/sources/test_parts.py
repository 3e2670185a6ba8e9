"""Rewards and costs in parts, and costs that stand only in the infos."""

import numpy as np
import pandas as pd
import pytest

import replaycli
from tests.homemade import as_rows, assert_holds, columns_of, converted, rollout, save
from tests.sources.test_agents import read
from tests.teams import KEYS, in_arrays, recorded

STEPS = rollout("swing")
COLUMNS = columns_of(STEPS)
PARTS = np.random.default_rng(0).normal(size=(len(STEPS), 3))


def contents(path):
    with replaycli.open(path) as buffer:
        return buffer[:], buffer.fields, buffer.card


@pytest.mark.parametrize("named", [False, True])
def test_objectives(tmp_path, named):
    rows = [row[:6] for row in recorded("treasure")]
    found, fields, card = contents(
        read(tmp_path, [dict(zip(KEYS, row, strict=True)) for row in rows] if named else rows)[0]
    )
    np.testing.assert_array_equal(found["reward_parts"], [row[2] for row in rows])
    np.testing.assert_array_equal(found["rewards"], found["reward_parts"].sum(axis=1))
    assert found["terminals"].tolist() == [row[4] for row in rows]
    assert fields["reward_parts"].names == ("reward_0", "reward_1") and "agents" not in card


def test_slack_in_one_constraint_makes_up_for_no_other(tmp_path):
    found, _ = converted(save(tmp_path, COLUMNS | {"costs": PARTS}))
    np.testing.assert_array_equal(found["cost_parts"], PARTS)
    np.testing.assert_allclose(found["costs"], np.maximum(PARTS, 0).sum(axis=1))


@pytest.mark.parametrize("total", [None, "total", "reward"])
def test_a_dict_names_its_parts_and_its_own_sum_is_not_counted_twice(tmp_path, total):
    rewards = [
        dict(zip(("speed", "fuel", "alive"), row, strict=True)) | ({total: row.sum()} if total else {}) for row in PARTS
    ]
    rows = [(*row[:2], reward, *row[3:]) for row, reward in zip(as_rows(STEPS), rewards, strict=True)]
    found, fields, _ = contents(read(tmp_path, rows)[0])
    np.testing.assert_allclose(found["rewards"], PARTS.sum(axis=1))
    assert fields["reward_parts"].names == ("speed", "fuel", "alive")


def test_the_source_s_own_whole_wins(tmp_path):
    found, _ = converted(save(tmp_path, {**COLUMNS, "rewards": PARTS, "rew": COLUMNS["rewards"]}))
    np.testing.assert_array_equal(found["rewards"], COLUMNS["rewards"])
    np.testing.assert_array_equal(found["source_rewards"], PARTS)


@pytest.mark.parametrize("flags", [{}, {"map": "obs=obs,action=action,reward=reward_0+reward_1,cost=cost_*"}])
def test_numbered_columns(tmp_path, flags):
    table = {
        "obs_0": COLUMNS["observations"][:, 0],
        "obs_1": COLUMNS["observations"][:, 1],
        "action": COLUMNS["actions"][:, 0],
    }
    table |= {
        "reward_0": PARTS[:, 0],
        "reward_1": PARTS[:, 1],
        "cost_1": PARTS[:, 2],
        "cost_2": PARTS[:, 0],
        "done": False,
    }
    pd.DataFrame(table).to_csv(tmp_path / "log.csv", index=False)
    found, _ = converted(tmp_path / "log.csv", **flags)
    np.testing.assert_allclose(found["reward_parts"], PARTS[:, :2])
    np.testing.assert_allclose(found["cost_parts"], PARTS[:, [2, 0]])


@pytest.mark.parametrize("place", [2, 3, 5])
def test_another_vector_is_not_taken_for_the_reward(tmp_path, place):
    rows = [(*row[:place], extra, *row[place:]) for row, extra in zip(as_rows(STEPS), PARTS, strict=True)]
    found, _ = converted(save(tmp_path, rows))
    assert_holds(found, STEPS)
    assert "reward_parts" not in found


def test_a_mask_of_entities_is_no_flag(tmp_path):
    masks = PARTS > 0
    found, _ = converted(
        save(tmp_path, {"obs": PARTS[..., None] * [1, 2], "act": PARTS, "rew": PARTS[:, 0], "mask": masks})
    )
    np.testing.assert_array_equal(found["source_mask"], masks)


COSTS = np.where(PARTS[:, 0] > 1, 1.0, 0.0)
INFOS = [{"cost": cost, "cost_hazards": cost, "goal_met": False} for cost in COSTS]
WITH_INFOS = {
    "tuples": [(*row, info) for row, info in zip(as_rows(STEPS), INFOS, strict=True)],
    "only where there is one": [
        (*row, info if info["cost"] else {}) for row, info in zip(as_rows(STEPS), INFOS, strict=True)
    ],
    "columns": COLUMNS | {"info": INFOS},
    "groups": COLUMNS | {"infos": {"cost": COSTS}},
    "with the reset's": {
        **{key: one for key, one in COLUMNS.items() if key != "next_observations"},
        "observations": np.vstack([COLUMNS["observations"], COLUMNS["next_observations"][-1:]]),
        "infos": [{}, *INFOS],
    },
}


@pytest.mark.parametrize("form", WITH_INFOS)
@pytest.mark.parametrize("flags", [{}, {"map": "cost=info/cost"}])
def test_a_cost_in_the_infos(tmp_path, form, flags):
    found, _, _ = contents(read(tmp_path, WITH_INFOS[form], **flags)[0])
    np.testing.assert_array_equal(found["costs"], COSTS)
    np.testing.assert_array_equal(found["rewards"], COLUMNS["rewards"])
    assert "infos/cost" in found


def test_any_member_of_the_infos_can_be_named_as_the_cost(tmp_path):
    rows = [(*row, {"safety": {"crash": bool(cost)}}) for row, cost in zip(as_rows(STEPS), COSTS, strict=True)]
    assert "costs" not in converted(save(tmp_path, rows))[0]
    np.testing.assert_array_equal(converted(tmp_path / "old.pkl", map="cost=info/safety/crash")[0]["costs"], COSTS)


def test_each_agent_s_cost_in_its_own_infos(tmp_path):
    rows = [(*row[:6], {one: {"cost": float(act == 0)} for one, act in row[1].items()}) for row in recorded("zombies")]
    found, fields, card = contents(read(tmp_path, rows)[0])
    assert list(fields["cost_parts"].names) == list(card["agents"])
    assert found["costs"].tolist() == [sum(act == 0 for act in row[1].values()) for row in rows]


def test_a_list_of_infos_has_each_agent_s_cost(tmp_path):
    rows = [(*row[:4], False, [{"cost": float(act)} for act in row[1]]) for row in in_arrays(recorded("spread"))]
    for flags in ({}, {"map": "cost=info/cost"}):
        np.testing.assert_array_equal(
            converted(save(tmp_path, rows), **flags)[0]["cost_parts"], [row[1] for row in rows]
        )


def test_a_total_of_weighted_members_is_the_reward_by_itself(tmp_path):
    rewards = [{"speed": speed, "fuel": fuel, "total": speed + 0.1 * fuel} for speed, fuel, _ in PARTS]
    found, said = converted(save(tmp_path, COLUMNS | {"rewards": rewards}))
    assert found["rewards"].tolist() == [reward["total"] for reward in rewards] and "is not the sum" in said
    assert "reward_parts" not in found and found["source_rewards/fuel"].tolist() == PARTS[:, 1].tolist()


@pytest.mark.parametrize("others", [{}, {"total_unscaled": 7.0}])
def test_a_total_that_differs_in_one_late_row_is_not_lost(tmp_path, others):
    totals = np.arange(5000) % 3 + 1.0 + 0.01 * (np.arange(5000) == 4990)
    rewards = [{"speed": n % 3, "alive": 1.0, "total": total, **others} for n, total in enumerate(totals)]
    found, _ = converted(save(tmp_path, columns_of(rollout("swing", 5000)) | {"rewards": rewards}))
    assert found["rewards"].tolist() == totals.tolist()


@pytest.mark.parametrize("flags", [{}, {"map": "obs,action,reward,next_obs,done,info"}])
def test_each_agent_s_rare_violations_are_no_time_limits(tmp_path, flags):
    rows = [
        (*row[:4], row[5], {one: {"cost": float(n % 9 == place)} for place, one in enumerate(row[1])})
        for n, row in enumerate(recorded("spread"))
    ]
    found, _ = converted(save(tmp_path, rows), **flags)
    assert found["costs"].tolist() == [float(n % 9 < 3) for n in range(100)] and "timeout_parts" not in found


@pytest.mark.parametrize("seed", range(4))
def test_columns_of_rare_violations(tmp_path, seed):
    costs = 1.0 * (np.random.default_rng(seed).random((len(STEPS), 2)) < 0.1)
    table = pd.DataFrame(COLUMNS["observations"]).add_prefix("obs_").assign(action=COLUMNS["actions"][:, 0], done=False)
    table.assign(cost_0=costs[:, 0], cost_1=costs[:, 1]).to_csv(tmp_path / "log.csv", index=False)
    np.testing.assert_array_equal(converted(tmp_path / "log.csv")[0]["cost_parts"], costs)
    table.assign(**{"info.cost": costs[:, 0], "reward_speed": PARTS[:, 0], "reward_fuel": PARTS[:, 1]}).to_csv(
        tmp_path / "log.csv", index=False
    )
    found, said = converted(tmp_path / "log.csv")
    assert found["costs"].tolist() == costs[:, 0].tolist() and "reward=reward_speed+reward_fuel" in said
