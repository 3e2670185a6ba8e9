"""The commands that inspect shows really make the file again."""

import os
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import replaycli
from replaycli.cli.views.history import history_commands
from replaycli.store.metadata import Metadata, history_step
from tests.release.surface import RECORDED_RUNS
from tests.support import ROOT, make_rows, run, write_rows


def do(line, stdin=None):
    result = run(*shlex.split(line), stdin=stdin)
    assert result.exit_code == 0, result.stderr
    return result


@pytest.mark.campaign
def test_a_chain_with_pipes_merge_and_split_is_made_again(tmp_path, monkeypatch):
    for folder in ("first", "again"):
        (tmp_path / folder).mkdir()
        shutil.copy(ROOT / "sample_data" / "old.pkl", tmp_path / folder)
    monkeypatch.chdir(tmp_path / "first")
    piped = do("zip - --size 3000 -o -", do("convert old.pkl -o -").stdout_bytes).stdout_bytes
    do("noise - --std 0.1 --mean -1e-3 --field obs --field act --clip -3 inf -o 'my noise.h5'", piped)
    do("split old.pkl --fraction 0.7 -o train.h5 --rest test.h5")
    do("filter train.h5 --top 0.5 --top-by rows -o train.h5 --force")
    do("normalize test.h5 --stats-from train.h5")
    do("merge 'my noise.h5' train.h5 test.normalize.h5 --ratio 2,1,1 --size 2001 -o mix.h5")
    do("set mix.h5 'rewards = rewards - 1' 'x = obs[0]' --drop costs --partition 'x > 0' -o last.h5")
    with replaycli.open("last.h5") as buffer:
        checksum = buffer.checksum
    lines = do("inspect last.h5").stdout.partition("\nhistory\n")[2].splitlines()
    assert len(lines) == 8

    monkeypatch.chdir(tmp_path / "again")
    for line in lines:
        do(line.strip().removeprefix("replaycli "))
    with replaycli.open("last.h5") as buffer:
        assert (buffer.checksum, buffer.partition_rule) == (checksum, "x > 0")
    assert not list(Path().glob(".*"))


def test_inputs_with_one_name_are_told_apart_and_nothing_is_replaced():
    step = history_step("merge", {"force": True}, [("a.h5", "fields:1"), ("a.h5", "fields:2"), ("; ls", "fields:3")])
    assert history_commands([step], "runs/a.h5") == [
        "# a-2.h5 stands for another file named a.h5, with checksum fields:2",
        "replaycli merge a.h5 a-2.h5 '; ls' -o a-3.h5",
    ]


def history_of(*files):
    return [line[2:] for line in do(shlex.join(["inspect", *files])).stdout.partition("\nhistory\n")[2].splitlines()]


def run_in_shell(lines, shell="sh"):
    """The shell reads the lines, and hands back the words of each command, which start quicker in this process."""
    script = "\n".join(["set -e", "replaycli() { printf '%s\\0' \"$@\" END; }", *lines])
    printed = subprocess.run([shell, "-c", script], capture_output=True, check=True).stdout
    commands = [command.split("\0") for command in os.fsdecode(printed).split("\0END\0")[:-1]]
    assert len(commands) == sum(not line.startswith("# ") for line in lines)
    for words in commands:
        result = run(*words)
        assert result.exit_code == 0, (lines, result.stderr)
    return commands


@pytest.fixture
def made_again(tmp_path, monkeypatch):
    """Work goes on in a folder with a.npz, b.npz and rows.h5. The function runs a file's history in a fresh one."""
    if not shutil.which("sh"):
        pytest.skip("no shell here")
    (first := tmp_path / "first").mkdir()
    monkeypatch.chdir(first)
    for seed, name in enumerate(["a.npz", "b.npz"]):
        np.savez(name, **make_rows(seed=seed))
    write_rows("rows.h5", make_rows(seed=2) | {"priorities": np.arange(1.0, 34)}, metadata=Metadata())

    def check(file, *at_hand, shell="sh"):
        lines, again = history_of(file), tmp_path / f"again{len(list(tmp_path.iterdir()))}"
        again.mkdir()
        for name in ("a.npz", "b.npz", "rows.h5", *at_hand):
            shutil.copy(name, again)
        with monkeypatch.context() as patch, replaycli.open(file) as expected:
            patch.chdir(again)
            run_in_shell(lines, shell)
            with replaycli.open(file) as found:
                assert found.checksum == expected.checksum, lines
        return lines

    return check


@pytest.mark.sweep(1)
@pytest.mark.parametrize("words", [words for words in RECORDED_RUNS if not words.startswith(("sample", "export"))])
def test_every_option_of_every_edit(made_again, words):
    command, _, options = words.partition(" ")
    do(f"{command} rows.h5 {options} -o out.h5 --compression gzip")
    assert len(made_again("out.h5")) == 1


@pytest.mark.campaign
def test_a_live_buffer_is_a_comment_and_then_an_input(made_again):
    with replaycli.create("run.h5", 100, admit="rewards > -9 or\tcosts > 0") as live:
        live.extend(**make_rows())
    (created,) = history_of("run.h5")
    assert created.startswith("# a program recorded a live buffer: capacity=100 ")
    with replaycli.open("run.h5", "a") as live:
        live.extend(**make_rows(seed=1))
        replaycli.filter("run.h5", "meanwhile.h5", top=0.5)
    replaycli.merge(["run.h5", "meanwhile.h5"], "out.h5")
    assert [line[0] for line in made_again("meanwhile.h5", "run.h5")] == ["#", "#", "r"]
    made_again("out.h5", "run.h5")


def test_a_file_that_was_appended_to_is_not_made_without_those_rows(made_again):
    do("convert a.npz -o run.h5")
    with replaycli.open("run.h5", "a") as live:
        live.extend(**make_rows())
    do("filter run.h5 --top 0.5 -o out.h5")
    assert history_of("run.h5")[0] == made_again("out.h5", "run.h5")[0] == "replaycli convert a.npz -o run-2.h5"


@pytest.mark.sweep(1)
@pytest.mark.parametrize(
    "commands",
    [
        "convert a.npz -o a.h5; convert b.npz -o b.h5; noise b.h5 a.h5 --std 1 -o out.h5",
        "convert a.npz -o a.h5; convert b.npz -o b.h5; convert a.h5 b.h5 -o out.h5",
        "set '*.npz' 'x = 1' -o out.h5",
        "repair a.npz b.npz -o out.h5",
        "repair a.npz -o out.h5",
        "merge '*.npz' a.npz '[ba].npz' -o out.h5",
        "normalize a.npz b.npz --stats-from '*.npz' -o out.h5",
        "convert a.npz b.npz -o many/; filter many --top 0.5 -o out.h5",
        "convert a.npz --shard-size 5 -o s; filter 's/*.h5' --top 0.5 --shard-size 1kB -o out",
        "convert a.npz --shard-size 5 -o s; noise s/shard-00001.h5 --std 1 -o out.h5",
        "convert a.npz --shard-size 5 -o s; noise s/shard-00001.h5 s/shard-00002.h5 --std 1 -o out.h5",
        "convert a.npz --shard-size 5 -o s; merge s/shard-00002.h5 s/shard-00000.h5 -o out.h5",
        "convert a.npz --shard-size 5 -o s; convert b.npz --shard-size 5 -o t; noise s t --std 1 -o out.h5",
        "convert a.npz --shard-size 5 -o s; noise s --std 1 -o t/; set t x=1 -o u/; convert u/shard-00001.h5 -o out.h5",
        "noise a.npz b.npz --std 1 -o t/; convert t/shard-00001.h5 -o out.h5",
        "noise a.npz --std 1 -o shard-00003.h5; convert shard-00003.h5 -o out.h5",
        "split a.npz --fraction 0.5 --shard-size 5 -o s --rest t; merge t s/shard-00000.h5 -o out.h5",
        "split a.npz --fraction 0.5 -o x.h5 --rest out.h5",
        "split a.npz --fraction 0.5 -o x.h5 --rest y.h5; zip y.h5 x.h5 --size 20 -o out.h5",
    ],
)
def test_several_inputs_shards_and_parts(made_again, commands):
    for command in commands.split("; "):
        do(command)
    assert [line for line in made_again(commands.split()[-1]) if "*" in line or line.startswith("#")] == []


def test_layout_files_and_pins(made_again):
    do("convert a.npz --dry-run --save-layout ./-my.layout")
    do("convert a.npz --layout ./-my.layout --pin 'time_limit = 6' --no-guess --dtype float64 -o out.h5")
    made_again("out.h5", "-my.layout")


def test_flags_that_were_given_as_numbers(made_again):
    replaycli.convert("a.npz", "a.h5", assume_ordered=1, no_guess=0)
    replaycli.noise("a.h5", "b.h5", std=np.float32(0.1), relative=np.True_, linked=0, rate=0)
    replaycli.split("b.h5", "out.h5", fraction=0.5, contiguous=1)
    made_again("out.h5")


@pytest.mark.sweep(1)
@pytest.mark.parametrize(
    "name", ["-", "-a b", "a'; false; '\t\\n%s", "$x`y`!~#", "x=1", "r[1]", "a\nb", "é\x85\u200b", "\udcff", "-\t"]
)
def test_odd_names(made_again, name):
    shutil.copy("a.npz", name)
    replaycli.convert(Path(name).absolute(), f"{name}.h5")
    replaycli.set(f"{name}.h5", "out.h5", assignments=["x = (1 +\n 2)"])
    made_again("out.h5", name)


def test_an_expression_that_ends_in_a_newline(made_again):
    replaycli.filter("a.npz", "out.h5", where="(rewards > 0\n or costs > 0)\n")
    made_again("out.h5", shell="bash")


@pytest.mark.parametrize(
    "change",
    [
        {"command": "later"},
        {"command": "heatmap"},
        {"command": ["a\nfalse"]},
        {"options": {"later": "\n$(false)"}},
        {"inputs": []},
        {"inputs": 3, "options": 4},
        {"seed": 1},
    ],
)
def test_a_step_that_no_command_takes_is_a_comment(change):
    (line,) = history_commands([history_step("filter", {"top": 0.5}, [("a.h5", "fields:1")]) | change], "b.h5")
    assert line.startswith("# not a command of this release: replaycli ")
    assert line.isprintable()
