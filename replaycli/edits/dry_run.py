"""The pass in which `set` tries its plan on the fields that it changes, to warn before anything is written."""

from collections import Counter
from functools import partial

import numpy as np

from replaycli.edits.fields import outside_table, warn_of_unknowns
from replaycli.edits.output_checks import OutputChecks, report_counts
from replaycli.edits.part_formulas import Follower
from replaycli.edits.plan import Counts
from replaycli.edits.set_plan import SetPlan
from replaycli.errors import InputError
from replaycli.reporting import Reporter, counted
from replaycli.schema import Array, Block, members
from replaycli.store.buffer import Buffer
from replaycli.store.sharding.tasks import blocks_in, over_shards


def dry_run(buffer: Buffer, plan: SetPlan, reporter: Reporter) -> list[str]:
    """Warn of likely mistakes, and give the old names of the fields that get other values, beyond a cast."""
    if not (plan.formulas or plan.fittings or plan.labelled):
        return []
    if plan.where is not None:
        warn_of_unknowns(buffer, plan.where, reporter)
    for formula in (one for one in plan.formulas if not isinstance(one, Follower)):
        # Placeholders that go back into next observations are still marked as such.
        is_next = bool(members("next_observations", [formula.name]))
        warn_of_unknowns(buffer, formula.expression, reporter, placeholders=not is_next)
    counts: Counts = sum(over_shards(buffer, partial(_counts, plan), reporter, "reading"), Counter())
    if plan.where is not None:
        if not (rows := counts["chosen", ""]):
            reporter.warn(f"--where `{plan.where.text}` matches no row of {buffer.path}")
        else:
            reporter.note(f"--where matches {rows:,} of {counted(len(buffer), 'row')}")
    report_counts(counts, reporter)
    return [name for name in plan.assigned_fields if counts["changed", name]]


def _counts(plan: SetPlan, buffer: Buffer, rows: range, reporter: Reporter) -> Counts:
    """By field, how often each of the `WARNINGS` comes up in these rows, and whether its values change."""
    assigned = [old for old in plan.origins.values() if plan.assigns(old)]
    reread = [*(formula.name for formula in plan.fittings if formula.recoder is None), *plan.labelled]
    made = [
        new for new, old in plan.origins.items() if old in assigned or any(new == one.name for one in plan.fittings)
    ]
    checks = OutputChecks(plan.fields, made, reread)
    used = [*plan.inputs, *(plan.origins[name] for name in (*reread, *checks.inputs))]
    read = [name for name in (*used, "terminals", "episode_ids") if name in buffer.fields]
    counts: Counts = Counter()
    plan = plan.reading(buffer, rows)
    start = rows.start
    for given in blocks_in(buffer, rows, read, reporter, "reading"):
        block, ids, chosen = dict(given), given["episode_ids"], plan.chosen_rows(given, start)
        counts["chosen", ""] += len(ids if chosen is None else chosen)
        for formula, stage in zip(plan.formulas, plan.stages[1:], strict=True):
            operands = stage.beside(block, start)
            overflows = formula.expression.count_cast_overflows(formula.operands(operands, chosen))
            counts["cast_overflow", formula.name] += overflows
            block[formula.name] = formula.evaluate(operands, start, chosen)
        for name in assigned:
            if not counts["changed", name]:
                counts["changed", name] = name not in given or not _only_cast(given[name], block[name])
        output = plan.fitted(block, start)
        checks.count(output, ids, counts)
        _check_codes(plan, output, start)
        start += len(ids)
    return counts


def _check_codes(plan: SetPlan, block: Block, first_row: int) -> None:
    for name in plan.labelled:
        codes, count = block[name], len(plan.fields[name].labels or ())
        if len(outside := np.argwhere(outside_table(codes, count))):
            raise InputError(
                f"{name} is {codes[tuple(outside[0])]} in row {first_row + outside[0][0]}, but its "
                f"{counted(count, 'label')} name only the codes from 0 to {count - 1}; give --labels one for each code"
            )


def _only_cast(old: Array, new: Array) -> bool:
    """Whether the values are the same, but for the rounding of a shorter float."""
    with np.errstate(over="ignore"):
        return np.array_equal(old.astype(new.dtype, copy=False) if new.dtype.kind == "f" else old, new, equal_nan=True)
