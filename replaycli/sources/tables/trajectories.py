"""Tables from episodes that each hold whole columns, of T or T + 1 values, perhaps padded."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from replaycli.errors import InputError, LayoutError
from replaycli.reporting import Reporter, counted
from replaycli.schema import Array
from replaycli.sources.columns import Column, Spliced
from replaycli.sources.names import DONES, LENGTH_NAMES, role_of, roles_of, squashed
from replaycli.sources.tables.stacking import series_slot, stack_slot
from replaycli.sources.tables.table import NOTHING, Pieces, Slot, Table, bounds_of, called
from replaycli.sources.values import children, length_of, plain

VALIDITY_NAMES = ("valid", "valids", "filled", "attentionmask", "paddingmask", "validmask")


def table_of_trajectories(episodes: Sequence[Any]) -> Table:
    """One piece from each episode: a tuple or mapping of columns, and of values that hold for the whole episode."""
    remarks = Reporter()
    episodes = [plain(episode) for episode in episodes]
    named = isinstance(episodes[0], Mapping)
    records = [{key: plain(value) for key, value in children(episode).items()} for episode in episodes]
    keys = list(dict.fromkeys(key for record in records for key in record))
    members = {key: [record.get(key) for record in records] for key in keys}
    sizes = {
        key: np.array([-1 if (length := length_of(value)) is None else length for value in values])
        for key, values in members.items()
    }
    steps = _steps(sizes, named)
    series = {
        key: _series(key, members[key], remarks)
        for key in keys
        if np.isin(sizes[key] - steps, (0, 1)).mean() > 0.5 or (role_of(key) and (sizes[key] > 1).any())
    }
    constants = {key: stack_slot(key, members[key], remarks, "episode {}".format) for key in keys if key not in series}
    lengths, length_key = _unpadded_lengths(series, constants, sizes, steps, remarks)

    slots = {}
    for key in keys:
        if key in series:
            slots[key] = _join(key, series[key], sizes[key] - steps, lengths)
        elif key != length_key:
            slots[key] = _spread_over_rows(constants[key], lengths)
    if not lengths.any():
        raise InputError("every episode is empty")
    if empty := int((lengths == 0).sum()):
        remarks.note(f"skipped {counted(empty, 'episode')} with no steps")
    layout = f"{counted(len(episodes), 'episode')} of {counted(len(keys), 'named value' if named else 'slot')}"
    return Table(slots, bounds_of(lengths), layout, named, Pieces.EPISODES, remarks)


def _steps(sizes: dict[str, Array], named: bool) -> Array:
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


def _series(key: str, values: list[Any], remarks: Reporter) -> list[Slot]:
    """One slot for each episode. What holds for all of them is remarked once."""
    own = Reporter()
    slots = [
        series_slot(key, value, own, f"step {{}} of episode {number}".format) for number, value in enumerate(values)
    ]
    for warning in dict.fromkeys(warning.partition(": ")[0] for warning in own.warnings):
        remarks.warn(next(full for full in own.warnings if full.startswith(warning)))
    if own.notes:
        remarks.note(f"in some episodes, {own.notes[0]}")
    return slots


def _unpadded_lengths(
    series: dict[str, list[Slot]], constants: dict[str, Slot], sizes: dict[str, Array], steps: Array, remarks: Reporter
) -> tuple[Array, str | None]:
    """How many steps of each episode are data, and the member that says so."""
    for key, slots in series.items():
        if squashed(key) in VALIDITY_NAMES and all(slot.is_scalar for slot in slots):
            valid = [slot.column[:].reshape(-1)[:most] != 0 for slot, most in zip(slots, steps, strict=True)]
            if all(flags[: flags.sum()].all() for flags in valid):
                return _noting_padding(np.array([flags.sum() for flags in valid]), steps, key, remarks), None
    for key, slot in constants.items():
        if (
            not slot.is_scalar
            or slot.column.dtype.kind not in "iu"
            or not (key.isdigit() or squashed(key).removesuffix("s") in LENGTH_NAMES)
        ):
            continue
        stated = slot.column[:].reshape(-1).astype(np.int64)
        if (stated == steps).all():
            return steps, key
        if not ((stated >= 0) & (stated <= steps + 1)).all() or (stated == steps + 1).all():
            continue
        shorter = [slots for name, slots in series.items() if (sizes[name] == steps).all()]
        longer = [slots for name, slots in series.items() if (sizes[name] == steps + 1).all()]
        # A length may count states, of which there is one more than steps.
        if longer and _is_padding(longer, stated, steps + 1) and _is_padding(shorter, stated - 1, steps, every=True):
            return _noting_padding(np.maximum(stated - 1, 0), steps, key, remarks), key
        if (stated <= steps).all() and (not key.isdigit() or _is_padding(shorter, stated, steps)):
            if longer and _is_padding(longer[:1], stated, steps + 1):
                _forget_final_values(longer, stated, steps)
            return _noting_padding(stated, steps, key, remarks), key
        if len(set(steps.tolist())) == 1:
            remarks.warn(
                f"{called(key)} could be each episode's length, but what lies past it is not blank, so it was kept"
            )
    return _without_blank_ends(series, steps, remarks), None


def _without_blank_ends(series: dict[str, list[Slot]], steps: Array, remarks: Reporter) -> Array:
    """Episodes of one size, with no stated length, may still end in steps where nothing at all is set."""
    # Without a vector among them, zeros may well be an action and its reward.
    telling = any(slots[0].width > 1 and slots[0].column.shape[0] == steps[0] for slots in series.values())
    if len(set(steps.tolist())) > 1 or not telling:
        return steps
    lengths = steps.copy()
    for number, size in enumerate(steps.tolist()):
        parts = [part for slots in series.values() for part in slots[number].parts.values() if part.shape[0] == size]
        if (
            parts
            and size
            and not any(part[size - 1 : size].any() for part in sorted(parts, key=lambda part: -len(part.shape)))
        ):
            used = np.flatnonzero(np.any([part[:].reshape(size, -1).any(axis=1) for part in parts], axis=0))
            lengths[number] = used[-1] + 1 if len(used) else 0
    if (lengths == steps).all():
        return steps
    remarks.warn(
        f"left out {counted(int((steps - lengths).sum()), 'step')} of zeros that end episodes, taken for padding"
    )
    return lengths


def _is_padding(members: list[list[Slot]], lengths: Array, sizes: Array, *, every: bool = False) -> bool:
    """Whether some member, or every one, is blank past each episode's length."""

    def blank(slots: list[Slot]) -> bool:
        return all(
            not np.nan_to_num(part[max(int(length), 0) : int(size)]).any()
            for slot, length, size in zip(slots, lengths, sizes, strict=True)
            for part in slot.parts.values()
        )

    return bool((lengths < sizes).any()) and bool(members) and (all if every else any)(map(blank, members))


def _forget_final_values(members: list[list[Slot]], lengths: Array, steps: Array) -> None:
    """Where the state after the last step is padding too, it is unknown rather than zero."""
    for slots in members:
        for number, (length, most) in enumerate(zip(lengths, steps, strict=True)):
            slots[number] = replace(slots[number], missing=np.arange(most + 1) >= length)


def _noting_padding(lengths: Array, steps: Array, key: str, remarks: Reporter) -> Array:
    if padding := int((steps - lengths).sum()):
        remarks.note(f"{called(key)} gives each episode's length: left out {counted(padding, 'step')} of padding")
    return lengths


def _join(key: str, slots: list[Slot], surplus: Array, lengths: Array) -> Slot:
    """One member of all episodes. `surplus` is how many more values than steps each episode has."""
    numbers = np.flatnonzero(lengths).tolist()
    if not numbers:
        return Slot(key, unusable=NOTHING)
    first = slots[numbers[0]]
    for number in numbers:
        slot, fault = slots[number], None
        if slot.unusable and (slot.ragged or not any(other.parts for other in slots)):
            return replace(slot, label=key)
        if surplus[number] not in (0, 1) or surplus[number] != surplus[numbers[0]]:
            fault = f"episode {number} has {lengths[number] + surplus[number]} of them for {lengths[number]} steps"
        elif slot.shapes != first.shapes:
            fault = f"episode {number} holds {slot.describe()}, where episode {numbers[0]} holds {first.describe()}"
        if fault:
            return Slot(key, unusable=fault, ragged=True)

    def shifted(by: int) -> dict[str, Column]:
        return {
            suffix: Spliced([(slots[number].parts[suffix], by, by + int(lengths[number])) for number in numbers])
            for suffix in first.parts
        }

    extra, missing = int(surplus[numbers[0]]), None
    if any(slots[number].missing is not None for number in numbers):
        holes = [_holes(slots[number], int(lengths[number]), extra, key) for number in numbers]
        missing = np.concatenate(holes)
    return Slot(key, shifted(0), shifted(1) if extra else None, missing, first.boxed)


def _holes(slot: Slot, length: int, extra: int, key: str) -> Array:
    if slot.missing is None:
        return np.zeros(length, bool)
    if extra and slot.missing[:length].any() and role_of(key) == "observations":
        raise LayoutError(f"{called(key)} holds None before the end of an episode")
    return slot.missing[extra : length + extra]


def _spread_over_rows(slot: Slot, lengths: Array) -> Slot:
    """A value of the whole episode, in each of its rows; a flag of how it ended, in the last."""
    if role_of(slot.label) in ("terminals", "timeouts", DONES) and slot.is_scalar:
        flags = np.zeros(int(lengths.sum()), slot.column.dtype)
        flags[np.cumsum(lengths)[lengths > 0] - 1] = slot.column[:].reshape(-1)[lengths > 0]
        return Slot(slot.label, {"": flags})
    repeated = slot.through(lambda column: np.repeat(column[:], lengths, axis=0))
    # An episode's total must not pass for each step's reward.
    return replace(repeated, per_episode=True)
