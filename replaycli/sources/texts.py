"""Makes columns of text and of times from strings, bytes and numpy's arrays of either, and gives the text back."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from replaycli.labels import CODE, TooManyLabelsError, Vocabulary
from replaycli.schema import Array
from replaycli.sources.cells import from_text
from replaycli.sources.columns import (
    Column,
    RowAsColumn,
    annotate,
    annotations_of,
    apply_view,
    described,
    slices,
    spans_of,
)
from replaycli.sources.values import UnusableColumn

_CONTROLS = re.compile(r"[\0-\x08\x0e-\x1a\x1c-\x1f\x7f]")
# Python 2 kept binary data as str. A tenth of compressed bytes are control characters.
_SHORTEST_BINARY, _MOST_CONTROLS = 32, 0.05
_SECOND = np.timedelta64(1, "s")


def column_of_array(name: str, values: Array) -> Column | UnusableColumn:
    """An array of strings, bytes, times or durations as a column. `name` is as for `from_text`."""
    if values.dtype.kind in "Mm":
        return _times(values)
    return column_of_texts(name, (rows.reshape(-1).tolist() for _, rows in slices(values)), values.shape)


def column_of_texts(name: str, pieces: Iterable[Sequence[Any]], shape: tuple[int, ...]) -> Column | UnusableColumn:
    """Strings or UTF-8 bytes, a piece at a time in C order, as what they spell or else as codes with labels."""
    places: dict[str | bytes, int] = {}
    codes = [np.empty(0, CODE)]
    for piece in pieces:
        for text in dict.fromkeys(piece):
            places.setdefault(text, len(places))
        codes.append(np.fromiter(map(places.__getitem__, piece), CODE, len(piece)))
    texts = [text for text in map(as_text, places) if text is not None]
    if len(texts) < len(places):
        return UnusableColumn(shape[0], "it holds binary data, not numbers or text")
    column = np.concatenate(codes).reshape(shape)
    if (found := spelled(name, described(column, labels=tuple(texts)))) is not None:
        return found
    vocabulary = Vocabulary()
    try:
        # "a" and b"a" are one label.
        return described(vocabulary.codes(texts)[column], labels=vocabulary.labels)
    except TooManyLabelsError as error:
        return UnusableColumn(shape[0], f"it {error}")


def spelled(name: str, column: Column) -> Column | None:
    """A column of text as the times, vectors or numbers that all its labels spell, or None if they are just text."""
    labels = annotations_of(column).labels
    if not labels or (meanings := from_text(name.rpartition("/")[2], labels)) is None:
        return None
    codes = column[:]
    return with_row_mask(apply_view(meanings, lambda values: values[:][codes]))


def with_row_mask(column: Column) -> Column:
    """For a column whose mask of absent values has more axes than one: a row is absent where any of its values is."""
    if (absent := annotations_of(column).absent) is None or len(absent.shape) == 1:
        return column
    return described(column, absent=absent[:].reshape(absent.shape[0], -1).any(axis=1), names=None)


def as_text(value: str | bytes) -> str | None:
    """The value as a plain str, or None if it is binary data."""
    if isinstance(value, str):
        is_binary = len(value) >= _SHORTEST_BINARY and len(_CONTROLS.findall(value)) > _MOST_CONTROLS * len(value)
        return None if is_binary else str(value)
    try:
        text = value.decode()
    except UnicodeDecodeError:
        return None
    return None if _CONTROLS.search(text) else text


def _times(values: Array) -> Column | UnusableColumn:
    """Times as seconds since 1970, and durations as seconds."""
    if values.dtype.kind == "m" and np.datetime_data(values.dtype)[0] in ("Y", "M"):
        return UnusableColumn(len(values), "it holds durations in months or years, which have no length in seconds")
    # Nanoseconds since 1970 have more digits than a float, so the whole seconds are taken apart.
    whole, absent = values.astype(f"{values.dtype.kind}8[s]"), np.isnat(values)
    column = described(whole.astype(np.int64) + (values - whole) / _SECOND, times=values.dtype.kind == "M")
    return with_row_mask(annotate(column, absent if absent.any() else None))


def item_in(column: Column, row: int) -> Any:
    """`column[row]` with its meaning: a column that is read on demand, a number, a str, a time, or None if absent."""
    known = annotations_of(column)
    if len(column.shape) > 1:
        item = described(known, values=RowAsColumn(known.values, row), absent=None, names=None, lengths=None)
        if known.lengths is None:
            return item
        lengths = known.lengths[row : row + 1][0]
        return described(item, lengths=lengths) if lengths.ndim else spans_of(item, [(0, int(lengths))])
    value = column[row : row + 1][0]
    if known.absent is not None and known.absent[row : row + 1][0]:
        return None
    if known.times:
        return np.datetime64(round(float(value) * 1e6), "us")
    return value if known.labels is None else known.labels[value]


def as_metadata(column: Column) -> Array:
    """A whole column as an array that stands alone: text as UTF-8 bytes, in place of codes."""
    if (labels := annotations_of(column).labels) is None:
        return np.array(column[:])
    return encoded(labels)[column[:]]


def metadata_bytes(column: Column) -> float:
    """About how large `as_metadata` would be: each text takes as much room as the longest."""
    item_bytes = max(map(len, annotations_of(column).labels or ()), default=column.dtype.itemsize)
    return float(np.prod(column.shape, dtype=float)) * item_bytes


def encoded(texts: Any) -> Array:
    """Strings as an array of UTF-8 bytes, which HDF5 can hold."""
    objects = np.asarray(texts, object)
    return np.array([text.encode(errors="replace") for text in objects.flat], "S").reshape(objects.shape)
