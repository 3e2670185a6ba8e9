"""CSV: a column for each value, in which no text can act as a spreadsheet's formula."""

import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from replaycli.reporting import Reporter, listed
from replaycli.schema import Field, telling_names
from replaycli.sinks.csv_lines import lines_of
from replaycli.sinks.plan import ExportPlan, slot_fields
from replaycli.sinks.text import UNWRITABLE, Strings
from replaycli.spreadsheets import as_cell
from replaycli.store.tables import named_headings

CELLS = 1 << 14
DTYPES = ("bool", "int64", "float64")
# A spreadsheet may split lines at any of these, and what follows would then start a cell.
QUOTED = re.compile(r'[",;\t|\r\n]')


def write_csv(path: Path, plan: ExportPlan) -> None:
    """A float has the digits of a float64, so it reads back equal in any type."""
    fields = slot_fields(plan.slots, plan.buffer.fields)
    headings = [
        heading for name, field in fields.items() for heading in named_headings(name, field) or _positions(name, field)
    ]
    _report_losses(fields, headings, plan.reporter)
    strings, step = Strings(fields, _cell), max(CELLS // len(headings), 1)
    with path.open("w", encoding="utf-8", newline="") as file:
        file.write(",".join(map(_cell, headings)) + "\n")
        for block in plan.columns():
            flat = [strings.of(name, values).reshape(len(values), -1) for name, values in block.items()]
            for start in range(0, len(flat[0]), step):
                file.write(lines_of([values[start : start + step] for values in flat]))


def _positions(name: str, field: Field) -> list[str]:
    return [name + (f"[{','.join(map(str, index))}]" if index else "") for index in np.ndindex(field.shape)]


def _cell(text: str) -> str:
    cell = as_cell(UNWRITABLE.sub(lambda match: ascii(match[0])[1:-1], text))
    return '"{}"'.format(cell.replace('"', '""')) if QUOTED.search(cell) else cell


def _report_losses(fields: Mapping[str, Field], headings: list[str], reporter: Reporter) -> None:
    # A file that has all of format 1's fields is given the type of its steps again.
    typed = {name: field.dtype for name, field in fields.items() if name != "episode_steps" and field.labels is None}
    if untyped := [f"{name} ({dtype})" for name, dtype in typed.items() if dtype.name not in DTYPES]:
        reporter.note(f"CSV holds no types, so {listed(untyped)} will be read back 64 bits wide; npz keeps them")
    if numbered := [name for name, field in fields.items() if telling_names(field) and not named_headings(name, field)]:
        reporter.note(f"the columns of {listed(numbered)} count from 0, since their names would be taken for positions")
    texts = {"the headings": headings} | {name: field.labels or () for name, field in fields.items()}
    if marked := [name for name, own in texts.items() if any(as_cell(text) != text for text in own)]:
        reporter.note(
            f"in {listed(marked)}, an apostrophe comes before text that could be taken for formulas or for other "
            "values; convert takes it away"
        )
    if escaped := [name for name, own in texts.items() if any(map(UNWRITABLE.search, own))]:
        reporter.warn(f"in {listed(escaped)}, characters that CSV can't hold are written as escapes, such as \\x00")
