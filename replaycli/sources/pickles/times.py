"""Decodes pickled dates, times and durations into numpy's. A time with a zone is given in UTC."""

from datetime import datetime, timedelta, timezone, tzinfo
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np

from replaycli.sources.pickles.stand_ins import Instance, Opaque, opaque

# By the numbers that numpy and pandas give them.
_UNITS = {7: "s", 8: "ms", 9: "us", 10: "ns"}


def as_datetime64(time: datetime) -> np.datetime64:
    """A time without a zone is taken to be in UTC."""
    return np.datetime64(time.replace(tzinfo=None), "us") - np.timedelta64(time.utcoffset() or timedelta(0), "us")


def pickled_datetime(instance: Instance) -> np.datetime64 | Opaque:
    """A `datetime` or a `date`, from the bytes that it packs its parts into."""
    packed, *zone = instance.args
    try:
        data = (packed.encode("latin1") if isinstance(packed, str) else packed).ljust(10, b"\0")
        # The month's highest bit tells apart the two times that a clock shows twice when it is put back.
        year, month, fold = int.from_bytes(data[:2], "big"), data[2] & 127, data[2] >> 7
        day, hour, minute, second = data[3:7]
        time = datetime(year, month, day, hour, minute, second, int.from_bytes(data[7:], "big"), fold=fold)
        return as_datetime64(time.replace(tzinfo=_zone(zone[0])) if zone else time)
    except (ArithmeticError, AttributeError, LookupError, OSError, TypeError, ValueError):
        # Most files don't need it.
        return opaque("datetime of an unknown zone or form")


def pickled_timedelta(instance: Instance) -> np.timedelta64:
    return np.timedelta64(timedelta(*instance.args), "us")


def pandas_timestamp(instance: Instance) -> np.datetime64:
    count, _frequency, _zone, *unit = instance.args
    return np.array(count, np.int64).astype(f"M8[{_UNITS[unit[0]] if unit else 'ns'}]")[()]  # type: ignore[return-value]


def pandas_timedelta(instance: Instance) -> np.timedelta64:
    count, unit = instance.args
    return np.array(count, np.int64).astype(f"m8[{_UNITS[unit]}]")[()]  # type: ignore[return-value]


def _zone(zone: Any) -> tzinfo:
    if zone.name in ("_UTC", "UTC", "tzutc"):
        return timezone.utc
    if zone.kind == "datetime.timezone":
        return timezone(timedelta(*zone.args[0].args))
    if zone.kind == "pytz._p" and len(zone.args) > 1:
        return timezone(timedelta(seconds=zone.args[1]))
    if zone.name == "tzoffset":
        return timezone(timedelta(*zone.attributes["_offset"].args))
    if zone.library == "zoneinfo":
        return ZoneInfo(zone.args[0])
    raise LookupError(zone.kind)
