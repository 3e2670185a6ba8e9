"""A sampler's random stream, which branches in worker processes so that they don't repeat each other's batches."""

from __future__ import annotations

import multiprocessing
import os
import weakref
from typing import Any

from replaycli.seeds import random_stream

_streams: weakref.WeakSet[BranchingStream] = weakref.WeakSet()


class BranchingStream:
    """`generator` follows from the seed. In a worker, it follows from the seed and how many copies were made before.

    A worker is a forked child, or a `multiprocessing` child that is sent a pickled copy. Any other pickled copy, such
    as a checkpoint, carries on where the original was.
    """

    def __init__(self, seed: int, purpose: str) -> None:
        self._seed, self._purpose = seed, purpose
        self._lineage: tuple[int, ...] = ()
        self._copies = 0
        self.generator = random_stream(seed, purpose)
        _streams.add(self)

    def state(self) -> dict[str, Any]:
        return {"generator": self.generator.bit_generator.state, "lineage": list(self._lineage), "copies": self._copies}

    @classmethod
    def restored(cls, seed: int, purpose: str, state: dict[str, Any]) -> BranchingStream:
        stream = cls(seed, purpose)
        stream.generator.bit_generator.state = state["generator"]
        stream._lineage, stream._copies = tuple(state["lineage"]), int(state["copies"])
        return stream

    def __getstate__(self) -> tuple[int, dict[str, Any]]:
        self._copies += 1
        return os.getpid(), self.__dict__.copy()

    def __setstate__(self, state: tuple[int, dict[str, Any]]) -> None:
        sender, attributes = state
        self.__dict__.update(attributes)
        _streams.add(self)
        parent = multiprocessing.parent_process()
        if parent is not None and parent.pid == sender:
            self._branch()

    def _branch(self) -> None:
        self._lineage, self._copies = (*self._lineage, self._copies), 0
        self.generator = random_stream(self._seed, self._purpose, *self._lineage)


def _count_fork() -> None:
    for stream in list(_streams):
        stream._copies += 1


def _branch_all() -> None:
    for stream in list(_streams):
        stream._branch()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_count_fork, after_in_child=_branch_all)
