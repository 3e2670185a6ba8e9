"""Walks a file for the values that could be a buffer, and lists the nestings that each could have."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from replaycli.sources import layout as layouts
from replaycli.sources.detection.agents import agent_nestings
from replaycli.sources.detection.nesting import MOST_SLOTS, nestings_of, partition_lists
from replaycli.sources.layout import Layout, ReadOptions
from replaycli.sources.libraries import LIBRARIES
from replaycli.sources.tables.agent_levels import LEVELS
from replaycli.sources.tables.builder import Place, holds_frames
from replaycli.sources.user_map import UserMap
from replaycli.sources.values import (
    LISTS,
    SEQUENCES,
    Frame,
    children,
    is_array,
    path_text,
    plain,
)

MOST_DEPTH, MOST_VISITS = 8, 20_000
# With all of these given, there is nothing to search for.
PLACE_KEYS = {"select", "library", "axes", "inside", "partition"}


@dataclass(frozen=True)
class Candidate:
    """A value that could hold steps. `nestings` has a layout for each way that it could, with the place to read."""

    place: Place
    nestings: Mapping[Layout, Place]
    is_vague: bool = False
    """Whether it is just any matrix or table, which is tried only when there is nothing else."""


def candidates_in(start: Place, options: ReadOptions) -> list[Candidate]:
    """Walks down from `start`, and stops at each value that could be a buffer."""
    seen: dict[int, Any] = {}
    found, waiting = [], [] if options.pins.keys() >= PLACE_KEYS else [start]
    while waiting and len(seen) <= MOST_VISITS:
        node = plain((place := waiting.pop()).value)
        is_container = isinstance(node, (Mapping, *SEQUENCES))
        if id(place.value) in seen or not (is_container or is_array(node)):
            continue
        seen[id(place.value)] = place.value
        is_small = isinstance(node, Mapping) or (is_container and len(node) <= MOST_SLOTS)
        if nestings := _nestings(place, node, options):
            found.append(Candidate(place, nestings, layouts.COLUMNS in next(iter(nestings)).axes))
        elif holds_frames(node) and not any(
            _nestings(one, plain(one.value), options)
            for one in place.members().values()
            if isinstance(one.value, Mapping)
        ):
            axes = layouts.WHOLE_COLUMNS if isinstance(node, Frame) else layouts.EPISODES_OF_COLUMNS
            found.append(Candidate(place, {Layout(axes=axes): place}, is_vague=True))
        elif is_small and len(place.where) < len(start.where) + MOST_DEPTH:
            waiting += reversed(place.members().values())
    # Pinned episodes may be the very values that were found.
    are_episodes = options.pins.get("axes", [""])[0] == layouts.EPISODES and are_siblings(found, start)
    if "axes" in options.pins and (not found or are_episodes):
        return [Candidate(start, {Layout(): start})]
    return [candidate for candidate in found if not candidate.is_vague] or found


def as_agents(candidates: list[Candidate], start: Place) -> Candidate | None:
    """The value that holds all of these, if they stand at one path in each of its members, as agents' buffers do."""
    paths = [one.place.where for one in candidates]
    differing = [depth for depth, keys in enumerate(zip(*paths, strict=False)) if len(set(keys)) > 1]
    if len(differing) != 1 or len(set(map(len, paths))) > 1:
        return None
    parent, inside = start, path_text(paths[0][differing[0] + 1 :])
    for key in paths[0][len(start.where) : differing[0]]:
        parent = parent.members()[key]
    own = [one for one in candidates[0].nestings if not (one.library or one.inside or one.partition or one.agents)]
    nestings = [replace(one, agents=layouts.FILE, inside=inside) for one in own if layouts.COLUMNS not in one.axes]
    return Candidate(parent, dict.fromkeys(nestings, parent)) if nestings else None


def are_siblings(found: list[Candidate], start: Place) -> bool:
    """Whether these are all of a mapping's members, and each could be one episode."""
    members = {one.place.where[len(start.where) :] for one in found if axes_as_episodes(one)}
    return len(members) > 1 and members == {(key,) for key in children(plain(start.value))}


def axes_as_episodes(candidate: Candidate) -> layouts.Axes | None:
    axes = next(iter(candidate.nestings)).axes
    return (layouts.EPISODES, *axes) if axes in (layouts.ROWS, layouts.WHOLE_COLUMNS) else None


def _nestings(place: Place, node: Any, options: ReadOptions) -> dict[Layout, Place]:
    # A list of TorchRL's steps or rollouts has their `next`, and one of imitation's trajectories has `acts`.
    first = plain(node[0]) if isinstance(node, LISTS) and node else None
    if isinstance(node, Mapping) or (isinstance(first, Mapping) and ("next" in first or "acts" in first)):
        saved = place.container()
        for name, library in LIBRARIES.items():
            if options.pins.get("library", name) == name and library.recognises(saved):
                return {Layout(library=name, axes=layouts.WHOLE_COLUMNS): place}
    found = {Layout(partition=keys[1]): place.members()[keys[0]]} if (keys := partition_lists(node)) else {}
    if found and isinstance(node, Mapping):
        return found
    # Two lists with no names may as well be two episodes.
    wanted, holder = mapped_keys(options), options.pins.get("agents")
    is_stated = options.agents or holder in LEVELS
    joint = [one for one in agent_nestings(node, wanted, stated=is_stated) if holder in (None, one.agents)]
    usual = [] if holder in LEVELS or (joint and not is_stated) else nestings_of(node, wanted)
    return found | dict.fromkeys([*usual, *joint], place)


def mapped_keys(options: ReadOptions) -> list[str]:
    """The keys that the user has named as columns."""
    labels = [label for label, _ in options.pins.get("columns", ()) if not re.fullmatch(r"[+\d:\[\]]+", label)]
    return UserMap.parse(options.map).keys or labels
