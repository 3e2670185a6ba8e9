"""The population of a buffer that does not change."""

from __future__ import annotations

import numpy as np

from replaycli.errors import RowIndexError, UsageError
from replaycli.sampling.chains import Chains
from replaycli.sampling.groups import FixedRows
from replaycli.sampling.population import Criteria, Population
from replaycli.sampling.priorities import Priorities
from replaycli.schema import Array, Block
from replaycli.store.buffer import Buffer, Gather, gatherer
from replaycli.store.live.values import check_stored_priorities


class FinishedPopulation(Population):
    """Finding the drawable rows takes a pass over the fields in question, and none when nothing restricts them."""

    _succession: Chains

    def __init__(self, buffer: Buffer, criteria: Criteria) -> None:
        super().__init__(buffer, criteria)
        self._rows = len(buffer)
        self._left_out: dict[str, int] = {}
        if self._window is not None:
            known_next = self._check_next and self._needs.known_next
            self._succession = Chains(buffer.blocks(self._chain_inputs), self._needs, self._same, known_next=known_next)
        side_count = 1 + criteria.partitioned
        starts, sides = self._scan()
        stops = np.append(starts[1:], self._rows)
        if criteria.alpha is None:
            self._uniform = [
                FixedRows(starts[sides == side], stops[sides == side], listed=criteria.partitioned)
                for side in range(side_count)
            ]
        else:
            self.priorities = Priorities(self._stored(), np.repeat(sides, stops - starts), side_count, criteria.alpha)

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
