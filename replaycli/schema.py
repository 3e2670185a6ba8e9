"""The fields of format 1: their names, their order, and what a well-formed set of them looks like."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from dataclasses import field as dataclass_field
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from replaycli.public import public

Array: TypeAlias = NDArray[Any]
Block: TypeAlias = dict[str, Array]
"""Some rows: arrays with the same leading length, keyed by field name."""

FORMAT_VERSION, POOLED_VERSION = 1, 2
"""The second is that of a file whose frames are stored once."""
NUMERIC_KINDS = "biuf"

STANDARD_NAMES = (
    "observations",
    "actions",
    "rewards",
    "costs",
    "next_observations",
    "next_known",
    "terminals",
    "timeouts",
    "episode_ids",
    "episode_steps",
    "priorities",
    "partition",
)
REQUIRED_NAMES = (
    "observations",
    "actions",
    "next_observations",
    "terminals",
    "timeouts",
    "episode_ids",
    "episode_steps",
)
RESERVED_NAMES = ("indices", "weights", "mask", "discounts", "in_partition", "metadata", "live")
FIXED_DTYPES: dict[str, np.dtype[Any]] = {
    "next_known": np.dtype(bool),
    "terminals": np.dtype(bool),
    "timeouts": np.dtype(bool),
    "episode_ids": np.dtype(np.int64),
    "episode_steps": np.dtype(np.int32),
    "priorities": np.dtype(np.float64),
    "partition": np.dtype(bool),
}
SCALAR_NAMES = ("rewards", "costs", *FIXED_DTYPES)
END_FLAGS = ("terminals", "timeouts")
NUMBERING = ("episode_ids", "episode_steps")
DEFAULT_PARTITION_RULE = "costs > 0"


@public
@dataclass(frozen=True)
class Field:
    """The type of one field: its dtype, and the shape of one row. Labels and names take no part in `==`."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...] = ()
    labels: tuple[str, ...] | None = dataclass_field(default=None, compare=False, repr=False)
    """For a field of text, which holds integer codes: the text of each code."""
    names: tuple[str, ...] | None = dataclass_field(default=None, compare=False, repr=False)
    """For a field of vectors: a name for each dimension, if it has any."""

    @classmethod
    def of(cls, rows: Any) -> Field:
        """The type of an array, or of anything else with a `dtype` and a `shape` that starts with the row axis."""
        return cls(np.dtype(rows.dtype).newbyteorder("="), tuple(rows.shape[1:]))

    @property
    def size(self) -> int:
        """Values in one row."""
        return math.prod(self.shape)

    @property
    def row_bytes(self) -> int:
        return self.size * self.dtype.itemsize

    def empty(self, rows: int) -> Array:
        return np.empty((rows, *self.shape), self.dtype)

    def __str__(self) -> str:
        return f"{self.dtype} {self.shape}" if self.shape else str(self.dtype)


FLAG = Field(np.dtype(bool))


def telling_names(field: Field) -> tuple[str, ...] | None:
    """The names to show for a field's dimensions. None too if they only count, as `obs_0` and `obs_1` do."""
    names = field.names or ()
    stems = {name.removesuffix(str(place)) if name.endswith(str(place)) else None for place, name in enumerate(names)}
    return None if len(stems) <= 1 and None not in stems else field.names


def root_of(name: str) -> str:
    """The group that holds a field, or the field itself: `observations` for `observations/pos`."""
    return name.partition("/")[0]


def members(name: str, names: Iterable[str]) -> list[str]:
    """The fields that `name` stands for: itself, or all those in the group of that name."""
    return [other for other in names if other == name or other.startswith(name + "/")]


def is_next(name: str) -> bool:
    """Whether a field holds a value from after the step: `next_memory`, `next_infos/x` or `infos/next_x`."""
    # A part of the observation or the action never does, whatever its key, and neither do its lengths.
    is_given = root_of(name.removeprefix("lengths/")) in ("observations", "actions")
    return name != "next_known" and not is_given and "/next_" in f"/{name}"


def next_partners(fields: Mapping[str, Field]) -> dict[str, str]:
    """For each field that has one, the field of the same shape that holds its value after the step."""
    partners = {}
    for name in filter(is_next, fields):
        now = f"/{name}".replace("/next_", "/", 1)[1:]
        if now in fields and fields[now].shape == fields[name].shape:
            partners[now] = name
    return partners


def absent_value(dtype: np.dtype[Any]) -> float:
    """What a row holds in an extra field that it lacks: NaN among floats, and otherwise zero or false."""
    return math.nan if dtype.kind == "f" else 0


def known_name(name: str) -> str:
    """The flag that is false where a row lacks this integer or flag, since a filler there looks like a value."""
    # Inside the observations or the actions, it would be taken for a part of them.
    return f"{name.replace('/', '_') if root_of(name) in STANDARD_NAMES else name}_known"


def in_standard_order(fields: Mapping[str, Field]) -> dict[str, Field]:
    """Standard fields first, then the rest by name, with numbered parts in numeric order."""

    def rank(name: str) -> tuple[int, list[str]]:
        root = root_of(name)
        position = STANDARD_NAMES.index(root) if root in STANDARD_NAMES else len(STANDARD_NAMES)
        return position, [part.zfill(12) if part.isdigit() else part for part in name.split("/")]

    return {name: fields[name] for name in sorted(fields, key=rank)}


def format_errors(fields: Mapping[str, Field]) -> list[str]:
    """Each way in which a set of fields breaks format 1, as a phrase."""
    found = [f"{name} is missing" for name in REQUIRED_NAMES if not members(name, fields)]
    for name, field in fields.items():
        root = root_of(name)
        if any(part in ("", ".") for part in name.split("/")) or "\0" in name:
            found.append(f"{name!r} can't be the name of a field")
        elif root in RESERVED_NAMES:
            found.append(f"{root} is a reserved name")
        elif len(members(name, fields)) > 1:
            found.append(f"{name} is both a field and a group of fields")
        elif field.dtype.kind not in NUMERIC_KINDS:
            found.append(f"{name} holds {field.dtype}, not numbers")
        elif field.size == 0:
            found.append(f"{name} has no values in a row")
        elif root in SCALAR_NAMES and (field.shape or name != root):
            found.append(f"{root} must hold one number a row, but {name} is {field}")
        elif name in FIXED_DTYPES and field.dtype != FIXED_DTYPES[name]:
            found.append(f"{name} must be {FIXED_DTYPES[name]}, not {field.dtype}")
    now = {name: fields[name].shape for name in members("observations", fields)}
    after = {name.removeprefix("next_"): fields[name].shape for name in members("next_observations", fields)}
    if now and after and now != after:
        found.append("observations and next_observations have unlike keys or shapes")
    return found


def keys_of(group: str, names: Collection[str]) -> list[str]:
    """The keys directly under a group: `pos` for `observations/pos/x`."""
    return list(dict.fromkeys(root_of(name[len(group) + 1 :]) for name in members(group, names)))


def is_tuple(group: str, names: Collection[str]) -> bool:
    """Whether a group's keys are the numbers from 0."""
    keys = keys_of(group, names)
    return set(keys) == set(map(str, range(len(keys))))


def known_flag(name: str, fields: Mapping[str, Field]) -> str | None:
    """The field's own flag, if it has one: false for each row, or each agent in a row, that holds a filler."""
    flag = fields.get(own := known_name(name))
    return own if flag and flag.dtype == bool and flag.shape == fields[name].shape[: len(flag.shape)] else None


def has_placeholders(name: str, fields: Collection[str]) -> bool:
    """Whether `next_known` is about this field. That can have a `known_flag` too, as an agent's member does."""
    return root_of(name) == "next_observations" and "next_known" in fields


def known_flags(fields: Mapping[str, Field]) -> dict[str, str]:
    """`next_known` and each `known_flag`, with what it is about. A file without one has a value in every row."""
    flags = {flag: name for name in fields if (flag := known_flag(name, fields))}
    return flags | ({"next_known": "next_observations"} if "next_known" in fields else {})


def rows_with(flags: Array) -> Array:
    """(N,) flags for the rows of (N, ...) flags in which any is set."""
    return np.asarray(flags.any(axis=tuple(range(1, flags.ndim))))


def invalid_priorities(raw: Array) -> Array:
    """Flags for the priorities that are negative, infinite or NaN."""
    return ~((raw >= 0) & (raw < np.inf))


def partition_rule_of(names: Collection[str], stored: str | None) -> str | None:
    """The rule in force for these fields: a `partition` field, else the `stored` rule, else the default for costs."""
    return "partition" if "partition" in names else stored or (DEFAULT_PARTITION_RULE if "costs" in names else None)
