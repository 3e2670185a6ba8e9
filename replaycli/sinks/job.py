"""What a target's writer is given."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from replaycli.reporting import Reporter, tracked
from replaycli.schema import Block
from replaycli.sinks.slots import Slot, slot_values
from replaycli.sinks.succession import Needs, fitted_blocks
from replaycli.store.buffer import Buffer


@dataclass(frozen=True)
class Job:
    """A buffer that the target has been found able to hold."""

    buffer: Buffer
    output: Path
    """Where the result will be, rather than the temporary place that it is written to."""
    needs: Needs
    rows: int
    """How many will be written."""
    slots: list[Slot]
    layout: str | None
    keyed: bool
    """Whether a pickle's rows are dicts rather than tuples."""
    history: tuple[dict[str, Any], ...]
    reporter: Reporter
    dataset_id: str | None = None

    def blocks(self, label: str = "writing", fields: Iterable[str] | None = None) -> Iterator[Block]:
        """The rows with the buffer's own fields, ended or left out as `needs` asks."""
        names = list(self.buffer.fields if fields is None else fields)
        return tracked(fitted_blocks(self.buffer, names, self.needs), self.reporter, label, self.rows)

    def columns(self) -> Iterator[Block]:
        """The rows as the slots name them."""
        return (slot_values(self.slots, block) for block in self.blocks())
