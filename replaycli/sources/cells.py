"""What the text in a table's cells means: numbers, yes and no, times, or printed vectors and dicts."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from replaycli.schema import Array, absent_value
from replaycli.sources.columns import Column, annotations_of, described, stacked
from replaycli.sources.names import EPISODE_LABELS, FLAG_ROLES, NUMBER_ROLES, role_of
from replaycli.sources.spellings.numbers import FLAG_WORDS, PADDED, flag, number, plain_numbers
from replaycli.sources.spellings.printed import ShortenedError, printed_members, printed_value
from replaycli.sources.spellings.times import duration, iso_moments, moment

NUMBERS, FLAGS, TIMES, DURATIONS, VECTORS, DICTS = "numbers", "flags", "times", "durations", "vectors", "dicts"
# For the kinds that can be read in two ways: the pin that chooses, and its values.
CONVENTIONS = {NUMBERS: ("decimal", ("point", "comma")), TIMES: ("dates", ("day-first", "month-first"))}
QUANTITY_ROLES = ("observations", "next_observations", *NUMBER_ROLES, *FLAG_ROLES)
CURRENCIES = "$€£¥₹₩₽"


def _cased(words: str) -> frozenset[str]:
    return frozenset(one for word in words.split() for one in (word, word.lower(), word.upper(), word.title()))


NO_VALUE = _cased("NA n/a <NA> null NaT \\N #N/A #DIV/0! #VALUE! #REF! #NAME? #NUM! #NULL! #NV") | {""}
MISSING = NO_VALUE | _cased("none missing - -- ? . \u2013 \u2014")
"""Cells without a value, among values. Unlike `NO_VALUE`, the others are text if their column holds nothing else."""
_MISSING_UNLESS_NUMBERS = MISSING | _cased("NaN []")
_ID = re.compile(r"(?i:(?<![a-z])(?:ids?|uid|code|zip|serial|sku))$|[a-z]I[dD]$")
# An integer that a float may not hold.
_LARGE = re.compile(r"[\[( ,-]\d{16,}(?![\d.])")
_COMMON_VALUE = re.compile(r"-?\d+([.,]\d+)?(e[-+]\d+)?")
_MAY_BE_VALUE = re.compile(r"[\W\d]|[\w.]+\(|[a-z]{3,9}\.?,?[-/ ].*\d{4}|p[t\d]|nan$|inf", re.IGNORECASE)


@dataclass(frozen=True)
class Spelling:
    """One way to read the cells of a column."""

    kind: str
    convention: str = ""
    unit: str = ""
    """For numbers: what stands beside each."""
    hundredths: bool = False
    are_ids: bool = False
    """Whether to reject numbers that would not come back as written, such as 007."""
    zoned: bool = False
    short: bool = False
    """For flags: whether t, y, on, x, oui and the like count."""

    @cached_property
    def rival(self) -> "Spelling | None":
        """The same, but with the other convention."""
        others = [one for one in CONVENTIONS[self.kind][1] if one != self.convention] if self.convention else []
        return replace(self, convention=others[0]) if others else None

    @property
    def missing(self) -> frozenset[str]:
        return MISSING if self.kind == NUMBERS else _MISSING_UNLESS_NUMBERS

    def value(self, text: str) -> Any:
        """Raises ValueError if the text is not spelled in this way."""
        if self.kind == NUMBERS:
            found = number(text, self.convention, self.unit, hundredths=self.hundredths)
            if self.are_ids and (PADDED.match(text) or (isinstance(found, int) and not -(2**63) <= found < 2**64)):
                raise ValueError(text)
            return found
        if self.kind == TIMES:
            return moment(text, self.convention, zoned=self.zoned)
        if self.kind == FLAGS:
            return flag(text, short=self.short)
        return {DURATIONS: duration, VECTORS: _vector, DICTS: printed_members}[self.kind](text)

    def fits(self, text: str) -> bool:
        """Whether the text is meant in this way, even if it has been shortened."""
        try:
            self.value(text)
        except ValueError as error:
            return isinstance(error, ShortenedError) and self.kind == VECTORS
        return True

    def plain(self, texts: Sequence[str]) -> Array | None:
        """The values of all the texts at once, if they are bare numbers or ISO times."""
        if self.kind == NUMBERS and not self.unit and not (self.are_ids and PADDED.search("\n".join(texts))):
            return plain_numbers(texts, self.convention)
        return iso_moments(texts, zoned=self.zoned) if self.kind == TIMES else None

    def values(self, texts: Sequence[str], shape: tuple[int, ...] | None = None) -> list[Any]:
        """The value of each text. Vectors must have this `shape`, or else the first one's. Raises MisfitError."""
        values = []
        for text in texts:
            try:
                values.append(value := self.value(text))
            except ShortenedError:
                raise MisfitError(text, "which was printed with ... in place of some values") from None
            except ValueError:
                raise MisfitError(text, f"among {self._plural}") from None
            if self.kind == VECTORS and value.shape != (shape := shape or value.shape):
                raise MisfitError(text, f"of shape {value.shape}, among vectors of shape {shape}")
        return values

    @property
    def _plural(self) -> str:
        if self.kind == TIMES:
            return f"times {'with' if self.zoned else 'without'} a time zone"
        return self.kind + (f" in {self.unit}" if self.unit else " with decimal commas" * (self.convention == "comma"))


class MisfitError(ValueError):
    """A text does not fit a spelling. `why` is a phrase to follow it in a message."""

    def __init__(self, text: str, why: str) -> None:
        self.text, self.why = text, why


def spellings_for(name: str) -> list[Spelling]:
    """All the ways to read a column with this heading. The first that fits every cell is the one to take."""
    own_unit = re.search(r"[\[(]([^\d\[\]()][^\[\]()]*)[\])]$|[_ ](\D\w*)$", name)
    unit = (own_unit[1] or own_unit[2]) if own_unit else ""
    in_percent = re.search("%|percent|pct", name, re.IGNORECASE) is not None
    return list(_spellings(unit, in_percent=in_percent, are_ids=is_id(name), short=role_of(name) in FLAG_ROLES))


@lru_cache(maxsize=256)
def _spellings(own_unit: str, *, in_percent: bool, are_ids: bool, short: bool) -> list[Spelling]:
    numbers = [
        Spelling(NUMBERS, decimal, unit, hundredths=unit == "%" and not in_percent, are_ids=are_ids)
        for unit in dict.fromkeys(["", "%", *CURRENCIES, own_unit])
        for decimal in CONVENTIONS[NUMBERS][1]
    ]
    times = [Spelling(TIMES, order, zoned=zoned) for zoned in (False, True) for order in CONVENTIONS[TIMES][1]]
    flags = Spelling(FLAGS, short=short)
    # (1,5) is a pair before it is an accountant's -1.5.
    return [Spelling(VECTORS), *numbers[:2], flags, *times, Spelling(DURATIONS), Spelling(DICTS), *numbers[2:]]


def is_id(name: str) -> bool:
    """Whether a heading suggests that its column's digits name things, and don't count them."""
    return role_of(name) == EPISODE_LABELS or _ID.search(name) is not None


_ANY = spellings_for("")


def is_value(text: str) -> bool:
    """Whether a cell spells anything but text."""
    if _COMMON_VALUE.fullmatch(text) or text.lower() in FLAG_WORDS:
        return True
    return bool(_MAY_BE_VALUE.match(text)) and any(one.fits(text) for one in _ANY)


def with_gaps(values: Column, texts: Sequence[str], missing: frozenset[str], codes: Array | None = None) -> Column:
    """A row for each text, or for each of the `codes` into them, given the `values` of those that are not missing."""
    array, absent = values[:], None
    if len(array) < len(texts):
        absent = np.fromiter(map(missing.__contains__, texts), bool, len(texts))
        array = np.full((len(texts), *array.shape[1:]), absent_value(array.dtype), array.dtype)
        array[~absent] = values[:]
    if codes is not None:
        array, absent = array[codes], None if absent is None else absent[codes]
    return described(annotations_of(values), values=array, absent=absent)


def from_text(name: str, texts: Sequence[str]) -> Column | None:
    """Strings of a format that has types, as what they spell, or None if they are just text. Empty ones are absent.

    ISO 8601 times and printed vectors count under any name. Numbers, yes and no count only under the name of a state,
    a number or a flag, since ids such as 007 were saved as text on purpose.
    """
    if not (present := [text for text in texts if text]):
        return None
    for zoned in (False, True):
        if (times := iso_moments(present, zoned=zoned)) is not None:
            return with_gaps(described(times, times=True), texts, frozenset([""]))
    vectors = _column(texts, Spelling(VECTORS)) if re.match(r"[\[(<]|[\w.]+\(", present[0]) else None
    if vectors is None and (role_of(name) in QUANTITY_ROLES or re.match(r"[\w.]+\(", present[0])):
        return _numbers(texts, short=role_of(name) in FLAG_ROLES)
    return vectors


def as_numbers(texts: Sequence[str]) -> Array | None:
    """The number or flag that each text spells, with NaN for a missing one; or None if any spells neither."""
    if (column := _numbers(texts, short=True)) is None:
        return None
    absent = annotations_of(column).absent
    return column[:] if absent is None else np.where(absent[:], np.nan, column[:])


def _numbers(texts: Sequence[str], *, short: bool) -> Column | None:
    """Any one batch must settle what a comma means, so 1,234 alone stays text."""
    point = _column(texts, Spelling(NUMBERS, "point"))
    if point is None or any("," in text and "(" not in text for text in texts):
        comma = _column(texts, Spelling(NUMBERS, "comma"))
        if point is not None and comma is not None:
            return None
        point = comma if point is None else point
    return _column(texts, Spelling(FLAGS, short=short)) if point is None else point


def _column(texts: Sequence[str], spelling: Spelling) -> Column | None:
    texts, missing = [text.strip() for text in texts], spelling.missing
    if present := [text for text in texts if text not in missing]:
        with suppress(MisfitError):
            values = spelling.plain(present)
            return with_gaps(stacked(spelling.values(present)) if values is None else values, texts, missing)
    return None


def _vector(text: str) -> Array:
    vector = np.array(printed_value(text))
    if (
        not (vector.ndim and vector.size)
        or vector.dtype.hasobject
        or (vector.dtype.kind == "f" and _LARGE.search(text))
    ):
        raise ValueError(text)
    return vector
