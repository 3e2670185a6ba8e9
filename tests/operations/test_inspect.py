"""`replaycli.inspect` against numpy on whole arrays."""

import json

import h5py
import numpy as np
import pytest

import replaycli
from replaycli.store import buffer
from replaycli.store.metadata import Metadata
from tests.support import make_rows, write_rows


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(buffer, "MOST_BLOCK_ROWS", 8)


def inspected(folder, rows, **options):
    report = replaycli.inspect(write_rows(folder / "a.h5", rows, **options))
    assert json.loads(json.dumps(report, allow_nan=False)) == report
    return report


def test_statistics_are_of_the_finite_values(tmp_path):
    rows = make_rows()
    rows["observations"][:, 0] = np.nan
    rows["observations"][3:20, 1] = np.inf
    rows["offset"] = 1e9 + rows["rewards"]
    rows["image"] = np.random.default_rng(0).integers(0, 256, (33, 9, 9), dtype=np.uint8)
    fields = inspected(tmp_path, rows)["fields"]
    assert set(fields) == set(rows)
    for name, values in rows.items():
        finite = values[np.isfinite(values)].astype(float)
        expected = {"min": finite.min(), "max": finite.max(), "mean": finite.mean(), "std": finite.std()}
        assert {key: fields[name][key] for key in expected} == pytest.approx(expected), name
        assert fields[name]["non_finite"] == values.size - finite.size
        assert (fields[name]["dtype"], fields[name]["shape"]) == (values.dtype.name, list(values.shape[1:]))
        assert ("per_dimension" in fields[name]) == (name in ("observations", "actions", "next_observations"))
    dimensions = fields["observations"]["per_dimension"]
    assert dimensions["non_finite"] == [33, 17, 0]
    assert dimensions["max"][::2] == [None, rows["observations"][:, 2].max()]


def test_a_constant_has_no_deviation_and_an_overflow_is_none(tmp_path):
    rows = make_rows() | {"dt": np.full((33, 3), 0.1), "huge": np.resize([1e308, -1e308], 33)}
    fields = inspected(tmp_path, rows)["fields"]
    assert (fields["dt"]["mean"], fields["dt"]["std"]) == (0.1, 0)
    assert (fields["huge"]["max"], fields["huge"]["std"]) == (1e308, None)


def test_fragments_are_counted_apart_from_returns(tmp_path):
    rows = {name: values[2:-1] for name, values in make_rows((7, 12, 5, 9)).items()}
    report = inspected(tmp_path, rows)
    counts = {"rows": 30, "episodes": 4, "complete_episodes": 2, "fragments": 2, "fragment_rows": 13}
    counts |= {"terminals": 2, "timeouts": 1, "violations": (rows["costs"] > 0).sum()}
    assert {key: report[key] for key in counts} == counts
    returns = [rows["rewards"][5:17].sum(), rows["rewards"][17:22].sum()]
    assert report["per_episode"]["total_reward"]["mean"] == pytest.approx(np.mean(returns))
    assert report["per_episode"]["total_cost"]["mean"] == rows["costs"][5:22].sum() / 2
    assert [report["per_episode"]["length"][key] for key in ("min", "max")] == [5, 12]


def test_without_rewards_or_costs(tmp_path):
    report = inspected(tmp_path, {k: v for k, v in make_rows().items() if k not in ("rewards", "costs")})
    assert (report["violations"], report["partition"], list(report["per_episode"])) == (0, None, ["length"])


def test_a_partition_field_wins_and_unknown_next_states_are_counted(tmp_path):
    report = inspected(tmp_path, make_rows() | {"partition": np.arange(33) < 3, "next_known": np.arange(33) > 1})
    assert (report["partition"], report["next_unknown"]) == ({"rule": "partition", "rows": 3}, 2)


def test_a_broken_rule_is_a_warning(tmp_path):
    path = write_rows(tmp_path / "a.h5", make_rows(), metadata=Metadata(partition_rule="speed > 1"))
    reporter = replaycli.Reporter()
    assert replaycli.inspect(path, reporter=reporter)["partition"] == {"rule": "speed > 1", "rows": None}
    assert "partition rule" in reporter.warnings[0]


def test_no_rows(tmp_path):
    report = inspected(tmp_path, {name: values[:0] for name, values in make_rows().items()})
    assert (report["rows"], report["episodes"], report["fields"]["actions"]["mean"]) == (0, 0, None)


def test_nan_in_a_history_becomes_none(tmp_path):
    path = write_rows(tmp_path / "a.h5", make_rows())
    with h5py.File(path, "r+") as file:
        file["metadata/history"][()] = '[{"options": {"std": NaN, "mean": 1e999}}]'
    assert replaycli.inspect(path)["history"] == [{"options": {"std": None, "mean": None}}]


def test_the_effective_sample_size_of_priorities(tmp_path):
    priorities = np.random.default_rng(0).random(33) ** 5
    report = inspected(tmp_path, make_rows() | {"priorities": priorities})
    assert report["effective_sample_size"] == pytest.approx(priorities.sum() ** 2 / (priorities**2).sum())
    assert inspected(tmp_path, make_rows() | {"priorities": np.zeros(33)}, force=True)["effective_sample_size"] is None


def with_states(path, states):
    return write_rows(path, make_rows([len(states)]) | {"observations": states, "next_observations": states})


def test_coverage_is_on_shared_bins(tmp_path):
    states = np.array([[0, 0], [0, 1], [1, 1], [9, 9], [9, 9]])
    result = replaycli.inspect([with_states(tmp_path / "a.h5", states[:3]), with_states(tmp_path / "b.h5", states[2:])])
    assert result["coverage"] == {"axes": ["obs[0]", "obs[1]"], "bins": [10, 10], "cells": 4}
    assert [report["coverage"] for report in result["files"]] == [
        {"cells": 3, "share": 0.75, "alone": 2},
        {"cells": 2, "share": 0.5, "alone": 1},
    ]


def test_coverage_of_wide_states_sees_their_last_dimensions(tmp_path):
    wide = np.zeros((400, 12))
    wide[:, -3:] = np.random.default_rng(0).normal(size=(400, 3))
    paths = [with_states(tmp_path / "a.h5", wide), with_states(tmp_path / "b.h5", wide / 100)]
    broad, narrow = (report["coverage"]["cells"] for report in replaycli.inspect(paths)["files"])
    assert broad > 10 * narrow


def test_unlike_files_are_compared_without_coverage(tmp_path):
    paths = [write_rows(tmp_path / f"{width}.h5", make_rows(width=width)) for width in (2, 3)]
    reporter = replaycli.Reporter()
    result = replaycli.inspect(paths, reporter=reporter)
    assert (result["coverage"], [report["rows"] for report in result["files"]]) == (None, [33, 33])
    assert "unlike" in reporter.notes[0]
