"""Finds the places in a file that could hold a buffer, and scores the ways to read each."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from replaycli.errors import InputError, LayoutError
from replaycli.sources import layout as layouts
from replaycli.sources.detection import alignment, packed, priors, rings
from replaycli.sources.detection.candidates import Reading, Reason
from replaycli.sources.detection.nesting import MOST_SLOTS, first_items, nestings_of, two_lists
from replaycli.sources.detection.roles import with_roles
from replaycli.sources.layout import MOVED, Layout, UnfitError
from replaycli.sources.libraries import LIBRARIES
from replaycli.sources.names import CONSTRAINT, DONES, DROPPED, VIOLATION_WORDS
from replaycli.sources.source import ReadOptions
from replaycli.sources.tables.buffer_object import Holder
from replaycli.sources.tables.building import THE_LIST, Place, build_table
from replaycli.sources.user_map import UserMap
from replaycli.sources.values import SEQUENCES, children, is_array, outline, path_text, plain

# JOINED: Buffers that mark or set apart their rare rows. Where those are violations, the reward's slot holds a cost.

FLAG_WORDS = re.compile(rf"^beside_|pos_?idx|{VIOLATION_WORDS.pattern}")


def with_rare_rows(reading: Reading) -> Reading | None:
    """None if two lists with no names are not set apart by their rewards."""
    layout, table = reading.layout, reading.table
    roles = dict(layout.columns)
    labels = [label for label in table.slots if label not in roles and FLAG_WORDS.search(label.lower())]
    reward = table.slots.get(layout.label_of("rewards") or "")
    is_usable = reward is not None and reward.is_scalar and (layout.partition or (labels and not table.named))
    signal = reward.column[:].reshape(-1) if reward and is_usable else None
    if layout.partition:
        rare, is_named = table.slots[THE_LIST].column[:], not layout.partition.isdigit()
        reading = reading.having(order=MOVED)
        if signal is not None and ((signal > 0) == rare).all() and (signal >= 0).all():
            # Where all rows are violations, nothing shows whether a flag is done or a mask.
            flag = table.slots.get(layout.label_of(DONES) or "")
            is_unclear = reading.by_position and rare.all() and flag is not None and flag.column.dtype.kind == "f"
            if not is_named or VIOLATION_WORDS.search(layout.partition.lower()):
                why = "0 in every row of the first list, and above 0 in the second"
                return replace(
                    _as_constraint(reading, THE_LIST, DROPPED, why), supported=reading.supported and not is_unclear
                )
        set_apart = signal is not None and 0 < rare.sum() < len(rare) and signal[rare].min() > signal[~rare].max()
        return reading if is_named or set_apart else None
    for label in labels if signal is not None else ():
        if (
            not table.slots[label].is_scalar
            or not np.isin(flags := table.slots[label].column[:].reshape(-1), (0, 1)).all()
        ):
            continue
        assert signal is not None
        if (signal < 0).any() or (flags[signal > 0] == 0).any() or (flags.any() and not signal.any()):
            return reading.noting("flags_unmatched", column=label)
        # Flags may outlast the rows that they were set for.
        if stale := int((flags[signal == 0] != 0).sum()):
            reading = reading.noting("flags_stale", count=stale)
        why = "above 0 where the violation flags beside the rows are set"
        return _as_constraint(reading.having(order=MOVED), label, "violation_flags" if stale else DROPPED, why)
    return reading


def _as_constraint(reading: Reading, marks: str, role: str, reason: str) -> Reading:
    """`marks` is the column that shows it, which now has `role`."""
    label, roles = reading.layout.label_of("rewards") or "", dict(reading.layout.columns)
    reasons = {**reading.reasons, marks: Reason("the costs say the same" if role == DROPPED else "kept as it is")}
    if reading.layout.label_of("costs") is None:
        roles[label], reasons[label] = CONSTRAINT, Reason(reason)
        reading = reading.noting("constraint", column=label)
    return replace(reading.having(columns=tuple((roles | {marks: role}).items())), reasons=reasons)


MOST_DEPTH, MOST_VISITS = 8, 20_000
# With all of these given, there is nothing to search for.
PLACE_KEYS = {"select", "library", "axes", "inside", "partition"}
# What the roles depend on, in order, by the field of the layout that each proposes.
PROPOSERS = {
    "written": rings.written,
    "lengths": alignment.lengths,
    "axes": alignment.environments,
    "offsets": alignment.offsets,
    "columns": packed.cuts,
}


@dataclass(frozen=True)
class Candidate:
    """A value that could hold steps, and the ways in which it could: each a layout, with the place that it reads."""

    place: Place
    ways: Mapping[Layout, Place]

    @property
    def is_bare_array(self) -> bool:
        return layouts.COLUMNS in next(iter(self.ways)).axes


def selected(root: Any, path: str) -> Place:
    place, rest = Place(root), path.strip("/")
    while rest:
        members = place.members()
        # A key may hold a dot or a slash itself, so take the longest that fits.
        fitting = [key for key in members if re.match(rf"{re.escape(key)}($|[./])", rest)]
        if not fitting:
            holder = path_text(place.where) or "the file"
            raise UnfitError(f"--select finds no {rest!r}; {holder} holds\n{outline(place.value)}", "select")
        key = max(fitting, key=len)
        place, rest = members[key], rest[len(key) + 1 :]
    return place


def candidates_in(start: Place, options: ReadOptions) -> list[Candidate]:
    """Walks down from a place, and stops at each thing that could be a buffer."""
    seen: dict[int, Any] = {}
    found, waiting = [], [] if options.pins.keys() >= PLACE_KEYS else [start]
    while waiting and len(seen) <= MOST_VISITS:
        node = plain((place := waiting.pop()).value)
        is_container = isinstance(node, (Mapping, *SEQUENCES))
        if id(place.value) in seen or not (is_container or is_array(node)):
            continue
        seen[id(place.value)] = place.value
        is_small = isinstance(node, Mapping) or (is_container and len(node) <= MOST_SLOTS)
        if ways := _ways(place, node, options):
            found.append(Candidate(place, ways))
        elif is_small and len(place.where) < len(start.where) + MOST_DEPTH:
            waiting += reversed(place.members().values())
    if not found and "axes" in options.pins:
        return [Candidate(start, {Layout(): start})]
    # Any matrix could be packed rows, so those are tried only when there is nothing else.
    return [candidate for candidate in found if not candidate.is_bare_array] or found


def _ways(place: Place, node: Any, options: ReadOptions) -> dict[Layout, Place]:
    # A list of TorchRL's steps or rollouts has their `next`.
    first = plain(node[0]) if isinstance(node, list) and node else None
    for name, library in (
        LIBRARIES.items() if isinstance(node, Mapping) or (isinstance(first, Mapping) and "next" in first) else ()
    ):
        if options.pins.get("library", name) == name and library.recognises(Holder(place.where, children(node))):
            return {Layout(library=name, axes=layouts.WHOLE_COLUMNS): place}
    ways = {Layout(partition=keys[1]): place.members()[keys[0]]} if (keys := two_lists(node)) else {}
    # Two lists with no names may as well be two episodes.
    return ways | dict.fromkeys(
        [] if ways and isinstance(node, Mapping) else nestings_of(node, _wanted(options)), place
    )


def _wanted(options: ReadOptions) -> list[str]:
    """The keys that the user has named as columns."""
    labels = [label for label, _ in options.pins.get("columns", ()) if not re.fullmatch(r"[\d:\[\]]+", label)]
    return UserMap.parse(options.map).keys or labels


def readings_of(candidate: Candidate, options: ReadOptions) -> list[Reading]:
    """Best first. If none is supported, the error that the likeliest way ran into is raised."""
    pins = {key: value for key, value in options.pins.items() if key != "select"}
    ways = {replace(layout, select=path_text(place.where), **pins): place for layout, place in candidate.ways.items()}
    errors: dict[Layout, InputError] = {}

    def attempt(layout: Layout, *, on_a_sample: bool) -> list[Reading]:
        habit = priors.SECOND_AXIS * (layout.axes in (layouts.ROWS_BY_STEP, layouts.COLUMNS_OF_EPISODES))
        try:
            way = first_items(ways[layout], layout, _wanted(options)) if on_a_sample else (ways[layout], layout)
            return sorted((one.having(habit) for one in _read(*way, options)), key=_rank)
        except InputError as error:
            errors[layout] = error
            return []

    if (first := next(iter(ways))).partition and len(ways) > 1:
        if found := attempt(first, on_a_sample=False):
            return found
        del ways[first]
    trials = {layout: attempt(layout, on_a_sample=True) if len(ways) > 1 else [] for layout in ways}
    ranks = {layout: _rank(found[0]) if found else (True, float("inf")) for layout, found in trials.items()}
    found, best = [], None
    for layout in sorted(ways, key=ranks.__getitem__):
        # Only the ways that come close to the best on a sample are worth building whole.
        if best is None or ranks[layout] < (best[0], best[1] + priors.NAME):
            found += attempt(layout, on_a_sample=False)
            best = best or (ranks[layout] if found else None)
    if not found or (not any(one.supported for one in found) and next(iter(ways)) in errors):
        error = next((errors[layout] for layout in ways if layout in errors), None)
        raise error or LayoutError("no two of its slots could be states and actions")
    distinct: dict[Layout, Reading] = {}
    return [one for one in sorted(found, key=_rank) if distinct.setdefault(one.layout, one) is one]


def _rank(reading: Reading) -> tuple[bool, float]:
    return not reading.supported, -reading.score


def _read(place: Place, layout: Layout, options: ReadOptions) -> list[Reading]:
    user_map, pinned = UserMap.parse(options.map), set(options.pins)
    if layout.library:
        if not LIBRARIES[layout.library].recognises(holder := Holder(place.where, children(plain(place.value)))):
            raise UnfitError(f"it is not in the format of {layout.library}", "library")
        table = LIBRARIES[layout.library].read(holder, options)
        layout = replace(layout, **{key: value for key, value in table.proposed.items() if key not in pinned})
        # Its format says all but how much of a preallocated storage was written.
        pinned |= {*table.proposed, *(key for key in PROPOSERS if key != "written")}
    else:
        try:
            table = build_table(place, layout, _wanted(options))
        except InputError as error:
            raise (
                error if "axes" not in pinned or isinstance(error, UnfitError) else UnfitError(str(error), "axes")
            ) from None
    readings, pinned = [Reading(layout, table)], pinned | ({"columns"} if user_map.names else set())
    for key, propose in PROPOSERS.items():
        if key == "offsets" and user_map.names:
            readings = [one.having(columns=user_map.columns(one.arranged())) for one in readings]
        if key not in pinned:
            readings = [proposed for reading in readings for proposed in propose(reading)]
    # Moving a flag would hide the very fault that is being looked for.
    readings = [one for one in readings if not (options.as_stored and one.arranged().offsets)]
    complete, found, errors = "columns" in options.pins, list[Reading](), []
    for reading in readings:
        try:
            scored = with_roles(reading, complete=complete, believe_names=options.as_stored)
            found += scored if complete else filter(None, map(with_rare_rows, scored))
        except InputError as error:
            errors.append(error)
    if errors and not found:
        raise errors[0]
    return found
