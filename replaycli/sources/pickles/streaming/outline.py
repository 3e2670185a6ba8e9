"""Runs the opcodes around a pickle's long lists, and leaves those lists and all large values on disk."""

from __future__ import annotations

import codecs
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from replaycli.sources.pickles.arrays import PickledArray
from replaycli.sources.pickles.budget import spend
from replaycli.sources.pickles.constructors import PYTHON_CONSTRUCTORS
from replaycli.sources.pickles.contents import is_generic
from replaycli.sources.pickles.joblib_arrays import joblib_array
from replaycli.sources.pickles.opcodes import FIRST_COUNTING_PROTOCOL, JOBLIB_MODULE
from replaycli.sources.pickles.stand_ins import Instance, stand_in_name
from replaycli.sources.pickles.stored import LARGE_BYTES, GrowingColumn, StoredBytes, StoredText
from replaycli.sources.pickles.streaming import machine
from replaycli.sources.pickles.streaming.holes import Constant, Kinds, members_of
from replaycli.sources.pickles.streaming.lifter import Lifter
from replaycli.sources.pickles.streaming.lists import PickledDeque, PickledList, PickledTuple, Stretches
from replaycli.sources.pickles.streaming.machine import Context, IrregularError, Machine, OpcodeReader, memo_index
from replaycli.sources.pickles.streaming.scanner import Scanner

_OPCODES_AT_ONCE, _PICKLE_COST = 1024, 200
_LONG_STACK, _MOST_FAILURES = 64, 32
_CONTAINERS = (tuple, list, dict, deque, set, frozenset, Instance, PickledArray)
_CODECS = {**dict.fromkeys(machine.UTF8, "utf-8"), **dict.fromkeys(machine.ESCAPED, "raw-unicode-escape")}


class Streamer:
    """Reads the pickles in `data`, one after another. Any error but EOFError means that the plain path must."""

    def __init__(self, data: StoredBytes, kinds: Kinds, find_class: Callable[[str, str, int], object]) -> None:
        self.reader, self.kinds, self.find_class = OpcodeReader(data), kinds, find_class
        self.scanner = Scanner(self.reader)
        self.position = 0
        self.names: list[set[tuple[str, str]]] = []
        """The classes and functions that each pickle spelled out."""
        self.fetches_by_count = False
        """Whether a pickle after the first may have fetched a value that was numbered by counting."""

    def load(self, load_stored: Callable[[Any], object] | None = None) -> Any:
        """The pickle at `position`, which is left after it."""
        start, at_hand = self.position, set[int]()
        for _attempt in range(2):
            outline = _Outline(self, load_stored, at_hand)
            # Only at the end is it known what each large value and list is for.
            if not (at_hand := set(outline.loose_values(value := outline.run()))):
                self.fetches_by_count |= bool(self.names) and outline.may_fetch_by_count
                self.names.append(outline.names)
                self.scanner.spend(_PICKLE_COST)
                return value
            self.position, self.scanner = start, Scanner(self.reader)
        raise IrregularError

    def take(self, size: int) -> StoredBytes | bytes:
        """The bytes at `position`, which joblib and torch put between opcodes and pickles."""
        data, self.position = self.reader.data[self.position : self.position + size], self.position + size
        if len(data) < size:
            raise EOFError
        return data if size >= LARGE_BYTES else bytes(data)


class _Outline(Machine):
    """One pickle. The large values and the lists at the positions `at_hand` are read like any other."""

    def __init__(self, streamer: Streamer, load_stored: Callable[[Any], object] | None, at_hand: set[int]) -> None:
        self._streamer, self._scanner, self._kinds, self._at_hand = streamer, streamer.scanner, streamer.kinds, at_hand
        context, memo = Context(streamer.reader, self._find_class, load_stored), dict[int, Any]()
        self._lifter = Lifter(context, self._kinds, self._scanner, memo)
        super().__init__(context, 0, self._lifter.fetch)
        self.memo, self.names = memo, set[tuple[str, str]]()
        self._scanner.before_moving = self._lifter.flush
        self._first_kind, self._counts_from_one, self._has_joblib = len(self._kinds.trees), False, False
        self._large: dict[tuple[int, int], tuple[StoredBytes, int]] = {}
        """Each large value and where it ends, by its source's id and its offset."""
        self._indexes: dict[int, int] = {}
        """Where each list is in the memo, by its id, so that another can take its place."""
        self._has_fetched, self._long_stack, self._failures = False, _LONG_STACK, 0
        self._batches: list[tuple[int, PickledList]] = []
        """The items that were lifted after each open mark, with its depth."""

    @property
    def may_fetch_by_count(self) -> bool:
        return self.context.protocol >= FIRST_COUNTING_PROTOCOL and self._has_fetched

    def run(self) -> Any:
        count = 0
        try:
            while True:
                for code, argument, end in self.context.reader.opcodes(self._streamer.position):
                    self._streamer.position = end
                    if code == machine.STOP:
                        return self._finished()
                    self._step(code, argument)
                    if (count := count + 1) % _OPCODES_AT_ONCE == 0:
                        self._scanner.passed(self._streamer.position)
                        self._scanner.spend(_OPCODES_AT_ONCE)
                    if self._streamer.position != end:
                        break
        except EOFError:
            self._lifter.flush()  # a fault in those items comes first
            raise
        finally:
            self._scanner.passed(self._streamer.position)
            self._scanner.spend(count % _OPCODES_AT_ONCE)

    def _finished(self) -> Any:
        self._lifter.flush()
        self._kinds.check_weights(self._first_kind)
        if self.below or len(self.stack) != 1 or (self._counts_from_one and self._lifter.counts_puts):
            raise IrregularError
        return self.stack[0]

    def _step(self, code: int, argument: Any) -> None:
        if code == machine.PROTO:
            self.context.protocol = range(6)[argument[0]]
        elif code in machine.AFTER_MARKS and self._batches and self._batches[-1][0] == len(self.below):
            self._close(code, argument, self._batches.pop()[1])
        else:
            if code in machine.PUTS:
                self._before_put(code, argument)
            self.step(code, argument)
            if not self._has_joblib:
                self._lift_after(code)
            elif code == machine.BUILD:
                self.stack[-1] = joblib_array(self.stack[-1], self._streamer.take, _irregular)

    def _close(self, code: int, argument: Any, lifted: PickledList) -> None:
        """Run an opcode that takes the values after a mark, of which the first were lifted."""
        if code == machine.TUPLE:
            whole = PickledTuple(self._kinds, lifted.origin)
            for items in (lifted, self.stack):
                whole.extend(items)
            self.stack = self.below.pop()
            self.stack.append(whole)
            return
        if code == machine.APPENDS:
            self._add(self.below[-1], lifted)
        else:
            self.stack[:0] = self._at_hand_now(lifted)
        self.step(code, argument)

    def _lift_after(self, code: int) -> None:
        """Lift the items that follow an opcode, if any can."""
        if not self._scanner.one_by_one:
            if code == machine.MARK and self.below[-1] and (batch := self._lifted(self.below[-1][-1])):
                self._batches.append((len(self.below), batch))
            elif len(self.stack) >= self._long_stack and self.below:
                self._lift_late()
        elif code in (machine.APPEND, machine.TEXT_PUT):
            # A list that can't be lifted is tried again ever more seldom.
            is_due = isinstance(items := _items_of(self.stack[-1]), PickledList) or len(items or ()).bit_count() < 2
            if is_due and (batch := self._lifted(self.stack[-1])):
                self._add(self.stack, batch)

    def _lift_late(self) -> None:
        """After many values behind a mark that is no list's, as in a long tuple."""
        if self.below[-1] and isinstance(self.below[-1][-1], list | deque | PickledList):
            return
        self._failures += 1
        if self._failures % _MOST_FAILURES == 0:  # only a place between two items will do
            self._long_stack = 2 * len(self.stack)
        if not (lifted := self._batch(is_lifted=False)):
            return
        if not self._batches or self._batches[-1][0] != len(self.below):
            self._batches.append((len(self.below), PickledList(self._kinds, lifted.origin)))
        for items in (self.stack, lifted):
            self._batches[-1][1].extend(items)
        self.stack, self._long_stack, self._failures = [], _LONG_STACK, 0

    def _before_put(self, code: int, argument: bytes) -> None:
        if self.next_index == 0 and code != machine.MEMOIZE and memo_index(code, argument) == 1:  # Python 2's cPickle
            self.next_index, self._counts_from_one = 1, True
        if not self._scanner.patterns:
            self._scanner.one_by_one = code == machine.TEXT_PUT
        self._lifter.counts_puts |= code == machine.MEMOIZE
        value = self.stack[-1]
        if isinstance(value, list | deque) and self._indexes.setdefault(id(value), self.next_index) != self.next_index:
            self._lifter.shared.add(id(value))

    def _lifted(self, owner: Any) -> PickledList | None:
        """Pass over the items that seem about to be added to `owner`."""
        if (items := _items_of(owner)) is None or id(owner) in self._lifter.shared:
            return None
        if self._streamer.position in self._at_hand:
            self._lifter.shared.add(id(owner))
        return self._batch(is_lifted=isinstance(items, PickledList))

    def _batch(self, *, is_lifted: bool) -> PickledList | None:
        if self._streamer.position in self._at_hand:
            self._long_stack = 1 << 62
            return None
        batch = PickledList(self._kinds, self._streamer.position)
        for stretch in self._scanner.stretches(self._streamer.position, is_lifted=is_lifted):
            self._has_fetched = True  # or it may have
            batch.add_stretch(self._lifter.add(stretch, self.next_index), stretch.count)
            self.next_index, self._streamer.position = self.next_index + stretch.puts, stretch.end
        return batch

    def _add(self, stack: list[Any], batch: PickledList) -> None:
        """Add lifted items to the value on top of `stack`, which from then on keeps all its items on disk."""
        owner = stack[-1]
        if id(owner) in self._lifter.copies or id(owner) in self._lifter.shared or _items_of(owner) is None:
            raise IrregularError
        origin = self._kinds, batch.origin
        if isinstance(owner, list | deque):
            stack[-1] = PickledDeque(*origin, owner.maxlen) if isinstance(owner, deque) else PickledList(*origin)
            stack[-1].extend(owner)
            if id(owner) in self._indexes:
                self.memo[self._indexes.pop(id(owner))] = stack[-1]
        elif isinstance(owner, Instance) and not isinstance(owner.items, PickledList):
            owner.keep_items_in(PickledList(*origin))
        stack[-1].extend(batch)

    def _at_hand_now(self, items: Stretches) -> list[Any]:
        self._lifter.flush()
        self._kinds.check_weights(self._first_kind)
        self._scanner.spend(len(items) + len(self._kinds.trees) - self._first_kind)
        return list(items)

    def _find_class(self, module: str, name: str, protocol: int) -> object:
        self.names.add((module, name))
        self._has_joblib |= JOBLIB_MODULE in module
        return self._streamer.find_class(module, name, protocol)

    def literal(self, code: int, argument: Any) -> Any:
        if type(argument) is bytes or self._streamer.position in self._at_hand:
            return super().literal(code, argument)
        if code in machine.BYTES:
            value = argument
        elif code in machine.LATIN1:
            value = StoredText(argument.source, argument.offset, argument.size)
        elif code not in _CODECS or (value := self._as_latin1(argument, _CODECS[code])) is None:
            return super().literal(code, argument)
        self._large[id(value.source), value.offset] = value, self._streamer.position
        return value

    def _as_latin1(self, data: StoredBytes, codec: str) -> StoredText | None:
        decoder, column = codecs.getincrementaldecoder(codec)(), GrowingColumn(self._kinds.spool, np.uint8)
        try:
            for piece in data.pieces():
                column.append(np.frombuffer(decoder.decode(piece).encode("latin1"), np.uint8))
            column.append(np.frombuffer(decoder.decode(b"", final=True).encode("latin1"), np.uint8))
        except UnicodeError:
            return None
        return StoredText(column, 0, column.shape[0])

    def get(self, index: int) -> Any:
        self._has_fetched = True
        return self._lifter.fetch_to_keep(index)

    def target(self) -> Any:
        if id(target := super().target()) in self._lifter.copies:
            raise IrregularError
        return target

    def actual(self, value: Any) -> Any:
        if not isinstance(value, Stretches) or isinstance(value, PickledDeque):
            return value
        return tuple(self._at_hand_now(value)) if isinstance(value, PickledTuple) else self._at_hand_now(value)

    def call(self, function: Any, args: Any) -> Any:
        if stand_in_name(function) or not isinstance(args := self.actual(args), tuple):
            return super().call(function, self.actual(args))
        if function is not PYTHON_CONSTRUCTORS["collections.deque"] or not args or type(args[0]) is not PickledList:
            return super().call(function, tuple(map(self.actual, args)))
        # As Python 2 writes it.
        items = PickledDeque(self._kinds, args[0].origin, super().call(function, ((), *args[1:])).maxlen)
        spend(len(args[0]))
        items.extend(args[0])
        return items

    def new_object(self, cls: Any, args: Any) -> Any:
        return super().new_object(cls, self.actual(args))

    def extend(self, target: Any, items: list[Any]) -> Any:
        if not isinstance(target, PickledList):
            return super().extend(target, items)
        target.extend(items)
        return target

    def loose_values(self, root: Any) -> Iterator[int]:
        """The positions of the large values that are no array's data, and of lists that their readers need at hand."""
        constants = (tree.value for tree in self._kinds.trees[self._first_kind :] if isinstance(tree, Constant))
        waiting, seen = [(value, True) for value in (root, *constants)], dict[tuple[int, bool], Any]()
        while waiting:
            value, may_be_lifted = waiting.pop()
            if isinstance(value, StoredBytes):
                yield self._large[id(value.source), value.offset][1]
            elif isinstance(value, Stretches):
                is_overfull = isinstance(value, PickledDeque) and value.maxlen is not None and len(value) > value.maxlen
                if is_overfull or not may_be_lifted:
                    yield value.origin
            elif isinstance(value, _CONTAINERS) and (id(value), may_be_lifted) not in seen:
                seen[id(value), may_be_lifted], members = value, members_of(value)
                if isinstance(value, Instance):
                    may_be_lifted = may_be_lifted and is_generic(value)
                elif isinstance(value, PickledArray):
                    members = [] if isinstance(value.data, StoredBytes) else [value.data]
                elif isinstance(value, dict | set | frozenset):
                    waiting += ((key, False) for key in value)
                waiting += ((member, may_be_lifted) for member in members)


def _items_of(owner: Any) -> Any:
    """Those of a value that items can be added to, or None."""
    if isinstance(owner, Instance):
        return owner.items
    return owner if isinstance(owner, list | deque | PickledList) else None


def _irregular() -> None:
    raise IrregularError
