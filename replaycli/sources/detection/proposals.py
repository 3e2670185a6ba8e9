"""Proposes which values make up the steps: written rows, padding, environments, and cuts of packed rows.

Each `propose_` function returns one or more readings, for the scores to choose among.
"""

import math
from dataclasses import replace
from itertools import permutations

import numpy as np

from replaycli.episodes.succession import same_states
from replaycli.schema import Array
from replaycli.sources import layout as layouts
from replaycli.sources import names
from replaycli.sources.agents import share_members
from replaycli.sources.arrangement import (
    items_in_use,
    items_of,
    leading_runs,
    packed_column,
    range_label,
    shared_axis,
    steps_in_use,
)
from replaycli.sources.columns import head, rows_in_use
from replaycli.sources.detection import priors
from replaycli.sources.detection.evidence import as_floats, is_usual_step, sample, states_recur
from replaycli.sources.detection.offsets import propose_offsets
from replaycli.sources.detection.readings import Reading
from replaycli.sources.tables.table import PACKED, Slot, Table

MOST_ENVIRONMENTS, SAMPLE_ROWS = 1 << 14, 2000
# A longer row of single numbers has its vectors spread out.
MOST_SINGLE_NUMBERS = 7
MOST_AFTER_THE_ACTION, MOST_STATE_SLOTS = 4, 4


def propose_written(reading: Reading) -> list[Reading]:
    """Finds how many items were written: by a counter that the data agrees with, or by a blank tail.

    Many counters count something else, so none is believed against the data.
    """
    table, widest = reading.table, widest_slots(reading.table)
    if not (widest and table.counters):
        return [reading]
    counters, items = table.counters, table.items
    sizes, cursors = counters.named(names.SIZE_NAMES), counters.named(names.CURSOR_NAMES)
    if counters.full:
        return [reading.with_layout(written=next(iter(cursors), layouts.ALL))]
    all_kept = reading.with_layout(guess=True, written=layouts.ALL)
    *others, in_use = sorted(items_in_use(replace(table, slots={"": slot})) for slot in widest)
    short = sorted(((key, value) for key, value in (sizes | cursors).items() if value < items), key=lambda one: one[1])
    for key, value in short:
        # The observation after the last step may have been written already.
        if in_use <= value or (in_use == value + 1 < items and max(others, default=0) <= value):
            if not value or value in sizes.values() or counters.full is False or _is_unwritten(table, widest, value):
                return [reading.with_layout(written=key)]
            # Past a mere cursor, these may be the oldest rows. A list is seldom preallocated with whole rows.
            if reading.layout.nesting == layouts.ROWS:
                return [all_kept.with_fact("blank_kept", count=items - value, key=key)]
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
            return [all_kept.with_fact("size_doubted", key=key, value=value)]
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
    width = max((slot.width for slot in table.step_slots), default=0)
    return [slot for slot in table.step_slots if slot.width == width]


def holds_data(table: Table, slot: Slot, start: int) -> bool:
    """Whether the items from `start` on look like data: not constant, mostly zero or uninitialised memory."""
    before, past = (sample(items_of(table, [one]).slots[slot.label]) for one in [(0, start or 1), (start, table.items)])
    scales = sorted(float(np.abs(as_floats(values)).mean()) for values in (before, past))
    return bool((past != past[0]).any() and past.any(axis=1).mean() > 0.5 and scales[1] <= priors.GARBAGE * scales[0])


def _continues(widest: list[Slot], row: int) -> bool | None:
    """Whether a row follows the one before it: exactly, where one of these slots is seen to hold next states."""
    for now, after in permutations(widest[:MOST_STATE_SLOTS], 2):
        if now.shapes == after.shapes and same_states(sample(after)[:-1], sample(now)[1:]).mean() > 0.5:
            return bool(same_states(after.values_at([row - 1]), now.values_at([row]))[0])
    return is_usual_step(widest[0], row - 1, row)


def propose_lengths(reading: Reading) -> list[Reading]:
    """Finds where padded episodes end: by a flag for each step, a length for each episode, or trailing zeros."""
    table = reading.arranged()
    if not table.episodic or reading.layout.lengths or reading.layout.nesting[-1] != layouts.TIME:
        return [reading]
    steps, series = np.diff(table.bounds), table.step_slots
    # States, which have one more value than there are steps, and all else.
    longer, others = [one for one in series if one.after], [one for one in series if not one.after]
    for label, slot in table.slots.items():
        is_valid = names.bare_name(label) in names.VALIDITY_NAMES
        if slot.is_number and not slot.per_episode and (is_valid or names.bare_name(label) in names.PADDING_NAMES):
            stated = leading_runs(table, slot)
            # Padding may count as ended.
            blank = (
                [slot]
                if is_valid
                else [one for one in others if one is not slot and names.role_of(one.label) not in names.END_ROLES]
            )
            if (is_valid or (stated < steps).any()) and all(_is_blank_past(table, one, stated) for one in blank):
                return [reading.with_layout(lengths=label)]
        is_named = names.bare_name(label).removesuffix("s") in names.LENGTH_NAMES
        is_count = slot.per_episode and slot.is_number and slot.column.dtype.kind in "iu"
        if not (is_count and (is_named or label.isdigit())):
            continue
        stated = slot.values_at(table.bounds[:-1]).reshape(-1).astype(np.int64)
        if (stated < 0).any() or (stated > steps + 1).any() or (stated > steps).all():
            continue
        # A length may count states, of which there is one more than steps.
        counts_states = (stated != steps).any() and any(_is_blank_past(table, one, stated) for one in longer)
        if counts_states and all(_is_blank_past(table, one, stated - 1) for one in others):
            return [reading.with_layout(evidence=priors.NAME, lengths=f"{label} - 1")]
        if (stated <= steps).all() and (is_named or any(_is_blank_past(table, one, stated) for one in others)):
            return [reading.with_layout(evidence=priors.NAME, lengths=label)]
        reading = reading.with_fact("length_doubted", key=label) if steps.min() == steps.max() else reading
    # Without a vector among them, zeros may well be an action and its reward.
    could_be_padded = steps.min() == steps.max() and any(one.width > 1 for one in others)
    if could_be_padded and 0 < steps_in_use(table).sum() < steps.sum():
        return [reading.with_layout(guess=True, lengths=layouts.NONBLANK)]
    return [reading]


def _is_blank_past(table: Table, slot: Slot, stated: Array) -> bool:
    """Whether a slot holds only zeros or NaNs after the `stated` number of steps of each episode."""
    tails = [(start + max(length, 0), stop) for (start, stop), length in zip(table.spans, stated.tolist(), strict=True)]
    return not any(rows_in_use(part, *tail) for tail in tails for part in slot.parts.values())


def propose_environments(reading: Reading) -> list[Reading]:
    """A second axis that all columns share may be environments, or part of their values."""
    if not 1 < (shared_axis(reading.table) or 0) <= MOST_ENVIRONMENTS or layouts.ENVIRONMENTS in reading.layout.axes:
        return [reading]
    split = reading.with_layout(priors.SECOND_AXIS, axes=(*reading.layout.axes, layouts.ENVIRONMENTS))
    if reading.layout.agents or reading.layout.bandit:
        # With two such axes, environments come first.
        return [split if reading.layout.agents == layouts.VALUES and _has_agents_within(split) else reading]
    # No row of environments is one-hot throughout.
    vectors = [sample(slot) for slot in reading.table.slots.values() if slot.parts and len(slot.column.shape) == 2]
    if any(len(one) > priors.FEW_ROWS and ((one != 0).sum(axis=1) == 1).all() and one.max() == 1 for one in vectors):
        return [reading]
    return [replace(reading, takes_parts=False), split]


def _has_agents_within(split: Reading) -> bool:
    """Whether each environment's actions go with as many rewards, or states that are vectors."""
    slots = split.arranged().slots
    labels = {role: own[0] for role, own in names.roles_of(slots).items()} if split.table.named else {}
    labels = labels or dict(zip(("observations", "actions", "rewards"), slots, strict=False))
    states, actions, rewards = (slots.get(labels.get(role, "")) for role in ("observations", "actions", "rewards"))
    has_levels = states is not None and len(states.shapes.get("", ())) > 1 and share_members(states, actions)
    return has_levels or share_members(actions, rewards)


def propose_cuts(reading: Reading) -> list[Reading]:
    """Cuts packed rows into slots. The states are the columns that chain, and the action starts at the first other."""
    table = reading.arranged()
    is_packed = PACKED in table.slots or len(table.slots) > MOST_SINGLE_NUMBERS
    if not is_packed or (column := packed_column(table)) is None:
        return [reading]
    values, width, found = head(column, SAMPLE_ROWS), column.shape[1], []
    changes = values[:-1] != values[1:]
    for size, shift in _chained_ranges(values, changes):
        # A goal changes only between episodes, or seldom and to many places.
        linked = (values[:-1, shift : shift + size] == values[1:, :size]).all(axis=1)
        levels = (np.diff(np.sort(values, axis=0), axis=0) != 0).sum(axis=0) + 1
        is_goal = (levels > 2) & ~changes[linked].any(axis=0) & (linked.mean() > 0.5)
        is_seldom = (levels > priors.FEW_ROWS) & (changes.mean(axis=0) < 1 - priors.MOST)
        others = [n for n in range(size, width) if not shift <= n < shift + size and not is_goal[n]]
        # An action may be as sticky, but is then followed by less than an action and a reward that keep changing.
        if sum(changes[:, n].mean() > 0.5 for n in others) > 1:
            others = [n for n in others if not is_seldom[n]]
        for count in range(max(len(others) - MOST_AFTER_THE_ACTION, 1), len(others)):
            if others[count - 1] - others[0] == count - 1:
                action, singles = (others[0], others[0] + count), [(n, n + 1) for n in others[count:]]
                found.append([(0, size), (shift, shift + size), action, *singles])
    if not found:
        # These are only for a refusal to offer.
        reading = replace(reading, supported=False)
        found = [[(0, size), *((n, n + 1) for n in range(size, width))] for size in (width - 1, width - 2) if size > 0]
    return [reading.with_layout(columns=tuple((range_label(*span), "") for span in spans)) for spans in sorted(found)]


def _chained_ranges(values: Array, changes: Array) -> list[tuple[int, int]]:
    """(size, shift): the first `size` columns of each row are those from `shift` on in the row before."""
    width = values.shape[1]
    fewest_changes = max(priors.FEW_ROWS / 2, (1 - priors.MOST) * len(changes))
    moving = np.flatnonzero(changes[:, : width // 2].sum(axis=0) >= fewest_changes)
    if not len(moving):
        return []
    first, found = int(moving[0]), []
    follows = (values[:-1, first:] == values[1:, [first]])[changes[:, first]].mean(axis=0) > 0.5
    for shift in np.flatnonzero(follows).tolist():
        if (room := min(shift, width - shift)) > first:
            same = values[:-1, shift : shift + room] == values[1:, :room]
            size = int(np.append(same[same[:, first] & changes[:, first]].mean(axis=0) > priors.MOST, False).argmin())
            # An action that never changes seems to chain with a flag that is never set.
            found += [(n, shift) for n in (size, size - 1) if n > first and (n == size or not changes[:, n].any())]
    return found


# These run in order before roles are assigned. Each gives a reading for each likely value of one field of the layout.
PROPOSERS = {
    "written": propose_written,
    "lengths": propose_lengths,
    "axes": propose_environments,
    "offsets": propose_offsets,
    "columns": propose_cuts,
}
