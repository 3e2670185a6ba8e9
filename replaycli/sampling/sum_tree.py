"""Draws slots in proportion to their masses, a whole batch at a time."""

import inspect
import math

import numpy as np

from replaycli.errors import SamplingError
from replaycli.schema import Array

REGION_BITS = 10
MOST_PENDING = 64
FAN_BITS = 4
FAN = 1 << FAN_BITS
MOST_TOP_NODES = 1 << 12
MOST_TRIES_A_NODE = 5
MOST_STALE_SETS = 64
MOST_STALE_SLOTS = 1 << 12
# A product with this is several times as fast as `cumsum` along short rows.
_PREFIXES = np.tril(np.ones((FAN, FAN)))
# numpy would convert a plain integer on every use.
_FAN_SHIFT = np.array(FAN_BITS)
# Asking whether the rows are some other library's arrays would take about as long as adding them up.
_einsum = inspect.unwrap(np.einsum)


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
        while nodes > MOST_TOP_NODES:
            nodes = -(-nodes // FAN)
            self._levels.append(_padded(_sums(self._levels[-1].reshape(-1, FAN)[:nodes]), FAN))
        self._children = [level.reshape(-1, FAN) for level in self._levels]
        self._size = len(masses)
        self._total: float | None = None
        self._stale: list[Array] = []
        """The nodes of level 1 whose slots have changed."""
        self._least = TrackedMin(self.masses)
        # A draw can start at the top level or the one below, whose sums are few enough to keep their largest.
        self._starts = {height: TrackedMax(level) for height, level in list(enumerate(self._levels))[-2:] if height}

    @property
    def total(self) -> float:
        if self._total is None:
            self._update_sums()
            self._total = float(np.add.reduce(self._levels[-1]))
        return self._total

    @property
    def smallest(self) -> float:
        """The smallest mass above 0."""
        return self._least.value()

    def set(self, slots: Array, masses: Array) -> None:
        """Of a repeated slot, the last mass counts. The sums follow at the next draw."""
        if not len(slots):
            return
        had = self.masses.take(slots).astype(bool)
        if not masses.item(lowest := masses.argmin()):
            lowest = np.where(masses == 0, np.inf, masses).argmin()
        self._store(slots, masses, lowest)
        has = self.masses.take(slots).astype(bool)
        if len(flipped := (had != has).nonzero()[0]):
            gained = dict(zip(slots.take(flipped).tolist(), has.take(flipped).tolist(), strict=True))
            self.count += 2 * sum(gained.values()) - len(gained)

    def change(self, slots: Array, masses: Array) -> bool:
        """A quicker `set`, which does nothing and gives False unless all of the slots have a mass, and keep one."""
        if not len(slots) or not masses.item(lowest := masses.argmin()):
            return False
        if self.count < self._size and not (before := self.masses.take(slots)).item(before.argmin()):
            return False
        self._store(slots, masses, lowest)
        return True

    def draw(self, generator: np.random.Generator, size: int, *, replace: bool) -> Array:
        """`size` slots. Without replacement, each is drawn by its mass among those not drawn before it."""
        if not math.isfinite(self.total):
            raise SamplingError("the priorities, raised to alpha, are too large to add up; scale them down")
        if replace:
            return self._descend(generator, size)
        if size * FAN > self.count:
            return self._draw_by_gumbel(generator, size)
        return self._descend_distinct(generator, size)

    def _store(self, slots: Array, masses: Array, lowest: np.intp) -> None:
        """`lowest` is the place of the smallest of the masses above 0, if there are any."""
        self.masses[slots] = masses
        self._total = None
        self._stale.append(nodes := slots >> _FAN_SHIFT)
        self._least.update(nodes, slots.item(lowest), masses.item(lowest))
        if len(self._stale) > MOST_STALE_SETS or len(slots) > MOST_STALE_SLOTS:
            self._update_sums()

    def _descend(self, generator: np.random.Generator, size: int) -> Array:
        height, nodes = self._start(generator, size)
        # Each level gets its own random numbers, so no rounding is carried down towards an empty child.
        chances = generator.random((height, size))
        for level in range(height - 1, -1, -1):
            prefixes = _PREFIXES.dot(self._children[level].take(nodes, 0).T)
            nodes <<= _FAN_SHIFT
            nodes += np.add.reduce((prefixes <= chances[level] * prefixes[-1]).view(np.uint8), 0, np.uint8)
        return nodes

    def _start(self, generator: np.random.Generator, size: int) -> tuple[int, Array]:
        """A level, and nodes of it that are drawn in proportion to their sums.

        Sums over many slots tend to be alike. Rejection is then quicker than a search from the top, and as exact.
        """
        total = self.total
        for height, greatest in self._starts.items():
            level, peak = self._levels[height], greatest.value()
            if (tries := peak / total * len(level)) < MOST_TRIES_A_NODE:
                chances = generator.random((2, int((size + 2.5 * math.sqrt(size)) * tries)))
                nodes = (chances[0] * float(len(level))).astype(np.int64)
                if len(nodes := nodes.compress(chances[1] * peak < level.take(nodes))) >= size:
                    return height, nodes[:size]
        running = self._levels[-1].cumsum()
        return len(self._levels) - 1, running.searchsorted(generator.random(size) * running[-1], "right")

    def _descend_distinct(self, generator: np.random.Generator, size: int) -> Array:
        chosen = _distinct(self._descend(generator, size))
        if len(chosen) == size:
            return chosen
        found, masses = [chosen], []
        try:
            while missing := size - sum(map(len, found)):
                masses.append(self.masses.take(found[-1]))
                self.set(found[-1], np.zeros(len(found[-1])))
                found.append(_distinct(self._descend(generator, missing)))
        finally:
            for slots, kept in zip(found, masses, strict=False):
                self.set(slots, kept)
        return np.concatenate(found)

    def _draw_by_gumbel(self, generator: np.random.Generator, size: int) -> Array:
        """For a large share of the slots: each arrives after an exponential time, at a rate of its mass."""
        slots = np.flatnonzero(self.masses)
        times = -generator.gumbel(size=len(slots)) - np.log(self.masses.take(slots))
        return slots.take(np.argsort(times)[:size])

    def _update_sums(self) -> None:
        if not self._stale:
            return
        nodes = np.concatenate(self._stale) if len(self._stale) > 1 else self._stale[0]
        if len(nodes) > MOST_STALE_SLOTS:
            nodes = np.unique(nodes)
        for height in range(1, len(self._levels)):
            nodes = nodes >> _FAN_SHIFT if height > 1 else nodes
            self._levels[height][nodes] = sums = _sums(self._children[height - 1].take(nodes, 0))
            if height in self._starts:
                self._starts[height].update(nodes, sums)
        self._stale = []


class TrackedMin:
    """The smallest value above 0 of an array that changes in a few places at a time.

    Only when that value changes are the regions that changed since searched. The length is a multiple of
    2**REGION_BITS.
    """

    def __init__(self, values: Array) -> None:
        self._values = values
        self._by_region = np.full(len(values) >> REGION_BITS, np.inf)
        self._changed = np.ones(len(self._by_region), bool)
        self._pending: list[Array] = []
        self._place, self._value = 0, -1.0

    def update(self, nodes: Array, place: int, value: float) -> None:
        """Take note of new values under these nodes of level 1, and of the smallest above 0. The nodes are kept."""
        self._pending.append(nodes)
        if len(self._pending) > MOST_PENDING or len(nodes) > len(self._changed):
            self._flag_regions()
        if 0 < value <= self._value:
            self._place, self._value = place, value

    def value(self) -> float:
        if self._values.item(self._place) != self._value:
            self._flag_regions()
            regions = self._values.reshape(len(self._by_region), -1)
            changed = np.flatnonzero(self._changed)
            for start in range(0, len(changed), 256):
                some = changed[start : start + 256]
                values = regions.take(some, 0)
                self._by_region[some] = values.min(1, initial=np.inf, where=values > 0)
            self._changed[:] = False
            region = int(self._by_region.argmin())
            self._value = float(self._by_region[region])
            self._place = (region << REGION_BITS) + int((regions[region] == self._value).argmax())
        return self._value

    def _flag_regions(self) -> None:
        if self._pending:
            self._changed[np.concatenate(self._pending) >> (REGION_BITS - FAN_BITS)] = True
            self._pending = []


class TrackedMax:
    """The largest value of an array that is short enough to search whenever that value changes."""

    def __init__(self, values: Array) -> None:
        self._values = values
        self._place, self._value = 0, np.nan

    def update(self, places: Array, values: Array) -> None:
        if values.item(highest := values.argmax()) >= self._value:
            self._place, self._value = places.item(highest), values.item(highest)

    def value(self) -> float:
        if self._values.item(self._place) != self._value:
            self._place = int(self._values.argmax())
            self._value = self._values.item(self._place)
        return self._value


def _sums(rows: Array) -> Array:
    # Quicker than `sum`. A matrix product would round a row by its place among the others, and spoil exact resuming.
    sums: Array = _einsum("ij->i", rows)
    return sums


def _padded(values: Array, multiple: int) -> Array:
    """With zeros at the end, and placed so that a node's children take as few cache lines as they can."""
    length = -(-max(len(values), 1) // multiple) * multiple
    room = np.zeros(length + FAN)
    padded = room[-(room.ctypes.data // room.itemsize) % FAN :][:length]
    padded[: len(values)] = values
    return padded


def _distinct(slots: Array) -> Array:
    """Without the repeats, in order."""
    distinct = dict.fromkeys(slots.tolist())
    return slots if len(distinct) == len(slots) else np.array(list(distinct), np.int64)
