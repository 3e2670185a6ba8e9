"""Shares the work on one large batch among threads, for as long as that proves quicker than one."""

import math
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import pairwise

# The copying between decodings holds the interpreter's lock, so more threads would only queue for it.
MOST_THREADS = 4
# Threads take cores from other work, so they have to be clearly quicker.
THREADED_SHARE = 0.9
TRIAL_BATCHES = 4
BATCHES_BETWEEN_TRIALS = 128


class Sharing:
    """Times a few batches with threads and without, keeps to the quicker way for a while, and then tries again.

    Whether threads pay depends on the codec, the data, and what else the cores are doing.
    """

    def __init__(self) -> None:
        self._seconds = {True: math.inf, False: math.inf}
        self._turn = -1

    def run(self, work: Callable[[slice], object], count: int, most_threads: int) -> None:
        """Call `work` on parts of `count` items that cover them all."""
        if (threads := min(_cores(), MOST_THREADS, most_threads)) < 2:
            work(slice(count))
            return
        threaded, began = self._choose(), time.perf_counter()
        edges = [count * share // threads for share in range(threads + 1)] if threaded else [0, count]
        own, *others = (slice(*pair) for pair in pairwise(edges))
        pending = [(_pool(os.getpid()).submit(work, share), share) for share in others]
        work(own)
        for future, share in pending:
            # On a busy machine, a thread may not even have started.
            if future.cancel():
                work(share)
            else:
                future.result()
        self._record(threaded, (time.perf_counter() - began) / count)

    def _choose(self) -> bool:
        self._turn = (self._turn + 1) % (2 * TRIAL_BATCHES + BATCHES_BETWEEN_TRIALS)
        if not self._turn:
            self._seconds = {True: math.inf, False: math.inf}
        if self._turn < 2 * TRIAL_BATCHES:
            return self._turn % 2 == 0
        return self._seconds[True] < THREADED_SHARE * self._seconds[False]

    def _record(self, threaded: bool, seconds: float) -> None:
        # The quickest of each kind, since the first batches also pay for mapping the file's pages.
        if self._turn < 2 * TRIAL_BATCHES:
            self._seconds[threaded] = min(self._seconds[threaded], seconds)


@cache
def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One for each process, since a forked child has none of its parent's threads."""
    return ThreadPoolExecutor(MOST_THREADS - 1, "replaycli-decode")
