"""Writes one dataset of rows, in chunks that suit random access."""

from collections.abc import Mapping

import h5py
import numpy as np
from h5py._objects import phil as hdf5_lock

from replaycli.schema import Array, Field
from replaycli.store.checksums import FieldChecksum
from replaycli.store.codecs import NONE, creation_options

CHUNK_BYTES = 1 << 20
MOST_CHUNK_ROWS = 1 << 13
# Reading one row decodes its whole chunk. This makes a chunk of each 84x84 frame.
COMPRESSED_CHUNK_BYTES = 1 << 13
LEAST_COMPRESSED_SHARE = 0.01
# An upper bound on what a chunk adds to HDF5's index, per axis of its dataset.
INDEX_BYTES_PER_AXIS = 48
MOST_COMPRESSED_INDEX_BLOCK = 1 << 18


class FieldWriter:
    """Writes one field in runs of whole chunks, sized for random access. It holds at most a megabyte or one row."""

    def __init__(
        self, file: h5py.File, name: str, field: Field, rows: int | None, compression: str, *, about: int | None = None
    ) -> None:
        """Without a number of `rows`, `about` how many will come keeps the last chunk from wasting much."""
        self._file, self._name, self._field, self._compression = file, name, field, compression
        self._checksum = FieldChecksum()
        self._expected = None if about is None or compression != NONE else about // 8 + 1
        self._pending = field.empty(_chunk_rows(field, (rows or self._expected) if compression == NONE else None))
        self._held = self._written = 0
        # Without a row count, wait for the first run: a short file then gets short chunks.
        self._dataset, self._grows = self._create(rows) if rows else None, not rows

    def append(self, rows: Array) -> None:
        rows = np.ascontiguousarray(rows, self._field.dtype)
        self._checksum.add(rows)
        size = len(self._pending)
        while len(rows):
            taken = min(size - self._held, len(rows))
            if taken == size:
                self._write(rows[:size], size)
            else:
                self._pending[self._held : self._held + taken] = rows[:taken]
                self._held += taken
                if self._held == size:
                    self._write(self._pending, size)
            rows = rows[taken:]

    def finish(self) -> str:
        """Write the rows that are left, and give the field's checksum."""
        if self._dataset is None:
            self._dataset = self._create(self._held, growing=not self._held)
            self._dataset[...] = self._pending[: self._held]
        elif self._held:
            self._pending[self._held :] = 0
            self._write(self._pending, self._held)
        return str(self._checksum)

    def _write(self, run: Array, used: int) -> None:
        if self._dataset is None:
            self._dataset = self._create(0, growing=True)
        if self._grows:
            self._dataset.resize(self._written + used, axis=0)
        if self._compression == NONE:
            corner = (self._written,) + (0,) * len(self._field.shape)
            # Older h5py, 3.14 included, leaves this call outside its lock, and an edit reads on another thread.
            with hdf5_lock:
                self._dataset.id.write_direct_chunk(corner, run.reshape(-1).view(np.uint8).data)
        else:
            self._dataset[self._written : self._written + used] = run[:used]
        self._written += used
        self._held = 0

    def _create(self, rows: int, *, growing: bool = False) -> h5py.Dataset:
        shape = self._field.shape
        creation = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        if not growing and self._compression == NONE:
            creation.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
        return self._file.create_dataset(
            self._name,
            shape=(rows, *shape),
            maxshape=(None if growing else rows, *shape),
            dtype=self._field.dtype,
            chunks=(_chunk_rows(self._field, self._expected if growing else rows, self._compression), *shape),
            dcpl=creation,
            track_times=False,
            **({"fill_time": "never"} if self._compression == NONE else creation_options(self._compression)),
        )


def _chunk_rows(field: Field, rows: int | None, compression: str = NONE) -> int:
    """Rows in a chunk: a power of two, for about a megabyte, and few enough that the last chunk wastes little."""
    most = min(MOST_CHUNK_ROWS, (CHUNK_BYTES if compression == NONE else COMPRESSED_CHUNK_BYTES) // field.row_bytes)
    if rows is not None:
        most = min(most, rows, max(rows // 16, 64) if compression == NONE else rows)
    return 1 << (max(most, 1).bit_length() - 1)


def field_compressions(fields: Mapping[str, Field], compression: str) -> dict[str, str]:
    """Each field's compression. Beside images, compressing rewards would save nothing, and double a batch's time."""
    least = max(field.row_bytes for field in fields.values()) * LEAST_COMPRESSED_SHARE
    return {name: compression if field.row_bytes >= least else NONE for name, field in fields.items()}


def index_bytes(field: Field, rows: int | None, compression: str) -> int:
    """Room for an uncompressed field's whole index keeps its nodes from landing between the chunks.

    A compressed field's index can be large, and only needs to lie in pieces that are quick to read.
    """
    whole = -(-(rows or 0) // _chunk_rows(field, rows, compression)) * (len(field.shape) + 2) * INDEX_BYTES_PER_AXIS
    return whole + 4096 if compression == NONE else min(whole // 16, MOST_COMPRESSED_INDEX_BLOCK) + 512
