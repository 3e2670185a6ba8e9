"""A sampler's random stream and lock, its saved state, and what becomes of them in worker processes."""

from __future__ import annotations

import multiprocessing
import os
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np

from replaycli.arguments import checked_count
from replaycli.errors import UsageError
from replaycli.schema import Block
from replaycli.seeds import random_stream

_samplers: weakref.WeakSet[Seeded] = weakref.WeakSet()


class Seeded(ABC):
    """The base of all that draws batches: `Sampler`, which has a buffer, and `MixedSampler`, which has samplers."""

    seed: int
    _stream: BranchingStream

    def sample(self, batch_size: int) -> Block:
        """Fresh, writable arrays of `batch_size` rows or windows by field name, and the drawn rows as `indices`."""
        return self._draw(None, checked_count(batch_size, "batch_size", least=1))

    def state_dict(self) -> dict[str, Any]:
        """What changes as the sampler is used, as plain values and arrays. It holds no rows and no options."""
        with self._lock:
            return {"sampler": type(self).__name__, "seed": self.seed, "random": self._stream.state()} | self._saved()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Carry on exactly where the sampler that gave `state` was. Make this one with the same rows and options."""
        kind = state.get("sampler") if isinstance(state, Mapping) else None
        if kind != type(self).__name__:
            raise UsageError(f"this is not the state of a {type(self).__name__}" + (f", but of a {kind}" * bool(kind)))
        with self._lock:
            try:
                stream = BranchingStream.restored(state["seed"], state["random"])
                self._restore(state)
            except UsageError:
                raise
            except (KeyError, TypeError, ValueError) as error:
                raise UsageError(f"the sampler's state is damaged: {error!r}") from error
            self.seed, self._stream = state["seed"], stream

    @abstractmethod
    def _draw(self, generator: np.random.Generator | None, wanted: int) -> Block:
        """A batch, by default from the sampler's own stream."""

    @abstractmethod
    def _saved(self) -> dict[str, Any]:
        """The sampler's own part of a state."""

    @abstractmethod
    def _restore(self, state: Mapping[str, Any]) -> None:
        """Take on the sampler's own part of a state, whole or not at all."""

    def _make_lock(self) -> None:
        # A signal handler may save the sampler's state in the middle of a call, on the same thread.
        self._lock = threading.RLock()
        _samplers.add(self)


def sample_with(sampler: Seeded, generator: np.random.Generator, batch_size: int) -> Block:
    """A batch that is drawn with this generator. The sampler's own stream stays where it is."""
    if type(sampler).sample is Seeded.sample:
        return sampler._draw(generator, batch_size)
    # A subclass has a `sample` of its own.
    with sampler._lock:
        own, sampler._stream.generator = sampler._stream.generator, generator
        try:
            return sampler.sample(batch_size)
        finally:
            sampler._stream.generator = own


class BranchingStream:
    """A sampler's random stream, which branches in a worker so that workers don't repeat each other's batches.

    There `generator` follows from the seed and how many copies were made before. A worker is a forked child, or a
    `multiprocessing` child that is sent a pickled copy. Any other pickled copy, such as a checkpoint, carries on where
    the original was.
    """

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._lineage: tuple[int, ...] = ()
        self._copies = 0
        self.generator = random_stream(seed, "sample")

    def state(self) -> dict[str, Any]:
        return {"generator": self.generator.bit_generator.state, "lineage": list(self._lineage), "copies": self._copies}

    @classmethod
    def restored(cls, seed: int, state: dict[str, Any]) -> BranchingStream:
        """From `state` or `pickled`."""
        stream = cls(seed)
        stream.generator.bit_generator.state = state["generator"]
        stream._lineage, stream._copies = tuple(state["lineage"]), int(state["copies"])
        parent = multiprocessing.parent_process()
        if parent is not None and parent.pid == state.get("sender"):
            stream._branch()
        return stream

    def pickled(self) -> dict[str, Any]:
        """`state`, for a copy that is about to be made, with the id of the process that makes it."""
        self._copies += 1
        return self.state() | {"sender": os.getpid()}

    def _branch(self) -> None:
        self._lineage, self._copies = (*self._lineage, self._copies), 0
        self.generator = random_stream(self._seed, "sample", *self._lineage)


def _before_fork() -> None:
    for sampler in list(_samplers):
        sampler._stream._copies += 1


def _after_fork() -> None:
    for sampler in list(_samplers):
        # The thread that held the lock is not in the child.
        sampler._make_lock()
        sampler._stream._branch()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
