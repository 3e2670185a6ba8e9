"""What is usual for one buffer, from its history and a sample of its rows. Each row is then checked against that."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

from replaycli.episodes.numbering import usual_rewards
from replaycli.expressions.names import targets_states
from replaycli.schema import END_FLAGS, STANDARD_NAMES, Array, members, root_of, telling_names
from replaycli.sources.detection.ordering import nearest_lag
from replaycli.store.buffer import Buffer, block_rows
from replaycli.store.metadata import options_of
from replaycli.validation.features import RowFeatures, ahead, all_zero
from replaycli.validation.resets import ResetPattern, StepScale, is_inverted

SAMPLE_SPANS = 16
SPAN_ROWS = 2048
FEWEST_PADDING_ROWS = 16


@dataclass(frozen=True)
class History:
    """What the steps that made a buffer say about how its rows may be checked."""

    noised: bool = False
    """Noise was added to the states, so nothing can be read from how they change."""
    filtered: bool = False
    """A filter may have chosen episodes by their length."""
    bandit: bool = False
    """Rows were converted as episodes of one step, at the user's word."""
    filled: frozenset[str] = frozenset()
    """The extra fields in which NaN stands for a value that a row lacked."""
    may_be_filled: bool = False
    """Some step put such NaNs in, or could have, with no record of where."""

    @classmethod
    def of(cls, buffer: Buffer) -> History:
        steps = list(_steps_in(buffer.metadata.history))
        absences: list[dict[str, Any]] = []
        filled: set[str] = set()
        for step in steps:
            absences += (own := [fact for fact in step.get("facts", ()) if fact.get("kind") == "absent"])
            filled |= {name for fact in own for name in fact.get("fields", ())}
            filled |= {
                new for old, new in step.get("renamed", ()) if old in filled and root_of(new) not in STANDARD_NAMES
            }
        return cls(
            noised=any(
                step["command"] == "noise" and targets_states(options_of(step), buffer.fields) for step in steps
            ),
            filtered=any(step["command"] == "filter" for step in steps),
            bandit=any(fact.get("kind") == "bandit" for step in steps for fact in step.get("facts", ())),
            filled=frozenset(filled),
            may_be_filled=any("fields" not in fact for fact in absences) or any(map(_fills_unrecorded, steps)),
        )


@dataclass(frozen=True)
class Baseline:
    """Small and picklable, so that every range of rows can be judged by the same one."""

    inverted: tuple[str, ...] = ()
    """The flags that are set where episodes go on, and clear where they end."""
    history: History = History()
    chained: bool = False
    """A row's next observation is as a rule the following row's observation."""
    copied_next: bool = False
    """The source lacked next observations, so those that are known may be copies of the following row."""
    recorded: bool = False
    """Chained, and breaking off at ends: the next observations are the environment's, and show every reset."""
    gapped: bool = False
    """The breaks come as those of dropped rows do, rather than as resets."""
    scale: StepScale | None = None
    shift: int = 0
    """How many rows after the resets the flags lie as a rule: -1, 0 or 1."""
    shift_proved: bool = False
    """The rule also holds for resets that are too small to see."""
    reset_rows: tuple[str, ...] = ()
    """The flags after which, as a rule, comes a row in which the environment only resets."""
    reset_reward: float = 0
    """The reward in such a row."""
    rare_reset_reward: bool = False
    """Few rows have that reward."""
    visible_ends: bool = False
    """Most flagged ends show as a large step."""
    longest: int = 0
    """The most steps in an episode, as they are stored."""
    limit: int | None = None
    """That length, if timeouts come there."""
    environments: int = 1
    """How many environments seem to take turns, row by row."""
    borrows_next: bool = False
    """The next observation at an end is as a rule the following episode's first."""
    few_states: bool = False
    """A few discrete states come again and again, so short episodes are alike by chance."""
    short_episodes: bool = False
    """The states are discrete, and episodes so short that terminals follow each other by chance."""
    fixed_start: bool = False
    """Most episodes start from one state, so a policy may well repeat itself."""
    rewards: tuple[float, float] = (-np.inf, np.inf)
    """The bounds of the rewards that are usual inside an episode."""
    padding_from: int | None = None
    """Where all zeros is a state like any other, the first row of the zeros that end the file."""
    unproved: frozenset[str] = frozenset()
    """The checks that the sample gives grounds for, but no proof."""
    skipped: frozenset[str] = frozenset()
    """The checks that find and mend nothing in this scan, because an earlier scan did not prove them."""
    drops_extras: bool = False
    """Whether NaN or infinity in an extra field drops the row."""
    names: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """The names to show for the fields' dimensions."""

    @property
    def ordered(self) -> bool:
        """Whether the states bear out that rows are in time order."""
        by_chains = self.chained and (self.recorded or not self.copied_next)
        return by_chains or (self.scale is not None and self.scale.smooth)


def estimate_baseline(buffer: Buffer) -> Baseline:
    """Reads at most 16 spans of rows, spread evenly, and any zeros at the end."""
    if not len(buffer):
        return Baseline()
    history = History.of(buffer)
    parts = [RowFeatures.of(buffer.read(*span), buffer.fields) for span in _sample_spans(buffer)]
    with np.errstate(all="ignore"):
        sample, noised = RowFeatures.concatenated(parts), history.noised
        discrete = all(map(_is_discrete, sample.states[~sample.blank].T))
        few_states = discrete and len(np.unique(sample.identities[~sample.blank], axis=0)) < 0.4 * (~sample.blank).sum()
        # Padding leads nowhere, but for its last row, whose next observation may be a copy of the following row.
        moves = discrete & sample.blank & ~sample.stays & ~(sample.chains & ahead(sample.blank, -1))
        zero_is_a_state = ((sample.at_zero & ~sample.blank) | moves).sum() >= (1 if few_states else 3)
        real = ~sample.blank | zero_is_a_state
        pairs = sample.adjacent & real & ahead(real)
        inversions = {
            name: is_inverted(sample, name, pairs, noised=noised, few_states=few_states) for name in END_FLAGS
        }
        flags = {name: getattr(sample, name) ^ likely for name, (likely, _) in inversions.items()}
        unproved = {"inverted_flag"} if (True, False) in inversions.values() else set()
        from_states: dict[str, Any] = {}
        if not noised:
            resets = ResetPattern(sample, pairs, flags, few_states=few_states)
            unproved |= resets.unproved
            # The pattern's attributes are named as the baseline's fields.
            from_states = {one.name: getattr(resets, one.name) for one in fields(Baseline) if hasattr(resets, one.name)}
            # Next observations that may be copies of the following row say nothing of the order.
            from_states["environments"] = 1 if resets.recorded else nearest_lag(parts[0].states)
        starts = np.unique(sample.identities[sample.steps == 0], axis=0, return_counts=True)[1]
        longest = int(sample.steps.max()) + 1
        at_limit = flags["timeouts"] & (sample.steps + 1 == longest)
        from_states["unproved"] = frozenset(unproved)
        exact = from_states.get("recorded", False) and not few_states
        return Baseline(
            inverted=tuple(name for name, (likely, _) in inversions.items() if likely),
            history=history,
            longest=longest,
            limit=longest if at_limit.sum() > exact else None,
            few_states=few_states,
            short_episodes=discrete and bool(flags["terminals"].mean() > 0.25),
            rare_reset_reward=bool((sample.rewards == from_states.get("reset_reward", 0)).mean() < 0.1),
            copied_next=not sample.known.all(),
            fixed_start=bool(starts.max(initial=0) > max(2, 0.5 * starts.sum())),
            rewards=usual_rewards(sample.rewards[real & ~flags["terminals"] & ~flags["timeouts"] & sample.known]),
            padding_from=_trailing_zeros(buffer) if zero_is_a_state else None,
            names={name: names for name, one in buffer.fields.items() if (names := telling_names(one))},
            **from_states,
        )


def _sample_spans(buffer: Buffer) -> list[tuple[int, int]]:
    rows = min(SPAN_ROWS, max(block_rows(buffer.fields.values()), 8))
    if len(buffer) <= rows * SAMPLE_SPANS:
        return [(start, start + rows) for start in range(0, len(buffer), rows)]
    return [(start, start + rows) for start in np.linspace(0, len(buffer) - rows, SAMPLE_SPANS).astype(int).tolist()]


def _is_discrete(values: Array) -> bool:
    """Whole numbers, or what `normalize` makes of them: levels that are whole steps apart."""
    gaps = np.diff(np.unique(values))
    steps = gaps / gaps.min(initial=np.inf)
    return bool((values == np.round(values)).all() or (np.abs(steps - np.round(steps)) < 0.01).all())


def _trailing_zeros(buffer: Buffer) -> int:
    """The first of the all-zero rows that end the buffer, or its length if they are too few to be padding."""
    groups = ("observations", "actions", "rewards", "next_observations")
    names = ["terminals", *(name for group in groups for name in members(group, buffer.fields))]
    step, stop = block_rows(buffer.fields[name] for name in names), len(buffer)
    while stop:
        start = max(stop - step, 0)
        used = np.flatnonzero(~all_zero(buffer.read(start, stop, fields=names), buffer.fields, *groups))
        if len(used):
            first = start + int(used[-1]) + 1
            return first if len(buffer) - first >= FEWEST_PADDING_ROWS else len(buffer)
        stop = start
    return 0


def _steps_in(history: Any) -> Iterator[dict[str, Any]]:
    """Every step, at whatever depth a merge has put it."""
    if isinstance(history, dict) and "command" in history:
        yield history
    for value in history.values() if isinstance(history, dict) else history:
        if isinstance(value, dict | list | tuple):
            yield from _steps_in(value)


def _fills_unrecorded(step: Mapping[str, Any]) -> bool:
    is_filling_merge = "fill_fields" in options_of(step)
    return step["command"] in ("create", "append") or is_filling_merge or ("notes" in step and "facts" not in step)
