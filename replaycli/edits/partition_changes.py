"""Counts the rows that an edit moves into or out of the partition and the set of violations, and reports them."""

import shlex
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from replaycli.edits.plan import Counts, Plan
from replaycli.errors import ExpressionError
from replaycli.expressions import Expression
from replaycli.reporting import Reporter, counted
from replaycli.schema import DEFAULT_PARTITION_RULE, Block, Field, partition_rule_of
from replaycli.store.buffer import Buffer

PARTITION = "the partition"
VIOLATIONS = "the set of violations"


@dataclass(frozen=True)
class WatchedRule:
    """The rule that marks the partition or the violations in an edit's input, and the one that does in its output."""

    title: str
    before: Expression
    after: Expression
    redefined: bool
    """Whether the two can differ on the same values."""

    def count(self, given: Block, made: Block, counts: Counts) -> None:
        """Add to `counts` the rows that were marked in an input block, and those that joined or left in its output."""
        rows = len(given["terminals"])
        # A rule can fail on some rows, as by overflowing. That is for whoever uses the rule to hear.
        with suppress(ExpressionError):
            was = self.before.evaluate(given, rows)
            counts["marked", self.title] += int(np.count_nonzero(was))
            if self.redefined or any(given[name] is not made[name] for name in self.after.inputs):
                now = self.after.evaluate(made, rows)
                counts["joined", self.title] += int(np.count_nonzero(now & ~was))
                counts["left", self.title] += int(np.count_nonzero(was & ~now))


def watched_rules(buffer: Buffer, plan: Plan, stored_rule: str | None) -> list[WatchedRule]:
    """The rules whose rows this plan could change, given the rule that the output stores. A selection changes none."""
    if plan.rows != len(buffer):
        return []
    rules = {PARTITION: (buffer.partition_rule, partition_rule_of(plan.fields, stored_rule or DEFAULT_PARTITION_RULE))}
    if rules[PARTITION] != (DEFAULT_PARTITION_RULE,) * 2:
        rules[VIOLATIONS] = (DEFAULT_PARTITION_RULE,) * 2
    found = []
    for title, (old, new) in rules.items():
        before, after = condition_or_none(old, buffer.fields), condition_or_none(new, plan.fields)
        if before and after:
            redefined = old != new or any(
                _words(buffer.fields[name]) != _words(plan.fields[name])
                for name in after.inputs
                if name in buffer.fields
            )
            if redefined or any(map(plan.rewrites, after.inputs)):
                found.append(WatchedRule(title, before, after, redefined))
    return found


def _words(field: Field) -> tuple[object, object]:
    return field.labels, field.names


def report_changes(
    watched: Collection[WatchedRule], counts: Counts, intended: Collection[str], reporter: Reporter
) -> None:
    """A warning for each set whose rows changed, or a note if its title is among those that the user `intended`."""
    for title, rule in {one.title: one.after.text for one in watched}.items():
        marked, joined, left = (counts[what, title] for what in ("marked", "joined", "left"))
        if not joined and not left:
            continue
        message = (
            f"{title} (`{rule}`) goes from {counted(marked, 'row')} to {marked + joined - left:,}: "
            f"{joined:,} in and {left:,} out"
        )
        if title in intended or (rule == DEFAULT_PARTITION_RULE and VIOLATIONS in intended):
            reporter.note(message)
        elif title == PARTITION and all(one.before.text == rule for one in watched if one.title == title):
            pin = shlex.quote(f"partition = {rule}")
            reporter.warn(f"{message}; to keep its rows, first mark them in the input: replaycli set FILE {pin}")
        else:
            reporter.warn(message)


def condition_or_none(rule: str | None, fields: Mapping[str, Field]) -> Expression | None:
    """None if there is no rule, or it does not fit these fields."""
    try:
        return None if rule is None else Expression.rule(rule, fields)
    except ExpressionError:
        return None
