"""Gathers rows of a compressed field, decoding their chunks straight from the map of the file."""

from __future__ import annotations

import mmap
import os
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import pairwise

import numpy as np

from replaycli.errors import InputError
from replaycli.schema import Array, Field
from replaycli.store.chunks import Chunks
from replaycli.store.codecs import decoder

# Below this, waking a thread takes about as long as its share of the decoding.
LEAST_BYTES_A_THREAD = 1 << 18
# The copying between decodings holds the interpreter's lock, so more threads would only queue for it.
MOST_THREADS = 4
# Threads take cores from other work, so they have to be clearly quicker.
THREADED_SHARE = 0.85
TRIAL_BATCHES = 4
SETTLED_BATCHES = 128


class DecodedRows:
    """Decodes each wanted chunk once, and holds one at a time in each thread."""

    def __init__(self, memory: mmap.mmap, field: Field, chunks: Chunks, shown_as: str) -> None:
        self._memory, self._field, self._chunks, self._shown_as = memory, field, chunks, shown_as
        self._threading = _Trial()

    def gather(self, indices: Array) -> Array:
        chunks, row_bytes, flat = self._chunks, self._field.row_bytes, indices.reshape(-1)
        places = flat.argsort()
        wanted = flat.take(places)
        numbers = chunks.holding(wanted)
        starts = (wanted - chunks.first_rows[numbers]) * row_bytes
        full_sizes = chunks.capacities[numbers] * row_bytes
        jobs = np.stack(
            [wanted, chunks.offsets[numbers], chunks.sizes[numbers], full_sizes, starts, places * row_bytes]
        )
        rows = self._field.empty(len(flat))
        target = rows.reshape(-1).view(np.uint8).data
        threads = min(_cores(), MOST_THREADS, int(full_sizes.sum()) // LEAST_BYTES_A_THREAD)
        if threads < 2:
            self._fill(target, jobs)
        else:
            threaded, began = self._threading.choose(), time.perf_counter()
            self._fill_on_threads(target, jobs, threads if threaded else 1)
            self._threading.record(threaded, (time.perf_counter() - began) / len(flat))
        return rows.reshape(indices.shape + self._field.shape)

    def spans(self, indices: Array) -> tuple[Array, Array]:
        numbers = self._chunks.holding(indices)
        offsets, sizes = self._chunks.offsets[numbers], self._chunks.sizes[numbers]
        # Of a chunk that was stored as it is, only the row is read.
        within = (indices - self._chunks.first_rows[numbers]) * self._field.row_bytes
        return np.where(sizes < 0, offsets + within, offsets), np.where(sizes < 0, self._field.row_bytes, sizes)

    def _fill_on_threads(self, target: memoryview, jobs: Array, threads: int) -> None:
        edges = [jobs.shape[1] * share // threads for share in range(threads + 1)]
        own, *others = (jobs[:, start:stop] for start, stop in pairwise(edges))
        pending = [(_pool(os.getpid()).submit(self._fill, target, share), share) for share in others]
        self._fill(target, own)
        for future, share in pending:
            # On a busy machine, a thread may not even have started.
            if future.cancel():
                self._fill(target, share)
            else:
                future.result()

    def _fill(self, target: memoryview, jobs: Array) -> None:
        memory, row_bytes, decode = self._memory, self._field.row_bytes, decoder(self._chunks.compression)
        assert decode is not None
        current, chunk = -1, memoryview(b"")
        for row, offset, size, full_size, start, place in zip(*jobs.tolist(), strict=True):
            if offset != current:
                current = offset
                if size < 0:
                    chunk = memoryview(memory)[offset : offset - size]
                else:
                    try:
                        chunk = memoryview(decode(memory[offset : offset + size], full_size))
                    # Each library has an error class of its own.
                    except Exception as error:
                        raise self._damaged(row) from error
                if len(chunk) != full_size:
                    raise self._damaged(row)
            target[place : place + row_bytes] = chunk[start : start + row_bytes]

    def _damaged(self, row: int) -> InputError:
        return InputError(f"{self._shown_as} is damaged: the chunk with row {row} can't be decompressed")


class _Trial:
    """Times a few batches with threads and without, keeps to the quicker way for a while, and then tries again.

    Whether threads pay depends on the codec, the data, and what else the cores are doing.
    """

    def __init__(self) -> None:
        self._seconds = {True: 0.0, False: 0.0}
        self._turn = -1

    def choose(self) -> bool:
        self._turn = (self._turn + 1) % (2 * TRIAL_BATCHES + SETTLED_BATCHES)
        if not self._turn:
            self._seconds = {True: 0.0, False: 0.0}
        if self._turn < 2 * TRIAL_BATCHES:
            return self._turn % 2 == 0
        return self._seconds[True] < THREADED_SHARE * self._seconds[False]

    def record(self, threaded: bool, seconds: float) -> None:
        self._seconds[threaded] += seconds if self._turn < 2 * TRIAL_BATCHES else 0


@cache
def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One for each process, since a forked child has none of its parent's threads."""
    return ThreadPoolExecutor(MOST_THREADS - 1, "replaycli-decode")
