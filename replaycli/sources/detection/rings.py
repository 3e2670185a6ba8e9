"""Preallocated buffers: which of their rows were written, and which is the oldest.

Many counters count something else, so none is believed against the data.
"""

from __future__ import annotations

import math
from dataclasses import replace
from itertools import permutations

import numpy as np

from replaycli.episodes.succession import same_states
from replaycli.schema import Array
from replaycli.sources import layout as layouts
from replaycli.sources import names
from replaycli.sources.arrangement import items_in_use, items_of
from replaycli.sources.boundaries import possible_seams
from replaycli.sources.detection import priors
from replaycli.sources.detection.evidence import (
    as_floats,
    distances,
    rows_of,
    sample,
    similarity,
    states_are_linked,
    states_recur,
)
from replaycli.sources.detection.readings import Reading
from replaycli.sources.steps import Steps
from replaycli.sources.tables.table import Slot, Table

MOST_STARTS, MOST_STATE_SLOTS = 100_000, 4


def propose_written(reading: Reading) -> list[Reading]:
    """Finds how many items were written: by a counter that the data agrees with, or by a blank tail."""
    table, widest = reading.table, widest_slots(reading.table)
    if not (widest and table.counters):
        return [reading]
    counters, items = table.counters, table.items
    sizes, cursors = counters.named(names.SIZE_NAMES), counters.named(names.CURSOR_NAMES)
    if counters.full:
        return [reading.with_layout(written=next(iter(cursors), layouts.ALL))]
    *others, in_use = sorted(items_in_use(replace(table, slots={"": slot})) for slot in widest)
    short = sorted(((key, value) for key, value in (sizes | cursors).items() if value < items), key=lambda one: one[1])
    for key, value in short:
        # The observation after the last step may have been written already.
        if in_use <= value or (in_use == value + 1 < items and max(others, default=0) <= value):
            if not value or value in sizes.values() or counters.full is False or _is_unwritten(table, widest, value):
                return [reading.with_layout(written=key)]
            # Past a mere cursor, these may be the oldest rows. A list is seldom preallocated with whole rows.
            if reading.layout.nesting == layouts.ROWS:
                kept = reading.with_layout(guess=True, written=layouts.ALL)
                return [kept.with_fact("blank_kept", count=items - value, key=key)]
            return [reading.with_layout(guess=True, written=key).with_fact("blank_doubted", key=key)]
    for key, value in short:
        is_confirmed = key in sizes and any(other != key and cursor == value for other, cursor in cursors.items())
        is_confirmed |= counters.full is False and key in cursors
        if not (is_confirmed or (key in sizes and "size" in key.lower() and counters.capacity == items)):
            continue
        if not holds_data(table, widest[0], value):
            return [reading.with_layout(written=key)]
        is_telling = not (table.episodic or (is_confirmed and states_recur(sample(widest[0]))))
        if not value or (is_telling and _continues(widest, value)):
            return [
                reading.with_layout(guess=True, written=layouts.ALL).with_fact("size_doubted", key=key, value=value)
            ]
        return [reading.with_layout(written=key)] + [reading] * (not is_confirmed)
    if (in_use := items_in_use(table)) and _is_unwritten(table, widest, in_use):
        return [reading.with_layout(guess=True, written=layouts.NONBLANK)]
    return [reading.with_layout(written=next((key for key, size in sizes.items() if size >= items), layouts.ALL))]


def _is_unwritten(table: Table, widest: list[Slot], start: int) -> bool:
    """Whether the blank items from `start` on are too many to be data.

    One row may be data, and so may more where the slots are single numbers, or other rows are blank too.
    """
    count, is_vector = table.items - start, widest[0].width > 1
    if table.episodic:
        return count > 0 and is_vector
    if count < (2 if is_vector else priors.FEW_ROWS):
        return False
    blank = ~np.any([sample(slot)[:start].any(axis=1) for slot in widest], axis=0)
    return bool(blank.mean() ** count < math.exp(-priors.CHAIN))


def widest_slots(table: Table) -> list[Slot]:
    """The slots that show best which rows are in use, since flags and priorities are often preallocated with ones."""
    slots = [slot for slot in table.slots.values() if slot.parts and not slot.per_episode]
    return [slot for slot in slots if slot.width == max(one.width for one in slots)]


def holds_data(table: Table, slot: Slot, start: int) -> bool:
    """Whether the items from `start` on look like data: not constant, mostly zero or uninitialised memory."""
    before, past = (sample(items_of(table, [one]).slots[slot.label]) for one in [(0, start or 1), (start, table.items)])
    scales = sorted(float(np.abs(as_floats(values)).mean()) for values in (before, past))
    return bool((past != past[0]).any() and past.any(axis=1).mean() > 0.5 and scales[1] <= priors.GARBAGE * scales[0])


def _continues(widest: list[Slot], row: int) -> bool | None:
    """Whether a row follows the one before it: exactly, where one of these slots is seen to hold next states."""
    for now, after in permutations(widest[:MOST_STATE_SLOTS], 2):
        if now.shapes == after.shapes and same_states(sample(after)[:-1], sample(now)[1:]).mean() > 0.5:
            return bool(same_states(rows_of(after, [row - 1]), rows_of(now, [row]))[0])
    return _is_usual_step(widest[0], row - 1, row)


def _is_usual_step(states: Slot, row: int, following: int) -> bool | None:
    """Whether one state is only a usual step away from another. None if the states don't change smoothly."""
    values = sample(states)
    if not similarity(values[:-1], values[1:]):
        return None
    usual = np.quantile(distances(values[:-1], values[1:], values), 1 - priors.RARE)
    return bool(distances(rows_of(states, [row]), rows_of(states, [following]), values)[0] <= 2 * usual)


class Ring:
    """Tests whether each item of a ring follows the one before it. Before item 0 comes the last."""

    def __init__(self, reading: Reading, steps: Steps) -> None:
        self._steps, self._lag = steps, reading.lag
        self.items = steps.table.items
        if reading.layout.axes[-1] == layouts.ENVIRONMENTS and steps.table.episodic:
            self.items = reading.with_layout(axes=reading.layout.nesting).arranged().items

    def _rows_around(self, item: int) -> list[tuple[int, int]]:
        """The rows just before and at the start of an item, for each environment."""
        table, before = self._steps.table, item or self.items
        if table.episodic:
            return [(int(table.bounds[before]) - 1, int(table.bounds[item]))]
        return [(start + (before - self._lag) % self.items, start + item) for start, _ in table.spans]

    def is_flagged(self, item: int) -> bool:
        """Whether an episode ends just before an item."""
        rows = [row for row, _ in self._rows_around(item)]
        return self._steps.table.episodic or bool(np.isin(rows, self._steps.flags.ends).any())

    def is_linked(self, item: int) -> bool | None:
        """Whether the states go on into an item, in every environment. None where they can't show it."""
        steps, rows = self._steps, self._rows_around(item)
        if steps.after is not None:
            return all(steps.states_chain(*pair)[0] for pair in rows)
        return not self.is_flagged(item) and _is_usual_step(steps.now, *rows[0])

    def is_surely_linked(self, item: int) -> bool:
        return bool(self.is_linked(item)) and not states_recur(sample(self._steps.now))


def with_cursor(reading: Reading, steps: Steps) -> Reading:
    """Sets the layout's `cursor` to where a ring's oldest item is: by a counter, or else by a break in the states."""
    counters, episodic = reading.table.counters, steps.table.episodic
    if counters is None or reading.layout.final_rows or reading.layout.lengths == layouts.NONBLANK:
        return reading
    ring = Ring(reading, steps)
    items, cursors = ring.items, counters.named(names.CURSOR_NAMES)
    # A counter that has not wrapped here still serves the layout in a file where it has.
    at_the_end = next((key for key, value in cursors.items() if value == items), layouts.NONE)
    unwrapped = reading.with_layout(cursor=at_the_end)
    if not 1 < items >= reading.table.items or ((counters.capacity or 0) > items and not counters.full):
        return unwrapped
    sizes = {} if episodic else counters.named(names.SIZE_NAMES)
    is_full = bool(counters.full) or items in (counters.capacity, *sizes.values())
    closes, doubted = ring.is_surely_linked(0), []
    for key, value in cursors.items():
        oldest, is_named = value % items, names.bare_name(key) in names.SURE_CURSOR_NAMES and not episodic
        if value == items or (not oldest and (closes or not (is_full or is_named))):
            continue
        if _is_seam(ring, oldest, is_full=is_full, is_named=is_named, is_exact=steps.after is not None):
            unrolled = reading.with_layout(guess=episodic and not closes, cursor=key)
            return unrolled.with_fact("seam_unseen", cursor=key) if episodic and not closes else unrolled
        # Some cursors name the newest row, rather than the next to be written.
        if closes and oldest + 1 < items and ring.is_linked(oldest + 1) is False:
            return reading.with_layout(cursor=f"{key} + 1")
        if ring.is_linked(oldest) is not True and ring.is_linked(0) is not False:
            doubted.append({"key": key, "value": value})
    if closes and steps.after is not None and reading.lag == 1 and (episodic or len(steps.table.bounds) == 2):
        return _seam_by_evidence(reading, steps, items)
    as_stored = reading.with_layout(guess=True, cursor=layouts.NONE)
    if episodic and is_full and unwrapped.layout.cursor == layouts.NONE:
        return as_stored.with_fact("seam_unseen", cursor=layouts.NONE)
    return as_stored.with_fact("cursor_doubted", **doubted[0]) if doubted else unwrapped


def _is_seam(ring: Ring, oldest: int, *, is_full: bool, is_named: bool, is_exact: bool) -> bool:
    """Whether starting at `oldest` mends no fewer breaks than it makes, or the object says that it is a full ring."""
    if not oldest:
        return True
    wraps, linked = ring.is_linked(0), ring.is_linked(oldest)
    if ring.is_surely_linked(oldest) and (is_exact or not wraps):
        return False
    if is_full or (is_named and wraps is not False and ((wraps and is_exact) or not linked)):
        return True
    if linked is not False:
        return False
    # A ring's last slot may happen to end an episode.
    return ring.is_surely_linked(0) or (is_named and (ring.is_flagged(0) or not ring.is_flagged(oldest)))


def _seam_by_evidence(reading: Reading, steps: Steps, items: int) -> Reading:
    """Finds the seam of a ring that was saved without its cursor, and whose last row leads to its first."""
    if steps.table.episodic:
        seams = np.flatnonzero(np.isin(steps.table.bounds[1:items] - 1, steps.breaks))
        if len(seams) > 1:
            return reading.with_layout(guess=True, cursor=layouts.NONE).with_fact("seam_unseen", cursor=layouts.NONE)
    elif not len(steps.breaks) or not states_are_linked(steps):
        return reading
    else:
        numbers = reading.table.counters.numbers if reading.table.counters else {}
        if len(pointers := {value: key for key, value in numbers.items() if value - 1 in steps.breaks}) == 1:
            return reading.with_layout(cursor=next(iter(pointers.values())))
        if len(seams := possible_seams(steps)) > 1 and len(seams := _before_odd_starts(steps, seams)) > 1:
            return reading.with_layout(guess=True, cursor=layouts.UNKNOWN).with_fact("seam_unknown")
    return reading.with_layout(cursor=str(seams[0] + 1)) if len(seams) else reading


def _before_odd_starts(steps: Steps, seams: Array) -> Array:
    """The seams after which the state is unlike the start of any other episode; or all of them, if there are none."""
    if not priors.FEW_ROWS / 2 < len(steps.breaks) <= MOST_STARTS:
        return seams
    starts = as_floats(rows_of(steps.now, steps.breaks + 1))
    # Without its least and greatest, the range is that of the true starts.
    low, high = np.sort(starts, axis=0)[[1, -2]]
    odd = steps.breaks[((starts < low - (high - low)) | (starts > high + (high - low))).any(axis=1)]
    return found if len(found := np.intersect1d(seams, odd)) else seams
