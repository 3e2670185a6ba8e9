"""Gathers rows from many shards at once, through one memory map that holds no file open.

Python's own maps each keep a descriptor, and each would need a gather of its own. Here one range of addresses is
reserved, and the files are mapped over its parts, so that one numpy call reaches rows in all of them.
"""

from __future__ import annotations

import ctypes
import mmap
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from replaycli.schema import Array, Block, Field
from replaycli.store.buffer import Gather
from replaycli.store.chunks import Chunks, concatenate_chunks
from replaycli.store.codecs import NONE
from replaycli.store.file_buffer import FileBuffer
from replaycli.store.mapped import DecodedRows, Prefetcher, ScatteredRows

# The same on Linux, macOS and the BSDs. Python does not export it.
MAP_FIXED = 0x10
# Files start at multiples of a huge page, so that the kernel can map their cached pages in large pieces.
ALIGNMENT = 1 << 21
# Linux allows a process 65,530 maps, and each file takes two.
MOST_FILES = 24_000


class ShardMap:
    """Gathers from a `JointMap` of shards. Each is opened once for the wanted fields, to find their chunks."""

    def __init__(
        self,
        shards: Sequence[FileBuffer],
        starts: Array,
        open_shard: Callable[[int], FileBuffer],
        path: Path,
        *,
        mapped: bool,
    ) -> None:
        self._open_shard, self._path = open_shard, path
        self._numbers = [number for number, shard in enumerate(shards) if len(shard)]
        self._first_rows = starts[self._numbers].tolist()
        self._fields: dict[str, ScatteredRows | DecodedRows | None] = {}
        self._joint: JointMap | None = None
        if mapped and self._numbers:
            with suppress(OSError, OverflowError):
                self._joint = JointMap([shards[number].file_size for number in self._numbers])
                self._prefetcher = Prefetcher(self._joint.memory)

    def gatherer(self, fields: Mapping[str, Field]) -> tuple[list[str], Gather]:
        """Those of the fields that can be read from the map, and the function that reads them."""
        if unseen := {name: field for name, field in fields.items() if name not in self._fields}:
            try:
                self._locate(unseen)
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

        def gather(indices: Array) -> Block:
            numbers = {search: chunks.chunk_of(indices) for search, chunks in searchers.items()}
            return {
                name: rows.gather(indices, numbers[search]) if isinstance(rows, ScatteredRows) else rows.gather(indices)
                for name, rows, search in steps
            }

        return list(found), self._prefetcher.wrap(gather, [rows.spans for rows in found.values()])

    def _locate(self, fields: Mapping[str, Field]) -> None:
        """Make a reader for each field, or None where a shard's chunks can't be read from the map."""
        if self._joint is None:
            return
        parts: dict[str, list[Chunks | None]] = {name: [] for name in fields}
        for place, number in enumerate(self._numbers):
            shard = self._open_shard(number)
            if not self._fields:
                self._joint.place(place, shard.descriptor())
            for name, found in parts.items():
                # Only a flag such as `next_known` can be missing. Any bools will do, since the caller sets those rows.
                found.append(shard.chunks(name if name in shard.fields else "terminals"))
        for name, field in fields.items():
            whole = [chunks.merged(field.row_bytes) for chunks in parts.pop(name) if chunks is not None]
            if len(whole) < len(self._numbers) or len({chunks.compression for chunks in whole} - {NONE}) > 1:
                self._fields[name] = None
                continue
            chunks, memory = concatenate_chunks(whole, self._first_rows, self._joint.addresses), self._joint.memory
            self._fields[name] = (
                ScatteredRows(memory, field, chunks)
                if chunks.compression == NONE
                else DecodedRows(memory, field, chunks, f"{self._path}: {name}")
            )


class JointMap:
    """`memory[addresses[k]:]` is file k once it has been placed. Dropping `memory` unmaps them all."""

    def __init__(self, sizes: Sequence[int]) -> None:
        if sys.platform == "win32" or len(sizes) > MOST_FILES:
            raise OSError("these files can't be mapped together")
        self._sizes = sizes
        *addresses, end = accumulate((-(-size // ALIGNMENT) * ALIGNMENT for size in sizes), initial=0)
        # Nothing can be written to it, so it takes no memory, however large it is.
        self.memory = mmap.mmap(-1, end + ALIGNMENT, flags=mmap.MAP_PRIVATE, prot=mmap.PROT_READ)
        self._base = np.frombuffer(self.memory, np.uint8).ctypes.data
        self.addresses = [address + -self._base % ALIGNMENT for address in addresses]

    def place(self, number: int, descriptor: int) -> None:
        """Map a file into its part. The descriptor may then be closed."""
        wanted = self._base + self.addresses[number]
        placed = _system_mmap()(wanted, self._sizes[number], mmap.PROT_READ, mmap.MAP_SHARED | MAP_FIXED, descriptor, 0)
        if placed != wanted:
            raise OSError(ctypes.get_errno(), "a file can't be mapped")


@cache
def _system_mmap() -> Any:
    function = ctypes.CDLL(None, use_errno=True).mmap
    function.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long)
    function.restype = ctypes.c_void_p
    return function
