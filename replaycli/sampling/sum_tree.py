"""Draws slots in proportion to their masses, a whole batch at a time."""

from __future__ import annotations

import math

import numpy as np

from replaycli.errors import SamplingError
from replaycli.schema import Array

FAN_BITS = 4
FAN = 1 << FAN_BITS
MOST_TOP_NODES = 1 << 10
REGION_BITS = 10
MOST_STALE_SETS = 64
# A product with these is several times as fast as `cumsum` or `sum` along short rows.
_PREFIXES = np.tril(np.ones((FAN, FAN)))
_ONES = np.ones(FAN)


class SumTree:
    """A mass for each slot, with sums over 16, 256, ... slots above them. It takes 8.6 bytes a slot.

    A sum is always recomputed from its children, so no error builds up. A slot of mass 0 is never drawn.
    """

    def __init__(self, masses: Array) -> None:
        self._levels = [_padded(masses, 1 << REGION_BITS)]
        self.masses = self._levels[0]
        self.count = int(np.count_nonzero(masses))
        """How many slots have a mass."""
        nodes = max(len(masses), 1)
        with np.errstate(over="ignore"):
            while nodes > MOST_TOP_NODES:
                nodes = -(-nodes // FAN)
                self._levels.append(_padded(self._levels[-1].reshape(-1, FAN)[:nodes] @ _ONES, FAN))
        self._top_nodes = nodes
        self._running: Array | None = None
        self._stale: list[Array] = []
        self._least = _Least(self.masses)

    @property
    def total(self) -> float:
        return float(self._running_sums()[-1])

    @property
    def smallest(self) -> float:
        """The smallest mass above 0."""
        self._running_sums()
        return self._least.value()

    def set(self, slots: Array, masses: Array) -> None:
        """A slot that is repeated must have the same mass each time. The sums follow at the next draw."""
        before = self.masses.take(slots)
        self.masses[slots] = masses
        if np.count_nonzero(before) + np.count_nonzero(masses) < 2 * len(slots):
            flipped = (before == 0) != (masses == 0)
            gained = dict(zip(slots[flipped].tolist(), (before[flipped] == 0).tolist(), strict=True))
            self.count += 2 * sum(gained.values()) - len(gained)
        self._running = None
        self._stale.append(slots.copy())
        if len(self._stale) > MOST_STALE_SETS:
            self._add_up()

    def draw(self, generator: np.random.Generator, size: int, *, replace: bool) -> Array:
        """Without replacement, each slot is drawn in proportion to its mass among those not drawn before it."""
        if not math.isfinite(self.total):
            raise SamplingError("the priorities, raised to alpha, add up to more than a float holds; scale them down")
        if replace:
            return self._descend(generator, size)
        return self._race(generator, size) if size * FAN > self.count else self._descend_distinct(generator, size)

    def _descend(self, generator: np.random.Generator, size: int) -> Array:
        # Each level gets its own random number, so no rounding is carried down towards an empty child.
        running, chances = self._running_sums(), generator.random((len(self._levels), size))
        nodes: Array = running.searchsorted(chances[0] * running[-1], "right")
        for level, chance in zip(self._levels[-2::-1], chances[1:], strict=True):
            prefixes = _PREFIXES @ level.reshape(-1, FAN).take(nodes, 0).T
            chance *= prefixes[-1]
            nodes <<= FAN_BITS
            nodes += np.add.reduce((prefixes <= chance).view(np.uint8), 0, np.uint8)
        return nodes

    def _descend_distinct(self, generator: np.random.Generator, size: int) -> Array:
        chosen = _firsts(self._descend(generator, size))
        if len(chosen) == size:
            return chosen
        found, masses = [chosen], []
        try:
            while missing := size - sum(map(len, found)):
                masses.append(self.masses.take(found[-1]))
                self.set(found[-1], np.zeros(len(found[-1])))
                found.append(_firsts(self._descend(generator, missing)))
        finally:
            for slots, kept in zip(found, masses, strict=False):
                self.set(slots, kept)
        return np.concatenate(found)

    def _race(self, generator: np.random.Generator, size: int) -> Array:
        """For a large share of the slots: each arrives after an exponential time, at a rate of its mass."""
        slots = np.flatnonzero(self.masses)
        times = -generator.gumbel(size=len(slots)) - np.log(self.masses.take(slots))
        return slots.take(np.argsort(times)[:size])

    def _running_sums(self) -> Array:
        if self._running is None:
            with np.errstate(over="ignore"):
                self._add_up()
                self._running = self._levels[-1][: self._top_nodes].cumsum()
        return self._running

    def _add_up(self) -> None:
        if not self._stale:
            return
        nodes = np.concatenate(self._stale)
        self._least.notice(nodes)
        for children, parents in zip(self._levels, self._levels[1:], strict=False):
            nodes >>= FAN_BITS
            parents[nodes] = children.reshape(-1, FAN).take(nodes, 0) @ _ONES
        self._stale = []


class _Least:
    """The smallest mass above 0. Only when its slot changes are the regions that changed since looked through."""

    def __init__(self, masses: Array) -> None:
        self._masses = masses
        self._by_region = np.full(len(masses) >> REGION_BITS, np.inf)
        self._changed = np.ones(len(self._by_region), bool)
        self._slot, self._value = 0, -1.0

    def notice(self, slots: Array) -> None:
        if not len(slots):
            return
        self._changed[slots >> REGION_BITS] = True
        masses = self._masses.take(slots)
        if not masses[lowest := masses.argmin()]:
            masses[masses == 0] = np.inf
            lowest = masses.argmin()
        if masses[lowest] <= self._value:
            self._slot, self._value = int(slots[lowest]), float(masses[lowest])

    def value(self) -> float:
        if self._masses[self._slot] != self._value:
            regions = self._masses.reshape(len(self._by_region), -1)
            changed = np.flatnonzero(self._changed)
            for start in range(0, len(changed), 256):
                some = changed[start : start + 256]
                masses = regions.take(some, 0)
                self._by_region[some] = masses.min(1, initial=np.inf, where=masses > 0)
            self._changed[:] = False
            region = int(self._by_region.argmin())
            self._value = float(self._by_region[region])
            self._slot = (region << REGION_BITS) + int((regions[region] == self._value).argmax())
        return self._value


def _padded(values: Array, multiple: int) -> Array:
    padded = np.zeros(-(-max(len(values), 1) // multiple) * multiple)
    padded[: len(values)] = values
    return padded


def _firsts(slots: Array) -> Array:
    """Without the repeats, in order."""
    distinct = dict.fromkeys(slots.tolist())
    return slots if len(distinct) == len(slots) else np.array(list(distinct), np.int64)
