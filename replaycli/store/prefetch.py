"""Keeps a gather from a file that is not in the page cache from reading much more than its rows, or waiting on each.

By default, each missing page brings in hundreds of kilobytes around it. That is switched off, and while pages keep
missing, all of a batch's pages are asked for at once before it is gathered. Once they stop missing, so does the asking.
"""

from __future__ import annotations

import mmap
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeAlias

import numpy as np

from replaycli.schema import Array, Block
from replaycli.store.buffer import Gather

Spans: TypeAlias = Callable[[Array], tuple[Array, Array | int]]
"""Takes row numbers in one dimension, and gives the addresses and lengths of the bytes that hold them."""

# A gather that is quicker than this has not waited for a disk more than a few times.
SLOW_SECONDS = 3e-4
# Asking for a page costs about a sixteenth of waiting for one.
ROWS_A_MISS = 16
# Some file systems don't count what they read, so one quiet batch is not proof.
QUIET_BATCHES = 4
# The kernel cuts a request down to its read-ahead, which is usually at least this.
MOST_REQUEST_BYTES = 1 << 17
BLOCKS_A_PAGE = mmap.PAGESIZE // 512


class Prefetcher:
    """Follows whether one map is cold, for all that gather from it."""

    def __init__(self, memory: mmap.mmap) -> None:
        self._memory = memory
        self._cold_for = 1
        self._pages_read = _pages_read()
        with suppress(OSError, AttributeError):
            memory.madvise(mmap.MADV_RANDOM)

    def around(self, gather: Gather, spans: Sequence[Spans]) -> Gather:
        """`gather`, made fit for a cold file. It is as quick as before on a warm one."""
        if not spans or not hasattr(mmap, "MADV_WILLNEED"):
            return gather
        clock = time.perf_counter

        def watched(indices: Array) -> Block:
            if self._cold_for:
                _ask_for(self._memory, spans, indices.reshape(-1))
            began = clock()
            rows = gather(indices)
            if self._cold_for or clock() - began > SLOW_SECONDS:
                before, self._pages_read = self._pages_read, _pages_read()
                missing = (self._pages_read - before) * ROWS_A_MISS > indices.size
                self._cold_for = QUIET_BATCHES if missing else max(self._cold_for - 1, 0)
            return rows

        return watched


def _ask_for(memory: mmap.mmap, spans: Sequence[Spans], indices: Array) -> None:
    """Start reading the rows' pages, without waiting. Pages that touch are asked for together."""
    if not len(indices):
        return
    found = [span(indices) for span in spans]
    starts = np.sort(np.concatenate([addresses for addresses, _ in found])) // mmap.PAGESIZE * mmap.PAGESIZE
    stops = np.sort(np.concatenate([addresses + lengths for addresses, lengths in found]))
    breaks = starts[1:] >= stops[:-1] + mmap.PAGESIZE
    runs = zip(starts[np.append(True, breaks)].tolist(), stops[np.append(breaks, True)].tolist(), strict=True)
    with suppress(OSError):
        for start, stop in runs:
            while start < stop:
                memory.madvise(mmap.MADV_WILLNEED, start, min(stop - start, MOST_REQUEST_BYTES))
                start += MOST_REQUEST_BYTES


def _pages_read() -> int:
    """How many pages this process has had from a disk."""
    if sys.platform == "win32":
        return 0
    import resource

    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_majflt + usage.ru_inblock // BLOCKS_A_PAGE
