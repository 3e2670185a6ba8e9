"""What the lengths of episodes give away: time limits stored as terminals, and ends that are spurious or missing."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache
from itertools import pairwise

import numpy as np

from replaycli.episodes.numbering import common_period
from replaycli.schema import Array, Block, members
from replaycli.seeds import random_stream
from replaycli.validation.verdicts import Tally, Verdicts

# JOINED: The lengths and fingerprints of the episodes in a range of rows, with their ends as they will be once mended.

SHORTEST_DUPLICATE = 3
SHORTEST_RECURRING_DUPLICATE = 50


class Ending(IntEnum):
    FRAGMENT = 0
    TERMINAL = 1
    TIMEOUT = 2


@dataclass(frozen=True)
class _Piece:
    """Rows at the edge of a range, whose episode may go on in the next range."""

    first: int
    length: int
    start_known: bool
    gaps: int
    ending: int
    fingerprint: int

    def then(self, later: _Piece) -> _Piece:
        fingerprint = (self.fingerprint + later.fingerprint) % 2**64
        length, gaps = self.length + later.length, self.gaps + later.gaps
        return _Piece(self.first, length, self.start_known, gaps, later.ending, fingerprint)


class Census:
    """Takes 16 bytes for each episode that is long enough to be a duplicate, and nothing for the others."""

    def __init__(self, *, recurring: bool) -> None:
        self.last_rows: defaultdict[tuple[Ending, int], Tally] = defaultdict(Tally)
        """By how the episodes end, and their length."""
        self._shortest = SHORTEST_RECURRING_DUPLICATE if recurring else SHORTEST_DUPLICATE
        self._fingerprints: list[Array] = []
        self._first_rows: list[Array] = []
        self._head: _Piece | None = None
        """The rows before the first that begins an episode."""
        self._tail: _Piece | None = None

    def add(self, verdicts: Verdicts) -> None:
        mended, padding = verdicts.mended, verdicts.mended["no_step"]
        starts = np.flatnonzero(np.append(True, mended["begins"][1:]))
        lasts = np.append(starts[1:], len(padding)) - 1
        ending = np.where(mended["terminals"], Ending.TERMINAL, Ending.TIMEOUT * mended["timeouts"])
        pieces = {
            "first": starts + verdicts.start,
            # Each row of padding is a piece of its own, and its length of 0 leaves it out.
            "length": (lasts + 1 - starts) * ~padding[starts],
            "start_known": mended["start_known"][starts],
            "gaps": np.add.reduceat(~mended["unbroken"] & ~mended["begins"], starts, dtype=np.int64),
            "ending": ending[lasts],
            "fingerprint": np.add.reduceat(_row_fingerprints(verdicts.rows), starts),
        }
        first, last = (_Piece(**{name: column[at].item() for name, column in pieces.items()}) for at in (0, -1))
        continues = int(not mended["begins"][0])
        self._meet(first if continues else None, last if len(starts) > continues else None)
        self._count({name: column[continues:-1] for name, column in pieces.items()})

    def extend(self, later: Census) -> None:
        """Take in the range of rows that comes straight after this one."""
        self._meet(later._head, later._tail)
        for key, tally in later.last_rows.items():
            self.last_rows[key] += tally
        self._fingerprints += later._fingerprints
        self._first_rows += later._first_rows

    def finish(self) -> None:
        """Count the last episode, once no more rows will come."""
        if self._tail is not None:
            self._count({name: _column(name, value) for name, value in vars(self._tail).items()})
        self._tail = None

    def duplicates(self) -> Array:
        """The first row of each episode that repeats an earlier one, ascending."""
        if not self._fingerprints:
            return np.empty(0, np.int64)
        self._fingerprints = [np.concatenate(self._fingerprints)]
        ranked = np.sort(self._fingerprints[0])
        repeated = ranked[1:][ranked[1:] == ranked[:-1]]
        del ranked
        if not len(repeated):
            return np.empty(0, np.int64)
        self._first_rows = [np.concatenate(self._first_rows)]
        order = np.lexsort((self._first_rows[0], self._fingerprints[0]))
        ranked = self._fingerprints[0][order]
        return np.sort(self._first_rows[0][order[1:][ranked[1:] == ranked[:-1]]])

    def _meet(self, head: _Piece | None, tail: _Piece | None) -> None:
        if head is not None and self._tail is not None:
            self._tail = self._tail.then(head)
        elif head is not None:
            self._head = head if self._head is None else self._head.then(head)
        if tail is not None:
            self.finish()
            self._tail = tail

    def _count(self, pieces: Block) -> None:
        lengths = pieces["length"]
        complete = pieces["start_known"] & (pieces["gaps"] == 0)
        kinds = lengths * len(Ending) + pieces["ending"] * complete
        order = np.argsort(kinds, kind="stable")
        found, starts = np.unique(kinds[order], return_index=True)
        for kind, lasts in zip(
            found.tolist(), np.split((pieces["first"] + lengths - 1)[order], starts)[1:], strict=True
        ):
            length, ending = divmod(kind, len(Ending))
            if length:
                self.last_rows[Ending(ending), length] += Tally.of(lasts)
        telling = lengths >= self._shortest
        self._fingerprints.append(pieces["fingerprint"][telling])
        self._first_rows.append(pieces["first"][telling])


def _column(name: str, value: int) -> Array:
    return np.array([value], {"fingerprint": np.uint64, "start_known": bool}.get(name, np.int64))


def _row_fingerprints(rows: Block) -> Array:
    """64 well-mixed bits for each row, whose sum stands for an episode wherever its rows were cut into blocks."""
    total = np.zeros(len(rows["terminals"]), np.uint64)
    for name in (name for group in ("observations", "actions", "rewards") for name in members(group, rows)):
        data = np.ascontiguousarray(rows[name]).reshape(len(total), -1).view(np.uint8)
        words = data.view(next(f"u{size}" for size in (4, 2, 1) if data.shape[1] % size == 0))
        total += np.einsum("ij,j->i", words, _multipliers(name, words.shape[1]))
    # The finaliser of SplitMix64.
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        total = (total ^ (total >> np.uint64(shift))) * np.uint64(multiplier)
    return total


@lru_cache(maxsize=64)
def _multipliers(name: str, count: int) -> Array:
    return random_stream(0, name).integers(2**64, size=count, dtype=np.uint64) | np.uint64(1)


# An episode is enormous if it is this many times as long as the longest of the usual ones, and not short itself.
ENORMOUS_RATIO, SHORTEST_ENORMOUS = 10, 100
ALWAYS_ENORMOUS = 200_000
ENORMOUS_WITHOUT_ENDS = 10_000
CUSTOMARY_TIME_LIMIT = 1000


class Lengths:
    """Reads `Census.last_rows`."""

    def __init__(self, last_rows: Mapping[tuple[Ending, int], Tally]) -> None:
        self._last_rows = last_rows
        self._terminal, self._timeout, self._fragment = (
            Counter({length: tally.count for (ending, length), tally in last_rows.items() if ending is wanted})
            for wanted in (Ending.TERMINAL, Ending.TIMEOUT, Ending.FRAGMENT)
        )
        self._complete = self._terminal + self._timeout
        self._all = self._complete + self._fragment
        self.episodes = self._all.total()
        self.longest = max(self._all, default=0)
        # Dropping rows leaves only the shortest episodes whole, and those say nothing of the rest.
        self._telling = self._complete.total() >= self._fragment.total()

    def time_limit(self) -> tuple[int, Tally, int] | None:
        """The length at which terminals pile up and that no episode exceeds; those rows; and all terminals."""
        limit = max(self._terminal, default=0)
        usual = [length for length in self._all if length < self._least_enormous()]
        if not self._telling or limit < 2 or limit < max(usual, default=0):
            return None
        at_limit, total = self._terminal[limit], self._terminal.total()
        others = max((count for length, count in self._terminal.items() if length != limit), default=0)
        if at_limit == total:
            suspect = at_limit >= (2 if limit >= 50 else 3)
        else:
            suspect = at_limit >= max(4 * others, 0.1 * total) and limit >= 10
        # A task can end of itself on its last step, but then the timeouts are there too.
        if not suspect or self._timeout[limit] > at_limit:
            return None
        return limit, self._last_rows[Ending.TERMINAL, limit], total

    def period(self) -> int | None:
        """The time limit, if all timeouts come at multiples of one length: some resets between them went unseen."""
        return common_period(self._timeout.elements(), self.longest)

    def cutting(self, period: int) -> tuple[str, ...]:
        """The flags for a time limit whose resets are unflagged, where a terminal on the last step is a real one."""
        keeps = any(length % period == 0 for length in self._terminal)
        return ("--time-limit", str(period), *["--keep-terminals"] * keeps)

    def is_regular(self) -> bool:
        """Whether there are several timeouts, and all come at a length that no episode passes."""
        return 2 <= self._timeout[self.longest] == self._timeout.total()

    def cut_short(self, added: int) -> bool:
        """Whether most timeouts come at one limit, but more come earlier than the `added` ones explain."""
        at_limit = self._timeout[self.longest]
        return 0 < self._timeout.total() - at_limit - added <= at_limit / 2

    def ends_early(self) -> bool:
        """Whether terminals end episodes of themselves: most come before the length that no episode passes."""
        return self._telling and 2 * self._terminal[self.longest] < self._terminal.total()

    def timeouts_at(self, length: int) -> int:
        return self._timeout[length]

    def terminals_at(self, length: int) -> int:
        return self._terminal[length]

    def terminals_at_limit(self) -> int:
        """Those at the longest length, if timeouts or their own number show that to be a limit."""
        count = self._terminal[self.longest]
        return count if self._timeout[self.longest] or 3 <= count == max(self._terminal.values()) else 0

    def longer_than(self, steps: int) -> Tally:
        """The last rows of the episodes with more steps than that."""
        return sum((tally for (_, length), tally in self._last_rows.items() if length > steps), Tally())

    def one_step(self) -> Tally:
        """The episodes of a single step, unless the task has many of two or three as well."""
        ones, short = self._complete[1], self._complete[2] + self._complete[3]
        if not self._telling or 4 * short >= ones + 4:
            return Tally()
        endings = (Ending.TERMINAL, Ending.TIMEOUT)
        return sum((self._last_rows.get((ending, 1), Tally()) for ending in endings), Tally())

    def enormous(self) -> tuple[Tally, int]:
        """The last rows of episodes that are out of all proportion, and a time limit that would spare the rest."""
        least = self._least_enormous()
        found = self.longer_than(least - 1)
        longest = max((length for length in self._complete if length < least), default=0)
        if longest < 2:
            return found, CUSTOMARY_TIME_LIMIT
        # A terminal that falls on the limit would become a timeout.
        return found, longest + (self._timeout[longest] == 0)

    def _least_enormous(self) -> int:
        if not self._complete.total() or self.episodes == 1:
            return ENORMOUS_WITHOUT_ENDS
        seen = 0
        for shorter, longer in pairwise(sorted(self._all)) if self._telling else ():
            seen += self._complete[shorter] * (shorter > 1)
            most = seen >= max(2, 0.5 * (self._complete.total() - self._complete[1]))
            # Many episodes of one length have met a time limit, however early the others end.
            shared = self._all[longer] > 1 and longer == self.longest
            if most and not shared and longer >= max(ENORMOUS_RATIO * shorter, SHORTEST_ENORMOUS):
                return min(longer, ALWAYS_ENORMOUS)
        return ALWAYS_ENORMOUS
