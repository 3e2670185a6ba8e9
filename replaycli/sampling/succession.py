"""Which rows a window may join. A chain is a run of rows in which each `follows` the one before.

`Chains` indexes a finished buffer in one pass. Its peers for a live buffer are in `links`.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache, reduce
from operator import or_

import numpy as np

from replaycli.episodes.succession import continues, ended, next_episode, with_previous_row
from replaycli.sampling.windows import Needs
from replaycli.schema import Array, Block


def follows(block: Block, same: list[str], next_flags: list[str]) -> Array:
    """(N - 1,) flags for the pairs of consecutive rows that a window may hold both of.

    The `same` fields must not change. If there are `next_flags`, both rows need one of them set.
    """
    linked = continues(block)
    if same:
        linked &= _unchanged(block, same)
    if next_flags:
        usable = any_set(block, next_flags)
        linked &= usable[1:] & usable[:-1]
    return linked


def any_set(block: Block, flags: list[str]) -> Array:
    """(N,) flags for the rows in which one of these is set."""
    found: Array = reduce(or_, (block[name] for name in flags))
    return found


def _unchanged(block: Block, names: list[str]) -> Array:
    """(N - 1,) flags for the pairs of consecutive rows in which these fields are equal."""
    equal = np.ones(len(block["terminals"]) - 1, bool)
    for name in names:
        equal &= (block[name][1:] == block[name][:-1]).all(tuple(range(1, block[name].ndim)))
    return equal


_offsets = lru_cache(np.arange)


class Chains:
    """The chains of rows that are in episode order, where each is a range. It takes 10 bytes a chain.

    By chain, `bounds` has the first row, and then the row count; `opens` whether that row is step 0; and `leads`
    whether it starts as many whole episodes as the window needs.
    """

    def __init__(self, needs: Needs, bounds: Array, opens: Array, leads: Array) -> None:
        self._needs = needs
        self._bounds, self._opens, self._leads = self.arrays = bounds, opens, leads
        self._stops = bounds[1:]

    @classmethod
    def scan(cls, blocks: Iterable[Block], needs: Needs, same: list[str], next_flags: list[str]) -> Chains:
        """From one pass over all rows. `same` and `next_flags` are as in `follows`."""
        starts, opens, ends, succeeds, rows = [], [np.empty(0, bool)], [], [np.zeros(1, bool)], 0
        for block in with_previous_row(blocks):
            lasts = np.flatnonzero(~follows(block, same, next_flags))
            firsts, offset = (lasts + 1, rows - 1) if rows else (np.append(0, lasts + 1), 0)
            starts.append(firsts + offset)
            opens.append(block["episode_steps"][firsts] == 0)
            ends.append(ended(block)[lasts])
            succeeds.append((next_episode(block) & _unchanged(block, same))[lasts])
            rows = offset + len(block["terminals"])
        bounds, from_step_0 = np.concatenate([*starts, [rows]]).astype(np.int64), np.concatenate(opens)
        leads = np.zeros(len(from_step_0), bool)
        if needs.episodes and (candidates := len(leads) - needs.episodes + 1) > 0:
            whole = from_step_0 & np.concatenate([*ends, ended(block)[-1:]])
            breaks = np.cumsum(~(whole & np.concatenate(succeeds)))
            leads[:candidates] = whole[:candidates] & (breaks[-candidates:] == breaks[:candidates])
        return cls(needs, bounds, from_step_0, leads)

    def valid(self, rows: Array) -> Array:
        """Whether each row has what its window needs."""
        chain, needs = self._chain_of(rows), self._needs
        before = rows - self._bounds[chain]
        if needs.episodes:
            leading: Array = (before == 0) & self._leads[chain]
            return leading
        valid: Array = (rows + needs.ahead < self._stops[chain]) & ((before >= needs.behind) | self._opens[chain])
        return valid

    def ahead(self, slots: Array, rows: int, *, full: bool = False) -> Array:
        window: Array = slots[..., None] + _offsets(0, rows)
        if not full:
            np.minimum(window, self._stops.take(self._chain_of(slots))[..., None] - 1, out=window)
        return window

    def behind(self, slots: Array, rows: int) -> Array:
        window: Array = slots[..., None] + _offsets(1 - rows, 1)
        np.maximum(window, self._bounds.take(self._chain_of(slots))[..., None], out=window)
        return window

    def reach(self, slots: Array) -> tuple[Array, Array]:
        chain = self._chain_of(slots)
        return slots - self._bounds.take(chain), self._stops.take(chain) - 1 - slots

    def at(self, slots: Array, offsets: Array) -> Array:
        moved: Array = slots + offsets
        return moved

    def episodes(self, slots: Array, count: int) -> Array:
        chains = self._chain_of(slots)[:, None] + np.arange(count)
        starts, stops = self._bounds[chains, None], self._stops[chains, None]
        window: Array = np.minimum(starts + np.arange((stops - starts).max()), stops - 1)
        return window

    def _chain_of(self, rows: Array) -> Array:
        return self._stops.searchsorted(rows, "right")
