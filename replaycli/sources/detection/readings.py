"""A reading: one way to read a buffer, which is a layout with its score and the reasons for it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from replaycli.sources.arrangement import arranged
from replaycli.sources.facts import Fact, fact
from replaycli.sources.layout import Layout
from replaycli.sources.tables.table import Table


class Reason(NamedTuple):
    """Why a column has its role."""

    text: str
    guessed: bool = False
    """Whether only the priors decide it, and nothing in the data."""


@dataclass(frozen=True)
class Reading:
    """Detection starts with a bare layout, and each stage returns copies in which more of it is filled in."""

    layout: Layout
    table: Table
    """As it was built, before the layout arranges it."""
    prior: float = 0.0
    evidence: float = 0.0
    """The two parts of the score, in nats: how common such a layout is, and what the data shows for it."""
    supported: bool = True
    """False where nothing shows that these are steps at all. Such a reading is offered, but never taken."""
    reasons: Mapping[str, Reason] = field(default_factory=dict)
    """For each column with a role: why."""
    guesses: frozenset[str] = frozenset()
    """The fields of the layout, besides the roles, that only the priors decide."""
    by_position: bool = False
    """Whether the roles come from the slots' order and values, rather than from names."""
    lag: int = 1
    """Row i's next state is the state of row i + lag."""
    facts: tuple[Fact, ...] = ()

    @property
    def score(self) -> float:
        return self.prior + self.evidence

    def arranged(self) -> Table:
        """The table as the layout arranges it. Each call makes new views, and some layouts need a pass for that."""
        return arranged(self.table, self.layout)

    def with_layout(self, prior: float = 0.0, evidence: float = 0.0, *, guess: bool = False, **fields: Any) -> Reading:
        """A copy with these fields of its layout changed, and `prior` and `evidence` added to its score."""
        return replace(
            self,
            layout=replace(self.layout, **fields),
            prior=self.prior + prior,
            evidence=self.evidence + evidence,
            guesses=self.guesses | set(fields if guess else ()),
        )

    def with_roles(self, roles: Mapping[str, str]) -> Reading:
        """A copy with other roles for some columns, by label."""
        return self.with_layout(columns=tuple({**dict(self.layout.columns), **roles}.items()))

    def with_fact(self, kind: str, **data: Any) -> Reading:
        """A copy with one more fact."""
        return replace(self, facts=(*self.facts, fact(kind, **data)))
