"""Heatmaps of means, of several panels and of principal components, against numpy on whole arrays."""

import numpy as np
import pandas as pd
import pytest

import replaycli
from replaycli.plots.heatmap_drawing import colour_groups
from replaycli.stats import axes
from tests.support import make_rows, write_rows

ROWS = make_rows([40, 60])
OTHER = make_rows([30], seed=1)

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows("a.h5", ROWS)
    write_rows("b.h5", OTHER)


def histogram(drawn, rows, kept=slice(None), weights=None):
    x, y = rows["observations"][kept, :2].astype(float).T
    return np.histogram2d(x, y, [drawn.x_edges, drawn.y_edges], weights=weights)[0]


def test_a_mean_for_each_cell_leaves_out_values_that_are_not_finite():
    rewards = np.where(np.arange(100) == 5, np.nan, ROWS["rewards"])
    drawn = replaycli.heatmap(write_rows("c.h5", ROWS | {"rewards": rewards}), value="rewards", bins=6, log=True)
    kept = np.isfinite(rewards)
    with np.errstate(invalid="ignore"):
        expected = histogram(drawn, ROWS, kept, rewards[kept]) / histogram(drawn, ROWS, kept)
    np.testing.assert_allclose(drawn.panels[0].means, expected)
    np.testing.assert_allclose(pd.read_csv(drawn.csv)["mean"], expected.ravel())
    assert drawn.non_finite == 1


@pytest.mark.campaign
def test_files_share_their_bins_and_colours_and_a_difference_is_of_shares():
    drawn = replaycli.heatmap(["a.h5", "b.h5"], bins=4, diff=True)
    both = np.concatenate([ROWS["observations"], OTHER["observations"]]).astype(float)
    np.testing.assert_array_equal(drawn.x_edges, np.histogram_bin_edges(both[:, 0], 4))
    first, second = histogram(drawn, ROWS), histogram(drawn, OTHER)
    np.testing.assert_array_equal([panel.counts for panel in drawn.panels], [first, second])
    expected = np.where(first + second > 0, second / 30 - first / 100, np.nan)
    table = pd.read_csv(drawn.csv)
    assert list(table) == ["x", "y", "count_1", "count_2", "difference"]
    np.testing.assert_allclose(table["difference"], expected.ravel())
    maps, difference = colour_groups(drawn, log=False)
    assert (len(maps.maps), maps.scale.vmax) == (2, pytest.approx(max(first.max(), second.max() / 0.3)))
    assert difference.scale.vmin == -difference.scale.vmax


def test_a_file_that_an_expression_does_not_fit_is_named():
    with pytest.raises(replaycli.ExpressionError, match=r"^c\.h5: "):
        replaycli.heatmap(["a.h5", write_rows("c.h5", make_rows(width=2))], x="obs[2]")


@pytest.mark.campaign
def test_parts_and_slices_by_row():
    drawn = replaycli.heatmap("a.h5", by_partition=True, slices=3, bins=5, where="rewards > -1")
    thirds = np.searchsorted([33, 66], np.arange(100), side="right") + 1
    table = pd.read_csv(drawn.csv)
    assert [(panel.part, panel.slice) for panel in drawn.panels[2:4]] == [("safe", 3), ("violating", 1)]
    for panel in drawn.panels:
        kept = ((ROWS["costs"] > 0) == (panel.part == "violating")) & (thirds == panel.slice) & (ROWS["rewards"] > -1)
        np.testing.assert_array_equal(panel.counts, histogram(drawn, ROWS, kept))
        assert table[(table["part"] == panel.part) & (table["slice"] == panel.slice)]["count"].sum() == kept.sum()


def test_by_partition_needs_one():
    path = write_rows("c.h5", {name: values for name, values in ROWS.items() if name != "costs"})
    with pytest.raises(replaycli.InputError, match="no partition"):
        replaycli.heatmap(path, by_partition=True)


@pytest.mark.usefixtures("any_picture")
def test_slices_go_by_serial():
    serial, reporter = 1000 + np.random.default_rng(0).permutation(100), replaycli.Reporter()
    drawn = replaycli.heatmap(write_rows("c.h5", ROWS | {"serial": serial}), slices=2, reporter=reporter)
    np.testing.assert_array_equal(drawn.panels[0].counts, histogram(drawn, ROWS, serial < 1050))
    assert drawn.panels[1].period == "serial 1,050 to 1,099"
    assert not reporter.warnings


@pytest.mark.sweep(1)
@pytest.mark.parametrize(
    "more",
    [
        {"partition": np.arange(100) >= 97},
        {
            "partition": np.arange(100) % 5 == 0,
            "serial": np.arange(100) + 900 * (np.arange(100) > 0) * (np.arange(100) != 5),
        },
        {"partition": (np.arange(100) > 60) & (np.arange(100) % 2 == 0), "serial": np.arange(100)},
    ],
    ids=["stored last", "kept for longer", "kept for less long"],
)
@pytest.mark.usefixtures("any_picture")
def test_a_partition_from_another_period_is_a_warning(more):
    reporter = replaycli.Reporter()
    replaycli.heatmap(write_rows("c.h5", ROWS | more), slices=2, reporter=reporter)
    assert "different period" in reporter.warnings[0]


@pytest.mark.parametrize("exact_width", [1000, 10], ids=["covariance", "sample"])
@pytest.mark.usefixtures("any_picture")
def test_components_match_a_singular_value_decomposition(monkeypatch, exact_width):
    monkeypatch.setattr(axes, "MOST_EXACT_WIDTH", exact_width)
    rng = np.random.default_rng(0)
    states = 1e6 + rng.normal(size=(100, 3)) * [9, 4, 1] @ rng.normal(size=(3, 30))
    states[7, 3] = np.nan
    path = write_rows("c.h5", ROWS | dict.fromkeys(["observations", "next_observations"], states.reshape(100, 5, 6)))
    drawn = replaycli.heatmap(path, pca=True, bins=7)
    centred = np.delete(states, 7, axis=0) - np.delete(states, 7, axis=0).mean(axis=0)
    _, sizes, directions = np.linalg.svd(centred)
    x, y = (centred @ (direction * np.sign(max(direction, key=abs))) for direction in directions[:2])
    counts, x_edges, _ = np.histogram2d(x, y, 7)
    np.testing.assert_array_equal(drawn.counts, counts)
    np.testing.assert_allclose(drawn.x_edges, x_edges)
    assert (drawn.x, drawn.non_finite) == (f"PC 1 ({sizes[0] ** 2 / (sizes**2).sum():.0%} of variance)", 1)


@pytest.mark.usefixtures("any_picture")
def test_components_of_images_come_from_a_sample_and_place_every_row(monkeypatch):
    monkeypatch.setattr(axes, "MOST_SAMPLED_ROWS", 10)
    images = np.zeros((100, 30, 30), np.uint8)
    images[::2, 9] = 255
    reporter = replaycli.Reporter()
    path = write_rows("c.h5", ROWS | dict.fromkeys(["observations", "next_observations"], images))
    assert replaycli.heatmap(path, pca=True, bins=2, reporter=reporter).counts.sum(axis=1).tolist() == [50, 50]
    assert "10 of 100 rows" in reporter.notes[0]
