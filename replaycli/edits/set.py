"""`replaycli.set`: a copy of a dataset with fields computed, dropped, renamed or described, or with another card."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from replaycli.arguments import as_list
from replaycli.edits.descriptions import as_typed, edited_card, parse_card_entries, parse_pairs, parse_word_lists
from replaycli.edits.dry_run import dry_run
from replaycli.edits.fields import count_placeholders, with_partners
from replaycli.edits.formulas import Formula
from replaycli.edits.output import Destination, Edited, metadata_with_step, open_rows, save_edit
from replaycli.edits.partition_changes import PARTITION, VIOLATIONS
from replaycli.edits.renaming import with_new_names
from replaycli.edits.set_plan import Changes, SetPlan, plan_changes
from replaycli.errors import UsageError
from replaycli.expressions import Expression
from replaycli.expressions.errors import type_of
from replaycli.expressions.text import shown
from replaycli.padding import ragged_fields
from replaycli.parts import PARTS
from replaycli.reporting import Reporter, counted, listed, operation
from replaycli.schema import members, next_partners
from replaycli.store.buffer import Buffer
from replaycli.store.metadata import Metadata, amend_last_step
from replaycli.store.outdated import without_card_parts, without_scales
from replaycli.store.paths import PathLike, Sources
from replaycli.store.storage import Storage


@operation
def set(
    source: Sources,
    output: PathLike | None = None,
    *,
    assignments: str | Iterable[str] | None = None,
    where: str | None = None,
    drop: str | Iterable[str] | None = None,
    rename: Mapping[str, str] | Iterable[str] | None = None,
    names: Mapping[str, Sequence[str] | None] | Iterable[str] | None = None,
    labels: Mapping[str, Sequence[str] | None] | Iterable[str] | None = None,
    partition: str | None = None,
    meta: Mapping[str, Any] | Iterable[str] | None = None,
    jobs: int | None = None,
    scheduler: str | None = None,
    compression: str | None = None,
    store_once: bool | None = None,
    shard_size: int | str | None = None,
    force: bool = False,
    reporter: Reporter | None = None,
) -> Edited:
    """Carry out each `NAME = EXPR` in turn, in the rows that pass `where`; then the other keywords, in their order.

    `drop` leaves out fields, and `rename` maps old names to new ones. `names` gives a field a name for each dimension,
    and `labels` a text for each code. `partition` is the rule to store, and `meta` has entries for the card. In the
    mappings, None removes; each may also be given as its flag's `KEY=VALUE` texts. A `next_` partner follows its field.
    The output is by default `STEM.set.h5`, and `force=True` replaces an existing one.
    An `output` such as `"out/"` keeps shards as shards, and `jobs` or `scheduler` shares them among Dask workers.
    """
    reporter, entries = reporter or Reporter(), parse_card_entries(meta)
    changes = Changes(
        assignments=as_list(assignments, "assignments"),
        where=where,
        drop=as_list(drop, "--drop"),
        rename=parse_pairs(rename, "--rename", "OLD=NEW"),
        names=parse_word_lists(names, "--names"),
        labels=parse_word_lists(labels, "--labels"),
    )
    if not all(isinstance(new, str) for new in changes.rename.values()):
        raise UsageError(f"--rename takes text for each new name, not {rename!r}")
    if where is not None and not changes.assignments:
        raise UsageError("--where picks the rows that 'NAME = EXPR' changes; to keep some rows, use replaycli filter")
    options = {"assignments": changes.assignments or None, "where": where, "drop": changes.drop or None}
    options |= {flag: as_typed(getattr(changes, flag)) for flag in ("rename", "names", "labels")}
    options |= {"partition": partition, "meta": as_typed(entries)}
    if all(value is None for value in options.values()):
        raise UsageError(
            "say what to change: 'NAME = EXPR', --drop, --rename, --names, --labels, --partition or --meta"
        )
    storage = Storage.asked(compression, store_once)
    destination = Destination.of(source, output, ".set.h5", storage, shard_size, force, by_shard=True)
    with open_rows(source, reporter, jobs, scheduler, rule=partition) as buffer:
        plan = plan_changes(buffer, changes, reporter)
        if partition is not None:
            Expression.rule(partition, plan.fields).reported(reporter)
            if "partition" in plan.fields:
                raise UsageError("the field partition wins over any rule; add --drop partition to use the rule instead")
            reporter.note(f"storing the partition rule `{partition}`")
        _note_assignments(buffer, plan, reporter)
        _note_descriptions(buffer, plan, reporter)
        changed = dry_run(buffer, plan, reporter)
        _warn_of_partners(buffer, plan, changed, reporter)
        metadata = metadata_with_step(buffer, "set", options)
        metadata = replace(metadata, card=edited_card(metadata.card, entries, reporter))
        metadata = _true_of_output(metadata, buffer, plan, changed, entries, reporter)
        if partition is not None:
            metadata = replace(metadata, partition_rule=partition)
        elif metadata.partition_rule != buffer.metadata.partition_rule:
            reporter.note(f"the partition rule is now `{metadata.partition_rule}`")
        plan = replace(plan, intended=_intended_changes(buffer, plan, partition))
        return save_edit(destination, buffer, plan, metadata, reporter)


def _true_of_output(
    metadata: Metadata,
    buffer: Buffer,
    plan: SetPlan,
    changed: list[str],
    given_keys: Collection[str],
    reporter: Reporter,
) -> Metadata:
    """The metadata under the fields' new names, and without what the plan makes untrue."""
    metadata = without_scales(metadata, plan.dropped(buffer.fields), reporter.note)
    paired = with_partners([name for name in changed if name in buffer.fields], buffer.fields)
    metadata = without_scales(metadata, sorted({*changed, *paired}), reporter.warn)
    replaced = [name for name in (*buffer.fields, *plan.fields) if plan.origins.get(name) != name]
    retyped = [name for name, field in plan.fields.items() if buffer.fields.get(name) != field]
    metadata = without_card_parts(metadata, [*changed, *replaced], reporter, retyped=retyped, kept=given_keys)
    if plan.renamed:
        metadata = amend_last_step(metadata, renamed=[[old, new] for new, old in plan.renamed.items()])
    return with_new_names(metadata, plan.origins, plan.assigned_fields)


def _intended_changes(buffer: Buffer, plan: SetPlan, rule: str | None) -> list[str]:
    """Which of the partition and the violations the user moves on purpose. Arithmetic on the old costs may not be."""
    new_partition = rule is not None or plan.rewrites("partition") or "partition" in buffer.fields.keys() - plan.fields
    new_costs = plan.rewrites("costs") and not any(
        "costs" in formula.expression.reads or _scales_cost_parts(formula) for formula in plan.formulas
    )
    return [PARTITION] * new_partition + [VIOLATIONS] * new_costs


def _scales_cost_parts(formula: Formula) -> bool:
    return formula.name == PARTS["costs"] and formula.name in formula.expression.reads


def _note_assignments(buffer: Buffer, plan: SetPlan, reporter: Reporter) -> None:
    assigned = {formula.name: formula.field for formula in plan.formulas if formula.name in plan.origins.values()}
    for name, field in assigned.items():
        old, new = type_of(buffer.fields[name]) if name in buffer.fields else None, type_of(field)
        change = "" if old == new else f" as {new}" + ("" if old is None else f", which was {old}")
        reporter.note(f"{'adding' if old is None else 'rewriting'} {name}{change}")
    if dropped := plan.dropped(buffer.fields):
        reporter.note(f"dropping {listed(dropped)}")
    if plan.renamed:
        reporter.note(f"renaming {listed(f'{old} to {new}' for new, old in plan.renamed.items())}")
    for name, lengths in ragged_fields(buffer.fields).items():
        if lengths in dropped and name not in dropped and not plan.assigns(name):
            reporter.warn(f"without {lengths}, the padding of {name} passes for values")
    unmarked = "next_known" not in plan.fields and not members("next_observations", assigned)
    if unmarked and (rows := count_placeholders(buffer, reporter)):
        reporter.warn(f"without next_known, the placeholders in {counted(rows, 'row')} pass for real next observations")


def _note_descriptions(buffer: Buffer, plan: SetPlan, reporter: Reporter) -> None:
    for attribute in ("names", "labels"):
        groups: dict[tuple[tuple[str, ...], ...], list[str]] = {}
        for name, field in plan.fields.items():
            old, new = (getattr(one, attribute, None) or () for one in (buffer.fields.get(plan.origins[name]), field))
            if old != new:
                groups.setdefault((old, new), []).append(name)
        for (old, new), names in groups.items():
            before = f"; they were {listed(map(shown, old))}" if new[: len(old)] != old else ""
            reporter.note(f"the {attribute} of {listed(names)} are {listed(map(shown, new)) or 'dropped'}{before}")


def _warn_of_partners(buffer: Buffer, plan: SetPlan, changed: list[str], reporter: Reporter) -> None:
    untouched = [name for name in plan.origins.values() if not plan.assigns(name)]
    for now, after in next_partners(buffer.fields).items():
        if now in changed and after in untouched:
            reporter.warn(f"{now} changes, but {after} stays as it was; set it too if the two should still chain")
        elif after in changed and now in untouched:
            # This is also how placeholders are filled in.
            reporter.note(f"{after} changes, but {now} stays as it was")
