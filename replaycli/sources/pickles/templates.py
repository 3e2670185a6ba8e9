"""Templates of the opcodes that a pickle repeats for each like array or row, so that arrays can be made directly.

The unpickler keeps five throwaway objects for every array until it ends, which is most of the time and the memory that
a list of transitions takes to load.
"""

import pickle
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from replaycli.sources.pickles.arrays import PickledArray, make_arrays
from replaycli.sources.pickles.dtypes import ArrayLayout
from replaycli.sources.pickles.opcodes import CALLS, LENGTH_BYTES, counted_bytes, long_put, walk

# The three ways that numpy writes an array or scalar, and the way of dill and JAX, over opcodes without their
# arguments. Python 2 leaves out puts.
_PARTS = {
    b"GET": rb"[hj]",
    b"OWN": rb"(?P<own>[\x94r]?)",
    b"PUT": rb"[\x94r]?",
    b"SHAPE": rb"(?:\)|[KM]{1,3}[\x85-\x87][\x94r]?|\([KM]+t[\x94r]?)",
    b"EXTRAS": rb"(?:N|\}[\x94r]?[hj][\x88\x89]s)",
    b"DATA": rb"(?:(?P<raw>[BCTU\x96])[\x94r]?|[hj](?P<text>X)r[hj]\x86rRr)",
}
_FORMS = [
    re.compile(b"".join(_PARTS.get(word, word) for word in form.split()))
    for form in (
        rb"GET GET K \x85 PUT [hjU] \x87 PUT R OWN \( K SHAPE GET \x89 DATA t PUT b",
        rb"GET \( DATA GET SHAPE GET t PUT R OWN",
        rb"GET GET DATA \x86 PUT R OWN",
        rb"GET \( GET GET K \x85 PUT GET \x87 PUT \( K SHAPE GET \x89 DATA t PUT EXTRAS t PUT R OWN",
    )
]
_PUTS = (pickle.MEMOIZE, pickle.LONG_BINPUT)
_LONGEST_TEXT = 1024
# The opcodes whose argument may differ from row to row.
_ANY_ARGUMENT = {"BINFLOAT", "BININT", "BININT1", "BININT2", "BINGET", "LONG_BINGET", "BINPUT"}


@dataclass(frozen=True)
class ArrayTemplate:
    """The opcodes of one array, less what differs between arrays: its data, and the indices of its puts."""

    opcodes: tuple[bytes, ...]
    data_at: int
    put_at: int
    """Where the array itself is put in the memo, if it is, for rows that share it."""
    length: int

    @property
    def opening(self) -> bytes:
        """An expression for its first two opcodes."""
        return re.escape(b"".join(self.opcodes[:2]))

    @property
    def data_code(self) -> bytes:
        return self.opcodes[self.data_at]

    def arrays(self, layout: ArrayLayout, data: list[Any]) -> list[PickledArray]:
        """An array for each match of the data, which is first made what the unpickler would have given."""
        if self.data_code == pickle.BINUNICODE:
            data = [counted[4:].decode().encode("latin1") for counted in data]
            if set(map(len, data)) - {self.length}:
                raise ValueError("the data of an array does not fit its shape")
        elif self.data_code in (pickle.BINSTRING, pickle.SHORT_BINSTRING):  # Python 2's strings
            data = [one.decode("latin1") for one in data]
        return make_arrays(layout, data)

    def pattern(self, memo_limit: int) -> bytes:
        """An expression with a group for the data, and one for the array's own put if `keeps_put`."""
        parts = [long_put(memo_limit) if opcode == pickle.LONG_BINPUT else re.escape(opcode) for opcode in self.opcodes]
        if self.data_code == pickle.BINUNICODE:  # protocol 2 has bytes as UTF-8, with one or two for each
            parts[self.data_at] += b"(%s)" % counted_bytes(range(self.length, 2 * self.length + 1), 4)
        else:
            parts[self.data_at] += re.escape(self.length.to_bytes(LENGTH_BYTES[self.data_code[0]], "little"))
            parts[self.data_at] += b"(.{%d})" % self.length
        if self.keeps_put:
            parts[self.put_at] = b"(%s)" % parts[self.put_at]
        return b"".join(parts)

    @property
    def keeps_put(self) -> bool:
        """Whether the array's own put has an index, which must be copied to the output."""
        return self.opcodes[self.put_at : self.put_at + 1] == (pickle.LONG_BINPUT,)

    @cached_property
    def replacement(self) -> bytes:
        """Opcodes that take a placeholder, the array and a placeholder, and leave the array on the stack.

        MEMOIZE numbers values by counting them, so a placeholder has to be put wherever a throwaway object was.
        """
        put_end = self.put_at + (self.opcodes[self.put_at : self.put_at + 1] == (pickle.MEMOIZE,))
        before, own, after = (
            pickle.NEXT_BUFFER + pickle.MEMOIZE * part.count(pickle.MEMOIZE)
            for part in (self.opcodes[: self.put_at], self.opcodes[self.put_at : put_end], self.opcodes[put_end:])
        )
        return before + pickle.POP + own + after + pickle.POP


def find_templates(window: bytes) -> dict[ArrayTemplate, list[bytes]]:
    """The templates that repeat in `window`, which starts at an opcode, each with one array's opcodes, less puts."""
    opcodes: list[bytes] = []
    with suppress(ValueError):  # damage is reported when the reading gets there
        opcodes.extend(opcode.code.encode("latin1") + argument for opcode, argument in walk(window))
    codes, found = bytes(opcode[0] for opcode in opcodes), []
    for match in (match for form in _FORMS for match in form.finditer(codes)):
        own = opcodes[match.start() : match.end()]
        data_at = match.start("raw" if match["raw"] else "text") - match.start()
        data = own[data_at][1 + LENGTH_BYTES[own[data_at][0]] :]
        length = len(data.decode(errors="replace") if match["text"] else data)
        # Python has one object for each single byte, so such data is fetched again by later arrays.
        if length < 2 or (match["text"] and length > _LONGEST_TEXT):
            continue
        fixed = [opcode[:1] if at == data_at or opcode[:1] in _PUTS else opcode for at, opcode in enumerate(own)]
        sample = [opcode for opcode in own if opcode[:1] not in _PUTS]
        found.append((ArrayTemplate(tuple(fixed), data_at, match.start("own") - match.start(), length), sample))
    counts = Counter(template for template, _ in found)
    return {template: sample for template, sample in found if counts[template] > 1}


class RowPart(NamedTuple):
    """The `opcodes` of one array in a screened row, or else one intercepted opcode; and the harmless ones after it."""

    opcodes: bytes
    array: tuple[ArrayTemplate, ArrayLayout] | None
    harmless: bytes


class RowTemplate:
    """One screened row, by which a run of rows of its length is rewritten as one matrix: quicker than matching each.

    Another row fits if it differs only in bits that can't change its opcodes.
    """

    def __init__(self, parts: Sequence[RowPart], memo_limit: int) -> None:
        self._put_mask = b"\xff" + (-memo_limit % 2**32).to_bytes(4, "little")
        self._mask, self._output = bytearray(), bytearray()
        self._sources: list[int] = []
        self._targets: list[int] = []
        self._arrays: list[tuple[int, ArrayTemplate, ArrayLayout]] = []
        for part in parts:
            if part.array:
                self._add_array(part.opcodes, *part.array)
            else:
                self._mask += b"\xff"
                self._output += CALLS[part.opcodes]
            self._add_harmless(part.harmless)
        row = b"".join(part.opcodes + part.harmless for part in parts)
        self.width = len(row)
        self._mask_bits = int.from_bytes(self._mask, "little")
        self._model_bits = int.from_bytes(row, "little") & self._mask_bits
        self._model = np.frombuffer(row, np.uint8) & np.frombuffer(self._mask, np.uint8)

    def rows_at(self, data: bytes, start: int) -> int:
        """How many whole rows from `start` on fit the template."""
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
        for place, (offset, template, layout) in enumerate(self._arrays):
            column = np.ndarray(count, f"V{template.length}", data, start + offset, (self.width,)).tolist()
            arrays[place :: len(self._arrays)] = template.arrays(layout, column)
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

    def _add_array(self, opcodes: bytes, template: ArrayTemplate, layout: ArrayLayout) -> None:
        self._output += template.replacement
        for at, (opcode, argument) in enumerate(walk(opcodes)):
            if at == template.data_at:
                self._mask += b"\xff" * (1 + len(argument) - template.length)
                self._arrays.append((len(self._mask), template, layout))
                self._mask += bytes(template.length)
            elif at == template.put_at and template.keeps_put:
                self._add_copied(self._put_mask)
            else:
                self._mask += self._put_mask if opcode.name == "LONG_BINPUT" else b"\xff" * (1 + len(argument))

    def _add_copied(self, mask: bytes) -> None:
        self._sources += range(len(self._mask), len(self._mask) + len(mask))
        self._targets += range(len(self._output), len(self._output) + len(mask))
        self._mask += mask
        self._output += bytes(len(mask))
