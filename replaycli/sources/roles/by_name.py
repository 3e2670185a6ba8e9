"""Roles for slots that have names. A name is believed unless the values say otherwise."""

from __future__ import annotations

import numpy as np

from replaycli.sources.columns import rows_where
from replaycli.sources.evidence import chain, jumps_come_before, sample
from replaycli.sources.names import CONTINUES, DONES, EPISODE_LABELS, FLAG_ROLES, MASKS, roles_of, stem
from replaycli.sources.roles.flags import judge_flag, levels_of, stream_ends
from replaycli.sources.roles.positions import roles_by_position
from replaycli.sources.roles.role import Role, Roles, UndecidedError, slot_with, states_of
from replaycli.sources.roles.states import chained_pairs
from replaycli.sources.tables.table import Pieces, Slot, Table

BY_NAME = "its name"


def roles_by_name(table: Table, slots: list[Slot], given: Roles, *, believe_names: bool) -> Roles:
    """Complete the roles that are `given` from the names of the other `slots`, or raise UndecidedError."""
    suggested = roles_of(slot.label for slot in slots)
    if not given and not {"observations", "actions", "next_observations"} & set(suggested):
        return roles_by_position(table, slots)
    roles = dict(given)
    for role, labels in suggested.items():
        fitting = [label for label in labels if _fits(role, table.slots[label])]
        if fitting and role != "next_observations" and slot_with(role, table, roles) is None:
            roles[fitting[0]] = Role(role, BY_NAME)
    # Beside a mask that leaves out time limits, `not_done` marks every end.
    for label in suggested.get(MASKS, []):
        if (
            stem(label) == "notdone"
            and label not in roles
            and slot_with(MASKS, table, roles)
            and _fits(MASKS, table.slots[label])
        ):
            roles[label] = Role(CONTINUES, BY_NAME)
    _find_states(table, roles, [slot for slot in slots if slot.parts], suggested.get("next_observations", []))
    if slot_with("actions", table, roles) is None:
        _find_action(table, roles, slots)
    if not believe_names:
        _check_flags(table, roles, slots, given)
        _move_late_flags(table, roles, given)
    return roles


def _fits(role: str, slot: Slot) -> bool:
    if role in ("observations", "next_observations", "actions"):
        return not slot.per_episode
    if role == EPISODE_LABELS:
        return slot.is_scalar and slot.column.dtype.kind != "b"
    if role in FLAG_ROLES:
        return slot.ragged or levels_of(slot) is not None
    if role == "costs" and slot.label.lower() == "c":
        return slot.is_scalar and bool((slot.column[:] >= 0).all())
    return (slot.is_scalar or slot.ragged) and not slot.per_episode


def _find_states(table: Table, roles: Roles, slots: list[Slot], named_next: list[str]) -> None:
    now, after = slot_with("observations", table, roles), slot_with("next_observations", table, roles)
    if now is not None and after is None and named_next:
        free = [table.slots[label] for label in named_next if label not in roles]
        after = next((slot for slot in free if slot.shapes == now.shapes), free[0] if free else None)
        if after is not None:
            roles[after.label] = Role("next_observations", BY_NAME)
    if now is not None and after is not None:
        if now.parts and now.shapes == after.shapes and roles[after.label].reason == BY_NAME:
            first, second = sample(now.parts), sample(after.parts)
            if not chain(first, second).beats_chance and chain(second, first).share > 0.9:
                raise UndecidedError(f"{now.label} holds what follows {after.label}, against what their names say")
        return
    if now is not None and now.after:
        return
    free = [slot for slot in slots if slot.label not in roles or slot is now or slot is after]
    for pair in chained_pairs(free):
        if (now is None or pair.now is now) and (after is None or pair.after is after):
            roles.setdefault(pair.now.label, Role("observations", f"{pair.after.label} is its successor"))
            roles[pair.after.label] = Role("next_observations", pair.reason)
            return
    if now is None:
        raise UndecidedError("no name says which values are the observations, and none are seen to chain")


def _find_action(table: Table, roles: Roles, slots: list[Slot]) -> None:
    free = [slot for slot in slots if slot.label not in roles and slot.parts and not slot.per_episode]
    if len(free) != 1 or slot_with("rewards", table, roles) is None or free[0].column.dtype.kind == "b":
        raise UndecidedError("no name says which values are the actions")
    roles[free[0].label] = Role("actions", "the only values left", True)


def _check_flags(table: Table, roles: Roles, slots: list[Slot], given: Roles) -> None:
    """Many a `done` is a mask, and many a `mask` is no flag at all."""
    named = {label: role for label, role in roles.items() if role.name in ("terminals", DONES, MASKS)}
    now, after = states_of(table, roles)
    if not now or not _same_shapes(table, roles):
        return
    masks = [label for label, role in named.items() if role.name == MASKS and label not in given]
    if masks and len(named) > 1:
        # Beside a done flag, a mask may say which ends are real, or may be about something else.
        flag = judge_flag(table.slots[masks[0]], table, None)
        others = [judge_flag(table.slots[label], table, None) for label in named if label != masks[0]]
        if not (flag and flag.is_mask and any(other and np.isin(flag.marked, other.marked).all() for other in others)):
            del roles[masks[0]], named[masks[0]]
    if named and all(label in given or _is_rare_as_named(table, label, role) for label, role in named.items()):
        return
    unnamed = [slot for slot in slots if slot.label not in roles and slot.parts and levels_of(slot) == {0, 1}]
    if not named and not unnamed:
        return
    ends = stream_ends(table, now, after)
    for label, role in named.items():
        flag = judge_flag(table.slots[label], table, ends)
        if label in given or flag is None or flag.is_mask == (role.name == MASKS):
            continue
        if flag.marks_breaks or (flag.constant and ends is not None and len(ends) < table.rows / 2):
            roles[label] = Role(MASKS if flag.is_mask else DONES, flag.reason, True)
            sense = "0, not 1," if flag.is_mask else "1, not 0,"
            table.remarks.warn(
                f"in {label}, {sense} was taken to end an episode, despite its name: it is {flag.reason}"
            )
        elif ends is None and flag.plausible and table.pieces is Pieces.STREAMS:
            raise UndecidedError(f"{label} would end an episode in nearly every row, so it may be inverted")
    if not named and slot_with("timeouts", table, roles) is None:
        found = [flag for slot in unnamed if (flag := judge_flag(slot, table, ends)) and flag.marks_breaks]
        if found:
            table.remarks.warn(
                f"{found[0].slot.label} may mark terminals (it is {found[0].reason}), but was kept as it is; "
                f"if it does, pass --map {'mask' if found[0].is_mask else 'done'}={found[0].slot.label}"
            )


def _move_late_flags(table: Table, roles: Roles, given: Roles) -> None:
    """PPO's storage sets `done` in the first row of the next episode. The jump in the states shows it."""
    slot, (now, after) = slot_with(DONES, table, roles), states_of(table, roles)
    if (
        slot is None
        or slot.label in given
        or after is not None
        or table.pieces is Pieces.EPISODES
        or not (now and slot.parts)
    ):
        return
    flagged = rows_where(slot.column, lambda rows: rows != 0)
    if not jumps_come_before(sample(now), np.setdiff1d(flagged, table.bounds)):
        return
    moved = np.zeros(table.rows, bool)
    moved[np.setdiff1d(flagged, table.bounds) - 1] = True
    table.slots[slot.label] = Slot(slot.label, {"": moved})
    roles[slot.label] = Role(DONES, "set in the row after each jump in the states", True)
    table.remarks.warn(f"{slot.label} marks the first row of an episode, so each flag was moved back one row")


def _is_rare_as_named(table: Table, label: str, role: Role) -> bool:
    flag = judge_flag(table.slots[label], table, None)
    return flag is None or (flag.plausible and flag.is_mask == (role.name == MASKS))


def _same_shapes(table: Table, roles: Roles) -> bool:
    now, after = slot_with("observations", table, roles), slot_with("next_observations", table, roles)
    return now is not None and (after is None or now.shapes == after.shapes)
