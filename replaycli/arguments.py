"""Checks of the public functions' arguments. Each takes the flag or keyword to name in its `UsageError`."""

import math
import numbers
import os
from collections.abc import Iterable
from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from replaycli.errors import UsageError


def check_choice(value: object, flag: str, *choices: str) -> None:
    if value not in choices:
        raise UsageError(f"{flag} takes {', '.join(choices[:-1])} or {choices[-1]}, not {value!r}")


def checked_share(value: object, flag: str, *, zero: bool = False, one: bool = True) -> float:
    """A number between 0 and 1. `zero` and `one` say whether the ends are allowed."""
    if not isinstance(value, numbers.Real) or not (
        0 < float(value) < 1 or (zero and value == 0) or (one and value == 1)
    ):
        bounds = f"{'at least' if zero else 'above'} 0 and {'at most' if one else 'below'} 1"
        raise UsageError(f"{flag} takes a share that is {bounds}, such as 0.1 for 10%, not {value!r}")
    return float(value)


def exact_decimal(number: float) -> Fraction:
    """The decimal that was meant, so that 0.29 of 100 is 29."""
    return Fraction(repr(number))


def nearest_count(share: float, total: int) -> int:
    """That share of `total`, to the nearest whole number; a half goes up."""
    return math.floor(exact_decimal(share) * total + Fraction(1, 2))


def as_list(texts: str | Iterable[str] | None, flag: str) -> list[str]:
    """The values of a flag that can be repeated, where one may be given alone."""
    found = (
        [] if texts is None else list(texts) if isinstance(texts, Iterable) and not isinstance(texts, str) else [texts]
    )
    if not all(isinstance(text, str) for text in found):
        raise UsageError(f"{flag} takes text, or a list of texts, not {texts!r}")
    return found


def checked_count(value: object, name: str, *, least: int) -> int:
    if not isinstance(value, (int, np.integer)) or isinstance(value, bool) or value < least:
        raise UsageError(f"{name} must be a whole number from {least} up, not {value!r}")
    return int(value)


def checked_number(value: object, name: str, *, most: float = math.inf) -> float:
    """A finite number from 0 to `most`."""
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        # Through its text, a float32's 0.29 stays 0.29.
        number = float(str(value) if isinstance(value, np.floating) else value)
        if 0 <= number <= most and math.isfinite(number):
            return number
    span = "up" if most == math.inf else f"to {most:g}"
    raise UsageError(f"{name} must be a number from 0 {span}, not {value!r}")


def checked_float_type(dtype: Any) -> str | None:
    """The name of a float type, which may be given as numpy's or torch's."""
    if dtype is None:
        return None
    with suppress(TypeError, ValueError):
        named = str(dtype).removeprefix("torch.") if type(dtype).__module__ == "torch" else dtype
        if (found := np.dtype(named)).kind == "f":
            return found.name
    raise UsageError(f"dtype is for the batch's floats, and takes float16, float32 or float64, not {dtype!r}")


def checked_path(path: object, name: str) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"{name} must be a path, not {type(path).__name__}")
    return Path(path)


def check_time_limit(steps: object) -> None:
    if steps is not None and (not isinstance(steps, numbers.Integral) or int(steps) < 1):
        raise UsageError(f"--time-limit takes a whole number of steps from 1 up, not {steps!r}")
