"""Kills, size limits and read-only folders, for the live writer and for every command that writes.

docs/faults.md gives the method. The run fails if any trial finds harm.
"""

import sys
import tempfile
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from benchmarks.campaign import commands, live
from benchmarks.campaign.stage import COMMANDS, Stage, make_inputs

LIVE_KILLS = 1000
COMMAND_KILLS = 200
SIZE_LIMITS = 4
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
    for part in (_harm_writers, _harm_commands):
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
    for fault in ("size limit", "read-only folder"):
        for options in [*live.RINGS, live.GROWING] * 10:
            with _new_folder(folder) as place, tally.trial(f"live writer meets a {fault}", options):
                tally.trials[f"live writer meets a {fault}: {live.hinder_writer(place, options, fault, rng)}"] += 1


def _harm_commands(folder, tally, rng):
    inputs = make_inputs(folder / "inputs", ROWS)
    for command in COMMANDS:
        with _new_folder(folder) as place:
            stage = Stage(command, inputs, place)
            for _ in range(-(-COMMAND_KILLS // len(COMMANDS))):
                with tally.trial(kind := "command killed at a random moment", command):
                    begun = commands.kill_at_random(stage, rng)
                    tally.trials[f"{kind}: {'writing' if begun else 'before or after writing'}"] += 1
            with tally.trial(kind := "command killed at each step", command):
                tally.trials[kind] += commands.kill_at_each_step(stage)
            for number in range(SIZE_LIMITS):
                with tally.trial(kind := "command meets a size limit", command):
                    commands.limit_size(stage, rng, new_interpreter=not number)
                    tally.trials[kind] += 1
            with tally.trial(kind := "command meets a read-only folder", command):
                commands.deny_writing(stage)
                tally.trials[kind] += 1


@contextmanager
def _new_folder(parent):
    with tempfile.TemporaryDirectory(dir=parent) as name:
        Path(name).chmod(0o755)
        yield Path(name)
