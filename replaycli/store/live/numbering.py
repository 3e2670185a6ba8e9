"""Gives arriving rows their episode ids and steps.

A stream is one source of consecutive rows: stream 0 is `add` and `extend`, and stream k + 1 is parallel environment k.
Its ids start at its number times 10**12, so sorting by id and step puts each environment's rows together, in order.
"""

from __future__ import annotations

import numpy as np

from replaycli.episodes.numbering import ID_GAP, id_increments
from replaycli.episodes.succession import next_episode, same_episode
from replaycli.errors import UsageError
from replaycli.schema import Array

IDS_PER_STREAM = 10**12


class StreamNumbering:
    """Numbers the rows of stream 0. `episode` and `step` are those of the next row."""

    def __init__(self, episode: int) -> None:
        self.episode, self.step = episode, 0
        self._last_given: tuple[int, int] | None = None
        """The id that the last numbered row came with, and the id that it got."""
        self._first = episode

    def take(self, ended: bool) -> tuple[int, int]:
        """One row's id and step."""
        taken = episode, step = self.episode, self.step
        self.episode, self.step = (episode + 1, 0) if ended else (episode, step + 1)
        return taken

    def take_many(self, ended: Array) -> tuple[Array, Array]:
        """`take` for consecutive rows."""
        starts, rows = np.append(False, ended[:-1]), np.arange(len(ended))
        step_zero = np.maximum.accumulate(np.where(starts, rows, -self.step))
        return self._taken(self.episode + starts.cumsum(), rows - step_zero, ended)

    def take_given(self, ids: Array, steps: Array, ended: Array) -> tuple[Array, Array]:
        """For rows that bring their own numbering, as those of another buffer do. Its gaps and seams are kept."""
        if steps.min() < 0:
            raise UsageError(f"episode_steps can't be negative, but one is {steps.min()}; nothing was added")
        previous = self.episode - (self.step == 0)
        # Only rows that came with their numbers can be followed.
        last = self._last_given
        pairs = {"episode_ids": np.append(last[0] if last and last[1] == previous else ids[0] - ID_GAP, ids)}
        # Rows after a flag inside an episode become a fragment of their own, as samplers treat them anyway.
        unended = np.append(self.step > 0, ~ended[:-1])
        same = same_episode(pairs) & (np.diff(steps, prepend=self.step - 1) > 0) & unended
        increments = id_increments(same, next_episode(pairs))
        if previous < self._first:
            increments[0] = 1
        own_ids = previous + increments.cumsum()
        self._last_given = int(ids[-1]), int(own_ids[-1])
        return self._taken(own_ids, steps, ended)

    def _taken(self, ids: Array, steps: Array, ended: Array) -> tuple[Array, Array]:
        self.episode, self.step = int(ids[-1]), int(steps[-1])
        self.take(ended[-1])
        return ids, steps.astype(np.int32)


class ParallelNumbering:
    """Numbers one row from each parallel environment at a time."""

    def __init__(self, count: int, fresh: dict[int, int]) -> None:
        streams = range(1, count + 1)
        self.episodes = np.array([fresh.get(stream, stream * IDS_PER_STREAM) for stream in streams], np.int64)
        self._steps = np.zeros(count, np.int32)
        self.just_ended = np.zeros(count, bool)

    def take(self, ended: Array, real: Array) -> tuple[Array, Array]:
        """Every row's id and step. A row that is not `real` takes none."""
        ids, steps, ends = self.episodes, self._steps, ended & real
        # In one statement, which Ctrl-C can't part.
        self.episodes, self._steps, self.just_ended = ids + ends, np.where(ends, 0, steps + real).astype(np.int32), ends
        return ids, steps


def fresh_ids(held_ids: Array) -> dict[int, int]:
    """By stream, an episode id that does not claim to follow any of those that the buffer holds."""
    return {episode // IDS_PER_STREAM: episode + ID_GAP for episode in np.unique(held_ids).tolist()}
