"""Writes format 1 from a stream of blocks, as one file or as a folder of shards."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path

import h5py
import numpy as np
from h5py._objects import phil as hdf5_lock

from replaycli.errors import FormatError
from replaycli.public import public
from replaycli.reporting import Reporter, Result, with_progress
from replaycli.schema import DEFAULT_PARTITION_RULE, Array, Block, Field, format_errors, in_standard_order
from replaycli.store.atomic import atomic_output, check_output
from replaycli.store.checksums import FieldChecksum, buffer_checksum, joined_checksums
from replaycli.store.codecs import NONE, check_compression, creation_options
from replaycli.store.descriptions import descriptions_checksum
from replaycli.store.hdf5 import create_hdf5
from replaycli.store.metadata import Metadata, amend_last_step, write_metadata
from replaycli.store.sharding.labels import label_shards, shard_name
from replaycli.store.sharding.sets import atomic_shard_folder, check_shard_folder, cut_into_shards, parse_shard_size

CHUNK_BYTES = 1 << 20
MOST_CHUNK_ROWS = 1 << 13
# Reading one row decodes its whole chunk. This makes a chunk of each 84x84 frame.
COMPRESSED_CHUNK_BYTES = 1 << 13
LEAST_COMPRESSED_SHARE = 0.01
# An upper bound on what a chunk adds to HDF5's index, per axis of its dataset.
INDEX_BYTES_PER_AXIS = 48
MOST_COMPRESSED_INDEX_BLOCK = 1 << 18


@public
@dataclass(frozen=True)
class Written(Result):
    """A file, or a folder of shards, that an operation made."""

    path: Path
    rows: int
    fields: Mapping[str, Field]
    checksum: str
    _: KW_ONLY
    shards: int | None = None
    """How many the folder has; None for a file."""


@dataclass(frozen=True)
class FinishedFile:
    """What `write_file` has written."""

    checksum: str
    rows: int
    checksums: Mapping[str, str]
    """By field."""


def write_buffer(
    path: Path,
    fields: Mapping[str, Field],
    blocks: Iterable[Block],
    metadata: Metadata,
    *,
    rows: int | None = None,
    compression: str | None = None,
    shard_size: int | str | None = None,
    force: bool = False,
    reporter: Reporter | None = None,
    final_metadata: Callable[[Metadata], Metadata] = lambda metadata: metadata,
) -> Written:
    """Write the blocks to `path`, whole or not at all. Give `rows` where it is known: see `write_file`.

    With `shard_size`, a number of rows or a size such as `500MB`, `path` is a folder. That and the compression are
    added to the options of the history's last step. `final_metadata` is called after the last block and before
    the output appears, and gives the metadata with whatever the blocks have shown.
    """
    check_destination(path, force=force, compression=compression, shard_size=shard_size)
    metadata = with_storage_options(metadata, compression, shard_size)
    compression = compression or NONE
    blocks = with_progress(blocks, reporter or Reporter(), "writing", rows)
    if shard_size is None:
        with atomic_output(path, force=force) as draft:
            file = write_file(draft, fields, blocks, rows, compression, lambda: final_metadata(metadata))
        return Written(path, file.rows, in_standard_order(fields), file.checksum)
    with atomic_shard_folder(path, force=force) as folder:
        shards = [
            write_file(folder / shard_name(number), fields, pieces, count, compression, lambda: metadata)
            for number, (pieces, count) in enumerate(cut_into_shards(blocks, shard_size, fields))
        ]
        written = finish_shards(folder, shards, fields, metadata, final_metadata(metadata))
        _check_count(rows, written.rows)
    return replace(written, path=path)


def check_destination(
    path: Path, *, force: bool, compression: str | None = None, shard_size: int | str | None = None
) -> None:
    """Refuse what `write_buffer` would, so that callers can fail before they do the work."""
    check_compression(compression)
    if shard_size is None:
        check_output(path, force=force)
    else:
        parse_shard_size(shard_size)
        check_shard_folder(path, force=force)


def with_storage_options(metadata: Metadata, compression: str | None, shard_size: int | str | None) -> Metadata:
    """The metadata, with how the rows are stored among the options of its last step."""
    storage: dict[str, int | str] = {} if compression is None else {"compression": compression}
    if shard_size is not None:
        number, of_bytes = parse_shard_size(shard_size)
        storage["shard_size"] = shard_size if of_bytes else number
    if not storage or not metadata.history:
        return metadata
    return amend_last_step(metadata, options={**metadata.history[-1].get("options", {}), **storage})


def finish_shards(
    folder: Path, shards: Sequence[FinishedFile], fields: Mapping[str, Field], written: Metadata, final: Metadata
) -> Written:
    """Label the shards in a folder as one set, and give the checksum that one file of their rows would have.

    They hold the metadata `written`, which is replaced unless it is the `final` one.
    """
    paths = [folder / shard_name(number) for number in range(len(shards))]
    for path, shard in zip(paths, shards, strict=True) if final is not written else ():
        with h5py.File(path, "r+", locking=False) as file:
            del file["metadata"]
            write_metadata(file, _as_stored(final, fields, shard), fields)
    label_shards(paths, [*(shard.checksum for shard in shards), descriptions_checksum(fields)])
    rows = sum(shard.rows for shard in shards)
    checksum = buffer_checksum(fields, rows, joined_checksums(fields, ((one.rows, one.checksums) for one in shards)))
    return Written(folder, rows, in_standard_order(fields), checksum, shards=len(shards))


def write_file(
    path: Path,
    fields: Mapping[str, Field],
    blocks: Iterable[Block],
    rows: int | None,
    compression: str,
    metadata: Callable[[], Metadata],
) -> FinishedFile:
    """Fill a temporary file with format 1. `metadata` is called after the last block.

    When `rows` is given, each field's chunks are laid end to end, which lets a reader treat the field as one array
    and gather from it nearly twice as fast.
    """
    if found := format_errors(fields):
        raise FormatError(f"these fields can't be stored: {'; '.join(found)}")
    fields, compressions, count = in_standard_order(fields), _field_compressions(fields, compression), 0
    index_bytes = sum(_index_bytes(field, rows, compressions[name]) for name, field in fields.items())
    file = create_hdf5(path, alignment=8, meta_block_size=index_bytes)
    try:
        writers = {name: FieldWriter(file, name, field, rows, compressions[name]) for name, field in fields.items()}
        for block in blocks:
            count += _checked_length(block, fields, count)
            if rows is not None and count > rows:
                raise FormatError(f"{rows:,} rows were expected, but more came")
            for name, writer in writers.items():
                writer.append(block[name])
        final = metadata()
        _check_count(rows, count)
        checksums = {name: writer.finish() for name, writer in writers.items()}
        finished = FinishedFile(buffer_checksum(fields, count, checksums), count, checksums)
        write_metadata(file, _as_stored(final, fields, finished), fields)
        file.close()
    finally:
        # An unfinished file is about to be deleted, and a second failure would hide the first.
        with suppress(OSError, RuntimeError):
            file.close()
    return finished


class FieldWriter:
    """Writes one field in runs of whole chunks, sized for random access. It holds at most a megabyte or one row."""

    def __init__(self, file: h5py.File, name: str, field: Field, rows: int | None, compression: str) -> None:
        self._file, self._name, self._field, self._compression = file, name, field, compression
        self._checksum = FieldChecksum()
        self._pending = field.empty(_chunk_rows(field, rows if compression == NONE else None))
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
            chunks=(_chunk_rows(self._field, None if growing else rows, self._compression), *shape),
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


def _field_compressions(fields: Mapping[str, Field], compression: str) -> dict[str, str]:
    """Each field's compression. Beside images, compressing rewards would save nothing, and double a batch's time."""
    least = max(field.row_bytes for field in fields.values()) * LEAST_COMPRESSED_SHARE
    return {name: compression if field.row_bytes >= least else NONE for name, field in fields.items()}


def _index_bytes(field: Field, rows: int | None, compression: str) -> int:
    """Room for an uncompressed field's whole index keeps its nodes from landing between the chunks.

    A compressed field's index can be large, and only needs to lie in pieces that are quick to read.
    """
    whole = -(-(rows or 0) // _chunk_rows(field, rows, compression)) * (len(field.shape) + 2) * INDEX_BYTES_PER_AXIS
    return whole + 4096 if compression == NONE else min(whole // 16, MOST_COMPRESSED_INDEX_BLOCK) + 512


def _as_stored(metadata: Metadata, fields: Mapping[str, Field], file: FinishedFile) -> Metadata:
    """The metadata as this file stores it. The last step of the history records the checksum of its rows."""
    rule = metadata.partition_rule or DEFAULT_PARTITION_RULE
    kept = None if rule == DEFAULT_PARTITION_RULE and "costs" not in fields else rule
    return amend_last_step(replace(metadata, checksums=file.checksums, partition_rule=kept), checksum=file.checksum)


def _checked_length(block: Block, fields: Mapping[str, Field], first_row: int) -> int:
    """The rows in a block, which must have exactly these fields, dtypes and shapes: nothing is cast."""
    found = {name: Field.of(rows) for name, rows in block.items()}
    if found != fields:
        name = next(name for name in (*fields, *found) if found.get(name) != fields.get(name))
        raise FormatError(f"{name} is {found.get(name)} from row {first_row}, but was {fields.get(name)}")
    lengths = {len(rows) for rows in block.values()}
    if len(lengths) > 1:
        raise FormatError(f"the fields have unlike numbers of rows from row {first_row}: {sorted(lengths)}")
    return lengths.pop()


def _check_count(expected: int | None, rows: int) -> None:
    if expected not in (None, rows):
        raise FormatError(f"{expected:,} rows were expected, but {rows:,} came")
