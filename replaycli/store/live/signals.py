"""Makes a program's signal handlers wait while a live file is rewritten.

A handler often closes the buffer. In the middle of a rewrite it would begin another, which needs room and time of its
own, and a signal that is sent again and again would let none finish.
"""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType


@contextmanager
def deferred_signals(*, ctrl_c: bool) -> Iterator[None]:
    """Handlers written in Python run when the block ends. Python's own, for Ctrl-C, waits only with `ctrl_c`."""
    handlers: dict[int, Callable[[int, FrameType | None], object]] = {}
    received: dict[int, FrameType | None] = {}
    deferring: int | None = os.getpid()
    number: int

    def defer(number: int, frame: FrameType | None) -> None:
        # A fork, or an exception while the handlers are put back, can leave this in place. It then passes signals on.
        if deferring == os.getpid():
            received[number] = frame
        else:
            handlers[number](number, frame)

    try:
        for number in signal.valid_signals() if threading.current_thread() is threading.main_thread() else ():
            if callable(handler := signal.getsignal(number)) and (ctrl_c or handler is not signal.default_int_handler):
                handlers[number] = handler
                signal.signal(number, defer)
        yield
    finally:
        deferring = None
        with ExitStack() as calls:
            for number, frame in reversed(received.items()):
                calls.callback(handlers[number], number, frame)
            for number, handler in handlers.items():
                signal.signal(number, handler)
