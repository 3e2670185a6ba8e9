"""An edit's input and output, and the pass that writes the output by applying the plan to each block."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from replaycli.edits.partition_changes import WatchedRule, condition_or_none, report_changes, watched_rules
from replaycli.edits.plan import Counts, Plan
from replaycli.errors import InputError
from replaycli.inputs.opening import open_input
from replaycli.inputs.outputs import input_record, names_folder, output_path
from replaycli.parallel.prefetch import prefetched
from replaycli.parallel.workers import has_workers, workers
from replaycli.public import public
from replaycli.reporting import Reporter
from replaycli.schema import DEFAULT_PARTITION_RULE, Block, Field
from replaycli.store.buffer import Buffer, block_rows
from replaycli.store.file_buffer import FileBuffer
from replaycli.store.metadata import Metadata, history_step
from replaycli.store.paths import PathLike, Sources
from replaycli.store.sharding.sets import check_shard_folder
from replaycli.store.sharding.tasks import MakeBlocks, write_by_shard
from replaycli.store.storage import PLAIN, Storage
from replaycli.store.verifier import Verifier
from replaycli.store.writer import Written, check_destination, write_buffer


@public
@dataclass(frozen=True)
class Edited(Written):
    """A file that an edit made, and the seed that makes it again if anything was random."""

    seed: int | None = None


@dataclass(frozen=True)
class Destination:
    """An output and how to write it. One that can't be written is refused here, before the work."""

    path: Path
    storage: Storage = PLAIN
    shard_size: int | str | None = None
    force: bool = False
    keeps_shards: bool = False
    """Whether it is a folder with a shard for each of the input's."""

    def __post_init__(self) -> None:
        if self.keeps_shards:
            check_shard_folder(self.path, force=self.force)
        else:
            check_destination(self.path, force=self.force, shard_size=self.shard_size)

    @classmethod
    def of(
        cls,
        source: Sources,
        output: PathLike | None,
        ending: str,
        storage: Storage,
        shard_size: int | str | None,
        force: bool,
        *,
        by_shard: bool = False,
    ) -> Destination:
        """The output that was named, or else STEM + `ending` next to the source.

        For an edit that can work `by_shard`, a folder keeps the input's shards, unless `shard_size` cuts new ones.
        """
        path = output_path(source, output, ending, sharded=shard_size is not None)
        keeps_shards = by_shard and output is not None and names_folder(output) and shard_size is None
        return cls(path, storage, shard_size, force, keeps_shards)


def save_edit(destination: Destination, buffer: Buffer, plan: Plan, metadata: Metadata, reporter: Reporter) -> Edited:
    """`save_parts` for one buffer. Where its shards are kept, workers can write them."""
    if not destination.keeps_shards:
        if has_workers() and len(buffer.shards) > 1:
            reporter.note(
                "this process writes the output alone; with -o FOLDER/ and no --shard-size, workers share that"
            )
        return save_parts(destination, [(buffer, plan)], metadata, reporter)
    metadata = _without_invalid_rule(metadata, plan.fields, reporter)
    watched = watched_rules(buffer, plan, metadata.partition_rule)

    def shard_work(rows: range) -> tuple[MakeBlocks[_PassRecord], int]:
        part = plan.within(rows.start, rows.stop)
        return partial(_shard_blocks, part, watched), part.rows

    def final_metadata(metadata: Metadata, shards: Iterable[_PassRecord]) -> Metadata:
        record = _PassRecord()
        for shard in shards:
            record.verifier.mismatches |= shard.verifier.mismatches
            record.counts += shard.counts
        return record.report(plan, watched, reporter, metadata)

    written = write_by_shard(
        destination.path,
        buffer,
        shard_work,
        plan.fields,
        metadata,
        storage=destination.storage.or_else(Storage.of(buffer)),
        force=destination.force,
        reporter=reporter,
        final_metadata=final_metadata,
    )
    return Edited(**vars(written), seed=metadata.history[-1]["seed"])


def save_parts(
    destination: Destination,
    parts: Sequence[tuple[Buffer, Plan]],
    metadata: Metadata,
    reporter: Reporter,
    *,
    watch: Callable[[Iterator[Block]], Iterator[Block]] = iter,
    verifier: Verifier | None = None,
) -> Edited:
    """Write each buffer through its plan, one after another. `watch` may look at the blocks as it passes them on.

    Inputs that fail their checksums get a warning. So does a change of the partition or the violations, unless the plan
    has it as `intended`. Outputs that share a `verifier` check their input once.
    """
    first = parts[0][1]
    metadata = _without_invalid_rule(metadata, first.fields, reporter)
    record = _PassRecord(verifier or Verifier())
    watched = [watched_rules(buffer, plan, metadata.partition_rule) for buffer, plan in parts]
    blocks = (
        block
        for (buffer, plan), own in zip(parts, watched, strict=True)
        for block in _output_blocks(plan, own, record, buffer, range(len(buffer)))
    )
    final = partial(record.report, first, [one for own in watched for one in own], reporter)
    with closing(prefetched(watch(blocks))) as stream:
        return _write(destination, parts, stream, metadata, final, reporter)


def save_pass(
    destination: Destination,
    buffer: Buffer,
    plan: Plan,
    blocks: Iterable[tuple[int, Block]],
    verifier: Verifier,
    metadata: Metadata,
    reporter: Reporter,
) -> Edited:
    """`save_parts` on this thread, for blocks that the caller reads through a `verifier`, each with its first row."""
    metadata, record = _without_invalid_rule(metadata, plan.fields, reporter), _PassRecord(verifier)
    watched = watched_rules(buffer, plan, metadata.partition_rule)
    final = partial(record.report, plan, watched, reporter)
    return _write(destination, [(buffer, plan)], _applied(plan, watched, record, blocks), metadata, final, reporter)


def _write(
    destination: Destination,
    parts: Sequence[tuple[Buffer, Plan]],
    blocks: Iterable[Block],
    metadata: Metadata,
    final_metadata: Callable[[Metadata], Metadata],
    reporter: Reporter,
) -> Edited:
    written = write_buffer(
        destination.path,
        parts[0][1].fields,
        blocks,
        metadata,
        rows=sum(plan.rows for _, plan in parts),
        storage=destination.storage.or_else(Storage.of(*(buffer for buffer, _ in parts))),
        shard_size=destination.shard_size,
        force=destination.force,
        reporter=reporter,
        final_metadata=final_metadata,
    )
    return Edited(**vars(written), seed=metadata.history[-1]["seed"])


def metadata_with_step(
    buffer: Buffer, command: str, options: Mapping[str, Any], *, seed: int | None = None
) -> Metadata:
    """The buffer's metadata, with this command added to its history."""
    return buffer.metadata.after(history_step(command, options, [input_record(buffer)], seed=seed))


@contextmanager
def open_rows(
    source: Sources, reporter: Reporter, jobs: int | None = None, scheduler: str | None = None, rule: str | None = None
) -> Iterator[Buffer]:
    """`open_input` for a source that must have rows, with any `workers` at hand."""
    with workers(jobs, scheduler, reporter), open_input(source, reporter, rule=rule) as buffer:
        require_rows(buffer)
        yield buffer


def require_rows(buffer: Buffer) -> None:
    """Refuse an empty input."""
    if not len(buffer):
        raise InputError(f"{buffer.path} has no rows, so the result would be empty")


def release(buffer: Buffer) -> None:
    """Close a plain file until it is next read, since a merge may have more inputs than a process can keep open."""
    if isinstance(buffer, FileBuffer):
        buffer.close()


@dataclass
class _PassRecord:
    """The checksums and counts that the writing pass has gathered so far."""

    verifier: Verifier = field(default_factory=Verifier)
    counts: Counts = field(default_factory=Counter)

    def report(self, plan: Plan, watched: list[WatchedRule], reporter: Reporter, metadata: Metadata) -> Metadata:
        """Report what the pass found, and give the metadata with any checksum mismatches on record."""
        metadata = self.verifier.final_metadata(metadata, reporter)
        plan.report(self.counts, reporter)
        report_changes(watched, self.counts, plan.intended, reporter)
        return plan.amended(metadata, reporter)


def _output_blocks(
    plan: Plan, watched: list[WatchedRule], record: _PassRecord, buffer: Buffer, rows: range
) -> Iterator[Block]:
    size, names = min(block_rows(buffer.fields.values()), block_rows(plan.fields.values())), list(buffer.fields)
    blocks = record.verifier.read(buffer, rows, size, names, list(filter(plan.reads, names)), plan.needs)
    yield from _applied(plan.reading(buffer, rows), watched, record, blocks)
    release(buffer)


def _applied(
    plan: Plan, watched: list[WatchedRule], record: _PassRecord, blocks: Iterable[tuple[int, Block]]
) -> Iterator[Block]:
    for start, block in blocks:
        output = plan.apply(block, start, record.counts)
        for rule in watched:
            rule.count(block, output, record.counts)
        yield output


def _shard_blocks(
    plan: Plan, watched: list[WatchedRule], buffer: Buffer, rows: range
) -> tuple[Iterator[Block], _PassRecord]:
    record = _PassRecord()
    return _output_blocks(plan, watched, record, buffer, rows), record


def _without_invalid_rule(metadata: Metadata, fields: Mapping[str, Field], reporter: Reporter) -> Metadata:
    rule = metadata.partition_rule
    if rule in (None, DEFAULT_PARTITION_RULE) or condition_or_none(rule, fields):
        return metadata
    reporter.warn(
        f"the partition rule `{rule}` does not fit the output's fields, and is left out; "
        "replaycli set --partition stores another"
    )
    return replace(metadata, partition_rule=None)
