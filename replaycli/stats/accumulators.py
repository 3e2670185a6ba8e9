"""Accumulators, which add up a buffer's rows block by block, and `scan`, the one pass that fills them."""

from __future__ import annotations

import pickle
from collections.abc import Container, Mapping, Sequence
from functools import partial
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from replaycli.episodes.table import EpisodeScanner
from replaycli.expressions import Expression
from replaycli.labels import Labels
from replaycli.reporting import Reporter
from replaycli.schema import Array, Block, Field
from replaycli.stats.text import recoder
from replaycli.store.buffer import Buffer
from replaycli.store.derived import calls_among
from replaycli.store.fillers import Fillers
from replaycli.store.sharding.tasks import blocks_in, over_shards

PIECE_VALUES = 1 << 18


class Accumulator(Protocol):
    """Adds up rows in bounded memory, and can be pickled.

    Copies of an empty one may each take a range of rows that starts with an episode. Merged, they give what one pass
    would: counts and extremes exactly, and sums of floats to within rounding.
    """

    @property
    def inputs(self) -> Sequence[str]:
        """The fields that a block must hold."""

    def add(self, block: Block, first_row: int) -> None: ...

    def merge(self, other: Any) -> None: ...


class PartAccumulator(Protocol):
    """Like an `Accumulator`, for what another one works out from the rows: a table of columns, or one column."""

    def add(self, values: Any, /) -> None: ...

    def merge(self, other: Any) -> None: ...


AnyAccumulator = TypeVar("AnyAccumulator", bound=Accumulator)
AnyPart = TypeVar("AnyPart", bound=PartAccumulator)


def scan(buffer: Buffer, accumulator: AnyAccumulator, reporter: Reporter, label: str) -> AnyAccumulator:
    """Give each shard's rows to a copy of an empty accumulator, and return the copies merged in order."""
    # Loading a pickle copies a long table of labels several times as fast as `deepcopy` does.
    work = partial(_filled, pickle.dumps(accumulator), calls_among(accumulator.inputs, buffer, reporter), label)
    parts = over_shards(buffer, work, reporter, label)
    whole: AnyAccumulator = next(parts)
    for part in parts:
        whole.merge(part)
    return whole


def _filled(empty: bytes, calls: list[Expression], label: str, buffer: Buffer, rows: range, reporter: Reporter) -> Any:
    accumulator, first_row = pickle.loads(empty), rows.start
    for block in blocks_in(buffer, rows, accumulator.inputs, reporter, label, calls):
        accumulator.add(block, first_row)
        first_row += len(next(iter(block.values())))
    return accumulator


class OverEpisodes(Generic[AnyPart]):
    """Gives `inner` the totals of each complete episode. Fragments are only counted, as they would skew returns."""

    def __init__(self, fields: Mapping[str, Field], inner: AnyPart, totals: Container[str] | None = None) -> None:
        self._scanner = EpisodeScanner(fields, totals)
        self._inner = inner
        self.inputs = self._scanner.inputs
        self.complete = self.fragments = self.fragment_rows = 0

    def add(self, block: Block, first_row: int) -> None:
        self._add_episodes(self._scanner.add(block, first_row))

    def merge(self, other: OverEpisodes[AnyPart]) -> None:
        self.finish().merge(other.finish())
        self.complete += other.complete
        self.fragments += other.fragments
        self.fragment_rows += other.fragment_rows

    def finish(self) -> AnyPart:
        """`inner`, once the last episode is in it and in the counts."""
        self._add_episodes(self._scanner.finish())
        return self._inner

    def _add_episodes(self, table: Block) -> None:
        complete = table["complete"]
        self.complete += int(np.count_nonzero(complete))
        self.fragments += int(np.count_nonzero(~complete))
        self.fragment_rows += int(table["length"][~complete].sum())
        self._inner.add({name: column[complete] for name, column in table.items()})


class ByColumn(dict[str, AnyPart]):
    """Gives each column, where a table has it, to the accumulator under its name."""

    def add(self, table: Block) -> None:
        for name in self.keys() & table.keys():
            self[name].add(table[name])

    def merge(self, other: ByColumn[AnyPart]) -> None:
        for name, accumulator in self.items():
            accumulator.merge(other[name])


class Column(NamedTuple):
    """One value of an expression's row, by its flat `place` or its name, or all of them together where that is None."""

    label: str
    text: str
    place: int | str | None
    table: Labels | None = None
    """For text: the table whose codes it is given in, whichever file it is from."""


class OverValues(Generic[AnyPart]):
    """Gives `inner` some columns of the rows, under their labels. Fillers are left out."""

    def __init__(self, fields: Mapping[str, Field], columns: Sequence[Column], inner: AnyPart) -> None:
        self._inner = inner
        self._expressions = {text: Expression(text, fields) for text in dict.fromkeys(own.text for own in columns)}
        self.inputs = [name for expression in self._expressions.values() for name in expression.inputs]
        self._fillers = Fillers(fields)
        self.inputs += [mark for own in self._expressions.values() for mark in self._fillers.inputs(own.source)]
        self.rows, self._columns = 0, []
        for label, text, place, table in columns:
            field = self._expressions[text].field
            position = (field.names or ()).index(place) if isinstance(place, str) else place
            self._columns.append((label, text, position, recoder(field, table)))

    def add(self, block: Block, first_row: int) -> None:
        self.rows += len(next(iter(block.values())))
        results = {text: expression.evaluate(block) for text, expression in self._expressions.items()}
        real = {text: self._fillers.real_results(expression, block) for text, expression in self._expressions.items()}
        for label, text, place, recode in self._columns:
            values = _column(results[text], place)
            if (flags := real[text]) is not None:
                values = values[_column(flags, place)]
            for start in range(0, len(values), PIECE_VALUES):
                self._inner.add({label: recode(values[start : start + PIECE_VALUES])})

    def merge(self, other: OverValues[AnyPart]) -> None:
        self.rows += other.rows
        self._inner.merge(other._inner)

    def finish(self) -> AnyPart:
        return self._inner


def _column(rows: Array, place: int | None) -> Array:
    return rows.reshape(-1) if place is None else rows.reshape(len(rows), -1)[:, place]
