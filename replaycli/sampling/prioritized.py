"""Prioritized experience replay (Schaul et al., arXiv 1511.05952), in its proportional form."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from replaycli.sampling.checks import checked_number
from replaycli.sampling.population import Criteria, Population
from replaycli.sampling.weighted import WeightedSampler
from replaycli.sampling.windows import Window
from replaycli.schema import Array, Block
from replaycli.store.buffer import Buffer


class PrioritizedSampler(WeightedSampler):
    """Draws row i with the chance P(i) = p_i**alpha / sum, and adds `weights` to the batch.

    The weights are (N P(i))**-beta over the largest weight: that of all drawable rows for `normalize="global"`, or of
    the batch for `"batch"`. Priorities start as the buffer's `priorities` field, or else at 1, and a row whose priority
    is 0 is never drawn. `update` never changes a finished file. The other options are those of `UniformSampler`.
    """

    def __init__(
        self,
        buffer: Buffer,
        *,
        alpha: float = 0.6,
        beta: float = 0.4,
        eps: float = 1e-6,
        normalize: str = "global",
        seed: int | None = None,
        replace: bool = True,
        fields: Iterable[str] | None = None,
        where: str | None = None,
        window: Window | None = None,
        min_rows: int = 0,
        allow_short: bool = False,
    ) -> None:
        self._set_weighting(beta, eps, normalize)
        super().__init__(
            buffer,
            Criteria(alpha=checked_number(alpha, "alpha")),
            seed=seed,
            replace=replace,
            fields=fields,
            where=where,
            window=window,
            min_rows=min_rows,
            allow_short=allow_short,
        )

    def _choose(self, population: Population, generator: np.random.Generator, size: int) -> tuple[Array, Block]:
        assert population.priorities is not None
        tree = population.priorities.trees[0]
        slots = tree.draw(generator, size, replace=self._replace)
        masses = tree.masses.take(slots)
        # N and the sum cancel out, and the smallest mass has the largest weight.
        smallest = tree.smallest if self._normalize == "global" else masses.min()
        return slots, {"weights": (smallest / masses) ** self._beta}
