"""An exact quantile of each dimension of a stream, in a few passes and bounded memory."""

from collections.abc import Callable, Iterable

import numpy as np

from replaycli.schema import Array, Field

MOST_BINS, MOST_BITS = 1 << 21, 16


def quantile(blocks: Callable[[], Iterable[Array]], field: Field, share: float) -> Array:
    """As numpy's `quantile` of the finite values of a float field, in float64. NaN where there are none.

    Values become keys that sort alike. Each pass finds a few more bits of the two that the quantile lies between.
    """
    width, size, key = 8 * field.dtype.itemsize, field.size, np.dtype(f"u{field.dtype.itemsize}")
    sign, most = key.type(1 << width - 1), min(max((MOST_BINS // size).bit_length() - 1, 1), MOST_BITS)
    found, left = np.zeros((2, size), key), width
    while left:
        bits = min(most, left)
        counts, left = np.zeros((2, size, 1 << bits), np.int64), left - bits
        for rows in blocks():
            rows = rows.reshape(-1, size)
            keys = np.where(np.signbit(rows), ~rows.view(key), rows.view(key) | sign) >> key.type(left)
            for own, known in zip(counts, found, strict=True):
                places = np.flatnonzero(np.isfinite(rows) & (keys >> key.type(bits) == known))
                digits = (keys.take(places) & key.type((1 << bits) - 1)).astype(np.int64)
                own += np.bincount((places % size << bits) + digits, minlength=own.size).reshape(own.shape)
        if left + bits == width:
            position = share * ((total := counts[0].sum(axis=1)) - 1)
            ranks = np.array([np.floor(position), np.ceil(position)], np.int64)
        below = np.cumsum(counts, axis=2, out=counts) <= ranks[..., None]
        ranks -= counts.max(axis=2, where=below, initial=0)
        found = found << key.type(bits) | below.sum(axis=2).astype(key)
    low, high = np.where(found & sign, found ^ sign, ~found).view(field.dtype).astype(np.float64)
    between = np.clip(low * (1 - position % 1) + high * (position % 1), low, high)
    return np.where(total > 0, between, np.nan).reshape(field.shape)
