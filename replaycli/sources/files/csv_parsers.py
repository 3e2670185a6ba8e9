"""Parses a block of regular CSV in C, through pyarrow or else pandas. Blocks can be parsed in threads.

A parser only reads what `TextColumn.hint` allows. For anything else it gives None, and `Dialect` takes the block.
"""

import io
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import Any, TypeAlias

import numpy as np

from replaycli.schema import Array
from replaycli.sources.cells import MISSING
from replaycli.sources.columns import AnnotatedColumn, Column
from replaycli.sources.files.dialects import Dialect
from replaycli.sources.files.text_columns import (
    COMMA_FLOATS,
    INTEGERS,
    LOCAL_TIMES,
    POINT_FLOATS,
    ZONED_TIMES,
    Texts,
)
from replaycli.sources.spellings.numbers import may_be_rounded
from replaycli.sources.spellings.times import seconds_of

Parsed: TypeAlias = "list[Texts | Column] | None"
Parser: TypeAlias = Callable[[bytes, Dialect, Sequence[int]], Parsed]
# A space may follow each separator.
_MISSING = [space + word for word in MISSING for space in ("", " ")]


def quick_parser() -> Parser:
    """pyarrow takes two thirds of pandas' time, reads times too, and is imported in a fifth of the time."""
    return _with_pyarrow if find_spec("pyarrow") else _with_pandas


def regular_end(data: bytes, end: int, dialect: Dialect) -> int | None:
    """Where the last whole row before `end` ends. None unless each quote opens or closes a cell, or is doubled."""
    if dialect.bracketed or not dialect.separator.isascii():
        return None
    if dialect.quote.encode() not in data:
        return end
    chars = np.frombuffer(data, np.uint8, end)
    quotes = np.flatnonzero(chars == ord(dialect.quote))
    edges = np.zeros(256, bool)
    edges[list(f"{dialect.separator}{dialect.quote}\r\n".encode())] = True
    before, after = np.maximum(quotes[::2] - 1, 0), np.minimum(quotes[1::2] + 1, end - 1)
    if not (edges[chars[before]].all() and edges[chars[after]].all()):
        return None
    while (count := int(np.searchsorted(quotes, end))) % 2:
        end = max(data.rfind(mark, 0, quotes[count - 1]) for mark in (b"\n", b"\r")) + 1
    return end or None


def single_spaced(data: bytes, dialect: Dialect) -> bytes:
    """Aligned columns with one space between cells, since a parser sees an empty cell between two."""
    chars = np.frombuffer(b"\n" + data + b"\n", np.uint8).copy()
    spaces = ((chars == ord(" ")) | (chars == ord("\t"))) & _unquoted(chars, dialect)
    chars[spaces] = ord(" ")
    ends = (chars == ord("\n")) | (chars == ord("\r"))
    # The first of each run stays, unless it starts or ends a line.
    kept = ~(spaces & np.roll(spaces | ends, 1))
    chars, spaces, ends = chars[kept], spaces[kept], ends[kept]
    return bytes(chars[~(spaces & np.roll(ends, -1))][1:-1])


def _unquoted(chars: Array, dialect: Dialect) -> Array:
    quotes = chars == ord(dialect.quote)
    outside: Array = ~np.logical_xor.accumulate(quotes) if quotes.any() else ~quotes
    return outside


def _floats_in(hints: Sequence[int]) -> tuple[int, str]:
    """A parser takes one decimal mark for all columns."""
    return (COMMA_FLOATS, ",") if hints.count(COMMA_FLOATS) > hints.count(POINT_FLOATS) else (POINT_FLOATS, ".")


def _with_pyarrow(data: bytes, dialect: Dialect, hints: Sequence[int]) -> Parsed:
    import pyarrow
    from pyarrow import csv

    floats, mark = _floats_in(hints)
    text = pyarrow.dictionary(pyarrow.int32(), pyarrow.string())
    times = {LOCAL_TIMES: pyarrow.timestamp("ns"), ZONED_TIMES: pyarrow.timestamp("ns", "UTC")}
    # As integers, pyarrow would take 007 and 0x1F.
    types = {floats: pyarrow.float64(), INTEGERS: pyarrow.string(), **times}
    columns = {str(place): types.get(hint, text) for place, hint in enumerate(hints)}
    quote = dialect.quote.encode() in data and dialect.quote
    try:
        table = csv.read_csv(
            pyarrow.BufferReader(data),
            csv.ReadOptions(column_names=list(columns), use_threads=False, block_size=len(data) + 1),
            csv.ParseOptions(delimiter=dialect.separator, quote_char=quote, newlines_in_values=bool(quote)),
            csv.ConvertOptions(column_types=columns, null_values=_MISSING, decimal_point=mark, check_utf8=False),
            # pyarrow's own pool keeps what each thread has freed, and numpy could not use it later.
            pyarrow.system_memory_pool(),
        )
    except pyarrow.ArrowException:
        return None
    if not table.num_rows:
        return None
    found: list[Texts | Column] = []
    for hint, chunks in zip(hints, table.columns, strict=True):
        array = chunks.chunk(0) if chunks.num_chunks == 1 else chunks.combine_chunks()
        if hint == INTEGERS:
            found.append(_integers(array))
        elif hint == floats or hint in times:
            values = _buffer(array, np.float64) if hint == floats else seconds_of(_buffer(array, np.int64), 10**9)
            absent = None
            if array.null_count:
                absent = (
                    np.unpackbits(np.frombuffer(array.buffers()[0], np.uint8), bitorder="little")[: len(array)] == 0
                )
                values = np.where(absent, np.nan, values)
            if hint == floats and may_be_rounded(values):
                return None
            found.append(_column(values, absent, times=hint != floats))
        else:
            found.append(_texts(array))
    return found


def _column(values: Array, absent: Array | None, *, times: bool = False) -> Column:
    return AnnotatedColumn(values, absent, times=times) if times or absent is not None else values


def _integers(strings: Any) -> Texts | Array:
    import pyarrow

    offsets = np.frombuffer(strings.buffers()[1], np.int32, len(strings) + 1)
    sizes = np.diff(offsets)
    if sizes.min():
        firsts = np.frombuffer(strings.buffers()[2], np.uint8).take(offsets[:-1])
        if sizes.max() == 1 and (firsts - ord("0") < 10).all():
            return (firsts - ord("0")).astype(np.int64)
        if not ((firsts == ord("0")) & (sizes > 1)).any():
            try:
                return _buffer(strings.cast(pyarrow.int64()), np.int64)
            except pyarrow.ArrowInvalid:
                pass
    return _texts(strings.dictionary_encode())


def _texts(array: Any) -> Texts:
    return Texts(array.dictionary.to_pylist(), _buffer(array.indices, np.int32))


def _buffer(array: Any, dtype: type) -> Array:
    """`to_numpy` would import pandas."""
    return np.frombuffer(array.buffers()[1], dtype, len(array))


def _with_pandas(data: bytes, dialect: Dialect, hints: Sequence[int]) -> Parsed:
    import pandas

    floats, mark = _floats_in(hints)
    # Before 3.1, pandas' default parser can be off in the last digit.
    is_old = tuple(map(int, pandas.__version__.split(".")[:2])) < (3, 1)
    options: dict[str, Any] = {"float_precision": "round_trip"} if is_old else {}
    options["dtype"] = {place: object for place, hint in enumerate(hints) if hint != floats}
    options["na_values"] = {place: _MISSING for place, hint in enumerate(hints) if hint == floats}
    if b"\0" in data:
        return None
    try:
        table = pandas.read_csv(
            io.BytesIO(data),
            sep=dialect.separator,
            quotechar=dialect.quote,
            decimal=mark,
            header=None,
            keep_default_na=False,
            low_memory=False,
            **options,
        )
    except ValueError:
        return None
    # pandas fills up short lines in silence.
    if table.shape[1] != len(hints) or _separators(data, dialect) != len(table) * (len(hints) - 1):
        return None
    found: list[Texts | Column] = []
    for hint, place in zip(hints, table, strict=True):
        values = table[place].to_numpy()
        if hint != floats:
            codes, distinct = pandas.factorize(values)
            found.append(Texts(distinct.tolist(), codes))
        elif values.dtype.kind not in "if" or may_be_rounded(values := values.astype(np.float64)):
            return None
        else:
            found.append(_column(values, absent if (absent := np.isnan(values)).any() else None))
    return found


def _separators(data: bytes, dialect: Dialect) -> int:
    """How many stand outside quotes."""
    chars = np.frombuffer(data, np.uint8)
    return int(np.count_nonzero((chars == ord(dialect.separator)) & _unquoted(chars, dialect)))
