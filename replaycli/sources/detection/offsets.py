"""Proposes which values are stored a row late, and whether each episode ends with a row for its final state."""

import math
from collections.abc import Iterator

import numpy as np

from replaycli.schema import Array, rows_with
from replaycli.sources import layout as layouts
from replaycli.sources import names
from replaycli.sources.agents import share_members
from replaycli.sources.columns import rows_where
from replaycli.sources.detection import priors
from replaycli.sources.detection.evidence import sample, sample_size
from replaycli.sources.detection.readings import Reading
from replaycli.sources.row_sets import are_in
from replaycli.sources.steps import STEP_ROLES
from replaycli.sources.tables.table import Slot, Table

SAMPLE_ROWS = 2000
BLANK = -1
"""The lateness of a column that holds zeros at both ends of each episode."""


def propose_offsets(reading: Reading) -> list[Reading]:
    """Finds the actions, rewards and flags that are stored a row late, or have a spare value in each episode."""
    if reading.layout.bandit:
        return [reading]
    table = reading.arranged()
    roles = {
        labels[0]: role
        for role, labels in names.roles_of(one for one in table.slots if one not in table.left_over).items()
    } | dict(reading.layout.columns)
    roles = {label: role for label, role in roles.items() if label in table.slots and table.slots[label].parts}
    of_steps = [label for label, role in roles.items() if role in STEP_ROLES]
    if ended := _none_in_last_rows(table):
        return [reading.with_layout(final_rows=True, offsets=tuple((label, 0) for label in ended))]
    if found := _with_final_rows_of_log(reading, table, roles):
        return found
    if spare := [table.slots[label] for label in of_steps if table.slots[label].after]:
        # A mask of 0 is an end, and no blank.
        blanks = [slot for slot in spare if roles[slot.label] not in names.INVERTED_ROLES]
        lasts = [(slot.after, table.last_rows) for slot in blanks if slot.after]
        evidence = [_blank_evidence(lasts), _blank_evidence([(slot, table.bounds[:-1]) for slot in blanks])]
        # Flags that alone are as many as the states belong to those, as in PPO's storage.
        prior = [priors.UNUSUAL * all(roles[slot.label] in names.END_ROLES for slot in spare), 0]
        return [
            reading.with_layout(prior[n], evidence[n], offsets=tuple((one.label, n) for one in spare)) for n in (0, 1)
        ]
    if "next_observations" in roles.values() or any(slot.after for slot in table.slots.values()):
        return [reading]
    if found := _with_final_slots(reading, table, roles):
        return found
    found = [reading, *_with_final_rows(reading, table, of_steps)]
    # PPO's storage sets `done` in the first row of the next episode.
    for label, role in roles.items():
        if role == names.DONES and not table.episodic and label not in dict(reading.layout.columns):
            # No state follows the last row, so a flag that is set only there could not speak for itself.
            if rows_where(table.slots[label].column, rows_with).tolist() == [table.rows - 1]:
                continue
            late = reading.with_layout(priors.UNUSUAL, offsets=((label, 1),))
            found.append(late.with_fact("late_flag", column=label))
    return found


def _with_final_rows(reading: Reading, table: Table, of_steps: list[str]) -> Iterator[Reading]:
    """Some tools give each state a row, the final one too, and put zeros where it has no action or no reward.

    Dreamer, ExORL and DrQ put both in the row of the state that they led to, DreamerV3 the reward, RLDS neither.
    """
    marker = next((label for label in table.slots if names.bare_name(label) in ("isfirst", "steptype")), "")
    named = names.roles_of(of_steps)
    if not (marker or "discount" in table.slots) or not {"actions", "rewards"} <= named.keys():
        return
    divided = reading.with_layout(lengths=marker or ("" if table.episodic else layouts.ALL))
    bounds, action, reward = divided.arranged().bounds, named["actions"][0], named["rewards"][0]
    # The recording may have stopped in the middle of its last episode.
    spare_rows = (bounds[1 : max(len(bounds) - 1, 2)] - 1, bounds[:-1])
    for late_action, late_reward in [(1, 1), (0, 1), (0, 0)][: 3 if "is_last" in table.slots else 1]:
        spare = [(table.slots[action], spare_rows[late_action]), (table.slots[reward], spare_rows[late_reward])]
        if blank := _blank_evidence(spare):
            late = dict.fromkeys([*of_steps, *table.slots.keys() & {"logprob"}], 1)
            late |= {action: late_action, reward: late_reward} | dict.fromkeys(late.keys() & {marker}, 0)
            # The states' extra value will count as a chain, but only follows from this proposal.
            yield divided.with_layout(priors.MILD, blank - priors.CHAIN, final_rows=True, offsets=tuple(late.items()))


def _with_final_slots(reading: Reading, table: Table, roles: dict[str, str]) -> list[Reading]:
    """PyMARL's `filled` also covers each final state, beside which stand an action that was never taken, and zeros."""
    key, labels = reading.layout.lengths, {role: label for label, role in roles.items()}
    flag = table.slots.get(labels.get("terminals", labels.get(names.DONES, "")))
    if key not in table.slots or "rewards" not in labels or not flag or np.diff(table.bounds).min() < 2:
        return []
    reward, last = table.slots[labels["rewards"]], table.last_rows
    if flag.values_at(last).any() or reward.values_at(last).any():
        return []
    ends = rows_where(flag.column, rows_with)
    # Where every episode runs to its limit, only the rewards or the names show it.
    is_shown = _blank_evidence([(reward, last)]) >= priors.INFLUENCE or {key, "avail_actions"} <= table.slots.keys()
    if not (are_in(ends, last - 1).all() if len(ends) else is_shown):
        return []
    of_steps = [label for label in table.slots if roles.get(label) in STEP_ROLES or label in (key, "actions_onehot")]
    reading = reading.with_layout(final_rows=True, offsets=tuple((label, 0) for label in of_steps))
    has_agents = share_members(table.slots.get("avail_actions"), table.slots.get(labels.get("actions", "")))
    return [reading.with_layout(agents=reading.layout.agents or layouts.VALUES) if has_agents else reading]


def _with_final_rows_of_log(reading: Reading, table: Table, roles: dict[str, str]) -> list[Reading]:
    """A log may give each state a row, so that the last or the first row of each episode has no action."""
    labels = {role: label for label, role in roles.items()}
    if "actions" not in labels or "next_observations" in labels or table.slots[labels["actions"]].after:
        return []
    if not len(idle := table.slots[labels["actions"]].empty_rows()):
        return []
    # Agents that take turns each get a last one, without an action.
    by_actions = labels["actions"] if reading.layout.agents and idle[-1] == table.rows - 1 else ""
    divided = reading.with_layout(lengths=reading.layout.lengths or labels.get(names.EPISODE_LABELS, by_actions))
    table = divided.arranged()
    firsts, lasts = table.bounds[:-1], table.last_rows
    if not table.episodic or not (np.array_equal(idle, lasts) or np.array_equal(idle, firsts)):
        return []
    offsets = {label: _lateness(table, label, role) for label, role in roles.items() if role in STEP_ROLES}
    # Zeros at both ends hide nothing in a flag. They leave a reward's row open, unless it came with agents' flags.
    shown = [late for label, late in offsets.items() if roles[label] != "actions" and late not in (None, BLANK)]
    for label in [label for label, late in offsets.items() if late == BLANK]:
        if roles[label] in names.FLAG_ROLES or (reading.layout.agents and shown):
            offsets[label] = next(iter(shown), 0) if reading.layout.agents else 0
    if {None, BLANK} & {*offsets.values()}:
        return []
    return [divided.with_layout(final_rows=True, offsets=tuple(offsets.items()))]


def _lateness(table: Table, label: str, role: str) -> int | None:
    """1 if the first row of each episode has no value in a column, 0 if the last has none; else BLANK, or None."""
    slot, spare_rows = table.slots[label], (table.last_rows, table.bounds[:-1])
    absent = [bool(np.isin(rows, slot.empty_rows()).all()) for rows in spare_rows]
    values = (np.nan_to_num(slot.values_at(rows)) for rows in spare_rows)
    blank = [bool(one.all() if role in names.INVERTED_ROLES else not one.any()) for one in values]
    if any(absent) or blank[0] != blank[1]:
        return (absent if any(absent) else blank).index(True)
    return BLANK if all(blank) else None


def _none_in_last_rows(table: Table) -> list[str]:
    """The slots that are None in just each episode's last row, where that row holds only the final state."""
    holes = {label: np.flatnonzero(slot.missing) for label, slot in table.slots.items() if slot.missing is not None}
    ended = [label for label, rows in holes.items() if np.array_equal(rows, table.last_rows)]
    first = next((slot for label, slot in table.slots.items() if slot.parts and label not in ended), None)
    if not (table.episodic and first and np.diff(table.bounds).min() > 1):
        return []
    # Where only the next state is None, the last row is a step like the others.
    return [] if any(table.slots[label].shapes == first.shapes for label in ended) else ended


def _blank_evidence(places: list[tuple[Slot, Array]]) -> float:
    """The evidence in nats from each slot being blank in all of its listed rows, or 0 if one is not."""
    gain = 0.0
    for slot, rows in places:
        if np.nan_to_num(slot.values_at(rows)).any():
            return 0.0
        blank = np.asarray(~sample(slot, min(SAMPLE_ROWS, sample_size(slot.width))).any(axis=1))
        others = np.delete(blank, rows[rows < len(blank)])
        are_none = slot.missing is not None and slot.missing[rows].all()
        gain += math.inf if are_none else -len(rows) * math.log((others.sum() + 1) / (len(others) + 1))
    return min(gain, priors.INFLUENCE)
