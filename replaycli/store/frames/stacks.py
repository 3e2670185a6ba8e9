"""Chooses the fields that get a pool, and finds their stacks. But for JPEG, a poor choice only takes room."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from replaycli.images import is_picture
from replaycli.schema import Array, Block, Field, next_partners
from replaycli.store.frames.pools import FIRST, LAST, Pool

LEAST_ROW_BYTES, LEAST_FRAME_BYTES = 128, 32
MOST_FRAMES, CHANNELS = 16, 3
SAMPLED_ROWS = 32


def find_pools(fields: Mapping[str, Field], rows: Block | None = None, *, encoded: bool = False) -> tuple[Pool, ...]:
    """A pool for each wide field, by some consecutive `rows` and else by its shape. Pictures may be `encoded`."""
    partners = {now: after for now, after in next_partners(fields).items() if fields[now] == fields[after]}
    # Of `x`, `next_x` and `next_next_x`, the last stands alone.
    partners = {now: after for now, after in partners.items() if now not in partners.values()}
    return tuple(
        _with_stack(Pool((name, partners[name]) if name in partners else (name,), field), rows, encoded)
        for name, field in fields.items()
        if field.row_bytes >= LEAST_ROW_BYTES and field.shape and name not in partners.values()
    )


def _with_stack(plain: Pool, rows: Block | None, encoded: bool) -> Pool:
    usual, pairs = _usual_stack(plain), [] if rows is None else list(_changes(plain, rows))
    shown = next((pool for pool in _possible_stacks(plain) if any(_slides(pool, *pair) for pair in pairs)), None)
    if rows is not None and not pairs and len(rows[plain.names[0]]):
        shown = next((pool for pool in _possible_stacks(plain) if _repeats(pool, rows[plain.names[0]][0])), None)
    # Cutting the last axis costs time, so that needs a reason.
    best = shown or (plain if pairs and usual.axis == LAST else usual)
    pictures = (pool for pool in (best, usual) if encoded and is_picture(pool.frame) and plain.field.labels is None)
    return next((replace(pool, encoded=True) for pool in pictures), best)


def _changes(pool: Pool, rows: Block) -> Iterator[tuple[Array, Array]]:
    """Some values that differ from their successors, beside those: by the partner, and by the following row."""
    now = rows[pool.names[0]]
    for before, after in [(now, rows[pool.names[-1]]), (now[:-1], now[1:])]:
        if len(changed := np.flatnonzero(~_same(before, after))[:SAMPLED_ROWS]):
            yield before[changed], after[changed]


def _possible_stacks(plain: Pool) -> Iterator[Pool]:
    """The finest first."""
    shape = plain.field.shape
    axes = [axis for axis in (FIRST, LAST) if shape[axis] <= MOST_FRAMES * CHANNELS] if len(shape) > 1 else [FIRST]
    for count in range(MOST_FRAMES, 1, -1):
        for axis in axes:
            if not shape[axis] % count and plain.field.row_bytes >= count * LEAST_FRAME_BYTES:
                yield replace(plain, axis=axis, count=count)


def _slides(pool: Pool, before: Array, after: Array) -> bool:
    """Whether most rows of `after` are those of `before`, moved on by one frame in either direction."""
    step, axis = pool.frame.shape[pool.axis], 1 if pool.axis == FIRST else LAST
    one, other = np.moveaxis(before, axis, 1), np.moveaxis(after, axis, 1)
    shifts = (one[:, step:], other[:, :-step]), (one[:, :-step], other[:, step:])
    moved = _same(*shifts[0]) | _same(*shifts[1])
    if pool.field.shape[pool.axis] == CHANNELS and is_picture(pool.field):
        # JPEG would blend three noisy grey frames, if it took them for colours.
        moved |= 2 * np.minimum(*(_distance(*pair) for pair in shifts)) < _distance(one, other)
    return bool(2 * moved.sum() > len(moved))


def _distance(one: Array, other: Array) -> Array:
    """The mean square difference in each row of bytes."""
    return np.array([np.square(np.subtract(*pair, dtype=np.float32)).mean() for pair in zip(one, other, strict=True)])


def _repeats(pool: Pool, row: Array) -> bool:
    """Whether a row is one picture several times over, as an episode's first stack is. A blank one shows nothing."""
    return len({*pool.split(row)}) == 1 and bool((row != row.flat[0]).any()) and len(pool.field.shape) > 2


def _usual_stack(plain: Pool) -> Pool:
    """What the shape suggests: pictures, in colour where it allows, along an axis that is shorter than their sides."""
    shape = plain.field.shape
    if len(shape) < 3:
        return plain
    axis = FIRST if shape[FIRST] < min(shape[-2:] if len(shape) == 3 else sorted(shape)[-2:]) else LAST
    length = shape[axis]
    is_colour = length % CHANNELS == 0 and (len(shape) == 3 or CHANNELS not in np.delete(shape, axis))
    count = length // CHANNELS if is_colour else length
    return next((pool for pool in _possible_stacks(plain) if (pool.axis, pool.count) == (axis, count)), plain)


def _same(one: Array, other: Array) -> Array:
    """One flag a row. NaN equals itself."""
    return np.asarray(((one == other) | ((one != one) & (other != other))).all(axis=tuple(range(1, one.ndim))))
