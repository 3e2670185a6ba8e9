"""Scores each way to assign roles to a table's slots as a whole, so that an early mistake can't decide the rest."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cache, cached_property, partial
from itertools import permutations

import numpy as np

from replaycli.schema import Array
from replaycli.sources import names
from replaycli.sources.agents import shows_agents
from replaycli.sources.detection import priors
from replaycli.sources.detection.evidence import may_chain, same_scale
from replaycli.sources.detection.extras import Extras
from replaycli.sources.detection.profiles import Flag, Profile, States, traits_if
from replaycli.sources.detection.slots import Slots, is_each_agents
from replaycli.sources.flag_values import is_raised
from replaycli.sources.names import DONES, END_ROLES, MASKS, TERMINAL_ROLES

LETTERS = {"observations": "s", "actions": "a", "rewards": "r", "next_observations": "n"}
LETTERS |= {"terminals": "d", DONES: "d", MASKS: "m"}
MOST_STATES = 6
JOINT_TRAITS = frozenset(("matrix", "group", "whole_vector"))
# A click is a flag, and a rating one of a few choices.
BANDIT_TRAITS = frozenset(("bool", "mostly", "choices"))

FlagPair = tuple[Flag | None, Flag | None]
"""The flag that ends episodes, and a second one for time limits."""
ExtrasFor = Callable[[Profile, bool], Extras]


def ranked_choices(slots: Slots, *, believe_names: bool) -> list[Choice]:
    """Every assignment that the types allow, best first. With `believe_names`, no flag is inverted against its name."""
    found, extras = [], cache(partial(Extras, slots))
    for states in _state_pairs(slots):
        for action in slots.slots_for("actions", states.now, states.after):
            used = (states.now, states.after, action)
            rewards: list[Profile | None] = []
            if "rewards" in slots.label_of:
                rewards += slots.wholes_for("rewards")
            elif slots.by_position:
                rewards += [*(one for one in slots.wholes_for("rewards", *used) if one.is_number), None]
            for reward in rewards or [None]:
                flags = _flag_pairs(slots, states, action, reward, believe_names)
                choices = (Choice(slots, states, action, reward, pair, extras) for pair in flags)
                found += [choice for choice in choices if choice.has_parts_in_place]
    return sorted(found, key=lambda choice: -choice.score)


def _state_pairs(slots: Slots) -> list[States]:
    """The best few hypotheses about the states, and those that start the row, as most do."""
    found = []
    for now in slots.slots_for("observations"):
        alike = [one for one in slots.slots_for("next_observations", now) if one.slot.shapes == now.slot.shapes]
        if "next_observations" in slots.label_of:
            found.append(slots.states(now, alike[0] if alike else None))
            continue
        if slots.by_position and not slots.bandit:
            found += [slots.states(now, after) for after in alike]
        elif (slots.by_position or slots.table.named) and not now.slot.after:
            # Among named columns, only a chain makes next states of those that are not called so.
            pairs = (slots.states(now, after) for after in alike if may_chain(now.values, after.values))
            found += [pair for pair in pairs if pair.chained]
        found.append(slots.states(now, None))
    if slots.bandit:
        # Nothing links one context to the next, but it is a vector if any slot is.
        return [states for states in found if not states.now.slot.is_scalar] or found
    found.sort(key=lambda states: -states.evidence)
    kept = [states for rank, states in enumerate(found) if rank < MOST_STATES or states.now in slots.free[:1]]
    return [states for states in kept if states.evidence > found[0].evidence - priors.CHAIN]


def _flag_pairs(
    slots: Slots, states: States, action: Profile, reward: Profile | None, believe_names: bool
) -> Iterator[FlagPair]:
    """Each way to take no flag, one or two from the slots that are left."""
    if named := [role for role in TERMINAL_ROLES if role in slots.label_of]:
        slot = next(iter(slots.wholes_for(named[0])), None)
        yield states.flag(slot, named[0]) if slot else None, None
        # Many a `done` is a mask, and many a `mask` a done.
        if slot and not (believe_names or slot.label in slots.given or len(named) > 1):
            role = DONES if named[0] == MASKS else MASKS
            opposite = states.flag(slots.profiles[slot.label].whole(role) or slot, role)
            # Episodes may be one step long. Nobody calls a mask `terminated`, and rows that go on would show one.
            is_true = slot.constant == 1 and role == MASKS and not (named[0] == DONES and states.go_on)
            # Only next states can show, against a flag's name, that most rows are ends.
            if (states.has_next or opposite.marked.mean() <= 0.5) and not is_true:
                yield opposite, None
        return
    yield None, None
    if slots.bandit or not slots.by_position:
        return
    used = (states.now, states.after, action, reward)

    def are_agents(whole: Profile, parts: Profile, role: str) -> bool:
        # The two of (terminated, truncated) are never set together, so only rewards for each can speak for such flags.
        are_apart = is_raised(parts.values, role).any() and not is_raised(whole.values, role).any()
        return is_each_agents(parts, states.now, None if are_apart else action, reward)

    def binary(role: str) -> list[Profile]:
        # `share_set` reads all rows, which may be frames, so it comes last.
        wholes = slots.wholes_for(role, *used, any_free=True)
        fitting = (one for one in wholes if not one.in_parts or are_agents(one, one.in_parts, role))
        return [one for one in fitting if one.share_set is not None]

    flags = [(slot, role) for role in (DONES, MASKS) for slot in binary(role)]
    for slot, role in sorted(flags, key=lambda pair: slots.place(pair[0])):
        # Only a mask may hold a discount.
        if role == MASKS or (slot.values[slot.as_flag()] == 1).all():
            yield (flag := states.flag(slot, role)), None
            neighbours = [one for one in binary("timeouts") if 0 < abs(slots.place(one) - slots.place(slot)) <= 2]
            yield from ((flag, states.flag(other, "timeouts")) for other in neighbours)


def _added(score: float, costs: Array) -> float:
    """Adds in turn, so that rounding does not depend on how numpy would pair the terms."""
    return float(np.append(score, costs).cumsum()[-1])


class Choice:
    """One assignment of roles, as `roles` by label, with its `prior` and its `evidence` in nats."""

    def __init__(
        self, slots: Slots, states: States, action: Profile, reward: Profile | None, flags: FlagPair, extras: ExtrasFor
    ) -> None:
        flag, second = flags
        self.slots, self.states, self.action, self.reward, self.flag = slots, states, action, reward, flag
        chosen = {"observations": states.now, "next_observations": states.after, "actions": action, "rewards": reward}
        self.roles = {slot.label: role for role, slot in chosen.items() if slot} | slots.fixed
        self.roles |= {flag.slot.label: flag.role} if flag else {}
        self._flags = [one for one in flags if one]
        # With a reward for each agent, states and actions have a further level too.
        stored = {role: (slot.in_parts or slot).slot for role, slot in chosen.items() if slot}
        self.has_agents = shows_agents(stored | ({DONES: (flag.slot.in_parts or flag.slot).slot} if flag else {}))
        self._usual = (
            JOINT_TRAITS if self.has_agents else traits_if(real=slots.bandit and "chance" not in action.traits)
        )
        self._action_traits = action.traits - self._usual | traits_if(
            steady=states.is_steady(action), unrewarded="real" in action.traits and not reward
        )
        self.prior, self.evidence = 0.0, self._evidence()
        if flag and second:
            self._add_second_flag(flag, second)
        if slots.by_position:
            self._add_priors(extras(action, self.has_agents))

    @property
    def score(self) -> float:
        return self.prior + self.evidence

    @property
    def supported(self) -> bool:
        """Whether anything shows that these are states and actions at all."""
        slots = self.slots
        if slots.by_position and slots.bandit:
            return not priors.is_odd("actions", self._action_traits)
        if slots.by_position:
            states, episodic = self.states, slots.table.episodic
            # Single numbers with no successor and no flag could be any log. Episodes of vectors are none.
            is_log = states.now.slot.is_scalar and not (states.has_next or self.flag or episodic)
            are_vectors = episodic and self.reward and not (states.has_next or states.now.slot.is_scalar)
            has_states = states.supported or are_vectors or (self.has_agents and self.flag)
            is_unsure = self._looks_swapped(self.reward) if self.reward else self.action.packed
            return bool(has_states and not (is_log or is_unsure or priors.is_odd("actions", self._action_traits)))
        is_last = self.reward and not slots.slots_for("actions", self.states.now, self.states.after, self.action)
        has_action = "actions" in slots.label_of or (slots.table.named and is_last and "bool" not in self.action.traits)
        return bool(has_action and ("observations" in slots.label_of or (slots.table.named and self.states.chained)))

    @property
    def has_parts_in_place(self) -> bool:
        """Any vector could be a reward in parts, so one that nothing backs must stand as a step's reward does."""
        reward, slots = self.reward, self.slots
        if not (reward and reward.in_parts) or self.has_agents or reward.label in slots.fixed:
            return True
        others = [slots.place(one) for one in (self.states.after, self.flag and self.flag.slot) if one]
        place, after_action = slots.place(reward), slots.place(self.action) + 1
        is_vector = list(reward.in_parts.slot.parts) == [""] or place == after_action
        is_in_place = is_vector and after_action <= place <= max([after_action, *others])
        return is_in_place and bool(self.states.go_on or self.flag) and not self.states.is_steady(reward)

    @cached_property
    def outcome(self) -> frozenset[tuple[str, object]]:
        """Equal for two choices that give the same rows."""
        slots = {role: self.slots.profiles.get(label) for label, role in self.roles.items() if role in LETTERS}
        return frozenset((role, slot.content_key) for role, slot in slots.items() if slot)

    def _evidence(self) -> float:
        slots, states, reward, flag = self.slots, self.states, self.reward, self.flag
        ends = [np.zeros(len(states.breaks), bool) if states.after is None else ~states.after.present]
        named = [role for role in slots.label_of if role in END_ROLES and role not in TERMINAL_ROLES]
        ends += [slot.as_flag() for role in named for slot in slots.wholes_for(role)]
        marked = np.any([*ends, *(one.marked for one in self._flags)], axis=0)
        evidence = states.evidence + priors.INFLUENCE * min(states.influence(self.action) / priors.RARE, 1)
        evidence = priors.trait_score("observations", states.traits) if slots.bandit else evidence
        evidence -= priors.trait_score("observations", states.traits & self._usual)
        evidence += priors.trait_score("actions", self._action_traits)
        evidence += priors.NAME * sum(self.roles[label] == role in LETTERS for label, role in slots.fixed.items())
        evidence += priors.ODD * (slots.are_brief and not states.chained)
        evidence += priors.ON_BREAKS * min(sum(one.on_breaks for one in self._flags), 1)
        # Breaks that are no time limits are ends, which a flag should have marked.
        evidence += priors.UNUSUAL * (states.early_breaks & ~marked).sum() / max(states.early_breaks.sum(), 1)
        if flag:
            traits = flag.traits - traits_if(number=flag.slot.label in slots.fixed)
            evidence += priors.trait_score(MASKS if flag.role == MASKS else DONES, traits)
        if reward and reward.label not in slots.fixed:
            traits = traits_if(
                boxed=reward.slot.boxed and self.action.slot.is_scalar and not self.action.slot.boxed,
                outranks=not slots.bandit and self._looks_swapped(reward),
                steady=states.is_steady(reward),
                like_mask=flag and "mostly" in reward.traits and (reward.as_flag(inverted=True) == flag.marked).all(),
                like_action=reward.packed and same_scale(self.action.values[:, -1], reward.values[:, 0]),
                # A reward for staying alive, where nobody dies, could as well be a mask that never falls.
                idle="ones" in reward.traits and not (marked.any() or states.early_breaks.any()),
            )
            traits |= traits_if(
                many=reward.in_parts and reward.in_parts.slot.width > priors.MANY_PARTS,
                propensity=slots.is_propensity(reward, self.action),
            )
            traits |= reward.first_part.traits - (BANDIT_TRAITS if slots.bandit else set())
            evidence += priors.trait_score("rewards", traits)
        return float(evidence)

    def _looks_swapped(self, reward: Profile) -> bool:
        """Whether only their order keeps the reward from being the action, and the action from being the reward."""
        action, moves = self.action, self.states.influence
        if reward.in_parts:
            return not self.has_agents and moves(reward.in_parts) > priors.RARE > moves(action)
        is_whole = action.slot.column.dtype.kind in "biu" and action.constant is None
        if action.slot.boxed or action.slot.width > 1 or is_whole or "discrete" in action.traits:
            return False
        if "discrete" in reward.traits:
            return moves(action) < priors.RARE or moves(reward) > 1 - priors.MOST
        return moves(reward) > priors.RARE and moves(action) < 1 - priors.MOST

    def _add_second_flag(self, first: Flag, second: Flag) -> None:
        """Gives `second` its role and score: it marks the time limits, or else every end."""
        states, own = self.states, second.marked & ~first.marked
        covers = bool(first.marked.any() and own.any() and second.marked[first.marked].all())
        cut_short = states.cut_short(states.breaks | first.marked | second.marked)
        short, are_limits = cut_short[own if own.any() else second.marked], ~cut_short[first.marked]
        traits = traits_if(
            unused=states.chained and len(are_limits) > 1 and are_limits.all() and not second.marked.any(),
            irregular=(irregular := len(short) and (short.mean() > priors.RARE if states.chained else not own.any())),
            # Ends that are terminals, and no time limits, are not timeouts as well.
            repeats=irregular and not own.any(),
            early=self.slots.place(second.slot) < self.slots.place(first.slot) and not covers,
        )
        self.roles[second.slot.label] = names.EPISODE_ENDS if covers else "timeouts"
        self.prior += priors.SECOND_FLAG
        added = own & states.judged
        ends_more = bool(first.marked.any() and added.any() and states.breaks[added].all())
        traits |= second.traits - traits_if(common=covers, number=ends_more)
        self.evidence += priors.trait_score("timeouts", traits) - priors.UNUSUAL * (ends_more and states.chained)

    def _add_priors(self, extras: Extras) -> None:
        """Adds the prior of this order of slots, and the cost of each slot that has no role."""
        slots, roles = self.slots, self.roles
        places = sorted(slots.places[label] for label in roles if roles[label] in LETTERS and label in slots.places)
        self.prior += priors.order_score("".join(LETTERS[roles[slots.order[place]]] for place in places))
        numbers = [one for one in slots.free if one.is_number and "bool" not in one.traits]
        if "rewards" not in roles.values() and set(numbers) - {self.states.now, self.states.after, self.action}:
            self.prior += priors.NO_REWARD
        if self.reward and self.reward.in_parts and self.reward.label not in slots.fixed:
            self.prior += priors.AGENTS_PARTS if self.has_agents else priors.OTHER_PARTS
        paired = {slot for pair in self.further_pairs for slot in (pair.now, pair.after) if slot}
        left, explained = extras.left_by(roles), extras.explained(self.states, self.flag, paired, places[0])
        every = np.arange(len(slots.order))
        is_after = left & (explained | (every > places[-1]))
        costs = np.where(is_after, priors.EXTRA_FURTHER, left * priors.EXTRA_AMONG)
        costs[left & ~is_after & (every <= places[0])] = priors.EXTRA_BEFORE
        if len(self._flags) < 2 and is_after.any():
            costs[is_after.argmax()] = priors.EXTRA_AFTER
        # An action that can't be used would leave the reward to be taken for it.
        costs[extras.unusable & (every < places[-1])] = priors.EXTRA_AMONG
        self.prior = _added(self.prior, costs)
        self.evidence = _added(self.evidence, extras.costs[left & ~explained])

    @cached_property
    def further_pairs(self) -> list[States]:
        """Vectors with no role that chain as the states do, such as a latent state."""
        vectors = [one for one in self.slots.free if one.label not in self.roles and not one.slot.is_scalar]
        alike = [(one, other) for one, other in permutations(vectors, 2) if one.slot.shapes == other.slot.shapes]
        return [pair for both in alike if (pair := self.slots.states(*both)).chained and pair.lag == 1]
