"""The lists of `replaycli inspect`, episodes or first rows, as text, CSV or JSON. They are printed as they are read."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from replaycli.cli.formatting import number, screen_width, wrapped_table
from replaycli.cli.terminal import Terminal
from replaycli.display import EMPTY, padded, printable, short_labels, width_of
from replaycli.expressions.spelling import expression_for
from replaycli.inputs.comparison import Comparison, Dataset, csv_name, csv_text, open_all, series_names
from replaycli.labels import texts_of
from replaycli.parts import shown_names
from replaycli.reporting import counted, listed
from replaycli.schema import Array, Block, Field
from replaycli.spreadsheets import as_cell
from replaycli.store.buffer import EpisodeTable
from replaycli.store.tables import csv_headings, flat_columns, free_name, headings_of

# As Python objects, values take many times their size, so they are printed a page at a time.
PAGE_VALUES = 1 << 16
MOST_SHOWN_VALUES = 32
SHOWN_OF_WIDE_FIELD = 4
MOST_TEXT_WIDTH = 60
MIXED = "(mixed)"


class _List(NamedTuple):
    """The type of each column, and the lines in pages. The first column numbers them."""

    fields: dict[str, Field]
    pages: Iterator[Block]
    file: str
    group: str | None


def show_list(
    paths: list[Path | list[Path]], terminal: Terminal, *, episodes: bool, head: int | None, by: str | None, form: str
) -> None:
    """Print the first `head` episodes or rows of each file or group, or all of them. `form` is text, csv or json."""
    with open_all(paths, terminal) as buffers:
        datasets = Comparison(paths, buffers, terminal, by).datasets
        lists = [own for dataset in datasets for own in _lists_of(dataset, head, episodes=episodes)]
        keys = ["file"] * (len(paths) > 1) + ["group"] * (by is not None)
        if form == "json":
            _print_json(keys, lists)
        elif form == "csv":
            _print_csv(keys, lists)
        else:
            names = series_names([own.file for own in lists], [own.group for own in lists])
            for place, (name, own) in enumerate(zip(names, lists, strict=True)):
                if keys:
                    print("\n" * bool(place) + printable(name))
                _print_text(own, terminal, episodes=episodes)


def _lists_of(dataset: Dataset, most: int | None, *, episodes: bool) -> Iterator[_List]:
    """One list, or one for each group. An episode with rows in several groups is whole, in a last list."""
    buffer, grouping = dataset.buffer, dataset.grouping
    most = len(buffer) if most is None else most
    table = EpisodeTable(buffer) if episodes else None
    fields = buffer.fields if table is None else table.fields
    size = max(PAGE_VALUES // sum(field.size for field in fields.values()), 1)
    key = free_name("episode" if episodes else "row", fields)
    columns, least = {key: Field(np.dtype(np.int64)), **fields}, min(size, most)
    if grouping is None:
        lines = _numbered(buffer.blocks(rows=size) if table is None else _joined(table.pieces(), least), key)
        yield _List(columns, _pages(lines, size, most), dataset.name, None)
        return
    names = [group.name for group in grouping.groups]
    owners = grouping.of_episodes(buffer) if episodes else np.empty(0)
    for group, name in enumerate(names + [free_name(MIXED, names)] * (episodes and grouping.cuts_episodes)):
        if table is None:
            lines = ({key: rows} | buffer[rows] for rows in grouping.rows_of(buffer, group, least))
        else:
            lines = _chosen(_numbered(table.pieces(), key), key, owners, group)
        yield _List(columns, _pages(_joined(lines, least), size, most), dataset.name, name)


def _numbered(tables: Iterable[Block], key: str) -> Iterator[Block]:
    done = 0
    for table in tables:
        lines = _length(table)
        yield {key: np.arange(done, done + lines)} | table
        done += lines


def _chosen(tables: Iterable[Block], key: str, owners: Array, owner: int) -> Iterator[Block]:
    for table in tables:
        own = owners[table[key]] == owner
        yield {name: column[own] for name, column in table.items()}


def _pages(tables: Iterable[Block], size: int, most: int) -> Iterator[Block]:
    for table in tables:
        lines = min(_length(table), most)
        for start in range(0, lines, size):
            yield {name: column[start : min(start + size, lines)] for name, column in table.items()}
        most -= lines
        if not most:
            return


def _length(table: Block) -> int:
    return len(next(iter(table.values())))


def _joined(tables: Iterable[Block], least: int) -> Iterator[Block]:
    """Pieces of at least `least` lines, and then the rest, so that a header is not printed again for each block."""
    held: Block = {}
    for table in tables:
        held = {name: np.concatenate([held.get(name, column[:0]), column]) for name, column in table.items()}
        if _length(held) >= least:
            yield held
            held = {}
    if held:
        yield held


def _print_json(keys: Sequence[str], lists: Iterable[_List]) -> None:
    separator = "\n"
    print("[", end="")
    for own in lists:
        source = {free_name(key, own.fields): getattr(own, key) for key in keys}
        for page in own.pages:
            columns = dict(_json_columns(page, own.fields))
            for line in zip(*columns.values(), strict=True):
                print(separator + json.dumps(source | dict(zip(columns, line, strict=True)), allow_nan=False), end="")
                separator = ",\n"
    print("\n]")


def _json_columns(page: Block, fields: dict[str, Field]) -> Iterator[tuple[str, Any]]:
    """Named dimensions get keys of their own. Their vector stays a list, so that naming them breaks no program."""
    for name, rows in page.items():
        field = fields[name]
        values = rows if field.labels is None else texts_of(rows, field.labels)
        yield name, _strict(values)
        if shown_names(name, field):
            yield from zip((free_name(own, page) for own in headings_of(name, field)), _strict(values.T), strict=True)


def _strict(values: Array) -> Any:
    """Nested lists, with None for what strict JSON can't hold."""
    if values.dtype.kind != "f":
        return values.tolist()
    return np.where(np.isfinite(values), values.astype(np.float64).astype(object), np.array(None)).tolist()


def _print_csv(keys: Sequence[str], lists: list[_List]) -> None:
    """One table for all files and groups, with empty cells where a file lacks a column."""
    nothing = [({name: field.empty(0) for name, field in fields.items()}, fields) for fields, *_ in lists]
    header = list(dict.fromkeys(heading for own in nothing for heading, _, _ in flat_columns(*own, csv_headings)))
    source = [free_name(key, header) for key in keys]
    print(",".join([*source, *(csv_text(as_cell(heading)) for heading in header)]))
    for own in lists:
        start = "".join(csv_name(getattr(own, key)) + "," for key in keys)
        for page in own.pages:
            flat = flat_columns(page, own.fields, csv_headings)
            columns = {heading: _csv_cells(values, field) for heading, values, field in flat}
            blank = [""] * _length(page)
            lines = zip(*(columns.get(column, blank) for column in header), strict=True)
            print("\n".join(start + ",".join(line) for line in lines))


def _csv_cells(values: Array, field: Field) -> list[str]:
    if field.labels is not None:
        texts = texts_of(values, field.labels).tolist()
        written = {text: csv_text(as_cell(text)) for text in set(texts)}
        return [written[text] for text in texts]
    # numpy 1.24 warns when it makes text of a NaN.
    with np.errstate(invalid="ignore"):
        cells: list[str] = values.astype(str).tolist()
    # A spreadsheet takes -inf for a formula. This is a number, and readers parse it as the same value.
    return ["-1e999" if cell == "-inf" else cell for cell in cells] if values.dtype.kind == "f" else cells


def _print_text(shown: _List, terminal: Terminal, *, episodes: bool) -> None:
    fields, empty, cut = dict(shown.fields), True, dict[str, None]()
    for name, field in shown.fields.items():
        if field.size > MOST_SHOWN_VALUES:
            values = counted(field.size, "value")
            terminal.note(f"showing {SHOWN_OF_WIDE_FIELD} of the {values} in {name}; --csv and --json give all")
            corner = (*[1] * (len(field.shape) - 1), min(field.shape[-1], SHOWN_OF_WIDE_FIELD))
            fields[name] = replace(field, shape=corner, names=field.names and field.names[:SHOWN_OF_WIDE_FIELD])
    short = {name: expression_for(name, fields).strip("`") for name in fields}
    for page in shown.pages:
        corners = {short[name]: rows[(slice(None), *map(slice, fields[name].shape))] for name, rows in page.items()}
        columns = []
        for heading, column, field in flat_columns(corners, {short[name]: own for name, own in fields.items()}):
            if field.labels is None:
                columns.append([printable(heading), *map(_number_cell, column.tolist())])
                continue
            texts = [printable(text) or EMPTY for text in texts_of(column, field.labels)]
            long = [text for text in dict.fromkeys(texts) if width_of(text) > MOST_TEXT_WIDTH]
            shortened = dict(zip(long, short_labels(long, MOST_TEXT_WIDTH), strict=True))
            cut |= {heading: None} if long else {}
            columns.append(_at_the_left([printable(heading), *(shortened.get(text, text) for text in texts)]))
        print("\n" * (not empty) + "\n".join(wrapped_table(list(zip(*columns, strict=True)), width=screen_width())))
        empty = False
    if empty:
        print("no episodes" if episodes else "no rows")
    if cut:
        terminal.note(f"shortened the long text in {listed(cut)}; --csv and --json give all")


def _at_the_left(cells: list[str]) -> list[str]:
    width = max(map(width_of, cells))
    return [padded(cell, width) for cell in cells]


def _number_cell(value: float) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:,}" if isinstance(value, int) else number(value)
