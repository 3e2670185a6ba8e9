"""Reads the MAT-files that `save` writes by default and with -v6 or -v7: tagged elements, each maybe compressed.

scipy reads these too, but one damaged byte can crash it, and it loses the names of objects and text beyond ASCII.
"""

import math
import struct
import zlib
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np

from replaycli.errors import InputError
from replaycli.interrupts import raise_if_interrupted
from replaycli.limiting import current_limits, how_to_raise, most_shared_values
from replaycli.schema import Array
from replaycli.sources.files.spool import Spool
from replaycli.sources.matlab.values import (
    DTYPES,
    Shape,
    cells_of,
    matrix_of,
    sparse_matrix,
    structs_of,
    text_of,
    unreadable,
)

HEADER_BYTES, TAG_BYTES, PIECE_BYTES = 128, 8, 1 << 20
# The types of elements.
_MATRIX, _COMPRESSED, _UTF8 = 14, 15, 16
_STORED = {1: "i1", 2: "u1", 3: "i2", 4: "u2", 5: "i4", 6: "u4", 7: "f4", 9: "f8", 12: "i8", 13: "u8"}
_STORED |= {_UTF8: "u1", 17: "u2", 18: "u4"}
# The classes of arrays, and the flags beside them.
_CELL, _STRUCT, _OBJECT, _CHAR, _SPARSE, _FUNCTION, _OPAQUE = 1, 2, 3, 4, 5, 16, 17
_NUMBERS = dict(enumerate("double single int8 uint8 int16 uint16 int32 uint32 int64 uint64".split(), 6))  # noqa: SIM905
_COMPLEX, _LOGICAL = 0x800, 0x200
_ENCODINGS = {1: "utf-8", 2: "utf-16-le", 4: "utf-32-le"}

_Elements = Iterator[tuple[int, memoryview]]


def load_version5(stream: BinaryIO, spool: Spool) -> dict[str, Any]:
    """The variables by name. Their arrays are views of the file's bytes, which are all in memory."""
    order = {b"IM": "<", b"MI": ">"}.get(stream.read(HEADER_BYTES)[HEADER_BYTES - 2 :])
    if order is None:
        raise InputError("its header is truncated or damaged")
    parser, variables, unpacked = _Parser(order, spool.read_bytes), {}, 0
    try:
        while tag := stream.read(TAG_BYTES):
            kind, size = parser.tag.unpack(tag)
            pieces = _pieces(stream, size)
            data = bytearray()
            for piece in _inflated(pieces) if kind == _COMPRESSED else pieces:
                spool.check_size(unpacked := unpacked + len(piece))
                data += piece
            body = memoryview(data).toreadonly()
            kind, body = next(parser.elements(body)) if kind == _COMPRESSED else (kind, body)
            name, value = parser.array(kind, body, 0)
            # The one without a name holds the insides of objects.
            variables.update({name: value} if name else {})
    except (StopIteration, struct.error) as error:
        raise InputError(f"it is truncated or damaged, after {len(variables)} of its variables") from error
    except (ValueError, LookupError, zlib.error) as error:
        raise InputError(f"it is damaged, after {len(variables)} of its variables: {error}") from error
    except MemoryError as error:
        raise InputError("it does not fit in memory; save it with -v7.3, whose arrays are read in blocks") from error
    return variables


def _pieces(stream: BinaryIO, size: int) -> Iterator[bytes]:
    while size:
        if not (piece := stream.read(min(size, PIECE_BYTES))):
            raise InputError(f"it is truncated: a variable lacks its last {size:,} bytes")
        size -= len(piece)
        yield piece


def _inflated(pieces: Iterator[bytes]) -> Iterator[bytes]:
    inflater = zlib.decompressobj()
    for piece in pieces:
        while piece and not inflater.eof:
            yield inflater.decompress(piece, PIECE_BYTES)
            piece = inflater.unconsumed_tail
    yield inflater.flush()


class _Parser:
    """Raises ValueError, LookupError, StopIteration or struct.error on damage."""

    def __init__(self, order: str, stored_bytes: int) -> None:
        self.tag = struct.Struct(order + "II")
        self._dtypes = {kind: np.dtype(order + code) for kind, code in _STORED.items()}
        self._values_left = most_shared_values(stored_bytes)

    def elements(self, data: memoryview) -> _Elements:
        """The type and the bytes of each."""
        start = 0
        while start < len(data):
            kind, size = self.tag.unpack_from(data, start)
            # Up to four bytes share the tag, whose first word then has their number too.
            kind, size, first = (kind & 0xFFFF, kind >> 16, start + 4) if kind >> 16 else (kind, size, start + 8)
            if first + size > len(data):
                raise ValueError("an element is longer than what holds it")
            yield kind, data[first : first + size]
            start = -(-(first + size) // TAG_BYTES) * TAG_BYTES

    def array(self, kind: int, data: memoryview, depth: int) -> tuple[str, Any]:
        """An array's name, which is empty inside another, and its value."""
        if kind != _MATRIX:
            raise ValueError(f"an element of type {kind} stands where an array should")
        if depth > current_limits().nesting:
            raise InputError(f"its cells or structs are nested too deeply; {how_to_raise('nesting')}")
        if not data:
            return "", None
        parts = self.elements(data)
        flags, _ = self.tag.unpack(next(parts)[1])
        if flags & 0xFF == _OPAQUE:
            name, _system, class_name = [_name(next(parts)[1]) for _ in range(3)]
            return name, unreadable(class_name)
        shape, name = tuple(self._numbers(parts).tolist()), _name(next(parts)[1])
        if not 2 <= len(shape) <= 32 or not all(type(size) is int and size >= 0 for size in shape):
            raise ValueError("an array has an impossible shape")
        return name, self._value(flags, shape, parts, depth)

    def _value(self, flags: int, shape: Shape, parts: _Elements, depth: int) -> Any:
        kind, count = flags & 0xFF, math.prod(shape)
        if kind == _CHAR:
            return self._text(shape, parts) if count else ""
        if not count:
            return None
        if flags & _COMPLEX:
            return unreadable("complex array")
        if kind in _NUMBERS:
            return matrix_of(self._numbers(parts), shape, DTYPES["logical" if flags & _LOGICAL else _NUMBERS[kind]])
        if kind == _SPARSE:
            rows, starts = self._numbers(parts), self._numbers(parts)
            values = np.ones(len(rows), bool) if flags & _LOGICAL else self._numbers(parts)
            return sparse_matrix(shape, rows, starts, values, bool if flags & _LOGICAL else np.float64)
        if kind == _CELL:
            return cells_of(self._members(count, parts, depth), shape)
        if kind == _STRUCT:
            width, packed = int(self._numbers(parts)[0]), next(parts)[1]
            names = [_name(packed[start : start + width]) for start in range(0, len(packed), max(width, 1))]
            members = self._members(count * len(names), parts, depth)
            return structs_of({name: members[place :: len(names)] for place, name in enumerate(names)}, shape)
        if kind not in (_OBJECT, _FUNCTION):
            raise ValueError(f"an array has the unknown class {kind}")
        return unreadable(_name(next(parts)[1]) if kind == _OBJECT else "function_handle")

    def _members(self, count: int, parts: _Elements, depth: int) -> list[Any]:
        raise_if_interrupted()
        self._values_left -= count
        if self._values_left < 0:
            raise InputError(f"it declares more cells than a file of its size would hold; {how_to_raise('sharing')}")
        return [self.array(*next(parts), depth + 1)[1] for _ in range(count)]

    def _numbers(self, parts: _Elements) -> Array:
        kind, data = next(parts)
        if kind not in self._dtypes:
            raise ValueError(f"an element of type {kind} stands where numbers should")
        return np.frombuffer(data, self._dtypes[kind])

    def _text(self, shape: Shape, parts: _Elements) -> Any:
        units = self._numbers(parts)
        if units.itemsize == 1 and len(units) != math.prod(shape):
            # MATLAB counts a matrix's characters in UTF-16's units, and scipy in code points.
            text = units.tobytes().decode(errors="replace")
            size = 4 if len(text) == math.prod(shape) else 2
            units = np.frombuffer(text.encode(_ENCODINGS[size]), f"<u{size}")
        return text_of(units, shape, _ENCODINGS[units.itemsize])


def _name(data: memoryview) -> str:
    return bytes(data).partition(b"\0")[0].decode(errors="replace")
