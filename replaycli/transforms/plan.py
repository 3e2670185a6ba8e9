"""What every edit is, once the whole dataset has had its say."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace

from replaycli.schema import Block, Field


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

    def within(self, start: int, stop: int) -> Plan:
        """The plan for this range of the input alone: it has the range's `rows`, and holds nothing about the rest."""
        return replace(self, rows=stop - start)

    @abstractmethod
    def apply(self, block: Block, first_row: int) -> Block:
        """The output for the input's rows from `first_row` on. The block is left as it was."""
