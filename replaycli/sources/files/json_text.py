"""Cuts a file of JSON values into chunks of whole lines, and parses them."""

import io
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from replaycli.errors import InputError
from replaycli.sources.files.opened import File

FIRST_CHUNK_BYTES, CHUNK_BYTES = 1 << 19, 1 << 22
_NOT_SPACE = re.compile(r"[^\s\ufeff]")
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
    """A file's text, a chunk of UTF-8 at a time. Each chunk that is taken must be either parsed or skipped."""

    def __init__(self, file: File, encoding: str) -> None:
        self._stream, self._encoding = file.stream, encoding
        self._decoded = None if encoding in ("utf-8", "utf-8-sig") else io.TextIOWrapper(file.stream, encoding)
        self.line = 1
        """The number of the present chunk's first line."""
        self.size = 0
        self._carried = b""

    def chunks(self) -> Iterator[bytes]:
        while chunk := self._carried + self._read(CHUNK_BYTES if self.size else FIRST_CHUNK_BYTES):
            self._carried = b""
            yield chunk

    def parse(self, chunk: bytes) -> Values:
        """The values in a chunk. One that goes on past its end is left for the next, unless it is the first."""
        text = self._text_of(chunk)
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
            try:
                value, end = decoder.raw_decode(text, start)
            except json.JSONDecodeError as error:
                is_open = not _NOT_SPACE.search(text, error.pos)
                if is_open and items:
                    self._carried = text[start:].encode()
                    return Values(items, lines)
                if is_open and (more := self._read(15 * (len(text) - start))):
                    text, start, end = text[start:] + self._text_of(more), 0, 0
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
        if self._decoded is None:
            chunk = self._stream.read(size) + self._stream.readline()
        else:
            try:
                chunk = (self._decoded.read(size) + self._decoded.readline()).encode()
            except UnicodeError as error:
                raise self._misspelled(self.line, "in or after") from error
        self.size += len(chunk)
        return chunk

    def _text_of(self, chunk: bytes) -> str:
        try:
            return chunk.decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise self._misspelled(self.line + chunk.count(b"\n", 0, error.start), "in") from error

    def _misspelled(self, line: int, where: str) -> InputError:
        return InputError(f"its JSON is not {self._encoding} {where} line {line:,}; --pin encoding=NAME gives another")


def _as_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) == len(pairs):
        return members
    repeated = RepeatedKeys(members)
    repeated.pairs = pairs
    return repeated
