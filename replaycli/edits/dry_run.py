"""The pass in which `set` tries its plan on the fields that it changes, to warn before anything is written."""

from collections import Counter
from functools import partial

import numpy as np

from replaycli.edits.fields import outside_table, shows_absence, warn_of_fillers, warn_of_placeholders
from replaycli.edits.part_formulas import Follower
from replaycli.edits.plan import Counts
from replaycli.edits.set_plan import SetPlan
from replaycli.edits.wholes import unmade_rows
from replaycli.episodes.succession import episode_starts
from replaycli.errors import InputError
from replaycli.padding import is_real, marks_of, out_of_range, ragged_fields
from replaycli.parts import PARTS, parts_in
from replaycli.reporting import Reporter, counted
from replaycli.schema import Array, Block, known_flag, members, rows_with
from replaycli.stats.fillers import is_filler
from replaycli.store.buffer import Buffer
from replaycli.store.sharding.tasks import blocks_in, over_shards

END_FLAGS = ("terminals", "timeouts")
WARNINGS = {
    "cast_overflow": (
        "the cast for {name} can't hold {values}, and gives its limit for each, or 0 for NaN; "
        "cast to a wider type, or use clip(...) or where(...) inside it"
    ),
    "non_finite": "{name} is NaN or infinite in {rows} of the result",
    "early_end": (
        "{name} is true in {rows} in the middle of an episode, whose ids and steps stay as they were; "
        "replaycli repair --mend inner_flags numbers the episodes anew"
    ),
    "filler": "{name} is absent in {rows}, whose filler of 0 now passes for a value",
    "unmade": (
        "{parts} no longer makes {name} in {rows}; assign to {parts} alone, which {name} then follows, "
        "or add --drop {parts}"
    ),
    "lengths": "the lengths of {name} are negative or beyond its width in {rows}; set them too",
    "padding": "{name} is not zero in the padding of {rows}; its lengths still say which values are real",
}


def dry_run(buffer: Buffer, plan: SetPlan, reporter: Reporter) -> list[str]:
    """Warn of likely mistakes, and give the old names of the fields that get other values, beyond a cast."""
    if not (plan.formulas or plan.fittings or plan.labelled):
        return []
    if plan.where is not None:
        warn_of_placeholders(buffer, plan.where, reporter)
    for formula in (one for one in plan.formulas if not isinstance(one, Follower)):
        # Placeholders that go back into next observations are still marked as such.
        if members("next_observations", [formula.name]):
            warn_of_fillers(buffer, formula.expression, reporter)
        else:
            warn_of_placeholders(buffer, formula.expression, reporter)
    counts: Counts = sum(over_shards(buffer, partial(_counts, plan), reporter, "reading"), Counter())
    if plan.where is not None:
        if not (rows := counts["chosen", ""]):
            reporter.warn(f"--where `{plan.where.text}` matches no row of {buffer.path}")
        else:
            reporter.note(f"--where matches {rows:,} of {counted(len(buffer), 'row')}")
    report_counts(counts, reporter)
    return [name for name in plan.assigned_fields if counts["changed", name]]


def report_counts(counts: Counts, reporter: Reporter) -> None:
    """Give those of the `WARNINGS` that were counted."""
    for (what, name), count in sorted(counts.items()):
        if count and (template := WARNINGS.get(what)):
            amounts = {"rows": counted(count, "row"), "values": counted(count, "value")}
            reporter.warn(template.format(name=name, parts=PARTS.get(name), **amounts))


def inner_flags(flags: Array, ids: Array) -> int:
    """How many of some rows have the flag, though their episode goes on among them."""
    return rows_with_any(flags[:-1] & ~episode_starts(ids)[1:])


def _counts(plan: SetPlan, buffer: Buffer, rows: range, reporter: Reporter) -> Counts:
    """By field, how often each of the `WARNINGS` comes up in these rows, and whether its values change."""
    assigned = [old for old in plan.origins.values() if plan.assigns(old)]
    reread = [*(formula.name for formula in plan.fittings if formula.recoder is None), *plan.labelled]
    filled = [name for name in reread if not shows_absence(plan.fields[name])]
    flags = {name: flag for name in filled if (flag := known_flag(name, plan.fields))}
    made = [
        new for new, old in plan.origins.items() if old in assigned or any(new == one.name for one in plan.fittings)
    ]
    wholes = {whole: parts for whole, parts in parts_in(plan.fields).items() if {whole, parts} & {*made}}
    ragged = {name: lengths for name, lengths in ragged_fields(plan.fields).items() if {name, lengths} & {*made}}
    marked = [one for name in (*wholes.values(), *ragged) for one in (name, *marks_of(name, plan.fields))]
    used = [*plan.inputs, *(plan.origins[name] for name in (*made, *reread, *flags.values(), *wholes, *marked))]
    read = [name for name in (*used, "terminals", "episode_ids") if name in buffer.fields]
    counts: Counts = Counter()
    plan = plan.reading(buffer, rows)
    start, open_ends = rows.start, dict.fromkeys(END_FLAGS, np.empty(0, np.int64))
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
        for name in made:
            counts["non_finite", name] += rows_with_any(~np.isfinite(output[name]))
            if name in END_FLAGS:
                counts["early_end", name] += inner_flags(output[name], ids)
                counts["early_end", name] += rows_with_any(open_ends[name] == ids[0])
                open_ends[name] = ids[-1:][output[name][-1:]]
        for name, flag in flags.items():
            counts["filler", name] += rows_with_any(is_filler(output[name] != 0, output[flag]))
        for name in wholes:
            counts["unmade", name] += rows_with_any(unmade_rows(name, output, plan.fields))
        for name, lengths in ragged.items():
            counts["lengths", name] += rows_with_any(out_of_range(output[name], output[lengths]))
            counts["padding", name] += rows_with_any((output[name] != 0) & ~is_real(output[name], output[lengths]))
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


def rows_with_any(flags: Array) -> int:
    return int(np.count_nonzero(rows_with(flags)))
