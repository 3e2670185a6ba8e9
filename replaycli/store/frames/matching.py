"""Finds the frames that have come before: in the last row by their bytes, and further back by a digest."""

import hashlib
import mmap
from collections.abc import Callable, Sequence
from typing import TypeVar

DIGEST_BYTES, NUMBER_BYTES = 16, 8
ENTRY_BYTES = DIGEST_BYTES + NUMBER_BYTES
BUCKET_ENTRIES = 32
MOST_ENTRIES = 1 << 21

_Value = TypeVar("_Value")


def matched(
    frames: list[bytes], earlier: list[bytes], values: Sequence[_Value], make: Callable[[bytes], _Value]
) -> list[_Value]:
    """A value for each frame: that of an equal one among these or the `earlier`, which have `values`, or a new one."""
    known, found = earlier + frames, list(values)
    for frame in frames:
        place = known.index(frame)
        found.append(found[place] if place < len(found) else make(frame))
    return found[len(earlier) :]


class FrameIndex:
    """The numbers of a file's frames, by their SHA-256. It has a fixed size, and forgets some once that is full."""

    def __init__(self, expected: int | None) -> None:
        entries = MOST_ENTRIES if expected is None else min(2 * expected, MOST_ENTRIES)
        self._buckets = entries // BUCKET_ENTRIES + 1
        self._table = mmap.mmap(-1, self._buckets * BUCKET_ENTRIES * ENTRY_BYTES)

    def setdefault(self, pool: bytes, frame: bytes, number: int) -> int:
        """The number that this frame has in that pool. If none is known, it gets the given one."""
        sha = hashlib.sha256(pool + b"\0")
        sha.update(frame)
        digest = sha.digest()
        key, start = digest[:DIGEST_BYTES], int.from_bytes(digest[-8:], "little") % self._buckets * BUCKET_ENTRIES
        bucket = self._table[start * ENTRY_BYTES : (start + BUCKET_ENTRIES) * ENTRY_BYTES]
        # A match across two entries is as unlikely as two frames with one key.
        if (found := bucket.find(key)) >= 0:
            return int.from_bytes(bucket[found + DIGEST_BYTES : found + ENTRY_BYTES], "little")
        used = -(-len(bucket.rstrip(b"\0")) // ENTRY_BYTES)
        place = (start + (used if used < BUCKET_ENTRIES else number % BUCKET_ENTRIES)) * ENTRY_BYTES
        self._table[place : place + ENTRY_BYTES] = key + number.to_bytes(NUMBER_BYTES, "little")
        return number
