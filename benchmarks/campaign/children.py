"""Forked children to harm. They start in milliseconds, since the parent has imported everything."""

import ctypes
import gc
import multiprocessing
import os
import shutil
import signal
import sys
from contextlib import contextmanager

PATIENCE_SECONDS = 120
NOBODY = 65534
ZARR_NAMES = (".zarray", ".zattrs", ".zgroup")
# Linux's flags for a process's own view of the mounts, and for keeping them all to itself.
CLONE_NEWNS, MS_REC, MS_PRIVATE = 0x20000, 0x4000, 0x40000
DISK_BYTES = 1 << 27

_FORK = multiprocessing.get_context("fork")


class Child:
    """Runs `function` in a process of its own."""

    def __init__(self, function):
        self._answers, theirs = _FORK.Pipe(duplex=False)
        self.process = _FORK.Process(target=_answer, args=(function, theirs))
        self.process.start()
        theirs.close()

    def result(self):
        """What the function gave, or None if the child was killed first. Any other end is a crash."""
        assert self._answers.poll(PATIENCE_SECONDS), "the child hangs"
        try:
            answer = self._answers.recv()
        except EOFError:
            answer = None
        self.process.join()
        assert self.process.exitcode in (0, -signal.SIGKILL), f"the child crashed, with status {self.process.exitcode}"
        return answer

    def kill(self):
        self.process.kill()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()
        self.process.join()
        self._answers.close()


def _answer(function, connection):
    gc.freeze()
    ignored = []
    sys.unraisablehook = lambda failure: ignored.append(repr(failure.exc_value))
    answer = function()
    # HDF5 can crash as it lets go of a file that it failed to write.
    gc.collect()
    assert not ignored, f"an error was only printed: {ignored[0]}"
    connection.send(answer)


def in_child(function):
    with Child(function) as child:
        return child.result()


def give_up_root():
    """Permissions don't bind root."""
    if os.geteuid() == 0:
        # The checkout may be in a folder that only root can enter, and a stage returns to where it started.
        os.chdir("/")
        os.setgroups([])
        os.setgid(NOBODY)
        os.setuid(NOBODY)


def mount_small_disk(folder):
    """Cover a folder with an empty disk that only this child sees. Gives False without the right to do so."""
    libc = ctypes.CDLL(None)
    if libc.unshare(CLONE_NEWNS) or libc.mount(None, b"/", None, MS_REC | MS_PRIVATE, None):
        return False
    return not libc.mount(b"tmpfs", bytes(folder), b"tmpfs", 0, f"size={DISK_BYTES}".encode())


def fill_disk(folder, free_bytes):
    """Gives the file that takes up all other room."""
    with (ballast := folder / "ballast").open("wb") as file:
        os.posix_fallocate(file.fileno(), 0, shutil.disk_usage(folder).free - free_bytes)
    return ballast


@contextmanager
def read_only(folder):
    """Anyone may read what the folder holds, and nobody may change it."""
    paths = [folder, *folder.rglob("*")]
    for path in paths:
        path.chmod(0o555 if path.is_dir() else 0o444)
    try:
        yield
    finally:
        for path in paths:
            path.chmod(0o755 if path.is_dir() else 0o644)


def litter_in(*folders):
    return [path.name for folder in folders for path in folder.rglob(".*") if path.name not in ZARR_NAMES]
