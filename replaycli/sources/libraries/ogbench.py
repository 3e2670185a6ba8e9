"""OGBench's datasets, whose `terminals` mark the ends of trajectories of one length, and no task's end."""

from dataclasses import replace

import numpy as np

from replaycli.sources.columns import rows_where
from replaycli.sources.layout import ReadOptions
from replaycli.sources.tables.buffer_object import Container
from replaycli.sources.tables.columnar import table_of_columns
from replaycli.sources.tables.table import Table
from replaycli.sources.values import is_array

REQUIRED = ("observations", "actions", "terminals")
OPTIONAL = ("qpos", "qvel", "button_states")
SHORTEST_EPISODE = 20


def recognises(saved: Container) -> bool:
    flags, has_keys = saved.get("terminals"), set(REQUIRED) <= saved.members.keys() <= {*REQUIRED, *OPTIONAL}
    if not (has_keys and is_array(flags) and len(flags.shape) == 1):
        return False
    ends = rows_where(flags, lambda rows: rows != 0) + 1
    lengths = np.diff(ends, prepend=0)
    # These keys are common, and a few short episodes may have one length by chance.
    return len(ends) > 1 and ends[-1] == flags.shape[0] and lengths.min() == lengths.max() >= SHORTEST_EPISODE


def read(saved: Container, options: ReadOptions) -> Table:
    table = table_of_columns(saved.members, saved.where).described_as("an OGBench dataset")
    return replace(table, known_roles={"terminals": ("timeouts", "ends trajectories that all have one length")})
