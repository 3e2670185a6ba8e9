"""The object around a buffer's rows, and the counters in it that say how full it is and where its ring begins."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from replaycli.errors import InputError
from replaycli.sources.names import CAPACITY_NAMES, FULL_NAMES, bare_name
from replaycli.sources.values import KeyPath, children, is_array, is_integer, is_number, plain


@dataclass(frozen=True)
class Counters:
    """An object's whole numbers by their keys, and its flag for a full buffer if it has one."""

    numbers: Mapping[str, int] = field(default_factory=dict)
    full: bool | None = None

    def named(self, names: Iterable[str]) -> dict[str, int]:
        """Those under any of these bare names, in the order of the names."""
        keys = {bare_name(key): key for key in self.numbers}
        return {keys[name]: self.numbers[keys[name]] for name in names if name in keys}

    @property
    def capacity(self) -> int | None:
        return next(iter(self.named(CAPACITY_NAMES).values()), None)


@dataclass(frozen=True)
class Container:
    """The members of a mapping or object, and where it is in the file."""

    where: KeyPath
    members: dict[str, Any]

    def has(self, *keys: str) -> bool:
        return all(key in self.members for key in keys)

    def get(self, key: str) -> Any:
        """A member as a plain value, or None."""
        return plain(self.members.get(key))

    def is_set(self, key: str) -> bool:
        value = self.get(key)
        return is_number(value) and bool(value)

    def child(self, key: str) -> Container:
        """A member that is a mapping or object itself. It is empty if there is no such member."""
        member = self.get(key)
        return Container((*self.where, key), children(member) if isinstance(member, Mapping) else {})

    def numbered(self, prefix: str) -> dict[int, str]:
        """The keys that are a number, after `prefix` or alone, by that number and in its order."""
        found = {int(digits): key for key in self.members if (digits := key.removeprefix(prefix)).isdecimal()}
        return dict(sorted(found.items()))

    def paths(self, *keys: str) -> list[KeyPath]:
        return [(*self.where, key) for key in keys]

    def integer(self, key: str, low: int, high: float = math.inf) -> int:
        """A member that must be a whole number from `low` to `high`, both included. Raises InputError otherwise."""
        value = self.get(key)
        if not is_integer(value) or not low <= value <= high:
            raise InputError(f"the buffer's {key} is not a whole number from {low} to {high}")
        return int(value)

    def integers(self, key: str) -> list[int]:
        values = self.get(key)
        if not is_array(values) or values.dtype.kind not in "iu":
            raise InputError(f"the buffer's {key} is not an array of whole numbers")
        return [int(value) for value in values[:].reshape(-1)]

    def numbers(self) -> dict[str, Any]:
        """The members that hold one number."""
        found = {key: plain(value) for key, value in self.members.items()}
        found = {key: value[:][0] if is_array(value) and value.shape == (1,) else value for key, value in found.items()}
        return {key: value for key, value in found.items() if is_number(value)}

    def counters(self) -> Counters:
        numbers = self.numbers()
        flags = {key: bool(value) for key, value in numbers.items() if isinstance(value, bool | np.bool_)}
        whole = {key: int(n) for key, n in numbers.items() if key not in flags and 0 <= n < 2**63 and n == int(n)}
        return Counters(whole, next((flag for key, flag in flags.items() if bare_name(key) in FULL_NAMES), None))
