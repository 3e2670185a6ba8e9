"""The lists of `replaycli inspect`, episodes or first rows, as text, CSV or JSON. They are printed as they are read."""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from replaycli.cli.formatting import number, printable, screen_width, wrapped_table
from replaycli.cli.terminal import Terminal
from replaycli.episodes.table import EpisodeScanner
from replaycli.inputs.comparison import csv_text, open_all, short_names
from replaycli.reporting import counted
from replaycli.schema import Array, Block
from replaycli.stats.axes import expression_for
from replaycli.store.buffer import Buffer, flat_columns

# As Python objects, values take many times their size, so they are printed a page at a time.
PAGE_VALUES = 1 << 16
MOST_SHOWN_VALUES = 32
SHOWN_OF_WIDE_FIELD = 4


def show_list(
    paths: list[Path | list[Path]], terminal: Terminal, *, episodes: bool, head: int | None, form: str
) -> None:
    """Print the first `head` episodes or rows of each file, or all of them. `form` is text, csv or json."""
    with open_all(paths, terminal) as buffers:
        names = short_names(paths) if len(paths) > 1 else [None]
        lists = [_pages(buffer, head, episodes=episodes) for buffer in buffers]
        if form == "json":
            _print_json(zip(names, lists, strict=True))
        elif form == "csv":
            _print_csv(names, lists)
        else:
            for place, (name, buffer, pages) in enumerate(zip(names, buffers, lists, strict=True)):
                if name is not None:
                    print("\n" * bool(place) + printable(name))
                _print_text(buffer, pages, terminal, episodes=episodes)


def _pages(buffer: Buffer, most: int | None, *, episodes: bool) -> Iterator[Block]:
    """An empty page that shows the columns, and then the lines. The first column numbers them."""
    key = "episode" if episodes else "row"
    size = max(PAGE_VALUES // (8 if episodes else sum(field.size for field in buffer.fields.values())), 1)
    done, left = 0, len(buffer) if most is None else most
    tables: Iterable[Block] = buffer.blocks(rows=size) if len(buffer) else [buffer.read()]
    if episodes:
        scanner = EpisodeScanner(buffer.fields)
        tables = _joined(scanner.pieces(buffer.blocks(scanner.inputs)), min(size, left))
    for place, table in enumerate(tables):
        lines = min(len(next(iter(table.values()))), left - done)
        # A field of the same name keeps it.
        numbered = {f"_{key}" if key in table else key: np.arange(done, done + lines)}
        numbered |= {name: column[:lines] for name, column in table.items()}
        if not place:
            yield {name: column[:0] for name, column in numbered.items()}
        for start in range(0, lines, size):
            yield {name: column[start : start + size] for name, column in numbered.items()}
        done += lines
        if done == left:
            return


def _joined(tables: Iterable[Block], least: int) -> Iterator[Block]:
    """Pieces of at least `least` lines, and then the rest, so that a header is not printed again for each block."""
    held: Block = {}
    for table in tables:
        held = {name: np.concatenate([held.get(name, column[:0]), column]) for name, column in table.items()}
        if len(held["id"]) >= least:
            yield held
            held = {}
    if held:
        yield held


def _print_json(lists: Iterable[tuple[str | None, Iterator[Block]]]) -> None:
    separator = "\n"
    print("[", end="")
    for name, pages in lists:
        for page in pages:
            source = {} if name is None else {"_file" if "file" in page else "file": name}
            for line in zip(*map(_strict, page.values()), strict=True):
                print(separator + json.dumps(source | dict(zip(page, line, strict=True)), allow_nan=False), end="")
                separator = ",\n"
    print("\n]")


def _strict(values: Array) -> Any:
    """Nested lists, with None for what strict JSON can't hold."""
    if values.dtype.kind != "f":
        return values.tolist()
    return np.where(np.isfinite(values), values.astype(np.float64).astype(object), np.array(None)).tolist()


def _print_csv(names: Sequence[str | None], lists: list[Iterator[Block]]) -> None:
    """One table for all files, with empty cells where a file lacks a column."""
    header = list(dict.fromkeys(column for pages in lists for column in flat_columns(next(pages))))
    source = [] if names[0] is None else ["_file" if "file" in header else "file"]
    print(",".join([*source, *map(csv_text, header)]))
    for name, pages in zip(names, lists, strict=True):
        start = "" if name is None else csv_text(name) + ","
        for page in pages:
            columns = {column: _csv_cells(values) for column, values in flat_columns(page).items()}
            blank = [""] * len(next(iter(page.values())))
            lines = zip(*(columns.get(column, blank) for column in header), strict=True)
            print("\n".join(start + ",".join(line) for line in lines))


def _csv_cells(values: Array) -> list[str]:
    # numpy 1.24 warns when it makes text of a NaN.
    with np.errstate(invalid="ignore"):
        cells: list[str] = values.astype(str).tolist()
    # A spreadsheet takes -inf for a formula. This is a number, and readers parse it as the same value.
    return ["-1e999" if cell == "-inf" else cell for cell in cells] if values.dtype.kind == "f" else cells


def _print_text(buffer: Buffer, pages: Iterator[Block], terminal: Terminal, *, episodes: bool) -> None:
    wide = [name for name, column in next(pages).items() if math.prod(column.shape[1:]) > MOST_SHOWN_VALUES]
    for name in wide:
        values = counted(buffer.fields[name].size, "value")
        terminal.note(f"showing {SHOWN_OF_WIDE_FIELD} of the {values} in {name}; --csv and --json give all")
    empty = True
    for page in pages:
        shown = {}
        for name, rows in page.items():
            if name in wide:
                corner = (slice(None), *[slice(1)] * (rows.ndim - 2), slice(SHOWN_OF_WIDE_FIELD))
                rows = rows[corner]
            shown[expression_for(name, buffer.fields).strip("`")] = rows
        columns = flat_columns(shown)
        cells = zip(*([_text_cell(value) for value in column.tolist()] for column in columns.values()), strict=True)
        lines = wrapped_table([list(map(printable, columns)), *cells], width=screen_width())
        print("\n" * (not empty) + "\n".join(lines))
        empty = False
    if empty:
        print("no episodes" if episodes else "no rows")


def _text_cell(value: float) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:,}" if isinstance(value, int) else number(value)
