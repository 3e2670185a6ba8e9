"""Edits of one file keep parts in step with their wholes, and padding and absent agents at zero."""

import numpy as np
import pytest

import replaycli
from replaycli import Reporter, UsageError
from replaycli.episodes.succession import next_step, states_chain
from replaycli.store import buffer as buffer_module
from tests.edits.support import edit, edit_in_full, read
from tests.homemade import save
from tests.support import assert_same_rows, make_rows, write_rows
from tests.teams import assert_sound, ragged_rows, recorded, team_rows, write_team

pytestmark = pytest.mark.usefixtures("rows")
TEAM, RAGGED = team_rows(), ragged_rows()
PRESENT = TEAM["observations_b_known"]
SHAPES = pytest.mark.parametrize("given", [TEAM, RAGGED], ids=["team", "ragged"])


def sound(command, given=TEAM, **options):
    """The rows of an edit that gives no warning."""
    source = write_team("given.h5", given) if isinstance(given, dict) else given
    assert_sound(found := edit(command, source, reporter=Reporter(strict=True), **options))
    return found


def warnings(command, given=TEAM, **options):
    return "\n".join(edit_in_full(command, write_team("given.h5", given), **options)[2].warnings)


@SHAPES
@pytest.mark.parametrize("options", [{}, {"rate": 0.5, "relative": True}, {"mode": "replace", "clip": (1, 2)}])
def test_linked_noise_leaves_fillers_and_chains(given, options):
    found = sound("noise", given, std=1, linked=True, seed=0, **options)
    assert states_chain(found)[next_step(found)].all()
    for name in (name for name in given if "observations" in name):
        is_mark = name.endswith("_known") or name.startswith("lengths/")
        assert np.array_equal(found[name], given[name]) == is_mark
        assert is_mark or "rate" in options or ((found[name] != given[name]) == (given[name] != 0)).all()


def test_linked_noise_chains_across_a_timeout_after_which_an_agent_has_gone():
    given = team_rows(lengths=(20,))
    given["timeouts"][3], given["episode_ids"][4:], given["episode_steps"][4:] = True, 1, np.arange(16)
    found = sound("noise", given, std=1, linked=True)
    assert np.array_equal(found["next_observations/a"][:-1], found["observations/a"][1:])


def test_normalize_leaves_out_absent_agents():
    found = sound("normalize")
    np.testing.assert_allclose(found["observations/b"][PRESENT].mean(0), 0, atol=1e-5)
    np.testing.assert_allclose(found["observations/b"][PRESENT].std(0), 1, atol=1e-5)


def test_a_zero_is_real_unless_the_field_s_own_flag_says_otherwise():
    given = make_rows() | {"n": np.arange(33) % 2 * 4, "n_known": np.arange(33) > 0, "next_n": np.zeros(33, int)}
    found = sound("normalize", given, fields="n")
    assert found["n"][:3].tolist() == [0, 1, -1] and (found["next_n"] == -1).all()


def test_normalize_measures_entities_alike_wherever_they_stand():
    entities = np.concatenate(
        [row[:n] for row, n in zip(RAGGED["observations"], RAGGED["lengths/observations"], strict=True)]
    )
    found, values, _ = edit_in_full("normalize", RAGGED, output="scaled.h5")
    assert_sound(found)
    mean, std = (values[f"normalization/observations/{part}"] for part in ("mean", "std"))
    np.testing.assert_allclose([mean, std], [[entities.mean(0)], [entities.std(0)]], rtol=1e-5)
    narrow = ragged_rows(3, seed=1)
    for other in ("scaled.h5", write_rows("raw.h5", RAGGED)):
        found = sound("normalize", narrow, stats_from=other)
        np.testing.assert_allclose(found["observations"][:, 0], (narrow["observations"][:, 0] - mean) / std, atol=1e-5)


@pytest.mark.parametrize(("command", "options"), [("noise", {"std": 1}), ("normalize", {})])
def test_wholes_follow_their_parts(command, options):
    counts = TEAM | {"reward_parts": (TEAM["reward_parts"] * 9).astype(int)}
    for given in (TEAM, counts | {"rewards": counts["reward_parts"].sum(1)}):
        found = sound(command, given, fields="reward_parts", **options)
        assert not np.array_equal(found["rewards"], given["rewards"]) and not found["reward_parts"][~PRESENT, 1].any()
    assert_sound(found := edit(command, write_team("given.h5", TEAM), fields="cost_parts", **options))
    assert (found["cost_parts"] < 0).any()
    assert "reward_parts no longer makes it" in warnings(command, fields="rewards", **options)
    with pytest.raises(UsageError, match="where a ragged field's padding starts"):
        edit(command, RAGGED, fields="lengths", **options)


@pytest.mark.parametrize("where", [None, "episode_ids == 1"])
def test_assigning_parts_makes_the_whole_anew(where):
    assignments = [
        "reward_parts = reward_parts * [1, 0, 0.5]",
        "cost_parts = reward_parts",
        "actions.a = actions.a * 0 + rewards",
    ]
    found = sound("set", assignments=assignments, where=where)
    changed = TEAM["episode_ids"] == 1 if where else slice(None)
    np.testing.assert_allclose(found["rewards"][changed], TEAM["reward_parts"][changed] @ [1, 0, 0.5])
    np.testing.assert_allclose(found["actions/a"][changed, 0], found["rewards"][changed], rtol=1e-6)
    assert sound("set", assignments="terminal_parts = terminal_parts or timeouts")["terminals"].sum() == 4


def test_assigning_a_whole_alone_warns():
    said = warnings("set", assignments="rewards = rewards - 1")
    assert "reward_parts no longer makes rewards in 40 rows" in said and "--drop reward_parts" in said
    assert "no longer makes" in warnings("set", drop="rewards", assignments="x = costs", rename={"x": "rewards"})
    sound("set", assignments="rewards = rewards - 1", drop="reward_parts")
    assert not warnings("set", assignments="rewards = float16(rewards)")
    sound("set", assignments=["rewards = 2 * rewards", "reward_parts = 2 * reward_parts"])


@pytest.mark.parametrize("block_rows", [8, 32])
def test_each_agent_s_flags_follow_the_row_s(monkeypatch, block_rows):
    monkeypatch.setattr(buffer_module, "MOST_BLOCK_ROWS", block_rows)
    given = TEAM | {"timeout_parts": TEAM["timeouts"][:, None] & ~TEAM["terminal_parts"]}
    found = sound("set", given, assignments=["timeouts = timeouts or terminals", "terminals = False"])
    assert found["terminal_parts"].tolist() == [[False, step >= 3, False] for step in TEAM["episode_steps"]]
    assert np.array_equal(found["timeout_parts"][TEAM["timeouts"]], given["timeout_parts"][TEAM["timeouts"]])
    assert not sound("set", given, assignments="timeout_parts = False")["timeouts"].any()


def test_lengths_and_flags_go_with_their_field():
    found = sound("set", RAGGED, rename={"obs": "obs/things"})
    assert np.array_equal(found["lengths/next_observations/things"], RAGGED["lengths/next_observations"])
    assert {name for name in found if "lengths" in name} == {
        "lengths/observations/things",
        "lengths/next_observations/things",
    }
    given = TEAM | {"next_known": ~TEAM["timeouts"]}
    moved = sound("set", given, rename={"obs.b": "obs.z"})
    assert_same_rows(
        moved,
        {
            name.replace("ons/b", "ons/z").replace("ons_b", "ons_z") if "obs" in name else name: one
            for name, one in given.items()
        },
    )
    assert_same_rows(sound("set", sound("set", given, rename={"obs.b": "z"}), rename={"z": "obs.b"}), given)
    assert TEAM.keys() - sound("set", drop="obs.b") == {
        f"{group}{rest}" for group in ("observations", "next_observations") for rest in ("/b", "_b_known")
    }
    said = make_rows() | {"said": np.ones((33, 2)), "lengths/said": np.full(33, 2)}
    assert sound("set", said, drop="said").keys() == make_rows().keys()
    assert "lengths/said" in sound("set", said, assignments="copy = said", drop="said")


@pytest.mark.parametrize(
    ("given", "options", "warning"),
    [
        (RAGGED, {"assignments": "obs = obs + 1"}, "observations is not zero in the padding"),
        (RAGGED, {"assignments": ["obs = obs[:2]", "next_obs = next_obs[:2]"]}, "beyond its width"),
        (RAGGED, {"drop": "lengths"}, "the padding of observations passes for values"),
        (TEAM, {"assignments": "next_obs.b = next_obs.b + 1"}, "use next_observations_b_known"),
    ],
)
def test_set_warns_where_fillers_would_pass_for_values(given, options, warning):
    assert warning in warnings("set", given, **options)


@SHAPES
@pytest.mark.parametrize(
    ("command", "options"),
    [
        ("filter", {"where": "episode_steps != 2"}),
        ("subsample", {"size": 9}),
        ("split", {"fraction": 0.5, "by": "rows", "rest": "rest.h5"}),
    ],
)
def test_chosen_rows_are_as_they_were(given, command, options):
    given = given | {"row": np.arange(40)}
    getattr(replaycli, command)(write_team("given.h5", given), "out.h5", **options)
    found = read("out.h5")
    assert len(found["row"]) < 40
    assert_same_rows(found, {name: values[found["row"]] for name, values in given.items()})


@SHAPES
def test_a_saved_batch_is_as_its_rows_were(given):
    with np.load(replaycli.sample(write_team("given.h5", given), batch_size=16).path) as batch:
        assert_same_rows(
            {name: batch[name] for name in given}, {name: one[batch["indices"]] for name, one in given.items()}
        )


@pytest.mark.campaign
def test_a_real_rollout_through_several_edits(tmp_path, large_blocks):
    path = replaycli.normalize(save(tmp_path, recorded("zombies")), "scaled.h5").path
    path = replaycli.noise(path, "noisy.h5", std=0.1, linked=True, fields=["obs", "reward_parts"]).path
    assert_sound(found := edit("merge", [path, "scaled.h5"]))
    assert found["next_observations_knight_0_known"].sum() == 2 * 173 and not replaycli.validate("out.h5")["findings"]
