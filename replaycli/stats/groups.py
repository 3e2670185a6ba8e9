"""The groups of `--by`: the rows that share a value of an expression, and an accumulator for each of them."""

from __future__ import annotations

import math
import pickle
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, NamedTuple

import numpy as np

from replaycli.episodes.succession import episode_starts
from replaycli.errors import InputError
from replaycli.expressions import Expression
from replaycli.limiting import current_limits, how_to_raise
from replaycli.reporting import Reporter
from replaycli.schema import Array, Block, Field
from replaycli.stats.accumulators import AnyAccumulator, scan
from replaycli.store.buffer import Buffer
from replaycli.store.derived import measured, warn_of_fragments
from replaycli.store.fillers import Fillers
from replaycli.store.joins import SOURCE_IDS
from replaycli.store.sharding.tasks import blocks_in
from replaycli.store.source_names import source_names

ABSENT = "(absent)"


class Group(NamedTuple):
    """`name` is unlike those of the buffer's other groups. `value` is None where strict JSON has none for it."""

    name: str
    value: str | float | None


class _Key:
    """What the rows are grouped by."""

    def __init__(self, text: str, fields: Mapping[str, Field]) -> None:
        self.expression, self._fillers = Expression.single(text, fields), Fillers(fields)
        self.inputs = [*self.expression.inputs, *self._fillers.inputs(self.expression.source)]

    def of(self, block: Block) -> tuple[Array, Array]:
        """Each row's value, and whether that is a real one and no filler."""
        values, real = self.expression.evaluate(block), self._fillers.real_results(self.expression, block)
        return values, np.ones(len(values), bool) if real is None else real


@dataclass(frozen=True)
class Grouping:
    """A buffer's groups: one for each of `values`, which ascend to any NaN, and then one for any fillers."""

    key: _Key
    values: Array
    groups: list[Group]
    cuts_episodes: bool
    """Whether some episode has rows in several groups."""

    @property
    def inputs(self) -> list[str]:
        return self.key.inputs

    def of(self, block: Block) -> Array:
        """The number of each row's group. A row that did not meet `where` gets that of some group."""
        values, real = self.key.of(block)
        last = len(self.groups) - 1
        return np.where(real, np.minimum(np.searchsorted(self.values, values), last), last)

    def rows_of(self, buffer: Buffer, group: int, most: int) -> Iterator[Array]:
        """The numbers of a group's rows, at most so many at a time."""
        first_row = 0
        for block in self._blocks(buffer, "terminals"):
            rows = first_row + np.flatnonzero(self.of(block) == group)
            yield from (rows[start : start + most] for start in range(0, len(rows), most))
            first_row += len(block["terminals"])

    def of_episodes(self, buffer: Buffer) -> Array:
        """The number of each episode's or fragment's group, or one past the last if it has rows in several."""
        mixed, pieces, last_id = len(self.groups), list[Array](), None
        for block in self._blocks(buffer, "episode_ids"):
            ids, numbers = block["episode_ids"], self.of(block).astype(np.min_scalar_type(mixed))
            starts = np.flatnonzero(episode_starts(ids))
            owners = np.minimum.reduceat(numbers, starts)
            owners[owners != np.maximum.reduceat(numbers, starts)] = mixed
            if ids[0] == last_id:
                if owners[0] != pieces[-1][-1]:
                    owners[0] = mixed
                pieces[-1] = pieces[-1][:-1]
            pieces.append(owners)
            last_id = ids[-1]
        return np.concatenate(pieces)

    def _blocks(self, buffer: Buffer, further: str) -> Iterator[Block]:
        return blocks_in(buffer, range(len(buffer)), [further, *self.inputs], Reporter(), "", [self.key.expression])


def grouping_of(buffer: Buffer, by: str, where: str | None, reporter: Reporter) -> Grouping:
    """The groups among the rows that meet `where`, from one pass. Raises InputError past the limit `groups`."""
    key = _Key(by, buffer.fields)
    measured(buffer, [key.expression], reporter)
    warn_of_fragments(buffer, key.expression, reporter)
    condition = None if where is None else Expression.condition(where, buffer.fields)
    found = scan(buffer, _DistinctValues(key, condition, buffer.path), reporter, "finding the groups")
    groups = _groups(buffer, key.expression, found.values) + [Group(ABSENT, None)] * found.has_fillers
    uses = Counter(group.name for group in groups)
    numbers = [*found.values.tolist(), "no value"]
    distinct = [
        group._replace(name=f"{group.name} ({number})") if uses[group.name] > 1 else group
        for group, number in zip(groups, numbers, strict=False)
    ]
    return Grouping(key, found.values, distinct, found.cuts_episodes)


def _groups(buffer: Buffer, expression: Expression, values: Array) -> list[Group]:
    labels, numbers = expression.field.labels, values.tolist()
    if labels is not None:
        known = range(len(labels))
        return [
            Group(labels[code], labels[code]) if code in known else Group(f"(code {code})", None) for code in numbers
        ]
    if values.dtype == bool:
        return [Group(str(flag).lower(), flag) for flag in numbers]
    is_source = expression.source == SOURCE_IDS and values.dtype.kind in "iu"
    names = source_names(buffer, numbers) if is_source else {}
    # numpy spells a float32 with only the digits that it has. Adding 0 turns -0.0 into 0.0.
    spelled = [str(value + values.dtype.type(0)).removesuffix(".0") for value in values]
    return [
        Group(names.get(number, text), number if math.isfinite(number) else None)
        for number, text in zip(numbers, spelled, strict=True)
    ]


class _DistinctValues:
    """An accumulator of a key's values, which stops the pass as soon as they are too many."""

    def __init__(self, key: _Key, where: Expression | None, path: Path) -> None:
        self._key, self._where, self._path = key, where, path
        self.inputs = ["episode_ids", *key.inputs, *(where.inputs if where else ())]
        self.values = key.expression.field.empty(0)
        self.has_fillers = self.cuts_episodes = False
        self._last_row = [np.empty(0, np.int64), self.values, np.empty(0, bool)]

    def add(self, block: Block, first_row: int) -> None:
        wanted = slice(None) if self._where is None else self._where.evaluate(block)
        columns = zip(self._last_row, (block["episode_ids"], *self._key.of(block)), strict=True)
        ids, values, real = (np.concatenate([last, column[wanted]]) for last, column in columns)
        self._last_row = [ids[-1:], values[-1:], real[-1:]]
        is_nan, changes = np.isnan(values), np.ones(len(ids), bool)
        changes[1:] = ((values[1:] != values[:-1]) & ~(is_nan[1:] & is_nan[:-1])) | (real[1:] != real[:-1])
        self._take(values[changes & real], not real.all(), bool((changes[1:] & (ids[1:] == ids[:-1])).any()))

    def merge(self, other: _DistinctValues) -> None:
        self._take(other.values, other.has_fillers, other.cuts_episodes)

    def _take(self, values: Array, has_fillers: bool, cuts_episodes: bool) -> None:
        self.values = np.union1d(self.values, values)
        self.has_fillers |= has_fillers
        self.cuts_episodes |= cuts_episodes
        if (count := len(self.values) + self.has_fillers) > current_limits().groups:
            by = self._key.expression
            coarser = "a condition" if by.field.labels is not None else "a condition, or round(...) or // for ranges"
            raise InputError(
                f"{self._path}: --by {by.text} makes too many groups, at least {count:,}; "
                f"group by {coarser}, filter the rows first, or {how_to_raise('groups')}"
            )


class ByGroup(Generic[AnyAccumulator]):
    """An accumulator that gives each group's rows to a copy of an empty one, as if they were a file of their own."""

    def __init__(self, grouping: Grouping, empty: AnyAccumulator) -> None:
        self._grouping, self.inputs = grouping, [*empty.inputs, *grouping.inputs]
        pickled = pickle.dumps(empty)
        self.parts: list[AnyAccumulator] = [pickle.loads(pickled) for _ in grouping.groups]
        self._next_rows: dict[int, int] = {}

    def add(self, block: Block, first_row: int) -> None:
        numbers = self._grouping.of(block)
        for number, count in enumerate(np.bincount(numbers).tolist()):
            if count:
                rows = np.flatnonzero(numbers == number)
                own = block if count == len(numbers) else {name: values.take(rows, 0) for name, values in block.items()}
                # A group's rows are numbered on from its first, so that an episode which lacks some has a gap.
                start = self._next_rows.get(number, first_row + int(rows[0]))
                self.parts[number].add(own, start)
                self._next_rows[number] = start + count

    def merge(self, other: ByGroup[Any]) -> None:
        for part, more in zip(self.parts, other.parts, strict=True):
            part.merge(more)
