"""Which numbers place a row in a map: expressions, by default the first observation dimensions."""

from __future__ import annotations

import keyword
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Protocol

import numpy as np

from replaycli.expressions import Expression
from replaycli.expressions.names import SHORT_FORMS
from replaycli.reporting import Reporter
from replaycli.schema import Array, Block, Field, members


class Axes(Protocol):
    """Gives each row a place."""

    labels: list[str]
    inputs: list[str]

    def place(self, block: Block) -> list[Array]:
        """A float64 array for each axis, with a number for each row."""


class ExpressionAxes:
    def __init__(self, texts: Sequence[str], fields: Mapping[str, Field]) -> None:
        self.labels = list(texts)
        self._expressions = [Expression.number(text, fields) for text in texts]
        self.inputs = [name for expression in self._expressions for name in expression.inputs]

    def place(self, block: Block) -> list[Array]:
        return [expression.evaluate(block).astype(np.float64, copy=False) for expression in self._expressions]


def choose_axes(
    fields: Mapping[str, Field], x: str | None, y: str | None, reporter: Reporter
) -> tuple[str, str | None]:
    """The expressions for x and y, with the first two observation dimensions for those not given.

    y is None where the observations have no second dimension.
    """
    if x is not None and y is not None:
        return x, y
    dimensions = observation_dimensions(fields)
    first, second = next(dimensions), next(dimensions, None)
    if x is None:
        x = second if second is not None and _same(y, first) else first
    if y is None:
        y = first if second is not None and _same(x, second) else second
    names = members("observations", fields)
    if y is None:
        reporter.note("the observations have one dimension, so the map is a strip; try --y episode_steps or an action")
    elif len(names) > 1 or len(fields[names[0]].shape) > 1:
        reporter.note(f"drawing {x} across and {y} up; --x and --y choose others")
    return x, y


def observation_dimensions(fields: Mapping[str, Field]) -> Iterator[str]:
    """An expression for each number in an observation. Images come last, since two pixels say little of a state."""
    for name in sorted(members("observations", fields), key=lambda name: len(fields[name].shape) > 1):
        path = expression_for(name, fields)
        for index in np.ndindex(fields[name].shape):
            yield f"{path}{list(index)}" if index else path


def expression_for(name: str, fields: Mapping[str, Field]) -> str:
    """The shortest expression for a field, such as `obs/pos`."""
    root, *keys = name.split("/")
    root = next((short for short, full in SHORT_FORMS.items() if full == root and not members(short, fields)), root)
    if not root.isidentifier() or keyword.iskeyword(root):
        return f"`{name}`"
    plain = all(re.fullmatch(r"\w+", key, re.ASCII) for key in keys)
    return "/".join([root, *keys]) if plain else root + "".join(f"[{key!r}]" for key in keys)


def _same(given: str | None, dimension: str) -> bool:
    return given is not None and given.replace(" ", "") == dimension.replace(" ", "")
