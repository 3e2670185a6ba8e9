"""Finds the order of the rows, given the states: a ring's start, interleaved environments, gaps or a shuffle."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from replaycli.schema import Array
from replaycli.sources import layout as layouts
from replaycli.sources import names
from replaycli.sources.boundaries import mask_of, possible_seams
from replaycli.sources.detection import evidence, priors
from replaycli.sources.detection.readings import Reading
from replaycli.sources.layout import ReadOptions
from replaycli.sources.row_sets import are_in, common, union, without
from replaycli.sources.steps import Steps

MOST_LAG, LAG_ROWS, MOST_STARTS = 64, 1000, 100_000


def put_in_order(reading: Reading, options: ReadOptions, pinned: Collection[str]) -> tuple[Reading, Steps]:
    """Fills in the layout's `cursor`, `environments` and `order`, unless `pinned`. Gives the reading and its steps."""
    steps, before = Steps(reading.arranged(), reading.layout), reading.layout
    reading = reading if "cursor" in pinned else _with_cursor(reading, steps)
    if before.bandit:
        return reading, steps if reading.layout == before else Steps(reading.arranged(), reading.layout)
    if (lag := reading.lag) > 1 and "environments" not in pinned and before.agents != layouts.TURNS:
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
    if options.assume_ordered and (ordered.layout.order in (layouts.SHUFFLED, layouts.GAPPED) or len(steps.gaps)):
        ordered = replace(reading.with_layout(order=layouts.ASSUMED), guesses=reading.guesses).with_fact("assumed")
    return ordered, steps


def _with_cursor(reading: Reading, steps: Steps) -> Reading:
    """Sets the layout's `cursor` to where a ring's oldest item is: by a counter, or else by a break in the states."""
    counters, episodic = reading.table.counters, steps.table.episodic
    if counters is None or reading.layout.final_rows or reading.layout.lengths == layouts.NONBLANK:
        return reading
    ring = Ring(reading, steps)
    items, cursors = ring.items, counters.named(names.CURSOR_NAMES)
    # A counter that has not wrapped here still serves the layout in a file where it has.
    at_the_end = next((key for key, value in cursors.items() if value == items), layouts.NONE)
    unwrapped = reading.with_layout(cursor=at_the_end)
    if not 1 < items >= reading.table.items or ((counters.capacity or 0) > items and not counters.full):
        return unwrapped
    sizes = {} if episodic else counters.named(names.SIZE_NAMES)
    is_full = bool(counters.full) or items in (counters.capacity, *sizes.values())
    closes, doubted = ring.is_surely_linked(0), []
    for key, value in cursors.items():
        oldest, is_named = value % items, names.bare_name(key) in names.SURE_CURSOR_NAMES and not episodic
        if value == items or (not oldest and (closes or not (is_full or is_named))):
            continue
        if _is_seam(ring, oldest, is_full=is_full, is_named=is_named, is_exact=steps.after is not None):
            unrolled = reading.with_layout(guess=episodic and not closes, cursor=key)
            return unrolled.with_fact("seam_unseen", cursor=key) if episodic and not closes else unrolled
        # Some cursors name the newest row, rather than the next to be written.
        if closes and oldest + 1 < items and ring.is_linked(oldest + 1) is False:
            return reading.with_layout(cursor=f"{key} + 1")
        if ring.is_linked(oldest) is not True and ring.is_linked(0) is not False:
            doubted.append({"key": key, "value": value})
    if closes and steps.after is not None and reading.lag == 1 and (episodic or len(steps.table.bounds) == 2):
        return _seam_by_evidence(reading, steps, items)
    as_stored = reading.with_layout(guess=True, cursor=layouts.NONE)
    if episodic and is_full and unwrapped.layout.cursor == layouts.NONE:
        return as_stored.with_fact("seam_unseen", cursor=layouts.NONE)
    return as_stored.with_fact("cursor_doubted", **doubted[0]) if doubted else unwrapped


class Ring:
    """Tests whether each item of a ring follows the one before it. Before item 0 comes the last."""

    def __init__(self, reading: Reading, steps: Steps) -> None:
        self._steps, self._lag = steps, reading.lag
        self.items = steps.table.items
        if reading.layout.axes[-1] == layouts.ENVIRONMENTS and steps.table.episodic:
            self.items = reading.with_layout(axes=reading.layout.nesting).arranged().items

    def _rows_around(self, item: int) -> list[tuple[int, int]]:
        """The rows just before and at the start of an item, for each environment."""
        table, before = self._steps.table, item or self.items
        if table.episodic:
            return [(int(table.bounds[before]) - 1, int(table.bounds[item]))]
        return [(start + (before - self._lag) % self.items, start + item) for start, _ in table.spans]

    def is_flagged(self, item: int) -> bool:
        """Whether an episode ends just before an item."""
        rows = [row for row, _ in self._rows_around(item)]
        return self._steps.table.episodic or bool(are_in(np.array(rows), self._steps.flags.ends).any())

    def is_linked(self, item: int) -> bool | None:
        """Whether the states go on into an item, in every environment. None where they can't show it."""
        steps, rows = self._steps, self._rows_around(item)
        if steps.after is not None:
            return all(steps.states_chain(*pair)[0] for pair in rows)
        return not self.is_flagged(item) and evidence.is_usual_step(steps.now, *rows[0])

    def is_surely_linked(self, item: int) -> bool:
        return bool(self.is_linked(item)) and not evidence.states_recur(evidence.sample(self._steps.now))


def _is_seam(ring: Ring, oldest: int, *, is_full: bool, is_named: bool, is_exact: bool) -> bool:
    """Whether starting at `oldest` mends no fewer breaks than it makes, or the object says that it is a full ring."""
    if not oldest:
        return True
    wraps, linked = ring.is_linked(0), ring.is_linked(oldest)
    if ring.is_surely_linked(oldest) and (is_exact or not wraps):
        return False
    if is_full or (is_named and wraps is not False and ((wraps and is_exact) or not linked)):
        return True
    if linked is not False:
        return False
    # A ring's last slot may happen to end an episode.
    return ring.is_surely_linked(0) or (is_named and (ring.is_flagged(0) or not ring.is_flagged(oldest)))


def _seam_by_evidence(reading: Reading, steps: Steps, items: int) -> Reading:
    """Finds the seam of a ring that was saved without its cursor, and whose last row leads to its first."""
    if steps.table.episodic:
        seams = np.flatnonzero(are_in(steps.table.bounds[1:items] - 1, steps.breaks))
        if len(seams) > 1:
            return reading.with_layout(guess=True, cursor=layouts.NONE).with_fact("seam_unseen", cursor=layouts.NONE)
    elif not len(steps.breaks) or not _states_are_linked(steps):
        return reading
    else:
        numbers = reading.table.counters.numbers if reading.table.counters else {}
        if len(pointers := {value: key for key, value in numbers.items() if value - 1 in steps.breaks}) == 1:
            return reading.with_layout(cursor=next(iter(pointers.values())))
        if len(seams := possible_seams(steps)) > 1 and len(seams := _seams_before_unusual_states(steps, seams)) > 1:
            return reading.with_layout(guess=True, cursor=layouts.UNKNOWN).with_fact("seam_unknown")
    return reading.with_layout(cursor=str(seams[0] + 1)) if len(seams) else reading


def _seams_before_unusual_states(steps: Steps, seams: Array) -> Array:
    """The seams after which the state is unlike the start of any other episode; or all of them, if there are none."""
    if not priors.FEW_ROWS / 2 < len(steps.breaks) <= MOST_STARTS:
        return seams
    starts = evidence.as_floats(evidence.thinned(steps.now).values_at(steps.breaks + 1))
    # Without its least and greatest, the range is that of the true starts.
    low, high = np.sort(starts, axis=0)[[1, -2]]
    odd = steps.breaks[((starts < low - (high - low)) | (starts > high + (high - low))).any(axis=1)]
    return found if len(found := common(seams, odd)) else seams


def _states_are_linked(steps: Steps) -> bool:
    """Whether unflagged rows lead to the following row more often than by chance. True without next states."""
    if steps.after is None:
        return True
    now, after = evidence.fingerprints(evidence.sample(steps.now), evidence.sample(steps.after))
    tried = ~mask_of(steps.known_ends, 0, len(now))
    linked, gain = (after[:-1] == now[1:])[tried[:-1]], evidence.chain_gain(now, after, tried)
    # A few rows can't gain much, so there half of them must link, and each link count for something.
    return bool(linked.all() or gain > priors.CHAIN / 2 or 2 * gain > linked.sum() >= len(linked) / 2)


def _are_interleaved(steps: Steps, lag: int) -> bool:
    """Whether a lag above 1 comes from interleaved environments, rather than from n-step transitions.

    An environment's next state is nearer than its neighbour's state, whereas the rows of an n-step buffer overlap.
    """
    now, after = (evidence.as_floats(evidence.sample(slot)) for slot in (steps.now, steps.after or steps.now))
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
    inner = np.diff(np.searchsorted(union(steps.known_ends, steps.breaks), bounds)) - 1
    is_several = (inner >= 2).mean() > 1 - priors.RARE or (len(set(np.diff(bounds).tolist())) > 1 and inner.mean() >= 1)
    return bool(is_several) and _states_are_linked(steps) and not any(slot.per_episode for slot in steps.slots.values())


def _with_order(reading: Reading, steps: Steps) -> Reading:
    """Sets `order` if the rows are shuffled or have gaps, and notes what can't be seen without next states."""
    table, flags = steps.table, steps.flags
    if steps.after is not None:
        if not _states_are_linked(steps):
            return reading.with_layout(order=layouts.SHUFFLED).with_fact("shuffled")
        is_gapped = reading.layout.order != layouts.MOVED and not _are_resets(steps)
        return reading.with_layout(order=layouts.GAPPED) if is_gapped else reading
    if table.episodic:
        return reading
    states = evidence.sample(steps.now)
    if reading.layout.environments == 1 and (lag := nearest_lag(states[:LAG_ROWS])) > 1:
        reading = reading.with_fact("maybe_turns", lag=lag)
    if flags.complete:
        return reading
    reading = reading if flags.stated else reading.with_fact("maybe_bandit")
    rows = np.flatnonzero(~mask_of(steps.known_ends, 0, len(states))[:-1])
    ratio, error = evidence.distance_ratio(states[rows], states[rows + 1])
    stops_at_an_end = table.rows - 1 in flags.ends and len(flags.ends) < priors.RARE * table.rows
    is_unrelated = ratio > priors.MOST and ratio - priors.SIGNIFICANT * error > 0.5
    if is_unrelated and len(rows) > 5 * priors.FEW_ROWS and not stops_at_an_end:
        return reading.with_layout(guess=True, order=layouts.SHUFFLED).with_fact("unrelated")
    return reading.with_fact("unseen_limits" if flags.stated else "unseen_resets")


def nearest_lag(states: Array) -> int:
    """The number of interleaved environments that (rows, values) states suggest, or 1.

    That is the least lag at which states are much closer together than those in neighbouring rows.
    """
    if (neighbours := evidence.distance_ratio(states[:-1], states[1:])[0]) < 0.5:
        return 1
    lags = range(2, min(MOST_LAG, len(states) // priors.FEW_ROWS) + 1)
    near = (
        lag for lag in lags if priors.ONE_SCALE * evidence.distance_ratio(states[:-lag], states[lag:])[0] < neighbours
    )
    return next(near, 1)


def _are_resets(steps: Steps) -> bool:
    """Whether breaks come as resets do. Dropped or noised rows leave many runs of a single row."""
    breaks = without(steps.breaks, steps.known_ends)
    ends = union(breaks, steps.known_ends)
    lengths = np.diff(ends, prepend=-1)[are_in(ends, breaks)]
    if not len(breaks) or (len(lengths) > 2 and (lengths == lengths.max()).mean() > priors.MOST and lengths.max() > 1):
        return True
    mostly_linked = len(breaks) <= (steps.table.rows - len(steps.known_ends)) / 2
    return mostly_linked and (steps.table.episodic or (lengths == 1).sum() < max(2, priors.LONE_ROWS * len(lengths)))
