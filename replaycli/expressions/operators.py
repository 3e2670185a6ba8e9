"""Arithmetic, comparison, logic, choice and lists, as functions from terms to a term."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

import numpy as np

from replaycli.expressions.mistakes import Mistake
from replaycli.expressions.terms import (
    BOOL,
    INT,
    Compute,
    Term,
    apply,
    arithmetic_dtype,
    common_dtype,
    computed_in,
    elementwise,
    float_dtype,
    without_overflow,
)
from replaycli.schema import Array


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
    links = [computed_in(common_dtype(pair), test) for test, pair in zip(tests, pairs, strict=True)]

    def chain(*arrays: Array) -> Array:
        results = (link(*pair) for link, pair in zip(links, itertools.pairwise(arrays), strict=True))
        return np.asarray(functools.reduce(np.logical_and, results))

    return elementwise(chain, operands, BOOL)


def membership(item: Term, choices: Term) -> Term:
    """Whether each value of `item` equals one of the row's `choices`."""
    if len(choices.field.shape) != 1:
        raise Mistake("'in' needs a flat list on its right, as in act in (1, 2)")

    def among(items: Array, options: Array) -> Array:
        columns = options.T.reshape(options.shape[1], len(options), *[1] * (items.ndim - 1))
        return np.asarray(functools.reduce(np.logical_or, (items == column for column in columns)))

    return apply(computed_in(common_dtype([item, choices]), among), [item, choices], BOOL, item.field.shape)


def choice(test: Term, if_true: Term, if_false: Term) -> Term:
    if test.field.dtype != BOOL:
        raise Mistake(f"the condition must be true or false, not {test.field.dtype}; use a comparison")
    dtype = common_dtype([if_true, if_false])

    def choose(flags: Array, first: Array, second: Array) -> Array:
        return np.where(flags, first.astype(dtype, copy=False), second.astype(dtype, copy=False))

    return elementwise(choose, [test, if_true, if_false], dtype)


def stack(items: Sequence[Term]) -> Term:
    """A list literal: its items along a new first axis of the row."""
    if not items:
        raise Mistake("a list needs at least one item")
    shapes = list(dict.fromkeys(item.field.shape for item in items))
    if len(shapes) > 1:
        raise Mistake(f"the items of a list must have one shape, not {shapes[0]} and {shapes[1]}")
    dtype = common_dtype(items)

    def stacked(*arrays: Array) -> Array:
        rows = max(map(len, arrays))
        return np.stack([np.broadcast_to(array, (rows, *shapes[0])) for array in arrays], axis=1)

    return apply(computed_in(dtype, stacked), items, dtype, (len(items), *shapes[0]))
