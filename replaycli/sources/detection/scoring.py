"""Scores each way to assign roles to a table's slots as a whole, so that an early mistake can't decide the rest."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cache, cached_property, partial
from itertools import permutations, product

import numpy as np

from replaycli.episodes.succession import same_states
from replaycli.sources import names
from replaycli.sources.arrangement import range_of
from replaycli.sources.detection import priors
from replaycli.sources.detection.evidence import same_scale, sample_size
from replaycli.sources.detection.profiles import Flag, Profile, States, traits_if
from replaycli.sources.detection.readings import Reading
from replaycli.sources.names import DONES, END_ROLES, MASKS, TERMINAL_ROLES, roles_of, stem
from replaycli.sources.tables.table import NOTHING, PACKED, Slot

LETTERS = {"observations": "s", "actions": "a", "rewards": "r", "next_observations": "n"}
LETTERS |= {"terminals": "d", DONES: "d", MASKS: "m"}
MOST_STATES = 6
# A row's usual slots are among its first.
MOST_FREE_SLOTS = 12
# These names say what a column is even when its values are at fault. Others, such as `t` and `mask`, are often meant
# otherwise, and count only if the values fit.
PLAIN_STEMS = ("reward", "rew", "done", "terminal", "terminated", "termination", "isterminal", "isdone", "notdone")

FlagPair = tuple[Flag | None, Flag | None]
"""The flag that ends episodes, and a second one for time limits."""


def ranked_choices(slots: Slots, *, believe_names: bool) -> list[Choice]:
    """Every assignment that the types allow, best first. With `believe_names`, no flag is inverted against its name."""
    found = []
    for states in _state_pairs(slots):
        for action in slots.slots_for("actions", states.now, states.after):
            used = (states.now, states.after, action)
            rewards: list[Profile | None] = [one for one in slots.slots_for("rewards", *used) if one.slot.is_scalar]
            if "rewards" not in slots.label_of:
                rewards = [*(one for one in rewards if one and one.is_number), None] if slots.by_position else []
            for reward in rewards or [None]:
                flags = _flag_pairs(slots, states, (*used, reward), believe_names)
                found += [Choice(slots, states, action, reward, pair) for pair in flags]
    return sorted(found, key=lambda choice: -choice.score)


def _state_pairs(slots: Slots) -> list[States]:
    """The best few hypotheses about the states, and those that start the row, as most do."""
    found = []
    for now in slots.slots_for("observations"):
        alike = [one for one in slots.slots_for("next_observations", now) if one.slot.shapes == now.slot.shapes]
        if "next_observations" in slots.label_of:
            found.append(slots.states(now, alike[0] if alike else None))
            continue
        pairs = [slots.states(now, after) for after in alike if slots.by_position or slots.table.named]
        # Among named columns, only a chain makes next states of those that are not called so.
        found += [pair for pair in pairs if slots.by_position or (pair.chained and not now.slot.after)]
        found.append(slots.states(now, None))
    found.sort(key=lambda states: -states.evidence)
    kept = [states for rank, states in enumerate(found) if rank < MOST_STATES or states.now in slots.free[:1]]
    return [states for states in kept if states.evidence > found[0].evidence - priors.CHAIN]


def _flag_pairs(
    slots: Slots, states: States, used: tuple[Profile | None, ...], believe_names: bool
) -> Iterator[FlagPair]:
    """Each way to take no flag, one or two from the slots that are not `used`."""
    if named := [role for role in TERMINAL_ROLES if role in slots.label_of]:
        slot = next((one for one in slots.slots_for(named[0]) if one.slot.is_scalar), None)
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
        if role == MASKS or (slot.values[slot.as_flag()] == 1).all():
            yield (flag := states.flag(slot, role)), None
            neighbours = [other for other in binary if 0 < abs(slots.place(other) - slots.place(slot)) <= 2]
            yield from ((flag, states.flag(other, "timeouts")) for other in neighbours)


class Slots:
    """The profiles of a reading's slots, and which of them have a role already.

    `given` maps labels to the user's roles, and `fixed` adds those from the file's structure and from names. The other
    slots are `free` to take a role, unless the given ones are `complete`.
    """

    def __init__(self, reading: Reading, *, complete: bool) -> None:
        self.table = table = reading.arranged()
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
        self.label_of = {role: label for label, roles in self.fixed.items() for role in roles.split("+")}
        core = self.label_of.keys() & {"observations", "actions", "next_observations"}
        self.by_position = not (core or given) if table.named else not core >= {"observations", "actions"}
        self.order = [
            label for label in table.slots if (table.named or range_of(label)) and label not in table.known_roles
        ]
        free = [self.profiles[label] for label in self.order if label in self.profiles and label not in self.fixed]
        # Beside named columns, text is most often a note or an id.
        free = free if self.by_position else [one for one in free if not one.slot.is_text]
        free = [one for one in free if not (table.headed and _only_orders(one.slot))]
        self.free = [] if complete else free[:MOST_FREE_SLOTS] if self.by_position else free
        self.states = cache(partial(States, table=table))

    def slots_for(self, role: str, *used: Profile | None) -> list[Profile]:
        """The slot that has `role` already, or else the free ones that are not `used`."""
        if role in self.label_of:
            return [slot] if (slot := self.profiles.get(self.label_of[role])) else []
        return [slot for slot in self.free if slot not in used and not slot.slot.per_episode]

    def place(self, slot: Profile) -> int:
        return self.order.index(slot.label)

    def _by_name(self) -> dict[str, str]:
        """The roles that names suggest and the values allow, by label."""
        slots, found = self.table.slots, {}
        passed_over = self.table.left_over.union(self.fixed)
        suggested = roles_of(label for label in slots if label not in passed_over)
        for role, labels in suggested.items():
            fitting = [label for label in labels if self._fits(label, role)]
            if role == "next_observations" and "observations" in suggested:
                fitting.sort(key=lambda label: slots[label].shapes != slots[suggested["observations"][0]].shapes)
            if fitting and role not in _taken_roles(self.fixed):
                found[role] = fitting[0]
            # Beside a mask that leaves out time limits, `not_done` marks every end.
            if role == MASKS and (others := [label for label in fitting[1:] if stem(label) == "notdone"]):
                found[names.CONTINUES] = others[0]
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
        if slot.is_text:
            return is_plain or (slot.doubt is not None and len(label) > 1)
        if role in names.FLAG_ROLES:
            has_holes = role == "timeouts" and slot.missing is not None
            return profile.share_set is not None or (slot.is_scalar and (is_plain or has_holes))
        return slot.is_scalar and not slot.per_episode and (label.lower() != "c" or profile.values.min() >= 0)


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


class Choice:
    """One assignment of roles, as `roles` by label, with its `prior` and its `evidence` in nats."""

    def __init__(self, slots: Slots, states: States, action: Profile, reward: Profile | None, flags: FlagPair) -> None:
        flag, second = flags
        self.slots, self.states, self.action, self.reward, self.flag = slots, states, action, reward, flag
        chosen = {"observations": states.now, "next_observations": states.after, "actions": action, "rewards": reward}
        self.roles = {slot.label: role for role, slot in chosen.items() if slot} | slots.fixed
        self.roles |= {flag.slot.label: flag.role} if flag else {}
        self._flags = [one for one in flags if one]
        self._action_traits = action.traits | traits_if(
            steady=states.is_steady(action), unrewarded="real" in action.traits and not reward
        )
        self.prior, self.evidence = 0.0, self._evidence()
        if flag and second:
            self._add_second_flag(flag, second)
        if slots.by_position:
            self._add_priors()

    @property
    def score(self) -> float:
        return self.prior + self.evidence

    @property
    def supported(self) -> bool:
        """Whether anything shows that these are states and actions at all."""
        slots = self.slots
        if slots.by_position:
            states, episodic = self.states, slots.table.episodic
            # Single numbers with no successor and no flag could be any log. Episodes of vectors are none.
            is_log = states.now.slot.is_scalar and not (states.has_next or self.flag or episodic)
            are_vectors = episodic and self.reward and not (states.has_next or states.now.slot.is_scalar)
            has_states = states.supported or are_vectors
            is_unsure = self._looks_swapped(self.reward) if self.reward else self.action.packed
            return bool(has_states and not (is_log or is_unsure or priors.is_odd("actions", self._action_traits)))
        is_last = self.reward and not slots.slots_for("actions", self.states.now, self.states.after, self.action)
        has_action = "actions" in slots.label_of or (slots.table.named and is_last and "bool" not in self.action.traits)
        return bool(has_action and ("observations" in slots.label_of or (slots.table.named and self.states.chained)))

    @cached_property
    def outcome(self) -> frozenset[tuple[str, object]]:
        """Equal for two choices that give the same rows."""
        slots = {role: self.slots.profiles.get(label) for label, role in self.roles.items() if role in LETTERS}
        return frozenset((role, slot.content_key) for role, slot in slots.items() if slot)

    def _evidence(self) -> float:
        slots, states, reward, flag = self.slots, self.states, self.reward, self.flag
        ends = [np.zeros(len(states.breaks), bool) if states.after is None else ~states.after.present]
        named = [role for role in slots.label_of if role in END_ROLES and role not in TERMINAL_ROLES]
        ends += [slot.as_flag() for role in named for slot in slots.slots_for(role) if slot.slot.is_scalar]
        marked = np.any([*ends, *(one.marked for one in self._flags)], axis=0)
        evidence = states.evidence + priors.INFLUENCE * min(states.influence(self.action) / priors.RARE, 1)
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
                outranks=self._looks_swapped(reward),
                steady=states.is_steady(reward),
                like_mask=flag and "mostly" in reward.traits and (reward.as_flag(inverted=True) == flag.marked).all(),
                like_action=reward.packed and same_scale(self.action.values[:, -1], reward.values[:, 0]),
                # A reward for staying alive, where nobody dies, could as well be a mask that never falls.
                idle="ones" in reward.traits and not (marked.any() or states.early_breaks.any()),
            )
            evidence += priors.trait_score("rewards", reward.traits | traits)
        return float(evidence)

    def _looks_swapped(self, reward: Profile) -> bool:
        """Whether only their order keeps the reward from being the action, and the action from being the reward."""
        action, moves = self.action, self.states.influence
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

    def _add_priors(self) -> None:
        """Adds the prior of this order of slots, and the cost of each slot that has no role."""
        slots, roles = self.slots, self.roles
        places = [place for place, label in enumerate(slots.order) if roles.get(label) in LETTERS]
        self.prior += priors.order_score("".join(LETTERS[roles[slots.order[place]]] for place in places))
        numbers = [one for one in slots.free if one.is_number and "bool" not in one.traits]
        if "rewards" not in roles.values() and set(numbers) - {self.states.now, self.states.after, self.action}:
            self.prior += priors.NO_REWARD
        paired = {slot for pair in self.further_pairs for slot in (pair.now, pair.after)}
        is_first = len(self._flags) < 2
        for place, label in enumerate(slots.order):
            if label in roles or (slot := slots.profiles.get(label)) is None:
                # An action that can't be used would leave the reward to be taken for it.
                is_unusable = label not in roles and slots.table.slots[label].unusable != NOTHING
                self.prior += priors.EXTRA_AMONG if is_unusable and place < places[-1] else 0
                continue
            explained = self._is_explained(slot) or (place > places[0] and (slot in paired or "group" in slot.traits))
            self.evidence += 0 if explained else priors.trait_score("extra", slot.traits)
            if explained or place > places[-1]:
                self.prior, is_first = self.prior + (priors.EXTRA_AFTER if is_first else priors.EXTRA_FURTHER), False
            else:
                self.prior += priors.EXTRA_AMONG if place > places[0] else priors.EXTRA_BEFORE

    def _is_explained(self, slot: Profile) -> bool:
        """Whether an extra is plainly no action or reward, wherever it stands."""
        repeats_flag = self.flag and slot.constant is None and slot.content_key == self.flag.slot.content_key
        is_label = slot.traits & {"counter", "steady"} or self.states.is_steady(slot)
        return bool(repeats_flag or is_label or self.is_next_action(slot))

    @cached_property
    def further_pairs(self) -> list[States]:
        """Vectors with no role that chain as the states do, such as a latent state."""
        vectors = [one for one in self.slots.free if one.label not in self.roles and not one.slot.is_scalar]
        alike = [(one, other) for one, other in permutations(vectors, 2) if one.slot.shapes == other.slot.shapes]
        return [pair for both in alike if (pair := self.slots.states(*both)).chained and pair.lag == 1]

    def is_next_action(self, slot: Profile) -> bool:
        """Whether a slot holds the following row's action, as SARSA's rows do."""
        action = self.action
        if (action.slot.shapes, action.values.dtype) != (slot.slot.shapes, slot.values.dtype):
            return False
        return self.slots.states(action, slot).chained or bool(same_states(slot.values[:-1], action.values[1:]).all())
