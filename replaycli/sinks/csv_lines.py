"""Spells arrays as lines of CSV, with the very text that `str` gives each value, in a fraction of its time.

A cell is a row of words, each a uint32 of four characters. NULs fill whatever room it does not need, and are taken out
at the end. Its last character is the comma.
"""

from collections.abc import Iterable, Sequence
from fractions import Fraction
from functools import cache

import numpy as np

from replaycli.schema import Array

# Beyond these powers of ten, the products below would overflow or lose bits.
MOST_EXPONENT = 280
EXPONENTS = range(-MOST_EXPONENT, MOST_EXPONENT + 1)
POSITIONAL = range(-4, 16)
"""The exponents that Python writes without an `e`."""
# In units of the 17th digit. The arithmetic is good to about 1e-14.
TOO_CLOSE = 1e-9
TENS = 10 ** np.arange(17, dtype=np.int64)


def lines_of(columns: Sequence[Array]) -> str:
    """A line for each row of these (N, values) arrays, which hold numbers, or else texts that are ready for a cell."""
    cells: dict[int, Array] = {}
    # Each call has a cost of its own, so all the columns of a type share one.
    for dtype in {column.dtype for column in columns}:
        places = [place for place, column in enumerate(columns) if column.dtype == dtype]
        values = np.hstack([columns[place] for place in places])
        words = _cells(values.reshape(-1)).reshape(*values.shape, -1)
        cuts = np.cumsum([columns[place].shape[1] for place in places[:-1]], dtype=int)
        cells |= zip(places, np.split(words, cuts, axis=1), strict=True)
    characters = np.hstack([cells[place].reshape(len(one), -1) for place, one in enumerate(columns)]).view(np.uint8)
    characters[:, -1] = ord("\n")
    text = characters.tobytes().translate(None, b"\0").decode()
    others = [column.astype(object) for column in columns if _is_left_to_python(column)]
    return text % tuple(np.hstack(others).flat) if others else text


def _is_left_to_python(values: Array) -> bool:
    """Text, and floats that are wider than a float64."""
    return values.dtype.kind == "O" or values.dtype.itemsize > 8


def _cells(values: Array) -> Array:
    """(N, words) for N values."""
    if _is_left_to_python(values):
        return _words(["%s\0,"], 1).repeat(len(values), 0)
    if values.dtype.kind == "b":
        return _words(["False\0\0,", "True\0\0\0,"], 2).take(values, 0)
    return _float_cells(values) if values.dtype.kind == "f" else _integer_cells(values)


def _words(texts: Iterable[str], count: int) -> Array:
    """(N, count) words, with each text at their start."""
    return np.array(list(texts), f"S{4 * count}").view(np.uint32).reshape(-1, count)


def _integer_cells(values: Array) -> Array:
    sizes = values if values.dtype.kind == "u" else np.abs(values.astype(np.int64))
    signs, comma = _words(["", "-"], 1).take(values < 0), np.tile(_words(["\0\0\0,"], 1)[0], len(values))
    return np.column_stack([signs, *_whole_words(sizes.astype(np.uint64)), comma])


def _float_cells(values: Array) -> Array:
    # Widening a signalling NaN counts as invalid.
    with np.errstate(invalid="ignore"):
        values = values.astype(np.float64)
    sizes = np.abs(values)
    in_range = (sizes > 10.0 ** (1 - MOST_EXPONENT)) & (sizes < 10.0 ** (MOST_EXPONENT - 1))
    digits, exponents, unsure = _shortest_digits(np.where(in_range, sizes, 1.0))
    digits *= in_range
    is_positional = (exponents >= POSITIONAL.start) & (exponents < POSITIONAL.stop)
    # `whole` has the first digit, and any others before the point. `rest` has 16 places.
    shifts = np.maximum(exponents, 0) * is_positional
    whole, rest = np.divmod(digits, TENS.take(16 - shifts))
    rest *= TENS.take(shifts)
    starts, points, ends = _punctuation()
    places = exponents + MOST_EXPONENT
    start, end = starts.take(2 * places + np.signbit(values), 0), ends.take(places, 0)
    point = points.take(2 * places + (rest == 0))
    cells = np.column_stack([*start.T, *_whole_words(whole), point, *_fraction_words(rest), *end.T])
    if len(rare := np.flatnonzero(unsure | ~in_range & (values != 0))):
        cells[rare, :-1] = _words(map(repr, values[rare].tolist()), cells.shape[1] - 1)
        cells[rare, -1] = ends[MOST_EXPONENT, -1]
    return cells


def _shortest_digits(sizes: Array) -> tuple[Array, Array, Array]:
    """For positive floats: the fewest digits that read back as each, padded to 17; the exponent of the first digit; and
    whether it was too close to call.

    Each float is scaled to 17 digits before the point, as a sum of two floats. Whatever lies within half its spacing
    reads back as it. That reach is between 0.55 and 11.2, so it holds a whole number, and at most one hundred.
    """
    powers, scales, scale_errors = _powers_of_ten()
    mantissas, twos = np.frexp(sizes)
    places = np.floor((twos - 1) * np.log10(2)).astype(np.int64) + MOST_EXPONENT
    places += sizes >= powers.take(places + 1)
    scale, scale_error = scales.take(places), scale_errors.take(places)
    scaled, (high, low), (scale_high, scale_low) = sizes * scale, _halves(sizes), _halves(scale)
    error = high * scale_high - scaled + high * scale_low + low * scale_high + low * scale_low + sizes * scale_error
    reach, rounded = scaled / mantissas * 2.0**-54, scaled.astype(np.int64)
    base = rounded // 100 * 100
    offset = rounded - base + error
    # Of two that are as near, `rint` takes the even one, as Python does.
    one, ten, hundred = np.rint(offset), np.rint(offset / 10) * 10, np.rint(offset / 100) * 100
    to_one, to_ten, to_hundred = np.abs(one - offset), np.abs(ten - offset), np.abs(hundred - offset)
    nearest = one + (ten - one) * (to_ten < reach) + (hundred - ten) * (to_hundred < reach)
    unsure = (np.abs(to_ten - reach) < TOO_CLOSE) | (np.abs(to_hundred - reach) < TOO_CLOSE)
    # Ties are common in a float32, whose short mantissa leaves no rounding to doubt.
    unsure |= ((to_one > 0.5 - TOO_CLOSE) | (to_ten > 5 - TOO_CLOSE) & (reach > 4)) & ((low != 0) | (scale_error != 0))
    # Below a power of two, the floats are closer together.
    unsure |= (mantissas == 0.5) & (to_hundred > TOO_CLOSE)
    return base + nearest.astype(np.int64), places - MOST_EXPONENT, unsure


def _halves(values: Array) -> tuple[Array, Array]:
    """Two floats of 26 bits that add up to each value, so that products of them are exact."""
    spread = values * (2.0**27 + 1)
    high = spread - (spread - values)
    return high, values - high


def _whole_words(numbers: Array) -> list[Array]:
    """The digits of numbers from 0 up, without zeros in front."""
    words, table = list[Array](), _digit_words()[0]
    while not words or numbers.any():
        higher = numbers // 10_000
        words.append(table.take((numbers - higher * 10_000).astype(np.int64) + 10_000 * (higher == 0)))
        numbers = higher
    # Every digit has the bits of "0".
    words[0] |= _words(["\0\0\0" + "0"], 1)[0]
    return words[::-1]


def _fraction_words(numbers: Array) -> list[Array]:
    """The 16 digits of each number, without zeros at the end."""
    words, table, is_last = [], _digit_words()[1], np.ones(len(numbers), bool)
    for _ in range(4):
        higher = numbers // 10_000
        group = numbers - higher * 10_000
        words.append(table.take(group + 10_000 * is_last))
        numbers, is_last = higher, is_last & (group == 0)
    return words[::-1]


@cache
def _digit_words() -> tuple[Array, Array]:
    """Two tables of 0000 to 9999. Each then has them again: one without zeros in front, and one without any behind."""
    full = [f"{number:04}" for number in range(10_000)]
    leading, trailing = (text.lstrip("0").rjust(4, "\0") for text in full), (text.rstrip("0") for text in full)
    return _words([*full, *leading], 1), _words([*full, *trailing], 1)


@cache
def _powers_of_ten() -> tuple[Array, Array, Array]:
    """For each of the `EXPONENTS`: its power; the factor that takes that to 1e16; and what rounding took from this."""
    powers = [Fraction(10) ** exponent for exponent in EXPONENTS]
    scales = [10**16 / power for power in powers]
    errors = [scale - Fraction(float(scale)) for scale in scales]
    return np.array(powers, float), np.array(scales, float), np.array(errors, float)


@cache
def _punctuation() -> tuple[Array, Array, Array]:
    """For each of the `EXPONENTS`: what comes before the digits, without a sign and with one; the point, with digits
    after it and without; and the end of the cell.
    """
    starts, points, ends = list[str](), list[str](), []
    for exponent in EXPONENTS:
        zeros = "0." + "0" * (-exponent - 1) if POSITIONAL.start <= exponent < 0 else ""
        starts += [zeros, "-" + zeros]
        points += ["", ""] if zeros else [".", ".0" if exponent in POSITIONAL else ""]
        ends.append(("" if exponent in POSITIONAL else f"e{exponent:+03}").ljust(7, "\0") + ",")
    return _words(starts, 2), _words(points, 1), _words(ends, 2)
