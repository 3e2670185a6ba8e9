"""merge: ids, ratios, fields that differ, duplicates, and the joint metadata."""

from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pytest

import replaycli
from replaycli import InputError, Reporter, StrictError
from replaycli.store import buffer as buffer_module
from replaycli.store.metadata import Metadata, history_step
from tests.support import assert_same_rows, make_rows, run, write_rows


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(buffer_module, "MOST_BLOCK_ROWS", 16)


def merged(*inputs, **options):
    paths = [write_rows(f"{number}.h5", rows, force=True) for number, rows in enumerate(inputs)]
    with replaycli.open(replaycli.merge(paths, "out.h5", force=True, **options).path) as buffer:
        return buffer.read()


def test_merging_in_steps_is_as_merging_at_once():
    a, b, c = (make_rows(seed=seed) for seed in range(3))
    whole = merged(a, b, c, reporter=Reporter(strict=True))
    assert np.unique(whole["episode_ids"]).tolist() == [0, 1, 2, 3, 5, 6, 7, 8, 10, 11, 12, 13]
    assert np.array_equal(whole["source_ids"], np.repeat([0, 1, 2], 33))
    assert np.array_equal(whole["actions"], np.concatenate([one["actions"] for one in (a, b, c)]))
    assert_same_rows(merged(merged(a, b), c), whole)
    assert_same_rows(merged(a, merged(b, c)), whole)


@pytest.mark.sweep(1)
@pytest.mark.parametrize("seed", range(3))
def test_a_ratio_is_exact_and_cuts_only_each_input_s_last_episode(seed):
    mix = merged(make_rows([10] * 9), make_rows([10] * 9, seed=1), ratio=[0.75, 0.25], size=61, seed=seed)
    assert np.unique(mix["episode_ids"], return_counts=True)[1].tolist() == [10, 10, 10, 10, 6, 10, 5]
    assert np.bincount(mix["source_ids"]).tolist() == [46, 15]
    with pytest.raises(InputError, match="has 33"):
        merged(make_rows(), ratio=[1], size=34)


def test_types_widen_and_absent_fields_are_filled():
    a = make_rows() | {"n": np.full(33, 2**40), "priorities": np.arange(33.0), "next_known": np.zeros(33, bool)}
    both = merged(a, make_rows(seed=1) | {"n": np.full(33, 0.5, np.float32)})
    assert both["n"].tolist() == [2**40] * 33 + [0.5] * 33
    assert (both["priorities"][33:] == 32).all()
    assert both["next_known"].tolist() == [False] * 33 + [True] * 33


@pytest.mark.parametrize("other", [{}, {"n": np.zeros((33, 2), int)}, {"n": np.zeros(33)}])
def test_unlike_fields_give_a_table(other):
    inputs = make_rows() | {"n": np.full(33, 2**60 + 1)}, make_rows(seed=1) | other
    with pytest.raises(InputError, match=r"(?s)n +int64 +0.h5.*1.h5.*Pass --common-fields"):
        merged(*inputs)
    assert "n" not in merged(*inputs, common_fields=True)


@pytest.mark.sweep(1)
@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_wide_integers_join_floats_only_if_each_is_exact(dtype):
    floats = make_rows(seed=1) | {"n": np.full(33, 0.5, np.float32)}
    both = merged(make_rows() | {"n": np.full(33, 2**60, dtype)}, floats)["n"]
    assert both.dtype == np.float64 and both.tolist() == [2**60] * 33 + [0.5] * 33
    with pytest.raises(InputError, match="fields differ"):
        merged(make_rows() | {"n": np.array([0] * 32 + [2**53 + 1], dtype)}, floats)


def test_overlapping_checkpoints_get_a_warning():
    rows = make_rows()
    later = {name: values[7:] for name, values in rows.items()}
    earlier = {name: values[:24] for name, values in rows.items()}
    with pytest.raises(StrictError, match=r"1\.h5 repeats 2 episodes of 0\.h5"):
        merged(earlier, later, reporter=Reporter(strict=True))
    assert not Path("out.h5").exists()


def test_metadata_is_kept():
    for number in (0, 1):
        values, attributes = {"env": "maze", "gamma": number}, {"rewards": {"unit": "m", "by": number}}
        metadata = Metadata(({"command": f"step{number}"},), {}, "rewards > 0", values, attributes)
        write_rows(f"{number}.h5", make_rows(seed=number), metadata=metadata)
    with replaycli.open(replaycli.merge(["0.h5", "1.h5"], "out.h5").path) as buffer:
        assert buffer.metadata.values == {"env": "maze", "inputs/0/gamma": 0, "inputs/1/gamma": 1}
        assert buffer.metadata.attributes == {"rewards": {"unit": "m", "by": 0, "by.1": 1}}
        assert [step["command"] for step in buffer.metadata.history] == ["step0", "step1", "merge"]
        assert buffer.partition_rule == "rewards > 0"


def stored(name, seed, values=(), attributes=(), rule=None, **fields):
    metadata = Metadata((history_step("test", {}, []),), {}, rule, dict(values), dict(attributes))
    return write_rows(name, make_rows((3, 4), seed=seed) | fields, metadata=metadata, force=True)


def merge(*paths, to="out.h5", **options):
    return replaycli.merge(paths, to, force=True, **options).path


def contents(path):
    with replaycli.open(path) as buffer:
        return buffer[:], replace(buffer.metadata, history=())


@pytest.mark.campaign
@pytest.mark.parametrize("seed", range(6))
def test_any_grouping_gives_the_same_rows_and_metadata(seed):
    rng = np.random.default_rng(seed)
    paths = [
        stored(
            f"{number}.h5",
            number,
            {"env": "maze", **{name: int(rng.integers(2)) for name in ("gamma", "a/b") if rng.random() < 0.8}},
            {"rewards": {"by": int(rng.integers(2))}, "metadata/env": {"v": number}, "metadata/gamma": {"v": number}},
            f"rewards > {rng.integers(2)}",
            **({"priorities": rng.random(7) * (number + 1)} if rng.random() < 0.6 else {}),
        )
        for number in range(4)
    ]
    a, b, c, d = paths
    rows, metadata = contents(merge(*paths))
    for steps in (
        merge(merge(merge(a, b, to="x.h5"), c, to="x.h5"), d, to="left.h5"),
        merge(a, merge(b, merge(c, d, to="x.h5"), to="x.h5"), to="right.h5"),
        merge(merge(a, b, to="x.h5"), merge(c, d, to="y.h5"), to="pairs.h5"),
    ):
        assert_same_rows(contents(steps)[0], rows)
        assert contents(steps)[1] == metadata


def test_a_priority_that_was_filled_in_follows_the_largest_until_it_is_changed():
    first = merge(stored("a.h5", 0), stored("b.h5", 1, priorities=np.full(7, 2.0)), to="ab.h5")
    replaycli.set(first, "trained.h5", assignments="priorities = priorities / (1 + (episode_steps == 0))")
    found = contents(merge("trained.h5", stored("c.h5", 2, priorities=np.full(7, 5.0))))[0]["priorities"]
    assert found.tolist() == [1, 5, 5, 1, 5, 5, 5] + [1, 2, 2, 1, 2, 2, 2] + [5] * 7


def test_appending_keeps_the_metadata_flat():
    whole = stored("all.h5", 0, {"seed": 0, "env": "maze"})
    for seed in range(1, 6):
        merge(whole, stored("new.h5", seed, {"seed": seed, "env": "maze"}), to=whole)
    assert contents(whole)[1].values == {"env": "maze"} | {f"inputs/{seed}/seed": seed for seed in range(6)}
    assert len(replaycli.open(whole).metadata.history) == 6 + 5


@pytest.mark.campaign
def test_an_input_that_comes_again_adds_no_metadata(monkeypatch):
    monkeypatch.setattr(buffer_module, "MOST_BLOCK_ROWS", 512)
    whole = merge(*(stored(f"{seed}.h5", seed, {"seed": seed}, {"rewards": {"by": seed}}) for seed in (0, 1)))
    once = contents(whole)[1]
    for _ in range(6):
        merge(whole, whole)
    rows, metadata = contents(whole)
    assert np.array_equal(rows["source_ids"], np.arange(128).repeat(7))
    assert (metadata.values, metadata.attributes) == (once.values, once.attributes)
    assert len(metadata.origins) < len(once.origins) + 10


def test_inputs_without_source_ids_stop_nesting_too():
    whole = stored("all.h5", 0, {"seed": 0})
    for seed in range(1, 5):
        replaycli.set(merge(whole, stored("new.h5", seed, {"seed": seed})), whole, drop="source_ids", force=True)
    values = contents(whole)[1].values
    assert sorted(values.values()) == list(range(5))
    assert max(name.count("inputs") for name in values) == 2


def test_a_value_that_was_added_after_a_merge_does_not_replace_an_input_s():
    with h5py.File(merge(stored("a.h5", 0, {"x": 1}), stored("b.h5", 1, {"x/y": 2}), to="ab.h5"), "r+") as file:
        file["metadata/x"] = 3
    values = contents(merge("ab.h5", stored("c.h5", 2)))[1].values
    assert values == {"inputs/0/x": 3, "inputs/0/other/0/x": 1, "inputs/1/x": 3, "inputs/1/other/0/x/y": 2}


def nested_as_by_release_1(merges, values):
    rows = make_rows((1,) * (merges + 1)) | {"source_ids": np.arange(merges + 1, dtype=np.int32)}
    history = (history_step("merge", {}, [("all.h5", "fields:0"), ("new.h5", "fields:1")]),)
    return write_rows("old.h5", rows, metadata=Metadata(history, values=values))


@pytest.mark.campaign
def test_a_file_that_release_1_nested_deeply_opens_and_merges_flat():
    values = {"inputs/0/" * (60 - seed) + "inputs/1/seed": seed for seed in range(1, 61)}
    old = nested_as_by_release_1(60, values | {"inputs/0/" * 60 + "seed": 0})
    assert len(contents(old)[1].values) == 61
    merged_values = contents(merge(old, stored("new.h5", 1, {"seed": 61})))[1].values
    assert merged_values == {f"inputs/{seed}/seed": seed for seed in range(62)}


def test_values_of_release_1_are_not_given_to_a_source_by_guess():
    # Either of its inputs may have been the one with two sources.
    old = nested_as_by_release_1(2, {"inputs/0/seed": 0, "inputs/1/seed": 1})
    values = contents(merge(old, stored("new.h5", 1, {"seed": 2})))[1].values
    assert values == {"inputs/0/inputs/0/seed": 0, "inputs/0/inputs/1/seed": 1, "inputs/3/seed": 2}


def test_a_loop_of_links_among_the_inputs_is_refused():
    with h5py.File(stored("a.h5", 0, {"inputs/0/x": 1}), "r+") as file:
        file["metadata/inputs/0/inputs/0"] = file["metadata/inputs/0"]
    with pytest.raises(InputError, match="second link"):
        merge("a.h5")


@pytest.mark.sweep(2)
@pytest.mark.parametrize(
    ("one", "other", "same"),
    [(30, 30.0, True), ([1, 2], np.float32([1, 2]), True), (30, 30.5, False), (2**53 + 1, 2.0**53, False)],
)
def test_numbers_are_compared_by_value(one, other, same):
    paths = [stored(f"{n}.h5", n, {"fps": fps}, {"/": {"fps": fps}}) for n, fps in enumerate((one, other))]
    metadata = contents(merge(*paths))[1]
    assert sorted(metadata.values) == (["fps"] if same else ["inputs/0/fps", "inputs/1/fps"])
    assert list(metadata.attributes["/"]) == (["fps"] if same else ["fps", "fps.1"])


def test_one_value_a_row_merges_in_the_first_input_s_shape():
    flat, column = stored("a.h5", 0, actions=np.arange(7)), stored("b.h5", 1, actions=np.arange(7)[:, None])
    assert contents(merge(flat, column))[0]["actions"].tolist() == [*range(7)] * 2
    assert contents(merge(column, flat))[0]["actions"].tolist() == [[value] for value in range(7)] * 2


def test_a_flag_says_which_rows_have_a_value():
    known = np.arange(7) % 2 == 0
    partly, wholly = stored("a.h5", 0, n=5 * known, n_known=known), stored("b.h5", 1, n=np.arange(7))
    rows = contents(merge(partly, wholly, stored("c.h5", 2)))[0]
    assert rows["n"].tolist() == [*(5 * known), *range(7), *[0] * 7]
    assert rows["n_known"].tolist() == [*known, *[True] * 7, *[False] * 7]
    assert {"n", "n_known"}.isdisjoint(contents(merge(partly, "c.h5", common_fields=True))[0])
    rows = contents(merge(partly, stored("d.h5", 3, n=np.where(known, np.nan, 1))))[0]
    assert rows["n_known"].tolist() == [*known, *~known] == (~np.isnan(rows["n"])).tolist()


def test_fill_fields_keeps_extra_fields_and_marks_the_fillers():
    stored("a.h5", 0, x=np.ones((7, 2)), ok=np.ones(7, bool))
    stored("b.h5", 1)
    assert "--fill-fields" in run("merge", "a.h5", "b.h5", "-o", "out.h5").stderr
    assert run("merge", "a.h5", "b.h5", "-o", "out.h5", "--fill-fields", "--strict").exit_code == 0
    rows = contents("out.h5")[0]
    assert np.isnan(rows["x"]).sum(axis=1).tolist() == [0] * 7 + [2] * 7
    assert rows["ok"].tolist() == rows["ok_known"].tolist() == [True] * 7 + [False] * 7
    replaycli.set("b.h5", "free.h5", drop="costs")
    with pytest.raises(InputError, match="leave out costs, or make"):
        merge("a.h5", "free.h5", fill_fields=True)


def test_the_advice_on_unfit_source_ids_works():
    stored("a.h5", 0, source_ids=np.full(7, -1))
    assert "set FILE 'NAME = source_ids' --drop source_ids" in run("merge", "a.h5", "-o", "out.h5").stderr
    assert run("set", "a.h5", "old = source_ids", "--drop", "source_ids", "-o", "b.h5").exit_code == 0
    assert contents(merge("b.h5"))[0]["old"].tolist() == [-1] * 7
