"""The sampler that gives every row the same chance."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from replaycli.arguments import checked_count, checked_float_type
from replaycli.public import public
from replaycli.sampling.population import Criteria, Population
from replaycli.sampling.sampler import Sampler, exclusive
from replaycli.sampling.windows import Windows
from replaycli.schema import Array, Block
from replaycli.store.buffer import Buffer


@public
class UniformSampler(Sampler):
    """Draws batches in which every drawable row is equally likely. The other samplers take these options too.

    - `seed` fixes the batches; without it one is drawn, and kept as `sampler.seed`. A worker process that inherits the
      sampler, or is sent it, draws from a stream of its own.
    - `replace=False` keeps a row from appearing twice in one batch. A batch larger than the drawable rows is then an
      error, or with `allow_short` holds them all.
    - `fields` names the fields or groups to return: by default, all. If they include next observations, rows where
      that is unknown are not drawn, unless they are terminal.
    - `where` is an expression, such as `costs > 0`, that a drawn row must pass.
    - `window` gathers rows around each drawn row: any `Window`, such as `Steps(32)`, or a list of them.
    - `dtype`, such as "float32", is that of every float in the batch.
    - With fewer than `min_rows` drawable rows, `ready` is false and `sample` raises `SamplingError`.
    """

    def __init__(
        self,
        buffer: Buffer,
        *,
        seed: int | None = None,
        replace: bool = True,
        fields: Iterable[str] | None = None,
        where: str | None = None,
        window: Windows = None,
        min_rows: int = 0,
        allow_short: bool = False,
        dtype: DTypeLike | None = None,
    ) -> None:
        criteria = Criteria(fields, where, window, dtype=checked_float_type(dtype))
        super().__init__(buffer, criteria, seed=seed, replace=replace, min_rows=min_rows, allow_short=allow_short)
        self._unvisited = np.empty(0, np.int64)
        self._resuming = False

    @exclusive
    def epoch(self, batch_size: int) -> Iterator[Block]:
        """Every drawable row once, in random order. The last batch may be short.

        On a live buffer these are the rows that it has now, less those evicted before their turn. After
        `load_state_dict`, the first call finishes the epoch that was under way.
        """
        size, population = checked_count(batch_size, "batch_size", least=1), self._refreshed()
        if not self._resuming:
            slots = population.groups[0].draw(self._stream.generator, self._check_ready(population), replace=False)
            self._unvisited = population.indices_of(slots)
        self._resuming = False
        return self._visit(self._unvisited, size)

    def _saved(self) -> dict[str, Any]:
        return {"unvisited": self._unvisited.copy()}

    def _choose(self, population: Population, generator: np.random.Generator, size: int) -> tuple[Array, Block]:
        return population.groups[0].draw(generator, size, replace=self._replace), {}

    def _restore(self, state: Mapping[str, Any]) -> None:
        self._unvisited = np.array(state["unvisited"], np.int64)
        self._resuming = bool(len(self._unvisited))

    def _visit(self, indices: Array, size: int) -> Iterator[Block]:
        for start in range(0, len(indices), size):
            batch = self._read_remaining(indices[start : start + size])
            # A copy at the end lets go of the whole order.
            self._unvisited = indices[start + size :] if start + size < len(indices) else indices[:0].copy()
            if batch is not None:
                yield batch

    @exclusive
    def _read_remaining(self, indices: Array) -> Block | None:
        while True:
            population = self._refreshed()
            slots = population.drawable(population.slots_of(indices)[0])
            if not len(slots):
                return None
            if (batch := population.read(slots.copy(), self._stream.generator)) is not None:
                return batch
