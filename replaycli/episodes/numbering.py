"""What `episode_ids` and `episode_steps` mean, and how rows get them."""

import math
from collections.abc import Iterable

import numpy as np

from replaycli.episodes.succession import episode_starts
from replaycli.schema import Array, Block

ID_GAP = 2
"""Between the ids of two episodes of which the second did not directly follow the first: see `id_increments`."""


class Numbering:
    """The ids and steps of rows that come in unbroken runs, each an episode or a fragment. Memory is per run.

    `starts` holds each run's first row, ascending from 0. `start_known` says whether that row began its episode, and
    `succeeds` whether the episode directly followed the run before it. `gaps` has the rows within runs after which
    steps are missing, and how many.
    """

    def __init__(
        self, starts: Array, start_known: Array, succeeds: Array, gaps: tuple[Array, Array] | None = None
    ) -> None:
        self._starts = starts
        self._step_zero = starts - ~start_known
        increments = id_increments(False, succeeds)
        self._ids = np.cumsum(increments, dtype=np.int64) - increments[:1]
        if gaps is not None and len(gaps[0]):
            places, total = np.searchsorted(starts, gaps[0] + 1), np.append(0, np.cumsum(gaps[1]))
            within = total[1:] - total[np.searchsorted(places, places)]
            self._starts = np.insert(starts, places, gaps[0] + 1)
            self._step_zero = np.insert(self._step_zero, places, self._step_zero[places - 1] - within)
            self._ids = np.insert(self._ids, places, self._ids[places - 1])

    def rows(self, start: int, stop: int) -> Block:
        runs = slice(np.searchsorted(self._starts, start, side="right") - 1, np.searchsorted(self._starts, stop))
        lengths = np.diff(np.maximum(self._starts[runs], start), append=stop)
        steps = np.arange(start, stop) - np.repeat(self._step_zero[runs], lengths)
        return {"episode_ids": np.repeat(self._ids[runs], lengths), "episode_steps": steps.astype(np.int32)}


def id_increments(same: Array | bool, succeeds: Array) -> Array:
    """What each id adds to the last: 0 in the `same` episode, 1 if that `succeeds` it directly, or else `ID_GAP`."""
    return np.where(same, 0, np.where(succeeds, 1, ID_GAP))


def episode_bounds(id_blocks: Iterable[Array]) -> Array:
    """Each episode's first row, and then the number of rows: episode k is rows `bounds[k]` to `bounds[k + 1]`."""
    parts, rows, previous = [], 0, None
    for ids in filter(len, id_blocks):
        parts.append(np.flatnonzero(episode_starts(ids, previous)) + rows)
        rows, previous = rows + len(ids), ids[-1]
    return np.concatenate([*parts, [rows]]).astype(np.int64)


def common_period(timeout_lengths: Iterable[int], longest: int) -> int | None:
    """The time limit, if the episodes that time out have lengths that are multiples of it, and some run past it.

    A reset that lands on the state that was just left, as in a grid world, leaves no break, so episodes run together.
    """
    lengths = list(timeout_lengths)
    period = math.gcd(*lengths)
    return period if lengths.count(period) >= 3 and 5 <= period < longest else None


def usual_rewards(inner: Array) -> tuple[float, float]:
    """Bounds that a reward must pass to be unlike all of `inner`, the rewards of rows that end no episode."""
    if not len(finite := inner[np.isfinite(inner)]):
        return -math.inf, math.inf
    low, high = float(finite.min()), float(finite.max())
    return 2 * low - high, 2 * high - low


def ending_at_rewards(low: float | None = None, high: float | None = None) -> str:
    """The assignment that makes terminals of the rows with no next observation and a reward beyond these bounds."""
    beyond = " or ".join(f"rewards {sign} {bound!r}" for sign, bound in (("<", low), (">", high)) if bound is not None)
    return f"terminals = terminals or (not next_known and ({beyond}))"
