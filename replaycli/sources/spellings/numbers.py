"""Numbers as people and spreadsheets write them, and the words for yes and no."""

import re
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal

import numpy as np

from replaycli.dtypes import is_large
from replaycli.schema import Array
from replaycli.sources.spellings.printed import printed_value

# Excel writes TRUE and FALSE in its user's language.
_YES = "true yes wahr vrai verdadero verdadeiro vero waar prawda истина np.true_"
_NO = "false no falsch faux falso onwaar fałsz ложь np.false_"
FLAG_WORDS = dict.fromkeys(_YES.split(), True) | dict.fromkeys(_NO.split(), False)
# These mean yes and no only where a flag is expected.
_SHORT_YES, _SHORT_NO = "t y on x ✓ oui ja si sí sì sim tak да", "f n off non nein nee nej não nie нет"
SHORT_FLAG_WORDS = dict.fromkeys(_SHORT_YES.split(), True) | dict.fromkeys(_SHORT_NO.split(), False)

# Full-width characters, minus signs and dashes, narrow spaces, and the Swiss apostrophe.
_TO_ASCII = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)} | str.maketrans(
    "\u2212\u2013\xa0\u2009\u202f\u2019", "--   '"
)
_NUMBER = {
    decimal: re.compile(
        rf"[-+]?(?:(?:\d+|[1-9]\d{{0,2}}(?P<group>[{group} '])(?:\d\d(?P=group))*\d{{3}}(?:(?P=group)\d{{3}})*)"
        rf"(?:{mark}\d*)?|{mark}\d+)(?:[eE][-+]?\d+)?",
        re.ASCII,
    )
    for decimal, mark, group in (("point", r"\.", ","), ("comma", ",", "."))
}
_SPECIAL = re.compile(r"[-+]?(?:nan|inf|infinity)", re.IGNORECASE)
_NEGATIVE = re.compile(r"\(([^-+()]+)\)|([^-+]+)-")
_NOT_WHOLE = re.compile(r"[^-0-9\n]")
_NOT_PLAIN = {"point": re.compile(r"[^-+0-9.eE\n]"), "comma": re.compile(r"[^-+0-9,eE\n]")}
_NAN_OR_INFINITY = re.compile(r"nan|NaN|inf")
PADDED = re.compile(r"^0[0-9]+$", re.MULTILINE)


def number(text: str, decimal: str, unit: str = "", *, hundredths: bool = False) -> float:
    """An exact int or a float. `decimal` is `point` or `comma`, and `unit` must stand before or after the digits."""
    if unit not in text:
        raise ValueError(text)
    text = text if text.isascii() else text.translate(_TO_ASCII)
    if negative := _NEGATIVE.fullmatch(text):
        text = "-" + (negative[1] or negative[2])
    if unit:
        text = re.sub(rf"^([-+]?){re.escape(unit)} ?| ?{re.escape(unit)}$", r"\1", text, count=1)
    if not (match := _NUMBER[decimal].fullmatch(text)):
        value = float(text) if _SPECIAL.fullmatch(text) else _wrapped(text)
        return int(value) if isinstance(value, bool) else value
    digits = text.replace(match["group"] or " ", "").replace(",", ".")
    if hundredths:
        return float(Decimal(digits).scaleb(-2)) if "e" not in digits.lower() else float(digits) / 100
    return int(digits) if len(digits) < 300 and digits.lstrip("+-").isdigit() else float(digits)


def flag(text: str, *, short: bool = False) -> bool:
    """A word for yes or no, or else 1 or 0."""
    word = text.lower()
    if (value := FLAG_WORDS.get(word, SHORT_FLAG_WORDS.get(word) if short else None)) is not None:
        return value
    if (other := number(text, "comma" if "," in text else "point")) not in (0, 1):
        raise ValueError(text)
    return bool(other)


def _wrapped(text: str) -> float:
    """The value in `tensor(0.5)` or `np.float32(0.5)`."""
    if not (text.endswith((")", ">")) and text[0] != "(" and isinstance(value := printed_value(text), int | float)):
        raise ValueError(text)
    return value


def plain_numbers(texts: Sequence[str], decimal: str) -> Array | None:
    """All the texts at once, if they are bare numbers that int64 or float64 holds exactly: what C parsers read too."""
    lines = "\n".join(texts)
    with suppress(ValueError, OverflowError):
        if not _NOT_WHOLE.search(lines):
            return np.fromiter(map(int, texts), np.int64, len(texts))
        if not _NOT_PLAIN[decimal].search(_NAN_OR_INFINITY.sub("", lines) if "n" in lines.lower() else lines):
            pointed = texts if decimal == "point" else [text.replace(",", ".") for text in texts]
            floats = np.fromiter(map(float, pointed), np.float64, len(texts))
            return None if may_be_rounded(floats) else floats
    return None


def may_be_rounded(floats: Array) -> bool:
    """Whether any of these could have been written as an integer that a float does not hold."""
    return is_large(floats) and is_large(floats[np.isfinite(floats)])
