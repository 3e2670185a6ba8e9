"""`replaycli.set`: a copy of a dataset with fields computed or dropped, or with a partition rule."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from replaycli.arguments import as_list
from replaycli.dtypes import cast_checked
from replaycli.edits.fields import check_priorities, count_placeholders, warn_of_placeholders, with_partners
from replaycli.edits.normalize import without_scales
from replaycli.edits.output import Destination, Edited, metadata_with_step, open_rows, save_edit
from replaycli.edits.partition_changes import PARTITION, VIOLATIONS
from replaycli.edits.plan import Counts, Plan
from replaycli.episodes.succession import episode_starts
from replaycli.errors import InputError, UsageError
from replaycli.expressions import Expression, parse_assignment, resolve_name
from replaycli.reporting import Reporter, counted, listed, operation
from replaycli.schema import FIXED_DTYPES, SCALAR_NAMES, Array, Block, Field, format_errors, members, next_partners
from replaycli.store.buffer import Buffer
from replaycli.store.paths import PathLike, Sources
from replaycli.store.sharding.tasks import blocks_in, over_shards

_LEADING_CAST = re.compile(r"(bool|int|float|u?int(?:8|16|32|64)|float(?:16|32|64))\s*\(")
END_FLAGS = ("terminals", "timeouts")
DRY_RUN_WARNINGS = {
    "cast_overflow": (
        "the cast for {name} can't hold {values}, and gives its limit for each, or 0 for NaN; "
        "cast to a wider type, or use clip(...) or where(...) inside it"
    ),
    "non_finite": "{name} is NaN or infinite in {rows} of the result",
    "early_end": (
        "{name} is true in {rows} in the middle of an episode, whose ids and steps stay as they were; "
        "replaycli repair --mend inner_flags numbers the episodes anew"
    ),
}


@operation
def set(
    source: Sources,
    output: PathLike | None = None,
    *,
    assignments: str | Iterable[str] | None = None,
    drop: str | Iterable[str] | None = None,
    partition: str | None = None,
    jobs: int | None = None,
    scheduler: str | None = None,
    compression: str | None = None,
    shard_size: int | str | None = None,
    force: bool = False,
    reporter: Reporter | None = None,
) -> Edited:
    """Carry out each `NAME = EXPR` in turn, then drop the fields in `drop`, then store the rule `partition`.

    A dropped field takes its `next_` partner along.
    The output is by default `STEM.set.h5`, and `force=True` replaces an existing one.
    An `output` such as `"out/"` keeps shards as shards, and `jobs` or `scheduler` shares them among Dask workers.
    """
    reporter, texts, unwanted = reporter or Reporter(), as_list(assignments, "assignments"), as_list(drop, "--drop")
    if not texts and not unwanted and partition is None:
        raise UsageError("say what to change: 'NAME = EXPR', --drop NAME or --partition EXPR")
    destination = Destination.of(source, output, ".set.h5", compression, shard_size, force, by_shard=True)
    with open_rows(source, reporter, jobs, scheduler, rule=partition) as buffer:
        plan = _plan(buffer, texts, unwanted, reporter)
        options = {"assignments": texts or None, "drop": unwanted or None, "partition": partition}
        metadata = metadata_with_step(buffer, "set", options)
        if partition is not None:
            Expression.condition(partition, plan.fields).reported(reporter)
            if "partition" in plan.fields:
                raise UsageError("the field partition wins over any rule; add --drop partition to use the rule instead")
            metadata = replace(metadata, partition_rule=partition)
            reporter.note(f"storing the partition rule `{partition}`")
        _describe(buffer, plan, reporter)
        changed = _dry_run(buffer, plan, reporter)
        _warn_of_partners(buffer, plan, changed, reporter)
        metadata = without_scales(metadata, [name for name in buffer.fields if name not in plan.fields], reporter.note)
        paired = with_partners([name for name in changed if name in buffer.fields], buffer.fields)
        metadata = without_scales(metadata, sorted({*changed, *paired}), reporter.warn)
        plan = replace(plan, intended=_intended_changes(buffer, plan, partition))
        return save_edit(destination, buffer, plan, metadata, reporter)


@dataclass(frozen=True)
class SetPlan(Plan):
    """Computes the formulas in turn, each seeing those before it, and then drops what is not among its `fields`."""

    formulas: tuple[Formula, ...]

    def reads(self, name: str) -> bool:
        kept = name in self.fields and not self.rewrites(name)
        return kept or any(name in formula.expression.inputs for formula in self.formulas)

    def rewrites(self, name: str) -> bool:
        return any(formula.name == name for formula in self.formulas)

    def apply(self, block: Block, first_row: int, counts: Counts) -> Block:
        block = dict(block)
        for formula in self.formulas:
            block[formula.name] = formula.evaluate(block, first_row)
        return {name: block[name] for name in self.fields}


@dataclass(frozen=True)
class Formula:
    """One `NAME = EXPR`, and the type that its result is stored in."""

    name: str
    expression: Expression
    field: Field

    @classmethod
    def parse(cls, text: str, fields: Mapping[str, Field]) -> Formula:
        name, formula = parse_assignment(text, fields=fields)
        if name in ("episode_ids", "episode_steps"):
            raise UsageError(f"{name} can't be set; set terminals or timeouts, and then run replaycli repair")
        if name in FIXED_DTYPES and FIXED_DTYPES[name].kind == "b":
            expression = Expression.condition(formula, fields)
        else:
            expression = Expression.number(formula, fields) if name in SCALAR_NAMES else Expression(formula, fields)
        old, shape = fields.get(name), expression.field.shape
        if old is not None and not shape and not expression.inputs:
            shape = old.shape
        return cls(name, expression, Field(_stored_dtype(name, expression, old), shape))

    def evaluate(self, block: Block, first_row: int) -> Array:
        """The field's new rows. A value that its dtype can't hold is refused, naming the row."""
        stored = exact = self.expression.evaluate(block, len(block["terminals"]))
        if exact.dtype != self.field.dtype:
            stored, lost = cast_checked(exact, self.field.dtype)
            if lost.any():
                place = tuple(np.argwhere(lost)[0])
                raise InputError(
                    f"{self.name} would be {exact[place]} in row {first_row + place[0]}, which its {stored.dtype} "
                    f"can't hold; use clip(...), or change its type with {exact.dtype}(...)"
                )
        if self.name == "priorities":
            check_priorities(stored, first_row, "use abs(...) or clip(...)")
        if stored.shape[1:] == self.field.shape:
            return stored
        return np.repeat(stored, self.field.size).reshape(len(stored), *self.field.shape)


def _stored_dtype(name: str, expression: Expression, old: Field | None) -> np.dtype[np.generic]:
    """A field keeps its type, unless the expression starts with a cast or gives a wider kind of number."""
    new = expression.field.dtype
    if name in FIXED_DTYPES:
        return FIXED_DTYPES[name]
    cast = _LEADING_CAST.match(expression.text)
    if cast and new.name in (cast[1], cast[1] + "64"):
        return new
    if old is not None and (old.dtype.kind == "f" or (old.dtype.kind in "iu" and new.kind != "f")):
        return old.dtype
    # Learners do arithmetic on rewards and costs.
    return np.promote_types(new, np.float32) if name in ("rewards", "costs") else new


def _plan(buffer: Buffer, texts: list[str], unwanted: list[str], reporter: Reporter) -> SetPlan:
    fields, formulas = dict(buffer.fields), []
    for text in texts:
        formulas.append(formula := Formula.parse(text, fields))
        formula.expression.reported(reporter)
        fields[formula.name] = formula.field
    dropped = [name for one in unwanted for name in members(resolve_name(one, fields), fields)]
    used = [name for formula in formulas for name in (formula.name, *formula.expression.inputs)]
    for now, after in next_partners(fields).items():
        if now in dropped and after not in dropped:
            # The user may be renaming the field, and then its partner has no copy yet.
            if now in used or after in used:
                reporter.warn(f"{after} stays, though its partner {now} is dropped; rename or drop both together")
            else:
                dropped.append(after)
    fields = {name: field for name, field in fields.items() if name not in dropped}
    if found := format_errors(fields):
        raise UsageError(f"the result could not be stored: {'; '.join(found)}")
    return SetPlan(fields, len(buffer), tuple(formulas))


def _intended_changes(buffer: Buffer, plan: SetPlan, rule: str | None) -> list[str]:
    """Which of the partition and the violations the user moves on purpose. Arithmetic on the old costs may not be."""
    new_partition = rule is not None or plan.rewrites("partition") or "partition" in buffer.fields.keys() - plan.fields
    new_costs = plan.rewrites("costs") and not plan.reads("costs")
    return [PARTITION] * new_partition + [VIOLATIONS] * new_costs


def _describe(buffer: Buffer, plan: SetPlan, reporter: Reporter) -> None:
    assigned = {formula.name: formula.field for formula in plan.formulas if formula.name in plan.fields}
    for name, field in assigned.items():
        old = buffer.fields.get(name)
        change = "" if old == field else f" as {field}" + ("" if old is None else f", which was {old}")
        reporter.note(f"{'adding' if old is None else 'rewriting'} {name}{change}")
    if dropped := [name for name in buffer.fields if name not in plan.fields]:
        reporter.note(f"dropping {listed(dropped)}")
    unmarked = "next_known" in dropped and not members("next_observations", assigned)
    if unmarked and (rows := count_placeholders(buffer, reporter)):
        reporter.warn(f"without next_known, the placeholders in {counted(rows, 'row')} pass for real next observations")


def _warn_of_partners(buffer: Buffer, plan: SetPlan, changed: list[str], reporter: Reporter) -> None:
    untouched = [name for name in plan.fields if not plan.rewrites(name)]
    for now, after in next_partners(buffer.fields).items():
        if now in changed and after in untouched:
            reporter.warn(f"{now} changes, but {after} stays as it was; set it too if the two should still chain")
        elif after in changed and now in untouched:
            # This is also how placeholders are filled in.
            reporter.note(f"{after} changes, but {now} stays as it was")


def _dry_run(buffer: Buffer, plan: SetPlan, reporter: Reporter) -> list[str]:
    """Warn of likely mistakes before anything is written, and give the fields that get other values, beyond a cast."""
    for formula in plan.formulas:
        # Placeholders that go back into next observations are still marked as such.
        if not members("next_observations", [formula.name]):
            warn_of_placeholders(buffer, formula.expression, reporter)
    parts = over_shards(buffer, partial(_dry_run_counts, plan), reporter, "reading") if plan.formulas else ()
    counts: Counts = sum(parts, Counter())
    for (what, name), count in sorted(counts.items()):
        if template := DRY_RUN_WARNINGS.get(what):
            reporter.warn(template.format(name=name, rows=counted(count, "row"), values=counted(count, "value")))
    return [name for name in plan.fields if counts["changed", name]]


def _dry_run_counts(plan: SetPlan, buffer: Buffer, rows: range, reporter: Reporter) -> Counts:
    """By field, how often each of the `DRY_RUN_WARNINGS` comes up in these rows, and whether its values change."""
    assigned = [name for name in plan.fields if plan.rewrites(name)]
    used = [*assigned, *(name for formula in plan.formulas for name in formula.expression.inputs)]
    read = [name for name in used if name in buffer.fields]
    counts: Counts = Counter()
    start, open_ends = rows.start, dict.fromkeys(END_FLAGS, np.empty(0, np.int64))
    for given in blocks_in(buffer, rows, [*read, "terminals", "episode_ids"], reporter, "reading"):
        block, ids = dict(given), given["episode_ids"]
        for formula in plan.formulas:
            counts["cast_overflow", formula.name] += formula.expression.count_cast_overflows(block)
            block[formula.name] = formula.evaluate(block, start)
        for name in assigned:
            counts["non_finite", name] += _rows_with_any(~np.isfinite(block[name]))
            if not counts["changed", name]:
                counts["changed", name] = name not in given or not _only_cast(given[name], block[name])
            if name in END_FLAGS:
                counts["early_end", name] += _rows_with_any(block[name][:-1] & ~episode_starts(ids)[1:])
                counts["early_end", name] += _rows_with_any(open_ends[name] == ids[0])
                open_ends[name] = ids[-1:][block[name][-1:]]
        start += len(ids)
    return counts


def _only_cast(old: Array, new: Array) -> bool:
    """Whether the values are the same, but for the rounding of a shorter float."""
    with np.errstate(over="ignore"):
        return np.array_equal(old.astype(new.dtype, copy=False) if new.dtype.kind == "f" else old, new, equal_nan=True)


def _rows_with_any(flags: Array) -> int:
    return int(np.count_nonzero(flags.any(axis=tuple(range(1, flags.ndim)))))
