"""The rows that a sampler may draw."""

from __future__ import annotations

import numpy as np

from replaycli.errors import UsageError
from replaycli.expressions import Expression
from replaycli.reporting import counted
from replaycli.schema import Array
from replaycli.store.buffer import Buffer


class DrawableRows:
    """The rows that pass `where` and, if `needs_next`, have a next observation that is known or can't matter.

    They have the positions 0 to `count` - 1, which is all that a selector sees of them. Finding them takes one pass
    over the fields in question, and no time or memory when nothing restricts them.
    """

    def __init__(self, buffer: Buffer, *, where: str | None, needs_next: bool) -> None:
        if not isinstance(where, str | None):
            raise UsageError(f"where must be an expression, such as 'costs > 0', not {type(where).__name__}")
        self._buffer = buffer
        self._where = None if where is None else Expression.condition(where, buffer.fields)
        self._check_next = needs_next and "next_known" in buffer.fields
        self.unknown_next = 0
        """How many rows pass `where`, but lack their next observation."""
        self._rows = self._scan() if self._where is not None or self._check_next else None
        self.count = len(buffer) if self._rows is None else len(self._rows)

    def rows_at(self, positions: Array) -> Array:
        """Row numbers, as int64."""
        return positions if self._rows is None else self._rows.take(positions).astype(np.int64, copy=False)

    def describe(self) -> str:
        """How many rows can be drawn, and why the others can't."""
        total = len(self._buffer)
        if self.count == total:
            return f"{self._buffer.path} has {counted(total, 'row')}"
        reasons = []
        if self._where is not None and (failing := total - self.count - self.unknown_next):
            reasons.append(f"`{self._where.text}` is false for {failing:,}")
        if self.unknown_next:
            reasons.append(f"the next observation is unknown for {self.unknown_next:,}")
        return f"{self.count:,} of the {total:,} rows of {self._buffer.path} can be drawn ({'; '.join(reasons)})"

    def _scan(self) -> Array | None:
        """The drawable rows' numbers, or None if that is all of them."""
        names = ["terminals", *(self._where.inputs if self._where else ()), *["next_known"] * self._check_next]
        dtype = np.min_scalar_type(len(self._buffer))
        parts, start = [], 0
        for block in self._buffer.blocks(names):
            kept = self._where.evaluate(block) if self._where else np.ones_like(block["terminals"])
            if self._check_next:
                # Nothing is bootstrapped from the state after a terminal, so its placeholder does no harm.
                usable = block["next_known"] | block["terminals"]
                self.unknown_next += int(np.count_nonzero(kept & ~usable))
                kept &= usable
            parts.append((np.flatnonzero(kept) + start).astype(dtype))
            start += len(kept)
        return None if sum(map(len, parts)) == start else np.concatenate(parts)
