"""The one unpickler: Python's own C implementation, with every name resolved to a constructor of ours or a stand-in."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Mapping
from typing import IO, Any

from replaycli.errors import InputError
from replaycli.sources.pickles.instances import stand_in
from replaycli.sources.pickles.opcodes import check_memo_indices

_PYTHON2_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg"}

# Walking opcodes in Python is far slower than loading them, so only the start is checked.
_CHECKED_BYTES = 1 << 16


class Vocabulary:
    """The functions that a pickle may call, by the names that it knows them under."""

    def __init__(self, constructors: Mapping[str, Callable[..., object]]) -> None:
        self._constructors = constructors
        for constructor in constructors.values():
            # BUILD sets any attribute, `__defaults__` too, on an object that has no `__setstate__`.
            vars(constructor)["__setstate__"] = _refuse_state

    def find(self, module: str, name: str) -> object:
        kind = f"{_PYTHON2_MODULES.get(module, module)}.{name}"
        if module.endswith("joblib.numpy_pickle"):
            raise InputError("joblib wrote this file, with arrays outside the pickle; save it again with pickle.dump")
        return self._constructors.get(kind) or stand_in(kind)


class _Unpickler(pickle.Unpickler):
    def __init__(self, stream: IO[bytes], vocabulary: Vocabulary, find_stored: Callable[[Any], object] | None) -> None:
        super().__init__(stream, encoding="latin1")
        self._vocabulary = vocabulary
        self._find_stored = find_stored

    def find_class(self, module: str, name: str) -> object:
        return self._vocabulary.find(module, name)

    def persistent_load(self, reference: Any) -> object:
        if self._find_stored is None:
            raise InputError("the pickle refers to data that is stored outside it")
        return self._find_stored(reference)


def unpickle(
    stream: IO[bytes],
    vocabulary: Vocabulary,
    *,
    find_stored: Callable[[Any], object] | None = None,
    check_start: bool = True,
) -> Any:
    """One pickle. `find_stored` resolves references to data outside it. Bad input may raise any exception."""
    if check_start:
        start = stream.tell()
        check_memo_indices(stream.read(_CHECKED_BYTES))
        stream.seek(start)
    return _Unpickler(stream, vocabulary, find_stored).load()


def _refuse_state(state: object) -> None:
    raise ValueError("a function is given a state")
