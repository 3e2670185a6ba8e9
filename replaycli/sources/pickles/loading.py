"""Loads pickles and torch files, and turns each way that they can fail into an error that says what is wrong."""

from __future__ import annotations

import gc
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import IO, BinaryIO

from replaycli.errors import InputError
from replaycli.sources.pickles.arrays import ARRAY_CONSTRUCTORS
from replaycli.sources.pickles.budget import budgeted
from replaycli.sources.pickles.classes import CLASS_CONSTRUCTORS
from replaycli.sources.pickles.containers import CONTAINER_CONSTRUCTORS, keys_counted
from replaycli.sources.pickles.opcodes import looks_like_pickle
from replaycli.sources.pickles.screening import Screen
from replaycli.sources.pickles.torch_files import TENSOR_CONSTRUCTORS, is_torch_file, read_nested_storage, read_torch
from replaycli.sources.pickles.unpickler import Reader, Vocabulary, unpickle

# JOINED: Reads a file of many pickles, working out whether each was dumped afresh or one Pickler wrote them all.
# JOINED:
# JOINED: A Pickler that is used again refers to values in its earlier dumps. From protocol 4 on, values are numbered by
# JOINED: them, and nothing says whether the count starts again with each pickle.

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


_HEAD_BYTES = 512


def _nested_storage(blob: bytes | str) -> object:
    return read_nested_storage(blob, _VOCABULARY)


_VOCABULARY = Vocabulary(
    {
        **CONTAINER_CONSTRUCTORS,
        **CLASS_CONSTRUCTORS,
        **ARRAY_CONSTRUCTORS,
        **TENSOR_CONSTRUCTORS,
        "torch.storage._load_from_bytes": _nested_storage,
    }
)


def load_pickle(stream: BinaryIO) -> object:
    """The pickle at the position of a seekable stream, which is left just after it. Raises only `InputError`."""
    with _reading_pickles(stream):
        return unpickle(stream, _VOCABULARY)


def load_pickles(stream: BinaryIO) -> list[object]:
    """Every pickle from the position of a seekable stream to its end: at least one. Raises only `InputError`."""
    with _reading_pickles(stream):
        return unpickle_all(stream, _VOCABULARY)


@contextmanager
def _reading_pickles(stream: BinaryIO) -> Iterator[None]:
    with _guarded("pickle"):
        start = stream.tell()
        try:
            yield
        except Exception as error:
            stream.seek(start)
            head = stream.read(_HEAD_BYTES)
            if not head:
                raise InputError("not a pickle: it is empty") from error
            if not looks_like_pickle(head):
                raise InputError(f"not a pickle: it starts with {head[:16]!r}") from error
            raise


def load_torch(stream: BinaryIO) -> object:
    """What `torch.save` wrote to a seekable stream, in either of its formats. Raises only `InputError`."""
    with _guarded("torch file"):
        if not is_torch_file(stream):
            raise InputError("not a torch file")
        return read_torch(stream, _VOCABULARY)


@contextmanager
def collector_paused() -> Iterator[None]:
    """Hold off the garbage collector, which would walk millions of loaded objects again and again, to free none."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def _guarded(subject: str) -> Iterator[None]:
    try:
        with collector_paused(), budgeted(), keys_counted():
            yield
    except InputError:
        raise
    except MemoryError as error:
        raise InputError(f"the {subject} declares more data than fits in memory") from error
    except Exception as error:  # the unpickler passes on whatever a bad argument makes a constructor raise
        if isinstance(error, EOFError):
            raise InputError(f"the {subject} is truncated: it ends before its data does") from error
        if isinstance(error, OSError) and error.errno is not None:
            raise InputError(f"the {subject} can't be read: {error.strerror}") from error
        detail = " ".join(str(error).split())[:200] or type(error).__name__
        if isinstance(error, ValueError | zipfile.BadZipFile | zlib.error):
            raise InputError(f"the {subject} is damaged: {detail}") from error
        # No check failed, so this may be a sound file that makes an object in some way of its own.
        raise InputError(f"the {subject} has a step that replaycli can't follow: {detail}") from error
