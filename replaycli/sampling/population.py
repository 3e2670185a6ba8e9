"""The rows that a sampler may draw, and how to read them, whatever kind of buffer holds them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from replaycli.episodes.succession import usable_next
from replaycli.errors import SamplingError
from replaycli.expressions import Expression
from replaycli.reporting import counted
from replaycli.sampling.priorities import Priorities
from replaycli.sampling.sum_tree import SumTree
from replaycli.sampling.windows import EpisodeSuccession, RowSuccession, Window, needs_of, read_windows
from replaycli.schema import Array, Block, members
from replaycli.store.buffer import Buffer, Gather, field_names

# JOINED: Sets of slots whose members are all equally likely to be drawn.

# With runs this long on average, looking up a run is about as quick as looking up a row.
LEAST_MEAN_RUN = 64


class Group(ABC):
    """Its members have the positions 0 to `count` - 1, in an order that depends only on who they are."""

    count: int

    @abstractmethod
    def at(self, positions: Array) -> Array:
        """The members' slots, as int64."""

    def draw(self, generator: np.random.Generator, size: int, *, replace: bool) -> Array:
        return self.at(uniform_positions(generator, self.count, size, replace=replace))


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


class SlotQueue(Group):
    """Slots of a live buffer in order of their serial numbers. Changes near either end cost little."""

    def __init__(self) -> None:
        self._serials, self._slots = np.empty(0, np.int64), np.empty(0, np.int64)
        self._head = self.count = 0

    def at(self, positions: Array) -> Array:
        return self._slots[self._head :].take(positions)

    def insert(self, serials: Array, slots: Array) -> None:
        """Add rows that are not members, in ascending order."""
        if self._head + self.count + len(slots) > len(self._slots):
            self._make_room(len(slots))
        start = tail = self._head + self.count
        self.count += len(slots)
        if tail > self._head and serials[0] < self._serials[tail - 1]:
            start = self._head + int(self._serials[self._head : tail].searchsorted(serials[0]))
            serials = np.concatenate([self._serials[start:tail], serials])
            order = serials.argsort(kind="stable")
            serials, slots = serials[order], np.concatenate([self._slots[start:tail], slots])[order]
        self._serials[start : start + len(slots)] = serials
        self._slots[start : start + len(slots)] = slots

    def remove(self, serials: Array) -> None:
        """Take members out, in ascending order. The older ones close the holes."""
        head, gone = self._head, len(serials)
        if self._serials[head + gone - 1] != serials[-1]:
            places = self._serials[head : head + self.count].searchsorted(serials)
            first, stop = int(places[0]), int(places[-1]) + 1
            for values in (self._serials[head:], self._slots[head:]):
                if stop - first > gone:
                    values[first + gone : stop] = np.delete(values[first:stop], places - first)
                values[gone : gone + first] = values[:first]
        self._head += gone
        self.count -= gone

    def insert_one(self, serial: int, slot: int) -> None:
        tail = self._head + self.count
        if self.count and tail < len(self._slots) and serial > self._serials.item(tail - 1):
            self._serials[tail], self._slots[tail] = serial, slot
            self.count += 1
        else:
            self.insert(np.array([serial]), np.array([slot]))

    def remove_one(self, serial: int) -> None:
        if self._serials.item(self._head) == serial:
            self._head += 1
            self.count -= 1
        else:
            self.remove(np.array([serial]))

    def _make_room(self, more: int) -> None:
        members, spare = slice(self._head, self._head + self.count), np.empty(more + self.count // 4 + 64, np.int64)
        self._serials = np.concatenate([self._serials[members], spare])
        self._slots = np.concatenate([self._slots[members], spare])
        self._head = 0


def uniform_positions(generator: np.random.Generator, count: int, size: int, *, replace: bool) -> Array:
    """`size` int64 numbers below `count`, in random order. The cost follows `size`, however large `count` is."""
    if not replace:
        return generator.choice(count, size, replace=False)
    # Quicker than `integers` for a batch. The product stays below `count`, and the bias is at most count / 2**53.
    scaled = generator.random(size)
    scaled *= count
    return scaled.astype(np.int64)


@dataclass
class Criteria:
    """What a sampler asks of its population."""

    fields: list[str] | None = None
    where: str | None = None
    window: Window | None = None
    partitioned: bool = False
    partition: str | None = None
    """By default, the buffer's own rule."""
    alpha: float | None = None
    """None where priorities play no part."""
    gains_fields: bool = False
    """Whether `fields` stands for all that a live buffer had, and so grows with it."""


class Population(ABC):
    """Rows by slot, which is a row's place in storage: in a finished buffer, its number.

    Each slot has a side: -1 if it can't be drawn, 1 if it is in the partition that was asked for, and otherwise 0. A
    selector sees only `groups`, one for each side.
    """

    _succession: RowSuccession | EpisodeSuccession

    overtaken = False
    """Whether a writer evicted rows while they were taken in, so that it lacks those that took their place."""

    def __init__(self, buffer: Buffer, criteria: Criteria) -> None:
        self.buffer = buffer
        self.priorities: Priorities | None = None
        self._uniform: Sequence[Group] = ()
        self._gatherers: dict[tuple[str, ...], Gather] = {}
        self._window = criteria.window
        self._needs = needs_of(self._window)
        self._names = field_names(buffer, criteria.fields)
        self._check_next = bool(members("next_observations", self._names)) and "next_known" in buffer.fields
        if self._check_next and self._needs.episodes:
            # An episode stays whole, so the batch has to say which of its next observations are placeholders.
            self._names, self._check_next = list(dict.fromkeys([*self._names, "next_known"])), False
        self._where = None if criteria.where is None else Expression.condition(criteria.where, buffer.fields)
        self._rule = _partition_rule(buffer, criteria.partition) if criteria.partitioned else None
        self._same = [] if self._needs.same is None else field_names(buffer, [self._needs.same])
        inputs = [name for rule in (self._where, self._rule) if rule is not None for name in rule.inputs]
        self._next_inputs = ["next_known", "terminals"] if self._check_next else []
        self._side_inputs = list(dict.fromkeys([*inputs, *self._next_inputs]))
        self._chain_inputs = ["episode_ids", "episode_steps", "terminals", "timeouts", *self._same, *self._next_inputs]

    @property
    def groups(self) -> Sequence[Group | SumTree]:
        return self._uniform if self.priorities is None else self.priorities.trees

    @property
    def count(self) -> int:
        """How many rows can be drawn."""
        groups = self.groups
        return groups[0].count if len(groups) == 1 else groups[0].count + groups[1].count

    def refreshed(self) -> Population:
        """This population, or one to take its place, with the rows that the buffer has now."""
        return self

    def rebuilt(self) -> Population:
        """This population, or one to take its place, without whatever a call that was cut short has left half done."""
        if self.priorities is not None:
            self.priorities.reweigh_all()
        return self

    @abstractmethod
    def read(self, drawn: Array) -> Block | None:
        """The batch for these slots, with `indices`; None if a writer has evicted one of its rows meanwhile."""

    @abstractmethod
    def indices_of(self, slots: Array) -> Array:
        """What users know these rows by."""

    @abstractmethod
    def slots_of(self, indices: Array) -> tuple[Array, Array | slice]:
        """The slots of the rows that the buffer still has, and which of `indices` those are."""

    @abstractmethod
    def all_slots(self) -> Array:
        """In the order of the buffer's rows."""

    @abstractmethod
    def check_saved(self, indices: Array) -> None:
        """Refuse the rows of a saved state that can't have come from this buffer."""

    def drawable(self, slots: Array) -> Array:
        """Those of some slots, which could once be drawn, that still can."""
        return slots

    def prioritize(self, slots: Array, raw: Array) -> None:
        assert self.priorities is not None
        self.priorities.assign(slots, raw)

    def save(self) -> None:
        """Pass new priorities on to a buffer that keeps them. This may wait for its writer."""
        return

    def describe(self) -> str:
        """How many rows can be drawn, and why the others can't."""
        total, count = len(self.buffer), self.count
        if count == total:
            return f"{self.buffer.path} has {counted(total, 'row')}"
        reasons = self._reasons()
        if self.priorities is not None and (zeros := np.count_nonzero(self.priorities.sides >= 0) - count):
            reasons.append(f"the priority is zero for {zeros:,}" if count else "all their priorities are zero")
        why = f" ({'; '.join(reasons)})" if reasons else ""
        return f"{count:,} of the {total:,} rows of {self.buffer.path} can be drawn{why}"

    def index(self) -> dict[str, Any] | None:
        """What a pickle needs to draw again without a pass over the rows, as plain values; None if the file has it."""
        return None

    @abstractmethod
    def _reasons(self) -> list[str]: ...

    @abstractmethod
    def _gatherer(self, names: list[str]) -> Gather: ...

    def _fetch(self, names: Iterable[str], slots: Array) -> Block:
        key = tuple(names)
        if key not in self._gatherers:
            self._gatherers[key] = self._gatherer(list(key))
        return self._gatherers[key](slots)

    def _gather(self, drawn: Array) -> tuple[Block, Array]:
        """The batch's fields, and all the slots that they came from."""
        if self._window is None:
            return self._fetch(self._names, drawn), drawn
        return read_windows(self._window, self._succession, self._fetch, self._names, drawn)

    def _sides(self, block: Block, rows: int) -> Array:
        """Each row's side, if it had a valid window."""
        sides = np.zeros(rows, np.int8) if self._rule is None else self._rule.evaluate(block, rows).view(np.int8)
        if self._where is not None:
            sides[~self._where.evaluate(block, rows)] = -1
        if self._check_next:
            sides[~usable_next(block)] = -1
        return sides


def _partition_rule(buffer: Buffer, text: str | None) -> Expression:
    text = buffer.partition_rule if text is None else text
    if text is None:
        raise SamplingError(
            f"{buffer.path} has no costs and no partition of its own; give a rule, such as "
            "partition='rewards > 1' or --partition 'rewards > 1'"
        )
    return Expression.condition(text, buffer.fields)
