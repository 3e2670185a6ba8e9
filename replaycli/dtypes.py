"""Which dtype holds which values. numpy rounds and wraps in silence, so casts of users' values are judged here."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import numpy as np

from replaycli.schema import Array

# Beyond this, float64 does not hold every integer.
EXACT_INTEGERS = 2.0**53
WIDE_INTEGERS = (np.dtype(np.int64), np.dtype(np.uint64))


def cast_checked(values: Array, dtype: np.dtype[Any]) -> tuple[Array, Array]:
    """The values as `dtype`, and a mask of their shape for those that the cast has lost.

    A float may be rounded to a shorter float, but not to infinity. Any other change of value is a loss, and so is the
    rounding of an integer.
    """
    with np.errstate(all="ignore"):
        cast = values.astype(dtype)
        if values.dtype.kind == dtype.kind == "f":
            return cast, np.isinf(cast) > np.isinf(values)
        lost = (cast.astype(values.dtype) != values) | ((cast < 0) != (values < 0))
        floats, integers = (cast, values) if dtype.kind == "f" else (values, cast)
        if floats.dtype.kind == "f" and integers.dtype.kind in "iu":
            # A float beyond the integers' range is cast to whatever the processor likes, which may come back the same.
            lost |= np.isinf(floats) | (floats >= np.float64(np.iinfo(integers.dtype).max + 1))
    return cast, lost


def holds(dtype: np.dtype[Any], values: Array) -> bool:
    """Whether `cast_checked` loses none of the values."""
    return not cast_checked(values, dtype)[1].any()


def common_dtype(
    dtypes: Collection[np.dtype[Any]], values_of: Callable[[np.dtype[Any]], Iterable[Array]]
) -> tuple[np.dtype[Any], bool]:
    """numpy's choice, unless that rounds and an integer type does not; and whether the one chosen rounds.

    numpy joins 64-bit integers with floats, and int64 with uint64, as float64.
    `values_of` gives all the values of one dtype, in pieces. It is called only where rounding is possible.
    """
    usual = np.result_type(*dtypes)
    wide = [dtype for dtype in dtypes if dtype.newbyteorder("=") in WIDE_INTEGERS]
    if usual != np.float64 or all(holds(usual, values) for dtype in wide for values in values_of(dtype)):
        return usual, False
    for whole in WIDE_INTEGERS:
        if all(holds(whole, values) for dtype in dtypes for values in values_of(dtype)):
            return whole, False
    return usual, True


def stack_exactly(values: Sequence[Any]) -> tuple[Array, bool]:
    """Numbers, or arrays of one shape, as one array; and whether that rounds an integer.

    Raises OverflowError for an integer beyond the range of floats.
    """
    stacked = np.array(values)
    if stacked.dtype.kind == "O":
        floats = stacked.astype(np.float64)
        return floats, any(type(n) is int and n != near for n, near in zip(values, floats.tolist(), strict=True))
    if stacked.dtype != np.float64 or not is_large(stacked) or set(map(type, values)) == {float}:
        return stacked, False
    arrays = [np.asarray(value) for value in values]
    dtype, rounds = common_dtype(
        {array.dtype for array in arrays}, lambda dtype: [np.array([one for one in arrays if one.dtype == dtype])]
    )
    return stacked if dtype == stacked.dtype else np.array([array.astype(dtype) for array in arrays]), rounds


def is_large(floats: Array) -> bool:
    """Whether any of these could be an integer that was rounded."""
    most, least = (extreme.reduce(floats, None, initial=0) for extreme in (np.fmax, np.fmin))
    return bool(max(most, -least) >= EXACT_INTEGERS)
