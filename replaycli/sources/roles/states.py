"""Finds the observations and next observations among slots that have no names."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import combinations

import numpy as np

from replaycli.sources.evidence import alike, chain, interleaved_chain, nearness, same_rows, sample
from replaycli.sources.roles.role import UndecidedError
from replaycli.sources.tables.table import Slot, called

NEAR = 0.7


@dataclass(frozen=True)
class Pair:
    """Two slots of which the second holds the first's value one step later."""

    now: Slot
    after: Slot
    reason: str
    chained: bool


def twins(slots: list[Slot]) -> list[tuple[Slot, Slot]]:
    """Slots of one shape, in their order."""
    return [(one, other) for one, other in combinations(slots, 2) if one.parts and one.shapes == other.shapes]


def chained_pairs(slots: list[Slot]) -> list[Pair]:
    """Pairs where the following row shows the link, best first. No slot is in two."""
    found = []
    for one, other in twins(slots):
        samples = {slot.label: sample(slot.parts) for slot in (one, other)}
        for now, after in ((one, other), (other, one)):
            first, second = samples[now.label], samples[after.label]
            link = chain(first, second)
            if not link.beats_chance:
                link = interleaved_chain(first, second) or link
            # With two values, a column matches another by luck, and its own opposite wherever it changes.
            few_values = now.is_scalar and len(np.unique(first)) <= 2
            throughout = link.share > 0.8 and same_rows(second[: -link.lag], first[link.lag :]).mean() > 0.8
            if link.beats_chance and (not few_values or (throughout and link.links >= 20)):
                which = "the following row" if link.lag == 1 else f"the row {link.lag} further on"
                reason = f"equals {called(now.label)} of {which} in {link.share:.0%} of rows"
                found.append((link, Pair(now, after, reason, True)))
    # What chains at a longer lag than the states do is an n-step return.
    lag = min((link.lag for link, _ in found), default=1)
    pairs = _disjoint([pair for link, pair in sorted(found, key=lambda item: -item[0].share) if link.lag == lag])
    order = [slot.label for slot in slots]
    return sorted(pairs, key=lambda pair: (pair.now.is_scalar, order.index(pair.now.label)))


def unchained_pairs(slots: list[Slot]) -> list[Pair]:
    """Pairs in shuffled or noised rows, where only likeness is left to go by, and the first slot must be the state."""
    candidates = []
    for one, other in twins(slots):
        first, second = sample(one.parts), sample(other.parts)
        if not one.is_scalar or min(len(np.unique(first)), len(np.unique(second))) > 2:
            known = slice(None) if other.missing is None else ~other.missing[: len(second)]
            first, second = first[known], second[known]
            if len(first):
                candidates.append((one, other, nearness(first, second) < NEAR, alike(first, second)))
    near = [
        Pair(one, other, f"lies near {called(one.label)} in each row", False)
        for one, other, close, _ in candidates
        if close
    ]
    # Two numbers that move together are as likely an action and its reward.
    near = [pair for pair in near if not pair.now.is_scalar or (pair.now is slots[0] and _same_kind(pair))]
    similar = [
        Pair(one, other, f"has the shape and spread of {called(one.label)}", False)
        for one, other, _, same in candidates
        if same and not one.is_scalar
    ]
    vectors = [
        Pair(one, other, f"is the only other slot with the shape of {called(one.label)}", False)
        for one, other, _, _ in candidates
        if not one.is_scalar and int(other.label.partition(":")[0] if other.label[0].isdigit() else 0) > 1
    ]
    pairs = near or similar or vectors
    if len(_disjoint(pairs)) < len(pairs):
        rivals = sorted({slot.label for pair in pairs for slot in (pair.now, pair.after)})
        raise UndecidedError(f"no row continues another, and slots {', '.join(rivals)} could each be a state")
    if pairs and pairs[0].now is not slots[0]:
        raise UndecidedError(
            f"no row continues another, so nothing shows whether {called(pairs[0].now.label)} or "
            f"{called(pairs[0].after.label)} comes first"
        )
    return pairs


def _same_kind(pair: Pair) -> bool:
    return pair.now.column.dtype.kind == pair.after.column.dtype.kind


def _disjoint(pairs: list[Pair]) -> list[Pair]:
    kept, taken = [], set[str]()
    for pair in pairs:
        if not {pair.now.label, pair.after.label} & taken:
            kept.append(pair)
            taken |= {pair.now.label, pair.after.label}
    return kept
