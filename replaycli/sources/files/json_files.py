"""Recognises and loads JSON files. One value is read whole, and values that follow each other are streamed."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from replaycli.errors import InputError
from replaycli.limiting import current_limits
from replaycli.sources import layout as layouts
from replaycli.sources.detection.nesting import MOST_SLOTS, nestings_of
from replaycli.sources.facts import Fact
from replaycli.sources.files import rllib_files
from replaycli.sources.files.arrow_columns import leaves_of
from replaycli.sources.files.json_arrow import ArrowParser
from replaycli.sources.files.json_tables import are_steps, table_in
from replaycli.sources.files.json_text import REMARK, JsonText, Values
from replaycli.sources.files.opened import File
from replaycli.sources.files.records import Records
from replaycli.sources.files.spool import Spool
from replaycli.sources.files.text_encodings import is_text, rough_chunks, utf8_chunks
from replaycli.sources.tables.stacking import stack_slot
from replaycli.sources.tables.table import NOTHING
from replaycli.sources.values import Frame, UnusableColumn, describe, is_filler, structure_of

JSON_WORDS = {b"true", b"false", b"null", b"NaN", b"Infinity", b"e", b"E"}
HEAD_BYTES, MOST_TITLE_LINES = 512, 8
_FIRST_VALUE = re.compile(rb'\{\s*("|$)|\[\s*(\{|$)')
# Lines that are not steps with named values stay Python's objects, up to this much text.
MOST_HELD_BYTES = 1 << 23


def recognises(file: File) -> bool:
    return _title_lines(file) is not None


def _title_lines(file: File) -> int | None:
    """How many lines stand above a file's JSON, or None if it is not JSON."""
    head = next(rough_chunks(file), b"")
    if _starts_as_json(head[:HEAD_BYTES]):
        return 0
    lines = head.split(b"\n", MOST_TITLE_LINES)
    count = next((number for number, line in enumerate(lines) if _FIRST_VALUE.match(line)), 0)
    are_remarks = all(REMARK.match(line.decode()) for line in lines[:count] if line.strip())
    # Under any other title, an object could be a table's first cell.
    if count and (are_remarks or (re.fullmatch(rb"\{[^\t\n]*\}\s*", lines[count]) and is_text(file))):
        return count if _starts_as_json(b"\n".join(lines[count:])[:HEAD_BYTES]) else None
    return None


def _starts_as_json(head: bytes) -> bool:
    """Logs and Python's notation start alike, but soon have a word that JSON lacks."""
    if re.match(rb"\s*(\{\s*[\"}]|\[\s*[\[{\d\"tfnNI\]-])", head) is None:
        return False
    bare = re.sub(rb'"(?:[^"\\]|\\.)*(?:"|\\?$)|\n(?://|#|```)[^\n]*', b"0", head, flags=re.DOTALL)
    words = re.findall(rb"[A-Za-z']+(?=[^A-Za-z'])", bare)
    return JSON_WORDS.issuperset(words) and not re.search(rb"\d +\d|\d-\d", bare)


def load(file: File) -> Any:
    """A `Frame` if the file is a table of steps. Otherwise its one value, or a list of them."""
    title = _title_lines(file) or 0
    text = JsonText(utf8_chunks(file), file.spool.check_size)
    for _ in range(title):
        text.skip_line()
    contents = _contents(text, file)
    if title:
        file.loading.note("title_lines", count=title)
    if text.first_remark:
        file.loading.note("comments", line=text.first_remark)
    return contents


def _contents(text: JsonText, file: File) -> Any:
    chunks, first = text.chunks(), Values([], [])
    while len(first.items) < 2 and (chunk := next(chunks, None)):
        more = text.parse(chunk)
        first = Values(first.items + more.items, [*first.lines, *more.lines])
    batches = _reported(chain([first], map(text.parse, chunks)), file)
    is_one = len(first.items) == 1
    items = first.items[0] if is_one and isinstance(first.items[0], list) else first.items
    if items and rllib_files.recognises(items[0]):
        return rllib_files.steps_in([items] if is_one else (batch.items for batch in batches), file.loading)
    if is_one and not _is_one_step(first.items[0], file):
        return table_in(first.items[0], file.loading)
    if are_steps([item for item in items if not is_filler(item)], file.loading):
        return _steps(first, chunks, text, file)
    held: list[Values] = []
    for batch in batches:
        held.append(batch)
        if text.size > MOST_HELD_BYTES and "axes" not in file.loading.pins:
            return _spooled(held, batches, file)
    return table_in([item for batch in held for item in batch.items], file.loading)


def _is_one_step(value: Any, file: File) -> bool:
    """Whether a file's only value is a line of a log, as when an episode of one step has a file of its own."""
    is_lines = not {".jsonl", ".ndjson"}.isdisjoint(file.path.suffixes) and isinstance(value, dict)
    return is_lines and [layout.axes for layout in nestings_of([value], file.loading.wanted)] == [layouts.ROWS]


def _reported(batches: Iterable[Values], file: File) -> Iterator[Values]:
    for batch in batches:
        file.advance(len(batch.items))
        yield batch


def _steps(first: Values, chunks: Iterator[bytes], text: JsonText, file: File) -> Frame:
    """Lines that are each a step, with named values."""
    records, quick, unfilled = Records(file.loading), ArrowParser(), 0

    def add(values: Values) -> int:
        rows = _filled(values, dict)
        records.row_name = rows.name_of
        records.add_rows(rows.items)
        quick.learn(rows.items)
        file.advance(len(values.items))
        return len(values.items) - len(rows.items)

    unfilled += add(first)
    for chunk in chunks:
        if records.has_left_out_keys or (batch := quick.parse(chunk)) is None:
            unfilled += add(text.parse(chunk))
            continue
        records.row_name = Values([], range(text.line, text.line + batch.num_rows)).name_of
        columns = zip(batch.schema, batch.columns, strict=True)
        leaves = (leaf for field, values in columns for leaf in leaves_of((field.name,), field, values, records))
        records.add(leaves, batch.num_rows)
        text.line += batch.num_rows
        file.advance(batch.num_rows)
    if unfilled:
        file.loading.note("unfilled", count=unfilled)
    return records.frame()


def _filled(values: Values, kind: type) -> Values:
    """The values without fillers such as null. The rest must be of one kind."""
    if set(map(type, values.items)) == {kind} and (kind is dict or all(values.items)):
        return values
    rows = [row for row, item in enumerate(values.items) if not is_filler(item)]
    if (odd := next((row for row in rows if not isinstance(values.items[row], kind)), None)) is not None:
        raise InputError(f"{values.name_of(odd)} is {describe(values.items[odd])}, unlike the steps before it")
    return Values([values.items[row] for row in rows], [values.lines[row] for row in rows])


def _spooled(held: list[Values], rest: Iterator[Values], file: File) -> Any:
    """Many lines that are tuples, as a list of columns; or that are episodes, with their columns in the spool."""
    sample = [item for batch in held for item in batch.items if not is_filler(item)]
    nestings = nestings_of(sample, file.loading.wanted)
    axes, batches = [layout.axes for layout in nestings], chain((held.pop(0) for _ in range(len(held))), rest)
    if axes == [layouts.ROWS] and isinstance(sample[0], list) and not _holds_tuples(sample[0]):
        width = len(sample[0])
        del sample
        return _columns_of_tuples(batches, width, file)
    # Short lists of one length may as well be one step of each environment.
    is_short = layouts.ROWS_BY_STEP in axes and len(sample[0]) <= MOST_SLOTS
    del sample
    items = (item for batch in batches for item in batch.items)
    if not axes or axes[0][0] != layouts.EPISODES or is_short:
        return list(items)
    if axes[0] == layouts.EPISODES_OF_COLUMNS:
        return [_members_spooled(item, file.spool) for item in items]
    if key := nestings[0].inside:
        return [
            {**item, key: _transposed(item.get(key), file.spool)} if isinstance(item, dict) else item for item in items
        ]
    return [_transposed(item, file.spool) for item in items]


def _holds_tuples(row: list[Any]) -> bool:
    """Whether a row is nested, as `[[s, a, r, s2], done]` is. Only rows are opened up, and not columns."""
    return any(isinstance(value, list) and not isinstance(structure_of(value), tuple) for value in row)


def _columns_of_tuples(batches: Iterable[Values], width: int, file: File) -> list[Any]:
    records = Records(file.loading)
    for batch in batches:
        rows = _filled(batch, list)
        if odd := [row for row, item in enumerate(rows.items) if len(item) != width]:
            raise InputError(f"the rows are ragged: {rows.name_of(odd[0])} does not have the first one's {width} slots")
        records.row_name, slots = rows.name_of, enumerate(zip(*rows.items, strict=True))
        records.add((leaf for slot, values in slots for leaf in records.leaves((str(slot),), values)), len(rows.items))
    return [UnusableColumn(records.rows, NOTHING) if one is None else one for one in records.frame().values()]


def _members_spooled(episode: Any, spool: Spool) -> Any:
    """An episode's columns, each as an array in the spool if it is regular."""
    if isinstance(episode, dict):
        return {key: _column_spooled(member, spool) for key, member in episode.items()}
    return [_column_spooled(member, spool) for member in episode] if isinstance(episode, list) else episode


def _column_spooled(values: Any, spool: Spool) -> Any:
    if not isinstance(values, list) or not values:
        return _members_spooled(values, spool)
    if isinstance(values[0], dict):
        return _transposed(values, spool)
    facts: list[Fact] = []
    slot = stack_slot("", values, facts)
    if facts or list(slot.parts) != [""] or slot.missing is not None:
        return values
    return spool.keep_column(slot.column)


def _transposed(rows: Any, spool: Spool) -> Any:
    """A list of steps as columns."""
    kinds = set(map(type, rows)) if isinstance(rows, list) else set()
    if (
        kinds == {dict}
        and len(keys := dict.fromkeys(chain(*rows))) <= max(map(len, rows)) + current_limits().sparse_keys
    ):
        return {key: _column_spooled([row.get(key) for row in rows], spool) for key in keys}
    if kinds == {list} and len(set(map(len, rows))) == 1:
        return tuple(_column_spooled(list(column), spool) for column in zip(*rows, strict=True))
    return rows
