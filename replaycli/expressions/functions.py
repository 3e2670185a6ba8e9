"""The functions that an expression may call."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from replaycli.expressions.errors import SpanError
from replaycli.expressions.terms import (
    BOOL,
    FLOAT,
    INT,
    Compute,
    DType,
    Term,
    apply,
    arithmetic,
    arithmetic_dtype,
    choice,
    computed_in,
    elementwise,
    float_dtype,
    floating,
    promoted_dtype,
    without_overflow,
)
from replaycli.schema import Array

MAX_DIGITS = 15
# The reductions that make sense only of several values, and those for which any vector will do.
_NEED_SEVERAL = ("min", "max", "mean", "argmin", "argmax")
_NEED_A_VECTOR = ("sum", "norm", "any", "all")


class Function(NamedTuple):
    """How to build a call's term, and how many arguments it takes."""

    build: Callable[..., Term]
    parameters: str = "x"
    fewest: int = 1
    most: int | None = 1


def call(name: str, arguments: Sequence[Term]) -> Term:
    """The term for a call of one of `FUNCTIONS`."""
    function = FUNCTIONS[name]
    if not function.fewest <= len(arguments) <= (function.most or len(arguments)):
        raise SpanError(f"expected {name}({function.parameters}), but got {len(arguments)} argument(s)")
    return function.build(*arguments)


def reduces_one_value(name: str, arguments: Sequence[Term]) -> bool:
    """Whether a call has nothing to reduce within a row, and so was likely meant to work across rows.

    `norm(act)` or `any(obs > 0)` is how one writes it for a vector of any length, so a length of 1 is fine for those.
    """
    field = arguments[0].field
    is_single = field.size == 1 if name in _NEED_SEVERAL else name in _NEED_A_VECTOR and not field.shape
    return len(arguments) == 1 and is_single


def _reduction(compute: Compute, term: Term, dtype: DType) -> Term:
    """One value from all those of a row. `compute` takes (rows, values) to (rows,)."""

    def reduced(array: Array) -> Array:
        # The order of a float sum follows the memory layout, so fix the layout.
        flat = np.ascontiguousarray(array.reshape(len(array), term.field.size))
        return np.asarray(compute(flat), dtype)

    return apply(reduced, [term], dtype, ())


def _sum(term: Term) -> Term:
    dtype, add = arithmetic_dtype([term]), partial(np.sum, axis=1)
    return _reduction(without_overflow(add) if dtype == INT else computed_in(FLOAT, add), term, dtype)


def _mean(term: Term) -> Term:
    return _reduction(computed_in(FLOAT, partial(np.mean, axis=1)), term, float_dtype([term]))


def _norm(term: Term) -> Term:
    return _reduction(computed_in(FLOAT, partial(np.linalg.norm, axis=1)), term, float_dtype([term]))


def _along_row(compute: Compute, dtype: DType, term: Term) -> Term:
    return _reduction(partial(compute, axis=1), term, dtype)


def _extreme(pick: np.ufunc, *terms: Term) -> Term:
    if len(terms) == 1:
        return _along_row(pick.reduce, terms[0].field.dtype, terms[0])
    dtype = promoted_dtype(terms)
    return elementwise(computed_in(dtype, lambda *arrays: functools.reduce(pick, arrays)), terms, dtype)


def _clip(term: Term, low: Term, high: Term) -> Term:
    if low.value is not None and high.value is not None:
        crossed = elementwise(computed_in(FLOAT, np.greater), [low, high], BOOL)
        if crossed.evaluate({}).any():
            raise SpanError("the low bound is above the high one, in clip(x, low, high)")
    return _extreme(np.minimum, _extreme(np.maximum, term, low), high)


def _to_whole(compute: Compute, term: Term) -> Term:
    return floating(compute, term) if term.field.dtype.kind == "f" else term


def _round(term: Term, digits: Term | None = None) -> Term:
    if digits is None:
        return _to_whole(np.rint, term)
    if digits.value is None or digits.field.dtype != INT or digits.field.shape or abs(digits.value[0]) > MAX_DIGITS:
        raise SpanError(
            f"the digits of round(x, digits) must be a constant integer, from -{MAX_DIGITS} to {MAX_DIGITS}"
        )
    dtype, places = float_dtype([term]), int(digits.value[0])
    return elementwise(lambda array: array.astype(FLOAT).round(places).astype(dtype), [term], dtype)


def _test(compute: Compute, term: Term) -> Term:
    return elementwise(compute, [term], BOOL)


def _cast(dtype: DType, term: Term) -> Term:
    return replace(elementwise(partial(_saturate, dtype), [term], dtype), adapts=False, casts=True)


def _saturate(dtype: DType, array: Array) -> Array:
    """Cast, stopping at an integer type's limits. numpy would wrap, and its answer for NaN depends on the processor."""
    if dtype.kind not in "iu" or array.dtype == BOOL:
        return array.astype(dtype)
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    if array.dtype.kind != "f":
        own = np.iinfo(array.dtype)
        return np.asarray(array.clip(*np.array([max(low, own.min), min(high, own.max)], array.dtype)), dtype)
    wide = array.astype(FLOAT)
    result = np.where(np.isnan(wide), 0.0, wide).astype(dtype)
    result[wide <= float(low)] = low
    result[wide >= float(high)] = high
    return result


_CASTS = {
    "bool": BOOL,
    "int": INT,
    "float": FLOAT,
    **{f"{kind}{bits}": np.dtype(f"{kind}{bits}") for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{f"float{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
}

FUNCTIONS: dict[str, Function] = {
    "abs": Function(partial(arithmetic, np.abs)),
    "sign": Function(partial(arithmetic, np.sign)),
    "sqrt": Function(partial(floating, np.sqrt)),
    "exp": Function(partial(floating, np.exp)),
    "log": Function(partial(floating, np.log)),
    "sin": Function(partial(floating, np.sin)),
    "cos": Function(partial(floating, np.cos)),
    "tanh": Function(partial(floating, np.tanh)),
    "atan2": Function(partial(floating, np.arctan2), "y, x", 2, 2),
    "floor": Function(partial(_to_whole, np.floor)),
    "ceil": Function(partial(_to_whole, np.ceil)),
    "round": Function(_round, "x[, digits]", 1, 2),
    "clip": Function(_clip, "x, low, high", 3, 3),
    "where": Function(choice, "condition, x, y", 3, 3),
    "isfinite": Function(partial(_test, np.isfinite)),
    "isnan": Function(partial(_test, np.isnan)),
    "min": Function(partial(_extreme, np.minimum), "x, ...", 1, None),
    "max": Function(partial(_extreme, np.maximum), "x, ...", 1, None),
    "norm": Function(_norm),
    "sum": Function(_sum),
    "mean": Function(_mean),
    "argmin": Function(partial(_along_row, np.argmin, INT)),
    "argmax": Function(partial(_along_row, np.argmax, INT)),
    "any": Function(partial(_along_row, np.any, BOOL)),
    "all": Function(partial(_along_row, np.all, BOOL)),
    **{name: Function(partial(_cast, dtype)) for name, dtype in _CASTS.items()},
}
