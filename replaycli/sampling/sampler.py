"""What all samplers share: their options, their checks, and reading the rows that were chosen."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

import numpy as np

from replaycli.errors import SamplingError, UsageError
from replaycli.reporting import counted
from replaycli.sampling.drawable import DrawableRows
from replaycli.sampling.randomness import BranchingStream
from replaycli.schema import Array, Block, members
from replaycli.seeds import settle_seed
from replaycli.store.buffer import Buffer, field_names, gatherer

MOST_ROWS = 1 << 44


class Sampler(ABC):
    """Draws batches. A subclass is a selector: it chooses among positions, and knows nothing of fields or files."""

    def __init__(
        self,
        buffer: Buffer,
        *,
        seed: int | None = None,
        replace: bool = True,
        fields: Iterable[str] | None = None,
        where: str | None = None,
        min_rows: int = 0,
        allow_short: bool = False,
    ) -> None:
        if not isinstance(buffer, Buffer):
            raise UsageError(f"a sampler needs a buffer, as from replaycli.open(path), not {type(buffer).__name__}")
        self.buffer = buffer
        self.seed = settle_seed(seed)
        self._replace, self._allow_short = replace, allow_short
        self._min_rows = checked_count(min_rows, "min_rows", least=0)
        self._names = field_names(buffer, fields)
        needs_next = bool(members("next_observations", self._names))
        self._drawable = DrawableRows(buffer, where=where, needs_next=needs_next)
        self._stream = BranchingStream(self.seed, "sample")
        self._gather = gatherer(buffer, self._names)

    @property
    def ready(self) -> bool:
        """Whether at least `min_rows` rows can be drawn, and at least one."""
        return self._drawable.count >= (self._min_rows or 1)

    def sample(self, batch_size: int) -> Block:
        """Fresh, writable arrays of `batch_size` rows, by field name, and the rows' numbers as `indices`."""
        positions = self._choose(self._stream.generator, self._drawable.count, self._settle_size(batch_size))
        indices = self._drawable.rows_at(positions)
        batch = self._gather(indices)
        batch["indices"] = indices
        return batch

    @abstractmethod
    def _choose(self, generator: np.random.Generator, count: int, size: int) -> Array:
        """`size` int64 positions below `count`, which is large enough."""

    def _settle_size(self, batch_size: int) -> int:
        size, drawable = checked_count(batch_size, "batch_size", least=1), self._drawable
        if not self.ready:
            if drawable.count:
                raise SamplingError(f"not ready to sample: min_rows is {self._min_rows:,}, and {drawable.describe()}")
            raise SamplingError(f"there is nothing to sample: {drawable.describe()}")
        if self._replace and size > MOST_ROWS:
            raise SamplingError(f"a batch of {size:,} rows would not fit in any memory; ask for fewer")
        if self._replace or size <= drawable.count:
            return size
        if self._allow_short:
            return drawable.count
        raise SamplingError(
            f"can't draw {counted(size, 'row')} without replacement: {drawable.describe()}; "
            "ask for fewer, or allow repeats"
        )

    def __getstate__(self) -> dict[str, Any]:
        # The gatherer holds a memory map.
        return {**self.__dict__, "_gather": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._gather = gatherer(self.buffer, self._names)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} with seed {self.seed}: {self._drawable.describe()}>"


def describe_drawable(sampler: Sampler) -> str | None:
    """Which rows the sampler leaves out and why, or None if it can draw them all."""
    return sampler._drawable.describe() if sampler._drawable.count < len(sampler.buffer) else None


def checked_count(value: object, name: str, *, least: int) -> int:
    if not isinstance(value, (int, np.integer)) or isinstance(value, bool) or value < least:
        raise UsageError(f"{name} must be a whole number from {least} up, not {value!r}")
    return int(value)
