"""Turns MATLAB's values into plain ones: numbers, vectors of one axis, and matrices with time first.

Values that stand in the same place in each element of an array must be treated alike, so they are taken together.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from replaycli.reporting import listed
from replaycli.sources import names
from replaycli.sources.columns import slices
from replaycli.sources.files.opened import Loading
from replaycli.sources.layout import LayoutMismatchError
from replaycli.sources.matlab.time_axis import FIRST, LAST, Variable, time_axes
from replaycli.sources.matlab.values import Matrix, Shape, class_of
from replaycli.sources.pickles.stand_ins import Opaque
from replaycli.sources.targets import mentions
from replaycli.sources.values import SEQUENCES, KeyPath, UnusableColumn, path_text

EACH = "*"
"""In a path, any position in a list."""
MOST_SLOTS = 16
# A larger array is arranged as it is read.
SMALL_VALUES = 1 << 9
LARGEST_WHOLE = 2**53
_SAVE_AS = {
    **dict.fromkeys(("table", "timetable"), "table2struct(X, 'ToScalar', true)"),
    "timeseries": "X.Data",
    **dict.fromkeys(("string", "categorical"), "cellstr(X)"),
    "datetime": "posixtime(X)",
    "duration": "seconds(X)",
    "complex array": "real(X) and imag(X)",
}
_SAVE_OBJECT = "its values, in arrays, cells or structs"


@dataclass
class _Place:
    """All the values at one path, such as `episodes/*/obs`, and what is to become of them."""

    where: KeyPath
    values: list[Any]
    family: tuple[Any, ...] = ()
    """Equal for places that would have the same number of steps: a struct's fields, or the items of its cells."""
    role: str | None = None
    """By its own name, or by that of the struct or cell that it is a part of."""
    beside_steps: bool = False
    """Whether it stands beside states and actions, so that a struct here holds parts of a step."""
    inner: dict[Any, _Place] = field(default_factory=dict)
    """By field, by position in a cell that is a record, or under EACH."""
    moved: int = 0
    """How many of its matrices' last axes go to the front."""
    step: Shape | None = None
    """If they run over time: the shape of one step, which is all that is left of an episode with no more."""
    dtype: Any = None
    unusable: UnusableColumn | None = None
    is_wanted: bool = False

    def of_type(self, kind: Any) -> list[Any]:
        return [value for value in self.values if isinstance(value, kind)]

    def variable(self) -> Variable:
        lists = self.of_type(SEQUENCES) if EACH in self.inner else []
        shapes = {one.sizes for one in self.of_type(Matrix)} | {(len(items),) for items in lists}
        shapes |= {()} if self.of_type(str) else set()
        return Variable(frozenset(shapes), self.role, EACH in self.where, self.is_wanted)


def plain_variables(variables: dict[str, Any], loading: Loading) -> Any:
    """A file's variables as any loader gives them. Raises LayoutMismatchError if the steps' time axis is ambiguous."""
    places = list(_places_in(root := _Place((), [variables])))
    families: dict[tuple[Any, ...], list[_Place]] = {}
    classes: dict[str, list[str]] = {}
    targets = [re.split(r"[/\[]", target)[0] for target in loading.wanted]
    wanted = set(mentions(targets, {key for place in places for key in place.where}))
    for place in places:
        place.is_wanted = not wanted.isdisjoint(place.where)
        families.setdefault(place.family, []).append(place)
        for kind in dict.fromkeys(map(class_of, place.of_type(Opaque))):
            classes.setdefault(kind, []).append(path_text(place.where))
        if _may_count(place) and all(map(_is_whole, place.of_type(Matrix))):
            place.dtype = np.int64
    named = {key for key, family in families.items() if _names_steps(place.role for place in family)}
    named = {key for key, family in families.items() if sum(place.is_wanted for place in family) > 1} or named
    for key, family in families.items():
        _settle_time(family, loading, is_named=key in named, is_shown=key in named or not named)
    # Code is no data, and is named with whatever else was not kept.
    classes.pop("function_handle", None)
    for kind, paths in classes.items():
        loading.note("matlab_class", paths=paths, name=kind, way=_SAVE_AS.get(kind, _SAVE_OBJECT))
    return _plain(variables, root)


def _places_in(place: _Place) -> Iterator[_Place]:
    """The place, and all those within it, which are made on the way."""
    yield place
    lists, records = place.of_type(SEQUENCES), place.of_type(dict)
    if records and any(isinstance(item, dict) for items in lists for item in items):
        # MATLAB does not tell an array of one struct from a struct.
        lists, records = lists + [[record] for record in records], []
    keys = list(dict.fromkeys(key for record in records for key in record))
    holds_steps = _names_steps(map(names.role_of, keys))
    is_part = not holds_steps and place.beside_steps
    for key in keys:
        family, role = (place.family, place.role) if is_part else (place.where, None)
        role, values = role or names.role_of(key), [record.get(key) for record in records]
        place.inner[key] = _Place((*place.where, key), values, family, role, is_part or holds_steps)
    if lists and _are_records(lists, place):
        family = place.family if place.role else place.where
        for position, column in enumerate(zip(*lists, strict=True)):
            place.inner[position] = _Place((*place.where, str(position)), list(column), family, place.role)
    elif lists:
        items, family = [item for items in lists for item in items], (*place.family, max(map(len, lists)))
        place.inner[EACH] = _Place(
            (*place.where, EACH), items, family, place.role, bool(place.role) and place.beside_steps
        )
    for inner in place.inner.values():
        yield from _places_in(inner)


def _are_records(lists: list[Any], place: _Place) -> bool:
    """Whether cells hold unlike things, such as a step's values or whole columns, rather than steps or episodes."""
    if len(set(map(len, lists))) > 1 or len(first := lists[0]) > MOST_SLOTS:
        return False
    forms = [item.sizes if isinstance(item, Matrix) else type(item) for item in first]
    if len(set(forms) - {type(None)}) < 2 or set(forms) <= {dict, list, type(None)}:
        return False
    # The episodes in one cell differ too, but columns have their length in common.
    longest = [max(item.shape) for item in first if isinstance(item, Matrix)]
    return len(lists) > 1 or (not place.role and max(longest, default=0) - min(longest, default=0) < 2)


def _names_steps(roles: Iterable[str | None]) -> bool:
    return {"observations", "actions"} <= set(roles)


def _settle_time(family: list[_Place], loading: Loading, *, is_named: bool, is_shown: bool) -> None:
    """Find the time axis of each place. Only the steps are worth a refusal or a note, and not a network's weights."""
    places = {path_text(place.where): place for place in family}
    variables = {name: one for name, place in places.items() if (one := place.variable()).shapes}
    if (found := time_axes(variables, loading.pins.get("time_axis", ""))) is None:
        return
    matrices = [name for name in found.moved if len(variables[name].largest) > 1]
    if found.doubt and is_named:
        shapes = (f"{name} is {' x '.join(map(str, variables[name].largest))}" for name in matrices)
        raise LayoutMismatchError(
            f"can't tell which axis runs over time: {listed(shapes)}, so {found.doubt}; pass --pin time_axis={FIRST} "
            f"if each row is a step, or --pin time_axis={LAST} if each column is",
            "time_axis",
        )
    if found.doubt and any(one.is_repeated for one in variables.values()):
        return
    for name, moved in found.moved.items():
        shape = variables[name].largest
        places[name].moved, places[name].step = moved, None if moved > 1 else shape[:-1] if moved else shape[1:]
    # Beside a matrix of rewards, the axis that was moved may count episodes.
    has_episodes = any(variables[name].role == "rewards" for name in matrices)
    for end in (FIRST, LAST) if is_shown and (found.doubt or not has_episodes) else ():
        if paths := [name for name in matrices if bool(found.moved[name]) == (end == LAST)]:
            other = {"other": FIRST if end == LAST else LAST} if found.doubt else {}
            loading.note("time_axis_guess" if found.doubt else "time_axis", end=end, paths=paths, **other)
    # Without this, another column might take the role.
    taken = {variables[name].role for name in found.moved}
    for place in family:
        if is_named and place.role not in (None, *taken) and len(place.where[-1]) > 1 and place.of_type(Opaque):
            place.unusable = UnusableColumn(found.steps, f"it is a MATLAB {class_of(place.of_type(Opaque)[0])}")


def _may_count(place: _Place) -> bool:
    """Whether whole numbers here are integers, which MATLAB keeps as doubles. A matrix may hold anything."""
    if place.role:
        return place.role not in ("observations", "next_observations", *names.NUMBER_ROLES)
    return all(len(matrix.sizes) < 2 for matrix in place.of_type(Matrix))


def _is_whole(matrix: Matrix) -> bool:
    if matrix.dtype != np.float64:
        return False
    pieces = (rows for _, rows in slices(matrix.arranged())) if _is_large(matrix) else [matrix.arranged()[:]]
    return all(((rows == np.trunc(rows)) & (abs(rows) <= LARGEST_WHOLE)).all() for rows in pieces)


def _is_large(matrix: Matrix) -> bool:
    return math.prod(matrix.shape) > SMALL_VALUES


def _plain(value: Any, place: _Place) -> Any:
    if isinstance(value, Matrix):
        if place.step is not None and value.sizes == place.step:
            return value.arranged(0, place.dtype)[:].reshape(1, *place.step)
        column = value.arranged(place.moved, place.dtype)
        return column if _is_large(value) else column[:] if value.sizes else column[:][0]
    if isinstance(value, dict):
        if EACH in place.inner and not value.keys() <= place.inner.keys():
            return _plain([value], place)
        return {key: _plain(member, place.inner[key]) for key, member in value.items()}
    if isinstance(value, SEQUENCES):
        if EACH in place.inner:
            return [_plain(item, place.inner[EACH]) for item in value]
        return tuple(_plain(item, place.inner[position]) for position, item in enumerate(value))
    return place.unusable or value
