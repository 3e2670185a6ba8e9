"""Checks of the numbers that samplers and windows are given."""

from __future__ import annotations

import math
import numbers

import numpy as np

from replaycli.errors import UsageError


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


def checked_expression(text: object, name: str) -> str | None:
    if not isinstance(text, str | None):
        raise UsageError(f"{name} must be an expression, such as 'costs > 0', not {type(text).__name__}")
    return text
