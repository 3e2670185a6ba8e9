import pickle
from pathlib import Path

import pytest

import replaycli
from replaycli.operations.convert_many import convert_one
from tests.homemade import as_rows, assert_holds, rollout
from tests.support import run


@pytest.fixture
def runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    paths = [Path("runs", name, "buffer.pkl") for name in "abc"]
    for seed, path in enumerate(paths):
        path.parent.mkdir(parents=True)
        path.write_bytes(pickle.dumps(as_rows(rollout("walk", 80, seed=seed))))
    return paths


def test_outputs_are_named_by_their_relative_paths(runs):
    result = run("convert", *runs, "-o", "out/")
    assert result.exit_code == 0 and "warning" not in result.stderr
    for seed, name in enumerate("abc"):
        with replaycli.open(f"out/{name}/buffer.h5") as buffer:
            assert_holds(buffer[:], rollout("walk", 80, seed=seed))


def test_inputs_with_one_stem_get_their_own_outputs(runs):
    twin = runs[0].with_suffix(".obj")
    twin.write_bytes(runs[1].read_bytes())
    assert [outcome.output.name for outcome in replaycli.convert_many([runs[0], twin])] == [
        "buffer.pkl.h5",
        "buffer.obj.h5",
    ]


def test_a_bad_file_is_named_and_a_rerun_does_only_what_is_left(runs):
    whole = runs[1].read_bytes()
    runs[1].write_bytes(whole[:500])
    result = run("convert", *runs, "-o", "out/")
    assert result.exit_code == 1 and f"{runs[1]}: the pickle is truncated" in result.stderr
    assert sorted(path.parent.name for path in Path("out").rglob("*.h5")) == ["a", "c"]
    runs[1].write_bytes(whole)
    result = run("convert", *runs, "-o", "out/")
    assert (result.exit_code, result.stderr.count("kept "), result.stderr.count("wrote ")) == (0, 2, 1)


def test_an_output_of_other_bytes_or_options_is_not_taken_for_done(runs):
    replaycli.convert_many(runs, "out")
    assert all("--force" in str(outcome.error) for outcome in replaycli.convert_many(runs, "out", dtype="float32"))
    runs[0].write_bytes(runs[1].read_bytes())
    assert [outcome.error is None for outcome in replaycli.convert_many(runs, "out")] == [False, True, True]


def test_like_files_read_in_unlike_ways_get_a_warning(runs):
    runs[2].write_bytes(pickle.dumps(as_rows(rollout("walk", 80), "sarnm")))
    assert f"slot 4 went to terminals (inverted) in {runs[2]}" in run("convert", *runs, "-o", "out/").stderr


def test_several_inputs_need_a_folder(runs):
    result = run("convert", *runs, "-o", "all.h5")
    assert result.exit_code == 2 and "merge" in result.stderr


@pytest.mark.sweep(1)
@pytest.mark.parametrize("size", [30, "30", "2kB"])
def test_a_rerun_skips_whole_sets_of_shards(runs, size):
    first = replaycli.convert_many(runs, "out", shard_size=size)
    assert all(outcome.conversion.written.shards > 1 for outcome in first)
    (first[1].output / "shard-00001.h5").unlink()
    again = replaycli.convert_many(runs, "out", shard_size=size)
    assert [(one.conversion, one.error is None) for one in again] == [(None, True), (None, False), (None, True)]
    assert "--force" in str(replaycli.convert_many(runs, "out", shard_size=50)[0].error)


def test_an_error_keeps_the_text_that_it_quotes(runs):
    key = f"{runs[0].absolute()}.key"
    (outcome,) = replaycli.convert_many(runs[:1], "out", select=f"a{key}")
    assert str(outcome.error).startswith(f"{runs[0]}: ") and key in str(outcome.error)


def test_a_worker_in_another_folder_finds_the_files(runs, tmp_path, monkeypatch):
    monkeypatch.chdir("runs")
    assert convert_one(runs[0], Path("out/a.h5"), {}, tmp_path, replaycli.Reporter()).rows == 80
    assert len(replaycli.open(tmp_path / "out/a.h5")) == 80
