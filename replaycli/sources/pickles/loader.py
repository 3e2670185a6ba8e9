"""Loads pickles and torch files, and turns each way that they can fail into an error that says what is wrong."""

from __future__ import annotations

import gc
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import IO

from replaycli.errors import InputError
from replaycli.sources.pickles.arrays import ARRAY_CONSTRUCTORS
from replaycli.sources.pickles.budget import budgeted
from replaycli.sources.pickles.constructors import PYTHON_CONSTRUCTORS
from replaycli.sources.pickles.opcodes import HEAD_BYTES, looks_like_pickle
from replaycli.sources.pickles.screen import Screen
from replaycli.sources.pickles.torch_files import TENSOR_CONSTRUCTORS, is_torch_file, read_nested_storage, read_torch
from replaycli.sources.pickles.unpickler import Allowlist, PickleReader, unpickle

_ALLOWLIST: Allowlist = Allowlist(
    {
        **PYTHON_CONSTRUCTORS,
        **ARRAY_CONSTRUCTORS,
        **TENSOR_CONSTRUCTORS,
        "torch.storage._load_from_bytes": lambda blob: read_nested_storage(blob, _ALLOWLIST),
    }
)
_FIRST_COUNTING_PROTOCOL = 4
_AMBIGUOUS = (
    "the file holds several pickles, and does not show whether the later ones refer to values in the earlier ones; "
    "load it with the program that wrote it, and save all of it with one pickle.dump"
)


def load_pickle(stream: IO[bytes]) -> object:
    """The pickle at the position of a seekable stream, which is left just after it. Raises only `InputError`."""
    with _reading_pickles(stream):
        return unpickle(stream, _ALLOWLIST)


def load_pickles(stream: IO[bytes]) -> list[object]:
    """Every pickle from the position of a seekable stream to its end: at least one. Raises only `InputError`."""
    with _reading_pickles(stream):
        return _unpickle_all(stream)


def load_torch(stream: IO[bytes]) -> object:
    """What `torch.save` wrote to a seekable stream, in either of its formats. Raises only `InputError`."""
    with _guarded("torch file"):
        if not is_torch_file(stream):
            raise InputError("not a torch file")
        return read_torch(stream, _ALLOWLIST)


@contextmanager
def gc_paused() -> Iterator[None]:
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
    """Run a load within a budget, and turn whatever it raises into an `InputError`."""
    try:
        with gc_paused(), budgeted():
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


@contextmanager
def _reading_pickles(stream: IO[bytes]) -> Iterator[None]:
    """`_guarded`, but if the load fails and the stream does not start as a pickle, the error says that instead."""
    with _guarded("pickle"):
        start = stream.tell()
        try:
            yield
        except Exception as error:
            stream.seek(start)
            head = stream.read(HEAD_BYTES)
            if not head:
                raise InputError("not a pickle: it is empty") from error
            if not looks_like_pickle(head):
                raise InputError(f"not a pickle: it starts with {head[:16]!r}") from error
            raise


@dataclass
class _Attempt:
    """The result of reading a file's pickles either with a memo each, or with one for all."""

    values: list[object] = field(default_factory=list)
    failure: Exception | None = None
    names_repeat: bool = False
    """Whether two pickles spell out the same class, which one Pickler would not."""
    fetches_by_count: bool = False
    """Whether a later pickle fetches a value that was numbered by counting."""
    first_fetches: Counter[int] = field(default_factory=Counter)
    """For each memo index, how many pickles fetched it before any other."""


def _unpickle_all(stream: IO[bytes]) -> list[object]:
    """Every pickle up to the end of the stream, whether each was dumped afresh or one Pickler wrote them all.

    A reused Pickler refers to values in its earlier dumps. From protocol 4 on, values are numbered by counting them,
    and nothing says whether the count starts again with each pickle, so both readings may have to be tried.
    """
    start = stream.tell()
    separate = _attempt(stream, share_memo=False)
    separate_count = len(separate.values)
    if separate.failure is not None:
        if not separate.values or not separate.first_fetches:
            raise separate.failure
        separate.values.clear()
    # Memos are separate if several pickles first fetch the same index, which each had filled by then. A reused Pickler
    # fetches a value where its first dump spelled it out, so before a count from 0 would reach it.
    elif not separate.fetches_by_count or separate.names_repeat or max(separate.first_fetches.values()) > 1:
        return separate.values
    stream.seek(start)
    shared = _attempt(stream, share_memo=True)
    if shared.failure is not None:
        if separate.failure is None:
            return separate.values
        raise shared.failure if len(shared.values) > separate_count else separate.failure
    if separate.failure is None or (shared.fetches_by_count and shared.names_repeat):
        raise InputError(_AMBIGUOUS)
    return shared.values


def _attempt(stream: IO[bytes], *, share_memo: bool) -> _Attempt:
    attempt, screen = _Attempt(), Screen(stream)
    reader, earlier_names = PickleReader(screen, _ALLOWLIST), set[tuple[str, str]]()
    try:
        while not attempt.values or not screen.at_end():
            try:
                value, names = reader.load(keep_memo=share_memo)
            finally:
                if screen.first_fetch is not None:
                    attempt.first_fetches[screen.first_fetch] += 1
                    attempt.fetches_by_count |= bool(attempt.values) and screen.protocol >= _FIRST_COUNTING_PROTOCOL
            attempt.values.append(value)
            attempt.names_repeat |= not earlier_names.isdisjoint(names)
            earlier_names |= names
        reader.clear_memo()
    except (InputError, EOFError, MemoryError, OSError):
        raise  # no other way of reading would mend these
    except Exception as error:
        attempt.failure = error.with_traceback(None)
    return attempt
