"""What the lengths of episodes give away: time limits stored as terminals, and ends that are spurious or missing."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from itertools import pairwise

from replaycli.episodes import common_period
from replaycli.stats.checks.census import Ending
from replaycli.stats.checks.tally import Tally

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
