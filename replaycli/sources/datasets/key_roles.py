"""Roles for the keys of a store that has episodes and names, and nothing that says what is observed."""

import re
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from replaycli.errors import LayoutError
from replaycli.reporting import listed
from replaycli.schema import STANDARD_NAMES, members, root_of
from replaycli.sources import names
from replaycli.sources.columns import rows_where
from replaycli.sources.datasets.dataset import Dataset
from replaycli.sources.files.opened import Loading
from replaycli.sources.flag_values import invalid_flag_rows, is_raised
from replaycli.sources.row_sets import without
from replaycli.sources.tables.table import Slot, Table
from replaycli.sources.targets import as_term, mentions

WHOLE_STATE_STEMS = ("observation", "ob")
# What a policy is not shown: its own output, how things turned out, and the recorder's bookkeeping.
_UNOBSERVED = re.compile(
    r"(?<![a-z])(actions?|next|rewards?|returns?|success|done|stage|infos?|time(stamps?)?|episodes?|ids?|idx|index)(?![a-z])"
)
# UMI's trainer makes its actions of these.
_POSE = re.compile(r"robot\d+_(eef_pos|eef_rot_axis_angle|gripper_width)")


def with_stated_roles(table: Table, fields: Mapping[str, Any], loading: Loading) -> Dataset | None:
    """An export of ours, by the field that each key holds. None if the store has other keys by now."""
    fields = {key: str(field) for key, field in fields.items()}
    keys = {field: key for key, field in fields.items()}
    if fields.keys() != table.slots.keys() or not (states := members("observations", keys)):
        return None
    slots, why = dict(table.slots), "the export says so"
    observed = {keys[field]: field.partition("/")[2] for field in states}
    # An extra field that is called `done` or `t` stays what it was.
    roles = {key: field for key, field in fields.items() if field != key or field in STANDARD_NAMES}
    if "actions" not in keys and (actions := members("actions", keys)):
        label = names.unused_name("action", slots.__contains__)
        parts = {field.removeprefix("actions"): slots.pop(keys[field]) for field in actions}
        slots[label] = Slot(label, {path: slot.column for path, slot in parts.items() if slot.parts})
        roles[label] = "actions"
    later = {keys[field]: keys[f"next_{field}"] for field in states if f"next_{field}" in keys}
    table = with_successors(replace(table, slots=slots), later, loading)
    known = {key: (role, why) for key, role in roles.items() if key in table.slots}
    known = {key: pair for key, pair in known.items() if root_of(pair[0]) not in names.VECTOR_ROLES[:2]}
    return Dataset(replace(table, known_roles=known), observed)


def with_named_roles(table: Table, roles: Iterable[str], loading: Loading) -> Table:
    """The table with those of these roles that its keys' names suggest, where the values fit them.

    No flag keeps a role by which it would end an episode that the source says goes on.
    """
    suggested, known = names.roles_of(table.slots), dict(table.known_roles)
    for role in roles:
        if key := next(
            (key for key in suggested.get(role, ()) if key not in known and _fits(table.slots[key], role)), None
        ):
            known[key] = (role, "its name")
    for key, (role, _) in list(known.items()):
        # Push-T has its flag in each episode's last two rows.
        if role in names.END_ROLES and (count := _inner_ends(table.slots[key], role, table)):
            del known[key]
            table = table if loading.named([key]) else table.with_fact("inner_ends", column=key, count=count)
    return replace(table, known_roles=known)


def with_guessed_roles(table: Table, loading: Loading) -> Dataset:
    """Roles by the keys' names. The observations are a guess."""
    table = with_named_roles(table, ("actions", *names.NUMBER_ROLES, *names.FLAG_ROLES), loading)
    suggested, known = names.roles_of(table.slots), table.known_roles
    others = [key for key, slot in table.slots.items() if slot.parts and key not in known]
    states = [key for key in others if _may_be_observed(table.slots[key])]
    whole = next((root for root in map(root_of, states) if names.stem(root) in WHOLE_STATE_STEMS), "")
    states = members(whole, states) if whole else states
    later = {key: f"next_{key}" for key in states if f"next_{key}" in others}
    if len(states) == 1 and "next_observations" in suggested:
        later = {states[0]: suggested["next_observations"][0]} | later
    later = {key: one for key, one in later.items() if table.slots[key].shapes == table.slots[one].shapes}
    states = list(later) or states
    if not loading.wanted and not any(role == "actions" for role, _ in known.values()):
        raise _no_actions(table, states)
    table = with_successors(table, later, loading)
    whole = whole or (states[0] if len(states) == 1 else "")
    return Dataset(table, {key: key.removeprefix(whole).lstrip("/") for key in states}, is_guess=True)


def _fits(slot: Slot, role: str) -> bool:
    """A `mask` may be a picture, and a `t` the time."""
    if role == "actions":
        return True
    return slot.is_number and (role in names.NUMBER_ROLES or not len(invalid_flag_rows(slot)))


def _inner_ends(slot: Slot, role: str, table: Table) -> int:
    """In how many rows a flag would end an episode that the store says goes on."""
    rows = rows_where(slot.column, lambda rows: is_raised(rows, role=role))
    return len(without(rows, table.bounds if role == names.EPISODE_STARTS else table.last_rows))


def _may_be_observed(slot: Slot) -> bool:
    role = names.role_of(slot.label)
    is_counter = slot.is_scalar and (role not in (None, "observations") or names.stem(slot.label) in names.ORDER_STEMS)
    is_aside = slot.is_text or slot.is_time or role == "next_observations" or _UNOBSERVED.search(slot.label.lower())
    return not (is_counter or is_aside)


def with_successors(table: Table, later: Mapping[str, str], loading: Loading) -> Table:
    """Put each key's next values in its slot, unless the user names those, or joins it to a key with none."""
    joins = (mentions([target], table.slots) for target in loading.wanted)
    spoken = {key for keys in joins if not later.keys() >= set(keys) for key in keys}
    later = {key: one for key, one in later.items() if spoken.isdisjoint((key, one))}
    slots = {key: slot for key, slot in table.slots.items() if key not in later.values()}
    paired = {key: replace(slots[key], after=table.slots[one]) for key, one in later.items()}
    return replace(table, slots=slots | paired)


def _no_actions(table: Table, states: list[str]) -> LayoutError:
    named, poses = [key for key in table.slots if "action" in key.lower()], list(filter(_POSE.fullmatch, table.slots))
    text = f"action={'+'.join(map(as_term, named or poses)) or 'KEY'}"
    if poses and not named:
        flag = shlex.join(["--map", f"obs={'+'.join(map(as_term, states))},{text}"])
        return LayoutError(f"no key holds actions; UMI takes the gripper's poses for them, and so does {flag}")
    flag = shlex.join(["--map", text])
    return LayoutError(f"no key is named as the actions are; name them, as in {flag}, of {listed(table.slots, 40)}")
