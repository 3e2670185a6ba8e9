"""What is known so far about a row whose slots have no names."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from replaycli.schema import Array
from replaycli.sources.evidence import Parts, sample
from replaycli.sources.roles.flags import Flag
from replaycli.sources.roles.role import Role, Roles, UndecidedError
from replaycli.sources.tables.table import Slot, called

# State, action, reward, next state and flag.
USUAL_SLOTS = 5


@dataclass
class UnnamedRow:
    labels: list[str]
    now: Slot
    after: Slot | None
    roles: Roles
    ends: Array | None = None
    """The rows where the states break off, if they chain at all."""
    rest: list[Slot] = field(default_factory=list)
    """The slots that could be the action, the reward or the flag, in their order."""
    flags: dict[str, Flag] = field(default_factory=dict)
    """Those of them that hold only 0 and 1."""
    flag: Flag | None = None

    @property
    def next_parts(self) -> Parts | None:
        return self.after.parts if self.after else self.now.after

    @property
    def last_state(self) -> int:
        return self.place(self.after or self.now)

    @property
    def free(self) -> list[Slot]:
        return [slot for slot in self.rest if slot.label not in self.roles]

    def place(self, slot: Slot) -> int:
        return self.labels.index(slot.label)

    def assign(self, slot: Slot, name: str, reason: str, *, guessed: bool = False) -> None:
        self.roles[slot.label] = Role(name, reason, guessed)

    def holds_within_episodes(self, slot: Slot) -> bool:
        """Whether a slot changes only between episodes, as a goal or a task's number does."""
        if self.ends is None:
            return False
        values = sample(slot.parts)
        changes = np.flatnonzero((values[1:] != values[:-1]).any(axis=1))
        return bool(np.isin(changes, self.ends).all()) and len(values) > 2 * len(changes)


def either(one: Slot, other: Slot, what: str) -> UndecidedError:
    return UndecidedError(f"{called(one.label)} or {called(other.label)} could be {what}")
