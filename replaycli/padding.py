"""Ragged values, which are padded with zeros to the longest. The field `lengths/NAME` has each row's own length.

Lengths of shape (N,) count along a row's first axis, and those of shape (N, agents) along its second.
"""

from collections.abc import Collection, Mapping

import numpy as np

from replaycli.errors import InputError
from replaycli.limiting import current_limits, how_to_raise
from replaycli.schema import Array, Field, known_flag, known_name, members

LENGTHS = "lengths"
LENGTH = np.dtype(np.int32)
# Padding that takes less room than this harms nobody.
HARMLESS_BYTES = 1 << 24


def lengths_name(name: str) -> str:
    return f"{LENGTHS}/{name}"


def ragged_fields(fields: Mapping[str, Field]) -> dict[str, str]:
    """The name of the lengths, for each field that is padded."""
    found: dict[str, str] = {}
    for name, field in fields.items():
        lengths = fields.get(lengths_name(name))
        if lengths and lengths.dtype.kind in "iu" and lengths.labels is None and len(lengths.shape) < len(field.shape):
            found |= {name: lengths_name(name)} if field.shape[: len(lengths.shape)] == lengths.shape else {}
    return found


def marks_of(name: str, fields: Mapping[str, Field]) -> list[str]:
    """The fields that say which of this one's values are real: its lengths and its `known_flag`, if it has them."""
    own = {one: fields[one] for one in (name, lengths_name(name)) if one in fields}
    return list(filter(None, (ragged_fields(own).get(name), known_flag(name, fields))))


def state_names(names: Collection[str]) -> dict[str, str]:
    """Those of the names that hold a state or a next state, lengths and flags too, each with its name as a state."""
    return {
        mark(name): mark(name.removeprefix("next_"))
        for name in members("observations", names) + members("next_observations", names)
        for mark in (str, lengths_name, known_name)
        if mark(name) in names
    }


def out_of_range(rows: Array, lengths: Array) -> Array:
    """Flags for the lengths that padded rows can't have."""
    return np.asarray((lengths < 0) | (lengths > rows.shape[lengths.ndim]))


def is_real(rows: Array, lengths: Array) -> Array:
    """Flags that broadcast against padded rows, and are false in the padding."""
    real: Array = np.arange(rows.shape[lengths.ndim]) < lengths[..., None]
    return real.reshape(real.shape + (1,) * (rows.ndim - real.ndim))


def resized(shape: tuple[int, ...], axis: int, width: int) -> tuple[int, ...]:
    """The shape with this length along one axis."""
    return (*shape[:axis], width, *shape[axis + 1 :])


def with_width(rows: Array, axis: int, width: int) -> Array:
    """The rows cut, or padded with zeros, to this length along one axis."""
    if rows.shape[axis] >= width:
        return rows[(slice(None),) * axis + (slice(width),)]
    return np.pad(rows, [(0, width - size if place == axis else 0) for place, size in enumerate(rows.shape)])


def check_padding(field: Field, rows: int, width: int, mean_length: float, longest: str = "a row") -> None:
    """Raises InputError if padding to `width` would blow up the rows of a field."""
    if (size := rows * field.row_bytes) > HARMLESS_BYTES and width > current_limits().padding * mean_length:
        raise InputError(
            f"{longest} has length {width:,}, where the mean is {mean_length:,.1f}, so padding all rows would take "
            f"{size / 1e6:,.0f} MB; shorten it, or {how_to_raise('padding')}"
        )
