"""Tries each way to give a table's slots their roles that the types allow, and scores it as a whole."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from itertools import permutations, product

import numpy as np

from replaycli.sources.columns import same_rows
from replaycli.sources.detection import habits
from replaycli.sources.detection.evidence import on_one_scale
from replaycli.sources.detection.profiles import Profile, traits_if
from replaycli.sources.detection.slots import Slots
from replaycli.sources.detection.states import Flag, States
from replaycli.sources.names import DONES, END_ROLES, EPISODE_ENDS, MASKS, TERMINAL_ROLES
from replaycli.sources.tables.table import NOTHING

LETTERS = {"observations": "s", "actions": "a", "rewards": "r", "next_observations": "n"}
LETTERS |= {"terminals": "d", DONES: "d", MASKS: "m"}
MOST_STATES = 6


class Choice:
    """One slot for each role. `second` is a second flag, for time limits."""

    def __init__(
        self,
        slots: Slots,
        states: States,
        action: Profile,
        reward: Profile | None,
        flag: Flag | None,
        second: Flag | None,
    ) -> None:
        self.slots, self.states, self.action, self.reward, self.flag = slots, states, action, reward, flag
        chosen = {"observations": states.now, "next_observations": states.after, "actions": action, "rewards": reward}
        self.roles = {slot.label: role for role, slot in chosen.items() if slot} | slots.fixed
        self.roles |= {flag.slot.label: flag.role} if flag else {}
        self._flags = [one for one in (flag, second) if one]
        self._action_traits = action.traits | traits_if(
            steady=states.is_steady(action), unrewarded="real" in action.traits and not reward
        )
        self.habit, self.evidence = 0.0, self._evidence()
        if flag and second:
            self._add_second_flag(flag, second)
        if slots.by_position:
            self._add_habits()

    @property
    def score(self) -> float:
        return self.habit + self.evidence

    @property
    def supported(self) -> bool:
        """Whether anything shows that these are states and actions at all."""
        slots = self.slots
        if slots.by_position:
            states, episodic = self.states, slots.table.episodic
            # Single numbers with no successor and no flag could be any log. Episodes of vectors are none.
            is_log = states.now.slot.is_scalar and not (states.has_next or self.flag or episodic)
            is_shown = states.shown or (episodic and self.reward and not (states.has_next or states.now.slot.is_scalar))
            is_unsure = self._is_outranked(self.reward) if self.reward else self.action.packed
            return bool(is_shown and not (is_log or is_unsure or habits.is_odd("actions", self._action_traits)))
        is_last = self.reward and not slots.options("actions", self.states.now, self.states.after, self.action)
        has_action = "actions" in slots.label_of or (slots.table.named and is_last and "bool" not in self.action.traits)
        return bool(has_action and ("observations" in slots.label_of or (slots.table.named and self.states.chained)))

    @cached_property
    def outcome(self) -> frozenset[tuple[str, object]]:
        """What two choices share if they give the same rows."""
        slots = {role: self.slots.profiles.get(label) for label, role in self.roles.items() if role in LETTERS}
        return frozenset((role, slot.content) for role, slot in slots.items() if slot)

    def _evidence(self) -> float:
        slots, states, reward, flag = self.slots, self.states, self.reward, self.flag
        marks = [np.zeros(len(states.breaks), bool) if states.after is None else ~states.after.present]
        named = [slots.options(role) for role in slots.label_of if role in END_ROLES and role not in TERMINAL_ROLES]
        marks += [slot.marks() for found in named for slot in found if slot.slot.is_scalar]
        marked = np.any([*marks, *(one.marked for one in self._flags)], axis=0)
        evidence = states.evidence + states.action_evidence(self.action)
        evidence += habits.trait_score("actions", self._action_traits)
        evidence += habits.NAME * sum(self.roles[label] == role in LETTERS for label, role in slots.fixed.items())
        evidence += habits.ON_BREAKS * min(sum(one.on_breaks for one in self._flags), 1)
        # Breaks that are no time limits are ends, which a flag should have marked.
        evidence += habits.UNUSUAL * (states.early_breaks & ~marked).sum() / max(states.early_breaks.sum(), 1)
        if flag:
            traits = flag.traits - traits_if(number=flag.slot.label in slots.fixed)
            evidence += habits.trait_score(MASKS if flag.role == MASKS else DONES, traits)
        if reward and reward.label not in slots.fixed:
            traits = traits_if(
                boxed=reward.slot.boxed and self.action.slot.is_scalar and not self.action.slot.boxed,
                outranks=self._is_outranked(reward),
                steady=states.is_steady(reward),
                like_mask=flag and "mostly" in reward.traits and (reward.marks(inverted=True) == flag.marked).all(),
                like_action=reward.packed and on_one_scale(self.action.values[:, -1], reward.values[:, 0]),
                # A reward for staying alive, where nobody dies, could as well be a mask that never falls.
                idle="ones" in reward.traits and not (marked.any() or states.early_breaks.any()),
            )
            evidence += habits.trait_score("rewards", reward.traits | traits)
        return float(evidence)

    def _is_outranked(self, reward: Profile) -> bool:
        """Whether only their order keeps the reward from being the action, and the action from being the reward."""
        action, moves = self.action, self.states.influence
        is_whole = action.slot.column.dtype.kind in "biu" and action.constant is None
        if action.slot.boxed or action.slot.width > 1 or is_whole or "discrete" in action.traits:
            return False
        if "discrete" in reward.traits:
            return moves(action) < habits.RARE or moves(reward) > 1 - habits.MOST
        return moves(reward) > habits.RARE and moves(action) < 1 - habits.MOST

    def _add_second_flag(self, first: Flag, second: Flag) -> None:
        """It marks the time limits, or else every end."""
        states, own = self.states, second.marked & ~first.marked
        covers = bool(first.marked.any() and own.any() and second.marked[first.marked].all())
        cut_short = states.cut_short(states.breaks | first.marked | second.marked)
        short, are_limits = cut_short[own if own.any() else second.marked], ~cut_short[first.marked]
        traits = traits_if(
            unused=states.chained and len(are_limits) > 1 and are_limits.all() and not second.marked.any(),
            irregular=(irregular := len(short) and (short.mean() > habits.RARE if states.chained else not own.any())),
            # Ends that are terminals, and no time limits, are not timeouts as well.
            repeats=irregular and not own.any(),
            early=self.slots.place(second.slot) < self.slots.place(first.slot) and not covers,
        )
        self.roles[second.slot.label] = EPISODE_ENDS if covers else "timeouts"
        self.habit += habits.SECOND_FLAG
        ends_more = bool(
            first.marked.any() and (own & states.judged).any() and states.breaks[own & states.judged].all()
        )
        traits |= second.traits - traits_if(common=covers, number=ends_more)
        self.evidence += habits.trait_score("timeouts", traits) - habits.UNUSUAL * (ends_more and states.chained)

    def _add_habits(self) -> None:
        """How common this order of slots is, with the slots that have no role."""
        slots, roles = self.slots, self.roles
        places = [place for place, label in enumerate(slots.order) if roles.get(label) in LETTERS]
        self.habit += habits.order_score("".join(LETTERS[roles[slots.order[place]]] for place in places))
        numbers = [one for one in slots.free if one.is_number and "bool" not in one.traits]
        if "rewards" not in roles.values() and set(numbers) - {self.states.now, self.states.after, self.action}:
            self.habit += habits.NO_REWARD
        paired = {slot for pair in self.further_pairs for slot in (pair.now, pair.after)}
        is_first = len(self._flags) < 2
        for place, label in enumerate(slots.order):
            if label in roles or (slot := slots.profiles.get(label)) is None:
                # An action that is text would leave the reward to be taken for it.
                is_text = label not in roles and slots.table.slots[label].unusable != NOTHING
                self.habit += habits.EXTRA_AMONG if is_text and place < places[-1] else 0
                continue
            explained = self._is_explained(slot) or (place > places[0] and (slot in paired or "group" in slot.traits))
            self.evidence += 0 if explained else habits.trait_score("extra", slot.traits)
            if explained or place > places[-1]:
                self.habit, is_first = self.habit + (habits.EXTRA_AFTER if is_first else habits.EXTRA_FURTHER), False
            else:
                self.habit += habits.EXTRA_AMONG if place > places[0] else habits.EXTRA_BEFORE

    def _is_explained(self, slot: Profile) -> bool:
        """Whether an extra is plainly no action or reward, wherever it stands."""
        repeats_flag = self.flag and slot.constant is None and slot.content == self.flag.slot.content
        is_label = slot.traits & {"counter", "steady"} or self.states.is_steady(slot)
        return bool(repeats_flag or is_label or self.is_next_action(slot))

    @cached_property
    def further_pairs(self) -> list[States]:
        """Vectors with no role that chain as the states do, such as a latent state."""
        vectors = [one for one in self.slots.free if one.label not in self.roles and not one.slot.is_scalar]
        twins = [(one, other) for one, other in permutations(vectors, 2) if one.slot.shapes == other.slot.shapes]
        return [pair for twin in twins if (pair := self.slots.states(*twin)).chained and pair.lag == 1]

    def is_next_action(self, slot: Profile) -> bool:
        action = self.action
        if (action.slot.shapes, action.values.dtype) != (slot.slot.shapes, slot.values.dtype):
            return False
        return self.slots.states(action, slot).chained or bool(same_rows(slot.values[:-1], action.values[1:]).all())


def choices_for(slots: Slots, *, believe_names: bool) -> list[Choice]:
    """All that the types allow, best first."""
    found = []
    for states in _states(slots):
        for action in slots.options("actions", states.now, states.after):
            used = (states.now, states.after, action)
            rewards: list[Profile | None] = [one for one in slots.options("rewards", *used) if one.slot.is_scalar]
            if "rewards" not in slots.label_of:
                rewards = [*(one for one in rewards if one and one.is_number), None] if slots.by_position else []
            for reward in rewards or [None]:
                flags = _flags(slots, states, (*used, reward), believe_names)
                found += [Choice(slots, states, action, reward, *pair) for pair in flags]
    return sorted(found, key=lambda choice: -choice.score)


def _states(slots: Slots) -> list[States]:
    """The best few, and those that start the row, as most do."""
    found = []
    for now in slots.options("observations"):
        twins = [one for one in slots.options("next_observations", now) if one.slot.shapes == now.slot.shapes]
        if "next_observations" in slots.label_of:
            found.append(slots.states(now, twins[0] if twins else None))
            continue
        pairs = [slots.states(now, after) for after in twins if slots.by_position or slots.table.named]
        # Among named columns, only a chain makes next states of those that are not called so.
        found += [pair for pair in pairs if slots.by_position or (pair.chained and not now.slot.after)]
        found.append(slots.states(now, None))
    found.sort(key=lambda states: -states.evidence)
    kept = [states for rank, states in enumerate(found) if rank < MOST_STATES or states.now in slots.free[:1]]
    return [states for states in kept if states.evidence > found[0].evidence - habits.CHAIN]


def _flags(
    slots: Slots, states: States, used: tuple[Profile | None, ...], believe_names: bool
) -> Iterator[tuple[Flag | None, Flag | None]]:
    if named := [role for role in TERMINAL_ROLES if role in slots.label_of]:
        slot = next((one for one in slots.options(named[0]) if one.slot.is_scalar), None)
        yield states.flag(slot, named[0]) if slot else None, None
        # Many a `done` is a mask, and many a `mask` a done.
        if slot and not (believe_names or slot.label in slots.given or len(named) > 1):
            opposite = states.flag(slot, DONES if named[0] == MASKS else MASKS)
            # Only next states can show, against a flag's name, that most rows are ends.
            if states.has_next or opposite.marked.mean() <= 0.5:
                yield opposite, None
        return
    yield None, None
    binary = [slot for slot in slots.free if slots.by_position and slot not in used and slot.share_set is not None]
    for slot, role in product(binary, (DONES, MASKS)):
        # Only a mask may hold a discount.
        if role == MASKS or (slot.values[slot.marks()] == 1).all():
            yield (flag := states.flag(slot, role)), None
            neighbours = [other for other in binary if 0 < abs(slots.place(other) - slots.place(slot)) <= 2]
            yield from ((flag, states.flag(other, "timeouts")) for other in neighbours)
