"""Finds the rows on which a vector environment only resets: from an episode's final state to the next one's first."""

from __future__ import annotations

import warnings

import numpy as np

from replaycli.errors import UsageError
from replaycli.schema import Array, Block, members

MOST_KNOWN_STARTS = 1 << 12
MOST_COMPARED_STARTS = 16
# A row with a reward is a reset row only if that leaves this much less movement unexplained than the other reading.
CLEARLY_LESS = 0.9
# One reset row outweighs this many real rows after an end, which a reset by hand gives in any mode.
RESET_WEIGHT = 8


class _Unstated(str):
    """The default of `autoreset`, which is told from a mode that the caller has stated."""


UNSTATED = _Unstated("next_step")


def resets_next_step(autoreset: object) -> bool | None:
    """From our words, or gymnasium's `AutoresetMode`; None if the caller has not said."""
    if autoreset is UNSTATED:
        return None
    mode = str(getattr(autoreset, "value", autoreset)).lower().replace("_", "")
    if mode not in ("nextstep", "samestep", "disabled"):
        raise UsageError(f"autoreset must be 'next_step', 'same_step' or 'disabled', not {autoreset!r}")
    return mode == "nextstep"


class ResetRows:
    """Judges the row after each end. A reset row starts in the final state, and has no reward and no end of its own.

    Rewards may have been shaped, and a real episode may start where the last one ended. Then the states that episodes
    are known to start in decide, and the user is warned of a guess.
    """

    def __init__(self, first: Block) -> None:
        self._now = members("observations", first)
        self._after = [f"next_{name}" for name in self._now]
        starts = _states(first, self._now)
        self._dtype, self._first_starts = starts.dtype, starts[:MOST_COMPARED_STARTS].astype(np.float64)
        self._starts = {hash(start.tobytes()) for start in starts}
        self._before: tuple[Array, Array, Array] | None = None
        """The last step's states, next states and terminals, if it was one to keep."""
        self._watching, self._goes_on = 1, True
        self._real_lead = 0
        """Above 0 while the rows after an end have mostly been real, and below while they have been resets."""
        self._as_reset, self._as_real = 0.0, 0.0
        self._warned = False

    def real(self, block: Block, ended: Array, just_ended: Array, *, stated: bool) -> Array:
        """Which rows of a step are real. With `stated`, the caller has said that none is right after an end."""
        real, before, after_end = ~just_ended, self._before, np.count_nonzero(just_ended)
        if before is None and not self._watching and not np.count_nonzero(ended):
            return real
        now, after = (_states(block, names).astype(self._dtype, copy=False) for names in (self._now, self._after))
        doubt = None
        if before is not None:
            goes_on = (now.view(np.uint8) == before[1].view(np.uint8)).all(1)
            # Where states are normalized as they come, no row starts where the one before it ended.
            self._goes_on = bool(goes_on.any()) or (self._goes_on and bool(after_end))
            if after_end:
                idle = ~ended & (block["rewards"] == 0) if "rewards" in block else ~ended
                if stated:
                    doubt = _DROPPED if self._goes_on and (just_ended & ~goes_on).any() else None
                elif not self._judge(real, goes_on, idle, now, after):
                    doubt = _GUESSED
        self._before = (now, after, block["terminals"].copy()) if self._watching or after_end or ended.any() else None
        self._watching = 0
        if doubt and not self._warned:
            self._warned = True
            warnings.warn(doubt, stacklevel=6)
        return real

    def _judge(self, real: Array, goes_on: Array, idle: Array, now: Array, after: Array) -> bool:
        """Mark the real ones among the rows after an end, and say whether that is sure."""
        if not self._goes_on:
            real |= ~idle
            return False
        sure, usual = True, goes_on & idle & (self._real_lead < 0 and len(self._starts) > 1)
        self._real_lead -= RESET_WEIGHT * int(np.count_nonzero(usual & ~real))
        for row in np.flatnonzero(~real & ~usual).tolist():
            if goes_on[row]:
                real[row], certain = self._judge_going_on(row, now[row], after[row], idle=idle[row])
                sure = sure and certain
            else:
                real[row], self._real_lead = True, self._real_lead + 1
            if len(self._starts) < MOST_KNOWN_STARTS:
                self._starts.add(hash((now if real[row] else after)[row].tobytes()))
        return sure

    def _judge_going_on(self, row: int, now: Array, after: Array, *, idle: bool) -> tuple[bool, bool]:
        """Whether a row that starts in the final state is real, and whether that is sure."""
        lead, is_start = self._real_lead, hash(now.tobytes()) in self._starts
        # Discrete states can meet by chance. That is assumed where the rows after an end have been real.
        by_chance = lead > 0 and (is_start or bool((now % 1 == 0).all()))
        leaves = is_start and self._leaves_the_start(row, now, after)
        real = by_chance or leaves or not (idle or self._leads_to_a_start(row, now, after))
        # The more states episodes start in, the less likely is such a chance.
        weight = min(len(self._starts) - 1, RESET_WEIGHT) if is_start else RESET_WEIGHT
        self._real_lead = min(lead, 4 * RESET_WEIGHT) - weight + leaves
        return real, idle and not real and (lead < 0 or not is_start)

    def _leaves_the_start(self, row: int, now: Array, after: Array) -> bool:
        """Whether all episodes start in this row's state, which a reset would not leave."""
        assert self._before is not None
        states, _, terminals = self._before
        # One first state is all that a single environment has shown, and a move that ends a game may leave it as it is.
        telling = (states[row] != now).any() if terminals[row] else len(states) > 1
        return len(self._starts) == 1 and bool(telling and (after != now).any())

    def _leads_to_a_start(self, row: int, now: Array, after: Array) -> bool:
        """Either this row or the one before it jumps to a start, and the other is a step. All ends so far count."""
        assert self._before is not None
        earlier, now, after = (state.astype(np.float64) for state in (self._before[0][row], now, after))
        self._as_reset += _distance(after, self._first_starts) + _distance(now, earlier[None])
        self._as_real += _distance(now, self._first_starts) + _distance(after, now[None])
        return self._as_reset < CLEARLY_LESS * self._as_real


_GUESSED = (
    "add_step can't be sure whether the row after an episode's end is real or only resets, and has guessed; pass "
    "autoreset='next_step', 'same_step' or 'disabled', as in envs.metadata['autoreset_mode']"
)
_DROPPED = (
    "with autoreset='next_step', add_step has left out a row that does not start in the final state, and so looks "
    "real; if you reset by hand, leave autoreset out"
)


def _states(block: Block, names: list[str]) -> Array:
    """A copy, with one line for each environment."""
    return np.concatenate([block[name].reshape(len(block[name]), -1) for name in names], 1)


def _distance(state: Array, others: Array) -> float:
    """To the nearest."""
    with np.errstate(all="ignore"):
        return float(np.nan_to_num(np.abs(others - state), posinf=0).sum(1).min())
