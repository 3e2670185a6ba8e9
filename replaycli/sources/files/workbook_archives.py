"""Checks a zipped workbook before calamine reads it: that its parts are sound, and how much memory it would take."""

import re
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from xml.parsers import expat

from replaycli.errors import InputError
from replaycli.sources.files.folders import UnknownFormatError
from replaycli.sources.files.spool import Spool

# What calamine takes for each cell between the first and the last, empty or not. Each also has a copy of its text.
CELL_BYTES = 32
# Shorter texts are not worth a pass to count their copies.
LONG_TEXT_BYTES = 1000
SHARED_TEXTS, ODS_SHEETS = "xl/sharedStrings.xml", "content.xml"


def check_archive(path: Path, spool: Spool) -> None:
    """Raises InputError if it is damaged, or past the `expansion` limit."""
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
            if not any(name.startswith("xl/") or name == ODS_SHEETS for name in names):
                raise UnknownFormatError("it is a document, but not a workbook")
            spool.check_size(sum(entry.file_size for entry in archive.infolist()))
            # calamine does without a part that it can't find, and without the styles a date is a number.
            if damaged := archive.testzip():
                raise zipfile.BadZipFile(f"its part {damaged!r} is not as it was written")
            if ODS_SHEETS in names:
                spool.check_size(_OdsSize().of(archive))
            long_texts = _long_texts(archive) if SHARED_TEXTS in names else {}
            for name in filter(re.compile(r"xl/worksheets/[^/]+\.xml").fullmatch, names):
                spool.check_size(CELL_BYTES * _area(archive, name) + _text_bytes(archive, name, long_texts))
    except (zipfile.BadZipFile, zlib.error, expat.ExpatError, EOFError, OSError, RuntimeError, ValueError) as error:
        raise InputError(f"it is a damaged workbook: {error}") from error


def _pieces(archive: zipfile.ZipFile, name: str, end: bytes) -> Iterator[bytes]:
    """A part's XML, cut only after the tag `end`."""
    rest = bytearray()
    with archive.open(name) as part:
        while chunk := part.read(1 << 20):
            head, tag, tail = chunk.rpartition(end)
            if tag:
                yield bytes(rest) + head + tag
                rest.clear()
            rest += tail
    yield bytes(rest)


def _area(archive: zipfile.ZipFile, name: str) -> int:
    """The cells from A1 to the farthest row and column that have a value."""
    rows, letters = 0, {b"A"}
    for piece in _pieces(archive, name, b"row>"):
        found = re.findall(rb' r="([A-Z]{1,3})(\d{1,10})"[^<>/]*>', piece)
        letters.update(column for column, _ in found)
        rows = max([rows, *(int(row) for _, row in found[-1:])])
    last = max(letters, key=lambda column: (len(column), column))
    return rows * sum((letter - ord("A") + 1) * 26**place for place, letter in enumerate(reversed(last)))


def _long_texts(archive: zipfile.ZipFile) -> dict[bytes, int]:
    """The sizes of the long texts that cells share, by the numbers that the cells hold."""
    pieces = _pieces(archive, SHARED_TEXTS, b"</si>")
    sizes = (len(text) for piece in pieces for text in re.split(rb"<si\b", piece)[1:])
    return {b"%d" % number: size for number, size in enumerate(sizes) if size > LONG_TEXT_BYTES}


def _text_bytes(archive: zipfile.ZipFile, name: str, long_texts: dict[bytes, int]) -> int:
    pieces = _pieces(archive, name, b"row>") if long_texts else ()
    return sum(long_texts.get(one, 0) for piece in pieces for one in re.findall(rb' t="s"[^<>]*><v>(\d+)', piece))


class _OdsSize:
    """The bytes that all sheets take. A row or a cell may say that it is repeated, any number of times."""

    def __init__(self) -> None:
        self._bytes = self._row = self._column = self._height = self._width = 0
        self._rows = self._copies = 1

    def of(self, archive: zipfile.ZipFile) -> int:
        parser = expat.ParserCreate()
        parser.StartElementHandler, parser.CharacterDataHandler = self._start, self._add_text
        with archive.open(ODS_SHEETS) as part:
            parser.ParseFile(part)
        self._start("table:table", {})
        return self._bytes

    def _start(self, tag: str, attributes: dict[str, str]) -> None:
        if tag == "table:table":
            self._bytes += CELL_BYTES * self._height * self._width
            self._row = self._height = self._width = 0
        elif tag == "table:table-row":
            self._rows = abs(int(attributes.get("table:number-rows-repeated", 1)))
            self._row, self._column = self._row + self._rows, 0
        elif tag.endswith("table-cell"):
            columns = abs(int(attributes.get("table:number-columns-repeated", 1)))
            self._column, self._copies = self._column + columns, 0
            # Empty cells often fill the rest of a sheet, and calamine leaves those out.
            if "office:value-type" in attributes:
                self._height, self._width = self._row, max(self._width, self._column)
                self._copies = self._rows * columns
                self._add_text(attributes.get("office:string-value", ""))

    def _add_text(self, text: str) -> None:
        self._bytes += len(text) * self._copies
