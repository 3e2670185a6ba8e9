"""Inert stand-ins for the classes and functions that a pickle names, for their results, and for unreadable values."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, ClassVar

from replaycli.errors import InputError
from replaycli.sources.pickles.budget import FEW_VALUES, spend

LONGEST_NAME = 500


class UnsupportedError(InputError):
    """An input may well be sound, but is of a kind that replaycli does not read."""


@dataclass(slots=True)
class _Contents:
    """What few instances have, kept apart so that a million namedtuples don't pay for it."""

    items: list[Any] = field(default_factory=list)
    entries: dict[Any, Any] = field(default_factory=dict)
    keywords: dict[str, Any] = field(default_factory=dict)
    unpacked: Any = None


class Instance:
    """A record of how a pickle would have made an object. It is hashable by identity and does nothing.

    `kind` is the "module.QualName" that was called, `args` what it was called with (a namedtuple's values), and
    `state` what its `__setstate__` would have been given.
    """

    __slots__ = ("_contents", "args", "state", "was_called")

    kind: ClassVar[str] = "object"
    fields: ClassVar[tuple[str, ...]] = ()
    """The names of a namedtuple's values, where the file has them."""
    args: tuple[Any, ...]
    state: Any
    was_called: bool
    """Whether `args` went to a call, which may do anything with them, and not just to a class's `__new__`."""
    _contents: _Contents | None

    def __new__(cls, /, *args: Any, **keywords: Any) -> Instance:
        if keywords or len(args) > FEW_VALUES:
            spend(len(args) + len(keywords))
        self = object.__new__(cls)
        self.args = args
        self.state = None
        self.was_called = False
        self._contents = _Contents(keywords=keywords) if keywords else None
        return self

    def __init__(self, /, *_args: Any, **_keywords: Any) -> None:
        self.was_called = True

    @property
    def is_tuple(self) -> bool:
        """Whether it has nothing but several values for `__new__`, as a namedtuple has."""
        return self.state is None and self._contents is None and not self.was_called and len(self.args) > 1

    @property
    def library(self) -> str:
        return self.kind.partition(".")[0]

    @property
    def name(self) -> str:
        return self.kind.rpartition(".")[2]

    @property
    def attributes(self) -> dict[Any, Any]:
        """The object's named values: its constructor's keywords, its `__dict__` and its slots."""
        state = self.state
        keywords = self._contents.keywords if self._contents else {}
        if isinstance(state, dict):
            return {**keywords, **state} if keywords else state
        if isinstance(state, tuple) and len(state) == 2 and all(isinstance(part, dict | None) for part in state):
            return {**keywords, **(state[0] or {}), **(state[1] or {})}
        return keywords

    @property
    def items(self) -> list[Any]:
        """The values of a subclass of list or deque."""
        return self._contents.items if self._contents else []

    @property
    def entries(self) -> dict[Any, Any]:
        """The keys and values of a subclass of dict."""
        return self._contents.entries if self._contents else {}

    def unpacked_once(self, unpack: Callable[[], Any]) -> Any:
        """The result of `unpack`, which is kept, for an object that is dear to unpack and is looked at often."""
        if (own := self._own_contents()).unpacked is None:
            own.unpacked = unpack()
        return own.unpacked

    def with_contents(self, args: tuple[Any, ...], state: Any, items: list[Any], entries: dict[Any, Any]) -> Instance:
        """Another object that was made in the same way, from these."""
        other = object.__new__(type(self))
        other.args, other.state, other.was_called = args, state, self.was_called
        other._contents = self._contents and _Contents(items, entries, self._contents.keywords)
        return other

    def __repr__(self) -> str:
        return f"<{self.kind}>"

    # The unpickler calls the methods below.

    def __call__(self, /, *args: Any) -> Instance:
        return stand_in(f"{self.kind}()")(*args)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def update(self, entries: Iterable[tuple[Any, Any]]) -> None:
        self._own_contents().entries.update(entries)

    def extend(self, values: Iterable[Any]) -> None:
        self._own_contents().items.extend(values)

    def keep_items_in(self, items: Any) -> None:
        """Move `items` to the end of an empty list of another kind."""
        items.extend(self.items)
        self._own_contents().items = items

    def _own_contents(self) -> _Contents:
        if self._contents is None:
            self._contents = _Contents()
        return self._contents


@lru_cache(maxsize=4096)
def stand_in(kind: str) -> type[Instance]:
    """The class that takes the place of the class or function named `kind`.

    It has to be a real class for the NEWOBJ opcode. Loads can share it because they can't change it: BUILD on the class
    finds `Instance.__setstate__` unbound, and fails.
    """
    return type("StandIn", (Instance,), {"__slots__": (), "kind": kind[-LONGEST_NAME:]})


def stand_in_name(value: object) -> str | None:
    """The name that a stand-in class replaces, or None for any other value."""
    return value.kind if isinstance(value, type) and issubclass(value, Instance) else None


def enum_member_name(value: object) -> str | None:
    """Below protocol 4 a member that is pickled by name looks like a nested class, but for its capitals."""
    name = (stand_in_name(value) or "").rpartition(".")[2]
    return name if name.isupper() else None


class Opaque:
    """A value that can't be read, in a file that may not need it. The name of its class says what it is."""


@lru_cache(maxsize=256)
def opaque(noun: str) -> Opaque:
    """An `Opaque` of a class called `noun`, since messages name a value that holds no numbers by its class."""
    value: Opaque = type(ascii(noun)[1:-1], (Opaque,), {})()
    return value
