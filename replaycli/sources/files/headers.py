"""Finds the header among the first rows of a text file or a sheet, below any titles and above any units."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

from replaycli.errors import InputError
from replaycli.schema import REQUIRED_NAMES
from replaycli.sources.cells import MISSING, is_value
from replaycli.sources.files.dialects import Record
from replaycli.sources.names import role_of
from replaycli.sources.values import spaced_sample
from replaycli.spreadsheets import from_cell

SAMPLED_ROWS = 8
SAMPLED_COLUMNS = 32
MOST_COMPARED_HEADINGS = 200
# A line that is drawn across a table, or a code fence around it.
_RULE = re.compile(r"(?=[-=_*+|: ]*$).*[-=_*]{3}.*|```\w*")


@dataclass(frozen=True)
class Header:
    """What the first rows show of a table. With no header, `line` is 0 and there are no `cells`."""

    line: int
    cells: tuple[str, ...]
    width: int
    """How many cells a row has. Further ones may be there, if they are empty."""
    start: int
    """The first line that may hold a step."""
    titles: int
    """How many lines with text stand above."""
    units: tuple[Record, ...]
    steps: int
    """How many of the first rows stand below."""
    fit: float
    """The share of those that have the right number of cells."""
    values: float
    """The share of the columns that hold something other than text."""

    @property
    def stems(self) -> set[str]:
        """The headings without their indices and members: `obs` for `obs[0]`, `obs_0` and `obs/x`."""
        return {re.split(r"[\[/]|[_. -]?\d+$", cell)[0] for cell in self.cells[:100_000]}

    @property
    def is_familiar(self) -> bool:
        """Whether it names some of a buffer's usual columns."""
        return len(set(map(role_of, self.stems)) - {None}) >= 2

    @property
    def is_ours(self) -> bool:
        """Whether `export` wrote it, so that text stands exactly as `as_cell` gives it."""
        return set(map(from_cell, self.stems)) >= set(REQUIRED_NAMES)

    @property
    def least(self) -> int:
        """The fewest cells that a row may have, since only the header may end with separators."""
        return filled_width(self.cells) or self.width

    def fits(self, cells: Sequence[str]) -> bool:
        return len(cells) == self.width or (len(cells) >= self.least and filled_width(cells) <= self.width)


def filled_width(cells: Sequence[str]) -> int:
    """The number of cells without the empty ones at the end."""
    return len(cells) - sum(1 for _ in takewhile(lambda cell: not cell.strip(), reversed(cells)))


def is_blank(cells: Sequence[str]) -> bool:
    """Whether a row is empty, or only decoration."""
    if cells and cells[0][:1].isalnum():
        return False
    text = "".join(cells).strip(" \t\f\0\x1a\xa0")
    return not text or (_RULE.fullmatch(text) is not None and not MISSING.issuperset(map(str.strip, cells)))


def is_comment(cells: Sequence[str]) -> bool:
    return cells[0].startswith("#") and cells[0].strip() not in MISSING


def find_header(records: Sequence[Record], line: int = 0) -> Header | None:
    """The table that the first records begin, if there are any. `line` is the header's, if the user has given it."""
    rows = [(number, [cell.strip() for cell in cells]) for number, cells in records if not is_blank(cells)]
    below = [row for row in rows if row[0] > line]
    if not rows:
        return None
    # Ids such as #17 are no comments if nothing else is there.
    plain = [row for row in below if not is_comment(row[1])]
    steps = plain if len(plain) > 1 else [row for row in below if not re.match(r"#(\s|$)", row[1][0])]
    widths = Counter(len(cells) for _, cells in steps)
    width = max(widths, key=lambda width: widths[width] * min(width, 4), default=0)
    typed, share = _typed_columns([cells for _, cells in steps if len(cells) == width], width)
    if line and line not in dict(rows):
        raise InputError(f"--pin header={line} names a line that is empty, or is not the start of a row")
    first = next((number for number, cells in steps if _is_step(cells, typed, width)), rows[-1][0] + 1)
    if not line and _counts_columns(dict(rows).get(first, []), steps):
        line = first
    elif not line:
        line = _likeliest([row for row in rows if row[0] < first], width, typed)
    cells = _headings(dict(rows)[line], width) if line else []
    steps = [row for row in steps if row[0] > line] if line else [row for row in steps if _has_values(row[1], typed)]
    units = tuple(takewhile(lambda row: line and row[0] < first and _are_units(row[1], typed), steps))
    steps = steps[len(units) :]
    # R leaves out the heading of the row numbers.
    numbered = (row[0] == str(place) and filled_width(row) == len(cells) + 1 for place, (_, row) in enumerate(steps, 1))
    if line and len(steps) > 1 and all(numbered):
        cells = ["", *cells]
    width = len(cells) or max((filled_width(row) for _, row in steps if len(row) == width), default=width)
    start = max([line, *dict(units)]) + 1 if line else steps[0][0] if steps else first
    least = filled_width(cells) or width
    fit = sum(len(row) >= least and filled_width(row) <= width for _, row in steps) / len(steps) if steps else 0
    titles = sum(number < (line or start) for number, _ in rows)
    return Header(line, tuple(cells), width, start, titles, units, len(steps), fit, share)


def _typed_columns(rows: Sequence[list[str]], width: int) -> tuple[list[int], float]:
    """The places of some columns that mostly hold values, judged well below any titles; and their share."""
    if not rows:
        return [], 0
    sample, typed, filled = spaced_sample(rows[len(rows) // 3 :][len(rows) == 2 :], SAMPLED_ROWS), [], 0
    for place in spaced_sample(range(width), SAMPLED_COLUMNS):
        if texts := [cells[place] for cells in sample if cells[place] not in MISSING]:
            filled += 1
            typed += [place] * (2 * sum(map(is_value, texts)) >= len(texts))
    return typed, len(typed) / max(filled, 1)


def _kinds(cells: Sequence[str], typed: Sequence[int]) -> tuple[int, int]:
    """How many values, and how many words, a row has in the typed columns."""
    texts = [cells[place] for place in typed if place < len(cells) and cells[place] not in MISSING]
    return (values := sum(map(is_value, texts))), len(texts) - values


def _is_step(cells: Sequence[str], typed: Sequence[int], width: int) -> bool:
    """A title such as `Exported,2024-01-01` may have a value too, and be padded to the table's width."""
    values, words = _kinds(cells, typed)
    return len(cells) == width and not words and 2 * values > len(typed) and not cells[0].endswith(":")


def _has_values(cells: Sequence[str], typed: Sequence[int]) -> bool:
    return _kinds(cells, typed)[0] > 0


def _counts_columns(cells: Sequence[str], steps: Sequence[Record]) -> bool:
    """Whether these are pandas' default headings 0, 1, 2, above rows that can't be taken for more of the same."""
    numbers = list(cells[1:] if cells and not cells[0] else cells)
    if len(numbers) < 2 or numbers != list(map(str, range(len(numbers)))):
        return False
    return not cells[0] or any(len(row) > 1 and not row[1].lstrip("-").isdigit() for _, row in steps)


def _likeliest(rows: Sequence[Record], width: int, typed: Sequence[int]) -> int:
    """The line with the most different words, of those above the first step; or 0 if none can be the header.

    In a table of nothing but text, steps look like headers, so it is the first full row.
    """
    ranks, paragraph, previous = {}, 0, 0
    for number, cells in rows:
        paragraph, previous = paragraph + (number > previous + 1), number
        headings, is_plain = _headings(cells, width), not is_comment(cells)
        words = sum(not is_value(cell) for cell in set(headings[:MOST_COMPARED_HEADINGS]) - {""})
        # A header with the wrong number of cells must lead to an error, not pass for a title.
        is_possible = words and len(headings) == width and (words > 1 or width < 3 or all(headings[1:]))
        values, typed_words = _kinds(headings, typed)
        if (is_possible or (is_plain and words > 1)) and (typed_words or not typed):
            is_full = width / 2 < filled_width(headings) <= width <= len(headings) + 1
            is_setting = width == 2 and (is_value(headings[-1]) or headings[0].endswith(":"))
            # Of equals, units come after the header, and settings before an empty line or other comments.
            merits = (words, paragraph) if typed else (2 * words > width, 0)
            ranks[number] = (
                is_full,
                not is_setting,
                typed_words >= values,
                is_plain,
                merits,
                -number if is_plain else number,
            )
    return max(ranks, key=ranks.__getitem__, default=0)


def _headings(cells: list[str], width: int) -> list[str]:
    """Without the # that numpy.savetxt puts first. Its header need not have the rows' separator."""
    if not is_comment(cells) or (cells[0] == "#" and len(cells) == width):
        return cells
    cells = [cells[0].lstrip("# "), *cells[1:]][cells[0].strip("#") == "" :]
    words = re.findall(r"[^,;\s]+", " ".join(cells))
    is_list = len(cells) != width or all(cell.endswith(",") for cell in cells[:-1])
    return words if is_list and len(words) == width else cells


def _are_units(cells: Sequence[str], typed: Sequence[int]) -> bool:
    """A pure number's unit is written as a dash or as 1."""
    values, words = _kinds([{"1": "", "-": "[-]"}.get(cell, cell) for cell in cells], typed)
    others = [cell for place, cell in enumerate(cells) if place not in typed and cell not in MISSING]
    return not values and words > 0 and (words > 1 or all(cell[0] in "[(" for cell in others))
