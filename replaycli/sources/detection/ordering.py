"""Finds the order of the rows, given the states: a ring's start, interleaved environments, gaps or a shuffle."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from replaycli.schema import Array
from replaycli.sources import layout as layouts
from replaycli.sources.boundaries import mask_of
from replaycli.sources.detection import priors
from replaycli.sources.detection.evidence import as_floats, distance_ratio, sample, states_are_linked
from replaycli.sources.detection.readings import Reading
from replaycli.sources.detection.rings import with_cursor
from replaycli.sources.source import ReadOptions
from replaycli.sources.steps import Steps

MOST_LAG, LAG_ROWS = 64, 1000


def put_in_order(reading: Reading, options: ReadOptions, pinned: Collection[str]) -> tuple[Reading, Steps]:
    """Fills in the layout's `cursor`, `environments` and `order`, unless `pinned`. Gives the reading and its steps."""
    steps, before = Steps(reading.arranged(), reading.layout), reading.layout
    reading = reading if "cursor" in pinned else with_cursor(reading, steps)
    if (lag := reading.lag) > 1 and "environments" not in pinned:
        interleaved = not steps.table.episodic and _are_interleaved(steps, lag)
        reading = reading.with_layout(environments=lag) if interleaved else reading.with_fact("n_step", lag=lag)
    elif "axes" not in pinned and _are_environments(reading, steps):
        axes = tuple(one.replace(layouts.EPISODES, layouts.ENVIRONMENTS) for one in before.axes)
        reading = reading.with_layout(axes=axes)
    if reading.layout != before:
        steps = Steps(reading.arranged(), reading.layout)
    if "order" in pinned and not options.assume_ordered:
        return reading, steps
    if options.as_stored and reading.layout.order != layouts.MOVED:
        return reading.with_layout(order=layouts.ASSUMED), steps
    ordered = reading if "order" in pinned else _with_order(reading, steps)
    if options.assume_ordered and ordered.layout.order in (layouts.SHUFFLED, layouts.GAPPED):
        ordered = replace(reading.with_layout(order=layouts.ASSUMED), guesses=reading.guesses).with_fact("assumed")
    return ordered, steps


def _are_interleaved(steps: Steps, lag: int) -> bool:
    """Whether a lag above 1 comes from interleaved environments, rather than from n-step transitions.

    An environment's next state is nearer than its neighbour's state, whereas the rows of an n-step buffer overlap.
    """
    now, after = as_floats(sample(steps.now)), as_floats(sample(steps.after or steps.now))
    to_neighbour, to_next = np.abs(np.diff(now, axis=0)), np.abs(after - now)[:-1]
    # What the environments share changes once a round.
    by_turn = np.sort([np.median(to_neighbour[turn::lag], axis=0) for turn in range(lag)], axis=0)
    if (by_turn[-1] > priors.ONE_SCALE * by_turn[-2]).any() and len(np.unique(now)) > len(now) / lag:
        return True
    varies = to_neighbour.any(axis=0)
    return bool((to_next.mean(axis=0)[varies] / to_neighbour.mean(axis=0)[varies]).mean() < priors.INTERLEAVED)


def _are_environments(reading: Reading, steps: Steps) -> bool:
    """Whether what looked like episodes each hold several, as one list for each worker or run does."""
    layout, bounds = reading.layout, steps.table.bounds
    if layouts.EPISODES not in layout.axes or layouts.ENVIRONMENTS in layout.axes:
        return False
    if layout.cursor != layouts.NONE or steps.table.rows < reading.table.rows:
        return False
    inner = np.diff(np.searchsorted(np.union1d(steps.known_ends, steps.breaks), bounds)) - 1
    is_several = (inner >= 2).mean() > 1 - priors.RARE or (len(set(np.diff(bounds).tolist())) > 1 and inner.mean() >= 1)
    return bool(is_several) and states_are_linked(steps) and not any(slot.per_episode for slot in steps.slots.values())


def _with_order(reading: Reading, steps: Steps) -> Reading:
    """Sets `order` if the rows are shuffled or have gaps, and notes what can't be seen without next states."""
    table, flags = steps.table, steps.flags
    if steps.after is not None:
        if not states_are_linked(steps):
            return reading.with_layout(order=layouts.SHUFFLED).with_fact("shuffled")
        is_gapped = reading.layout.order != layouts.MOVED and not _are_resets(steps)
        return reading.with_layout(order=layouts.GAPPED) if is_gapped else reading
    if table.episodic:
        return reading
    states = sample(steps.now)
    if reading.layout.environments == 1 and (lag := nearest_lag(states[:LAG_ROWS])) > 1:
        reading = reading.with_fact("maybe_turns", lag=lag)
    if flags.complete:
        return reading
    rows = np.flatnonzero(~mask_of(steps.known_ends, 0, len(states))[:-1])
    ratio, error = distance_ratio(states[rows], states[rows + 1])
    stops_at_an_end = table.rows - 1 in flags.ends and len(flags.ends) < priors.RARE * table.rows
    is_unrelated = ratio > priors.MOST and ratio - priors.SIGNIFICANT * error > 0.5
    if is_unrelated and len(rows) > 5 * priors.FEW_ROWS and not stops_at_an_end:
        return reading.with_layout(guess=True, order=layouts.SHUFFLED).with_fact("unrelated")
    return reading.with_fact("unseen_limits" if flags.stated else "unseen_resets")


def nearest_lag(states: Array) -> int:
    """The number of interleaved environments that (rows, values) states suggest, or 1.

    That is the least lag at which states are much closer together than those in neighbouring rows.
    """
    if (neighbours := distance_ratio(states[:-1], states[1:])[0]) < 0.5:
        return 1
    lags = range(2, min(MOST_LAG, len(states) // priors.FEW_ROWS) + 1)
    near = (lag for lag in lags if priors.ONE_SCALE * distance_ratio(states[:-lag], states[lag:])[0] < neighbours)
    return next(near, 1)


def _are_resets(steps: Steps) -> bool:
    """Whether breaks come as resets do. Dropped or noised rows leave many runs of a single row."""
    breaks = np.setdiff1d(steps.breaks, steps.known_ends)
    ends = np.union1d(breaks, steps.known_ends)
    lengths = np.diff(ends, prepend=-1)[np.isin(ends, breaks)]
    if not len(breaks) or (len(lengths) > 2 and (lengths == lengths.max()).mean() > priors.MOST and lengths.max() > 1):
        return True
    mostly_linked = len(breaks) <= (steps.table.rows - len(steps.known_ends)) / 2
    return mostly_linked and (steps.table.episodic or (lengths == 1).sum() < max(2, priors.LONE_ROWS * len(lengths)))
