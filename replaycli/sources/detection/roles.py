"""Turns the best choices of roles into readings, with a reason for each role, and the roles that are not scored."""

import re
from dataclasses import replace
from itertools import islice

import numpy as np

from replaycli.errors import InputError, LayoutError
from replaycli.schema import Array
from replaycli.sources import names
from replaycli.sources.agents import share_members
from replaycli.sources.detection import priors
from replaycli.sources.detection.readings import Reading, Reason, map_text
from replaycli.sources.detection.scoring import LETTERS, Choice, ranked_choices
from replaycli.sources.detection.slots import Slots
from replaycli.sources.facts import column_name
from replaycli.sources.layout import MOVED, NUMBERED
from replaycli.sources.names import (
    DONES,
    DROPPED,
    END_ROLES,
    MASKS,
    TERMINAL_ROLES,
    USUAL_SLOTS,
    VIOLATION_WORDS,
    role_of,
)
from replaycli.sources.steps import Steps, check_lengths
from replaycli.sources.tables.builder import LIST_LABEL
from replaycli.sources.tables.table import holds_infos
from replaycli.sources.wholes import has_parts

MOST_READINGS = 12
# Labels of columns that may flag the rows with a violation.
FLAG_WORDS = re.compile(rf"^beside_|pos_?idx|{VIOLATION_WORDS.pattern}")


def assign_roles(reading: Reading, *, complete: bool, believe_names: bool) -> list[Reading]:
    """A reading for each of the likeliest distinct choices of roles, best first. `complete` roles get no others."""
    slots = Slots(reading, complete=complete)
    for slot in slots.table.slots.values() if slots.by_position else ():
        # A value that can't be used may be in any of the usual slots.
        if slot.ragged and slot.label not in slots.fixed:
            raise InputError(f"{column_name(slot.label)} is ragged: {slot.unusable}")
        if slot.label in slots.order[:USUAL_SLOTS] and not holds_infos(slot):
            check_lengths(slot, None, reading.layout)
    choices = ranked_choices(slots, believe_names=believe_names or complete)
    if not choices and (absent := [role for role in ("observations", "actions") if role not in slots.label_of]):
        if slots.given:
            raise LayoutError(f"--map does not say which slot holds the {absent[0]}")
    elif not choices:
        # A column that can't be used has one of those roles, and this says why.
        Steps(slots.table, replace(reading.layout, columns=tuple(slots.fixed.items())))
    by_outcome: dict[object, Choice] = {}
    distinct = islice((one for one in choices if by_outcome.setdefault(one.outcome, one) is one), MOST_READINGS)
    # One that nothing supports does not give way to a worse one that something does.
    reading = replace(reading, supported=reading.supported and bool(choices) and choices[0].supported)
    source = "the layout" if complete else "--map"
    return [_as_reading(reading, choice, choices if choice is choices[0] else [], source) for choice in distinct]


def _as_reading(reading: Reading, choice: Choice, rivals: list[Choice], source: str) -> Reading:
    slots, states, flag = choice.slots, choice.states, choice.flag
    found = {label: (role, _reason(label, choice, rivals, source)) for label, role in choice.roles.items()}
    found |= _further_roles(choice) if slots.by_position else {}
    taken = {role for roles, _ in found.values() for role in roles.split("+")}
    # gym's TimeLimit wrapper reports in the info dict, as safe-RL environments long did.
    for role, applies in {"timeouts": not slots.bandit, "costs": reading.layout.order != NUMBERED}.items():
        if applies and role not in taken and (label := _label_in_infos(choice, role)):
            found[label] = (role, Reason("its name"))
    labels = [label for label in dict.fromkeys([*slots.table.slots, *found]) if label in found]
    reading = reading.with_layout(choice.prior, choice.evidence, columns=tuple((one, found[one][0]) for one in labels))
    if flag and slots.fixed.get(flag.slot.label, flag.role) != flag.role:
        value = int(flag.role != MASKS)
        reading = reading.with_fact("against_name", column=flag.slot.label, value=value, other=1 - value)
    if states.backwards and states.after:
        now, after = states.now.label, states.after.label
        swapped = reading.with_roles({now: "next_observations", after: "observations"})
        reading = reading.with_fact("swapped", now=now, after=after, map=map_text(swapped))
    return replace(
        reading,
        supported=reading.supported and choice.supported,
        reasons={label: reason for label, (_, reason) in found.items()},
        by_position=slots.by_position,
        lag=states.lag,
    )


def _label_in_infos(choice: Choice, role: str) -> str | None:
    """The member of a dict without a role that has this role's name. Each agent may have a dict of its own."""
    named = [label for label, own in choice.roles.items() if own in names.INFO_NAMES]
    labels = [*named, *(one.label for one in choice.slots.free if one.label not in choice.roles)]
    for slot in (one for one in map(choice.slots.table.slot, labels) if one and not one.per_episode):
        for key in dict.fromkeys(suffix.rpartition("/")[2] for suffix in slot.parts):
            is_named = (
                names.stem(key) in ("cost", "costsum") and holds_infos(slot)
                if role == "costs"
                else role_of(key) == role
            )
            if not is_named or (one := choice.slots.table.slot(f"{slot.label}/{key}")) is None:
                continue
            is_own = "" in one.parts or share_members(one, choice.action.slot)
            if one.is_number or (role == "costs" and has_parts(one, role) and is_own and not one.is_padded):
                return one.label
    return None


def _reason(label: str, choice: Choice, rivals: list[Choice], source: str) -> Reason:
    """Why a column has its role. It is a guess if, without the priors, giving it to another slot is as good."""
    slots, states, role = choice.slots, choice.states, choice.roles[label]
    if slots.fixed.get(label) == role:
        return Reason(source if label in slots.given else slots.table.known_roles.get(label, ("", "its name"))[1])
    related = set(TERMINAL_ROLES if role in TERMINAL_ROLES else [role])
    close = [one for one in rivals if one.evidence > choice.evidence - priors.LEAD and one.outcome != choice.outcome]
    guessed = any(one.roles.get(label) != role and related & set(one.roles.values()) for one in close)
    slot = slots.profiles[label]
    guessed |= bool(slot.traits & {"uneven", "uneven_end"}) and role == "actions"
    if role == "observations" and slots.bandit:
        return Reason("stands where it usually does", True)
    if role in ("observations", "next_observations"):
        return Reason(states.reasons()[role != "observations"], guessed or not states.chained)
    if role in END_ROLES:
        flag = states.flag(slot.whole(role) or slot, role if role in LETTERS else "timeouts")
        return Reason(flag.reason(), guessed or flag.on_breaks <= 0 or role not in LETTERS or label in slots.fixed)
    if guessed or not slots.by_position:
        return Reason("stands where it usually does" if slots.by_position else "the only values left", True)
    if role == "actions" and (share := states.influence(slot)) > 1 - priors.MOST:
        return Reason(f"explains {share:.0%} of a change in the state")
    if role == "rewards" and not slot.slot.is_scalar:
        return (
            Reason("one number for each agent") if choice.has_agents else Reason("stands where it usually does", True)
        )
    return Reason("one number a row" if role == "rewards" else "no other slot fits")


def _further_roles(choice: Choice) -> dict[str, tuple[str, Reason]]:
    """(role, reason) by label for the extras that hold the next action, the next value of another extra, or a cost."""
    slots, found = choice.slots, dict[str, tuple[str, Reason]]()
    extras = [slot for slot in slots.free if slot.label not in choice.roles]
    actions = [slots.states(choice.action, slot) for slot in extras if slots.is_next_action(slot, choice.action)]
    for pair in [*(pair for pair in actions[:1] if pair.chained and pair.lag == 1), *choice.further_pairs]:
        name = "next_actions" if pair.now is choice.action else f"next_slot_{pair.now.label}".replace(":", "_")
        if pair.after and not found.keys() & {pair.now.label, pair.after.label}:
            found[pair.after.label] = (name, Reason(pair.reasons()[1]))
    for slot in [slot for slot in extras if slots.is_propensity(slot, choice.action)][:1]:
        found[slot.label] = ("propensity", Reason("lies above 0 and up to 1", True))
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


def with_rare_rows(reading: Reading) -> Reading | None:
    """Reads a buffer that flags its rare rows, or keeps them in a second list. With violations, its reward is a cost.

    None if the reading takes two unnamed lists for a partition, and their rewards don't set them apart.
    """
    layout, table, roles = reading.layout, reading.table, dict(reading.layout.columns)
    labels = [label for label in table.slots if label not in roles and FLAG_WORDS.search(label.lower())]
    if not (layout.partition or (labels and not table.named)):
        return reading
    reward = table.slots.get(layout.label_of("rewards") or "")
    signal = reward.column[:].reshape(-1) if reward and reward.is_scalar else None
    if layout.partition:
        return _with_rare_list(reading.with_layout(order=MOVED), signal)
    return reading if signal is None else _with_violation_flags(reading, signal, labels)


def _with_rare_list(reading: Reading, signal: Array | None) -> Reading | None:
    layout, table = reading.layout, reading.table
    rare, is_named = table.slots[LIST_LABEL].column[:], not layout.partition.isdigit()
    could_be_violations = not is_named or VIOLATION_WORDS.search(layout.partition.lower())
    if could_be_violations and signal is not None and ((signal > 0) == rare).all() and (signal >= 0).all():
        # Where all rows are violations, nothing shows whether a flag is done or a mask.
        flag = table.slots.get(layout.label_of(DONES) or "")
        is_unclear = reading.by_position and rare.all() and flag is not None and flag.column.dtype.kind == "f"
        reading = replace(reading, supported=reading.supported and not is_unclear)
        why = "0 in every row of the first list, and above 0 in the second"
        return _as_constraint(reading, LIST_LABEL, DROPPED, why)
    set_apart = signal is not None and 0 < rare.sum() < len(rare) and signal[rare].min() > signal[~rare].max()
    return reading if is_named or set_apart else None


def _with_violation_flags(reading: Reading, signal: Array, labels: list[str]) -> Reading:
    for label in labels:
        slot = reading.table.slots[label]
        if not slot.is_number or not np.isin(flags := slot.column[:].reshape(-1), (0, 1)).all():
            continue
        if (signal < 0).any() or (flags[signal > 0] == 0).any() or (flags.any() and not signal.any()):
            return reading.with_fact("flags_unmatched", column=label)
        # Flags may outlast the rows that they were set for.
        if stale := int((flags[signal == 0] != 0).sum()):
            reading = reading.with_fact("flags_stale", count=stale)
        why = "above 0 where the violation flags beside the rows are set"
        return _as_constraint(reading.with_layout(order=MOVED), label, "violation_flags" if stale else DROPPED, why)
    return reading


def _as_constraint(reading: Reading, flag: str, role: str, reason: str) -> Reading:
    """Makes the reward the cost too, unless there is one. The column `flag`, which showed that, gets `role`."""
    reasons = {**reading.reasons, flag: Reason("the costs say the same" if role == DROPPED else "kept as it is")}
    if reading.layout.label_of("costs") is None:
        label = reading.layout.label_of("rewards") or ""
        reasons[label] = Reason(reason)
        reading = reading.with_roles({label: names.CONSTRAINT}).with_fact("constraint", column=label)
    return replace(reading.with_roles({flag: role}), reasons=reasons)
