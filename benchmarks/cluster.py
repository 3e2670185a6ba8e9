"""`convert` on 16 pickles of 600,000 rows each, in one process and with two Dask workers, whose start is counted."""

import filecmp
import sys

from benchmarks.harness.clocks import time_commands
from benchmarks.harness.data import make_rows
from benchmarks.harness.pickles import write_pickle
from benchmarks.harness.tables import ratio_table, versions

FILES = 16
ROWS = 600_000
ALONE, SHARED = "one process", "--jobs 2"


def run(folder):
    sources = [folder / f"run{number}.pkl" for number in range(FILES)]
    write_pickle(sources[0], make_rows(ROWS))
    # Each link is read and converted in full, and they take no time to make.
    for source in sources[1:]:
        source.hardlink_to(sources[0])
    outputs = {ALONE: folder / "alone", SHARED: folder / "shared"}
    convert = [sys.executable, "-m", "replaycli", "convert", *sources, "--quiet", "-o"]
    commands = {ALONE: [*convert, outputs[ALONE]], SHARED: [*convert, outputs[SHARED], "--jobs", 2]}
    usage = time_commands(commands, rounds=1)
    names = [source.with_suffix(".h5").name for source in sources]
    assert filecmp.cmpfiles(*outputs.values(), names, shallow=False)[0] == names, "the outputs differ"
    yield f"Each pickle has {sources[0].stat().st_size / 1e6:.0f} MB; {versions('dask', 'distributed')}."
    seconds = {name: used.seconds for name, used in usage.items()}
    yield ratio_table("wall time", "s", seconds, ours=SHARED, targets={ALONE: 1.5})
