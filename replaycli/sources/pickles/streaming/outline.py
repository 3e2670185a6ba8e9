"""Runs the opcodes around a pickle's long lists, and leaves those lists and all large values on disk."""

from __future__ import annotations

import codecs
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from replaycli.sources.pickles.arrays import PickledArray
from replaycli.sources.pickles.constructors import PYTHON_CONSTRUCTORS
from replaycli.sources.pickles.contents import is_generic
from replaycli.sources.pickles.joblib_arrays import joblib_array
from replaycli.sources.pickles.opcodes import JOBLIB_MODULE
from replaycli.sources.pickles.stand_ins import Instance, stand_in_name
from replaycli.sources.pickles.stored import LARGE_BYTES, GrowingColumn, StoredBytes, StoredText
from replaycli.sources.pickles.streaming import machine
from replaycli.sources.pickles.streaming.holes import Constant, Kinds, members_of
from replaycli.sources.pickles.streaming.lifter import Lifter
from replaycli.sources.pickles.streaming.lists import PickledDeque, PickledList
from replaycli.sources.pickles.streaming.machine import Context, IrregularError, Machine, OpcodeReader, memo_index
from replaycli.sources.pickles.streaming.scanner import Scanner

_OPCODES_AT_ONCE = 1024
_CODECS = {**dict.fromkeys(machine.UTF8, "utf-8"), **dict.fromkeys(machine.ESCAPED, "raw-unicode-escape")}


class Streamer:
    """Reads the pickles in `data`, one after another. Any error but EOFError means that the plain path must."""

    def __init__(self, data: StoredBytes, kinds: Kinds, find_class: Callable[[str, str, int], object]) -> None:
        self.reader, self.kinds, self.find_class = OpcodeReader(data), kinds, find_class
        self.scanner = Scanner(self.reader)
        self.position = 0
        self.names: list[set[tuple[str, str]]] = []
        """The classes and functions that each pickle spelled out."""

    def load(self, load_stored: Callable[[Any], object] | None = None) -> Any:
        """The pickle at `position`, which is left after it."""
        start, at_hand = self.position, set[int]()
        for _attempt in range(2):
            outline = _Outline(self, load_stored, at_hand)
            # Only at the end is it known what each large value and list is for.
            if not (at_hand := set(outline.loose_values(value := outline.run()))):
                self.names.append(outline.names)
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
        self._batches: list[tuple[int, PickledList]] = []
        """The items that were lifted after each open mark, with its depth."""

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
            return
        if code in machine.PUTS:
            self._before_put(code, argument)
        elif code in machine.AFTER_MARKS and self._batches and self._batches[-1][0] == len(self.below):
            if code == machine.APPENDS:
                self._add(self.below[-1], self._batches.pop()[1])
            else:
                self.stack[:0] = self._at_hand_now(self._batches.pop()[1])
        self.step(code, argument)
        if self._has_joblib:
            if code == machine.BUILD:
                self.stack[-1] = joblib_array(self.stack[-1], self._streamer.take, _irregular)
        elif code == machine.MARK:
            if not self._scanner.one_by_one and self.below[-1] and (batch := self._lifted(self.below[-1][-1])):
                self._batches.append((len(self.below), batch))
        elif self._scanner.one_by_one and code in (machine.APPEND, machine.TEXT_PUT):
            # A list that can't be lifted is tried again ever more seldom.
            is_due = isinstance(items := _items_of(self.stack[-1]), PickledList) or len(items or ()).bit_count() < 2
            if is_due and (batch := self._lifted(self.stack[-1])):
                self._add(self.stack, batch)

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
            return None
        batch = PickledList(self._kinds, self._streamer.position)
        for stretch in self._scanner.stretches(self._streamer.position, is_lifted=isinstance(items, PickledList)):
            batch.add_stretch(self._lifter.add(stretch, self.next_index), stretch.count)
            self.next_index, self._streamer.position = self.next_index + stretch.puts, stretch.end
        return batch

    def _add(self, stack: list[Any], batch: PickledList) -> None:
        """Add lifted items to the value on top of `stack`, which from then on keeps all its items on disk."""
        if id(owner := stack[-1]) in self._lifter.copies or id(owner) in self._lifter.shared:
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

    def _at_hand_now(self, items: PickledList) -> list[Any]:
        self._lifter.flush()
        self._kinds.check_weights(self._first_kind)
        self._scanner.spend(len(items))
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
        return self._lifter.fetch_to_keep(index)

    def target(self) -> Any:
        if id(target := super().target()) in self._lifter.copies:
            raise IrregularError
        return target

    def call(self, function: Any, args: Any) -> Any:
        if stand_in_name(function) or not isinstance(args, tuple) or PickledList not in map(type, args):
            return super().call(function, args)
        if function is not PYTHON_CONSTRUCTORS["collections.deque"]:
            return super().call(
                function, tuple(self._at_hand_now(one) if type(one) is PickledList else one for one in args)
            )
        items = PickledDeque(
            self._kinds, args[0].origin, super().call(function, ((), *args[1:])).maxlen
        )  # as Python 2 writes it
        items.extend(args[0])
        return items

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
            elif isinstance(value, PickledList):
                is_overfull = isinstance(value, PickledDeque) and value.maxlen is not None and len(value) > value.maxlen
                yield from [value.origin] * (is_overfull or not may_be_lifted)
            elif isinstance(value, _CONTAINERS) and (id(value), may_be_lifted) not in seen:
                seen[id(value), may_be_lifted], members = value, members_of(value)
                if isinstance(value, Instance):
                    waiting.append((value.state, False)) if isinstance(value.state, PickledList) else None
                    may_be_lifted = may_be_lifted and is_generic(value)
                elif isinstance(value, PickledArray):
                    members = [] if isinstance(value.data, StoredBytes) else [value.data]
                elif isinstance(value, dict | set | frozenset):
                    members += value
                waiting += ((member, may_be_lifted) for member in members)


_CONTAINERS = (tuple, list, dict, deque, set, frozenset, Instance, PickledArray)


def _items_of(owner: Any) -> Any:
    """Those of a value that items can be added to, or None."""
    return (
        owner.items if isinstance(owner, Instance) else owner if isinstance(owner, list | deque | PickledList) else None
    )


def _irregular() -> None:
    raise IrregularError
