"""Makes columns of the rows below a header, in a text file or a sheet, and leaves out the lines that are no steps."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from replaycli.errors import InputError
from replaycli.reporting import counted
from replaycli.sources import cells
from replaycli.sources.columns import Column, absent_mask, annotations_of, slices, spans_of
from replaycli.sources.files.dialects import Record
from replaycli.sources.files.folders import EmptyFileError
from replaycli.sources.files.headers import Header, filled_width, is_blank, is_comment
from replaycli.sources.files.opened import Loading
from replaycli.sources.files.text_columns import POINT_FLOATS, TextColumn, Texts
from replaycli.sources.flat_columns import frame_of, side_by_side
from replaycli.sources.names import role_of, unused_name
from replaycli.sources.values import UnusableColumn, is_array
from replaycli.spreadsheets import from_cell

MOST_FOOTER_LINES = 50
MOST_COMPARED_LABELS = 1000
_TOTALS = "total|totals|subtotal|sub-total|grand total|sum|summe|gesamt|totale|totaal|итого|合计|合計|mean|average|avg"
_IS_TOTALS = re.compile(rf" *(?:{_TOTALS})(?::.*| *)$", re.IGNORECASE)
# How a first cell may start if its row is no step, in lower case and after a line break.
_NEEDS_CARE = re.compile(rf"\n *(?:#|\ufeff|```|---|===|___|\*\*\*|(?:{_TOTALS})(?![\w-]))")


@dataclass(frozen=True)
class Batch:
    """Rows as a value for each column, and a function that gives a row's line."""

    columns: Sequence[Texts | Column]
    rows: int
    line_of: Callable[[int], int]


class TextTable:
    """`name` is the table's in messages.

    `custom` is the decimal mark that holds unless a cell disproves it. In a `typed` table, plain numbers were stored
    as such, so they say nothing of how text spells its numbers.
    """

    def __init__(self, header: Header, loading: Loading, name: str, *, custom: str = "", typed: bool = False) -> None:
        self.header, self._loading, self._name, self._custom, self._typed = header, loading, name, custom, typed
        self._is_ours = header.is_ours
        self._columns = [
            TextColumn(name, loading, marked=self._is_ours, pins=loading.pins) for name in self._column_names()
        ]
        self._repeats = [list(header.cells), *(row for _, row in header.units)] if header.line else []
        self._held: list[Record] = []
        self._last = Batch((), 0, int)

    @property
    def hints(self) -> tuple[int, ...]:
        return tuple(column.hint for column in self._columns)

    def read(self, batches: Callable[[], Iterable[Batch]], advance: Callable[[int], None]) -> Any:
        """A `Frame`, or one array if the table is only numbers. `batches` is called again for stale columns."""
        rows = self._pass(batches(), self._columns, advance)
        for record in self._held:
            self._left_out(record, "totals" if _is_totals(record[1]) else "a footer")
        if not rows:
            raise EmptyFileError(f"it has a header, on line {self.header.line}, but no rows")
        while stale := self._stale_at_end():
            for column in stale:
                column.restart()
            if self._pass(batches(), stale, lambda _: advance(0)) != rows:
                raise InputError("it changed while it was read")
        found: dict[str, Any] = {}
        for column in self._columns:
            for name, values in column.results():
                found[unused_name(name, found.__contains__)] = values
        # A separator at the end of each line makes a column with nothing in it.
        for heading, column in zip(self.header.cells, self._columns, strict=False):
            if not heading and found.get(column.name, "") is None:
                del found[column.name]
        if self.header.line and not self._is_ours and _ends_with_sums(found, rows):
            self._left_out((self._last.line_of(self._last.rows - 1), ["the sum of each column"]), "totals")
            found = {name: spans_of(one, [(0, rows - 1)]) if is_array(one) else one for name, one in found.items()}
        self._tell(found)
        if not self.header.line and all(map(_is_numbers, found.values())):
            return side_by_side(list(found.values()), (len(found),) if len(found) > 1 else ())
        return frame_of(found)

    def batch_of(self, records: Iterable[Record]) -> Batch:
        """The steps among the next records. What may be a footer is held back, until a step follows it."""
        steps: list[Record] = []
        for record in records:
            line, row = record
            if line < self.header.start or is_blank(row):
                continue
            if is_comment(row) and (row[0][1:2] in ("", " ", "#") or not self.header.fits(row)):
                self._note_once("comments", line)
            elif self._is_repeat(row):
                self._note_once("repeated_header", line)
                for held in self._held:
                    self._left_out(held, "totals" if _is_totals(held[1]) else "a title")
                self._held = []
            elif self._may_be_footer(row) and len(self._held) < MOST_FOOTER_LINES:
                self._held.append(record)
            else:
                steps += [*map(self._released, self._held), self._checked(record)]
                self._held = []
        lines = [line for line, _ in steps]
        columns = [Texts.of(texts) for texts in zip(*(row for _, row in steps), strict=True)]
        return Batch(columns, len(steps), lines.__getitem__)

    def takes(self, batch: Batch) -> bool:
        """Whether a quick parser's batch is what `batch_of` would give, since all of its lines are steps."""
        if self._held or self._may_be_footer([_last_cell(one) for one in batch.columns]):
            return False
        texts = [one.distinct for one in batch.columns if isinstance(one, Texts)]
        first = batch.columns[0]
        starts_with_values = not isinstance(first, Texts) and not absent_mask(first)[:].any()
        if (
            texts
            and not (self._is_ours or starts_with_values)
            and _NEEDS_CARE.search(("\n" + "\n".join(texts[0])).lower())
        ):
            return False
        # With a repeated header in it, no column could have been parsed as values.
        if len(texts) == len(batch.columns) and any(row[-1] in map(str.strip, texts[-1]) for row in self._repeats):
            return False
        blank = np.ones(batch.rows, bool)
        for one in sorted(batch.columns, key=lambda one: isinstance(one, Texts)):
            if isinstance(one, Texts):
                blank &= np.array([not text.strip() for text in one.distinct])[one.codes]
            else:
                blank &= absent_mask(one)[:]
            if not blank.any():
                return True
        return False

    def _pass(self, batches: Iterable[Batch], columns: Sequence[TextColumn], advance: Callable[[int], None]) -> int:
        rows, self._held, wanted = 0, [], set(columns)
        for batch in (batch for batch in batches if batch.rows):
            pairs = [pair for pair in zip(self._columns, batch.columns, strict=True) if pair[0] in wanted]
            while pairs:
                for column, values in pairs:
                    column.add(values, batch.line_of)
                self._settle()
                # The first batch is at hand, so a change of mind about it needs no further pass.
                pairs = [(column, values) for column, values in pairs if column.stale and not rows]
                for column, _ in pairs:
                    column.restart()
            rows, self._last = rows + batch.rows, batch
            advance(batch.rows)
        return rows

    def _settle(self, *, final: bool = False) -> None:
        """Give ambiguous columns the convention that the others have proved, or else the customary one."""
        proven = {column.proven for column in self._columns if not (self._typed and column.hint == POINT_FLOATS)}
        # Where the other numbers have their customary points, 3,4 is more likely a pair.
        if final and self._custom in proven - {""}:
            proven.discard("comma")
            for column in (column for column in self._columns if column.proven == "comma"):
                column.distrust()
        for column in self._columns:
            if not (column.spelling and (final or not column.is_settled) and (cell := column.ambiguous)):
                continue
            found = proven.intersection(cells.CONVENTIONS[column.spelling.kind][1])
            if column.spelling.kind == cells.NUMBERS and not found and self._custom and "," not in cell.text:
                found = {self._custom}
            elif column.spelling.kind == cells.TIMES and not found and final and re.match(r"\d+\.", cell.text):
                found = {"day-first"}
            if len(found) == 1:
                column.settle(found.pop())
            elif final:
                column.distrust()

    def _stale_at_end(self) -> list[TextColumn]:
        for column in self._columns:
            column.end()
        # A column's evidence counts only once it has read every row in one way.
        if not any(column.stale for column in self._columns):
            self._settle(final=True)
        return [column for column in self._columns if column.stale]

    def _column_names(self) -> list[str]:
        if not self.header.line:
            return list(map(str, range(self.header.width)))
        names: dict[str, None] = {}
        for place, cell in enumerate(self.header.cells):
            tidy = " ".join(unicodedata.normalize("NFC", cell).split()) or f"unnamed_{place}"
            name = from_cell(cell) if self._is_ours else tidy
            if name in names:
                if role_of(name) or re.search(r"[\d\]]$", name):
                    raise InputError(f"two columns are called {name}, on line {self.header.line}")
                self._loading.note("same_heading", column=name, name=(name := f"{name} (column {place + 1})"))
            names[name] = None
        return list(names)

    def _is_repeat(self, row: Sequence[str]) -> bool:
        for repeat in self._repeats:
            if row[-1].strip() in (repeat[-1], "") and not all(map(str.isdigit, repeat)):
                found = [cell.strip().lstrip("\ufeff#").strip(' "') for cell in row]
                if list(filter(None, found)) == [cell for cell in repeat if cell.strip("#")]:
                    return True
        return False

    def _may_be_footer(self, row: Sequence[str]) -> bool:
        """Totals, or words that don't fill a row. A short row of values was cut off, and is an error."""
        if self._is_ours or not row:
            return False
        if _is_totals(row):
            return True
        if len(row) >= self.header.width > 1 and row[-1]:
            return False
        filled = [cell.strip() for cell in row if cell.strip()]
        if not filled or cells.is_value(filled[0]) or filled[0] in cells.MISSING:
            return False
        is_short = len(row) < self.header.least
        return filled[0].endswith(":") or ((is_short or len(filled) == 1) and not any(map(cells.is_value, filled)))

    def _released(self, record: Record) -> Record:
        if _is_totals(record[1]) and not any(one.kind == "inner_totals" for one in self._loading.facts):
            self._loading.note("inner_totals", column=self._name, line=record[0])
        return self._checked(record)

    def _checked(self, record: Record) -> Record:
        """The row with exactly a cell for each column."""
        (line, row), header = record, self.header
        if len(row) == header.width:
            return record
        if header.fits(row):
            return line, [*row, *[""] * header.width][: header.width]
        count = len(row) if len(row) < header.width else filled_width(row)
        model = f"the header on line {header.line:,}" if header.line else "the table"
        advice = "was it cut short?" if count < header.width else "a cell that holds the separator needs quotes"
        raise InputError(f"line {line:,} has {counted(count, 'cell')}, but {model} has {header.least}; {advice}")

    def _left_out(self, record: Record, what: str) -> None:
        text = " ".join(" ".join(record[1]).split())[:50]
        self._loading.note("footer", column=self._name, line=record[0], what=what, text=text)

    def _note_once(self, kind: str, line: int) -> None:
        if not any(one.kind == kind for one in self._loading.facts):
            self._loading.note(kind, line=line)

    def _tell(self, columns: Mapping[str, Any]) -> None:
        if self.header.titles:
            self._loading.note("title_lines", count=self.header.titles)
        for line, _ in self.header.units:
            self._loading.note("units_row", line=line)
        for name in self._loading.pins.get("text", ()):
            if name.casefold() not in map(str.casefold, [*columns, *(column.name for column in self._columns)]):
                self._loading.note("no_such_text", column=name)
        for name, column in columns.items():
            labels = annotations_of(column).labels if is_array(column) and not self._is_ours else None
            if labels and len(labels) <= MOST_COMPARED_LABELS and (pair := _alike(labels)):
                self._loading.note("alike_labels", column=name, first=pair[0], second=pair[1])


def _last_cell(column: Texts | Column) -> str:
    """A value that is parsed already counts as 0."""
    if isinstance(column, Texts):
        return column.distinct[int(column.codes[-1])]
    return "0" if isinstance(column, np.ndarray) or not absent_mask(column)[-1:][0] else ""


def _is_totals(row: Sequence[str]) -> bool:
    return _IS_TOTALS.match(row[0] or next(filter(None, row), "")) is not None


def _is_numbers(column: Column | UnusableColumn | None) -> bool:
    if column is None or isinstance(column, UnusableColumn):
        return False
    return annotations_of(column).kind == "numbers" and len(column.shape) == 1


def _ends_with_sums(columns: Mapping[str, Any], rows: int) -> bool:
    """Whether the last row holds totals with no label: each of its numbers is the sum of those above."""
    telling = 0
    for column in filter(_is_numbers, columns.values()):
        if rows < 4 or absent_mask(column)[rows - 1 :][0]:
            continue
        recent = column[max(rows - 1000, 0) :].astype(float)
        # Any other row repeats an earlier value or lies near one, which spares a pass over the column.
        if rows > 1000 and recent[-1] and recent[:-1].min() <= recent[-1] <= recent[:-1].max():
            return False
        with np.errstate(all="ignore"):
            total = sum(float(np.nansum(values, dtype=float)) for _, values in slices(column)) - recent[-1]
        if not np.isclose(total, recent[-1], rtol=1e-6, atol=1e-9):
            return False
        telling += bool(recent[-1] and np.count_nonzero(np.nan_to_num(recent)) > 3)
    # One sum may be chance, unless the row also leaves cells empty.
    return telling + any(is_array(one) and absent_mask(one)[-1:][0] for one in columns.values()) > 1


def _alike(labels: Iterable[str]) -> tuple[str, str] | None:
    """Two labels that differ only in letter case, in their letters' width, or by a full stop."""
    seen: dict[str, str] = {}
    for label in labels:
        if (first := seen.setdefault(unicodedata.normalize("NFKC", label).casefold().rstrip("."), label)) != label:
            return first, label
    return None
