"""What a cast loses, against Python's exact arithmetic."""

import math
from itertools import product

import numpy as np

from replaycli.dtypes import cast_checked

DTYPES = [np.dtype(name) for name in ("?", "i1", "u1", "i4", "u4", "i8", "u8", "f2", "f4", "f8")]
WHOLE = [sign * (2**bits + more) for bits in (0, 7, 11, 24, 31, 53, 63, 64) for more in (-1, 0, 1) for sign in (1, -1)]


def values_of(dtype):
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            return np.array([*map(float, WHOLE), 0.1, 1e300, math.nan, -math.inf]).astype(dtype)
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.array([number for number in WHOLE if low <= number <= high], dtype)


def test_only_a_float_may_be_rounded_and_never_to_infinity():
    for source, target in product(DTYPES, DTYPES):
        values = values_of(source)
        cast, lost = cast_checked(values, target)
        assert cast.dtype == target
        for before, after, found in zip(values.tolist(), cast.tolist(), lost.tolist(), strict=True):
            overflows = math.isinf(after) and not math.isinf(before)
            assert found == (overflows if source.kind == target.kind == "f" else before != after), (before, target)
