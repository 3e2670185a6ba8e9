"""What the commands that edit a dataset share: where their output goes, and the one function that writes it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, TypedDict

from replaycli.errors import ExpressionError, InputError
from replaycli.expressions import Expression
from replaycli.operations.files import input_record, kept_compression, names_folder, output_path
from replaycli.operations.partition_moves import Marking, markings, report_moves
from replaycli.reporting import Reporter
from replaycli.schema import DEFAULT_PARTITION_RULE, Block, Field
from replaycli.sharing.running import has_workers
from replaycli.store.buffer import Buffer, block_rows
from replaycli.store.codecs import check_compression
from replaycli.store.file_buffer import FileBuffer
from replaycli.store.metadata import Metadata, history_step
from replaycli.store.opening import PathLike, Sources
from replaycli.store.shard_sets import check_folder_output
from replaycli.store.shard_writing import MakeBlocks, write_by_shard
from replaycli.store.verifying import Verifier
from replaycli.store.writer import Written, check_destination, write_buffer
from replaycli.transforms.plan import Counts, Plan


class Writing(TypedDict, total=False):
    """The keyword arguments that every edit takes for its output. `Destination` has their defaults."""

    compression: str | None
    """`gzip`, `lzf`, `zstd` or `none`; by default, the input's."""
    shard_size: int | str | None
    """Rows, or a size such as `500MB`. The output is then a folder of shards."""
    force: bool


@dataclass(frozen=True)
class Destination:
    """An output and how to write it. One that can't be written is refused here, before the work."""

    path: Path
    compression: str | None = None
    shard_size: int | str | None = None
    force: bool = False
    keeps_shards: bool = False
    """Whether it is a folder with a shard for each of the input's."""

    def __post_init__(self) -> None:
        if self.keeps_shards:
            check_compression(self.compression)
            check_folder_output(self.path, force=self.force)
            return
        check_destination(self.path, force=self.force, compression=self.compression, shard_size=self.shard_size)

    @classmethod
    def of(cls, source: Sources, output: PathLike | None, ending: str, writing: Writing) -> Destination:
        """The output that was named, or else STEM + `ending` beside the source."""
        return cls(output_path(source, output, ending, sharded=writing.get("shard_size") is not None), **writing)

    @classmethod
    def file_or_shards(cls, source: Sources, output: PathLike | None, ending: str, writing: Writing) -> Destination:
        """As `of`, but an output that names a folder keeps the input's shards, unless `shard_size` cuts new ones."""
        if output is not None and names_folder(output) and writing.get("shard_size") is None:
            return cls(Path(output), keeps_shards=True, **writing)
        return cls.of(source, output, ending, writing)


@dataclass(frozen=True)
class Edited(Written):
    """A file that an edit made, and the seed that makes it again if anything was random."""

    seed: int | None = None


@dataclass
class _Seen:
    """What a pass over an edit's rows has found so far."""

    verifier: Verifier = field(default_factory=Verifier)
    counts: Counts = field(default_factory=Counter)


def save(
    destination: Destination,
    parts: Sequence[tuple[Buffer, Plan]],
    metadata: Metadata,
    reporter: Reporter,
    *,
    watch: Callable[[Iterator[Block]], Iterator[Block]] = iter,
    meant: Collection[str] = (),
    verifier: Verifier | None = None,
) -> Edited:
    """Write each buffer through its plan, one after another. `watch` may look at the blocks as it passes them on.

    Inputs that fail their checksums get a warning, and so does a partition that moves, unless that was `meant`: see
    `report_moves`. Outputs that share a `verifier` check their input once.
    """
    first, rows = parts[0][1], sum(plan.rows for _, plan in parts)
    metadata = _with_fitting_rule(metadata, first.fields, reporter)
    seen = _Seen(verifier or Verifier())
    watched = [markings(buffer, plan, metadata.partition_rule) for buffer, plan in parts]
    blocks = (
        block
        for (buffer, plan), own in zip(parts, watched, strict=True)
        for block in _applied(plan, own, seen, buffer, range(len(buffer)))
    )
    compression = destination.compression or kept_compression(*(buffer for buffer, _ in parts))
    with closing(_one_ahead(watch(blocks))) as stream:
        written = write_buffer(
            destination.path,
            first.fields,
            stream,
            metadata,
            rows=rows,
            compression=compression,
            shard_size=destination.shard_size,
            force=destination.force,
            reporter=reporter,
            conclude=partial(_concluded, first, [one for own in watched for one in own], meant, reporter, seen),
        )
    return Edited(**vars(written), seed=metadata.history[-1]["seed"])


def save_edit(
    destination: Destination,
    buffer: Buffer,
    plan: Plan,
    metadata: Metadata,
    reporter: Reporter,
    *,
    meant: Collection[str] = (),
) -> Edited:
    """`save` for one buffer. Where its shards are kept, workers can write them."""
    if not destination.keeps_shards:
        if has_workers() and len(buffer.shards) > 1:
            reporter.note(
                "this process writes the output alone; with -o FOLDER/ and no --shard-size, workers share that"
            )
        return save(destination, [(buffer, plan)], metadata, reporter, meant=meant)
    metadata = _with_fitting_rule(metadata, plan.fields, reporter)
    watched = markings(buffer, plan, metadata.partition_rule)

    def making(rows: range) -> tuple[MakeBlocks[_Seen], int]:
        part = plan.within(rows.start, rows.stop)
        return partial(_shard_blocks, part, watched), part.rows

    def conclude(metadata: Metadata, shards: Iterable[_Seen]) -> Metadata:
        seen = _Seen()
        for shard in shards:
            seen.verifier.mismatches |= shard.verifier.mismatches
            seen.counts += shard.counts
        return _concluded(plan, watched, meant, reporter, seen, metadata)

    written = write_by_shard(
        destination.path,
        buffer,
        making,
        plan.fields,
        metadata,
        compression=destination.compression or kept_compression(buffer),
        force=destination.force,
        reporter=reporter,
        conclude=conclude,
    )
    return Edited(**vars(written), seed=metadata.history[-1]["seed"])


def recorded(buffer: Buffer, command: str, options: Mapping[str, Any], *, seed: int | None = None) -> Metadata:
    """The buffer's metadata, with this command added to its history."""
    return buffer.metadata.after(history_step(command, options, [input_record(buffer)], seed=seed))


def require_rows(buffer: Buffer) -> None:
    if not len(buffer):
        raise InputError(f"{buffer.path} has no rows, so the result would be empty")


def release(buffer: Buffer) -> None:
    """Close a plain file until it is next read, since a merge may have more inputs than a process can keep open."""
    if isinstance(buffer, FileBuffer):
        buffer.close()


def _applied(plan: Plan, watched: list[Marking], seen: _Seen, buffer: Buffer, rows: range) -> Iterator[Block]:
    size, names = min(block_rows(buffer.fields.values()), block_rows(plan.fields.values())), list(buffer.fields)
    for start, block in seen.verifier.read(buffer, rows, size, names, list(filter(plan.reads, names)), plan.needs):
        made = plan.apply_counting(block, start, seen.counts)
        for marking in watched:
            marking.count(block, made, seen.counts)
        yield made
    release(buffer)


def _shard_blocks(plan: Plan, watched: list[Marking], buffer: Buffer, rows: range) -> tuple[Iterator[Block], _Seen]:
    seen = _Seen()
    return _applied(plan, watched, seen, buffer, rows), seen


def _concluded(
    plan: Plan, watched: list[Marking], meant: Collection[str], reporter: Reporter, seen: _Seen, metadata: Metadata
) -> Metadata:
    metadata = seen.verifier.conclude(metadata, reporter)
    plan.report(seen.counts, reporter)
    report_moves(watched, seen.counts, meant, reporter)
    return metadata


def _one_ahead(blocks: Iterator[Block]) -> Generator[Block, None, None]:
    """Make the next block on a thread while this one is written. numpy and the disk both release Python's lock."""
    with ThreadPoolExecutor(1) as thread:
        coming = thread.submit(next, blocks, None)
        while (block := coming.result()) is not None:
            coming = thread.submit(next, blocks, None)
            yield block


def _with_fitting_rule(metadata: Metadata, fields: Mapping[str, Field], reporter: Reporter) -> Metadata:
    rule = metadata.partition_rule
    if rule is None or rule == DEFAULT_PARTITION_RULE:
        return metadata
    try:
        Expression.condition(rule, fields)
    except ExpressionError:
        reporter.warn(
            f"the partition rule `{rule}` does not fit the output's fields, and is left out; "
            "replaycli set --partition stores another"
        )
        return replace(metadata, partition_rule=None)
    return metadata
