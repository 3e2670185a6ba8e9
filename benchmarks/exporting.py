"""Time and peak memory of export on 1,000,000 rows, each run in a new process; and CSV beside pandas."""

import sys

import numpy as np
import pandas as pd

from benchmarks.harness.clocks import time_commands
from benchmarks.harness.data import make_rows, write_file
from benchmarks.harness.tables import OURS, ratio_table
from replaycli.sinks.targets import TARGETS

PANDAS = """
import os, sys
import h5py, pandas as pd

columns = {}
with h5py.File(sys.argv[1]) as file:
    for name in sys.argv[3:]:
        values = file[name][:]
        columns |= {name: values} if values.ndim == 1 else {f"{name}[{n}]": one for n, one in enumerate(values.T)}
pd.DataFrame(columns).to_csv(sys.argv[2], index=False)
os.fsync(os.open(sys.argv[2], os.O_RDWR))
"""


def run(folder):
    data = make_rows()
    path, theirs = write_file(folder / "buffer.h5", data), folder / "pandas.csv"
    commands = {to: [sys.executable, "-m", "replaycli", "--quiet", "export", path, "--to", to] for to in TARGETS}
    commands["lerobot"] += ["--fps", "30"]
    usage = time_commands(commands | {"pandas": [sys.executable, "-c", PANDAS, path, theirs, *data]}, rounds=1)
    lines = ["| `--to` | time (s) | peak (MB) |", "|---|---:|---:|"]
    lines += [f"| {to} | {usage[to].seconds:.1f} | {usage[to].peak_bytes / 1e6:.0f} |" for to in TARGETS]
    yield "\n".join(lines)

    check_csv(folder / "buffer.export.csv", data, exactly=True)
    check_csv(theirs, data, exactly=False)
    both = {OURS: usage["csv"], "h5py and pandas": usage["pandas"]}
    yield ratio_table("CSV", "s", {name: one.seconds for name, one in both.items()}, targets={"h5py and pandas": 1})
    yield ratio_table("CSV, peak", "MB", {name: one.peak_bytes for name, one in both.items()})


def check_csv(path, data, *, exactly):
    """pandas writes only the digits that a float32 needs, so its values are equal only once they are narrowed."""
    table = pd.read_csv(path, float_precision="round_trip")
    for name, values in data.items():
        found = table[[key for key in table if key.partition("[")[0] == name]].to_numpy().reshape(values.shape)
        np.testing.assert_array_equal(found if exactly else found.astype(values.dtype), values)
