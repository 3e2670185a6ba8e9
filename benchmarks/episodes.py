"""Functions along episodes, on 10,000,000 rows: `to_go` beside the usual loop, and the peak memory of each."""

import sys

import numpy as np

import replaycli
from benchmarks.harness.clocks import time_calls, time_commands
from benchmarks.harness.data import write_file
from benchmarks.harness.tables import OURS, ratio_table
from replaycli.expressions import Expression
from replaycli.expressions.across import FUNCTIONS
from replaycli.store.derived import Derived

ROWS, WIDTH, GAMMA, MOST_BYTES = 10_000_000, 3, 0.99, 300e6
LENGTHS = (1, 1000, ROWS)
PROGRAM = [sys.executable, "-m", "replaycli"]
LOOP = """
def to_go(rewards, ends):
    found, total = np.empty_like(rewards), 0.0
    for row in reversed(range(len(rewards))):
        found[row] = total = rewards[row] + 0.99 * (0.0 if ends[row] else total)
    return found
"""
SCRIPT = f"""
import os, sys
import h5py, numpy as np
{LOOP}
with h5py.File(sys.argv[1]) as file:
    data = {{name: file[name][:] for name in file if name != "metadata"}}
data["y"] = to_go(data["rewards"], data["terminals"] | data["timeouts"])
with h5py.File(sys.argv[2], "w") as file:
    for name, values in data.items():
        file[name] = values
os.fsync(os.open(sys.argv[2], os.O_RDWR))
"""


def run(folder):
    sources = {length: write_episodes(folder / f"{length}.h5", length) for length in LENGTHS}
    output = folder / "out.h5"

    def usage(commands, rounds):
        return time_commands(commands, rounds=rounds, before_each=lambda _: output.unlink(missing_ok=True))

    def command(name, source, *options):
        return [*PROGRAM, name, source, *options, "-o", output, "--quiet"]

    yield values_alone(sources[1000])
    ours = command("set", sources[1000], f"y = to_go(rewards, {GAMMA})")
    used = usage({OURS: ours, "h5py and the loop": [sys.executable, "-c", SCRIPT, sources[1000], output]}, 3)
    yield ratio_table("the whole edit", "s", {name: one.seconds for name, one in used.items()})

    edits = {
        name: ["set", f"y = {name}(obs{', 0.99' * (name in ('to_go', 'dataset_quantile'))})"] for name in FUNCTIONS
    }
    edits |= {"concat": ["set", "y = concat(obs, act)"], "trim": ["trim", "--keep", "rewards > 0"]}
    edits["--episodes-where"] = ["filter", "--episodes-where", "episode_max(rewards) > dataset_mean(rewards)"]
    lines = ["| | " + " | ".join(f"episodes of {length:,} (MB)" for length in LENGTHS) + " | at most 300 MB |"]
    lines.append("|---|" + "---:|" * len(LENGTHS) + "---|")
    for name, (edit, *options) in edits.items():
        used = usage({length: command(edit, source, *options) for length, source in sources.items()}, 1)
        peaks = [one.peak_bytes for one in used.values()]
        verdict = "met" if max(peaks) <= MOST_BYTES else "MISSED"
        lines.append(f"| {name} | {' | '.join(f'{peak / 1e6:.0f}' for peak in peaks)} | {verdict} |")
    yield "\n".join(lines)


def values_alone(path):
    """The loop has its arrays in memory, while replaycli reads them from the file."""
    buffer, defined = replaycli.open(path), {"np": np}
    exec(LOOP, defined)
    data, expression = (
        buffer.read(fields=["rewards", "timeouts"]),
        Expression(f"to_go(rewards, {GAMMA})", buffer.fields),
    )
    contenders = {
        OURS: lambda: Derived.of(buffer, [expression]).evaluate(expression, 0, ROWS),
        "the loop": lambda: defined["to_go"](data["rewards"], data["timeouts"]),
    }
    np.testing.assert_allclose(*(call() for call in contenders.values()), atol=1e-3)
    return ratio_table("the values alone", "s", time_calls(contenders, rounds=3), targets={"the loop": 5})


def write_episodes(path, length):
    rng, (ids, steps) = np.random.default_rng(0), np.divmod(np.arange(ROWS), length)
    data = {name: rng.standard_normal((ROWS, WIDTH), np.float32) for name in ("observations", "next_observations")}
    data |= {name: rng.standard_normal(ROWS, np.float32) for name in ("actions", "rewards")}
    data |= {"terminals": np.zeros(ROWS, bool), "timeouts": steps == length - 1}
    return write_file(path, data | {"episode_ids": ids, "episode_steps": steps.astype(np.int32)})
