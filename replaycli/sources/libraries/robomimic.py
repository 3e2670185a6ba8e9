"""robomimic's datasets: a group for each demonstration, whose `dones` may stay set after a success."""

from __future__ import annotations

import numpy as np

from replaycli.errors import InputError
from replaycli.reporting import counted
from replaycli.sources.columns import rows_where
from replaycli.sources.files.hdf5_files import Group
from replaycli.sources.source import ReadOptions
from replaycli.sources.tables.holder import Holder
from replaycli.sources.tables.stacking import stack_slot
from replaycli.sources.tables.table import Slot, Table
from replaycli.sources.tables.trajectories import table_of_trajectories
from replaycli.sources.values import Where


def recognises(holder: Holder) -> bool:
    demos = [key for key in holder.members if key.startswith("demo_")]
    return (
        bool(demos) and isinstance(holder.get(demos[0]), Group) and holder.child(demos[0]).has("actions", "num_samples")
    )


def read(holder: Holder, options: ReadOptions, used: set[Where]) -> Table:
    numbered = holder.numbered("demo_")
    demos = [holder.get(key) for key in numbered.values()]
    if not all(isinstance(demo, Group) for demo in demos):
        raise InputError("a demonstration is not a group")
    used.update(holder.paths(*numbered.values()))
    table = table_of_trajectories([{key: demo[key] for key in demo if key not in demo.attributes} for demo in demos])
    table.layout = f"a robomimic dataset of {counted(len(demos), 'demonstration')}"
    # The file's masks name demonstrations by these numbers.
    details = [
        {"demo": number, **{key: demo[key] for key in demo.attributes if key != "num_samples"}}
        for number, demo in zip(numbered, demos, strict=True)
    ]
    table.keep_for_episodes(stack_slot("the demonstrations' attributes", details, table.remarks))
    dones = table.slots.get("dones")
    if dones is not None and dones.is_scalar and not options.as_stored:
        _end_at_groups(table, dones)
    return table


def _end_at_groups(table: Table, dones: Slot) -> None:
    flagged = rows_where(dones.column, lambda rows: rows != 0)
    if early := len(np.setdiff1d(flagged, table.bounds - 1)):
        final = np.zeros(table.rows, bool)
        final[np.intersect1d(flagged, table.bounds - 1)] = True
        table.settled["dones"] = ("source_dones", "set before the end of a demonstration too")
        table.add("last dones", final, "terminals", "dones in each demonstration's last row")
        table.remarks.note(f"dones is set in {counted(early, 'row')} inside a demonstration, which goes on after them")
