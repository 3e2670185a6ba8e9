"""From what a training loop passes to arrays of a field's dtype and shape, refusing whatever would not be kept."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from replaycli.errors import InputError, UsageError
from replaycli.reporting import listed
from replaycli.schema import NUMERIC_KINDS, Array, Block, Field
from replaycli.store.live.rings import OWN_COLUMNS

DEFAULTS = {"timeouts": False, "next_known": True, "source_serial": -1}


class RowForm:
    """The fields that a row must bring, and the columns that they go to."""

    def __init__(self, columns: Mapping[str, Array]) -> None:
        self._types = {name: Field.of(column) for name, column in columns.items() if name not in OWN_COLUMNS}
        self._names = frozenset(self._types)
        self._defaults = {name: value for name, value in DEFAULTS.items() if name in self._types}
        self._plan = [
            (name, columns[name], field.dtype, field.shape, _safe_types(field), _float_limit(field))
            for name, field in self._types.items()
        ]

    def write(self, row: dict[str, Any], slot: int) -> None:
        """Store one row. If it is refused, the slot holds rubbish."""
        if row.keys() != self._names:
            row = self._defaults | row
            if row.keys() != self._names:
                row = self._complete(row)
        for name, column, dtype, shape, safe, limit in self._plan:
            value = row[name]
            kind = type(value)
            # What surely fits skips the checks, which cost more than all the rest.
            if not (
                (kind is np.ndarray and value.dtype is dtype and value.shape == shape)
                or kind in safe
                or (isinstance(value, float) and -limit < value < limit)
            ):
                value = fitted(name, value, self._types[name])
            column[slot] = value

    def block(self, given: dict[str, Any]) -> Block:
        """Some rows, checked."""
        given = self._complete(given)
        rows = as_numbers("terminals", given["terminals"]).shape
        if len(rows) != 1:
            raise UsageError(f"terminals must have one flag for each row, not the shape {rows}; `add` takes one row")
        given = {name: np.full(rows, value) for name, value in self._defaults.items()} | given
        return {name: fitted(name, given[name], field, rows) for name, field in self._types.items()}

    def _complete(self, given: dict[str, Any]) -> dict[str, Any]:
        flat = flattened(given, self._names)
        problems = []
        if missing := [name for name in self._types if name not in flat and name not in self._defaults]:
            problems.append(f"lacks {listed(missing)}")
        if unknown := [name for name in flat if name not in self._names]:
            problems.append(f"has {listed(unknown)}, which this buffer does not")
        if problems:
            raise UsageError(f"the row {' and '.join(problems)}; the fields are {listed(self._types, 20)}")
        return flat


def flattened(given: Mapping[Any, Any], whole: frozenset[str] = frozenset(), prefix: str = "") -> dict[str, Any]:
    """With dicts and tuples as groups, unless their name is among the fields in `whole`."""
    flat: dict[str, Any] = {}
    for key, value in given.items():
        name = f"{prefix}{key}"
        if name not in whole and isinstance(value, Mapping | tuple):
            flat |= flattened(dict(enumerate(value)) if isinstance(value, tuple) else value, whole, name + "/")
        else:
            flat[name] = value
    return flat


def as_numbers(name: str, value: object) -> Array:
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise UsageError(f"{name} is not an array of numbers ({error}); nothing was added") from error
    if array.dtype.kind not in NUMERIC_KINDS:
        raise UsageError(f"{name} must hold numbers that numpy has a type for, not {value!r:.60}; nothing was added")
    return array


def fitted(name: str, value: object, field: Field, rows: tuple[int, ...] = ()) -> Array:
    """A float may be rounded to a shorter float. Any other change of value is refused."""
    array = as_numbers(name, value)
    if array.shape != rows + field.shape:
        raise UsageError(f"{name} must have the shape {rows + field.shape}, not {array.shape}; nothing was added")
    if array.dtype == field.dtype:
        return array
    with np.errstate(all="ignore"):
        cast = array.astype(field.dtype)
        changed = np.isinf(cast) > np.isinf(array) if field.dtype.kind == "f" else cast != array
    if np.count_nonzero(changed):
        raise UsageError(
            f"{name} is {field.dtype}, which can't hold {array[changed].flat[0]}; nothing was added "
            "(fields= in replaycli.create sets the types)"
        )
    return cast


def checked_priorities(value: object, rows: tuple[int, ...] = ()) -> Array:
    priorities = fitted("priorities", value, OWN_COLUMNS["priorities"], rows)
    if (wrong := ~((priorities >= 0) & (priorities < np.inf))).any():
        raise UsageError(
            f"priorities must be finite numbers from 0 up, not {priorities[wrong].flat[0]}; nothing was added"
        )
    return priorities


def check_stored_priorities(raw: Array, path: Path) -> None:
    if len(wrong := np.flatnonzero(~np.isfinite(raw) | (raw < 0))):
        raise InputError(
            f"{path}: the priority of row {wrong[0]} is {raw[wrong[0]]}, where a finite number from 0 up was expected; "
            "mend or drop the field with `replaycli set`"
        )


def _safe_types(field: Field) -> frozenset[type]:
    return frozenset() if field.shape else frozenset((field.dtype.type, bool, np.bool_))


def _float_limit(field: Field) -> float:
    return float(np.finfo(field.dtype).max) if field.dtype.kind == "f" and not field.shape else 0.0
