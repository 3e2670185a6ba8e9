"""Faults for a live writer: a kill in a chosen phase, a size limit, a full disk, a folder that turns read-only."""

import itertools
import mmap
import os
import resource
import shutil
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np

import replaycli
from benchmarks.campaign.children import (
    NOBODY,
    PATIENCE_SECONDS,
    Child,
    fill_disk,
    give_up_root,
    in_child,
    litter_in,
    mount_small_disk,
)
from benchmarks.campaign.rows import EPISODE_ROWS, append, assert_nothing_lost
from replaycli.store.live import label_log, settings
from replaycli.store.live.appender import Appender

PHASES = ("between calls", "adding", "wrapping", "growing", "flushing", "closing", "suspending", "opening")
RINGS = [{"capacity": 50}, {"capacity": 40, "partition_capacity": 20}, {"capacity": 50, "evict": "episodes"}]
GROWING = {"capacity": None}
STORED_ONCE = [options | {"store_once": True} for options in (*RINGS, GROWING)]
KINDS = [*RINGS, GROWING, *STORED_ONCE]
FAULTS = ("size limit", "full disk", "read-only folder")
ROWS_AN_OPENING = 150
FIRST_GROWING_BYTES = 1 << 16
LABEL_ROOM = 1 << 8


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


def _grow_early():
    settings.FIRST_GROWING_BYTES = FIRST_GROWING_BYTES
    label_log.LEAST_ROOM = label_log.MOST_SPARE_ROOM = LABEL_ROOM


def _write(folder, options, board, seed):
    """Fill one file after another, each opened twice, until killed."""
    _grow_early()
    Appender.rewrite = board.phase("growing")(Appender.rewrite)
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
                    append(live, count, stop, options)
                board.show(file, count := stop)
                if rng.random() < 0.05:
                    with board.phase("flushing"):
                        live.flush()
            phase, stop_writing = [("closing", live.close), ("suspending", live.suspend)][rng.integers(2)]
            with board.phase(phase):
                stop_writing()


def kill_writer(folder, aim, rng):
    """Kill a writer when it is seen in the phase `aim`, check its file, and give the phase in which it really died."""
    able = {"wrapping": [one for one in KINDS if one["capacity"]], "growing": [GROWING, *STORED_ONCE]}
    choices = able.get(aim, KINDS)
    options, board, seed = choices[rng.integers(len(choices))], Board(), rng.integers(1 << 32)
    # A long phase is seen many times in a row, and the kill should not always come at its start.
    sightings = rng.integers(1, 3 if aim in ("adding", "wrapping", "suspending") else 25)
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
        append(live, count, count + 3, options)
    assert_nothing_lost(path, options, count + 3)
    assert not litter_in(path.parent), f"left behind: {litter_in(path.parent)}"


def hinder_writer(folder, options, fault, rng):
    """Impose `fault` on a running writer. It must get OutputError, and lose nothing. Gives the call that failed."""
    path, before = folder / "run.h5", int(rng.integers(20, 100))
    if os.geteuid() == 0:
        os.chown(folder, NOBODY, NOBODY)

    def write():
        _grow_early()
        if fault == "full disk":
            assert mount_small_disk(folder)
        else:
            give_up_root()
        live = replaycli.create(path, **options)
        append(live, 0, count := before, options)
        if fault == "size limit":
            resource.setrlimit(resource.RLIMIT_FSIZE, [int(rng.integers(1, 150_000))] * 2)
        elif fault == "full disk":
            ballast = fill_disk(folder, int(rng.integers(100_000)))
        else:
            folder.chmod(0o555)
        try:
            call = "growing"
            while count < 2 * ROWS_AN_OPENING:
                append(live, count, count + 1, options)
                count += 1
            call = "closing"
            live.close()
        except replaycli.OutputError as error:
            assert path.name in str(error), error
            if fault == "full disk":
                # The disk goes with this child, so the check is made here, on what a kill would leave.
                ballast.unlink()
                (copies := folder / "copies").mkdir()
                _check_and_carry_on(Path(shutil.copy(path, copies)), options, count)
            return call, count
        raise AssertionError(f"the {fault} was never met")

    call, added = in_child(write)
    folder.chmod(0o755)
    if fault != "full disk":
        _check_and_carry_on(path, options, added)
    return call


def kill_recorder(folder, rng):
    """Kill a loop that steps a recorded environment. At most the newest step that had returned may be lost."""
    import gymnasium

    from replaycli.gym import Recorder

    path, board = folder / "run.h5", Board()

    class Counting(gymnasium.Env):
        observation_space = action_space = gymnasium.spaces.Discrete(1 << 30)
        steps = 0

        def reset(self, **_):
            return self.steps, {}

        def step(self, action):
            self.steps += 1
            # A new key makes the Recorder rewrite the file.
            return self.steps, 1.0, self.steps % EPISODE_ROWS == 0, False, {f"key {self.steps // 100}": action}

    def record():
        _grow_early()
        (env := Recorder(Counting(), path)).reset()
        for step in itertools.count():
            if env.step(step)[2]:
                env.reset()
            board.show(0, step + 1)

    least = rng.integers(2, 500)
    with Child(record) as child:
        while board.read()[2] < least:
            time.sleep(0.001)
            assert child.process.is_alive(), "the Recorder crashed"
        time.sleep(rng.uniform(0, 0.02))
        child.kill()
        child.result()
    Recorder(Counting(), path, resume=True).close()
    with replaycli.open(path) as buffer:
        rows, steps = buffer[:], np.arange(len(buffer))
    assert len(steps) >= board.read()[2] - 1, "steps are missing"
    assert (rows["observations"] == steps).all() and (rows["actions"] == steps).all(), "a row is torn or lost"
    assert (rows["next_observations"] == steps + 1).all() and not litter_in(folder)
