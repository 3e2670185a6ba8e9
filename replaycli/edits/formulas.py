"""One assignment of `set`: the type that its result is stored in, and its rows."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from replaycli.dtypes import cast_checked
from replaycli.edits.fields import check_priorities
from replaycli.errors import InputError, UsageError
from replaycli.expressions import Expression
from replaycli.expressions.errors import type_of
from replaycli.expressions.names import spelled
from replaycli.labels import CODE, Labels, Recoder, joined_labels, most_labels
from replaycli.schema import FIXED_DTYPES, NUMBERING, SCALAR_NAMES, Array, Block, Field

_LEADING_CAST = re.compile(r"(bool|int|float|u?int(?:8|16|32|64)|float(?:16|32|64))\s*\(")


@dataclass(frozen=True)
class Formula:
    """One `NAME = EXPR`, and the type that its result is stored in."""

    name: str
    expression: Expression
    field: Field
    recoder: Recoder | None = None
    """For text, from the expression's codes to the field's."""

    @classmethod
    def of(cls, name: str, text: str, fields: Mapping[str, Field], old: Field | None) -> Formula:
        """For a field whose type was `old`. Text keeps its codes, and new labels come after the old ones."""
        if name in NUMBERING:
            raise UsageError(f"{name} can't be set; set terminals or timeouts, and then run replaycli repair")
        if name in FIXED_DTYPES and FIXED_DTYPES[name].kind == "b":
            expression = Expression.condition(text, fields)
        else:
            expression = Expression.number(text, fields) if name in SCALAR_NAMES else Expression(text, fields)
        field = expression.field
        if old is not None and not field.shape and not expression.inputs:
            field = replace(field, shape=old.shape, names=old.names)
        if field.labels is None:
            return cls(name, expression, replace(field, dtype=_stored_dtype(name, expression, old)))
        if old is None or old.labels is None:
            return cls(name, expression, field)
        formula = cls(name, expression, replace(field, dtype=old.dtype))
        return formula.with_table(joined_labels([old.labels, field.labels]))

    @property
    def inputs(self) -> list[str]:
        """The fields that `evaluate` reads."""
        return list(self.expression.inputs)

    def with_table(self, labels: Labels) -> Formula:
        """The same text as codes of another table, which has all of its labels."""
        dtype = self.field.dtype if len(labels) <= most_labels(self.field.dtype) else CODE
        recoder = Recoder([self.expression.field.labels or ()], labels)
        return replace(self, field=replace(self.field, dtype=dtype, labels=labels), recoder=recoder)

    def for_some_rows(self, old: Field | None, condition: str) -> Formula:
        """The formula where the other rows keep what they had, in a field of the type `old`."""
        if old is None:
            choice = f"{spelled(self.name)} = where({condition}, {self.expression.text}, OTHERWISE)"
            raise UsageError(f"with --where, the new field {self.name} would lack the other rows; write {choice}")
        if old.shape != self.field.shape or (old.labels is None) != (self.field.labels is None):
            raise UsageError(
                f"with --where, {self.name} would be {type_of(self.field)} in some rows, and {type_of(old)} in the rest"
            )
        return replace(
            self, field=replace(self.field, names=old.names if self.field.names in (None, old.names) else None)
        )

    def operands(self, block: Block, chosen: Array | None) -> Block:
        """What the expression reads of a block: all of it, or the rows with the `chosen` positions."""
        return block if chosen is None else {name: block[name][chosen] for name in self.expression.inputs}

    def evaluate(self, block: Block, first_row: int, chosen: Array | None = None) -> Array:
        """The field's new rows, of which only those at `chosen` change, if that is given."""
        rows = len(block["terminals"] if chosen is None else chosen)
        exact = self.expression.evaluate(self.operands(block, chosen), rows)
        if self.recoder is None:
            stored = self._cast(exact, first_row, chosen)
        else:
            stored = self.recoder.recoded(exact).astype(self.field.dtype, copy=False)
        if stored.shape[1:] != self.field.shape:
            stored = np.repeat(stored, self.field.size).reshape(rows, *self.field.shape)
        if chosen is not None:
            whole = block[self.name].copy()
            # The values that go need not fit the new type.
            whole[chosen] = 0
            whole = self._cast(whole, first_row, None)
            whole[chosen], stored = stored, whole
        if self.name == "priorities":
            check_priorities(stored, first_row, "use abs(...) or clip(...)")
        return stored

    def _cast(self, exact: Array, first_row: int, chosen: Array | None) -> Array:
        """A value that the field's dtype can't hold is refused, naming the row."""
        if exact.dtype == self.field.dtype:
            return exact
        stored, lost = cast_checked(exact, self.field.dtype)
        if lost.any():
            place = tuple(np.argwhere(lost)[0])
            row = first_row + (place[0] if chosen is None else chosen[place[0]])
            raise InputError(
                f"{self.name} would be {exact[place]} in row {row}, which its {stored.dtype} "
                f"can't hold; use clip(...), or change its type with {exact.dtype}(...)"
            )
        return stored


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
