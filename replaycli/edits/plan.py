"""The base of every edit: a map from input blocks to output blocks, fixed before any row is written."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from replaycli.reporting import Reporter
from replaycli.schema import Block, Field
from replaycli.store.buffer import Buffer
from replaycli.store.metadata import Metadata
from replaycli.store.sharding.tasks import blocks_in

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
    intended: Collection[str] = field(default=(), kw_only=True)
    """Which of `PARTITION` and `VIOLATIONS` the user changes on purpose, and so gets no warning of."""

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

    def reading(self, buffer: Buffer, rows: range) -> Plan:
        """The plan for one pass over these whole episodes. One that needs more rows than its block's gets them here."""
        return self

    @abstractmethod
    def apply(self, block: Block, first_row: int, counts: Counts) -> Block:
        """The output for the input's rows from `first_row` on. It adds to `counts`, and leaves `block` as it was."""

    def report(self, counts: Counts, reporter: Reporter) -> None:  # noqa: B027
        """Report what `apply` counted over all the rows. The output has not appeared yet."""

    def amended(self, metadata: Metadata, reporter: Reporter) -> Metadata:
        """The output's metadata, with what only the rows could show."""
        return metadata


def scan(buffer: Buffer, names: Iterable[str], reporter: Reporter) -> Iterator[Block]:
    """These fields in blocks, with progress: one of the passes from which an edit works out its plan."""
    return blocks_in(buffer, range(len(buffer)), names, reporter, "reading")
