"""Roles for slots that have no names. Evidence decides; the usual order only breaks ties that the evidence allows."""

from __future__ import annotations

from replaycli.sources.evidence import found_among, nearness, sample
from replaycli.sources.roles.flags import judge_flag, stream_ends
from replaycli.sources.roles.role import Role, Roles, UndecidedError
from replaycli.sources.roles.states import NEAR, Pair, chained_pairs, unchained_pairs
from replaycli.sources.roles.traits import counts_up, is_a_counter
from replaycli.sources.roles.unnamed_flag import choose_flag
from replaycli.sources.roles.unnamed_outcomes import choose_action_and_reward, choose_cost
from replaycli.sources.roles.unnamed_row import USUAL_SLOTS, UnnamedRow, either
from replaycli.sources.tables.table import NOTHING, Slot, Table, called


def roles_by_position(table: Table, slots: list[Slot]) -> Roles:
    """Find the states, then the flag, then the action, the reward and the cost; or raise UndecidedError."""
    while len(slots) > USUAL_SLOTS and is_a_counter(slots[0]):
        slots = slots[1:]
    usable = [slot for slot in slots if slot.parts and not slot.per_episode]
    pairs = _pairs(usable)
    row = UnnamedRow([slot.label for slot in slots], *_states(usable, pairs))
    row.ends = stream_ends(table, row.now.parts, row.next_parts)
    row.rest = [slot for slot in usable if slot.label not in row.roles and not slot.after]
    judged = [judge_flag(slot, table, row.ends) for slot in row.rest if slot.label != table.signal]
    row.flags = {flag.slot.label: flag for flag in judged if flag}
    for pair in pairs[1:]:
        _set_aside(row, pair)
    choose_flag(row)
    choose_action_and_reward(row)
    choose_cost(row)
    _refuse_unreadable(row, slots)
    if pairs and not pairs[0].chained:
        _check_direction(row)
    return row.roles


def _pairs(slots: list[Slot]) -> list[Pair]:
    """The states first. A counter that chains does not outrank two vectors that are noised states."""
    chained = chained_pairs(slots)
    if any(slot.after for slot in slots) or (chained and (chained[0].now is slots[0] or not chained[0].now.is_scalar)):
        return chained
    return [*unchained_pairs(slots), *chained]


def _states(slots: list[Slot], pairs: list[Pair]) -> tuple[Slot, Slot | None, Roles]:
    if pairs:
        now, after, guessed = pairs[0].now, pairs[0].after, not pairs[0].chained
        successor = Role("observations", f"{called(after.label)} is its successor", guessed)
        return now, after, {now.label: successor, after.label: Role("next_observations", pairs[0].reason, guessed)}
    longer = [slot for slot in slots if slot.after]
    if states := [slot for slot in longer if not counts_up(slot)] or longer:
        role = Role("observations", "one more of them than steps in each episode", len(states) > 1)
        return states[0], None, {states[0].label: role}
    if len(slots) < 2 or any(slot.width >= slots[0].width for slot in slots[1:]):
        raise UndecidedError("no slot holds the next state, and none stands out as the state")
    values = sample(slots[0].parts)
    if nearness(values[:-1], values[1:]) >= NEAR:
        raise UndecidedError("no slot holds the next state, and no slot changes smoothly, as a state does")
    return slots[0], None, {slots[0].label: Role("observations", "first, widest, and changes smoothly", True)}


def _set_aside(row: UnnamedRow, pair: Pair) -> None:
    """A further pair is a latent state or the like, unless it is the action with the one before or after it."""

    def is_clear_flag(slot: Slot) -> bool:
        flag = row.flags.get(slot.label)
        return flag is not None and flag.plausible and (flag.is_bool or flag.marks_breaks)

    earlier, later = sorted((pair.now, pair.after), key=row.place)
    between = [slot for slot in row.rest if row.place(earlier) < row.place(slot) < row.place(later)]
    is_action = bool(between) and earlier is row.rest[0] and sum(not is_clear_flag(slot) for slot in between) < 2
    if not is_action and not earlier.is_scalar:
        row.assign(pair.after, f"next_slot_{pair.now.label}", pair.reason)
        row.rest = [slot for slot in row.rest if slot is not earlier and slot is not later]
    elif is_action or row.place(later) >= USUAL_SLOTS:
        if is_action and later is pair.after:
            row.assign(later, "next_actions", pair.reason)
        row.rest = [slot for slot in row.rest if slot is not later]


def _refuse_unreadable(row: UnnamedRow, slots: list[Slot]) -> None:
    """An action that is text would leave the reward to be taken for it."""
    last = max(row.labels.index(label) for label, role in row.roles.items() if role.name in ("actions", "rewards"))
    for slot in slots[:last]:
        if slot.unusable not in (None, NOTHING):
            raise UndecidedError(f"{called(slot.label)} stands among the usual slots, but {slot.unusable}")


def _check_direction(row: UnnamedRow) -> None:
    """Even among shuffled rows, a final state starts no row, while the state before it ends one."""
    if row.flag is None or row.after is None:
        return
    now, after = sample(row.now.parts), sample(row.after.parts)
    final = row.flag.marked[row.flag.marked < len(now)]
    if len(final) and found_among(after[final], now).mean() > 0.8 and found_among(now[final], after).mean() < 0.2:
        raise either(row.now, row.after, "the earlier state")
