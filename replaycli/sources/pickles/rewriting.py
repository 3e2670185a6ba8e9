"""Rewrites runs of opcodes: those that hash become calls of checked code, and repeated arrays are made directly."""

from __future__ import annotations

import pickle
import re
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain, compress, islice, repeat
from typing import Any, NamedTuple

import numpy as np

from replaycli.sources.pickles.arrays import PickledArray, arrays_of
from replaycli.sources.pickles.dtypes import Layout
from replaycli.sources.pickles.opcodes import walk
from replaycli.sources.pickles.patterns import DIVERTED, Phrase, repeated_phrases, run_pattern

# JOINED: Rewrites a run of rows that all take the same number of bytes as one matrix, which is quicker than matching ea

_ANY_ARGUMENT = {"BINFLOAT", "BININT", "BININT1", "BININT2", "BINGET", "LONG_BINGET", "BINPUT"}


class ArrayPart(NamedTuple):
    opcodes: bytes
    phrase: Phrase
    layout: Layout


class CallPart(NamedTuple):
    opcodes: bytes
    call: bytes


Part = bytes | ArrayPart | CallPart
"""A piece of a screened row: harmless opcodes, an array, or an opcode that is diverted."""


class Stride:
    """One screened row as a model. Others pass if they differ from it only in bits that can't change their opcodes."""

    def __init__(self, parts: Sequence[Part], ceiling: int) -> None:
        self._put_mask = b"\xff" + (-ceiling % 2**32).to_bytes(4, "little")
        self._mask, self._output = bytearray(), bytearray()
        self._sources: list[int] = []
        self._targets: list[int] = []
        self._arrays: list[tuple[int, ArrayPart]] = []
        for part in parts:
            if isinstance(part, ArrayPart):
                self._add_array(part)
            elif isinstance(part, CallPart):
                self._mask += b"\xff"
                self._output += part.call
            else:
                self._add_harmless(part)
        row = b"".join(part if isinstance(part, bytes) else part.opcodes for part in parts)
        self.width = len(row)
        self._mask_bits = int.from_bytes(self._mask, "little")
        self._model_bits = int.from_bytes(row, "little") & self._mask_bits
        self._model = np.frombuffer(row, np.uint8) & np.frombuffer(self._mask, np.uint8)

    def rows_at(self, data: bytes, start: int) -> int:
        """How many whole rows from `start` on are like the model."""
        first = data[start : start + self.width]
        if len(first) < self.width or int.from_bytes(first, "little") & self._mask_bits != self._model_bits:
            return 0
        count = (len(data) - start) // self.width
        rows = np.ndarray((count, self.width), np.uint8, data, start)
        unlike = (rows & np.frombuffer(self._mask, np.uint8) != self._model).ravel()
        at = int(unlike.argmax())
        return at // self.width if unlike[at] else count

    def rewrite(self, data: bytes, start: int, count: int) -> tuple[bytes, list[PickledArray]]:
        """The opcodes for `count` rows, and their arrays in order."""
        output = np.frombuffer(self._output * count, np.uint8).reshape(count, -1)
        output[:, self._targets] = np.ndarray((count, self.width), np.uint8, data, start)[:, self._sources]
        arrays: list[Any] = [None] * (count * len(self._arrays))
        for place, (offset, (_, phrase, layout)) in enumerate(self._arrays):
            column = np.ndarray(count, f"V{phrase.length}", data, start + offset, (self.width,)).tolist()
            decoded = list(map(phrase.decode, column)) if phrase.decode else column
            arrays[place :: len(self._arrays)] = arrays_of(layout, decoded)
        return output.tobytes(), arrays

    def _add_harmless(self, opcodes: bytes) -> None:
        for opcode, argument in walk(opcodes):
            if opcode.name in _ANY_ARGUMENT:
                self._add_copied(b"\xff" + bytes(len(argument)))
            elif opcode.name == "LONG_BINPUT":
                self._add_copied(self._put_mask)
            elif opcode.name in ("NEWTRUE", "NEWFALSE"):
                self._add_copied(b"\xfe")  # they differ in their last bit
            else:
                self._add_copied(b"\xff" * (1 + len(argument)))

    def _add_array(self, part: ArrayPart) -> None:
        phrase = part.phrase
        self._output += phrase.replacement
        for at, (opcode, argument) in enumerate(walk(part.opcodes)):
            if at == phrase.data_at:
                self._mask += b"\xff" * (1 + len(argument) - phrase.length)
                self._arrays.append((len(self._mask), part))
                self._mask += bytes(phrase.length)
            elif at == phrase.own_at and phrase.keeps_put:
                self._add_copied(self._put_mask)
            else:
                self._mask += self._put_mask if opcode.name == "LONG_BINPUT" else b"\xff" * (1 + len(argument))

    def _add_copied(self, mask: bytes) -> None:
        self._sources += range(len(self._mask), len(self._mask) + len(mask))
        self._targets += range(len(self._output), len(self._output) + len(mask))
        self._mask += mask
        self._output += bytes(len(mask))


SAMPLE = b"?"
"""Stands for an opcode in the call that shows what a phrase's sample became."""

_MOST_PHRASES = 16
_MOST_PARTS = 12
_FEWEST_ROWS = 4
_WORTH_A_STRIDE_BYTES = 1 << 15
_LOWEST_CEILING = 1 << 20


def _call(code: bytes) -> bytes:
    """Opcodes that replace the value on top of the stack by `persistent_load((value, code))`."""
    return pickle.SHORT_BINBYTES + b"\x01" + code + pickle.TUPLE2 + pickle.BINPERSID


_OPERANDS = {
    pickle.SETITEM: pickle.TUPLE2 + pickle.TUPLE2,
    pickle.SETITEMS: pickle.TUPLE + pickle.TUPLE2,
    pickle.ADDITEMS: pickle.TUPLE + pickle.TUPLE2,
    pickle.DICT: pickle.TUPLE,
    pickle.FROZENSET: pickle.TUPLE,
    pickle.BINPERSID: b"",
}
_CALLS = {bytes([code]): _OPERANDS[bytes([code])] + _call(bytes([code])) for code in DIVERTED}
BUILD_AND_SHOW = pickle.BUILD + _call(pickle.BUILD)
"""BUILD, and then a call that may replace what was built."""


class Rewriter:
    """Rewrites the pickles of one stream, learning the phrases of each as it goes."""

    def __init__(self) -> None:
        self._ready: deque[PickledArray] = deque()
        self.ceiling = _LOWEST_CEILING
        self._sampled: list[Phrase] = []
        self._layouts: dict[Phrase, Layout] = {}
        self._stride: Stride | None = None
        self._compile()

    def start_pickle(self) -> None:
        """Forget the phrases: the memo indices in them may mean other things from here on."""
        if self._sampled:
            self._sampled, self._layouts = [], {}
            self._compile()

    def prepare(self, position: int) -> None:
        """Get ready for opcodes up to `position`. A put takes five bytes, which bounds the indices of an honest one."""
        while self.ceiling < position // 4:
            self.ceiling *= 4
        if (self._compiled_ceiling, len(self._in_use)) != (self.ceiling, len(self._layouts)):
            self._compile()

    def rewrite(self, data: bytes, start: int, output: list[bytes], *, fetches: bool) -> int:
        """Add the opcodes from `start` to `output`, and return where one is cut short or needs a closer look."""
        pattern, misses = self._pattern(fetches), 0
        while (match := pattern.match(data, start)) and match.lastindex != pattern.groups:
            output.append(match[1])
            start = match.end(1)
            count = self._stride.rows_at(data, start) if self._stride and fetches else 0
            if self._stride and count >= _FEWEST_ROWS:
                opcodes, arrays = self._stride.rewrite(data, start, count)
                output.append(opcodes)
                self._ready.extend(arrays)
                start, misses = start + count * self._stride.width, 0
            elif self._stride and not count and misses < 2 * _MOST_PARTS:  # a step towards the next regular row
                self._rewrite_matches(data[start : match.end()], output, fetches)
                start, misses = match.end(), misses + 1
            else:
                end = len(data) - self._rewrite_matches(memoryview(data)[start:], output, fetches)
                if fetches and self._in_use and not count and end - start > _WORTH_A_STRIDE_BYTES:
                    self._stride = self._find_stride(pattern, data, start)
                return end
        assert match is not None
        output.append(match[1])
        return match.end(1)

    def rewrite_to_build(self, data: bytes, start: int, output: list[bytes], *, fetches: bool) -> int:
        """As `rewrite`, but it also stops before BUILD, and looks at no byte beyond that."""
        pattern = run_pattern(self.ceiling, fetches, builds=False)
        while (match := pattern.match(data, start)) and match[2]:
            output += match[1], _CALLS[match[2]]
            start = match.end()
        assert match is not None
        output.append(match[1])
        return match.end(1)

    def _find_stride(self, pattern: re.Pattern[bytes], data: bytes, start: int) -> Stride | None:
        """The shortest row that the opcodes from `start` repeat, if they do."""
        lasts = accumulate((1 + phrase.keeps_put for phrase, _ in self._in_use), initial=1)
        by_group = dict(zip(islice(lasts, 1, None), self._in_use, strict=True))
        matches = list(islice(pattern.finditer(data, start), 3 * _MOST_PARTS))[1:]
        forms = [(match.lastindex, len(match[0])) for match in matches]
        period = next((n for n in range(1, _MOST_PARTS + 1) if len(forms) > 2 * n and forms[n:] == forms[:-n]), None)
        if period is None:
            return None
        parts: list[Part] = []
        for match in matches[:period]:
            opcodes, array = data[match.end(1) : match.end()], by_group.get(match.lastindex or 0)
            if array and array[0].opcodes[array[0].data_at] == pickle.BINUNICODE:
                return None  # text takes a varying number of bytes
            parts += match[1], ArrayPart(opcodes, *array) if array else CallPart(opcodes, _CALLS[opcodes])
        return Stride([*parts[1:], parts[0]], self.ceiling)

    def _rewrite_matches(self, data: bytes | memoryview, output: list[bytes], fetches: bool) -> int:
        """Add as much of `data` to `output` as the pattern matches, and return the number of bytes left."""
        pattern = self._pattern(fetches)
        # One flat list, with a column for each group, is far quicker to make and to change than a match for each array.
        parts: list[Any] = pattern.split(data)
        width = pattern.groups + 1
        rest = b"".join(filter(None, parts[width - 1 :: width][-2:]))
        parts[width - 1 :: width] = [None] * (len(parts) // width)
        parts[width - 2 :: width] = map(_CALLS.get, parts[width - 2 :: width])
        if fetches:
            self._make_arrays(parts, width)
        output.append(b"".join(filter(None, parts)))
        return len(rest)

    def _make_arrays(self, parts: list[Any], width: int) -> None:
        """Turn the data in the phrases' columns into arrays, and put the phrases' replacements there."""
        rows = list(range(len(parts) // width))
        arrays: list[PickledArray | None] = [None] * len(rows)
        first = 2
        for phrase, layout in self._in_use:
            column = parts[first::width]
            if phrase.keeps_put and phrase.own_at < phrase.data_at:
                column, parts[first + 1 :: width] = parts[first + 1 :: width], column
            data, replacement = list(filter(None, column)), phrase.replacement
            made = arrays_of(layout, list(map(phrase.decode, data)) if phrase.decode else data)
            for row, array in zip(compress(rows, column), made, strict=True):
                arrays[row] = array
                column[row] = replacement
            parts[first::width] = column
            first += 1 + phrase.keeps_put
        self._ready.extend(filter(None, arrays))

    def supply(self, filler: object) -> Iterator[object]:
        """What the NEXT_BUFFER opcodes in the output take in turn: each array between two fillers."""
        return chain.from_iterable(zip(repeat(filler), iter(self._ready.popleft, None), repeat(filler)))

    def survey(self, window: bytes) -> bytes:
        """Opcodes that try out the new phrases in `window`. They may run once the window itself has."""
        trials = []
        for phrase, sample in repeated_phrases(window).items():
            if phrase not in self._sampled and len(self._sampled) < _MOST_PHRASES:
                number = pickle.BININT1 + bytes([len(self._sampled)])
                trials.append(
                    b"".join(_CALLS.get(opcode, opcode) for opcode in sample)
                    + number
                    + pickle.TUPLE2
                    + _call(SAMPLE)
                    + pickle.POP
                )
                self._sampled.append(phrase)
        return b"".join(trials)

    def learn(self, value: object, number: int) -> None:
        """Only the unpickler knows what a phrase's fetches refer to, so it is used once its sample gave an array."""
        phrase = self._sampled[number]
        if type(value) is PickledArray and not value.dtype.hasobject and value.layout.length == phrase.length:
            self._layouts[phrase] = value.layout

    def _pattern(self, fetches: bool) -> re.Pattern[bytes]:
        if not fetches:
            return run_pattern(self.ceiling, False)
        return run_pattern(self.ceiling, True, self._openings, self._phrases)

    def _compile(self) -> None:
        # The unpickler may add to `_layouts` between two runs, and the columns must stay those of the pattern.
        self._compiled_ceiling, self._in_use = self.ceiling, list(self._layouts.items())
        self._stride = None
        self._openings = tuple(dict.fromkeys(phrase.opening for phrase in self._layouts))
        self._phrases = tuple(phrase.pattern(self.ceiling) for phrase in self._layouts)
