"""`replaycli.apply`: a copy of a dataset with the fields that a Python function gives."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from replaycli.arguments import as_list, check_choice, checked_count
from replaycli.edits.fields import check_priorities, with_partners
from replaycli.edits.output import Destination, Edited, metadata_with_step, open_rows, save_pass
from replaycli.edits.output_checks import OutputChecks, report_counts
from replaycli.edits.plan import Counts, Plan
from replaycli.edits.results import ResultTypes
from replaycli.edits.wholes import remade_whole, whole_field
from replaycli.episodes.succession import episode_starts, equal_rows
from replaycli.errors import UsageError
from replaycli.padding import marks_of, ragged_fields
from replaycli.parts import parts_in
from replaycli.reporting import Reporter, listed, operation
from replaycli.schema import NUMBERING, Block, Field, format_errors, members, next_partners
from replaycli.store.buffer import Buffer, block_rows, field_names
from replaycli.store.metadata import Metadata
from replaycli.store.outdated import without_card_parts, without_scales
from replaycli.store.paths import PathLike, Sources
from replaycli.store.storage import Storage
from replaycli.store.verifier import Verifier


@operation
def apply(
    source: Sources,
    output: PathLike | None,
    function: Callable[[Block], Mapping[str, Any]],
    by: str = "block",
    *,
    batch_size: int | None = None,
    drop: str | Iterable[str] | None = None,
    compression: str | None = None,
    store_once: bool | None = None,
    shard_size: int | str | None = None,
    force: bool = False,
    reporter: Reporter | None = None,
) -> Edited:
    """Call `function(rows)` on each block of `batch_size` rows, or each episode, and store the fields that it returns.

    `rows` is a dict of arrays, and the result one of as many rows, whose fields are added or replace those of their
    names. `drop` leaves out others. The function is called once for each, in order, on this thread. If it raises, there
    is no output. An `output` of None is `STEM.apply.h5`, and `force=True` replaces an existing one.
    """
    reporter, unwanted = reporter or Reporter(), as_list(drop, "drop")
    check_choice(by, "by", "block", "episode")
    if not callable(function):
        raise UsageError(f"apply(source, output, function) takes a function, not {function!r:.60}")
    if batch_size is not None and by == "episode":
        raise UsageError("batch_size is the length of a block, so it can't go with by='episode'")
    batch_size = None if batch_size is None else checked_count(batch_size, "batch_size", least=1)
    destination = Destination.of(source, output, ".apply.h5", Storage.asked(compression, store_once), shard_size, force)
    with open_rows(source, reporter) as buffer:
        dropped, verifier = field_names(buffer, unwanted), Verifier()
        dropped += [after for now, after in next_partners(buffer.fields).items() if now in dropped]
        size = None if by == "episode" else batch_size or block_rows(buffer.fields.values())
        options = {"function": _name_of(function), "by": by, "batch_size": batch_size, "drop": unwanted or None}
        try:
            plan, pieces = _planned(buffer, function, _pieces(verifier.blocks(buffer), size), dropped, reporter)
            metadata = metadata_with_step(buffer, "apply", options)
            return save_pass(destination, buffer, plan, pieces, verifier, metadata, reporter)
        except _FunctionError as error:
            failure = error.args[0]
        raise failure


class _FunctionError(Exception):
    """Carries the function's own error past the writer, which would take a RuntimeError for a failed write."""


def _name_of(function: Any) -> str:
    named = function.func if isinstance(function, partial) else function
    return str(getattr(named, "__qualname__", type(named).__qualname__)).rpartition("<locals>.")[2]


def _pieces(blocks: Iterable[Block], size: int | None) -> Iterator[tuple[int, Block]]:
    """The rows with the number of their first: `size` at a time, or else an episode at a time."""
    held: list[Block] = []
    start, row, last_id = 0, 0, None
    for block in blocks:
        ids = block["episode_ids"]
        cuts = (
            np.flatnonzero(episode_starts(ids, last_id)).tolist()
            if size is None
            else range(-row % size, len(ids), size)
        )
        low = 0
        for cut in (cut for cut in cuts if row + cut):
            yield start, _joined([*held, {name: rows[low:cut] for name, rows in block.items()}])
            held, low, start = [], cut, row + cut
        held.append({name: rows[low:] for name, rows in block.items()})
        row, last_id = row + len(ids), ids[-1]
    yield start, _joined(held)


def _joined(blocks: list[Block]) -> Block:
    return {name: np.concatenate([block[name] for block in blocks]) for name in blocks[0]}


def _planned(
    buffer: Buffer,
    function: Callable[[Block], Any],
    pieces: Iterator[tuple[int, Block]],
    dropped: list[str],
    reporter: Reporter,
) -> tuple[_ApplyPlan, Iterator[tuple[int, Block]]]:
    """The plan, which takes its fields from the result for the first piece, and all the pieces."""

    def called(block: Block) -> Any:
        try:
            # Copies, so that only what it returns is stored.
            return function({name: rows.copy() for name, rows in block.items()})
        except Exception as error:
            raise _FunctionError(error) from None

    _, block = first = next(pieces)
    types = ResultTypes(buffer.fields, result := called(block), len(block["terminals"]))
    # A field may take the place of a group, or a group that of a field.
    dropped = dropped + [
        old for old in buffer.fields for new in types.fields if members(old, [new]) or members(new, [old])
    ]
    dropped = [name for name in dropped if name not in types.fields]
    marks = [mark for name in dropped for mark in marks_of(name, buffer.fields)]
    # The lengths of a field that was padded say nothing of its successor in another shape.
    for name, lengths in ragged_fields(buffer.fields).items():
        axes = len(buffer.fields[lengths].shape) + 1
        if name in types.fields and types.fields[name].shape[:axes] != buffer.fields[name].shape[:axes]:
            marks.append(lengths)
    dropped += [mark for mark in marks if mark not in types.fields]
    fields = {name: field for name, field in (dict(buffer.fields) | types.fields).items() if name not in dropped}
    wholes = [whole for whole, parts in parts_in(fields).items() if parts in types.fields and whole not in types.fields]
    fields |= {whole: whole_field(whole, fields) for whole in wholes}
    if found := format_errors(fields):
        raise UsageError(f"the function's result could not be stored: {'; '.join(found)}")
    reporter.note(f"the function gives {listed(f'{name} as {field}' for name, field in types.fields.items())}")
    if dropped:
        reporter.note(f"dropping {listed(dict.fromkeys(dropped))}")
    checks = OutputChecks(fields, [*types.fields, *wholes], types.fields)
    plan = _ApplyPlan(fields, len(buffer), buffer.fields, called, [result], types, tuple(wholes), checks, Counter())
    return plan, chain([first], pieces)


@dataclass(frozen=True)
class _ApplyPlan(Plan):
    """Unlike other plans, it takes its pieces once, in order, and its tables of labels grow meanwhile."""

    fields: dict[str, Field]
    before: Mapping[str, Field]
    called: Callable[[Block], Any]
    pending: list[Any]
    """The first piece's result, until that is written."""
    types: ResultTypes
    wholes: tuple[str, ...]
    checks: OutputChecks
    changed: Counter[str]

    def rewrites(self, name: str) -> bool:
        return name in (*self.types.fields, *self.wholes)

    def apply(self, block: Block, first_row: int, counts: Counts) -> Block:
        result = self.pending.pop() if self.pending else self.called(block)
        made = self.types.checked(result, first_row, len(block["terminals"]))
        output = {name: made[name] if name in made else block[name] for name in self.fields}
        output |= {whole: remade_whole(whole, output, self.fields) for whole in self.wholes}
        for name in (*made, *self.wholes):
            is_alike = name in block and block[name].shape == output[name].shape
            self.changed[name] += not (is_alike and equal_rows(block[name], output[name]).all())
        if moved := [name for name in NUMBERING if self.changed[name]]:
            raise UsageError(f"the function changes {listed(moved)}; set terminals or timeouts, and then run repair")
        self.checks.count(output, block["episode_ids"], counts)
        if "priorities" in made:
            check_priorities(made["priorities"], first_row, "have the function clip them")
        return output

    def amended(self, metadata: Metadata, reporter: Reporter) -> Metadata:
        self.fields.update(
            {name: replace(self.fields[name], labels=own) for name, own in self.types.tables(self.fields)}
        )
        changed, gone = list(+self.changed), self.before.keys() - self.fields
        for now, after in next_partners(self.fields).items():
            if now in changed and now in self.before and not self.rewrites(after):
                reporter.warn(
                    f"{now} changes, but {after} stays as it was; return it too if the two should still chain"
                )
        metadata = without_scales(metadata, sorted({*with_partners(changed, self.before), *gone}), reporter.warn)
        retyped = [name for name, field in self.fields.items() if self.before.get(name) != field]
        # As a new object, so that shards get their metadata again, with all the labels.
        return replace(without_card_parts(metadata, [*changed, *gone], reporter, retyped=retyped))

    def report(self, counts: Counts, reporter: Reporter) -> None:
        report_counts(counts, reporter)
