"""Reads small HDF5 groups and arrays straight from their headers, since HDF5 takes far longer to open each one.

Only what h5py writes by default is known here: version 1 headers, symbol tables, and arrays without filters. Whatever
differs from that in any way raises `UnusualError`, and is left for HDF5 to read or to refuse.
"""

import math
import os
from collections.abc import Iterator
from functools import lru_cache
from io import FileIO
from itertools import product
from operator import mod
from struct import Struct
from struct import error as StructError
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from replaycli.errors import InputError
from replaycli.schema import Array

Shape: TypeAlias = tuple[int, ...]

# The kinds of messages in a header.
NIL, SPACE, TYPE, OLD_FILL, FILL, LAYOUT, ATTRIBUTE, CONTINUATION, SYMBOLS, TIME = 0, 1, 3, 4, 5, 8, 12, 16, 17, 18
# The flags of a message that say only whether it may change or be shared.
HARMLESS_FLAGS = 0b101
SCALAR_SPACE = b"\x01" + bytes(7)
CONTIGUOUS, CHUNKED = b"\x03\x01", b"\x03\x02"
NO_SIBLINGS, NONE_FREE = b"\xff" * 16, 1
MOST_HEADER_BYTES = 1 << 16
MOST_CHILDREN = 64
TEXT_REFERENCE = np.dtype([("size", "<u4"), ("heap", "<u8"), ("number", "<u4")])
"""What an array of strings holds for each. The text lies in a global heap."""

_HEADER, _MESSAGE, _PAIR = Struct("<HHII4x"), Struct("<HHB3x"), Struct("<QQ")
_NODE, _HEAP, _SYMBOL, _ATTRIBUTE = Struct("<6sH16s"), Struct("<8sQQQ"), Struct("<QQI20x"), Struct("<HHHH")
_HEAP_ITEM = Struct("<H6xQ")
_numbers = lru_cache(256)(Struct)


class UnusualError(Exception):
    """This is not laid out in the one way that is known here. It may be sound or damaged."""


class Attribute(NamedTuple):
    name: bytes
    type: bytes | None
    """HDF5's description of its type, if it holds a single value."""
    data: bytes


class GroupHeader(NamedTuple):
    members: dict[bytes, int]
    """The address of each one's header, in the order of the names."""
    attributes: list[Attribute]


class ArrayHeader(NamedTuple):
    type: tuple[bytes, ...]
    """HDF5's description of its type and its fill value."""
    itemsize: int
    shape: Shape
    chunk: Shape
    addresses: Shape
    """Of its chunks, in C order. All are there, and lie inside the file."""


class HeaderReader:
    """For a file with no user block, and with addresses and lengths of 8 bytes."""

    def __init__(self, file: FileIO, size: int) -> None:
        self._file, self._size = file, size
        self._heap = lru_cache(4)(self._read_heap)

    def header(self, address: int) -> GroupHeader | ArrayHeader:
        try:
            messages, attributes = self._messages(address)
            if messages.keys() == {SYMBOLS}:
                members = self._members(*_PAIR.unpack(messages[SYMBOLS]))
                return GroupHeader(members, sorted(map(_attribute, attributes), key=lambda one: one.name))
            _require(not attributes)
            return self._array(messages)
        except (StructError, LookupError, OverflowError, ValueError) as error:
            raise UnusualError from error

    def texts(self, references: Array) -> Array:
        """The strings that some `TEXT_REFERENCE`s stand for, as an array of bytes objects."""
        try:
            texts = [self._heap(heap)[number] for _, heap, number in references.reshape(-1).tolist()]
        except (StructError, LookupError) as error:
            raise UnusualError from error
        _require(list(map(len, texts)) == references["size"].reshape(-1).tolist())
        return np.array(texts, object).reshape(references.shape)

    def read(self, address: int, size: int) -> bytes:
        data = os.pread(self._file.fileno(), size, address)
        if len(data) < size:
            raise InputError("it changed while it was read")
        return data

    def _structure(self, address: int, size: int) -> bytes:
        _require(size <= MOST_HEADER_BYTES and address + size <= self._size)
        return self.read(address, size)

    def _messages(self, address: int) -> tuple[dict[int, bytes], list[bytes]]:
        """A header's messages by kind, and its attributes."""
        version, count, links, size = _HEADER.unpack(self._structure(address, _HEADER.size))
        _require(version == 1 and links == 1)
        messages, attributes, blocks = dict[int, bytes](), [], [(address + _HEADER.size, size)]
        while blocks:
            block, place = self._structure(*blocks.pop()), 0
            while place < len(block):
                kind, size, flags = _MESSAGE.unpack_from(block, place)
                place, count = place + _MESSAGE.size + size, count - 1
                if flags & ~HARMLESS_FLAGS or size % 8 or place > len(block) or count < 0 or kind in messages:
                    raise UnusualError
                if kind == ATTRIBUTE:
                    attributes.append(block[place - size : place])
                elif kind == CONTINUATION:
                    blocks.append(_PAIR.unpack_from(block, place - size))
                elif kind not in (NIL, TIME):
                    messages[kind] = block[place - size : place]
        _require(count == 0)
        return messages, attributes

    def _leaf(self, address: int, signature: bytes, key_size: int) -> bytes:
        """The keys and the children of a B-tree that is a single node."""
        found, count, siblings = _NODE.unpack(self._structure(address, _NODE.size))
        _require(found == signature and count <= MOST_CHILDREN and siblings == NO_SIBLINGS)
        return self._structure(address + _NODE.size, count * (key_size + 8) + key_size)

    def _members(self, tree: int, heap: int) -> dict[bytes, int]:
        signature, size, free, address = _HEAP.unpack(self._structure(heap, _HEAP.size))
        _require(signature == b"HEAP\0\0\0\0")
        names, members, name = self._structure(address, size), {}, b""
        if free != NONE_FREE:
            following, room = _PAIR.unpack_from(names, free)
            _require(following == NONE_FREE and 0 < room <= size - free)
        # The first key is the empty name, and each other is the last name in the node before it.
        leaf = self._leaf(tree, b"TREE\0\0", 8)
        _require(leaf[:8] == bytes(8) and not names[0])
        for node, last in _PAIR.iter_unpack(leaf[8:]):
            head = self._structure(node, 8)
            _require(head[:6] == b"SNOD\x01\0" and 0 < head[6] <= MOST_CHILDREN and not head[7])
            for start, header, cached in _SYMBOL.iter_unpack(self._structure(node + 8, head[6] * _SYMBOL.size)):
                previous, name = name, names[start : names.index(0, start)]
                # Above 1, the entry is a soft link.
                _require(previous < name != b"." and b"/" not in name and cached <= 1)
                members[name] = header
            _require(start == last)
        return members

    def _read_heap(self, address: int) -> dict[int, bytes]:
        """The items of a global heap that could be text, by number."""
        head = self._structure(address, _PAIR.size)
        _require(head.startswith(b"GCOL\x01"))
        heap, place, items = self._structure(address, _PAIR.unpack(head)[1]), len(head), {}
        while len(heap) - place >= _HEAP_ITEM.size:
            number, size = _HEAP_ITEM.unpack_from(heap, place)
            # Item 0 is the free space at the end.
            if not number:
                _require(place + size == len(heap))
                break
            start = place + _HEAP_ITEM.size
            place = start + _padded(size)
            _require(place <= len(heap) and number not in items)
            items[number] = heap[start : start + size]
        return {number: item for number, item in items.items() if 0 not in item}

    def _array(self, messages: dict[int, bytes]) -> ArrayHeader:
        space, layout = messages.pop(SPACE), messages.pop(LAYOUT)
        _require(TYPE in messages and messages.keys() <= {TYPE, FILL, OLD_FILL})
        shape, itemsize = _shape(space), int.from_bytes(messages[TYPE][4:8], "little")
        if layout.startswith(CONTIGUOUS):
            address, size = _PAIR.unpack_from(layout, 2)
            _require(size == itemsize * math.prod(shape))
            chunk, addresses = shape, tuple[int, ...]([address])
        else:
            _require(layout.startswith(CHUNKED) and layout[2] == len(shape) + 1)
            tree, *sizes, own_itemsize = _numbers(f"<Q{layout[2]}I").unpack_from(layout, 3)
            _require(own_itemsize == itemsize > 0 and 0 not in sizes)
            chunk, size = tuple(sizes), itemsize * math.prod(sizes)
            addresses = self._chunks(tree, shape, chunk, itemsize)
        _require(max(addresses) + size <= self._size)
        return ArrayHeader(tuple(messages.values()), itemsize, shape, chunk, addresses)

    def _chunks(self, tree: int, shape: Shape, chunk: Shape, itemsize: int) -> Shape:
        entry, size, addresses = _numbers(f"<II{len(shape) + 2}Q"), itemsize * math.prod(chunk), []
        leaf = self._leaf(tree, b"TREE\x01\0", entry.size - 8) + bytes(8)
        *entries, end = entry.iter_unpack(leaf)
        _require(len(entries) == math.prod(-(-whole // part) for whole, part in zip(shape, chunk, strict=True)))
        _require(not any(map(mod, end[2:-1], (*chunk, itemsize))))
        for found, corner in zip(entries, _corners(shape, chunk), strict=True):
            # The zeros are the filters that were skipped, and the place within a value.
            _require(found[:-1] == (size, 0, *corner, 0) and found[2:-1] < end[2:-1])
            addresses.append(found[-1])
        return tuple(addresses)


class StoredArray:
    """The column that a header describes."""

    __slots__ = ("_addresses", "_chunk", "_reader", "dtype", "shape")

    def __init__(self, reader: HeaderReader, header: ArrayHeader, dtype: np.dtype[Any]) -> None:
        self._reader, self._chunk, self._addresses = reader, header.chunk, header.addresses
        self.dtype, self.shape = dtype, header.shape

    def __getitem__(self, rows: slice, /) -> Array:
        start, stop, _ = rows.indices(self.shape[0])
        found = np.empty((max(stop - start, 0), *self.shape[1:]), self.dtype)
        if self._chunk == self.shape:
            found[...] = self._rows_of(self._addresses[0], start, len(found))
            return found
        for address, (top, *corner) in zip(self._addresses, _corners(self.shape, self._chunk), strict=True):
            first, last = max(start, top), min(stop, top + self._chunk[0])
            if first < last:
                across = (slice(low, low + size) for low, size in zip(corner, self._chunk[1:], strict=True))
                part = found[(slice(first - start, last - start), *across)]
                # A chunk at the edge reaches beyond the array.
                part[...] = self._rows_of(address, first - top, last - first)[tuple(map(slice, part.shape))]
        return found

    def _rows_of(self, chunk: int, first: int, count: int) -> Array:
        size = math.prod(shape := self._chunk[1:]) * self.dtype.itemsize
        return np.ndarray((count, *shape), self.dtype, self._reader.read(chunk + first * size, count * size))


def _require(condition: bool) -> None:
    if not condition:
        raise UnusualError


def _padded(size: int) -> int:
    return (size + 7) // 8 * 8


def _corners(shape: Shape, chunk: Shape) -> Iterator[Shape]:
    return product(*map(range, (0,) * len(shape), shape, chunk))


@lru_cache(1024)
def _shape(space: bytes) -> Shape:
    """Of an array that has values, and at least one axis."""
    version, axes, has_limits = space[:3]
    _require(version == has_limits == 1 and 0 < axes <= 32)
    sizes = _numbers(f"<{2 * axes}Q").unpack(space[8:])
    _require(all(0 < size <= limit for size, limit in zip(sizes[:axes], sizes[axes:], strict=True)))
    return sizes[:axes]


def _attribute(message: bytes) -> Attribute:
    version, name_size, type_size, space_size = _ATTRIBUTE.unpack_from(message)
    type_start = _ATTRIBUTE.size + _padded(name_size)
    space_start = type_start + _padded(type_size)
    data_start = space_start + space_size
    name = message[_ATTRIBUTE.size : message.index(0, _ATTRIBUTE.size)]
    _require(version == 1 and len(name) == name_size - 1 > 0)
    is_scalar = message[space_start:data_start] == SCALAR_SPACE
    return Attribute(name, message[type_start : type_start + type_size] if is_scalar else None, message[data_start:])
