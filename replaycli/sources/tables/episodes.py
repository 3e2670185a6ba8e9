"""Tables from episodes that each hold whole columns, of T or T + 1 values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from replaycli.errors import InputError
from replaycli.reporting import counted
from replaycli.schema import Array, absent_value
from replaycli.sources.columns import Column, annotate, constant, spliced
from replaycli.sources.facts import Fact, fact
from replaycli.sources.names import role_of, roles_of
from replaycli.sources.tables.stacking import NO_NUMBERS, kept_keys, series_slot, stack_slot
from replaycli.sources.tables.table import NOTHING, Slot, Table, bounds_of
from replaycli.sources.values import SEQUENCES, children, length_of, plain


def table_of_episodes(episodes: Sequence[Any]) -> Table:
    """One piece from each episode: a tuple or mapping of columns, and of values that hold for the whole episode."""
    facts: list[Fact] = []
    episodes = [plain(episode) for episode in episodes]
    named = isinstance(episodes[0], Mapping)
    records = [{key: plain(value) for key, value in children(episode).items()} for episode in episodes]
    members = {key: [record.get(key) for record in records] for key in kept_keys("", records, facts)}
    sizes = {
        key: np.array([-1 if (length := length_of(value)) is None else length for value in values])
        for key, values in members.items()
    }
    steps = _step_counts(sizes, named)
    if not steps.any():
        raise InputError("every episode is empty")
    slots = {}
    for key, values in members.items():
        # A column with a role must be in every episode.
        lacking = np.array([not role_of(key) and _is_nothing(value) for value in values])
        fits = np.isin(sizes[key] - steps, (0, 1))[~lacking]
        if 2 * fits.sum() > len(fits) or (role_of(key) and (sizes[key] > 1).any()):
            slots[key] = _joined_member(key, values, sizes[key], steps, lacking, facts)
        else:
            slot = stack_slot(key, values, facts, "episode {}".format)
            slots[key] = replace(slot.with_view(lambda column: np.repeat(column[:], steps, axis=0)), per_episode=True)
    if empty := int((steps == 0).sum()):
        facts.append(fact("empty_episodes", count=empty))
    description = f"{counted(len(episodes), 'episode')} of {counted(len(slots), 'named value' if named else 'slot')}"
    return Table(slots, bounds_of(steps), description, named, episodic=True, facts=tuple(facts))


def _step_counts(sizes: dict[str, Array], named: bool) -> Array:
    """Each episode's number of actions."""
    for key in roles_of(sizes).get("actions", []) if named else []:
        if (sizes[key] < 0).any():
            raise InputError(f"episode {int(sizes[key].argmin())} has no {key}")
        return sizes[key]
    whole = [size for size in sizes.values() if (size >= 0).all()]
    if not whole:
        raise InputError("the episodes do not hold the same members")
    longest = max(whole, key=lambda size: int(size.sum()))
    return min((size for size in whole if np.isin(longest - size, (0, 1)).all()), key=lambda size: int(size.sum()))


def _is_nothing(value: Any) -> bool:
    return value is None or (isinstance(value, (Mapping, *SEQUENCES)) and not value)


def _joined_member(key: str, values: list[Any], sizes: Array, steps: Array, lacking: Array, facts: list[Fact]) -> Slot:
    """One member of all episodes. `lacking` marks those that do without it."""
    own: list[Fact] = []
    slots = {n: series_slot(key, values[n], own, f"step {{}} of episode {n}".format) for n in np.flatnonzero(steps)}
    facts += _merged_facts(own)
    number, first = next(((n, slot) for n, slot in slots.items() if slot.parts), next(iter(slots.items())))
    spare = int(sizes[number] - steps[number])
    # Episodes may differ in the keys of a dict such as infos, but not in the parts of an observation or a tuple.
    is_open = bool(first.parts) and not role_of(key) and not any(one[1:2].isdigit() or not one for one in first.parts)
    owners = {suffix: n for n, slot in reversed(slots.items()) for suffix in slot.parts}
    suffixes = kept_keys(key, [slot.parts for slot in slots.values()], facts) if is_open else list(first.parts)
    models = {suffix: slots[owners[suffix]].parts[suffix] for suffix in suffixes}
    model = replace(first, parts=models)
    sizes = sizes.copy()
    for n, slot in slots.items() if first.parts else ():
        if lacking[n] or (is_open and slot.unusable == NO_NUMBERS and sizes[n] < 0):
            sizes[n] = max(steps[n] + spare, 0)
        if slot.unusable == NOTHING and sizes[n] > 0:
            # Every value of this episode is None.
            blank = {suffix: constant(0, one.dtype, (sizes[n], *one.shape[1:])) for suffix, one in models.items()}
            slots[n] = Slot(key, dict(blank), missing=np.ones(sizes[n], bool))
        elif is_open and slot.unusable in (None, NO_NUMBERS) and "" not in slot.parts and sizes[n] > 0:
            parts = {suffix: slot.parts.get(suffix) for suffix in models}
            filled = {
                one: _absent_column(models[one], sizes[n]) if part is None else part for one, part in parts.items()
            }
            slots[n] = replace(slot, parts=filled, unusable=None)
    for other, slot in slots.items():
        fault = None
        if slot.unusable and (slot.ragged or not first.parts):
            return slot
        if spare not in (0, 1) or sizes[other] - steps[other] != spare:
            fault = f"episode {other} has {max(sizes[other], 0)} of them for {steps[other]} steps"
        elif slot.shapes != model.shapes:
            fault = f"episode {other} holds {slot.describe()}, where episode {number} holds {first.describe()}"
        if fault:
            return Slot(key, unusable=fault, ragged=True)

    def shifted(by: int) -> Slot:
        parts = {
            suffix: spliced([(slot.parts[suffix], by, by + int(steps[n])) for n, slot in slots.items()])
            for suffix in models
        }
        if all(slot.missing is None for slot in slots.values()):
            return Slot(key, parts, boxed=first.boxed)
        masks = [np.zeros(sizes[n], bool) if slot.missing is None else slot.missing for n, slot in slots.items()]
        missing = np.concatenate([one[by : len(one) - spare + by] for one in masks])
        return Slot(key, parts, missing=missing if missing.any() else None, boxed=first.boxed)

    return replace(shifted(0), after=shifted(1) if spare else None)


def _absent_column(model: Column, rows: int) -> Column:
    fillers = constant(absent_value(model.dtype), model.dtype, (rows, *model.shape[1:]))
    return annotate(fillers, constant(True, bool, (rows,)))


def _merged_facts(facts: list[Fact]) -> list[Fact]:
    """The facts of many episodes, as one of each kind for each column, with their counts added up."""
    found: dict[tuple[str, str], Fact] = {}
    for one in facts:
        first = found.setdefault(key := (one.kind, one.data["column"]), one)
        if first is not one and "count" in one.data:
            found[key] = Fact(one.kind, {**first.data, "count": first.data["count"] + one.data["count"]})
    return list(found.values())
