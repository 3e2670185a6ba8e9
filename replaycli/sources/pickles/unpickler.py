"""The one unpickler: Python's own C implementation, with every name resolved to a constructor of ours or a stand-in."""

from __future__ import annotations

import pickle
import sys
import weakref
from collections.abc import Callable, Mapping
from typing import IO, Any

from replaycli.errors import InputError
from replaycli.sources.pickles.budget import spend
from replaycli.sources.pickles.instances import LONGEST_NAME, Instance, stand_in
from replaycli.sources.pickles.keys import checked_keys
from replaycli.sources.pickles.rewriting import SAMPLE, Rewriter
from replaycli.sources.pickles.screening import STORED_OUTSIDE, Screen

FindStored = Callable[[Any], object]
"""Resolves a reference to data outside the pickle."""

_PYTHON2_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg"}


class Vocabulary:
    """The functions that a pickle may call, by the names that it knows them under."""

    def __init__(self, constructors: Mapping[str, Callable[..., object]]) -> None:
        self._constructors = constructors
        for constructor in constructors.values():
            # BUILD sets any attribute, `__defaults__` too, on an object that has no `__setstate__`.
            vars(constructor)["__setstate__"] = _refuse_state

    def find(self, module: str, name: str) -> object:
        module, name = module[-LONGEST_NAME:], name[-LONGEST_NAME:]
        kind = f"{_PYTHON2_MODULES.get(module, module)}.{name}"
        if module.endswith("joblib.numpy_pickle"):
            raise InputError("joblib wrote this file, with arrays outside the pickle; save it again with pickle.dump")
        return self._constructors.get(kind) or stand_in(kind)


class Reader:
    """Reads a stream's pickles in turn. They share one memo until `forget`. Bad input may raise any exception."""

    def __init__(self, stream: IO[bytes], vocabulary: Vocabulary, find_stored: FindStored | None = None) -> None:
        self.screen = Screen(stream)
        self._arguments = self.screen.open(), self.screen.rewriter, vocabulary, find_stored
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
        self, opcodes: IO[bytes], rewriter: Rewriter, vocabulary: Vocabulary, find_stored: FindStored | None
    ) -> None:
        filler = _Filler()
        super().__init__(opcodes, encoding="latin1", buffers=rewriter.supply(filler))
        self.filler = weakref.ref(filler)
        self.names: set[tuple[str, str]] = set()
        self._rewriter = rewriter
        self._vocabulary = vocabulary
        self._find_stored = find_stored

    def find_class(self, module: str, name: str) -> object:
        self.names.add((module, name))
        return self._vocabulary.find(module, name)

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
            self._rewriter.learn(*operands)
            return None
        if self._find_stored is None:
            raise InputError(STORED_OUTSIDE)
        return self._find_stored(operands)


def unpickle(stream: IO[bytes], vocabulary: Vocabulary, *, find_stored: FindStored | None = None) -> Any:
    """One pickle, with the stream left just after it. Bad input may raise any exception."""
    reader = Reader(stream, vocabulary, find_stored)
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
