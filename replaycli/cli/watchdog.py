"""Ends a command that does not answer a stop signal.

Python runs its signal handlers between bytecodes, so none runs while HDF5 spins on a damaged file, and no thread can
step in, since HDF5 holds the interpreter's lock. But the signal's number is still written to the wakeup descriptor,
where a small forked process waits for it. An exit that it forces is as safe as a kill.
"""

import os
import select
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from replaycli.interrupts import SIGNAL_EXIT, STOP_SIGNALS

ANSWER_SECONDS = 2.0
CLEAN_UP_SECONDS = 15.0
EXIT_SECONDS = 1.0
# These travel with the signals' numbers, and are none of them.
ANSWERED, FINISHED = 254, 255
SIGEV_THREAD = 2
MESSAGE = b"error: interrupted, and ended by force; if the command hung, an HDF5 input may be damaged\n"
# A progress bar hides it.
SHOW_CURSOR = b"\x1b[?25h"

_channel: list[int] = []
# The C library holds their addresses until the process ends.
_requests: list[object] = []


@contextmanager
def watched() -> Iterator[None]:
    """Watch over this process, where it can fork. Enter it before any thread is started."""
    if not hasattr(os, "fork") or threading.current_thread() is not threading.main_thread():
        yield
        return
    (signals, channel), (exits, trigger), parent = os.pipe(), os.pipe(), os.getpid()
    try:
        child = os.fork()
    except OSError:
        child = None
    if child == 0:
        try:
            os.close(channel)
            _watch(parent, signals, trigger)
        finally:
            os._exit(0)
    # The other descriptors stay open, since the end of either pipe would be taken for a message.
    os.set_blocking(channel, False)
    _exit_on_byte(exits)
    _channel.append(channel)
    signal.set_wakeup_fd(channel, warn_on_full_buffer=False)
    os.register_at_fork(after_in_child=_leave)
    try:
        yield
    finally:
        if child and _channel:
            _send(FINISHED)
            with suppress(ChildProcessError):
                os.waitpid(child, 0)
        _leave()


def answer() -> None:
    """Say that a signal has reached Python, which now needs time to clean up."""
    _send(ANSWERED)


def _send(message: int) -> None:
    for channel in _channel:
        with suppress(OSError):
            os.write(channel, bytes([message]))


def _leave() -> None:
    if _channel:
        signal.set_wakeup_fd(-1)
        os.close(_channel.pop())


def _watch(parent: int, signals: int, trigger: int) -> None:
    # A terminal signals the whole process group.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    stop, deadline = 0, 0.0
    while select.select([signals], [], [], max(deadline - time.monotonic(), 0) if stop else None)[0]:
        [message] = os.read(signals, 1) or [FINISHED]
        if message == FINISHED:
            return
        if message in STOP_SIGNALS and not stop:
            stop, deadline = message, time.monotonic() + ANSWER_SECONDS
        elif message == ANSWERED:
            deadline = time.monotonic() + CLEAN_UP_SECONDS
    with suppress(OSError):
        if select.select([], [2], [], 0)[1]:
            os.write(2, SHOW_CURSOR * os.isatty(2) + MESSAGE)
    os.write(trigger, bytes([SIGNAL_EXIT + stop]))
    select.select([signals], [], [], EXIT_SECONDS)
    time.sleep(EXIT_SECONDS / 10)
    if os.getppid() == parent:
        os.kill(parent, signal.SIGKILL)


def _exit_on_byte(descriptor: int) -> None:
    """Have the C library call `_exit` with the first byte that arrives, on a thread that needs no interpreter.

    No signal sent from outside gives a chosen exit code, but POSIX's asynchronous read ends in a call of any function.
    """
    if sys.platform != "linux" or sys.byteorder != "little":
        return
    import ctypes
    from ctypes import c_char, c_int, c_size_t, c_void_p

    class Event(ctypes.Structure):
        _fields_ = (("value", c_size_t), ("signal", c_int), ("notify", c_int), ("function", c_void_p))

    class Request(ctypes.Structure):
        """`struct aiocb`, as glibc and musl have it. The rest is zeros."""

        _fields_ = (
            *((name, c_int) for name in ("descriptor", "operation", "priority")),
            *(("buffer", c_void_p), ("size", c_size_t), ("event", Event), ("rest", c_char * 256)),
        )

    with suppress(OSError, AttributeError):
        # Before glibc 2.34, aio_read is in a library of its own.
        library = ctypes.CDLL(None)
        read = library.aio_read if hasattr(library, "aio_read") else ctypes.CDLL("librt.so.1").aio_read
        event = Event(SIGNAL_EXIT + signal.SIGTERM, 0, SIGEV_THREAD, ctypes.cast(library._exit, c_void_p))
        request = Request(descriptor=descriptor, size=1, event=event)
        # The byte lands on the function's argument.
        request.buffer = ctypes.addressof(request) + Request.event.offset
        _requests.append(request)
        read(ctypes.byref(request))
