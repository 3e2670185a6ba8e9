"""What every command shares: exit codes, messages, and the flags --quiet, --strict and --debug."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

import replaycli
from replaycli.cli.command import as_command
from tests.support import make_rows, run, write_rows


def run_function(function, *arguments):
    app = typer.Typer()
    app.command()(as_command(function))
    return CliRunner().invoke(app, list(arguments), catch_exceptions=False)


@pytest.mark.parametrize(
    ("error", "code", "message"),
    [
        (replaycli.InputError("bad data"), 1, "error: bad data\n"),
        (replaycli.UsageError("bad flag"), 2, "error: bad flag\n"),
        (replaycli.InputError("a\x1b[2J\nb"), 1, "error: a\\x1b[2J\nb\n"),
        (PermissionError(13, "Permission denied", "a.h5"), 1, "error: a.h5: Permission denied\n"),
        (MemoryError(), 1, "not enough memory"),
        (ZeroDivisionError("oops"), 1, "--debug"),
    ],
)
def test_an_error_is_one_message(error, code, message):
    def fail(terminal):
        raise error

    result = run_function(fail)
    assert (result.exit_code, result.stdout) == (code, "")
    assert message in result.stderr
    with pytest.raises(type(error)):
        run_function(fail, "--debug")


@pytest.mark.parametrize(
    ("flags", "code", "stdout", "stderr"),
    [
        ([], 0, "result\n", "note: seen\nwarning: lost\ndone\n"),
        (["--quiet"], 0, "result\n", "warning: lost\n"),
        (["-q", "--strict"], 1, "", "error: lost (a warning, which --strict makes a failure)\n"),
    ],
)
def test_quiet_and_strict(flags, code, stdout, stderr):
    def talk(terminal):
        terminal.note("seen")
        terminal.warn("lost")
        with terminal.progress("working", 2) as advance:
            advance(2)
        terminal.stdout.print("result")
        terminal.status("done")

    result = run_function(talk, *flags)
    assert (result.exit_code, result.stdout, result.stderr) == (code, stdout, stderr)


def test_a_shared_flag_may_come_before_the_command(tmp_path):
    result = run("--quiet", "sample", write_rows(tmp_path / "a.h5", make_rows()), "--batch-size", 1)
    assert (result.exit_code, result.stderr) == (0, "")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_sends_nothing_and_leaves_nothing(number):
    paths = []

    def work(terminal):
        paths.append(terminal.pipes.output("-"))
        paths[0].write_text("half")
        signal.raise_signal(number)

    # A shell switches SIGINT off for its background jobs.
    before = signal.signal(number, signal.default_int_handler)
    try:
        result = run_function(work)
    finally:
        signal.signal(number, before)
    assert (result.exit_code, result.stdout, result.stderr) == (128 + number, "", "error: interrupted\n")
    assert not paths[0].parent.exists()


def sample_into(stdout, folder):
    path = write_rows(folder / "a.h5", make_rows())
    command = [sys.executable, "-m", "replaycli", "sample", path, "--batch-size", "1", "--field", "obs", "-qo", "-"]
    buffered = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    result = subprocess.run(command, stdout=stdout, stderr=subprocess.PIPE, text=True, env=buffered, check=False)
    return result.returncode, result.stderr


@pytest.mark.campaign
def test_a_reader_that_has_gone_is_no_error_message(tmp_path):
    reading_end, writing_end = os.pipe()
    os.close(reading_end)
    with os.fdopen(writing_end, "wb") as pipe:
        assert sample_into(pipe, tmp_path) == (141, "")


@pytest.mark.campaign
@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_standard_output_is_one_message(tmp_path):
    with Path("/dev/full").open("wb") as full:
        assert sample_into(full, tmp_path) == (1, "error: No space left on device\n")
