"""Warns when a sampler is changed while a DataLoader's workers draw from their own copies of it.

Passing the change on would make batches depend on how far ahead each worker happened to be, and not on the seed alone.
"""

from __future__ import annotations

import functools
import multiprocessing
import os
import threading
import warnings
from collections import Counter
from collections.abc import Callable
from multiprocessing.context import get_spawning_popen
from typing import Any, NamedTuple, TypeVar, cast
from weakref import WeakKeyDictionary

Method = TypeVar("Method", bound=Callable[..., None])

worker_ids: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
"""For each sampler of a `ReplayDataset`: a tensor in shared memory, where a worker leaves its process id."""


def warns_of_copies(method: Method) -> Method:
    """For a method or setter that changes what a sampler draws. It warns at most once a pass."""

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

    return cast(Method, change)


# JOINED: Which thread started this process, and how many it had started by then.
# JOINED:
# JOINED: A DataLoader starts the workers of a pass in turn, from one thread. Nothing else tells them from those of the
# JOINED: before, if torch was given the same seed for both.


class Birth(NamedTuple):
    thread: int
    number: int


_own = Birth(0, 0)
_started: Counter[int] = Counter()
_spawned: WeakKeyDictionary[Any, Birth] = WeakKeyDictionary()


def own_birth() -> Birth:
    return _own


class BirthRecord:
    """A forked child knows its birth. A spawned one learns it from any of these among its arguments."""

    def __reduce__(self) -> tuple[Any, ...]:
        if (child := get_spawning_popen()) is None:
            return BirthRecord, ()
        if child not in _spawned:
            _count_start()
            _spawned[child] = _latest()
        return _born, (_spawned[child],)


def _count_start() -> None:
    _started[threading.get_ident()] += 1


def _latest() -> Birth:
    thread = threading.get_ident()
    return Birth(thread, _started[thread])


def _born(birth: Birth) -> BirthRecord:
    global _own
    _own = birth
    return BirthRecord()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_count_start, after_in_child=lambda: _born(_latest()))
