"""Finds episodes from the flags, the file's structure and the chain of states. Memory is per episode, not per row."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from replaycli.episodes import Numbering
from replaycli.reporting import counted, listed
from replaycli.schema import Array, Block
from replaycli.sources.endings import NO_ROWS, Endings, read_endings
from replaycli.sources.evidence import Parts, chain, find_breaks, nearness, same_rows, sample
from replaycli.sources.roles.role import Roles, states_of
from replaycli.sources.source import ReadOptions
from replaycli.sources.tables.table import Pieces, Table

# A recording whose neighbours are this far apart, as a share of any two rows' distance, has been shuffled.
UNRELATED = 0.9


class _Order(Enum):
    CONTINUOUS = auto()
    GAPPED = auto()
    UNKNOWN = auto()


@dataclass(frozen=True)
class Boundaries:
    """Where episodes end. With no `numbering`, no row is known to follow another."""

    terminals: Array
    timeouts: Array
    ends: Array
    numbering: Numbering | None

    def flags(self, start: int, stop: int) -> Block:
        """`terminals`, `timeouts`, `episode_ids` and `episode_steps` of some rows."""
        flags = {"terminals": _mask(self.terminals, start, stop), "timeouts": _mask(self.timeouts, start, stop)}
        if self.numbering is not None:
            return flags | self.numbering.rows(start, stop)
        return flags | {"episode_ids": 2 * np.arange(start, stop), "episode_steps": np.ones(stop - start, np.int32)}

    def followed(self, start: int, stop: int) -> Array:
        """Which of some rows the following row continues."""
        return np.zeros(stop - start, bool) if self.numbering is None else ~_mask(self.ends, start, stop)


def find_boundaries(table: Table, roles: Roles, options: ReadOptions) -> Boundaries:
    endings = read_endings(table, roles)
    if table.numbered:
        return Boundaries(endings.terminals, endings.timeouts, NO_ROWS, None)
    for note in endings.notes:
        table.remarks.note(note)
    flagged = np.union1d(endings.terminals, endings.timeouts)
    known_ends = np.union1d(np.union1d(flagged, table.bounds[1:] - 1), endings.relabelled)
    now, after = states_of(table, roles)
    if options.as_stored and not table.rows_moved:
        order, breaks = _Order.CONTINUOUS, NO_ROWS
    elif after is None:
        order, breaks = _order_without_successors(table, now, endings, options.assume_ordered), NO_ROWS
    else:
        order, breaks = _order_from_chain(table, roles, known_ends, options.assume_ordered)
    if order is _Order.UNKNOWN:
        return Boundaries(endings.terminals, endings.timeouts, NO_ROWS, None)
    ends = np.union1d(known_ends, breaks)
    if table.pieces is Pieces.EPISODES and not _are_streams(table, ends):
        return _of_episodes(table, endings, ends, breaks, order)
    return _of_streams(table, endings, ends, breaks, order)


def _order_without_successors(table: Table, now: Parts, endings: Endings, assume_ordered: bool) -> _Order:
    if table.pieces is Pieces.EPISODES or endings.complete:
        return _Order.CONTINUOUS
    states = sample(now)
    if not (assume_ordered or endings.stated) and len(states) > 50 and nearness(states[:-1], states[1:]) > UNRELATED:
        table.remarks.warn(
            "neighbouring rows are no more alike than any others, so they seem shuffled, and no next observation is "
            "known; if they are in time order, pass --assume-ordered"
        )
        return _Order.UNKNOWN
    say = table.remarks.note if assume_ordered or endings.stated else table.remarks.warn
    say(
        f"the source has no next observations and no {'flag for time limits' if endings.stated else 'flags'}, so a "
        "reset that is not flagged can't be seen; replaycli validate looks for jumps"
    )
    return _Order.CONTINUOUS


def _order_from_chain(table: Table, roles: Roles, known_ends: Array, assume_ordered: bool) -> tuple[_Order, Array]:
    """How far the rows are in time order, and the breaks that nothing else explains."""
    now, after = states_of(table, roles)
    assert after is not None
    first, second = sample(now), sample(after)
    if len(first) > 2 and same_rows(first, second).all() and not same_rows(first[:-1], first[1:]).all():
        table.remarks.warn(
            "each row's next observation equals its observation: one array may have been changed in place"
        )
    link = chain(first, second, among=~_mask(known_ends, 0, len(first)))
    order, breaks = _Order.UNKNOWN, NO_ROWS
    if link.beats_chance or link.share >= 0.5 > link.chance or not link.tried:
        breaks = np.setdiff1d(find_breaks(now, after), known_ends)
        order = _Order.CONTINUOUS if _are_resets(table, breaks, known_ends) else _Order.GAPPED
    if assume_ordered and order is not _Order.CONTINUOUS:
        table.remarks.note("the states do not chain, but --assume-ordered has each row follow the last, up to a flag")
        return _Order.CONTINUOUS, NO_ROWS
    if order is _Order.UNKNOWN:
        table.remarks.note(
            "no row continues the one before it, so the rows are shuffled or noised, and each is a fragment of its "
            "own; if they are in time order, pass --assume-ordered"
        )
    return _Order.GAPPED if table.rows_moved and order is _Order.CONTINUOUS else order, breaks


def _are_resets(table: Table, breaks: Array, known_ends: Array) -> bool:
    """Whether breaks come as resets do. Dropped or noised rows leave many runs of a single row."""
    if not len(breaks):
        return True
    ends = np.union1d(breaks, known_ends)
    lengths = np.diff(ends, prepend=-1)[np.isin(ends, breaks)]
    if len(lengths) > 2 and (lengths == lengths.max()).mean() > 0.9 and lengths.max() > 1:
        return True
    single = int((lengths == 1).sum())
    mostly_linked = len(breaks) <= (table.rows - len(known_ends)) / 2
    return mostly_linked and (table.pieces is Pieces.EPISODES or single < max(2, 0.03 * len(lengths)))


def _are_streams(table: Table, ends: Array) -> bool:
    """Whether what looked like episodes each hold several, as one list for each worker or run does."""
    inner = np.diff(np.searchsorted(ends, table.bounds)) - 1
    lengths = np.diff(table.bounds)
    return bool((inner >= 2).mean() > 0.8 or (len(set(lengths.tolist())) > 1 and inner.mean() >= 1))


def _of_episodes(table: Table, endings: Endings, ends: Array, breaks: Array, order: _Order) -> Boundaries:
    piece_ends = table.bounds[1:] - 1
    cut_short = np.setdiff1d(piece_ends, endings.terminals)
    if added := len(np.setdiff1d(cut_short, endings.timeouts)):
        table.remarks.note(f"{counted(added, 'episode')} ended with no terminal, and got a timeout")
    timeouts = np.union1d(endings.timeouts, cut_short)
    if inner := np.setdiff1d(ends, piece_ends).tolist():
        table.remarks.warn(
            f"split {counted(len(inner), 'episode')} that broke off inside, after row {listed(inner, 5)} of the "
            "output; the rows that follow each break may be stale, and are kept as a fragment"
        )
        if order is _Order.CONTINUOUS:
            timeouts = np.union1d(timeouts, breaks)
    starts = np.append(0, ends[:-1] + 1)
    known = np.isin(starts, table.bounds)
    # A stale fragment hides whether the episodes around it followed each other.
    succeeds = known & np.append(True, known[:-1])
    return Boundaries(endings.terminals, timeouts, ends, Numbering(starts, known, succeeds))


def _of_streams(table: Table, endings: Endings, ends: Array, breaks: Array, order: _Order) -> Boundaries:
    starts = np.append(0, ends[:-1] + 1)
    begins_piece = np.isin(starts, table.bounds)
    lost_starts = table.bounds[:-1][np.broadcast_to(table.starts_lost, len(table.bounds) - 1)]
    timeouts = endings.timeouts
    if order is _Order.CONTINUOUS:
        resets = np.setdiff1d(np.union1d(breaks, endings.relabelled), np.union1d(endings.terminals, table.bounds - 1))
        if added := len(np.setdiff1d(resets, timeouts)):
            table.remarks.note(
                f"found {counted(added, 'reset')} with no flag, marked as {'a timeout' if added == 1 else 'timeouts'}"
            )
        timeouts = np.union1d(timeouts, resets)
        known = ~np.isin(starts, lost_starts)
        succeeds = ~begins_piece & ~np.isin(starts - 1, table.possible_seams)
    else:
        why = "the buffer drops or moves rows" if table.rows_moved else "rows seem to have been dropped or noised"
        if len(breaks):
            table.remarks.note(f"found {counted(len(breaks), 'break')} with no flag: gaps, not timeouts, since {why}")
        # After a flagged end comes a start, unless that row may itself have been taken away.
        only_ends_dropped = table.rows_moved and len(table.bounds) == 2
        after_flag = np.isin(starts - 1, np.union1d(endings.terminals, timeouts))
        known = (after_flag | ((starts == 0) & (0 not in lost_starts))) & only_ends_dropped
        succeeds = after_flag & only_ends_dropped
    return Boundaries(endings.terminals, timeouts, ends, Numbering(starts, known, succeeds))


def _mask(rows: Array, start: int, stop: int) -> Array:
    mask = np.zeros(stop - start, bool)
    mask[rows[np.searchsorted(rows, start) : np.searchsorted(rows, stop)] - start] = True
    return mask
