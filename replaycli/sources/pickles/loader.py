"""Loads pickles and torch files, and turns each way that they can fail into an error that says what is wrong.

A large file is streamed. Any other, and whatever that can't do, takes the plain path: Python's own C unpickler, behind
a screen. On both, every name is resolved to a checked constructor of ours or to a stand-in.
"""

import gc
import pickle
import sys
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import numpy as np

from replaycli.errors import InputError
from replaycli.sources.files.spool import RawColumn
from replaycli.sources.pickles.arrays import ARRAY_CONSTRUCTORS
from replaycli.sources.pickles.budget import budgeted, spend
from replaycli.sources.pickles.constructors import PROTOCOL_4_GETATTR, PYTHON_CONSTRUCTORS, run_intercepted
from replaycli.sources.pickles.joblib_arrays import joblib_array
from replaycli.sources.pickles.opcodes import FIRST_COUNTING_PROTOCOL, HEAD_BYTES, looks_like_pickle
from replaycli.sources.pickles.screen import Screen
from replaycli.sources.pickles.stand_ins import LONGEST_NAME, stand_in
from replaycli.sources.pickles.stored import StoredBytes
from replaycli.sources.pickles.streaming.holes import Kinds
from replaycli.sources.pickles.streaming.machine import IrregularError
from replaycli.sources.pickles.streaming.outline import Streamer
from replaycli.sources.pickles.tensors import TENSOR_CONSTRUCTORS
from replaycli.sources.pickles.torch_files import is_torch_file, read_nested_storage, read_torch, stream_torch

_AMBIGUOUS = (
    "the file holds several pickles, and does not show whether the later ones refer to values in the earlier ones; "
    "load it with the program that wrote it, and save all of it with one pickle.dump"
)
_PYTHON2_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg"}
_MISSING_VALUES = {"pandas.NA", "pandas.NaT"}


def _refuse_state(state: object) -> None:
    raise ValueError("a function is given a state")


# The functions that a pickle may call, by their full names or as `library.name`: libraries move their functions
# between modules, and others carry copies of cloudpickle.
_ALLOWLIST = PYTHON_CONSTRUCTORS | ARRAY_CONSTRUCTORS | TENSOR_CONSTRUCTORS
_ALLOWLIST["torch.storage._load_from_bytes"] = lambda blob: read_nested_storage(blob, _unpickle)
for _constructor in _ALLOWLIST.values():
    # BUILD sets any attribute, `__defaults__` too, on an object that has no `__setstate__`.
    vars(_constructor)["__setstate__"] = _refuse_state

_PersistentLoad = Callable[[Any], object]
"""Resolves a persistent id: a reference to data outside the pickle."""


def load_pickle(stream: IO[bytes]) -> object:
    """The pickle at the position of a seekable stream, which is left just after it. Raises only `InputError`."""
    with _reading_pickles(stream):
        return _unpickle(stream)


def load_pickles(stream: IO[bytes]) -> list[object]:
    """Every pickle from the position of a seekable stream to its end: at least one. Raises only `InputError`."""
    with _reading_pickles(stream):
        return _unpickle_all(stream)


def load_torch(stream: IO[bytes]) -> object:
    """What `torch.save` wrote to a seekable stream, in either of its formats. Raises only `InputError`."""
    with _guarded("torch file"):
        if not is_torch_file(stream):
            raise InputError("not a torch file")
        return read_torch(stream, _unpickle)


def stream_pickles(path: Path, kinds: Kinds) -> list[object] | None:
    """What `load_pickles` gives, but with long lists and large arrays left on disk. None if they can't be."""

    def load(data: StoredBytes) -> list[object]:
        streamer = Streamer(data, kinds, _find_class)
        values = [streamer.load()]
        while streamer.position < len(data):
            values.append(streamer.load())
        # As in `_unpickle_all`. Reading with one memo for all usually fails at the second row.
        if streamer.fetches_by_count and sum(map(len, streamer.names)) == len(set().union(*streamer.names)):
            with path.open("rb") as stream:
                if _attempt(stream, share_memo=True).failure is None:
                    raise IrregularError
        return values

    return _streamed("pickle", path, load)


def stream_torch_file(path: Path, kinds: Kinds) -> list[object] | None:
    """As `stream_pickles`, with what `load_torch` gives as the only value."""
    return _streamed(
        "torch file", path, lambda data: [stream_torch(path, data, lambda own: Streamer(own, kinds, _find_class))]
    )


def _streamed(subject: str, path: Path, load: Callable[[StoredBytes], list[object]]) -> list[object] | None:
    """Only a file that is cut short is refused here, as the plain path might run out of memory before it says so."""
    with _guarded(subject):
        try:
            size = path.stat().st_size
            return load(StoredBytes(RawColumn(path, 0, np.dtype(np.uint8), (size,)), 0, size))
        except EOFError:
            raise
        except Exception:
            return None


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
    reader, earlier_names = _PickleReader(screen), set[tuple[str, str]]()
    try:
        while not attempt.values or not screen.at_end():
            try:
                value, names = reader.load(keep_memo=share_memo)
            finally:
                if screen.first_fetch is not None:
                    attempt.first_fetches[screen.first_fetch] += 1
                    attempt.fetches_by_count |= bool(attempt.values) and screen.protocol >= FIRST_COUNTING_PROTOCOL
            attempt.values.append(value)
            attempt.names_repeat |= not earlier_names.isdisjoint(names)
            earlier_names |= names
        reader.clear_memo()
    except (InputError, EOFError, MemoryError, OSError):
        raise  # no other way of reading would mend these
    except Exception as error:
        attempt.failure = error.with_traceback(None)
    return attempt


def _unpickle(stream: IO[bytes], *, load_stored: _PersistentLoad | None = None) -> Any:
    """Load one pickle, and leave the stream just after it. Bad input may raise any exception."""
    screen = Screen(stream)
    value, _ = _PickleReader(screen, load_stored).load()
    screen.restore_position()
    return value


class _PickleReader:
    """Loads a stream's pickles in turn. Bad input may raise any exception."""

    def __init__(self, screen: Screen, load_stored: _PersistentLoad | None = None) -> None:
        self._arguments = screen.open(), screen, load_stored
        self._unpickler: _Unpickler | None = None

    def load(self, *, keep_memo: bool = False) -> tuple[Any, set[tuple[str, str]]]:
        """The next pickle, and the classes and functions that it spelled out. Later ones may share a kept memo."""
        self._unpickler = self._unpickler or _Unpickler(*self._arguments)
        names = self._unpickler.names = set()
        value = self._unpickler.load()
        if not keep_memo:
            self.clear_memo()
        return value, names

    def clear_memo(self) -> None:
        spend(sys.getsizeof(self._unpickler) // 64)  # or each of many small pickles could fill a large memo
        self._unpickler = None


class _Unpickler(pickle.Unpickler):
    def __init__(self, opcodes: IO[bytes], screen: Screen, load_stored: _PersistentLoad | None) -> None:
        super().__init__(opcodes, encoding="latin1")
        self.names: set[tuple[str, str]] = set()
        self._screen = screen
        self._load_stored = load_stored

    def find_class(self, module: str, name: str) -> object:
        self.names.add((module, name))
        return _find_class(module, name, self._screen.protocol)

    def persistent_load(self, call: tuple[Any, bytes]) -> object:
        """Do the work of an opcode that the screen intercepted. A file's own BINPERSID is one of them."""
        operands, code = call
        if code == pickle.BUILD:
            return joblib_array(operands, self._screen.read_raw, self._inner_pickle)
        return run_intercepted(code, operands, self._load_stored)

    def _inner_pickle(self) -> object:
        """One that stands between two opcodes, with a memo of its own."""
        screen = self._screen
        outer = screen.protocol, screen.first_fetch
        value, _ = _PickleReader(screen).load()
        screen.protocol, screen.first_fetch = outer
        return value


def _find_class(module: str, name: str, protocol: int) -> object:
    """The constructor for a name that a pickle imports, None for pandas' missing values, or else a stand-in."""
    module, name = module[-LONGEST_NAME:], name[-LONGEST_NAME:]
    kind = f"{_PYTHON2_MODULES.get(module, module)}.{name}"
    short = f"{'cloudpickle' if 'cloudpickle' in module else kind.partition('.')[0]}.{name}"
    if short in _MISSING_VALUES:
        return None
    key = PROTOCOL_4_GETATTR if kind == "builtins.getattr" and protocol >= 4 else kind
    return _ALLOWLIST.get(key) or _ALLOWLIST.get(short) or stand_in(kind)
