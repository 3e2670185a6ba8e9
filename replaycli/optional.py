"""Imports the libraries that only some formats need, or says how to install them."""

from importlib import import_module
from typing import Any

from replaycli.errors import ReplayError


def installed(module: str) -> Any:
    """The module, or None if it is not installed."""
    try:
        import_module(module.partition(".")[0])
        return import_module(module)
    except ImportError:
        return None


def required(module: str, need: str, error: type[ReplayError]) -> Any:
    """The module, or else an `error` that starts with `need`, such as "zarr stores need zarr"."""
    if (found := installed(module)) is None:
        raise error(f"{need}; install it with: pip install 'replaycli[formats]'")
    return found
