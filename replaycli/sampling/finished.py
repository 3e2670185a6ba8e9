"""The population of a buffer that does not change."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from replaycli.episodes.succession import continues, ended, next_episode, usable_next, with_previous_row
from replaycli.errors import RowIndexError, UsageError
from replaycli.sampling.population import Criteria, FixedRows, Population
from replaycli.sampling.priorities import Priorities
from replaycli.sampling.windows import Needs
from replaycli.schema import Array, Block
from replaycli.store.buffer import Buffer, Gather, gatherer
from replaycli.store.live.rows import check_stored_priorities

# JOINED: Which row follows which in a finished buffer, from one pass over it and at a cost in memory for each chain.


def unchanged(block: Block, names: list[str]) -> Array:
    """For each pair of consecutive rows, whether these fields are equal in both."""
    equal = np.ones(len(block["terminals"]) - 1, bool)
    for name in names:
        equal &= (block[name][1:] == block[name][:-1]).all(tuple(range(1, block[name].ndim)))
    return equal


def follows(block: Block, same: list[str], *, known_next: bool) -> Array:
    """For each pair of consecutive rows, whether a window may hold both. They are then in one chain."""
    linked = continues(block)
    if same:
        linked &= unchanged(block, same)
    if known_next:
        linked &= usable_next(block)[1:]
    return linked


class Chains:
    """The succession of rows that are in episode order, so that a chain is a range of them."""

    def __init__(self, needs: Needs, bounds: Array, opens: Array, leads: Array) -> None:
        """By chain: its first row, with the row count at the end; whether that is step 0; and whether it starts the
        whole episodes that a window needs."""
        self._needs = needs
        self._bounds, self._opens, self._leads = self.arrays = bounds, opens, leads

    @classmethod
    def scan(cls, blocks: Iterable[Block], needs: Needs, same: list[str], *, known_next: bool) -> Chains:
        """From one pass over all rows. It keeps 10 bytes a chain."""
        starts: list[Array] = []
        opens, ends, succeeds, rows = [], [], [np.zeros(1, bool)], 0
        for block in with_previous_row(blocks):
            if not rows:
                starts, opens, rows = [np.zeros(1, np.int64)], [block["episode_steps"][:1] == 0], 1
            breaks = np.flatnonzero(~follows(block, same, known_next=known_next))
            starts.append(breaks + rows)
            opens.append(block["episode_steps"][breaks + 1] == 0)
            ends.append(ended(block)[breaks])
            succeeds.append((next_episode(block) & unchanged(block, same))[breaks])
            rows += len(block["terminals"]) - 1
        bounds, from_start = np.concatenate([*starts, [rows]]), np.concatenate([*opens, np.empty(0, bool)])
        chains = cls(needs, bounds.astype(np.int64), from_start, np.zeros(len(from_start), bool))
        if needs.episodes and rows:
            chains._find_leads(from_start & np.concatenate([*ends, ended(block)[-1:]]), np.concatenate(succeeds))
        return chains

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


class FinishedPopulation(Population):
    """Finding the drawable rows takes a pass over the fields in question, and none when nothing restricts them."""

    _succession: Chains
    _uniform: list[FixedRows]

    def __init__(self, buffer: Buffer, criteria: Criteria, index: dict[str, Any] | None = None) -> None:
        """With the `index` of a pickled population, the file is not touched."""
        super().__init__(buffer, criteria)
        criteria.partition, side_count = self._rule.text if self._rule else None, 1 + criteria.partitioned
        self._uniform, self._rows = [], index["rows"] if index else len(buffer)
        self._left_out: dict[str, int] = index["left_out"] if index else {}
        if index:
            self._uniform = [FixedRows(*arrays) for arrays in index["groups"]]
            if self._window is not None:
                self._succession = Chains(self._needs, *index["chains"])
            if criteria.alpha is not None:
                raw, sides = index["priorities"]
                self.priorities = Priorities(raw, sides, side_count, criteria.alpha)
            return
        if self._window is not None:
            blocks, known_next = buffer.blocks(self._chain_inputs), self._check_next and self._needs.known_next
            self._succession = Chains.scan(blocks, self._needs, self._same, known_next=known_next)
        starts, sides = self._scan()
        stops = np.append(starts[1:], self._rows)
        if criteria.alpha is None:
            self._uniform = [
                FixedRows.of_runs(starts[sides == side], stops[sides == side], listed=criteria.partitioned)
                for side in range(side_count)
            ]
        else:
            self.priorities = Priorities(self._stored(), np.repeat(sides, stops - starts), side_count, criteria.alpha)

    def index(self) -> dict[str, Any]:
        # The trees are left out: they follow from these, and a signal may have caught them half updated.
        return {
            "rows": self._rows,
            "left_out": self._left_out,
            "groups": [group.arrays for group in self._uniform],
            "chains": None if self._window is None else self._succession.arrays,
            "priorities": None if self.priorities is None else (self.priorities.raw, self.priorities.sides),
        }

    def read(self, drawn: Array) -> Block:
        batch, _ = self._gather(drawn)
        batch["indices"] = drawn
        return batch

    def indices_of(self, slots: Array) -> Array:
        return slots

    def slots_of(self, indices: Array) -> tuple[Array, slice]:
        # Read as unsigned, a negative number is too large as well.
        if len(indices) and not 0 <= (wrong := indices.item(indices.view(np.uint64).argmax())) < self._rows:
            raise RowIndexError(f"{self.buffer.path} has no row {wrong}: it has {self._rows:,}")
        return indices, slice(None)

    def all_slots(self) -> Array:
        return np.arange(self._rows)

    def check_saved(self, indices: Array) -> None:
        if not np.array_equal(indices, self.all_slots()):
            raise UsageError(
                f"the state has priorities for other rows than the {self._rows:,} of {self.buffer.path}; for a state "
                "from a live buffer, open the file with mode 'a'"
            )

    def _reasons(self) -> list[str]:
        return [f"{reason} for {rows:,}" for reason, rows in self._left_out.items() if rows]

    def _gatherer(self, names: list[str]) -> Gather:
        return gatherer(self.buffer, names)

    def _scan(self) -> tuple[Array, Array]:
        """The runs of rows that share a side: their first rows, and their sides."""
        if not self._rows or not (self._where or self._rule or self._check_next or self._window):
            return np.zeros(1, np.int64), np.zeros(1, np.int8)
        starts, run_sides, start, previous = [], [], 0, -2
        for block in self.buffer.blocks(self._side_inputs or ["terminals"]):
            sides = self._sides(block, len(next(iter(block.values()))))
            failing = 0
            if self._where is not None:
                failing = int(np.count_nonzero(~self._where.evaluate(block) if self._check_next else sides < 0))
                self._leave_out(f"`{self._where.text}` is false", failing)
            self._leave_out("the next observation is unknown", int(np.count_nonzero(sides < 0)) - failing)
            if self._window is not None:
                lacking = (sides >= 0) & ~self._succession.valid(np.arange(start, start + len(sides)))
                self._leave_out(f"there is no window of {self._window}", int(np.count_nonzero(lacking)))
                sides[lacking] = -1
            changes = np.flatnonzero(np.diff(sides, prepend=np.int8(previous)))
            starts.append(changes + start)
            run_sides.append(sides[changes])
            start, previous = start + len(sides), sides[-1]
        return np.concatenate(starts), np.concatenate(run_sides)

    def _leave_out(self, reason: str, rows: int) -> None:
        self._left_out[reason] = self._left_out.get(reason, 0) + rows

    def _stored(self) -> Array:
        if "priorities" not in self.buffer.fields:
            return np.ones(self._rows)
        raw = self.buffer.read(fields=["priorities"])["priorities"]
        check_stored_priorities(raw, self.buffer.path)
        return raw
