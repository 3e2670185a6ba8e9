"""What must hold for each command alike: odd names work, and nothing is read from outside an HDF5 file."""

import json
import shlex
from pathlib import Path

import h5py
import numpy as np
import pytest

import replaycli
from replaycli.cli.app import COMMANDS
from replaycli.cli.views.history import history_commands
from tests.support import make_rows, run, write_rows

# Each command's options, and the ending of its output.
USES = {
    "convert": ("", ".h5"),
    "inspect": ("", None),
    "validate": ("", None),
    "diff": ("", None),
    "repair": ("", ".h5"),
    "trim": ("--start 1 --keep 'rewards > 0'", ".h5"),
    "merge": ("", ".h5"),
    "subsample": ("--size 9", ".h5"),
    "noise": ("--std 0.1", ".h5"),
    "filter": ("--where 'rewards > 0'", ".h5"),
    "split": ("--fraction 0.5", ".h5"),
    "normalize": ("", ".h5"),
    "set": ("", ".h5"),
    "heatmap": ("", ".svg"),
    "plot": ("", ".svg"),
    "report": ("", ".html"),
    "sample": ("--batch-size 4", ".npz"),
    "export": ("--to csv", ".csv"),
}
ODD = "-é t'ü 水"


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_on(command, name, *options):
    more = {"merge": [name], "diff": [name], "set": ["bonus = rewards"]}.get(command, [])
    return run(command, *shlex.split(USES[command][0]), *options, "--", name, *more)


def test_no_command_is_left_out():
    assert USES.keys() == COMMANDS.keys()


@pytest.mark.sweep(1)
@pytest.mark.parametrize("command", USES)
def test_names_with_a_leading_dash_spaces_and_accents(command):
    write_rows(f"{ODD}.h5", make_rows())
    ending = USES[command][1]
    output = Path(f"{ODD} 2{ending}")
    result = run_on(command, f"{ODD}.h5", *(["-o", output] if ending else []))
    assert result.exit_code == 0, result.stderr
    assert not ending or output.exists()
    if ending == ".h5":
        with replaycli.open(output) as made:
            checksum = made.checksum
        history = json.loads(run("inspect", "--json", f"./{output}").stdout)["history"]
        for path in Path().glob("*.h5"):
            if path.name != f"{ODD}.h5":
                path.unlink()
        pasted = run(*shlex.split(history_commands(history, str(output))[-1])[1:])
        assert pasted.exit_code == 0, pasted.stderr
        assert replaycli.open(output).checksum == checksum


def test_a_file_that_is_named_dash():
    write_rows("in.h5", make_rows())
    assert run("convert", "in.h5", "-o", "./-").exit_code == 0
    assert json.loads(run("inspect", "./-", "--json").stdout)["rows"] == 33


def test_odd_names_of_folders_and_of_other_tools_files():
    Path(ODD).mkdir()
    np.savez(f"{ODD}/{ODD}.npz", **make_rows())
    assert run("convert", "--shard-size", 10, "--", f"{ODD}/{ODD}.npz").exit_code == 0
    assert run("export", f"./{ODD}/{ODD}.shards", "--to", "minari", "-o", f"{ODD}-v0").exit_code == 0
    assert json.loads(run("inspect", "--json", "--", f"{ODD}-v0").stdout)["rows"] == 33


def link(file, name, values):
    file[name] = h5py.ExternalLink("outside.h5", "values")


def external_storage(file, name, values):
    values.tofile("outside.bin")
    file.create_dataset(name, values.shape, values.dtype, external=[("outside.bin", 0, values.nbytes)])


def virtual_dataset(file, name, values):
    layout = h5py.VirtualLayout(values.shape, values.dtype)
    layout[:] = h5py.VirtualSource("outside.h5", "values", values.shape)
    file.create_virtual_dataset(name, layout)


@pytest.mark.sweep(1)
@pytest.mark.parametrize(
    ("kind", "reach"),
    [
        ("ours", external_storage),
        ("another tool's", link),
        ("metadata", external_storage),
        ("live", virtual_dataset),
        ("shard", link),
    ],
)
def test_nothing_is_read_from_outside(reach, kind):
    rows = make_rows()
    if kind == "live":
        replaycli.create("in.h5", capacity=40).extend(**rows)
    else:
        write_rows("in.h5", rows, shard_size=15 if kind == "shard" else None)
    name = {"live": "live/rows/rewards", "metadata": "metadata/extra"}.get(kind, "rewards")
    with h5py.File("in.h5/shard-00001.h5" if kind == "shard" else "in.h5", "r+") as file:
        values = file.pop(name)[:] if name in file else rows["rewards"]
        with h5py.File("outside.h5", "w") as outside:
            outside["values"] = values
        reach(file, name, values)
        if kind == "another tool's":
            del file.attrs["replaycli_format"]
    before = set(Path().iterdir())
    for command, (_, ending) in USES.items():
        if kind == "metadata" and command in ("heatmap", "plot", "diff"):
            continue  # They never look at it.
        result = run_on(command, "in.h5", *(["-o", f"out{ending}"] if ending else []))
        assert result.exit_code == (2 if command == "diff" else 1), command
        assert "external" in result.stderr + result.stdout, command
    assert set(Path().iterdir()) == before
