"""Reads opcodes from anywhere in a pickle, and runs those that picklers write as Python's unpickler would."""

import codecs
import math
import pickle
import re
import struct
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

from replaycli.sources.pickles.constructors import run_intercepted
from replaycli.sources.pickles.opcodes import LENGTH_BYTES, OPCODES
from replaycli.sources.pickles.stand_ins import Instance
from replaycli.sources.pickles.stored import LARGE_BYTES, StoredBytes

Opcode: TypeAlias = tuple[int, Any, int]
"""Its code; its argument without a length or a newline, as `StoredBytes` if it is large; and where it ends."""

_BLOCK_BYTES = 1 << 15
_INTEGER = re.compile(rb"0|-?[1-9][0-9]*")
FLOAT_CHARACTERS = b"0123456789+-.einfa"

MARK, STOP, FRAME, PROTO, APPEND, APPENDS, BUILD, MEMOIZE, TEXT_PUT, TUPLE = b"(.\x95\x80aeb\x94pt"
PUTS, GETS, NAMES, AFTER_MARKS = b"\x94qrp", b"hjg", b"ci", b"tldeu\x90\x91oi1"
# The opcodes of a number that float64 holds, and of bytes.
NUMBERS, BYTES = b"KMJG\x88\x89ILF", b"BC\x8e\x96"
UTF8, LATIN1, ESCAPED, QUOTED = b"X\x8c\x8d", b"TU", b"V", b"S"
LINES = bytes(code for code, info in OPCODES.items() if info.arg and info.arg.n == -1)
ARGUMENT_BYTES = {code: info.arg.n if info.arg else 0 for code, info in OPCODES.items()}
"""Negative where the argument has a length of its own, or is a line."""


class IrregularError(Exception):
    """The pickle does something that is left to the plain path."""


def _integer(text: bytes) -> int:
    if not _INTEGER.fullmatch(text):
        raise IrregularError
    return int(text)


def _float(text: bytes) -> float:
    value = float(text)
    if text.translate(None, FLOAT_CHARACTERS) or (math.isinf(value) and not text.endswith(b"inf")):
        raise IrregularError
    return value


def _quoted(text: bytes) -> str:
    if len(text) < 2 or text[0] != text[-1] or text[0] not in b"'\"":
        raise IrregularError
    data: Any = codecs.escape_decode(text[1:-1])[0]
    return str(data, "latin1")


_DECODERS: dict[bytes, Callable[[bytes], Any]] = {
    b"KM": lambda data: int.from_bytes(data, "little"),
    b"J\x8a": lambda data: int.from_bytes(data, "little", signed=True),
    b"G": lambda data: struct.unpack(">d", data)[0],
    b"\x88": lambda _: True,
    b"\x89": lambda _: False,
    b"I": lambda text: text == b"01" if text in (b"00", b"01") else _integer(text),
    b"L": lambda text: _integer(text.removesuffix(b"L")),
    b"F": _float,
    BYTES: bytes,
    UTF8: lambda data: data.decode("utf-8", "surrogatepass"),
    LATIN1: lambda data: data.decode("latin1"),
    ESCAPED: lambda data: codecs.raw_unicode_escape_decode(data)[0],
    QUOTED: _quoted,
}
LITERALS = {code: decode for codes, decode in _DECODERS.items() for code in codes}
"""The value of each opcode that holds one, from its argument."""


def memo_index(code: int, argument: bytes) -> int:
    return _integer(argument) if code in LINES else int.from_bytes(argument, "little")


class OpcodeReader:
    """Reads opcodes from `data`, through a block that its readings share."""

    def __init__(self, data: StoredBytes) -> None:
        self.data = data
        self._start, self._block = 0, b""

    def opcodes(self, position: int) -> Iterator[Opcode]:
        """The opcodes from `position` on, without frames. Raises EOFError where they end."""
        start, block = self._start, self._block
        while True:
            at = position - start
            if at < 0 or (at + LARGE_BYTES + 9 > len(block) and start + len(block) < len(self.data)):
                self._start, self._block = start, block = position, bytes(self.data[position : position + _BLOCK_BYTES])
                at = 0
            if at >= len(block):
                raise EOFError
            code, at, newline = block[at], at + 1, 0
            if (size := ARGUMENT_BYTES[code]) == -1:
                if (end := block.find(b"\n", at)) >= 0 and code in NAMES:
                    end = block.find(b"\n", end + 1)
                size, newline = (end if end >= 0 else self._end_of_line(start + at, code) - start) - at, 1
            elif size < 0:
                size, at = int.from_bytes(block[at : at + LENGTH_BYTES[code]], "little"), at + LENGTH_BYTES[code]
            if (position := start + at + size + newline) > self.data.size:
                raise EOFError
            if size >= LARGE_BYTES and code != FRAME:
                yield code, self.data[start + at : start + at + size], position
            elif code != FRAME:
                yield code, block[at : at + size], position

    def _end_of_line(self, position: int, code: int) -> int:
        if code in NAMES:
            raise IrregularError
        while block := bytes(self.data[position : position + 32 * _BLOCK_BYTES]):
            if (end := block.find(b"\n")) >= 0:
                return position + end
            position += len(block)
        raise EOFError


@dataclass
class Context:
    """What all the machines of one pickle share."""

    reader: OpcodeReader
    find_class: Callable[[str, str, int], object]
    load_stored: Callable[[Any], object] | None
    protocol: int = 0


class Machine:
    """A stack and a memo. Puts must be numbered in order, from `next_index`; `fetch` gives the values of earlier ones.

    Whatever it raises, the plain path says what is wrong, if anything.
    """

    def __init__(self, context: Context, next_index: int, fetch: Callable[[int], Any]) -> None:
        self.context, self.next_index, self._fetch = context, next_index, fetch
        self.stack: list[Any] = []
        """The values above the latest mark."""
        self.below: list[list[Any]] = []
        self.memo: dict[int, Any] = {}

    def step(self, code: int, argument: Any) -> None:
        if code in PUTS:
            if code != MEMOIZE and memo_index(code, argument) != self.next_index:
                raise IrregularError
            self.memo[self.next_index] = self.stack[-1]
            self.next_index += 1
        elif code in GETS:
            if (index := memo_index(code, argument)) >= self.next_index:
                raise IrregularError
            self.stack.append(self.get(index))
        elif code in LITERALS:
            self.stack.append(self.literal(code, argument))
        elif code == MARK:
            self.below.append(self.stack)
            self.stack = []
        else:
            count, action = _ACTIONS[code]
            if count is None:
                operands, self.stack = self.stack, self.below.pop()
            elif (first := len(self.stack) - count) >= 0:
                operands, self.stack[first:] = self.stack[first:], ()
            else:
                raise IrregularError
            if (value := action(self, operands, argument)) is not _NOTHING:
                self.stack.append(value)

    # What a subclass may do otherwise.

    def literal(self, code: int, argument: Any) -> Any:
        return LITERALS[code](bytes(argument))

    def get(self, index: int) -> Any:
        return self.memo[index] if index in self.memo else self._fetch(index)

    def actual(self, value: Any) -> Any:
        """A value as the unpickler has it, for code that looks at it."""
        return value

    def target(self) -> Any:
        """Take the value that an opcode is about to change."""
        return self.stack.pop()

    def call(self, function: Any, args: Any) -> Any:
        return function(*_checked(args, tuple))

    def new_object(self, cls: Any, args: Any) -> Any:
        return _checked(cls, type).__new__(cls, *_checked(args, tuple))

    def build(self, target: Any, state: Any) -> Any:
        target.__setstate__(state)
        return target

    def extend(self, target: Any, items: list[Any]) -> Any:
        _checked(target, (list, deque, Instance)).extend(items)
        return target

    def intercept(self, code: bytes, operands: Any) -> Any:
        return run_intercepted(code, operands, self.context.load_stored)

    def find_class(self, module: Any, name: Any) -> Any:
        if not _checked(module, str) or not _checked(name, str):
            raise IrregularError
        return self.context.find_class(module, name, self.context.protocol)


def _checked(value: Any, kind: Any) -> Any:
    if not isinstance(value, kind):
        raise IrregularError
    return value


def _instantiated(machine: Machine, cls: Any, args: list[Any]) -> Any:
    """An object of one of Python 2's old classes."""
    is_bare = not args and isinstance(machine.actual(cls), type)
    return machine.new_object(cls, ()) if is_bare else machine.call(cls, tuple(args))


def _with_items(machine: Machine, target: Any, items: list[Any]) -> Any:
    items[::2] = map(machine.actual, items[::2])
    return machine.intercept(pickle.SETITEMS, (target, tuple(items)))


_NOTHING = object()
# By opcode: how many values it takes, or None for those above a mark; and what it makes of them and its argument.
_ACTIONS: dict[int, tuple[int | None, Callable[[Machine, list[Any], Any], Any]]] = {
    code[0]: action
    for code, action in {
        pickle.NONE: (0, lambda *_: None),
        pickle.EMPTY_TUPLE: (0, lambda *_: ()),
        pickle.EMPTY_LIST: (0, lambda *_: []),
        pickle.EMPTY_DICT: (0, lambda *_: {}),
        pickle.EMPTY_SET: (0, lambda own, *_: own.call(set, ())),
        pickle.TUPLE1: (1, lambda _, items, __: tuple(items)),
        pickle.TUPLE2: (2, lambda _, items, __: tuple(items)),
        pickle.TUPLE3: (3, lambda _, items, __: tuple(items)),
        pickle.TUPLE: (None, lambda _, items, __: tuple(items)),
        pickle.LIST: (None, lambda _, items, __: items),
        pickle.DICT: (None, lambda own, items, _: _with_items(own, {}, items)),
        pickle.SETITEM: (2, lambda own, items, _: _with_items(own, own.target(), items)),
        pickle.SETITEMS: (None, lambda own, items, _: _with_items(own, own.target(), items)),
        pickle.APPEND: (1, lambda own, items, _: own.extend(own.target(), items)),
        pickle.APPENDS: (None, lambda own, items, _: own.extend(own.target(), items)),
        pickle.ADDITEMS: (None, lambda own, items, _: own.intercept(pickle.ADDITEMS, (own.target(), items))),
        pickle.FROZENSET: (None, lambda own, items, _: own.intercept(pickle.FROZENSET, items)),
        pickle.BINPERSID: (1, lambda own, items, _: own.intercept(pickle.BINPERSID, items[0])),
        pickle.GLOBAL: (0, lambda own, _, names: own.find_class(*names.decode().split("\n"))),
        pickle.STACK_GLOBAL: (2, lambda own, names, _: own.find_class(*map(own.actual, names))),
        pickle.REDUCE: (2, lambda own, items, _: own.call(*items)),
        pickle.NEWOBJ: (2, lambda own, items, _: own.new_object(*items)),
        pickle.BUILD: (1, lambda own, items, _: own.build(own.target(), items[0])),
        pickle.OBJ: (None, lambda own, items, _: _instantiated(own, items[0], items[1:])),
        pickle.INST: (
            None,
            lambda own, args, names: _instantiated(own, own.find_class(*names.decode("ascii").split("\n")), args),
        ),
        pickle.POP: (1, lambda *_: _NOTHING),
    }.items()
}
