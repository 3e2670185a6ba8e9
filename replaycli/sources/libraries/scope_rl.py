"""SCOPE-RL's logged datasets, in which `done` marks any end, and `terminal` the step limit."""

from dataclasses import replace

import numpy as np

from replaycli.sources.columns import described
from replaycli.sources.layout import ReadOptions
from replaycli.sources.names import DONES
from replaycli.sources.tables.buffer_object import Container
from replaycli.sources.tables.columnar import table_of_columns
from replaycli.sources.tables.table import Table
from replaycli.sources.values import SEQUENCES, is_integer

COLUMNS = ("state", "action", "reward", "done", "terminal")
ROLES = {"done": (DONES, "SCOPE-RL sets it at any end"), "terminal": ("timeouts", "SCOPE-RL sets it at the step limit")}


def recognises(saved: Container) -> bool:
    return saved.has(*COLUMNS) and (saved.has("pscore") or saved.has("step_per_trajectory"))


def read(saved: Container, options: ReadOptions) -> Table:
    table = table_of_columns(saved.members, saved.where).described_as("a SCOPE-RL dataset")
    slots, length = dict(table.slots), saved.get("step_per_trajectory")
    for label in slots.keys() & {"state", "action"}:
        slot, keys = slots[label], saved.get(f"{label}_keys")
        if isinstance(keys, SEQUENCES) and "" in slot.parts and slot.column.shape[1:] == (len(set(keys)),):
            slots[label] = replace(slot, parts={"": described(slot.column, names=tuple(map(str, keys)))})
    # The environment is reset after so many steps, whatever the flags say.
    is_regular = is_integer(length) and length > 0 and not table.rows % length
    bounds = np.arange(0, table.rows + 1, length) if is_regular else table.bounds
    return replace(table, slots=slots, bounds=bounds, known_roles=ROLES)
