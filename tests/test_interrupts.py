"""A stop signal is never lost, and never leaves an output."""

import signal
from contextlib import suppress

import pytest

from replaycli.interrupts import Interrupted, catching_signals, raise_if_interrupted
from replaycli.store.atomic import atomic_output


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
