"""`replaycli.plot`: what it counts, and what it says of the rest."""

from pathlib import Path

import numpy as np
import pytest

import replaycli
from replaycli.plots import plot
from tests.support import make_rows, write_rows

WHOLE = make_rows()
CUT = {name: values[2:] for name, values in make_rows(seed=1).items()}

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows("a.h5", WHOLE)
    write_rows("b.h5", CUT)


def totals(rows, name):
    return np.bincount(rows["episode_ids"], rows[name])


def test_returns_are_of_complete_episodes_on_shared_bins():
    reporter = replaycli.Reporter()
    drawn = replaycli.plot(["a.h5", "b.h5"], bins=4, reporter=reporter)
    returns = [totals(WHOLE, "rewards"), totals(CUT, "rewards")[1:]]
    edges = np.histogram_bin_edges(np.concatenate(returns), 4)
    np.testing.assert_allclose(drawn.histograms["total_reward"][1], edges)
    np.testing.assert_array_equal(drawn.histograms["total_reward"][0], [np.histogram(own, edges)[0] for own in returns])
    assert list(drawn.histograms) == ["total_reward", "total_cost", "length"]
    assert reporter.notes == ["b.h5: left out 1 fragment"]
    assert Path("a.plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.campaign
def test_cost_against_return_and_a_bounded_number_of_points(monkeypatch):
    expected = np.column_stack([totals(WHOLE, "costs"), totals(WHOLE, "rewards")])
    np.testing.assert_allclose(replaycli.plot("a.h5", "a.pdf", kind="cost-return", cost_limit=2).points[0], expected)
    monkeypatch.setattr(plot, "MOST_POINTS", 3)
    reporter = replaycli.Reporter()
    assert len(replaycli.plot("a.h5", kind="cost-return", reporter=reporter).points[0]) == 3
    assert "3 of 4 episodes" in reporter.notes[0]


@pytest.mark.campaign
def test_each_dimension_has_a_histogram():
    drawn = replaycli.plot(["a.h5", "b.h5"], kind="fields", bins=5, log=True)
    assert list(drawn.histograms) == ["obs[0]", "obs[1]", "obs[2]", "act[0]", "act[1]", "rewards", "costs"]
    counts, edges = drawn.histograms["act[1]"]
    np.testing.assert_array_equal(counts, [np.histogram(rows["actions"][:, 1], edges)[0] for rows in (WHOLE, CUT)])
    assert counts.sum() == 64


def test_chosen_fields_images_and_values_that_are_not_finite():
    more = {"image": np.ones((33, 9, 9), np.uint8), "odd name": np.where(np.arange(33) < 2, np.nan, 0.5)}
    reporter, wanted = replaycli.Reporter(), ["image", "odd name", "norm(act)"]
    drawn = replaycli.plot(write_rows("c.h5", WHOLE | more), kind="fields", fields=wanted, reporter=reporter)
    sums = {name: counts.sum() for name, (counts, _) in drawn.histograms.items()}
    assert sums == {"image, all values": 33 * 81, "`odd name`": 31, "norm(act)": 33}
    assert "2 in `odd name`" in reporter.warnings[0]


@pytest.mark.sweep(2)
@pytest.mark.parametrize(
    ("rows", "options", "error", "words"),
    [
        (WHOLE, {"fields": ["obs"]}, replaycli.UsageError, "--kind fields"),
        (WHOLE, {"kind": "fields", "fields": ["rewrds"]}, replaycli.ExpressionError, "rewards"),
        (WHOLE | {"episode_steps": WHOLE["episode_steps"] + 1}, {}, replaycli.InputError, "only 4 fragments"),
        ({k: v for k, v in WHOLE.items() if k != "costs"}, {"kind": "cost-return"}, replaycli.InputError, "no costs"),
        ({k: v[:0] for k, v in WHOLE.items()}, {"kind": "fields"}, replaycli.InputError, "nothing to draw"),
    ],
)
def test_refusals_leave_nothing(rows, options, error, words):
    with pytest.raises(error, match=words):
        replaycli.plot(write_rows("c.h5", rows), **options)
    assert not list(Path().glob("*.png"))
