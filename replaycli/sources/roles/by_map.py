"""Roles that the user gives with --map."""

from __future__ import annotations

import re
from dataclasses import dataclass

from replaycli.errors import LayoutError, UsageError
from replaycli.reporting import counted, listed
from replaycli.sources.names import role_of
from replaycli.sources.roles.role import CONSTRAINT, DROPPED, Role, Roles
from replaycli.sources.tables.packed import PACKED, is_packed, pack, range_label, unpack
from replaycli.sources.tables.table import Table

REASON = "--map"
EXAMPLES = "such as obs,action,reward,next_obs,done or observations=obs_buf,actions=acts"


@dataclass(frozen=True)
class UserMap:
    """A parsed --map: role names, with the key, position or column range that each was given, if any."""

    names: tuple[str, ...] = ()
    targets: tuple[str, ...] = ()

    @classmethod
    def parse(cls, text: str | None) -> UserMap:
        if text is None:
            return cls()
        entries = [[word.strip() for word in entry.split("=", 1)] for entry in text.split(",")]
        if not all(word for entry in entries for word in entry) or len({len(entry) for entry in entries}) > 1:
            raise UsageError(f"--map takes one name for each slot, or NAME=WHERE pairs, {EXAMPLES}; not {text!r}")
        names = tuple(_role_name(entry[0]) for entry in entries)
        targets = tuple(entry[1] for entry in entries if len(entry) == 2)
        fields = [field for name in names if name != DROPPED for field in name.split("+")]
        for repeated in (fields, targets):
            if twice := [word for word in repeated if repeated.count(word) > 1]:
                raise UsageError(f"--map names {twice[0]} twice")
        return cls(names, targets)

    @property
    def keys(self) -> list[str]:
        """The targets that are names in the file."""
        return [target for target in self.targets if not re.fullmatch(r"[-\d:]+", target)]

    def roles(self, table: Table) -> Roles:
        """The roles of the slots that the map mentions. Column ranges cut a packed table's array first."""
        labels = list(self.targets)
        if any(":" in target for target in self.targets):
            pack(table)
        if is_packed(table):
            width = table.slots[PACKED].column.shape[1]
            ranges = [_column_range(text, width) for text in labels or map(str, range(len(self.names)))]
            unpack(table, ranges)
            labels = [range_label(*span) for span in ranges] if labels else []
        own = [label for label in table.slots if table.named or label[0].isdigit()]
        if not self.targets:
            labels = [label for label in own if label not in table.settled]
            if len(labels) != len(self.names):
                raise LayoutError(
                    f"--map has {counted(len(self.names), 'name')}, but there are {counted(len(labels), 'slot')}; "
                    f"give one for each, with {DROPPED} to leave one out"
                )
        if unknown := [label for label in labels if label not in table.slots]:
            raise LayoutError(
                f"--map names {unknown[0]}, which the rows don't have; they have {listed(table.slots, 20)}"
            )
        return {label: Role(name, REASON) for label, name in zip(labels, self.names, strict=True)}


def _role_name(word: str) -> str:
    if word in (DROPPED, "_"):
        return DROPPED
    if {role_of(part) for part in word.split("+")} == {"rewards", "costs"}:
        return CONSTRAINT
    if not re.fullmatch(r"\w+(/\w+)*", word):
        raise UsageError(f"--map can't call a field {word!r}: use letters, digits and underscores")
    return word if "/" in word else role_of(word) or word


def _column_range(text: str, width: int) -> tuple[int, int]:
    match = re.fullmatch(r"(-?\d{1,9})|(-?\d{1,9})?:(-?\d{1,9})?", text)
    if match is None:
        raise LayoutError(
            f"the array's columns have no names, so --map takes numbers and ranges such as 0:4, not {text}"
        )
    start = int(match[1] or match[2] or 0)
    start += width * (start < 0)
    stop = start + 1 if match[1] else int(match[3] or width)
    stop += width * (stop < 0)
    if not 0 <= start < stop <= width:
        raise LayoutError(f"--map names the columns {text}, but the array has {counted(width, 'column')}")
    return start, stop
