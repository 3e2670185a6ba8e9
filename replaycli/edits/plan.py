"""The base of every edit: a map from input blocks to output blocks, fixed before any row is written."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from replaycli.edits.bitmask import Bitmask
from replaycli.reporting import Reporter
from replaycli.schema import Block, Field

Counts: TypeAlias = Counter[tuple[str, str]]
"""How often something happened, by what it was and to what, such as ("changed", "rewards"). Shards' counts add up."""


@dataclass(frozen=True)
class Plan(ABC):
    """Maps blocks of an input to blocks of an output that has these `fields` and `rows` in all.

    A plan can be pickled and remembers nothing between blocks, so any range of rows can be done alone, in blocks of any
    size, with the same result.
    """

    fields: Mapping[str, Field]
    rows: int

    def needs(self, start: int, stop: int) -> bool:
        """Whether this range of the input adds anything to the output, and so is worth reading."""
        return True

    def reads(self, name: str) -> bool:
        """Whether this field of the input has a part in the output."""
        return name in self.fields

    def rewrites(self, name: str) -> bool:
        """Whether a row may hold another value in this field than it had."""
        return True

    def within(self, start: int, stop: int) -> Plan:
        """The plan for this range of the input alone: it has the range's `rows`, and holds nothing about the rest."""
        return replace(self, rows=stop - start)

    @abstractmethod
    def apply(self, block: Block, first_row: int, counts: Counts) -> Block:
        """The output for the input's rows from `first_row` on. It adds to `counts`, and leaves `block` as it was."""

    def report(self, counts: Counts, reporter: Reporter) -> None:  # noqa: B027
        """Report what `apply` counted over all the rows. The output has not appeared yet."""


@dataclass(frozen=True)
class Selection(Plan):
    """Keeps some rows as they are. Ids and steps stay too, so that the gaps can be seen."""

    kept: Bitmask

    @classmethod
    def of(cls, fields: Mapping[str, Field], kept: Bitmask) -> Selection:
        return cls(dict(fields), kept.count, kept)

    def needs(self, start: int, stop: int) -> bool:
        return bool(self.kept.unpack(start, stop).any())

    def rewrites(self, name: str) -> bool:
        return False

    def within(self, start: int, stop: int) -> Selection:
        rows = sum(int(np.count_nonzero(flags)) for flags in self.kept.pieces(start, stop))
        return Selection(self.fields, rows, self.kept.excerpt(start, stop))

    def apply(self, block: Block, first_row: int, counts: Counts) -> Block:
        flags = self.kept.unpack(first_row, first_row + len(block["terminals"]))
        if flags.all():
            return block
        places = np.flatnonzero(flags)
        return {name: rows.take(places, 0) for name, rows in block.items()}
