"""The population of a buffer that does not change, whose slots are its row numbers."""

from __future__ import annotations

import warnings
from collections import Counter
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from replaycli.errors import RowIndexError, UsageError
from replaycli.reporting import Reporter
from replaycli.sampling.population import Criteria, Group, Population
from replaycli.sampling.priorities import Priorities
from replaycli.sampling.succession import Chains
from replaycli.schema import Array, Block
from replaycli.store.buffer import Buffer, gatherer
from replaycli.store.derived import measured, warn_of_fragments
from replaycli.store.live.fields import check_stored_priorities
from replaycli.store.sharding.tasks import blocks_in

# With runs this long on average, looking up a run is about as quick as looking up a row.
LEAST_MEAN_RUN = 64


class FinishedPopulation(Population):
    """Finding the drawable rows takes a pass over the fields in question, and none when nothing restricts them."""

    _succession: Chains
    _uniform: list[FixedRows]

    def __init__(self, buffer: Buffer, criteria: Criteria, index: dict[str, Any] | None = None) -> None:
        """With the `index` of a pickled population, the file is not touched."""
        if index is not None:
            criteria = replace(criteria, partition=index["partition"])
        super().__init__(buffer, criteria, partial(gatherer, buffer))
        if index is None:
            self._build(criteria)
        else:
            self._restore(criteria, index)

    def index(self) -> dict[str, Any]:
        # The trees are left out: they follow from these, and a signal may have caught them half updated. `raw` is
        # copied, or an update would reach a shallow copy's priorities but not its trees.
        return {
            "rows": self._rows,
            "partition": self._rule and self._rule.text,
            "left_out": dict(self._left_out),
            "groups": [group.arrays for group in self._uniform],
            "chains": None if self._window is None else self._succession.arrays,
            "priorities": None if self.priorities is None else (self.priorities.raw.copy(), self.priorities.sides),
        }

    def read(self, drawn: Array, generator: np.random.Generator) -> Block:
        batch = self._gather(drawn, generator)[0]
        batch["indices"] = drawn
        return batch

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

    def _build(self, criteria: Criteria) -> None:
        self._rows, side_count = len(self.buffer), 1 + criteria.partitioned
        self._left_out: Counter[str] = Counter()
        if self._window is not None:
            blocks = self.buffer.blocks(self._chain_inputs)
            self._succession = Chains.scan(blocks, self._needs, self._same, self._chain_flags)
        starts, sides = self._scan()
        stops = np.append(starts[1:], self._rows)
        if criteria.alpha is None:
            self._uniform = [
                FixedRows.of_runs(starts[sides == side], stops[sides == side], listed=criteria.partitioned)
                for side in range(side_count)
            ]
        else:
            raw = self._stored_priorities()
            self.priorities = Priorities(raw, np.repeat(sides, stops - starts), side_count, criteria.alpha)

    def _restore(self, criteria: Criteria, index: dict[str, Any]) -> None:
        self._rows, self._left_out = index["rows"], Counter(index["left_out"])
        self._uniform = [FixedRows(*arrays) for arrays in index["groups"]]
        if self._window is not None:
            self._succession = Chains(self._needs, *index["chains"])
        if criteria.alpha is not None:
            raw, sides = index["priorities"]
            self.priorities = Priorities(raw, sides, 1 + criteria.partitioned, criteria.alpha)

    def _scan(self) -> tuple[Array, Array]:
        """The runs of rows that share a side: their first rows, and their sides."""
        if not self._rows or not (self._where or self._rule or self._next_flags or self._window):
            return np.zeros(1, np.int64), np.zeros(1, np.int8)
        starts, run_sides, start, previous = [], [], 0, -2
        reporter = Reporter()
        calls = measured(self.buffer, filter(None, (self._where, self._rule)), reporter)
        for expression in calls:
            warn_of_fragments(self.buffer, expression, reporter)
        for warning in reporter.warnings:
            warnings.warn(warning, stacklevel=2)
        for block in blocks_in(self.buffer, range(self._rows), self._side_inputs, reporter, "", calls):
            sides = self._sides(block, len(next(iter(block.values()))))
            failing = 0
            if self._where is not None:
                failing = int(np.count_nonzero(~self._where.evaluate(block) if self._next_flags else sides < 0))
                self._left_out[f"`{self._where.text}` is false"] += failing
            self._left_out["the next observation is unknown"] += int(np.count_nonzero(sides < 0)) - failing
            if self._window is not None:
                lacking = (sides >= 0) & ~self._succession.valid(np.arange(start, start + len(sides)))
                self._left_out[f"there is no window of {self._window}"] += int(np.count_nonzero(lacking))
                sides[lacking] = -1
            changes = np.flatnonzero(np.diff(sides, prepend=np.int8(previous)))
            starts.append(changes + start)
            run_sides.append(sides[changes])
            start, previous = start + len(sides), sides[-1]
        return np.concatenate(starts), np.concatenate(run_sides)

    def _stored_priorities(self) -> Array:
        if "priorities" not in self.buffer.fields:
            return np.ones(self._rows)
        raw = self.buffer.read(fields=["priorities"])["priorities"]
        check_stored_priorities(raw, self.buffer.path)
        return raw


class FixedRows(Group):
    """Rows of a finished buffer: as runs where those are long, and otherwise one by one."""

    def __init__(self, ends: Array, shifts: Array, rows: Array | None) -> None:
        """By run, the position after its last row and what turns its positions into rows; or else all `rows`."""
        self._ends, self._shifts, self._rows = self.arrays = ends, shifts, rows
        self.count = len(rows) if rows is not None else int(ends[-1]) if len(ends) else 0

    @classmethod
    def of_runs(cls, starts: Array, stops: Array, *, listed: bool = False) -> FixedRows:
        """The rows from each start up to its stop. `listed` keeps them one by one, however long the runs are."""
        ends = np.cumsum(stops - starts)
        shifts = stops - ends
        if len(starts) < 2 or (ends[-1] >= LEAST_MEAN_RUN * len(starts) and not listed):
            return cls(ends, shifts, None)
        dtype = np.min_scalar_type(stops[-1])
        rows = np.repeat(shifts.astype(dtype), stops - starts)
        rows += np.arange(len(rows), dtype=dtype)
        return cls(np.empty(0, np.int64), np.empty(0, np.int64), rows)

    def at(self, positions: Array) -> Array:
        if self._rows is not None:
            return self._rows.take(positions).astype(np.int64)
        if len(self._shifts) == 1:
            return positions + self._shifts[0] if self._shifts[0] else positions
        rows: Array = positions + self._shifts.take(self._ends.searchsorted(positions, "right"))
        return rows
