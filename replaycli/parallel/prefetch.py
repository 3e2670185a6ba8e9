"""Overlaps the making of a stream's items with their use."""

from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import TypeVar

_Item = TypeVar("_Item")


def prefetched(items: Iterator[_Item]) -> Generator[_Item, None, None]:
    """Make the next item on a thread while this one is used. numpy and the disk both release Python's lock.

    Close the result before whatever the items are read from.
    """
    context = copy_context()

    def following() -> _Item | None:
        return context.run(lambda: next(items, None))

    with ThreadPoolExecutor(1) as thread:
        coming = thread.submit(following)
        while (item := coming.result()) is not None:
            coming = thread.submit(following)
            yield item
