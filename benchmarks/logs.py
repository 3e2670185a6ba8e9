"""Converting a log of 10,000,000 rows, beside pandas only reading it. It needs 12 GB of disk, and 16 GB of memory."""

import sys

import numpy as np
import pandas as pd
import pyarrow
import pyarrow.csv
import pyarrow.parquet

from benchmarks.harness.clocks import time_commands
from benchmarks.harness.tables import versions

ROWS, LENGTH, SENSORS, BATCH_ROWS = 10_000_000, 500, 8, 1_000_000
MOST_BYTES = 300e6
MAP = "obs=sensor_*,action=setting,reward=yield,episode=unit,step=time"
READERS = {
    "csv": "read_csv(path)",
    # Whole, it needs over 20 GB. In pieces, pandas is quicker too.
    "jsonl": "concat(pandas.read_json(path, lines=True, chunksize=100_000))",
    "parquet": "read_parquet(path)",
}
# What a pandas user does next, to get as far as convert does.
SCRIPT = """
import h5py, numpy
log = log.assign(unit=pandas.factorize(log.unit)[0], setting=pandas.factorize(log.setting)[0])
log = log.assign(time=pandas.to_datetime(log.time).astype("int64")).sort_values(["unit", "time"])
states, ends = log.filter(like="sensor_").to_numpy(), numpy.diff(log.unit, append=-1) != 0
following = numpy.where(ends[:, None], states, numpy.roll(states, -1, axis=0))
with h5py.File(sys.argv[2], "w") as file:
    file.update(observations=states, next_observations=following, timeouts=ends)
    file.update({name: log[name].to_numpy() for name in ("setting", "yield", "unit", "time")})
"""


def run(folder):
    output = folder / "out.h5"
    lines = [
        "| log | MB | replaycli (s) | MB | at most 300 | pandas reads (s) | MB | ratio | and writes (s) | ratio |",
        "|---|---:|---:|---:|---|---:|---:|---:|---:|---:|",
    ]
    for kind, reader in READERS.items():
        for interleaved in (False, True):
            path = write_log(folder / f"log.{kind}", interleaved=interleaved)
            read = f"import sys, pandas; path = sys.argv[1]; log = pandas.{reader}"
            commands = {
                "ours": [sys.executable, "-m", "replaycli", "convert", path, "--map", MAP, "-o", output, "--quiet"],
                "read": [sys.executable, "-c", read, path],
                "script": [sys.executable, "-c", read + SCRIPT, path, output],
            }
            rounds = 1 if kind == "jsonl" else 3
            ours, peer, script = time_commands(
                commands, rounds=rounds, before_each=lambda _: output.unlink(True)
            ).values()
            verdict = "met" if ours.peak_bytes <= MOST_BYTES else "MISSED"
            lines.append(
                f"| {kind}, {'interleaved' if interleaved else 'by unit'} | {path.stat().st_size / 1e6:,.0f} "
                f"| {ours.seconds:.1f} | {ours.peak_bytes / 1e6:.0f} | {verdict} "
                f"| {peer.seconds:.1f} | {peer.peak_bytes / 1e6:,.0f} | {peer.seconds / ours.seconds:.2f} "
                f"| {script.seconds:.1f} | {script.seconds / ours.seconds:.2f} |"
            )
            path.unlink()
    yield "\n".join([*lines, "", versions("pandas", "pyarrow")])


def write_log(path, *, interleaved, rows=ROWS):
    """A plant's units, each with a row a minute: a time, a text id, sensors, a text action and a reward."""
    batches = (_batch(np.arange(start, start + BATCH_ROWS), rows, interleaved) for start in range(0, rows, BATCH_ROWS))
    if path.suffix == ".jsonl":
        with path.open("w") as file:
            file.writelines(
                one.to_json(orient="records", lines=True, date_format="iso", date_unit="s") for one in batches
            )
        return path
    schema = pyarrow.Schema.from_pandas(_batch(np.arange(1), rows, interleaved), preserve_index=False)
    unquoted = pyarrow.csv.WriteOptions(quoting_style="none")
    is_csv = path.suffix == ".csv"
    with (
        pyarrow.csv.CSVWriter(path, schema, write_options=unquoted)
        if is_csv
        else pyarrow.parquet.ParquetWriter(path, schema) as writer
    ):
        for batch in batches:
            writer.write_table(pyarrow.Table.from_pandas(batch, schema, preserve_index=False))
    return path


def _batch(numbers, rows, interleaved):
    rng, units = np.random.default_rng(numbers[0]), rows // LENGTH
    unit, step = np.divmod(numbers, units)[::-1] if interleaved else np.divmod(numbers, LENGTH)
    columns = {"time": np.datetime64("2024-03-01", "s") + 60 * step, "unit": np.char.add("unit-", unit.astype(str))}
    for sensor in range(SENSORS):
        columns[f"sensor_{sensor}"] = (10 * np.sin(unit + sensor + step / 50) + rng.normal(0, 0.1, len(step))).round(6)
    columns["setting"] = rng.choice(["left", "right", "wait"], len(step))
    return pd.DataFrame(columns | {"yield": rng.normal(size=len(step)).round(6)})
