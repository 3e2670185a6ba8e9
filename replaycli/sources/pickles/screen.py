"""Stands between a file and the unpickler, which gets no opcode that has not been checked first."""

import io
import pickle
from collections.abc import Iterator
from typing import IO, Any

from replaycli.sources.pickles.budget import count_bytes, require_memory
from replaycli.sources.pickles.opcodes import (
    CALLS,
    JOBLIB_MODULE,
    LENGTH_BYTES,
    OPCODES,
    PERSISTENT_IDS,
    RESAVE,
    call,
    run_pattern,
)
from replaycli.sources.pickles.stand_ins import UnsupportedError

_FIRST_BLOCK_BYTES = 1 << 10
_BLOCK_BYTES = 1 << 17
_LOWEST_MEMO_LIMIT = 1 << 20
_LARGE_VALUE_BYTES = 1 << 24
# More than any opcode takes, apart from the text or data that it carries, and more than one that names joblib.
_OPCODE_BYTES = 64
_INTERCEPTED_BUILD = pickle.BUILD + call(pickle.BUILD)  # the call may replace what was built
_UNSUPPORTED = {
    "PERSID": PERSISTENT_IDS,
    **dict.fromkeys(
        ("EXT1", "EXT2", "EXT4"), f"the pickle names classes by extension codes that only its writer knows; {RESAVE}"
    ),
    **dict.fromkeys(
        ("NEXT_BUFFER", "READONLY_BUFFER"), f"the pickle has out-of-band buffers, whose data is not in it; {RESAVE}"
    ),
}


class Screen:
    """Checks and rewrites the pickles in `stream`, each only once the unpickler asks for it."""

    def __init__(self, stream: IO[bytes]) -> None:
        self.protocol = 0
        self.first_fetch: int | None = None
        """The first memo index that the latest pickle referred to."""
        self._stream = stream
        self._data, self._at = b"", 0
        self._bytes_read = 0
        self._joblib = False
        self._memo_limit = _LOWEST_MEMO_LIMIT

    def open(self) -> IO[bytes]:
        """The screened opcodes, as a stream for the unpickler."""
        return io.BufferedReader(_IteratorStream(self._pieces()), _BLOCK_BYTES)

    def at_end(self) -> bool:
        return self._at == len(self._data) and not self._read_more()

    def restore_position(self) -> None:
        """Seek back over what was read ahead, to leave the stream just after the latest pickle."""
        self._stream.seek(self._at - len(self._data), io.SEEK_CUR)

    def read_raw(self, length: int) -> bytearray:
        """The bytes after the latest BUILD in a file of joblib's. The unpickler never sees them."""
        data = bytearray()
        for part in self._read_counted(length):
            data += part
        return data

    def _pieces(self) -> Iterator[bytes]:
        while True:
            self.protocol, self.first_fetch = 0, None
            yield from self._screen_pickle()

    def _screen_pickle(self) -> Iterator[bytes]:
        """The screened opcodes of one pickle, in pieces, up to its STOP."""
        output: list[bytes] = []
        while True:
            self._screen_runs(output)
            if self._data.startswith(pickle.STOP, self._at):
                self._at += 1
                yield b"".join(output) + pickle.STOP
                return
            if self._data.startswith(pickle.BUILD, self._at):
                # Only the unpickler knows whether raw bytes come next, so nothing more is screened until it asks.
                self._at += 1
                yield b"".join(output) + _INTERCEPTED_BUILD
                output = []
            elif len(self._data) - self._at < _OPCODE_BYTES and self._read_more():
                yield b"".join(output)
                output = []
            else:
                for part in self._screen_opcode():
                    output.append(part)
                    if self._at == len(self._data):  # a value may be far longer than a block
                        yield b"".join(output)
                        output = []

    def _screen_runs(self, output: list[bytes]) -> None:
        """Add harmless and intercepted opcodes to `output`, up to one that is cut short or needs a closer look."""
        pattern = run_pattern(self._memo_limit, self.first_fetch is not None, not self._joblib)
        for match in pattern.finditer(self._data, self._at):
            output.append(match[1])
            if not match[2]:
                self._at = match.end(1)
                return
            output.append(CALLS[match[2]])

    def _screen_opcode(self) -> Iterator[bytes]:
        """The next opcode, in parts: one that is rare, long, cut by the end of a block, or not to be passed on."""
        # A false alarm only slows the reading.
        self._joblib |= JOBLIB_MODULE.encode() in self._data[self._at : self._at + _OPCODE_BYTES]
        code = self._take(1)
        opcode = OPCODES.get(code[0])
        if opcode is not None and opcode.name in _UNSUPPORTED:
            raise UnsupportedError(_UNSUPPORTED[opcode.name])
        if opcode is None or opcode.arg is None:  # `_screen_runs` takes all others that have no argument
            raise ValueError(f"{code[0]:#04x} is not an opcode")
        if width := LENGTH_BYTES.get(code[0]):
            length = self._take(width)
            # The unpickler prints a stray error when it fails to make a bytearray.
            yield (pickle.BINBYTES8 if code == pickle.BYTEARRAY8 else code) + length
            yield from self._read_counted(int.from_bytes(length, "little"))
        elif opcode.name.endswith(("PUT", "GET")):
            yield code + self._memo_index(opcode.name, opcode.arg.n)
        elif opcode.name == "FRAME":
            self._take(opcode.arg.n)  # frames are optional, and rewriting would make their lengths false
        elif opcode.arg.n >= 0:
            argument = self._take(opcode.arg.n)
            self.protocol = argument[0] if code == pickle.PROTO else self.protocol
            yield code + argument
        else:
            yield code
            for _read_line in range(2 if code in (pickle.GLOBAL, pickle.INST) else 1):
                yield from self._read_line()

    def _memo_index(self, name: str, width: int) -> bytes:
        if width > 0:
            argument = self._take(width)
            index = int.from_bytes(argument, "little")
        else:
            argument = next(self._read_line())
            if not argument.endswith(b"\n"):
                raise EOFError if self.at_end() else ValueError("a value's number is too long")
            index = int(argument)
        if name.endswith("GET"):
            self.first_fetch = index if self.first_fetch is None else self.first_fetch
        elif index > self._memo_limit:  # the unpickler would fill 16 bytes for each index below it
            raise ValueError(f"a value in its first {self._bytes_read:,} bytes is numbered {index:,}")
        return argument

    def _read_counted(self, length: int) -> Iterator[bytes]:
        if length > _LARGE_VALUE_BYTES:
            require_memory(length)
        while length:
            part = self._take(min(length, self._available()))
            length -= len(part)
            yield part

    def _read_line(self) -> Iterator[bytes]:
        part = b""
        while not part.endswith(b"\n"):
            available, end = self._available(), self._data.find(b"\n", self._at)
            part = self._take(available if end < 0 else end + 1 - self._at)
            yield part

    def _available(self) -> int:
        if self.at_end():
            raise EOFError
        return len(self._data) - self._at

    def _take(self, count: int) -> bytes:
        start, self._at = self._at, self._at + count
        if self._at > len(self._data):
            raise EOFError
        return self._data[start : self._at]

    def _read_more(self) -> bool:
        block = self._stream.read(min(max(self._bytes_read, _FIRST_BLOCK_BYTES), _BLOCK_BYTES))
        self._data, self._at = self._data[self._at :] + block, 0
        self._bytes_read += len(block)
        count_bytes(len(block))
        while self._memo_limit < self._bytes_read // 4:  # a put takes five bytes, which bounds an honest one's index
            self._memo_limit *= 4
        return bool(block)


class _IteratorStream(io.RawIOBase):
    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces = filter(None, pieces)
        self._pending = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        pending = self._pending or memoryview(next(self._pieces, b""))
        piece, self._pending = pending[: len(buffer)], pending[len(buffer) :]
        buffer[: len(piece)] = piece
        return len(piece)
