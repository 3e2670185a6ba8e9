"""Runs one item with holes for its values, to find what all items like it are, and lifts their values into the holes.

Items of one pattern have one *form* if they agree in the opcodes that decide what is made, such as a dict's keys or an
array's shape. Those are the opcodes whose values don't come out in the item.
"""

from __future__ import annotations

import copy
import pickle
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice, repeat
from typing import Any, Protocol

import numpy as np

from replaycli.schema import NUMERIC_KINDS, Array
from replaycli.sources.pickles.arrays import ARRAY_CONSTRUCTORS, PickledArray
from replaycli.sources.pickles.constructors import PYTHON_CONSTRUCTORS
from replaycli.sources.pickles.dtypes import ArrayLayout, layout_of
from replaycli.sources.pickles.opcodes import JOBLIB_MODULE
from replaycli.sources.pickles.stand_ins import Instance, stand_in_name
from replaycli.sources.pickles.stored import LARGE_BYTES, GrowingColumn
from replaycli.sources.pickles.streaming import literals
from replaycli.sources.pickles.streaming.holes import (
    KIND_SHIFT,
    ArrayHole,
    Constant,
    Hole,
    Kinds,
    NumberHole,
    Numbers,
    PointerHole,
    RaggedHole,
    members_of,
    rebuilt,
)
from replaycli.sources.pickles.streaming.machine import (
    BYTES,
    GETS,
    LATIN1,
    LITERALS,
    NUMBERS,
    PUTS,
    Context,
    IrregularError,
    Machine,
)
from replaycli.sources.pickles.streaming.patterns import Items, Pattern, Span

# Fetches within an item can double its size again and again.
_MOST_LOOKS = 1 << 15
_HELD_BYTES = 1 << 22
_MAKE_OBJECT, _ENCODE = PYTHON_CONSTRUCTORS["copyreg._reconstructor"], PYTHON_CONSTRUCTORS["_codecs.encode"]
_FROM_BUFFER = ARRAY_CONSTRUCTORS["numpy._frombuffer"]


class Surroundings(Protocol):
    """The rest of the pickle, as a form needs it. A *base* is the memo index of an item's first put."""

    context: Context
    kinds: Kinds

    def fetch(self, index: int) -> Any: ...

    def pointers_to(self, indexes: Array) -> Array: ...


@dataclass(eq=False)
class _Value:
    """A value of the item that is run, and the opcodes from which another item would have its own."""

    value: Any
    span: Span | None = None
    """None for one that is the same in all items of the form."""
    is_data: bool = False
    """Whether it is an array, and the span is just the opcode that holds its bytes."""
    is_encoded: bool = False
    """Whether it is bytes that the opcode holds as text."""
    length: int | None = None
    """Of an array: the opcode that gives the size of its first axis, if a single one does."""


class _Fetched(_Value):
    """Its value is the memo index."""


class _FormMachine(Machine):
    """Leaves a tree of containers on its stack, with a `_Value` for anything else but None."""

    def __init__(self, around: Surroundings, pattern: Pattern, base: int) -> None:
        super().__init__(around.context, base, around.fetch)
        self._pattern, self._base, self.number = pattern, base, 0
        self._looked_at, self._looks = list[_Value](), 0
        self.pinned: set[int] = set()
        """The opcodes whose values decide something through a fetch from within the item."""

    def literal(self, code: int, argument: Any) -> Any:
        return _Value(super().literal(code, argument), Span(self.number, self.number))

    def get(self, index: int) -> Any:
        return _Fetched(index, Span(self.number, self.number))

    def actual(self, value: Any) -> Any:
        if (looks := self._looks + 1) > _MOST_LOOKS:
            raise IrregularError
        self._looks = looks
        if isinstance(value, _Fetched):
            if value.value < self._base:
                return self.actual(_Value(self._fetch(value.value)))
            span = self._pattern.put_spans[value.value - self._base]
            self.pinned.update(range(span.first, span.last + 1))
            return self.actual(self.memo[value.value])
        if isinstance(value, _Value):
            self._looked_at.append(value)
            return value.value
        return rebuilt(value, list(map(self.actual, members_of(value))))

    def call(self, function: Any, args: Any) -> Any:
        function, args = self.actual(function), args if isinstance(args, tuple) else self.actual(args)
        if isinstance(function, type) and stand_in_name(function):
            return super().call(function, args)
        if function is _MAKE_OBJECT and isinstance(args[2], tuple | list | dict | None):
            return super().call(function, (*map(self.actual, args[:2]), *args[2:]))
        self._looked_at.clear()
        value = super().call(function, self.actual(args))
        if function is _ENCODE and len(args) == 2 and self._is_literal(args[0]):
            return _Value(value, args[0].span, is_encoded=True)
        if isinstance(value, dict | deque) and not value:
            return copy.copy(value)
        return self._made(_Value(value), args[2] if function is _FROM_BUFFER else None)

    def new_object(self, cls: Any, args: Any) -> Any:
        if not stand_in_name(cls := self.actual(cls)):
            raise IrregularError
        return super().new_object(cls, args if isinstance(args, tuple) else self.actual(args))

    def build(self, target: Any, state: Any) -> Any:
        if isinstance(target, Instance):
            return super().build(target, state)
        self._looked_at.clear()
        super().build(self._changed(target), self.actual(state))
        shape = state[1] if type(state) is tuple and len(state) == 5 and self._is_literal(state[0]) else None
        return self._made(target, shape) if isinstance(target, _Value) else target

    def intercept(self, code: bytes, operands: Any) -> Any:
        if code == pickle.SETITEMS:
            return super().intercept(code, operands)
        if code == pickle.ADDITEMS:
            super().intercept(code, (self._changed(operands[0]), self.actual(operands[1])))
            return operands[0]
        return _Value(super().intercept(code, self.actual(operands)))

    def find_class(self, module: Any, name: Any) -> Any:
        if JOBLIB_MODULE in module:
            raise IrregularError
        return _Value(super().find_class(module, name))

    @staticmethod
    def _changed(target: Any) -> Any:
        if isinstance(target, _Fetched):
            raise IrregularError
        return target.value if isinstance(target, _Value) else target

    def _is_literal(self, value: Any) -> bool:
        if type(value) is not _Value or value.span is None or value.is_data:
            return False
        return value.span.first == value.span.last and self._pattern.codes[value.span.first] in LITERALS

    def _made(self, made: _Value, shape: Any) -> _Value:
        """Note how other items have their own, if the latest opcode has finished an array of numbers."""
        array, made.span, made.is_data = made.value, None, False
        if not isinstance(array, PickledArray) or array.data is None or array.dtype.kind not in NUMERIC_KINDS:
            return made
        is_plain = type(array) is PickledArray and not array.layout.fortran
        data = next((one for one in self._looked_at if is_plain and one.value is array.data), None)
        if data is None and array.layout.length:  # as a tensor, which takes several calls
            made.span = Span(self._pattern.firsts[self.number], self.number)
        # Python has one object for each single byte, so later arrays fetch it.
        elif data and self._is_literal(data) and array.layout.length > 1:
            made.span, made.is_data = data.span, True
            made.length = shape[0].span.first if type(shape) is tuple and shape and self._is_literal(shape[0]) else None
        return made


class Form:
    """What the items that agree with one in their `deciding` opcodes are. If `ragged`, no array's length is one."""

    def __init__(self, around: Surroundings, pattern: Pattern, position: int, base: int, *, ragged: bool) -> None:
        self._around, self._kinds, self._pattern, self._count = around, around.kinds, pattern, 0
        machine = _FormMachine(around, pattern, base)
        opcodes = islice(around.context.reader.opcodes(position), len(pattern.codes))
        for number, (code, argument, _) in enumerate(opcodes):
            machine.number = number
            machine.step(code, argument)
        self._lifts: list[Callable[[Items, Array], None]] = []
        self._trees: dict[int, Any] = {}
        self._kept: list[Any] = []  # so that no id is used twice
        self.deciding = {number for number, code in enumerate(pattern.codes) if code in LITERALS or code in GETS}
        (item,) = machine.stack
        # Bare arrays of many lengths are those of many lists, which each stack.
        self._is_ragged = ragged and not isinstance(item, _Value)
        self.kind = self._kinds.kind_of(self._tree(item))
        self.deciding |= {
            number for number in machine.pinned if (code := pattern.codes[number]) in LITERALS or code in GETS
        }
        puts = [machine.memo[index] for index in range(base, machine.next_index)]
        self.put_kinds = np.array(
            [self._kinds.kind_of(self._trees[id(one)]) if id(one) in self._trees else -1 for one in puts]
        )
        """The kind of each value that an item puts in the memo, or -1 for one that only helped to make another."""
        self._trees, self._kept = {}, []

    def numbered(self, count: int) -> Array:
        """Pointers to its next few items, which must then be given to `lift`."""
        self._count += count
        return np.arange(self._count - count, self._count) | self.kind << KIND_SHIFT

    def lift(self, items: Items, bases: Array) -> None:
        for lift in self._lifts:
            lift(items, bases)

    def _tree(self, value: Any) -> Any:
        """A value of the machine's, with holes."""
        members = members_of(value)
        if isinstance(value, _Value):
            tree = self._numbers([value])[0] if self._is_number(value) else self._hole(value)
        elif type(value) in (list, tuple) and value and all(map(self._is_number, value)):
            tree = rebuilt(value, self._numbers(members))
        else:
            tree = rebuilt(value, list(map(self._tree, members)))
        self._trees[id(value)] = tree
        self._kept.append(value)
        return tree

    def _is_number(self, value: Any) -> bool:
        is_literal = type(value) is _Value and value.span is not None and isinstance(value.value, int | float)
        return is_literal and self._pattern.codes[value.span.first] in NUMBERS

    def _numbers(self, values: list[Any]) -> list[NumberHole]:
        numbers, opcodes = Numbers(self._kinds.spool, len(values)), [value.span.first for value in values]
        self.deciding -= set(opcodes)
        self._lifts.append(
            lambda items, _: numbers.append(*literals.numbers_at(items.window, items.places(opcodes).T.copy()))
        )
        return [NumberHole(numbers, place) for place in range(len(values))]

    def _hole(self, value: _Value) -> Hole:
        if (span := value.span) is None:
            return Constant(value.value)
        self.deciding -= set(range(span.first, span.last + 1))
        if value.is_data:
            layout = value.value.layout
            return self._ragged(layout, span.first, value.length) or self._array(layout, span.first)
        if isinstance(value, _Fetched):
            pointers = partial(self._fetched, span.first)
        elif isinstance(value.value, PickledArray):
            pointers = partial(self._computed, span)
        else:
            pointers = partial(self._atoms, span.first, value.is_encoded)
        hole = PointerHole(self._kinds, GrowingColumn(self._kinds.spool, np.int64))
        self._lifts.append(lambda items, bases: hole.append(pointers(items, bases)))
        return hole

    def _array(self, layout: ArrayLayout, number: int) -> ArrayHole:
        code, size, spool = self._pattern.codes[number], layout.length, self._kinds.spool
        stays = size >= LARGE_BYTES and code in BYTES + LATIN1
        column = GrowingColumn(spool, np.int64) if stays else GrowingColumn(spool, np.uint8, (size,))
        file = self._around.context.reader.data

        def lift(items: Items, _bases: Array) -> None:
            if stays:
                column.append(file.offset + items.window.positions_of(literals.data_starts(items, number, size)))
            else:
                column.append(literals.data_in(items, number, size))

        self._lifts.append(lift)
        return ArrayHole(layout, column, file.source if stays else None)

    def _ragged(self, layout: ArrayLayout, number: int, length: int | None) -> RaggedHole | None:
        codes, file = self._pattern.codes, self._around.context.reader.data
        if not self._is_ragged or length is None or not self._pattern.varies(length) or codes[length] not in NUMBERS:
            return None
        stays, decoded = codes[number] in BYTES + LATIN1, GrowingColumn(self._kinds.spool, np.uint8)
        hole = RaggedHole(layout, GrowingColumn(self._kinds.spool, np.int64, (2,)), file.source if stays else decoded)

        def lift(items: Items, _bases: Array) -> None:
            lengths, types = literals.numbers_at(items.window, items.places(length))
            if (types != literals.INT).any():
                raise IrregularError
            sizes = lengths * hole.row_bytes
            if stays:
                starts = file.offset + items.window.positions_of(literals.data_starts(items, number, sizes))
            else:
                starts = decoded.shape[0] + np.cumsum(sizes) - sizes
                decoded.append(literals.joined_data(items, number, sizes))
            hole.column.append(np.stack([starts, lengths], axis=1))

        self.deciding.discard(length)
        self._lifts.append(lift)
        return hole

    def _fetched(self, number: int, items: Items, bases: Array) -> Array:
        return self._around.pointers_to(fetched_indexes(items, number, bases))

    def _atoms(self, number: int, is_encoded: bool, items: Items, _bases: Array) -> Array:
        values = list(map(LITERALS[self._pattern.codes[number]], items.arguments(number)))
        return self._kinds.atoms([text.encode("latin1") for text in values] if is_encoded else values)

    def _computed(self, span: Span, items: Items, bases: Array) -> Array:
        """Arrays that only running each item's opcodes can make."""
        pointers, rows, held = np.empty(len(items), np.int64), dict[ArrayLayout, dict[int, bytes]](), 0
        for row, value in enumerate(self._run(span, items, bases)):
            array = value.to_array()
            if array.dtype.kind not in NUMERIC_KINDS or not array.size:
                raise IrregularError
            rows.setdefault(layout_of(array.dtype, array.shape, False), {})[row] = array.tobytes()
            if (held := held + array.nbytes) > _HELD_BYTES or row == len(items) - 1:
                for layout, data in rows.items():
                    pointers[list(data)] = self._kinds.pooled(layout, list(data.values()))
                rows, held = {}, 0
        return pointers

    def _run(self, span: Span, items: Items, bases: Array) -> Iterator[Any]:
        """The value that a span of opcodes makes in each item."""
        numbers, codes = range(span.first, span.last + 1), self._pattern.codes
        indexes = {number: fetched_indexes(items, number, bases) for number in numbers if codes[number] in GETS}
        # Puts were checked already, and only matter to a fetch from within the item.
        is_closed = all((own < bases).all() for own in indexes.values())
        steps = [number for number in numbers if not (is_closed and codes[number] in PUTS)]
        columns: list[Iterable[tuple[int | None, Any]]] = []
        for number in steps:
            if is_closed and number in indexes:
                columns.append(zip(repeat(None), map(self._around.fetch, indexes[number].tolist())))
            elif codes[number] in LITERALS and not self._pattern.varies(number):
                columns.append(repeat((None, LITERALS[codes[number]](items.arguments(number)[0])), len(items)))
            else:
                columns.append(zip(items.codes(number).tolist(), items.arguments(number), strict=True))
        first_put = bisect_left(self._pattern.puts, span.first)
        for base, *opcodes in zip(bases.tolist(), *columns, strict=True):
            machine = Machine(self._around.context, base + first_put, self._around.fetch)
            for code, argument in opcodes:
                if code is None:  # the value is at hand
                    machine.stack.append(argument)
                else:
                    machine.step(code, argument)
            yield machine.stack[-1]


def fetched_indexes(items: Items, number: int, bases: Array) -> Array:
    """What each item's opcode `number` fetches, which must have been put before."""
    indexes = literals.indexes_in(items, number)
    if (indexes >= bases + bisect_left(items.pattern.puts, number)).any():
        raise IrregularError
    return indexes
