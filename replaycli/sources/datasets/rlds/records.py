"""Reads TFRecord files of `tf.train.Example` messages, a part of a record at a time.

An episode may be larger than memory should hold, and the protobuf library parses only whole messages.
"""

import struct
from collections.abc import Collection, Iterator, Sequence
from io import BufferedReader
from itertools import islice
from pathlib import Path

import numpy as np

from replaycli.errors import InputError
from replaycli.schema import Array
from replaycli.sources.columns import Column, joined
from replaycli.sources.datasets.places import in_file
from replaycli.sources.files.change_detection import FileStamp
from replaycli.sources.files.opened import Loading, needed_library

# The kinds of list, by their numbers in a Feature message. One that is empty may have none.
ABSENT, EMPTY, STRINGS, FLOATS, INTEGERS = range(-1, 4)
KINDS = {STRINGS: "strings", FLOATS: "floats", INTEGERS: "integers"}
HEADER, CHECKSUM = struct.Struct("<QI"), struct.Struct("<I")
PIECE_BYTES, LONGEST_VARINT, LENGTH_DELIMITED = 1 << 18, 10, 2
INDEXED_RECORDS = 1024


class Records:
    """The records of some shards, numbered through. Making it reads each once, to verify it and find its `keys`."""

    def __init__(self, shards: Sequence[Path], keys: Collection[str], loading: Loading) -> None:
        self._shards, self._keys = shards, {key: number for number, key in enumerate(keys)}
        self._crc32c = needed_library("google_crc32c", "RLDS datasets").extend
        self._file: BufferedReader | None = None
        self._shard = -1
        self._places: tuple[int, list[list[list[int]]]] = (0, [])
        self.other_keys: dict[str, None] = {}
        """Those that records have besides the `keys`."""
        self.absences = dict.fromkeys(keys, 0)
        """How many records lack each key."""
        self.counts = [0] * len(shards)
        """How many records each shard has."""
        loading.spool.open_files.callback(self._close)
        loading.spool.watch.stamps += map(FileStamp, shards)
        loading.total_bytes = sum(shard.stat().st_size for shard in shards)
        loading.spool.read_bytes += loading.total_bytes
        places, index = self._scan(loading), list[Column]()
        while batch := list(islice(places, INDEXED_RECORDS)):
            index.append(loading.spool.keep(np.array(batch)))
        if not index:
            raise InputError("its shards hold no episodes")
        self._index, self._bounds = joined(index), np.cumsum([0, *self.counts])

    def __len__(self) -> int:
        return self._index.shape[0]

    def where(self, record: int) -> str:
        """A record's place, for a message."""
        shard = int(np.searchsorted(self._bounds, record, "right")) - 1
        return f"episode {record - self._bounds[shard]} of {self._shards[shard].name}"

    def strings(self, key: str, record: int) -> Iterator[bytes]:
        shard, start, stop = self._place(key, record, STRINGS)
        return (self._read(shard, first, last - first) for _, first, last in self._members(shard, start, stop))

    def numbers(self, key: str, record: int, *, are_floats: bool) -> Iterator[Array]:
        """A list of float32 or int64, in pieces."""
        shard, *place = self._place(key, record, FLOATS if are_floats else INTEGERS)
        for _, start, stop in self._members(shard, *place):
            while start < stop:
                data = self._read(shard, start, min(PIECE_BYTES, stop - start))
                values, size = (np.frombuffer(data, "<f4"), len(data)) if are_floats else _integers(data)
                start += size
                yield values

    def _place(self, key: str, record: int, kind: int) -> tuple[int, int, int]:
        first, places = self._places
        if not first <= record < first + len(places):
            # The columns of a block go over the same few records in turn.
            first, places = self._places = record, self._index[record : record + 16].tolist()
        shard, found, start, stop = places[record - first][self._keys[key]]
        if found not in (kind, EMPTY):
            raise InputError(f"it holds {KINDS.get(found, 'no list')}, where features.json calls for {KINDS[kind]}")
        return shard, start, stop

    def _scan(self, loading: Loading) -> Iterator[Array]:
        """For each record, (keys, 4): the shard, the kind of list, and the bytes at which that starts and stops."""
        for shard, path in enumerate(self._shards):
            start, size = 0, path.stat().st_size
            try:
                while start < size:
                    stop = self._verified_end(shard, start, size)
                    yield self._lists_in(shard, start + HEADER.size, stop)
                    self.counts[shard] += 1
                    loading.advance(1, stop - start)
                    start = stop + CHECKSUM.size
            except InputError as error:
                raise in_file(
                    path.name, InputError(f"{error}; fetch it again, or move it away to read the rest")
                ) from error

    def _verified_end(self, shard: int, start: int, size: int) -> int:
        """Where the message of the record at `start` ends."""
        stop = start + HEADER.size
        if stop <= size:
            length, checksum = HEADER.unpack(header := self._read(shard, start, HEADER.size))
            if _masked(self._crc32c(0, header[:8])) != checksum:
                raise InputError(f"it is damaged, or no TFRecord file: no record starts at byte {start:,}")
            stop += length
        if stop + CHECKSUM.size > size:
            raise InputError(f"it is truncated: it has {size:,} bytes, and episode {self.counts[shard]} needs more")
        checksum = 0
        for first in range(start + HEADER.size, stop, PIECE_BYTES):
            checksum = self._crc32c(checksum, self._read(shard, first, min(PIECE_BYTES, stop - first)))
        if CHECKSUM.pack(_masked(checksum)) != self._read(shard, stop, CHECKSUM.size):
            raise InputError(f"it is damaged: episode {self.counts[shard]} does not match its checksum")
        return stop

    def _lists_in(self, shard: int, start: int, stop: int) -> Array:
        places = [(shard, ABSENT, 0, 0)] * len(self._keys)
        for _, *features in self._members(shard, start, stop):
            for _, *entry in self._members(shard, *features):
                members = {number: (first, last) for number, first, last in self._members(shard, *entry)}
                first, last = members.get(1, (0, 0))
                if (key := self._read(shard, first, last - first).decode(errors="replace")) in self._keys:
                    places[self._keys[key]] = shard, *next(self._members(shard, *members.get(2, (0, 0))), (EMPTY, 0, 0))
                else:
                    self.other_keys[key] = None
        for key, place in zip(self._keys, places, strict=True):
            self.absences[key] += place[1] == ABSENT
        return np.array(places, np.int64)

    def _members(self, shard: int, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        """The number, start and stop of each field of a message. In an Example, all have a length."""
        while start < stop:
            head = self._read(shard, start, min(1 + LONGEST_VARINT, stop - start))
            length, size, byte = 0, 1, 0x80
            for byte in head[1:]:
                length, size = length | (byte & 0x7F) << 7 * (size - 1), size + 1
                if byte < 0x80:
                    break
            if head[0] & 0x87 != LENGTH_DELIMITED or byte >= 0x80 or start + size + length > stop:
                raise InputError(f"it is no tf.train.Example at byte {start:,}")
            yield head[0] >> 3, start + size, (start := start + size + length)

    def _read(self, shard: int, start: int, size: int) -> bytes:
        try:
            if self._file is None or shard != self._shard:
                self._close()
                self._file, self._shard = self._shards[shard].open("rb"), shard
            self._file.seek(start)
            data = self._file.read(size)
        except OSError as error:
            raise InputError(f"it can't be read: {error.strerror}") from error
        if len(data) < size:
            raise InputError("it changed while it was read")
        return data

    def _close(self) -> None:
        if self._file:
            self._file.close()
        self._file = None


def _masked(checksum: int) -> int:
    return ((checksum >> 15 | checksum << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _integers(data: bytes) -> tuple[Array, int]:
    """The whole varints at the start of some bytes, and how many bytes they take."""
    digits = np.frombuffer(data, np.uint8)
    if data.isascii():
        return digits.astype(np.int64), len(data)
    ends = np.flatnonzero(digits < 0x80)
    sizes = np.diff(ends, prepend=-1)
    if not len(ends) or sizes.max() > LONGEST_VARINT:
        raise InputError("its integers are damaged")
    values = digits[ends].astype(np.uint64)
    # Seven bits a byte, and the highest come last.
    for back in range(1, int(sizes.max())):
        values = np.where(sizes > back, values << np.uint64(7) | digits.take(ends - back, mode="clip") & 0x7F, values)
    return values.view(np.int64), int(ends[-1]) + 1
