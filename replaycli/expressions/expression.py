"""An expression that has been checked against some fields, ready to run on blocks of their rows."""

from __future__ import annotations

import reprlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from replaycli.errors import UsageError
from replaycli.expressions.builder import Builder
from replaycli.expressions.errors import SpanError, type_of
from replaycli.expressions.names import spelled, with_backticks_hint
from replaycli.expressions.parsing import SyntaxTree
from replaycli.expressions.terms import BOOL, Term
from replaycli.reporting import Reporter
from replaycli.schema import Array, Field

WORKING_VALUES = 1 << 21
"""A block is evaluated in runs of rows whose intermediate results hold about this many values in all."""
STORED = "a stored rule must hold for any choice of rows; replaycli set FILE 'partition = EXPR' marks them in a field"
LIVE = "those of a live buffer are still to come, and may be evicted; use it on the file, as with replaycli filter"


class Call(NamedTuple):
    """A `Step`, with an operand that can be evaluated. One over the whole dataset keeps its value in `statistics`."""

    kind: str
    direction: int
    parameter: float
    operand: Expression
    field: Field
    statistics: dict[str, Array]


class Expression:
    """A formula over one row's fields. Any fault in its syntax, names, indices or shapes is raised on construction.

    `inputs` names what a block must hold: fields, and any `calls` that look beyond one row, which `store/derived.py`
    works out. `reads` has all the fields behind those. For an expression about episodes, `rows` has the rows' fields.
    `field` gives the dtype and row shape of its result, with `labels` if that
    is text, and `names` if its dimensions still have them. Texts are looked up once, so a table that has grown needs a
    new expression. `source` is the field that it is, or from which it only picks by constant indices, as `obs[0]` does.
    """

    def __init__(self, text: str, fields: Mapping[str, Field], rows: Mapping[str, Field] | None = None) -> None:
        self.check_text(text)
        self.text = text
        self.fields, self._rows = dict(fields), rows
        self._statistics: dict[str, Array] = {}
        try:
            tree = SyntaxTree(text, {**(rows or {}), **fields})
            builder = Builder(tree, self.fields, rows)
            with np.errstate(all="ignore"):
                root = builder.term(tree.root)
        except SpanError as error:
            raise with_backticks_hint(error, text, fields).explain(text, fields) from None
        self._warnings, self._notes, self._mentions = builder.warnings, builder.notes, builder.mentions
        self.calls: dict[str, Call] = {}
        """By name, each after those that it takes from."""
        self._take(root)
        inputs = [*self.inputs, *(name for call in self.calls.values() for name in call.operand.inputs)]
        self.reads = tuple(name for name in dict.fromkeys(inputs) if name not in self.calls)

    @staticmethod
    def check_text(text: object) -> None:
        """All that can be checked while the fields are not known."""
        if not isinstance(text, str):
            raise UsageError(f"an expression must be text, such as 'costs > 0', not {reprlib.repr(text)}")

    def _take(self, root: Term) -> None:
        """Become the expression of one term. Each call's operand is such a copy, which shares the text and `calls`."""
        terms = list(root.walk())
        self._root, self.field = root, root.field
        self.types = {term.name: term.field for term in terms if term.name is not None}
        self.inputs: tuple[str, ...] = tuple(self.types)
        self.source = source if (source := root.name or root.part_of) in self.fields else None
        self._run_rows = max(1, WORKING_VALUES // sum(term.field.size for term in terms))
        for name, step, field in ((term.name, term.step, term.field) for term in terms):
            if name and step and name not in self.calls:
                operand = object.__new__(Expression)
                vars(operand).update(vars(self))
                operand._take(step.operand)
                self.calls[name] = Call(step.kind, step.direction, step.parameter, operand, field, self._statistics)

    @classmethod
    def rule(cls, text: str, fields: Mapping[str, Field], why: str = STORED) -> Expression:
        """A `condition` that must not look beyond its row, for this reason."""
        expression = cls.condition(text, fields)
        if step := next((term.step for term in expression._root.walk() if term.step), None):
            raise SpanError(f"this needs other rows, but {why}", step.span).explain(text, fields)
        return expression

    @classmethod
    def condition(cls, text: str, fields: Mapping[str, Field], rows: Mapping[str, Field] | None = None) -> Expression:
        """An expression that is true or false for each row. It evaluates to bool, of shape (N,)."""
        expression = cls(text, fields, rows)
        is_flag = expression.field.dtype == BOOL
        if not is_flag and expression.field.size == 1:
            problem = f"expected true or false, but this is {type_of(expression.field)}; use a comparison, such as "
            problem += "> 0" if expression.field.labels is None else "== 'text'"
            raise SpanError(problem).explain(text, fields)
        hint = "wrap it in any(...) or all(...)" if is_flag else "use a comparison inside any(...) or all(...)"
        return expression._one_a_row("true or false", hint)

    @classmethod
    def number(cls, text: str, fields: Mapping[str, Field]) -> Expression:
        """An expression with one number or flag for each row. It evaluates to (N,). `single` also takes text."""
        expression = cls.single(text, fields)
        if expression.field.labels is not None:
            raise SpanError("expected a number, but this is text; int(...) gives its codes").explain(text, fields)
        return expression

    @classmethod
    def single(cls, text: str, fields: Mapping[str, Field]) -> Expression:
        """As `number`, but it may also be one text for each row."""
        return cls(text, fields)._one_a_row("number", "pick one with an index, or use norm(...), sum(...) or max(...)")

    @cached_property
    def warnings(self) -> tuple[str, ...]:
        """A sentence for each part that is valid but likely a mistake."""
        return tuple(dict.fromkeys(worded() for worded in self._warnings))

    def reported(self, reporter: Reporter) -> Expression:
        """Itself, once the reporter has heard its warnings. Commands call this on each expression they take."""
        for note in dict.fromkeys(self._notes):
            reporter.note(note)
        for warning in self.warnings:
            reporter.warn(warning)
        return self

    def renamed(self, names: Mapping[str, str]) -> str:
        """Its text, with these fields under their new names."""
        text = self.text
        for (start, end), name in sorted(self._mentions.items(), reverse=True):
            if name in names:
                text = text[:start] + spelled(names[name]) + text[end:]
        return text

    def evaluate(self, block: Mapping[str, Array], rows: int | None = None) -> Array:
        """The result for each row of `block`, as a new array of shape (N, *field.shape).

        The block needs only the fields in `inputs`. `rows` gives N to a constant expression, whose block may be empty.
        """
        with self.explaining():
            arrays = {name: self._input(name, block) for name in self.inputs}
            result = self._root.field.empty(_count_rows(arrays, block, rows))
            with np.errstate(all="ignore"):
                for start in range(0, len(result), self._run_rows):
                    run = slice(start, start + self._run_rows)
                    result[run] = self._root.evaluate({name: array[run] for name, array in arrays.items()})
        return result.reshape(len(result), *self.field.shape)

    def evaluate_one(self, block: Mapping[str, Array]) -> bool:
        """A condition on a block of one row whose types are known to be right, at a fraction of `evaluate`'s cost."""
        try:
            with np.errstate(all="ignore"):
                return bool(self._root.evaluate(block))
        except SpanError as error:
            raise error.explain(self.text, self.fields) from None

    def count_cast_overflows(self, block: Mapping[str, Array]) -> int:
        """If the whole expression is a cast to integers, how many values of the block don't fit, or are NaN."""
        if not self._root.casts or self.field.dtype.kind not in "iu" or not self._root.operands:
            return 0
        limits = np.iinfo(self.field.dtype)
        with self.explaining(), np.errstate(all="ignore"):
            exact = np.trunc(self._root.operands[0].evaluate(block).astype(np.float64))
        return int(np.count_nonzero(~((exact >= float(limits.min)) & (exact <= float(limits.max)))))

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """Make an error that the rows bring out into one that shows this expression."""
        try:
            yield
        except SpanError as error:
            raise error.explain(self.text, self.fields) from None

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.field = state["field"]
        self._statistics.update(state.get("statistics", {}))

    def __reduce__(self) -> tuple[Any, ...]:
        # Terms hold closures, which can't be pickled, so the text is parsed again.
        return type(self), (self.text, self.fields, self._rows), {"field": self.field, "statistics": self._statistics}

    def __repr__(self) -> str:
        return f"Expression({self.text!r})"

    def _one_a_row(self, what: str, hint: str) -> Expression:
        if self.field.size != 1:
            problem = f"expected one {what} a row, but this is {type_of(self.field)}; {hint}"
            raise SpanError(problem).explain(self.text, self.fields)
        self.field = Field(self.field.dtype, labels=self.field.labels)
        return self

    def _input(self, name: str, block: Mapping[str, Array]) -> Array:
        if name not in block:
            raise SpanError(f"the rows to evaluate lack {name}")
        array, field = np.asarray(block[name]), self.types[name]
        if array.ndim == 0 or array.shape[1:] != field.shape or not np.can_cast(array.dtype, field.dtype, "same_kind"):
            raise SpanError(f"expected rows of {field} for {name}, but got {array.dtype} of shape {array.shape}")
        return array.astype(field.dtype, copy=False)


def _count_rows(inputs: Mapping[str, Array], block: Mapping[str, Array], rows: int | None) -> int:
    counts = {len(array) for array in inputs.values()} | ({rows} if rows is not None else set())
    counts = counts or {len(array) for array in block.values()}
    if not counts:
        raise SpanError("a constant expression on a block without fields needs rows=")
    if len(counts) > 1:
        raise SpanError(f"the numbers of rows differ: {sorted(counts)}")
    return counts.pop()
