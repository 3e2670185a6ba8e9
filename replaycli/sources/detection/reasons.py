"""Turns the best choices of roles into readings: with the roles that no other depends on, and the reason for each."""

from __future__ import annotations

from dataclasses import replace
from itertools import islice

from replaycli.errors import InputError, LayoutError
from replaycli.sources.detection import habits
from replaycli.sources.detection.reading import Reading, Reason
from replaycli.sources.detection.refusals import map_text
from replaycli.sources.detection.roles import LETTERS, Choice, choices_for
from replaycli.sources.detection.slots import Slots
from replaycli.sources.facts import called
from replaycli.sources.names import END_ROLES, MASKS, TERMINAL_ROLES, role_of
from replaycli.sources.steps import Steps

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
    close = [one for one in rivals if one.evidence > choice.evidence - habits.LEAD and one.outcome != choice.outcome]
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
    if role == "actions" and (share := states.influence(slot)) > 1 - habits.MOST:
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
    fits = cost.is_number and cost.values.min() >= 0 and (cost.values != 0).mean() <= habits.MOST
    fits = fits and "counter" not in cost.traits and choice.states.now.slot.shapes not in [s.slot.shapes for s in later]
    varies = cost.values.dtype.kind == "f" and cost.values.any() and not choice.states.is_steady(cost)
    if fits and (varies or (len(later) == 1 and not later[0].slot.is_scalar and "group" not in later[0].traits)):
        found[cost.label] = ("costs", Reason("follows the usual five, is never negative and often 0", True))
    return found
