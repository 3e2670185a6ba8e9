"""Joins columns of single values, such as a CSV's `pose[0]` and `pose[1]`, back into arrays."""

import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from replaycli.episodes.succession import same_states
from replaycli.errors import InputError
from replaycli.schema import Array, Field, root_of, rows_with
from replaycli.sources.columns import (
    Column,
    Mapped,
    annotations_of,
    described,
    head,
    joint_dtype,
    with_nan,
    with_one_table,
)
from replaycli.sources.names import VECTOR_ROLES, role_of
from replaycli.sources.values import Frame, is_array, nested

SAMPLE_ROWS = 2000
# Rows that are interleaved at a time, so that they stay in the processor's cache.
CACHED_BYTES = 1 << 18
_INDEXED = re.compile(r"(.+)\[(\d{1,9}(?:, ?\d{1,9})*)\]")
_PATH = re.compile(r"[\w.-]+(/[^/]+)+")
_NAMED = re.compile(r"([^\[]*[^\[\s])\[(.+)\]", re.DOTALL)


class _SideBySide:
    def __init__(self, columns: Sequence[Column], row_shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self._columns, self._edges = columns, np.cumsum([0, *(Field.of(one).size for one in columns)]).tolist()
        self.dtype, self.shape = dtype, (columns[0].shape[0], *row_shape)

    def __getitem__(self, rows: slice, /) -> Array:
        parts = [column[rows] for column in self._columns]
        values = np.empty((len(parts[0]), self._edges[-1]), self.dtype)
        step = max(CACHED_BYTES // (self._edges[-1] * self.dtype.itemsize), 1024)
        for row in range(0, len(values), step):
            for part, (start, stop) in zip(parts, itertools.pairwise(self._edges), strict=True):
                values[row : row + step, start:stop] = part[row : row + step].reshape(-1, stop - start)
        return values.reshape(-1, *self.shape[1:])


def side_by_side(columns: Sequence[Column], row_shape: tuple[int, ...], names: Sequence[str] = ()) -> Column:
    """Columns that are all numbers or all text as one column of arrays. A row is absent where any part of it is."""
    parts = [annotations_of(column) for column in columns]
    holes = [part.absent for part in parts if part.absent is not None]
    absent = Mapped(_SideBySide(holes, (len(holes),), np.dtype(bool)), rows_with) if holes else None
    # One flag for the row could not say which of its numbers is a filler.
    columns = [with_nan(part) for part in parts] if parts[0].labels is None else with_one_table(parts)
    dtype, rounded = joint_dtype(columns)
    return described(
        _SideBySide(columns, row_shape, dtype),
        absent=absent,
        rounded=rounded,
        labels=annotations_of(columns[0]).labels,
        categories=parts[0].categories,
        names=tuple(names) if len(set(names)) == len(names) > 0 else None,
        times=all(part.times for part in parts),
        doubt=next((part.doubt for part in parts if part.doubt), None),
    )


def named_vector(columns: Mapping[str, Column]) -> Column:
    """Columns by name as one vector, whose dimensions have those names."""
    names: list[str] = []
    for name, column in columns.items():
        places = annotations_of(column).names or [",".join(map(str, at)) for at in np.ndindex(column.shape[1:])]
        names += [f"{name}[{place}]" for place in places] if Field.of(column).size > 1 else [name]
    return side_by_side(list(columns.values()), (len(names),), names)


def frame_of(columns: Mapping[str, Any]) -> Frame:
    """A table's columns by their headings, with `pose[0]` and `pose[1]` joined, and `infos/x` nested."""
    joined = regrouped(columns)
    # In `flow (m3/h)`, the slash is no path.
    whole = [] if _is_export(columns) else [name for name in joined if "/" in name and not _PATH.fullmatch(name)]
    tree = nested({name: column for name, column in joined.items() if name not in whole})
    places = {key: place for place, name in reversed(list(enumerate(joined))) for key in (name, root_of(name))}
    members = tree | {name: joined[name] for name in whole}
    return Frame({key: members[key] for key in sorted(members, key=places.__getitem__)})


def regrouped(columns: Mapping[str, Any]) -> dict[str, Any]:
    """The columns, with `pose[0]`, `pose[1]` or `obs[x]`, `obs[y]` joined as one. A gap in the numbers is an error."""
    is_export = _is_export(columns)
    arrays: dict[str, dict[Any, str]] = {}
    for name, column in columns.items():
        base, index = _base_and_index(name, is_export) if is_array(column) and len(column.shape) == 1 else (name, ())
        arrays.setdefault(name if base in columns else base, {})[() if base in columns else index] = name
    joined = {}
    for base, members in arrays.items():
        if () in members:
            joined[base] = columns[base]
            continue
        is_named = any(isinstance(index, str) for index in members)
        shape = (len(members),) if is_named else shape_of(base, members)
        parts = [columns[members[index]] for index in (members if is_named else sorted(members))]
        if len({annotations_of(part).labels is None for part in parts}) > 1:
            doubt = next((f": {doubt}" for part in parts if (doubt := annotations_of(part).doubt)), "")
            raise InputError(f"some of the columns of {base} hold text, and others numbers{doubt}")
        joined[base] = side_by_side(parts, shape, [name[len(base) + 1 : -1] for name in members.values() if is_named])
    return joined


def shape_of(base: str, members: Mapping[tuple[int, ...], str]) -> tuple[int, ...]:
    """The shape of the array that has these indexes. Raises InputError if one is missing."""
    axes = [range(min(axis), max(axis) + 1) for axis in zip(*members, strict=False)]
    shape = tuple(map(len, axes))
    if np.prod(shape, dtype=float) != len(members) or set(itertools.product(*axes)) != set(members):
        raise InputError(f"the numbered columns of {base} have a gap, or one of them holds no numbers")
    return shape


def are_successive(first: Column, second: Column) -> bool:
    """Whether `s1` and `s2` are a value and the next, rather than two dimensions of one."""
    now, after = head(first, SAMPLE_ROWS), head(second, SAMPLE_ROWS)
    moves = ~same_states(now[:-1], now[1:])
    # Half of the changes in values of two kinds match by chance.
    least = 0.5 if len(np.unique(now)) > 2 else 0.75
    return bool(same_states(after[:-1], now[1:])[moves].sum() > least * moves.sum())


def _base_and_index(name: str, is_export: bool) -> tuple[str, tuple[int, ...] | str]:
    if indexed := _INDEXED.fullmatch(name):
        return indexed[1], tuple(map(int, indexed[2].split(",")))
    # In other people's tables, brackets mostly hold a unit.
    named = _NAMED.fullmatch(name)
    return (
        (named[1], named[2])
        if named and (is_export or (len(named[1]) > 1 and role_of(named[1]) in VECTOR_ROLES))
        else (name, ())
    )


def _is_export(columns: Mapping[str, Any]) -> bool:
    return {"episode_ids", "episode_steps"} <= columns.keys()
