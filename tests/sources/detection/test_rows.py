"""Lists of rows: their slots are told apart by evidence, or the file is refused."""

import itertools
from collections import Counter, deque, namedtuple

import numpy as np
import pytest

import replaycli
from replaycli.sources.detection.slots import MOST_FREE_SLOTS, Slots
from replaycli.sources.tables import stacking
from tests.homemade import (
    TASKS,
    as_rows,
    assert_holds,
    columns_of,
    commands_in,
    converted,
    follows,
    ring,
    rollout,
    save,
)

Transition = namedtuple("Transition", "state action next_state reward")


@pytest.mark.sweep(1)
@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("order", ["sarnd", "sarnm", "sardn", "sanrd", "snard", "sarndt", "sadnr"])
def test_usual_orders(tmp_path, task, order):
    steps = rollout(task)
    assert_holds(converted(save(tmp_path, as_rows(steps, order)))[0], steps)


@pytest.mark.sweep(1)
@pytest.mark.parametrize("protocol", range(6))
@pytest.mark.parametrize("container", [list, deque])
def test_protocols_and_containers(tmp_path, protocol, container):
    steps = rollout("balance", 60)
    rows, _ = converted(save(tmp_path, container(as_rows(steps, "sarnm", list)), protocol))
    assert_holds(rows, steps)
    assert (rows["observations"].dtype, rows["actions"].dtype) == (np.float32, np.int64)


@pytest.mark.campaign
@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("flag", "dm")
@pytest.mark.parametrize("shuffled", [False, True])
def test_any_order_is_read_exactly_or_refused(tmp_path, task, flag, shuffled):
    steps, rng = rollout(task, 150), np.random.default_rng(1)
    if shuffled:
        steps = [steps[row] for row in rng.permutation(len(steps))]
    # Among shuffled rows, only custom says that a state is stored before its successor.
    orders = [
        order for order in itertools.permutations("sarn" + flag) if not shuffled or order.index("s") < order.index("n")
    ]
    for number in rng.choice(len(orders), 15, replace=False):
        try:
            rows, _ = converted(save(tmp_path, as_rows(steps, orders[number])))
        except replaycli.LayoutError as error:
            assert "--map" in str(error)
        else:
            assert_holds(rows, steps, ordered=not shuffled)


@pytest.mark.sweep(1)
@pytest.mark.parametrize("count", [1, 2, 3, 5, 8])
@pytest.mark.parametrize("task", ["balance", "swing"])
def test_very_few_rows(tmp_path, task, count):
    steps = rollout(task, count)
    assert_holds(converted(save(tmp_path, as_rows(steps)))[0], steps)


@pytest.mark.parametrize("batch", [64, pytest.param(stacking.BATCH_ROWS, marks=pytest.mark.campaign)])
def test_a_long_list_whose_types_change_late(tmp_path, monkeypatch, batch):
    monkeypatch.setattr(stacking, "BATCH_ROWS", batch)
    steps, late = rollout("swing", 2 * batch + 50), 2 * batch + 30
    steps[late] = (*steps[late][:2], -3, *steps[late][3:])
    assert_holds(converted(save(tmp_path, as_rows(steps)))[0], steps)
    assert_holds(converted(save(tmp_path, as_rows(steps[:late])))[0], steps[:late])


def test_seven_slots_give_a_cost_and_keep_the_array(tmp_path):
    steps, rng = rollout("walk"), np.random.default_rng(0)
    costs, extras = (rng.random(200) < 0.1).astype(float), rng.random((200, 2, 3)).astype(np.float32)
    rows, _ = converted(save(tmp_path, [(*row, costs[n], extras[n]) for n, row in enumerate(as_rows(steps))]))
    assert_holds(rows, steps)
    np.testing.assert_array_equal(rows["costs"], costs)
    np.testing.assert_array_equal(rows["slot_6"], extras)


@pytest.mark.sweep(1)
@pytest.mark.parametrize("extra", [lambda n: n % 22, lambda n: -0.5 - n / 7, lambda n: 1.5 + np.sin(n)])
def test_a_sixth_number_is_not_always_a_cost(tmp_path, extra):
    rows, _ = converted(save(tmp_path, [(*row, extra(n)) for n, row in enumerate(as_rows(rollout("swing")))]))
    assert "costs" not in rows
    np.testing.assert_array_equal(rows["slot_5"], [extra(n) for n in range(200)])


@pytest.mark.sweep(1)
@pytest.mark.parametrize("task", ["balance", "swing", "walk"])
@pytest.mark.parametrize("noised", [False, True])
def test_shuffled_rows_follow_nothing(tmp_path, task, noised):
    steps, rng = rollout(task), np.random.default_rng(0)
    steps = [steps[row] for row in rng.permutation(200)]
    steps = [(step[0] + noised * rng.normal(0, 0.01, len(step[0])), *step[1:]) for step in steps]
    rows, said = converted(save(tmp_path, as_rows(steps)))
    assert_holds(rows, steps, ordered=False)
    assert not follows(rows).any() and not rows["timeouts"].any() and (rows["episode_steps"] == 1).all()
    assert "--assume-ordered" in said


def test_assume_ordered_links_noised_rows_up_to_their_flags(tmp_path):
    rng = np.random.default_rng(0)
    steps = [(step[0] + rng.normal(0, 0.01, 4), *step[1:]) for step in rollout("balance")]
    rows, _ = converted(save(tmp_path, as_rows(steps)), assume_ordered=True)
    np.testing.assert_array_equal(follows(rows), ~rows["terminals"][:-1])
    assert not rows["timeouts"].any()


def test_rows_dropped_at_random_leave_gaps_and_no_timeouts(tmp_path):
    steps = rollout("swing", 600)
    kept = np.flatnonzero(np.random.default_rng(0).random(600) < 0.8)
    rows, _ = converted(save(tmp_path, as_rows([steps[row] for row in kept])))
    assert not rows["timeouts"].any()
    np.testing.assert_array_equal(follows(rows), (np.diff(kept) == 1) & ~columns_of(steps)["timeouts"][kept[:-1]])


@pytest.mark.sweep(1)
@pytest.mark.parametrize("task", ["balance", "swing"])
def test_a_ring_without_its_cursor_is_unrolled(tmp_path, task):
    steps = rollout(task, 430)
    rows, said = converted(save(tmp_path, ring(as_rows(steps), 300)[0]))
    assert_holds(rows, steps[-300:])
    assert rows["episode_steps"][0] == 1 and "unrolled" in said


def test_a_seam_that_can_t_be_found_is_reported(tmp_path):
    steps = [step for limit in range(5, 15) for step in rollout("swing", limit, seed=limit, limit=limit)]
    rows, said = converted(save(tmp_path, ring(as_rows(steps), 77)[0]))
    assert "seam" in said
    assert set(np.diff(rows["episode_ids"])) == {0, 2}


def test_a_full_deque_has_lost_its_start(tmp_path):
    steps = rollout("swing")
    assert converted(save(tmp_path, deque(as_rows(steps), 150)))[0]["episode_steps"][0] == 1
    assert converted(save(tmp_path, deque(as_rows(steps), 500)))[0]["episode_steps"][0] == 0


def test_environments_that_take_turns_are_separated(tmp_path):
    lanes = [rollout("balance", 66, seed=seed) for seed in range(3)]
    rows, _ = converted(save(tmp_path, as_rows([step for turn in zip(*lanes, strict=True) for step in turn])))
    for number, lane in enumerate(lanes):
        assert_holds({name: values[66 * number : 66 * (number + 1)] for name, values in rows.items()}, lane)


def test_none_for_the_next_state_is_a_terminal(tmp_path):
    steps = rollout("balance")
    saved = [Transition(s[None], np.array([[a]]), None if d else n[None], np.array([r])) for s, a, r, n, d, _ in steps]
    rows, _ = converted(save(tmp_path, saved))
    assert_holds(rows, steps)
    np.testing.assert_array_equal(rows["next_known"], ~rows["terminals"])
    assert rows["observations"].shape == (200, 4)


def test_dict_tuple_and_nested_rows(tmp_path):
    steps = rollout("balance")
    truth = columns_of(steps)
    for wrap, part in [(lambda s: {"x": s[:1], "rest": s[1:]}, "rest"), (lambda s: (s[:1], s[1:]), "1")]:
        rows, _ = converted(save(tmp_path, [(wrap(s), a, r, wrap(n), d) for s, a, r, n, d, _ in steps]))
        np.testing.assert_array_equal(rows[f"next_observations/{part}"], truth["next_observations"][:, 1:])
    assert_holds(converted(save(tmp_path, [[list(step[:4]), step[4]] for step in steps]))[0], steps)


def test_infos_are_kept_with_their_text(tmp_path):
    steps = rollout("swing")
    infos = [{"name": "x", "height": step[2], **({"TimeLimit.truncated": True} if step[5] else {})} for step in steps]
    saved = [(*step[:4], step[4] or step[5], info) for step, info in zip(steps, infos, strict=True)]
    rows, said = converted(save(tmp_path, saved))
    assert_holds(rows, steps)
    np.testing.assert_array_equal(rows["infos/height"], rows["rewards"])
    assert not rows["infos/name"].any() and "not kept" not in said


def test_a_reset_s_info_and_mixed_types(tmp_path):
    steps = rollout("swing", 40)
    saved = as_rows(steps, container=list)
    saved[0][0] = (saved[0][0], {})
    saved[5][0], saved[7][2] = saved[5][0].tolist(), np.array([saved[7][2]])
    assert_holds(converted(save(tmp_path, saved))[0], steps)


@pytest.mark.campaign
def test_an_ambiguity_is_refused_with_a_choice_that_works(tmp_path):
    steps, rng = rollout("walk"), np.random.default_rng(0)
    path = save(tmp_path, [(s, a, rng.normal(), r, n, d) for s, a, r, n, d, _ in steps])
    with pytest.raises(replaycli.LayoutError, match="could be the") as refusal:
        converted(path)
    choices = [words[words.index("--map") + 1] for words in commands_in(refusal.value)]
    assert "obs,action,slot_2,reward,next_obs,done" in choices
    assert all(converted(path, map=choice)[0] for choice in choices)
    rows, _ = converted(path, map="s,a,log_prob,r,s2,done")
    assert_holds(rows, steps)
    assert "log_prob" in rows and "log_prob" not in converted(path, map="s,a,-,r,s2,done")[0]


def test_a_reserved_name_is_renamed_with_a_note(tmp_path):
    keys = ("obs", "act", "rew", "next_obs", "done", "weights")
    rows, said = converted(save(tmp_path, [dict(zip(keys, (*step[:5], 0.5), strict=True)) for step in rollout("walk")]))
    assert (rows["source_weights"] == 0.5).all() and "source_weights" in said


def test_a_done_that_is_a_mask_is_read_by_the_evidence(tmp_path):
    steps, keys = rollout("balance"), ("state", "action", "reward", "state_", "done")
    rows, said = converted(save(tmp_path, [dict(zip(keys, row, strict=True)) for row in as_rows(steps, "sarnm")]))
    assert_holds(rows, steps)
    assert "despite its name" in said


def test_a_far_column_is_compared_once_with_each_possible_action(tmp_path, monkeypatch):
    path, compared, compare = tmp_path / "wide.csv", Counter(), Slots.is_next_action
    headings = "reward," + ",".join(f"q{letter}{other}z" for letter in "bcdf" for other in "bcdfg")
    np.savetxt(path, np.random.default_rng(0).random((30, 21)), delimiter=",", header=headings, comments="")
    monkeypatch.setattr(Slots, "is_next_action", lambda *given: compared.update([given[1].label]) or compare(*given))
    with pytest.raises(replaycli.LayoutError, match="headings don't say"):
        converted(path)
    assert 0 < compared["qfgz"] <= MOST_FREE_SLOTS
