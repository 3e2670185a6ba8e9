"""`replaycli.merge`: several datasets in one, with their episodes kept apart."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from replaycli.arguments import checked_count, checked_number, checked_path, exact_decimal
from replaycli.edits.duplicates import DuplicateFinder
from replaycli.edits.merge_fields import filled_priorities, filler_priority, merged_fields, reordered
from replaycli.edits.merge_shapes import JointShapes, padded_fields, teams_of
from replaycli.edits.output import Destination, Edited, release, save_parts
from replaycli.edits.plan import Counts, Plan
from replaycli.edits.selection import Bitmask, RandomKeys, Selection, episode_numbers, nth_smallest
from replaycli.episodes.numbering import ID_GAP
from replaycli.errors import InputError, UsageError
from replaycli.inputs.opening import open_input
from replaycli.inputs.outputs import input_record
from replaycli.labels import Recoder
from replaycli.reporting import Reporter, counted, listed, operation
from replaycli.schema import FLAG, Array, Block, Field, absent_value, known_flags, members
from replaycli.seeds import resolve_seed
from replaycli.store.buffer import Buffer
from replaycli.store.fillers import is_filler
from replaycli.store.joined_fields import Orders, with_joined_names
from replaycli.store.joins import SOURCE_IDS, JoinInput, joint_metadata, source_range
from replaycli.store.metadata import history_step
from replaycli.store.outdated import without_card_parts
from replaycli.store.paths import ONE_SOURCE, PathLike, Sources
from replaycli.store.storage import Storage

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
    store_once: bool | None = None,
    shard_size: int | str | None = None,
    force: bool = False,
    reporter: Reporter | None = None,
) -> Edited:
    """Write the sources one after another, with a `source_ids` field that says where each row came from.

    With `ratio` and `size`, each source gives its share of `size` rows: whole episodes drawn at random, of which the
    last is cut to fit. `common_fields` leaves out the fields that the sources don't share, and `fill_fields` keeps
    the extra fields and the agents that only some have. Text gets one table, named dimensions are joined by name, and
    ragged values are padded to the widest.
    `force=True` replaces an existing output.
    """
    reporter = reporter or Reporter()
    paths = [sources] if isinstance(sources, ONE_SOURCE) else list(sources)
    if not paths:
        raise UsageError("merge needs at least one input")
    if (ratio is None) != (size is None):
        raise UsageError("--ratio and --size go together, as in --ratio 0.9,0.1 --size 100000")
    weights = None if ratio is None else [checked_number(part, "--ratio") for part in ratio]
    shares = None if weights is None else _shares(weights, checked_count(size, "--size", least=1), len(paths))
    storage = Storage.asked(compression, store_once)
    destination = Destination(checked_path(output, "the output"), storage, shard_size, force)
    with ExitStack() as stack:
        buffers, records = [], []
        for path in paths:
            buffers.append(buffer := stack.enter_context(open_input(path, reporter)))
            records.append(input_record(buffer))
            release(buffer)
        if not any(map(len, buffers)):
            raise InputError("the inputs have no rows, so the result would be empty")
        seed = None if shares is None else resolve_seed(seed, reporter)
        teams = teams_of(buffers, reporter)
        fields, shapes = merged_fields(buffers, teams, reporter, common_only=common_fields, fill=fill_fields)
        by_agent = {name: replace(fields[name], names=shapes.agents) for name in shapes.by_agent if name in fields}
        named, orders = with_joined_names(
            {name: fields[name] for name in fields if name not in by_agent}, buffers, reporter
        )
        fields |= named | by_agent
        priority = filler_priority(buffers, reporter)
        given = _inputs(buffers, [checksum for _, checksum in records])
        inputs = [reordered(one, order, shapes, reporter) for one, order in zip(given, orders, strict=True)]
        parts = list(_plans(buffers, inputs, orders, fields, shapes, priority, shares, seed, reporter))
        padded = padded_fields(shapes, [(buffer, plan.rows) for buffer, plan in parts], fields, reporter)
        options = {"ratio": weights, "size": size, "common_fields": common_fields, "fill_fields": fill_fields}
        step = history_step("merge", options, records, seed=seed)
        metadata = joint_metadata(inputs, fields, reporter, priority=priority).after(step)
        metadata = without_card_parts(metadata, [*padded, *shapes.members], reporter)
        watch = partial(_warn_of_duplicates, parts, reporter)
        return save_parts(destination, parts, metadata, reporter, watch=watch)


@dataclass(frozen=True)
class MergePlan(Plan):
    """Casts, fills, recodes and renumbers one input's rows for the merged file."""

    share: Selection | None
    """The rows to take, if not all."""
    id_shift: int
    first_source: int
    fillers: Mapping[str, float]
    """The value of each field that the input may lack."""
    filled_priorities: tuple[tuple[range, float], ...]
    """Source ids whose rows an earlier merge gave a priority, with that priority."""
    recoders: Mapping[str, Recoder]
    orders: Orders
    shapes: JointShapes
    given: Mapping[str, Field]
    """The input's own fields."""

    def needs(self, start: int, stop: int) -> bool:
        return self.share is None or self.share.needs(start, stop)

    def apply(self, block: Block, first_row: int, counts: Counts) -> Block:
        if self.share is not None:
            block = self.share.apply(block, first_row, counts)
        rows = len(block["terminals"])
        block = block | {name: recoder.recoded(block[name]) for name, recoder in self.recoders.items()}
        block |= {name: block[name].take(order, 1) for name, order in self.orders.items()}
        block = self.shapes.fitted(block, self.given, self.fields)
        result: dict[str, Any] = {
            name: _as_field(block[name], field)
            if name in block
            else np.full((rows, *field.shape), self.fillers[name], field.dtype)
            for name, field in self.fields.items()
        }
        for flag, name in self._flags_of_floats.items():
            if flag not in block:
                result[flag] = ~np.isnan(result[name]).reshape(rows, self.fields[name].size).all(axis=1)
            elif name in block and block[name].dtype.kind != "f":
                result[name][is_filler(block[name], block[flag])] = np.nan
        if self.filled_priorities and rows:
            stale = self._has_filled_priority(block[SOURCE_IDS].astype(np.int64), block["priorities"])
            result["priorities"] = np.where(stale, self.fillers["priorities"], block["priorities"])
        result["episode_ids"] = result["episode_ids"] + self.id_shift
        result[SOURCE_IDS] = result[SOURCE_IDS] + np.int32(self.first_source)
        return result

    @cached_property
    def _flags_of_floats(self) -> dict[str, str]:
        """Each float field's known flag. Where inputs mix flags and NaN to show absence, the output has both."""
        flags = [(flag, name) for flag, name in known_flags(self.fields).items() if not self.shapes.holds_zeros(name)]
        return {flag: name for flag, name in flags if self.fields[name].dtype.kind == "f" and self.fields[flag] == FLAG}

    def _has_filled_priority(self, ids: Array, priorities: Array) -> Array:
        """(N,) flags, by source id. A priority that has changed since it was filled in is a real one."""
        found, low, high = np.zeros(len(ids), bool), ids.min(), ids.max()
        for run, priority in self.filled_priorities:
            if run.start <= high and low < run.stop:
                inside = (ids >= run.start) & (ids < run.stop) & ((ids - run.start) % run.step == 0)
                found |= inside & (priorities == priority)
        return found


def _as_field(rows: Array, field: Field) -> Array:
    rows = rows.astype(field.dtype, copy=False)
    return rows if rows.shape[1:] == field.shape else rows.reshape(len(rows), *field.shape)


def _shares(ratio: list[float], size: int, inputs: int) -> list[int]:
    """Whole numbers of rows in this ratio that add up to `size`. The largest remainders are rounded up."""
    if len(ratio) != inputs or not any(ratio):
        raise UsageError(f"--ratio needs one number for each of the {counted(inputs, 'input')}, and not all 0: {ratio}")
    exact = [exact_decimal(part) * size / sum(map(exact_decimal, ratio)) for part in ratio]
    shares = [math.floor(part) for part in exact]
    for number in sorted(range(inputs), key=lambda number: shares[number] - exact[number])[: size - sum(shares)]:
        shares[number] += 1
    return shares


def _inputs(buffers: list[Buffer], checksums: list[str]) -> Iterator[JoinInput]:
    """Each input's source ids. One that was merged keeps its own apart, so merging in steps is as merging at once."""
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
        lacks_priorities = "priorities" not in buffer.fields
        yield JoinInput(buffer.path, buffer.fields, metadata, checksum, range(ids.stop), first, lacks_priorities)
        first += ids.stop


def _plans(
    buffers: list[Buffer],
    inputs: list[JoinInput],
    orders: list[Orders],
    fields: dict[str, Field],
    shapes: JointShapes,
    priority: float | None,
    shares: list[int] | None,
    seed: int | None,
    reporter: Reporter,
) -> Iterator[tuple[Buffer, MergePlan]]:
    """Each input with its plan. Episode ids and source ids go on from those of the input before."""
    free_id, summary = None, []
    for number, (buffer, own) in enumerate(zip(buffers, inputs, strict=True)):
        share, rows, id_shift = None, len(buffer), 0
        if shares is not None and seed is not None:
            kept = _whole_episodes(buffer, shares[number], RandomKeys(seed, "merge", number), reporter)
            share, rows = Selection.of(buffer.fields, kept), kept.count
        if len(buffer):
            first, last = (
                int(buffer.read(row, row + 1, fields=["episode_ids"])["episode_ids"][0]) for row in (0, len(buffer) - 1)
            )
            id_shift = 0 if free_id is None else free_id - first
            # An id is skipped, since the next input's first episode did not follow this one's last.
            free_id = last + id_shift + ID_GAP
        release(buffer)
        flags = {flag: bool(members(name, buffer.fields)) for flag, name in known_flags(fields).items()}
        fillers = {name: 0 if shapes.holds_zeros(name) else absent_value(own.dtype) for name, own in fields.items()}
        fillers |= flags
        if priority is not None:
            fillers["priorities"] = priority
        recoders = {}
        for name, field in fields.items():
            if field.labels is not None and name not in buffer.fields:
                fillers[name] = 0 if name in shapes.axes else field.labels.index("")
            elif field.labels is not None and (table := buffer.fields[name].labels or ()) != field.labels:
                recoders[name] = Recoder([table], field.labels)
        stale, order = filled_priorities(buffer), orders[number]
        yield (
            buffer,
            MergePlan(fields, rows, share, id_shift, own.shift, fillers, stale, recoders, order, shapes, buffer.fields),
        )
        span = f" to {own.shift + own.ids[-1]}" if len(own.ids) > 1 else ""
        summary.append(f"{own.shift}{span} for {buffer.path} ({counted(rows, 'row')})")
    reporter.note(f"{SOURCE_IDS} is {listed(summary)}")


def _whole_episodes(buffer: Buffer, rows: int, keys: RandomKeys, reporter: Reporter) -> Bitmask:
    """Exactly `rows` rows, in episodes drawn at random. The last of them in the file is cut to fit."""
    if rows > len(buffer):
        raise InputError(
            f"--ratio asks {buffer.path} for {counted(rows, 'row')}, but it has {len(buffer):,}; "
            "lower --size, or its part of --ratio"
        )
    if not rows:
        return ~Bitmask.all(len(buffer))

    def row_keys() -> Iterator[Array]:
        return map(keys.of, episode_numbers(buffer, reporter))

    last = nth_smallest(row_keys, rows)
    return Bitmask.of(piece <= last for piece in row_keys()).keep_first(rows)


def _warn_of_duplicates(
    parts: list[tuple[Buffer, MergePlan]], reporter: Reporter, blocks: Iterator[Block]
) -> Iterator[Block]:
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
