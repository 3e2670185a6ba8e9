"""Gymnasium spaces, as Minari writes them in JSON. Format 1 holds none, so they are inferred from the fields."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from replaycli.schema import Field, members
from replaycli.store.buffer import Buffer


def space_of(name: str, buffer: Buffer) -> dict[str, Any]:
    """Whole numbers are Discrete, up to the largest seen. Actions lie within 1, or else within what is seen."""
    if name not in buffer.fields:
        spaces = {key: space_of(f"{name}/{key}", buffer) for key in _keys_of(name, buffer.fields)}
        if is_tuple(name, buffer.fields):
            return {"type": "Tuple", "subspaces": [spaces[str(index)] for index in range(len(spaces))]}
        return {"type": "Dict", "subspaces": spaces}
    field = buffer.fields[name]
    if not name.startswith("actions"):
        field = Field(stored_dtype(name, buffer.fields), field.shape)
    low: Any
    high: Any
    if field.dtype.kind in "iu" and not field.shape:
        seen = [buffer.stats(one) for one in (name, f"next_{name}") if one in buffer.fields]
        low, high = min(0, *(int(stats.min) for stats in seen)), max(int(stats.max) for stats in seen)
        return {"type": "Discrete", "dtype": "int64", "start": low, "n": high - low + 1}
    if field.dtype.kind == "b":
        low, high = False, True
    elif name.startswith("actions"):
        stats = buffer.stats(name)
        low, high = np.nan_to_num(stats.min), np.nan_to_num(stats.max)
        if field.dtype.kind == "f" and low.min() >= -1 and high.max() <= 1:
            low, high = -1, 1
    else:
        low, high = (
            (-np.inf, np.inf) if field.dtype.kind == "f" else (np.iinfo(field.dtype).min, np.iinfo(field.dtype).max)
        )
    low, high = (np.full(field.shape, bound, field.dtype).tolist() for bound in (low, high))
    return {"type": "Box", "dtype": field.dtype.name, "shape": list(field.shape), "low": low, "high": high}


def stored_dtype(name: str, fields: Mapping[str, Field]) -> np.dtype[Any]:
    """The type of one array for a field and its next values."""
    return np.result_type(fields[name].dtype, fields[f"next_{name}"].dtype)


def is_tuple(group: str, fields: Iterable[str]) -> bool:
    """Whether a group's keys are the numbers from 0."""
    keys = _keys_of(group, fields)
    return set(keys) == set(map(str, range(len(keys))))


def holds_images(space: dict[str, Any]) -> bool:
    inner = space.get("subspaces", [])
    own = space.get("dtype") == "uint8" and len(space["shape"]) in (2, 3)
    return own or any(map(holds_images, inner.values() if isinstance(inner, dict) else inner))


def _keys_of(group: str, fields: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(name[len(group) + 1 :].partition("/")[0] for name in members(group, fields)))
