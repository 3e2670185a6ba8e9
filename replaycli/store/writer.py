"""Writes a finished buffer from a stream of blocks, as one file or as a folder of shards."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, replace
from itertools import chain, islice
from pathlib import Path

import h5py

from replaycli.errors import FormatError
from replaycli.public import public
from replaycli.reporting import Reporter, Result, with_progress
from replaycli.schema import DEFAULT_PARTITION_RULE, Block, Field, format_errors, in_standard_order
from replaycli.store.atomic import atomic_output, check_output
from replaycli.store.checksums import buffer_checksum, joined_checksums
from replaycli.store.descriptions import descriptions_checksum
from replaycli.store.field_writer import FieldWriter, field_compressions, index_bytes
from replaycli.store.frames.matching import FrameIndex
from replaycli.store.frames.pools import Pool, by_field, numbers_path
from replaycli.store.frames.writer import PoolWriter
from replaycli.store.hdf5 import create_hdf5
from replaycli.store.metadata import Metadata, amend_last_step, write_metadata
from replaycli.store.sharding.index import add_footers
from replaycli.store.sharding.labels import label_shards, shard_name
from replaycli.store.sharding.sets import atomic_shard_folder, check_shard_folder, cut_into_shards, parse_shard_size
from replaycli.store.storage import PLAIN, Storage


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
    pools: tuple[Pool, ...]


def write_buffer(
    path: Path,
    fields: Mapping[str, Field],
    blocks: Iterable[Block],
    metadata: Metadata,
    *,
    rows: int | None = None,
    storage: Storage = PLAIN,
    shard_size: int | str | None = None,
    force: bool = False,
    reporter: Reporter | None = None,
    final_metadata: Callable[[Metadata], Metadata] = lambda metadata: metadata,
) -> Written:
    """Write the blocks to `path`, whole or not at all. Give `rows` where it is known: see `write_file`.

    With `shard_size`, a number of rows or a size such as `500MB`, `path` is a folder. That and the `storage` are
    added to the options of the history's last step. `final_metadata` is called after the last block and before
    the output appears, and gives the metadata with whatever the blocks have shown.
    """
    check_destination(path, force=force, shard_size=shard_size)
    storage.report(fields, reporter := reporter or Reporter())
    metadata = with_storage_options(metadata, storage, shard_size)
    blocks = with_progress(blocks, reporter, "writing", rows)
    if shard_size is None:
        with atomic_output(path, force=force) as draft:
            file = write_file(draft, fields, blocks, rows, storage, lambda: final_metadata(metadata))
        return Written(path, file.rows, in_standard_order(fields), file.checksum)
    with atomic_shard_folder(path, force=force) as folder:
        shards = [
            write_file(folder / shard_name(number), fields, pieces, count, storage, lambda: metadata)
            for number, (pieces, count) in enumerate(cut_into_shards(blocks, shard_size, fields))
        ]
        written = finish_shards(folder, shards, fields, metadata, final_metadata(metadata))
        _check_count(rows, written.rows)
    return replace(written, path=path)


def check_destination(path: Path, *, force: bool, shard_size: int | str | None = None) -> None:
    """Refuse what `write_buffer` would, so that callers can fail before they do the work."""
    if shard_size is None:
        check_output(path, force=force)
    else:
        parse_shard_size(shard_size)
        check_shard_folder(path, force=force)


def with_storage_options(metadata: Metadata, storage: Storage, shard_size: int | str | None) -> Metadata:
    """The metadata, with how the rows are stored among the options of its last step."""
    options: dict[str, int | str] = {**storage.options}
    if shard_size is not None:
        number, of_bytes = parse_shard_size(shard_size)
        options["shard_size"] = shard_size if of_bytes else number
    if not options or not metadata.history:
        return metadata
    return amend_last_step(metadata, options={**metadata.history[-1].get("options", {}), **options})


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
            write_metadata(file, _as_stored(final, fields, shard), fields, shard.pools)
    label_shards(paths, [*(shard.checksum for shard in shards), descriptions_checksum(fields)])
    add_footers(paths)
    rows = [shard.rows for shard in shards]
    checksum = buffer_checksum(fields, sum(rows), joined_checksums(fields, rows, [one.checksums for one in shards]))
    return Written(folder, sum(rows), in_standard_order(fields), checksum, shards=len(shards))


def write_file(
    path: Path,
    fields: Mapping[str, Field],
    blocks: Iterable[Block],
    rows: int | None,
    storage: Storage,
    metadata: Callable[[], Metadata],
) -> FinishedFile:
    """Fill a temporary file. `metadata` is called after the last block, and then `fields` gives its labels.

    When `rows` is given, each field's chunks are laid end to end, which lets a reader treat the field as one array
    and gather from it nearly twice as fast.
    """
    if found := format_errors(fields):
        raise FormatError(f"these fields can't be stored: {'; '.join(found)}")
    described, fields, blocks = fields, in_standard_order(fields), _checked_blocks(blocks, fields, rows)
    first = list(islice(blocks, 1))
    pools = storage.pools(fields, *first)
    plain = {name: field for name, field in fields.items() if name not in by_field(pools)}
    by_row = plain | {numbers_path(name): pool.numbers for name, pool in by_field(pools).items()}
    compressions = field_compressions(by_row | {pool.frames_path: pool.frame for pool in pools}, storage.filter)
    room = sum(index_bytes(field, rows, compressions[name]) for name, field in by_row.items())
    file, count = create_hdf5(path, alignment=8, meta_block_size=room), 0

    def writer_of(name: str, field: Field) -> FieldWriter:
        count, about = (rows, None) if name in by_row else (None, rows)
        return FieldWriter(file, name, field, count, compressions[name], about=about)

    try:
        writers = {name: writer_of(name, field) for name, field in plain.items()}
        index = FrameIndex(rows and rows * sum(len(pool.names) * pool.count for pool in pools) if pools else 0)
        pool_writers = [PoolWriter(file, pool, index, writer_of, lossy=storage.lossy) for pool in pools]
        for block in chain(first, blocks):
            count += len(block["terminals"])
            for name, writer in writers.items():
                writer.append(block[name])
            for pool_writer in pool_writers:
                pool_writer.append(block)
        final = metadata()
        _check_count(rows, count)
        sums = {name: writer.finish() for name, writer in writers.items()}
        sums |= {name: checksum for writer in pool_writers for name, checksum in writer.finish().items()}
        checksums = {name: sums[name] for name in fields}
        finished = FinishedFile(buffer_checksum(fields, count, checksums), count, checksums, pools)
        write_metadata(file, _as_stored(final, fields, finished), in_standard_order(described), pools)
        file.close()
    finally:
        # An unfinished file is about to be deleted, and a second failure would hide the first.
        with suppress(OSError, RuntimeError):
            file.close()
    return finished


def _as_stored(metadata: Metadata, fields: Mapping[str, Field], file: FinishedFile) -> Metadata:
    """The metadata as this file stores it. The last step of the history records the checksum of its rows."""
    rule = metadata.partition_rule or DEFAULT_PARTITION_RULE
    kept = None if rule == DEFAULT_PARTITION_RULE and "costs" not in fields else rule
    return amend_last_step(replace(metadata, checksums=file.checksums, partition_rule=kept), checksum=file.checksum)


def _checked_blocks(blocks: Iterable[Block], fields: Mapping[str, Field], most: int | None) -> Iterator[Block]:
    """Those that have rows. Each must have exactly these fields, dtypes and shapes: nothing is cast."""
    count = 0
    for block in blocks:
        found = {name: Field.of(rows) for name, rows in block.items()}
        if found != fields:
            name = next(name for name in (*fields, *found) if found.get(name) != fields.get(name))
            raise FormatError(f"{name} is {found.get(name)} from row {count}, but was {fields.get(name)}")
        if len(lengths := {len(rows) for rows in block.values()}) > 1:
            raise FormatError(f"the fields have unlike numbers of rows from row {count}: {sorted(lengths)}")
        count += (rows := lengths.pop())
        if most is not None and count > most:
            raise FormatError(f"{most:,} rows were expected, but more came")
        if rows:
            yield block


def _check_count(expected: int | None, rows: int) -> None:
    if expected not in (None, rows):
        raise FormatError(f"{expected:,} rows were expected, but {rows:,} came")
