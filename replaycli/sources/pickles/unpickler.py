"""Python's own C unpickler, with every name resolved to a checked constructor of ours or to an inert stand-in."""

from __future__ import annotations

import pickle
import sys
import weakref
from collections.abc import Callable, Mapping
from typing import IO, Any

from replaycli.sources.pickles.arrays import PickledArray
from replaycli.sources.pickles.budget import checked_keys, spend
from replaycli.sources.pickles.constructors import PROTOCOL_4_GETATTR
from replaycli.sources.pickles.dtypes import UNKNOWN_DTYPE, PickledDtype, layout_of
from replaycli.sources.pickles.opcodes import JOBLIB_MODULE, PROBE
from replaycli.sources.pickles.screen import PERSISTENT_IDS, Screen
from replaycli.sources.pickles.stand_ins import LONGEST_NAME, Instance, UnsupportedError, stand_in

PersistentLoad = Callable[[Any], object]
"""Resolves a persistent id: a reference to data outside the pickle."""

_PYTHON2_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg"}
_MISSING_VALUES = {"pandas.NA", "pandas.NaT"}
_OLD_JOBLIB = "joblib 0.9 or older wrote it, with its arrays in other files; save it with a newer one"


def unpickle(stream: IO[bytes], allowlist: Allowlist, *, load_stored: PersistentLoad | None = None) -> Any:
    """Load one pickle, and leave the stream just after it. Bad input may raise any exception."""
    screen = Screen(stream)
    value, _ = PickleReader(screen, allowlist, load_stored).load()
    screen.restore_position()
    return value


class Allowlist:
    """The functions that a pickle may call, by their full names or as `library.name`.

    Libraries move their functions between modules, and others carry copies of cloudpickle.
    """

    def __init__(self, constructors: Mapping[str, Callable[..., object]]) -> None:
        self._constructors = constructors
        for constructor in constructors.values():
            # BUILD sets any attribute, `__defaults__` too, on an object that has no `__setstate__`.
            vars(constructor)["__setstate__"] = _refuse_state

    def find(self, module: str, name: str, protocol: int) -> object:
        """The constructor for a name that a pickle imports, None for pandas' missing values, or else a stand-in."""
        module, name = module[-LONGEST_NAME:], name[-LONGEST_NAME:]
        kind = f"{_PYTHON2_MODULES.get(module, module)}.{name}"
        short = f"{'cloudpickle' if 'cloudpickle' in module else kind.partition('.')[0]}.{name}"
        if short in _MISSING_VALUES:
            return None
        key = PROTOCOL_4_GETATTR if kind == "builtins.getattr" and protocol >= 4 else kind
        return self._constructors.get(key) or self._constructors.get(short) or stand_in(kind)


class PickleReader:
    """Loads a stream's pickles in turn. Bad input may raise any exception."""

    def __init__(self, screen: Screen, allowlist: Allowlist, load_stored: PersistentLoad | None = None) -> None:
        self._arguments = screen.open(), screen, allowlist, load_stored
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
        """Drop the memo. What was loaded can be trusted only after this."""
        spend(sys.getsizeof(self._unpickler) // 64)  # or each of many small pickles could fill a large memo
        placeholder, self._unpickler = self._unpickler and self._unpickler.placeholder, None
        if placeholder and placeholder() is not None:  # it outlives the memo only if the pickle fetched it
            raise ValueError("it refers to the inner parts of an array")


class _Placeholder:
    """Takes the place in the memo of an array's inner parts, which no pickler refers to again."""


class _Unpickler(pickle.Unpickler):
    def __init__(
        self, opcodes: IO[bytes], screen: Screen, allowlist: Allowlist, load_stored: PersistentLoad | None
    ) -> None:
        placeholder = _Placeholder()
        super().__init__(opcodes, encoding="latin1", buffers=screen.rewriter.buffers(placeholder))
        self.placeholder = weakref.ref(placeholder)
        self.names: set[tuple[str, str]] = set()
        self._screen = screen
        self._allowlist = allowlist
        self._load_stored = load_stored

    def find_class(self, module: str, name: str) -> object:
        self.names.add((module, name))
        return self._allowlist.find(module, name, self._screen.protocol)

    def persistent_load(self, call: tuple[Any, bytes]) -> object:
        """Do the work of an opcode that the rewriter intercepted. A file's own BINPERSID is one of them."""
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
        if code == PROBE:
            self._screen.rewriter.confirm_template(*operands)
            return None
        if code == pickle.BUILD:
            return self._read_joblib_array(operands)
        if self._load_stored is None:
            raise UnsupportedError(PERSISTENT_IDS)
        return self._load_stored(operands)

    def _read_joblib_array(self, built: object) -> object:
        """Replace joblib's description of an array by the array. Any other object is returned as it is.

        joblib pickles only the description, and the data follows between two opcodes, at the screen's position.
        """
        if not isinstance(built, Instance) or JOBLIB_MODULE not in built.kind:
            return built
        if not built.kind.endswith(".NumpyArrayWrapper"):
            raise UnsupportedError(_OLD_JOBLIB)
        description, screen = built.attributes, self._screen
        dtype = description["dtype"]
        if not isinstance(dtype, PickledDtype) or dtype.resolved.hasobject:
            # The data is a whole pickle, with a memo of its own.
            outer = screen.protocol, screen.first_fetch
            value, _ = PickleReader(screen, self._allowlist).load()
            screen.protocol, screen.first_fetch = outer
            return value
        if dtype.resolved == UNKNOWN_DTYPE:
            raise UnsupportedError("joblib wrote an array whose dtype is not one of numpy's own; save it as float32")
        layout = layout_of(dtype.resolved, description["shape"], description["order"] == "F")
        if description.get("numpy_array_alignment_bytes") is not None:
            screen.read_raw(screen.read_raw(1)[0])
        return PickledArray(layout, screen.read_raw(layout.length))


def _with_entries(target: Any, keys_and_values: tuple[Any, ...]) -> object:
    if len(keys_and_values) % 2:
        raise ValueError("a dict has a key without a value")
    if not isinstance(target, (dict, Instance)):
        raise ValueError("something other than a dict is given keys")
    target.update(zip(checked_keys(keys_and_values[::2]), keys_and_values[1::2]))  # noqa: B905 (a keyword is slow)
    return target


def _refuse_state(state: object) -> None:
    raise ValueError("a function is given a state")
