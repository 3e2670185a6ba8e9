"""Gives each slot of a table its role, and refuses a table whose roles can't be right."""

from __future__ import annotations

from replaycli.errors import InputError, LayoutError
from replaycli.sources.names import FLAG_ROLES
from replaycli.sources.roles.by_map import UserMap
from replaycli.sources.roles.by_name import roles_by_name
from replaycli.sources.roles.choices import refusal
from replaycli.sources.roles.flags import levels_of
from replaycli.sources.roles.positions import roles_by_position
from replaycli.sources.roles.role import CONSTRAINT, DROPPED, Role, Roles, UndecidedError, slot_with
from replaycli.sources.tables.packed import is_packed, pack, ranges_by_evidence, unpack
from replaycli.sources.tables.table import Table, called

# A longer row of single numbers has its vectors spread out.
MOST_SINGLE_NUMBERS = 7
ONE_NUMBER = ("rewards", "costs", "priorities", CONSTRAINT)


def decide_roles(table: Table, user_map: UserMap, *, believe_names: bool = False) -> Roles:
    """What the user says wins over the structure, then names, then evidence."""
    given = user_map.roles(table) if user_map.names else {}
    taken = {role.name for role in given.values()}
    roles = {label: Role(*found) for label, found in table.settled.items() if found[0] not in taken} | given
    if not table.named:
        _refuse_ragged(table, [label for label in table.slots if label not in roles or roles[label].name != DROPPED])
    try:
        if table.named and not table.numbered:
            free = [slot for slot in table.slots.values() if slot.label not in roles]
            roles = roles_by_name(table, free, roles, believe_names=believe_names)
        elif not table.named and not given:
            if len(table.slots) > MOST_SINGLE_NUMBERS:
                pack(table)
            if is_packed(table):
                _unpack_by_evidence(table)
            roles |= roles_by_position(table, [slot for slot in table.slots.values() if slot.label[0].isdigit()])
        for needed in ("observations", "actions"):
            if slot_with(needed, table, roles) is None:
                raise UndecidedError(f"--map does not say which slot holds the {needed}")
    except UndecidedError as doubt:
        raise LayoutError(refusal(table, str(doubt))) from None
    _check(table, roles)
    return roles


def _unpack_by_evidence(table: Table) -> None:
    ranges = ranges_by_evidence(table)
    if ranges is None:
        raise UndecidedError("its columns have no names, and do not show where one field ends and the next begins")
    unpack(table, ranges)


def _refuse_ragged(table: Table, labels: list[str]) -> None:
    for label in labels:
        if table.slots[label].ragged:
            raise InputError(f"{called(label)} is ragged: {table.slots[label].unusable}")


def _check(table: Table, roles: Roles) -> None:
    used = {label: role.name for label, role in roles.items() if role.name != DROPPED}
    _refuse_ragged(table, list(used))
    for label, name in used.items():
        slot, what = table.slots[label], f"{called(label)} can't be the {name}"
        if not slot.parts:
            raise InputError(f"{what}: {slot.unusable}")
        if name in ONE_NUMBER and not slot.is_scalar:
            raise LayoutError(f"{what}: it is {slot.describe()}, not one number a row; --map can give it another name")
        holes_matter = name in ("observations", "actions", *ONE_NUMBER, *FLAG_ROLES) and not slot.after
        if slot.missing is not None and holes_matter and (name != "timeouts" or not table.named):
            raise InputError(f"{what}: row {int(slot.missing.argmax())} holds None")
        if name in FLAG_ROLES and slot.missing is None and levels_of(slot) is None:
            raise LayoutError(f"{what}: it holds other values than 0 and 1")
        if slot.after and name in ("actions", *ONE_NUMBER, *FLAG_ROLES):
            raise LayoutError(
                f"{what}: there is one more of them than steps, and nothing shows whether the first or the last is "
                f"spare; to keep them all under another name, pass --map stored_{name}={label}"
            )
    now, after = slot_with("observations", table, roles), slot_with("next_observations", table, roles)
    if now and after and now.shapes != after.shapes:
        raise LayoutError(
            f"{called(after.label)} can't be the next observations: it is {after.describe()}, where the "
            f"observations are {now.describe()}; --map can give it another name"
        )
