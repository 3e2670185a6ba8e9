"""The `window` option: which windows go together, and how they are written as text."""

from dataclasses import fields
from itertools import combinations
from typing import Any, get_type_hints

from replaycli.errors import UsageError
from replaycli.sampling.goals import Goals, Hindsight
from replaycli.sampling.windows import Episodes, FrameStack, NStep, Offsets, Steps, Window, Windows, layered

# How `--window` reads an option of each type. A flag is given by its name alone.
OPTION_READERS: dict[object, Any] = {
    bool | str: lambda text: text or True,
    int: int,
    float: float,
    str: str,
    str | None: str,
}
SPELLED: dict[str, Any] = {
    "steps:L[,pad[=left|edge]][,same=FIELD]": Steps,
    "nstep:N[,gamma=G]": NStep,
    "frames:K": FrameStack,
    "episodes:K[,same=FIELD]": Episodes,
    "goals:FIELD[,gamma=G]": Goals,
}


def checked_windows(window: Any) -> Windows:
    """None, a window, or a list of several that have a meaning together."""
    given = [] if window is None else list(window) if isinstance(window, list | tuple) else [window]
    if not all(isinstance(one, Window) for one in given):
        raise UsageError(f"window must be a window, such as replaycli.Steps(32), or a list of them, not {window!r}")
    for first, second in combinations(layered(given), 2):
        if reason := _conflict(first, second):
            raise UsageError(f"{type(first).__name__} and {type(second).__name__} don't combine: {reason}")
    return given if len(given) > 1 else given[0] if given else None


def parse_window(text: str) -> Windows:
    """From text such as `steps:32,pad`, `episodes:5,same=task_id` or `frames:4+nstep:3,gamma=0.9`."""
    return checked_windows([_parse_one(part) for part in text.split("+")])


def _conflict(lower: Window, upper: Window) -> str | None:
    if type(lower) is type(upper):
        return "give one of them"
    if all(isinstance(one, Steps | Offsets | Episodes) for one in (lower, upper)):
        return "each says which rows lie along the batch's time axis"
    if isinstance(lower, Hindsight) and isinstance(upper, Goals):
        return "each draws the row's goal"
    if isinstance(lower, Hindsight) and isinstance(upper, Episodes):
        return "a goal is drawn for one row and those near it; use Steps(L, pad=True)"
    return None


def _parse_one(text: str) -> Window:
    kinds = {syntax.partition(":")[0]: kind for syntax, kind in SPELLED.items()}
    keyword, _, rest = text.partition(":")
    first, *options = (part.strip() for part in rest.split(","))
    try:
        kind, settings = kinds[keyword.strip().lower().replace("framestack", "frames")], {}
        for option in (f"{fields(kind)[0].name}={first}", *options):
            name, _, value = option.partition("=")
            settings[name] = OPTION_READERS[get_type_hints(kind)[name]](value)
        window: Window = kind(**settings)
    except UsageError:
        raise
    except (KeyError, TypeError, ValueError):
        *others, last = SPELLED
        raise UsageError(f"{text!r} is not a window; write {', '.join(others)} or {last}") from None
    return window
