"""The checks of whole episodes: duplicates, time limits stored as terminals, and ends that are spurious or missing."""

from collections import Counter
from collections.abc import Iterator, Mapping
from enum import IntEnum
from itertools import pairwise

from replaycli.episodes.numbering import common_period
from replaycli.reporting import counted
from replaycli.validation.baseline import Baseline
from replaycli.validation.checks import Finding, RowCount

# An episode is enormous if it is this many times as long as the longest of the usual ones, and not short itself.
ENORMOUS_RATIO, SHORTEST_ENORMOUS = 10, 100
ALWAYS_ENORMOUS = 200_000
ENORMOUS_WITHOUT_ENDS = 10_000
CUSTOMARY_TIME_LIMIT = 1000


class Ending(IntEnum):
    FRAGMENT = 0
    TERMINAL = 1
    TIMEOUT = 2


class Lengths:
    """How many episodes have each length. `last_rows` has their last rows, by how they end and their length."""

    def __init__(self, last_rows: Mapping[tuple[Ending, int], RowCount]) -> None:
        self.last_rows = last_rows
        self.terminal, self.timeout, fragment = (
            Counter({length: rows.count for (ending, length), rows in last_rows.items() if ending is wanted})
            for wanted in (Ending.TERMINAL, Ending.TIMEOUT, Ending.FRAGMENT)
        )
        self.complete = self.terminal + self.timeout
        self.all = self.complete + fragment
        self.longest = max(self.all, default=0)
        # Dropping rows leaves only the shortest episodes whole, and those say nothing of the rest.
        self.representative = self.complete.total() >= fragment.total()

    def period(self) -> int | None:
        """The time limit, if all timeouts come at multiples of one length: some resets between them went unseen."""
        return common_period(self.timeout.elements(), self.longest)

    def flags_to_cut(self, period: int) -> tuple[str, ...]:
        """`repair`'s flags for a time limit whose resets are unflagged. A terminal on the last step is a real one."""
        keeps = any(length % period == 0 for length in self.terminal)
        return ("--time-limit", str(period), *["--keep-terminals"] * keeps)

    def is_regular(self) -> bool:
        """Whether there are several timeouts, and all come at a length that no episode passes."""
        return 2 <= self.timeout[self.longest] == self.timeout.total()

    def has_early_timeouts(self, added: int) -> bool:
        """Whether most timeouts come at one limit, but more come earlier than the `added` ones explain."""
        at_limit = self.timeout[self.longest]
        return 0 < self.timeout.total() - at_limit - added <= at_limit / 2

    def ends_early(self) -> bool:
        """Whether terminals end episodes of themselves: most come before the length that no episode passes."""
        return self.representative and 2 * self.terminal[self.longest] < self.terminal.total()

    def terminals_at_limit(self) -> int:
        """Those at the longest length, if timeouts or their own number show that to be a limit."""
        count = self.terminal[self.longest]
        return count if self.timeout[self.longest] or 3 <= count == max(self.terminal.values()) else 0

    def longer_than(self, steps: int) -> RowCount:
        """The last rows of the episodes with more steps than that."""
        return sum((rows for (_, length), rows in self.last_rows.items() if length > steps), RowCount())


def episode_findings(
    baseline: Baseline, lengths: Lengths, duplicates: RowCount, *, goal_at_limit: bool
) -> Iterator[Finding]:
    """The findings about whole episodes, including those with a count of 0.

    `goal_at_limit` says that rewards stand out at the terminals of the longest episodes.
    """
    yield _check_duplicate_episodes(baseline, duplicates)
    # Lengths mean nothing while it is in doubt where episodes end.
    if baseline.skipped - {"borrowed_next"}:
        return
    if not baseline.history.filtered:
        yield from _check_time_limit(lengths, goal_at_limit=goal_at_limit)
        yield from _check_hidden_resets(baseline, lengths)
    yield from _check_one_step_episodes(baseline, lengths)
    yield _check_enormous_episodes(lengths)


def _check_duplicate_episodes(baseline: Baseline, found: RowCount) -> Finding:
    message = f"{counted(found.count, 'episode')} with the same rows as an earlier one"
    if baseline.few_states or baseline.fixed_start:
        advice = "a policy can repeat itself from the same start; if they are copies, repair has --drop-duplicates"
        return Finding("duplicate_episodes", found, message, None, advice)
    return Finding("duplicate_episodes", found, message, ("--drop-duplicates",))


def _check_time_limit(lengths: Lengths, *, goal_at_limit: bool) -> Iterator[Finding]:
    """Terminals that pile up at a length which no episode exceeds."""
    limit, enormous = max(lengths.terminal, default=0), _least_enormous(lengths)
    if not lengths.representative or limit < 2 or any(limit < length < enormous for length in lengths.all):
        return
    at_limit, total = lengths.terminal[limit], lengths.terminal.total()
    others = max((count for length, count in lengths.terminal.items() if length != limit), default=0)
    if at_limit == total:
        suspect = at_limit >= (2 if limit >= 50 else 3)
    else:
        suspect = at_limit >= max(4 * others, 0.1 * total) and limit >= 10
    # A task can end of itself on its last step, but then the timeouts are there too.
    if not suspect or lengths.timeout[limit] > at_limit:
        return
    found = lengths.last_rows[Ending.TERMINAL, limit]
    some = f"all {total:,}" if at_limit == total else f"{at_limit:,} of {total:,}"
    message = f"{some} terminals come at step {limit:,}, which no episode passes: likely a time limit"
    if goal_at_limit:
        advice = f"rewards stand out there, as at a goal; if it is a limit, repair has --time-limit {limit}"
        yield Finding("time_limit", found, message, None, advice)
    else:
        yield Finding("time_limit", found, message, ("--time-limit", str(limit)))


def _check_hidden_resets(baseline: Baseline, lengths: Lengths) -> Iterator[Finding]:
    if baseline.few_states and (period := lengths.period()):
        found = lengths.longer_than(period)
        message = f"{counted(found.count, 'episode')} over {period:,} steps, where all timeouts come at its multiples"
        yield Finding("hidden_resets", found, message, lengths.flags_to_cut(period))


def _check_one_step_episodes(baseline: Baseline, lengths: Lengths) -> Iterator[Finding]:
    """Episodes of a single step, unless the task has many of two or three as well."""
    by_chance = baseline.short_episodes and (lengths.longest > 1 or baseline.history.filtered)
    ones, short = lengths.complete[1], lengths.complete[2] + lengths.complete[3]
    if by_chance or baseline.history.bandit or not lengths.representative or 4 * short >= ones + 4:
        return
    endings = (Ending.TERMINAL, Ending.TIMEOUT)
    found = sum((lengths.last_rows.get((ending, 1), RowCount()) for ending in endings), RowCount())
    message = f"{counted(found.count, 'episode')} of one step"
    if found.count < lengths.all.total():
        advice = "nothing, if the task can end at once; else repair drops them with --drop-one-step"
    else:
        message += ", and no others"
        advice = "nothing, if the task has a single step; if the flag means 'not done', convert has --map mask=FLAG"
    yield Finding("one_step_episodes", found, message, None, advice)


def _check_enormous_episodes(lengths: Lengths) -> Finding:
    """Episodes that are out of all proportion. The advised time limit would spare the rest."""
    least = _least_enormous(lengths)
    found = lengths.longer_than(least - 1)
    usual = max((length for length in lengths.complete if length < least), default=0)
    # A terminal that falls on the limit would become a timeout.
    limit = CUSTOMARY_TIME_LIMIT if usual < 2 else usual + (lengths.timeout[usual] == 0)
    message = f"{counted(found.count, 'enormous episode')}, of up to {lengths.longest:,} rows: ends may be missing"
    advice = f"if so, repair cuts them with --time-limit {limit}; put in the task's own limit if you know it"
    return Finding("enormous_episodes", found, message, None, advice)


def _least_enormous(lengths: Lengths) -> int:
    complete = lengths.complete
    if not complete.total() or lengths.all.total() == 1:
        return ENORMOUS_WITHOUT_ENDS
    seen = 0
    for shorter, longer in pairwise(sorted(lengths.all)) if lengths.representative else ():
        seen += complete[shorter] * (shorter > 1)
        most = seen >= max(2, 0.5 * (complete.total() - complete[1]))
        # Many episodes of one length have met a time limit, however early the others end.
        shared = lengths.all[longer] > 1 and longer == lengths.longest
        if most and not shared and longer >= max(ENORMOUS_RATIO * shorter, SHORTEST_ENORMOUS):
            return min(longer, ALWAYS_ENORMOUS)
    return ALWAYS_ENORMOUS
