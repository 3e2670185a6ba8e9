"""A live buffer's fields, from `fields=` or from its first row."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from replaycli.errors import UsageError
from replaycli.schema import FIXED_DTYPES, Field, breaches, in_standard_order, members
from replaycli.store.live.extras import FLAG
from replaycli.store.live.rings import OWN_COLUMNS
from replaycli.store.live.values import as_numbers


def declared_types(fields: object) -> dict[str, Field]:
    """Each value is a dtype, a (shape, dtype) pair, anything with `shape` and `dtype`, or a dict of these."""
    if not isinstance(fields, Mapping):
        raise UsageError("fields must be a dict, such as {'observations': ((4,), 'float32'), 'actions': 'int64'}")
    types = _declared(fields, "")
    if not members("next_observations", types):
        types |= {f"next_{name}": types[name] for name in members("observations", types)}
    return completed_types(types)


def inferred_types(flat: Mapping[str, Any], *, many: bool) -> dict[str, Field]:
    """From one row, or with `many` from arrays of rows."""
    arrays = {name: as_numbers(name, value) for name, value in flat.items()}
    types = {name: Field.of(array if many else array[None]) for name, array in arrays.items()}
    for name in members("observations", types):
        # A first observation of zeros is often made of integers.
        if (after := types.get(f"next_{name}")) and (after.dtype.kind == "f") > (types[name].dtype.kind == "f"):
            types[name] = Field(after.dtype, types[name].shape)
    fixed = {name: Field(dtype, types[name].shape) for name, dtype in FIXED_DTYPES.items() if name in types}
    return completed_types(types | fixed)


def with_own_columns(types: Mapping[str, Field]) -> dict[str, Field]:
    """Rewards and costs become floats, since a first reward of 0 says nothing about the next."""
    floats = {
        name: Field(np.dtype(np.float64), field.shape)
        for name, field in types.items()
        if name in ("rewards", "costs") and field.dtype.kind in "biu"
    }
    return in_standard_order({**types, **floats, **OWN_COLUMNS})


def placeholder_types() -> dict[str, Field]:
    """What a file holds until its first row, so that it is well formed."""
    return declared_types({"observations": "float32", "actions": "float32"})


def completed_types(types: dict[str, Field]) -> dict[str, Field]:
    """With the fields that every live buffer has. Raises UsageError if they break the format."""
    if members("serial", types):
        raise UsageError("a live buffer numbers its rows itself, as `serial`; leave that field out or rename it")
    columns = with_own_columns({"terminals": FLAG, "timeouts": FLAG} | types)
    if found := breaches(columns):
        raise UsageError(f"these fields can't be stored: {'; '.join(found)}")
    return columns


def _declared(fields: Mapping[Any, Any], prefix: str) -> dict[str, Field]:
    types = {}
    for key, value in fields.items():
        # gymnasium's Dict and Tuple spaces keep their parts in `spaces`.
        parts = getattr(value, "spaces", value if isinstance(value, Mapping) else None)
        if parts is None:
            types[f"{prefix}{key}"] = _type_of(f"{prefix}{key}", value)
        else:
            types |= _declared(parts if isinstance(parts, Mapping) else dict(enumerate(parts)), f"{prefix}{key}/")
    return types


def _type_of(name: str, value: Any) -> Field:
    try:
        if isinstance(value, str | type | np.dtype):
            shape, dtype = (), value
        elif isinstance(value, tuple | list):
            shape, dtype = value[::-1] if value and isinstance(value[0], str | type | np.dtype) else value
        else:
            shape, dtype = value.shape, value.dtype
        return Field.of(np.empty((0, *np.atleast_1d(shape).tolist()), dtype))
    except (AttributeError, TypeError, ValueError):
        raise UsageError(
            f"the type of {name} must be a dtype, a pair such as ((4,), 'float32'), or a gymnasium space, not {value!r}"
        ) from None
