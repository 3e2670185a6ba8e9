"""Gives arriving rows their episode ids and steps, and finds those on which a vector environment only resets.

A stream is one source of consecutive rows: stream 0 is `add` and `extend`, and stream k + 1 is parallel environment k.
Its ids start at its number times 10**12, so sorting by id and step puts each environment's rows together, in order.
"""

import warnings
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from replaycli.episodes.numbering import ID_GAP, id_increments
from replaycli.episodes.succession import next_episode, same_episode
from replaycli.errors import OutputError, UsageError
from replaycli.schema import Array, Block, members
from replaycli.store.live.rings import IDS_PER_STREAM, Rings

MOST_KNOWN_STARTS, SCANNED_ROWS = 1 << 12, 1 << 12
WATCHED_STEPS = 16
# A jump to a new start is this many times as long as what noise does to a state.
CLEAR_OF_NOISE = 3
# One reset row outweighs this many real rows after an end, which a reset by hand gives in any mode.
RESET_WEIGHT = 4
_GUESSED = (
    "add_step can't be sure whether the row after an episode's end is real or only resets, and has guessed; pass "
    "autoreset='next_step', 'same_step' or 'disabled', as in envs.metadata['autoreset_mode']"
)
_DROPPED = (
    "with autoreset='next_step', add_step has left out a row that does not start in the final state, and so looks "
    "real; if you reset by hand, leave autoreset out"
)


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

    def __init__(self, count: int, rings: Rings) -> None:
        self.episodes = np.array(fresh_ids(rings, range(1, count + 1)), np.int64)
        self._steps = np.zeros(count, np.int32)
        self.just_ended = np.zeros(count, bool)

    def take(self, ended: Array, real: Array) -> tuple[Array, Array]:
        """Every row's id and step. A row that is not `real` takes none."""
        ids, steps, ends = self.episodes, self._steps, ended & real
        # In one statement, which Ctrl-C can't part.
        self.episodes, self._steps, self.just_ended = ids + ends, np.where(ends, 0, steps + real).astype(np.int32), ends
        return ids, steps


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


class _Unstated(str):
    """The default of `autoreset`, which is told from a mode that the caller has stated."""


UNSTATED = _Unstated("next_step")


def resets_next_step(autoreset: object) -> bool | None:
    """Whether the step after an end only resets, by our words or gymnasium's `AutoresetMode`; None if unstated."""
    if autoreset is UNSTATED:
        return None
    mode = str(getattr(autoreset, "value", autoreset)).lower().replace("_", "")
    if mode not in ("nextstep", "samestep", "disabled"):
        raise UsageError(f"autoreset must be 'next_step', 'same_step' or 'disabled', not {autoreset!r}")
    return mode == "nextstep"


class ResetDetector:
    """Classifies the row after each end. It is real if it starts afresh, and in doubt it is taken for a reset row.

    Rewards decide nothing, since programs shape them.
    """

    def __init__(self, first: Block) -> None:
        self._now = members("observations", first)
        self._after = [f"next_{name}" for name in self._now]
        starts = _states(first, self._now)
        self._first, self._several = starts[0], len(starts) > 1
        self._starts = {hash(start.tobytes()) for start in starts}
        self._before: tuple[Array, Array] | None = None
        """The last step's next states and which of its episodes go on, if it was one to watch."""
        self._gaps: deque[float] = deque(maxlen=WATCHED_STEPS)
        """How far rows inside an episode have started from where the one before ended."""
        self._cleared = np.zeros(len(self._first), bool)
        """Where reset rows have differed from the final state."""
        self._real_votes = 0.0
        """Above 0 while the rows after an end have mostly been real, and below while they have been resets."""
        self._warned = False

    def real(self, block: Block, ended: Array, just_ended: Array, *, stated: bool) -> Array:
        """Which rows of a step are real. With `stated`, the caller has said that none is right after an end."""
        real, before = ~just_ended, self._before
        watches = len(self._gaps) < WATCHED_STEPS or any(self._gaps) or np.count_nonzero(ended)
        if before is None and not watches:
            return real
        now, after = (_states(block, names).astype(self._first.dtype, copy=False) for names in (self._now, self._after))
        self._before = (after, real & ~ended) if watches else None
        if before is None:
            return real
        last, inside = before
        # NaN is a state like any other.
        changed = (now != last) & ((now == now) | (last == last))
        if inside.any():
            self._gaps.append(float(_distances(now[inside], last[inside]).max()) if changed[inside].any() else 0.0)
        # Not the largest gap, which may be a reset by hand in the middle of an episode.
        noise = sorted(self._gaps)[len(self._gaps) * 3 // 4] if self._gaps else 0.0
        for row in np.flatnonzero(just_ended).tolist():
            if noise:
                kept, sure = self._classify_noisy(last[row], now[row], after[row], noise), False
            else:
                kept, sure = self._classify(changed[row], now[row], after[row])
            # No reset ends the task, though a program may cut its rollout off there.
            real[row] = (kept or block["terminals"][row]) and not stated
            idle = not ended[row] and ("rewards" not in block or block["rewards"][row] == 0)
            if not self._warned and (kept and sure if stated else not (sure and (kept or idle))):
                self._warned = True
                warnings.warn(_DROPPED if stated else _GUESSED, stacklevel=6)
        return real

    def _classify(self, changed: Array, now: Array, after: Array) -> tuple[bool, bool]:
        """Whether a row after an end is real, and whether that is sure. `changed` compares it with the final state."""
        is_start, others, differs = hash(now.tobytes()) in self._starts, len(self._starts) - 1, bool(changed.any())
        # A part that is only back at its first value, such as a memory, may have been cleared by the program.
        telling = ~self._cleared if is_start else (now != self._first) & (now != 0)
        # Where all episodes start in one state, no reset leads away from it.
        leaves = is_start and not others and self._several and (after != now).any()
        if (changed & telling).any() or leaves:
            self._vote(1)
            real, sure = True, differs
        else:
            # Discrete states meet by chance, the more easily the fewer starts there are.
            real = self._vote(-min(others / 2, RESET_WEIGHT) if is_start else -RESET_WEIGHT)
            real = real and (is_start or np.array_equal(now, now.astype(float).round()))
            sure = not (real or differs) and (not is_start or self._real_votes < -RESET_WEIGHT)
            self._cleared |= changed & (not real)
        if len(self._starts) < MOST_KNOWN_STARTS:
            self._starts.add(hash((now if real else after).tobytes()))
        return real, sure

    def _classify_noisy(self, last: Array, now: Array, after: Array, noise: float) -> bool:
        """For noised or normalized states: a jump before the row makes it real, and one within it a reset row."""
        gap, move = _distances(np.stack([last, after]), now)
        afresh = bool(gap > max(move / 2, CLEAR_OF_NOISE * noise))
        return self._vote(1 if afresh else -1 if gap > move / 2 else -RESET_WEIGHT) or afresh

    def _vote(self, weight: float) -> bool:
        """Count a row for or against the rows after an end being real, and say whether they mostly were."""
        self._real_votes = min(self._real_votes + weight, 8 * RESET_WEIGHT)
        return self._real_votes > 0


def _states(block: Block, names: list[str]) -> Array:
    """(environments, values): a flat copy of these fields."""
    return np.concatenate([block[name].reshape(len(block[name]), -1) for name in names], 1)


def _distances(states: Array, others: Array) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray(np.nan_to_num(np.abs(states.astype(np.float64) - others), posinf=0).sum(1))
