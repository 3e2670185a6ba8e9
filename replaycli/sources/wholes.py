"""A slot with a reward, a cost or a flag for each agent, objective or constraint: its parts, and their whole."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from replaycli.parts import EVERY_AGENT, are_sums, joint_timeouts, whole_of
from replaycli.schema import Array, Field
from replaycli.sources.columns import (
    Column,
    Mapped,
    absent_mask,
    annotations_of,
    filled_with,
    reshaped,
    rows_where,
    slices,
)
from replaycli.sources.flag_values import is_odd, is_raised
from replaycli.sources.flat_columns import named_vector, side_by_side
from replaycli.sources.names import END_ROLES, INVERTED_ROLES, TERMINAL_ROLES, role_of
from replaycli.sources.tables.table import Slot

PARTED_ROLES = ("rewards", "costs", *END_ROLES)
TOTALS = ("total", "sum")


def has_parts(slot: Slot, role: str) -> bool:
    """Whether a slot is several numbers a row, or a dict of them, that could be the parts of this role."""
    are_numbers = all(annotations_of(part).kind == "numbers" for part in slot.parts.values())
    # A slate has a reward for each of its items, however many.
    may_vary = role not in END_ROLES and slot.shapes == {"": (-1,)}
    return (
        role in PARTED_ROLES
        and bool(slot.parts)
        and are_numbers
        and not slot.is_scalar
        and (may_vary or not slot.is_padded)
    )


def parts_of(slot: Slot, role: str) -> Column:
    """The parts as one array. A dict gives a vector with names, in which an absent agent gets nothing, and is done."""
    if "" in slot.parts:
        return reshaped(slot.column, slot.shapes[""])
    is_done = role in END_ROLES and role not in (*INVERTED_ROLES, "timeouts")
    members = _members(slot, role)
    return named_vector({key: filled_with(part, is_done) for key, part in members.items()})


def whole_slot(slot: Slot, role: str, others: Mapping[str, Slot]) -> Slot:
    """One number a row. `others` are the other slots in parts, by role."""
    parts = parts_of(slot, role)
    if role not in END_ROLES:
        total = other_total(slot, role)
        whole: Column = Mapped(parts, partial(whole_of, role)) if total is None else total
    elif f"/{EVERY_AGENT}" in slot.parts:
        whole = filled_with(slot.parts[f"/{EVERY_AGENT}"], 0)
    elif role == "timeouts":
        flags = side_by_side([_ended(slot, others), raised_parts(slot, role)], (2, Field.of(parts).size))
        whole = Mapped(flags, lambda rows: joint_timeouts(rows[:, 0], rows[:, 1]))
    else:
        whole = Mapped(parts, partial(_joint_flag, role=role))
    return replace(slot, parts={"": whole}, after=slot.after and whole_slot(slot.after, role, {}), boxed=False)


def raised_parts(slot: Slot, role: str) -> Column:
    """Where each agent's flag with this role marks a row."""
    parts = annotations_of(parts_of(slot, role))
    return replace(parts, values=Mapped(parts.values, partial(is_raised, role=role)))


def odd_parts(slot: Slot, role: str) -> Array:
    """The rows in which some agent's flag is neither 0 nor 1."""
    return rows_where(parts_of(slot, role), lambda rows: np.asarray(is_odd(rows).reshape(len(rows), -1).any(axis=1)))


def other_total(slot: Slot, role: str) -> Column | None:
    """A dict's own total, if it is not the sum of the other members, which are then no parts of it."""
    if (key := _total_in(slot, role)) is None:
        return None
    both = named_vector({"": filled_with(slot.parts[key], 0), "parts": parts_of(slot, role)})
    is_sum = all(are_sums(rows[:, 0], rows[:, 1:].sum(axis=1), rows[:, 1:]).all() for _, rows in slices(both))
    return None if is_sum else slot.parts[key]


def _total_in(slot: Slot, role: str) -> str | None:
    """The suffix of the member of a dict that speaks for all the others."""
    if role in END_ROLES or len(slot.parts) < 2:
        return f"/{EVERY_AGENT}" if len(slot.parts) > 1 and f"/{EVERY_AGENT}" in slot.parts else None
    keys = [key for key, shape in slot.shapes.items() if not shape]
    totals = [key for key in keys if key == f"/{EVERY_AGENT}" or {*TOTALS} & {*key[1:].lower().split("_")}]
    found = totals or [key for key in keys if role_of(key[1:]) == role and len(key) > 2 and not key[-1].isdigit()]
    return min(found, key=len) if totals or len(found) == 1 else None


def _members(slot: Slot, role: str) -> dict[str, Column]:
    total = _total_in(slot, role)
    return {key[1:]: reshaped(part, slot.shapes[key]) for key, part in slot.parts.items() if key != total}


def _ended(timeouts: Slot, others: Mapping[str, Slot]) -> Column:
    """For each agent that has a flag for time limits, whether it has ended in another way, or has left."""
    own = annotations_of(parts_of(timeouts, "timeouts"))
    for role in (role for role in TERMINAL_ROLES if role in others):
        ended = annotations_of(raised_parts(others[role], role))
        if (ended.shape, ended.names) == (own.shape, own.names):
            return ended
    masks = [absent_mask(part) for part in _members(timeouts, "timeouts").values()]
    if len(masks) == (size := Field.of(own).size):
        return side_by_side(masks, own.shape[1:])
    return Mapped(masks[0], lambda rows: rows.repeat(size).reshape(len(rows), *own.shape[1:]))


def _joint_flag(rows: Array, role: str) -> Array:
    """A flag that marks a row where all its parts do. A value that is no flag's comes through, to be reported."""
    flat = rows.reshape(len(rows), -1)
    joint = flat.max(axis=1) if role in INVERTED_ROLES else flat.min(axis=1)
    if flat.dtype.kind == "b":
        return np.asarray(joint)
    odd = is_odd(flat)
    return np.asarray(np.where(odd.any(axis=1), flat[np.arange(len(flat)), odd.argmax(axis=1)], joint))
