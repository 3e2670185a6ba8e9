"""The object around a buffer's rows, whose counters say how full it is and where its ring begins."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from replaycli.sources.names import CAPACITY_NAMES, CURSOR_NAMES, FULL_NAMES, SIZE_NAMES, squashed
from replaycli.sources.values import Where, is_number, plain


@dataclass(frozen=True)
class Holder:
    """The members of a mapping or object, and where it is in the file."""

    where: Where
    members: dict[str, Any]

    def numbers(self, names: Iterable[str]) -> dict[str, Any]:
        """The members that hold one number under any of these squashed names, in the order of the names."""
        by_name = {squashed(key): key for key in self.members}
        found = {by_name[name]: plain(self.members[by_name[name]]) for name in names if name in by_name}
        found = {
            key: value.item() if getattr(value, "shape", None) == (1,) and isinstance(value, np.ndarray) else value
            for key, value in found.items()
        }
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
