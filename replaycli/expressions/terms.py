"""The checked form of an expression: a tree of terms with known dtypes and row shapes, and the operators on them.

Every array here has a leading row axis, of length 1 for a constant. Operands are cast before numpy sees them, so its
own rules of promotion, which changed in version 2, never decide a result.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from replaycli.dtypes import holds
from replaycli.expressions.errors import SpanError
from replaycli.schema import Array, Field

DType: TypeAlias = np.dtype[Any]
Compute: TypeAlias = Callable[..., Any]

BOOL: DType = np.dtype(bool)
INT: DType = np.dtype(np.int64)
FLOAT: DType = np.dtype(np.float64)

MAX_AXES = 16
MAX_ROW_VALUES = 4096
MAX_GROWTH = 8
"""A row of a result may hold MAX_ROW_VALUES values, or this many times those of the widest field that it reads."""


@dataclass(frozen=True, eq=False)
class Term:
    """A field (`name`), a constant (`value`), or `compute` applied to `operands`."""

    field: Field
    name: str | None = None
    value: Array | None = None
    compute: Compute = np.asarray
    operands: tuple[Term, ...] = ()
    adapts: bool = False
    """Whether this is a constant with no dtype of its own, which takes on that of the values it meets."""
    casts: bool = False
    """Whether it is a call such as `uint8(x)`."""

    def evaluate(self, block: Mapping[str, Array]) -> Array:
        if self.name is not None:
            return block[self.name]
        if self.value is not None:
            return self.value
        return np.asarray(self.compute(*[operand.evaluate(block) for operand in self.operands]))

    def walk(self) -> Iterator[Term]:
        pending = [self]
        while pending:
            term = pending.pop()
            yield term
            pending.extend(reversed(term.operands))


def constant(number: float) -> Term:
    if isinstance(number, int) and abs(number) >= 2**63:
        if abs(number) >= 2**64:
            raise SpanError("this integer does not fit in 64 bits; write it as a float, such as 1e30")
        value = np.array([number], np.uint64)
    else:
        value = np.array([number], {bool: BOOL, int: INT, float: FLOAT}[type(number)])
    return Term(Field.of(value), value=value, adapts=True)


def arithmetic(compute: Compute, *operands: Term) -> Term:
    """An operation that takes integers to integers."""
    dtype = arithmetic_dtype(operands)
    return elementwise(without_overflow(compute) if dtype == INT else computed_in(dtype, compute), operands, dtype)


def floating(compute: Compute, *operands: Term) -> Term:
    """An operation whose result is a float, whatever it is given."""
    dtype = float_dtype(operands)
    return elementwise(computed_in(dtype, compute), operands, dtype)


def logic(compute: Compute, *operands: Term) -> Term:
    """`compute`, which takes two flags, folded over two or more."""
    return elementwise(lambda *flags: functools.reduce(compute, flags), operands, BOOL)


def negation(flag: Term) -> Term:
    return elementwise(np.logical_not, [flag], BOOL)


def comparison(tests: Sequence[Compute], operands: Sequence[Term]) -> Term:
    """A chain such as `a < b <= c`. It is one term, so that `b` is evaluated once."""
    pairs = itertools.pairwise(operands)
    links = [computed_in(promoted_dtype(pair), test) for test, pair in zip(tests, pairs, strict=True)]

    def chain(*arrays: Array) -> Array:
        results = (link(*pair) for link, pair in zip(links, itertools.pairwise(arrays), strict=True))
        return np.asarray(functools.reduce(np.logical_and, results))

    return elementwise(chain, operands, BOOL)


def membership(item: Term, choices: Term) -> Term:
    """Whether each value of `item` equals one of the row's `choices`."""
    if len(choices.field.shape) != 1:
        raise SpanError("'in' needs a flat list on its right, as in act in (1, 2)")

    def among(items: Array, options: Array) -> Array:
        columns = options.T.reshape(options.shape[1], len(options), *[1] * (items.ndim - 1))
        return np.asarray(functools.reduce(np.logical_or, (items == column for column in columns)))

    return apply(computed_in(promoted_dtype([item, choices]), among), [item, choices], BOOL, item.field.shape)


def choice(test: Term, if_true: Term, if_false: Term) -> Term:
    """`where(test, if_true, if_false)`."""
    if test.field.dtype != BOOL:
        raise SpanError(f"the condition must be true or false, not {test.field.dtype}; use a comparison")
    dtype = promoted_dtype([if_true, if_false])

    def choose(flags: Array, first: Array, second: Array) -> Array:
        return np.where(flags, first.astype(dtype, copy=False), second.astype(dtype, copy=False))

    return elementwise(choose, [test, if_true, if_false], dtype)


def stack(items: Sequence[Term]) -> Term:
    """A list literal: its items along a new first axis of the row."""
    if not items:
        raise SpanError("a list needs at least one item")
    shapes = list(dict.fromkeys(item.field.shape for item in items))
    if len(shapes) > 1:
        raise SpanError(f"the items of a list must have one shape, not {shapes[0]} and {shapes[1]}")
    dtype = promoted_dtype(items)

    def stacked(*arrays: Array) -> Array:
        rows = max(map(len, arrays))
        return np.stack([np.broadcast_to(array, (rows, *shapes[0])) for array in arrays], axis=1)

    return apply(computed_in(dtype, stacked), items, dtype, (len(items), *shapes[0]))


def apply(compute: Compute, operands: Sequence[Term], dtype: DType, shape: tuple[int, ...]) -> Term:
    """The term for `compute(*operands)`, worked out at once if they are all constant."""
    field = Field(dtype, shape)
    if len(shape) > max(MAX_AXES, *(len(operand.field.shape) for operand in operands)):
        raise SpanError(f"this would have more than {MAX_AXES} axes")
    if field.size > MAX_ROW_VALUES:
        widest = max((term.field.size for operand in operands for term in operand.walk() if term.name), default=0)
        limit = max(MAX_ROW_VALUES, MAX_GROWTH * widest)
        if field.size > limit:
            raise SpanError(f"this would have {field.size:,} values a row, of shape {shape}; the limit is {limit:,}")
    term = Term(field, compute=compute, operands=tuple(operands))
    if all(operand.value is not None for operand in operands):
        return Term(field, value=term.evaluate({}), adapts=all(operand.adapts for operand in operands))
    return term


def elementwise(compute: Compute, operands: Sequence[Term], dtype: DType) -> Term:
    """Like `apply`, with the operands broadcast as one row's values would be."""
    shapes = [operand.field.shape for operand in operands]
    try:
        shape = functools.reduce(np.broadcast_shapes, shapes)
    except ValueError:
        raise SpanError(f"the shapes {' and '.join(map(str, dict.fromkeys(shapes)))} do not fit together") from None

    def aligned(*arrays: Array) -> Any:
        # New axes go after the row axis, where numpy would put them before it.
        return compute(*(array[(slice(None), *[None] * (len(shape) + 1 - array.ndim))] for array in arrays))

    return apply(aligned, operands, dtype, shape)


def computed_in(dtype: DType, compute: Compute) -> Compute:
    """`compute`, with its operands cast to `dtype` first."""
    return lambda *arrays: compute(*(array.astype(dtype, copy=False) for array in arrays))


def without_overflow(compute: Compute) -> Compute:
    """`compute` in int64, refusing a result that would wrap."""

    def checked(*arrays: Array) -> Any:
        peak = max(max(int(array.max(initial=0)), -int(array.min(initial=0))) for array in arrays)
        # Below 2**31 no product or sum can wrap. The margin covers the rounding of the trial in floats.
        if peak >= 2**31 and (peak >= 2**63 or (np.abs(computed_in(FLOAT, compute)(*arrays)) > 9.2e18).any()):
            raise SpanError("integer arithmetic overflows 64 bits; use float(...) on an operand")
        return computed_in(INT, compute)(*arrays)

    return checked


def promoted_dtype(terms: Sequence[Term]) -> DType:
    """The dtype for choosing among or comparing terms: that of the fields, widened where a constant needs it."""
    fixed = [term.field.dtype for term in terms if not term.adapts]
    dtype: DType = functools.reduce(np.promote_types, fixed, BOOL)
    if dtype.kind == "f":
        return dtype
    for term in terms:
        if term.adapts and not _holds_integers(dtype, term):
            dtype = np.promote_types(dtype, term.field.dtype)
    return dtype


def arithmetic_dtype(terms: Sequence[Term]) -> DType:
    """int64 for integers and flags, so that small ones don't wrap; otherwise float32 or wider."""
    dtype = promoted_dtype(terms)
    return np.promote_types(dtype, np.float32) if any(term.field.dtype.kind == "f" for term in terms) else INT


def float_dtype(terms: Sequence[Term]) -> DType:
    """As `arithmetic_dtype`, but float64 for integers."""
    dtype = arithmetic_dtype(terms)
    return FLOAT if dtype == INT else dtype


def _holds_integers(dtype: DType, number: Term) -> bool:
    whole = dtype.kind in "iu" and number.field.dtype.kind != "f"
    return whole and number.value is not None and holds(dtype, number.value)
