"""Checks a finished reading against every row, block by block. Scores come from a sample; this is the safety net.

What was guessed and fails is refused. What was named or given is only reported, so that faulty data can be converted,
validated and repaired.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np

from replaycli.episodes.succession import same_states
from replaycli.sources import layout as layouts
from replaycli.sources import names
from replaycli.sources.arrangement import arranged, items_in_use, range_of
from replaycli.sources.boundaries import mask_of
from replaycli.sources.columns import rows_where
from replaycli.sources.detection import priors
from replaycli.sources.detection.episode_ids import divided, id_columns, joined_label
from replaycli.sources.detection.evidence import same_scale, sample, states_recur
from replaycli.sources.detection.logs import SHORT_RUN
from replaycli.sources.detection.ordering import Ring
from replaycli.sources.detection.profiles import Profile
from replaycli.sources.detection.proposals import holds_data, widest_slots
from replaycli.sources.detection.readings import Reading, map_text
from replaycli.sources.facts import Fact, fact
from replaycli.sources.flag_values import invalid_flag_rows, is_set
from replaycli.sources.names import USUAL_SLOTS
from replaycli.sources.row_sets import are_in, union, without
from replaycli.sources.steps import Steps
from replaycli.sources.tables.table import NOTHING, Slot
from replaycli.sources.targets import as_term

MOST_NAMED_ROWS = 9
# A longer vector is no flag that comes with a score or the like.
WIDEST_FLAG = 3


@dataclass(frozen=True)
class Doubt:
    """A finding of the audit: a note or a warning, or if it `refuses` the reason for a refusal."""

    fact: Fact
    refuses: bool = False
    better: Reading | None = None
    """A reading that would not raise it."""


def audit(reading: Reading, steps: Steps, pinned: Collection[str]) -> Iterator[Doubt]:
    """Every doubt about a reading. `pinned` names the fields of its layout that the user gave."""
    yield from _check_rows(reading, steps, pinned)
    yield from check_values(reading, steps)
    yield from _check_ends(reading, steps)
    yield from _check_cuts(reading, steps)
    yield from _check_missing_reward(reading, steps, pinned)
    if not reading.layout.bandit:
        yield from _check_missing_flag(reading, steps)
        yield from _check_missing_ids(reading, steps)


def _check_rows(reading: Reading, steps: Steps, pinned: Collection[str]) -> Iterator[Doubt]:
    """Rows left out are blank and those kept are not; the cursor is at the seam; each environment's rows chain."""
    table, layout = reading.table, reading.layout
    kept = arranged(table, layouts.Layout(written=layout.written)).items
    for widest in widest_slots(table)[:1]:
        if kept < table.items and "written" not in table.library_layout and holds_data(table, widest, kept):
            yield Doubt(fact("data_left_out", count=table.items - kept, key=layout.written))
        elif "written" in pinned and widest.width > 1 and 0 < (in_use := items_in_use(table)) < kept - 1:
            yield Doubt(fact("blank_kept", count=kept - in_use, key=layouts.NONBLANK))
    if steps.after is None or layout.order == layouts.ASSUMED:
        return
    # With the right cursor, the last row is the newest, which leads to no other.
    is_pinned = "cursor" in pinned and layout.cursor != layouts.UNKNOWN and layout.environments == 1
    if is_pinned and Ring(reading, steps).is_surely_linked(0) and len(steps.breaks):
        yield Doubt(fact("bad_turn", cursor=layout.cursor))
    if (layout.environments > 1 and layout.agents != layouts.TURNS) or layouts.ENVIRONMENTS in layout.axes:
        unflagged = steps.table.rows - len(steps.known_ends)
        if len(without(steps.breaks, steps.known_ends)) > priors.MOST * unflagged > 0:
            refuses = layout.environments > 1 and "environments" not in pinned
            yield Doubt(fact("bad_split"), refuses, reading.with_layout(environments=1, order=layouts.GAPPED))


def check_values(reading: Reading, steps: Steps) -> Iterator[Doubt]:
    """Flags are 0 or 1, rewards are finite, and next states are not mere copies of the states."""
    for role, slot in steps.slots.items():
        if role in names.END_ROLES and len(rows := invalid_flag_rows(slot)):
            # A dict of infos may have its flag for time limits only where that is set.
            if role != "timeouts" or len(rows_where(slot.column, lambda x: np.nan_to_num(x) != is_set(x))):
                yield Doubt(fact("odd_flag", column=slot.label, rows=rows[:MOST_NAMED_ROWS].tolist()))
        elif role in ("observations", "actions") and len(rows := slot.absent_rows()):
            filler = "empty text" if slot.is_text else "NaN"
            yield Doubt(fact("holes", column=slot.label, count=len(rows), row=int(rows[0]), role=role, filler=filler))
        elif role == "rewards" and len(rows := rows_where(slot.column, lambda values: ~np.isfinite(values))):
            yield Doubt(fact("odd_reward", column=slot.label, rows=rows[:MOST_NAMED_ROWS].tolist()))
    for slot in (steps.now, steps.slots["actions"]):
        if slot.is_text and _is_unique(slot):
            yield Doubt(fact("unique_text", column=slot.label, example=slot.shown(0)))
    if "next_observations" in steps.slots:
        now, after = sample(steps.now), sample(steps.slots["next_observations"])
        if len(now) > 2 and same_states(now, after).all() and not same_states(now[:-1], now[1:]).all():
            # A number can't be changed in place.
            yield Doubt(fact("in_place"), reading.by_position and steps.now.is_scalar and not steps.now.boxed)


def _check_ends(reading: Reading, steps: Steps) -> Iterator[Doubt]:
    """No end is set where the states go on. Lost lives and autoresets do that too, but leave no other breaks."""
    role = next((role for role in names.TERMINAL_ROLES if role in steps.slots), None)
    if role is None or steps.after is None or reading.layout.order in (layouts.NUMBERED, layouts.ASSUMED):
        return
    label, marked = steps.slots[role].label, without(steps.flagged_rows(role), steps.table.bounds - 1)
    going_on = without(marked, steps.breaks)
    if len(going_on) > (1 - priors.RARE) * steps.table.rows > priors.FEW_ROWS:
        opposite = {label: names.DONES if role == names.MASKS else names.MASKS}
        yield Doubt(fact("inverted", column=label, map=map_text(reading.with_roles(opposite))), reading.by_position)
    elif 2 * len(going_on) > len(marked):
        # Among few states, a reset may land on the one that was left.
        are_rare = not states_recur(sample(steps.now))
        refuses = reading.by_position and are_rare and len(without(steps.breaks, steps.known_ends)) > 2
        yield Doubt(fact("goes_on", column=label, count=len(going_on), row=int(going_on[0])), refuses)


def _check_cuts(reading: Reading, steps: Steps) -> Iterator[Doubt]:
    """A guessed cut of a packed array takes in all of its columns, and no part of the action for the reward."""
    if not (reading.by_position and any(":" in label for label in steps.table.slots)):
        return
    if unused := [slot for slot in _extras(reading, steps) if range_of(slot.label)]:
        # Goals seldom change. Anything else could be the reward, or part of the action.
        varies = any(same_states(values[:-1], values[1:]).mean() < priors.MOST for values in map(sample, unused))
        yield Doubt(fact("columns_over", columns=[slot.label for slot in unused], map=map_text(reading)), varies)
    action, reward = sample(steps.slots["actions"]), steps.slots.get("rewards")
    if reward and steps.flags.stated and same_scale(action[:, -1], sample(reward, len(action))[:, 0]):
        yield Doubt(fact("like_action", column=reward.label), True)


def _extras(reading: Reading, steps: Steps) -> list[Slot]:
    return [slot for label, slot in steps.table.slots.items() if label not in dict(reading.layout.columns)]


def _check_missing_reward(reading: Reading, steps: Steps, pinned: Collection[str]) -> Iterator[Doubt]:
    """No column that could be the action or the reward is passed over while that role stays empty."""
    extras, labels, has_reward = _extras(reading, steps), list(steps.table.slots), "rewards" in steps.slots
    for slot in extras if reading.by_position else ():
        last = max(labels.index(steps.slots[role].label) for role in ("actions", "rewards") if role in steps.slots)
        last = last if steps.flags.stated and has_reward else USUAL_SLOTS - 1
        why = "it holds text" if slot.is_text and not _is_name(slot, steps) else slot.unusable
        if why not in (None, NOTHING) and labels.index(slot.label) <= last:
            yield Doubt(fact("unusable", column=slot.label, why=why), True)
    for slot in [slot for slot in extras if slot.is_scalar and not (slot.per_episode or slot.after or has_reward)]:
        is_other = slot.is_time or names.stem(slot.label) in names.PROPENSITY_STEMS
        if slot.column.dtype.kind == "f" and not is_other and "columns" not in pinned:
            better = reading.with_roles({slot.label: "rewards"})
            refuses = reading.by_position and "counter" not in Profile(slot).traits
            parts = [as_term(one.label) for one in extras if one.is_number and one.label.lower().startswith("reward")]
            text = f"{map_text(reading)},reward={'+'.join(parts)}" if len(parts) > 1 else map_text(better)
            label = " + ".join(parts) if len(parts) > 1 else slot.label
            yield Doubt(fact("maybe_reward", column=label, map=text), refuses, better)
            return


def _is_name(text: Slot, steps: Steps) -> bool:
    """Whether text that comes before the states names something, such as a task, and can't be the action."""
    labels, changes = list(steps.table.slots), text.changes()
    is_steady = are_in(changes, union(steps.known_ends, steps.breaks)).all()
    return labels.index(text.label) < labels.index(steps.now.label) and bool(is_steady or _is_unique(text))


def _is_unique(slot: Slot) -> bool:
    """Whether a sample's rows are all different."""
    return len(np.unique(values := sample(slot), axis=0)) == len(values) >= priors.FEW_ROWS


def _check_missing_flag(reading: Reading, steps: Steps) -> Iterator[Doubt]:
    """No column that could be the flag is passed over while that role stays empty."""
    if steps.slots.keys() & set(names.TERMINAL_ROLES) or steps.flags.from_none:
        return
    table, roles, guessed = steps.table, dict(reading.layout.columns), reading.by_position
    extras = [slot for slot in _extras(reading, steps) if list(slot.parts) == [""] and not slot.per_episode]
    numbers = [slot.label for slot in extras if slot.is_scalar and not slot.after]
    parts = [f"{one.label}[{n}]" for one in extras if 1 < one.width <= WIDEST_FLAG for n in range(one.width)]
    # A flag looks just like a sparse reward.
    rewards = [label for label, role in roles.items() if guessed and role == "rewards"]
    for slot in filter(None, map(table.slot, [*numbers, *parts, *rewards])):
        if (share := Profile(slot).share_set) is None or (share in (0, 1) and slot.label not in rewards):
            continue
        role, sense = (names.DONES, "done") if share < 0.5 else (names.MASKS, "mask")
        better = reading.with_roles({slot.label: role})
        marked = Steps(table, better.layout).flagged_rows(role)
        ends = union(steps.breaks, table.bounds - 1, steps.flags.id_changes)
        on_breaks = are_in(marked, ends).sum() > priors.MOST * len(marked) and 2 * len(ends) < table.rows
        is_rare = min(share, 1 - share) < priors.RARE
        if slot.label in rewards:
            is_last = steps.after is not None and slot.label == list(table.slots)[-1]
            has_rival = is_rare and set(numbers) & set(list(table.slots)[:USUAL_SLOTS])
            suspect = bool(has_rival or (is_last and on_breaks and len(marked) > priors.MOST * len(steps.breaks)))
        elif slot.label in parts and names.role_of(slot.label.partition("[")[0]) in names.TERMINAL_ROLES:
            suspect = True
        else:
            suspect = (on_breaks and "timeouts" not in steps.slots) or (guessed and is_rare and slot.label in numbers)
        if suspect:
            if slot.label in rewards and numbers:
                better = better.with_roles({numbers[0]: "rewards"})
            yield Doubt(fact("maybe_flag", column=slot.label, sense=sense, map=map_text(better)), guessed, better)
            return


def _check_missing_ids(reading: Reading, steps: Steps) -> Iterator[Doubt]:
    """Where no next states show which row follows which, no column that could tell episodes apart is passed over."""
    table, key = steps.table, steps.slots.get(names.EPISODE_LABELS)
    if steps.after is not None or not table.headed or reading.layout.order == layouts.NUMBERED:
        return
    rows = min(table.rows, priors.SAMPLE_ROWS)
    is_linked, flagged = ~mask_of(steps.known_ends, 0, rows - 1), steps.flags.ends[steps.flags.ends < rows]
    groups = divided(np.zeros(rows, np.int64), key)
    for slot in (one for one in id_columns(table, dict(reading.layout.columns)) if names.names_ids(one.label)):
        ids = divided(groups, slot)
        lasts = np.sort(rows - 1 - np.unique(ids[::-1], return_index=True)[1])
        if not ((ids[1:] != ids[:-1]) & is_linked).any() or len(lasts) * SHORT_RUN > rows:
            continue
        # Items and rooms change within an episode too, but they don't end where it does.
        ends_with_flags = len(flagged) > 1 and are_in(flagged, lasts).mean() > priors.MOST
        is_unbounded = not (key or steps.flags.stated or table.episodic)
        if names.names_runs(slot.label) or is_unbounded or (ends_with_flags and len(lasts) < 2 * len(flagged)):
            roles = tuple(pair for pair in reading.layout.columns if pair[1] != names.EPISODE_LABELS)
            text = f"{map_text(reading.with_layout(columns=roles))},episode={joined_label(key, slot)}"
            yield Doubt(fact("other_ids", column=slot.label, map=text))
            return
