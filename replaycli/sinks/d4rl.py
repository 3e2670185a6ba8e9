"""D4RL's HDF5: a plain dataset for each field. DSRL reads it too if it has costs, and so does d3rlpy's `load_v1`."""

import json
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from replaycli.episodes.succession import ended
from replaycli.errors import InputError
from replaycli.reporting import counted
from replaycli.schema import FLAG, members
from replaycli.sinks.gaps import PLAIN_TERMINALS, USE_NPZ
from replaycli.sinks.plan import ExportPlan
from replaycli.sinks.text import as_strings
from replaycli.sources.descriptions import description_texts
from replaycli.sources.names import DERIVED_KEY, HISTORY_KEY
from replaycli.store.buffer import Buffer
from replaycli.store.hdf5 import create_hdf5
from replaycli.store.metadata import with_groups

ENDS = "episode_terminals"
"""d3rlpy finds the timeouts by this flag, which marks every episode's last row."""


def write_d4rl(path: Path, plan: ExportPlan) -> None:
    """One pass. The metadata, the card and the history go into attributes."""
    derives_ends = not members(ENDS, plan.buffer.fields)
    fields = {**plan.buffer.fields, **({ENDS: FLAG} if derives_ends else {})}
    counts, start, strings = Counter[str](), 0, as_strings(fields, plan.reporter, for_learners=True)
    dtypes = {name: h5py.string_dtype() if name in strings.tables else field.dtype for name, field in fields.items()}
    # With a chunk cache, HDF5 reports a full disk late, and then crashes.
    with create_hdf5(path) as file:
        datasets = {
            name: file.create_dataset(name, (plan.rows, *field.shape), dtypes[name], track_times=False)
            for name, field in fields.items()
        }
        for block in plan.blocks():
            ends = ended(block)
            stop = start + len(ends)
            counts.update(timeouts=int(block["timeouts"].sum()))
            counts["tail"] = int(ends[::-1].argmax()) if ends.any() else counts["tail"] + len(ends)
            if derives_ends:
                # d3rlpy would drop an unfinished last episode.
                block[ENDS] = np.append(ends[:-1], ends[-1] or stop == plan.rows)
            else:
                counts["unlike"] += not np.array_equal(block.get(ENDS, ()), ends)
            for name, values in block.items():
                datasets[name][start:stop] = strings.of(name, values)
            start = stop
        own = {HISTORY_KEY: json.dumps(plan.history), **({DERIVED_KEY: ENDS} if derives_ends else {})}
        own |= description_texts(fields, plan.buffer.card, always=True)
        _write_attributes(file, {**plan.buffer.metadata.values, **own})
    _report_loader_losses(counts, plan)


def check_arrays(buffer: Buffer) -> None:
    """Refuse observations or actions that are a group of fields."""
    for name in ("observations", "actions"):
        if name not in buffer.fields:
            raise InputError(
                f"D4RL needs the {name} in one array, but {buffer.path} has a dict or tuple of them; export to minari, "
                f"or {USE_NPZ}"
            )


def _write_attributes(file: h5py.File, values: Mapping[str, Any]) -> None:
    """D4RL's `sequence_dataset` takes every dataset to have a value for each row, and sees no attributes."""
    creation = h5py.h5p.create(h5py.h5p.GROUP_CREATE)
    # Only a group that tracks their order can have attributes of more than 64 kB.
    creation.set_attr_creation_order(h5py.h5p.CRT_ORDER_TRACKED)
    creation.set_obj_track_times(False)
    places = {name: f"metadata/{name}".rpartition("/") for name in values}
    for group in with_groups(group for group, _, _ in places.values()):
        h5py.h5g.create(file.id, group.encode(), gcpl=creation)
    for name, (group, _, key) in places.items():
        value = values[name]
        is_text = isinstance(value, np.ndarray) and value.dtype.hasobject and h5py.check_string_dtype(value.dtype)
        file[group].attrs[key] = value.astype("S") if is_text else value


def _report_loader_losses(counts: Counter[str], plan: ExportPlan) -> None:
    if counts["tail"]:
        tail = counted(counts["tail"], "row")
        plan.reporter.note(f"D4RL's sequence_dataset will leave out the unfinished episode of {tail} at the end")
    if both := plan.counts["both"]:
        plan.reporter.note(
            f"a terminal is a timeout too in {counted(both, 'row')}, which D4RL's qlearning_dataset will "
            f"leave out, and d3rlpy's MDPDataset refuse; {PLAIN_TERMINALS}"
        )
    if 2 * counts["timeouts"] > plan.rows:
        plan.reporter.warn(
            f"D4RL's qlearning_dataset leaves out every timeout, and that is {counts['timeouts']:,} of "
            f"{counted(plan.rows, 'row')}; get_dataset gives them all, with next_observations"
        )
    if counts["unlike"]:
        plan.reporter.warn(
            f"d3rlpy takes the field {ENDS} for the episodes' ends, which it is not; replaycli set FILE --drop {ENDS} "
            "makes room for them"
        )
