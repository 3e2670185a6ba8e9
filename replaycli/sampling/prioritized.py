"""Prioritized experience replay (Schaul et al., arXiv 1511.05952), in its proportional form."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from replaycli.arguments import checked_float_type, checked_number
from replaycli.errors import UsageError
from replaycli.public import public
from replaycli.sampling.population import Criteria, Population
from replaycli.sampling.priorities import Priorities
from replaycli.sampling.sampler import Sampler, exclusive, warns_of_copies
from replaycli.sampling.windows import Windows
from replaycli.schema import Array, Block
from replaycli.store.buffer import Buffer

_INDEX, _PRIORITY = np.dtype(np.int64), np.dtype(np.float64)


class WeightedSampler(Sampler):
    """What the samplers that can draw by priority share: alpha and beta, updates, and saved priorities."""

    def _set_weighting(self, beta: float, eps: float, normalize: str) -> None:
        if normalize not in ("global", "batch"):
            raise UsageError(f"normalize must be 'global' or 'batch', not {normalize!r}")
        self.beta = beta
        self._eps, self._normalize = checked_number(eps, "eps"), normalize

    @property
    def alpha(self) -> float | None:
        """How much priorities count: 0 for not at all. Setting it takes a pass over the priorities in memory."""
        return self._criteria.alpha

    @alpha.setter
    @warns_of_copies
    @exclusive
    def alpha(self, value: float) -> None:
        self._set_alpha(checked_number(value, "alpha"))

    @property
    def beta(self) -> float:
        """How much of the priorities' bias the weights undo: 1 for all of it."""
        return self._beta

    @beta.setter
    @warns_of_copies
    def beta(self, value: float) -> None:
        self._beta = checked_number(value, "beta")

    @property
    @exclusive
    def priorities(self) -> Array:
        """A copy of the raw priorities, one for each of the buffer's rows, in their order."""
        return self._priorities().raw.take(self._population.all_slots())

    @warns_of_copies
    def update(self, indices: ArrayLike, priorities: ArrayLike) -> None:
        """Give rows new raw priorities, such as absolute TD errors, to which `eps` is added.

        Of a repeated index, the last counts. A row that a live buffer has evicted is ignored. If a priority is
        negative, NaN or infinite, or an index was never a row's, nothing is changed.
        """
        self._update(indices, priorities)
        self._population.save()

    @warns_of_copies
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._population.save()

    @exclusive
    def _update(self, indices: ArrayLike, priorities: ArrayLike) -> None:
        self._priorities()
        rows, raw = checked_update(indices, priorities)
        slots, present = self._population.slots_of(rows)
        if len(slots) < len(rows):
            rows, raw = rows[present], raw[present]
        self._population.prioritize(slots, rows, raw + self._eps)

    def _saved(self) -> dict[str, Any]:
        state: dict[str, Any] = {"alpha": self.alpha, "beta": self.beta}
        if self.alpha is not None:
            raw, slots = self._priorities().raw, self._population.all_slots()
            state |= {"indices": self._population.indices_of(slots), "priorities": raw.take(slots)}
        return state

    def _restore(self, state: Mapping[str, Any]) -> None:
        if (state["alpha"] is None) != (self.alpha is None):
            raise UsageError("only one of this sampler and the saved one is prioritized; give both alpha=, or neither")
        beta = checked_number(state["beta"], "beta")
        if self.alpha is not None:
            alpha, population = checked_number(state["alpha"], "alpha"), self._refreshed()
            rows, raw = checked_update(state["indices"], state["priorities"])
            population.check_saved(rows)
            slots, present = population.slots_of(rows)
            population.prioritize(slots, rows[present], raw[present])
            self._set_alpha(alpha)
        self._beta = beta

    def _set_alpha(self, alpha: float) -> None:
        priorities = self._priorities()
        if alpha != self._criteria.alpha:
            priorities.reweigh_all(alpha)
            self._criteria.alpha = alpha

    def _priorities(self) -> Priorities:
        priorities = self._refreshed().priorities
        if priorities is None:
            raise UsageError("this sampler has no priorities; make it with alpha=, such as alpha=0.6")
        return priorities


@public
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
        window: Windows = None,
        min_rows: int = 0,
        allow_short: bool = False,
        dtype: DTypeLike | None = None,
    ) -> None:
        self._set_weighting(beta, eps, normalize)
        alpha = checked_number(alpha, "alpha")
        criteria = Criteria(fields, where, window, alpha=alpha, dtype=checked_float_type(dtype))
        super().__init__(buffer, criteria, seed=seed, replace=replace, min_rows=min_rows, allow_short=allow_short)

    def _choose(self, population: Population, generator: np.random.Generator, size: int) -> tuple[Array, Block]:
        assert population.priorities is not None
        tree = population.priorities.trees[0]
        slots = tree.draw(generator, size, replace=self._replace)
        masses = tree.masses.take(slots)
        # N and the sum cancel out, and the smallest mass has the largest weight.
        smallest = tree.smallest if self._normalize == "global" else masses.min()
        return slots, {"weights": (smallest / masses) ** self._beta}


def checked_update(indices: ArrayLike, priorities: ArrayLike) -> tuple[Array, Array]:
    """Flat int64 indices, and as many float64 priorities."""
    try:
        rows, raw = np.asarray(indices), np.asarray(priorities)
    except (TypeError, ValueError, RuntimeError) as error:
        raise UsageError(f"indices and priorities must be arrays of numbers: {error}") from error
    if rows.ndim != 1 or rows.shape != raw.shape or rows.dtype is not _INDEX or raw.dtype is not _PRIORITY:
        rows, raw = _flat_update(rows, raw)
    # Quicker than `invalid_priorities`, and than `min` and `max`. Both find a NaN.
    for place in (raw.argmin(), raw.argmax()) if len(rows) else ():
        if not 0 <= raw.item(place) < math.inf:
            raise UsageError(
                f"a priority must be a finite number from 0 up, but that for index {rows[place]} is {raw[place]}; "
                "none was changed"
            )
    return rows, raw


def _flat_update(rows: Array, raw: Array) -> tuple[Array, Array]:
    if rows.size and (rows.dtype.kind not in "iu" or raw.dtype.kind not in "iuf"):
        raise UsageError(f"indices must be integers and priorities numbers, not {rows.dtype} and {raw.dtype}")
    if raw.ndim and raw.size != rows.size:
        raise UsageError(f"there are {rows.size:,} indices, but {raw.size:,} priorities")
    raw = raw.astype(_PRIORITY, copy=False).reshape(-1) if raw.ndim else np.full(rows.size, raw, _PRIORITY)
    return rows.astype(_INDEX, copy=False).reshape(-1), raw
