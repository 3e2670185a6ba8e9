"""Where a field's chunks lie in its file, and plain reads that use this to bypass HDF5."""

from __future__ import annotations

import os
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import h5py
import numpy as np

from replaycli.schema import Array, Field
from replaycli.store.codecs import NONE, compression_of, decoder, filters_of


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

    def merged(self, row_bytes: int) -> Chunks:
        """The same rows, as one chunk if they lie end to end."""
        if not self.are_end_to_end(row_bytes):
            return self
        capacity = self.capacities.sum(keepdims=True)
        return Chunks(NONE, self.first_rows[:1].copy(), self.offsets[:1].copy(), capacity, capacity * row_bytes)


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


def concatenate_chunks(parts: Sequence[Chunks], first_rows: Sequence[int], addresses: Sequence[int]) -> Chunks:
    """The chunks of several files, which start at these rows of a dataset and at these addresses of one map."""
    compression = next((part.compression for part in parts if part.compression != NONE), NONE)
    return Chunks(
        compression,
        np.concatenate([part.first_rows + row for part, row in zip(parts, first_rows, strict=True)]),
        np.concatenate([part.offsets + address for part, address in zip(parts, addresses, strict=True)]),
        np.concatenate([part.capacities for part in parts]),
        np.concatenate([part.sizes if part.compression == compression else -part.sizes for part in parts]),
    )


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
