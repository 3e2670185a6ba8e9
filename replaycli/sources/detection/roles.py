"""Tries each way to give a table's slots their roles that the types allow, and scores it as a whole."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import islice, permutations, product

import numpy as np

from replaycli.episodes.succession import same_states
from replaycli.errors import InputError, LayoutError
from replaycli.sources.detection import priors
from replaycli.sources.detection.candidates import Reading, Reason
from replaycli.sources.detection.evidence import Profile, on_one_scale, traits_if
from replaycli.sources.detection.refusals import map_text
from replaycli.sources.detection.slots import Flag, Slots, States
from replaycli.sources.facts import called
from replaycli.sources.names import DONES, END_ROLES, EPISODE_ENDS, MASKS, TERMINAL_ROLES, role_of
from replaycli.sources.steps import Steps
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
            return bool(is_shown and not (is_log or is_unsure or priors.is_odd("actions", self._action_traits)))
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
        evidence += priors.trait_score("actions", self._action_traits)
        evidence += priors.NAME * sum(self.roles[label] == role in LETTERS for label, role in slots.fixed.items())
        evidence += priors.ON_BREAKS * min(sum(one.on_breaks for one in self._flags), 1)
        # Breaks that are no time limits are ends, which a flag should have marked.
        evidence += priors.UNUSUAL * (states.early_breaks & ~marked).sum() / max(states.early_breaks.sum(), 1)
        if flag:
            traits = flag.traits - traits_if(number=flag.slot.label in slots.fixed)
            evidence += priors.trait_score(MASKS if flag.role == MASKS else DONES, traits)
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
            evidence += priors.trait_score("rewards", reward.traits | traits)
        return float(evidence)

    def _is_outranked(self, reward: Profile) -> bool:
        """Whether only their order keeps the reward from being the action, and the action from being the reward."""
        action, moves = self.action, self.states.influence
        is_whole = action.slot.column.dtype.kind in "biu" and action.constant is None
        if action.slot.boxed or action.slot.width > 1 or is_whole or "discrete" in action.traits:
            return False
        if "discrete" in reward.traits:
            return moves(action) < priors.RARE or moves(reward) > 1 - priors.MOST
        return moves(reward) > priors.RARE and moves(action) < 1 - priors.MOST

    def _add_second_flag(self, first: Flag, second: Flag) -> None:
        """It marks the time limits, or else every end."""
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
        self.roles[second.slot.label] = EPISODE_ENDS if covers else "timeouts"
        self.habit += priors.SECOND_FLAG
        ends_more = bool(
            first.marked.any() and (own & states.judged).any() and states.breaks[own & states.judged].all()
        )
        traits |= second.traits - traits_if(common=covers, number=ends_more)
        self.evidence += priors.trait_score("timeouts", traits) - priors.UNUSUAL * (ends_more and states.chained)

    def _add_habits(self) -> None:
        """How common this order of slots is, with the slots that have no role."""
        slots, roles = self.slots, self.roles
        places = [place for place, label in enumerate(slots.order) if roles.get(label) in LETTERS]
        self.habit += priors.order_score("".join(LETTERS[roles[slots.order[place]]] for place in places))
        numbers = [one for one in slots.free if one.is_number and "bool" not in one.traits]
        if "rewards" not in roles.values() and set(numbers) - {self.states.now, self.states.after, self.action}:
            self.habit += priors.NO_REWARD
        paired = {slot for pair in self.further_pairs for slot in (pair.now, pair.after)}
        is_first = len(self._flags) < 2
        for place, label in enumerate(slots.order):
            if label in roles or (slot := slots.profiles.get(label)) is None:
                # An action that is text would leave the reward to be taken for it.
                is_text = label not in roles and slots.table.slots[label].unusable != NOTHING
                self.habit += priors.EXTRA_AMONG if is_text and place < places[-1] else 0
                continue
            explained = self._is_explained(slot) or (place > places[0] and (slot in paired or "group" in slot.traits))
            self.evidence += 0 if explained else priors.trait_score("extra", slot.traits)
            if explained or place > places[-1]:
                self.habit, is_first = self.habit + (priors.EXTRA_AFTER if is_first else priors.EXTRA_FURTHER), False
            else:
                self.habit += priors.EXTRA_AMONG if place > places[0] else priors.EXTRA_BEFORE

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
        return self.slots.states(action, slot).chained or bool(same_states(slot.values[:-1], action.values[1:]).all())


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
    return [states for states in kept if states.evidence > found[0].evidence - priors.CHAIN]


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


# JOINED: Turns the best choices of roles into readings: with the roles that no other depends on, and the reason for eac

MOST_READINGS = 12
USUAL_SLOTS = 5


def with_roles(reading: Reading, *, complete: bool, believe_names: bool) -> list[Reading]:
    """The likeliest completions of a reading's roles, best first. Nothing is added to `complete` ones."""
    slots = Slots(reading, complete=complete)
    for slot in slots.table.slots.values() if slots.by_position else ():
        # A value that can't be used may be in any of the usual slots.
        if slot.ragged and slot.label not in slots.fixed:
            raise InputError(f"{called(slot.label)} is ragged: {slot.unusable}")
    choices = choices_for(slots, believe_names=believe_names or complete)
    if not choices and (absent := [role for role in ("observations", "actions") if role not in slots.label_of]):
        if slots.given:
            raise LayoutError(f"--map does not say which slot holds the {absent[0]}")
    elif not choices:
        # A column that can't be used has one of those roles, and this says why.
        Steps(slots.table, replace(reading.layout, columns=tuple(slots.fixed.items())))
    firsts: dict[object, Choice] = {}
    distinct = islice((one for one in choices if firsts.setdefault(one.outcome, one) is one), MOST_READINGS)
    # One that nothing supports does not give way to a worse one that something does.
    reading = replace(reading, supported=reading.supported and bool(choices) and choices[0].supported)
    source = "the layout" if complete else "--map"
    return [_as_reading(reading, choice, choices if choice is choices[0] else [], source) for choice in distinct]


def _as_reading(reading: Reading, choice: Choice, rivals: list[Choice], source: str) -> Reading:
    slots, states, flag = choice.slots, choice.states, choice.flag
    found = {label: (role, _reason(label, choice, rivals, source)) for label, role in choice.roles.items()}
    found |= _further_roles(choice) if slots.by_position else {}
    if "timeouts" not in choice.roles.values():
        # gym's TimeLimit wrapper reports in the info dict.
        parts = [(one.label + key, key[1:], part) for one in slots.free for key, part in one.slot.parts.items()]
        labels = [label for label, key, part in parts if len(part.shape) == 1 and role_of(key) == "timeouts"]
        found |= {label: ("timeouts", Reason("its name")) for label in labels[:1]}
    labels = [label for label in dict.fromkeys([*slots.table.slots, *found]) if label in found]
    reading = reading.having(choice.habit, choice.evidence, columns=tuple((one, found[one][0]) for one in labels))
    if flag and slots.fixed.get(flag.slot.label, flag.role) != flag.role:
        value = int(flag.role != MASKS)
        reading = reading.noting("against_name", column=flag.slot.label, value=value, other=1 - value)
    if states.backwards and states.after:
        now, after = states.now.label, states.after.label
        swapped = reading.with_roles({now: "next_observations", after: "observations"})
        reading = reading.noting("swapped", now=now, after=after, map=map_text(swapped))
    return replace(
        reading,
        supported=reading.supported and choice.supported,
        reasons={label: reason for label, (_, reason) in found.items()},
        by_position=slots.by_position,
        lag=states.lag,
    )


def _reason(label: str, choice: Choice, rivals: list[Choice], source: str) -> Reason:
    """A role is a guess if, without the habits, a rival that gives it to another slot would be as good."""
    slots, states, role = choice.slots, choice.states, choice.roles[label]
    if slots.fixed.get(label) == role:
        return Reason(source if label in slots.given else slots.table.settled.get(label, ("", "its name"))[1])
    kin = set(TERMINAL_ROLES if role in TERMINAL_ROLES else [role])
    close = [one for one in rivals if one.evidence > choice.evidence - priors.LEAD and one.outcome != choice.outcome]
    guessed = any(one.roles.get(label) != role and kin & set(one.roles.values()) for one in close)
    slot = slots.profiles[label]
    guessed |= bool(slot.traits & {"uneven", "uneven_end"}) and role == "actions"
    if role in ("observations", "next_observations"):
        return Reason(states.reasons()[role != "observations"], guessed or not states.chained)
    if role in END_ROLES:
        flag = states.flag(slot, role if role in LETTERS else "timeouts")
        return Reason(flag.reason(), guessed or flag.on_breaks <= 0 or role not in LETTERS or label in slots.fixed)
    if guessed or not slots.by_position:
        return Reason("stands where it usually does" if slots.by_position else "the only values left", True)
    if role == "actions" and (share := states.influence(slot)) > 1 - priors.MOST:
        return Reason(f"explains {share:.0%} of a change in the state")
    return Reason("one number a row" if role == "rewards" else "no other slot fits")


def _further_roles(choice: Choice) -> dict[str, tuple[str, Reason]]:
    """The next action, the next value of a further pair, and a cost."""
    slots, found = choice.slots, dict[str, tuple[str, Reason]]()
    extras = [slot for slot in slots.free if slot.label not in choice.roles]
    actions = [slots.states(choice.action, slot) for slot in extras if choice.is_next_action(slot)]
    for pair in [*(pair for pair in actions[:1] if pair.chained and pair.lag == 1), *choice.further_pairs]:
        name = "next_actions" if pair.now is choice.action else f"next_slot_{pair.now.label}".replace(":", "_")
        if pair.after and not found.keys() & {pair.now.label, pair.after.label}:
            found[pair.after.label] = (name, Reason(pair.reasons()[1]))
    if not extras or not slots.place(extras[0]) == len(choice.roles) == USUAL_SLOTS or extras[0].label in found:
        return found
    # Safe-RL buffers put a cost straight after the usual five. What repeats the state's shape is an n-step return.
    cost, *later = extras
    fits = cost.is_number and cost.values.min() >= 0 and (cost.values != 0).mean() <= priors.MOST
    fits = fits and "counter" not in cost.traits and choice.states.now.slot.shapes not in [s.slot.shapes for s in later]
    varies = cost.values.dtype.kind == "f" and cost.values.any() and not choice.states.is_steady(cost)
    if fits and (varies or (len(later) == 1 and not later[0].slot.is_scalar and "group" not in later[0].traits)):
        found[cost.label] = ("costs", Reason("follows the usual five, is never negative and often 0", True))
    return found
