"""`validate` and `repair` on agents, parts and ragged values."""

import shlex

import numpy as np
import pytest

import replaycli
from replaycli.store import buffer as buffer_module
from tests.edits.support import read
from tests.homemade import save
from tests.support import assert_same_rows, run
from tests.teams import KEYS, assert_sound, ragged_rows, recorded, team_rows, write_team

LENGTHS = (19, 24, 16, 24, 21, 24)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(buffer_module, "MOST_BLOCK_ROWS", 32)


def team():
    rows = team_rows(lengths=LENGTHS)
    return rows | {"timeout_parts": rows["timeouts"][:, None] & ~rows["terminal_parts"]}


def findings(rows):
    return {one["check"]: one for one in replaycli.validate(write_team("a.h5", rows))["findings"]}


def repaired(rows, **options):
    assert_sound(found := read(replaycli.repair(write_team("a.h5", rows), "b.h5", force=True, **options).path))
    return found


def later_names(rows):
    return {name: name.replace("next_", "") for name in rows if "next_observations" in name}


def without_next(rows):
    """As `convert` gives a source that has no next observations."""
    known = ~(rows["terminals"] | rows["timeouts"])
    copies = {name: rows[now][np.arange(len(known)) + known] for name, now in later_names(rows).items()}
    return rows | copies | {"next_known": known}


SHAPES = pytest.mark.parametrize("make", [team, lambda: ragged_rows(lengths=LENGTHS)], ids=["team", "ragged"])


@SHAPES
@pytest.mark.parametrize("form", [dict, without_next])
def test_agents_and_entities_that_go_are_no_fault(make, form):
    rows = form(make())
    assert not findings(rows)
    assert_same_rows(repaired(rows), rows)


@pytest.mark.campaign
def test_real_agents_that_die_are_no_resets(tmp_path):
    rows = [
        {key: value for key, value in zip(KEYS, row, strict=False) if key != "next_obs"} for row in recorded("zombies")
    ]
    assert not replaycli.validate(save(tmp_path, rows))["findings"]


@pytest.mark.parametrize("whole", ["rewards", "costs"])
def test_a_whole_that_its_parts_do_not_make(whole):
    rows = team()
    assert not findings(rows | {whole: rows[whole].astype(np.float32)})
    rows[whole][[5, 70]] += 0.001
    (found,) = findings(rows).values()
    assert (found["check"], found["rows"], found["command"]) == ("parts", [5, 70], None) and whole in found["message"]
    assert run(*shlex.split(found["remedy"].partition("replaycli ")[2]), "-o", "b.h5").exit_code == 0
    assert_same_rows(read("b.h5"), team())


def test_terminals_that_their_parts_do_not_make():
    rows = team()
    rows["terminal_parts"][7], rows["terminal_parts"][18, 0] = True, False
    assert findings(rows)["parts"]["rows"] == [7, 18]


def test_lengths_out_of_range():
    rows = ragged_rows(lengths=LENGTHS)
    rows["lengths/observations"][3], rows["lengths/next_observations"][[50, 51]] = -1, [6, 5]
    found = findings(rows)["lengths"]
    assert (found["severity"], found["rows"]) == ("error", [3, 50]) and "lengths/next_observations" in found["message"]


def test_a_time_limit_takes_back_only_the_last_flags():
    rows = team_rows(lengths=(33, 33, 33))
    found = repaired(rows | {"timeout_parts": rows["timeouts"][:, None].repeat(3, 1)}, time_limit=33)
    assert found["terminal_parts"].tolist() == [[False, step >= 3, False] for step in rows["episode_steps"]]
    assert found["timeouts"].sum() == 3


@SHAPES
def test_placeholders_take_their_row_s_lengths_and_flags(make):
    found = repaired(without_next(make()), time_limit=4 if make is team else 3)
    assert (unknown := ~found["next_known"]).sum() > 20
    for name, now in later_names(found).items():
        assert np.array_equal(found[name][unknown], found[now][unknown])


def test_next_observations_that_are_found_bring_their_lengths():
    truth = ragged_rows(lengths=LENGTHS)
    ends = np.flatnonzero(truth["terminals"] | truth["timeouts"])[:-1]
    resets = {now: truth[name][ends] for name, now in later_names(truth).items()} | {"episode_ids": np.arange(1, 6)}
    rows = {name: np.insert(values, ends + 1, resets.get(name, 0), 0) for name, values in truth.items()}
    rows["episode_steps"] = np.concatenate(
        [np.arange(n + (place > 0)) for place, n in enumerate(LENGTHS)], dtype=np.int32
    )
    found = repaired(without_next(rows), mend="reset_rows")
    assert (truth["lengths/observations"][ends] != truth["lengths/next_observations"][ends]).any()
    for name in later_names(truth):
        assert np.array_equal(found[name][:-1], truth[name][:-1])


@pytest.mark.parametrize("with_parts", [False, True])
def test_inverted_flags(with_parts):
    truth = team_rows(leaves=None, lengths=LENGTHS)
    rows = truth | {"terminals": ~truth["terminals"], "terminal_parts": truth["terminal_parts"] ^ with_parts}
    assert list(findings(rows)) == ["inverted_flag"]
    assert_same_rows(repaired(rows), truth)


@pytest.mark.parametrize("late", [1, -1])
def test_shifted_flags(late):
    truth = team()
    flags = ("terminals", "timeouts", "terminal_parts", "timeout_parts")
    rows = truth | {name: np.roll(truth[name], late, 0) for name in flags}
    assert "shifted_flags" in findings(rows)
    found = repaired(rows, mend="shifted_flags")
    assert np.array_equal(found["terminals"][1:-2], truth["terminals"][1:-2])
    assert not found["terminal_parts"][found["episode_steps"] == 0].any()
