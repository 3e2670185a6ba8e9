"""Gathers scattered rows straight from a memory map of the file, with one numpy call a field."""

from __future__ import annotations

import mmap
from typing import Any

import h5py
import numpy as np

from replaycli.schema import Array, Field


def map_file(file: h5py.File) -> mmap.mmap | None:
    """A read-only map of the very descriptor that HDF5 reads, or None where the system can't give one."""
    # Before HDF5 1.14.4, the chunks' offsets leave out the user block.
    if file.userblock_size and h5py.version.hdf5_version_tuple < (1, 14, 4):
        return None
    try:
        return mmap.mmap(file.id.get_vfd_handle(), 0, access=mmap.ACCESS_READ)
    except (OSError, ValueError, NotImplementedError):
        return None


def chunk_offsets(dataset: h5py.Dataset, file_size: int) -> tuple[Array, int] | None:
    """Where each chunk starts in the file, and the rows in a chunk; None unless the bytes there are the rows as is."""
    field, rows = Field.of(dataset), len(dataset)
    if not rows or dataset.id.get_create_plist().get_nfilters():
        return None
    if dataset.id.get_type() != h5py.h5t.py_create(field.dtype, logical=True):
        return None
    if dataset.chunks is None:
        offset = dataset.id.get_offset()
        whole = offset is not None and dataset.id.get_storage_size() == rows * field.row_bytes
        return (np.array([offset]), rows) if whole and offset + rows * field.row_bytes <= file_size else None
    if dataset.chunks[1:] != field.shape or not hasattr(dataset.id, "chunk_iter"):
        return None
    per_chunk = dataset.chunks[0]
    chunks: list[Any] = []
    dataset.id.chunk_iter(chunks.append)
    # Chunks that were never written are not listed, and some index types list wrong corners.
    corner = (0,) * len(field.shape)
    if len(chunks) != -(-rows // per_chunk):
        return None
    for number, chunk in enumerate(chunks):
        if chunk.chunk_offset != (number * per_chunk, *corner) or chunk.size != per_chunk * field.row_bytes:
            return None
        if chunk.byte_offset + chunk.size > file_size:
            return None
    return np.array([chunk.byte_offset for chunk in chunks], np.int64), per_chunk


def map_field(dataset: h5py.Dataset, memory: mmap.mmap) -> EndToEndRows | SlottedRows | ScatteredRows | None:
    """The fastest way to gather this dataset from the map, or None if it must be read through h5py."""
    located = chunk_offsets(dataset, len(memory))
    if located is None:
        return None
    offsets, per_chunk = located
    field = Field.of(dataset)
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

    def gather(self, indices: Array) -> Array:
        return self._rows.take(indices, 0)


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


class ScatteredRows:
    """A field whose chunks lie anywhere: each row is fetched by its byte address."""

    def __init__(self, memory: mmap.mmap, field: Field, offsets: Array, per_chunk: int) -> None:
        self._field = field
        self._per_chunk = per_chunk
        # Row i is at `origins[its chunk] + i * row_bytes`.
        self._origins = offsets - np.arange(len(offsets)) * per_chunk * field.row_bytes
        self._row_bytes = field.row_bytes
        # Item k of this view is the `row_bytes` bytes that start at address k.
        self._by_address: Array = np.ndarray(
            (len(memory) - field.row_bytes + 1,), f"V{field.row_bytes}", np.frombuffer(memory, np.uint8), strides=(1,)
        )

    def gather(self, indices: Array) -> Array:
        flat = indices.reshape(-1)
        addresses = self._origins.take(flat // self._per_chunk)
        addresses += flat * self._row_bytes
        rows: Array = self._by_address[addresses].view(self._field.dtype)
        return rows.reshape(indices.shape + self._field.shape)
