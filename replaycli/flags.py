"""Text is never taken for a flag. To Python, "false" is true, so `force="false"` would replace a file."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

from replaycli.errors import UsageError

Target = TypeVar("Target", bound=Callable[..., Any])

# No signature shows the flags that the edits and `convert_many` take through `**`.
FORWARDED_FLAGS = ("force", "dry_run", "assume_ordered", "unscale_actions", "no_guess")


def checks_flags(target: Target) -> Target:
    """Make a function, or a class's constructor, refuse text for each parameter that is annotated as a bool.

    A class is changed in place. A function that takes no flag comes back as it is.
    """
    if isinstance(target, type):
        if "__init__" in vars(target):
            target.__init__ = checks_flags(vars(target)["__init__"])  # type: ignore[misc]
        return cast(Target, target)
    parameters = inspect.signature(target).parameters.values()
    flags = {one.name for one in parameters if one.annotation in (bool, bool | None, "bool", "bool | None")}
    if any(one.kind is one.VAR_KEYWORD for one in parameters):
        flags.update(FORWARDED_FLAGS)
    if not flags:
        return target
    by_position = [one.name for one in parameters if one.kind <= one.POSITIONAL_OR_KEYWORD]

    @functools.wraps(target)
    def checked(*arguments: Any, **keywords: Any) -> Any:
        for name, value in (*zip(by_position, arguments, strict=False), *keywords.items()):
            if name in flags and isinstance(value, str | bytes):
                raise UsageError(f"{name} must be True or False, not the text {value!r}")
        return target(*arguments, **keywords)

    return cast(Target, checked)
