"""A table's slots as the scores see them: those with a role from the user, the structure or a name, and the rest."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache

import numpy as np

from replaycli.sources import names
from replaycli.sources.arranging import range_of
from replaycli.sources.detection.evidence import sample_size
from replaycli.sources.detection.profiles import Profile
from replaycli.sources.detection.reading import Reading
from replaycli.sources.detection.states import States
from replaycli.sources.names import CONTINUES, MASKS, TERMINAL_ROLES, roles_of, stem
from replaycli.sources.tables.table import NOTHING, PACKED

# A row's usual slots are among its first.
MOST_FREE = 12
# These names say what a column is even when its values are at fault. Others, such as `t` and `mask`, are often meant
# otherwise, and count only if the values fit.
PLAIN_STEMS = ("reward", "rew", "done", "terminal", "terminated", "termination", "isterminal", "isdone", "notdone")


class Slots:
    """`given` are the user's roles, by label. Nothing is added to `complete` ones."""

    def __init__(self, reading: Reading, *, complete: bool) -> None:
        self.table = table = reading.arranged()
        self.given = given = {label: role for label, role in reading.layout.columns if role}
        usable = [slot for slot in (*table.slots.values(), *map(table.slot, given)) if slot and slot.parts]
        rows = sample_size(max((slot.width for slot in usable), default=1))
        packed = PACKED in reading.table.slots or any(":" in label for label in table.slots)
        self.profiles = {slot.label: Profile(slot, rows, packed=packed) for slot in usable}
        self.fixed = dict(given)
        if not complete:
            settled = {label: role for label, (role, _) in table.settled.items()}
            self.fixed = {label: role for label, role in settled.items() if role not in _taken(given)} | given
            self.fixed |= self._by_name() if table.named else {}
        self.label_of = {role: label for label, roles in self.fixed.items() for role in roles.split("+")}
        core = self.label_of.keys() & {"observations", "actions", "next_observations"}
        self.by_position = not (core or given) if table.named else not core >= {"observations", "actions"}
        self.order = [label for label in table.slots if (table.named or range_of(label)) and label not in table.settled]
        free = [self.profiles[label] for label in self.order if label in self.profiles and label not in self.fixed]
        self.free = [] if complete else free[:MOST_FREE] if self.by_position else free
        self.states = cache(self._states)

    def _states(self, now: Profile, after: Profile | None) -> States:
        return States(now, after, self.table)

    def options(self, role: str, *used: Profile | None) -> list[Profile]:
        """The slot that has a role already, or else those that could take it."""
        if role in self.label_of:
            return [slot] if (slot := self.profiles.get(self.label_of[role])) else []
        return [slot for slot in self.free if slot not in used and not slot.slot.per_episode]

    def place(self, slot: Profile) -> int:
        return self.order.index(slot.label)

    def _by_name(self) -> dict[str, str]:
        slots, found = self.table.slots, {}
        suggested = roles_of(label for label in slots if label not in self.fixed)
        for role, labels in suggested.items():
            fitting = [label for label in labels if self._fits(label, role)]
            if role == "next_observations" and "observations" in suggested:
                fitting.sort(key=lambda label: slots[label].shapes != slots[suggested["observations"][0]].shapes)
            if fitting and role not in _taken(self.fixed):
                found[role] = fitting[0]
            # Beside a mask that leaves out time limits, `not_done` marks every end.
            if role == MASKS and (others := [label for label in fitting[1:] if stem(label) == "notdone"]):
                found[CONTINUES] = others[0]
        *flags, mask = (self.profiles.get(found.get(role, "")) for role in TERMINAL_ROLES)
        # Beside a done flag, a mask may say which ends are real, or may be about something else.
        if mask and any(flags) and not any(flag and _leaves_out_time_limits(mask, flag) for flag in flags):
            del found[MASKS]
        return {label: role for role, label in found.items()}

    def _fits(self, label: str, role: str) -> bool:
        slot, profile, is_plain = self.table.slots[label], self.profiles.get(label), stem(label) in PLAIN_STEMS
        if role in ("observations", "next_observations", "actions"):
            return not slot.per_episode
        if profile is None:
            # A role for values that can't be used makes an error, which names the row.
            return slot.ragged or (is_plain and slot.unusable != NOTHING)
        if role == names.EPISODE_LABELS:
            return slot.is_scalar and "bool" not in profile.traits
        if role in names.FLAG_ROLES:
            has_holes = role == "timeouts" and slot.missing is not None
            return profile.share_set is not None or (slot.is_scalar and (is_plain or has_holes))
        return slot.is_scalar and not slot.per_episode and (label.lower() != "c" or profile.values.min() >= 0)


def _leaves_out_time_limits(mask: Profile, flag: Profile) -> bool:
    """Whether a mask falls at each of a flag's ends, but for those of the longest episodes."""
    falls, ends = mask.marks(inverted=True), np.flatnonzero(flag.marks())
    lengths = np.diff(ends, prepend=-1)
    early = (lengths < lengths.max(initial=0))[1:] & ~falls[ends[1:]]
    # A ring's seam cuts one short.
    return bool(flag.marks()[falls].all() and early.sum() <= 1)


def _taken(roles: Mapping[str, str]) -> set[str]:
    """A flag that was chosen is not outranked by one with a better name."""
    taken = {role for parts in roles.values() for role in parts.split("+")}
    return taken | {"terminals", MASKS} if taken & set(TERMINAL_ROLES) else taken
