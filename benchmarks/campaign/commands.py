"""Faults for a command that writes: a kill at any moment or step, a size limit, a full disk, a read-only folder."""

import itertools
import os
import resource
import signal
import subprocess
import sys
import time

from benchmarks.campaign.children import (
    PATIENCE_SECONDS,
    Child,
    fill_disk,
    give_up_root,
    in_child,
    litter_in,
    mount_small_disk,
    read_only,
)
from benchmarks.campaign.stage import FUNCTIONS, contents

# Python's audit events for what changes a folder. The gaps between them are too short to hit by chance.
STEPS = {"os.mkdir", "os.link", "os.rename", "os.remove", "os.rmdir"}


def kill_at_random(stage, rng):
    """Try until a kill lands before the command ends. Gives whether it had begun to write."""
    for attempt in itertools.count():
        stage.reset(earlier=rng.random() < 0.5)
        with Child(stage.run) as child:
            time.sleep(rng.uniform(0, stage.seconds) * 0.8**attempt)
            child.kill()
            killed = child.result() is None
        if killed:
            begun = bool(litter_in(stage.folder, stage.temporary)) or contents(stage.folder) != stage.before
            stage.check_next_run()
            return begun


def kill_at_each_step(stage, *, run_again=True):
    """Kill it before its first step, then before its second, and so on. Gives the number of kills."""

    def run(steps_left):
        def count(event, _):
            nonlocal steps_left
            if event in STEPS and (steps_left := steps_left - 1) < 0:
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(count)
        return stage.run()

    for steps in itertools.count():
        stage.reset(earlier=True)
        if in_child(lambda steps=steps: run(steps)) is not None:
            return steps
        (stage.check_next_run if run_again else stage.check_unharmed)()


def limit_size(stage, rng, *, new_interpreter=False):
    """No file may grow past a size that the command needs. A new interpreter also shows a crash on the way out."""
    most = int(rng.integers(1, stage.largest_file))

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (most, most))

    stage.reset(earlier=True)
    if new_interpreter and stage.words[0] not in FUNCTIONS:
        ended = subprocess.run(
            [sys.executable, "-B", "-m", "replaycli", *stage.words],
            cwd=stage.folder,
            env={**os.environ, "TMPDIR": str(stage.temporary)},
            preexec_fn=limit,
            capture_output=True,
            text=True,
            timeout=PATIENCE_SECONDS,
        )
        status, message = ended.returncode, ended.stderr
    else:
        status, message = in_child(lambda: limit() or stage.run())
    _check_refusal(stage, status, message, "file too large")


def run_out_of_room(stage, rng):
    """The output and TMPDIR share a real disk, with less room than the output's size. One with holes may still fit."""
    free_bytes = int(rng.integers(stage.largest_file))

    def run():
        (disk := stage.folder.with_name("disk")).mkdir(exist_ok=True)
        assert mount_small_disk(disk)
        stage.folder, stage.temporary = disk / "work", disk / "tmp"
        stage.reset(earlier=True)
        fill_disk(disk, free_bytes)
        status, message = stage.run()
        try:
            if status:
                _check_refusal(stage, status, message, "no space left")
            else:
                assert contents(stage.folder) == stage.after, "it succeeded, with another result"
        except AssertionError as harm:
            return str(harm)
        return ""

    harm = in_child(run)
    assert harm == "", harm


def deny_writing(stage):
    """The command is refused, while its input can still be read."""

    def run():
        give_up_root()
        return stage.run(), stage.run(["inspect", stage.words[1]])

    stage.reset(earlier=True)
    stage.run(["inspect", stage.words[1]])
    with read_only(stage.folder):
        (status, message), looked = in_child(run)
    assert looked[0] == 0, looked
    _check_refusal(stage, status, message, "permission")


def _check_refusal(stage, status, message, cause):
    words = " ".join(message.lower().split())
    assert status == 1, f"the status is {status}: {message}"
    assert cause in words and "traceback" not in words and "fault in replaycli" not in words, message
    if "many" in stage.words:
        # Each of many inputs is converted by itself, so some may get through.
        stage.check_unharmed()
    else:
        assert contents(stage.folder) == stage.before, "a failed command changed something"
    stage.check_no_litter()
