"""--compression and --shard-size on every command that writes, and shards as the input of every command."""

import json
from pathlib import Path

import h5py
import numpy as np
import pytest

import replaycli
from tests.support import assert_same_rows, make_rows, run, write_rows

ROWS = make_rows((17, 22, 15, 19, 30, 12))
WRITERS = {
    "convert": [],
    "repair": [],
    "merge": [],
    "subsample": ["--size", 70, "--seed", 0],
    "noise": ["--std", 0.1, "--seed", 0],
    "filter": ["--where", "rewards > -1"],
    "split": ["--fraction", 0.6, "--seed", 0, "--rest", "rest", "--force"],
    "normalize": [],
    "set": ["rewards = rewards - 1"],
}


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows("one.h5", ROWS)
    write_rows("shards", ROWS, shard_size=20, compression="gzip")


def shard_names():
    return sorted(map(str, Path("shards").iterdir()))


def made_by(command, sources, output, *flags):
    result = run(command, *sources, *WRITERS[command], "-o", output, *flags)
    assert result.exit_code == 0, result.stderr
    return replaycli.open(output)


@pytest.mark.sweep(1)
@pytest.mark.parametrize("command", WRITERS)
def test_an_output_keeps_its_input_s_compression_unless_told(command):
    plain = made_by(command, ["one.h5"], "plain.h5")
    cases = [
        ("one.h5", "lzf", ["--compression", "lzf"]),
        ("shards", "gzip", []),
        ("shards", "none", ["--compression=none"]),
    ]
    assert plain.compression == "none"
    for source, expected, flags in cases:
        buffer = made_by(command, [source], f"{expected}.h5", *flags)
        assert_same_rows(buffer[:], plain[:])
        assert buffer.metadata.history[-1]["options"].get("compression") == expected
        with h5py.File(buffer.path) as file:
            assert file["observations"].compression == (None if expected == "none" else expected)


@pytest.mark.sweep(1)
@pytest.mark.parametrize("command", WRITERS)
def test_shards_out_hold_what_one_file_would(command):
    plain = made_by(command, ["one.h5"], "plain.h5")
    Path("rest").unlink(missing_ok=True)
    buffer = made_by(command, ["one.h5"], "out/", "--shard-size", 25)
    assert_same_rows(buffer[:], plain[:])
    assert len(buffer.shards) > 1
    assert buffer.metadata.history[-1]["options"]["shard_size"] == 25


@pytest.mark.sweep(1)
@pytest.mark.parametrize("command", [name for name in WRITERS if name != "merge"])
def test_a_list_or_a_glob_in(command):
    plain = made_by(command, ["one.h5"], "plain.h5")
    assert_same_rows(made_by(command, shard_names(), "list.h5")[:], plain[:])
    assert_same_rows(made_by(command, ["shards/*.h5"], "glob.h5")[:], plain[:])


@pytest.mark.campaign
def test_the_commands_that_look():
    def seen(*sources):
        # Sums are taken shard by shard, and so may differ from one file's in the last digits.
        report = json.loads(run("inspect", *sources, "--json").stdout, parse_float=lambda text: round(float(text), 10))
        assert run("validate", *sources).exit_code == 0
        assert run("plot", *sources, "--kind", "returns", "-o", "p.png").exit_code == 0
        assert run("sample", *sources, "--batch-size", 9, "--seed", 0, "-o", "b.npz", "--force").exit_code == 0
        counts = run("heatmap", *sources, "-o", "h.png", "--csv", "-").stdout
        return report["rows"], report["episodes"], report["fields"], counts, np.load("b.npz")["rewards"].tolist()

    assert seen("shards") == seen(*shard_names()) == seen("one.h5")


def test_unrelated_files_are_compared_unless_they_are_to_be_one():
    write_rows("two.h5", make_rows(seed=1))
    assert len(json.loads(run("inspect", "one.h5", "two.h5", "--json").stdout)["files"]) == 2
    assert json.loads(run("inspect", "one.h5", "two.h5", "--json", "--as-one").stdout)["rows"] == 115 + 33


def test_other_tools_files_as_one_dataset():
    for number in (2, 10):
        np.savez(
            f"part{number}.npz",
            **{name: ROWS[name] + 0 for name in list(ROWS)[:7]} | {"rewards": np.full(115, number * 1.0)},
        )
    buffer = made_by("convert", ["part*.npz"], "out", "--shard-size", 100)
    assert buffer.read()["rewards"].tolist() == [2] * 115 + [10] * 115


def test_default_outputs_go_beside_the_folder():
    assert run("noise", *shard_names(), "--std", 1).exit_code == 0
    result = run("noise", "shards", "--std", 1, "--shard-size", "2kB")
    assert "wrote shards.noise.shards: 115 rows in 3 shards" in result.stderr
    assert sorted(path.name for path in Path().iterdir()) == [
        "one.h5",
        "shards",
        "shards.noise.h5",
        "shards.noise.shards",
    ]


def test_a_folder_can_be_replaced_by_its_own_edit():
    made_by("set", ["shards"], "shards", "--shard-size", 50, "--force")
    np.testing.assert_array_equal(replaycli.open("shards").read()["rewards"], ROWS["rewards"] - 1)


def test_leaving_out_a_shard_is_a_warning():
    result = run("inspect", *shard_names()[1:], "--strict")
    assert result.exit_code == 1
    assert "lacks shard-00000.h5 of a set of 4 shards" in result.stderr


@pytest.mark.sweep(2)
@pytest.mark.parametrize(
    ("flags", "code", "words"),
    [
        (["--compression", "zip"], 2, "gzip, lzf, zstd, jpeg, none"),
        (["--shard-size", "big"], 2, "number of rows"),
        (["--shard-size", 9, "-o", "-"], 2, "can't go through a pipe"),
        (["--shard-size", 9, "-o", "shards"], 1, "--force"),
        (["--shard-size", 9, "-o", ".", "--force"], 1, "current folder"),
    ],
)
@pytest.mark.parametrize("command", ["convert", "normalize"])
def test_mistakes(command, flags, code, words):
    result = run(command, "one.h5", *flags)
    assert (result.exit_code, words in result.stderr) == (code, True), result.stderr


@pytest.mark.sweep(1)
@pytest.mark.parametrize(("width", "expected"), [(3, "none"), (300, "gzip")])
def test_another_tool_s_compression_is_kept_for_large_rows(width, expected):
    with h5py.File("d4rl.hdf5", "w") as file:
        for name, values in list(make_rows(width=width).items())[:7]:
            file.create_dataset(name, data=values, compression="gzip")
    assert made_by("convert", ["d4rl.hdf5"], "a.h5").compression == expected
    assert made_by("noise", ["d4rl.hdf5"], "b.h5").compression == expected


def test_converting_many_again_skips_only_what_has_the_compression_asked_for():
    assert run("convert", "one.h5", "shards", "-o", "out/").exit_code == 0
    assert run("convert", "one.h5", "shards", "-o", "out/").stderr.count("kept") == 2
    assert run("convert", "one.h5", "shards", "-o", "out/", "--compression", "gzip").stderr.count("kept") == 1
