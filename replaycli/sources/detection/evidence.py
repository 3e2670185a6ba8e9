"""Statistical tests on samples of columns, each an array of (rows, values). Results in nats are not capped here."""

import math
from dataclasses import replace
from functools import lru_cache
from itertools import count

import numpy as np

from replaycli.episodes.succession import state_precision
from replaycli.schema import Array, Field
from replaycli.sources.columns import Column, Mapped, head
from replaycli.sources.detection import priors
from replaycli.sources.row_sets import union
from replaycli.sources.tables.table import Slot

MOST_LAG, DISTANCE_ROWS = 512, 2000
MOST_PART_VALUES = 1 << 15


def sample_size(width: int) -> int:
    """How many rows to sample of a slot with `width` values a row."""
    return max(64, min(priors.SAMPLE_ROWS, priors.SAMPLE_VALUES // max(width, 1)))


def sample(slot: Slot, rows: int | None = None) -> Array:
    """The first rows of a slot, `thinned`, as (rows, values)."""
    heads = [head(part, rows or sample_size(slot.width)) for part in thinned(slot).sorted_parts]
    return heads[0] if len(heads) == 1 else np.hstack(heads)


def thinned(slot: Slot) -> Slot:
    """A slot with only some of each camera frame's values, evenly spread, or a sample could take gigabytes."""

    def thin(part: Column) -> Column:
        if (size := Field.of(part).size) <= MOST_PART_VALUES or slot.is_padded:
            return part
        # A step that divides no axis reaches every channel and column.
        step = next(step for step in count(size // MOST_PART_VALUES + 1) if math.gcd(step, size) == 1)
        return Mapped(part, lambda rows: rows.reshape(len(rows), size)[:, ::step])

    return replace(slot, parts={key: thin(part) for key, part in slot.parts.items()})


def fingerprints(one: Array, other: Array) -> tuple[Array, Array]:
    """A (rows,) hash of each of two samples, equal where `same_states` would say that the rows are."""
    dtype = np.dtype(np.int64) if (coarse := state_precision(one, other)) is None else coarse
    factors = _factors(one.shape[1])
    with np.errstate(all="ignore"):
        first, second = ((array.astype(dtype) + dtype.type(0)).view(f"u{dtype.itemsize}") for array in (one, other))
    return first.astype(np.uint64) @ factors, second.astype(np.uint64) @ factors


def occurrences(wanted: Array, among: Array) -> Array:
    """How often each of the `wanted` fingerprints occurs in `among`."""
    # A search for sorted values is several times as fast.
    ranked, (distinct, places) = np.sort(among), np.unique(wanted, return_inverse=True)
    return np.asarray((np.searchsorted(ranked, distinct, "right") - np.searchsorted(ranked, distinct))[places])


def states_recur(states: Array) -> bool:
    """Whether there are so few distinct states that one may follow another by chance."""
    keys, _ = fingerprints(states, states)
    return len(keys) < 3 or (occurrences(keys, keys).mean() - 1) / len(keys) > math.exp(-priors.CHAIN / 2)


def chain_gain(now: Array, after: Array, tried: Array, lag: int = 1) -> float:
    """The log-likelihood ratio over chance of `after[i] == now[i + lag]`, for fingerprints, in the `tried` rows.

    A match counts for less the commoner its value is, so a favourite action gains nothing.
    """
    rows = np.flatnonzero(tried[:-lag])
    linked = rows[after[rows] == now[rows + lag]]
    chance = occurrences(after[linked], now) / len(now)
    # Each q is a share of rows that truly link.
    missed, shares = len(rows) - len(linked), (0.02, 0.1, 0.5, 0.95)
    gains = [np.log(q / chance + 1 - q).sum() + missed * math.log(1 - q) for q in shares]
    return max(0.0, *map(float, gains))


def may_chain(now: Array, after: Array) -> bool:
    """False if two samples share no row, which is quicker to see than that they don't chain."""
    first, second = fingerprints(now, after)
    first.sort()
    return bool((first.take(first.searchsorted(second), mode="clip") == second).any())


def likeliest_lag(now: Array, after: Array) -> int:
    """The lag at which `after[i] == now[i + lag]` holds most often: above 1 for interleaved environments."""
    rows = np.flatnonzero(after != now)[:256]
    lags = np.arange(1, min(MOST_LAG, len(now) // 3) + 1)
    hits = (after[rows, None] == np.append(now, np.zeros(len(lags), now.dtype))[rows[:, None] + lags]).sum(axis=0)
    return int(hits.argmax()) + 1 if len(lags) and hits.max() > max(2 * hits[0], 2 * np.median(hits), 3) else 1


def distances(one: Array, other: Array, among: Array) -> Array:
    """(rows,) distances, by the spread of `among`. A change in many dimensions outweighs a rare one in a few."""
    one, other, among = map(as_floats, (one, other, among))
    scale = np.abs(among - among[_shuffle(len(among))]).mean(axis=0)
    apart = np.log1p(np.abs(one - other)[:, scale > 0] / scale[scale > 0])
    return np.asarray(apart.sum(axis=1) / max((scale > 0).sum(), 1))


def roughness(states: Array, rows: Array, following: Array) -> float:
    """How far apart some pairs of rows are, over the spread of all of them: about 1 if they are unrelated."""
    states = as_floats(states)
    if not len(rows) or not (varies := (spread := states[union(rows, following)].std(axis=0)) > 0).any():
        return 1.0
    return float((np.abs(states[rows] - states[following]).mean(axis=0)[varies] / spread[varies]).mean())


def distance_ratio(one: Array, other: Array) -> tuple[float, float]:
    """The mean distance between paired rows over that between shuffled rows, and its standard error."""
    one, other = (as_floats(values[:: len(values) // DISTANCE_ROWS | 1]) for values in (one, other))
    mixed = np.abs(one - other[_shuffle(len(other))])
    if len(one) < 3 or not (varies := (scale := mixed.mean(axis=0)) > 0).any():
        return 1.0, 1.0
    ratio = float((np.abs(one - other).mean(axis=0)[varies] / scale[varies]).mean())
    return ratio, float((mixed[:, varies] / scale[varies]).mean(axis=1).std()) / math.sqrt(len(one))


def similarity(one: Array, other: Array) -> float:
    """`distance_ratio` as evidence in nats, or 0 if it could be chance."""
    ratio, error = distance_ratio(one, other)
    is_significant = ratio < min(1 - priors.SIGNIFICANT * error, priors.MOST)
    return -priors.SIMILARITY_SLOPE * math.log(max(ratio, 1e-9)) if is_significant else 0.0


def is_usual_step(states: Slot, row: int, following: int) -> bool | None:
    """Whether one state is only a usual step away from another. None if the states don't change smoothly."""
    values, states = sample(states), thinned(states)
    if not similarity(values[:-1], values[1:]):
        return None
    usual = np.quantile(distances(values[:-1], values[1:], values), 1 - priors.RARE)
    return bool(distances(states.values_at([row]), states.values_at([following]), values)[0] <= 2 * usual)


def same_scale(one: Array, other: Array) -> bool:
    """Whether two columns of numbers could be two dimensions of one action."""
    one, other = as_floats(one), as_floats(other)
    narrow, wide = sorted([float(one.std()), float(other.std())])
    same_kind = bool((one == np.round(one)).all() == (other == np.round(other)).all())
    return same_kind and wide <= priors.ONE_SCALE * narrow and abs(float(one.mean() - other.mean())) <= wide


def same_distribution(one: Array, other: Array) -> bool:
    """Whether two samples could be draws of the same thing, by each dimension's mean and spread."""
    if len(one) < priors.FEW_ROWS:
        return True
    one, other = as_floats(one), as_floats(other)
    scale = np.maximum(one.std(axis=0), other.std(axis=0))
    apart = np.abs(one.mean(axis=0) - other.mean(axis=0)) + np.abs(one.std(axis=0) - other.std(axis=0))
    return bool((apart <= scale).mean() > 0.5)


def association(marked: Array, breaks: Array) -> float:
    """How much likelier a break is in the marked rows, from -1 to 1, and nearer 0 where few rows show it."""
    if marked.all() or not marked.any():
        return 0.0

    def log_likelihood(rows: Array) -> float:
        return sum(size * math.log(size / len(rows)) for size in (rows.sum(), (~rows).sum()) if size)

    gain = log_likelihood(breaks[marked]) + log_likelihood(breaks[~marked]) - log_likelihood(breaks) - 1
    excess = breaks[marked].mean() - breaks[~marked].mean()
    return float(np.clip(gain / priors.ON_BREAKS, 0, 1) * np.clip(2 * excess, -1, 1))


def influence(cause: Array, now: Array, after: Array) -> float:
    """The largest partial R² of `cause` for the change in any dimension of the state, given the state, less chance."""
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
    """Finite float64 values: NaN becomes 0, and the largest are clipped so that their squares can be summed."""
    with np.errstate(all="ignore"):
        floats = values.astype(np.float64, copy=False)
        return floats if np.abs(floats).max(initial=0) < 1e30 else np.clip(np.nan_to_num(floats), -1e30, 1e30)


@lru_cache(1)
def _factors(width: int) -> Array:
    return np.random.default_rng(0).integers(2**63, size=width, dtype=np.uint64) | np.uint64(1)


def _shuffle(rows: int) -> Array:
    # A fixed shuffle, so that a file is always read the same way.
    return np.random.default_rng(0).permutation(rows)
