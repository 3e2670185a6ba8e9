"""The rows that a sampler may draw, and how to read them, whatever kind of buffer holds them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from replaycli.errors import SamplingError
from replaycli.expressions import Expression
from replaycli.reporting import counted
from replaycli.sampling.priorities import Priorities
from replaycli.sampling.succession import any_set
from replaycli.sampling.sum_tree import SumTree
from replaycli.sampling.windows import Draw, Read, Reader, Succession, Windows, layers_of, needs_of
from replaycli.schema import Array, Block, members
from replaycli.store.buffer import Buffer, Gather, field_names


@dataclass
class Criteria:
    """The options of a sampler that decide which rows it can draw, and which fields it reads."""

    fields: Iterable[str] | None = None
    where: str | None = None
    window: Windows = None
    partitioned: bool = False
    partition: str | None = None
    """By default, the buffer's own rule."""
    alpha: float | None = None
    """None where priorities play no part."""
    gains_fields: bool = False
    """Whether `fields` stands for all that a live buffer had, and so grows with it."""
    dtype: str | None = None
    """That of every float in a batch."""


class Population(ABC):
    """Rows by slot, which is a row's place in storage: in a finished buffer, its number.

    Each slot has a side: -1 if it can't be drawn, 1 if it is in the partition that was asked for, and otherwise 0. A
    selector sees only `groups`, one for each side.
    """

    _succession: Succession

    overtaken = False
    """Whether a writer evicted rows while they were taken in, so that it lacks those that took their place."""

    def __init__(self, buffer: Buffer, criteria: Criteria, gatherer: Callable[[list[str]], Gather]) -> None:
        self.buffer = buffer
        self.priorities: Priorities | None = None
        self._uniform: Sequence[Group] = ()
        self._gatherer = gatherer
        self._window = criteria.window
        self._needs = needs = needs_of(self._window)
        self.is_random, self._dtype = needs.is_random, criteria.dtype
        self._names = field_names(buffer, [*field_names(buffer, criteria.fields), *needs.fields])
        self._next_flags = self._flags_of_next()
        if self._next_flags and (needs.episodes or (needs.any_row and not needs.known_next)):
            # No row is left out, so the batch has to say which of its next observations are placeholders.
            self._names, self._next_flags = list(dict.fromkeys([*self._names, "next_known"])), []
        self._chain_flags = self._next_flags if needs.known_next else []
        self._keys = list(self._names)
        self._layers = layers_of(self._window, buffer, self._keys)
        self._where = None if criteria.where is None else Expression.condition(criteria.where, buffer.fields)
        self._rule = _partition_rule(buffer, criteria.partition) if criteria.partitioned else None
        self._same = [] if self._needs.same is None else field_names(buffer, [self._needs.same])
        inputs = [name for rule in (self._where, self._rule) if rule is not None for name in rule.inputs]
        self._side_inputs = list(dict.fromkeys([*inputs, *self._next_flags]))
        self._chain_inputs = ["episode_ids", "episode_steps", "terminals", "timeouts", *self._same, *self._chain_flags]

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
        """This population, or one to take its place, free of the half-done updates of an interrupted call."""
        if self.priorities is not None:
            self.priorities.reweigh_all()
        return self

    @abstractmethod
    def read(self, drawn: Array, generator: np.random.Generator) -> Block | None:
        """The batch for these slots, with `indices`; None if a writer has evicted one of its rows meanwhile.

        The generator is used only if the window `is_random`.
        """

    def cast(self, batch: Block) -> Block:
        return batch if self._dtype is None else with_floats_as(self._dtype, batch)

    def indices_of(self, slots: Array) -> Array:
        """The `indices` of a batch: row numbers, or in a live buffer serial numbers."""
        return slots

    @abstractmethod
    def slots_of(self, indices: Array) -> tuple[Array, Array | slice]:
        """The slots of the rows that the buffer still has, and which of `indices` those are."""

    @abstractmethod
    def all_slots(self) -> Array:
        """The slots of all the buffer's rows, in their order."""

    @abstractmethod
    def check_saved(self, indices: Array) -> None:
        """Refuse the rows of a saved state that can't have come from this buffer."""

    def drawable(self, slots: Array) -> Array:
        """Of slots that could once be drawn, those that still can."""
        return slots

    def prioritize(self, slots: Array, indices: Array, raw: Array) -> None:
        """Give the rows in these slots, which have these `indices`, new raw priorities."""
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
        """Plain values with which a pickled copy is spared a pass over the rows, or keeps what they lack."""
        return None

    @abstractmethod
    def _reasons(self) -> list[str]:
        """Why rows are left out, for `describe`."""

    @cached_property
    def _gather_keys(self) -> Gather:
        """Made at the first batch, like `_read_window`, so that unpickling touches no file."""
        return self._gatherer(self._keys)

    @cached_property
    def _read_window(self) -> Read:
        reader: Reader = partial(_stored, self._gatherer)
        for layer in self._layers:
            reader = partial(layer, reader)
        return reader(self._keys)

    def _gather(self, drawn: Array, generator: np.random.Generator) -> tuple[Block, list[Array]]:
        """The batch's fields, through the layers of its windows, and the slots that they were read from."""
        if not self._layers:
            return self.cast(self._gather_keys(drawn)), [drawn]
        draw = Draw(drawn, self._succession, generator, {}, [drawn], self._needs.behind)
        return self.cast(self._read_window(draw, drawn) | draw.extras), draw.touched

    def _flags_of_next(self) -> list[str]:
        """A row needs one of these set, if there are any: its next observation is known, or is never learnt from."""
        if "next_known" not in self.buffer.fields:
            return []
        if self._needs.reads_next:
            return ["next_known"]
        return ["next_known", "terminals"] if members("next_observations", self._names) else []

    def _sides(self, block: Block, rows: int) -> Array:
        """Each row's side, if it had a valid window."""
        sides = np.zeros(rows, np.int8) if self._rule is None else self._rule.evaluate(block, rows).view(np.int8)
        if self._where is not None:
            sides[~self._where.evaluate(block, rows)] = -1
        if self._next_flags:
            sides[~any_set(block, self._next_flags)] = -1
        return sides


class Group(ABC):
    """A set of slots that are all equally likely to be drawn.

    Its members have the positions 0 to `count` - 1, in an order that depends only on who they are.
    """

    count: int

    @abstractmethod
    def at(self, positions: Array) -> Array:
        """The members' slots, as int64."""

    def draw(self, generator: np.random.Generator, size: int, *, replace: bool) -> Array:
        """`size` slots in random order. The cost follows `size`, however large `count` is."""
        if not replace:
            return self.at(generator.choice(self.count, size, replace=False))
        # Quicker than `integers` for a batch. The product stays below `count`, and the bias is at most count / 2**53.
        scaled = generator.random(size)
        scaled *= self.count
        return self.at(scaled.astype(np.int64))


def with_floats_as(dtype: str, batch: Block) -> Block:
    return {name: rows.astype(dtype, copy=False) if rows.dtype.kind == "f" else rows for name, rows in batch.items()}


def _stored(gatherer: Callable[[list[str]], Gather], names: list[str]) -> Read:
    """The lowest layer."""
    if not names:
        return lambda draw, slots: {}
    gather = gatherer(names)

    def read(draw: Draw, slots: Array) -> Block:
        draw.touched.append(slots)
        return gather(slots)

    return read


def _partition_rule(buffer: Buffer, text: str | None) -> Expression:
    text = buffer.partition_rule if text is None else text
    if text is None:
        raise SamplingError(
            f"{buffer.path} has no costs and no partition of its own; give a rule, such as "
            "partition='rewards > 1' or --partition 'rewards > 1'"
        )
    return Expression.condition(text, buffer.fields)
