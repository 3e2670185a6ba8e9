"""Copies of a sampler in worker processes: each has a random stream of its own, and misses later changes."""

from __future__ import annotations

import functools
import multiprocessing
import os
import warnings
from collections.abc import Callable
from typing import Any, TypeVar, cast
from weakref import WeakKeyDictionary, WeakSet

from replaycli.seeds import random_stream

_Method = TypeVar("_Method", bound=Callable[..., None])

worker_ids: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
"""For each sampler of a `ReplayDataset`: a tensor in shared memory, where a worker leaves its process id."""
_streams: WeakSet[BranchingStream] = WeakSet()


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
        _streams.add(self)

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


def _count_fork() -> None:
    for stream in list(_streams):
        stream._copies += 1


def _branch_all() -> None:
    for stream in list(_streams):
        stream._branch()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_count_fork, after_in_child=_branch_all)
