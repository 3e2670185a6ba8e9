"""Gives arriving rows their episode ids and steps.

A stream is one source of consecutive rows: stream 0 is `add` and `extend`, and stream k + 1 is parallel environment k.
Its ids start at its number times 10**12, so sorting by id and step puts each environment's rows together, in order.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from replaycli.episodes.numbering import ID_GAP, id_increments
from replaycli.episodes.succession import next_episode, same_episode
from replaycli.errors import OutputError, UsageError
from replaycli.reporting import listed
from replaycli.schema import Array
from replaycli.store.live.rings import IDS_PER_STREAM, Rings
from replaycli.store.live.values import as_numbers

SCANNED_ROWS = 1 << 12
MOST_ENVIRONMENTS = 1 << 16
# numpy adds an array faster than a Python integer.
ONE_STEP = np.array(1, np.int32)


class StreamNumbering:
    """Numbers the rows of stream 0. `episode` and `step` are those of the next row."""

    def __init__(self, episode: int) -> None:
        self.episode, self.step = episode, 0
        self._last_given: tuple[int, int] | None = None
        """The id that the last numbered row came with, and the id that it got."""
        self._first = episode
        self._set_aside: tuple[int, int] | None = None
        """The id and step that the next row had before `set_aside`."""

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
        if (aside := self._set_aside) and (self.episode, self.step) == (aside[0] + ID_GAP, 0):
            self.episode, self.step = aside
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

    def set_aside(self) -> None:
        """Leave the episode under way as a fragment, unless the next rows' own numbers carry on with it."""
        if self.step:
            self._set_aside, self.episode, self.step = (self.episode, self.step), self.episode + ID_GAP, 0

    def _taken(self, ids: Array, steps: Array, ended: Array) -> tuple[Array, Array]:
        self.episode, self.step = int(ids[-1]), int(steps[-1])
        self.take(ended[-1])
        return ids, steps.astype(np.int32)


class ParallelNumbering:
    """Numbers one row from each of some parallel environments at a time: the `chosen` ones, or for None, all."""

    def __init__(self) -> None:
        self.episodes, self._steps, self.just_ended = np.zeros(0, np.int64), np.zeros(0, np.int32), np.zeros(0, bool)
        self._count_is_known = False

    def chosen(self, env_ids: object, rows: int) -> Array | None:
        """The caller's `env_ids` for that many rows, checked."""
        if env_ids is None:
            if rows < (count := len(self.episodes)) or (rows > count and self._count_is_known):
                raise UsageError(
                    f"add_step had rows from {count} environments, and now {rows}; nothing was added; "
                    "add_step(env_ids, ...) says which have stepped"
                )
            return None
        ids = as_numbers("env_ids", env_ids)
        if ids.shape != (rows,) or (rows and ids.dtype.kind not in "iu"):
            raise UsageError(
                f"env_ids needs an environment's number for each of the {rows} rows, not {ids.dtype} of the shape "
                f"{ids.shape}; nothing was added" + "; np.flatnonzero gives those of a mask" * (ids.dtype == bool)
            )
        if rows and (len(set(numbers := ids.tolist())) < rows or min(numbers) < 0 or max(numbers) >= MOST_ENVIRONMENTS):
            raise UsageError(
                f"env_ids must be distinct numbers from 0 to {MOST_ENVIRONMENTS - 1:,}, not "
                f"{listed(map(str, numbers))}; nothing was added"
            )
        return ids.astype(np.int64)

    def include(self, chosen: Array | None, rows: int, rings: Rings) -> None:
        """Begin an episode in each environment that is new."""
        self._count_is_known |= chosen is None
        count, known = rows if chosen is None else int(chosen.max()) + 1, len(self.episodes)
        if count > known:
            fresh = np.array(fresh_ids(rings, range(known + 1, count + 1)), np.int64)
            steps, just_ended = (np.pad(one, (0, count - known)) for one in (self._steps, self.just_ended))
            self.episodes, self._steps, self.just_ended = np.append(self.episodes, fresh), steps, just_ended

    def take(self, chosen: Array | None, ended: Array, real: Array | None) -> tuple[Array, Array]:
        """Every row's id and step. A row that is not `real` takes none; None says that all are."""
        ids, steps, ends = self.episodes, self._steps, ended if real is None else ended & real
        if chosen is not None:
            ids, steps = ids[chosen], steps[chosen]
        after: list[Array] = [ids, steps + (ONE_STEP if real is None else real), ends]
        if np.count_nonzero(ends):
            after[0], after[1][ends] = ids + ends, 0
        if chosen is not None:
            own, after = after, [self.episodes.copy(), self._steps.copy(), self.just_ended.copy()]
            for everyone, values in zip(after, own, strict=True):
                everyone[chosen] = values
        # In one statement, which Ctrl-C can't part.
        self.episodes, self._steps, self.just_ended = after
        return ids, steps

    def cut(self, env_ids: Array) -> None:
        """Leave these environments' episodes as fragments. Their next rows are real, and start new ones."""
        cut = np.isin(np.arange(len(self.episodes)), env_ids)
        episodes = self.episodes + ID_GAP * (cut & (self._steps > 0))
        self.episodes, self._steps, self.just_ended = episodes, self._steps * ~cut, self.just_ended & ~cut


def fresh_ids(rings: Rings, streams: range) -> list[int]:
    """For each stream, an episode id that does not claim to follow any of those that the buffer holds.

    A stream's ids never fall, so this looks back only as far as its newest row in each ring.
    """
    fresh, state = {stream: stream * IDS_PER_STREAM for stream in streams}, rings.state()
    for ring in (0, 1):
        (lo, hi), unseen = state.span(ring), set(streams)
        while unseen and hi > lo:
            start = max(hi - SCANNED_ROWS, lo)
            for episode in np.unique(rings.columns["episode_ids"].take(rings.slots(ring, start, hi))).tolist():
                if (stream := episode // IDS_PER_STREAM) in fresh:
                    fresh[stream] = max(fresh[stream], episode + ID_GAP)
                    unseen.discard(stream)
            hi = start
    return list(fresh.values())


@contextmanager
def undone_if_refused(*numberings: object) -> Iterator[None]:
    """Rows for which the disk has no room take no numbers, so that they can be added again."""
    before = [vars(one).copy() for one in numberings]
    try:
        yield
    except OutputError:
        for one, state in zip(numberings, before, strict=True):
            vars(one).update(state)
        raise
