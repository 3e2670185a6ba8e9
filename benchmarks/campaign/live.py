"""Faults for a live writer: a kill in a chosen phase, a size limit, and a folder that turns read-only."""

import itertools
import mmap
import os
import resource
import time
from contextlib import contextmanager

import numpy as np

import replaycli
from benchmarks.campaign.children import NOBODY, PATIENCE_SECONDS, Child, give_up_root, in_child, litter_in
from benchmarks.campaign.rows import append, assert_nothing_lost
from replaycli.store.live import settings
from replaycli.store.live.appender import Appender

PHASES = ("between calls", "adding", "wrapping", "growing", "flushing", "closing", "opening")
RINGS = [{"capacity": 50}, {"capacity": 40, "partition_capacity": 20}, {"capacity": 50, "evict": "episodes"}]
GROWING = {"capacity": None}
ROWS_AN_OPENING = 150
FIRST_GROWING_BYTES = 1 << 16


class Board:
    """What the writer is doing, in memory that outlives it."""

    def __init__(self):
        self._cells = np.frombuffer(mmap.mmap(-1, 24), np.int64)

    def read(self):
        """The phase, the file's number, and the rows whose call has returned."""
        phase, file, added = self._cells.tolist()
        return PHASES[phase], file, added

    def show(self, file, added):
        self._cells[2] = added
        self._cells[1] = file

    @contextmanager
    def phase(self, name):
        before, self._cells[0] = self._cells[0], PHASES.index(name)
        yield
        self._cells[0] = before


def _write(folder, options, board, seed):
    """Fill one file after another, each opened twice, until killed."""
    settings.FIRST_GROWING_BYTES = FIRST_GROWING_BYTES
    Appender._grow = board.phase("growing")(Appender._grow)
    rng = np.random.default_rng(seed)
    for file in itertools.count():
        board.show(file, count := 0)
        (folder / f"{file - 1}.h5").unlink(missing_ok=True)
        for end in (ROWS_AN_OPENING, 2 * ROWS_AN_OPENING):
            with board.phase("opening"):
                live = replaycli.create(folder / f"{file}.h5", resume=True, **options)
            while count < end:
                stop = count + int(rng.choice([1, 1, 1, 1, 3, 8]))
                # The first rows lay the rings out, which is part of opening.
                with board.phase(
                    "wrapping" if stop > (options["capacity"] or stop) else "adding" if count else "opening"
                ):
                    append(live, count, stop)
                board.show(file, count := stop)
                if rng.random() < 0.05:
                    with board.phase("flushing"):
                        live.flush()
            with board.phase("closing"):
                live.close()


def kill_writer(folder, aim, rng):
    """Kill a writer when it is seen in the phase `aim`, check its file, and give the phase in which it really died."""
    choices = {"wrapping": RINGS, "growing": [GROWING]}.get(aim, [*RINGS, GROWING])
    options, board, seed = choices[rng.integers(len(choices))], Board(), rng.integers(1 << 32)
    # A long phase is seen many times in a row, and the kill should not always come at its start.
    sightings = rng.integers(1, 3 if aim in ("adding", "wrapping") else 25)
    deadline = time.monotonic() + PATIENCE_SECONDS
    with Child(lambda: _write(folder, options, board, seed)) as child:
        while sightings:
            time.sleep(0.0003)
            assert child.process.is_alive(), "the writer crashed"
            assert time.monotonic() < deadline, f"the writer was never {aim}"
            sightings -= board.read()[0] == aim
        child.kill()
        child.result()
    phase, file, added = board.read()
    _check_and_carry_on(folder / f"{file}.h5", options, added)
    return phase


def _check_and_carry_on(path, options, added):
    count = assert_nothing_lost(path, options, added) if added or path.exists() else 0
    with replaycli.create(path, resume=True, **options) as live:
        append(live, count, count + 3)
    assert_nothing_lost(path, options, count + 3)
    assert not litter_in(path.parent), f"left behind: {litter_in(path.parent)}"


def hinder_writer(folder, options, fault, rng):
    """Impose `fault` on a running writer. It must get OutputError, and lose nothing. Gives the call that failed."""
    path, before = folder / "run.h5", int(rng.integers(20, 100))
    if os.geteuid() == 0:
        os.chown(folder, NOBODY, NOBODY)

    def write():
        settings.FIRST_GROWING_BYTES = FIRST_GROWING_BYTES
        give_up_root()
        live = replaycli.create(path, **options)
        append(live, 0, count := before)
        if fault == "size limit":
            resource.setrlimit(resource.RLIMIT_FSIZE, [int(rng.integers(1, 150_000))] * 2)
        else:
            folder.chmod(0o555)
        try:
            call = "growing"
            while count < 2 * ROWS_AN_OPENING:
                append(live, count, count + 1)
                count += 1
            call = "closing"
            live.close()
        except replaycli.OutputError as error:
            assert path.name in str(error), error
            return call, count
        raise AssertionError(f"the {fault} was never met")

    call, added = in_child(write)
    folder.chmod(0o755)
    _check_and_carry_on(path, options, added)
    return call
