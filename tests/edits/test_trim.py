"""`trim` leaves whole episodes."""

import numpy as np
import pytest

import replaycli
from tests.edits.support import LENGTHS, edit, edit_in_full, read
from tests.support import assert_same_rows, run

pytestmark = pytest.mark.usefixtures("rows")


def trimmed_by_a_loop(rows, start, end, passes):
    episodes = []
    for number in range(len(LENGTHS)):
        own = np.flatnonzero(rows["episode_ids"] == number)
        passing = [row for row in own[start : max(len(own) - end, 0)] if passes[row]]
        if passing:
            episode = {name: values[passing[0] : passing[-1] + 1].copy() for name, values in rows.items()}
            episode["episode_steps"] -= episode["episode_steps"][0]
            episode["timeouts"][-1] = not episode["terminals"][-1]
            episodes.append(episode)
    return {name: np.concatenate([episode[name] for episode in episodes]) for name in rows}, len(episodes)


@pytest.mark.parametrize(
    ("start", "end", "keep"), [(0, 0, None), (3, 0, None), (0, 5, None), (4, 5, None), (0, 0, 1), (2, 1, 0.5)]
)
def test_it_gives_what_a_loop_gives(rows, start, end, keep):
    expected, episodes = trimmed_by_a_loop(rows, start, end, rows["rewards"] > (keep or -np.inf))
    found, _, reporter = edit_in_full("trim", start=start, end=end, keep=keep and f"rewards > {keep}")
    assert_same_rows(found, expected)
    assert replaycli.open("out.h5").episodes().complete.all() and not reporter.warnings
    assert any(f"dropped {len(LENGTHS) - episodes} episode" in note for note in reporter.notes) == (episodes < 10)


@pytest.mark.campaign
def test_other_commands_take_the_result():
    replaycli.convert("a.h5", "shards", shard_size=20)
    trimmed = replaycli.trim("shards", "out/", start=1, end=4).path
    assert_same_rows(read(trimmed), edit("trim", start=1, end=4))
    for words in (["filter", "--top", 0.5], ["export", "--to", "minari"], ["export", "--to", "d4rl"], ["validate"]):
        assert run(words[0], trimmed, *words[1:]).exit_code == 0


def test_a_fragment_stays_one():
    replaycli.filter("a.h5", "cut.h5", where="row != 0 and row != 18 and row != 42")
    *_, reporter = edit_in_full("trim", "cut.h5", start=1, end=1)
    assert np.flatnonzero(~replaycli.open("out.h5").episodes().complete).tolist() == [0, 1, 4]
    assert "trim goes by the rows that are there" in reporter.warnings[0]


def test_each_agent_gets_the_timeout(rows):
    parts = {f"{flag[:-1]}_parts": np.stack([rows[flag]] * 2, 1) for flag in ("terminals", "timeouts")}
    found = edit("trim", rows | parts, end=1)
    assert not found["terminal_parts"].any() and found["timeout_parts"].sum() == 2 * len(LENGTHS)


@pytest.mark.parametrize(
    ("flags", "code", "words"),
    [([], 2, "say what to cut"), (["--end", -1], 2, "from 0 up"), (["--start", 20], 1, "cuts every row")],
)
def test_refusals(flags, code, words):
    result = run("trim", "a.h5", *flags)
    assert result.exit_code == code and words in result.stderr
