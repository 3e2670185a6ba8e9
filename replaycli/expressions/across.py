"""The functions that look beyond one row, each built from a few steps that `store/derived.py` can stream.

Such a call is a leaf of its expression, like a field. Its name is its text, so whoever reads the rows can work it out.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from replaycli.expressions import terms, text
from replaycli.expressions.errors import SpanError
from replaycli.expressions.terms import BOOL, FLOAT, Function, Step, Term, cast, constant, float_dtype

EARLIER, LATER, EVERY = 1, -1, 0
"""The rows that a step takes from: the direction in which it runs along an episode, or else the whole dataset."""

PER_EPISODE = {
    "total_reward": "episode_sum(float(rewards))",
    "total_cost": "episode_sum(float(costs))",
    "total_reward_parts": "episode_sum(float(reward_parts))",
    "total_cost_parts": "episode_sum(float(cost_parts))",
    "length": "episode_sum(1)",
    "terminated": "episode_last(terminals)",
}
ENDS_COMPLETE_EPISODE = "to_go(1) == 1 and so_far(1) == episode_steps + 1 and (terminals or timeouts)"


def _step(name: str, kind: str, direction: int, operand: Term, parameter: float = 1.0) -> Term:
    return Term(operand.field, name=f"{name} {kind} {direction}", step=Step(kind, direction, operand, parameter))


def _share(term: Term, what: str) -> float:
    if term.value is None or term.field.shape or not 0 <= term.value[0] <= 1:
        raise SpanError(f"{what} must be a constant from 0 to 1")
    return float(term.value[0])


def _summed(direction: int, name: str, term: Term, gamma: Term | None = None) -> Term:
    """Floats are added in float64, however short they are."""
    if gamma is None and term.field.dtype.kind != "f":
        return _step(name, "sum", direction, terms.arithmetic(np.positive, term))
    discount = 1.0 if gamma is None else _share(gamma, "the discount")
    return cast(float_dtype([term]), _step(name, "sum", direction, cast(FLOAT, term), discount))


def _running(kind: str, name: str, term: Term) -> Term:
    dtype = {"product": FLOAT, "any": BOOL, "all": BOOL}.get(kind, term.field.dtype)
    return _step(name, {"any": "max", "all": "min"}.get(kind, kind), EARLIER, cast(dtype, term))


def _edge(direction: int, name: str, term: Term) -> Term:
    return _step(name, "edge", direction, term)


def _at_end(running: Callable[[str, Term], Term], name: str, term: Term) -> Term:
    return _edge(LATER, name, running(name, term))


def _episode_mean(name: str, term: Term) -> Term:
    total, rows = _summed(EARLIER, name, cast(FLOAT, term)), _summed(EARLIER, f"{name} rows", constant(1))
    return _edge(LATER, name, cast(float_dtype([term]), terms.floating(np.divide, total, rows)))


def _neighbour(direction: int, name: str, term: Term, otherwise: Term | None = None) -> Term:
    found = _step(name, "neighbour", direction, term)
    if otherwise is None:
        return found
    is_there = _step(name, "link", direction, constant(True))
    return text.chosen(partial(terms.choice, is_there), found, otherwise)


def _statistic(kind: str, name: str, term: Term, share: Term | None = None) -> Term:
    step = _step(name, kind, EVERY, term, 1.0 if share is None else _share(share, "the quantile"))
    return step if kind in ("min", "max") else replace(step, field=replace(step.field, dtype=float_dtype([term])))


ALONG_EPISODE = {
    "to_go": Function(partial(_summed, LATER), "x[, gamma]", 1, 2),
    "so_far": Function(partial(_summed, EARLIER)),
    "product_so_far": Function(partial(_running, "product")),
    "previous": Function(partial(_neighbour, EARLIER), "x[, otherwise]", 1, 2, takes_text=True),
    "following": Function(partial(_neighbour, LATER), "x[, otherwise]", 1, 2, takes_text=True),
}
OF_EPISODE = {
    "episode_sum": Function(partial(_at_end, partial(_summed, EARLIER))),
    "episode_mean": Function(_episode_mean),
    **{
        f"episode_{kind}": Function(partial(_at_end, partial(_running, kind)))
        for kind in ("product", "min", "max", "any", "all")
    },
    "episode_first": Function(partial(_edge, EARLIER), takes_text=True),
    "episode_last": Function(partial(_edge, LATER), takes_text=True),
}
OF_DATASET = {
    **{f"dataset_{kind}": Function(partial(_statistic, kind)) for kind in ("mean", "std", "min", "max")},
    "dataset_quantile": Function(partial(_statistic, "quantile"), "x, q", 2, 2),
}
FUNCTIONS = ALONG_EPISODE | OF_EPISODE | OF_DATASET


def call(function: str, typed: str, span: tuple[int, int], arguments: list[Term]) -> Term:
    """The leaf for a call that was `typed` so. No field's name starts with a line break."""
    built = FUNCTIONS[function].build(name := f"\n{typed}", *arguments)
    return Term(built.field, name=name, step=Step(function, EVERY, built, span=span))


def varies_by(term: Term) -> str:
    """`row`, `episode` or `dataset`: the finest of these within which the term may take several values."""
    kinds = {one.step.kind if one.step else "" for one in term.walk() if one.name is not None}
    return "dataset" if kinds <= OF_DATASET.keys() else "episode" if kinds <= {*OF_DATASET, *OF_EPISODE} else "row"


def only_where(flags: Term, term: Term) -> Term:
    """The term with NaN in the other rows, which the dataset's statistics leave out."""
    return terms.choice(flags, cast(float_dtype([term]), term), constant(np.nan))
