"""Proposes which values make up a step: how much is padding, and which row an action, a reward or a flag belongs to."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from replaycli.schema import Array
from replaycli.sources import layout as layouts
from replaycli.sources import names
from replaycli.sources.arranging import leading_runs, shared_axis, steps_in_use
from replaycli.sources.columns import rows_in_use
from replaycli.sources.detection import priors
from replaycli.sources.detection.candidates import Reading
from replaycli.sources.detection.evidence import rows_of, sample, sample_size
from replaycli.sources.names import squashed
from replaycli.sources.steps import STEP_ROLES
from replaycli.sources.tables.table import Slot, Table

MOST_ENVIRONMENTS, SAMPLE_ROWS = 1 << 14, 2000


def lengths(reading: Reading) -> list[Reading]:
    table = reading.arranged()
    if not table.episodic or reading.layout.lengths or reading.layout.nesting[-1] != layouts.TIME:
        return [reading]
    steps, series = np.diff(table.bounds), [one for one in table.slots.values() if one.parts and not one.per_episode]
    for label, slot in table.slots.items():
        is_valid = squashed(label) in names.VALIDITY_NAMES
        if slot.is_scalar and not slot.per_episode and (is_valid or squashed(label) in names.PADDING_NAMES):
            stated = leading_runs(table, slot)
            blank = [slot] if is_valid else [one for one in series if one is not slot and not one.after]
            if (is_valid or (stated < steps).any()) and all(_is_blank_past(table, one, stated) for one in blank):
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
            return [reading.having(0, priors.NAME, lengths=f"{label} - 1")]
        if (stated <= steps).all() and (
            is_named or any(_is_blank_past(table, one, stated) for one in series if not one.after)
        ):
            return [reading.having(0, priors.NAME, lengths=label)]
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
    # No row of environments is one-hot throughout.
    vectors = [sample(slot) for slot in reading.table.slots.values() if slot.parts and len(slot.column.shape) == 2]
    if any(len(one) > priors.FEW_ROWS and ((one != 0).sum(axis=1) == 1).all() and one.max() == 1 for one in vectors):
        return [reading]
    return [reading, reading.having(priors.SECOND_AXIS, axes=(*reading.layout.axes, layouts.ENVIRONMENTS))]


def offsets(reading: Reading) -> list[Reading]:
    table = reading.arranged()
    roles = {labels[0]: role for role, labels in names.roles_of(table.slots).items()} | dict(reading.layout.columns)
    roles = {label: role for label, role in roles.items() if label in table.slots and table.slots[label].parts}
    of_steps = [label for label, role in roles.items() if role in STEP_ROLES]
    if ended := _none_in_last_rows(table):
        return [reading.having(final_rows=True, offsets=tuple((label, 0) for label in ended))]
    if spare := [table.slots[label] for label in of_steps if table.slots[label].after]:
        lasts = [(slot.after, table.bounds[1:] - 1) for slot in spare if slot.after]
        blanks = [_blankness(lasts), _blankness([(slot, table.bounds[:-1]) for slot in spare])]
        return [reading.having(0, blanks[n], offsets=tuple((slot.label, n) for slot in spare)) for n in (0, 1)]
    if "next_observations" in roles.values() or any(slot.after for slot in table.slots.values()):
        return [reading]
    found = [reading, *_with_final_rows(reading, table, of_steps)]
    for label in [label for label, role in roles.items() if role == names.DONES and not table.episodic]:
        # PPO's storage sets `done` in the first row of the next episode.
        if label not in dict(reading.layout.columns):
            found.append(reading.having(priors.UNUSUAL, offsets=((label, 1),)).noting("late_flag", column=label))
    return found


def _with_final_rows(reading: Reading, table: Table, of_steps: list[str]) -> Iterator[Reading]:
    """Some tools give each state a row, the final one too, and put zeros where it has no action or no reward.

    Dreamer, ExORL and DrQ put both in the row of the state that they led to, DreamerV3 the reward, RLDS neither.
    """
    marker = next((label for label in table.slots if squashed(label) in ("isfirst", "steptype")), "")
    named = names.roles_of(label for label in of_steps)
    if not (marker or "discount" in table.slots) or not {"actions", "rewards"} <= named.keys():
        return
    divided = reading.having(lengths=marker or ("" if table.episodic else layouts.ALL))
    bounds, action, reward = divided.arranged().bounds, named["actions"][0], named["rewards"][0]
    # The recording may have stopped in the middle of its last episode.
    spare_rows = (bounds[1 : max(len(bounds) - 1, 2)] - 1, bounds[:-1])
    for late_action, late_reward in [(1, 1), (0, 1), (0, 0)][: 3 if "is_last" in table.slots else 1]:
        if blank := _blankness(
            [(table.slots[action], spare_rows[late_action]), (table.slots[reward], spare_rows[late_reward])]
        ):
            late = dict.fromkeys([*of_steps, *table.slots.keys() & {"logprob"}], 1)
            late |= {action: late_action, reward: late_reward} | dict.fromkeys(late.keys() & {marker}, 0)
            # The states' extra value will count as a chain, but only follows from this proposal.
            yield divided.having(priors.MILD, blank - priors.CHAIN, final_rows=True, offsets=tuple(late.items()))


def _none_in_last_rows(table: Table) -> list[str]:
    """An episode may end in a row that holds its final state, and None for the action."""
    holes = {label: np.flatnonzero(slot.missing) for label, slot in table.slots.items() if slot.missing is not None}
    ended = [label for label, rows in holes.items() if np.array_equal(rows, table.bounds[1:] - 1)]
    first = next((slot for label, slot in table.slots.items() if slot.parts and label not in ended), None)
    if not (table.episodic and first and np.diff(table.bounds).min() > 1):
        return []
    # Where only the next state is None, the last row is a step like the others.
    return [] if any(table.slots[label].shapes == first.shapes for label in ended) else ended


def _blankness(places: list[tuple[Slot, Array]]) -> float:
    """How telling it is that each slot holds nothing in all of its rows, in nats. 0 if one does hold something."""
    gain = 0.0
    for slot, rows in places:
        if np.nan_to_num(rows_of(slot, rows)).any():
            return 0.0
        blank = np.asarray(~sample(slot, min(SAMPLE_ROWS, sample_size(slot.width))).any(axis=1))
        others = np.delete(blank, rows[rows < len(blank)])
        are_none = slot.missing is not None and slot.missing[rows].all()
        gain += math.inf if are_none else -len(rows) * math.log((others.sum() + 1) / (len(others) + 1))
    return min(gain, priors.INFLUENCE)
