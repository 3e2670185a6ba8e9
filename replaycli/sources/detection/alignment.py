"""Proposes which values make up a step: how much is padding, and which row an action, a reward or a flag belongs to."""

from __future__ import annotations

import math
from itertools import combinations

import numpy as np

from replaycli.schema import Array
from replaycli.sources import layout as layouts
from replaycli.sources import names
from replaycli.sources.arranging import shared_axis, steps_in_use
from replaycli.sources.columns import rows_in_use
from replaycli.sources.detection import habits
from replaycli.sources.detection.evidence import rows_of, sample, sample_size
from replaycli.sources.detection.profiles import Profile
from replaycli.sources.detection.reading import Reading
from replaycli.sources.detection.states import States
from replaycli.sources.names import squashed
from replaycli.sources.steps import STEP_ROLES
from replaycli.sources.tables.table import Slot, Table

MOST_ENVIRONMENTS, MOST_TWINS, SAMPLE_ROWS = 1 << 14, 4, 2000


def lengths(reading: Reading) -> list[Reading]:
    table = reading.arranged()
    if not table.episodic or reading.layout.lengths or reading.layout.nesting[-1] != layouts.TIME:
        return [reading]
    steps, series = np.diff(table.bounds), [one for one in table.slots.values() if one.parts and not one.per_episode]
    for label, slot in table.slots.items():
        if slot.is_scalar and not slot.per_episode and squashed(label) in names.VALIDITY_NAMES:
            stated = np.array([np.count_nonzero(slot.column[start:stop]) for start, stop in table.spans])
            if _is_blank_past(table, slot, stated):
                return [reading.having(lengths=label)]
        is_named = squashed(label).removesuffix("s") in names.LENGTH_NAMES
        if not (
            slot.per_episode and slot.is_scalar and slot.column.dtype.kind in "iu" and (is_named or label.isdigit())
        ):
            continue
        stated = rows_of(slot, table.bounds[:-1]).reshape(-1).astype(np.int64)
        if (stated < 0).any() or (stated > steps + 1).any() or (stated > steps).all():
            continue
        # A length may count states, of which there is one more than steps.
        counts_states = (stated != steps).any() and any(
            _is_blank_past(table, one, stated) for one in series if one.after
        )
        if counts_states and all(_is_blank_past(table, one, stated - 1) for one in series if not one.after):
            return [reading.having(0, habits.NAME, lengths=f"{label} - 1")]
        if (stated <= steps).all() and (
            is_named or any(_is_blank_past(table, one, stated) for one in series if not one.after)
        ):
            return [reading.having(0, habits.NAME, lengths=label)]
        reading = reading.noting("length_doubted", key=label) if steps.min() == steps.max() else reading
    # Without a vector among them, zeros may well be an action and its reward.
    if steps.min() == steps.max() and any(one.width > 1 and not one.after for one in series):
        in_use = steps_in_use(table)
        return [reading.having(guess=True, lengths=layouts.NONBLANK) if 0 < in_use.sum() < steps.sum() else reading]
    return [reading]


def _is_blank_past(table: Table, slot: Slot, stated: Array) -> bool:
    tails = [(start + max(length, 0), stop) for (start, stop), length in zip(table.spans, stated.tolist(), strict=True)]
    return not any(rows_in_use(part, *tail) for tail in tails for part in slot.parts.values())


def environments(reading: Reading) -> list[Reading]:
    """A second axis that all columns share may be environments, or part of their values."""
    if not 1 < (shared_axis(reading.table) or 0) <= MOST_ENVIRONMENTS or layouts.ENVIRONMENTS in reading.layout.axes:
        return [reading]
    return [reading, reading.having(habits.SECOND_AXIS, axes=(*reading.layout.axes, layouts.ENVIRONMENTS))]


def direction(reading: Reading) -> list[Reading]:
    """`appendleft` keeps the newest row first, so that the states chain backwards."""
    table = reading.arranged()
    roles = {role: labels[0] for role, labels in names.roles_of(table.slots).items()}
    roles |= {role: label for label, role in reading.layout.columns}
    named = [
        table.slots[roles[role]] for role in ("observations", "next_observations") if roles.get(role) in table.slots
    ]
    twins = [
        (one, other) for one, other in combinations(named or table.slots.values(), 2) if one.shapes == other.shapes
    ]
    for one, other in [pair for pair in twins if pair[0].parts][:MOST_TWINS]:
        rows = min(SAMPLE_ROWS, sample_size(one.width))
        if States(Profile(one, rows), Profile(other, rows), table).backwards:
            return [reading, reading.having(habits.NEWEST_FIRST, guess=True, newest_first=True).noting("newest_first")]
    return [reading]


def offsets(reading: Reading) -> list[Reading]:
    table = reading.arranged()
    roles = {labels[0]: role for role, labels in names.roles_of(table.slots).items()} | dict(reading.layout.columns)
    roles = {label: role for label, role in roles.items() if label in table.slots and table.slots[label].parts}
    of_steps = [label for label, role in roles.items() if role in STEP_ROLES]
    if ended := _none_in_last_rows(table):
        return [reading.having(final_rows=True, offsets=tuple((label, 0) for label in ended))]
    if spare := [table.slots[label] for label in of_steps if table.slots[label].after]:
        blanks = [
            _blankness([one.after for one in spare if one.after], table.bounds[1:] - 1),
            _blankness(spare, table.bounds[:-1]),
        ]
        return [reading.having(0, blanks[n], offsets=tuple((slot.label, n) for slot in spare)) for n in (0, 1)]
    if "next_observations" in roles.values() or any(slot.after for slot in table.slots.values()):
        return [reading]
    found, outcomes = [reading], [table.slots[label] for label, role in roles.items() if role in ("actions", "rewards")]
    marker = next((label for label in table.slots if squashed(label) in ("isfirst", "steptype")), "")
    if len(outcomes) == 2 and (marker or "discount" in table.slots):
        # Dreamer, ExORL and DrQ put the action that led to a state in its row, and zeros in an episode's first.
        divided = reading if table.episodic else reading.having(lengths=marker or layouts.ALL)
        if blank := _blankness(outcomes, divided.arranged().bounds[:-1]):
            late = [*of_steps, *(label for label in table.slots if squashed(label) == "logprob")]
            moved = tuple((label, int(roles.get(label) != names.EPISODE_STARTS)) for label in late)
            # The states' extra value will count as a chain, but only follows from this proposal.
            found.append(divided.having(habits.MILD, blank - habits.CHAIN, final_rows=True, offsets=moved))
    for label in [label for label, role in roles.items() if role == names.DONES and not table.episodic]:
        # PPO's storage sets `done` in the first row of the next episode.
        if label not in dict(reading.layout.columns):
            found.append(reading.having(habits.UNUSUAL, offsets=((label, 1),)).noting("late_flag", column=label))
    return found


def _none_in_last_rows(table: Table) -> list[str]:
    """An episode may end in a row that holds its final state, and None for the action."""
    holes = {label: np.flatnonzero(slot.missing) for label, slot in table.slots.items() if slot.missing is not None}
    ended = [label for label, rows in holes.items() if np.array_equal(rows, table.bounds[1:] - 1)]
    first = next((slot for label, slot in table.slots.items() if slot.parts and label not in ended), None)
    if not (table.episodic and first and np.diff(table.bounds).min() > 1):
        return []
    # Where only the next state is None, the last row is a step like the others.
    return [] if any(table.slots[label].shapes == first.shapes for label in ended) else ended


def _blankness(slots: list[Slot], rows: Array) -> float:
    """How telling it is that these slots hold nothing in all these rows, in nats. 0 if they do hold something."""
    if any(np.nan_to_num(rows_of(slot, rows)).any() for slot in slots):
        return 0.0
    if all(slot.missing is not None and slot.missing[rows].all() for slot in slots):
        return habits.INFLUENCE
    blank = ~np.any([sample(slot, SAMPLE_ROWS).any(axis=1) for slot in slots], axis=0)
    others = np.delete(blank, rows[rows < len(blank)])
    return min(-len(rows) * math.log((others.sum() + 1) / (len(others) + 1)), habits.INFLUENCE)
