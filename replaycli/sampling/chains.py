"""Which row follows which in a finished buffer, from one pass over it and at a cost in memory for each chain."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from replaycli.sampling.population import usable_next
from replaycli.sampling.windows import Needs
from replaycli.schema import Array, Block


def unchanged(block: Block, names: list[str]) -> Array:
    """For each row after the first, whether these fields are as in the row before."""
    equal = np.ones(len(block["terminals"]) - 1, bool)
    for name in names:
        equal &= (block[name][1:] == block[name][:-1]).all(tuple(range(1, block[name].ndim)))
    return equal


def follows(block: Block, same: list[str], *, known_next: bool) -> Array:
    """For each row after the first, whether it continues the chain of the row before."""
    ids, steps = block["episode_ids"], block["episode_steps"]
    linked: Array = (ids[1:] == ids[:-1]) & (steps[1:] == steps[:-1] + 1)
    linked &= ~(block["terminals"] | block["timeouts"])[:-1]
    if same:
        linked &= unchanged(block, same)
    if known_next:
        linked &= usable_next(block)[1:]
    return linked


class Chains:
    """The succession of rows that are in episode order, so that a chain is a range of them."""

    def __init__(self, blocks: Iterable[Block], needs: Needs, same: list[str], *, known_next: bool) -> None:
        self._needs = needs
        starts, opens, after_end, succeeds = [], [], [], []
        rows, last = 0, None
        for block in blocks:
            # The row before the block comes along. The first row of all stands in for its own, and can't follow it.
            last = last or {name: values[:1] for name, values in block.items()}
            joined = {name: np.concatenate([last[name], values]) for name, values in block.items()}
            first = np.flatnonzero(~follows(joined, same, known_next=known_next))
            starts.append(first + rows)
            opens.append(block["episode_steps"][first] == 0)
            after_end.append((joined["terminals"] | joined["timeouts"])[first])
            succeeds.append(((np.diff(joined["episode_ids"]) == 1) & unchanged(joined, same))[first])
            rows, last = rows + len(block["terminals"]), {name: values[-1:] for name, values in block.items()}
        self._bounds = np.concatenate([*starts, np.array([rows])]).astype(np.int64)
        self._opens = np.concatenate([*opens, np.empty(0, bool)])
        self._leads = np.zeros(len(self._opens), bool)
        if needs.episodes and last is not None:
            ended = np.concatenate([*after_end, last["terminals"] | last["timeouts"]])[1:]
            self._find_leads(self._opens & ended, np.concatenate(succeeds))

    def valid(self, rows: Array) -> Array:
        """Whether each row has what its window needs."""
        chain, needs = self._chain_of(rows), self._needs
        before = rows - self._bounds[chain]
        if needs.episodes:
            leading: Array = (before == 0) & self._leads[chain]
            return leading
        valid: Array = (rows + needs.ahead < self._bounds[chain + 1]) & ((before >= needs.behind) | self._opens[chain])
        return valid

    def ahead(self, slots: Array, rows: int) -> Array:
        window: Array = slots[:, None] + np.arange(rows)
        if rows > self._needs.ahead + 1:
            np.minimum(window, self._bounds[self._chain_of(slots) + 1, None] - 1, out=window)
        return window

    def behind(self, slots: Array, rows: int) -> Array:
        window: Array = np.maximum(slots[:, None] + np.arange(1 - rows, 1), self._bounds[self._chain_of(slots), None])
        return window

    def episodes(self, slots: Array, count: int) -> Array:
        chains = self._chain_of(slots)[:, None] + np.arange(count)
        starts, stops = self._bounds[chains, None], self._bounds[chains + 1, None]
        window: Array = np.minimum(starts + np.arange((stops - starts).max()), stops - 1)
        return window

    def _chain_of(self, rows: Array) -> Array:
        return self._bounds.searchsorted(rows, "right") - 1

    def _find_leads(self, whole: Array, succeeds: Array) -> None:
        """Mark the chains that start enough whole episodes in succession."""
        more = self._needs.episodes - 1
        if more < len(whole):
            breaks = np.cumsum(~(whole & succeeds))
            candidates = len(whole) - more
            self._leads[:candidates] = whole[:candidates] & (breaks[more:] == breaks[:candidates])
