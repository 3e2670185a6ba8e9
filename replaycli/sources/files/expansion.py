"""Refuses loaded contents that stand for far more than their file holds, before anything walks through them.

Two bytes of a pickle, or one link in an HDF5 file, can repeat a value of any size, and repeats can be repeated.
"""

import math
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from replaycli.errors import InputError
from replaycli.limiting import how_to_raise, most_expanded_bytes, most_shared_values
from replaycli.sources.pickles.arrays import PickledArray
from replaycli.sources.pickles.stand_ins import Instance
from replaycli.sources.pickles.streaming.lists import LiftedList

# Deeper than any reader looks.
MOST_DEPTH = 100
SAMPLED_MEMBERS = 8
MOST_UNSAMPLED_KEYS = 64
ATOMS = (bool, int, float, str, bytes, type(None))


def check_expansion(contents: Any, read_bytes: int) -> None:
    """Apply the `sharing` and `expansion` limits. A sample clears most files at once; only a full count refuses."""
    most_values, most_bytes = most_shared_values(read_bytes), most_expanded_bytes(read_bytes)
    for sampled in (True, False):
        values, array_bytes = _SizeCounter(sampled=sampled).measure(contents, 0)
        if values <= most_values and array_bytes <= most_bytes:
            return
    if values > most_values:
        raise InputError(
            f"it reuses its values so heavily that {read_bytes:,} bytes stand for {values:,} values; "
            + how_to_raise("sharing")
        )
    raise InputError(
        f"its {read_bytes:,} bytes stand for {array_bytes / 1e6:,.0f} MB of arrays, which are repeated or compressed; "
        + how_to_raise("expansion")
    )


class _SizeCounter:
    """Counts the values and the bytes of arrays as if every repeat were written out, but visits each only once."""

    def __init__(self, *, sampled: bool) -> None:
        self._sampled = sampled
        # The value is kept, so that its id stays its own. No size means that it leads into a cycle, or is under way.
        self._known: dict[int, tuple[Any, tuple[int, int] | None]] = {}
        self._cycles = 0

    def measure(self, value: Any, depth: int) -> tuple[int, int]:
        if isinstance(value, ATOMS) or depth > MOST_DEPTH:
            # Bytes may be the data of an array, or a compressed frame.
            return 1, len(value) if isinstance(value, bytes) else 0
        if id(value) in self._known:
            size = self._known[id(value)][1]
            # Objects that refer to each other, as an agent and its world do, are no rows, and count once.
            self._cycles += size is None
            return size or (1, 0)
        members = _members(value)
        if members is None:
            return 1, _array_bytes(value)
        self._known[id(value)], cycles = (value, None), self._cycles
        is_long = len(members) > (MOST_UNSAMPLED_KEYS if isinstance(value, dict) else 2 * SAMPLED_MEMBERS)
        chosen = members[:: len(members) // SAMPLED_MEMBERS] if self._sampled and is_long else members
        values = array_bytes = 0
        for member in chosen:
            more_values, more_bytes = self.measure(member, depth + 1)
            values, array_bytes = values + more_values, array_bytes + more_bytes
        count = len(chosen) or 1
        size = 1 + values * len(members) // count, array_bytes * len(members) // count
        if cycles == self._cycles:
            self._known[id(value)] = value, size
        return size


def _members(value: Any) -> Sequence[Any] | None:
    if isinstance(value, list | tuple | LiftedList):
        return value
    if isinstance(value, dict | deque):
        return list(value.values() if isinstance(value, dict) else value)
    if isinstance(value, Instance):
        return value.args, value.attributes or value.state, value.items, value.entries
    # A damaged array is refused later, and only if it is needed.
    with suppress(InputError):
        if isinstance(value, PickledArray) and value.dtype.kind == "O":
            return value.data if isinstance(value.data, LiftedList) else list(value.to_array().flat)
    return None


def _array_bytes(value: Any) -> int:
    with suppress(InputError):
        if isinstance(dtype := getattr(value, "dtype", None), np.dtype):
            rows, *row = value.shape or (1,)
            # Even rows that hold nothing get flags and numbers.
            return int(rows * max(math.prod(row) * dtype.itemsize, 1))
    return 0
