"""Ends that are read as the source has them, but that would spoil training unnoticed."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from replaycli.episodes import ending_at_rewards, usual_rewards
from replaycli.schema import Array
from replaycli.sources.boundaries import Boundaries, mask_of
from replaycli.sources.columns import Column, slices
from replaycli.sources.facts import Fact, fact
from replaycli.sources.steps import NO_ROWS, Steps

KINDS = ("false_timeouts", "undrawn_rewards")


def odd_ends(steps: Steps, boundaries: Boundaries) -> Iterator[Fact]:
    if boundaries.numbering is None:
        return
    if steps.after is not None and len(rows := _false_timeouts(steps, boundaries)):
        yield fact("false_timeouts", count=len(rows), row=int(rows[0]))
    missing = boundaries.ends if steps.after is None else steps.after.missing
    if missing is not None and "rewards" in steps.slots:
        unknown = missing if steps.after is None else np.flatnonzero(missing)
        yield from _undrawn_rewards(steps.slots["rewards"].column, boundaries, unknown)


def _false_timeouts(steps: Steps, boundaries: Boundaries) -> Array:
    """Those where the states go on, short of the time limit, in a source that does show its resets."""
    ends = boundaries.ends
    lengths = np.diff(ends, prepend=-1)
    suspects = np.setdiff1d(steps.flags.timeouts, np.union1d(boundaries.terminals, steps.table.bounds - 1))
    at_limit = np.intersect1d(ends[lengths == lengths.max()], boundaries.timeouts)
    suspects = np.setdiff1d(suspects, at_limit if len(at_limit) > 1 else NO_ROWS)
    if not len(suspects) or not len(np.intersect1d(steps.breaks, ends)):
        return NO_ROWS
    return np.setdiff1d(suspects, steps.breaks)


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
    undrawn = np.isin(boundaries.ends, np.setdiff1d(unknown, boundaries.terminals))
    beyond = {"low": (low, values < low), "high": (high, values > high)}
    sides = {side: bound for side, (bound, rows) in beyond.items() if rows.any() and undrawn[rows].all()}
    if sides:
        count = sum(int(beyond[side][1].sum()) for side in sides)
        yield fact("undrawn_rewards", count=count, assignment=ending_at_rewards(**sides))
