"""The sampler that gives every row the same chance."""

from __future__ import annotations

import numpy as np

from replaycli.sampling.sampler import Sampler
from replaycli.schema import Array


class UniformSampler(Sampler):
    """Draws batches in which every drawable row is equally likely.

    - `seed` fixes the batches; without it one is drawn, and kept as `sampler.seed`. A worker process that inherits the
      sampler, or is sent it, draws from a stream of its own.
    - `replace=False` keeps a row from appearing twice in one batch. A batch larger than the drawable rows is then an
      error, or with `allow_short` holds them all.
    - `fields` names the fields or groups to return: by default, all. If they include next observations, rows where
      that is unknown are not drawn, unless they are terminal.
    - `where` is an expression, such as `costs > 0`, that a row must pass.
    - With fewer than `min_rows` drawable rows, `ready` is false and `sample` raises `SamplingError`.
    """

    def _choose(self, generator: np.random.Generator, count: int, size: int) -> Array:
        return uniform_positions(generator, count, size, replace=self._replace)


def uniform_positions(generator: np.random.Generator, count: int, size: int, *, replace: bool) -> Array:
    """`size` int64 numbers below `count`, in random order. The cost follows `size`, however large `count` is."""
    if not replace:
        return generator.choice(count, size, replace=False)
    # Quicker than `integers` for a batch. The product stays below `count`, and the bias is at most count / 2**53.
    scaled = generator.random(size)
    scaled *= count
    return scaled.astype(np.int64)
