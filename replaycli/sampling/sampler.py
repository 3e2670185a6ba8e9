"""What the samplers of one buffer share: their options, their checks and their pickles."""

from __future__ import annotations

import functools
import multiprocessing
import warnings
import weakref
from abc import abstractmethod
from collections.abc import Callable
from operator import itemgetter
from typing import Any, TypeVar, cast

import numpy as np

from replaycli.arguments import checked_count
from replaycli.errors import RowIndexError, SamplingError, UsageError
from replaycli.old_pickles import SAMPLER_PARTS, upgrade_sampler
from replaycli.public import public
from replaycli.reporting import counted
from replaycli.sampling.combining import checked_windows
from replaycli.sampling.live import population_of
from replaycli.sampling.population import Criteria, Population
from replaycli.sampling.streams import BranchingStream, Seeded
from replaycli.sampling.windows import Window, layered
from replaycli.schema import Array, Block
from replaycli.seeds import resolve_seed
from replaycli.store.buffer import Buffer
from replaycli.store.live.tracker import ReplacedBuffer

MOST_ROWS = 1 << 44
MOST_ATTEMPTS = 1000
NOT_PICKLED = ("_lock", "_dirty", "_criteria", "_stream", "_population", "_layout")

_Method = TypeVar("_Method", bound=Callable[..., Any])
worker_ids: weakref.WeakKeyDictionary[Seeded, Any] = weakref.WeakKeyDictionary()
"""For each sampler of a `ReplayDataset`: a tensor in shared memory, where a worker leaves its process id."""


def exclusive(method: _Method) -> _Method:
    """For each entry point of a sampler: one thread at a time, and never with sums or links that are half updated.

    Ctrl-C can leave them so, and a signal handler can find them so. They are then built anew, which is also the cost
    if one such method calls another.
    """

    @functools.wraps(method)
    def call(self: Sampler, /, *arguments: Any, **options: Any) -> Any:
        with self._lock:
            if self._dirty:
                old: Population | None = self._population
                self._population = population_of(self.buffer, self._criteria) if old is None else old.rebuilt()
            self._dirty = True
            try:
                result = method(self, *arguments, **options)
            except (SamplingError, UsageError, RowIndexError):
                self._dirty = False
                raise
            self._dirty = False
            return result

    return cast(_Method, call)


def warns_of_copies(method: _Method) -> _Method:
    """Make a method or setter warn, at most once a pass, if a DataLoader's workers have copies that it does not change.

    Passing the change on would make batches depend on how far ahead each worker is, and not on the seed alone.
    """

    @functools.wraps(method)
    def change(sampler: Any, /, *arguments: Any, **keywords: Any) -> None:
        shared = worker_ids.get(sampler)
        before = None if shared is None else getattr(sampler, method.__name__)
        method(sampler, *arguments, **keywords)
        if shared is None or (not callable(before) and before == getattr(sampler, method.__name__)):
            return
        # Workers that have gone are no matter: those of the next pass get fresh copies.
        if int(shared) in (child.pid for child in multiprocessing.active_children()):
            shared.zero_()
            warnings.warn(
                f"the DataLoader's workers have their own copies of this sampler, which `{method.__name__}` does not "
                "reach; use num_workers=0, or change the sampler between passes, without persistent_workers",
                stacklevel=2,
            )

    return cast(_Method, change)


@public
class Sampler(Seeded):
    """Draws batches. A subclass is a selector: it chooses slots from groups, and knows nothing of fields or files."""

    def __init__(
        self, buffer: Buffer, criteria: Criteria, *, seed: int | None, replace: bool, min_rows: int, allow_short: bool
    ) -> None:
        if not isinstance(buffer, Buffer):
            raise UsageError(f"a sampler needs a buffer, as from replaycli.open(path), not {type(buffer).__name__}")
        criteria.window = checked_windows(criteria.window)
        self.buffer = buffer
        self.seed = resolve_seed(seed)
        self._replace, self._allow_short = replace, allow_short
        self._min_rows = checked_count(min_rows, "min_rows", least=0)
        if criteria.fields is not None:
            criteria.fields = [criteria.fields] if isinstance(criteria.fields, str) else list(criteria.fields)
        self._criteria = criteria
        self._population = population_of(buffer, criteria)
        self._stream = BranchingStream(self.seed)
        self._dirty = False
        self._make_lock()

    @property
    @exclusive
    def ready(self) -> bool:
        """Whether there is something to draw, and at least `min_rows` drawable rows; with a window, rows in all."""
        count = self._refreshed().count
        return count > 0 and self._has_min_rows(count)

    @property
    def num_windows(self) -> int:
        """How many different windows can be drawn; without a window, how many rows."""
        return self._current().count

    @exclusive
    def _draw(self, generator: np.random.Generator | None, wanted: int) -> Block:
        generator = generator or self._stream.generator
        for _ in range(MOST_ATTEMPTS):
            population = self._refreshed()
            try:
                slots, extras = self._choose(population, generator, self._checked_size(population, wanted))
            except SamplingError:
                if population.overtaken:
                    continue
                raise
            if (batch := population.read(slots, generator)) is not None:
                return batch | population.cast(extras) if extras else batch
        raise SamplingError(f"{self.buffer.path} evicts rows faster than a batch can be read; give it more capacity")

    state_dict = exclusive(Seeded.state_dict)
    load_state_dict = exclusive(Seeded.load_state_dict)

    @exclusive
    def __repr__(self) -> str:
        return f"<{type(self).__name__} with seed {self.seed}: {self._refreshed().describe()}>"

    def __getstate__(self) -> dict[str, Any]:
        """Plain values, arrays, the buffer and the window: no private class, so that those stay free to change."""
        with self._lock:
            population: Population | None = self._population
            attributes = {name: value for name, value in vars(self).items() if name not in NOT_PICKLED}
            parts = {
                "criteria": dict(vars(self._criteria)),
                "stream": self._stream.pickled(),
                "index": population and population.index(),
            }
        return attributes | {SAMPLER_PARTS: parts}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(upgrade_sampler(state))
        criteria, stream, index = itemgetter("criteria", "stream", "index")(state.pop(SAMPLER_PARTS))
        vars(self).update(state)
        self._criteria, self._stream = Criteria(**criteria), BranchingStream.restored(self.seed, stream)
        # A buffer that was displaced refuses at the first use, so that the rest of a checkpoint loads.
        self._dirty = isinstance(self.buffer, ReplacedBuffer)
        vars(self)["_population"] = None if self._dirty else population_of(self.buffer, self._criteria, index)
        self._make_lock()

    @abstractmethod
    def _choose(self, population: Population, generator: np.random.Generator, size: int) -> tuple[Array, Block]:
        """`size` int64 slots from a population that is large enough, and what the batch says about them."""

    def _refreshed(self) -> Population:
        self._population = self._population.refreshed()
        return self._population

    _current = exclusive(_refreshed)

    def _has_min_rows(self, count: int) -> bool:
        return count >= self._min_rows or (self._criteria.window is not None and len(self.buffer) >= self._min_rows)

    def _check_ready(self, population: Population) -> int:
        count = population.count
        if not count:
            raise SamplingError(f"there is nothing to sample: {population.describe()}")
        if not self._has_min_rows(count):
            raise SamplingError(f"not ready to sample: min_rows is {self._min_rows:,}, and {population.describe()}")
        return count

    def _checked_size(self, population: Population, size: int) -> int:
        """How many rows to draw for a batch of `size`. Raises `SamplingError` if they can't be drawn."""
        if self._replace and size <= MOST_ROWS and population.count > self._min_rows:
            return size
        count = self._check_ready(population)
        if self._replace and size > MOST_ROWS:
            raise SamplingError(f"a batch of {size:,} rows would not fit in any memory; ask for fewer")
        if self._replace or size <= count:
            return size
        if self._allow_short:
            return count
        raise SamplingError(
            f"can't draw {counted(size, 'row')} without replacement: {population.describe()}; "
            "ask for fewer, or allow repeats"
        )


# The rest of the package reaches a sampler's insides through these functions, which keeps them off the public class.


def current_population(sampler: Sampler) -> Population:
    """The rows that the sampler can draw now."""
    return sampler._current()


def ready_count(sampler: Sampler) -> int:
    """How many rows can be drawn. Raises `SamplingError` unless the sampler is `ready`."""
    return sampler._check_ready(sampler._current())


def describe_drawable(sampler: Sampler) -> str | None:
    """Which rows the sampler leaves out and why, or None if it can draw them all."""
    return sampler._current().describe() if sampler.num_windows < len(sampler.buffer) else None


def windows_of(sampler: Sampler) -> list[Window]:
    return layered(sampler._criteria.window)
