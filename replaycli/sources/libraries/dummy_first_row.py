"""Episodes as ExORL, DrQ-v2 and Dreamer save them: row t holds observation t and the action that led to it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from replaycli.errors import InputError
from replaycli.reporting import counted
from replaycli.sources.columns import spans_of
from replaycli.sources.source import ReadOptions
from replaycli.sources.tables.holder import Holder
from replaycli.sources.tables.shapes import numbered_members
from replaycli.sources.tables.table import Table
from replaycli.sources.tables.trajectories import table_of_trajectories
from replaycli.sources.values import Where, children, is_array, length_of, plain

MARKS = ("action", "reward", "discount")
OF_THE_STEP = (*MARKS, "is_last", "is_terminal", "logprob")
OBSERVATION_NAMES = ("observation", "image")


def recognises(holder: Holder) -> bool:
    episodes = _episodes(holder)
    return bool(episodes) and all(_starts_with_a_dummy(episode) for episode in episodes[:8])


def read(holder: Holder, options: ReadOptions, used: set[Where]) -> Table:
    episodes = []
    for number, episode in enumerate(_episodes(holder)):
        if not _starts_with_a_dummy(episode):
            raise InputError(f"episode {number} does not start with a row of zeros, or has columns of unlike lengths")
        episodes.append({key: _steps_of(key, plain(value)) for key, value in episode.items() if key != "is_first"})
    used.update(
        holder.paths(
            *(key for key, value in holder.members.items() if holder.has(*MARKS) or isinstance(plain(value), Mapping))
        )
    )
    table = table_of_trajectories(episodes)
    table.layout = f"{counted(len(episodes), 'episode')} in the layout of ExORL and DrQ"
    table.remarks.note("each episode's first action, reward and discount are placeholders, and were left out")
    return table


def _episodes(holder: Holder) -> list[dict[str, Any]]:
    members = [holder.members] if holder.has(*MARKS) else numbered_members(holder.members) or []
    first = plain(members[0]) if members else None
    return [children(plain(member)) for member in members] if isinstance(first, Mapping) and "discount" in first else []


def _starts_with_a_dummy(episode: dict[str, Any]) -> bool:
    columns = [plain(episode.get(key)) for key in MARKS]
    states = [length_of(plain(episode[key])) for key in OBSERVATION_NAMES if key in episode]
    if not states or "next_observation" in episode or not all(map(is_array, columns)):
        return False
    same_length = len({*states, *(column.shape[0] for column in columns)}) == 1
    return same_length and bool(states[0]) and not any(column[0:1].any() for column in columns[:2])


def _steps_of(key: str, column: Any) -> Any:
    return spans_of(column, [(1, column.shape[0])]) if key in OF_THE_STEP and is_array(column) else column
