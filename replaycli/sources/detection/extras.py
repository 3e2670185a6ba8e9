"""What each slot counts for if it is left without a role. A table may have thousands, and as many choices of roles."""

from collections.abc import Collection, Iterable

import numpy as np

from replaycli.schema import Array
from replaycli.sources.agents import share_members
from replaycli.sources.detection import priors
from replaycli.sources.detection.profiles import Flag, Profile, States
from replaycli.sources.detection.slots import Slots
from replaycli.sources.names import DONES
from replaycli.sources.tables.table import NOTHING


class Extras:
    """The slots without a fixed role, as measured once for all choices of one action. Arrays follow `slots.order`."""

    def __init__(self, slots: Slots, action: Profile, has_agents: bool) -> None:
        self._places, self._profiles = slots.places, dict[Profile, int]()
        self.costs, self.unusable = np.zeros(len(slots.order)), np.zeros(len(slots.order), bool)
        for label, place in slots.places.items():
            if label in slots.fixed or label == action.label:
                continue
            if (slot := slots.profiles.get(label)) is None:
                self.unusable[place] = slots.table.slots[label].unusable != NOTHING
                continue
            if has_agents and share_members(slot.slot, action.slot):
                # A flag for each agent is no likelier to be left over than one for all.
                slot = flag if (flag := slot.whole(DONES)) and flag.share_set is not None else slot
            self._profiles[slot], self.costs[place] = place, priors.trait_score("extra", slot.traits)
        self._usable = self._marks(self._profiles)
        self._groups = self._marks(one for one in self._profiles if "group" in one.traits)
        self._plain = self._marks(one for one in self._profiles if _is_plain_extra(one, action, slots))
        self._steady, self._copies = dict[States, Array](), dict[Profile, Array]()

    def left_by(self, roles: Collection[str]) -> Array:
        """Which usable slots are not among these labels."""
        left = self._usable.copy()
        left[[self._places[label] for label in roles if label in self._places]] = False
        return left

    def explained(self, states: States, flag: Flag | None, paired: Collection[Profile], first: int) -> Array:
        """Which slots are plainly no action or reward. Groups and the `paired` count only after the place `first`."""
        if states not in self._steady:
            self._steady[states] = self._marks(filter(states.is_steady, self._profiles if states.chained else ()))
        found: Array = self._groups | self._marks(one for one in paired if one in self._profiles)
        found[: first + 1] = False
        found |= self._plain | self._steady[states]
        return found | self._copies_of(flag.slot) if flag else found

    def _copies_of(self, flag: Profile) -> Array:
        if flag not in self._copies:
            copies = (one for one in self._profiles if one.constant is None and one.content_key == flag.content_key)
            self._copies[flag] = self._marks(copies)
        return self._copies[flag]

    def _marks(self, chosen: Iterable[Profile]) -> Array:
        marks = np.zeros(len(self._places), bool)
        marks[[self._profiles[one] for one in chosen]] = True
        return marks


def _is_plain_extra(slot: Profile, action: Profile, slots: Slots) -> bool:
    is_label = bool(slot.traits & {"counter", "steady"})
    return is_label or slots.is_next_action(slot, action) or slots.is_propensity(slot, action)
