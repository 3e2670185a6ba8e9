"""What the values of a slot of single numbers look like."""

from __future__ import annotations

import numpy as np

from replaycli.schema import Array
from replaycli.sources.columns import head
from replaycli.sources.tables.table import Slot

MOST_ROWS = 1_000_000


def numbers_of(slot: Slot) -> Array:
    return head(slot.column, MOST_ROWS).reshape(-1).astype(np.float64)


def is_constant(slot: Slot) -> bool:
    values = numbers_of(slot)
    return bool((values == values[0]).all())


def is_whole(slot: Slot) -> bool:
    return slot.column.dtype.kind in "biu"


def is_choice(slot: Slot) -> bool:
    """Whether it looks like a discrete action: several whole numbers, none negative, and no sparse reward."""
    values = numbers_of(slot)
    if not (is_whole(slot) or (values == np.round(values)).all()) or not 0 <= values.min() < values.max():
        return False
    return is_whole(slot) or bool(np.unique(values, return_counts=True)[1].max() < 0.9 * len(values))


def counts_up(slot: Slot) -> bool:
    """Whether it is a clock or a step counter."""
    if not slot.is_scalar:
        return False
    with np.errstate(invalid="ignore"):
        steps = np.diff(numbers_of(slot))
        rises = steps[steps > 0]
        return len(rises) > 0.7 * len(steps) > 0 and (slot.after is not None or bool(np.allclose(rises, rises[0])))


def is_a_counter(slot: Slot) -> bool:
    """Whether it numbers the steps or the episodes."""
    if not slot.is_scalar or slot.column.dtype.kind not in "iu":
        return False
    return counts_up(slot) or bool(np.isin(np.diff(numbers_of(slot)), (0, 1)).all())


def could_be_a_cost(slot: Slot) -> bool:
    """Never negative, and often 0. A priority or a probability is never 0."""
    if not slot.is_scalar:
        return False
    values = numbers_of(slot)
    return bool((values >= 0).all() and (values == 0).mean() >= 0.1) and not counts_up(slot)
