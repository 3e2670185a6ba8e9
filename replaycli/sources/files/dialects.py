"""Splits delimited text into cells."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

from replaycli.sources.spellings.printed import MOST_DEPTH

Record: TypeAlias = tuple[int, list[str]]
"""The line on which a row starts, counting from 1, and its cells."""

SPACES = " "
"""As a separator: any run of spaces and tabs."""
# The csv module doubles the CR if a file is opened on Windows without newline="".
LINE_END = re.compile(r"\r{0,2}\n|\r")
_LINE = re.compile(rf"([^\r\n]*)(?:{LINE_END.pattern}|\Z)")
_OPENING = re.compile(r" *[\w.]*[\[({]")
_BRACKET = re.compile(r"[\[\](){}]")


class _UnfinishedError(Exception):
    """The text ends inside a cell."""


@dataclass(frozen=True)
class Dialect:
    """Quotes count only if they enclose a whole cell. Any other is part of the text, as in `5" pipe`."""

    separator: str
    quote: str = '"'
    bracketed: bool = False
    """Whether lists stand without quotes, so that separators and line breaks inside brackets don't count."""

    def records(self, text: str, line: int = 1, *, final: bool = True) -> tuple[list[Record], str]:
        """The rows in text that starts on `line`. Unless it is `final`, also the rest, if it ends inside a cell."""
        records: list[Record] = []
        position = 0
        while position < len(text) and (match := _LINE.match(text, position)):
            if self.quote not in match[1] and not self.bracketed:
                cells = match[1].split(None if self.separator == SPACES else self.separator)
                records.append((line, cells))
                position, line = match.end(), line + 1
                continue
            try:
                cells, end = self._cells(text, position, final)
            except _UnfinishedError:
                break
            records.append((line, cells))
            position, line = end, line + (1 if end == match.end() else len(LINE_END.findall(text, position, end)))
        return records, text[position:]

    def _cells(self, text: str, position: int, final: bool) -> tuple[list[str], int]:
        """One row's cells, and where the next row starts."""
        quoted, unclosed, bare, between = self._patterns
        cells = []
        while True:
            if match := quoted.match(text, position):
                doubled = match[1] is not None
                cell = match[1].replace(2 * self.quote, self.quote) if doubled else re.sub(r"\\(.)", r"\1", match[2])
            elif not final and unclosed.match(text, position):
                raise _UnfinishedError
            else:
                is_list = self.bracketed and _OPENING.match(text, position)
                match = bare.match(text, _past_brackets(text, position, final) if is_list else position)
                assert match is not None
                cell = text[position : match.end()]
            cells.append(cell)
            if not (separator := between.match(text, match.end())):
                end = _LINE.match(text, match.end())
                return cells, end.end() if end else len(text)
            position = separator.end()

    @cached_property
    def _patterns(self) -> tuple[re.Pattern[str], ...]:
        mark, quote, spaced = re.escape(self.separator), self.quote, self.separator == SPACES
        stops = r" \t\r\n" if spaced else rf"{mark}\r\n"
        inside = f"[^{quote}]*(?:{quote}{quote}[^{quote}]*)*"
        escaped = rf"(?:[^{quote}\\\r\n]|\\.)*"
        patterns = (
            rf" *{quote}(?:({inside})|({escaped})){quote}{'' if spaced else ' *'}(?![^{stops}])",
            rf" *{quote}{inside}\Z",
            rf"[ \t]*[^{stops}]*" if spaced else f"[^{stops}]*",
            r"[ \t]+(?=\S)" if spaced else mark,
        )
        return tuple(map(re.compile, patterns))


def _past_brackets(text: str, position: int, final: bool) -> int:
    """Where the brackets that open at `position` close, or `position` if they never do."""
    depth = 0
    for bracket in _BRACKET.finditer(text, position):
        if not (depth := depth + (1 if bracket[0] in "[({" else -1)):
            return bracket.end()
        if depth > MOST_DEPTH:
            return position
    if not final:
        raise _UnfinishedError
    return position
