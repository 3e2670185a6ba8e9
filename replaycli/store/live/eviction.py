"""Evicts whole episodes from the main ring."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from replaycli.schema import Array
from replaycli.store.live.rings import NEVER, Rings
from replaycli.store.live.state import State


class EpisodeEviction:
    """When the oldest row has to go, the rest of its episode goes too.

    Rows that lie between those of other environments become holes, until `lo` passes them. An episode that is still
    running when its first row has to go loses rows one by one, so that the buffer is not emptied.
    """

    def __init__(self, rings: Rings) -> None:
        self._rings, state = rings, rings.state()
        slots, counters = rings.slots(0, state.lo, state.hi), np.arange(state.lo, state.hi)
        held = ~rings.is_hole(slots, state)
        # An eviction that was cut short has left marks.
        self._retired[slots[held]] = NEVER
        ids, places = np.unique(self._ids[slots[held]][::-1], return_index=True)
        self._last_rows = dict(zip(ids.tolist(), counters[held][::-1][places].tolist(), strict=True))

    @property
    def _ids(self) -> Array:
        return self._rings.columns["episode_ids"]

    @property
    def _retired(self) -> Array:
        assert self._rings.retired is not None
        return self._rings.retired

    def admit(self, counter: int, slots: Array) -> None:
        """Take note of new rows, which the ring counts from `counter`."""
        self._retired[slots] = NEVER
        self._last_rows.update(zip(self._ids[slots].tolist(), range(counter, counter + len(slots)), strict=True))

    def forget_all(self) -> None:
        self._last_rows.clear()

    def evict(
        self, state: State, hi: int, capacity: int, is_running: Callable[[int], bool]
    ) -> tuple[int, int, int, int]:
        """`lo`, `holes`, `holes_end` and `sweeps`, once the ring has counted `hi` rows."""
        lo, holes, holes_end, sweeps, size = state.lo, state.holes, state.holes_end, state.sweeps, self._rings.sizes[0]
        while True:
            if holes and self._retired[lo % size] < lo:
                lo, holes = lo + 1, holes - 1
                continue
            if hi - lo <= capacity:
                return lo, holes, holes_end, sweeps
            episode = int(self._ids[lo % size])
            last = self._last_rows.get(episode, hi - 1)
            if last > lo and (episode == self._ids[(hi - 1) % size] or is_running(episode)):
                lo += 1
                continue
            self._last_rows.pop(episode, None)
            slots = self._rings.slots(0, lo, last + 1)
            own = slots[self._ids[slots] == episode]
            if len(own) == len(slots):
                lo = last + 1
            else:
                # The marks mean nothing until a state is committed whose `lo` has passed them.
                self._retired[own] = lo
                lo, holes, holes_end, sweeps = lo + 1, holes + len(own) - 1, max(holes_end, last + 1), sweeps + 1
