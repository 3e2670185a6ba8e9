"""Reads a field's chunks without HDF5: runs of rows by plain reads, and scattered ones from a memory map of the file.

For the map, there is a reader for each way in which a field can lie. Its `gather` takes unchecked row numbers of any
shape, in one numpy call or few, and its `spans` tells the `Prefetcher` which bytes that will touch.
"""

from __future__ import annotations

import mmap
import os
import sys
import time
from array import array
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import h5py
import numpy as np

from replaycli.errors import InputError
from replaycli.schema import Array, Block, Field
from replaycli.store.buffer import Gather
from replaycli.store.codecs import NONE, compression_of, decoder, filters_of
from replaycli.store.threads import Sharing

# Below this, waking a thread takes about as long as its share of the decoding.
LEAST_BYTES_PER_THREAD = 1 << 18
# Plain copying is far quicker than decoding.
LEAST_COPIED_PER_THREAD, LEAST_WIDE_BYTES = 1 << 21, 1 << 10
# Chunks are decoded in groups that stay in the processor's cache.
GROUP_BYTES = 1 << 19

# A gather that is quicker than this has not waited for a disk more than a few times.
SLOW_SECONDS = 3e-4
# Asking for a page costs about a sixteenth of waiting for one.
ROWS_PER_MISS = 16
# Some file systems don't count what they read, so one quiet batch is not proof.
QUIET_BATCHES = 4
# The kernel cuts a request down to its read-ahead, which is usually at least this.
MOST_REQUEST_BYTES = 1 << 17
BLOCKS_PER_PAGE = mmap.PAGESIZE // 512

Spans: TypeAlias = Callable[[Array], tuple[Array, Array | int]]
"""Takes row numbers in one dimension, and gives the addresses and lengths of the bytes that hold them."""


@dataclass(frozen=True)
class Chunks:
    """One entry a chunk, in the order of the rows. The last chunk of a file may have room for more rows than it has."""

    compression: str
    first_rows: Array
    offsets: Array
    capacities: Array
    """The rows that each chunk has room for."""
    sizes: Array
    """The bytes that each chunk takes in the file; negative for a plain chunk among compressed ones."""

    def chunk_of(self, indices: Array) -> Array:
        """The number of the chunk that holds each row."""
        return self.first_rows[1:].searchsorted(indices, "right")

    def are_end_to_end(self, row_bytes: int) -> bool:
        """Whether they are uncompressed and follow each other, and so form one array."""
        return self.compression == NONE and np.array_equal(np.diff(self.offsets), np.diff(self.first_rows) * row_bytes)

    def packed(self) -> PackedChunks:
        """The chunks of one file, as a single one if they are uncompressed and lie end to end."""
        capacity, size = int(self.capacities[0]), int(self.sizes[0])
        if self.are_end_to_end(abs(size) // capacity):
            count = len(self.offsets)
            return PackedChunks(NONE, capacity * count, array("q", (self.offsets[0], abs(size) * count)).tobytes())
        return PackedChunks(self.compression, capacity, np.stack([self.offsets, self.sizes], 1).tobytes())


class PackedChunks(NamedTuple):
    """A dataset's chunks in a form that is quick to store, and to join with those of a thousand other files."""

    compression: str
    capacity: int
    """The rows that each chunk has room for."""
    table: bytes
    """Two int64 for each chunk: its offset and its size, as in `Chunks`."""


def find_chunks(dataset: h5py.Dataset, file_size: int) -> Chunks | None:
    """Read a dataset's index. None unless each chunk is whole rows, plain or in a compression that we can decode."""
    field, rows, compression = Field.of(dataset), len(dataset), compression_of(dataset)
    if not rows or len(filters_of(dataset)) > (compression != NONE):
        return None
    if compression != NONE and decoder(compression) is None:
        return None
    if dataset.id.get_type() != h5py.h5t.py_create(field.dtype, logical=True):
        return None
    if dataset.chunks is None:
        if (offset := dataset.id.get_offset()) is None:
            return None
        per_chunk, entries = rows, np.array([[0, offset, dataset.id.get_storage_size(), 0]])
    elif dataset.chunks[1:] == field.shape and hasattr(dataset.id, "chunk_iter"):
        per_chunk, entries = dataset.chunks[0], _read_index(dataset)
    else:
        return None
    # Chunks that were never written are not listed, and some index types list wrong corners.
    if len(entries) != -(-rows // per_chunk):
        return None
    first_rows, offsets, sizes, skipped = (column.copy() for column in entries.T)
    plain = (skipped != 0) | (compression == NONE)
    if (first_rows != np.arange(0, rows, per_chunk)).any() or (sizes[plain] != per_chunk * field.row_bytes).any():
        return None
    if (offsets < 0).any() or (sizes <= 0).any() or (sizes > file_size - offsets).any():
        return None
    capacities = np.broadcast_to(np.int64(per_chunk), len(offsets))
    return Chunks(compression, first_rows, offsets, capacities, np.where(skipped != 0, -sizes, sizes))


def _read_index(dataset: h5py.Dataset) -> Array:
    """For each chunk: its first row, its offset, its size, and whether its filter was skipped."""
    # A list of h5py's records would take ten times the memory, and images have a chunk for each row.
    entries = array("Q")

    def add(chunk: Any) -> bool | None:
        row, *columns = chunk.chunk_offset
        if any(columns):
            return True
        entries.extend((row, chunk.byte_offset or 0, chunk.size, chunk.filter_mask & 1))
        return None

    dataset.id.chunk_iter(add)
    return np.frombuffer(entries, np.int64).reshape(-1, 4)


def concatenate_chunks(
    parts: Sequence[PackedChunks], field: Field, rows: Array, addresses: Array, file_sizes: Array
) -> Chunks | None:
    """The chunks of several files with these numbers of rows, which start at these addresses of one map.

    None if they are compressed in several ways or in one that we can't decode, or if they don't fit their files.
    """
    compressions, room, tables = zip(*parts, strict=True)
    compression, *others = {*compressions} - {NONE} or {NONE}
    if others or (compression != NONE and decoder(compression) is None) or min(room) < 1:
        return None
    counts = -(-rows // room)
    if (counts * 16 != [*map(len, tables)]).any():
        return None
    offsets, sizes = np.frombuffer(b"".join(tables), np.int64).reshape(-1, 2).T
    capacities, is_plain = np.repeat(room, counts), np.repeat([one == NONE for one in compressions], counts)
    is_plain, sizes = is_plain | (sizes < 0), np.abs(sizes)
    within = (offsets >= 0) & (sizes > 0) & (sizes <= np.repeat(file_sizes, counts) - offsets)
    if not within.all() or (is_plain & (sizes != capacities * field.row_bytes)).any():
        return None
    places = np.arange(len(sizes)) - np.repeat(counts.cumsum() - counts, counts)
    first_rows = np.repeat(rows.cumsum() - rows, counts) + places * capacities
    sizes = np.where(is_plain & (compression != NONE), -sizes, sizes)
    return Chunks(compression, first_rows, offsets + np.repeat(addresses, counts), capacities, sizes)


def read_direct(descriptor: int, field: Field, offset: int, start: int, stop: int) -> Array:
    """Rows of a field that lies end to end from `offset`, in half of HDF5's time, and without its lock or Python's."""
    rows = field.empty(stop - start)
    unfilled, offset = rows.reshape(-1).view(np.uint8).data, offset + start * field.row_bytes
    while unfilled:
        # Some systems refuse a read of 2 GB or more.
        count = os.preadv(descriptor, [unfilled[: 1 << 30]], offset)
        if not count:
            raise OSError("it has become shorter since it was opened")
        unfilled, offset = unfilled[count:], offset + count
    return rows


def read_packed(descriptor: int, field: Field, chunks: PackedChunks, total: int, rows: range) -> Array | None:
    """Some of a dataset's `total` rows by plain reads. None if a chunk can't be decoded, or does not fit its table."""
    capacity, pieces = chunks.capacity, []
    decode = None if chunks.compression == NONE else decoder(chunks.compression)
    try:
        table, full_size = array("q", chunks.table), capacity * field.row_bytes
        if len(table) != 2 * -(-total // capacity):
            return None
        for number in range(rows.start // capacity, -(-rows.stop // capacity)):
            offset, size = table[2 * number : 2 * number + 2]
            low, high = max(rows.start - number * capacity, 0), min(rows.stop - number * capacity, capacity)
            if size == (full_size if chunks.compression == NONE else -full_size):
                pieces.append(read_direct(descriptor, field, offset, low, high))
            elif decode is None:
                return None
            else:
                (decoded,) = decode([os.pread(descriptor, size, offset)], [full_size])
                pieces.append(np.frombuffer(decoded, field.dtype).reshape(capacity, *field.shape)[low:high])
    # Each library has an error class of its own. HDF5 is asked next, and names the damage.
    except Exception:
        return None
    return pieces[0] if len(pieces) == 1 else np.concatenate([field.empty(0), *pieces])


def has_true_offsets(file: h5py.File) -> bool:
    """Before HDF5 1.14.4, the chunks' offsets leave out the user block."""
    return not file.userblock_size or h5py.version.hdf5_version_tuple >= (1, 14, 4)


def map_file(file: h5py.File) -> mmap.mmap | None:
    """A read-only map of the very descriptor that HDF5 reads, or None where the system can't give one."""
    if not has_true_offsets(file):
        return None
    try:
        return mmap.mmap(file.id.get_vfd_handle(), 0, access=mmap.ACCESS_READ)
    except (OSError, ValueError, NotImplementedError):
        return None


def map_field(dataset: h5py.Dataset, memory: mmap.mmap, shown_as: str = "the file") -> MappedRows | None:
    """The fastest way to gather this dataset from the map, or None if it must be read through h5py."""
    field, chunks = Field.of(dataset), find_chunks(dataset, len(memory))
    if chunks is None:
        return None
    if chunks.compression != NONE:
        return DecodedRows(memory, field, chunks, shown_as)
    # numpy's `take` would copy all of an unaligned array first.
    if chunks.are_end_to_end(field.row_bytes) and chunks.offsets[0] % field.dtype.alignment == 0:
        kind = WideRows if field.row_bytes >= LEAST_WIDE_BYTES else EndToEndRows
        return kind(memory, field, int(chunks.offsets[0]), len(dataset))
    return ScatteredRows(memory, field, chunks)


class EndToEndRows:
    """A field whose chunks follow each other in the file, and so form one array."""

    def __init__(self, memory: mmap.mmap, field: Field, offset: int, rows: int) -> None:
        self._rows = np.frombuffer(memory, field.dtype, rows * field.size, offset).reshape(rows, *field.shape)
        self._offset, self._row_bytes = offset, field.row_bytes

    def gather(self, indices: Array) -> Array:
        return self._rows.take(indices, 0)

    def spans(self, indices: Array) -> tuple[Array, int]:
        return self._offset + indices * self._row_bytes, self._row_bytes


class WideRows(EndToEndRows):
    """Frames, of which a batch takes as long as one core needs to copy it."""

    @cached_property
    def _sharing(self) -> Sharing:
        return Sharing()

    def gather(self, indices: Array) -> Array:
        if (threads := indices.size * self._row_bytes // LEAST_COPIED_PER_THREAD) < 2:
            return self._rows.take(indices, 0)
        flat, shape = indices.reshape(-1), self._rows.shape[1:]
        rows = np.empty((len(flat), *shape), self._rows.dtype)
        # In the usual mode, `take` would fill a copy of its output first.
        self._sharing.run(lambda share: self._rows.take(flat[share], 0, rows[share], "wrap"), len(flat), threads)
        return rows.reshape(indices.shape + shape)


class ScatteredRows:
    """A field whose chunks lie anywhere: each row is fetched by its byte address.

    Where all chunks start at multiples of the row size, as is usual with one number a row, the whole file is an array
    of `slots` to `take` from, which is quicker.
    """

    def __init__(self, memory: mmap.mmap, field: Field, chunks: Chunks) -> None:
        size = field.row_bytes
        self.chunks, self._field, self._row_bytes, self._per_chunk = chunks, field, size, int(chunks.capacities[0])
        # Of several shards, a later one may have larger chunks.
        is_last_small = chunks.capacities[-1] <= self._per_chunk
        self._is_even = bool(is_last_small and (np.diff(chunks.first_rows) == self._per_chunk).all())
        self.slots = None if (chunks.offsets % size).any() else EndToEndRows(memory, field, 0, len(memory) // size)
        # Row i is at the address `origins[its chunk] + i * row_bytes`, or in the slot `slot_origins[its chunk] + i`.
        self._origins = chunks.offsets - chunks.first_rows * size
        self._slot_origins = self._origins // size
        # Item k of this view is the `row_bytes` bytes that start at address k.
        self._by_address = np.ndarray(len(memory) - size + 1, f"V{size}", np.frombuffer(memory, np.uint8), strides=(1,))

    def gather(self, indices: Array, numbers: Array | None = None) -> Array:
        """`numbers` are the rows' chunks, if the caller has them. Across shards, finding those takes a search."""
        if numbers is None:
            numbers = indices // self._per_chunk if self._is_even else self.chunks.chunk_of(indices)
        if self.slots is not None:
            return self.slots.gather(self._slot_origins.take(numbers) + indices)
        addresses = self._origins.take(numbers)
        addresses += indices * self._row_bytes
        rows: Array = self._by_address[addresses.reshape(-1)].view(self._field.dtype)
        return rows.reshape(indices.shape + self._field.shape)

    def spans(self, indices: Array) -> tuple[Array, int]:
        return self._origins.take(self.chunks.chunk_of(indices)) + indices * self._row_bytes, self._row_bytes


class DecodedRows:
    """A compressed field. Each wanted chunk is decoded once, and each thread holds a few of them at a time."""

    def __init__(self, memory: mmap.mmap, field: Field, chunks: Chunks, shown_as: str) -> None:
        self._memory, self._field, self._chunks, self._shown_as = memory, field, chunks, shown_as
        self._sharing = Sharing()

    def gather(self, indices: Array) -> Array:
        chunks, row_bytes, flat = self._chunks, self._field.row_bytes, indices.reshape(-1)
        places = flat.argsort()
        wanted = flat.take(places)
        numbers = chunks.chunk_of(wanted)
        starts = (wanted - chunks.first_rows[numbers]) * row_bytes
        full_sizes = chunks.capacities[numbers] * row_bytes
        jobs = np.stack(
            [wanted, chunks.offsets[numbers], chunks.sizes[numbers], full_sizes, starts, places * row_bytes]
        )
        rows = self._field.empty(len(flat))
        target = rows.reshape(-1).view(np.uint8).data
        threads = int(full_sizes.sum()) // LEAST_BYTES_PER_THREAD
        self._sharing.run(lambda share: self._fill(target, jobs[:, share]), len(flat), threads)
        return rows.reshape(indices.shape + self._field.shape)

    def spans(self, indices: Array) -> tuple[Array, Array]:
        numbers = self._chunks.chunk_of(indices)
        offsets, sizes = self._chunks.offsets[numbers], self._chunks.sizes[numbers]
        # Of a chunk that was stored as it is, only the row is read.
        within = (indices - self._chunks.first_rows[numbers]) * self._field.row_bytes
        return np.where(sizes < 0, offsets + within, offsets), np.where(sizes < 0, self._field.row_bytes, sizes)

    def _fill(self, target: memoryview, jobs: Array) -> None:
        """`jobs` has a column a row: its number, its chunk's offset and sizes, and where to copy from and to."""
        row_bytes, step = self._field.row_bytes, max(1, GROUP_BYTES // int(jobs[3].max(initial=1)))
        for first in range(0, jobs.shape[1], step):
            rows, offsets, sizes, full_sizes, starts, places = jobs[:, first : first + step].tolist()
            chunks = self._decode(dict(zip(offsets, zip(rows, sizes, full_sizes, strict=True), strict=True)))
            for offset, start, place in zip(offsets, starts, places, strict=True):
                target[place : place + row_bytes] = chunks[offset][start : start + row_bytes]

    def _decode(self, wanted: dict[int, tuple[int, int, int]]) -> dict[int, memoryview]:
        """The chunks at these offsets, each given with one of its rows, its stored size and its full size."""
        memory, decode = self._memory, decoder(self._chunks.compression)
        assert decode is not None
        chunks = {
            offset: memoryview(memory)[offset : offset - size] for offset, (_, size, _) in wanted.items() if size < 0
        }
        packed = [offset for offset in wanted if offset not in chunks]
        try:
            stored = [memory[offset : offset + wanted[offset][1]] for offset in packed]
            decoded = decode(stored, [wanted[offset][2] for offset in packed]) if packed else ()
            chunks.update((offset, memoryview(chunk)) for offset, chunk in zip(packed, decoded, strict=True))
        # Each library has an error class of its own.
        except Exception as error:
            if len(packed) == 1:
                raise self._damaged(wanted[packed[0]][0]) from error
            # One at a time, to name the row.
            chunks.update((offset, self._decode({offset: wanted[offset]})[offset]) for offset in packed)
        for offset, (row, _, full_size) in wanted.items():
            if len(chunks[offset]) != full_size:
                raise self._damaged(row)
        return chunks

    def _damaged(self, row: int) -> InputError:
        return InputError(f"{self._shown_as} is damaged: the chunk with row {row} can't be decompressed")


MappedRows: TypeAlias = EndToEndRows | ScatteredRows | DecodedRows


class Prefetcher:
    """Keeps a gather whose pages are not cached from reading much more than its rows, or waiting on each.

    By default, each missing page brings in hundreds of kilobytes around it. That is switched off, and while pages keep
    missing, all of a batch's pages are requested at once before it is gathered. There is one for each map.
    """

    def __init__(self, memory: mmap.mmap) -> None:
        self._memory = memory
        self._cold_for = 1
        self._pages_read = _pages_read()
        with suppress(OSError, AttributeError):
            memory.madvise(mmap.MADV_RANDOM)

    def wrap(self, gather: Gather, spans: Sequence[Spans]) -> Gather:
        """`gather`, with its pages requested first while the file is cold. It is as quick as before on a warm one."""
        if not spans or not hasattr(mmap, "MADV_WILLNEED"):
            return gather
        clock = time.perf_counter

        def watched(indices: Array) -> Block:
            if self._cold_for:
                _request_pages(self._memory, spans, indices.reshape(-1))
            began = clock()
            rows = gather(indices)
            if self._cold_for or clock() - began > SLOW_SECONDS:
                before, self._pages_read = self._pages_read, _pages_read()
                missing = (self._pages_read - before) * ROWS_PER_MISS > indices.size
                self._cold_for = QUIET_BATCHES if missing else max(self._cold_for - 1, 0)
            return rows

        return watched


def _request_pages(memory: mmap.mmap, spans: Sequence[Spans], indices: Array) -> None:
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
    return usage.ru_majflt + usage.ru_inblock // BLOCKS_PER_PAGE
