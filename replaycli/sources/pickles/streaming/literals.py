"""Decodes the same opcode of many items at once, with the results and refusals that the machine has for each."""

import numpy as np

from replaycli.schema import Array
from replaycli.sources.pickles.stored import runs_at
from replaycli.sources.pickles.streaming.machine import (
    BYTES,
    FLOAT_CHARACTERS,
    LATIN1,
    LINES,
    LITERALS,
    QUOTED,
    UTF8,
    IrregularError,
)
from replaycli.sources.pickles.streaming.patterns import Items
from replaycli.sources.pickles.streaming.window import Window

BOOL, INT, FLOAT = range(3)
NUMBER_TYPES = bool, int, float
_TYPES = np.array([BOOL if code in b"\x88\x89" else FLOAT if code in b"GF" else INT for code in range(256)], np.uint8)
_INDEX_MASKS = np.array([0xFF if code in b"hq" else 0xFFFFFFFF for code in range(256)], np.uint64)
_IS_TEXT_INDEX = np.isin(np.arange(256), list(b"gp"))
_IS_FLOAT_CHARACTER = np.isin(np.arange(256), list(FLOAT_CHARACTERS))
_FLOAT_BYTES, _MOST_DIGITS = 32, 15


def numbers_at(window: Window, places: Array) -> tuple[Array, Array]:
    """The numbers at `places` as float64, and which of `NUMBER_TYPES` each is."""
    codes = window.codes[places]
    types, first = _TYPES[codes], codes.flat[0]
    if (codes == first).all():
        return _numbers(window, places.ravel(), int(first), types.reshape(-1)).reshape(places.shape), types
    values = np.empty(places.shape)
    for code in np.flatnonzero(np.bincount(codes.ravel())).tolist():
        own = types[chosen := codes == code]
        values[chosen] = _numbers(window, places[chosen], code, own)
        types[chosen] = own
    return values, types


def _numbers(window: Window, places: Array, code: int, types: Array) -> Array:
    if code in b"\x88\x89":
        return np.full(len(places), float(LITERALS[code](b"")))
    if code not in LINES:
        dtype = np.dtype({"K": "u1", "M": "<u2", "J": "<i4", "G": ">f8"}[chr(code)])
        return runs_at(window.codes, places + 1, dtype.itemsize).view(dtype)[:, 0].astype(np.float64)
    starts, stops, _ = window.arguments(places)
    if code == ord("F"):
        return _floats(window, starts, stops)
    is_bool = (stops - starts == 2) & (window.codes[starts] == ord("0")) & (window.codes[starts + 1] | 1 == ord("1"))
    is_bool &= code == ord("I")
    types[is_bool] = BOOL
    is_negative = window.codes[starts] == ord("-")
    stops = stops - ((window.codes[stops - 1] == ord("L")) & (code == ord("L")))
    sizes = _decimals(window, starts + is_negative + is_bool, stops)
    if (is_negative & (sizes == 0)).any():
        raise IrregularError
    return np.where(is_negative, -sizes, sizes).astype(np.float64)


def _floats(window: Window, starts: Array, stops: Array) -> Array:
    texts, used = runs_at(window.codes, starts, _FLOAT_BYTES), np.arange(_FLOAT_BYTES) < (stops - starts)[:, None]
    if used[:, -1].any() or (used & ~_IS_FLOAT_CHARACTER[texts]).any():
        raise IrregularError
    values = np.array(list(map(float, (texts * used).view(f"S{_FLOAT_BYTES}")[:, 0].tolist())))
    if (window.codes[stops[np.isinf(values)] - 1] != ord("f")).any():
        raise IrregularError
    return values


def _decimals(window: Window, starts: Array, stops: Array) -> Array:
    """Whole numbers without a sign or a leading zero."""
    sizes, values = stops - starts, np.zeros(starts.shape, np.int64)
    if sizes.min() < 1 or sizes.max() > _MOST_DIGITS or ((window.codes[starts] == ord("0")) & (sizes > 1)).any():
        raise IrregularError
    for place in range(int(sizes.max())):
        digits, used = window.codes[starts + place] - np.uint8(ord("0")), place < sizes
        if ((digits > 9) & used).any():
            raise IrregularError
        values = np.where(used, values * 10 + digits, values)
    return values


def indexes_in(items: Items, number: int) -> Array:
    """The memo index that each item's opcode `number` puts or fetches."""
    if (is_text := _IS_TEXT_INDEX[codes := items.codes(number)]).all():
        return _decimals(items.window, *items.bounds(number))
    if is_text.any():
        raise IrregularError
    return np.asarray(items.window.words[items.places(number) + 1] & _INDEX_MASKS[codes], np.int64)


def data_starts(items: Items, number: int, size: int | Array) -> Array:
    """Where the bytes of each item's opcode `number` start, which must be of this size."""
    starts, stops = items.bounds(number)
    if (stops - starts != size).any():
        raise IrregularError
    return starts


def data_in(items: Items, number: int, size: int) -> Array:
    """The (N, size) bytes that each item's opcode `number` holds, as they are or as latin1 text."""
    if items.pattern.codes[number] in BYTES + LATIN1:
        return runs_at(items.window.codes, data_starts(items, number, size), size)
    return joined_data(items, number, np.full(len(items), size)).reshape(-1, size)


def joined_data(items: Items, number: int, sizes: Array) -> Array:
    """The bytes that each item's opcode `number` holds as latin1 text, end to end. They must be of these sizes."""
    # One character beyond latin1 after each text shows that each has its size.
    if (code := items.pattern.codes[number]) in QUOTED:
        text = "\u0100".join([*map(LITERALS[code], items.arguments(number)), ""])
    else:
        text = LITERALS[code]((b"\xc4\x80" if code in UTF8 else b"\\u0100").join([*items.arguments(number), b""]))
    characters = np.frombuffer(text.encode("utf-16-le"), "<u2")
    if not np.array_equal(np.flatnonzero(is_end := characters > 0xFF), np.cumsum(sizes + 1) - 1):
        raise IrregularError
    return characters.astype(np.uint8)[~is_end]
