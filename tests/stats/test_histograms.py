"""Bins and counts against numpy."""

import numpy as np
import pytest

from replaycli.stats.histograms import Extent, Grid, bin_edges


def edges_for(values, bins=None, limits=None):
    extent = Extent()
    extent.add(np.array(values, float))
    return bin_edges(extent, bins, limits)


@pytest.mark.parametrize("limits", [(0, 4), (-0.3, 0.7), (1e9, 1e9 + 1e-4), (-1e-12, 3e-12)])
@pytest.mark.parametrize("bins", [1, 7, 49])
def test_points_on_and_beside_edges_fall_where_numpy_puts_them(limits, bins):
    edges = edges_for([], bins, limits)
    near = np.concatenate([edges, np.nextafter(edges, np.inf), np.nextafter(edges, -np.inf)])
    x, y = np.random.default_rng(0).choice(near, (2, 4000))
    grid = Grid([edges, edges])
    grid.add([x[:1000], y[:1000]])
    grid.add([x[1000:], y[1000:]])
    expected = np.histogram2d(x, y, bins, [limits, limits])[0]
    np.testing.assert_array_equal(grid.counts[0], expected)
    assert grid.outside[0] == 4000 - expected.sum() > 0


@pytest.mark.parametrize("values", [[2.5, 2.5], [0, 3, 9], [-0.1, 0.8]])
def test_given_bins_have_numpys_edges(values):
    np.testing.assert_array_equal(edges_for(values, 6), np.histogram_bin_edges(values, 6))


def test_whole_numbers_get_a_bin_each():
    assert edges_for([-1, 2]).tolist() == [-1.5, -0.5, 0.5, 1.5, 2.5]
    assert edges_for([-7, 7], limits=(0, 2.2)).tolist() == [-0.5, 0.5, 1.5, 2.5]


def test_many_whole_numbers_share_bins_equally():
    counts, _ = np.histogram(np.arange(256), edges_for([0, 255]))
    assert counts.sum() == 256
    assert len(set(counts[:-1])) == 1


@pytest.mark.parametrize("value", [0, 0.3, -1e30])
def test_a_constant_gets_one_bin_around_it(value):
    low, high = edges_for([value])
    assert low < value < high
