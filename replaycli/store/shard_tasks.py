"""A pass over a buffer as a task for each of its shards."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import pairwise
from typing import TypeAlias

from replaycli.reporting import Reporter, tracked
from replaycli.schema import Block
from replaycli.sharing.running import run_tasks
from replaycli.sharing.tasks import Result, Task
from replaycli.store.buffer import Buffer, block_rows, field_names
from replaycli.store.shards import ShardedBuffer

RangeWork: TypeAlias = Callable[[Buffer, range, Reporter], Result]
"""Works on a range of a buffer's rows. The range starts with an episode, as each shard does."""


def shard_ranges(buffer: Buffer) -> list[range]:
    """The rows of each shard, or all the rows of one file."""
    bounds = buffer.shard_bounds() if isinstance(buffer, ShardedBuffer) else [0, len(buffer)]
    return [range(start, stop) for start, stop in pairwise(bounds)]


def over_shards(
    buffer: Buffer, work: RangeWork[Result], reporter: Reporter, label: str, *, margin: int = 0
) -> Iterator[Result]:
    """What `work` makes of each shard, in order. It may also read `margin` rows on either side of its own."""
    return over_each_shard(buffer, lambda number, rows: work, reporter, label, margin=margin)


def over_each_shard(
    buffer: Buffer,
    work_for: Callable[[int, range], RangeWork[Result]],
    reporter: Reporter,
    label: str,
    *,
    margin: int = 0,
) -> Iterator[Result]:
    """As `over_shards`, with work that is made for each shard's number and rows."""
    ranges = shard_ranges(buffer)
    tasks = (
        Task(path, _bound(work_for(number, rows), buffer, rows, margin), len(rows))
        for number, (path, rows) in enumerate(zip(buffer.shards, ranges, strict=True))
    )
    return run_tasks(tasks, len(ranges), reporter, label, len(buffer))


def blocks_in(buffer: Buffer, rows: range, names: Iterable[str], reporter: Reporter, label: str) -> Iterator[Block]:
    """Some fields in a range of rows, with progress. Without names, the blocks still tell the number of rows."""
    wanted = field_names(buffer, list(names) or ["terminals"])
    size = block_rows(buffer.fields[name] for name in wanted)
    blocks = (buffer.read(start, min(start + size, rows.stop), fields=wanted) for start in rows[::size])
    return tracked(blocks, reporter, label, len(rows))


def _bound(work: RangeWork[Result], buffer: Buffer, rows: range, margin: int) -> Callable[[Reporter], Result]:
    if not isinstance(buffer, ShardedBuffer):
        return partial(work, buffer, rows)
    return partial(_on_excerpt, work, buffer.excerpt(max(rows.start - margin, 0), rows.stop + margin), rows)


def _on_excerpt(work: RangeWork[Result], excerpt: Buffer, rows: range, reporter: Reporter) -> Result:
    with excerpt:
        return work(excerpt, rows, reporter)
