"""The plan of `set`: assignments, then the fields that stay under their new names, then what makes those fit."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from replaycli.edits.descriptions import WordLists, check_takes_text, described
from replaycli.edits.fields import with_partners
from replaycli.edits.formulas import Formula
from replaycli.edits.part_formulas import follower
from replaycli.edits.plan import Counts, Plan
from replaycli.edits.renaming import Origins, origins_after
from replaycli.errors import ExpressionError, UsageError
from replaycli.expressions import Expression, parse_assignment, resolve_name
from replaycli.expressions.names import full_name, spelled
from replaycli.labels import joined_labels, partner_groups
from replaycli.padding import marks_of
from replaycli.reporting import Reporter, listed
from replaycli.schema import SCALAR_NAMES, Array, Block, Field, format_errors, members, next_partners
from replaycli.store.buffer import Buffer
from replaycli.store.derived import Derived, Read

# A row's neighbours are often wanted too. To work out each apart would multiply the work with each assignment.
MARGIN = 4


@dataclass(frozen=True)
class Changes:
    """What `set` is asked to do to the fields, with names as they were typed."""

    assignments: list[str]
    where: str | None
    drop: list[str]
    rename: Mapping[str, str]
    names: WordLists
    labels: WordLists


@dataclass(frozen=True)
class SetPlan(Plan):
    """Computes the formulas in turn, each seeing those before it. Each output field is then taken from its origin."""

    where: Expression | None
    formulas: tuple[Formula, ...]
    assigned_fields: Mapping[str, Field]
    """The fields after the formulas, before any is dropped or renamed."""
    origins: Origins
    fittings: tuple[Formula, ...]
    """Formulas on the output's names, which give a field the type of its new role, or its partner's table."""
    labelled: tuple[str, ...]
    """The output's fields whose codes must be found in a table that the user gave."""
    stages: tuple[Derived, ...] = ()
    """While it is `reading`: the rows as `where` sees them, and then as each formula does."""

    @property
    def renamed(self) -> Origins:
        return {new: old for new, old in self.origins.items() if new != old}

    @property
    def inputs(self) -> list[str]:
        """The fields, by their old names, that the assignments read. Some may be made by earlier ones."""
        names = [name for formula in self.formulas for name in (*formula.inputs, *formula.expression.reads)]
        return names if self.where is None else [*names, *self.where.reads, *(one.name for one in self.formulas)]

    def dropped(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if name not in self.origins.values()]

    def assigns(self, name: str) -> bool:
        return any(formula.name == name for formula in self.formulas)

    def reads(self, name: str) -> bool:
        return (name in self.origins.values() and not self.assigns(name)) or name in self.inputs

    def rewrites(self, name: str) -> bool:
        return name in self.renamed or any(formula.name == name for formula in (*self.formulas, *self.fittings))

    def reading(self, buffer: Buffer, rows: range) -> SetPlan:
        stages = [Derived.of(buffer, [self.where] if self.where else [], rows)]
        read: Read = stages[0].read
        for formula in self.formulas:
            stages.append(Derived(read, rows, [formula.expression]))
            read = _Assigned(formula, self.where, stages[0], stages[-1]).read
        return replace(self, stages=tuple(stages))

    def chosen_rows(self, block: Block, first_row: int) -> Array | None:
        """The positions of the rows that the assignments change, or None for all."""
        if self.where is None:
            return None
        return np.flatnonzero(self.where.evaluate(self.stages[0].beside(block, first_row), len(block["terminals"])))

    def apply(self, block: Block, first_row: int, counts: Counts) -> Block:
        block, chosen = dict(block), self.chosen_rows(block, first_row)
        for formula, stage in zip(self.formulas, self.stages[1:], strict=True):
            block[formula.name] = formula.evaluate(stage.beside(block, first_row), first_row, chosen)
        return self.fitted(block, first_row)

    def fitted(self, assigned: Block, first_row: int) -> Block:
        """The output's fields, or as many as a block has after the assignments."""
        block = {new: assigned[old] for new, old in self.origins.items() if old in assigned}
        for formula in self.fittings:
            block[formula.name] = formula.evaluate(block, first_row)
        return block


class _Assigned:
    """The rows after a formula, for later calls. `given` has them as they were at first, and `before` before this."""

    def __init__(self, formula: Formula, where: Expression | None, given: Derived, before: Derived) -> None:
        self._formula, self._where, self._given, self._before = formula, where, given, before
        self._rows, self._values = range(0), formula.field.empty(0)

    def read(self, start: int, stop: int, names: list[str]) -> Block:
        block = self._before.read(start, stop, [name for name in names if name != self._formula.name])
        if self._formula.name in names:
            if start < self._rows.start or stop > self._rows.stop:
                self._work_out(max(start - MARGIN, self._given.rows.start), min(stop + MARGIN, self._given.rows.stop))
            block[self._formula.name] = self._values[start - self._rows.start : stop - self._rows.start]
        return block

    def _work_out(self, start: int, stop: int) -> None:
        formula, where = self._formula, self._where
        block = self._before.read(start, stop, [*formula.inputs, "terminals", *[formula.name] * bool(where)])
        chosen = None if where is None else np.flatnonzero(self._given.evaluate(where, start, stop))
        self._rows, self._values = range(start, stop), formula.evaluate(block, start, chosen)


def plan_changes(buffer: Buffer, changes: Changes, reporter: Reporter) -> SetPlan:
    """Checks all that can be checked without reading a row, and then takes any statistics of the dataset."""
    fields, formulas = _described_early(buffer.fields, changes), []
    where = None if changes.where is None else Expression.condition(changes.where, fields).reported(reporter)
    assigned = [parse_assignment(text, fields=fields)[0] for text in changes.assignments]
    for assignment in changes.assignments:
        name, text = parse_assignment(assignment, fields=fields)
        formula = Formula.of(name, text, fields, fields.get(name))
        formulas.append(formula if where is None else formula.for_some_rows(fields.get(name), where.text))
        formula.expression.reported(reporter)
        fields[name] = formulas[-1].field
        if (second := follower(name, assigned, fields, buffer, reporter)) is not None:
            reporter.note(f"{second.name} follows {name}")
            formulas.append(second)
            fields[second.name] = second.field
    kept = _without_dropped(fields, changes.drop, formulas, reporter)
    origins = origins_after(changes.rename, kept)
    output = {new: kept[old] for new, old in origins.items()}
    touched = [new for new, old in origins.items() if new != old or any(old == one.name for one in formulas)]
    roles = [Formula.of(new, new, output, None) for new in SCALAR_NAMES if origins.get(new, new) != new]
    output = described(output | {one.name: one.field for one in roles}, changes.names, changes.labels)
    output, recodings = _alike_with_partners(output, touched)
    for name in touched:
        if output[name].labels is not None:
            check_takes_text(name)
    if found := format_errors(output):
        raise UsageError(f"the result could not be stored: {'; '.join(found)}")
    labelled = with_partners([resolve_name(name, output) for name, words in changes.labels.items() if words], output)
    plan = SetPlan(output, len(buffer), where, tuple(formulas), fields, origins, (*roles, *recodings), tuple(labelled))
    for stage in plan.reading(buffer, range(len(buffer))).stages:
        stage.measure(reporter)
    return plan


def _described_early(fields: Mapping[str, Field], changes: Changes) -> dict[str, Field]:
    """With the names and labels of those fields that nothing else changes, so that expressions can use them."""
    busy = [parse_assignment(text, fields=fields)[0] for text in changes.assignments]
    busy += [full_name(name, fields) for pair in changes.rename.items() for name in pair]
    changing = with_partners([name for one in busy for name in members(one, fields)], fields)

    def is_settled(typed: str) -> bool:
        with suppress(ExpressionError):
            return changing.keys().isdisjoint(members(resolve_name(typed, fields), fields))
        return False

    names, labels = ({key: own[key] for key in filter(is_settled, own)} for own in (changes.names, changes.labels))
    return described(fields, names, labels)


def _without_dropped(
    fields: Mapping[str, Field], unwanted: list[str], formulas: list[Formula], reporter: Reporter
) -> dict[str, Field]:
    dropped = [name for one in unwanted for name in members(resolve_name(one, fields), fields)]
    used = [name for formula in formulas for name in (formula.name, *formula.expression.reads)]
    for now, after in next_partners(fields).items():
        if now in dropped and after not in dropped:
            # The user may be renaming the field, and then its partner has no copy yet.
            if now in used or after in used:
                reporter.warn(f"{after} stays, though its partner {now} is dropped; rename or drop both together")
            else:
                dropped.append(after)
    marks = {mark: name for name in dropped for mark in marks_of(name, fields) if mark not in dropped}
    for mark, name in marks.items():
        if any(formula.name == mark or _may_copy(formula, name, fields) for formula in formulas):
            reporter.note(f"{mark} stays, though {name} is dropped; --rename moves a field with its lengths and flag")
        else:
            dropped.append(mark)
    return {name: field for name, field in fields.items() if name not in dropped}


def _may_copy(formula: Formula, name: str, fields: Mapping[str, Field]) -> bool:
    """Whether a formula may take over a field's fillers, and so still need what marks them."""
    is_like = formula.field.shape[:1] == fields[name].shape[:1]
    return name in (*formula.inputs, *formula.expression.reads) and is_like and formula.name not in SCALAR_NAMES


def _alike_with_partners(fields: Mapping[str, Field], touched: list[str]) -> tuple[dict[str, Field], list[Formula]]:
    """The fields with one table and one list of names among partners, and the formulas that recode for that."""
    result, recodings = dict(fields), []
    for group in (group for group in partner_groups(fields) if set(group) & set(touched)):
        base, family = group[0], {name: fields[name] for name in group}
        tables = {name: field.labels for name, field in family.items() if field.labels is not None}
        if tables and (numbers := family.keys() - tables):
            raise UsageError(
                f"{listed(tables)} would be text, and its partner {listed(numbers)} numbers; set or drop that too"
            )
        shared = joined_labels(tables.values()) if tables else None
        agree = all(field.names in (None, fields[base].names) for field in family.values())
        for name in family:
            if shared is not None and tables[name] != shared:
                recodings.append(Formula.of(name, spelled(name), fields, None).with_table(shared))
                result[name] = recodings[-1].field
            result[name] = replace(result[name], names=fields[base].names if agree else None)
    return result, recodings
