"""The roles that a user gives with --map, and the words for them."""

from __future__ import annotations

import re
from dataclasses import dataclass
from itertools import pairwise

from replaycli.errors import LayoutError, UsageError
from replaycli.reporting import counted
from replaycli.sources import names
from replaycli.sources.arrangement import packed_column, range_label
from replaycli.sources.names import CONSTRAINT, DROPPED, role_of
from replaycli.sources.tables.table import PACKED, Table
from replaycli.sources.targets import QUOTED

EXAMPLES = "such as obs,action,reward,next_obs,done or observations=obs_buf,actions=acts"
# How commands and layout files spell the roles. `role_named` reads these, and their synonyms.
WORDS = {
    **{"observations": "obs", "actions": "action", "rewards": "reward", "costs": "cost", "priorities": "priority"},
    **{"next_observations": "next_obs", "terminals": "terminal", "timeouts": "timeout", CONSTRAINT: "reward+cost"},
    **{names.DONES: "done", names.MASKS: "mask", names.EPISODE_ENDS: "episode_end", names.CONTINUES: "not_episode_end"},
    **{names.EPISODE_STARTS: "episode_start", names.EPISODE_LABELS: "episode"},
}


@dataclass(frozen=True)
class UserMap:
    """A parsed --map: role names, with the key, position or column range that each was given, if any."""

    names: tuple[str, ...] = ()
    targets: tuple[str, ...] = ()

    @classmethod
    def parse(cls, text: str | None) -> UserMap:
        if text is None:
            return cls()
        entries = [[word.strip() for word in entry.split("=", 1)] for entry in _entries(text)]
        if not all(word for entry in entries for word in entry) or len({len(entry) for entry in entries}) > 1:
            joins = "; + joins columns, as in obs=x+y" * ("=" in text)
            raise UsageError(
                f"--map takes one name for each slot, or NAME=WHERE pairs, {EXAMPLES}; not {text!r}{joins}"
            )
        roles = tuple(role_named(entry[0]) for entry in entries)
        if "observations" not in roles and (contexts := [one for one in roles if one in names.CONTEXT_STEMS]):
            roles = tuple("observations" if role == contexts[0] else role for role in roles)
        targets = tuple(entry[1] for entry in entries if len(entry) == 2)
        fields = [field for name in roles if name != DROPPED for field in name.split("+")]
        for repeated in (fields, targets):
            if twice := [word for word in repeated if repeated.count(word) > 1]:
                raise UsageError(f"--map names {twice[0]} twice")
        return cls(roles, targets)

    @property
    def keys(self) -> list[str]:
        """The targets that are names in the file."""
        return [target for target in self.targets if not re.fullmatch(r"[-+\d:]+", target)]

    def columns(self, table: Table) -> tuple[tuple[str, str], ...]:
        """(label, role) pairs, as a layout has them."""
        labels = list(self.targets)
        has_ranges = PACKED in table.slots or any(":" in target for target in labels)
        if has_ranges and (packed := packed_column(table)) is not None:
            width = packed.shape[1]
            labels = [_range(text, width) for text in labels or map(str, range(width))]
        elif not labels:
            labels = mapped_labels(table)
        if len(labels) != len(self.names):
            raise LayoutError(
                f"--map has {counted(len(self.names), 'name')}, but there are {counted(len(labels), 'slot')}; "
                f"give one for each, with {DROPPED} to leave one out"
            )
        return tuple(zip(labels, self.names, strict=True))


def mapped_labels(table: Table) -> list[str]:
    """The slots that a --map without pairs names, in order."""
    return [label for label in table.slots if (table.named or label[0].isdigit()) and label not in table.known_roles]


def role_named(word: str) -> str:
    """The role that a user's word stands for, or else the word itself as a field's name."""
    if word in (DROPPED, "_"):
        return DROPPED
    if {role_of(part) for part in word.split("+")} == {"rewards", "costs"}:
        return CONSTRAINT
    if not re.fullmatch(r"\w+(/\w+)*", word):
        raise UsageError(f"a field can't be called {word!r}: use letters, digits and underscores")
    return word if "/" in word else role_of(word) or word


def _entries(text: str) -> list[str]:
    """The text cut at each comma that is not in a quoted name, or between the indexes of `pose[0,1]`."""
    hidden = re.sub(rf"(?<=[=+])\s*{QUOTED}|\[[\d, ]+\]", lambda match: "_" * len(match[0]), text)
    cuts = [-1, *(place for place, character in enumerate(hidden) if character == ","), len(text)]
    return [text[start + 1 : stop] for start, stop in pairwise(cuts)]


def _range(text: str, width: int) -> str:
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
    return range_label(start, stop)
