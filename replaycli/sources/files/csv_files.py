"""Recognises and loads CSV files, which are read whole."""

import codecs
import csv
import io
import re
import warnings
from collections import Counter
from typing import Any, BinaryIO, TextIO

import numpy as np

from replaycli.dtypes import is_large
from replaycli.errors import InputError
from replaycli.schema import NUMERIC_KINDS
from replaycli.sources.columns import stacked
from replaycli.sources.files.opened import File
from replaycli.sources.flat_columns import regrouped
from replaycli.sources.names import role_of
from replaycli.sources.values import nested

DELIMITERS = ",;\t|"
MOST_TITLE_LINES = 8
HEAD_BYTES = 1 << 20


def recognises(file: File) -> bool:
    return csv_header(file.stream) is not None


def csv_header(stream: BinaryIO) -> tuple[str, int, str] | None:
    """The encoding, the header's line number and the delimiter, if an early line names some columns of a buffer."""
    head = stream.read(HEAD_BYTES)
    stream.seek(0)
    encoding = "utf-16" if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    text = head.decode(encoding, errors="replace")
    for number, line in enumerate(re.split(r"\r\n|\r|\n", text)[:MOST_TITLE_LINES] if "\0" not in text else ()):
        for delimiter in sorted(DELIMITERS, key=line.count, reverse=True):
            names = [re.split(r"[\[/]|[_. -]?\d+$", name.strip(' "'))[0] for name in line.split(delimiter)]
            if len({role_of(name) for name in names[:100_000]} - {None}) >= 2:
                return encoding, number, delimiter
    return None


def load(file: File) -> dict[str, Any]:
    """The columns by name, of a file that has a `csv_header`. Numbered ones such as obs_0 and obs_1 are joined."""
    header = csv_header(stream := file.stream)
    assert header is not None
    encoding, header_line, delimiter = header
    text = io.TextIOWrapper(stream, encoding, errors="replace")
    table = _read_table(text, header_line, delimiter, [])
    # If a column has one float, pandas rounds its integers.
    if large := [name for name in table if table[name].dtype.kind == "f" and is_large(table[name].to_numpy())]:
        text.seek(0)
        table = _read_table(text, header_line, delimiter, large)
    lines = table.index.to_numpy() + header_line + 2
    return nested(regrouped({name: _parse_column(name, table[name].to_numpy(), lines, delimiter) for name in table}))


def _read_table(text: TextIO, header_line: int, delimiter: str, as_text: list[str]) -> Any:
    import pandas

    # Before 3.1, pandas' default parser can be off in the last digit.
    is_old = tuple(map(int, pandas.__version__.split(".")[:2])) < (3, 1)
    exact_floats: dict[str, Any] = {"float_precision": "round_trip"} if is_old else {}
    for _ in range(header_line):
        text.readline()
    try:
        cells = next(csv.reader([text.readline()], delimiter=delimiter, skipinitialspace=True))
        names = [cell.strip() or f"unnamed_{place}" for place, cell in enumerate(cells)]
        if twice := [name for name, count in Counter(names).items() if count > 1]:
            raise InputError(f"two columns are called {twice[0]}")
        with warnings.catch_warnings():
            warnings.simplefilter("error", pandas.errors.ParserWarning)
            table = pandas.read_csv(
                text,
                sep=delimiter,
                names=names,
                dtype=dict.fromkeys(as_text, object) or None,
                index_col=False,
                skipinitialspace=True,
                skip_blank_lines=False,
                low_memory=False,
                # Only a spelled-out NaN is one: an empty cell may be a line that was cut short.
                keep_default_na=False,
                na_values=[],
                **exact_floats,
            )
    except (ValueError, csv.Error, pandas.errors.ParserWarning) as error:
        raise InputError(f"its lines do not all have the header's columns: {str(error).strip()}") from error
    return table[~(table.isna() | table.eq("")).all(axis=1)]


def _parse_column(name: str, cells: Any, lines: Any, delimiter: str) -> Any:
    """A column as numbers, or as text if no cell is a number."""
    if cells.dtype.kind in NUMERIC_KINDS:
        return cells
    words = [str(cell).strip().lower() for cell in cells]
    if not any(words):
        return None
    if set(words) <= {"true", "false"}:
        return np.array(words) == "true"
    # Where commas are decimal, a point can only group thousands, which is refused below.
    commas = delimiter != "," and any("," in word for word in words)
    numbers = [_parse_number(word.translate(str.maketrans(",.", ".?")) if commas else word) for word in words]
    if all(number is None for number in numbers):
        return [str(cell) for cell in cells]
    if None in numbers:
        row = numbers.index(None)
        raise InputError(f"line {lines[row]} has {str(cells[row])!r} for {name}, where a plain number was expected")
    return stacked(numbers)


def _parse_number(word: str) -> float | None:
    try:
        return int(word) if re.fullmatch(r"[-+]?\d{1,300}", word) else float(word.replace("_", "?"))
    except ValueError:
        return None
