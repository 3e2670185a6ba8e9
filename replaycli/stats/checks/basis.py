"""What is normal for one buffer, from a sample of its rows: the yardstick against which each row is then judged."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from replaycli.schema import Array, members
from replaycli.stats.checks.neighbours import Neighbours, ahead, all_zero
from replaycli.stats.checks.strides import Strides
from replaycli.store.buffer import Buffer, block_rows

STRETCHES = 16
STRETCH_ROWS = 2048
FEWEST_PADDING_ROWS = 16
# Too little to call one step a reset, but telling when it comes at most flags.
SUDDEN = 2.5


@dataclass(frozen=True)
class Basis:
    """Small and picklable, so that every range of rows can be judged by the same one."""

    inverted: tuple[str, ...] = ()
    """The flags that are set where episodes go on, and clear where they end."""
    noised: bool = False
    """The history has noise added to the states, so nothing can be read from how they change."""
    filtered: bool = False
    """The history has a filter, which may have chosen episodes by their length."""
    absences: bool = False
    """`convert` has put NaN where a row lacked an extra value."""
    chained: bool = False
    """A row's next observation is as a rule the following row's observation."""
    recorded: bool = False
    """Chained, and breaking off at ends: the next observations are the environment's, and show every reset."""
    gapped: bool = False
    """The breaks come as those of dropped rows do, rather than as resets."""
    strides: Strides | None = None
    shift: int = 0
    """How many rows after the resets the flags lie as a rule: -1, 0 or 1."""
    borrowing: bool = False
    """The next observation at an end is as a rule the following episode's first."""
    recurring: bool = False
    """A few discrete states come again and again, so short episodes are alike by chance."""
    brief: bool = False
    """And episodes are so short that terminals follow each other by chance."""
    padding_from: int | None = None
    """Where all zeros is a state like any other, the first row of the zeros that end the file."""

    @property
    def ordered(self) -> bool:
        """Whether the states bear out that rows are in time order."""
        return self.chained or (self.strides is not None and self.strides.smooth)


def find_basis(buffer: Buffer) -> Basis:
    """Reads at most 16 stretches of rows, spread evenly, and any zeros at the end."""
    if not len(buffer):
        return Basis()
    steps = list(_steps_in(buffer.metadata.history))
    noised = any(_noises_states(step) for step in steps)
    with np.errstate(all="ignore"):
        near = Neighbours.joined([Neighbours.of(buffer.read(start, stop)) for start, stop in _stretches(buffer)])
        recurring = _recur(near.states[~near.blank])
        zero_is_a_state = (near.at_zero & ~near.blank).sum() >= (1 if recurring else 3)
        real = ~near.blank | zero_is_a_state
        pairs = near.adjacent & real & ahead(real)
        inverted = tuple(name for name in ("terminals", "timeouts") if _is_inverted(near, name, pairs, noised))
        terminals = near.terminals ^ ("terminals" in inverted)
        flagged = terminals | (near.timeouts ^ ("timeouts" in inverted))
        states = {} if noised else _how_states_change(near, pairs, terminals, flagged)
    return Basis(
        inverted=inverted,
        noised=noised,
        filtered=any(step["command"] == "filter" for step in steps),
        absences=any("which hold NaN" in str(step.get("notes")) for step in steps),
        recurring=recurring,
        brief=recurring and bool(terminals.mean() > 0.25),
        padding_from=_trailing_zeros(buffer) if zero_is_a_state else None,
        **states,
    )


def _stretches(buffer: Buffer) -> list[tuple[int, int]]:
    rows = min(STRETCH_ROWS, max(block_rows(buffer.fields.values()), 8))
    if len(buffer) <= rows * STRETCHES:
        return [(start, start + rows) for start in range(0, len(buffer), rows)]
    return [(start, start + rows) for start in np.linspace(0, len(buffer) - rows, STRETCHES).astype(int).tolist()]


def _steps_in(history: Any) -> Iterator[dict[str, Any]]:
    """Every step, at whatever depth a merge has put it."""
    if isinstance(history, dict) and "command" in history:
        yield history
    for value in history.values() if isinstance(history, dict) else history:
        if isinstance(value, dict | list | tuple):
            yield from _steps_in(value)


def _noises_states(step: dict[str, Any]) -> bool:
    options = step.get("options")
    return step["command"] == "noise" and (not isinstance(options, dict) or "obs" in str(options.get("field", "obs")))


def _recur(states: Array) -> bool:
    return all(map(_is_discrete, states.T)) and len(np.unique(states, axis=0)) < 0.4 * len(states)


def _is_discrete(values: Array) -> bool:
    """Whole numbers, or what `normalize` makes of them: levels that are whole steps apart."""
    gaps = np.diff(np.unique(values))
    steps = gaps / gaps.min(initial=np.inf)
    return bool((values == np.round(values)).all() or (np.abs(steps - np.round(steps)) < 0.01).all())


def _is_inverted(near: Neighbours, name: str, pairs: Array, noised: bool) -> bool:
    flag: Array = getattr(near, name)
    clear = ~flag & pairs
    # An agent that sits at its goal also sets most flags, but leaves long stretches without any.
    if flag[~near.blank].sum() <= 0.5 * (~near.blank).sum() or (clear & ahead(clear)).sum() > 0.5 * clear.sum():
        return False
    marked = flag & pairs
    if marked.sum() < 4 or not np.ptp(near.states, axis=0).any():
        return False
    if not noised and near.chains[marked].mean() > 0.5:
        return not _recur(near.states) or bool(near.chains[marked].mean() > 0.9)
    strides = Strides.fit(near.states, marked)
    return (strides is not None and strides.smooth) or (not near.known[marked].any() and 0.8 < flag.mean() < 1)


def _how_states_change(near: Neighbours, pairs: Array, terminals: Array, flagged: Array) -> dict[str, Any]:
    calm = pairs & ~flagged
    strides = Strides.fit(near.states, calm)
    tested = calm & near.known
    chained = bool(tested.any() and near.chains[tested].mean() >= 0.5)
    breaks = tested & ~near.chains
    ends = flagged & pairs & near.known
    # An end with no neighbour to compare with, as subsampling leaves, at least has a next observation of its own.
    own = breaks.sum() + (flagged & near.known & ~near.chains & ~near.blank)[:-1].sum()
    recorded = chained and bool(own > 0.25 * (ends & near.chains).sum())
    lone = (breaks & ahead(breaks)).sum()
    gapped = chained and bool(lone >= 5 and 0.03 * breaks.sum() <= lone)
    if recorded:
        sudden = pairs & near.known & ~near.chains
    elif strides is not None:
        sudden = pairs & (strides.distances(near.states) > SUDDEN * strides.usual)
    else:
        sudden = np.zeros_like(pairs)
    shift = 0 if gapped else _shift(near, pairs, terminals, flagged, sudden)
    borrowing = chained and not recorded and not shift and bool(ends.any()) and _leave_path(near, ends, strides)
    found = {"chained": chained, "recorded": recorded, "gapped": gapped, "shift": shift, "borrowing": borrowing}
    return {**found, "strides": strides}


def _leave_path(near: Neighbours, ends: Array, strides: Strides | None) -> bool:
    """Flags on one continuous path chain too, but the state takes an ordinary step there."""
    if strides is None or not strides.smooth:
        return True
    sizes = strides.distances(near.states)[ends] / strides.usual
    # By chance, a quarter of the steps are above the usual size.
    beyond_chance = (sizes > 1).mean() > max(0.5, 0.25 + 2 / np.sqrt(len(sizes)))
    return bool(beyond_chance or (sizes > SUDDEN).mean() >= 0.5)


def _shift(near: Neighbours, pairs: Array, terminals: Array, flagged: Array, sudden: Array) -> int:
    alone = pairs & flagged & ~ahead(terminals) & ~ahead(terminals, -1)
    # `convert` gives a timeout to a reset that has no flag, which leaves the misplaced flag beside it.
    alone &= ~(sudden & (ahead(flagged) | ahead(flagged, -1)))
    if alone.sum() < 2:
        return 0
    unflagged_ends = ~near.same_episode & ~near.adjacent & ~flagged
    shares = {
        shift: (ahead(sudden, -shift) | (near.linked & ahead(unflagged_ends, -shift)))[alone].mean()
        for shift in (0, -1, 1)
    }
    best = max(shares, key=lambda shift: shares[shift])
    return best if shares[best] >= 0.5 and shares[best] > 3 * max(shares[0], shares[-best]) else 0


def _trailing_zeros(buffer: Buffer) -> int:
    groups = ("observations", "actions", "rewards", "next_observations")
    names = ["terminals", *(name for group in groups for name in members(group, buffer.fields))]
    step, stop = block_rows(buffer.fields[name] for name in names), len(buffer)
    while stop:
        start = max(stop - step, 0)
        used = np.flatnonzero(~all_zero(buffer.read(start, stop, fields=names), *groups))
        if len(used):
            first = start + int(used[-1]) + 1
            return first if len(buffer) - first >= FEWEST_PADDING_ROWS else len(buffer)
        stop = start
    return 0
