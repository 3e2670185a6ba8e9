"""Buffers of several agents become joint rows, however they are nested."""

from collections import deque

import numpy as np
import pandas as pd
import pytest

import replaycli
from replaycli.reporting import Recorder
from tests.homemade import Memory, as_rows, assert_holds, commands_in, converted, ring, rollout, save
from tests.support import assert_same_rows, run
from tests.teams import (
    KEYS,
    agents_of,
    as_columns,
    assert_joint,
    episodes_of,
    in_arrays,
    in_lists,
    is_last,
    own_rows,
    recorded,
)

TEAMS = ("spread", "adversary", "zombies")


def by_agent(rows, form=list):
    return {agent: form(own_rows(rows, agent)) for agent in agents_of(rows)}


def columns_by_agent(rows):
    columns = by_agent(rows, as_columns)
    return {key: {agent: own[key] for agent, own in columns.items()} for key in KEYS}


def read(folder, value, **options):
    """The output's path, and what was said. The layout that is saved must give the same rows."""
    source, layout = save(folder, value), folder / "saved.layout"
    rows, said = converted(source, save_layout=layout, **options)
    again, _ = converted(source, layout=layout)
    assert_same_rows(again, rows)
    return folder / "converted.h5", said


# How rows of dicts are kept, and whether that takes --agents.
NAMED = {
    "tuples": (list, False),
    "dicts": (lambda rows: [dict(zip((*KEYS, "infos"), row, strict=True)) for row in rows], False),
    "lists of dicts": (lambda rows: dict(zip(KEYS, map(list, zip(*rows, strict=True)), strict=False)), False),
    "episodes of tuples": (episodes_of, False),
    "a record for each agent": (lambda rows: [{one: own_rows([row], one)[0] for one in row[1]} for row in rows], True),
    "rows in each episode": (lambda rows: [by_agent(episode) for episode in episodes_of(rows)], True),
    "columns in each episode": (lambda rows: [by_agent(one, as_columns) for one in episodes_of(rows)], True),
    "agents in each column": (lambda rows: list(map(columns_by_agent, episodes_of(rows))), True),
}


@pytest.mark.parametrize("team", TEAMS)
@pytest.mark.parametrize("form", NAMED)
def test_dicts_by_agent(tmp_path, team, form):
    rows, (keep, needs_flag) = recorded(team), NAMED[form]
    # Archers and knights could be anything, where `agent_0` says what it is.
    path, _ = read(tmp_path, keep(rows), agents=needs_flag and team == "zombies")
    assert_joint(path, rows, names=agents_of(rows))


@pytest.mark.parametrize("keep", [in_lists, in_arrays])
@pytest.mark.parametrize("form", ["tuples", "dicts", "columns", "ring"])
def test_rewards_for_each_agent_and_one_flag(tmp_path, keep, form):
    rows = recorded("spread")
    kept = [(*row[:4], False) for row in keep(rows)]
    saved = {
        "tuples": kept,
        "dicts": [dict(zip(KEYS, row, strict=False)) for row in kept],
        "columns": {key: np.array(column) for key, column in zip(KEYS, zip(*kept, strict=True), strict=False)},
        "ring": Memory(storage=ring(kept[-30:] + kept, 100)[0], next_idx=30, capacity=100),
    }[form]
    found = assert_joint(read(tmp_path, saved)[0], rows)
    assert found["observations"].shape == (100, 3, 18) and "terminal_parts" not in found


def test_agents_of_unlike_sizes_are_a_group(tmp_path):
    rows = recorded("adversary")
    found = assert_joint(read(tmp_path, in_lists(rows))[0], rows, names=["0", "1", "2"])
    assert found["observations/0"].shape == (80, 8) and found["observations/1"].shape == (80, 10)


def test_unlike_agents_need_no_next_observations(tmp_path):
    rows = recorded("adversary")
    found, _ = converted(save(tmp_path, [(*row[:3], row[5]) for row in in_lists(rows)]))
    np.testing.assert_array_equal(found["observations/0"], [row[0]["adversary_0"] for row in rows])
    assert found["terminals"].tolist() == list(map(is_last, rows)) and found["reward_parts"].shape == (80, 3)


# What could be parallel environments.
UNNAMED = {
    "arrays in rows": in_arrays,
    "lists in rows": in_lists,
    "columns": lambda rows: as_columns(in_arrays(rows)),
    "agents first": lambda rows: {key: one.swapaxes(0, 1) for key, one in as_columns(in_arrays(rows)).items()},
    "a list each": lambda rows: list(by_agent(rows).values()),
    "rows in each step": lambda rows: list(map(list, zip(*by_agent(rows).values(), strict=True))),
    "turns": lambda rows: deque(row for step in zip(*by_agent(rows).values(), strict=True) for row in step),
    "numbered keys": lambda rows: {
        f"{key}_{n}": column for n, own in enumerate(by_agent(rows, as_columns).values()) for key, column in own.items()
    },
}


@pytest.mark.parametrize("form", UNNAMED)
def test_with_a_flag_each_they_are_environments_until_told(tmp_path, form):
    rows = recorded("spread")
    found, said = converted(save(tmp_path, UNNAMED[form](rows)))
    assert found["observations"].shape == (300, 18) and "guess: the runs were read apart" in said and "--agents" in said
    assert "--agents" not in converted(tmp_path / "old.pkl", pin=["agents=none"])[1]
    found = assert_joint(read(tmp_path, UNNAMED[form](rows), agents=True)[0], rows)
    assert found["terminal_parts"].shape == (100, 3)


def test_no_guess_offers_both(tmp_path):
    with pytest.raises(replaycli.LayoutError) as refusal:
        replaycli.convert(save(tmp_path, as_columns(in_arrays(recorded("spread")))), no_guess=True, force=True)
    sizes = []
    for command in commands_in(refusal.value):
        assert run(*command).exit_code == 0
        with replaycli.open(tmp_path / "old.h5") as buffer:
            sizes.append(len(buffer))
    assert sizes == [300, 100]


def test_environments_that_reset_apart_are_no_guess(tmp_path):
    lanes = [as_rows(rollout("balance", 120, seed=seed)) for seed in range(3)]
    steps = [tuple(map(np.array, zip(*step, strict=True))) for step in zip(*lanes, strict=True)]
    found, said = converted(save(tmp_path, steps))
    assert len(found["actions"]) == 360 and "--agents" not in said


@pytest.mark.parametrize("sign", ["end together", "same reward"])
def test_the_data_can_show_agents(tmp_path, sign):
    episodes = [in_arrays(episode) for episode in episodes_of(recorded("spread"))]
    if sign == "end together":
        episodes = [[(*step[:4], step[5]) for step in episode[3 * number :]] for number, episode in enumerate(episodes)]
    steps = [step for episode in episodes for step in episode]
    steps = [(*step[:2], np.full(3, step[2].sum()) if sign == "same reward" else step[2], *step[3:]) for step in steps]
    found, said = converted(save(tmp_path, steps))
    assert found["observations"].shape == (len(steps), 3, 18) and sign in said


def test_environments_of_agents(tmp_path):
    rows = recorded("spread")[:80]
    columns = {
        key: one.reshape(2, 40, *one.shape[1:]).swapaxes(0, 1) for key, one in as_columns(in_arrays(rows)).items()
    }
    for flag in (False, True):
        assert_joint(read(tmp_path, columns, agents=flag)[0], rows)
        shared = {key: columns[key].all(axis=2) for key in ("terminations", "truncations")}
        assert_joint(read(tmp_path, columns | shared, agents=flag)[0], rows)


@pytest.mark.parametrize("team", ["spread", "adversary"])
def test_a_buffer_object_for_each_agent(tmp_path, team):
    rows = recorded(team)
    rings = {agent: ring(own[-30:] + own, len(rows)) for agent, own in by_agent(rows).items()}
    saved = {agent: Memory(storage=kept, next_idx=cursor, maxsize=len(rows)) for agent, (kept, cursor) in rings.items()}
    with pytest.raises(replaycli.LayoutError, match="if each is an agent's") as refusal:
        converted(save(tmp_path, {"buffers": saved, "seed": 3}))
    assert "--agents" in commands_in(refusal.value)[-1]
    assert_joint(read(tmp_path, {"buffers": saved, "seed": 3}, agents=True)[0], rows, names=agents_of(rows))


def test_buffers_of_unlike_lengths_are_not_joined(tmp_path):
    with pytest.raises(replaycli.InputError, match="nothing shows which belong together: archer_0 has 373"):
        converted(save(tmp_path, by_agent(recorded("zombies"))), agents=True)


def test_agents_where_there_are_none(tmp_path):
    with pytest.raises(replaycli.LayoutError, match="a value for each of several agents"):
        converted(save(tmp_path, as_rows(rollout("balance"))), agents=True)


@pytest.mark.parametrize("team", ["spread", "zombies"])
@pytest.mark.parametrize("order", [["episode", "step"], ["episode", "agent", "step"]])
def test_a_log_with_a_row_for_each_agent(tmp_path, team, order):
    rows = recorded(team)
    records = [
        {"episode": number, "step": step, "agent": agent, **dict(zip(KEYS, own_rows([row], agent)[0], strict=True))}
        for number, episode in enumerate(episodes_of(rows))
        for step, row in enumerate(episode)
        for agent in row[1]
    ]
    log = pd.DataFrame(records).sort_values(order, kind="stable").to_dict("records")
    assert_joint(read(tmp_path, log, agents=True)[0], rows, names=agents_of(rows))


def test_a_flag_for_all_agents_decides(tmp_path):
    rows = [(*row[:4], {**row[4], "__all__": is_last(row)}) for row in recorded("spread")]
    found, _ = converted(save(tmp_path, rows))
    assert found["terminals"].sum() == 5 and found["terminal_parts"].sum() == 15


def test_time_limits_that_differ_are_kept(tmp_path):
    rows = [list(row) for row in in_arrays(recorded("spread"))]
    rows[18][5] = np.array([True, False, False])
    found, _ = converted(save(tmp_path, as_columns(rows)), agents=True)
    assert found["timeout_parts"][18].tolist() == [True, False, False] and found["timeouts"].sum() == 5


def test_a_time_limit_takes_back_only_the_last_flags(tmp_path):
    rows = episodes_of(recorded("zombies"))[0]
    found, _ = converted(save(tmp_path, rows), time_limit=len(rows))
    assert found["timeouts"][-1] and found["terminal_parts"][-1].tolist() == [False, False, True, False]


def test_torchrl_s_group_of_agents(tmp_path):
    columns = {
        key: one[..., None] if one.ndim == 2 else one for key, one in as_columns(in_arrays(recorded("spread"))).items()
    }
    own = {"terminated": columns["terminations"], "truncated": columns["truncations"], "done": columns["truncations"]}
    shared = {key: flags.all(axis=1) for key, flags in own.items()}
    group = {"observation": columns["obs"], "action": columns["actions"][..., 0]} | dict.fromkeys(
        own, own["terminated"]
    )
    after = {"agent": {"observation": columns["next_obs"], "reward": columns["rewards"], **own}, **shared}
    found = assert_joint(read(tmp_path, {"agent": group, "next": after})[0], recorded("spread"))
    np.testing.assert_array_equal(found["next_agents_truncated"], own["truncated"])


def episode_batch(lengths, limit, agents=3):
    """As PyMARL's runner fills one: the slot after an episode's steps has the final state, and a last action."""
    rng, shape = np.random.default_rng(0), (len(lengths) + 2, limit + 1)
    forms = {"state": (9,), "obs": (agents, 4), "avail_actions": (agents, 5), "actions": (agents, 1), "reward": (1,)}
    batch = {
        key: np.zeros((*shape, *form), np.int64 if "actions" in key else np.float32) for key, form in forms.items()
    }
    batch |= {"terminated": np.zeros((*shape, 1), np.uint8), "filled": np.zeros((*shape, 1), np.int64)}
    for number, length in enumerate(lengths):
        for key, form in forms.items():
            size = (length + (key != "reward"), *form)
            values = rng.integers(1, 5, size) if "actions" in key else rng.normal(size=size).cumsum(axis=0)
            batch[key][number, : size[0]] = values
        batch["filled"][number, : length + 1], batch["terminated"][number, length - 1] = 1, length < limit
    return batch | {
        "actions_onehot": np.eye(5, dtype=np.float32)[batch["actions"][..., 0]] * batch["filled"][..., None]
    }


@pytest.mark.parametrize("lengths", [(12, 30, 7, 25, 30, 18), (30,) * 4])
def test_pymarl(tmp_path, lengths):
    batch = episode_batch(lengths, 30)
    saved = Memory(data=Memory(transition_data=batch, episode_data={}), buffer_index=len(lengths), max_seq_length=31)
    with replaycli.open(read(tmp_path, saved)[0]) as buffer:
        found, agents = buffer[:], buffer.card["agents"]
    keys = {"observations": "obs", "state": "state", "avail_actions": "avail_actions"}
    for name, key in keys.items():
        np.testing.assert_array_equal(found[name], np.concatenate([batch[key][n, :t] for n, t in enumerate(lengths)]))
        following = np.concatenate([batch[key][n, 1 : t + 1] for n, t in enumerate(lengths)])
        np.testing.assert_array_equal(found[f"next_{name}"], following)
    assert found["episode_steps"].tolist() == [step for length in lengths for step in range(length)]
    last = np.cumsum(lengths) - 1
    assert (
        found["terminals"][last].tolist() == [length < 30 for length in lengths] == (~found["timeouts"][last]).tolist()
    )
    assert len(agents) == 3 and "next_actions_onehot" not in found and found["rewards"].all()


def test_pymarl_s_batches_of_one_episode(tmp_path):
    batch = episode_batch((12, 30, 7, 25), 30)
    whole, _ = converted(save(tmp_path, batch))
    assert_same_rows(
        converted(save(tmp_path, [{key: one[[n]] for key, one in batch.items()} for n in range(4)]))[0], whole
    )


def test_one_agent_s_batches_of_one_episode_have_no_agents(tmp_path):
    steps = rollout("swing", 200, limit=20)
    episodes = [
        tuple(np.array(column)[None] for column in zip(*as_rows(steps[n : n + 20]), strict=True))
        for n in range(0, 200, 20)
    ]
    assert_holds(converted(save(tmp_path, episodes))[0], steps)


def test_padding_that_counts_as_terminated(tmp_path):
    batch = episode_batch((12, 30, 7, 25), 30)
    real = batch["filled"][:4, 1:]
    saved = {
        "o": batch["obs"][:4, :-1] * real[..., None],
        "o_next": batch["obs"][:4, 1:],
        "r": batch["reward"][:4, :-1],
    }
    saved |= {"u": batch["actions"][:4, :-1] * real[..., None], "padded": 1 - real}
    found, _ = converted(save(tmp_path, saved | {"terminated": batch["terminated"][:4, :-1] | (1 - real)}))
    assert np.bincount(found["episode_ids"]).tolist() == [12, 30, 7, 25] and found["terminals"].sum() == 3


@pytest.mark.parametrize("steps", [20, 40])
def test_mappo_s_masks_belong_to_the_states(tmp_path, steps):
    columns = as_columns(in_arrays(recorded("spread")))
    lanes = {key: np.stack([one[: steps + 1], one[40 : steps + 41]], 1) for key, one in columns.items()}
    masks = np.roll(1.0 - lanes["truncations"], 1, axis=0)[..., None]
    saved = {"obs": lanes["obs"], "actions": lanes["actions"][:-1], "rewards": lanes["rewards"][:-1], "masks": masks}
    for pins in ([], ["offsets=masks +1"]):
        found, _ = converted(save(tmp_path, saved), pin=pins)
        assert np.flatnonzero(found["terminals"]).tolist() == list(range(19, 2 * steps, 20))


@pytest.mark.parametrize("team", ["spread", "zombies"])
@pytest.mark.parametrize("has_ids", [True, False])
def test_agents_that_take_turns_get_their_rewards_a_turn_late(tmp_path, team, has_ids):
    rows, log = recorded(team), []
    for number, episode in enumerate(episodes_of(rows)):
        own = {agent: own_rows(episode, agent) for agent in agents_of(rows)}
        for step, agent in [(n, agent) for n in range(len(episode) + 1) for agent in own if n <= len(own[agent])]:
            last = own[agent][step - 1] if step else (None, None, 0, own[agent][0][0], False, False)
            turn = {"agent": agent, "obs": last[3], "reward": last[2], "termination": last[4], "truncation": last[5]}
            log.append(
                turn
                | {"action": own[agent][step][1] if step < len(own[agent]) else None}
                | ({"episode": number} if has_ids else {})
            )
    with pytest.raises(replaycli.LayoutError, match="--agents"):
        converted(save(tmp_path, log))
    if team == "zombies" and not has_ids:
        with pytest.raises(replaycli.LayoutError, match="no episode and step show which belong together"):
            converted(save(tmp_path, log), agents=True)
        return
    with replaycli.open(read(tmp_path, log, agents=True)[0]) as buffer:
        found = buffer[:]
    assert found["reward_parts"].tolist() == [[row[2].get(agent, 0) for agent in agents_of(rows)] for row in rows]
    assert found["terminal_parts"].tolist() == [[row[4].get(agent, True) for agent in agents_of(rows)] for row in rows]


def test_lists_by_agent_beside_columns_for_all(tmp_path):
    rows = recorded("adversary")
    own = {key: list(by.values()) for key, by in columns_by_agent(rows).items()}
    saved = {"obs_buffs": own["obs"], "ac_buffs": own["actions"], "next_obs_buffs": own["next_obs"]}
    saved |= {
        "rewards": np.stack(own["rewards"], 1),
        "truncated": own["truncations"][0],
        "state": np.hstack(own["obs"]),
    }
    found = assert_joint(read(tmp_path, Memory(**saved), agents=True)[0], rows, names=["0", "1", "2"])
    np.testing.assert_array_equal(found["state"], saved["state"])


@pytest.mark.parametrize("axis", [0, 1])
def test_environments_may_share_a_time_limit(tmp_path, axis):
    columns = {key: one.swapaxes(0, axis) for key, one in as_columns(in_arrays(recorded("spread"))).items()}
    found, said = converted(save(tmp_path, columns | {"truncations": np.arange(100) % 20 == 19}))
    assert len(found["actions"]) == 300 and found["timeouts"].sum() == 15 and "--agents" in said


def test_maddpg_s_own_names_and_parts_in_the_agents_order(tmp_path):
    rows = recorded("spread")
    keys = ("obs_n", "act_n", "rew_n", "new_obs_n", "done_n", "truncated_n")
    saved = [dict(zip(keys, (*row[:2], dict(reversed(row[2].items())), *row[3:6]), strict=True)) for row in rows]
    assert_joint(read(tmp_path, saved)[0], rows, names=agents_of(rows))


def test_shuffled_joint_rows_are_no_episodes_of_three_steps(tmp_path):
    rows = [(*row[:4], bool(row[5][0])) for row in in_arrays(recorded("spread"))]
    found, _ = converted(save(tmp_path, [rows[n] for n in np.random.default_rng(0).permutation(100)]))
    assert found["observations"].shape == (100, 3, 18) and found["terminals"].sum() == 5


@pytest.mark.parametrize("first", [slice(1), 0])
def test_an_agent_whose_action_is_one_number(tmp_path, first):
    rows = [
        (row[0], [row[0][0][first], *(own[:2] for own in row[3][1:])], row[2], row[3], False)
        for row in in_lists(recorded("spread"))
    ]
    found, _ = converted(save(tmp_path, rows))
    assert found["actions/0"].size == 100 and found["actions/2"].shape == (100, 2)


def test_minari_keeps_episodes_whole_where_an_agent_leaves(tmp_path):
    before, _ = converted(save(tmp_path, recorded("zombies")))
    reporter = Recorder(replaycli.Reporter())
    exported = replaycli.export(tmp_path / "converted.h5", tmp_path / "zombies-v0", to="minari", reporter=reporter)
    assert any("an agent leaves or joins after 5 rows" in warning for warning in reporter.warnings)
    after, _ = converted(exported.path)
    for name in ("episode_ids", "terminals", "observations/knight_0"):
        np.testing.assert_array_equal(after[name], before[name])
