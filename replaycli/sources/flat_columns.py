"""Joins columns of single numbers, such as a CSV's `obs_0` and `obs_1`, back into arrays."""

import itertools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from replaycli.episodes.succession import same_states
from replaycli.errors import InputError
from replaycli.schema import Array
from replaycli.sources.columns import Column, absent_mask, annotate, annotations_of, head, joint_dtype
from replaycli.sources.names import role_of
from replaycli.sources.values import Frame, is_array, nested

SAMPLE_ROWS = 2000
_INDEXED = re.compile(r"(.+)\[(\d{1,9}(?:, ?\d{1,9})*)\]")
_NUMBERED = re.compile(r"(.*[^\d/])(\d{1,9})")


class _SideBySide:
    def __init__(self, columns: Sequence[Column], row_shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self._columns = columns
        self.dtype, self.shape = dtype, (columns[0].shape[0], *row_shape)

    def __getitem__(self, rows: slice, /) -> Array:
        values = np.stack([column[rows] for column in self._columns], 1, dtype=self.dtype, casting="unsafe")
        return values.reshape(-1, *self.shape[1:])


def side_by_side(columns: Sequence[Column], row_shape: tuple[int, ...]) -> Column:
    """Columns of single numbers as one column of arrays. A row is absent where any of its numbers is."""
    dtype, rounded = joint_dtype(columns)
    holes = [absent_mask(column)[:] for column in columns if annotations_of(column).absent is not None]
    return annotate(_SideBySide(columns, row_shape, dtype), np.any(holes, axis=0) if holes else None, rounded=rounded)


def frame_of(columns: dict[str, Any]) -> Frame:
    """A table's columns by their headings, with `pose[0]` and `pose[1]` joined, and `infos/x` nested."""
    return Frame(nested(regrouped(columns)))


def regrouped(columns: dict[str, Any]) -> dict[str, Any]:
    """The columns, with `obs[0]`, `obs[1]` or `obs_0`, `obs_1` joined as `obs`. A gap in the numbers is an error."""
    arrays: dict[str, dict[tuple[int, ...], str]] = {}
    for name, column in columns.items():
        base, index = _base_and_index(name) if is_array(column) and len(column.shape) == 1 else (name, ())
        arrays.setdefault(name if base in columns else base, {})[() if base in columns else index] = name
    joined = {}
    for base, names in arrays.items():
        first = next(iter(names.values()))
        is_pair = len(names) == 2 and not _INDEXED.fullmatch(first)
        if len(names) == 1 and not _INDEXED.fullmatch(first):
            joined[base if role_of(first) is None and role_of(base) else first] = columns[first]
        elif () in names or (is_pair and are_successive(*(columns[name] for name in names.values()))):
            joined |= {name: columns[name] for name in names.values()}
        else:
            axes = [range(min(axis), max(axis) + 1) for axis in zip(*names, strict=False)]
            shape = tuple(map(len, axes))
            if np.prod(shape, dtype=float) != len(names) or set(itertools.product(*axes)) != set(names):
                raise InputError(f"the numbered columns of {base} have a gap, or one of them holds text")
            joined[base] = side_by_side([columns[names[index]] for index in sorted(names)], shape)
    return joined


def are_successive(first: Column, second: Column) -> bool:
    """Whether `s1` and `s2` are a state and the next, rather than two dimensions of one."""
    now, after = head(first, SAMPLE_ROWS), head(second, SAMPLE_ROWS)
    moves = ~same_states(now[:-1], now[1:])
    return bool(2 * same_states(after[:-1], now[1:])[moves].sum() > moves.sum())


def _base_and_index(name: str) -> tuple[str, tuple[int, ...]]:
    if indexed := _INDEXED.fullmatch(name):
        return indexed[1], tuple(map(int, indexed[2].split(",")))
    numbered = _NUMBERED.fullmatch(name)
    if numbered and role_of(base := numbered[1].rstrip("_-. ")) in ("observations", "next_observations", "actions"):
        return base, (int(numbered[2]),)
    return name, ()
