"""One way to read a file, as it is proposed, scored and completed."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from replaycli.sources.arranging import arranged
from replaycli.sources.facts import Fact, fact
from replaycli.sources.layout import Layout
from replaycli.sources.tables.table import Table


class Reason(NamedTuple):
    text: str
    guessed: bool = False
    """Whether custom alone decides it."""


@dataclass(frozen=True)
class Reading:
    layout: Layout
    table: Table
    """As it was built, before the layout arranges it."""
    habit: float = 0.0
    evidence: float = 0.0
    supported: bool = True
    """False where nothing shows that these are steps at all. Such a reading is offered, but never taken."""
    reasons: Mapping[str, Reason] = field(default_factory=dict)
    """For each column with a role: why."""
    guesses: frozenset[str] = frozenset()
    """The fields of the layout, besides the roles, that custom alone decides."""
    by_position: bool = False
    """Whether the roles come from the slots' order and values, rather than from names."""
    lag: int = 1
    """How many rows on each next state comes again."""
    facts: tuple[Fact, ...] = ()

    @property
    def score(self) -> float:
        return self.habit + self.evidence

    def arranged(self) -> Table:
        return arranged(self.table, self.layout)

    def having(self, habit: float = 0.0, evidence: float = 0.0, *, guess: bool = False, **fields: Any) -> Reading:
        """With other fields in its layout, and what those add to its score."""
        return replace(
            self,
            layout=replace(self.layout, **fields),
            habit=self.habit + habit,
            evidence=self.evidence + evidence,
            guesses=self.guesses | set(fields if guess else ()),
        )

    def with_roles(self, roles: Mapping[str, str]) -> Reading:
        """With other roles for some columns, by label."""
        return self.having(columns=tuple({**dict(self.layout.columns), **roles}.items()))

    def noting(self, kind: str, **data: Any) -> Reading:
        return replace(self, facts=(*self.facts, fact(kind, **data)))
