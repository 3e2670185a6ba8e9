"""Times contenders in interleaved rounds, so that a change in the machine's load falls on all of them."""

import json
import statistics
import subprocess
import sys
import time
from typing import NamedTuple

# A child's peak memory starts at its parent's, so a small process in between starts it and does the measuring.
_MEASURE = """
import json, resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(json.dumps([time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss]))
"""
_RSS_UNIT = 1 if sys.platform == "darwin" else 1024


class Usage(NamedTuple):
    seconds: float
    peak_bytes: float


def time_calls(contenders, *, rounds=15, turn_seconds=0.1, before_turn=lambda: None):
    """The median, over the rounds, of each function's mean seconds a call. A first round warms them up."""
    turns = {name: [] for name in contenders}
    for name in _interleaved(contenders, rounds + 1):
        before_turn()
        call, calls, start = contenders[name], 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < turn_seconds or not calls:
            call()
            calls += 1
        turns[name].append(elapsed / calls)
    return {name: statistics.median(seconds[1:]) for name, seconds in turns.items()}


def time_commands(commands, *, rounds=3, before_each=lambda name: None):
    """The median wall time and peak resident memory of each command, which is a list of arguments."""
    runs = {name: [] for name in commands}
    for name in _interleaved(commands, rounds):
        before_each(name)
        report = subprocess.check_output([sys.executable, "-c", _MEASURE, *map(str, commands[name])])
        seconds, peak = json.loads(report)
        runs[name].append((seconds, peak * _RSS_UNIT))
    return {name: Usage(*map(statistics.median, zip(*found, strict=True))) for name, found in runs.items()}


def _interleaved(names, rounds):
    """Every name once a round, each round starting one further on."""
    names = list(names)
    for number in range(rounds):
        yield from names[number % len(names) :] + names[: number % len(names)]
