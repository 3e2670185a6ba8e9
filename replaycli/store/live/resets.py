"""Finds the rows on which a vector environment only resets."""

import warnings
from collections import deque

import numpy as np

from replaycli.errors import UsageError
from replaycli.schema import Array, Block, members
from replaycli.store.live.numbering import ParallelNumbering

MOST_KNOWN_STARTS = 1 << 12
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
_Watched = tuple[Array, ...]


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
        self._before: _Watched | None = None
        """The environments whose last row was one to watch, its next state, and whether their episodes go on."""
        self._gaps: deque[float] = deque(maxlen=WATCHED_STEPS)
        """How far rows inside an episode have started from where the one before ended."""
        self._cleared = np.zeros(len(self._first), bool)
        """Where reset rows have differed from the final state."""
        self._real_votes = 0.0
        """Above 0 while the rows after an end have mostly been real, and below while they have been resets."""
        self._warned = False

    def real(
        self, block: Block, ended: Array, environments: ParallelNumbering, chosen: Array | None, *, stated: bool
    ) -> Array:
        """Which rows of a step are real. With `stated`, the caller has said that none is right after an end."""
        just_ended = environments.just_ended if chosen is None else environments.just_ended[chosen]
        real, before = ~just_ended, self._before
        watches = len(self._gaps) < WATCHED_STEPS or any(self._gaps) or np.count_nonzero(ended)
        if before is None and not watches:
            return real
        now, after = (_states(block, names).astype(self._first.dtype, copy=False) for names in (self._now, self._after))
        ids = np.arange(len(real)) if chosen is None else chosen
        latest: _Watched | None = (ids, after, real & ~ended) if watches else None
        if latest and stated and "next_known" in block:
            # A placeholder says nothing of where the next row starts.
            latest = _rows_of(latest, block["next_known"])
        if before is None:
            self._before = latest
            return real
        last, inside, watched = self._exchange(before, latest, ids, now)
        # NaN is a state like any other.
        changed = (now != last) & ((now == now) | (last == last))
        if inside.any():
            self._gaps.append(float(_distances(now[inside], last[inside]).max()) if changed[inside].any() else 0.0)
        # Not the largest gap, which may be a reset by hand in the middle of an episode.
        noise = sorted(self._gaps)[len(self._gaps) * 3 // 4] if self._gaps else 0.0
        for row in np.flatnonzero(just_ended & watched).tolist():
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

    def _exchange(
        self, before: _Watched, latest: _Watched | None, ids: Array, now: Array
    ) -> tuple[Array, Array, Array]:
        """Keep `latest` for these environments, and give for each what was kept before, and whether anything was."""
        if np.array_equal(before[0], ids):
            self._before = latest
            return before[1], before[2], np.ones(len(ids), bool)
        _, theirs, rows = np.intersect1d(before[0], ids, assume_unique=True, return_indices=True)
        last, inside, watched = now.copy(), np.zeros(len(ids), bool), np.zeros(len(ids), bool)
        last[rows], inside[rows], watched[rows] = before[1][theirs], before[2][theirs], True
        waiting = _rows_of(before, np.delete(np.arange(len(before[0])), theirs))
        if latest is not None:
            waiting = tuple(map(np.concatenate, zip(waiting, latest, strict=True)))
        self._before = waiting if len(waiting[0]) else None
        return last, inside, watched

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


def _rows_of(watched: _Watched, rows: Array) -> _Watched:
    return tuple(values[rows] for values in watched)


def _states(block: Block, names: list[str]) -> Array:
    """(environments, values): a flat copy of these fields."""
    return np.concatenate([block[name].reshape(len(block[name]), -1) for name in names], 1)


def _distances(states: Array, others: Array) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray(np.nan_to_num(np.abs(states.astype(np.float64) - others), posinf=0).sum(1))
