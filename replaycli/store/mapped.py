"""Gathers scattered rows straight from a memory map of the file, with one numpy call a field."""

from __future__ import annotations

import mmap
from typing import TypeAlias

import h5py
import numpy as np

from replaycli.schema import Array, Field
from replaycli.store.chunks import Chunks, find_chunks
from replaycli.store.codecs import NONE
from replaycli.store.decoded import DecodedRows


def map_file(file: h5py.File) -> mmap.mmap | None:
    """A read-only map of the very descriptor that HDF5 reads, or None where the system can't give one."""
    # Before HDF5 1.14.4, the chunks' offsets leave out the user block.
    if file.userblock_size and h5py.version.hdf5_version_tuple < (1, 14, 4):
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
    offsets, per_chunk = chunks.offsets, int(chunks.capacities[0])
    # numpy's `take` would copy all of an unaligned array first.
    if (np.diff(offsets) == per_chunk * field.row_bytes).all() and offsets[0] % field.dtype.alignment == 0:
        return EndToEndRows(memory, field, int(offsets[0]), len(dataset))
    if not (offsets % field.row_bytes).any():
        return SlottedRows(memory, field, offsets, per_chunk)
    return ScatteredRows(memory, field, offsets, per_chunk)


class EndToEndRows:
    """A field whose chunks follow each other in the file, and so form one array."""

    def __init__(self, memory: mmap.mmap, field: Field, offset: int, rows: int) -> None:
        self._rows = np.frombuffer(memory, field.dtype, rows * field.size, offset).reshape(rows, *field.shape)
        self._offset, self._row_bytes = offset, field.row_bytes

    def gather(self, indices: Array) -> Array:
        return self._rows.take(indices, 0)

    def spans(self, indices: Array) -> tuple[Array, int]:
        """Where the rows are in the map, and their length."""
        return self._offset + indices * self._row_bytes, self._row_bytes


class SlottedRows:
    """A field whose chunks all start at multiples of its row size, as is usual with one number a row.

    The whole file is then an array of rows to `take` from, which is quicker than fetching by address.
    """

    def __init__(self, memory: mmap.mmap, field: Field, offsets: Array, per_chunk: int) -> None:
        self._slots = EndToEndRows(memory, field, 0, len(memory) // field.row_bytes)
        self._per_chunk = per_chunk
        # Row i is in slot `origins[its chunk] + i`.
        self._origins = offsets // field.row_bytes - np.arange(len(offsets)) * per_chunk

    def gather(self, indices: Array) -> Array:
        return self._slots.gather(self._origins.take(indices // self._per_chunk) + indices)

    def spans(self, indices: Array) -> tuple[Array, int]:
        return self._slots.spans(self._origins.take(indices // self._per_chunk) + indices)


class ScatteredRows:
    """A field whose chunks lie anywhere: each row is fetched by its byte address."""

    def __init__(self, memory: mmap.mmap, field: Field, offsets: Array, per_chunk: int) -> None:
        self._field = field
        self._per_chunk = per_chunk
        # Row i is at `origins[its chunk] + i * row_bytes`.
        self._origins = offsets - np.arange(len(offsets)) * per_chunk * field.row_bytes
        self._row_bytes = field.row_bytes
        self._by_address = _by_address(memory, field)

    def gather(self, indices: Array) -> Array:
        rows: Array = self._by_address[self.spans(indices.reshape(-1))[0]].view(self._field.dtype)
        return rows.reshape(indices.shape + self._field.shape)

    def spans(self, indices: Array) -> tuple[Array, int]:
        addresses = self._origins.take(indices // self._per_chunk)
        addresses += indices * self._row_bytes
        return addresses, self._row_bytes


class IrregularRows:
    """A field whose chunks have unlike lengths, as across shards, so that each row's chunk must be searched for."""

    def __init__(self, memory: mmap.mmap, field: Field, chunks: Chunks) -> None:
        self.chunks, self._field, self._row_bytes = chunks, field, field.row_bytes
        self._origins = chunks.offsets - chunks.first_rows * field.row_bytes
        self._by_address = _by_address(memory, field)
        slotted = not (chunks.offsets % field.row_bytes).any()
        self._slots = EndToEndRows(memory, field, 0, len(memory) // field.row_bytes) if slotted else None
        self._slot_origins = self._origins // field.row_bytes

    def gather(self, indices: Array, numbers: Array) -> Array:
        """`numbers` are the rows' chunks, from `chunks.holding`."""
        if self._slots is not None:
            return self._slots.gather(self._slot_origins.take(numbers) + indices)
        addresses = self._origins.take(numbers)
        addresses += indices * self._row_bytes
        rows: Array = self._by_address[addresses.reshape(-1)].view(self._field.dtype)
        return rows.reshape(indices.shape + self._field.shape)

    def spans(self, indices: Array) -> tuple[Array, int]:
        return self._origins.take(self.chunks.holding(indices)) + indices * self._row_bytes, self._row_bytes


MappedRows: TypeAlias = EndToEndRows | SlottedRows | ScatteredRows | DecodedRows


def _by_address(memory: mmap.mmap, field: Field) -> Array:
    """Item k of this view is the `row_bytes` bytes that start at address k."""
    return np.ndarray(
        (len(memory) - field.row_bytes + 1,), f"V{field.row_bytes}", np.frombuffer(memory, np.uint8), strides=(1,)
    )
