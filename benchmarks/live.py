"""Adding one row to a full live buffer of 1,000,000 rows, alone and with a batch of 256 after each."""

import itertools

import cpprb
import numpy as np

import replaycli
from benchmarks.harness.clocks import time_calls
from benchmarks.harness.data import FIVE_FIELDS, ROWS, make_rows
from benchmarks.harness.tables import OURS, ratio_table, versions

BATCH_SIZE = 256
SAMPLERS = {
    "uniform": (replaycli.UniformSampler, {}),
    "prioritized": (replaycli.PrioritizedSampler, {}),
    "partitioned": (replaycli.PartitionedSampler, {"fraction": 0.25, "partition": "rewards > 2"}),
    "uniform, Steps(32)": (replaycli.UniformSampler, {"window": replaycli.Steps(32)}),
    "uniform, NStep(3)": (replaycli.UniformSampler, {"window": replaycli.NStep(3)}),
    "uniform, FrameStack(4)": (replaycli.UniformSampler, {"window": replaycli.FrameStack(4)}),
}


def run(folder):
    data = make_rows()
    five = {name: data[name] for name in FIVE_FIELDS}
    with replaycli.create(folder / "live.h5", ROWS) as live:
        live.extend(**five, timeouts=data["timeouts"])
        layout = {name: {"shape": values.shape[1:] or 1, "dtype": values.dtype} for name, values in five.items()}
        peer = cpprb.ReplayBuffer(ROWS, layout)
        peer.add(**five)
        add = adding(live, five)
        times = time_calls({OURS: add, "cpprb, in RAM": adding(peer, five)})
        yield ratio_table("add one row", "µs", times, targets={"cpprb, in RAM": 1 / 1.5})

        lines = [
            "| sampler | the two apart (µs) | add, then sample (µs) | ratio | target |",
            "|---|---:|---:|---:|---|",
        ]
        for name, (kind, options) in SAMPLERS.items():
            apart, together = add_then_sample(add, kind(live, seed=0, fields=FIVE_FIELDS, **options))
            verdict = "met" if together <= 2 * apart else "MISSED"
            lines.append(
                f"| {name} | {apart * 1e6:.0f} | {together * 1e6:.0f} | {together / apart:.2f} | at most 2: {verdict} |"
            )
        yield "\n".join(lines)
    ways = {f"suspend, {rows:,} rows": (rows, "suspend") for rows in (ROWS // 100, ROWS)}
    ways[f"close, {ROWS:,} rows"] = ROWS, "close"
    stops = {name: stopping(folder / f"{name}.h5", five, *way) for name, way in ways.items()}
    yield ratio_table("stop, resume and add", "ms", time_calls(stops, rounds=5), ours=next(iter(ways)))
    yield versions("cpprb")


def stopping(path, five, rows, method):
    live = replaycli.create(path, rows)
    live.extend(**{name: values[:rows] for name, values in five.items()})

    def stop_and_resume():
        nonlocal live
        getattr(live, method)()
        live = replaycli.open(path, "a")
        live.add(**{name: values[0] for name, values in five.items()})

    return stop_and_resume


def adding(buffer, five):
    """Rows as an environment gives them: arrays, a Python float and a Python bool."""
    rows = itertools.cycle(
        [
            {name: values[row] if np.ndim(values[row]) else values[row].item() for name, values in five.items()}
            for row in range(10_000)
        ]
    )
    return lambda: buffer.add(**next(rows))


def add_then_sample(add, sampler):
    """The sampler catches up with the adding before its own turns, so that its cost alone is not overstated."""
    contenders = {
        "add": add,
        "sample": lambda: sampler.sample(BATCH_SIZE),
        "both": lambda: (add(), sampler.sample(BATCH_SIZE)),
    }
    times = time_calls(contenders, rounds=9, before_turn=lambda: sampler.sample(1))
    return times["add"] + times["sample"], times["both"]
