"""Cuts a file of JSON values into chunks of whole lines, and parses them."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from replaycli.errors import InputError

FIRST_CHUNK_BYTES, CHUNK_BYTES = 1 << 19, 1 << 22
_NOT_SPACE = re.compile(r"[^\s\ufeff]")
# What may stand between values: comments, and the fence of a block in Markdown.
LONG_BYTES = 1 << 24
# The least that Python takes for a list or a dict, and for each item.
CONTAINER_BYTES, ITEM_BYTES = 56, 8
REMARK = re.compile(r"(?://|#|```).*")
# What is left of a number or a word where a file was cut.
_STUMP = re.compile(r"[-+.\w\\]*[\s\0]*")


class RepeatedKeys(dict[str, Any]):
    """An object in which a key comes twice. As a dict it has the last value of each, and `pairs` has all."""

    pairs: list[tuple[str, Any]]


@dataclass(frozen=True)
class Values:
    """Values that follow each other in a file, with the number of the line on which each starts."""

    items: list[Any]
    lines: Sequence[int]

    def name_of(self, row: int) -> str:
        return f"line {self.lines[row]:,}"


class JsonText:
    """A file's text, a chunk of UTF-8 at a time. Whoever parses a chunk in another way adds its lines to `line`."""

    def __init__(self, pieces: Iterator[bytes], check_size: Callable[[int], None]) -> None:
        """`check_size` may refuse the memory that a long stretch of text would take as Python's values."""
        self._pieces, self._unread, self._check_size = pieces, bytearray(), check_size
        self.line = 1
        """The number of the present chunk's first line."""
        self.first_remark = 0
        """The line of the first comment that was skipped, if any."""
        self.size = 0
        self._carried = b""

    def chunks(self) -> Iterator[bytes]:
        while chunk := self._carried + self._read(CHUNK_BYTES if self.size > FIRST_CHUNK_BYTES else FIRST_CHUNK_BYTES):
            self._carried = b""
            yield chunk

    def skip_line(self) -> None:
        self._read(0)
        self.line += 1

    def parse(self, chunk: bytes) -> Values:
        """The values in a chunk. One that goes on past its end is left for the next, unless it is the first."""
        text = chunk.decode()
        lines, first = text.rstrip().split("\n"), self.line
        numbers = [number for number, line in enumerate(lines, first) if line and not line.isspace()]
        if len(numbers) > 1:
            filled = lines if len(numbers) == len(lines) else [lines[number - first] for number in numbers]
            try:
                items = json.loads("[{}]".format("\n,".join(filled)))
            except ValueError:
                items = []
            if len(items) == len(numbers):
                self.line += text.count("\n")
                return Values(items, numbers)
        del lines
        return self._one_by_one(text)

    def _one_by_one(self, text: str) -> Values:
        """The careful way, for values that share a line or span several, and to find a fault."""
        decoder, items, lines = json.JSONDecoder(object_pairs_hook=_as_object), list[Any](), list[int]()
        start = end = 0
        while found := _NOT_SPACE.search(text, end):
            self.line, start = self.line + text.count("\n", start, found.start()), found.start()
            if remark := REMARK.match(text, start):
                end, self.first_remark = remark.end(), self.first_remark or self.line
                continue
            try:
                value, end = decoder.raw_decode(text, start)
            except json.JSONDecodeError as error:
                is_open = not _NOT_SPACE.search(text, error.pos)
                if is_open and items:
                    self._carried = text[start:].encode()
                    return Values(items, lines)
                if is_open and (more := self._read(15 * (len(text) - start))):
                    text, start, end = text[start:] + more.decode(), 0, 0
                    continue
                raise self._fault(text, start, error) from error
            except ValueError as error:
                raise InputError(f"line {self.line:,} of its JSON can't be read: {error}") from error
            items.append(value)
            lines.append(self.line)
        self.line += text.count("\n", start)
        return Values(items, lines)

    def _fault(self, text: str, start: int, error: json.JSONDecodeError) -> InputError:
        line = self.line + text.count("\n", start, min(error.pos, len(text.rstrip())))
        is_last = "\n" not in text[error.pos :].rstrip() and not self._read(1).strip()
        if is_last and (error.msg.startswith("Unterminated") or _STUMP.fullmatch(text, error.pos)):
            advice = "; remove that line to read the rest" if line == self.line > 1 else ""
            return InputError(f"its JSON is cut short in line {line:,}, which is the last{advice}")
        cause = f"{error.msg.removesuffix(' at')}, at column {error.colno:,}"
        return InputError(f"it starts as JSON, but does not go on as JSON in line {line:,}: {cause}")

    def _read(self, size: int) -> bytes:
        """At least `size` bytes, up to the end of a line or of the file."""
        unread, searched = self._unread, size
        while not (end := unread.find(b"\n", searched) + 1) and (piece := next(self._pieces, None)) is not None:
            searched = max(size, len(unread))
            unread += piece
        if (end or len(unread)) > LONG_BYTES:
            containers = unread.count(b"[") + unread.count(b"{")
            self._check_size(CONTAINER_BYTES * containers + ITEM_BYTES * unread.count(b","))
        chunk = bytes(memoryview(unread)[: end or None])
        del unread[: len(chunk)]
        self.size += len(chunk)
        return chunk


def _as_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) == len(pairs):
        return members
    repeated = RepeatedKeys(members)
    repeated.pairs = pairs
    return repeated
