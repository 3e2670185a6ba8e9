"""What a newcomer asks first: help, the version, and completion."""

import re
import shlex
import subprocess
import sys

import pytest
import typer.main

import replaycli
from replaycli.cli.app import COMMANDS, app
from tests.support import run

PROGRAM = typer.main.get_command(app)


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_examples_that_parse(name):
    text = run(name, "--help").stdout
    assert re.match(rf"Usage: replaycli {name} \[OPTIONS\] [][A-Z. '=]+\n", text)
    assert "list[str]" not in text
    assert re.search(r"Arguments:\n  \S+ +[A-Z]", text)
    examples = re.findall(rf"^ +replaycli (?:{name}|zip) (.*)", text, re.MULTILINE)
    assert examples
    for example in examples:
        PROGRAM.commands[name].make_context(name, shlex.split(example.removesuffix(" > episodes.csv")))


def test_the_list_of_commands_cuts_no_summary_short():
    assert "...\n" not in run("--help").stdout.partition("Commands:")[2]


def test_the_program_s_help_is_whole_without_the_options_of_its_commands(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    printed = subprocess.check_output([sys.executable, "-m", "replaycli", "--help"], text=True)
    assert printed.split() == run("--help").stdout.split()


def test_version():
    assert run("--version").stdout == f"replaycli {replaycli.__version__}\n"


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("su", ["subsample"]),
        ("noise --rel", ["--relative"]),
        ("export buffer.h5 --to p", ["pickle", "parquet"]),
        ("split buffer.h5 --by e", ["episodes"]),
        ("filter buffer.h5 --compression z", ["zstd"]),
    ],
)
def test_completion(monkeypatch, typed, offered):
    monkeypatch.setenv("_REPLAYCLI_COMPLETE", "complete_bash")
    monkeypatch.setenv("COMP_WORDS", f"replaycli {typed}")
    monkeypatch.setenv("COMP_CWORD", str(len(typed.split())))
    assert run().stdout.split() == offered
