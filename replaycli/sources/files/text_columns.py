"""One column of a text table, whose spelling may have to change when a later batch disproves it."""

import json
import re
import shlex
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from replaycli.labels import CODE
from replaycli.limiting import current_limits
from replaycli.schema import Array
from replaycli.sources import cells
from replaycli.sources.cells import MisfitError, Spelling
from replaycli.sources.columns import Column, described, stacked
from replaycli.sources.files.batches import Batches
from replaycli.sources.files.dialects import LINE_END
from replaycli.sources.files.opened import Loading
from replaycli.sources.names import role_of
from replaycli.sources.spellings.numbers import PADDED
from replaycli.sources.values import UnusableColumn, spaced_sample
from replaycli.spreadsheets import MARK, from_cell, is_plain

# What a quick parser may make of a column.
TEXT, INTEGERS, POINT_FLOATS, COMMA_FLOATS, LOCAL_TIMES, ZONED_TIMES = range(6)
SAMPLED_CELLS = 24


@dataclass(frozen=True)
class Texts:
    """A batch of one column: its distinct cells, and for each row the place of its own."""

    distinct: list[str]
    codes: Array

    @classmethod
    def of(cls, texts: Sequence[str]) -> "Texts":
        places = {text: place for place, text in enumerate(dict.fromkeys(texts))}
        return cls(list(places), np.fromiter(map(places.__getitem__, texts), CODE, len(texts)))


@dataclass(frozen=True)
class Cell:
    """An example for a message."""

    line: int
    text: str
    why: str = ""

    def __str__(self) -> str:
        text = self.text if len(self.text) <= 50 else f"{self.text[:30]} (and more)"
        return f"line {self.line:,} has {text!r}{', ' if self.why[:2] in ('wh', 'of') else ' '}{self.why}"


class TextColumn:
    """Reads its batches in the first spelling that no cell has disproved, and as text once there is none.

    If that changes the meaning of earlier rows, it turns `stale`, and must be given them again after `restart`.
    With `marked`, text stands as `as_cell` writes it.
    """

    def __init__(self, name: str, loading: Loading, *, marked: bool, pins: Mapping[str, Any]) -> None:
        self.name, self._loading, self._marked, self._pins = name, loading, marked, pins
        self._is_pinned = name.casefold() in map(str.casefold, pins.get("text", ()))
        unwanted = {value for key, values in cells.CONVENTIONS.values() for value in values if pins.get(key)}
        unwanted -= {pins.get("decimal"), pins.get("dates")}
        self._spellings = [one for one in cells.spellings_for(name) if not self._is_pinned]
        self._spellings = [one for one in self._spellings if one.convention not in unwanted]
        self._misfits: dict[Spelling, Cell] = {}
        self._ambiguous: dict[Spelling, Cell] = {}
        self.is_settled, self._is_plain, self._members = False, True, dict[str, TextColumn]()
        self._doubt: str | None = None
        self._is_spaced = False
        self.restart()

    def restart(self) -> None:
        self._batches, self._sample = Batches(self._loading.spool), list[str]()
        self._is_stale = self._has_values = self._has_floats = False
        self._missing_words, self._example, self._padded = set[str](), "", ""
        self._shape: tuple[int, ...] | None = None
        for member in self._members.values():
            member.restart()

    @property
    def stale(self) -> bool:
        return self._is_stale or any(member.stale for member in self._members.values())

    @property
    def spelling(self) -> Spelling | None:
        return self._spellings[0] if self._spellings else None

    @property
    def hint(self) -> int:
        """What a quick parser may make of the next batch, which is only what this column would make of it."""
        if not (self.spelling and self._has_values and self._is_plain):
            return TEXT
        if self.spelling.kind == cells.TIMES:
            return TEXT if self._is_spaced else ZONED_TIMES if self.spelling.zoned else LOCAL_TIMES
        if not self._has_floats:
            return INTEGERS
        return TEXT if self._rival else POINT_FLOATS if self.spelling.convention == "point" else COMMA_FLOATS

    @property
    def proven(self) -> str:
        """The convention, such as `comma` or `day-first`, that a cell of this column has shown to be the file's."""
        is_proven = self._has_values and self.spelling and self.spelling.rival in self._misfits
        return self.spelling.convention if self.spelling and is_proven else ""

    @property
    def ambiguous(self) -> Cell | None:
        """The first cell that the other convention reads differently, as long as that reads them all."""
        return self._ambiguous.get(self._spellings[0]) if self._has_rival else None

    @property
    def _has_rival(self) -> bool:
        return len(self._spellings) > 1 and self._spellings[1] == self._spellings[0].rival

    @property
    def _rival(self) -> Spelling | None:
        return self._spellings[1] if self._has_rival and not self.is_settled else None

    def settle(self, convention: str) -> None:
        """Choose between the two conventions. A later cell can still disprove the choice."""
        if self.spelling and self.spelling.convention != convention:
            self._spellings[:2] = self._spellings[1::-1]
            self._is_stale = True
        self.is_settled = True

    def distrust(self) -> None:
        """Keep it as text: it is `ambiguous` and nothing settles that, or what it has `proven` is not credible."""
        if self.is_settled:
            # Its evidence has fallen away. Cells of its own may tell, but were not compared since.
            self.is_settled, self._is_stale = False, True
            return
        key, (one, other) = cells.CONVENTIONS[self._spellings[0].kind]
        if cell := self.ambiguous:
            ways = "a fraction or thousands" if key == "decimal" else "the day or the month first"
            cell = replace(cell, why=f"which may have {ways}, and no other cell tells")
            self._doubt = f"{cell}; pass --pin {key}={one} or --pin {key}={other}"
            self._loading.spellings.wanted.add(key)
        else:
            cell = self._misfits[replace(self._spellings[0], convention=one)]
            self._doubt = self._text_advice(replace(cell, why="where other columns have decimal points"))
        self._spellings, self._is_stale = [], True

    def add(self, batch: Texts | Column, line_of: Callable[[int], int]) -> None:
        """A batch is texts, or the values that a quick parser made by the `hint`. `line_of` gives a row's line."""
        if not isinstance(batch, Texts):
            self._sample += [self._example] * SAMPLED_CELLS
            return self._keep(batch, batch.shape[0])
        if self.spelling is None and self._batches.is_unusable(self.name):
            return self._keep(None, len(batch.codes))
        texts = batch.distinct if self._marked else _tidied(batch.distinct)

        def cell(text: str, why: str = "") -> Cell:
            return Cell(line_of(int(np.argmax(batch.codes == texts.index(text)))), text, why)

        absent = None if all(texts) else np.array([not text for text in texts])[batch.codes]
        codes = batch.codes if absent is None else batch.codes[~absent]
        self._sample += [texts[code] for code in codes[:: len(codes) // SAMPLED_CELLS + 1]]
        # A parser takes spaces around a number, but not around a time.
        self._is_spaced |= texts != batch.distinct
        while self.spelling:
            try:
                return self._add_values(self.spelling, texts, batch.codes, cell, line_of)
            except MisfitError as misfit:
                self._misfits[self._spellings.pop(0)] = cell(misfit.text, misfit.why)
                self._is_stale |= self._has_values or (bool(self._missing_words) and not self._spellings)
                self.is_settled, self._shape, self._members = False, None, {}
        labels = tuple(map(from_cell, texts) if self._marked else texts)
        self._keep(described(batch.codes, labels=labels, absent=absent) if len(codes) else None, len(batch.codes))

    def _add_values(
        self,
        spelling: Spelling,
        texts: list[str],
        codes: Array,
        cell: Callable[..., Cell],
        line_of: Callable[[int], int],
    ) -> None:
        if self._marked and (text := next((one for one in texts if one.startswith(MARK) or is_plain(one)), None)):
            raise MisfitError(text, f"among {spelling.kind}")
        missing = spelling.missing
        present = texts if missing.isdisjoint(texts) else [text for text in texts if text not in missing]
        if not present:
            self._missing_words.update(filter(None, texts))
            return self._keep(None, len(codes))
        plain = spelling.plain(present)
        values: Any = spelling.values(present, self._shape) if plain is None else plain
        if spelling.kind == cells.DICTS:
            self._add_members(dict(zip(present, values, strict=True)), texts, codes, line_of)
            self._has_values = True
            return self._keep(None, len(codes))
        column = described(stacked(values) if plain is None else plain, times=spelling.kind == cells.TIMES)
        if rival := self._rival:
            self._compare(rival, present, column, cell)
        if column.dtype.kind != "f" and not self._padded and (padded := PADDED.search("\n".join(present))):
            self._padded = padded[0]
        if plain is None and self._is_plain:
            self._example = next((text for text in present if spelling.plain([text]) is None), present[0])
        self._example, self._shape = self._example or present[0], column.shape[1:]
        self._has_values, self._has_floats = True, self._has_floats or column.dtype.kind == "f"
        self._is_plain &= plain is not None and not self._padded
        self._keep(cells.with_gaps(column, texts, missing, codes), len(codes))

    def _compare(self, rival: Spelling, texts: list[str], column: Column, cell: Callable[..., Cell]) -> None:
        try:
            others = rival.plain(texts)
            differs = column[:] != (stacked(rival.values(texts))[:] if others is None else others)
        except MisfitError as misfit:
            self._misfits[self._spellings.pop(1)] = cell(misfit.text, misfit.why)
            return
        differs &= column[:] == column[:]
        if differs.any() and self._spellings[0] not in self._ambiguous:
            self._ambiguous[self._spellings[0]] = self._ambiguous[rival] = cell(texts[int(np.argmax(differs))])

    def _add_members(
        self, dicts: Mapping[str, Mapping[str, str]], texts: list[str], codes: Array, line_of: Callable[[int], int]
    ) -> None:
        """Each key of printed dicts is a column of its own."""
        keys = dict.fromkeys([*self._members, *(key for members in dicts.values() for key in members)])
        if len(keys) > current_limits().sparse_keys + max(map(len, dicts.values())):
            raise MisfitError(list(dicts)[-1], "which brings ever more keys")
        for key in keys:
            if key not in self._members:
                pins = {**self._pins, "decimal": "point"}
                self._members[key] = TextColumn(f"{self.name}/{key}", self._loading, marked=True, pins=pins)
            member = self._members[key]
            member._keep(None, self._batches.rows - member._batches.rows)
            member.add(Texts([dicts.get(text, {}).get(key, "") for text in texts], codes), line_of)

    def _keep(self, column: Column | None, rows: int) -> None:
        self._batches.add({self.name: None if self._is_stale else column}, rows)

    def end(self) -> None:
        """After the last batch: a column that has only words such as `none` is text."""
        if self.spelling and not self._has_values and self._missing_words - cells.NO_VALUE:
            is_nan = all(word.lower() == "nan" for word in self._missing_words)
            self._spellings, self._is_stale = self._spellings[1:] if is_nan else [], True

    def results(self) -> Iterator[tuple[str, Column | UnusableColumn | None]]:
        """The column by its name, or one for each key of its dicts."""
        for member in self._members.values():
            member._keep(None, self._batches.rows - member._batches.rows)
            yield from member.results()
        if self._members:
            return
        column, doubt = self._batches.columns().get(self.name), None if self.spelling else self._doubt or self._mixed()
        if doubt and isinstance(column, UnusableColumn):
            column = replace(column, reason=doubt)
        elif doubt and column is not None and not isinstance(column, UnusableColumn):
            column = described(column, doubt=doubt)
        if column is not None and not doubt:
            shared = self._loading.spellings
            shared.proven.add(self.proven)
            (shared.values if self.spelling else shared.texts)[self.name] += 1
            shared.quantities.update([self.name] if self.spelling and self._has_floats else [])
        self._tell()
        yield self.name, column

    def _mixed(self) -> str | None:
        """The doubt about a column of text whose cells are mostly values."""
        sample = [text for text in self._sample if text not in cells.MISSING]
        sample = spaced_sample(sample, SAMPLED_CELLS) if sample and not self._is_pinned else []
        values = [text for text in sample if cells.is_value(text) and not (self._marked and is_plain(text))]
        counts = Counter(one for text in values for one in self._misfits if one.fits(text))
        if not counts or 2 * len(values) < len(sample):
            return None
        meant = max(self._misfits, key=lambda one: (counts[one], self._misfits[one].line, one.convention))
        # Ids may be any text, and so may answers.
        if meant.are_ids or (meant.kind == cells.FLAGS and role_of(self.name) not in cells.QUANTITY_ROLES):
            return None
        return self._text_advice(self._misfits[meant])

    def _text_advice(self, cell: Cell) -> str:
        return f"{cell}; correct the file, or pass --pin {shlex.quote(self._text_pin)} if it is text"

    @property
    def _text_pin(self) -> str:
        names = (*self._pins.get("text", ()), self.name)
        is_bare = re.compile(r"(?!none$|auto$)\w([\w/ ]*\w)?", re.IGNORECASE).fullmatch
        return "text=" + ",".join(name if is_bare(name) else json.dumps(name, ensure_ascii=False) for name in names)

    def _tell(self) -> None:
        """Show how cells were read, where that is not plain to see."""
        spelling, told = self.spelling, (one.data.get("column") for one in self._loading.facts)
        if not (spelling and self._has_values):
            return
        if spelling.convention == "comma" and self._has_floats:
            self._loading.note("decimal_commas")
        if self._is_plain or self.name in told:
            return
        if self._padded and spelling.kind == cells.NUMBERS:
            self._loading.note("padded", column=self.name, text=self._padded, pin=self._text_pin)
        elif _is_odd(self._example, spelling):
            value = spelling.value(self._example)
            if spelling.kind == cells.TIMES:
                value = f"{np.datetime64(int(value), 's')} UTC".replace("T", " ", 1)
            shown = f"{value} seconds" if spelling.kind == cells.DURATIONS else str(value)
            self._loading.note("spelled", column=self.name, text=self._example, value=shown)


def _is_odd(text: str, spelling: Spelling) -> bool:
    """Whether it is a time, or a number with a unit, groups of digits or an accountant's minus."""
    if spelling.kind != cells.NUMBERS:
        return spelling.kind in (cells.TIMES, cells.DURATIONS)
    mark = "." if spelling.convention == "point" else ","
    return not re.fullmatch(rf"[-+]?(\d*[{mark}]?\d*(e[-+]?\d+)?|[a-z]+)|[<\w.].*\(.*", text, re.IGNORECASE | re.DOTALL)


def _tidied(texts: list[str]) -> list[str]:
    """Without what can't be seen: spaces around, and other forms of the same accents, spaces and line breaks."""
    whole = "".join(texts)
    if not whole.isascii() or "\r" in whole or "\0" in whole:
        texts = [LINE_END.sub("\n", unicodedata.normalize("NFC", text)).replace("\xa0", " ") for text in texts]
        texts = [text.strip("\0\ufeff") for text in texts]
    return list(map(str.strip, texts))
