"""Unpacks a Parquet column of byte strings to a file, in little memory.

pyarrow holds a page twice, and LeRobot puts up to 1,024 pictures in one. This reads only what pyarrow writes by
default: pages that are plain or have a dictionary, packed with snappy. For all else it raises ValueError.
"""

import os
from typing import IO, Any

from replaycli.sources.columns import Span

DATA_PAGE, DICTIONARY_PAGE, SECOND_DATA_PAGE = 0, 2, 3
PLAIN, RUNS, FROM_DICTIONARY = 0, 3, (2, 8)
# Snappy's writers refer no further back.
WINDOW_BYTES = 1 << 16


def unpack_column(file: IO[bytes], chunk: Any, depth: int, out: IO[bytes]) -> list[Span]:
    """Where in `out` each value of a column chunk lies. `depth` is its greatest definition level; none may be null."""
    if chunk.compression != "SNAPPY" or chunk.physical_type != "BYTE_ARRAY":
        raise ValueError
    file.seek(chunk.dictionary_page_offset if chunk.has_dictionary_page else chunk.data_page_offset)
    dictionary, values = list[Span](), list[Span]()
    while len(values) < chunk.num_values:
        kind, count, encoding, stop = _unpack_page(file, depth, out)
        if kind == DICTIONARY_PAGE:
            dictionary = _plain_values(out, count, stop)
        elif not 0 < count <= chunk.num_values - len(values):
            raise ValueError
        elif encoding in FROM_DICTIONARY:
            values += [dictionary[code] for code in _runs(out, _integer(out, 1), count)]
        elif encoding == PLAIN:
            values += _plain_values(out, count, stop)
        else:
            raise ValueError
    return values


def _unpack_page(file: IO[bytes], depth: int, out: IO[bytes]) -> tuple[int, int, int, int]:
    """Append a page to `out`, and go to its first value there.

    Gives its kind, its count of values, their encoding and their end. The keys are those of Parquet's PageHeader.
    """
    header, start = _thrift_struct(file), out.seek(0, os.SEEK_END)
    kind, size, has_checksum = header[1], header[3], 4 in header
    own = header[{DATA_PAGE: 5, DICTIONARY_PAGE: 7, SECOND_DATA_PAGE: 8}[kind]]
    count, encoding, is_packed = own[1], own[2], True
    if has_checksum:
        raise ValueError
    if kind == SECOND_DATA_PAGE:
        nulls, encoding, level_bytes, is_packed = own[2], own[4], own[5] + own[6], own.get(7, True)
        if nulls:
            raise ValueError
        file.seek(level_bytes, os.SEEK_CUR)
        size -= level_bytes
    if is_packed:
        _unpack_snappy(file, size, out)
    for done in range(0, 0 if is_packed else size, WINDOW_BYTES):
        out.write(file.read(min(size - done, WINDOW_BYTES)))
    stop = out.tell()
    out.seek(start)
    if kind == DATA_PAGE and depth:
        after_levels = _integer(out, 4) + out.tell()
        if own[3] != RUNS or {*_runs(out, depth.bit_length(), count)} != {depth}:
            raise ValueError
        out.seek(after_levels)
    return kind, count, encoding, stop


def _plain_values(file: IO[bytes], count: int, stop: int) -> list[Span]:
    spans = []
    for _ in range(count):
        size = _integer(file, 4)
        spans.append((file.tell(), file.seek(size, os.SEEK_CUR)))
    if file.tell() != stop:
        raise ValueError
    return spans


def _runs(file: IO[bytes], bits: int, count: int) -> list[int]:
    """Each run repeats one number, or packs some in groups of eight."""
    numbers: list[int] = []
    while (left := count - len(numbers)) > 0:
        length, is_packed = divmod(_varint(file), 2)
        if is_packed:
            packed = _integer(file, min(length, left) * bits)
            numbers += [packed >> place * bits & (1 << bits) - 1 for place in range(min(8 * length, left))]
        else:
            numbers += [_integer(file, -(-bits // 8))] * min(length, left)
    return numbers


def _unpack_snappy(file: IO[bytes], size: int, out: IO[bytes]) -> None:
    """Each element is some bytes as they are, or a copy of earlier ones."""
    stop, left, held = file.tell() + size, _varint(file), bytearray()
    while left > 0:
        high, kind = divmod(_integer(file, 1), 4)
        if kind == 0:
            length = 1 + (high if high < 60 else _integer(file, high - 59))
            held += file.read(min(length, size))
        else:
            length = (high & 7) + 4 if kind == 1 else high + 1
            back = high >> 3 << 8 | _integer(file, 1) if kind == 1 else _integer(file, 2 * kind - 2)
            if not 0 < back <= len(held):
                raise ValueError
            # A copy may run on into itself.
            held += (held[len(held) - back : len(held) - back + length] * -(-length // back))[:length]
        left -= length
        if len(held) > 16 * WINDOW_BYTES:
            out.write(held[:-WINDOW_BYTES])
            del held[:-WINDOW_BYTES]
    if left or file.tell() != stop:
        raise ValueError
    out.write(held)


def _thrift_struct(file: IO[bytes]) -> dict[int, Any]:
    """Its flags, integers and structs by their numbers. Bytes are passed over."""
    fields, number = dict[int, Any](), 0
    while head := _integer(file, 1):
        rise, kind = divmod(head, 16)
        number += rise
        if not rise or kind not in (1, 2, 5, 6, 8, 12):
            raise ValueError
        if kind == 8:
            file.seek(_varint(file), os.SEEK_CUR)
        elif kind == 12:
            fields[number] = _thrift_struct(file)
        elif kind <= 2:
            fields[number] = kind == 1
        else:
            # The lowest bit is the sign, and sizes have none.
            fields[number] = _varint(file) >> 1
    return fields


def _varint(file: IO[bytes]) -> int:
    number = 0
    for shift in range(0, 70, 7):
        number |= ((byte := _integer(file, 1)) & 127) << shift
        if byte < 128:
            return number
    raise ValueError


def _integer(file: IO[bytes], size: int) -> int:
    if len(data := file.read(size)) < size:
        raise ValueError
    return int.from_bytes(data, "little")
