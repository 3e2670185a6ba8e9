"""The steps of stacking that go over all values, alike for a list in memory and for one that a pickle left on disk.

A lifted list takes each step once for each kind of value, and its examples may hold holes.
"""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import numpy as np

from replaycli.schema import Array
from replaycli.sources.pickles.arrays import PickledArray
from replaycli.sources.pickles.contents import is_generic
from replaycli.sources.pickles.stand_ins import Instance
from replaycli.sources.pickles.streaming.lists import LiftedList
from replaycli.sources.values import plain


def examples_of(values: Sequence[Any]) -> Sequence[Any]:
    """At least one value of each type, length and set of keys, in order of appearance."""
    return values.examples if isinstance(values, LiftedList) else values


def parts_of(values: Sequence[Any], pick: Callable[[Any], Any]) -> Sequence[Any]:
    return values.parts(pick) if isinstance(values, LiftedList) else list(map(pick, values))


def members_in(values: Sequence[Any], width: int) -> Sequence[Any]:
    """Those of sequences of one length, one after another."""
    if isinstance(values, LiftedList):
        return values.flattened(iter, width)
    return [member for value in values for member in value]


def flags_of(values: Sequence[Any], test: Callable[[Any], bool]) -> Array:
    return values.flags(test) if isinstance(values, LiftedList) else np.fromiter(map(test, values), bool, len(values))


def flagged(values: Sequence[Any], flags: Array) -> Sequence[Any]:
    if flags.all():
        return values
    return values.where(flags) if isinstance(values, LiftedList) else list(compress(values, flags.tolist()))


def unwrapped(example: Any) -> Any:
    """`plain`, for the objects whose contents don't depend on their values. An array is left as it is."""
    if isinstance(example, PickledArray):
        return example
    if isinstance(example, Instance):
        has_members = example.is_tuple or example.fields or example.items or example.entries
        is_record = type(example.state) is dict and example.state
        return (
            plain(example)
            if (is_record or (has_members and example.state is None)) and is_generic(example)
            else example
        )
    return plain(example)
