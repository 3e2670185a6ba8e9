"""The tests that show what a slot is: whether states chain, where they break, and what sits at the breaks."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from replaycli.schema import Array, Field
from replaycli.sources.columns import Column, head
from replaycli.store.buffer import block_rows

Parts = dict[str, Column]

SAMPLE_ROWS = 20_000
SAMPLE_VALUES = 1 << 20
MOST_LANES = 512


def sample(parts: Parts) -> Array:
    """The first rows of a slot as one (N, values) array, few enough to test cheaply."""
    width = sum(Field.of(part).size for part in parts.values())
    rows = max(64, min(SAMPLE_ROWS, SAMPLE_VALUES // width))
    heads = [head(parts[key], rows) for key in sorted(parts)]
    return heads[0] if len(heads) == 1 else np.hstack(heads)


def same_rows(left: Array, right: Array) -> Array:
    """Which rows are equal. Floats are compared as float32, since a buffer may round one copy and not the other."""
    if not len(left):
        return np.zeros(0, bool)
    left, right = left.reshape(len(left), -1), right.reshape(len(right), -1)
    equal: Array = (left == right).all(axis=1)
    floats = [array.dtype for array in (left, right) if array.dtype.kind == "f"]
    if floats and not equal.all():
        coarse = min([np.dtype(np.float32), *floats], key=lambda dtype: dtype.itemsize)
        with np.errstate(over="ignore"):
            one, other = left[~equal].astype(coarse), right[~equal].astype(coarse)
        equal[~equal] = ((one == other) | (np.isnan(one) & np.isnan(other))).all(axis=1)
    return equal


@dataclass(frozen=True)
class Chain:
    """How often one slot holds what another holds `lag` rows later."""

    lag: int
    links: int
    tried: int
    chance: float
    """The share that would match if the rows were in any order."""

    @property
    def share(self) -> float:
        return self.links / max(self.tried, 1)

    @property
    def beats_chance(self) -> bool:
        expected = self.chance * self.tried
        unlikely = self.links > expected + 4 * np.sqrt(expected * (1 - self.chance))
        return bool((unlikely or self.share > 0.9) and self.share - self.chance > 0.1 * (1 - self.chance) > 0)


def chain(now: Array, after: Array, lag: int = 1, among: Array | None = None) -> Chain:
    """Test `after[i] == now[i + lag]` on two samples, in the rows `among` and where `now` changes."""
    telling = ~same_rows(now[:-lag], now[lag:])
    if among is not None:
        telling &= among[: len(telling)]
    later, claimed = now[lag:][telling], after[:-lag][telling]
    if not len(later):
        return Chain(lag, 0, 0, 0.0)
    others = _other_rows(len(now))[lag:][telling]
    # Pairing a row with its true successor by luck is no chance match.
    chance = same_rows(claimed, now[others])[others != np.flatnonzero(telling) + lag]
    return Chain(lag, int(same_rows(claimed, later).sum()), len(later), float(chance.mean()) if len(chance) else 0.0)


def interleaved_chain(now: Array, after: Array) -> Chain | None:
    """A chain at a longer lag, as when several environments take turns in one list."""
    lags = [
        int(found[0]) + 2
        for row in range(min(8, len(now) // 4))
        if len(ahead := now[row + 2 : row + 1 + MOST_LANES])
        and len(found := np.flatnonzero(same_rows(ahead, np.broadcast_to(after[row], ahead.shape))))
    ]
    if not lags:
        return None
    found_chain = chain(now, after, max(set(lags), key=lags.count))
    plenty = found_chain.tried >= 2 * found_chain.lag
    return found_chain if plenty and found_chain.beats_chance and found_chain.share > 0.7 else None


def nearness(one: Array, other: Array) -> float:
    """How far apart two samples are row by row, as a share of how far they are with the rows mixed up."""
    if not len(one):
        return 1.0
    one, other = _as_floats(one), _as_floats(other)
    with np.errstate(all="ignore"):
        mixed = np.abs(one - other[_other_rows(len(other))]).mean(axis=0)
        moving = mixed > 0
        return float((np.abs(one - other).mean(axis=0)[moving] / mixed[moving]).mean()) if moving.any() else 1.0


def alike(one: Array, other: Array) -> bool:
    """Whether two samples could be draws of the same thing, by each dimension's mean and spread."""
    one, other = _as_floats(one), _as_floats(other)
    with np.errstate(all="ignore"):
        scale = np.maximum(one.std(axis=0), other.std(axis=0))
        apart = np.abs(one.mean(axis=0) - other.mean(axis=0)) + np.abs(one.std(axis=0) - other.std(axis=0))
        return bool((apart <= scale * (0.15 + 4 / np.sqrt(len(one)))).mean() >= 0.9)


def jumps_come_before(states: Array, rows: Array) -> bool:
    """Whether the states jump on the way into these rows, and not on the way out of them."""
    rows = rows[(rows > 0) & (rows < len(states) - 1)]
    if len(rows) < 3:
        return False
    strides = np.abs(np.diff(_as_floats(states), axis=0))
    sizes = (strides / np.maximum(strides.mean(axis=0), 1e-30)).mean(axis=1)
    into, out_of, usual = sizes[rows - 1], sizes[rows], np.median(sizes)
    return bool((into > 2 * out_of).mean() > 0.75 and np.median(into) > 3 * usual > np.median(out_of))


def found_among(wanted: Array, rows: Array) -> Array:
    """Which rows of `wanted` occur anywhere in `rows`."""
    with np.errstate(over="ignore"):
        known = {row.tobytes() for row in rows.astype(np.float32)}
        return np.array([row.tobytes() in known for row in wanted.astype(np.float32)], bool)


def influence(cause: Array, now: Array, after: Array) -> float:
    """The largest share of any state dimension's change, beyond what the state explains, that `cause` explains."""
    rows = min(len(cause), len(now))
    state, change = _as_floats(now[:rows, :64]), _as_floats(after[:rows, :64]) - _as_floats(now[:rows, :64])
    cause = _as_floats(cause[:rows])
    levels = np.unique(cause)
    if cause.shape[1] == 1 and len(levels) <= 20:
        cause = (cause == levels).astype(np.float64)
    base = np.hstack([state, np.ones((rows, 1))])
    if rows < 4 * (base.shape[1] + cause.shape[1]):
        return 0.0

    def unexplained(inputs: Array) -> Array:
        return np.asarray(((change - inputs @ np.linalg.lstsq(inputs, change, rcond=None)[0]) ** 2).sum(axis=0))

    before, remaining = unexplained(base), unexplained(np.hstack([base, cause]))
    open_to_explain = before > 1e-9 * (change**2).sum(axis=0)
    return float((1 - remaining[open_to_explain] / before[open_to_explain]).max(initial=0.0))


def find_breaks(now: Parts, after: Parts) -> Array:
    """Every row whose next state is not the following row's state. The last row is not judged."""
    rows = next(iter(now.values())).shape[0]
    step = block_rows(Field.of(part) for part in now.values())
    found = [np.empty(0, np.int64)]
    for start in range(0, rows - 1, step):
        stop = min(start + step, rows - 1)
        found.append(np.flatnonzero(~_same_parts(after, start, now, start + 1, stop - start)) + start)
    return np.concatenate(found)


def leads_to(now: Parts, after: Parts, row: int, following: int) -> bool:
    """Whether the next state of `row` is the state of `following`."""
    return bool(_same_parts(after, row, now, following, 1)[0])


def _same_parts(left: Parts, left_start: int, right: Parts, right_start: int, rows: int) -> Array:
    equal = np.ones(rows, bool)
    for key, part in left.items():
        equal &= same_rows(part[left_start : left_start + rows], right[key][right_start : right_start + rows])
    return equal


def _other_rows(rows: int) -> Array:
    # A fixed shuffle, so that a file is always read the same way.
    return np.random.default_rng(0).permutation(rows)


def _as_floats(values: Array) -> Array:
    return np.asarray(np.clip(np.nan_to_num(values.astype(np.float64)), -1e30, 1e30))
