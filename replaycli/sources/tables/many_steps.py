"""Tells a record that holds a whole episode from one that holds a single step, of one or several environments."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from replaycli.reporting import Reporter
from replaycli.sources.names import roles_of
from replaycli.sources.tables.lanes import time_runs_along_rows
from replaycli.sources.tables.stacking import stack_slot
from replaycli.sources.values import children, form_of, is_filler, length_of, plain

# Fewer values than this, in a flat array of fixed length, are taken for a vector rather than for steps.
FEWEST_STEPS = 9
NEIGHBOURS = 64


def are_trajectories(records: list[Any], items: Sequence[Any], *, otherwise: bool = True) -> bool:
    """Judge `items` by a few of them, as plain `records`. `otherwise` is the answer where nothing decides."""
    members = [{key: plain(value) for key, value in children(record).items()} for record in records]
    sizes = [{key: size for key, value in record.items() if (size := length_of(value))} for record in members]
    roles = {role: keys[0] for role, keys in roles_of(members[0]).items()}
    longest = max(sizes, key=lambda size: max(size.values(), default=0))
    example = members[sizes.index(longest)]
    steps = longest.get(roles["actions"], 0) if "actions" in roles else max(longest.values(), default=0)
    # The members that could have a value for each step.
    series = [key for key, size in longest.items() if abs(size - steps) <= 1]
    if steps < 2 or len(series) < 2 or roles.get("observations", series[0]) not in series:
        return False

    of_vectors = any(isinstance(example[key], Mapping) or form_of(example[key][0:1][0]) != () for key in series)
    lengths_vary = all(len({size.get(key) for size in sizes}) > 1 for key in series[:2])
    one_length = len({longest[key] for key in series}) == 1
    has_other_members = len(series) < len(example)
    if "rewards" in roles and roles["rewards"] not in series:
        return of_vectors and lengths_vary
    if not roles and has_other_members and not (of_vectors and (lengths_vary or _could_be_padded(example, series))):
        return False
    long_enough = steps >= FEWEST_STEPS and ("rewards" in roles or (len(series) >= 3 and one_length))
    if not (of_vectors or lengths_vary or long_enough):
        return False
    if lengths_vary or has_other_members or not one_length:
        return True
    along_items = _time_runs_along(items, series)
    return otherwise if along_items is None else not along_items


def _could_be_padded(record: dict[str, Any], series: list[str]) -> bool:
    """An episode's arrays differ in shape and come with a length; a step's two states are alike, with a reward."""
    has_float = any(isinstance(value, float | np.floating) for value in record.values())
    return not has_float and len({form_of(record[key]) for key in series}) > 1


def _time_runs_along(items: Sequence[Any], series: list[str]) -> bool | None:
    neighbours = [children(plain(item)) for item in items[:NEIGHBOURS] if not is_filler(item)]
    slots = [stack_slot(key, [record.get(key) for record in neighbours], Reporter()) for key in series]
    columns = [part for slot in slots for part in slot.parts.values() if len(part.shape) > 1]
    return time_runs_along_rows(columns) if columns and all(slot.parts for slot in slots) else False
