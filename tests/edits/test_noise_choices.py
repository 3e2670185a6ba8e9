"""Noise on some rows, by dimension, and on discrete fields."""

import numpy as np
import pytest

import replaycli
from replaycli import InputError, UsageError
from tests.edits.support import edit, edit_in_full, read
from tests.support import make_rows, run, write_rows

pytestmark = pytest.mark.usefixtures("rows")


@pytest.fixture
def games():
    rows, rng = make_rows([50] * 12), np.random.default_rng(0)
    mask = rng.random((600, 5)) < 0.5
    rows["actions"] = rng.choice([0, 1, 4], 600)
    mask[np.arange(600), rows["actions"]] = True
    return rows | {"legal": mask, "success": rng.random(600) < 0.5}


def test_where_limits_the_rows_that_the_rate_is_a_share_of(rows):
    everywhere = edit("noise", std=1, seed=0)["observations"]
    found = edit("noise", std=1, seed=0, where="row >= 60")
    assert np.array_equal(found["observations"], np.vstack([rows["observations"][:60], everywhere[60:]]))
    assert np.array_equal(found["corrupted"], rows["row"] >= 60)
    marked = edit("noise", std=1, where="row >= 60", rate=0.25)["corrupted"]
    assert marked.sum() == marked[60:].sum() == 10


def test_whole_episodes(rows):
    marked = edit("noise", std=1, rate=0.3, by="episodes")["corrupted"]
    hit = np.unique(rows["episode_ids"][marked])
    assert len(hit) == 3 and np.array_equal(marked, np.isin(rows["episode_ids"], hit))


def test_a_size_for_each_dimension(rows):
    assert run("noise", "a.h5", "--std", "0,1,10", "--seed", 0, "-o", "b.h5").exit_code == 0
    plain = edit("noise", std=1, seed=0)["observations"] - rows["observations"]
    np.testing.assert_allclose(read("b.h5")["observations"] - rows["observations"], plain * [0, 1, 10], atol=1e-4)
    assert "--std 0,1,10" in run("inspect", "b.h5").stdout


@pytest.mark.parametrize(
    ("options", "space", "values"),
    [({}, None, {0, 1, 4}), ({"choices": 6}, None, {*range(6)}), ({}, "Discrete(5)", {*range(5)})],
)
def test_another_action_is_any_other_alike(games, options, space, values):
    replaycli.set(write_rows("games.h5", games), "card.h5", meta={"action_space": space, "env_id": "Game"})
    found = edit("noise", "card.h5", mode="another", seed=0, **options)["actions"]
    others, counts = np.unique(found[games["actions"] == 1], return_counts=True)
    assert {*others} == values - {1} and counts.min() > counts.mean() / 2
    assert (found != games["actions"]).all() and ("action_space" in replaycli.open("out.h5").card) == bool(space)


@pytest.mark.parametrize("agents", [False, True])
def test_a_mask_says_what_may_be_drawn(games, agents):
    given = games | {name: np.stack([games[name]] * 2, 1) for name in ("actions", "legal") if agents}
    found = edit("noise", given, mode="another", mask="legal", seed=0)
    for actions in found["actions"].reshape(600, -1).T:
        assert games["legal"][np.arange(600), actions].all() and {*actions} == {*range(5)}
        assert np.array_equal(actions != games["actions"], games["legal"].sum(1) > 1)


def test_flags_are_flipped(games):
    found = edit("noise", games, mode="flip", fields=["success", "costs"], rate=0.5)
    hit = found["corrupted"]
    assert hit.sum() == 300 and np.array_equal(found["success"], games["success"] ^ hit)
    assert np.array_equal(found["costs"], np.where(hit, 1 - games["costs"], games["costs"]))
    assert "middle of an episode" in edit_in_full("noise", games, mode="flip", fields="terminals")[2].warnings[0]


def test_linked_discrete_states_still_chain(games):
    games |= {"observations": games["episode_steps"], "next_observations": games["episode_steps"] + 1}
    found = edit("noise", games, mode="another", fields="obs", linked=True, rate=0.5)
    within = np.diff(games["episode_ids"]) == 0
    assert np.array_equal(found["next_observations"][:-1][within], found["observations"][1:][within])
    assert (found["observations"] != games["observations"]).sum() == 300


@pytest.mark.parametrize("name", ["propensity", "infos/action_log_probs", "logp", "behavior_probabilities", "problem"])
def test_changing_actions_beside_their_probabilities_warns(rows, name):
    given = rows | {name: rows["priorities"]}
    warnings = edit_in_full("noise", given, std=1, fields="act")[2].warnings
    assert [name in warning for warning in warnings] == [True] * (name != "problem")
    assert not edit_in_full("noise", given, std=1)[2].warnings


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"std": [1, 2]}, UsageError, "has 2 sizes"),
        ({"std": [1, -2, 1]}, UsageError, "from 0 up"),
        ({"mode": "another", "std": 1}, UsageError, "has no size"),
        ({"mode": "another", "fields": "obs"}, InputError, "not discrete"),
        ({"mode": "another", "fields": "hot"}, InputError, "one-hot"),
        ({"mode": "another", "choices": 3}, InputError, "holds 4"),
        ({"mode": "another", "mask": "success"}, UsageError, "list of flags"),
        ({"mode": "another", "mask": "additive"}, InputError, "holds -inf"),
        ({"mode": "another", "mask": "legal", "fields": "rewards"}, InputError, "not discrete"),
        ({"mode": "another", "choices": 5, "fields": "success"}, UsageError, "room for 2 choices"),
        ({"mode": "flip", "fields": "act"}, InputError, "not only 0 to 1"),
        ({"mode": "flip", "fields": "episode_ids"}, UsageError, "flags or ids"),
        ({"std": 1, "by": "episodes"}, UsageError, "needs --rate"),
    ],
)
def test_refusals(games, options, error, words):
    with pytest.raises(error, match=words):
        edit(
            "noise",
            games | {"hot": np.eye(5)[games["actions"]], "additive": np.where(games["legal"], 0, -np.inf)},
            **options,
        )


def test_the_history_names_the_actions_and_a_wider_choice_outdates_the_card(games):
    replaycli.set(write_rows("games.h5", games), "card.h5", meta={"action_space": "Discrete(5)"})
    edit("noise", "card.h5", mode="another", choices=9)
    with replaycli.open("out.h5") as buffer:
        assert buffer.metadata.history[-1]["options"]["field"] == ["actions"] and not buffer.card
