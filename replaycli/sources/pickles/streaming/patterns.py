"""The opcodes that the items of a list repeat, and the search of a window for all items that have them."""

import pickle
import pickletools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from replaycli.schema import Array
from replaycli.sources.pickles.opcodes import LENGTH_BYTES, OPCODES
from replaycli.sources.pickles.streaming import machine
from replaycli.sources.pickles.streaming.machine import (
    APPEND,
    APPENDS,
    GETS,
    LINES,
    MARK,
    NAMES,
    PUTS,
    TEXT_PUT,
    Opcode,
)
from replaycli.sources.pickles.streaming.window import Window

UNSURE_ITEMS = 8
"""So many of the last values on the stack may yet become parts of one item."""
FEWEST_ITEMS = 16
"""An item that holds a list of so many rows is an episode, whose rows are lifted in its place."""
MOST_ITEM_BYTES = 1 << 18
_MOST_OPCODES = 4096
_MOST_WIDENINGS = 8
_WORDS_AT_ONCE = 16
_SEARCHED_BYTES = 1 << 18

# Opcodes of one family differ only in how they write their value. It goes by the first of them.
_FAMILIES = machine.NUMBERS, machine.BYTES, machine.UTF8, machine.LATIN1, GETS
_FAMILY = bytes(next((family[0] for family in _FAMILIES if code in family), code) for code in range(256))
_FAMILY_TABLE = np.frombuffer(_FAMILY, np.uint8)
# Those that change the value below their operands, and those that no item has.
_CHANGES = PUTS + b"aebsu\x90"
_NOT_IN_ITEMS = pickle.STOP + pickle.PROTO + pickle.POP + pickle.POP_MARK + pickle.DUP + pickle.NEWOBJ_EX + pickle.LONG4
_IN_MATRICES = machine.NUMBERS + PUTS + b"]lae"
# How much an opcode has been seen to differ between items.
_SAME, _ARGUMENT_DIFFERS, _SIZE_DIFFERS = range(3)


@dataclass
class Span:
    """The opcodes that make a value, by the numbers of the first and the last."""

    first: int
    last: int
    members: int = 0


class _Stack:
    """Follows which opcodes each value on the stack comes from. Raises LookupError where they make no items."""

    def __init__(self) -> None:
        self.spans: list[Span] = []
        self._last_object = -1
        """The latest opcode that a matrix of numbers would not have."""
        self.marks: list[tuple[int, list[Span]]] = []

    def step(self, number: int, code: int) -> Span | None:
        """The value that an opcode makes or changes."""
        if code == MARK:
            self.marks.append((number, self.spans))
            self.spans = []
            return None
        if code in _NOT_IN_ITEMS:
            raise LookupError
        self._last_object = self._last_object if code in _IN_MATRICES else number
        before = OPCODES[code].stack_before
        if pickletools.markobject in before:
            operands, (first, self.spans) = self.spans, self.marks.pop()
        else:
            operands = [self.spans.pop() for _ in range(len(before) - (code in _CHANGES))]
            first = operands[-1].first if operands else number
        if code not in _CHANGES:
            self.spans.append(Span(first, number))
        span = self.spans[-1]
        span.last = number
        span.members += len(operands) if code in (APPEND, APPENDS) else 0
        if (
            span.members >= FEWEST_ITEMS
            and span.last - span.first > 4 * span.members
            and self._last_object > span.first
        ):
            raise LookupError
        return span


def items_ahead(opcodes: Iterator[Opcode], position: int, *, one_by_one: bool) -> tuple[list[list[Opcode]], int]:
    """The next few items of a list, or none if they are not to be lifted; and how many opcodes that took to find.

    In protocol 0 they are appended `one_by_one`, and an item ends with its APPEND.
    """
    stack, seen, ends = _Stack(), list[Opcode](), list[int]()
    try:
        for opcode in opcodes:
            code, number = opcode[0], len(seen)
            if not stack.marks and code == APPENDS and not one_by_one:
                ends = [span.last for span in stack.spans]
                break
            seen.append(opcode)
            if one_by_one and code == APPEND and not stack.marks and len(stack.spans) == 1:
                stack.spans.clear()
                ends.append(number)
            else:
                stack.step(number, code)
            done = stack.marks[0][1] if stack.marks else stack.spans
            if not one_by_one and len(done) == FEWEST_ITEMS + UNSURE_ITEMS:
                ends = [span.last for span in done[:FEWEST_ITEMS]]
            latest = (ends[-1] if ends else 0) if one_by_one else done[-1].first if done else 0
            if len(ends) == FEWEST_ITEMS or number - latest > 2 * _MOST_OPCODES:
                break
    except (LookupError, EOFError):
        pass
    items = [seen[first + 1 : last + 1] for first, last in zip([-1, *ends], ends, strict=False)]
    sizes = np.diff([position, *(item[-1][2] for item in items)])
    fit = all(len(item) <= _MOST_OPCODES for item in items) and (sizes <= MOST_ITEM_BYTES).all()
    return items if fit else [], len(seen)


def pattern_key(item: list[Opcode]) -> tuple[object, ...]:
    """Equal for the items that one pattern can match."""
    # Indexes grow for good, so a pattern for each of their sizes is quicker than one for all.
    details = (
        bytes(text) if code in NAMES else len(text) for code, text, _ in item if code in NAMES or code == TEXT_PUT
    )
    return bytes(_FAMILY[code] for code, _, _ in item), *details


@dataclass
class _Step:
    """Bytes at fixed offsets, and perhaps one opcode of any size after them."""

    offset: int = 0
    """Where it starts, after the latest opcode whose size differs."""
    size: int = 0
    words: list[list[int]] = field(default_factory=list)
    """The offset, the mask and the masked value of each eight bytes that are compared."""
    family: int | None = None

    @cached_property
    def _columns(self) -> tuple[Array, ...]:
        offsets, masks, models = np.array(self.words, np.uint64).reshape(-1, 3).T[:, :, None]
        return offsets.astype(np.int64), masks, models

    def add(self, known: bytes, size: int) -> None:
        for offset, byte in enumerate(known, self.size):
            if not self.words or offset >= self.words[-1][0] + 8:
                self.words.append([offset, 0, 0])
            word = self.words[-1]
            word[1] |= 0xFF << 8 * (offset - word[0])
            word[2] |= byte << 8 * (offset - word[0])
        self.size += size

    def fits(self, window: Window, places: Array) -> Array:
        offsets, masks, models = self._columns
        inside = places <= window.size - self.size
        places = places if inside.all() else np.where(inside, places, 0)
        fits: Array = inside & (window.words[places + offsets] & masks == models).all(axis=0)
        if self.family is not None:
            fits &= _FAMILY_TABLE[window.codes[places + self.size]] == self.family
        return fits

    def after(self, window: Window, places: Array) -> Array:
        return places + self.size if self.family is None else window.arguments(places + self.size)[2]


class Pattern:
    """Matches just its first item, until `widen` shows it how others differ. The less they do, the quicker it is."""

    def __init__(self, item: list[Opcode], *, one_by_one: bool) -> None:
        self.codes = [code for code, _, _ in item[: len(item) - one_by_one]]
        self.size = sum(len(argument) + 1 for _, argument, _ in item)
        """That of an item, roughly."""
        self.is_number = len(self.codes) == 1 and self.codes[0] in machine.NUMBERS + b"N"
        self.puts = [number for number, code in enumerate(self.codes) if code in PUTS]
        self._model, self._first_codes, self._widenings = item, {item[0][0]}, 0
        self._levels = [self._level(opcode, opcode) for opcode in item]
        stack, self.firsts, self.put_spans = _Stack(), list[int](), list[Span]()
        """For each opcode, the first of the value that it makes or changes."""
        for number, code in enumerate(self.codes):
            span = stack.step(number, code) or Span(number, number)
            self.firsts.append(span.first)
            self.put_spans += [span] * (code in PUTS)
        self._compile()

    def varies(self, number: int) -> bool:
        return self._levels[number] != _SAME

    def index_at(self, number: int) -> int:
        """That of a fetch that does not vary."""
        return machine.memo_index(*self._model[number][:2])

    def fits(self, items: list[list[Opcode]]) -> bool:
        return self._widened(items) == (self._levels, self._first_codes)

    def widen(self, items: list[list[Opcode]]) -> None:
        """Match these items too."""
        self._levels, self._first_codes = self._widened(items)
        self._widenings += 1
        if self._widenings > _MOST_WIDENINGS:  # as with one-hot vectors, whose numbers each show it in turn
            for number, code in enumerate(self.codes):
                self._levels[number] = _SIZE_DIFFERS if code in machine.NUMBERS else self._levels[number]
        self._compile()

    def _widened(self, items: list[list[Opcode]]) -> tuple[list[int], set[int]]:
        levels = self._levels
        for item in items:
            levels = list(map(max, levels, map(self._level, self._model, item)))
        return levels, self._first_codes | {item[0][0] for item in items}

    def matches(self, window: Window, spend: Callable[[int], None]) -> tuple[Array, Array]:
        """Where bytes with this pattern start and end. Some may be no items, but lie within a value."""
        starts = np.concatenate([self._candidates(window, at) for at in range(0, window.size + 1, _SEARCHED_BYTES)])
        places = starts
        for step in self._steps:
            if not len(places) or step.size > window.size:
                return starts[:0], starts[:0]
            spend(10 + len(places) * (1 + len(step.words)) // 200)
            if not (fits := step.fits(window, places)).all():
                starts, places = starts[fits], places[fits]
            places = step.after(window, places)
        inside = places <= window.size
        return starts[inside], places[inside]

    def locate(self, window: Window, starts: Array) -> "Items":
        """The items that `matches` has found at `starts`."""
        places = [starts]
        for step in self._steps:
            places += [] if step.family is None else [step.after(window, places[-1] + step.offset)]
        return Items(self, window, np.array(places))

    def _candidates(self, window: Window, at: int) -> Array:
        codes = window.codes[at : min(at + _SEARCHED_BYTES, window.size)]
        first, *others = self._first_codes
        found = codes == first
        for code in others:
            found |= codes == code
        places: Array = np.flatnonzero(found) + at
        if not self._steps[0].words:
            return places
        _, mask, model = self._steps[0].words[0]
        return places.compress(window.words[places] & np.uint64(mask) == np.uint64(model))

    @staticmethod
    def _level(model: Opcode, other: Opcode) -> int:
        (code, argument, _), (other_code, other_argument, _) = model, other
        if code == other_code and type(argument) is bytes and argument == other_argument:
            return _SAME
        is_alike = code == other_code and len(argument) == len(other_argument)
        # Any other line could end early. An index is checked to be all digits.
        is_alike &= code not in LINES or code == TEXT_PUT
        return _ARGUMENT_DIFFERS if is_alike else _SIZE_DIFFERS

    def _compile(self) -> None:
        steps, anchors, offsets = [_Step()], [], []
        anchor = offset = 0  # an opcode lies at a fixed offset from the end of the latest one whose size differs
        for (code, argument, _), level in zip(self._model, self._levels, strict=True):
            anchors.append(anchor)
            offsets.append(offset)
            if level == _SIZE_DIFFERS:
                steps[-1].family, anchor, offset = _FAMILY[code], anchor + 1, 0
            else:
                width = LENGTH_BYTES.get(code, 0)
                head = bytes([code]) + (len(argument).to_bytes(width, "little") if width else b"")
                end = b"\n" * (code in LINES)
                steps[-1].add(head + argument if level == _SAME else head, len(head) + len(argument))
                steps[-1].add(end, len(end))
                offset += len(head) + len(argument) + len(end)
            if level == _SIZE_DIFFERS or len(steps[-1].words) >= _WORDS_AT_ONCE:
                steps.append(_Step(offset))
        self._steps = [step for step in steps if step.size or step.family is not None]
        self._anchors, self._offsets = np.array(anchors), np.array(offsets)


@dataclass(frozen=True)
class Items:
    """Some items of one pattern, with the places of their opcodes in a window."""

    pattern: Pattern
    window: Window
    _places: Array

    def __len__(self) -> int:
        return int(self._places.shape[1])

    def __getitem__(self, chosen: Array | slice) -> "Items":
        return Items(self.pattern, self.window, self._places[:, chosen])

    def places(self, numbers: int | list[int] | slice) -> Array:
        """Those of one opcode, or as (opcodes, items), of several."""
        places: Array = self._places[self.pattern._anchors[numbers]] + self.pattern._offsets[numbers, None]
        return places

    def bounds(self, number: int) -> tuple[Array, Array]:
        """Where an opcode's argument starts and stops in each."""
        if self.pattern._levels[number] == _SIZE_DIFFERS:
            return self.window.arguments(self.places(number))[:2]
        code, argument, _ = self.pattern._model[number]
        starts = self.places(number) + (1 + LENGTH_BYTES.get(code, 0))
        return starts, starts + len(argument)

    def arguments(self, number: int) -> list[bytes]:
        if not self.pattern.varies(number):
            return [self.pattern._model[number][1]] * len(self)
        return self.window.pieces(*self.bounds(number))

    def codes(self, number: int) -> Array:
        codes: Array = self.window.codes[self.places(number)]
        return codes
