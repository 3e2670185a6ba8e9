"""A next observation of None, which a terminal may have. The row's own stands in for it, with `next_known` false."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from replaycli.errors import UsageError
from replaycli.padding import LENGTHS
from replaycli.schema import FLAG, Array
from replaycli.store.live.fields import partner_of
from replaycli.store.live.values import as_numbers, as_values, checked_array


def with_placeholders(given: dict[str, Any], *, many: bool) -> tuple[dict[str, Any], Array | None]:
    """The rows without None for a next observation, and which had it: one flag for all, or one each. None if none."""
    if "next_observations" not in given or given.get("observations") is None:
        return given, None
    now, after = given["observations"], given["next_observations"]
    if after is None:
        if isinstance(lengths := given.get(LENGTHS), Mapping) and "observations" in lengths:
            given = given | {LENGTHS: {**lengths, "next_observations": lengths["observations"]}}
        states = [name for name, value in given.items() if value is None and partner_of(name)]
        return given | {name: given.get(name.removeprefix("next_")) for name in states}, np.array(True)
    if not many:
        return given, None
    gaps: list[Array] = []
    filled = _filled("observations", now, after, gaps)
    return (given | {"next_observations": filled}, np.logical_or.reduce(gaps)) if gaps else (given, None)


def with_next_known(given: dict[str, Any], lacking: Array) -> dict[str, Any]:
    """The rows with their `next_known`. `terminals` must be one flag a row by now. Refuses None elsewhere."""
    terminals = as_numbers("terminals", given.get("terminals", False)).astype(bool)
    if lacking.shape not in ((), terminals.shape):
        raise UsageError(f"next_observations has {len(lacking)} rows, and terminals the shape {terminals.shape}")
    if (lacking & ~terminals).any():
        raise UsageError(
            "next_observations is None in a row that is not terminal, and learning needs it there, also at a timeout; "
            "pass what the environment gave; nothing was added"
        )
    known = np.ones(terminals.shape, bool)
    if "next_known" in given:
        known = checked_array("next_known", given["next_known"], FLAG, terminals.shape)
    return given | {"next_known": known & ~lacking}


def _filled(name: str, now: Any, after: Any, gaps: list[Array]) -> Any:
    """`after` with the rows of `now` for its Nones, whose flags go to `gaps`. Either may be a group of fields."""
    if isinstance(now, Mapping) and isinstance(after, Mapping):
        return {key: _filled(f"{name}/{key}", now.get(key), one, gaps) for key, one in after.items()}
    is_list = isinstance(after, list) or (isinstance(after, np.ndarray) and after.dtype.hasobject and after.ndim == 1)
    if now is None or not is_list or not any(one is None for one in after):
        return after
    if isinstance(now, Mapping):
        raise UsageError(
            f"{name} is a group, so next_{name} must be None or a dict, with None in each member's list; "
            "nothing was added"
        )
    own = as_values(name, now)
    if own.shape[:1] != (len(after),) or (gaps and len(gaps[0]) != len(after)):
        raise UsageError(f"next_{name} has {len(after)} rows, unlike the other observations; nothing was added")
    gaps.append(np.array([one is None for one in after]))
    return [own[row] if one is None else one for row, one in enumerate(after)]
