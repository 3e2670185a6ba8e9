"""What the values of one slot look like, in the words that `habits.TRAITS` puts a price on."""

from __future__ import annotations

from functools import cached_property
from itertools import pairwise

import numpy as np

from replaycli.schema import Array
from replaycli.sources.columns import slices
from replaycli.sources.detection import habits
from replaycli.sources.detection.evidence import as_floats, on_one_scale, sample
from replaycli.sources.steps import is_set, odd_rows
from replaycli.sources.tables.table import Slot


def traits_if(**conditions: object) -> frozenset[str]:
    return frozenset(trait for trait, holds in conditions.items() if holds)


class Profile:
    """A slot and its first `rows` rows. A `packed` one was cut from an array, so its type says nothing."""

    def __init__(self, slot: Slot, rows: int | None = None, *, packed: bool = False) -> None:
        self.slot, self.label, self.packed, self._rows = slot, slot.label, packed, rows
        self.is_number = slot.is_scalar and not (slot.per_episode or slot.after)

    @cached_property
    def values(self) -> Array:
        return sample(self.slot, self._rows)

    @cached_property
    def present(self) -> Array:
        return np.ones(len(self.values), bool) if self.slot.missing is None else ~self.slot.missing[: len(self.values)]

    @cached_property
    def share_set(self) -> float | None:
        """If it could be a flag, the share of all rows that hold 1, or a discount, rather than 0."""
        if not self.slot.is_scalar:
            return None
        values, rows = self.values[:, 0], self.slot.column.shape[0]
        most_odd = max(habits.FAULTY * rows, rows >= 2 * habits.FEW_ROWS)
        if len(np.unique(values[is_set(values)])) > 1 or ((values != 0) & ~is_set(values)).sum() > most_odd:
            return None
        if (odd := len(odd_rows(self.slot))) > most_odd:
            return None
        return sum(int(is_set(block).sum()) for _, block in slices(self.slot.column)) / (rows - odd)

    def marks(self, *, inverted: bool = False) -> Array:
        """The sampled rows that it marks as a flag."""
        return np.asarray((self.values[:, 0] == 0 if inverted else is_set(self.values[:, 0])) & self.present)

    @cached_property
    def constant(self) -> float | None:
        """Its one value, if it is one number that never changes."""
        same = self.slot.is_scalar and (self.values == self.values[0]).all() and self.share_set in (None, 0, 1)
        return float(self.values[0, 0]) if same else None

    @cached_property
    def content(self) -> object:
        """Equal for two slots that hold the same numbers."""
        return (as_floats(self.values).tobytes(), self.share_set) if self.slot.is_scalar else self.label

    @cached_property
    def traits(self) -> frozenset[str]:
        slot, kind = self.slot, self.slot.column.dtype.kind
        general = traits_if(spare=slot.after, group=list(slot.parts) != [""], steady=slot.per_episode)
        if not slot.is_scalar:
            even = [on_one_scale(*pair) for pair in pairwise(self.values.T)] if self.packed else [True]
            return general | traits_if(
                matrix=len(slot.shapes.get("", ())) == 2,
                whole_vector=kind in "iu" and not self.packed,
                uneven=not all(even[:-1]),
                uneven_end=not even[-1],
            )
        values, share = as_floats(self.values[:, 0]), self.share_set
        whole, many = bool((values == np.round(values)).all()), len(values) >= habits.FEW_ROWS
        binary, bare = share is not None and 0 < share < 1, not (self.packed or slot.boxed)
        rises = (steps := np.diff(values))[steps > 0]
        counts_steps = len(rises) > (1 - habits.RARE) * len(steps) and np.allclose(rises, rises[:1])
        counts_episodes = kind in "iu" and len(rises) > 1 and steps.min() >= 0
        has_favourite = np.unique(values, return_counts=True)[1].max() >= habits.MOST * len(values)
        return general | traits_if(
            bool=kind == "b",
            number=kind != "b" and not self.packed,
            floated=kind == "f" and whole and bare,
            real=not whole and bare,
            signed=whole and values.min() < 0 and not slot.boxed,
            discrete=(discrete := many and whole and values.min() >= 0 and not has_favourite),
            choices=discrete and kind in "iu",
            counter=many and not binary and (counts_steps or counts_episodes),
            constant=many and self.constant is not None,
            ones=many and self.constant == 1,
            setting=many and self.constant not in (None, -1, 0, 1),
            blank=self.packed and self.constant == 0,
            binary=binary,
            rare=many and binary and (share or 0) < habits.RARE,
            mostly=many and binary and (share or 0) > 1 - habits.RARE,
            faulty=share is not None and len(odd_rows(slot)),
        )
