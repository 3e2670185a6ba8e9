"""Whole buffer objects, pairs of lists, and lists of episodes."""

import shutil
from collections import deque, namedtuple

import numpy as np
import pytest

import replaycli
from tests.homemade import (
    Memory,
    as_rows,
    assert_holds,
    columns_of,
    converted,
    episodes_of,
    follows,
    ring,
    rollout,
    save,
)
from tests.support import DATA

Trajectory = namedtuple("Trajectory", "states actions times length")
FILES = [path for path in sorted((DATA / "homemade").iterdir()) if not path.name.endswith(".truth.npz")]


@pytest.mark.sweep(1)
@pytest.mark.parametrize("path", FILES, ids=lambda path: path.name)
def test_files_from_homemade_buffers(tmp_path, path):
    rows, _ = converted(tmp_path / shutil.copy(path, tmp_path))
    truth = dict(np.load(path.with_name(path.name.split(".")[0] + ".truth.npz")))
    if "episode_ends" in truth:
        np.testing.assert_array_equal(~follows(rows), truth.pop("episode_ends")[:-1])
    for name, values in truth.items():
        if name.startswith("any/"):
            assert any(np.array_equal(found, values) for found in rows.values()), name
        else:
            np.testing.assert_allclose(rows[name], values, rtol=1e-9, err_msg=name)


@pytest.mark.sweep(1)
@pytest.mark.parametrize("added", [150, 151, 163, 299, 300, 420])
@pytest.mark.parametrize("cursor", ["position", "_next_idx", "mem_cntr"])
def test_a_ring_is_unrolled_at_its_cursor(tmp_path, added, cursor):
    steps = rollout("balance", added)
    stored, position = ring(as_rows(steps, "sarnm"), 150)
    memory = Memory(capacity=150, buffer=stored, **{cursor: added if cursor == "mem_cntr" else position})
    assert_holds(converted(save(tmp_path, memory))[0], steps[-150:])


def test_a_counter_that_is_no_cursor_moves_nothing(tmp_path):
    steps = rollout("swing")
    assert_holds(converted(save(tmp_path, Memory(buffer=as_rows(steps), index=7)))[0], steps)


def sum_tree(leaves, capacity, root):
    nodes = np.zeros(2 * capacity - 1)
    nodes[capacity - 1 : capacity - 1 + len(leaves)] = leaves
    for parent in range(capacity - 2, -1, -1):
        nodes[parent] = nodes[2 * parent + 1] + nodes[2 * parent + 2]
    return [0.0] * root + nodes.tolist()


@pytest.mark.sweep(1)
@pytest.mark.parametrize(("capacity", "root"), [(256, 1), (256, 0), (150, 0)])
def test_priorities_come_from_the_sum_tree_and_turn_with_the_ring(tmp_path, capacity, root):
    steps, priorities = rollout("walk", 200), np.random.default_rng(0).uniform(0.1, 5, 200)
    stored, position = ring(as_rows(steps), 150)
    tree = Memory(tree=sum_tree(ring(list(priorities**0.7), 150)[0], capacity, root), data=stored, write=position)
    rows, said = converted(save(tmp_path, Memory(tree=tree, alpha=0.7)))
    assert_holds(rows, steps[50:])
    np.testing.assert_allclose(rows["priorities"], priorities[50:])
    assert "leaf ** (1 / alpha)" in said


def test_a_sum_tree_without_alpha_gives_no_priorities(tmp_path):
    data = np.zeros(64, object)
    for number, row in enumerate(as_rows(rollout("walk", 40))):
        data[number] = row
    rows, said = converted(save(tmp_path, Memory(tree=np.array(sum_tree([2.0] * 40, 64, 0)), data=data, write=40)))
    assert "priorities" not in rows and rows["sum_tree_leaves"].tolist() == [2.0] * 40
    assert "no alpha" in said and "24 unfilled slots" in said


@pytest.mark.sweep(1)
@pytest.mark.parametrize("goals", [True, False])
def test_a_goal_deque_is_the_partition(tmp_path, goals):
    steps = rollout("walk" if goals else "swing")
    parts = [[row for row in as_rows(steps, "sardn") if (row[2] > 0) == rare] for rare in (False, True)]
    rows, _ = converted(save(tmp_path, Memory(buffer_goal=deque(parts[1]), buffer=deque(parts[0]))))
    assert rows["partition"].tolist() == [False] * len(parts[0]) + [True] * len(parts[1])
    assert not rows["timeouts"].any() and "costs" not in rows


@pytest.mark.sweep(1)
@pytest.mark.parametrize("container", [tuple, list])
def test_the_two_pairs_hold_a_constraint_signal(tmp_path, container):
    stored = as_rows(rollout("walk"), "sarnm")
    flags = np.zeros(1000)
    flags[:200] = [row[2] for row in stored]
    apart = [[row for row in stored if row[2] == signal] for signal in (0, 1)]
    for pair, signal in [((stored, flags), flags[:200]), (apart, np.sort(flags[:200]))]:
        rows, _ = converted(save(tmp_path, container(pair)))
        np.testing.assert_array_equal(rows["costs"], signal)
        np.testing.assert_array_equal(rows["rewards"], signal)
        assert not rows["timeouts"].any()


def test_two_episodes_are_not_a_pair_of_partitions(tmp_path):
    episodes = episodes_of(rollout("swing", 44))
    rows, _ = converted(save(tmp_path, [as_rows(episode) for episode in episodes]))
    assert "costs" not in rows and rows["timeouts"].sum() == 2


@pytest.mark.sweep(1)
@pytest.mark.parametrize("length", [2, 5, 10])
def test_each_interaction_is_an_episode_though_the_states_chain(tmp_path, length):
    stored = as_rows(rollout("swing", 100, limit=100))
    rows, _ = converted(save(tmp_path, [stored[start : start + length] for start in range(0, 100, length)]))
    assert rows["episode_steps"].tolist() == list(range(length)) * (100 // length)
    np.testing.assert_array_equal(rows["timeouts"], rows["episode_steps"] == length - 1)


def test_unfilled_and_stale_slots_of_interactions(tmp_path):
    interactions = [as_rows(episode) for episode in episodes_of(rollout("swing", 40, limit=10))]
    interactions[0][7:] = [None] * 3
    interactions[2][4:] = interactions[1][4:]
    rows, said = converted(save(tmp_path, [*interactions, None, None]))
    assert rows["episode_steps"].tolist() == [*range(7), *range(10), *range(4), *range(1, 7), *range(10)]
    assert "3 unfilled slots" in said and "2 unfilled slots" in said and "split 1 episode" in said


@pytest.mark.sweep(1)
@pytest.mark.parametrize("counts_states", [False, True])
def test_padding_is_not_data(tmp_path, counts_states):
    episodes = episodes_of(rollout("balance"))
    saved = []
    for episode in episodes:
        truth, states, actions = columns_of(episode), np.zeros((23, 4), np.float32), np.zeros((22, 1))
        states[: len(episode) + 1] = [*truth["observations"], truth["next_observations"][-1]]
        actions[: len(episode), 0] = truth["actions"] + 1
        saved.append(Trajectory(states, actions, np.arange(23) / 20, len(episode) + counts_states))
    rows, _ = converted(save(tmp_path, saved))
    rows["actions"] -= 1
    assert_holds(rows, [step for episode in episodes for step in episode], without=("rewards", "terminals"))
    assert "rewards" not in rows


def test_the_buffer_is_found_in_a_checkpoint_and_the_rest_is_metadata(tmp_path):
    steps = rollout("walk")
    weights = [np.ones((4, 4)), np.ones(4)]
    checkpoint = {
        "losses": [(n, 0.1 * n) for n in range(900)],
        "net": weights,
        "agent": Memory(memory=as_rows(steps), lr=0.1),
    }
    rows, said = converted(save(tmp_path, checkpoint))
    assert_holds(rows, steps)
    assert "losses" in said
    with replaycli.open(tmp_path / "converted.h5") as buffer:
        assert buffer.metadata.values["source/agent/lr"] == 0.1


def test_two_buffers_need_select(tmp_path):
    train, test = rollout("walk"), rollout("walk", 90, seed=1)
    path = save(tmp_path, {"train": Memory(buffer=as_rows(train)), "test": Memory(buffer=as_rows(test))})
    with pytest.raises(replaycli.LayoutError, match="--select test/buffer"):
        converted(path)
    for select in ("test/buffer", "test", "test.buffer"):
        assert_holds(converted(path, select=select)[0], test)
    with pytest.raises(replaycli.LayoutError, match="finds no 'valid'"):
        converted(path, select="valid")


@pytest.mark.sweep(1)
@pytest.mark.parametrize("added", [150, 200])
def test_a_full_constraint_buffer_whose_violations_end_nothing(tmp_path, added):
    steps = [(s, a, float(s[0] < 0), n, False, t) for s, a, _, n, _, t in rollout("swing", added)]
    stored = ring(as_rows(steps, "sarnm"), 150)[0]
    apart = tuple([row for row in stored if row[2] == signal] for signal in (0, 1))
    for pair in [(stored, np.array([row[2] for row in stored])), apart]:
        rows, _ = converted(save(tmp_path, pair))
        np.testing.assert_array_equal(rows["costs"], rows["observations"][:, 0] < 0)
        assert len(rows["costs"]) == 150 and not rows["terminals"].any()


def test_a_counter_of_any_name_that_points_at_a_break_is_the_cursor(tmp_path):
    steps = rollout("swing", 154)
    stored, position = ring(as_rows(steps), 100)
    assert_holds(converted(save(tmp_path, Memory(rows=stored, _p=position, _n=100)))[0], steps[54:])
