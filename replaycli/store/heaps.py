"""Reads the global heaps in which HDF5 keeps strings and JPEG files. On one with a stretch of zeros, it loops for ever.

Damage raises OSError, as it does in h5py. A file that is laid out unlike ours is left to h5py.
"""

import functools
import os
import struct
import sys
from collections.abc import Iterable, Iterator
from typing import IO

import h5py

from replaycli.store.codecs import filters_of

# A value's length, its heap's address, and its index in that heap.
_REFERENCE = struct.Struct("<IQI")
# A heap's signature and size; and an object's index and size.
_HEAP, _OBJECT = struct.Struct("<5s3xQ"), struct.Struct("<H6xQ")
_SIGNATURE = b"GCOL\x01"
_FREE_SPACE = 0


def check_heaps(datasets: Iterable[h5py.Dataset], stream: IO[bytes] | None = None) -> None:
    """Check the heaps of those datasets that are one string, before h5py reads them, perhaps through a `stream`."""
    strings = [one for one in datasets if one.shape == () and h5py.check_vlen_dtype(one.dtype)]
    if strings and (descriptor := _descriptor_of(strings[0].file, stream)) is not None:
        offsets = filter(None, (one.id.get_offset() for one in strings))
        references = (_unpacked(os.pread(descriptor, _REFERENCE.size, offset)) for offset in offsets)
        for address in {address for _, address, _ in references if address}:
            _object_in(_heap_at(descriptor, address), address, None)


def byte_strings(dataset: h5py.Dataset, numbers: list[int]) -> Iterator[bytes]:
    """These items, in rising order, of a dataset whose items are bytes of any length."""
    if (descriptor := _descriptor_of(dataset.file)) is None or not dataset.chunks or filters_of(dataset):
        yield from (item.tobytes() for item in (dataset[numbers] if numbers else ()))
        return
    chunk_at = functools.lru_cache(1)(lambda start: dataset.id.read_direct_chunk((start,))[1])
    heap_at = functools.lru_cache(1)(functools.partial(_heap_at, descriptor))
    (chunk_items,) = dataset.chunks
    for number in numbers:
        place = number % chunk_items
        reference = chunk_at(number - place)[place * _REFERENCE.size : (place + 1) * _REFERENCE.size]
        length, address, index = _unpacked(reference)
        if len(item := _object_in(heap_at(address), address, index)) != length:
            raise OSError(f"item {number} of {dataset.name[1:]} is not in its heap")
        yield item


def _unpacked(reference: bytes) -> tuple[int, ...]:
    return _REFERENCE.unpack(reference.ljust(_REFERENCE.size, b"\0"))


def _descriptor_of(file: h5py.File, stream: IO[bytes] | None = None) -> int | None:
    """None also for a file that is being written, since HDF5 may not have flushed its heaps."""
    creation = file.id.get_create_plist()
    if sys.platform == "win32" or file.mode != "r" or creation.get_sizes() != (8, 8) or creation.get_userblock():
        return None
    return stream.fileno() if stream else file.id.get_vfd_handle() if file.driver == "sec2" else None


def _heap_at(descriptor: int, address: int) -> bytes:
    end = os.fstat(descriptor).st_size
    signature, size = _HEAP.unpack(os.pread(descriptor, _HEAP.size, min(address, end)).ljust(_HEAP.size))
    if signature != _SIGNATURE or address + size > end:
        raise OSError(f"there is no heap at byte {address:,}")
    return os.pread(descriptor, size, address)


def _object_in(heap: bytes, address: int, wanted: int | None) -> bytes:
    """The object with this index. If there is none, the whole heap has been checked, and the result is empty."""
    start, size = _HEAP.size + _OBJECT.size, len(heap)
    while start <= size:
        index, length = _OBJECT.unpack_from(heap, start - _OBJECT.size)
        # The size of the free space counts its header, and objects are padded to eight bytes.
        end = start + length - _OBJECT.size if index == _FREE_SPACE else start + (length + 7 & ~7)
        if not start <= end <= size:
            raise OSError(f"the heap at byte {address:,} is broken")
        if index == wanted:
            return heap[start : start + length]
        start = end + _OBJECT.size
    return b""
