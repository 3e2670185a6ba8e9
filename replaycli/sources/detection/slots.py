"""A reading's slots with their profiles, and the roles that the user, the structure or their names have fixed."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache, cached_property, partial
from itertools import permutations

import numpy as np

from replaycli.episodes.succession import same_states
from replaycli.sources import names
from replaycli.sources.agents import share_members, shows_agents
from replaycli.sources.arrangement import range_of
from replaycli.sources.detection import priors
from replaycli.sources.detection.evidence import may_chain, sample_size
from replaycli.sources.detection.profiles import Profile, States
from replaycli.sources.detection.readings import Reading
from replaycli.sources.names import DONES, END_ROLES, MASKS, TERMINAL_ROLES, roles_of, stem
from replaycli.sources.tables.table import NOTHING, PACKED, Slot
from replaycli.sources.wholes import PARTED_ROLES

# A row's usual slots are among its first.
MOST_FREE_SLOTS = 12
# These names say what a column is even when its values are at fault. Others, such as `t` and `mask`, are often meant
# otherwise, and count only if the values fit.
PLAIN_STEMS = ("reward", "rew", "done", "terminal", "terminated", "termination", "isterminal", "isdone", "notdone")


class Slots:
    """The profiles of a reading's slots, and which of them have a role already.

    `given` maps labels to the user's roles, and `fixed` adds those from the file's structure and from names. The other
    slots are `free` to take a role, unless the given ones are `complete`.
    """

    def __init__(self, reading: Reading, *, complete: bool) -> None:
        self.table = table = reading.arranged()
        self.bandit, self._takes_parts = reading.layout.bandit, reading.takes_parts
        self.given = given = {label: role for label, role in reading.layout.columns if role}
        usable = [slot for slot in (*table.slots.values(), *map(table.slot, given)) if slot and slot.parts]
        rows = sample_size(max((slot.width for slot in usable), default=1))
        packed = PACKED in reading.table.slots or any(":" in label for label in table.slots)
        self.profiles = {slot.label: Profile(slot, rows, packed=packed) for slot in usable}
        self.fixed = dict(given)
        if not complete:
            known = {label: role for label, (role, _) in table.known_roles.items()}
            self.fixed = {label: role for label, role in known.items() if role not in _taken_roles(given)} | given
            self.fixed |= self._by_name() if table.named else {}
        if self.bandit:
            self.fixed = {label: role for label, role in self.fixed.items() if role not in END_ROLES}
        self.label_of = {role: label for label, roles in self.fixed.items() for role in roles.split("+")}
        core = self.label_of.keys() & {"observations", "actions", "next_observations"}
        self.by_position = not (core or given) if table.named else not core >= {"observations", "actions"}
        self.order = [
            label for label in table.slots if (table.named or range_of(label)) and label not in table.known_roles
        ]
        self.places = {label: place for place, label in enumerate(self.order)}
        free = [self.profiles[label] for label in self.order if label in self.profiles and label not in self.fixed]
        # Beside named columns, text is most often a note or an id.
        free = free if self.by_position else [one for one in free if not one.slot.is_text]
        free = [one for one in free if not (table.headed and _only_orders(one.slot))]
        self.free = [] if complete else free[:MOST_FREE_SLOTS] if self.by_position else free
        self._wholes: dict[tuple[Profile, str], Profile | None] = {}
        self.states = cache(partial(States, table=table))

    @cached_property
    def are_brief(self) -> bool:
        """Whether the episodes all have the same few steps and one flag, as if they were the agents of one step."""
        lengths = np.diff(self.table.bounds)
        flags = (one for one in self.profiles.values() if one.slot.per_episode and one.share_set is not None)
        return bool(len(lengths) > 1 and lengths.min() == lengths.max() <= priors.MANY_PARTS and any(flags))

    def slots_for(self, role: str, *used: Profile | None) -> list[Profile]:
        """The slot that has `role` already, or else the free ones that are not `used`."""
        if role in self.label_of:
            return [slot] if (slot := self.profiles.get(self.label_of[role])) else []
        return [slot for slot in self.free if slot not in used and not slot.slot.per_episode]

    def wholes_for(self, role: str, *used: Profile | None, any_free: bool = False) -> list[Profile]:
        """`slots_for` a role that is one number a row, each as the whole of its parts if it has several."""
        taken = [slot.in_parts or slot for slot in used if slot]
        slots = [slot for slot in self.free if slot not in taken] if any_free else self.slots_for(role, *taken)
        return [whole for slot in slots if (whole := self._whole(slot, role))]

    def _whole(self, slot: Profile, role: str) -> Profile | None:
        if (slot, role) not in self._wholes:
            fits = (slot.label in self.fixed or _is_flat(slot.slot)) and (slot.slot.is_scalar or self._takes_parts)
            self._wholes[slot, role] = slot.whole(role) if fits else None
        return self._wholes[slot, role]

    def place(self, slot: Profile) -> int:
        return self.places[slot.label]

    def is_propensity(self, slot: Profile, action: Profile) -> bool:
        """Whether a bandit's slot holds its action's chance. Inverse chances average the number of actions."""
        if not self.bandit or "chance" not in slot.traits:
            return False
        rivals = [one for one in self.free if one is not slot and "chance" in one.traits]
        actions = len(np.unique(action.values, axis=0))
        return not rivals or abs(np.log((1 / slot.values.astype(np.float64)).mean() / actions)) < priors.RARE

    def is_next_action(self, slot: Profile, action: Profile) -> bool:
        """Whether a slot holds the following row's action, as SARSA's rows do."""
        if (action.slot.shapes, action.values.dtype) != (slot.slot.shapes, slot.values.dtype):
            return False
        if same_states(slot.values[:-1], action.values[1:]).all():
            return True
        return may_chain(action.values, slot.values) and States(action, slot, self.table).chained

    def _by_name(self) -> dict[str, str]:
        """The roles that names suggest and the values allow, by label."""
        slots, found = self.table.slots, {}
        passed_over = self.table.left_over.union(self.fixed)
        suggested = roles_of(label for label in slots if label not in passed_over)
        if stem(suggested.get("observations", [""])[0]) in names.CONTEXT_STEMS and self._has_other_states(suggested):
            del suggested["observations"]
        for role, labels in suggested.items():
            fitting = [label for label in labels if self._fits(label, role, suggested)]
            # A sum that the source has made itself wins over its parts.
            fitting.sort(key=lambda label: role in PARTED_ROLES and not slots[label].is_scalar)
            if role == "next_observations" and "observations" in suggested:
                fitting.sort(key=lambda label: slots[label].shapes != slots[suggested["observations"][0]].shapes)
            if fitting and role not in _taken_roles(self.fixed):
                found[role] = fitting[0]
            # Beside a mask that leaves out time limits, `not_done` marks every end.
            if role == MASKS and (others := [label for label in fitting[1:] if stem(label) == "notdone"]):
                found[names.CONTINUES] = others[0]
        *flags, mask = ((one := self.profiles.get(found.get(role, ""))) and one.whole(role) for role in TERMINAL_ROLES)
        # Beside a done flag, a mask may say which ends are real, or may be about something else.
        if mask and any(flags) and not any(flag and _leaves_out_time_limits(mask, flag) for flag in flags):
            del found[MASKS]
        return {label: role for role, label in found.items()}

    def _has_other_states(self, suggested: Mapping[str, list[str]]) -> bool:
        """Whether a flag or a chain shows that these are no bandit's rows, so that a `context` is something else."""
        own = suggested["observations"][0]
        others = [one for label, one in self.profiles.items() if label != own][:MOST_FREE_SLOTS]
        pairs = (pair for pair in permutations(others, 2) if pair[0].slot.shapes == pair[1].slot.shapes)
        flags = (self.profiles.get(suggested[role][0]) for role in suggested.keys() & END_ROLES)
        has_ends = any(flag and flag.constant != 1 for flag in flags) and "next_" + own not in self.profiles
        return not self.bandit and (has_ends or any(States(*pair, self.table).chained for pair in pairs))

    def _fits(self, label: str, role: str, suggested: Mapping[str, list[str]]) -> bool:
        slot, profile, is_plain = self.table.slots[label], self.profiles.get(label), stem(label) in PLAIN_STEMS
        if role in ("observations", "next_observations", "actions"):
            return not slot.per_episode
        if profile is None:
            # A role for values that can't be used makes an error, which names the row.
            return slot.ragged or (is_plain and slot.unusable != NOTHING)
        if role == names.EPISODE_LABELS:
            return slot.is_scalar and "bool" not in profile.traits
        if slot.is_text:
            return is_plain or (slot.doubt is not None and len(label) > 1)
        if slot.is_padded:
            # A list of `violations` may hold their ids.
            return is_plain or stem(label) == "cost"
        if self._takes_parts and not slot.is_scalar and (whole := profile.whole(role)):
            if role not in END_ROLES:
                return not slot.per_episode and label.lower() != "c"
            others = (self.profiles.get(suggested.get(one, [""])[0]) for one in ("observations", "actions", "rewards"))
            states, action, reward = others
            # A `mask` for each entity or action is commoner than one for each agent.
            action = action if is_plain or role == "timeouts" or "" not in slot.parts else None
            return whole.share_set is not None and is_each_agents(profile, states, action, reward)
        if role in names.FLAG_ROLES:
            has_holes = role == "timeouts" and slot.missing is not None
            return profile.share_set is not None or (slot.is_scalar and (is_plain or has_holes))
        return slot.is_scalar and not slot.per_episode and (label.lower() != "c" or profile.values.min() >= 0)


def _is_flat(slot: Slot) -> bool:
    """Whether a slot could be parts without a name that says so. Dicts of dicts are each agent's infos."""
    return not slot.is_padded and all(suffix.count("/") < 2 for suffix in slot.parts)


def _only_orders(slot: Slot) -> bool:
    """Whether a log's column is a time, a counter or an index, and so no state or action."""
    is_counter = slot.is_number and len(slot.label) > 1 and stem(slot.label) in names.ORDER_STEMS
    return slot.is_time or is_counter or names.UNNAMED.fullmatch(slot.label) is not None


def _leaves_out_time_limits(mask: Profile, flag: Profile) -> bool:
    """Whether a mask falls at each of a flag's ends, but for those of the longest episodes."""
    falls, ends = mask.as_flag(inverted=True), np.flatnonzero(flag.as_flag())
    lengths = np.diff(ends, prepend=-1)
    early = (lengths < lengths.max(initial=0))[1:] & ~falls[ends[1:]]
    # A ring's seam cuts one short.
    return bool(flag.as_flag()[falls].all() and early.sum() <= 1)


def _taken_roles(roles: Mapping[str, str]) -> set[str]:
    """The roles that no other slot may take. A flag that was chosen is not outranked by one with a better name."""
    taken = {role for parts in roles.values() for role in parts.split("+")}
    return taken | {"terminals", MASKS} if taken & set(TERMINAL_ROLES) else taken


def is_each_agents(flag: Profile, states: Profile | None, action: Profile | None, reward: Profile | None) -> bool:
    """Whether several flags a row go with as many rewards, or states and actions."""
    reward = reward and (reward.in_parts or reward)
    slots = {"observations": states, "actions": action, DONES: flag}
    has_rewards = reward is not None and share_members(flag.slot, reward.slot)
    return has_rewards or shows_agents({role: one.slot for role, one in slots.items() if one})
