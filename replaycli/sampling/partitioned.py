"""The sampler that gives rare rows, such as violations or goals, a fixed share of each batch."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from replaycli.arguments import checked_float_type, checked_number
from replaycli.errors import SamplingError
from replaycli.public import public
from replaycli.reporting import counted
from replaycli.sampling.population import Criteria, Group, Population
from replaycli.sampling.prioritized import WeightedSampler
from replaycli.sampling.sampler import warns_of_copies
from replaycli.sampling.sum_tree import SumTree
from replaycli.sampling.windows import Windows
from replaycli.schema import Array, Block
from replaycli.store.buffer import Buffer


def quota_of(batch_size: int, fraction: float) -> int:
    """floor(batch_size * fraction): how many rows of a batch come from the partition."""
    # 100 * 0.29 is 28.999999999999996.
    return int(batch_size * fraction * (1 + 1e-14))


class _Layout:
    """The weights and `in_partition` of a batch, kept while its quota and the sizes of both sides stay the same."""

    def __init__(self, quota: int, rest: int, inside: int, outside: int) -> None:
        self.counts = quota, rest, inside, outside
        self._spans, self.weights = np.empty(quota + rest), np.empty(quota + rest)
        self.in_partition = np.zeros(quota + rest, bool)
        self.in_partition[:quota] = True
        self._spans[:quota], self._spans[quota:] = inside, outside
        if quota and rest:
            per_row = (quota + rest) / (inside + outside)
            self.weights[:quota], self.weights[quota:] = per_row * inside / quota, per_row * outside / rest
        else:
            self.weights.fill(1)

    def draw(
        self, generator: np.random.Generator, inside: Group | SumTree, outside: Group | SumTree, *, replace: bool
    ) -> Array:
        quota, rest, _, _ = self.counts
        if isinstance(inside, SumTree) or isinstance(outside, SumTree) or not (replace and quota and rest):
            sides = (inside, quota), (outside, rest)
            return np.concatenate([side.draw(generator, count, replace=replace) for side, count in sides if count])
        # As `Group.draw` does it, but for both sides at once, which halves the overhead.
        scaled = generator.random(quota + rest)
        scaled *= self._spans
        slots = scaled.astype(np.int64)
        slots[:quota], slots[quota:] = inside.at(slots[:quota]), outside.at(slots[quota:])
        return slots


@public
class PartitionedSampler(WeightedSampler):
    """Draws floor(batch_size * fraction) rows from the partition, which come first, and the rest from outside it.

    - `partition` is an expression such as `rewards > 1`. By default it is the buffer's own: usually `costs > 0`.
    - `fraction=None` is the partition's share of the drawable rows, rounded up or down at random so that it holds on
      average.
    - When a side is empty, or too small without replacement, the other fills the batch; with `strict`, it is an error.
    - The batch has `in_partition`, and `weights`: a side's share of the rows over its share of the batch.
    - With `alpha`, each side is drawn by priority, with `update`, `beta`, `eps` and `normalize` as in
      `PrioritizedSampler`. The weights are then the product of both corrections, over the largest.

    The other options are those of `UniformSampler`.
    """

    _layout: _Layout | None = None

    def __init__(
        self,
        buffer: Buffer,
        *,
        fraction: float | None = None,
        partition: str | None = None,
        strict: bool = False,
        alpha: float | None = None,
        beta: float = 0.4,
        eps: float = 1e-6,
        normalize: str = "global",
        seed: int | None = None,
        replace: bool = True,
        fields: Iterable[str] | None = None,
        where: str | None = None,
        window: Windows = None,
        min_rows: int = 0,
        allow_short: bool = False,
        dtype: DTypeLike | None = None,
    ) -> None:
        self._set_weighting(beta, eps, normalize)
        self.fraction, self._strict = fraction, strict
        alpha = None if alpha is None else checked_number(alpha, "alpha")
        criteria = Criteria(
            fields, where, window, partitioned=True, partition=partition, alpha=alpha, dtype=checked_float_type(dtype)
        )
        super().__init__(buffer, criteria, seed=seed, replace=replace, min_rows=min_rows, allow_short=allow_short)

    @property
    def fraction(self) -> float | None:
        """The partition's share of a batch. It can be changed at any time."""
        return self._fraction

    @fraction.setter
    @warns_of_copies
    def fraction(self, value: float | None) -> None:
        self._fraction = None if value is None else checked_number(value, "fraction", most=1)

    def _saved(self) -> dict[str, Any]:
        return super()._saved() | {"fraction": self.fraction}

    def _restore(self, state: Mapping[str, Any]) -> None:
        fraction = None if state["fraction"] is None else checked_number(state["fraction"], "fraction", most=1)
        super()._restore(state)
        self.fraction = fraction

    def _choose(self, population: Population, generator: np.random.Generator, size: int) -> tuple[Array, Block]:
        outside, inside = population.groups
        quota = self._quota(generator, size, inside.count, outside.count)
        if self._layout is None or self._layout.counts != (quota, size - quota, inside.count, outside.count):
            self._layout = _Layout(quota, size - quota, inside.count, outside.count)
        slots = self._layout.draw(generator, inside, outside, replace=self._replace)
        weights = np.ones(size) if self._fraction is None else self._layout.weights.copy()
        if population.priorities is not None:
            sides = zip(population.priorities.trees, (slice(quota, size), slice(0, quota)), strict=True)
            weights /= max(self._weigh(tree, slots[rows], weights[rows]) for tree, rows in sides if len(slots[rows]))
        return slots, {"in_partition": self._layout.in_partition.copy(), "weights": weights}

    def _weigh(self, tree: SumTree, slots: Array, weights: Array) -> float:
        """Multiply one side's weights by the correction for its priorities, and give the largest that counts."""
        mean, masses, of_quota = tree.total / tree.count, tree.masses.take(slots), weights.item(0)
        weights *= (masses / mean) ** -self._beta
        smallest = tree.smallest if self._normalize == "global" else masses.min()
        return float(max(of_quota * (smallest / mean) ** -self._beta, weights.max()))

    def _quota(self, generator: np.random.Generator, size: int, inside: int, outside: int) -> int:
        """How many rows the partition gives, if it has `inside` drawable rows and there are `outside` others."""
        if self._fraction is None:
            wanted, remainder = divmod(size * inside, inside + outside)
            wanted += generator.random() * (inside + outside) < remainder
        else:
            wanted = quota_of(size, self._fraction)
        if self._replace:
            quota = wanted if inside and outside else size if inside else 0
        else:
            quota = min(max(wanted, size - outside), inside)
        if self._strict and quota != wanted:
            side, needs, has = ("in", wanted, inside) if quota < wanted else ("outside", size - wanted, outside)
            raise SamplingError(
                f"the batch needs {counted(needs, 'row')} {side} the partition, but {self.buffer.path} has {has:,} "
                "there that can be drawn; without strict, the other side fills the batch"
            )
        return quota
