"""Writes a folder with a shard for each shard of a buffer. Each is a task of its own, and they appear together."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Generic, TypeAlias, TypeVar

from replaycli.errors import OutputError
from replaycli.reporting import Reporter, tracked
from replaycli.schema import Block, Field
from replaycli.store.atomic import cause_of, rename_if_free, sync
from replaycli.store.buffer import Buffer
from replaycli.store.codecs import NONE
from replaycli.store.metadata import Metadata
from replaycli.store.scratch import scratch
from replaycli.store.shard_sets import atomic_folder, shard_name
from replaycli.store.shard_tasks import over_each_shard
from replaycli.store.writer import FinishedShard, Writer, Written, recording, seal_shards

Seen = TypeVar("Seen")
MakeBlocks: TypeAlias = Callable[[Buffer, range], tuple[Iterable[Block], Seen]]
"""Gives the output's blocks for a range of rows, and a record that fills up as they are made."""


def write_by_shard(
    path: Path,
    buffer: Buffer,
    making: Callable[[range], tuple[MakeBlocks[Seen], int]],
    fields: Mapping[str, Field],
    metadata: Metadata,
    *,
    compression: str | None,
    force: bool,
    reporter: Reporter,
    conclude: Callable[[Metadata, Iterable[Seen]], Metadata],
) -> Written:
    """`making` gives, for a shard's rows, what makes its output's blocks and how many rows those have.

    A shard with no rows is written too, so that each output has its input's number. `conclude` is as for
    `write_buffer`, and also gets each shard's record.
    """
    metadata = recording(metadata, compression, None)
    with atomic_folder(path, force=force) as folder:

        def work_for(number: int, rows: range) -> _ShardWork[Seen]:
            return _ShardWork(folder / shard_name(number), *making(rows), fields, metadata, compression or NONE)

        try:
            shards, seen = zip(*over_each_shard(buffer, work_for, reporter, "writing"), strict=True)
        except OutputError as error:
            raise OutputError(str(error).replace(str(folder), str(path))) from error
        return replace(seal_shards(folder, shards, fields, metadata, conclude(metadata, seen)), path=path)


@dataclass(frozen=True)
class _ShardWork(Generic[Seen]):
    path: Path
    make_blocks: MakeBlocks[Seen]
    rows: int
    fields: Mapping[str, Field]
    metadata: Metadata
    compression: str

    def __call__(self, buffer: Buffer, rows: range, reporter: Reporter) -> tuple[FinishedShard, Seen]:
        blocks, seen = self.make_blocks(buffer, rows)
        # Each attempt writes a file of its own, beside the folder. So a dead worker leaves no half of one in it, and
        # one that was only taken for dead can't write over a shard that has been labelled since.
        try:
            with scratch(self.path.parent.parent, folder=True) as own:
                draft = own / self.path.name
                with Writer(draft, self.fields, rows=self.rows, compression=self.compression) as writer:
                    for block in tracked(blocks, reporter, "writing", self.rows):
                        writer.append(block)
                    checksum = writer.finish(self.metadata)
                # On a network file system, the process that labels the shard must find all of it.
                sync(draft)
                rename_if_free(draft, self.path)
        # h5py reports some failed writes as RuntimeError.
        except (OSError, RuntimeError) as error:
            raise OutputError(f"can't write {self.path}: {cause_of(error)}") from error
        return FinishedShard(checksum, writer.rows, writer.checksums), seen
