"""Statistical tests on samples of columns, each an array of (rows, values). Those in nats are not capped here."""

from __future__ import annotations

import math
from functools import cached_property
from itertools import pairwise

import numpy as np

from replaycli.episodes.succession import state_precision
from replaycli.schema import Array
from replaycli.sources.boundaries import mask_of
from replaycli.sources.columns import Chosen, head, slices
from replaycli.sources.detection import priors
from replaycli.sources.steps import Steps, is_set, odd_rows
from replaycli.sources.tables.table import Slot

MOST_TURNS, CLOSENESS_ROWS = 512, 2000


def sample_size(width: int) -> int:
    return max(64, min(priors.SAMPLE_ROWS, priors.SAMPLE_VALUES // max(width, 1)))


def sample(slot: Slot, rows: int | None = None) -> Array:
    """The first rows of a slot."""
    heads = [head(slot.parts[key], rows or sample_size(slot.width)) for key in sorted(slot.parts)]
    return heads[0] if len(heads) == 1 else np.hstack(heads)


def rows_of(slot: Slot, rows: Array | list[int]) -> Array:
    """Some rows of a slot, by ascending numbers."""
    return sample(slot.through(lambda column: Chosen(column, np.asarray(rows))), len(rows))


def fingerprints(one: Array, other: Array) -> tuple[Array, Array]:
    """One number a row, equal where `same_states` would say that the rows are."""
    dtype = np.dtype(np.int64) if (coarse := state_precision(one, other)) is None else coarse
    factors = np.random.default_rng(0).integers(2**63, size=one.shape[1], dtype=np.uint64) | np.uint64(1)
    with np.errstate(all="ignore"):
        first, second = ((array.astype(dtype) + dtype.type(0)).view(f"u{dtype.itemsize}") for array in (one, other))
    return first.astype(np.uint64) @ factors, second.astype(np.uint64) @ factors


def occurrences(wanted: Array, among: Array) -> Array:
    """How often each fingerprint occurs among others."""
    # A search for sorted values is several times as fast.
    ranked, (distinct, places) = np.sort(among), np.unique(wanted, return_inverse=True)
    return np.asarray((np.searchsorted(ranked, distinct, "right") - np.searchsorted(ranked, distinct))[places])


def recur(states: Array) -> bool:
    """Whether there are so few states that one may follow another by chance."""
    keys, _ = fingerprints(states, states)
    return len(keys) < 3 or (occurrences(keys, keys).mean() - 1) / len(keys) > math.exp(-priors.CHAIN / 2)


def chain_gain(now: Array, after: Array, tried: Array, lag: int = 1) -> float:
    """What `after[i] == now[i + lag]` tells in the `tried` rows, in nats. A favourite value gains nothing."""
    rows = np.flatnonzero(tried[:-lag])
    linked = rows[after[rows] == now[rows + lag]]
    chance = occurrences(after[linked], now) / len(now)
    # Each q is a share of rows that truly link.
    missed, shares = len(rows) - len(linked), (0.02, 0.1, 0.5, 0.95)
    gains = [np.log(q / chance + 1 - q).sum() + missed * math.log(1 - q) for q in shares]
    return max(0.0, *map(float, gains))


def chains(steps: Steps) -> bool:
    """Whether the rows that no flag ends lead to their successors more often than by chance."""
    if steps.after is None:
        return True
    now, after = fingerprints(sample(steps.now), sample(steps.after))
    tried = ~mask_of(steps.known_ends, 0, len(now))
    linked, gain = (after[:-1] == now[1:])[tried[:-1]], chain_gain(now, after, tried)
    # A few rows can't gain much, so there half of them must link, and each link count for something.
    return bool(linked.all() or gain > priors.CHAIN / 2 or 2 * gain > linked.sum() >= len(linked) / 2)


def likeliest_lag(now: Array, after: Array) -> int:
    """How many rows further on the next state comes again: more than 1 where environments take turns."""
    rows = np.flatnonzero(after != now)[:256]
    lags = np.arange(1, min(MOST_TURNS, len(now) // 3) + 1)
    hits = (after[rows, None] == np.append(now, np.zeros(len(lags), now.dtype))[rows[:, None] + lags]).sum(axis=0)
    return int(hits.argmax()) + 1 if len(lags) and hits.max() > max(2 * hits[0], 2 * np.median(hits), 3) else 1


def distances(one: Array, other: Array, among: Array) -> Array:
    """How far apart rows are, where any two of `among` are about 1 apart in each dimension that varies."""
    one, other, among = map(as_floats, (one, other, among))
    scale = np.abs(among - among[_shuffle(len(among))]).mean(axis=0)
    return np.asarray((np.abs(one - other)[:, scale > 0] / scale[scale > 0]).sum(axis=1) / max((scale > 0).sum(), 1))


def closeness(one: Array, other: Array) -> tuple[float, float]:
    """How far apart two samples are row by row, as a share of how far with the rows mixed up; and its error."""
    one, other = (as_floats(values[:: len(values) // CLOSENESS_ROWS | 1]) for values in (one, other))
    mixed = np.abs(one - other[_shuffle(len(other))])
    if len(one) < 3 or not (varies := (scale := mixed.mean(axis=0)) > 0).any():
        return 1.0, 1.0
    ratio = float((np.abs(one - other).mean(axis=0)[varies] / scale[varies]).mean())
    return ratio, float((mixed[:, varies] / scale[varies]).mean(axis=1).std()) / math.sqrt(len(one))


def likeness(one: Array, other: Array) -> float:
    """`closeness` in nats, or 0 if it could be chance."""
    ratio, error = closeness(one, other)
    return (
        -priors.LIKENESS_SLOPE * math.log(max(ratio, 1e-9))
        if ratio < min(1 - priors.SIGNIFICANT * error, priors.MOST)
        else 0.0
    )


def on_one_scale(one: Array, other: Array) -> bool:
    """Whether two columns of numbers could be two dimensions of one action."""
    one, other = as_floats(one), as_floats(other)
    spreads = sorted([float(one.std()), float(other.std())])
    same_kind = bool((one == np.round(one)).all() == (other == np.round(other)).all())
    return (
        same_kind
        and spreads[1] <= priors.ONE_SCALE * spreads[0]
        and abs(float(one.mean() - other.mean())) <= spreads[1]
    )


def alike(one: Array, other: Array) -> bool:
    """Whether two samples could be draws of the same thing, by each dimension's mean and spread."""
    one, other = as_floats(one), as_floats(other)
    scale = np.maximum(one.std(axis=0), other.std(axis=0))
    apart = np.abs(one.mean(axis=0) - other.mean(axis=0)) + np.abs(one.std(axis=0) - other.std(axis=0))
    return len(one) < priors.FEW_ROWS or bool((apart <= scale).mean() > 0.5)


def association(marked: Array, breaks: Array) -> float:
    """How much likelier a break is in the marked rows, from -1 to 1; less where few rows show it."""
    if marked.all() or not marked.any():
        return 0.0

    def fit(rows: Array) -> float:
        return sum(count * math.log(count / len(rows)) for count in (rows.sum(), (~rows).sum()) if count)

    gain = fit(breaks[marked]) + fit(breaks[~marked]) - fit(breaks) - 1
    excess = breaks[marked].mean() - breaks[~marked].mean()
    return float(np.clip(gain / priors.ON_BREAKS, 0, 1) * np.clip(2 * excess, -1, 1))


def influence(cause: Array, now: Array, after: Array) -> float:
    """The largest share of any state dimension's change, beyond what the state explains, that `cause` explains."""
    moving = np.argsort(-(now != after).sum(axis=0), kind="stable")[:64]
    state, cause = as_floats(now[:, moving]), as_floats(cause[:, :64])
    change, levels = as_floats(after[:, moving]) - state, np.unique(cause)
    if cause.shape[1] == 1 and len(levels) <= 20:
        cause = (cause == levels).astype(np.float64)
    base = np.hstack([state, np.ones((len(state), 1))])
    if len(state) < 4 * (base.shape[1] + cause.shape[1]):
        return 0.0

    def unexplained(inputs: Array) -> Array:
        return np.asarray(((change - inputs @ np.linalg.lstsq(inputs, change, rcond=None)[0]) ** 2).sum(axis=0))

    before, remaining = unexplained(base), unexplained(np.hstack([base, cause]))
    open_to_explain = before > 1e-9 * (change**2).sum(axis=0)
    by_chance = 2 * cause.shape[1] / (len(state) - base.shape[1])
    return max(float((1 - remaining[open_to_explain] / before[open_to_explain]).max(initial=0.0)) - by_chance, 0.0)


def as_floats(values: Array) -> Array:
    with np.errstate(all="ignore"):
        floats = values.astype(np.float64, copy=False)
        return floats if np.abs(floats).max(initial=0) < 1e30 else np.clip(np.nan_to_num(floats), -1e30, 1e30)


def _shuffle(rows: int) -> Array:
    # A fixed shuffle, so that a file is always read the same way.
    return np.random.default_rng(0).permutation(rows)


# JOINED: What the values of one slot look like, in the words that `habits.TRAITS` puts a price on.


def traits_if(**conditions: object) -> frozenset[str]:
    return frozenset(trait for trait, holds in conditions.items() if holds)


class Profile:
    """A slot and its first `rows` rows. A `packed` one was cut from an array, so its type says nothing."""

    def __init__(self, slot: Slot, rows: int | None = None, *, packed: bool = False) -> None:
        self.slot, self.label, self.packed, self._rows = slot, slot.label, packed, rows
        self.is_number = slot.is_scalar and not (slot.per_episode or slot.after)

    @cached_property
    def values(self) -> Array:
        return sample(self.slot, self._rows)

    @cached_property
    def present(self) -> Array:
        return np.ones(len(self.values), bool) if self.slot.missing is None else ~self.slot.missing[: len(self.values)]

    @cached_property
    def share_set(self) -> float | None:
        """If it could be a flag, the share of all rows that hold 1, or a discount, rather than 0."""
        if not self.slot.is_scalar:
            return None
        values, rows = self.values[:, 0], self.slot.column.shape[0]
        most_odd = max(priors.FAULTY * rows, rows >= 2 * priors.FEW_ROWS)
        if len(np.unique(values[is_set(values)])) > 1 or ((values != 0) & ~is_set(values)).sum() > most_odd:
            return None
        if (odd := len(odd_rows(self.slot))) > most_odd:
            return None
        return sum(int(is_set(block).sum()) for _, block in slices(self.slot.column)) / (rows - odd)

    def marks(self, *, inverted: bool = False) -> Array:
        """The sampled rows that it marks as a flag."""
        return np.asarray((self.values[:, 0] == 0 if inverted else is_set(self.values[:, 0])) & self.present)

    @cached_property
    def constant(self) -> float | None:
        """Its one value, if it is one number that never changes."""
        same = self.slot.is_scalar and (self.values == self.values[0]).all() and self.share_set in (None, 0, 1)
        return float(self.values[0, 0]) if same else None

    @cached_property
    def content(self) -> object:
        """Equal for two slots that hold the same numbers."""
        return (as_floats(self.values).tobytes(), self.share_set) if self.slot.is_scalar else self.label

    @cached_property
    def traits(self) -> frozenset[str]:
        slot, kind = self.slot, self.slot.column.dtype.kind
        general = traits_if(spare=slot.after, group=list(slot.parts) != [""], steady=slot.per_episode)
        if not slot.is_scalar:
            even = [on_one_scale(*pair) for pair in pairwise(self.values.T)] if self.packed else [True]
            return general | traits_if(
                matrix=len(slot.shapes.get("", ())) == 2,
                whole_vector=kind in "iu" and not self.packed,
                uneven=not all(even[:-1]),
                uneven_end=not even[-1],
            )
        values, share = as_floats(self.values[:, 0]), self.share_set
        whole, many = bool((values == np.round(values)).all()), len(values) >= priors.FEW_ROWS
        binary, bare = share is not None and 0 < share < 1, not (self.packed or slot.boxed)
        rises = (steps := np.diff(values))[steps > 0]
        counts_steps = len(rises) > (1 - priors.RARE) * len(steps) and np.allclose(rises, rises[:1])
        counts_episodes = kind in "iu" and len(rises) > 1 and steps.min() >= 0
        has_favourite = np.unique(values, return_counts=True)[1].max() >= priors.MOST * len(values)
        return general | traits_if(
            bool=kind == "b",
            number=kind != "b" and not self.packed,
            floated=kind == "f" and whole and bare,
            real=not whole and bare,
            signed=whole and values.min() < 0 and not slot.boxed,
            discrete=(discrete := many and whole and values.min() >= 0 and not has_favourite),
            choices=discrete and kind in "iu",
            counter=many and not binary and (counts_steps or counts_episodes),
            constant=many and self.constant is not None,
            ones=many and self.constant == 1,
            setting=many and self.constant not in (None, -1, 0, 1),
            blank=self.packed and self.constant == 0,
            binary=binary,
            rare=many and binary and (share or 0) < priors.RARE,
            mostly=many and binary and (share or 0) > 1 - priors.RARE,
            faulty=share is not None and len(odd_rows(slot)),
        )
