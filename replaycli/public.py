"""What public classes and functions promise: a name that pickles can rely on, and arguments that are checked."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

from replaycli.errors import UsageError

FLAG_TYPES = {"bool", "bool | None", str(bool)}

_Class = TypeVar("_Class", bound=type)
_Function = TypeVar("_Function", bound=Callable[..., Any])


class _KeywordError(UsageError, TypeError):
    """Python's own error for an unknown keyword is a TypeError, and the library's for a wrong argument a UsageError."""


def public(kind: _Class) -> _Class:
    """Make pickles name a class as `replaycli.NAME`, so that its module can move, and check its constructor's call."""
    # Annotations that are text would be looked up in the new module.
    kind.__annotations__ = inspect.get_annotations(kind, eval_str=True)
    kind.__module__ = "replaycli"
    return checks_arguments(kind)


def checks_arguments(target: _Function) -> _Function:
    """Make a function, or a class's constructor, refuse unknown keywords, and text for a parameter that is a bool.

    To Python "false" is true, so `force="false"` would replace a file. A class is changed in place.
    """
    if isinstance(target, type):
        # Those without a flag are left alone, since some are made for every block.
        if (make := vars(target).get("__init__")) and FLAG_TYPES & set(map(str, make.__annotations__.values())):
            target.__init__ = checks_arguments(make)  # type: ignore[misc]
        return cast(_Function, target)
    function = target

    @functools.cache
    def parameters() -> dict[str, bool]:
        # On first use, since most commands call few of these.
        found = inspect.signature(function).parameters.values()
        return {one.name: str(one.annotation) in FLAG_TYPES for one in found}

    @functools.wraps(function)
    def checked(*arguments: Any, **keywords: Any) -> Any:
        is_flag = parameters()
        for name, value in (*zip(is_flag, arguments, strict=False), *keywords.items()):
            if name not in is_flag:
                called = function.__qualname__.removesuffix(".__init__")
                known = ", ".join(one for one in is_flag if one != "self")
                raise _KeywordError(f"{called}() got an unexpected keyword argument {name!r}; it takes {known}")
            if is_flag[name] and isinstance(value, str | bytes):
                raise UsageError(f"{name} must be True or False, not the text {value!r}")
        return function(*arguments, **keywords)

    return cast(_Function, checked)
