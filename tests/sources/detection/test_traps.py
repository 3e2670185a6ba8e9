"""Buffers whose names, axes or values point the wrong way."""

import numpy as np
import pytest

import replaycli
from tests.homemade import (
    Memory,
    as_rows,
    assert_holds,
    columns_of,
    commands_in,
    converted,
    episodes_of,
    follows,
    ring,
    rollout,
    save,
)
from tests.sources.example_buffers import blank_oldest, in_turn, packed_with_goals, padded, without
from tests.support import run

STEPS = rollout("balance")
TASKS = ["balance", "swing", "walk", "grid"]


def finished(task, rows=200):
    episodes = episodes_of(rollout(task, rows))
    return episodes, [step for episode in episodes for step in episode]


@pytest.mark.sweep(1)
@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("seed", range(3))
def test_an_agent_that_favours_one_action_keeps_its_terminals(tmp_path, task, seed):
    steps = rollout(task, 300, seed=seed, habit=0.9)
    rows, _ = converted(save(tmp_path, as_rows(steps)))
    assert_holds(rows, steps, ordered=task != "grid")
    assert "next_actions" not in rows


@pytest.mark.sweep(1)
@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("dropped", [(), ("next_observations",)])
@pytest.mark.parametrize("counters", [{"index": 3}, {"pos": 5}, {"count": 30}, {"size": 8, "buffer_size": 200}])
def test_an_unrelated_counter_moves_and_drops_nothing(tmp_path, task, dropped, counters):
    steps = rollout(task)
    assert_holds(converted(save(tmp_path, without(columns_of(steps), *dropped) | counters))[0], steps)


def test_a_cursor_that_names_the_newest_row(tmp_path):
    stored, position = ring(as_rows(STEPS), 150)
    assert_holds(converted(save(tmp_path, Memory(rows=stored, ptr=position - 1, capacity=150)))[0], STEPS[50:])


def test_stale_rows_past_two_counters_are_left_out_with_a_warning(tmp_path):
    stale = columns_of(STEPS[:60] + rollout("balance", 140, seed=1))
    rows, said = converted(save(tmp_path, Memory(**stale, ptr=60, size=60, max_size=200)))
    assert_holds(rows, STEPS[:60])
    assert "not blank" in said


def test_what_was_in_the_memory_before_is_no_data(tmp_path):
    columns = columns_of(STEPS)
    columns["observations"][90:] = np.random.default_rng(0).random((110, 4)) * 1e20
    rows, said = converted(save(tmp_path, Memory(**columns, size=90, capacity=200)))
    assert_holds(rows, STEPS[:90])
    assert "not blank" not in said


def test_a_list_preallocated_with_rows_of_zeros(tmp_path):
    blank = (np.zeros(4, np.float32), 0, 0.0, np.zeros(4, np.float32), 1.0)
    rows, said = converted(save(tmp_path, as_rows(STEPS, "sarnm") + [blank] * 30))
    assert_holds(rows, STEPS)
    assert "taken to be unwritten" in said


def with_final_rows(episode, late_action, late_reward):
    truth, steps = columns_of(episode), len(episode)
    actions, rewards = np.eye(2)[truth["actions"]], truth["rewards"]
    return {
        "observation": np.vstack([truth["observations"], truth["next_observations"][-1:]]),
        "action": np.roll(np.vstack([actions, [0, 0]]), late_action, axis=0),
        "reward": np.roll([*rewards, 0], late_reward),
        "is_first": np.arange(steps + 1) == 0,
        "is_last": np.arange(steps + 1) == steps,
        "is_terminal": np.append(False, truth["terminals"]),
    }


@pytest.mark.sweep(2)
@pytest.mark.parametrize("late", [(1, 1), (0, 1), (0, 0)], ids=["Dreamer", "DreamerV3", "RLDS"])
@pytest.mark.parametrize("joined", [False, True])
def test_a_row_for_each_state(tmp_path, late, joined):
    episodes, steps = finished("balance")
    saved = [with_final_rows(episode, *late) for episode in episodes]
    saved = {key: np.concatenate([one[key] for one in saved]) for key in saved[0]} if joined else saved
    rows, _ = converted(save(tmp_path, saved))
    assert_holds(rows | {"actions": rows["actions"].argmax(axis=1)}, steps)
    assert "next_known" not in rows


def test_a_first_row_of_zeros_is_no_placeholder_if_the_dynamics_say_so(tmp_path):
    truth = columns_of(rollout("swing", 200, limit=200))
    truth["actions"][0], truth["rewards"][0] = 0, 0
    saved = {"observation": truth["observations"], "action": truth["actions"], "reward": truth["rewards"]}
    with pytest.raises(replaycli.LayoutError, match="could be") as refusal:
        converted(save(tmp_path, saved | {"discount": np.ones(200)}))
    assert run(*commands_in(refusal.value)[0]).exit_code == 0
    with replaycli.open(tmp_path / "converted.h5") as buffer:
        np.testing.assert_array_equal(buffer[:]["actions"], truth["actions"])


@pytest.mark.sweep(1)
@pytest.mark.parametrize(
    "actions", [np.random.default_rng(0).normal(size=(60, 3)), np.eye(3, dtype=int)[[0, 1, 2] * 20]]
)
def test_colour_channels_are_not_environments(tmp_path, actions):
    frames = (np.random.default_rng(0).normal(size=(60, 3, 8, 8)).cumsum(axis=0) * 3 + 128).astype(np.uint8)
    rows, _ = converted(save(tmp_path, {"observations": frames, "actions": actions}))
    np.testing.assert_array_equal(rows["observations"], frames)


@pytest.mark.sweep(1)
@pytest.mark.parametrize("length", [4, 22])
def test_episodes_of_one_length_are_not_environments(tmp_path, length):
    episodes = episodes_of(rollout("swing", 220, limit=length))
    saved = [tuple(columns_of(one)[name] for name in ("observations", "actions", "rewards")) for one in episodes]
    assert_holds(converted(save(tmp_path, saved))[0], [step for one in episodes for step in one])


@pytest.mark.sweep(1)
@pytest.mark.parametrize("shared", [0, 30])
def test_environments_in_turn_that_share_most_of_their_state(tmp_path, shared):
    lanes, steps = in_turn(shared)
    rows, _ = converted(save(tmp_path, as_rows(steps)))
    for number, lane in enumerate(lanes):
        assert_holds({name: values[60 * number : 60 * (number + 1)] for name, values in rows.items()}, lane)


def test_environments_in_turn_without_next_states_are_pointed_out(tmp_path):
    assert (
        "--pin environments=4" in converted(save(tmp_path, without(columns_of(in_turn(0)[1]), "next_observations")))[1]
    )


@pytest.mark.sweep(2)
@pytest.mark.parametrize("odd", [None, 2, np.nan])
@pytest.mark.parametrize("keys", [None, ("s", "a", "r", "s2", "done")])
def test_one_odd_value_in_a_flag_is_named_and_the_terminals_stay(tmp_path, odd, keys):
    saved = as_rows(STEPS)
    saved[3] = (*saved[3][:4], odd)
    rows, said = converted(save(tmp_path, [dict(zip(keys, row, strict=True)) for row in saved] if keys else saved))
    assert_holds(rows, STEPS)
    assert "neither 0 nor 1 in row 3" in said


@pytest.mark.sweep(2)
@pytest.mark.parametrize("place", [2, 4])
@pytest.mark.parametrize("odd", ["bad", (1, 2), {}])
@pytest.mark.parametrize("keys", [None, ("s", "a", "reward", "s2", "done")])
def test_a_value_that_is_no_number_is_an_error_with_its_row(tmp_path, place, odd, keys):
    saved = as_rows(STEPS, container=list)
    saved[3][place] = odd
    with pytest.raises(replaycli.InputError, match="row 3 "):
        converted(save(tmp_path, [dict(zip(keys, row, strict=True)) for row in saved] if keys else saved))


def test_a_flag_of_text_is_not_dropped_and_one_of_true_or_none_is_read(tmp_path):
    with pytest.raises(replaycli.LayoutError, match=r"slot 4 .* holds text"):
        converted(save(tmp_path, [(*step[:4], str(step[4])) for step in STEPS]))
    assert_holds(converted(save(tmp_path, [(*step[:4], step[4] or None) for step in STEPS]))[0], STEPS)


def test_a_flag_that_comes_with_a_score_is_offered(tmp_path):
    with pytest.raises(replaycli.LayoutError, match=r"slot 4\[0\] could be the flag") as refusal:
        converted(save(tmp_path, [(*step[:4], (step[4], number)) for number, step in enumerate(STEPS)]))
    assert_holds(converted(tmp_path / "old.pkl", map=commands_in(refusal.value)[0][-1])[0], STEPS)


def test_a_reward_that_is_not_finite_is_kept_with_a_warning(tmp_path):
    columns = columns_of(STEPS)
    columns["rewards"][17] = np.inf
    assert "infinity in row 17" in converted(save(tmp_path, columns))[1]


def test_a_mask_of_ones_beside_done_hides_no_terminal(tmp_path):
    saved = without(columns_of(STEPS), "terminals", "timeouts") | {"done": columns_of(STEPS)["terminals"]}
    assert_holds(converted(save(tmp_path, saved | {"mask": np.ones(200)}))[0], STEPS)


@pytest.mark.sweep(1)
@pytest.mark.parametrize("task", ["balance", "cards"])
@pytest.mark.parametrize("order", ["de", "ed"])
def test_terminated_beside_done(tmp_path, task, order):
    steps = rollout(task)
    flags = [{"d": step[4], "e": step[4] or step[5]} for step in steps]
    saved = [(*step[:4], *(flag[letter] for letter in order)) for step, flag in zip(steps, flags, strict=True)]
    assert_holds(converted(save(tmp_path, saved))[0], steps)


def test_two_flags_as_floats_invent_no_cost(tmp_path):
    rows, _ = converted(save(tmp_path, [(*step[:4], float(step[4]), float(step[5])) for step in STEPS]))
    assert_holds(rows, STEPS)
    assert "costs" not in rows


def test_rows_that_are_newest_first_keep_their_states_apart(tmp_path):
    rows, said = converted(save(tmp_path, as_rows(STEPS[::-1])))
    assert_holds(rows, STEPS[::-1], ordered=False)
    assert "newest first" in said and not follows(rows).any()
    with pytest.raises(replaycli.LayoutError, match="could be the observations"):
        converted(save(tmp_path, as_rows(rollout("swing")[::-1])))


def test_keys_that_collide_once_flattened_all_survive(tmp_path):
    keys = [("arm", 0), ("arm", 1), "arm/0", "arm_0", 7, "7"]

    def parts(state, order):
        return {key: state[:1] + keys.index(key) for key in keys[::order]}

    rows, _ = converted(save(tmp_path, [(parts(s, 1), a, r, parts(n, -1), d) for s, a, r, n, d, _ in STEPS]))
    names = [name for name in rows if name.startswith("observations/")]
    assert sorted(round(float(rows[name][0, 0])) for name in names) == list(range(6))
    np.testing.assert_array_equal(follows(rows), ~(rows["terminals"] | rows["timeouts"])[:-1])
    assert follows(rows).mean() > 0.9


def test_settings_that_point_back_at_their_parent(tmp_path):
    settings = Memory(lr=0.1)
    settings.parts = {f"part_{number}": Memory(parent=settings, size=[1, 2]) for number in range(40)}
    assert_holds(converted(save(tmp_path, columns_of(STEPS) | {"cfg": settings}))[0], STEPS)
    settings.parts = {"only": Memory(parent=settings)}
    assert_holds(converted(save(tmp_path, [(*row, {"env": settings}) for row in as_rows(STEPS)]))[0], STEPS)


def test_goal_columns_of_a_packed_row_are_no_action(tmp_path):
    rows, said = converted(save(tmp_path, packed_with_goals()))
    assert_holds(rows, finished("swing")[1])
    assert "leaves the columns 3:5 over" in said


@pytest.mark.sweep(1)
@pytest.mark.parametrize("cursor", [{"position": 3}, {}])
def test_a_ring_of_episodes_is_a_guess(tmp_path, cursor):
    episodes = [as_rows(one) for one in finished("swing")[0]]
    rows, said = converted(save(tmp_path, Memory(memory=episodes, capacity=len(episodes), **cursor)))
    np.testing.assert_array_equal(rows["observations"][0], episodes[cursor.get("position", 0)][0][0])
    assert "whose seam can't be seen" in said


def test_a_ring_of_interactions_that_chain_shows_its_seam(tmp_path):
    stored = as_rows(steps := rollout("swing", 100, limit=100))
    interactions = [stored[start : start + 10] for start in range(0, 100, 10)]
    assert_holds(converted(save(tmp_path, interactions[6:] + interactions[:6]))[0], steps, ordered=False)


@pytest.mark.sweep(1)
@pytest.mark.parametrize(("key", "inverted"), [("valid", False), ("mask", False), ("padded", True)])
def test_a_column_that_marks_padding(tmp_path, key, inverted):
    episodes, steps = finished("grid")
    columns = [columns_of(one) | {key: np.ones(len(one), bool)} for one in episodes]
    saved = {name: np.array([np.pad(one[name], (0, 22 - len(one[name]))) for one in columns]) for name in columns[0]}
    assert_holds(converted(save(tmp_path, saved | {key: saved[key] ^ inverted}))[0], steps)


def test_final_states_in_an_array_of_their_own(tmp_path):
    _, steps = finished("swing", 88)
    truth = {name: np.concatenate([values, np.zeros_like(values)]) for name, values in columns_of(steps).items()}
    saved = {"_obs": truth["observations"], "_action": truth["actions"], "_reward": truth["rewards"], "idx": 88}
    assert_holds(converted(save(tmp_path, saved | {"_last_obs": truth["next_observations"][21::22]}))[0], steps)


def test_a_late_first_terminal_and_a_late_fault_are_seen(tmp_path, monkeypatch):
    monkeypatch.setattr("replaycli.sources.detection.priors.SAMPLE_ROWS", 64)
    steps = [(*step[:4], step[5], False) for step in rollout("swing", 400, limit=150)]
    assert_holds(converted(save(tmp_path, as_rows(steps, "sarnm")))[0], steps)
    # In the sample, this could be the flag. Only the audit sees it set where the states go on.
    saved = [(*step[:4], row > 100 and row % 9 == 0) for row, step in enumerate(rollout("swing", 400, limit=70))]
    with pytest.raises(replaycli.LayoutError, match="where the states go on"):
        converted(save(tmp_path, saved))


@pytest.mark.sweep(1)
@pytest.mark.parametrize("task", ["balance", "walk"])
def test_a_constant_setting_is_not_taken_for_the_reward(tmp_path, task):
    steps = rollout(task, 60)
    try:
        rewards = converted(save(tmp_path, [(*step[:4], 0.5) for step in steps]))[0]["rewards"]
    except replaycli.LayoutError as refusal:
        assert "obs,action,reward,next_obs,slot_4" in str(refusal)
    else:
        np.testing.assert_array_equal(rewards, columns_of(steps)["rewards"])


@pytest.mark.sweep(1)
@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("key", ["{name}_{number}", "ep{number}_{name}", "{name}{number}"])
@pytest.mark.parametrize("dropped", [(), ("next_observations",)])
def test_numbers_in_the_keys_count_episodes(tmp_path, task, key, dropped):
    episodes, steps = finished(task, 300)
    saved = {
        key.format(name=name, number=number): values
        for number, episode in enumerate(episodes)
        for name, values in without(columns_of(episode), *dropped).items()
    }
    assert_holds(converted(save(tmp_path, dict(sorted(saved.items()))))[0], steps)


def test_numbers_in_the_keys_may_count_dimensions_or_times(tmp_path):
    columns = columns_of(steps := rollout("walk"))
    spread = {
        f"{name}_{number}": values
        for name in ("observations", "actions", "next_observations")
        for number, values in enumerate(columns[name].T)
    }
    assert_holds(converted(save(tmp_path, spread | {key: columns[key] for key in ("rewards", "terminals")}))[0], steps)
    timed = {"s0": columns["observations"], "a0": columns["actions"], "r1": columns["rewards"]}
    timed |= {"s1": columns["next_observations"], "a1": np.roll(columns["actions"], -1, axis=0)}
    rows, _ = converted(save(tmp_path, timed))
    for name in ("observations", "actions", "rewards", "next_observations"):
        np.testing.assert_array_equal(rows[name], columns[name])


def test_a_third_camera_is_not_the_next_state(tmp_path):
    columns = columns_of(steps := rollout("walk"))
    cameras = {f"obs_{number}": columns["observations"] * (number + 1) for number in range(3)}
    rows, _ = converted(save(tmp_path, cameras | without(columns, "observations", "next_observations")))
    assert_holds(rows, steps)
    np.testing.assert_array_equal(rows["obs_2"], cameras["obs_2"])


@pytest.mark.sweep(1)
@pytest.mark.parametrize("stays", [1, 2, 3])
def test_the_oldest_rows_of_a_ring_may_be_all_zeros(tmp_path, stays):
    saved, rows = blank_oldest(stays)
    found, said = converted(save(tmp_path, saved))
    assert found["observations"].tolist() == [row[0] for row in rows]
    assert "may be unwritten" in said


def test_dead_ends_show_the_flag_in_shuffled_rows(tmp_path):
    # A walk between a hole at 0 and a distant goal. The mask looks like a reward, and the rare reward like `done`.
    rng, state, saved = np.random.default_rng(0), 1, []
    for action in (rng.random(1200) < 0.5).astype(int).tolist():
        after = state + 2 * action - 1
        saved.append((state, action, float(0 < after < 8), after, float(after == 8)))
        state = after if 0 < after < 8 else 1
    saved = [saved[row] for row in rng.permutation(len(saved))]
    try:
        rewards = converted(save(tmp_path, saved))[0]["rewards"]
    except replaycli.LayoutError as refusal:
        assert "obs,action,mask,next_obs,reward" in str(refusal)
    else:
        assert rewards.tolist() == [row[4] for row in saved]


@pytest.mark.sweep(1)
@pytest.mark.parametrize("task", ["balance", "swing"])
def test_an_empty_numbered_episode_loses_no_other(tmp_path, task):
    episodes, steps = finished(task, 300)
    saved = {f"{name}_{n}": values for n, one in enumerate(episodes) for name, values in columns_of(one).items()}
    saved |= {f"{name}_{len(episodes)}": values[:0] for name, values in columns_of(steps).items()}
    assert_holds(converted(save(tmp_path, saved))[0], steps)


def test_numbers_with_different_roles_are_times_in_shuffled_rows_too(tmp_path):
    columns = columns_of(rollout("walk"))
    order = np.random.default_rng(0).permutation(len(columns["rewards"]))
    keys = {"s0": "observations", "a0": "actions", "r0": "rewards", "s1": "next_observations"}
    saved = {key: columns[name][order] for key, name in keys.items()} | {"a1": columns["actions"][order - 1]}
    rows, _ = converted(save(tmp_path, saved))
    for key, name in keys.items():
        np.testing.assert_array_equal(rows[name], saved[key])


def test_a_column_that_numbered_episodes_share_stays_in_the_rows(tmp_path):
    columns = [columns_of(rollout("swing", 20, seed=seed)) for seed in range(3)]
    saved = {f"{name}_{n}": one[name] for n, one in enumerate(columns) for name in ("observations", "actions")}
    path = save(tmp_path, saved | {"score": (score := columns[0]["rewards"])})
    np.testing.assert_array_equal(converted(path)[0]["score"], np.tile(score, 3))
    np.testing.assert_array_equal(converted(path, map="reward=score")[0]["rewards"], np.tile(score, 3))


def test_a_short_blank_tail_past_a_cursor_is_left_out_with_a_warning(tmp_path):
    columns = columns_of(steps := rollout("grid"))
    rows, said = converted(save(tmp_path, padded(columns) | {"ptr": len(steps)}))
    assert_holds(rows, steps, ordered=False)
    assert "--pin written=all keeps them" in said


@pytest.mark.parametrize("after", [0, 4])
def test_a_crash_just_before_the_only_end_does_not_move_its_flag(tmp_path, after):
    time = np.r_[0:96, 0:after] / 96
    states = np.stack([time, time**2, -time, np.zeros_like(time), np.zeros_like(time)], 1)
    states[94, 3] = states[95, 4] = 1
    rows = {"state": states, "action": np.arange(len(time)) % 3, "reward": time, "done": np.arange(len(time)) == 95}
    assert np.flatnonzero(converted(save(tmp_path, rows))[0]["terminals"]).tolist() == [95]


def test_episodes_of_unnamed_columns_are_not_four_rows_of_vectors(tmp_path):
    rng = np.random.default_rng(0)
    lengths = [7, 6, 11, 7, 4, 3, 7, 2, 9, 5]
    episodes = [(*rng.integers(4, size=(2, n)).tolist(), [0.0] * n, [False] * (n - 1) + [True]) for n in lengths]
    with pytest.raises(replaycli.LayoutError, match="10 episodes"):
        converted(save(tmp_path, episodes))


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_slot_that_only_late_episodes_have(tmp_path):
    rng = np.random.default_rng(0)
    episodes = [
        (rng.normal(size=(n, 17)), rng.normal(size=(n, 3)), rng.normal(size=n), np.arange(n) == n - 1)
        for n in rng.integers(2, 70, 450)
    ]
    episodes[301:] = [(*own, rng.normal(size=len(own[0]))) for own in episodes[301:]]
    rows, _ = converted(save(tmp_path, episodes))
    assert np.array_equal(rows["rewards"], np.concatenate([own[2] for own in episodes]))
    assert np.count_nonzero(~np.isnan(rows["slot_4"])) == sum(len(own[4]) for own in episodes[301:])
