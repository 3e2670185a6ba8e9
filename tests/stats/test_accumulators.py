"""Every accumulator gives the same for one pass as for ranges of rows that are pickled and merged."""

import pickle

import numpy as np
import pytest

from replaycli.expressions import Expression
from replaycli.schema import Field
from replaycli.stats.accumulators import ByColumn, Column, OverEpisodes, OverValues
from replaycli.stats.axes import Covariance, ExpressionAxes
from replaycli.stats.histograms import FiniteExtent, Histogram, OutcomeSample
from replaycli.stats.overview import Overview
from replaycli.stats.points import CellCounts, Periods, PointExtents, Points, Slices
from tests.support import make_rows

ROWS = {name: values[2:-1] for name, values in make_rows((7, 12, 5, 9, 4, 6)).items()}
ROWS["observations"][20, 0] = np.nan
RANGES = [(0, 17), (17, 17), (17, 31), (31, 40)]
FIELDS = {name: Field.of(values) for name, values in ROWS.items()}
VIOLATION = Expression.condition("costs > 0", FIELDS)
AXES = ExpressionAxes(["obs[0]", "act[0]"], FIELDS)
POINTS = Points(AXES, None, Expression.number("rewards", FIELDS), VIOLATION, Slices(False, 0, 39, 3))
EDGES = np.linspace(-3, 3, 5)

ACCUMULATORS = {
    "overview": (Overview(FIELDS, VIOLATION), lambda own: own.result()),
    "reach": (PointExtents(POINTS), lambda own: [own.non_finite, *map(vars, own.extents)]),
    "visits": (CellCounts(POINTS, [EDGES, EDGES]), lambda own: [own.non_finite, vars(own.grid)]),
    "periods": (
        Periods(VIOLATION, by_serial=False),
        lambda own: [vars(own.partition), vars(own.rest), own.partition_rows],
    ),
    "covariance": (Covariance(["observations"], 3), lambda own: [own.rows, own.mean, own.scatter]),
    "outcomes": (OverEpisodes(FIELDS, OutcomeSample(3)), lambda own: [own.finish().table, own.complete, own.fragments]),
    "spans": (OverEpisodes(FIELDS, ByColumn(length=FiniteExtent())), lambda own: vars(own.finish()["length"])),
    "histograms": (
        OverValues(FIELDS, [Column("x", "obs", 0)], ByColumn(x=Histogram(EDGES))),
        lambda own: [vars(own.finish()["x"].grid), own.finish()["x"].non_finite],
    ),
}


def copied(value):
    return pickle.loads(pickle.dumps(value))


def over(empty, start, stop, size):
    accumulator = copied(empty)
    for first in range(start, stop, size):
        accumulator.add({name: ROWS[name][first : min(first + size, stop)] for name in empty.inputs}, first)
    return copied(accumulator)


def leaves(value):
    if isinstance(value, dict | list | np.ndarray):
        return [leaf for part in (value.values() if isinstance(value, dict) else value) for leaf in leaves(part)]
    return [] if value is None or isinstance(value, str) else [float(value)]


@pytest.mark.parametrize(("empty", "result"), ACCUMULATORS.values(), ids=ACCUMULATORS)
def test_ranges_merge_to_one_pass(empty, result):
    merged = copied(empty)
    for start, stop in RANGES:
        merged.merge(over(empty, start, stop, 3))
    expected = leaves(result(over(empty, 0, 40, 40)))
    assert leaves(result(merged)) == pytest.approx(expected, rel=1e-12)
    assert leaves(result(copied(empty))) != expected
