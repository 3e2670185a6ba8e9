"""The two ways to say that sound data can't be read: an error, and a value that only names what it stands for."""

from __future__ import annotations

from functools import lru_cache

from replaycli.errors import InputError


class UnsupportedError(InputError):
    """An input may well be sound, but is of a kind that replaycli does not read."""


class Opaque:
    """A value that can't be read, in a file that may not need it. The name of its class says what it is."""


@lru_cache(maxsize=256)
def opaque(noun: str) -> Opaque:
    """Messages name a value that holds no numbers by its class, so each noun gets a class."""
    value: Opaque = type(ascii(noun)[1:-1], (Opaque,), {})()
    return value
