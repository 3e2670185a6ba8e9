"""The object around a buffer's rows, whose counters say how full it is and where its ring begins."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from replaycli.errors import InputError
from replaycli.sources.names import CAPACITY_NAMES, CURSOR_NAMES, FULL_NAMES, SIZE_NAMES, squashed
from replaycli.sources.values import Where, children, is_array, is_integer, is_number, plain


@dataclass(frozen=True)
class Holder:
    """The members of a mapping or object, and where it is in the file."""

    where: Where
    members: dict[str, Any]

    def has(self, *keys: str) -> bool:
        return all(key in self.members for key in keys)

    def get(self, key: str) -> Any:
        """A member as a plain value, or None."""
        return plain(self.members.get(key))

    def is_set(self, key: str) -> bool:
        value = self.get(key)
        return is_number(value) and bool(value)

    def child(self, key: str) -> Holder:
        member = self.get(key)
        return Holder((*self.where, key), children(member) if isinstance(member, Mapping) else {})

    def numbered(self, prefix: str) -> dict[int, str]:
        """The keys that are a number, after `prefix` or alone, by that number and in its order."""
        found = {int(digits): key for key in self.members if (digits := key.removeprefix(prefix)).isdecimal()}
        return dict(sorted(found.items()))

    def paths(self, *keys: str) -> list[Where]:
        return [(*self.where, key) for key in keys]

    def integer(self, key: str, low: int, high: float = math.inf) -> int:
        value = self.get(key)
        if not is_integer(value) or not low <= value <= high:
            raise InputError(f"the buffer is damaged: its {key} is not a whole number from {low} to {high}")
        return int(value)

    def integers(self, key: str) -> list[int]:
        values = self.get(key)
        if not is_array(values) or values.dtype.kind not in "iu":
            raise InputError(f"the buffer is damaged: its {key} is not an array of whole numbers")
        return [int(value) for value in values[:].reshape(-1)]

    def numbers(self, names: Iterable[str]) -> dict[str, Any]:
        """The members that hold one number under any of these squashed names, in the order of the names."""
        by_name = {squashed(key): key for key in self.members}
        found = {by_name[name]: plain(self.members[by_name[name]]) for name in names if name in by_name}
        found = {key: value[:][0] if is_array(value) and value.shape == (1,) else value for key, value in found.items()}
        return {key: value for key, value in found.items() if is_number(value)}

    def counters(self, names: Iterable[str]) -> dict[str, int]:
        return {
            key: int(value)
            for key, value in self.numbers(names).items()
            if not isinstance(value, bool | np.bool_) and 0 <= value < 2**63 and value == int(value)
        }

    @property
    def cursors(self) -> dict[str, int]:
        return self.counters(CURSOR_NAMES)

    @property
    def sizes(self) -> dict[str, int]:
        return self.counters(SIZE_NAMES)

    @property
    def capacity(self) -> int | None:
        return next(iter(self.counters(CAPACITY_NAMES).values()), None)

    @property
    def full(self) -> bool | None:
        flags = [value for value in self.numbers(FULL_NAMES).values() if isinstance(value, bool | np.bool_)]
        return bool(flags[0]) if flags else None
