"""One uniform batch of 256 joint rows of three agents, beside one agent's rows of as many bytes."""

import numpy as np

import replaycli
from benchmarks.harness.clocks import time_calls
from benchmarks.harness.data import FIVE_FIELDS, make_rows, write_file
from benchmarks.harness.tables import OURS, ratio_table

ROWS, AGENTS, BATCH_SIZE = 300_000, 3, 256
VECTORS = ("observations", "actions", "next_observations")
ONE_AGENT = "one agent, as many bytes"


def run(folder):
    data = make_rows(ROWS)
    each = {name: data[name][:, None].repeat(AGENTS, 1) for name in FIVE_FIELDS}
    parts = {"reward_parts": each["rewards"], "terminal_parts": each["terminals"]}
    on_an_axis = data | parts | {name: each[name] for name in VECTORS}
    in_groups = {name: values for name, values in on_an_axis.items() if name not in VECTORS}
    in_groups |= {f"{name}/agent_{n}": data[name] for name in VECTORS for n in range(AGENTS)}
    flat = data | {name: each[name].reshape(ROWS, -1) for name in VECTORS}
    # Further actions make up for the parts' bytes, to within one value.
    spare = sum(values[0].nbytes for values in parts.values()) // flat["actions"].itemsize
    wider = flat | {"actions": np.pad(flat["actions"], [(0, 0), (0, spare)])}
    axis, groups, *alone = (
        write_file(folder / f"{number}.h5", rows) for number, rows in enumerate([on_an_axis, in_groups, flat, wider])
    )
    for title, fields, peer in [("five fields", FIVE_FIELDS, alone[0]), ("all fields", None, alone[1])]:
        paths = {OURS: axis, f"{OURS}, agents in groups": groups, ONE_AGENT: peer}
        seconds = time_calls({name: batches(path, fields) for name, path in paths.items()})
        yield ratio_table(title, "µs", seconds, targets={ONE_AGENT: 1})


def batches(path, fields):
    sampler = replaycli.UniformSampler(replaycli.open(path), seed=0, fields=fields)
    return lambda: sampler.sample(BATCH_SIZE)
