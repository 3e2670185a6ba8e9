"""`replaycli.set`: a copy of a dataset with fields computed or dropped, or with a partition rule."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from replaycli.errors import UsageError
from replaycli.expressions import Expression, resolve_name
from replaycli.operations.arguments import as_list
from replaycli.operations.editing import Destination, Edited, Writing, recorded, require_rows, save_edit
from replaycli.operations.files import open_input
from replaycli.operations.surveys import count_placeholders, warn_of_placeholders
from replaycli.reporting import Reporter, counted, listed
from replaycli.schema import Array, Field, breaches, members, root_of
from replaycli.sharing.running import workers
from replaycli.store.buffer import Buffer
from replaycli.store.opening import PathLike, Sources
from replaycli.store.shard_tasks import blocks_in, over_shards
from replaycli.transforms.assignment import Assignments, Formula

if TYPE_CHECKING:
    from typing_extensions import Unpack

ENDINGS = ("terminals", "timeouts")


def set(
    source: Sources,
    output: PathLike | None = None,
    *,
    assignments: str | Iterable[str] | None = None,
    drop: str | Iterable[str] | None = None,
    partition: str | None = None,
    jobs: int | None = None,
    scheduler: str | None = None,
    reporter: Reporter | None = None,
    **writing: Unpack[Writing],
) -> Edited:
    """Carry out each `NAME = EXPR` in turn, then drop the fields in `drop`, then store the rule `partition`.

    The output is by default `STEM.set.h5`, and `force=True` replaces an existing one.
    An `output` such as `"out/"` keeps shards as shards, and `jobs` or `scheduler` shares them among Dask workers.
    """
    reporter, texts, unwanted = reporter or Reporter(), as_list(assignments, "assignments"), as_list(drop, "--drop")
    if not texts and not unwanted and partition is None:
        raise UsageError("say what to change: 'NAME = EXPR', --drop NAME or --partition EXPR")
    destination = Destination.file_or_shards(source, output, ".set.h5", writing)
    with workers(jobs, scheduler, reporter), open_input(source, reporter) as buffer:
        require_rows(buffer)
        plan = _plan(buffer, texts, unwanted)
        options = {"assignments": texts or None, "drop": unwanted or None, "partition": partition}
        metadata = recorded(buffer, "set", options)
        if partition is not None:
            _check_rule(partition, plan.fields)
            metadata = replace(metadata, partition_rule=partition)
            reporter.note(f"storing the partition rule `{partition}`")
        _describe(buffer, plan, reporter)
        _warn_of_results(buffer, plan, reporter)
        return save_edit(destination, buffer, plan, metadata, reporter)


def _plan(buffer: Buffer, texts: list[str], unwanted: list[str]) -> Assignments:
    fields, formulas = dict(buffer.fields), []
    for text in texts:
        formulas.append(formula := Formula.parse(text, fields))
        fields[formula.name] = formula.field
    dropped = [name for one in unwanted for name in members(resolve_name(one, fields), fields)]
    fields = {name: field for name, field in fields.items() if name not in dropped}
    if found := breaches(fields):
        raise UsageError(f"the result could not be stored: {'; '.join(found)}")
    return Assignments(fields, len(buffer), tuple(formulas))


def _check_rule(rule: str, fields: Mapping[str, Field]) -> None:
    Expression.condition(rule, fields)
    if "partition" in fields:
        raise UsageError("the field partition wins over any rule; add --drop partition to use the rule instead")


def _describe(buffer: Buffer, plan: Assignments, reporter: Reporter) -> None:
    assigned = {formula.name: formula.field for formula in plan.formulas if formula.name in plan.fields}
    for name, field in assigned.items():
        old = buffer.fields.get(name)
        change = "" if old == field else f" as {field}" + ("" if old is None else f", which was {old}")
        reporter.note(f"{'adding' if old is None else 'rewriting'} {name}{change}")
        if root_of(name) == "observations" and f"next_{name}" not in assigned:
            reporter.note(f"next_{name} stays as it was; set it too if the two should still chain")
    if dropped := [name for name in buffer.fields if name not in plan.fields]:
        reporter.note(f"dropping {listed(dropped)}")
    if (
        "next_known" in dropped
        and not any(root_of(name) == "next_observations" for name in assigned)
        and (rows := count_placeholders(buffer, reporter))
    ):
        reporter.warn(f"without next_known, the placeholders in {counted(rows, 'row')} pass for real next observations")


def _warn_of_results(buffer: Buffer, plan: Assignments, reporter: Reporter) -> None:
    """Try the formulas on the fields that they read, to find what is likely a mistake before anything is written."""
    for formula in plan.formulas:
        # Placeholders that go back into next observations are still marked as such.
        if root_of(formula.name) != "next_observations":
            warn_of_placeholders(buffer, formula.expression, reporter)
    non_finite: Counter[str] = Counter()
    early_ends: Counter[str] = Counter()
    for own in over_shards(buffer, partial(_trial, plan), reporter, "reading") if plan.formulas else ():
        non_finite += own[0]
        early_ends += own[1]
    for name, rows in sorted(non_finite.items()):
        reporter.warn(f"{name} is NaN or infinite in {counted(rows, 'row')} of the result")
    for name, rows in sorted(early_ends.items()):
        reporter.warn(
            f"{name} is true in {counted(rows, 'row')} in the middle of an episode, whose ids and steps stay as they "
            "were; replaycli repair numbers the episodes anew"
        )


def _trial(plan: Assignments, buffer: Buffer, rows: range, reporter: Reporter) -> tuple[Counter[str], Counter[str]]:
    """By field, how many of these rows would not be finite, and how many would end an episode early."""
    read = [name for formula in plan.formulas for name in formula.expression.inputs if name in buffer.fields]
    non_finite: Counter[str] = Counter()
    early_ends: Counter[str] = Counter()
    start, open_ends = rows.start, dict.fromkeys(ENDINGS, np.empty(0, np.int64))
    for block in blocks_in(buffer, rows, [*read, "terminals", "episode_ids"], reporter, "reading"):
        ids = block["episode_ids"]
        for formula in plan.formulas:
            block[formula.name] = formula.evaluate(block, start)
        for name in plan.fields.keys() & {formula.name for formula in plan.formulas}:
            non_finite[name] += _count_rows(~np.isfinite(block[name]))
            if name in ENDINGS:
                early_ends[name] += _count_rows(block[name][:-1] & (ids[1:] == ids[:-1]))
                early_ends[name] += _count_rows(open_ends[name] == ids[0])
                open_ends[name] = ids[-1:][block[name][-1:]]
        start += len(ids)
    return non_finite, early_ends


def _count_rows(flags: Array) -> int:
    return int(np.count_nonzero(flags.any(axis=tuple(range(1, flags.ndim)))))
