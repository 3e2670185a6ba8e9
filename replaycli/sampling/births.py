"""Which thread started this process, and how many it had started by then.

A DataLoader starts the workers of a pass in turn, from one thread. Nothing else tells them from those of the pass
before, if torch was given the same seed for both.
"""

from __future__ import annotations

import os
import threading
from collections import Counter
from multiprocessing.context import get_spawning_popen
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary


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
