"""Makes episodes from the flags, the file's structure and the breaks in the states, and notices suspect ends."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from replaycli.episodes.numbering import Numbering, common_period, ending_at_rewards, usual_rewards
from replaycli.schema import Array, Block
from replaycli.sources.columns import NO_ROWS, Column, slices
from replaycli.sources.facts import Fact, fact
from replaycli.sources.layout import ASSUMED, CHAINED, GAPPED, MOVED, NUMBERED, SHUFFLED, UNKNOWN, Layout
from replaycli.sources.names import END_ROLES
from replaycli.sources.row_sets import are_in, common, union, without
from replaycli.sources.steps import Steps

# The kinds of fact that `suspect_ends` gives.
SUSPECT_END_FACTS = ("false_timeouts", "undrawn_rewards")


@dataclass(frozen=True)
class Boundaries:
    """Where episodes end, as ascending row numbers. With no `numbering`, no row is known to follow another."""

    terminals: Array
    timeouts: Array
    ends: Array
    numbering: Numbering | None
    gaps: Array = field(default_factory=NO_ROWS.copy)
    are_single: bool = False
    """Whether each row is an episode that terminates, so that none needs to be listed."""

    @cached_property
    def unfollowed(self) -> Array:
        """The rows that the following row does not continue, if there is a `numbering`."""
        return union(self.ends, self.gaps)

    def flags(self, start: int, stop: int) -> Block:
        """`terminals`, `timeouts`, `episode_ids` and `episode_steps` of some rows."""
        flags = {"terminals": mask_of(self.terminals, start, stop), "timeouts": mask_of(self.timeouts, start, stop)}
        if self.numbering is not None:
            return flags | self.numbering.rows(start, stop)
        if self.are_single:
            flags["terminals"][:] = True
            return flags | {"episode_ids": np.arange(start, stop), "episode_steps": np.zeros(stop - start, np.int32)}
        return flags | {"episode_ids": 2 * np.arange(start, stop), "episode_steps": np.ones(stop - start, np.int32)}

    def followed(self, start: int, stop: int) -> Array:
        """Which of some rows the following row continues."""
        return np.zeros(stop - start, bool) if self.numbering is None else ~mask_of(self.unfollowed, start, stop)


def find_boundaries(steps: Steps, layout: Layout, facts: list[Fact]) -> Boundaries:
    """The episodes, as the layout's `order`, `ends` and `time_limit` say. `facts` gains what was inferred."""
    table, flags = steps.table, steps.flags
    if layout.bandit:
        facts.append(fact("bandit", count=table.rows))
        return Boundaries(NO_ROWS, NO_ROWS, NO_ROWS, None, are_single=True)
    if flags.from_none:
        facts.append(fact("none_ends", count=len(flags.terminals)))
    if layout.order in (SHUFFLED, NUMBERED):
        facts += [fact("no_episodes")] if layout.time_limit else []
        return Boundaries(flags.terminals, flags.timeouts, NO_ROWS, None)
    breaks = NO_ROWS if layout.order == ASSUMED else without(steps.breaks, steps.known_ends)
    ends, piece_ends = union(steps.known_ends, breaks), table.last_rows
    in_order = layout.order in (CHAINED, ASSUMED)
    if table.episodic:
        unflagged = union(piece_ends, breaks if in_order else NO_ROWS)
        if inner := without(ends, piece_ends).tolist():
            facts.append(fact("split", count=len(inner), rows=inner[:9]))
    else:
        # A log with ids and no flags can't show that its last episode is any less whole than the others.
        is_closed = layout.grouped and steps.slots.keys().isdisjoint(END_ROLES) and not flags.from_none
        unflagged = without(ends, NO_ROWS if is_closed else piece_ends) if in_order else NO_ROWS
        facts += [fact("gaps", count=len(breaks))] if len(breaks) and not in_order else []
    terminals, timeouts = flags.terminals, flags.timeouts
    if len(unflagged := without(unflagged, flags.ends)):
        kind = "episode_ends" if table.episodic or layout.grouped else "resets"
        facts.append(fact(kind, count=len(unflagged), ending=layout.ends))
        terminals = union(terminals, unflagged if layout.ends == "terminal" else NO_ROWS)
        timeouts = union(timeouts, unflagged if layout.ends == "timeout" else NO_ROWS)
    starts = np.append(0, ends[:-1] + 1)
    known, succeeds = _known_starts(steps, layout, starts, union(terminals, timeouts))
    gaps, skipped = NO_ROWS, NO_ROWS
    if layout.order != ASSUMED:
        facts += _step_facts(steps)
        gaps, skipped = steps.gaps, np.ones(len(steps.gaps), np.int64)
        skipped[are_in(gaps, steps.faults.gaps)] = steps.faults.skipped[are_in(steps.faults.gaps, gaps)]
        known = known & ~are_in(starts, steps.faults.late_starts)
    found = Boundaries(terminals, timeouts, ends, Numbering(starts, known, succeeds, (gaps, skipped)), gaps)
    lengths, timed_out = ends - starts + 1, are_in(ends, timeouts)
    if not (limit := layout.time_limit):
        period = common_period(lengths[timed_out & known].tolist(), int(lengths.max()))
        facts += [fact("period", period=period)] if period and not (flags.complete or table.episodic) else []
        return found
    # A run whose start is lost counts back from its timeout.
    firsts = np.where(known, starts + limit - 1, starts + (lengths - 1) % limit)
    runs = np.flatnonzero((known | timed_out) & (firsts < ends))
    cuts = np.concatenate([NO_ROWS, *(np.arange(firsts[run], ends[run], limit) for run in runs)])
    lengths += np.bincount(np.searchsorted(ends, gaps), skipped, len(ends)).astype(np.int64)
    reached, places = ends[(known & (lengths % limit == 0)) | (lengths == limit)], np.searchsorted(starts, cuts + 1)
    facts.append(fact("time_limit", limit=limit, ends=int(are_in(reached, terminals).sum()), cuts=len(cuts)))
    known, succeeds = np.insert(known, places, True), np.insert(succeeds, places, True)
    inner = ~are_in(gaps, cuts)
    numbering = Numbering(np.insert(starts, places, cuts + 1), known, succeeds, (gaps[inner], skipped[inner]))
    timeouts = union(timeouts, reached, cuts)
    return Boundaries(without(terminals, reached), timeouts, union(ends, cuts), numbering, gaps)


def _step_facts(steps: Steps) -> Iterator[Fact]:
    """What the source's own column of steps shows."""
    if steps.step is None:
        return
    faults, label = steps.faults, steps.step.label
    if faults.spacing is None and steps.after is None:
        yield fact("uneven_steps", column=label)
    found = {"missing_steps": faults.gaps, "repeated_steps": faults.repeats, "restarts": faults.restarts}
    for kind, rows in {**found, "late_starts": faults.late_starts}.items():
        count = int(faults.skipped.sum()) if kind == "missing_steps" else len(rows)
        if count:
            yield fact(kind, column=label, count=count, where=steps.where(int(rows[0])))


def _known_starts(steps: Steps, layout: Layout, starts: Array, flagged: Array) -> tuple[Array, Array]:
    """For each run of rows, whether it begins an episode, and whether that directly followed the run before."""
    table = steps.table
    begins_piece = are_in(starts, table.bounds)
    if table.episodic:
        # A stale fragment hides whether the episodes around it followed each other.
        return begins_piece, begins_piece & np.append(True, begins_piece[:-1])
    lost = table.bounds[:-1][np.broadcast_to(table.starts_lost, len(table.bounds) - 1)]
    if layout.order not in (GAPPED, MOVED):
        seams = possible_seams(steps) if layout.cursor == UNKNOWN else NO_ROWS
        return ~are_in(starts, lost), ~begins_piece & ~are_in(starts - 1, seams)
    # After a flagged end comes a start, unless that row may itself have been taken away.
    after_flag = are_in(starts - 1, flagged) & (only_ends_dropped := layout.order == MOVED and len(table.bounds) == 2)
    return after_flag | ((starts == 0) & (0 not in lost) & only_ends_dropped), after_flag


def possible_seams(steps: Steps) -> Array:
    """The rows that could be a ring's newest: the breaks around each episode that was cut short.

    A ring that was saved between episodes has its seam at a true end, so with no such episode, all ends could be.
    """
    ends = union(steps.breaks, steps.flags.ends)
    unflagged = ~are_in(ends, steps.flags.ends)
    lengths = np.diff(ends, prepend=ends[-1:] - steps.table.rows)
    at_limit = unflagged & (lengths == lengths.max(initial=0))
    odd = np.flatnonzero(unflagged & ~at_limit)
    if at_limit.sum() < 2 or not len(odd):
        return ends
    # The seam cuts short the episode before it, and the one after it too, which may end at its time limit.
    if len(odd) == 2 and (odd[1] - odd[0]) in (1, len(ends) - 1):
        return np.asarray(ends[odd[:1] if odd[1] - odd[0] == 1 else odd[1:]])
    return union(ends[odd], ends[odd - 1])


def mask_of(rows: Array, start: int, stop: int) -> Array:
    """Ascending row numbers as one bool for each row from `start` to `stop`."""
    mask = np.zeros(stop - start, bool)
    mask[rows[np.searchsorted(rows, start) : np.searchsorted(rows, stop)] - start] = True
    return mask


def suspect_ends(steps: Steps, boundaries: Boundaries) -> Iterator[Fact]:
    """Facts about ends that are read as the source has them, but that would spoil training unnoticed."""
    if boundaries.numbering is None:
        return
    if steps.after is not None and len(rows := _false_timeouts(steps, boundaries)):
        yield fact("false_timeouts", count=len(rows), row=int(rows[0]))
    missing = boundaries.ends if steps.after is None else steps.after.missing
    if missing is not None and "rewards" in steps.slots:
        unknown = missing if steps.after is None else np.flatnonzero(missing)
        yield from _undrawn_rewards(steps.slots["rewards"].column, boundaries, unknown)


def _false_timeouts(steps: Steps, boundaries: Boundaries) -> Array:
    """The timeouts after which the states go on, short of the time limit, in a source that does show its resets."""
    ends = boundaries.ends
    lengths = np.diff(ends, prepend=-1)
    suspects = without(steps.flags.timeouts, union(boundaries.terminals, steps.table.bounds - 1))
    at_limit = common(ends[lengths == lengths.max()], boundaries.timeouts)
    suspects = without(suspects, at_limit if len(at_limit) > 1 else NO_ROWS)
    if not len(suspects) or not len(common(steps.breaks, ends)):
        return NO_ROWS
    return without(suspects, steps.breaks)


def _undrawn_rewards(rewards: Column, boundaries: Boundaries, unknown: Array) -> Iterator[Fact]:
    """Rewards that are unlike all others, and lie only on rows that samplers pass over."""
    extremes: list[float] = []
    at_ends = []
    for start, rows in slices(rewards):
        values = rows.reshape(-1).astype(np.float64)
        is_end = mask_of(boundaries.ends, start, start + len(values))
        inner = values[~is_end & np.isfinite(values)]
        extremes += [inner.min(), inner.max()] if len(inner) else []
        at_ends.append(values[is_end])
    (low, high), values = usual_rewards(np.array(extremes)), np.concatenate(at_ends)
    undrawn = are_in(boundaries.ends, without(unknown, boundaries.terminals))
    beyond = {"low": (low, values < low), "high": (high, values > high)}
    sides = {side: bound for side, (bound, rows) in beyond.items() if rows.any() and undrawn[rows].all()}
    if sides:
        count = sum(int(beyond[side][1].sum()) for side in sides)
        yield fact("undrawn_rewards", count=count, assignment=ending_at_rewards(**sides))
