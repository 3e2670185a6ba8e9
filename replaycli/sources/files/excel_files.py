"""Recognises and loads workbooks: xlsx, xlsm, xlsb, xls and ods. A sheet is held in memory while it is read."""

import re
from collections.abc import Iterator
from datetime import date, time
from itertools import islice
from typing import Any

from replaycli.dtypes import EXACT_INTEGERS
from replaycli.errors import InputError
from replaycli.sources.files.dialects import Record
from replaycli.sources.files.folders import SideTableError, UnknownFormatError, Unread
from replaycli.sources.files.headers import Header, find_header
from replaycli.sources.files.opened import File, needed_library
from replaycli.sources.files.text_tables import Batch, TextTable
from replaycli.sources.files.workbook_archives import check_archive
from replaycli.sources.values import InOrder

OFFICE_MAGIC = b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1"
HEAD_ROWS = 100
BATCH_CELLS = 1 << 17
_AMBIGUOUS = re.compile(r"-?[1-9]\d{0,2}\.\d{3}")


def recognises(file: File) -> bool:
    """Other documents of an office suite start alike, and `load` turns them down."""
    parts = rb"PK\x03\x04.{26}(\[Content_Types\]\.xml|_rels/|docProps/|xl/|mimetype.*opendocument|META-INF/)"
    return file.head.startswith(OFFICE_MAGIC) or re.match(parts, file.head, re.DOTALL) is not None


def load(file: File) -> Any:
    """The one sheet that holds a table, or all of them by name. Sheets with the same columns are in order."""
    if not file.loading.any_table:
        raise SideTableError
    path = file.on_disk()
    if file.head.startswith(b"PK"):
        check_archive(path, file.spool)
    python_calamine = needed_library("python_calamine", "workbooks")
    try:
        # Given a path, calamine would go by its suffix.
        with path.open("rb") as stream, python_calamine.load_workbook(stream) as book:
            names = [one.name for one in book.sheets_metadata if one.typ == python_calamine.SheetTypeEnum.WorkSheet]
            return _tables(file, book, names)
    except python_calamine.CalamineError as error:
        raise UnknownFormatError(f"it is not a workbook, or is damaged or has a password: {error}") from None


def _tables(file: File, book: Any, names: list[str]) -> Any:
    pins, tables, headers = file.loading.pins, dict[str, Any](), dict[str, Header]()
    selected = str(pins.get("select", "")).partition("/")[0]
    for name in [selected] if selected in names else names:
        sheet = _Sheet(file, *_opened(book, name))
        if not (header := find_header(list(islice(sheet.records(), HEAD_ROWS)), pins.get("header", 0))):
            continue
        if not (header.steps and (header.values or header.is_familiar or pins.get("header"))):
            tables[name] = Unread("it holds no table")
            continue
        headers[name] = header
        try:
            tables[name] = sheet.read(header)
        except InputError as error:
            tables[name] = InputError(f"sheet {name}: {error}")
    if not headers:
        raise InputError("none of its sheets holds a table")
    for name, header in headers.items():
        # A summary may be laid out in any way, but a part of the data must not go missing.
        if isinstance(error_or_table := tables[name], InputError):
            if (
                header.is_familiar
                or [other.cells for other in headers.values()].count(header.cells) > 1
                or len(headers) == 1
            ):
                raise error_or_table
            tables[name] = Unread(str(error_or_table))
    if selected in tables or len(headers) > 1:
        return _with_alike_together(tables, headers)
    return tables[next(iter(headers))]


def _with_alike_together(tables: dict[str, Any], headers: dict[str, Header]) -> Any:
    """Sheets with the same headings in order, under a name of their own if there are other tables."""
    groups: dict[frozenset[str], list[str]] = {}
    for name, header in headers.items():
        groups.setdefault(frozenset(header.cells), []).append(name)
    found = {name: table for name, table in tables.items() if name not in headers}
    for first, *others in groups.values():
        together = InOrder({name: tables[name] for name in (first, *others)})
        found |= {f"{first} to {others[-1]}": together} if others else {first: tables[first]}
    return together if len(groups) == 1 < len(headers) else found


def _opened(book: Any, name: str) -> tuple[Any, list[Any]]:
    """A sheet, and the first and last (row, column) of its merged cells, which calamine can't give for ods."""
    import python_calamine

    if not hasattr(python_calamine, "MergedCellsNotLoaded"):
        return (sheet := book.get_sheet_by_name(name)), sheet.merged_cell_ranges or []
    try:
        return (sheet := book.get_sheet_by_name(name, load_merged_cells=True)), sheet.merged_cell_ranges
    except python_calamine.MergedCellsNotSupported:
        return book.get_sheet_by_name(name, load_merged_cells=False), []


class _Sheet:
    """A sheet's cells as text, so that they mean what they would in a CSV file."""

    def __init__(self, file: File, sheet: Any, merged: list[Any]) -> None:
        self._loading, self._sheet = file.loading, sheet
        self._merged: dict[int, list[tuple[int, int]]] = {}
        """By first line, the column and the last line of the cells that are merged downwards."""
        for (top, left), (bottom, right) in merged:
            if left == right and sheet.start:
                self._merged.setdefault(top + 1, []).append((left - sheet.start[1], bottom + 1))
        self._mark = "," if file.loading.pins.get("decimal") == "comma" else "."

    def read(self, header: Header) -> Any:
        table = TextTable(header, self._loading, f"sheet {self._sheet.name}", typed=True)

        def batches() -> Iterator[Batch]:
            records = self.records()
            while some := list(islice(records, BATCH_CELLS // header.width + 1)):
                yield table.batch_of(some)

        share = self._loading.total_bytes / self._sheet.height
        return table.read(batches, lambda rows: self._loading.advance(rows, int(rows * share)))

    def records(self) -> Iterator[Record]:
        held: list[tuple[int, int, str]] = []
        for line, row in enumerate(self._sheet.iter_rows() if self._sheet.start else (), 1):
            cells = [cell if type(cell) is str else self._text(cell) for cell in row]
            held = [one for one in held if one[1] >= line]
            held += [(at, last, cells[at]) for at, last in self._merged.get(line, ()) if 0 <= at < len(cells)]
            for column, _, text in held if any(cells) else ():
                cells[column] = text
            yield line, cells

    def _text(self, cell: Any) -> str:
        if type(cell) is float:
            if cell.is_integer() and abs(cell) < EXACT_INTEGERS:
                return str(int(cell))
            # 1.2340 can't be taken for a thousand.
            text = repr(cell)
            return (text + "0" if text[-4:-3] == "." and _AMBIGUOUS.fullmatch(text) else text).replace(".", self._mark)
        return cell.isoformat() if isinstance(cell, date | time) else str(cell)
