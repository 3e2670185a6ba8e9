"""Passes over a buffer that run as a task for each of its shards, to compute something or to write new shards."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise, repeat
from pathlib import Path
from typing import Generic, TypeAlias, TypeVar

from replaycli.expressions import Expression
from replaycli.parallel.tasks import Task, TaskResult
from replaycli.parallel.workers import run_tasks
from replaycli.reporting import Reporter, with_progress
from replaycli.schema import Block, Field
from replaycli.store.atomic import rename_if_free, sync, writing
from replaycli.store.buffer import Buffer, block_rows
from replaycli.store.derived import Derived
from replaycli.store.metadata import Metadata
from replaycli.store.sharding.buffer import ShardedBuffer
from replaycli.store.sharding.labels import shard_name
from replaycli.store.sharding.sets import atomic_shard_folder
from replaycli.store.storage import Storage
from replaycli.store.temporary import scratch
from replaycli.store.writer import FinishedFile, Written, finish_shards, with_storage_options, write_file

RangeWork: TypeAlias = Callable[[Buffer, range, Reporter], TaskResult]
"""Works on a range of a buffer's rows. The range starts with an episode, as each shard does."""
Record = TypeVar("Record")
MakeBlocks: TypeAlias = Callable[[Buffer, range], tuple[Iterable[Block], Record]]
"""Gives the output's blocks for a range of rows, and a record that fills up as they are made."""


def over_shards(
    buffer: Buffer, work: RangeWork[TaskResult], reporter: Reporter, label: str, *, margin: int = 0
) -> Iterator[TaskResult]:
    """The result of `work` for each shard, in order. It may also read `margin` rows on either side of its own."""
    return _run_by_shard(buffer, repeat(work), reporter, label, margin)


def write_by_shard(
    path: Path,
    buffer: Buffer,
    plan_shard: Callable[[range], tuple[MakeBlocks[Record], int]],
    fields: Mapping[str, Field],
    metadata: Metadata,
    *,
    storage: Storage,
    force: bool,
    reporter: Reporter,
    final_metadata: Callable[[Metadata, Iterable[Record]], Metadata],
) -> Written:
    """Write a folder with a shard for each shard of `buffer`. Each is a task, and they appear together.

    `plan_shard` gives, for a shard's rows, what makes its output's blocks and how many rows those have. A shard with no
    rows is written too, so that each output has its input's number. `final_metadata` is as for `write_buffer`, and
    also gets each shard's record.
    """
    storage.report(fields, reporter)
    metadata = with_storage_options(metadata, storage, None)
    with atomic_shard_folder(path, force=force) as folder:
        works = (
            _ShardWork(folder / shard_name(number), *plan_shard(rows), fields, metadata, storage)
            for number, rows in enumerate(shard_ranges(buffer))
        )
        shards, records = zip(*_run_by_shard(buffer, works, reporter, "writing"), strict=True)
        return replace(finish_shards(folder, shards, fields, metadata, final_metadata(metadata, records)), path=path)


def shard_ranges(buffer: Buffer) -> list[range]:
    """The rows of each shard, or all the rows of one file."""
    bounds = buffer.shard_bounds() if isinstance(buffer, ShardedBuffer) else [0, len(buffer)]
    return [range(start, stop) for start, stop in pairwise(bounds)]


def blocks_in(
    buffer: Buffer, rows: range, names: Iterable[str], reporter: Reporter, label: str, calls: Sequence[Expression] = ()
) -> Iterator[Block]:
    """Some fields in a range of rows, with progress. Without names, the blocks still tell the number of rows.

    The names may be any inputs of `calls`, which are `measured` expressions.
    """
    types = {**buffer.fields, **{name: field for one in calls for name, field in one.types.items()}}
    wanted = list(dict.fromkeys(names)) or ["terminals"]
    size, source = block_rows(types[name] for name in wanted), Derived.of(buffer, calls, rows)
    blocks = (source.read(start, min(start + size, rows.stop), wanted) for start in rows[::size])
    return with_progress(blocks, reporter, label, len(rows))


def _run_by_shard(
    buffer: Buffer, works: Iterable[RangeWork[TaskResult]], reporter: Reporter, label: str, margin: int = 0
) -> Iterator[TaskResult]:
    """As `over_shards`, with other work for each shard."""
    shards = zip(buffer.shards, shard_ranges(buffer), works, strict=False)
    tasks = (Task(path, _bind(work, buffer, rows, margin), len(rows)) for path, rows, work in shards)
    return run_tasks(tasks, len(buffer.shards), reporter, label, len(buffer))


def _bind(work: RangeWork[TaskResult], buffer: Buffer, rows: range, margin: int) -> Callable[[Reporter], TaskResult]:
    """The work as a task runs it. It gets only an excerpt of a sharded buffer, so that it pickles small."""
    if not isinstance(buffer, ShardedBuffer):
        return partial(work, buffer, rows)
    return partial(_on_excerpt, work, buffer.excerpt(max(rows.start - margin, 0), rows.stop + margin), rows)


def _on_excerpt(work: RangeWork[TaskResult], excerpt: Buffer, rows: range, reporter: Reporter) -> TaskResult:
    with excerpt:
        return work(excerpt, rows, reporter)


@dataclass(frozen=True)
class _ShardWork(Generic[Record]):
    """The task that writes one shard. It may run twice."""

    path: Path
    make_blocks: MakeBlocks[Record]
    rows: int
    fields: Mapping[str, Field]
    metadata: Metadata
    storage: Storage

    def __call__(self, buffer: Buffer, rows: range, reporter: Reporter) -> tuple[FinishedFile, Record]:
        blocks, record = self.make_blocks(buffer, rows)
        # Each attempt writes a file of its own, beside the folder. So a dead worker leaves no half of one in it, and
        # one that was only taken for dead can't write over a shard that has been labelled since.
        with writing(self.path), scratch(self.path.parent.parent, folder=True) as own:
            draft = own / self.path.name
            blocks = with_progress(blocks, reporter, "writing", self.rows)
            finished = write_file(draft, self.fields, blocks, self.rows, self.storage, lambda: self.metadata)
            # On a network file system, the process that labels the shard must find all of it.
            sync(draft)
            rename_if_free(draft, self.path)
        return finished, record
