"""What the text in a table's cells means: numbers, yes and no, times, or printed vectors."""

import json
import re
from collections.abc import Callable, Sequence
from datetime import datetime, timezone
from typing import Any

import numpy as np

from replaycli.schema import NUMERIC_KINDS, Array, absent_value
from replaycli.sources.columns import Column, annotate, described, stacked
from replaycli.sources.names import FLAG_ROLES, NUMBER_ROLES, role_of

_QUANTITIES = ("observations", "next_observations", *NUMBER_ROLES, *FLAG_ROLES)
_FLAGS = {"true": True, "yes": True, "false": False, "no": False}
_ISO = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d.*)?")


def from_text(name: str, texts: Sequence[str]) -> Column | None:
    """Strings of a format that has types, as what they spell, or None if they are just text. Empty ones are absent.

    ISO 8601 times and printed vectors count under any name. Numbers, yes and no count only under the name of a state,
    a number or a flag, since ids such as 007 were saved as text on purpose.
    """
    if (times := _column(texts, _time)) is not None:
        return described(times, times=True)
    vectors = _column(texts, _vector)
    return _column(texts, _number) if vectors is None and role_of(name) in _QUANTITIES else vectors


def as_numbers(texts: Sequence[str]) -> Array | None:
    """The number or flag that each text spells, with NaN for an empty one; or None if any spells neither."""
    column = _column([text or "nan" for text in texts], _number)
    return None if column is None else column[:]


def _column(texts: Sequence[str], parse: Callable[[str], Any]) -> Column | None:
    try:
        column = stacked([parse(text.strip()) for text in texts if text])
    except ValueError:
        return None
    absent = np.array([not text for text in texts], bool)
    if absent.all() or column.dtype.kind not in NUMERIC_KINDS:
        return None
    values = np.full((len(texts), *column.shape[1:]), absent_value(column.dtype), column.dtype)
    values[~absent] = column[:]
    return annotate(values, absent if absent.any() else None)


def _number(text: str) -> float:
    if text.lower() in _FLAGS:
        return _FLAGS[text.lower()]
    return int(text) if re.fullmatch(r"[-+]?\d+", text) else float(text.replace("_", "?"))


def _time(text: str) -> float:
    time = datetime.fromisoformat(text.replace("Z", "+00:00") if _ISO.fullmatch(text) else "")
    return time.replace(tzinfo=time.tzinfo or timezone.utc).timestamp()


def _vector(text: str) -> Array:
    return np.array(json.loads(text if text.startswith("[") else ""))
