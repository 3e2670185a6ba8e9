"""Reads a file of many pickles, working out whether each was dumped afresh or one Pickler wrote them all.

A Pickler that is used again refers to values in its earlier dumps. From protocol 4 on, values are numbered by counting
them, and nothing says whether the count starts again with each pickle.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import IO

from replaycli.errors import InputError
from replaycli.sources.pickles.screening import Screen
from replaycli.sources.pickles.unpickler import Reader, Vocabulary

_FIRST_COUNTING_PROTOCOL = 4
_UNCLEAR = (
    "the file holds several pickles, and does not show whether the later ones refer to values in the earlier ones; "
    "load it with the program that wrote it, and save all of it with one pickle.dump"
)


@dataclass
class _Reading:
    """What came of reading the file in one of the two ways."""

    values: list[object] = field(default_factory=list)
    count: int = 0
    """Of the pickles that were read."""
    failure: Exception | None = None
    names_repeat: bool = False
    """A Pickler spells out each class only once."""
    counts_matter: bool = False
    """A later pickle fetches a value that was numbered by counting."""
    first_fetches: Counter[int] = field(default_factory=Counter)


def unpickle_all(stream: IO[bytes], vocabulary: Vocabulary) -> list[object]:
    """Every pickle up to the end of the stream. Bad input may raise any exception."""
    start = stream.tell()
    apart = _read(stream, vocabulary, shared=False)
    if apart.failure is None and (not apart.counts_matter or apart.names_repeat or _fetch_alike(apart)):
        return apart.values
    if apart.failure is not None:
        if not apart.values or not apart.first_fetches:
            raise apart.failure
        apart.values.clear()
    stream.seek(start)
    together = _read(stream, vocabulary, shared=True)
    if together.failure is not None:
        if apart.failure is None:
            return apart.values
        raise together.failure if together.count > apart.count else apart.failure
    if apart.failure is None or (together.counts_matter and together.names_repeat):
        raise InputError(_UNCLEAR)
    return together.values


def _fetch_alike(reading: _Reading) -> bool:
    """Whether pickles first fetch the same index, which each had filled by then.

    A reused Pickler fetches a value where its first dump spelled it out, so before a count from 0 would reach it.
    """
    return max(reading.first_fetches.values()) > 1


def _read(stream: IO[bytes], vocabulary: Vocabulary, *, shared: bool) -> _Reading:
    reading, reader = _Reading(), Reader(Screen(stream), vocabulary)
    screen, earlier_names = reader.screen, set[tuple[str, str]]()
    try:
        while not reading.values or not screen.at_end():
            try:
                value, names = reader.load()
            finally:
                if screen.first_fetch is not None:
                    reading.first_fetches[screen.first_fetch] += 1
                    reading.counts_matter |= bool(reading.values) and screen.protocol >= _FIRST_COUNTING_PROTOCOL
            if not shared:
                reader.forget()
            reading.values.append(value)
            reading.count += 1
            reading.names_repeat |= not earlier_names.isdisjoint(names)
            earlier_names |= names
        reader.forget()
    except (InputError, EOFError, MemoryError, OSError):
        raise  # no other way of reading would mend these
    except Exception as error:
        reading.failure = error.with_traceback(None)
    return reading
