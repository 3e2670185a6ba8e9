"""Picks the action, the reward and the cost out of an unnamed row."""

from __future__ import annotations

from typing import NamedTuple

from replaycli.sources.columns import head
from replaycli.sources.evidence import SAMPLE_ROWS, influence, sample
from replaycli.sources.roles.role import UndecidedError
from replaycli.sources.roles.traits import could_be_a_cost, counts_up, is_choice, is_constant, is_whole, numbers_of
from replaycli.sources.roles.unnamed_row import USUAL_SLOTS, UnnamedRow, either
from replaycli.sources.tables.table import Slot, called


class _Looks(NamedTuple):
    """The signs of an action, strongest first, so that tuples compare."""

    varies: bool
    boxed: bool
    is_choice: bool


def choose_action_and_reward(row: UnnamedRow) -> None:
    moving = [slot for slot in row.free if slot.is_scalar or not row.holds_within_episodes(slot)]
    free = moving if len(moving) >= 2 else row.free
    if not free:
        raise UndecidedError("no slot is left for the action")
    if len(free) == 1:
        if free[0].is_scalar and not (free[0].boxed or is_choice(free[0])):
            raise UndecidedError(f"{called(free[0].label)} could be the action or the reward")
        row.assign(free[0], "actions", "the only slot left")
        return
    action, reward, *others = free
    if not reward.is_scalar:
        if not action.is_scalar or others or is_choice(action):
            raise either(action, reward, "the action")
        action, reward = reward, action
    why: str | None = f"{action.width} values, where a reward has one"
    if action.is_scalar:
        action, reward, why = _tell_apart(row, action, reward)
    _refuse_rivals(row, action, reward, others)
    _refuse_lookalike_flags(row, action, reward, others)
    row.assign(action, "actions", why or "comes before the reward, as usual", guessed=why is None)
    row.assign(reward, "rewards", "one number a row" if why else "the number after the action", guessed=why is None)


def choose_cost(row: UnnamedRow) -> None:
    """Safe-RL buffers put a cost straight after the usual five slots."""
    if row.labels[:USUAL_SLOTS] != sorted(row.roles, key=row.labels.index) or not (row.after and row.flag and row.free):
        return
    slot, *later = row.free
    # What repeats the state's shape belongs to an n-step return.
    if (
        row.place(slot) != USUAL_SLOTS
        or not could_be_a_cost(slot)
        or any(one.shapes == row.now.shapes for one in later)
    ):
        return
    then_an_array = len(later) == 1 and not later[0].is_scalar
    if then_an_array or (not is_whole(slot) and numbers_of(slot).any() and not row.holds_within_episodes(slot)):
        row.assign(slot, "costs", "follows the usual five, is never negative and often 0", guessed=True)


def _tell_apart(row: UnnamedRow, first: Slot, second: Slot) -> tuple[Slot, Slot, str | None]:
    """Which of two single numbers is the action, and why. No reason means that only their order says so."""
    effects = [0.0, 0.0]
    if row.next_parts is not None:
        now, after = sample(row.now.parts), sample(row.next_parts)
        effects = [influence(head(slot.column, SAMPLE_ROWS), now, after) for slot in (first, second)]
    first_moves, second_moves = (own > 0.3 and rival < 0.1 for own, rival in (effects, effects[::-1]))
    one, other = (_Looks(not is_constant(slot), slot.boxed, is_choice(slot)) for slot in (first, second))
    if first_moves:
        return first, second, f"explains {effects[0]:.0%} of a change in the state"
    if second_moves and other > one:
        return second, first, f"explains {effects[1]:.0%} of a change in the state"
    if one > other and (one.boxed or not second_moves):
        if one.boxed and not other.boxed:
            return first, second, "an array, where the reward is a number"
        return first, second, "a few whole numbers" if one.is_choice else None
    # A constant action with a varying reward is a dull policy, but the usual order still speaks for it.
    dull = not (one.varies or other.boxed or other.is_choice) and (first.boxed or is_whole(first))
    if (dull or (one == other and not second_moves)) and row.place(row.now) == 0:
        return first, second, None
    raise either(first, second, "the action")


def _refuse_rivals(row: UnnamedRow, action: Slot, reward: Slot, others: list[Slot]) -> None:
    """Extras come last. One that stands among the usual slots could as well be the action or the reward."""
    starts_as_usual = row.after is not None and [row.place(slot) for slot in (row.now, action, reward, row.after)] == [
        0,
        1,
        2,
        3,
    ]
    usual_end = row.last_state if starts_as_usual or row.flag is None else max(row.last_state, row.place(row.flag.slot))
    for slot in others:
        if not slot.is_scalar:
            if row.place(slot) < row.last_state:
                raise either(action, slot, "the action")
        elif slot.column.dtype.kind != "b" and not counts_up(slot):
            is_next = row.place(slot) == max(row.place(reward), row.place(action)) + 1
            if is_next or row.place(slot) < usual_end:
                raise either(reward, slot, "the reward")


def _refuse_lookalike_flags(row: UnnamedRow, action: Slot, reward: Slot, others: list[Slot]) -> None:
    """An action or a reward of zeros and ones is told from a flag only by standing where it usually does."""
    as_flag = row.flags.get(action.label)
    if as_flag and as_flag.plausible and others and row.flag is None:
        raise either(action, others[0], "the action")
    as_flag = row.flags.get(reward.label)
    rivals = (
        [row.flag.slot] if row.flag else [slot for slot in others if slot.is_scalar and row.place(slot) < USUAL_SLOTS]
    )
    if as_flag is None or not as_flag.plausible or not rivals or (row.flag and row.flag.is_bool):
        return
    in_usual_order = row.place(row.now) == 0 and row.place(action) < row.place(reward)
    if not in_usual_order or (as_flag.is_mask and not as_flag.constant) or row.flag is None:
        raise either(reward, rivals[0], "the reward")
