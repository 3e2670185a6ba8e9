"""`replaycli.merge`: several datasets in one, with their episodes kept apart."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from replaycli.arguments import as_typed, checked_count, checked_number
from replaycli.edits.bitmask import Marks
from replaycli.edits.duplicates import DuplicateFinder
from replaycli.edits.fields import filler_rows
from replaycli.edits.merge_fields import filler_priority, fillers_for, merged_fields, stand_ins
from replaycli.edits.output import Destination, Edited, release, save
from replaycli.edits.passes import episode_numbers
from replaycli.edits.plan import Plan, Selection
from replaycli.edits.random_choice import Lottery, nth_lowest
from replaycli.errors import InputError, UsageError
from replaycli.inputs.opening import input_record, open_input
from replaycli.reporting import Reporter, counted, listed, operation
from replaycli.schema import Array, Block, Field, members
from replaycli.seeds import settle_seed
from replaycli.store.buffer import Buffer
from replaycli.store.joining import SOURCE_IDS, Input, joint_metadata, known_flags, source_range
from replaycli.store.metadata import history_step
from replaycli.store.paths import ONE_SOURCE, PathLike, Sources

# JOINED: Fits one input's rows into a merged file.


@dataclass(frozen=True)
class Joining(Plan):
    share: Selection | None
    """The rows to take, if not all."""
    id_shift: int
    first_source: int
    fillers: Mapping[str, float]
    """The value of each field that the input may lack."""
    stand_ins: tuple[tuple[range, float], ...] = ()
    """Source ids whose rows an earlier merge gave a priority, with that priority."""

    def needs(self, start: int, stop: int) -> bool:
        return self.share is None or self.share.needs(start, stop)

    def apply(self, block: Block, first_row: int) -> Block:
        if self.share is not None:
            block = self.share.apply(block, first_row)
        rows = len(block["terminals"])
        result: dict[str, Any] = {
            name: _fitted(block[name], field)
            if name in block
            else np.full((rows, *field.shape), self.fillers[name], field.dtype)
            for name, field in self.fields.items()
        }
        for flag, name in self._flags_of_floats.items():
            if flag not in block:
                result[flag] = ~np.isnan(result[name]).reshape(rows, self.fields[name].size).all(axis=1)
            elif name in block and block[name].dtype.kind != "f":
                result[name][filler_rows(block[name], block[flag])] = np.nan
        if self.stand_ins and rows:
            stale = self._has_stand_in(block[SOURCE_IDS].astype(np.int64), block["priorities"])
            result["priorities"] = np.where(stale, self.fillers["priorities"], block["priorities"])
        result["episode_ids"] = result["episode_ids"] + self.id_shift
        result[SOURCE_IDS] = result[SOURCE_IDS] + np.int32(self.first_source)
        return result

    @cached_property
    def _flags_of_floats(self) -> dict[str, str]:
        """Where one input has integers with a flag and another has floats with NaN, the output has both signs."""
        flags = known_flags(self.fields).items()
        return {flag: name for flag, name in flags if flag != "next_known" and self.fields[name].dtype.kind == "f"}

    def _has_stand_in(self, ids: Array, priorities: Array) -> Array:
        """A priority that has changed since it was filled in is a real one."""
        found, low, high = np.zeros(len(ids), bool), ids.min(), ids.max()
        for run, priority in self.stand_ins:
            if run.start <= high and low < run.stop:
                inside = (ids >= run.start) & (ids < run.stop) & ((ids - run.start) % run.step == 0)
                found |= inside & (priorities == priority)
        return found


def _fitted(rows: Array, field: Field) -> Array:
    rows = rows.astype(field.dtype, copy=False)
    return rows if rows.shape[1:] == field.shape else rows.reshape(len(rows), *field.shape)


MOST_SOURCES = 1 << 31


@operation
def merge(
    sources: Iterable[Sources],
    output: PathLike,
    *,
    ratio: Sequence[float] | None = None,
    size: int | None = None,
    common_fields: bool = False,
    fill_fields: bool = False,
    seed: int | None = None,
    compression: str | None = None,
    shard_size: int | str | None = None,
    force: bool = False,
    reporter: Reporter | None = None,
) -> Edited:
    """Write the sources one after another, with a `source_ids` field that says where each row came from.

    With `ratio` and `size`, each source gives its share of `size` rows: whole episodes drawn at random, of which the
    last is cut to fit. `common_fields` leaves out the fields that the sources don't share, and `fill_fields` keeps
    the extra fields that only some have. `force=True` replaces an existing output.
    """
    reporter = reporter or Reporter()
    paths = [sources] if isinstance(sources, ONE_SOURCE) else list(sources)
    if not paths:
        raise UsageError("merge needs at least one input")
    if (ratio is None) != (size is None):
        raise UsageError("--ratio and --size go together, as in --ratio 0.9,0.1 --size 100000")
    weights = None if ratio is None else [checked_number(part, "--ratio") for part in ratio]
    shares = None if weights is None else _shares(weights, checked_count(size, "--size", least=1), len(paths))
    destination = Destination(Path(output), compression, shard_size, force)
    with ExitStack() as stack:
        buffers, records = [], []
        for path in paths:
            buffers.append(buffer := stack.enter_context(open_input(path, reporter)))
            records.append(input_record(buffer))
            release(buffer)
        if not any(map(len, buffers)):
            raise InputError("the inputs have no rows, so the result would be empty")
        seed = None if shares is None else settle_seed(seed, reporter)
        fields = merged_fields(buffers, reporter, common_only=common_fields, fill=fill_fields)
        priority = filler_priority(buffers, reporter)
        inputs = list(_inputs(buffers, [checksum for _, checksum in records]))
        parts = list(_parts(buffers, inputs, fields, priority, shares, seed, reporter))
        options = {"ratio": weights, "size": size, "common_fields": common_fields, "fill_fields": fill_fields}
        step = history_step("merge", options, records, seed=seed)
        metadata = joint_metadata(inputs, reporter, priority=priority).after(step)
        return save(destination, parts, metadata, reporter, watch=lambda blocks: _watched(blocks, parts, reporter))


def _shares(ratio: list[float], size: int, inputs: int) -> list[int]:
    """Whole numbers of rows in this ratio that add up to `size`. The largest remainders are rounded up."""
    if len(ratio) != inputs or not any(ratio):
        raise UsageError(f"--ratio needs one number for each of the {counted(inputs, 'input')}, and not all 0: {ratio}")
    exact = [as_typed(part) * size / sum(map(as_typed, ratio)) for part in ratio]
    shares = [math.floor(part) for part in exact]
    for number in sorted(range(inputs), key=lambda number: shares[number] - exact[number])[: size - sum(shares)]:
        shares[number] += 1
    return shares


def _parts(
    buffers: list[Buffer],
    inputs: list[Input],
    fields: dict[str, Field],
    priority: float | None,
    shares: list[int] | None,
    seed: int | None,
    reporter: Reporter,
) -> Iterator[tuple[Buffer, Joining]]:
    free_id, summary = None, []
    for number, (buffer, own) in enumerate(zip(buffers, inputs, strict=True)):
        share, rows, id_shift = None, len(buffer), 0
        if shares is not None and seed is not None:
            kept = _whole_episodes(buffer, shares[number], Lottery(seed, "merge", number), reporter)
            share, rows = Selection.of(buffer.fields, kept), kept.count
        if len(buffer):
            first, last = (
                int(buffer.read(row, row + 1, fields=["episode_ids"])["episode_ids"][0]) for row in (0, len(buffer) - 1)
            )
            id_shift = 0 if free_id is None else free_id - first
            # An id is skipped, since the next input's first episode did not follow this one's last.
            free_id = last + id_shift + 2
        release(buffer)
        fillers = fillers_for(buffer, fields, priority)
        yield buffer, Joining(fields, rows, share, id_shift, own.shift, fillers, stand_ins(buffer))
        span = f" to {own.shift + own.ids[-1]}" if len(own.ids) > 1 else ""
        summary.append(f"{own.shift}{span} for {buffer.path} ({counted(rows, 'row')})")
    reporter.note(f"{SOURCE_IDS} is {listed(summary)}")


def _whole_episodes(buffer: Buffer, rows: int, lottery: Lottery, reporter: Reporter) -> Marks:
    if rows > len(buffer):
        raise InputError(
            f"--ratio asks {buffer.path} for {counted(rows, 'row')}, but it has {len(buffer):,}; "
            "lower --size, or its part of --ratio"
        )
    if not rows:
        return ~Marks.all(len(buffer))

    def tickets() -> Iterator[Array]:
        return map(lottery.tickets, episode_numbers(buffer, reporter))

    last = nth_lowest(tickets, rows)
    return Marks.of(piece <= last for piece in tickets()).earliest(rows)


def _inputs(buffers: list[Buffer], checksums: list[str]) -> Iterator[Input]:
    """An input that was itself merged keeps its sources apart, so that merging in steps is as merging at once."""
    first = 0
    for buffer, checksum in zip(buffers, checksums, strict=True):
        metadata, ids = buffer.metadata, source_range(buffer)
        release(buffer)
        if not members(SOURCE_IDS, buffer.fields):
            # Whatever it was joined from, its rows can't be told apart.
            metadata, ids = replace(metadata, origins=None), range(1)
        if ids is None or first + ids.stop > MOST_SOURCES:
            raise InputError(
                f"{buffer.path}: {SOURCE_IDS} must hold one small whole number from 0 up for each row; give it another "
                f"name with replaycli set FILE 'NAME = {SOURCE_IDS}' --drop {SOURCE_IDS}"
            )
        yield Input(buffer.path, metadata, checksum, range(ids.stop), first, "priorities" not in buffer.fields)
        first += ids.stop


def _watched(blocks: Iterator[Block], parts: list[tuple[Buffer, Joining]], reporter: Reporter) -> Iterator[Block]:
    """Pass the merged blocks on, and at their end warn of episodes that an earlier input had too."""
    finder, firsts = DuplicateFinder(parts[0][1].fields), [plan.first_source for _, plan in parts]
    for block in blocks:
        finder.add(block, int(np.searchsorted(firsts, block[SOURCE_IDS][0], side="right")) - 1)
        yield block
    repeats = [
        f"{parts[later][0].path} repeats {counted(count, 'episode')} of {parts[earlier][0].path}"
        for (later, earlier), count in finder.finish().items()
    ]
    if repeats:
        reporter.warn(f"duplicate episodes, as from checkpoints that overlap, are all kept: {listed(repeats)}")
