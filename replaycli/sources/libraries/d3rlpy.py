"""d3rlpy 2's dumps: one dataset for each column of each episode. Version 1 is flat, and needs no reader of its own."""

from __future__ import annotations

import re
from typing import Any

from replaycli.errors import InputError
from replaycli.reporting import counted
from replaycli.sources.source import ReadOptions
from replaycli.sources.tables.holder import Holder
from replaycli.sources.tables.table import Table
from replaycli.sources.tables.trajectories import table_of_trajectories
from replaycli.sources.values import Where

NAME = re.compile(r"(\w+?)_(\d{1,12})(?:_(\d{1,6}))?")


def recognises(holder: Holder) -> bool:
    return holder.has("num_episodes", "columns", "actions_0")


def read(holder: Holder, options: ReadOptions, used: set[Where]) -> Table:
    episodes: dict[int, dict[str, Any]] = {}
    for key, value in holder.members.items():
        if match := NAME.fullmatch(key):
            episode = episodes.setdefault(int(match[2]), {})
            if match[3] is None:
                episode[match[1]] = value
            else:
                episode.setdefault(match[1], {})[match[3]] = value
            used.update(holder.paths(key))
    if sorted(episodes) != list(range(len(episodes))) or len(episodes) != holder.integer("num_episodes", 0):
        raise InputError(f"num_episodes is {holder.get('num_episodes')}, but the file holds {len(episodes):,}")
    table = table_of_trajectories([episodes[number] for number in sorted(episodes)])
    table.layout = f"a d3rlpy dump of {counted(len(episodes), 'episode')}"
    return table
