"""Reads the global heaps in which HDF5 keeps strings and JPEG files. On one with a stretch of zeros, it loops for ever.

Damage raises OSError, as it does in h5py. A file that is laid out unlike ours is left to h5py.
"""

import functools
import os
import struct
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
        references = (_REFERENCE.unpack(_read(descriptor, offset, _REFERENCE.size)) for offset in offsets)
        for address in {address for _, address, _ in references if address}:
            _objects_in(descriptor, address)


def byte_strings(dataset: h5py.Dataset, numbers: list[int]) -> Iterator[bytes]:
    """These items, in rising order, of a dataset whose items are bytes of any length."""
    if (descriptor := _descriptor_of(dataset.file)) is None or not dataset.chunks or filters_of(dataset):
        yield from (item.tobytes() for item in (dataset[numbers] if numbers else ()))
        return
    chunk_at = functools.lru_cache(1)(lambda start: dataset.id.read_direct_chunk((start,))[1])
    heap_at = functools.lru_cache(1)(functools.partial(_objects_in, descriptor))
    for number in numbers:
        place = number % dataset.chunks[0]
        reference = chunk_at(number - place)[place * _REFERENCE.size :][: _REFERENCE.size]
        length, address, index = _REFERENCE.unpack(reference.ljust(_REFERENCE.size, b"\0"))
        if len(item := heap_at(address).get(index, b"")) != length:
            raise OSError(f"item {number} of {dataset.name[1:]} is not in its heap")
        yield bytes(item)


def _descriptor_of(file: h5py.File, stream: IO[bytes] | None = None) -> int | None:
    """None also for a file that is being written, since HDF5 may not have flushed its heaps."""
    creation = file.id.get_create_plist()
    if os.name != "posix" or file.mode != "r" or creation.get_sizes() != (8, 8) or creation.get_userblock():
        return None
    return stream.fileno() if stream else file.id.get_vfd_handle() if file.driver == "sec2" else None


def _objects_in(descriptor: int, address: int) -> dict[int, memoryview]:
    signature, size = _HEAP.unpack(_read(descriptor, address, _HEAP.size))
    if signature != _SIGNATURE:
        raise OSError(f"there is no heap at byte {address:,}")
    heap, place, objects = memoryview(_read(descriptor, address, size)), _HEAP.size, {}
    while place + _OBJECT.size <= size:
        index, length = _OBJECT.unpack_from(heap, place)
        start = place + _OBJECT.size
        # The size of the free space counts its header, and objects are padded to eight bytes.
        place = place + length if index == _FREE_SPACE else start + (length + 7) // 8 * 8
        if not start <= place <= size:
            raise OSError(f"the heap at byte {address:,} is broken")
        objects[index] = heap[start : start + length]
    return objects


def _read(descriptor: int, address: int, size: int) -> bytes:
    if address + size > os.fstat(descriptor).st_size:
        raise OSError(f"a heap at byte {address:,} reaches past the file's end")
    return os.pread(descriptor, size, address)
