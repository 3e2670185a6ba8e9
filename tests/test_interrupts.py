"""A stop signal is never lost, and never leaves an output."""

import os
import signal
import subprocess
import sys
from contextlib import suppress

import pytest

from replaycli.interrupts import Interrupted, catching_signals, raise_if_interrupted
from replaycli.store.atomic import atomic_output
from tests.support import ROOT

# Functions of a PyDLL keep the interpreter's lock, and a mutex that is taken twice ignores signals.
STUCK = """
import ctypes, pathlib, sys, time
from replaycli.cli import watchdog
from replaycli.interrupts import Interrupted, catching_signals
from replaycli.store.atomic import atomic_output

watchdog.ANSWER_SECONDS, watchdog.CLEAN_UP_SECONDS = {seconds}
with watchdog.watched(), catching_signals(watchdog.answer), atomic_output(pathlib.Path(sys.argv[1]), force=False):
    library, mutex = ctypes.PyDLL(None), ctypes.create_string_buffer(128)
    try:
        print(flush=True)
        time.sleep({wait})
    except Interrupted:
        {clean_up}
    list(map(library.pthread_mutex_lock, [mutex, mutex]))
"""
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, the exit code is that of SIGKILL")


def stopped(folder, number, *, seconds=(0.05, 0.05), wait=0, clean_up="pass"):
    program = STUCK.format(seconds=seconds, wait=wait, clean_up=clean_up)
    command = [sys.executable, "-c", program, folder / "out"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=ROOT, start_new_session=True, **pipes) as process:
        try:
            process.stdout.readline()
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.1)
            os.killpg(process.pid, number)
            return process.communicate(timeout=60)[1].decode(), process.returncode
        finally:
            process.kill()


@pytest.mark.campaign
@linux_only
@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGHUP"])
def test_a_command_that_is_stuck_in_c_is_stopped(tmp_path, name):
    number = getattr(signal, name)
    if signal.getsignal(number) == signal.SIG_IGN:
        pytest.skip("the signal is switched off here")
    said, code = stopped(tmp_path, number)
    assert code == 128 + number and "interrupted" in said
    assert not (tmp_path / "out").exists()
    with atomic_output(tmp_path / "next", force=False):
        pass
    assert [path.name for path in tmp_path.iterdir()] == ["next"]


@pytest.mark.campaign
@linux_only
def test_a_clean_up_gets_time_but_not_for_ever(tmp_path):
    assert stopped(tmp_path, signal.SIGTERM, seconds=(60, 0.05), wait=60)[1] == 143
    slow = "time.sleep(0.7); sys.exit(7)"
    assert stopped(tmp_path, signal.SIGTERM, seconds=(0.5, 60), wait=60, clean_up=slow) == ("", 7)


def test_a_swallowed_signal_still_stops_the_output(tmp_path):
    before = signal.getsignal(signal.SIGTERM)
    with pytest.raises(Interrupted) as caught, catching_signals(), atomic_output(tmp_path / "a", force=False):  # noqa: SIM117
        with suppress(Interrupted):
            signal.raise_signal(signal.SIGTERM)
    assert caught.value.signal_number == signal.SIGTERM
    assert not list(tmp_path.iterdir())
    assert signal.getsignal(signal.SIGTERM) == before
    raise_if_interrupted()


def test_a_second_signal_lets_the_clean_up_finish():
    cleaned = False
    with pytest.raises(Interrupted), catching_signals():
        try:
            signal.raise_signal(signal.SIGTERM)
        finally:
            signal.raise_signal(signal.SIGTERM)
            cleaned = True
    assert cleaned


def test_an_ignored_signal_stays_ignored():
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with catching_signals():
            assert signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    finally:
        signal.signal(signal.SIGHUP, before)
