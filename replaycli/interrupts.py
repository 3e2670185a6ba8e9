"""Turns Ctrl-C and SIGTERM into an exception that can't get lost.

h5py sometimes swallows an exception raised inside its destructors, so the signal is also remembered, and raised again
between blocks and before an output is renamed into place.
"""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
# Shells report death by a signal as 128 plus its number.
SIGNAL_EXIT = 128

_received: list[int] = []


class Interrupted(KeyboardInterrupt):
    """A signal asked the program to stop."""

    def __init__(self, signal_number: int) -> None:
        super().__init__()
        self.signal_number = signal_number


def raise_if_interrupted() -> None:
    if _received:
        raise Interrupted(_received[0])


@contextmanager
def catching_signals(on_signal: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Handle the stop signals while a command runs. The library itself leaves signal handlers alone."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def handle(number: int, frame: FrameType | None) -> None:
        _received.append(number)
        if len(_received) == 1:
            on_signal()
        # A second signal must not cut the clean-up short.
        if not isinstance(sys.exc_info()[1], Interrupted):
            raise Interrupted(number)

    # A signal that nohup or the shell has switched off stays off, and a handler from C could not be put back.
    handlers = {n: signal.signal(n, handle) for n in STOP_SIGNALS if signal.getsignal(n) not in (signal.SIG_IGN, None)}
    show_unraisable = sys.unraisablehook
    sys.unraisablehook = lambda lost: None if isinstance(lost.exc_value, Interrupted) else show_unraisable(lost)
    try:
        yield
    finally:
        sys.unraisablehook = show_unraisable
        for number, handler in handlers.items():
            signal.signal(number, handler)
        _received.clear()
