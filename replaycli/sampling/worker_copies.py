"""Warns when a sampler is changed while a DataLoader's workers draw from their own copies of it.

Passing the change on would make batches depend on how far ahead each worker happened to be, and not on the seed alone.
"""

from __future__ import annotations

import functools
import multiprocessing
import warnings
from collections.abc import Callable
from typing import Any, TypeVar, cast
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
