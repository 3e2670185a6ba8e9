"""Kills, full disks and read-only folders for all that writes, and damaged files for all that reads.

docs/faults.md gives the method. The run fails if any trial finds harm.
"""

import sys
import tempfile
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from benchmarks.campaign import commands, damage, live
from benchmarks.campaign.children import in_child, mount_small_disk
from benchmarks.campaign.samples import SAMPLES, write_samples
from benchmarks.campaign.stage import COMMANDS, SAMPLE_COMMANDS, Stage, make_inputs

LIVE_KILLS = 700
COMMAND_KILLS = 3
SIZE_LIMITS = 2
RECORDER_KILLS = 30
DAMAGES = {"cut": 20, "flipped": 40, "zeroed": 20, "lost": 10, "misstated": 20}
SAMPLE_ROWS = 48
ROWS = 10_000
SEED = 0


class Tally:
    """Counts the trials of each kind, and those that found harm."""

    def __init__(self):
        self.trials, self.harmful = Counter(), Counter()

    @contextmanager
    def trial(self, kind, about=""):
        try:
            yield
        except Exception as error:
            self.trials[kind] += 1
            self.harmful[kind] += 1
            print(f"{kind}: {about}: {type(error).__name__}: {error}", file=sys.stderr, flush=True)

    def table(self):
        rows = (f"| {kind} | {count:,} | {self.harmful[kind]} |" for kind, count in sorted(self.trials.items()))
        return "\n".join(["| fault | trials | with harm |", "|---|---:|---:|", *rows])


def run(folder):
    # The children that give up root must reach their folders.
    folder.chmod(0o755)
    tallies = []
    for part in (_harm_writers, _harm_commands, _damage_inputs):
        tallies.append(Tally())
        part(folder, tallies[-1], np.random.default_rng(SEED))
        yield tallies[-1].table()
    if any(tally.harmful for tally in tallies):
        raise SystemExit("the campaign found harm")


def _harm_writers(folder, tally, rng):
    while tally.trials.total() < LIVE_KILLS:
        aim = min(live.PHASES[1:], key=lambda phase: tally.trials[f"live writer killed: {phase}"])
        with _new_folder(folder) as place, tally.trial(f"live writer killed: {aim}"):
            tally.trials[f"live writer killed: {live.kill_writer(place, aim, rng)}"] += 1
    for _ in range(RECORDER_KILLS):
        with _new_folder(folder) as place, tally.trial(kind := "Recorder killed"):
            live.kill_recorder(place, rng)
            tally.trials[kind] += 1
    for fault in (one for one in live.FAULTS if one != "full disk" or _can_mount(folder)):
        for options in live.KINDS * 3:
            with _new_folder(folder) as place, tally.trial(f"live writer meets a {fault}", options):
                tally.trials[f"live writer meets a {fault}: {live.hinder_writer(place, options, fault, rng)}"] += 1


def _harm_commands(folder, tally, rng):
    inputs = make_inputs(folder / "inputs", ROWS, samples=True)
    for command in COMMANDS + SAMPLE_COMMANDS:
        with _new_folder(folder) as place:
            stage = Stage(command, inputs, place)
            for _ in range(COMMAND_KILLS):
                with tally.trial(kind := "command killed at a random moment", command):
                    begun = commands.kill_at_random(stage, rng)
                    tally.trials[f"{kind}: {'writing' if begun else 'before or after writing'}"] += 1
            with tally.trial(kind := "command killed at each step", command):
                tally.trials[kind] += commands.kill_at_each_step(stage)
            for number in range(SIZE_LIMITS):
                with tally.trial(kind := "command meets a size limit", command):
                    commands.limit_size(stage, rng, new_interpreter=not number)
                    tally.trials[kind] += 1
            for _ in range(SIZE_LIMITS * _can_mount(folder)):
                with tally.trial(kind := "command meets a full disk", command):
                    commands.run_out_of_room(stage, rng)
                    tally.trials[kind] += 1
            with tally.trial(kind := "command meets a read-only folder", command):
                commands.deny_writing(stage)
                tally.trials[kind] += 1


def _damage_inputs(folder, tally, rng):
    (inputs := folder / "samples").mkdir()
    write_samples(inputs, SAMPLE_ROWS)
    for sample in SAMPLES.values():
        with _new_folder(folder) as place:
            target = damage.Target(sample, inputs, place)
            for fault in Counter({one: DAMAGES[one] for one in target.faults}).elements():
                with tally.trial(kind := f"input {fault}"):
                    tally.trials[f"{kind}: {target.trial(fault, rng)}"] += 1


def _can_mount(folder):
    return in_child(lambda: mount_small_disk(folder))


@contextmanager
def _new_folder(parent):
    with tempfile.TemporaryDirectory(dir=parent) as name:
        Path(name).chmod(0o755)
        yield Path(name)
