"""`merge` on ragged values of unlike widths, and on unlike agents."""

import shlex

import numpy as np
import pytest

import replaycli
from replaycli import InputError, Reporter
from tests.edits.support import edit, edit_in_full, read
from tests.support import assert_same_rows, make_rows, run, write_rows
from tests.teams import assert_sound, ragged_rows, team_rows, write_team

pytestmark = pytest.mark.usefixtures("rows")
STATES = ("observations", "next_observations")


def merged(*inputs, **options):
    """The rows of a merge, of paths or of rows."""
    paths = [write_rows(f"{n}.h5", one, force=True) if isinstance(one, dict) else one for n, one in enumerate(inputs)]
    assert_sound(found := edit("merge", paths, **options))
    return found


def test_ragged_values_are_padded_to_the_widest():
    narrow, wide = ragged_rows(3), ragged_rows(5, seed=1)
    found = merged(narrow, wide)
    for name in STATES:
        assert np.array_equal(found[name][:40, :3], narrow[name]) and np.array_equal(found[name][40:], wide[name])
        assert found[f"lengths/{name}"].tolist() == [*narrow[f"lengths/{name}"], *wide[f"lengths/{name}"]]
    assert not replaycli.validate("out.h5")["findings"]
    with pytest.raises(InputError, match="replaycli merge"):
        replaycli.open(["0.h5", "1.h5"])


@pytest.mark.parametrize("width", [2, 3, 200])
def test_an_input_without_lengths_has_full_rows(width):
    ragged = make_rows() | {"legal": np.zeros((33, 2, 3)), "lengths/legal": np.ones((33, 2), np.int8)}
    found = edit(
        "merge",
        [write_rows("b.h5", ragged), write_rows("c.h5", make_rows(seed=1) | {"legal": np.ones((33, 2, width))})],
    )
    assert found["lengths/legal"].tolist() == [[1, 1]] * 33 + [[width, width]] * 33
    assert found["legal"].shape == (66, 2, max(width, 3)) and found["legal"].sum() == 66 * width


def test_unlike_widths_without_lengths_are_refused_until_one_input_has_some():
    with pytest.raises(InputError, match="a list whose length varies") as refusal:
        merged(make_rows(width=3), make_rows(width=5))
    assert run(*shlex.split(str(refusal.value).rpartition(": replaycli ")[2]), "-o", "b.h5", "--strict").exit_code == 0
    found = merged("b.h5", "1.h5")
    assert found["lengths/observations"].tolist() == found["lengths/next_observations"].tolist() == [3] * 33 + [5] * 33


def test_padding_has_a_limit(monkeypatch):
    monkeypatch.setattr("replaycli.padding.HARMLESS_BYTES", 0)
    short = make_rows() | {"said": np.ones((33, 1)), "lengths/said": np.ones(33, np.int32)}
    long = make_rows(seed=1) | {"said": np.zeros((33, 99)), "lengths/said": np.append(99, np.zeros(32, np.int32))}
    with pytest.raises(InputError, match=r"said of 1.h5 has length 99, where the mean is 2.0.*--limit padding"):
        merged(short, long)


def test_a_ragged_extra_is_filled_with_zeros_or_left_out_with_its_lengths():
    ragged = make_rows(seed=1) | {"said": np.ones((33, 2)), "lengths/said": np.full(33, 2)}
    found = merged(make_rows(), ragged, fill_fields=True)
    assert found["said_known"].tolist() == (found["lengths/said"] == 2).tolist() == [False] * 33 + [True] * 33
    for other in (
        {},
        {"said": np.ones((33, 2, 2)), "lengths/said": np.full(33, 2)},
        {"said": np.ones((33, 2)), "lengths/said": np.ones((33, 5))},
    ):
        assert {"said", "lengths/said"}.isdisjoint(merged(make_rows() | other, ragged, common_fields=True))


def test_the_padding_of_text_stays_zero():
    for name, codes, labels in ("b", [0, 1], "go,stop"), ("c", [1, 0], ",wait"):
        rows = make_rows(seed=ord(name)) | {"said": np.tile(codes, (33, 1))}
        rows |= {"lengths/said": np.ones(33, int)} if name == "c" else {}
        replaycli.set(write_rows("given.h5", rows, force=True), f"{name}.h5", labels=[f"said={labels}"])
    assert merged("b.h5", "c.h5")["said"].tolist() == [[0, 1]] * 33 + [[3, 0]] * 33


def test_flags_that_only_some_inputs_have_are_true_in_the_others():
    paths = [write_team(f"{agent}.h5", team_rows(leaves=agent, seed=ord(agent))) for agent in "bc"]
    found, stayed = merged(*paths), (team_rows()["episode_steps"] <= 3).tolist()
    with replaycli.open(paths) as buffer:
        for rows in (found, buffer[:], buffer[np.arange(80)]):
            for group in (*STATES, "actions"):
                assert rows[f"{group}_b_known"].tolist() == stayed + [True] * 40
                assert rows[f"{group}_c_known"].tolist() == [True] * 40 + stayed


def test_agents_in_another_order_are_joined_by_name():
    first = write_team("b.h5", team_rows())
    usual = merged(first, write_team("c.h5", team_rows(seed=5)))
    found = merged(first, write_team("c.h5", team_rows("cab", seed=5), "cab"), reporter=Reporter(strict=True))
    for name in ("reward_parts", "cost_parts", "terminal_parts", "observations/c"):
        assert np.array_equal(found[name], usual[name])
    with replaycli.open("out.h5") as buffer:
        assert list(buffer.card["agents"]) == list(buffer.fields["reward_parts"].names) == list("abc")
    other = write_team("c.h5", team_rows("cab", seed=5) | {"legal": np.ones((40, 3, 5))}, "cab")
    assert "legal may hold a value for each" in edit_in_full("merge", [first, other], fill_fields=True)[2].warnings[0]


def test_agents_on_an_axis_are_not_parted_from_their_rewards():
    rows = make_rows() | {"reward_parts": np.ones((33, 3))}
    with pytest.raises(InputError, match=r"unlike orders.*actions\[\[1, 2, 0\]\]"):
        merged(write_team("b.h5", rows), write_team("c.h5", rows, "cab"))


@pytest.mark.parametrize("others", ["ad", "cda", "xy"])
def test_other_agents_are_absent_if_fields_are_filled(others):
    own, theirs = team_rows(), team_rows(others, seed=5)
    theirs["timeout_parts"] = theirs["timeouts"][:, None].repeat(len(others), 1)
    paths = write_team("b.h5", own), write_team("c.h5", theirs, others)
    with pytest.raises(InputError, match="--fill-fields"):
        merged(*paths)
    found, agents = merged(*paths, fill_fields=True), list(dict.fromkeys("abc" + others))
    with replaycli.open("out.h5") as buffer:
        assert list(buffer.card["agents"]) == list(buffer.fields["timeout_parts"].names) == agents
    for rows, team, part in ((own, "abc", slice(40)), (theirs, others, slice(40, 80))):
        for place, agent in enumerate(agents):
            known = found.get(f"next_observations_{agent}_known", np.ones(80, bool))[part]
            if agent in team:
                assert np.array_equal(found["reward_parts"][part, place], rows["reward_parts"][:, team.index(agent)])
                assert np.array_equal(found[f"observations/{agent}"][part], rows[f"observations/{agent}"])
                assert (known == rows.get(f"next_observations_{agent}_known", True)).all()
            else:
                assert not known.any() and found["terminal_parts"][part, place].all()
    assert not replaycli.validate("out.h5")["findings"]
    stepped = replaycli.merge([replaycli.merge(paths[:1], "d.h5").path, paths[1]], "e.h5", fill_fields=True)
    assert_same_rows(read(stepped.path), found)


def test_parts_that_only_some_inputs_have():
    own, theirs = team_rows(), team_rows(leaves=None, seed=5)
    own["timeout_parts"] = own["timeouts"][:, None] & ~own["terminal_parts"]
    del theirs["terminal_parts"]
    found = merged(write_team("b.h5", own), write_team("c.h5", theirs))
    assert np.array_equal(found["timeout_parts"][:40], own["timeout_parts"])
    for whole in ("terminals", "timeouts"):
        assert (found[f"{whole[:-1]}_parts"][40:] == theirs[whole][:, None]).all()
    del theirs["reward_parts"]
    paths = ["b.h5", write_team("c.h5", theirs)]
    assert "reward_parts" not in edit("merge", paths, common_fields=True)
    assert np.isnan(edit("merge", paths, fill_fields=True, output="d.h5")["reward_parts"][40:]).all()
    assert not replaycli.validate("d.h5")["findings"]
    doubled = edit("set", "d.h5", assignments="reward_parts = 2 * reward_parts")["rewards"]
    np.testing.assert_allclose(doubled, [*2 * own["rewards"], *theirs["rewards"]])
