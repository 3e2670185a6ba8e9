"""The role of a slot, with the reason for it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

from replaycli.sources.evidence import Parts
from replaycli.sources.tables.table import Slot, Table

DROPPED = "-"
CONSTRAINT = "rewards+costs"


@dataclass(frozen=True)
class Role:
    """A field's name, one of the flag roles in `names`, `CONSTRAINT`, or `DROPPED`."""

    name: str
    reason: str
    guessed: bool = False


Roles: TypeAlias = dict[str, Role]
"""By slot label. Slots without a role are kept under their own names."""


class UndecidedError(Exception):
    """The evidence does not settle the roles. The message says what is open."""


def slot_with(role: str, table: Table, roles: Roles) -> Slot | None:
    names = (role, CONSTRAINT) if role in ("rewards", "costs") else (role,)
    return next((table.slots[label] for label, found in roles.items() if found.name in names), None)


def states_of(table: Table, roles: Roles) -> tuple[Parts, Parts | None]:
    """The observations, and the next observations if the source stores them."""
    now, after = slot_with("observations", table, roles), slot_with("next_observations", table, roles)
    assert now is not None
    return now.parts, after.parts if after else now.after
