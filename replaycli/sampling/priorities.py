"""A sampler's raw priorities, and the sum trees that follow from them."""

import numpy as np

from replaycli.sampling.sum_tree import SumTree
from replaycli.schema import Array

# Well above the subnormal numbers, where a share of a sum can round up to all of it.
LEAST_MASS = 1e-290


class Priorities:
    """One tree for each side of a population. A slot has a mass in the tree that `sides` names, and in none for -1.

    `raw` and `sides` may be changed in place, if `reweigh` is then told where.
    """

    def __init__(self, raw: Array, sides: Array, side_count: int, alpha: float) -> None:
        self.raw, self.sides = raw, sides
        self._side_count = side_count
        self.reweigh_all(alpha)

    def reweigh_all(self, alpha: float | None = None) -> None:
        self._alpha: float = self._alpha if alpha is None else alpha
        masses = masses_of(self.raw, self._alpha)
        self.trees = [SumTree(np.where(self.sides == side, masses, 0)) for side in range(self._side_count)]

    def assign(self, slots: Array, raw: Array) -> None:
        """Of a repeated slot, the last priority counts."""
        self.raw[slots] = raw
        masses = masses_of(raw, self._alpha)
        # Rows that have a mass already are on the tree's side, which saves looking that up.
        if self._side_count > 1 or not self.trees[0].change(slots, masses):
            self._set(slots, masses)

    def reweigh(self, slots: Array) -> None:
        """Bring the trees up to date with these slots' `raw` and `sides`."""
        self._set(slots, masses_of(self.raw.take(slots), self._alpha))

    def _set(self, slots: Array, masses: Array) -> None:
        sides = self.sides.take(slots)
        for side, tree in enumerate(self.trees):
            tree.set(slots, np.where(sides == side, masses, 0.0))


def masses_of(raw: Array, alpha: float) -> Array:
    """raw**alpha, to which each row's chance is in proportion. A mass that could make a sum overflow is infinite."""
    masses: Array
    # With everyday numbers, the guards below would cost more than the powers.
    if len(raw) and alpha < 5 and raw.item(raw.argmin()) > 1e-50 and raw.item(raw.argmax()) < 1e50:
        masses = raw**alpha
        return masses
    with np.errstate(over="ignore", under="ignore"):
        masses = np.maximum(raw**alpha, LEAST_MASS)
    masses[masses > 1 / LEAST_MASS] = np.inf
    # Also for an alpha of 0, a stored zero has no mass.
    masses[raw == 0] = 0
    return masses
