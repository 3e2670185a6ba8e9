"""The sampler that fills each batch from several others, such as one of offline and one of online data."""

import math
import warnings
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from replaycli.arguments import checked_float_type, checked_number
from replaycli.errors import SamplingError, UsageError
from replaycli.public import public
from replaycli.sampling.joining import Joiner
from replaycli.sampling.prioritized import WeightedSampler, checked_update
from replaycli.sampling.sampler import Sampler, current_population, warns_of_copies
from replaycli.sampling.streams import BranchingStream, Seeded, sample_with
from replaycli.schema import Array, Block
from replaycli.seeds import random_stream, resolve_seed
from replaycli.store.joins import unlike_normalization


@public
class MixedSampler(Seeded):
    """Gives each of `samplers` its share of a batch, in their order, and adds `source`, its place in the list.

    - A share that is no whole number of rows is rounded up or down at random, so that it holds on average.
      `shares=None` goes by how many rows each can draw at the time.
    - `indices` and `weights` are each sampler's own. Beside one that has weights, the others' are 1.
    - `seed` fixes the batches; by default it follows from the samplers' seeds. Their own streams stay where they are.
    - `dtype`, such as "float32", is that of every float in the batch.
    """

    _joiner: Joiner
    _latest: tuple[Array, Array] | None

    def __init__(
        self,
        samplers: Sequence[Sampler],
        shares: Sequence[float] | None = None,
        *,
        seed: int | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        given = list(samplers) if isinstance(samplers, list | tuple) else []
        if not given or not all(isinstance(one, Sampler) for one in given):
            raise UsageError("MixedSampler takes a list of samplers, such as UniformSampler(buffer) for each buffer")
        self.samplers, self._dtype = tuple(samplers), checked_float_type(dtype)
        self.shares = shares
        self._first_keys: dict[int, list[str]] = {}
        if seed is None:
            seed = int(random_stream(0, "mix", *(one.seed for one in samplers)).integers(2**32))
        self.seed = resolve_seed(seed)
        self._start(BranchingStream(self.seed))
        if unlike := unlike_normalization([one.buffer.metadata for one in given]):
            warnings.warn(
                f"{given[0].buffer.path} and {given[unlike[0]].buffer.path} were not normalized alike, so a batch may "
                "have rows on unlike scales; mix raw rows, and normalize the batch",
                stacklevel=2,
            )

    @property
    def shares(self) -> Sequence[float] | None:
        """Each sampler's part of a batch, scaled so that they add up to 1. They can be changed at any time."""
        return self._shares

    @shares.setter
    @warns_of_copies
    def shares(self, values: Sequence[float] | None) -> None:
        self._shares = self._checked_shares(values)

    @property
    def beta(self) -> float:
        """That of the first sampler with priorities. Setting it sets them all."""
        return next(iter(self._prioritized().values())).beta

    @beta.setter
    def beta(self, value: float) -> None:
        for one in self._prioritized().values():
            one.beta = value

    @property
    def ready(self) -> bool:
        """Whether every sampler that has a share is ready; with `shares=None`, whether any is."""
        if self._shares is None:
            return any(one.ready for one in self.samplers)
        return all(one.ready for one, share in zip(self.samplers, self._shares, strict=True) if share)

    @property
    def num_windows(self) -> int:
        """How many different windows, or rows, the samplers can draw in all."""
        return sum(one.num_windows for one in self.samplers)

    @warns_of_copies
    def update(self, indices: ArrayLike, priorities: ArrayLike, source: ArrayLike | None = None) -> None:
        """As `PrioritizedSampler.update`, each row by its own sampler. Those of one without priorities are ignored.

        `source` is the batch's. It can be left out if `indices` are those of the latest batch.
        """
        prioritized = self._prioritized()
        rows, raw = checked_update(indices, priorities)
        sources = self._checked_sources(rows, source)
        chosen = {number: sources == number for number in prioritized}
        # A wrong index must be found before any sampler is changed.
        for number, one in prioritized.items():
            current_population(one).slots_of(rows[chosen[number]])
        for number, one in prioritized.items():
            one.update(rows[chosen[number]], raw[chosen[number]])

    @warns_of_copies
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """As `Sampler.load_state_dict`. The state has those of all the samplers."""
        super().load_state_dict(state)

    def __repr__(self) -> str:
        return f"<MixedSampler with seed {self.seed} and shares {self._shares}: {', '.join(map(repr, self.samplers))}>"

    def __getstate__(self) -> dict[str, Any]:
        with self._lock:
            attributes = {name: value for name, value in vars(self).items() if name not in ("_lock", "_joiner")}
            return attributes | {"_stream": self._stream.pickled()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start(BranchingStream.restored(self.seed, state["_stream"]), state["_latest"])

    def _draw(self, generator: np.random.Generator | None, wanted: int) -> Block:
        with self._lock:
            generator, parts = generator or self._stream.generator, {}
            for number, rows in enumerate(self._quotas(generator, wanted)):
                try:
                    if rows:
                        parts[number] = sample_with(self.samplers[number], generator, rows)
                except SamplingError as error:
                    raise SamplingError(f"sampler {number} of the mix: {error}") from error
            batch, source = self._joiner.join(parts)
            self._latest = batch["indices"].copy(), source
        return batch

    def _start(self, stream: BranchingStream, latest: tuple[Array, Array] | None = None) -> None:
        self._stream, self._latest = stream, latest
        self._joiner = Joiner(self.samplers, self._dtype, self._first_keys)
        self._make_lock()

    def _saved(self) -> dict[str, Any]:
        return {"shares": self._shares, "samplers": [one.state_dict() for one in self.samplers]}

    def _restore(self, state: Mapping[str, Any]) -> None:
        if len(state["samplers"]) != len(self.samplers):
            raise UsageError(f"the state is of {len(state['samplers'])} samplers, but the mix has {len(self.samplers)}")
        shares, before = self._checked_shares(state["shares"]), self._saved()["samplers"]
        try:
            for one, own in zip(self.samplers, state["samplers"], strict=True):
                one.load_state_dict(own)
        except UsageError:
            for one, own in zip(self.samplers, before, strict=True):
                one.load_state_dict(own)
            raise
        self._shares = shares

    def _prioritized(self) -> dict[int, WeightedSampler]:
        found = {
            at: one
            for at, one in enumerate(self.samplers)
            if isinstance(one, WeightedSampler) and one.alpha is not None
        }
        if not found:
            raise UsageError("no sampler of this mix has priorities; make one a PrioritizedSampler")
        return found

    def _checked_shares(self, values: Sequence[float] | None) -> tuple[float, ...] | None:
        if values is None:
            return None
        if np.asarray(values, object).ndim != 1 or len(values) != len(self.samplers):
            raise UsageError(f"shares takes a number for each of the {len(self.samplers)} samplers, not {values!r}")
        if not (total := math.fsum(checked_number(value, "a share") for value in values)):
            raise UsageError("at least one share must be above 0")
        return tuple(float(value) / total for value in values)

    def _checked_sources(self, rows: Array, source: ArrayLike | None) -> Array:
        if source is None:
            if self._latest is None or not np.array_equal(rows, self._latest[0]):
                raise UsageError(
                    "these are not the indices of the latest batch, and each sampler numbers its own rows; "
                    "say whose they are with source=batch['source']"
                )
            return self._latest[1]
        sources = np.asarray(source).reshape(-1)
        if sources.size not in (1, rows.size) or not np.isin(sources, range(len(self.samplers))).all():
            raise UsageError(f"source must have a number from 0 to {len(self.samplers) - 1} for each of the indices")
        return np.broadcast_to(sources, rows.shape)

    def _quotas(self, generator: np.random.Generator, size: int) -> list[int]:
        """The rows from each sampler. One random shift of all the edges between them keeps each within a row."""
        shares = self._shares or [one.num_windows if one.ready else 0 for one in self.samplers]
        *edges, total = accumulate(shares)
        if not total:
            raise SamplingError(f"no sampler of the mix is ready: {', '.join(map(repr, self.samplers))}")
        # 100 * 0.29 is 28.999999999999996.
        shift = 1e-9 + generator.random() * (1 - 2e-9)
        return [b - a for a, b in pairwise([0, *(int(size * edge / total + shift) for edge in edges), size])]
