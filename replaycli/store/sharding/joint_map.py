"""Gathers scattered rows of many files from one memory map, which holds no file open."""

from __future__ import annotations

import ctypes
import mmap
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from itertools import accumulate
from typing import Any

import numpy as np

from replaycli.schema import Array, Block, Field
from replaycli.store.buffer import Gather
from replaycli.store.chunks import DecodedRows, PackedChunks, Prefetcher, ScatteredRows, Spans, concatenate_chunks
from replaycli.store.codecs import NONE
from replaycli.store.file_buffer import FileBuffer, frame_count, pools_of
from replaycli.store.frames.pools import Pool, by_field
from replaycli.store.frames.reader import PoolReader, stored_paths, through_pools
from replaycli.store.sharding.summaries import Summary, opened_as_sealed

# The same on Linux, macOS and the BSDs. Python does not export it.
MAP_FIXED = 0x10
# Files start at multiples of a huge page, so that the kernel can map their cached pages in large pieces.
ALIGNMENT = 1 << 21
# Linux allows a process 65,530 maps, and each file takes two.
MOST_FILES = 24_000


class ShardMap:
    """Gathers from a `JointMap` of shards. HDF5 opens a shard to find its chunks, unless its summary has them."""

    def __init__(
        self,
        shards: Sequence[FileBuffer],
        summaries: Mapping[int, Summary],
        opened: Callable[[int], FileBuffer],
        shown_as: str,
    ) -> None:
        """`opened` gives one of the `shards` by its number. With none, nothing is mapped."""
        self._shards, self._summaries, self._opened, self._shown_as = shards, dict(summaries), opened, shown_as
        self._numbers = [number for number, shard in enumerate(shards) if len(shard)]
        filled = [shards[number] for number in self._numbers]
        self._rows = np.array([*map(len, filled)], np.int64)
        self._starts = self._rows.cumsum() - self._rows
        shared = [pool for shard in filled[:1] for pool in pools_of(shard) if not pool.encoded]
        self._pools = [pool for pool in shared if all(pool in pools_of(shard) for shard in filled)]
        self._fields: dict[str, ScatteredRows | DecodedRows | None] = {}
        self._frames: dict[Pool, tuple[PoolReader, Array]] = {}
        """The frames of all shards as one pool, and the number there of each shard's first."""
        self._joint: JointMap | None = None
        if filled:
            with suppress(OSError, OverflowError):
                self._joint = JointMap([shard.file_size for shard in filled])
                self._prefetcher = Prefetcher(self._joint.memory)

    def gatherer(self, fields: Mapping[str, Field]) -> tuple[list[str], Gather]:
        """Those of the fields that can be read from the map, and the function that reads them."""
        if self._joint and (unseen := {name: field for name, field in fields.items() if name not in self._fields}):
            try:
                self._locate(self._joint, unseen)
            except OSError:
                self._joint = None
        if self._joint is None:
            return [], lambda indices: {}
        found = {name: rows for name in fields if (rows := self._fields[name]) is not None}
        # Fields that are chunked alike share the search for their rows' chunks, which costs more than the rest.
        searches: dict[bytes, int] = {}
        steps = [
            (name, rows, searches.setdefault(rows.chunks.first_rows.tobytes(), len(searches)))
            if isinstance(rows, ScatteredRows)
            else (name, rows, -1)
            for name, rows in found.items()
        ]
        searchers = {search: rows.chunks for _, rows, search in steps if isinstance(rows, ScatteredRows)}
        pools = {name: pool for name, pool in by_field(self._pools).items() if name in found}

        def gather_stored(indices: Array) -> Block:
            numbers = {search: chunks.chunk_of(indices) for search, chunks in searchers.items()}
            block = {
                name: rows.gather(indices, numbers[search]) if isinstance(rows, ScatteredRows) else rows.gather(indices)
                for name, rows, search in steps
            }
            for name, pool in pools.items():
                block[name] += self._frames[pool][1].take(self._starts[1:].searchsorted(indices, "right"))[..., None]
            return block

        numbers = {name: partial(lambda name, indices: gather_stored(indices)[name], name) for name in pools}
        readers = [self._frames[pool][0] for pool in dict.fromkeys(pools.values())]
        spans: list[Spans] = [rows.spans for rows in found.values()]
        return list(found), self._prefetcher.wrap(*through_pools(gather_stored, spans, numbers, readers))

    def _locate(self, joint: JointMap, fields: Mapping[str, Field]) -> None:
        """Make a reader for each field, or None where a shard's chunks can't be read from the map."""
        paths, pooled = stored_paths(fields, self._pools), by_field(self._pools)
        sizes: dict[Pool, list[int]] = {pooled[name]: [] for name in fields if name in pooled}
        parts: dict[str, list[PackedChunks]] = {path: [] for path in paths.values()}
        parts |= {pool.frames_path: [] for pool in sizes}
        for place, number in enumerate(self._numbers):
            if not self._fields:
                self._place(joint, place, number)
            summary, stored = self._summaries.get(number), self._shards[number].fields
            listed = summary.chunks if summary else {}
            for path in list(parts):
                # Only a flag such as `next_known` can be missing. Any bools will do, since the caller sets those rows.
                own = "terminals" if path in fields and path not in stored else path
                if chunks := listed.get(own) or self._find_chunks(number, own):
                    parts[path].append(chunks)
                else:
                    del parts[path]
            for pool, counts in sizes.items():
                counts.append(summary.frames[pool.frames_path] if summary else frame_count(self._opened(number), pool))
        for pool, counts in sizes.items():
            path, firsts = pool.frames_path, np.cumsum([0, *counts])[:-1]
            if frames := self._reader(joint, parts.get(path), pool.frame, np.array(counts), path):
                self._frames[pool] = PoolReader(pool, sum(counts), frames, self._shown_as), firsts
        for name, field in fields.items():
            own_field = pooled[name].numbers if name in pooled else field
            rows = self._reader(joint, parts.pop(paths[name], None), own_field, self._rows, name)
            self._fields[name] = None if name in pooled and pooled[name] not in self._frames else rows

    def _place(self, joint: JointMap, place: int, number: int) -> None:
        """Map a shard. Its summary is kept only if it is true of the very file that is mapped."""
        if summary := self._summaries.pop(number, None):
            with suppress(OSError), opened_as_sealed(self._shards[number], summary) as descriptor:
                joint.place(place, descriptor)
                self._summaries[number] = summary
                return
        joint.place(place, self._opened(number).descriptor())

    def _find_chunks(self, number: int, path: str) -> PackedChunks | None:
        chunks = self._opened(number).chunks(path)
        return chunks.packed() if chunks else None

    def _reader(
        self, joint: JointMap, parts: list[PackedChunks] | None, field: Field, rows: Array, name: str
    ) -> ScatteredRows | DecodedRows | None:
        chunks = parts and concatenate_chunks(parts, field, rows, np.array(joint.addresses), np.array(joint.sizes))
        if not chunks:
            return None
        if chunks.compression == NONE:
            return ScatteredRows(joint.memory, field, chunks)
        return DecodedRows(joint.memory, field, chunks, f"{self._shown_as}: {name}")


class JointMap:
    """`memory[addresses[k]:]` is file k once it has been placed. Dropping `memory` unmaps them all.

    Python's own maps each keep a descriptor, and each would need a gather of its own. Here one range of addresses is
    reserved, and the files are mapped over its parts, so that one numpy call reaches rows in all of them.
    """

    def __init__(self, sizes: Sequence[int]) -> None:
        if sys.platform == "win32" or len(sizes) > MOST_FILES:
            raise OSError("these files can't be mapped together")
        self.sizes = sizes
        *addresses, end = accumulate((-(-size // ALIGNMENT) * ALIGNMENT for size in sizes), initial=0)
        # Nothing can be written to it, so it takes no memory, however large it is.
        self.memory = mmap.mmap(-1, end + ALIGNMENT, flags=mmap.MAP_PRIVATE, prot=mmap.PROT_READ)
        self._base = np.frombuffer(self.memory, np.uint8).ctypes.data
        self.addresses = [address + -self._base % ALIGNMENT for address in addresses]

    def place(self, number: int, descriptor: int) -> None:
        """Map a file into its part. The descriptor may then be closed."""
        wanted = self._base + self.addresses[number]
        placed = _system_mmap()(wanted, self.sizes[number], mmap.PROT_READ, mmap.MAP_SHARED | MAP_FIXED, descriptor, 0)
        if placed != wanted:
            raise OSError(ctypes.get_errno(), "a file can't be mapped")


@cache
def _system_mmap() -> Any:
    function = ctypes.CDLL(None, use_errno=True).mmap
    function.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long)
    function.restype = ctypes.c_void_p
    return function
