"""robomimic's datasets: a group for each demonstration, whose `dones` may stay set after a success."""

from dataclasses import replace

import numpy as np

from replaycli.errors import InputError
from replaycli.reporting import counted
from replaycli.sources.columns import rows_where
from replaycli.sources.facts import Fact
from replaycli.sources.files.hdf5_files import Group
from replaycli.sources.layout import ReadOptions
from replaycli.sources.row_sets import common, without
from replaycli.sources.tables.buffer_object import Container
from replaycli.sources.tables.columnar import table_of_episodes
from replaycli.sources.tables.stacking import stack_slot
from replaycli.sources.tables.table import Slot, Table


def recognises(saved: Container) -> bool:
    key = next((key for key in saved.members if key.startswith("demo_")), None)
    return key is not None and isinstance(saved.get(key), Group) and saved.child(key).has("actions", "num_samples")


def read(saved: Container, options: ReadOptions) -> Table:
    numbered = saved.numbered("demo_")
    demos = [saved.get(key) for key in numbered.values()]
    if not all(isinstance(demo, Group) for demo in demos):
        raise InputError("a demonstration is not a group")
    table = table_of_episodes([{key: demo[key] for key in demo if key not in demo.attributes} for demo in demos])
    # The file's masks name demonstrations by these numbers.
    details = [
        {"demo": number, **{key: demo[key] for key in demo.attributes if key != "num_samples"}}
        for number, demo in zip(numbered, demos, strict=True)
    ]
    facts: list[Fact] = []
    table = table.with_details(stack_slot("the demonstrations' attributes", details, facts))
    description = f"a robomimic dataset of {counted(len(demos), 'demonstration')}"
    table = replace(table, description=description, facts=(*table.facts, *facts))
    table = table.with_used(*saved.paths(*numbered.values()))
    dones = table.slots.get("dones")
    return _with_final_dones(table, dones) if dones and dones.is_scalar and not options.as_stored else table


def _with_final_dones(table: Table, dones: Slot) -> Table:
    """If `dones` is set inside a demonstration, keeps it as an extra, and takes terminals from last rows only."""
    flagged = rows_where(dones.column, lambda rows: rows != 0)
    if not (early := len(without(flagged, table.last_rows))):
        return table
    final = np.zeros(table.rows, bool)
    final[common(flagged, table.last_rows)] = True
    table = replace(table, known_roles={"dones": ("source_dones", "set before the end of a demonstration too")})
    table = table.with_slot(Slot("last dones", {"": final}), "terminals", "dones in each demonstration's last row")
    return table.with_fact("success_flags", count=early)
