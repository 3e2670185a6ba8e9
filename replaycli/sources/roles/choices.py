"""The refusal for an undecided table: what its slots hold, and the --map options that could be right."""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from itertools import combinations, islice

import numpy as np

from replaycli.sources.columns import head
from replaycli.sources.names import roles_of
from replaycli.sources.roles.flags import judge_flag
from replaycli.sources.roles.states import chained_pairs, twins
from replaycli.sources.roles.traits import could_be_a_cost
from replaycli.sources.tables.packed import PACKED, is_packed
from replaycli.sources.tables.table import Slot, Table, called

MOST_CHOICES = 6
MOST_TRIED = 2000
MOST_SHOWN_SLOTS = 24
USUAL_ORDER = ("obs", "action", "reward", "done", "mask")


def refusal(table: Table, doubt: str) -> str:
    slots = list(table.slots.values())[:MOST_SHOWN_SLOTS]
    width = max((len(called(slot.label)) for slot in slots), default=0)
    lines = [f"can't tell what is what in {table.layout}: {doubt}."]
    lines += [f"  {called(slot.label):{width}}  {slot.describe():20}  {_glimpse(slot)}".rstrip() for slot in slots]
    lines.append(
        "Say which is which. In --map, done is 1 where an episode ends, mask is 0 there, and - leaves a slot out:"
    )
    lines += [f"  --map {shlex.quote(choice)}" for choice in _choices(table)]
    return "\n".join(lines)


def _glimpse(slot: Slot) -> str:
    if not slot.parts:
        return slot.unusable or ""
    values = head(slot.column, 1000).astype(np.float64)
    levels = np.unique(values)
    if len(levels) <= 4:
        return "values " + ", ".join(f"{level:.3g}" for level in levels)
    return f"from {levels[0]:.3g} to {levels[-1]:.3g}"


def _choices(table: Table) -> list[str]:
    if is_packed(table):
        width = table.slots[PACKED].column.shape[1]
        return [
            f"obs=0:{width - 1},action={width - 1}",
            *([f"obs=0:{width - 2},action={width - 2},reward={width - 1}"] if width > 2 else []),
        ]
    slots = [slot for slot in table.slots.values() if slot.label not in table.settled]
    if table.named:
        return _named_choices(table, slots)
    slots = [slot for slot in slots if slot.label[0].isdigit()]
    ranked = sorted(islice(_assignments(table, slots), MOST_TRIED), key=lambda names: _oddness(names, slots))
    if any(":" in slot.label for slot in slots):
        texts = [",".join(f"{name}={label}" for label, name in names.items()) for names in ranked]
    else:
        texts = [",".join(names.get(slot.label, f"slot_{slot.label}") for slot in slots) for names in ranked]
    # One leftover number is most often a cost.
    texts[1:1] = [text.replace(spare[0], "cost") for text in texts[:1] if (spare := _spare_numbers(text, slots))]
    fallback = ",".join(("obs", "action", *(f"slot_{n}" for n in range(2, len(slots)))))
    return list(dict.fromkeys(texts))[:MOST_CHOICES] or [fallback]


def _spare_numbers(text: str, slots: list[Slot]) -> list[str]:
    return [f"slot_{slot.label}" for slot in slots if could_be_a_cost(slot) and f"slot_{slot.label}" in text.split(",")]


def _named_choices(table: Table, slots: list[Slot]) -> list[str]:
    known = {role: labels[0] for role, labels in roles_of(slot.label for slot in slots).items()}
    free = [slot.label for slot in slots if slot.parts and slot.label not in known.values()]
    if "observations" in known and "actions" in known:
        flags = [known[role] for role in ("terminals", "dones", "masks") if role in known]
        states = [known[role] for role in ("observations", "next_observations") if role in known]
        orders = [f"obs={one},next_obs={other}" for one, other in (states, states[::-1])] if len(states) == 2 else []
        return [f"{sense}={flag}" for flag in flags[:1] for sense in ("done", "mask")] + orders
    states = [known["observations"]] if "observations" in known else free
    actions = [known["actions"]] if "actions" in known else free
    pairs = [f"obs={state},action={action}" for state in states for action in actions if state != action]
    return pairs[:MOST_CHOICES] or ["obs=KEY,action=KEY"]


def _assignments(table: Table, slots: list[Slot]) -> Iterator[dict[str, str]]:
    usable = [slot for slot in slots if slot.parts]
    flags = {slot.label: flag for slot in usable if (flag := judge_flag(slot, table, None))}
    pairs: list[tuple[Slot, Slot | None]] = [(pair.now, pair.after) for pair in chained_pairs(usable)[:1]]
    alike = sorted(twins(usable), key=lambda pair: pair[0].is_scalar)
    pairs = pairs or [pair for pair in alike if pair[0].is_scalar == alike[0][0].is_scalar]
    for now, after in pairs or [(slot, None) for slot in usable[:2]]:
        states = {now.label: "obs"} | ({after.label: "next_obs"} if after else {})
        rest = [slot for slot in usable if slot.label not in states]
        for action in rest:
            numbers = [slot for slot in rest if slot is not action and slot.is_scalar]
            for reward in [*(slot for slot in numbers if slot.column.dtype.kind != "b"), None]:
                base = states | {action.label: "action"} | ({reward.label: "reward"} if reward else {})
                yield base
                for label in flags.keys() - base.keys():
                    yield base | {label: "mask" if flags[label].is_mask else "done"}
                    if not flags[label].plausible:
                        yield base | {label: "done" if flags[label].is_mask else "mask"}


def _oddness(names: dict[str, str], slots: list[Slot]) -> tuple[int, int, list[int]]:
    """Fewer unexplained slots first, then fewer departures from the usual order."""
    ranks = [USUAL_ORDER.index(names[slot.label]) for slot in slots if names.get(slot.label) in USUAL_ORDER]
    places = [place for place, slot in enumerate(slots) if slot.label in names]
    # A bool is the likeliest flag, and is seldom a mask.
    bools = [names.get(slot.label) for slot in slots if slot.parts and slot.column.dtype.kind == "b"]
    departures = sum(one > other for one, other in combinations(ranks, 2)) + (bool(bools) and "done" not in bools)
    return -len(names), departures, places
