"""Writes format 1 from a stream of blocks, holding at most one chunk of each field."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import h5py
import numpy as np

from replaycli.errors import FormatError
from replaycli.reporting import Reporter, tracked
from replaycli.schema import DEFAULT_PARTITION_RULE, Array, Block, Field, breaches, in_standard_order
from replaycli.store.atomic import atomic_output
from replaycli.store.checksums import FieldChecksum, buffer_checksum
from replaycli.store.metadata import Metadata, write_metadata

CHUNK_BYTES = 1 << 20
MOST_CHUNK_ROWS = 1 << 13
# An upper bound on what a chunk adds to HDF5's index, per axis of its dataset.
INDEX_BYTES_PER_AXIS = 48


@dataclass(frozen=True)
class Written:
    """A file that an operation made."""

    path: Path
    rows: int
    fields: Mapping[str, Field]
    checksum: str


def write_buffer(
    path: Path,
    fields: Mapping[str, Field],
    blocks: Iterable[Block],
    metadata: Metadata,
    *,
    rows: int | None = None,
    force: bool = False,
    reporter: Reporter | None = None,
) -> Written:
    """Write the blocks to `path`, whole or not at all. Give `rows` where it is known: see `Writer`."""
    with atomic_output(path, force=force) as temporary, Writer(temporary, fields, rows=rows) as writer:
        for block in tracked(blocks, reporter or Reporter(), "writing", rows):
            writer.append(block)
        checksum = writer.finish(metadata)
    return Written(path, writer.rows, writer.fields, checksum)


def chunk_rows(field: Field, rows: int | None) -> int:
    """A power of two, for about a megabyte, and small enough that the last chunk's unused end wastes little."""
    most = min(MOST_CHUNK_ROWS, CHUNK_BYTES // field.row_bytes)
    if rows is not None:
        most = min(most, rows, max(rows // 16, 64))
    return 1 << (max(most, 1).bit_length() - 1)


class Writer:
    """Fills an empty file with format 1: `append` each block, then `finish`.

    When `rows` is given, each field's chunks are laid end to end, which lets a reader treat the field as one array
    and gather from it nearly twice as fast.
    """

    def __init__(self, path: Path, fields: Mapping[str, Field], *, rows: int | None = None) -> None:
        if found := breaches(fields):
            raise FormatError(f"these fields can't be stored: {'; '.join(found)}")
        self.fields = in_standard_order(fields)
        self.rows = 0
        self._promised_rows = rows
        index_bytes = sum(
            -(-(rows or 0) // chunk_rows(field, rows)) * (len(field.shape) + 2) * INDEX_BYTES_PER_AXIS + 4096
            for field in fields.values()
        )
        self._file = h5py.File(
            path,
            "w",
            # With a chunk cache, HDF5 reports a full disk late, and then crashes.
            rdcc_nbytes=0,
            # Nobody else knows of the temporary file, and not every file system has locks.
            locking=False,
            # Room for the whole index up front keeps its nodes from landing between the chunks.
            meta_block_size=index_bytes,
            alignment_threshold=1,
            alignment_interval=8,
        )
        try:
            self._writers = {name: _FieldWriter(self._file, name, field, rows) for name, field in self.fields.items()}
        except BaseException:
            self.__exit__()
            raise

    def append(self, block: Block) -> None:
        """Add rows. The block must have exactly this file's fields, dtypes and shapes: nothing is cast."""
        found = {name: Field.of(rows) for name, rows in block.items()}
        if found != self.fields:
            name = next(name for name in (*self.fields, *found) if found.get(name) != self.fields.get(name))
            raise FormatError(f"{name} is {found.get(name)} from row {self.rows}, but was {self.fields.get(name)}")
        lengths = {len(rows) for rows in block.values()}
        if len(lengths) > 1:
            raise FormatError(f"the fields have unlike numbers of rows from row {self.rows}: {sorted(lengths)}")
        self.rows += lengths.pop()
        if self._promised_rows is not None and self.rows > self._promised_rows:
            raise FormatError(f"{self._promised_rows:,} rows were expected, but more came")
        for name, writer in self._writers.items():
            writer.append(block[name])

    def finish(self, metadata: Metadata) -> str:
        """Complete and close the file, and give the checksum of its rows, which the last history step records."""
        if self._promised_rows not in (None, self.rows):
            raise FormatError(f"{self._promised_rows:,} rows were expected, but {self.rows:,} came")
        checksums = {name: writer.finish() for name, writer in self._writers.items()}
        checksum = buffer_checksum(self.fields, self.rows, checksums)
        history = (*metadata.history[:-1], *({**step, "checksum": checksum} for step in metadata.history[-1:]))
        rule = metadata.partition_rule or DEFAULT_PARTITION_RULE
        kept_rule = None if rule == DEFAULT_PARTITION_RULE and "costs" not in self.fields else rule
        write_metadata(self._file, replace(metadata, history=history, checksums=checksums, partition_rule=kept_rule))
        self._file.close()
        return checksum

    def __enter__(self) -> Writer:
        return self

    def __exit__(self, *exception: object) -> None:
        # An unfinished file is about to be deleted, and a second failure would hide the first.
        with suppress(OSError, RuntimeError):
            self._file.close()


class _FieldWriter:
    """Cuts one field's rows into whole chunks."""

    def __init__(self, file: h5py.File, name: str, field: Field, rows: int | None) -> None:
        self._file, self._name, self._field = file, name, field
        self._checksum = FieldChecksum()
        self._pending = field.empty(chunk_rows(field, rows))
        self._held = self._written = 0
        # Without a row count, wait for the first chunk: a short file then gets short chunks.
        self._dataset = self._create(rows) if rows else None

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
        if self._dataset is None:
            self._dataset = self._create(self._held, growing=not self._held)
            self._dataset[...] = self._pending[: self._held]
        elif self._held:
            self._pending[self._held :] = 0
            self._write(self._pending, self._held)
        return str(self._checksum)

    def _write(self, chunk: Array, used: int) -> None:
        if self._dataset is None:
            self._dataset = self._create(0, growing=True)
        if len(self._dataset) < self._written + used:
            self._dataset.resize(self._written + used, axis=0)
        corner = (self._written,) + (0,) * len(self._field.shape)
        self._dataset.id.write_direct_chunk(corner, chunk.reshape(-1).view(np.uint8).data)
        self._written += used
        self._held = 0

    def _create(self, rows: int, *, growing: bool = False) -> h5py.Dataset:
        shape = self._field.shape
        creation = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        if not growing:
            creation.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
        return self._file.create_dataset(
            self._name,
            shape=(rows, *shape),
            maxshape=(None if growing else rows, *shape),
            dtype=self._field.dtype,
            chunks=(chunk_rows(self._field, None if growing else rows), *shape),
            dcpl=creation,
            fill_time="never",
            track_times=False,
        )
