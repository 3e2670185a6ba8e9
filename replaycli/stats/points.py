"""A buffer's rows as points in a plane: which two numbers place a row, and a stream of them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

import numpy as np

from replaycli.errors import InputError
from replaycli.expressions import Expression
from replaycli.reporting import Reporter, tracked
from replaycli.schema import Array, Field, members
from replaycli.store.buffer import Buffer


def choose_axes(
    fields: Mapping[str, Field], x: str | None, y: str | None, reporter: Reporter
) -> tuple[str, str | None]:
    """The expressions for x and y, with the first two observation dimensions for those not given.

    y is None where the observations have no second dimension.
    """
    if x is not None and y is not None:
        return x, y
    dimensions = _observation_dimensions(fields)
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


class Points:
    """The rows that meet `where`, placed by `x` and `y`. Without a y, all lie at 0."""

    def __init__(self, buffer: Buffer, x: str, y: str | None, where: str | None) -> None:
        self._buffer = buffer
        self.x, self.y, self.where = x, y, where
        self.axes = x if y is None else f"{x} or {y}"
        self._x = Expression.number(x, buffer.fields)
        self._y = Expression.number("0" if y is None else y, buffer.fields)
        self._where = None if where is None else Expression.condition(where, buffer.fields)
        self.selected = self.non_finite = 0
        """The rows that met `where` in the latest scan, and those of them that had no finite place."""

    def scan(self, reporter: Reporter, label: str) -> Iterator[tuple[Array, Array]]:
        """The finite points, a block at a time, in float64. Raises InputError at the end if there were none."""
        self.selected = self.non_finite = 0
        names = [*self._x.inputs, *self._y.inputs, *(self._where.inputs if self._where else ())]
        for block in tracked(self._buffer.blocks(names or ["terminals"]), reporter, label, len(self._buffer)):
            x, y = (axis.evaluate(block).astype(np.float64, copy=False) for axis in (self._x, self._y))
            if self._where is not None:
                wanted = self._where.evaluate(block)
                x, y = x[wanted], y[wanted]
            finite = np.isfinite(x) & np.isfinite(y)
            self.selected += len(finite)
            self.non_finite += int(np.count_nonzero(~finite))
            yield (x, y) if finite.all() else (x[finite], y[finite])
        if self.selected == self.non_finite:
            raise InputError(f"{self._buffer.path} has nothing to draw: {self._why_none()}")

    def _why_none(self) -> str:
        if self.selected:
            return f"{self.axes} is NaN or infinite in every row"
        return f"no row has {self.where}" if len(self._buffer) else "it has no rows"


def _observation_dimensions(fields: Mapping[str, Field]) -> Iterator[str]:
    """An expression for each number in an observation. Images come last, since two pixels say little of a state."""
    root = "observations" if members("obs", fields) else "obs"
    for name in sorted(members("observations", fields), key=lambda name: len(fields[name].shape) > 1):
        keys = name.split("/")[1:]
        plain = all(re.fullmatch(r"\w+", key, re.ASCII) for key in keys)
        path = "/".join([root, *keys]) if plain else root + "".join(f"[{key!r}]" for key in keys)
        for index in np.ndindex(fields[name].shape):
            yield f"{path}{list(index)}" if index else path


def _same(given: str | None, dimension: str) -> bool:
    return given is not None and given.replace(" ", "") == dimension.replace(" ", "")
