"""The one unpickler: Python's own C implementation, with every name resolved to a constructor of ours or a stand-in."""

from __future__ import annotations

import pickle
import sys
import weakref
from collections.abc import Callable, Mapping
from typing import IO, Any

from replaycli.sources.pickles.arrays import PickledArray
from replaycli.sources.pickles.budget import spend
from replaycli.sources.pickles.containers import MEMBER, checked_keys
from replaycli.sources.pickles.dtypes import UNKNOWN_DTYPE, PickledDtype, layout_of
from replaycli.sources.pickles.opcodes import JOBLIB_MODULE
from replaycli.sources.pickles.rewriting import SAMPLE
from replaycli.sources.pickles.screening import PERSISTENT_IDS, Screen
from replaycli.sources.pickles.stand_ins import LONGEST_NAME, Instance, UnsupportedError, stand_in

# JOINED: joblib's arrays. The pickle holds only a description of each, and its data follows between two opcodes.


def with_array_read(built: object, screen: Screen, read_pickle: Callable[[], object]) -> object:
    """The array that an object describes, taken from the screen's position, or any other object as it is."""
    if not isinstance(built, Instance) or JOBLIB_MODULE not in built.kind:
        return built
    if not built.kind.endswith(".NumpyArrayWrapper"):
        raise UnsupportedError("joblib 0.9 or older wrote it, with its arrays in other files; save it with a newer one")
    description = built.attributes
    dtype = description["dtype"]
    if not isinstance(dtype, PickledDtype) or dtype.resolved.hasobject:
        return read_pickle()
    if dtype.resolved == UNKNOWN_DTYPE:
        raise UnsupportedError("joblib wrote an array whose dtype is not one of numpy's own; save it as float32")
    layout = layout_of(dtype.resolved, description["shape"], description["order"] == "F")
    if description.get("numpy_array_alignment_bytes") is not None:
        screen.take_raw(screen.take_raw(1)[0])
    return PickledArray(layout, screen.take_raw(layout.length))


FindStored = Callable[[Any], object]
"""Resolves a reference to data outside the pickle."""

_PYTHON2_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg"}
_MISSING = {"pandas.NA", "pandas.NaT"}


class Vocabulary:
    """The functions that a pickle may call, by their full names or as `library.name`.

    Libraries move their functions between modules, and others carry copies of cloudpickle.
    """

    def __init__(self, constructors: Mapping[str, Callable[..., object]]) -> None:
        self._constructors = constructors
        for constructor in constructors.values():
            # BUILD sets any attribute, `__defaults__` too, on an object that has no `__setstate__`.
            vars(constructor)["__setstate__"] = _refuse_state

    def find(self, module: str, name: str, protocol: int) -> object:
        module, name = module[-LONGEST_NAME:], name[-LONGEST_NAME:]
        kind = f"{_PYTHON2_MODULES.get(module, module)}.{name}"
        short = f"{'cloudpickle' if 'cloudpickle' in module else kind.partition('.')[0]}.{name}"
        if short in _MISSING:
            return None
        key = MEMBER if kind == "builtins.getattr" and protocol >= 4 else kind
        return self._constructors.get(key) or self._constructors.get(short) or stand_in(kind)


class Reader:
    """Reads a stream's pickles in turn. They share one memo until `forget`. Bad input may raise any exception."""

    def __init__(self, screen: Screen, vocabulary: Vocabulary, find_stored: FindStored | None = None) -> None:
        self.screen = screen
        self._arguments = screen.open(), screen, vocabulary, find_stored
        self._unpickler: _Unpickler | None = None

    def load(self) -> tuple[Any, set[tuple[str, str]]]:
        """The next pickle, and the classes and functions that it spelled out."""
        self._unpickler = self._unpickler or _Unpickler(*self._arguments)
        names = self._unpickler.names = set()
        return self._unpickler.load(), names

    def forget(self) -> None:
        """Drop the memo. What was loaded can be trusted only after this."""
        spend(sys.getsizeof(self._unpickler) // 64)  # or each of many small pickles could fill a large memo
        filler, self._unpickler = self._unpickler and self._unpickler.filler, None
        if filler and filler() is not None:  # it outlives the memo only if the pickle fetched it
            raise ValueError("it refers to the inner parts of an array")


class _Filler:
    """Takes the place in the memo of an array's inner parts, which no pickler refers to again."""


class _Unpickler(pickle.Unpickler):
    def __init__(
        self, opcodes: IO[bytes], screen: Screen, vocabulary: Vocabulary, find_stored: FindStored | None
    ) -> None:
        filler = _Filler()
        super().__init__(opcodes, encoding="latin1", buffers=screen.rewriter.supply(filler))
        self.filler = weakref.ref(filler)
        self.names: set[tuple[str, str]] = set()
        self._screen = screen
        self._vocabulary = vocabulary
        self._find_stored = find_stored

    def find_class(self, module: str, name: str) -> object:
        self.names.add((module, name))
        return self._vocabulary.find(module, name, self._screen.protocol)

    def persistent_load(self, call: tuple[Any, bytes]) -> object:
        """Do the work of an opcode that the rewriter diverted here. A file's own BINPERSID is one of them."""
        operands, code = call
        if code in (pickle.SETITEMS, pickle.SETITEM):
            return _with_entries(*operands)
        if code == pickle.DICT:
            return _with_entries({}, operands)
        if code == pickle.ADDITEMS:
            set.update(operands[0], checked_keys(operands[1]))
            return operands[0]
        if code == pickle.FROZENSET:
            return frozenset(checked_keys(operands))
        if code == SAMPLE:
            self._screen.rewriter.learn(*operands)
            return None
        if code == pickle.BUILD:
            return with_array_read(operands, self._screen, self._inner_pickle)
        if self._find_stored is None:
            raise UnsupportedError(PERSISTENT_IDS)
        return self._find_stored(operands)

    def _inner_pickle(self) -> object:
        """A whole pickle, with a memo of its own, that lies between two opcodes of this one."""
        screen = self._screen
        outer, reader = (screen.protocol, screen.first_fetch), Reader(screen, self._vocabulary)
        value, _ = reader.load()
        reader.forget()
        screen.protocol, screen.first_fetch = outer
        return value


def unpickle(stream: IO[bytes], vocabulary: Vocabulary, *, find_stored: FindStored | None = None) -> Any:
    """One pickle, with the stream left just after it. Bad input may raise any exception."""
    reader = Reader(Screen(stream), vocabulary, find_stored)
    value, _ = reader.load()
    reader.forget()
    reader.screen.give_back()
    return value


def _with_entries(target: Any, keys_and_values: tuple[Any, ...]) -> object:
    if len(keys_and_values) % 2:
        raise ValueError("a dict has a key without a value")
    if not isinstance(target, (dict, Instance)):
        raise ValueError("something other than a dict is given keys")
    target.update(zip(checked_keys(keys_and_values[::2]), keys_and_values[1::2]))  # noqa: B905 (a keyword is slow)
    return target


def _refuse_state(state: object) -> None:
    raise ValueError("a function is given a state")
