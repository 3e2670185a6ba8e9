"""Counts the rows that an edit takes into or out of the partition, and the violations, and says so."""

from __future__ import annotations

import shlex
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from replaycli.errors import ExpressionError
from replaycli.expressions import Expression
from replaycli.reporting import Reporter, counted
from replaycli.schema import DEFAULT_PARTITION_RULE, Block, Field
from replaycli.store.buffer import Buffer
from replaycli.transforms.plan import Counts, Plan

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
