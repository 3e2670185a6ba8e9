"""Recognises delimited text, such as CSV and TSV, and streams it a block of lines at a time."""

import os
import re
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import Any

import numpy as np

from replaycli.errors import InputError
from replaycli.sources.files.compression import stored_position
from replaycli.sources.files.csv_parsers import Parsed, quick_parser, regular_end, single_spaced
from replaycli.sources.files.dialects import LINE_END, SPACES, Dialect, Record
from replaycli.sources.files.folders import SideTableError
from replaycli.sources.files.headers import Header, find_header, is_blank
from replaycli.sources.files.opened import File
from replaycli.sources.files.text_columns import Texts
from replaycli.sources.files.text_encodings import is_text, rough_chunks, utf8_chunks
from replaycli.sources.files.text_tables import Batch, TextTable

USUAL_SEPARATORS, RARE_SEPARATORS = ",;\t|", " \x01\x1f^~"
TABLE_SUFFIXES = {".csv", ".tsv", ".tab", ".psv", ".part"}
# Prose, code and settings, some lines of which may look like a table.
OTHER_SUFFIXES = re.compile(
    r"\.(md|rst|tex|html?|xml|svg|css|js|ts|py|ipynb|r|m|jl|c|cc|cpp|h|java|rs|go|sh|bat|sql|ya?ml|toml|ini|cfg|gin)"
)
HEAD_BYTES = 1 << 16
HEAD_LINES = 100
LEAST_FIT, LEAST_UNNAMED_FIT = 0.7, 0.9
LONGEST_HEADING = 100
FIRST_BLOCK_BYTES = 1 << 15
# Each column of a block has its cost, so blocks grow with each this many columns.
WIDE, MOST_WIDENING = 600, 6
# Below this, importing a parser takes longer than doing without.
QUICK_BYTES = 1 << 18
MOST_CELL_BYTES = 1 << 24
MOST_THREADS = 4


def recognises(file: File) -> bool:
    if OTHER_SUFFIXES.fullmatch(file.path.suffix.lower()) and not file.loading.pins.get("separator"):
        return False
    return is_text(file) and _sniff(file, _head(file, rough_chunks(file))) is not None


def load(file: File) -> Any:
    """A `Frame`, or one array for a file that is only numbers."""
    if not file.loading.any_table:
        _, header = _sniff(file, _head(file, rough_chunks(file))) or (None, None)
        if not (header and (header.is_familiar or len(file.loading.named(header.cells)) > 1)):
            raise SideTableError
    if not (found := _sniff(file, _head(file, utf8_chunks(file)))):
        raise InputError("no table is left once its text is decoded; pass --pin encoding=NAME")
    dialect, header = found
    # A spreadsheet that writes decimal commas separates its cells by semicolons or tabs.
    custom = "" if dialect.separator in ";\t" else "point"
    table = TextTable(header, file.loading, file.path.name, custom=custom)
    stream = _Stream(file, dialect, table)
    return table.read(stream.batches, stream.advance)


def _head(file: File, chunks: Iterator[bytes]) -> str:
    """The first whole lines: enough of them to get well past comments and a pinned header."""
    data, lines, end = b"", -file.loading.pins.get("header", 0), 0
    for chunk in chunks:
        if len(data) > MOST_CELL_BYTES:
            return data[:end].decode()
        data += chunk
        for match in re.compile(LINE_END.pattern.encode()).finditer(data, end):
            lines, end = lines + (data[end] not in b"#\r\n"), match.end()
            if lines >= HEAD_LINES or (lines >= HEAD_LINES // 10 and end > HEAD_BYTES):
                return data[:end].decode()
    return data.decode()


def _sniff(file: File, head: str) -> tuple[Dialect, Header] | None:
    """The dialect in which the first lines make the best table, if they make one in any."""
    pins, has_suffix = file.loading.pins, not TABLE_SUFFIXES.isdisjoint(map(str.lower, file.path.suffixes))
    return _best_table(head, pins.get("separator", ""), pins.get("header", 0), has_suffix)


# Loading a file asks again what recognising it has asked.
@lru_cache(maxsize=1)
def _best_table(head: str, given: str, line: int, has_suffix: bool) -> tuple[Dialect, Header] | None:
    if stated := re.match(r'"?sep=(.)"?[,;\t]*(?=[\r\n])', head, re.IGNORECASE):
        head, given = head[stated.end() :], given or stated[1]
    is_named = bool(given or line or has_suffix)
    found = []
    # The last try is for a single column.
    for separators in [given] if given else (USUAL_SEPARATORS, RARE_SEPARATORS, ","):
        for dialect in _dialects(head, separators):
            header = find_header(dialect.records(head)[0], line)
            is_usual = bool(given) or dialect.separator in USUAL_SEPARATORS
            is_wide = header is not None and (header.width > 1) == (len(separators) > 1)
            if header and (given or is_wide) and _is_table(header, is_named=is_named, is_usual=is_usual):
                found.append((dialect, header))
        if any(header.fit >= LEAST_FIT and (header.line or header.values == 1) for _, header in found):
            break
    return max(found, key=lambda pair: _rank(pair[1]), default=None)


def _dialects(head: str, separators: str) -> Iterator[Dialect]:
    for separator in separators:
        if separator in head or len(separators) == 1:
            mark = re.escape(separator)
            quoted = "'" in head and re.search(rf"^'[^'\n]*'(?:{mark} ?'[^'\n]*')+\r?$", head, re.MULTILINE)
            yield (dialect := Dialect(separator, "'" if quoted else '"'))
            has_brackets = any(bracket in head for bracket in "[({")
            if has_brackets and re.search(rf"(?:^|{mark}) *[\w.]*[\[({{]+[^\])}}\n]*[{mark}\n]", head, re.MULTILINE):
                yield replace(dialect, bracketed=True)


def _is_table(header: Header, *, is_named: bool, is_usual: bool) -> bool:
    """Prose and logs can be split somehow too, so what the file's name and headings don't show, its rows must."""
    if is_usual and header.line and header.width > 1 and (is_named or (header.is_familiar and header.values)):
        return True
    if header.fit < (LEAST_FIT if is_named else LEAST_UNNAMED_FIT) or not (is_named or header.steps > 1):
        return False
    if not header.line:
        return header.values == 1 or (is_named and is_usual and header.width > 1)
    are_names = not any(len(cell) > LONGEST_HEADING or cell.endswith(":") for cell in header.cells)
    return are_names and header.values > (0 if is_usual or header.is_familiar else 0.5)


def _rank(header: Header) -> tuple[float, ...]:
    return (header.fit >= LEAST_FIT, header.is_familiar, header.values, header.line > 0, header.fit, header.width)


@dataclass(frozen=True)
class _Block:
    """Whole rows. If their quotes are irregular, finding where they end took splitting them into `records`."""

    data: bytes
    line: int
    records: list[Record] | None


class _Stream:
    """Passes over a file. A C parser takes the blocks that it can, a few ahead; the rest are split in Python."""

    def __init__(self, file: File, dialect: Dialect, table: TextTable) -> None:
        self._file, self._dialect, self._table = file, dialect, table
        self._parse = quick_parser() if file.compressed or file.loading.total_bytes > QUICK_BYTES else None
        self._size: int | None = None
        self._stored_share, self._block_bytes = 1.0, 0

    def advance(self, rows: int) -> None:
        self._file.loading.advance(rows, int(self._block_bytes * self._stored_share))

    def batches(self) -> Iterator[Batch]:
        threads = min(os.cpu_count() or 1, MOST_THREADS)
        ahead: deque[tuple[_Block, tuple[int, ...], Future[Parsed]]] = deque()
        with ThreadPoolExecutor(threads) as pool:
            for block in self._blocks():
                # The first rows show what the columns hold.
                if not self._parse or block.line <= self._table.header.start:
                    yield self._batch(block, None)
                    continue
                ahead.append((block, hints := self._table.hints, pool.submit(self._parsed, block, hints)))
                if len(ahead) > threads:
                    yield self._finished(*ahead.popleft())
            while ahead:
                yield self._finished(*ahead.popleft())

    def _parsed(self, block: _Block, hints: tuple[int, ...]) -> Parsed:
        if not self._parse or block.records is not None:
            return None
        is_spaced = self._dialect.separator == SPACES
        return self._parse(single_spaced(block.data, self._dialect) if is_spaced else block.data, self._dialect, hints)

    def _finished(self, block: _Block, hints: tuple[int, ...], parsed: Future[Parsed]) -> Batch:
        now = self._table.hints
        return self._batch(block, parsed.result() if hints == now else self._parsed(block, now))

    def _batch(self, block: _Block, columns: Parsed) -> Batch:
        @cache
        def records() -> list[Record]:
            return block.records or self._dialect.records(block.data.decode(), block.line)[0]

        self._block_bytes = len(block.data)
        if columns:
            rows = len(columns[0].codes) if isinstance(columns[0], Texts) else columns[0].shape[0]
            lines = cache(lambda: [line for line, cells in records() if not is_blank(cells)])
            batch = Batch(columns, rows, lambda row: lines()[row])
            if self._table.takes(batch):
                return batch
        return self._table.batch_of(records())

    def _blocks(self) -> Iterator[_Block]:
        rest, line = b"", 1
        for chunk, is_last in self._chunks():
            data = rest + chunk
            # A CR at the very end may be half of a CRLF.
            end = len(data) if is_last else (data.rfind(b"\n") + 1 or data.rfind(b"\r", 0, -2) + 1)
            records, regular = None, end and regular_end(data, end, self._dialect)
            if regular is None or (is_last and regular < end):
                final = is_last or len(rest) > MOST_CELL_BYTES
                records, unfinished = self._dialect.records(data[:end].decode(), line, final=final)
                regular = end - len(unfinished.encode())
            data, rest = data[:regular], data[regular:]
            if data:
                yield _Block(data, line, records)
                line += int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n"))) or data.count(b"\r")

    def _chunks(self) -> Iterator[tuple[bytes, bool]]:
        """Each with whether it is the last. A later pass ends where the first did, though the file may have grown."""
        size, width = 0, self._table.header.width
        first = max(FIRST_BLOCK_BYTES, FIRST_BLOCK_BYTES * width // WIDE)
        for chunk in utf8_chunks(self._file, min(width // WIDE + 1, MOST_WIDENING)):
            chunk = chunk if self._size is None else chunk[: self._size - size]
            if not size:
                self._stored_share = stored_position(self._file.stream) / max(len(chunk), 1)
                yield chunk[:first], False
            yield chunk if size else chunk[first:], False
            size += len(chunk)
        self._size = size
        yield b"", True
