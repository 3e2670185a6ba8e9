"""One pass over a buffer's rows, into something that adds them up."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from copy import deepcopy
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from replaycli.episodes.table import EpisodeScanner
from replaycli.reporting import Reporter
from replaycli.schema import Block, Field
from replaycli.store.buffer import Buffer
from replaycli.store.sharding.tasks import blocks_in, over_shards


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


class Tally(Protocol):
    """Like an accumulator, for columns that were worked out from the rows."""

    def take(self, table: Block) -> None: ...

    def merge(self, other: Any) -> None: ...


AnyAccumulator = TypeVar("AnyAccumulator", bound=Accumulator)
AnyTally = TypeVar("AnyTally", bound=Tally)


def scan(buffer: Buffer, accumulator: AnyAccumulator, reporter: Reporter, label: str) -> AnyAccumulator:
    """Give each shard's rows to a copy of an empty accumulator, and return the copies merged in order."""
    parts = over_shards(buffer, partial(_filled, accumulator, label), reporter, label)
    whole = next(parts)
    for part in parts:
        whole.merge(part)
    return whole


def _filled(empty: AnyAccumulator, label: str, buffer: Buffer, rows: range, reporter: Reporter) -> AnyAccumulator:
    accumulator, first_row = deepcopy(empty), rows.start
    for block in blocks_in(buffer, rows, accumulator.inputs, reporter, label):
        accumulator.add(block, first_row)
        first_row += len(next(iter(block.values())))
    return accumulator


class OverEpisodes(Generic[AnyTally]):
    """Gives a tally the lines of the complete episodes. Fragments are only counted, so that they don't skew returns."""

    def __init__(self, fields: Mapping[str, Field], tally: AnyTally) -> None:
        self._scanner = EpisodeScanner(fields)
        self._tally = tally
        self.inputs = self._scanner.inputs
        self.complete = self.fragments = self.fragment_rows = 0

    def add(self, block: Block, first_row: int) -> None:
        self._take(self._scanner.add(block, first_row))

    def merge(self, other: OverEpisodes[AnyTally]) -> None:
        self.finish().merge(other.finish())
        self.complete += other.complete
        self.fragments += other.fragments
        self.fragment_rows += other.fragment_rows

    def finish(self) -> AnyTally:
        """The tally, once the last episode is in it and in the counts."""
        self._take(self._scanner.finish())
        return self._tally

    def _take(self, table: Block) -> None:
        complete = table["complete"]
        self.complete += int(np.count_nonzero(complete))
        self.fragments += int(np.count_nonzero(~complete))
        self.fragment_rows += int(table["length"][~complete].sum())
        self._tally.take({name: column[complete] for name, column in table.items()})
