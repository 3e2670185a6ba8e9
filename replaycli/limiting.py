"""The limits that keep a damaged or hostile input from taking all the time or memory there is."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from types import EllipsisType

from replaycli.errors import UsageError
from replaycli.public import checks_arguments, public

# Limits that are ratios to an input's size count a smaller input as this large.
_SMALLEST_INPUT_BYTES = 1 << 20
_SETTING = re.compile(r"([\w-]+)=([0-9]{1,20})([KMGT]?)B?", re.IGNORECASE)


@public
@dataclass(frozen=True, kw_only=True)
class Limits:
    """Each is well above what real data needs. docs/limits.md says what they count."""

    nesting: int = 100
    expansion: int = 1000
    sharing: int = 16
    memory: int | None = None
    expression_length: int = 4000
    bins: int = 1000
    sparse_keys: int = 100
    labels: int = 250_000
    padding: int = 32
    groups: int = 24


_DEFAULTS = Limits()
_current = ContextVar("limits", default=_DEFAULTS)


def current_limits() -> Limits:
    return _current.get()


@checks_arguments
@contextmanager
def limits(
    *,
    nesting: int | EllipsisType = ...,
    expansion: int | EllipsisType = ...,
    sharing: int | EllipsisType = ...,
    memory: int | EllipsisType = ...,
    expression_length: int | EllipsisType = ...,
    bins: int | EllipsisType = ...,
    sparse_keys: int | EllipsisType = ...,
    labels: int | EllipsisType = ...,
    padding: int | EllipsisType = ...,
    groups: int | EllipsisType = ...,
) -> Iterator[Limits]:
    """Change limits inside a `with` block, for this thread or task: `with replaycli.limits(expansion=10_000):`."""
    changes = {name: value for name, value in locals().items() if value is not ...}
    for name, value in changes.items():
        if type(value) is not int or value < 1:
            raise UsageError(f"the limit {name} takes a whole number above 0, not {value!r}")
    token = _current.set(replace(_current.get(), **changes))
    try:
        yield _current.get()
    finally:
        _current.reset(token)


def parse_limits(settings: Iterable[str]) -> dict[str, int]:
    """The changes that `--limit NAME=VALUE` flags ask for. A value may end in K, M, G or T, for powers of 1,000."""
    changes = {}
    for setting in settings:
        if not (match := _SETTING.fullmatch(setting)):
            raise UsageError(f"--limit takes NAME=VALUE, such as expansion=5000 or memory=8G, not {setting!r}")
        name, digits, unit = match.groups()
        if (name := name.replace("-", "_")) not in vars(_DEFAULTS):
            raise UsageError(f"there is no limit named {name!r}; the limits are {', '.join(vars(_DEFAULTS))}")
        changes[name] = int(digits) * 1000 ** " KMGT".index(unit.upper() or " ")
    return changes


def limit_flags() -> list[str]:
    """The flags that give another command the limits that are in force."""
    changed = {name: value for name, value in vars(current_limits()).items() if value != getattr(_DEFAULTS, name)}
    return [word for name, value in changed.items() for word in ("--limit", f"{name}={value}")]


def how_to_raise(name: str) -> str:
    """The end of a message about the limit `name`."""
    return f"--limit {name}=VALUE raises the limit from {getattr(current_limits(), name)}"


def most_expanded_bytes(stored_bytes: int) -> int:
    """The most that `stored_bytes` of input may stand for."""
    return current_limits().expansion * max(stored_bytes, _SMALLEST_INPUT_BYTES)


def most_shared_values(stored_bytes: int) -> int:
    """The most values that `stored_bytes` of input may stand for, with each repeat counted."""
    return current_limits().sharing * max(stored_bytes, _SMALLEST_INPUT_BYTES)
