"""The general reader: rows, columns and episodes at any nesting, in any container."""

import json
import pickle
from collections import deque, namedtuple

import h5py
import numpy as np
import pandas as pd
import pytest

import replaycli
from tests.homemade import Memory, as_rows, assert_holds, columns_of, converted, episodes_of, ring, rollout, save

Step = namedtuple("Step", "state action mask next_state reward")
SPELLINGS = [
    ("observations", "actions", "rewards", "next_observations", "terminals"),
    ("state", "action", "reward", "next_state", "done"),
    ("obs_buf", "act_buf", "rew_buf", "obs2_buf", "done_buf"),
    ("obs1_buf", "acts_buf", "rews_buf", "obs2_buf", "done_buf"),
    ("obs0", "actions", "rewards", "obs1", "terminals1"),
    ("state_memory", "action_memory", "reward_memory", "new_state_memory", "terminal_memory"),
    ("_observations", "_actions", "_rewards", "_next_obs", "_terminals"),
    ("obses", "actions", "rewards", "next_obses", "dones"),
    ("s", "a", "r", "s_", "dw"),
    ("s_t", "a_t", "r_t", "s_tp1", "isDone"),
    ("before", "acs", "rews", "later", "dones"),
]


def five(steps, names=SPELLINGS[0], kind=np.array):
    return {name: kind(values) for name, values in zip(names, zip(*steps, strict=True), strict=False)}


def finished(task, rows=200):
    episodes = episodes_of(rollout(task, rows))
    return episodes, [step for episode in episodes for step in episode]


def with_final_state(episode):
    return np.array([*(step[0] for step in episode), episode[-1][3]])


def padded(values, length, fill=0):
    values = np.asarray(values)
    return np.concatenate([values, np.full((length - len(values), *values.shape[1:]), fill, values.dtype)])


@pytest.mark.sweep(1)
@pytest.mark.parametrize("names", SPELLINGS, ids=lambda names: names[0])
@pytest.mark.parametrize("kind", [np.array, list, deque])
def test_named_columns(tmp_path, names, kind):
    steps = rollout("balance")
    assert_holds(converted(save(tmp_path, five(steps, names, kind)))[0], steps)


@pytest.mark.sweep(1)
@pytest.mark.parametrize("task", ["balance", "swing", "walk", "grid"])
@pytest.mark.parametrize("kind", [np.array, list, tuple])
@pytest.mark.parametrize("outer", [tuple, list])
def test_unnamed_columns(tmp_path, task, kind, outer):
    steps = rollout(task)
    assert_holds(converted(save(tmp_path, outer(five(steps, kind=kind).values())))[0], steps)


@pytest.mark.sweep(1)
@pytest.mark.parametrize("task", ["balance", "swing", "walk", "grid"])
@pytest.mark.parametrize("kind", [np.array, list])
@pytest.mark.parametrize(
    "arrange",
    [
        pytest.param(lambda episodes, kind: [five(one, kind=kind) for one in episodes], id="dicts of columns"),
        pytest.param(lambda episodes, kind: [Memory(**five(one, kind=kind)) for one in episodes], id="objects"),
        pytest.param(
            lambda episodes, kind: [list(five(one, kind=kind).values()) for one in episodes], id="lists of columns"
        ),
        pytest.param(lambda episodes, kind: [as_rows(one) for one in episodes], id="lists of rows"),
        pytest.param(
            lambda episodes, kind: [Memory(steps=as_rows(one), total=1.5) for one in episodes], id="objects with rows"
        ),
        pytest.param(lambda episodes, kind: [(as_rows(one), 1.5) for one in episodes], id="rows and a return"),
        pytest.param(
            lambda episodes, kind: [[dict(zip(SPELLINGS[1], step, strict=False)) for step in one] for one in episodes],
            id="lists of dicts",
        ),
        pytest.param(
            lambda episodes, kind: {
                f"ep{n}": five(episodes[n], kind=kind) for n in sorted(range(len(episodes)), key=str)
            },
            id="numbered keys",
        ),
        pytest.param(
            lambda episodes, kind: (
                {name: [five(one, kind=kind)[name] for one in episodes] for name in SPELLINGS[0]}
                | {"lengths": [len(one) for one in episodes]}
            ),
            id="columns of episodes",
        ),
        pytest.param(
            lambda episodes, kind: tuple([five(one, kind=kind)[name] for one in episodes] for name in SPELLINGS[0]),
            id="unnamed columns of episodes",
        ),
    ],
)
def test_episodes(tmp_path, task, kind, arrange):
    episodes, steps = finished(task, 300)
    assert_holds(converted(save(tmp_path, arrange(episodes, kind)))[0], steps)


@pytest.mark.sweep(1)
@pytest.mark.parametrize("task", ["balance", "swing"])
@pytest.mark.parametrize("order", ["sar", "asr", "sa"])
@pytest.mark.parametrize("named", [False, True])
def test_episodes_with_a_final_state(tmp_path, task, order, named):
    episodes, steps = finished(task)
    saved = []
    for episode in episodes:
        columns = {
            "s": with_final_state(episode),
            "a": columns_of(episode)["actions"],
            "r": columns_of(episode)["rewards"],
        }
        saved.append({key: columns[key] for key in order} if named else tuple(columns[key] for key in order))
    rows, _ = converted(save(tmp_path, saved))
    assert_holds(rows, steps, without=("terminals",) if "r" in order else ("terminals", "rewards"))
    assert "next_known" not in rows


@pytest.mark.sweep(1)
@pytest.mark.parametrize("order", ["sa", "sar", "sard"])
def test_episodes_without_next_states_borrow_nothing(tmp_path, order):
    episodes, steps = finished("balance")
    rows, _ = converted(save(tmp_path, [as_rows(episode, order) for episode in episodes]))
    assert_holds(
        rows, steps, without=[name for name in ("rewards", "terminals") if name[0].replace("t", "d") not in order]
    )
    last = np.cumsum([len(episode) for episode in episodes]) - 1
    np.testing.assert_array_equal(np.flatnonzero(~rows["next_known"]), last)
    np.testing.assert_array_equal(rows["next_observations"][last], rows["observations"][last])


@pytest.mark.sweep(1)
@pytest.mark.parametrize("task", ["balance", "swing"])
def test_arrays_of_padded_episodes(tmp_path, task):
    episodes, steps = finished(task)
    saved = {name: np.array([padded(five(one)[name], 22) for one in episodes]) for name in SPELLINGS[0]}
    assert_holds(converted(save(tmp_path, saved | {"lengths": np.array([len(one) for one in episodes])}))[0], steps)
    assert_holds(converted(save(tmp_path, saved))[0], steps)


@pytest.mark.sweep(1)
@pytest.mark.parametrize("as_list", [False, True])
@pytest.mark.parametrize("task", ["balance", "swing"])
def test_parallel_environments_along_an_axis(tmp_path, task, as_list):
    lanes = [rollout(task, 50, seed=seed) for seed in range(4)]
    saved = {name: np.stack([five(lane)[name] for lane in lanes], axis=1) for name in SPELLINGS[0]}
    rows, said = converted(save(tmp_path, list(zip(*saved.values(), strict=True)) if as_list else saved))
    for number, lane in enumerate(lanes):
        assert_holds({name: values[50 * number : 50 * (number + 1)] for name, values in rows.items()}, lane)
    assert "4 parallel environments" in said


@pytest.mark.sweep(1)
@pytest.mark.parametrize("added", [90, 150, 200])
@pytest.mark.parametrize("counters", ["ptr size", "idx full", "mem_cntr", ""])
def test_preallocated_columns(tmp_path, added, counters):
    steps = rollout("balance" if counters else "swing", added)
    stored = ring(steps, 150)[0] if added > 150 else steps
    columns = {name: padded(values, 150) for name, values in five(stored, SPELLINGS[1]).items()}
    columns["not_done"] = padded(1.0 - columns.pop("done")[: len(stored), None], 150)
    known = {"ptr": added % 150, "idx": added % 150, "size": len(stored), "full": added >= 150, "mem_cntr": added}
    saved = Memory(**columns, max_size=150, **{name: known[name] for name in counters.split()})
    assert_holds(converted(save(tmp_path, saved))[0], steps[-150:])


def test_unwritten_rows_that_hold_garbage(tmp_path):
    steps = rollout("swing", 90)
    columns = {name: padded(values, 150, fill=1) for name, values in five(steps).items()}
    assert_holds(converted(save(tmp_path, Memory(**columns, idx=90, full=False)))[0], steps)
    assert_holds(converted(save(tmp_path, Memory(**columns, size=90, capacity=150)))[0], steps)


def test_a_counter_that_is_no_row_count(tmp_path):
    steps = rollout("swing")
    assert_holds(converted(save(tmp_path, five(steps) | {"count": 9, "size": 64, "length": 22}))[0], steps)


def test_columns_in_wrappers_of_their_own(tmp_path):
    steps = rollout("balance")
    saved = Memory(**{name: Memory(maxlen=500, data=values) for name, values in five(steps, kind=deque).items()})
    assert_holds(converted(save(tmp_path, saved))[0], steps)


@pytest.mark.sweep(1)
@pytest.mark.parametrize(
    "ends",
    [
        lambda last: {"episode_starts": np.roll(last, 1)},
        lambda last: {"episode_ends": np.flatnonzero(last) + 1},
        lambda last: {"episode_lengths": np.diff(np.flatnonzero(last), prepend=-1)},
        lambda last: {"episode_id": np.cumsum(last) - last},
        lambda last: {"timeouts": last},
    ],
)
def test_ways_to_mark_episodes(tmp_path, ends):
    _, steps = finished("swing")
    truth = columns_of(steps)
    np.savez(tmp_path / "old.npz", obs=truth["observations"], acts=truth["actions"], **ends(truth["timeouts"]))
    rows, _ = converted(tmp_path / "old.npz")
    assert_holds(rows, steps, without=["rewards"])
    np.testing.assert_array_equal(rows["next_known"], ~truth["timeouts"])


@pytest.mark.sweep(1)
@pytest.mark.parametrize("order", ["sarn", "sarnd", "sardn", "snard", "sanrd"])
@pytest.mark.parametrize("task", ["balance", "swing", "walk"])
def test_packed_rows(tmp_path, order, task):
    steps = rollout(task)
    np.save(tmp_path / "old.npy", [np.hstack(row) for row in as_rows(steps, order)])
    try:
        rows, _ = converted(tmp_path / "old.npy")
    except replaycli.LayoutError:
        assert task == "walk"
    else:
        assert_holds(rows, steps, without=[] if "d" in order else ["terminals"])


def test_column_ranges_and_keys_in_map(tmp_path):
    steps = rollout("swing")
    np.save(tmp_path / "old.npy", [np.hstack((*row, 7)) for row in as_rows(steps, "rans")])
    rows, _ = converted(tmp_path / "old.npy", map="reward=0,action=1,next_obs=2:5,observations=5:-1")
    assert_holds(rows, steps)
    assert (rows["slot_8"] == 7).all()
    path = save(tmp_path, five(steps, ("p", "q", "gain", "w", "end")))
    assert_holds(converted(path, map="obs=p,action=q,reward=gain,next_obs=w,done=end")[0], steps)


def test_a_mask_before_the_reward(tmp_path):
    steps = [(*step[:2], float(np.abs(step[3]).sum()), *step[3:]) for step in rollout("balance")]
    assert_holds(converted(save(tmp_path, [Step(s, a, int(not d), n, r) for s, a, r, n, d, _ in steps]))[0], steps)


@pytest.mark.sweep(1)
@pytest.mark.parametrize("task", ["balance", "swing", "walk"])
def test_the_following_action_is_an_extra(tmp_path, task):
    steps = rollout(task)
    saved = [(*step[:5], then[1]) for step, then in zip(steps, steps[1:] + steps[:1], strict=True)]
    rows, _ = converted(save(tmp_path, saved))
    assert_holds(rows, steps)
    np.testing.assert_array_equal(rows["next_actions"][:-1], rows["actions"][1:])


@pytest.mark.campaign
@pytest.mark.parametrize("task", ["balance", "swing", "walk"])
def test_n_step_columns_stay_extras(tmp_path, task):
    steps = rollout(task)
    later = steps[2:] + steps[-1:] * 2
    rows, _ = converted(save(tmp_path, [(*step[:5], *then[2:5]) for step, then in zip(steps, later, strict=True)]))
    assert_holds(rows, steps)
    assert "costs" not in rows and {"slot_5", "slot_6", "slot_7"} <= set(rows)


def test_a_buffer_beside_its_n_step_window(tmp_path):
    steps = rollout("walk")
    rows, said = converted(save(tmp_path, Memory(n_step_buffer=deque(as_rows(steps[-3:]), 3), memory=as_rows(steps))))
    assert_holds(rows, steps)
    assert "n_step_buffer" in said


def test_states_and_actions_alone(tmp_path):
    truth = columns_of(rollout("swing", 100, limit=100))
    for saved in [
        (truth["observations"], truth["actions"]),
        list(zip(truth["observations"], truth["actions"], strict=True)),
    ]:
        rows, said = converted(save(tmp_path, saved))
        np.testing.assert_array_equal(rows["actions"], truth["actions"])
        assert "rewards" not in rows and "can't be seen" in said


def write_hdf5(path, columns):
    with h5py.File(path, "w") as file:
        file.update(columns)


def write_npy(path, value):
    with path.open("wb") as file:
        np.save(file, value)


def write_npz(path, columns, write=np.savez_compressed):
    with path.open("wb") as file:
        write(file, **columns)


def write_folder(path, columns):
    path.mkdir()
    for name, values in columns.items():
        np.save(path / f"run_1_{name}.npy", values)


def structured(columns):
    rows = np.zeros(200, [(name, values.dtype, values.shape[1:]) for name, values in columns.items()])
    for name, values in columns.items():
        rows[name] = values
    return rows


def flat_frame(columns):
    parts = [
        pd.DataFrame(values).add_prefix(f"{name}_") if values.ndim > 1 else pd.DataFrame({name: values})
        for name, values in columns.items()
    ]
    return pd.concat(parts, axis=1)


@pytest.mark.sweep(1)
@pytest.mark.parametrize(
    "write",
    [
        write_hdf5,
        write_npz,
        write_npy,
        write_folder,
        lambda path, columns: write_npz(path, columns, np.savez),
        lambda path, columns: write_npz(path, {"arr_0": columns}),
        lambda path, columns: write_npz(path, {f"arr_{n}": values for n, values in enumerate(columns.values())}),
        lambda path, columns: write_npz(path, {name: np.asfortranarray(values) for name, values in columns.items()}),
        lambda path, columns: write_npy(path, structured(columns)),
        lambda path, columns: write_npy(path, np.array(list(zip(*columns.values(), strict=True)), object)),
        lambda path, columns: write_hdf5(path, {"steps": structured(columns)}),
        lambda path, columns: write_hdf5(path, {"buffer": np.void(pickle.dumps(columns))}),
        lambda path, columns: write_hdf5(
            path, {name: values.astype(values.dtype.newbyteorder(">")) for name, values in columns.items()}
        ),
        lambda path, columns: path.write_text(json.dumps({name: values.tolist() for name, values in columns.items()})),
        lambda path, columns: path.write_bytes(b"".join(map(pickle.dumps, zip(*columns.values(), strict=True)))),
        lambda path, columns: pd.DataFrame({name: list(values) for name, values in columns.items()}).to_pickle(path),
        lambda path, columns: pd.DataFrame(zip(*columns.values(), strict=True)).to_pickle(path),
        lambda path, columns: flat_frame(columns).to_pickle(path),
        lambda path, columns: flat_frame(columns).astype(float).to_csv(path, index=False),
        lambda path, columns: flat_frame(columns).astype(float).to_csv(path, sep=";", decimal=",", encoding="utf-16"),
    ],
)
def test_containers(tmp_path, write):
    steps = rollout("balance")
    write(tmp_path / "old", five(steps))
    assert_holds(converted(tmp_path / "old")[0], steps)


def test_a_folder_of_episodes_in_natural_order(tmp_path):
    episodes, steps = finished("balance", 300)
    (tmp_path / "old").mkdir()
    (tmp_path / "old" / "notes.txt").write_text("a random policy")
    for number, episode in enumerate(episodes):
        np.savez(tmp_path / "old" / f"episode_{number}.npz", **five(episode))
    rows, said = converted(tmp_path / "old")
    assert_holds(rows, steps)
    assert "notes" in said
    (tmp_path / "old" / "episode_3.npz").write_bytes(b"")
    with pytest.raises(replaycli.InputError, match="episode_3"):
        converted(tmp_path / "old")


@pytest.mark.parametrize("write", [write_hdf5, write_npz, lambda path, columns: write_npy(path, structured(columns))])
def test_a_truncated_container(tmp_path, write):
    path = tmp_path / "old"
    write(path, five(rollout("balance")))
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(replaycli.InputError, match="truncated"):
        converted(path)


def test_columns_of_unlike_lengths_are_named(tmp_path):
    columns = five(rollout("swing"))
    with pytest.raises(replaycli.InputError, match="rewards has 190 rows, where others have 200"):
        converted(save(tmp_path, columns | {"rewards": columns["rewards"][:190]}))
    episodes = [{"obs": with_final_state(one), "act": five(one)["actions"]} for one in finished("swing")[0]]
    episodes[2]["obs"] = episodes[2]["obs"][:-1]
    with pytest.raises(replaycli.InputError, match="episode 2 has 22 of them for 22 steps"):
        converted(save(tmp_path, episodes))


def test_a_refusal_shows_the_structure(tmp_path):
    write_hdf5(tmp_path / "old", {"run/images": np.zeros((30, 4, 4, 3)), "run/torque": np.ones(30)})
    with pytest.raises(replaycli.LayoutError, match=r"(?s)torque: float64 \(30,\).*--select.*--map"):
        converted(tmp_path / "old")
    assert len(converted(tmp_path / "old", map="obs=images,action=torque")[0]["actions"]) == 30


def test_n_step_rows_are_not_taken_for_environments_in_turn(tmp_path):
    steps = rollout("swing", 100, limit=100)
    steps = [(*step[:3], then[3], *step[4:]) for step, then in zip(steps, steps[2:], strict=False)]
    rows, said = converted(save(tmp_path, as_rows(steps)))
    assert_holds(rows, steps, ordered=False)
    assert "n-step" in said and not rows["timeouts"].any()


def test_windows_of_rows_give_each_row_once(tmp_path):
    steps = rollout("balance")
    stored = [dict(zip((*SPELLINGS[1][:4], "is_state_terminal"), step, strict=False)) for step in steps]
    for size in (1, 3):
        assert_holds(converted(save(tmp_path, deque(stored[row : row + size] for row in range(200))))[0], steps)


@pytest.mark.parametrize("inverted", [False, True])
def test_a_second_flag_without_time_limits_gives_the_terminals(tmp_path, inverted):
    steps = rollout("balance", 300)
    truth, name = columns_of(steps), "not_dones" if inverted else "done"
    saved = five(steps, SPELLINGS[7][:4]) | {
        name: truth["terminals"] | truth["timeouts"],
        f"{name}_no_max": truth["terminals"],
    }
    saved |= {key: ~values for key, values in saved.items() if key.startswith("not_")}
    assert_holds(converted(save(tmp_path, saved))[0], steps)


def test_a_done_that_marks_first_rows_is_moved_back(tmp_path):
    steps = list(rollout("walk", 300, limit=1000))
    saved = five(steps, ("obs", "actions", "rewards"))
    rows, said = converted(save(tmp_path, saved | {"dones": np.append(False, columns_of(steps)["terminals"][:-1])}))
    assert_holds(rows, steps)
    assert "moved back" in said
    assert_holds(converted(save(tmp_path, saved | {"dones": columns_of(steps)["terminals"]}))[0], steps)


def test_arrays_saved_one_after_another(tmp_path):
    steps = rollout("balance")
    with (tmp_path / "old").open("wb") as file:
        for values in five(steps).values():
            np.save(file, values)
    assert_holds(converted(tmp_path / "old")[0], steps)


def test_a_probability_is_not_taken_for_the_reward(tmp_path):
    saved = [(s, a, 0.4 + abs(s[0]), r, n) for s, a, r, n, _, _ in rollout("balance")]
    with pytest.raises(replaycli.LayoutError, match="could be the reward"):
        converted(save(tmp_path, saved))


def test_an_agent_s_own_state_and_actions_are_not_the_buffer(tmp_path):
    steps = rollout("walk")
    agent = Memory(state=steps[-1][0], action=steps[-1][1], rewards=[1.0] * 30, replay=Memory(memory=as_rows(steps)))
    assert_holds(converted(save(tmp_path, agent))[0], steps)


def test_returns_are_not_rewards(tmp_path):
    episodes, steps = finished("balance")
    returns = [float(len(episode)) for episode in episodes]
    nested = {name: [five(episode)[name] for episode in episodes] for name in ("observations", "actions")}
    rows, _ = converted(save(tmp_path, nested | {"rewards": returns}))
    assert_holds(rows, steps, without=["rewards", "terminals"])
    flat, said = converted(save(tmp_path, five(steps, SPELLINGS[0][:2]) | {"rewards": returns}))
    assert "rewards" not in rows and "rewards" not in flat and "kept as metadata" in said


def test_a_last_row_with_only_the_final_state(tmp_path):
    episodes, steps = finished("balance")
    rows, _ = converted(save(tmp_path, [[*as_rows(one, "sar"), (one[-1][3], None, None)] for one in episodes]))
    assert_holds(rows, steps, without=["terminals"])
    assert "next_known" not in rows


def test_counters_before_the_state(tmp_path):
    episodes, steps = finished("balance")
    saved = [(number, step, *row) for number, one in enumerate(episodes) for step, row in enumerate(as_rows(one))]
    rows, _ = converted(save(tmp_path, saved))
    assert_holds(rows, steps)
    np.testing.assert_array_equal(rows["slot_1"], rows["episode_steps"])


def test_rows_whose_vectors_are_spread_out(tmp_path):
    steps = rollout("balance")
    assert_holds(converted(save(tmp_path, [np.hstack(row).tolist() for row in as_rows(steps)]))[0], steps)
    rows, _ = converted(save(tmp_path, [[*step[0].tolist(), step[1]] for step in steps]), map="obs=0:4,action=4")
    np.testing.assert_array_equal(rows["observations"], columns_of(steps)["observations"])
