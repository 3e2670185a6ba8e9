"""What each target makes of ragged values, and of rewards, costs and flags in parts."""

import csv
import json
import pickle
from dataclasses import replace

import h5py
import numpy as np
import pytest

import replaycli
from replaycli.parts import joint_timeouts, whole_of
from replaycli.schema import Field
from replaycli.store.metadata import Metadata
from replaycli.store.writer import write_buffer
from tests.support import make_rows

AGENTS = ("red", "blue")
WORDS = ("", "up", "down")


def exported(folder, rows, to, *, described=None, **options):
    """The export's path, and its reporter."""
    if to == "parquet":
        pytest.importorskip("pyarrow")
    fields = {name: replace(Field.of(values), **(described or {}).get(name, {})) for name, values in rows.items()}
    source = write_buffer(folder / "data.h5", fields, [rows], Metadata(), rows=len(rows["terminals"]), force=True).path
    reporter = replaycli.Reporter()
    return replaycli.export(source, to=to, reporter=reporter, **options).path, reporter


def columns_of(path, to):
    """Each column as plain lists, through the format's own library."""
    if to == "parquet":
        return pytest.importorskip("pyarrow.parquet").read_table(path).to_pydict()
    if to == "pickle":
        rows = pickle.loads(path.read_bytes())
        return {key: [as_lists(row[key]) for row in rows] for key in rows[0]}
    if to == "npz":
        with np.load(path) as arrays:
            return {name: arrays[name].tolist() for name in arrays}
    found = {}
    with h5py.File(path / "data/main_data.hdf5" if to == "minari" else path) as file:
        for group in [file[f"episode_{number}"] for number in range(len(file))] if to == "minari" else [file]:
            group.visit(lambda name, group=group: found.setdefault(name, []).append(group[name]) and None)
        return {name: np.concatenate(pieces).tolist() for name, pieces in found.items() if hasattr(pieces[0], "dtype")}


def as_lists(value):
    return [as_lists(item) for item in value] if isinstance(value, list) else np.asarray(value).tolist()


def with_ragged(shape, axes=0, dtype="f4", most=None):
    """Rows with a padded `items`. `axes` come before the one whose length varies."""
    rows, rng = make_rows(), np.random.default_rng(0)
    lengths = rng.integers(0, (shape[axes] if most is None else most) + 1, (len(rows["terminals"]), *shape[:axes]))
    padded = np.zeros((len(lengths), *shape), dtype)
    for place in np.ndindex(lengths.shape):
        padded[place][: lengths[place]] = rng.integers(0, 3, (lengths[place], *shape[axes + 1 :]))
    return rows | {"items": padded, "lengths/items": lengths.astype(np.int32)}


def cut(values, lengths):
    return values[:lengths].tolist() if not lengths.ndim else [cut(*pair) for pair in zip(values, lengths, strict=True)]


def with_parts():
    rows, rng = make_rows(), np.random.default_rng(0)
    rewards, costs = rng.normal(size=(2, len(rows["terminals"]), 2))
    ended = np.stack([rows["terminals"], rows["terminals"] | (rows["episode_steps"] > 2)], 1)
    late = np.stack([rows["timeouts"], np.zeros_like(rows["timeouts"])], 1)
    parts = {"reward_parts": rewards, "cost_parts": costs, "terminal_parts": ended, "timeout_parts": late}
    wholes = {"rewards": whole_of("rewards", rewards), "costs": whole_of("costs", costs)}
    return rows | parts | wholes, {name: {"names": AGENTS} for name in parts}


@pytest.mark.parametrize("to", ["parquet", "pickle"])
@pytest.mark.parametrize(
    ("shape", "axes", "dtype", "most"),
    [((4,), 0, "i8", None), ((5, 2, 3), 0, "f4", None), ((2, 4), 1, "?", None), ((3, 4, 2), 1, "u1", 0)],
)
def test_ragged_rows_come_back_at_their_own_lengths(tmp_path, to, shape, axes, dtype, most):
    rows = with_ragged(shape, axes, dtype, most)
    path, reporter = exported(tmp_path, rows, to, map="items=items" if to == "pickle" else None)
    found = columns_of(path, to)
    assert found["items"] == cut(rows["items"], rows["lengths/items"])
    assert "lengths/items" not in found
    assert not any("lengths" in line for line in (*reporter.notes, *reporter.warnings))


@pytest.mark.parametrize("to", ["parquet", "pickle"])
@pytest.mark.parametrize(("shape", "axes"), [((4,), 0), ((4, 2), 0), ((2, 4), 1)])
def test_ragged_text(tmp_path, to, shape, axes):
    rows = with_ragged(shape, axes, "i4")
    path, _ = exported(tmp_path, rows, to, described={"items": {"labels": WORDS}}, map="items=words")
    assert columns_of(path, to) == {"words": cut(np.array(WORDS)[rows["items"]], rows["lengths/items"])}


@pytest.mark.parametrize("layout", ["list", "deque", "flags", "pair", "episodes"])
def test_every_layout_of_a_pickle_holds_ragged_arrays(tmp_path, layout):
    rows = with_ragged((5, 2)) | {"number": np.arange(33)}
    found = pickle.loads(exported(tmp_path, rows, "pickle", layout=layout, map="number,items")[0].read_bytes())
    lists = {"flags": list(found)[:1], "pair": found, "episodes": found}.get(layout, [found])
    by_number = {number: items for part in lists for number, items in part}
    assert len(by_number) == 33
    for number, items in by_number.items():
        np.testing.assert_array_equal(items, rows["items"][number, : rows["lengths/items"][number]], strict=True)


@pytest.mark.parametrize("to", ["parquet", "pickle"])
@pytest.mark.parametrize("length", [-1, 1, 5])
def test_lengths_that_would_lose_values_cut_nothing(tmp_path, to, length):
    rows = with_ragged((4,))
    rows["items"][-1], rows["lengths/items"][-1] = 7, length
    path, reporter = exported(tmp_path, rows, to, map="items=items")
    found = columns_of(path, to)
    assert found["items"] == rows["items"].tolist()
    assert found.get("lengths/items") == (rows["lengths/items"].tolist() if to == "parquet" else None)
    assert "the rows of items are written at their full width" in reporter.warnings[0]


@pytest.mark.parametrize("to", ["npz", "d4rl", "minari"])
def test_other_targets_keep_the_padding_and_the_lengths(tmp_path, to):
    rows = with_ragged((4, 2))
    found = columns_of(exported(tmp_path, rows, to)[0], to)
    assert (found["items"], found["lengths/items"]) == (rows["items"].tolist(), rows["lengths/items"].tolist())


def test_a_mapped_column_that_is_padded_brings_its_lengths(tmp_path):
    rows = with_ragged((2,))
    found = columns_of(exported(tmp_path, rows, "npz", map="items=seen")[0], "npz")
    assert found == {"seen": rows["items"].tolist(), "lengths/seen": rows["lengths/items"].tolist()}
    with exported(tmp_path, rows, "csv", map="items=seen")[0].open() as file:
        assert next(csv.reader(file)) == ["seen[0]", "seen[1]", "lengths/seen"]


@pytest.mark.parametrize("to", ["npz", "parquet", "d4rl", "minari"])
def test_parts_are_kept_beside_their_wholes(tmp_path, to):
    rows, described = with_parts()
    found = columns_of(exported(tmp_path, rows, to, described=described)[0], to)
    for name in (*described, "rewards", "costs"):
        assert found[name] == rows[name].tolist(), name


def test_the_names_of_parts_are_kept(tmp_path):
    rows, described = with_parts()
    with exported(tmp_path, rows, "csv", described=described)[0].open() as file:
        assert {"reward_parts[red]", "terminal_parts[blue]"} <= set(next(csv.reader(file)))
    with h5py.File(exported(tmp_path, rows, "d4rl", described=described)[0]) as file:
        assert json.loads(file["metadata"].attrs["replaycli_fields"])["names"]["cost_parts"] == list(AGENTS)


def test_a_pickle_holds_the_parts_in_place_of_the_wholes(tmp_path):
    rows, described = with_parts()
    path, reporter = exported(tmp_path, rows, "pickle", described=described)
    _, _, rewards, _, ended = zip(*pickle.loads(path.read_bytes()), strict=True)
    np.testing.assert_array_equal(rewards, rows["reward_parts"], strict=True)
    np.testing.assert_array_equal(ended, rows["terminal_parts"], strict=True)
    assert reporter.warnings == ["left out costs, cost_parts, timeout_parts; --map can give each a slot"]


def test_a_pickle_keeps_a_whole_that_its_parts_do_not_make(tmp_path):
    rows, described = with_parts()
    rows["rewards"][-1] += 0.01
    path, reporter = exported(tmp_path, rows, "pickle", described=described)
    assert [row[2] for row in pickle.loads(path.read_bytes())] == rows["rewards"].tolist()
    assert "reward_parts" in reporter.warnings[0]


def test_beside_observations_by_agent_a_pickle_has_parts_by_agent(tmp_path):
    rows, described = with_parts()
    for group in ("observations", "next_observations"):
        rows |= dict.fromkeys((f"{group}/{agent}" for agent in AGENTS), rows.pop(group))
    last = pickle.loads(exported(tmp_path, rows, "pickle", described=described)[0].read_bytes())[-1]
    assert last[2] == dict(zip(AGENTS, rows["reward_parts"][-1], strict=True))
    assert last[4] == {"red": False, "blue": True}


@pytest.mark.parametrize(
    ("to", "ended", "late"), [("d4rl", "terminals", "timeouts"), ("minari", "terminations", "truncations")]
)
def test_flags_agree_with_their_parts_where_an_episode_is_cut(tmp_path, to, ended, late):
    rows, described = with_parts()
    rows = {name: np.delete(values, [2, 11], axis=0) for name, values in rows.items()}
    found = columns_of(exported(tmp_path, rows, to, described=described, truncate=True)[0], to)
    parts = np.array(found["terminal_parts"])
    assert sum(found[late]) == rows["timeouts"].sum() + 2
    assert found[late] == joint_timeouts(parts, np.array(found["timeout_parts"])).tolist()
    assert found[ended] == whole_of("terminals", parts).tolist() == rows["terminals"].tolist()
