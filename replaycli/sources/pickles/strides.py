"""Rewrites a run of rows that all take the same number of bytes as one matrix, which is quicker than matching each."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from replaycli.sources.pickles.arrays import PickledArray, arrays_of
from replaycli.sources.pickles.dtypes import Layout
from replaycli.sources.pickles.opcodes import walk
from replaycli.sources.pickles.phrases import Phrase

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
