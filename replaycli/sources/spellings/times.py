"""Dates and times as seconds since 1970, and durations and clock times as seconds."""

import re
from collections.abc import Sequence
from datetime import date
from functools import lru_cache

import numpy as np

from replaycli.schema import Array
from replaycli.spreadsheets import MONTHS

DAY = 86_400
_EPOCH = date(1970, 1, 1).toordinal()
# Hours ahead of UTC. Names that mean several zones, such as CST and IST, are left out.
_ZONES = {"z": 0, "utc": 0, "gmt": 0, "wet": 0, "west": 1, "cet": 1, "cest": 2, "eet": 2, "eest": 3, "jst": 9, "kst": 9}
_ZONES |= {"est": -5, "edt": -4, "mst": -7, "mdt": -6, "pst": -8, "pdt": -7}
_CLOCK = r"(\d\d?):([0-5]\d)(?::([0-5]\d)(?:[.,](\d+))?)?(?: ?([ap])\.?m\b\.?)?"
_CLOCK_AFTER_DATE = re.compile(rf"(?:(?<=\d)[t_:]|,?(?<! ) +(?:at )?){_CLOCK} ?")
_OFFSET = re.compile(r"(?:utc|gmt)? ?([-+])([01]?\d)(?::?([0-5]\d))?(?: [a-z]+|\[[\w/]+\])?")
# As in the names of files: 2024-03-14_08-00-00, 20240314T080000.
_STAMP = re.compile(r"^(\d{4})-?(\d\d)-?(\d\d)[-_t ](\d\d)([-_]?)(\d\d)\5(\d\d)(?=$|[.z])")
_MONTH = re.compile(r"(?:19|20)\d\d-(?:0[1-9]|1[0-2])")
_WEEKDAY = re.compile(r"^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? +")
_YEAR_FIRST = re.compile(r"(\d{4})(?:([-/.])(\d\d?)\2|年(\d\d?)月)(\d\d?)日?")
# Two digits for the year would also fit 24-03-01, and the version 1.2.10.
_YEAR_LAST = re.compile(r"\d\d?([-/.])\d\d?\1\d{4}|\d\d?/\d\d?/\d\d|\d\d\.\d\d\.\d\d")
_NAMED = (
    re.compile(r"(?P<day>\d\d?)(?:st|nd|rd|th|\.)?[-/ ]?(?P<month>[a-z]{3,9})\.?,?[-/ ]?(?P<year>\d\d|\d{4})"),
    re.compile(r"(?P<month>[a-z]{3,9})\.?[-/ ]+(?P<day>\d\d?)(?:st|nd|rd|th)?,?[-/ ](?P<year>\d{4})"),
    re.compile(r"(?P<year>\d{4})[-/ ](?P<month>[a-z]{3,9})[-/ ](?P<day>\d\d?)"),
)
_DURATION = re.compile(r"(?:(-?\d{1,9}) days?,? \+?|(-))?(\d{1,9}):([0-5]\d):([0-5]\d)(?:[.,](\d+))?|(-?\d{1,9}) days?")
_ISO_DURATION = re.compile(r"p(?:(\d{1,9})d)?t(?=\d)(?:(\d{1,9})h)?(?:(\d{1,9})m)?(?:(\d{1,9})(?:\.(\d+))?s)?")
_MINUTES = re.compile(r"(\d\d?):([0-5]\d)[.,](\d+)")
_SHAPE = str.maketrans("123456789", "000000000")
_ISO_SHAPE = re.compile(r"0000-00-00(?:[T ]00:00(?::00(?:\.0{1,9})?)?(?P<zone>Z|[-+]00(?::?00)?)?)?")


def moment(text: str, order: str, *, zoned: bool) -> float:
    """`order` is `day-first` or `month-first`. A time has a zone if `zoned`, and else it has none and counts as UTC."""
    day, seconds, fraction, zone = _STAMP.sub(r"\1-\2-\3 \4:\6:\7", text.lower()), 0, 0.0, ""
    if clock := _CLOCK_AFTER_DATE.search(day):
        day, zone = day[: clock.start()], day[clock.end() :]
        seconds, fraction = _time_of_day(*clock.groups())
        # C's ctime puts the year last.
        if zone[-4:].isdigit() and zone[-5:-4] in ("", " "):
            day, zone = f"{day} {zone[-4:]}", zone[:-5]
    if bool(zone) != zoned:
        raise ValueError(text)
    return _days(day, order) * DAY + seconds - (_offset(zone) if zone else 0) + fraction


def duration(text: str) -> float:
    """`1:02:03.5`, `2 days, 1:02:03`, `PT1.5S`, or a time of day such as `14:30` or `2:30 PM`."""
    text = text.lower()
    if match := _DURATION.fullmatch(text):
        days, minus, hours, minutes, seconds, digits, only_days = match.groups()
        return (-1 if minus else 1) * (_seconds(days or only_days, hours, minutes, seconds) + _fraction(digits))
    if match := _ISO_DURATION.fullmatch(text):
        return _seconds(*match.groups()[:4]) + _fraction(match[5])
    if match := _MINUTES.fullmatch(text):
        return _seconds(None, None, match[1], match[2]) + _fraction(match[3])
    if match := re.fullmatch(_CLOCK, text):
        return sum(_time_of_day(*match.groups()))
    raise ValueError(text)


def iso_moments(texts: Sequence[str], *, zoned: bool) -> Array | None:
    """All the texts at once, if they are ISO 8601 dates or times. The values are those of `moment`."""
    if not _ISO_SHAPE.fullmatch(texts[0].translate(_SHAPE)):
        return None
    shapes = [_ISO_SHAPE.fullmatch(shape) for shape in set("\0".join(texts).translate(_SHAPE).split("\0"))]
    if not all(shape and bool(shape["zone"]) == zoned for shape in shapes):
        return None
    zones = {len(shape["zone"] or "") for shape in shapes if shape}
    try:
        if len(zones) > 1 or any(shape and "0" * 7 in shape[0] for shape in shapes):
            return np.array([moment(text, "", zoned=zoned) for text in texts])
        size = zones.pop()
        stamps = np.array([text[:-size] for text in texts] if size else texts, "datetime64[us]").view(np.int64)
        offsets = np.array([_offset(text[-size:].lower()) for text in texts]) if size else 0
    except ValueError:
        return None
    return seconds_of(stamps - offsets * 10**6, 10**6)


def seconds_of(ticks: Array, per_second: int) -> Array:
    """Whole ticks as float64 seconds, rounded as `moment` rounds."""
    seconds = ticks // per_second
    found: Array = seconds + (ticks - seconds * per_second) / per_second
    return found


@lru_cache(maxsize=4096)
def _days(text: str, order: str) -> int:
    text = f"{text}-01" if _MONTH.fullmatch(text) else _WEEKDAY.sub("", text)
    if match := _YEAR_FIRST.fullmatch(text):
        year, month, day = match[1], match[3] or match[4], match[5]
    elif _YEAR_LAST.fullmatch(text):
        first, second, year = re.split(r"\D", text)
        day, month = (first, second) if order == "day-first" else (second, first)
    elif match := next(filter(None, (pattern.fullmatch(text) for pattern in _NAMED)), None):
        numbers = (str(number) for number, name in enumerate(MONTHS, 1) if name.startswith(match["month"]))
        year, month, day = match["year"], next(numbers, ""), match["day"]
    else:
        raise ValueError(text)
    century = 0 if len(year) == 4 else 1900 if int(year) >= 69 else 2000
    return date(century + int(year), int(month), int(day)).toordinal() - _EPOCH


def _time_of_day(hours: str, minutes: str, seconds: str | None, digits: str | None, half: str) -> tuple[int, float]:
    """The whole seconds since midnight, and their fraction."""
    whole = _seconds(None, hours, minutes, seconds)
    if whole > DAY or (half and int(hours) > 12):
        raise ValueError(hours)
    return whole % (DAY // 2) + (half == "p") * DAY // 2 if half else whole, _fraction(digits)


def _seconds(*days_to_seconds: str | None) -> int:
    return sum(int(count) * size for count, size in zip(days_to_seconds, (DAY, 3600, 60, 1), strict=True) if count)


def _fraction(digits: str | None) -> float:
    return float(f"0.{digits}") if digits else 0.0


@lru_cache(maxsize=256)
def _offset(zone: str) -> int:
    if zone in _ZONES:
        return _ZONES[zone] * 3600
    if not (match := _OFFSET.fullmatch(zone)):
        raise ValueError(zone)
    return int(f"{match[1]}1") * _seconds(None, match[2], match[3], None)
