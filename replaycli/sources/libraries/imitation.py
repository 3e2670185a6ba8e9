"""The trajectories that imitation saves as a HuggingFace dataset. Their `terminal` is set at a time limit too."""

from dataclasses import replace

from replaycli.reporting import counted
from replaycli.sources.layout import ReadOptions
from replaycli.sources.names import DONES
from replaycli.sources.tables.buffer_object import Container
from replaycli.sources.tables.columnar import table_of_episodes
from replaycli.sources.tables.table import Table

REQUIRED = {"obs", "acts", "infos", "terminal"}
TRUNCATED = "infos/TimeLimit.truncated"


def recognises(saved: Container) -> bool:
    first = saved.members.get("0")
    return type(first) is dict and REQUIRED <= first.keys() <= {*REQUIRED, "rews"}


def read(saved: Container, options: ReadOptions) -> Table:
    table = table_of_episodes(list(saved.members.values())).with_used(saved.where)
    table = replace(table, description=f"imitation's trajectories of {counted(len(saved.members), 'episode')}")
    if table.slot(TRUNCATED) is None:
        return table
    return replace(table, known_roles={"terminal": (DONES, "set at every end, time limits included")})
