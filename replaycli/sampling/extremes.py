"""The smallest and the largest value of an array that changes in a few places at a time."""

from __future__ import annotations

import numpy as np

from replaycli.schema import Array

REGION_BITS = 10
MOST_UNMARKED = 64


class Least:
    """The smallest value above 0. Only when its place changes are the regions that changed since looked through.

    The array's length is a multiple of 2**REGION_BITS.
    """

    def __init__(self, values: Array) -> None:
        self._values = values
        self._by_region = np.full(len(values) >> REGION_BITS, np.inf)
        self._changed = np.ones(len(self._by_region), bool)
        self._unmarked: list[Array] = []
        self._place, self._value = 0, -1.0

    def notice(self, places: Array, values: Array) -> None:
        """Take note of new values. The places are kept, and must not change."""
        self._unmarked.append(places)
        if len(self._unmarked) > MOST_UNMARKED or len(places) > len(self._changed):
            self._mark()
        if not values.item(lowest := values.argmin()):
            values = np.where(values == 0, np.inf, values)
            lowest = values.argmin()
        if values.item(lowest) <= self._value:
            self._place, self._value = places.item(lowest), values.item(lowest)

    def value(self) -> float:
        if self._values.item(self._place) != self._value:
            self._mark()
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

    def _mark(self) -> None:
        if self._unmarked:
            self._changed[np.concatenate(self._unmarked) >> REGION_BITS] = True
            self._unmarked = []


class Greatest:
    """The largest value of an array that is short enough to look through whenever that place changes."""

    def __init__(self, values: Array) -> None:
        self._values = values
        self._place, self._value = 0, np.nan

    def notice(self, places: Array, values: Array) -> None:
        if values.item(highest := values.argmax()) >= self._value:
            self._place, self._value = places.item(highest), values.item(highest)

    def value(self) -> float:
        if self._values.item(self._place) != self._value:
            self._place = int(self._values.argmax())
            self._value = self._values.item(self._place)
        return self._value
