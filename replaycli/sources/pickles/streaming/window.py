"""A stretch of a pickle in memory, without the frames that protocols 4 and 5 put between any two opcodes."""

from bisect import bisect_left, bisect_right
from functools import cached_property

import numpy as np

from replaycli.schema import Array
from replaycli.sources.pickles.opcodes import LENGTH_BYTES
from replaycli.sources.pickles.stored import StoredBytes
from replaycli.sources.pickles.streaming.machine import ARGUMENT_BYTES, FRAME, LINES, STOP

_FRAME_BYTES = 9
# Zeros, which are no opcode, so that a word or a number's text can be read at any place.
PADDING = 64
# Outside frames there are only large values and a pickle's first and last opcodes, unless it has no frames.
_MOST_UNFRAMED = 8

# By opcode: the bytes before its argument, the argument's size if that is fixed, and else the mask of its length.
_HEADS = np.array([1 + LENGTH_BYTES.get(code, 0) for code in range(256)])
_SIZES = np.array([max(ARGUMENT_BYTES.get(code, 0), 0) for code in range(256)])
_LENGTH_MASKS = np.array([(1 << 8 * LENGTH_BYTES.get(code, 0)) - 1 for code in range(256)], np.uint64)
_IS_LINE = np.isin(np.arange(256), list(LINES))


class Frames:
    """Finds the frames by hopping from one to the next. A false length is noticed only by whoever parses a window."""

    def __init__(self, data: StoredBytes) -> None:
        self._data, self._next, self._unframed = data, 0, 0
        self._found: list[int] = []

    def between(self, start: int, block: Array) -> list[int]:
        """Those that begin in `block`, which was read at `start`. No later call may have an earlier start."""
        while self._next < start + len(block) and self._unframed < _MOST_UNFRAMED:
            head = block[self._next - start :][:_FRAME_BYTES].tobytes() if self._next >= start else b""
            head = head if len(head) == _FRAME_BYTES else bytes(self._data[self._next : self._next + _FRAME_BYTES])
            code, self._unframed = head[0], 0 if head[0] in (FRAME, STOP) else self._unframed + 1
            width = _FRAME_BYTES - 1 if code == FRAME else LENGTH_BYTES.get(code, 0)
            self._found += [self._next] * (code == FRAME)
            self._next += 1 + width + (int.from_bytes(head[1 : 1 + width], "little") if width else int(_SIZES[code]))
        del self._found[: bisect_left(self._found, start)]
        return self._found[: bisect_left(self._found, start + len(block))]


class Window:
    """Up to `size` bytes from the opcode at `start`. A position counts in the file, and a place in the window."""

    def __init__(self, data: StoredBytes, frames: Frames, start: int, size: int) -> None:
        block = data[start : start + size].read()
        self.start, self.stop, self._frames = start, start + len(block), frames.between(start, block)
        ends = [frame - start for frame in self._frames]
        starts = [0, *(end + _FRAME_BYTES for end in ends)]
        parts = [block[first:end] for first, end in zip(starts, [*ends, len(block)], strict=True)]
        self.codes = np.concatenate([*parts, np.zeros(PADDING, np.uint8)])
        self.size = len(self.codes) - PADDING
        self.words: Array = np.ndarray(len(self.codes) - 7, "<u8", self.codes, strides=(1,))
        """The eight bytes from each place on."""
        self.cuts = [end - _FRAME_BYTES * number for number, end in enumerate(ends)]
        """The places from which a frame was taken."""

    def place_of(self, position: int) -> int:
        return position - self.start - _FRAME_BYTES * bisect_left(self._frames, position)

    def position_of(self, place: int) -> int:
        """That of an opcode, or of the frame before it."""
        return self.start + place + _FRAME_BYTES * bisect_right(self.cuts, place - 1)

    def positions_of(self, places: Array) -> Array:
        return np.asarray(self.start + places + _FRAME_BYTES * np.searchsorted(self.cuts, places))

    def arguments(self, places: Array) -> tuple[Array, Array, Array]:
        """For the opcodes at `places`: where their arguments start and stop, and where they end, even past `size`."""
        codes = self.codes[places].astype(np.intp)
        starts = places + _HEADS[codes]
        lengths = np.minimum(self.words[places + 1] & _LENGTH_MASKS[codes], np.uint64(self.size)).astype(np.int64)
        stops = starts + _SIZES[codes] + lengths
        if not (is_line := _IS_LINE[codes]).any():
            return starts, stops, stops
        stops = np.where(is_line, self._newlines[np.searchsorted(self._newlines, places)], stops)
        return starts, stops, stops + is_line

    def pieces(self, starts: Array, stops: Array) -> list[bytes]:
        data = self._as_bytes
        return [data[start:stop] for start, stop in zip(starts.tolist(), stops.tolist(), strict=True)]

    @cached_property
    def _as_bytes(self) -> bytes:
        return self.codes.tobytes()

    @cached_property
    def _newlines(self) -> Array:
        return np.append(np.flatnonzero(self.codes == ord("\n")), self.size)
