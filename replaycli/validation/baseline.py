"""What is normal for one buffer, from a sample of its rows: the yardstick against which each row is then judged."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from replaycli.episodes.numbering import usual_rewards
from replaycli.errors import ExpressionError
from replaycli.expressions import resolve_name
from replaycli.schema import Array, Field, members, root_of
from replaycli.sources.detection.ordering import nearest_lag
from replaycli.store.buffer import Buffer, block_rows
from replaycli.validation.neighbours import Neighbours, ahead, all_zero
from replaycli.validation.resets import FLAGS, Resets, Strides, is_inverted

# JOINED: What a buffer's history says about how its rows may be judged.


@dataclass(frozen=True)
class Provenance:
    noised: bool = False
    """Noise was added to the states, so nothing can be read from how they change."""
    filtered: bool = False
    """A filter may have chosen episodes by their length."""
    filled: frozenset[str] = frozenset()
    """The extra fields in which NaN stands for a value that a row lacked."""
    may_be_filled: bool = False
    """Some step put such NaNs in, or could have, with no record of where."""

    @classmethod
    def of(cls, buffer: Buffer) -> Provenance:
        steps = list(_steps_in(buffer.metadata.history))
        absences = [fact for step in steps for fact in step.get("facts", ()) if fact.get("kind") == "absent"]
        return cls(
            noised=any(step["command"] == "noise" and _is_of_states(step, buffer.fields) for step in steps),
            filtered=any(step["command"] == "filter" for step in steps),
            filled=frozenset(name for fact in absences for name in fact.get("fields", ())),
            may_be_filled=any("fields" not in fact for fact in absences) or any(map(_fills_unrecorded, steps)),
        )


def _steps_in(history: Any) -> Iterator[dict[str, Any]]:
    """Every step, at whatever depth a merge has put it."""
    if isinstance(history, dict) and "command" in history:
        yield history
    for value in history.values() if isinstance(history, dict) else history:
        if isinstance(value, dict | list | tuple):
            yield from _steps_in(value)


def _fills_unrecorded(step: Mapping[str, Any]) -> bool:
    options = step.get("options")
    is_filling_merge = isinstance(options, dict) and "fill_fields" in options
    return step["command"] in ("create", "append") or is_filling_merge or ("notes" in step and "facts" not in step)


def _is_of_states(step: Mapping[str, Any], fields: Mapping[str, Field]) -> bool:
    options = step.get("options")
    typed = options.get("field") if isinstance(options, dict) else None
    for name in typed if isinstance(typed, list) else [typed or "observations"]:
        try:
            if root_of(resolve_name(str(name), fields)) in ("observations", "next_observations"):
                return True
        except ExpressionError:
            # The field has been dropped since.
            continue
    return False


STRETCHES = 16
STRETCH_ROWS = 2048
FEWEST_PADDING_ROWS = 16


@dataclass(frozen=True)
class Basis:
    """Small and picklable, so that every range of rows can be judged by the same one."""

    inverted: tuple[str, ...] = ()
    """The flags that are set where episodes go on, and clear where they end."""
    provenance: Provenance = Provenance()
    chained: bool = False
    """A row's next observation is as a rule the following row's observation."""
    copies: bool = False
    """The source lacked next observations, so those that are known may be copies of the following row."""
    recorded: bool = False
    """Chained, and breaking off at ends: the next observations are the environment's, and show every reset."""
    gapped: bool = False
    """The breaks come as those of dropped rows do, rather than as resets."""
    strides: Strides | None = None
    shift: int = 0
    """How many rows after the resets the flags lie as a rule: -1, 0 or 1."""
    shift_proved: bool = False
    """The rule also holds for resets that are too small to see."""
    reset_rows: tuple[str, ...] = ()
    """The flags after which, as a rule, comes a row in which the environment only resets."""
    reset_reward: float = 0
    rarely_idle: bool = False
    """Few rows have that reward."""
    plain: bool = False
    """Most flagged ends show as a large step."""
    longest: int = 0
    """The most steps in an episode, as they are stored."""
    limit: int | None = None
    """That length, if timeouts come there."""
    turns: int = 1
    """How many environments seem to take turns, row by row."""
    borrowing: bool = False
    """The next observation at an end is as a rule the following episode's first."""
    recurring: bool = False
    """A few discrete states come again and again, so short episodes are alike by chance."""
    brief: bool = False
    """The states are discrete, and episodes so short that terminals follow each other by chance."""
    fixed_start: bool = False
    """Most episodes start from one state, so a policy may well repeat itself."""
    rewards: tuple[float, float] = (-np.inf, np.inf)
    """The bounds of the rewards that are usual inside an episode."""
    padding_from: int | None = None
    """Where all zeros is a state like any other, the first row of the zeros that end the file."""
    doubted: frozenset[str] = frozenset()
    """The checks that the sample gives grounds for, but no proof."""
    left: frozenset[str] = frozenset()
    """The checks whose findings are not mended."""
    drops_extras: bool = False
    """Whether NaN or infinity in an extra field drops the row."""

    @property
    def noised(self) -> bool:
        return self.provenance.noised

    @property
    def ordered(self) -> bool:
        """Whether the states bear out that rows are in time order."""
        return (self.chained and (self.recorded or not self.copies)) or (
            self.strides is not None and self.strides.smooth
        )


def find_basis(buffer: Buffer) -> Basis:
    """Reads at most 16 stretches of rows, spread evenly, and any zeros at the end."""
    if not len(buffer):
        return Basis()
    provenance, stretches = Provenance.of(buffer), [Neighbours.of(buffer.read(*span)) for span in _stretches(buffer)]
    with np.errstate(all="ignore"):
        near, noised = Neighbours.joined(stretches), provenance.noised
        discrete = all(map(_is_discrete, near.states[~near.blank].T))
        recurring = discrete and len(np.unique(near.states[~near.blank], axis=0)) < 0.4 * (~near.blank).sum()
        # Padding leads nowhere, but for its last row, whose next observation may be a copy of the following row.
        moves = discrete & near.blank & ~near.stays & ~(near.chains & ahead(near.blank, -1))
        zero_is_a_state = ((near.at_zero & ~near.blank) | moves).sum() >= (1 if recurring else 3)
        real = ~near.blank | zero_is_a_state
        pairs = near.adjacent & real & ahead(real)
        upside_down = {name: is_inverted(near, name, pairs, noised=noised, recurring=recurring) for name in FLAGS}
        flags = {name: getattr(near, name) ^ likely for name, (likely, _) in upside_down.items()}
        doubted = {"inverted_flag"} if (True, False) in upside_down.values() else set()
        states: dict[str, Any] = {}
        if not noised:
            resets = Resets(near, pairs, flags, recurring=recurring)
            doubted |= resets.doubted
            # What the two have under one name is the same thing.
            states = {one.name: getattr(resets, one.name) for one in fields(Basis) if hasattr(resets, one.name)}
            # Next observations that may be copies of the following row say nothing of the order.
            states["turns"] = 1 if resets.recorded else nearest_lag(stretches[0].states)
        starts = np.unique(near.states[near.steps == 0], axis=0, return_counts=True)[1]
        longest = int(near.steps.max()) + 1
        at_limit = flags["timeouts"] & (near.steps + 1 == longest)
        states["doubted"] = frozenset(doubted)
        exact = states.get("recorded", False) and not recurring
        return Basis(
            inverted=tuple(name for name, (likely, _) in upside_down.items() if likely),
            provenance=provenance,
            longest=longest,
            limit=longest if at_limit.sum() > exact else None,
            recurring=recurring,
            brief=discrete and bool(flags["terminals"].mean() > 0.25),
            rarely_idle=bool((near.rewards == states.get("reset_reward", 0)).mean() < 0.1),
            copies=not near.known.all(),
            fixed_start=bool(starts.max(initial=0) > max(2, 0.5 * starts.sum())),
            rewards=usual_rewards(near.rewards[real & ~flags["terminals"] & ~flags["timeouts"] & near.known]),
            padding_from=_trailing_zeros(buffer) if zero_is_a_state else None,
            **states,
        )


def _stretches(buffer: Buffer) -> list[tuple[int, int]]:
    rows = min(STRETCH_ROWS, max(block_rows(buffer.fields.values()), 8))
    if len(buffer) <= rows * STRETCHES:
        return [(start, start + rows) for start in range(0, len(buffer), rows)]
    return [(start, start + rows) for start in np.linspace(0, len(buffer) - rows, STRETCHES).astype(int).tolist()]


def _is_discrete(values: Array) -> bool:
    """Whole numbers, or what `normalize` makes of them: levels that are whole steps apart."""
    gaps = np.diff(np.unique(values))
    steps = gaps / gaps.min(initial=np.inf)
    return bool((values == np.round(values)).all() or (np.abs(steps - np.round(steps)) < 0.01).all())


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
