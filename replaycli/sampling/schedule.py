"""Which batches each rank draws in each epoch, worked out alike by any process without talking to the others."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from replaycli.arguments import checked_count
from replaycli.errors import UsageError
from replaycli.sampling.finished import FinishedPopulation
from replaycli.sampling.population import Group
from replaycli.sampling.sampler import Sampler, current_population, ready_count
from replaycli.sampling.streams import Seeded, sample_with
from replaycli.sampling.uniform import UniformSampler
from replaycli.schema import Array, Block
from replaycli.seeds import random_stream

ROUNDS = 8
# Shuffling this many positions at a time spreads numpy's overhead.
SHUFFLED_AT_ONCE = 1 << 13


@dataclass(frozen=True)
class Schedule:
    """A batch follows from the seed, the epoch, the rank and its number, and so not from the worker that reads it.

    With `batches`, that many are drawn by the sampler's own rule. Without, the drawable rows are shuffled and dealt
    out, and every rank gets the same number of batches wherever there are rows enough.
    """

    sampler: Seeded
    seed: int
    batch_size: int
    rank: int
    batches: int
    draws: bool = True
    """Whether batches are drawn. Otherwise this rank is dealt `share` of the `count` shuffled rows, from `first` on."""
    count: int = 0
    first: int = 0
    share: int = 0

    @classmethod
    def plan(
        cls, sampler: Seeded, size: int, *, batches: int | None, drop_last: bool, seed: int, rank: int, world_size: int
    ) -> Schedule:
        """From the arguments of `ReplayDataset`, which are checked here. `size` is that of a batch."""
        size = checked_count(size, "batch_size", least=1)
        rank, world_size = checked_count(rank, "rank", least=0), checked_count(world_size, "world_size", least=1)
        if rank >= world_size:
            raise UsageError(f"rank must be below world_size, which is {world_size}, not {rank}")
        if batches is not None:
            return cls(sampler, seed, size, rank, checked_count(batches, "batches", least=1))
        if not isinstance(sampler, UniformSampler) or not isinstance(current_population(sampler), FinishedPopulation):
            raise UsageError(
                "only a UniformSampler on a finished buffer can visit every row once; pass batches=N to draw N batches "
                "an epoch"
            )
        count = ready_count(sampler)
        first = count * rank // world_size
        share = count * (rank + 1) // world_size - first
        if drop_last:
            batches = count // world_size // size
            share = batches * size
        else:
            batches = min(-(-count // (world_size * size)), share)
        return cls(sampler, seed, size, rank, batches, False, count, first, share)

    def read(self, epoch: int, worker: int, workers: int) -> Iterator[Block]:
        """This rank's batches number `worker`, `worker + workers` and so on."""
        numbers = range(worker, self.batches, workers)
        if not self.draws:
            return self._dealt(epoch, numbers)
        return (sample_with(self.sampler, self._generator(epoch, number), self.batch_size) for number in numbers)

    def _generator(self, epoch: int, number: int) -> np.random.Generator:
        return random_stream(self.seed, "loader", epoch, self.rank, number)

    def _dealt(self, epoch: int, numbers: range) -> Iterator[Block]:
        assert isinstance(self.sampler, Sampler)
        population = current_population(self.sampler)
        drawable = population.groups[0]
        assert isinstance(drawable, Group)
        order = random_stream(self.seed, "epoch", epoch)
        keys = order.integers(2**64, size=ROUNDS, dtype=np.uint64)
        together = max(SHUFFLED_AT_ONCE // self.batch_size, 1)
        for at in range(0, len(numbers), together):
            places = [np.arange(self._start(n), self._start(n + 1)) for n in numbers[at : at + together]]
            slots = drawable.at(shuffled(np.concatenate(places), self.count, keys))
            parts = np.split(slots, np.cumsum([len(batch) for batch in places[:-1]], dtype=np.int64))
            for number, part in zip(numbers[at : at + together], parts, strict=True):
                # Making a generator takes about as long as reading a batch.
                batch = population.read(part.copy(), self._generator(epoch, number) if population.is_random else order)
                assert batch is not None
                yield batch

    def _start(self, number: int) -> int:
        """The place of a batch's first row in the shuffled order."""
        # A rank with one row fewer than another leaves a row for its last batch.
        return self.first + min(number * self.batch_size, self.share - (self.batches - number))


def shuffled(places: Array, count: int, keys: Array) -> Array:
    """The values at these places of a random permutation of 0 to `count` - 1, which is never held in memory.

    A Feistel network permutes the numbers of an even count of bits. One that lands beyond `count` goes through again.
    """
    half = np.uint64(max(((count - 1).bit_length() + 1) // 2, 2))
    mask = (np.uint64(1) << half) - np.uint64(1)
    values, pending = places.astype(np.uint64), np.arange(len(places))
    while len(pending):
        left, right = values[pending] >> half, values[pending] & mask
        for key in keys:
            mixed = (right ^ key) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
            left, right = right, left ^ (mixed >> (np.uint64(64) - half))
        values[pending] = left << half | right
        pending = pending[values[pending] >= count]
    return values.astype(np.int64)
