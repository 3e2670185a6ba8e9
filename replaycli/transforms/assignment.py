"""Computes fields from expressions, each assignment seeing those before it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from replaycli.errors import InputError, UsageError
from replaycli.expressions import Expression, parse_assignment
from replaycli.schema import FIXED_DTYPES, SCALAR_NAMES, Array, Block, Field
from replaycli.transforms.plan import Plan

_LEADING_CAST = re.compile(r"(bool|int|float|u?int(?:8|16|32|64)|float(?:16|32|64))\s*\(")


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
        exact = self.expression.evaluate(block, len(block["terminals"]))
        with np.errstate(over="ignore"):
            stored = exact.astype(self.field.dtype, copy=False)
        if stored is not exact:
            lost = np.isinf(stored) & np.isfinite(exact) if stored.dtype.kind == "f" else stored != exact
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


@dataclass(frozen=True)
class Assignments(Plan):
    """Fields that are not among the plan's are dropped at the end."""

    formulas: tuple[Formula, ...]

    def reads(self, name: str) -> bool:
        kept = name in self.fields and not self.rewrites(name)
        return kept or any(name in formula.expression.inputs for formula in self.formulas)

    def rewrites(self, name: str) -> bool:
        return any(formula.name == name for formula in self.formulas)

    def apply(self, block: Block, first_row: int) -> Block:
        block = dict(block)
        for formula in self.formulas:
            block[formula.name] = formula.evaluate(block, first_row)
        return {name: block[name] for name in self.fields}


def check_priorities(priorities: Array, first_row: int, way_out: str) -> None:
    if len(wrong := np.flatnonzero(~(np.isfinite(priorities) & (priorities >= 0)))):
        raise InputError(
            f"priorities would be {priorities[wrong[0]]:g} in row {first_row + wrong[0]}, "
            f"but must be finite and not negative; {way_out}"
        )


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
