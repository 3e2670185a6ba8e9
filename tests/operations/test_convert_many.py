import pickle
from pathlib import Path

import pytest

import replaycli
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
