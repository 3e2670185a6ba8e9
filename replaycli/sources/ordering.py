"""Puts rows in time order: unrolls rings, and separates environments that took turns."""

from __future__ import annotations

import numpy as np

from replaycli.schema import Array
from replaycli.sources.columns import Chosen, joined
from replaycli.sources.endings import flagged_ends
from replaycli.sources.evidence import (
    Parts,
    chain,
    find_breaks,
    found_among,
    interleaved_chain,
    leads_to,
    nearness,
    sample,
)
from replaycli.sources.roles.role import Roles, states_of
from replaycli.sources.tables.table import Pieces, Table

FEWEST_STARTS = 5
MOST_STARTS = 100_000


def put_in_order(table: Table, roles: Roles) -> None:
    if table.pieces is Pieces.EPISODES:
        return
    unrolled = _unroll_at_cursor(table, roles)
    if len(table.bounds) == 2 and not table.rows_moved and _separate_turns(table, roles):
        return
    if table.may_have_wrapped and not unrolled:
        _unroll_by_evidence(table, roles)


def _rotate(table: Table, oldest: int) -> None:
    table.rearrange([[(start + oldest, stop), (start, start + oldest)] for start, stop in table.spans])
    table.starts_lost = True


def _unroll_at_cursor(table: Table, roles: Roles) -> bool:
    now, after = states_of(table, roles)
    length = int(np.diff(table.bounds).min())

    def is_seam(row: int) -> bool:
        if after is None or row == 0:
            return True
        return not all(leads_to(now, after, start + row - 1, start + row) for start, _ in table.spans) or by_chance(row)

    def by_chance(row: int) -> bool:
        """Among few states, the newest row may lead to the oldest; the last row then still leads to the first."""
        wraps = after is not None and all(leads_to(now, after, stop - 1, start) for start, stop in table.spans)
        return wraps and row == cursor

    for key, cursor in table.cursors.items():
        # Some cursors name the newest row, rather than the next to be written.
        for oldest in (cursor, cursor + 1):
            if oldest >= length or not is_seam(oldest) or (oldest == 0 and _closes_on_itself(table, now, after)):
                continue
            if oldest > cursor and not _closes_on_itself(table, now, after):
                continue
            _rotate(table, oldest)
            if oldest:
                table.remarks.note(f"unrolled the ring, oldest row first: {key} is {cursor:,}")
            return True
    return False


def _closes_on_itself(table: Table, now: Parts, after: Parts | None) -> bool:
    """Whether the last row leads to the first, and could lead nowhere else."""
    if after is None or not all(leads_to(now, after, stop - 1, start) for start, stop in table.spans):
        return False
    states = sample(now)
    return len(states) > 2 and not found_among(states[:1], states[1:])[0]


def _separate_turns(table: Table, roles: Roles) -> bool:
    now, after = states_of(table, roles)
    if after is None:
        return False
    first, second = sample(now), sample(after)
    if chain(first, second).share > 0.5 or (turns := interleaved_chain(first, second)) is None:
        return False
    # Environments that take turns are unrelated to their neighbours, where the rows of an n-step buffer overlap.
    if nearness(first[: -turns.lag], first[turns.lag :]) > 0.85 * nearness(first[:-1], first[1:]):
        table.remarks.warn(f"each next observation lies {turns.lag} rows ahead, so these seem to be n-step transitions")
        return False
    lanes = [range(lane, table.rows, turns.lag) for lane in range(turns.lag)]
    table.view(lambda column: joined([Chosen(column, lane) for lane in lanes]), [len(lane) for lane in lanes])
    table.remarks.note(f"the rows come from {turns.lag} environments in turn; each one's rows were put together")
    return True


def _unroll_by_evidence(table: Table, roles: Roles) -> None:
    """Find the seam of a ring that was saved without its cursor: a break that no flag or time limit explains."""
    now, after = states_of(table, roles)
    if after is None or len(table.bounds) > 2 or not _closes_on_itself(table, now, after):
        return
    flagged, breaks = flagged_ends(table, roles), find_breaks(now, after)
    if not chain(sample(now), sample(after)).beats_chance or not len(breaks):
        return
    pointed_at = {value - 1: key for key, value in table.other_counters.items() if value - 1 in breaks}
    seams = _possible_seams(np.setdiff1d(breaks, flagged), np.union1d(breaks, flagged), table.rows)
    if len(pointed_at) == 1:
        [(seam, key)] = pointed_at.items()
        reason = f"{key} points just past a break"
    elif len(seams) == 1 or len(seams := _before_odd_starts(now, seams, breaks)) == 1:
        seam, reason = int(seams[0]), "no other break fits"
    else:
        table.starts_lost, table.possible_seams = True, seams
        table.remarks.warn(
            "this is a ring that wrapped (the last row leads to the first), but nothing shows which of its breaks is "
            "the seam: the rows stay in stored order, and the seam counts as an episode's end"
        )
        return
    _rotate(table, seam + 1)
    table.remarks.note(f"unrolled the ring, whose last row leads to its first, at row {seam + 1:,}: {reason}")


def _possible_seams(unflagged: Array, ends: Array, rows: int) -> Array:
    """The breaks around each episode that was cut short. A buffer saved between episodes has its seam at a true end."""
    lengths = np.diff(ends, prepend=ends[-1] - rows)
    at_limit = np.isin(ends, unflagged) & (lengths == lengths.max())
    odd = np.flatnonzero(np.isin(ends, unflagged) & ~at_limit)
    if at_limit.sum() < 2 or not len(odd):
        return ends
    # The seam cuts short the episode before it, and the one after it too, which may end at its time limit.
    if len(odd) == 2 and (odd[1] - odd[0]) in (1, len(ends) - 1):
        return np.asarray(ends[odd[:1] if odd[1] - odd[0] == 1 else odd[1:]])
    return np.union1d(ends[odd], ends[odd - 1])


def _before_odd_starts(now: Parts, seams: Array, breaks: Array) -> Array:
    """Those of the seams that a state follows which is unlike the start of any other episode; or all, if none is."""
    if not FEWEST_STARTS < len(breaks) <= MOST_STARTS:
        return seams
    starts = np.array(
        [np.hstack([part[row + 1 : row + 2].reshape(-1) for part in now.values()]) for row in breaks], float
    )
    ranked = np.sort(starts, axis=0)
    # Without its least and greatest, the range is that of the true starts.
    low, high = ranked[1], ranked[-2]
    odd = breaks[((starts < low - (high - low)) | (starts > high + (high - low))).any(axis=1)]
    return found if len(found := np.intersect1d(seams, odd)) else seams
