"""Evicts a live buffer's episodes whole."""

from collections.abc import Callable

import numpy as np

from replaycli.schema import Array
from replaycli.store.live.numbering import SCANNED_ROWS
from replaycli.store.live.rings import IDS_PER_STREAM, NEVER, Rings
from replaycli.store.live.settings import MOST_SPARE_ROWS
from replaycli.store.live.state import State


class EpisodeEviction:
    """Evicts whole episodes from the main ring: when the oldest row has to go, the rest of its episode goes too.

    Rows that lie between those of other environments become holes, until `lo` passes them. An episode that is still
    running when its first row has to go loses rows one by one, so that the buffer is not emptied.
    """

    def __init__(self, rings: Rings) -> None:
        self._rings, state = rings, rings.state()
        self._last_rows: dict[int, int] = {}
        # An eviction that was cut short has left entries in `retired`, from a row that was about to go.
        for hi in (min(state.lo + MOST_SPARE_ROWS + 1, state.hi), state.hi):
            slots = rings.slots(0, state.lo, hi)
            if not len(stale := slots[~rings.is_hole(slots, state) & (self._retired[slots] != NEVER)]):
                break
        self._retired[stale] = NEVER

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
            last = self._last_rows.get(episode) or self._last_rows.setdefault(episode, self._find_last(episode, lo, hi))
            if last > lo and (episode == self._ids[(hi - 1) % size] or is_running(episode)):
                lo += 1
                continue
            self._last_rows.pop(episode, None)
            slots = self._rings.slots(0, lo, last + 1)
            own = slots[self._ids[slots] == episode]
            if len(own) == len(slots):
                lo = last + 1
            else:
                # These entries mean nothing until a state is committed whose `lo` has passed them.
                self._retired[own] = lo
                lo, holes, holes_end, sweeps = lo + 1, holes + len(own) - 1, max(holes_end, last + 1), sweeps + 1

    def _find_last(self, episode: int, lo: int, hi: int) -> int:
        """The last row of an episode that came before this object. It lies before the next one of its stream."""
        last = lo
        for start in range(lo, hi, SCANNED_ROWS):
            ids = self._ids[self._rings.slots(0, start, min(start + SCANNED_ROWS, hi))]
            last = int((start + np.flatnonzero(ids == episode)).max(initial=last))
            if ((ids > episode) & (ids // IDS_PER_STREAM == episode // IDS_PER_STREAM)).any():
                break
        return last
