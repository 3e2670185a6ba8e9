"""What the commands that edit a dataset share: where their output goes, and the one function that writes it."""

from __future__ import annotations

import shlex
from collections import Counter
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from replaycli.edits.plan import Counts, Plan
from replaycli.errors import ExpressionError, InputError
from replaycli.expressions import Expression
from replaycli.inputs.opening import input_record, kept_compression, names_folder, output_path
from replaycli.parallel.workers import has_workers
from replaycli.public import public
from replaycli.reporting import Reporter, counted
from replaycli.schema import DEFAULT_PARTITION_RULE, Block, Field
from replaycli.store.buffer import Buffer, block_rows
from replaycli.store.codecs import check_compression
from replaycli.store.file_buffer import FileBuffer
from replaycli.store.metadata import Metadata, history_step
from replaycli.store.paths import PathLike, Sources
from replaycli.store.sharding.sets import check_folder_output
from replaycli.store.sharding.tasks import MakeBlocks, write_by_shard
from replaycli.store.verifier import Verifier
from replaycli.store.writer import Written, check_destination, write_buffer

# JOINED: Counts the rows that an edit takes into or out of the partition, and the violations, and says so.

PARTITION = "the partition"
VIOLATIONS = "the set of violations"


@dataclass(frozen=True)
class Marking:
    """The rule that marks the partition or the violations in an edit's input, and the one that does in its output."""

    title: str
    before: Expression
    after: Expression

    def count(self, given: Block, made: Block, counts: Counts) -> None:
        rows = len(given["terminals"])
        # A rule can fail on some rows, as by overflowing. That is for whoever uses the rule to hear.
        with suppress(ExpressionError):
            was = self.before.evaluate(given, rows)
            counts["marked", self.title] += int(np.count_nonzero(was))
            if self.before.text != self.after.text or any(given[name] is not made[name] for name in self.after.inputs):
                now = self.after.evaluate(made, rows)
                counts["joined", self.title] += int(np.count_nonzero(now & ~was))
                counts["left", self.title] += int(np.count_nonzero(was & ~now))


def markings(buffer: Buffer, plan: Plan, stored_rule: str | None) -> list[Marking]:
    """Those that this plan could move, given the output's rule. Choosing rows moves none."""
    if plan.rows != len(buffer):
        return []
    rules = {PARTITION: (buffer.partition_rule, _rule(plan.fields, stored_rule))}
    if rules[PARTITION] != (DEFAULT_PARTITION_RULE,) * 2:
        rules[VIOLATIONS] = (DEFAULT_PARTITION_RULE,) * 2
    found = []
    for title, (old, new) in rules.items():
        before, after = _fitted(old, buffer.fields), _fitted(new, plan.fields)
        if before and after and (old != new or any(map(plan.rewrites, after.inputs))):
            found.append(Marking(title, before, after))
    return found


def report_moves(watched: Collection[Marking], counts: Counts, meant: Collection[str], reporter: Reporter) -> None:
    """A warning for each that moved, or a note if its title is among those that the user `meant` to define anew."""
    for title, rule in {marking.title: marking.after.text for marking in watched}.items():
        marked, joined, left = (counts[what, title] for what in ("marked", "joined", "left"))
        if not joined and not left:
            continue
        message = (
            f"{title} (`{rule}`) goes from {counted(marked, 'row')} to {marked + joined - left:,}: "
            f"{joined:,} in and {left:,} out"
        )
        if title in meant or (rule == DEFAULT_PARTITION_RULE and VIOLATIONS in meant):
            reporter.note(message)
        elif {marking.before.text for marking in watched if marking.title == title} == {rule} and title == PARTITION:
            pin = shlex.quote(f"partition = {rule}")
            reporter.warn(f"{message}; to keep its rows, first mark them in the input: replaycli set FILE {pin}")
        else:
            reporter.warn(message)


def _rule(fields: Mapping[str, Field], stored: str | None) -> str:
    return "partition" if "partition" in fields else stored or DEFAULT_PARTITION_RULE


def _fitted(rule: str | None, fields: Mapping[str, Field]) -> Expression | None:
    try:
        return None if rule is None else Expression.condition(rule, fields)
    except ExpressionError:
        return None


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
    def of(
        cls,
        source: Sources,
        output: PathLike | None,
        ending: str,
        compression: str | None,
        shard_size: int | str | None,
        force: bool,
        *,
        by_shard: bool = False,
    ) -> Destination:
        """The output that was named, or else STEM + `ending` next to the source.

        For an edit that can work `by_shard`, a folder keeps the input's shards, unless `shard_size` cuts new ones.
        """
        keeps_shards = by_shard and output is not None and names_folder(output) and shard_size is None
        path = output_path(source, output, ending, sharded=shard_size is not None)
        return cls(path, compression, shard_size, force, keeps_shards)


@public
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
