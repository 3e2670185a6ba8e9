"""Roles for slots that have no names. Evidence decides; the usual order only breaks ties that the evidence allows."""

from __future__ import annotations

import numpy as np

from replaycli.schema import Array
from replaycli.sources.columns import head
from replaycli.sources.evidence import SAMPLE_ROWS, found_among, influence, nearness, sample
from replaycli.sources.names import DONES, EPISODE_ENDS, MASKS
from replaycli.sources.roles.flags import Flag, judge_flag, stream_ends
from replaycli.sources.roles.role import Role, Roles, UndecidedError
from replaycli.sources.roles.states import NEAR, Pair, chained_pairs, unchained_pairs
from replaycli.sources.tables.table import NOTHING, Slot, Table, called

USUAL_SLOTS = 5


def roles_by_position(table: Table, slots: list[Slot]) -> Roles:
    """Work out which of a row's `slots` is which, or raise UndecidedError."""
    return _Reasoning(table, slots).roles


class _Reasoning:
    """Finds the states, then the flags, and then the action, the reward and the cost among what is left."""

    def __init__(self, table: Table, slots: list[Slot]) -> None:
        self.table, self.roles = table, Roles()
        self.place = {slot.label: place for place, slot in enumerate(slots)}
        usable = [slot for slot in slots if slot.parts and not slot.per_episode]
        pairs = chained_pairs(usable)
        if not pairs or pairs[0].now.is_scalar:
            longer = [slot for slot in usable if slot.after]
            pairs = pairs if longer else _preferring_vectors(pairs, usable)
        self.now, self.after = self._states(usable, pairs)
        self.next_parts = self.after.parts if self.after else self.now.after
        self.ends = stream_ends(table, self.now.parts, self.next_parts)
        self.rest = [slot for slot in usable if slot.label not in self.roles and not slot.after]
        self.flags = {slot.label: flag for slot in self.rest if (flag := judge_flag(slot, table, self.ends))}
        self._set_aside(pairs[1:])
        self.flag = self._choose_flag()
        self._choose_action_and_reward()
        self._choose_cost()
        self._check_unreadable(slots)
        if pairs and not pairs[0].chained:
            self._check_direction()

    def _states(self, slots: list[Slot], pairs: list[Pair]) -> tuple[Slot, Slot | None]:
        if pairs:
            pair = pairs[0]
            self._assign(pair.now, "observations", f"{called(pair.after.label)} is its successor", not pair.chained)
            self._assign(pair.after, "next_observations", pair.reason, not pair.chained)
            return pair.now, pair.after
        longer = [slot for slot in slots if slot.after]
        if states := [slot for slot in longer if not _counts_up(slot)] or longer:
            self._assign(states[0], "observations", "one more of them than steps in each episode", len(states) > 1)
            return states[0], None
        if len(slots) < 2 or slots[0].is_scalar or any(slot.width >= slots[0].width for slot in slots[1:]):
            raise UndecidedError("no slot holds the next state, and none stands out as the state")
        values = sample(slots[0].parts)
        if nearness(values[:-1], values[1:]) >= NEAR:
            raise UndecidedError("no slot holds the next state, and no slot changes smoothly, as a state does")
        self._assign(slots[0], "observations", "first, widest, and changes smoothly", True)
        return slots[0], None

    def _set_aside(self, pairs: list[Pair]) -> None:
        """Further pairs are latent states and the like, unless one is the action with the action that followed."""
        for pair in pairs:
            earlier, later = sorted((pair.now, pair.after), key=lambda slot: self.place[slot.label])
            between = [
                slot
                for slot in self.rest
                if self.place[earlier.label] < self.place[slot.label] < self.place[later.label]
            ]
            is_first = bool(self.rest) and earlier is self.rest[0]
            is_action = is_first and bool(between) and sum(not self._is_clear_flag(slot) for slot in between) < 2
            if not is_action and not earlier.is_scalar:
                self._assign(pair.after, f"next_slot_{pair.now.label}", pair.reason)
                self.rest = [slot for slot in self.rest if slot is not earlier and slot is not later]
            elif is_action or self.place[later.label] >= USUAL_SLOTS:
                if is_action and later is pair.after:
                    self._assign(later, "next_actions", pair.reason)
                self.rest = [slot for slot in self.rest if slot is not later]

    def _choose_flag(self) -> Flag | None:
        def fits(place: int, flag: Flag) -> bool:
            # The first two places belong to the action and the reward, unless the type says otherwise.
            return flag.plausible and (
                place >= 2 or (flag.is_bool and (place == 1 or flag.marks_breaks or flag.constant or self.ends is None))
            )

        listed = [(place, self.flags[slot.label]) for place, slot in enumerate(self.rest) if slot.label in self.flags]
        candidates = [flag for place, flag in listed if fits(place, flag)]
        second = next((flag for place, flag in listed if place == 1 and not flag.is_bool), None)
        if not candidates:
            if unclear := [flag for place, flag in listed if place >= 2 or (flag.is_bool and place)]:
                raise UndecidedError(f"{called(unclear[0].slot.label)} holds only 0 and 1, but neither ends episodes")
            return self._flag_before_reward(second)
        flag = candidates[0]
        could_be_a_reward = flag.constant and flag.is_mask and not flag.is_bool
        if could_be_a_reward and second and not second.constant and second.plausible:
            raise _either(second.slot, flag.slot, "the flag")
        if len(candidates) > 1:
            flag = self._sort_out(flag, candidates[1])
        self._assign_flag(flag)
        return flag

    def _flag_before_reward(self, flag: Flag | None) -> Flag | None:
        """(s, a, mask, s2, r) has its flag where most rows have the reward, which may be sparse and look like one."""
        if flag is None or flag.constant or not flag.plausible:
            return None
        last_state = self.place[(self.after or self.now).label]
        if len(self.rest) == 2:
            if self.place[flag.slot.label] > last_state and not (self.after and self.after.missing is not None):
                raise UndecidedError(f"{called(flag.slot.label)} could be a flag or a sparse reward")
            return None
        if not self.rest[2].is_scalar:
            return None
        if len(self.rest) > 3 or self.ends is None or not flag.marks_breaks:
            raise _either(flag.slot, self.rest[2], "the reward")
        if not flag.is_mask and np.isin(self.ends, flag.marked).mean() < 0.8:
            raise _either(flag.slot, self.rest[2], "the reward")
        self._assign_flag(flag)
        return flag

    def _sort_out(self, first: Flag, second: Flag) -> Flag:
        """Of two flags, give the one that marks terminals, and settle the other if it is about episodes too."""
        last_state = self.place[(self.after or self.now).label]
        straddle = self.place[first.slot.label] < last_state < self.place[second.slot.label]
        outranked = straddle or first.constant or (second.is_bool and not first.is_mask)
        # A sparse or constant reward that stands late would look just like the first.
        if not first.is_bool and not second.constant and outranked and (second.marks_breaks or second.is_bool):
            raise _either(first.slot, second.slot, "the flag")
        shared = np.isin(second.marked, first.marked)
        adds_ends = not second.constant and not shared.all()
        if not adds_ends:
            if (
                second.is_bool
                and not second.is_mask
                and self.place[second.slot.label] <= USUAL_SLOTS
                and self._are_time_limits(second)
            ):
                self._assign(second.slot, "timeouts", second.reason, True)
            return first
        typed = first.is_bool and second.is_bool
        covers_first = not first.constant and bool(np.isin(first.marked, second.marked).all())
        if not second.marks_breaks and not typed:
            if first.constant and not first.is_bool:
                raise _either(first.slot, second.slot, "the flag")
            return first
        # A cost or a success that comes before the flag would look just like this.
        if second.is_mask or not (typed or first.is_mask or not (first.constant or covers_first)):
            raise _either(first.slot, second.slot, "the flag")
        if (
            not covers_first
            and not first.constant
            and self._are_time_limits(first)
            and not self._are_time_limits(second)
        ):
            raise _either(first.slot, second.slot, "the terminal flag")
        self._assign(second.slot, EPISODE_ENDS if covers_first else "timeouts", second.reason, True)
        return first

    def _are_time_limits(self, flag: Flag) -> bool:
        """Whether the episodes that a flag ends all have the greatest length."""
        if flag.constant:
            return True
        if self.ends is None:
            return False
        ends = np.union1d(self.ends, flag.marked)
        lengths = np.diff(ends, prepend=-1)
        return bool((lengths[np.isin(ends, flag.marked)] == lengths.max()).mean() > 0.6)

    def _choose_action_and_reward(self) -> None:
        rest = [slot for slot in self.rest if slot.label not in self.roles]
        moving = [slot for slot in rest if slot.is_scalar or not self._holds_within_episodes(slot)]
        rest = moving if len(moving) >= 2 else rest
        if not rest:
            raise UndecidedError("no slot is left for the action")
        action, reward = rest[0], rest[1] if len(rest) > 1 else None
        if reward is None:
            if action.is_scalar and not (action.boxed or _is_choice(action)):
                raise UndecidedError(f"{called(action.label)} could be the action or the reward")
            self._assign(action, "actions", "the only slot left")
            return
        if not reward.is_scalar:
            if not action.is_scalar or any(slot.is_scalar for slot in rest[2:]) or len(rest) > 2 or _is_choice(action):
                raise _either(action, reward, "the action")
            action, reward = reward, action
        if action.is_scalar:
            action, reward, why = self._tell_apart(action, reward)
        else:
            why = f"{action.width} values, where a reward has one"
        self._refuse_rivals(action, reward, rest[2:])
        self._refuse_flag_as_reward(action, reward, rest[2:])
        by_order = why is None
        self._assign(action, "actions", why or "comes before the reward, as usual", by_order)
        self._assign(reward, "rewards", "the number after the action" if by_order else "one number a row", by_order)

    def _tell_apart(self, first: Slot, second: Slot) -> tuple[Slot, Slot, str | None]:
        """Which of two single numbers is the action, and why; no reason means that only their order says so."""
        effects = [0.0, 0.0]
        if self.next_parts is not None:
            now, after = sample(self.now.parts), sample(self.next_parts)
            effects = [influence(head(slot.column, SAMPLE_ROWS), now, after) for slot in (first, second)]
        looks = [(not _is_constant(slot), slot.boxed, _is_choice(slot)) for slot in (first, second)]
        if effects[0] > 0.3 and effects[0] > 3 * effects[1] and effects[1] < 0.1:
            return first, second, f"explains {effects[0]:.0%} of a change in the state"
        moves_state = effects[1] > 0.3 and effects[1] > 3 * effects[0] and effects[0] < 0.1
        if moves_state and looks[1] > looks[0]:
            return second, first, f"explains {effects[1]:.0%} of a change in the state"
        if looks[0] > looks[1] and (looks[0][1] or not moves_state):
            return (
                first,
                second,
                "an array, where the reward is a number"
                if looks[0][1] > looks[1][1]
                else "a few whole numbers"
                if looks[0][2]
                else None,
            )
        # A constant action with a varying reward is a dull policy, but the usual order still speaks for it.
        dull = _is_constant(first) and not looks[1][1] and not looks[1][2] and (first.boxed or _is_whole(first))
        if (looks[0] == looks[1] or dull) and not (moves_state and not dull) and self.place[self.now.label] == 0:
            return first, second, None
        raise _either(first, second, "the action")

    def _refuse_rivals(self, action: Slot, reward: Slot, others: list[Slot]) -> None:
        """Extras come last. One that stands among the usual slots could as well be the action or the reward."""
        last_state = self.place[(self.after or self.now).label]
        for slot in others:
            place = self.place[slot.label]
            early = place < last_state or place == max(self.place[reward.label], self.place[action.label]) + 1
            if slot.is_scalar and early and not _counts_up(slot) and slot.column.dtype.kind != "b":
                raise _either(reward, slot, "the reward")
            if not slot.is_scalar and place < last_state:
                raise _either(action, slot, "the action")
            if (
                slot.is_scalar
                and self.flag
                and place < self.place[self.flag.slot.label]
                and slot.column.dtype.kind != "b"
                and not _counts_up(slot)
            ):
                raise _either(reward, slot, "the reward")

    def _refuse_flag_as_reward(self, action: Slot, reward: Slot, others: list[Slot]) -> None:
        """A reward of zeros and ones is told from a flag only by standing where rewards usually do."""
        doubtful = self.flags.get(action.label)
        if doubtful and doubtful.plausible and not doubtful.constant and others and self.flag is None:
            raise _either(action, others[0], "the action")
        likeness = self.flags.get(reward.label)
        rivals = (
            [self.flag.slot]
            if self.flag
            else [slot for slot in others if slot.is_scalar and self.place[slot.label] < USUAL_SLOTS]
        )
        if likeness is None or not likeness.plausible or not rivals or (self.flag and self.flag.is_bool):
            return
        usual = self.place[self.now.label] == 0 and self.place[action.label] < self.place[reward.label]
        looks_like_a_mask = likeness.is_mask and not likeness.constant
        if not usual or looks_like_a_mask or self.flag is None:
            raise _either(reward, rivals[0], "the reward")

    def _choose_cost(self) -> None:
        """Safe-RL buffers put a cost straight after the usual five slots."""
        usual = [self.place[label] for label in self.roles]
        extras = [slot for slot in self.rest if slot.label not in self.roles]
        if sorted(usual) != list(range(USUAL_SLOTS)) or self.after is None or self.flag is None or not extras:
            return
        slot, later = extras[0], extras[1:]
        # What repeats the state's shape belongs to an n-step return.
        if (
            self.place[slot.label] != USUAL_SLOTS
            or not slot.is_scalar
            or any(other.shapes == self.now.shapes for other in later)
        ):
            return
        values = slot.column[:].reshape(-1)
        then_an_array = len(later) == 1 and not later[0].is_scalar
        sparse = values.dtype.kind == "f" and values.any() and not self._holds_within_episodes(slot)
        if (values >= 0).all() and (values == 0).mean() >= 0.1 and not _counts_up(slot) and (then_an_array or sparse):
            self._assign(slot, "costs", "follows the usual five, is never negative and often 0", True)

    def _check_unreadable(self, slots: list[Slot]) -> None:
        last = max(self.place[label] for label, role in self.roles.items() if role.name in ("actions", "rewards"))
        for slot in slots[:last]:
            if slot.unusable not in (None, NOTHING):
                raise UndecidedError(f"{called(slot.label)} stands among the usual slots, but {slot.unusable}")

    def _check_direction(self) -> None:
        """Even among shuffled rows, a final state starts no row, while the state before it ends one."""
        if self.flag is None or self.after is None:
            return
        now, after = sample(self.now.parts), sample(self.after.parts)
        final = self.flag.marked[self.flag.marked < len(now)]
        if len(final) and found_among(after[final], now).mean() > 0.8 > 0.2 > found_among(now[final], after).mean():
            raise _either(self.now, self.after, "the earlier state")

    def _holds_within_episodes(self, slot: Slot) -> bool:
        """Whether a slot changes only between episodes, as a goal or a task's number does."""
        if self.ends is None:
            return False
        values = sample(slot.parts)
        changes = np.flatnonzero((values[1:] != values[:-1]).any(axis=1))
        return bool(np.isin(changes, self.ends).all()) and len(values) > 2 * len(changes)

    def _is_clear_flag(self, slot: Slot) -> bool:
        flag = self.flags.get(slot.label)
        return flag is not None and flag.plausible and (flag.is_bool or flag.marks_breaks)

    def _assign_flag(self, flag: Flag) -> None:
        self._assign(flag.slot, MASKS if flag.is_mask else DONES, flag.reason, not flag.marks_breaks)

    def _assign(self, slot: Slot, name: str, reason: str, guessed: bool = False) -> None:
        self.roles[slot.label] = Role(name, reason, guessed)


def _preferring_vectors(chained: list[Pair], slots: list[Slot]) -> list[Pair]:
    """A chained counter does not outrank two vectors that are noised states."""
    if chained and chained[0].now is slots[0]:
        return chained
    return [*unchained_pairs(slots), *chained] if chained else unchained_pairs(slots)


def _either(one: Slot, other: Slot, what: str) -> UndecidedError:
    return UndecidedError(f"{called(one.label)} or {called(other.label)} could be {what}")


def _numbers(slot: Slot) -> Array:
    return head(slot.column, 50 * SAMPLE_ROWS).reshape(-1).astype(np.float64)


def _is_constant(slot: Slot) -> bool:
    values = _numbers(slot)
    return bool((values == values[0]).all())


def _is_whole(slot: Slot) -> bool:
    return slot.column.dtype.kind in "biu"


def _is_choice(slot: Slot) -> bool:
    """Whether a slot looks like a discrete action: several whole numbers, none negative, none nearly constant."""
    values = _numbers(slot)
    if not (_is_whole(slot) or (values == np.round(values)).all()) or not 0 <= values.min() < values.max():
        return False
    return _is_whole(slot) or bool(np.unique(values, return_counts=True)[1].max() < 0.9 * len(values))


def _counts_up(slot: Slot) -> bool:
    """Whether a slot is a clock or a step counter."""
    if not slot.is_scalar:
        return False
    values = _numbers(slot)
    with np.errstate(invalid="ignore"):
        steps = np.diff(values)
        rises = steps[steps > 0]
        return len(rises) > 0.7 * len(steps) > 0 and (slot.after is not None or bool(np.allclose(rises, rises[0])))
