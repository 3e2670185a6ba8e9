"""d3rlpy's dumps: from 2.0, a dataset for each column of each episode; before 1.1, flat, with rewards a row late."""

import re
from dataclasses import replace
from typing import Any

from replaycli.errors import InputError
from replaycli.reporting import counted
from replaycli.sources.layout import ReadOptions
from replaycli.sources.tables.buffer_object import Container
from replaycli.sources.tables.columnar import table_of_columns, table_of_episodes
from replaycli.sources.tables.table import Table

FLAT = ("observations", "actions", "rewards", "terminals", "discrete_action")
# Releases from 1.1.0 on write `version` too, and are aligned as D4RL is.
FLAT_OPTIONAL = ("episode_terminals", "create_mask", "mask_size")
NAME = re.compile(r"(\w+?)_(\d{1,12})(?:_(\d{1,6}))?")


def recognises(saved: Container) -> bool:
    is_early = set(FLAT) <= saved.members.keys() <= {*FLAT, *FLAT_OPTIONAL}
    return is_early or saved.has("num_episodes", "columns", "actions_0", "terminated_0")


def read(saved: Container, options: ReadOptions) -> Table:
    if not saved.has("num_episodes"):
        return _read_flat(saved)
    episodes: dict[int, dict[str, Any]] = {}
    matches = [match for key in saved.members if (match := NAME.fullmatch(key))]
    for match in matches:
        episode, value = episodes.setdefault(int(match[2]), {}), saved.members[match[0]]
        if match[3] is None:
            episode[match[1]] = value
        else:
            episode.setdefault(match[1], {})[match[3]] = value
    if sorted(episodes) != list(range(len(episodes))) or len(episodes) != saved.integer("num_episodes", 0):
        raise InputError(f"num_episodes is {saved.get('num_episodes')}, but the file holds {len(episodes):,}")
    table = table_of_episodes([episodes[number] for number in sorted(episodes)])
    table = replace(table, description=f"a d3rlpy dump of {counted(len(episodes), 'episode')}")
    return table.with_used(*saved.paths(*(match[0] for match in matches)))


def _read_flat(saved: Container) -> Table:
    """A row holds the reward for arriving at its state, and an episode's last row holds its final state."""
    table = table_of_columns(saved.members, saved.where).described_as("an early d3rlpy dump")
    flags = [key for key in ("terminals", "episode_terminals") if key in table.slots]
    offsets = (("actions", 0), *((key, 1) for key in ("rewards", *flags)))
    return replace(table, library_layout={"lengths": flags[-1], "final_rows": True, "offsets": offsets})
