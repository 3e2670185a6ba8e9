"""`diff` finds every difference in the rows, and exits as the shell's does."""

import json

import numpy as np
import pytest

import replaycli
from replaycli.store import buffer as buffer_module
from tests.support import make_rows, run, write_rows

ROWS = make_rows() | {"large": np.full(33, 2**62), "blank": np.array([np.nan, np.inf, 0] * 11)}


@pytest.fixture(autouse=True)
def first_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(buffer_module, "MOST_BLOCK_ROWS", 8)
    write_rows("a.h5", ROWS)


def diff(rows, **options):
    return replaycli.diff("a.h5", write_rows("b.h5", rows, force=True), **options)


def changed(name, *changes):
    values = ROWS[name].copy()
    for place, value in changes:
        values[place] = value
    return ROWS | {name: values}


def test_the_same_rows_are_equal_in_any_format():
    replaycli.convert("a.h5", "shards", shard_size=10, compression="gzip")
    for other in ("shards", replaycli.export("a.h5", to="npz").path):
        result = run("diff", "a.h5", other)
        assert (result.exit_code, result.stdout) == (0, "")
    assert diff(ROWS | {"next_known": np.ones(33, bool)})["equal"]


def test_it_says_where_and_by_how_much():
    old = ROWS["observations"]
    report = diff(changed("observations", ((9, 2), old[9, 2] + 1), ((20, 0), old[20, 0] - 3), ((20, 1), np.nan)))
    assert report["first"].items() >= {"field": "observations", "row": 9, "index": [2], "episode": 1, "step": 2}.items()
    found = report["values"]["observations"]
    assert (found["rows"], found["largest"]["row"], found["largest"]["difference"]) == (2, 20, pytest.approx(3))
    result = run("diff", "a.h5", "b.h5")
    assert result.exit_code == 1 and "first in row 9 (episode 1, step 2): observations[2] is" in result.stdout
    assert json.loads(run("diff", "a.h5", "b.h5", "--json").stdout) == report


@pytest.mark.parametrize(
    ("rows", "options", "equal"),
    [
        (changed("rewards", (32, ROWS["rewards"][32] + 1e-9)), {}, False),
        (changed("rewards", (32, ROWS["rewards"][32] + 1e-9)), {"tolerance": 1e-8}, True),
        (ROWS | {"rewards": ROWS["rewards"] * 1.01}, {"relative_tolerance": 0.011}, True),
        (ROWS | {"rewards": ROWS["rewards"] * 1.01}, {"relative_tolerance": 0.009}, False),
        (changed("large", (0, 2**62 + 1)), {"tolerance": 0.5}, False),
        (changed("blank", (0, 0)), {"tolerance": 1e300}, False),
        (changed("blank", (1, 1)), {"relative_tolerance": 2}, False),
        (changed("timeouts", (0, True)), {"tolerance": 2}, False),
        (ROWS | {"actions": ROWS["actions"].astype(float)}, {}, False),
        (ROWS | {"actions": ROWS["actions"].astype(float)}, {"tolerance": 0}, True),
        (ROWS | {"actions": ROWS["actions"][:, :1]}, {"tolerance": 9}, False),
        (ROWS | {"extra": ROWS["costs"]}, {}, False),
        (ROWS | {"extra": ROWS["costs"]}, {"ignore": "extra"}, True),
        (changed("costs", (0, 9)), {"fields": ["obs", "rewards"]}, True),
        (ROWS | {"next_known": ~ROWS["timeouts"]}, {}, False),
        ({name: values[:-1] for name, values in ROWS.items()}, {}, False),
    ],
)
def test_what_counts_as_equal(rows, options, equal):
    report = diff(rows, **options)
    assert report["equal"] == equal and json.dumps(report, allow_nan=False)
    assert bool(run("diff", "a.h5", "b.h5").stdout)


def test_text_is_compared_by_its_labels_and_names_by_their_order():
    for name, code, labels in (("x.h5", "int(costs)", "no,yes"), ("y.h5", "int(1 - costs)", "yes,no")):
        replaycli.set("a.h5", name, assignments=f"hit = {code}", labels=[f"hit={labels}"], names=[f"act={labels}"])
    report = replaycli.diff("x.h5", "y.h5")
    assert not report["values"] and list(report["types"]) == ["actions"]
    replaycli.set("x.h5", "z.h5", assignments="hit = 'maybe'", where="episode_ids == 2")
    assert replaycli.diff("x.h5", "z.h5")["first"]["b"] == "maybe"


@pytest.mark.parametrize("words", [["none.h5"], ["none.h5", "--debug"], ["a.h5", "--field", "x"], [], [__file__]])
def test_any_trouble_exits_with_2(words):
    assert run("diff", "a.h5", *words).exit_code == 2
