"""D4RL's HDF5: a plain dataset for each field. With costs, it is DSRL's too."""

from __future__ import annotations

import json
from pathlib import Path

from replaycli.errors import InputError
from replaycli.sinks.job import Job
from replaycli.sinks.succession import OTHER_TARGETS
from replaycli.store.buffer import Buffer
from replaycli.store.unbuffered import create_hdf5

SOURCE_METADATA = "source/metadata/"


def check_arrays(buffer: Buffer) -> None:
    for name in ("observations", "actions"):
        if name not in buffer.fields:
            raise InputError(
                f"D4RL needs the {name} in one array, but {buffer.path} has a dict or tuple of them; export to minari, "
                f"or {OTHER_TARGETS}"
            )


def write_d4rl(path: Path, job: Job) -> None:
    rows = job.rows
    # With a chunk cache, HDF5 reports a full disk late, and then crashes.
    with create_hdf5(path) as file:
        datasets = {
            name: file.create_dataset(name, (rows, *field.shape), field.dtype, track_times=False)
            for name, field in job.buffer.fields.items()
        }
        start = 0
        for block in job.blocks():
            for name, values in block.items():
                datasets[name][start : start + len(values)] = values
            start += len(block["terminals"])
        stored = job.buffer.metadata.values
        # What came from a D4RL file goes back where its users look for it.
        places = {name: name.removeprefix(SOURCE_METADATA) for name in stored}
        kept = {name if place in stored else place: stored[name] for name, place in places.items()}
        for name, value in {**kept, "replaycli_history": json.dumps(job.history)}.items():
            file.create_dataset(f"metadata/{name}", data=value, track_times=False)
