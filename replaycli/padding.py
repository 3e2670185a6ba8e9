"""Ragged values, which are padded with zeros to the longest. The field `lengths/NAME` has each row's own length.

Lengths of shape (N,) count along a row's first axis, and those of shape (N, agents) along its second.
"""

from collections.abc import Mapping

import numpy as np

from replaycli.errors import InputError
from replaycli.limiting import current_limits, how_to_raise
from replaycli.schema import Array, Field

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


def is_real(rows: Array, lengths: Array) -> Array:
    """Flags that broadcast against padded rows, and are false in the padding."""
    real: Array = np.arange(rows.shape[lengths.ndim]) < lengths[..., None]
    return real.reshape(real.shape + (1,) * (rows.ndim - real.ndim))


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
