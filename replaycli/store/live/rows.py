"""Converts what a training loop passes to arrays of a field's dtype and shape, and refuses what would be lost."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from replaycli.dtypes import cast_checked, is_large, stack_exactly
from replaycli.errors import InputError, UsageError
from replaycli.schema import NUMERIC_KINDS, Array, Block, Field, invalid_priorities
from replaycli.store.live.rings import OWN_COLUMNS

DEFAULTS = {"timeouts": False, "next_known": True, "source_serial": -1}


class RowFormat:
    """Checks and stores rows against the fields that a caller gives, which are all but `OWN_COLUMNS`."""

    def __init__(self, types: Mapping[str, Field]) -> None:
        self.types = {name: field for name, field in types.items() if name not in OWN_COLUMNS}
        self.names = frozenset(self.types)
        self.defaults = {name: value for name, value in DEFAULTS.items() if name in self.types}
        self._plan = [
            (name, field.dtype, field.shape, _safe_types(field), _float_limit(field))
            for name, field in self.types.items()
        ]

    def write(self, row: dict[str, Any], columns: Mapping[str, Array], slot: int) -> None:
        """Store one row that has just these fields. If it is refused, the slot holds rubbish."""
        for name, dtype, shape, safe, limit in self._plan:
            value = row[name]
            kind = type(value)
            # What surely fits skips the checks, which cost more than all the rest.
            if not (
                (kind is np.ndarray and value.dtype is dtype and value.shape == shape)
                or kind in safe
                or (isinstance(value, float) and -limit < value < limit)
            ):
                value = checked_array(name, value, self.types[name])
            columns[name][slot] = value

    def checked(self, given: dict[str, Any], rows: tuple[int, ...]) -> Block:
        """Rows that have just these fields, as arrays of their types. `rows` is their number, or () for one row."""
        return {name: checked_array(name, given[name], field, rows) for name, field in self.types.items()}


def leading_shape(given: Mapping[str, Any]) -> tuple[int, ...]:
    """(N,) for N given rows, by their `terminals`."""
    if "terminals" not in given:
        raise UsageError("the rows lack terminals; nothing was added")
    rows = as_numbers("terminals", given["terminals"]).shape
    if len(rows) != 1:
        raise UsageError(f"terminals must have one flag for each row, not the shape {rows}; `add` takes one row")
    return rows


def as_numbers(name: str, value: object) -> Array:
    """A field's value as a numeric array of any dtype and shape."""
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise UsageError(f"{name} is not an array of numbers ({error}); nothing was added") from error
    if array.dtype.kind not in NUMERIC_KINDS:
        raise UsageError(f"{name} must hold numbers that numpy has a type for, not {value!r:.60}; nothing was added")
    if array is value or not array.ndim or hasattr(value, "dtype") or array.dtype != np.float64 or not is_large(array):
        return array
    # numpy has joined the numbers of a list as floats, which may have rounded an integer among them.
    exact, rounds = stack_exactly(np.array(value, object).ravel().tolist())
    if rounds:
        raise UsageError(f"{name} mixes numbers that no one dtype holds exactly: {value!r:.60}; nothing was added")
    return exact.reshape(array.shape)


def checked_array(name: str, value: object, field: Field, rows: tuple[int, ...] = ()) -> Array:
    """The value as an array of the field's dtype, with `rows` before its shape. A cast that loses is refused."""
    array = as_numbers(name, value)
    if array.shape != rows + field.shape:
        raise UsageError(f"{name} must have the shape {rows + field.shape}, not {array.shape}; nothing was added")
    if array.dtype == field.dtype:
        return array
    cast, changed = cast_checked(array, field.dtype)
    if np.count_nonzero(changed):
        raise UsageError(
            f"{name} is {field.dtype}, which can't hold {array[changed].flat[0]}; nothing was added "
            "(fields= in replaycli.create sets the types)"
        )
    return cast


def checked_priorities(value: object, rows: tuple[int, ...] = ()) -> Array:
    """The priorities that come with new rows, as float64."""
    priorities = checked_array("priorities", value, OWN_COLUMNS["priorities"], rows)
    if np.count_nonzero(wrong := invalid_priorities(priorities)):
        raise UsageError(
            f"priorities must be finite numbers from 0 up, not {priorities[wrong].flat[0]}; nothing was added"
        )
    return priorities


def check_stored_priorities(raw: Array, path: Path) -> None:
    """Refuse a file whose `priorities` field can't be sampled from."""
    if len(wrong := np.flatnonzero(invalid_priorities(raw))):
        raise InputError(
            f"{path}: the priority of row {wrong[0]} is {raw[wrong[0]]}, where a finite number from 0 up was expected; "
            "mend or drop the field with `replaycli set`"
        )


def _safe_types(field: Field) -> frozenset[type]:
    return frozenset() if field.shape else frozenset((field.dtype.type, bool, np.bool_))


def _float_limit(field: Field) -> float:
    return float(np.finfo(field.dtype).max) if field.dtype.kind == "f" and not field.shape else 0.0
