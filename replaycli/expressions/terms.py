"""An expression's checked form: terms with known dtypes and row shapes, and the operators and functions on them.

Every array here has a leading row axis, of length 1 for a constant. Operands are cast before numpy sees them, so its
own rules of promotion, which changed in version 2, never decide a result.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import pairwise
from typing import Any, NamedTuple, TypeAlias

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
MAX_DIGITS = 15
# The reductions that make sense only of several values, and those for which any vector will do.
_NEED_SEVERAL = ("min", "max", "mean", "argmin", "argmax")
_NEED_A_VECTOR = ("sum", "norm", "any", "all")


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
    part_of: str | None = None
    """The field from which it only picks, by constant indices."""
    step: Step | None = None
    """If its `name` is no field's, how its values follow from other rows."""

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


class Step(NamedTuple):
    """A call that looks beyond one row, or one step of working that out, as `across.py` has them."""

    kind: str
    direction: int
    operand: Term
    parameter: float = 1.0
    span: tuple[int, int] | None = None


class Function(NamedTuple):
    """How to build a call's term, and how many arguments it takes."""

    build: Callable[..., Term]
    parameters: str = "x"
    fewest: int = 1
    most: int | None = 1
    takes_text: bool = False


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
    dtype = _arithmetic_dtype(operands)
    return _elementwise(without_overflow(compute) if dtype == INT else _computed_in(dtype, compute), operands, dtype)


def floating(compute: Compute, *operands: Term) -> Term:
    """An operation whose result is a float, whatever it is given."""
    dtype = float_dtype(operands)
    return _elementwise(_computed_in(dtype, compute), operands, dtype)


def logic(compute: Compute, *operands: Term) -> Term:
    """`compute`, which takes two flags, folded over two or more."""
    return _elementwise(lambda *flags: reduce(compute, flags), operands, BOOL)


def predicate(compute: Compute, operand: Term) -> Term:
    """A test of each value, such as `isnan` or `not`."""
    return _elementwise(compute, [operand], BOOL)


def comparison(tests: Sequence[Compute], operands: Sequence[Term]) -> Term:
    """A chain such as `a < b <= c`. It is one term, so that `b` is evaluated once."""
    pairs = pairwise(operands)
    links = [_computed_in(_promoted_dtype(pair), test) for test, pair in zip(tests, pairs, strict=True)]

    def chain(*arrays: Array) -> Array:
        results = (link(*pair) for link, pair in zip(links, pairwise(arrays), strict=True))
        return np.asarray(reduce(np.logical_and, results))

    return _elementwise(chain, operands, BOOL)


def membership(item: Term, choices: Term) -> Term:
    """Whether each value of `item` equals one of the row's `choices`."""
    if len(choices.field.shape) != 1:
        raise SpanError("'in' needs a flat list on its right, as in act in (1, 2)")

    def among(items: Array, options: Array) -> Array:
        columns = options.T.reshape(options.shape[1], len(options), *[1] * (items.ndim - 1))
        return np.asarray(reduce(np.logical_or, (items == column for column in columns)))

    compute = _computed_in(_promoted_dtype([item, choices]), among)
    return apply(compute, [item, choices], BOOL, item.field.shape, names=item.field.names)


def choice(test: Term, if_true: Term, if_false: Term) -> Term:
    """`where(test, if_true, if_false)`."""
    if test.field.dtype != BOOL:
        raise SpanError(f"the condition must be true or false, not {test.field.dtype}; use a comparison")
    dtype = _promoted_dtype([if_true, if_false])

    def choose(flags: Array, first: Array, second: Array) -> Array:
        return np.where(flags, first.astype(dtype, copy=False), second.astype(dtype, copy=False))

    return _elementwise(choose, [test, if_true, if_false], dtype)


def stack(items: Sequence[Term]) -> Term:
    """A list literal: its items along a new first axis of the row."""
    if not items:
        raise SpanError("a list needs at least one item")
    shapes = list(dict.fromkeys(item.field.shape for item in items))
    if len(shapes) > 1:
        raise SpanError(f"the items of a list must have one shape, not {shapes[0]} and {shapes[1]}")
    dtype = _promoted_dtype(items)

    def stacked(*arrays: Array) -> Array:
        rows = max(map(len, arrays))
        return np.stack([np.broadcast_to(array, (rows, *shapes[0])) for array in arrays], axis=1)

    return apply(_computed_in(dtype, stacked), items, dtype, (len(items), *shapes[0]))


def concat(*items: Term) -> Term:
    """All the items' values as one flat vector, which has their dimensions' names if each has its own."""
    dtype, size = _promoted_dtype(items), sum(item.field.size for item in items)
    names = tuple(name for item in items for name in item.field.names or ())

    def joined(*arrays: Array) -> Array:
        flat = [array.reshape(len(array), -1) for array in arrays]
        return np.hstack([np.broadcast_to(one, (max(map(len, flat)), one.shape[1])) for one in flat])

    return apply(_computed_in(dtype, joined), items, dtype, (size,), names if len({*names}) == size else None)


def part(whole: Term, index: tuple[Any, ...], shape: tuple[int, ...]) -> Term:
    """The values at `index` in each row, which have this `shape`. Text stays text, and dimensions keep their names."""
    names = None
    if whole.field.names and len(shape) == 1:
        names = tuple(np.array(whole.field.names, object)[index])
        names = names if len(set(names)) == len(names) else None
    term = apply(lambda array: array[(slice(None), *index)], [whole], whole.field.dtype, shape, names=names)
    return replace(term, field=replace(term.field, labels=whole.field.labels), part_of=whole.name or whole.part_of)


def apply(
    compute: Compute,
    operands: Sequence[Term],
    dtype: DType,
    shape: tuple[int, ...],
    names: tuple[str, ...] | None = None,
) -> Term:
    """The term for `compute(*operands)`, worked out at once if they are all constant."""
    field = Field(dtype, shape, names=names)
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


def _elementwise(compute: Compute, operands: Sequence[Term], dtype: DType) -> Term:
    """Like `apply`, with the operands broadcast as one row's values would be. It has the names that they agree on."""
    shapes = [operand.field.shape for operand in operands]
    try:
        shape = reduce(np.broadcast_shapes, shapes)
    except ValueError:
        raise SpanError(f"the shapes {' and '.join(map(str, dict.fromkeys(shapes)))} do not fit together") from None

    def aligned(*arrays: Array) -> Any:
        # New axes go after the row axis, where numpy would put them before it.
        return compute(*(array[(slice(None), *[None] * (len(shape) + 1 - array.ndim))] for array in arrays))

    names = {operand.field.names for operand in operands if operand.field.shape == shape} - {None}
    return apply(aligned, operands, dtype, shape, names=names.pop() if len(names) == 1 else None)


def _computed_in(dtype: DType, compute: Compute) -> Compute:
    """`compute`, with its operands cast to `dtype` first."""
    return lambda *arrays: compute(*(array.astype(dtype, copy=False) for array in arrays))


def without_overflow(compute: Compute) -> Compute:
    """`compute` in int64, refusing a result that would wrap."""

    def checked(*arrays: Array) -> Any:
        peak = max(max(int(array.max(initial=0)), -int(array.min(initial=0))) for array in arrays)
        # Below 2**31 no product or sum can wrap. The margin covers the rounding of the trial in floats.
        if peak >= 2**31 and (peak >= 2**63 or (np.abs(_computed_in(FLOAT, compute)(*arrays)) > 9.2e18).any()):
            raise SpanError("integer arithmetic overflows 64 bits; use float(...) on an operand")
        return _computed_in(INT, compute)(*arrays)

    return checked


def _promoted_dtype(terms: Sequence[Term]) -> DType:
    """The dtype for choosing among or comparing terms: that of the fields, widened where a constant needs it."""
    fixed = [term.field.dtype for term in terms if not term.adapts]
    dtype: DType = reduce(np.promote_types, fixed, BOOL)
    if dtype.kind == "f":
        return dtype
    for term in terms:
        if term.adapts and not _holds_integers(dtype, term):
            dtype = np.promote_types(dtype, term.field.dtype)
    return dtype


def _arithmetic_dtype(terms: Sequence[Term]) -> DType:
    """int64 for integers and flags, so that small ones don't wrap; otherwise float32 or wider."""
    dtype = _promoted_dtype(terms)
    return np.promote_types(dtype, np.float32) if any(term.field.dtype.kind == "f" for term in terms) else INT


def float_dtype(terms: Sequence[Term]) -> DType:
    """As `_arithmetic_dtype`, but float64 for integers."""
    dtype = _arithmetic_dtype(terms)
    return FLOAT if dtype == INT else dtype


def _holds_integers(dtype: DType, number: Term) -> bool:
    whole = dtype.kind in "iu" and number.field.dtype.kind != "f"
    return whole and number.value is not None and holds(dtype, number.value)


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
    dtype, add = _arithmetic_dtype([term]), partial(np.sum, axis=1)
    return _reduction(without_overflow(add) if dtype == INT else _computed_in(FLOAT, add), term, dtype)


def _float_reduction(compute: Compute, term: Term) -> Term:
    return _reduction(_computed_in(FLOAT, partial(compute, axis=1)), term, float_dtype([term]))


def _along_row(compute: Compute, dtype: DType, term: Term) -> Term:
    return _reduction(partial(compute, axis=1), term, dtype)


def _extreme(pick: np.ufunc, *operands: Term) -> Term:
    if len(operands) == 1:
        return _along_row(pick.reduce, operands[0].field.dtype, operands[0])
    dtype = _promoted_dtype(operands)
    return _elementwise(_computed_in(dtype, lambda *arrays: reduce(pick, arrays)), operands, dtype)


def _clip(term: Term, low: Term, high: Term) -> Term:
    if low.value is not None and high.value is not None:
        crossed = _elementwise(_computed_in(FLOAT, np.greater), [low, high], BOOL)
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
    return _elementwise(lambda array: array.astype(FLOAT).round(places).astype(dtype), [term], dtype)


def cast(dtype: DType, term: Term) -> Term:
    return replace(_elementwise(partial(_saturate, dtype), [term], dtype), adapts=False, casts=True)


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
    "where": Function(choice, "condition, x, y", 3, 3, takes_text=True),
    "isfinite": Function(partial(predicate, np.isfinite)),
    "isnan": Function(partial(predicate, np.isnan)),
    "min": Function(partial(_extreme, np.minimum), "x, ...", 1, None),
    "max": Function(partial(_extreme, np.maximum), "x, ...", 1, None),
    "concat": Function(concat, "a, b, ...", 1, None),
    "norm": Function(partial(_float_reduction, np.linalg.norm)),
    "sum": Function(_sum),
    "mean": Function(partial(_float_reduction, np.mean)),
    "argmin": Function(partial(_along_row, np.argmin, INT)),
    "argmax": Function(partial(_along_row, np.argmax, INT)),
    "any": Function(partial(_along_row, np.any, BOOL)),
    "all": Function(partial(_along_row, np.all, BOOL)),
    **{name: Function(partial(cast, dtype), takes_text=dtype.kind in "iu") for name, dtype in _CASTS.items()},
}
