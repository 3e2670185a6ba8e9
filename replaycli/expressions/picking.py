"""Indices that differ from row to row, as in `action_mask[act]`."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from replaycli.expressions.errors import SpanError
from replaycli.expressions.terms import BOOL, Term, apply, part
from replaycli.schema import Array


class RowIndex(NamedTuple):
    """An index that is no constant, with its text and its place, for errors that only the rows can show."""

    term: Term
    typed: str
    span: tuple[int, int]


def picked(whole: Term, label: str, index: RowIndex, axis: int | None) -> Term:
    """The values of `whole`, which was typed as `label`, at each row's own index.

    An index among others is one number, for its `axis`. For one that stands alone, that is None: its axes are the first
    ones of `whole`, such as agents, and it picks along the next. Of a flat vector, it picks any number of values.
    """
    shape, own = whole.field.shape, index.term.field.shape
    if index.term.field.dtype == BOOL:
        raise SpanError(f"{index.typed} is true or false, not a position; use int(...) or where(...)", index.span)
    if axis is not None:
        if index.term.field.size > 1:
            raise SpanError(f"an index of several values must stand alone, as in {label}[{index.typed}]", index.span)
        return _taken(whole, label, index, (), axis)
    # Discrete actions are often stored with a last axis of length 1.
    bare = own[:-1] if own[-1:] == (1,) else own
    for leading in (own, bare):
        if shape[: len(leading)] == leading != shape:
            return _taken(whole, label, index, leading, len(leading))
    if len(shape) > 1:
        raise SpanError(
            f"{index.typed} has the shape {own}, but an index of {label}, whose rows have the shape {shape}, is one "
            f"number, or one for each of the {shape[0]} along the first axis",
            index.span,
        )
    shared = part(whole, (None,) * len(bare), (1,) * len(bare) + shape)
    return _taken(shared, label, index, bare, len(bare))


def _taken(whole: Term, label: str, index: RowIndex, leading: tuple[int, ...], axis: int) -> Term:
    """`take_along_axis`, with the index in the shape `leading`, laid along the first axes."""
    shape = whole.field.shape
    padded = leading + (1,) * (len(shape) - len(leading))

    def take(values: Array, places: Array) -> Array:
        _check(places, shape[axis], label, index)
        return np.take_along_axis(values, places.astype(np.intp).reshape(-1, *padded), axis + 1).squeeze(axis + 1)

    result = leading + shape[len(leading) : axis] + shape[axis + 1 :]
    names = index.term.field.names if result == leading == index.term.field.shape else None
    term = apply(take, [whole, index.term], whole.field.dtype, result, names=names)
    return replace(term, field=replace(term.field, labels=whole.field.labels))


def _check(places: Array, size: int, label: str, index: RowIndex) -> None:
    """numpy would count a negative index from the end, but in data it stands for "none" far more often."""
    if places.dtype.kind == "f" and len(broken := places[np.floor(places) != places]):
        problem = f"which is no whole number; int({index.typed}) drops the fraction, and takes NaN for 0"
        raise SpanError(f"the index {index.typed} is {broken[0]!s} in a row, {problem}", index.span)
    if places.size and (float(places.min()) < 0 or float(places.max()) >= size):
        wrong = places.min() if places.min() < 0 else places.max()
        raise SpanError(
            f"the index {index.typed} is {wrong!s} in a row, but {label} takes 0 to {size - 1}; filter out such rows "
            f"first, or write clip({index.typed}, 0, {size - 1})",
            index.span,
        )
