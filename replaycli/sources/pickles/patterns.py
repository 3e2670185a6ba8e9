"""Regular expressions that pass over harmless opcodes, many times faster than a loop in Python can."""

from __future__ import annotations

import pickle
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial

from replaycli.sources.pickles.opcodes import JOBLIB_MODULE, walk

# The opcodes that hash values or ask for outside data: SETITEM, SETITEMS, DICT, ADDITEMS, FROZENSET and BINPERSID.
DIVERTED = b"sud\x90\x91Q"

_BARE = rb"[\x94(t)\x85-\x89Rb\]ael}N\x81\x8f\x92\x93o012]"
_FIXED = [rb"[Kq].", rb"G.{8}", rb"M..", rb"J...."]
# A run ends where joblib is named, since raw bytes may then follow any BUILD. scikit-learn had a copy of it.
_JOBLIB = rb"(?:sklearn\.externals\.)?" + re.escape(JOBLIB_MODULE.encode())
_LINES = [rb"[FILSV][^\n]*\n", rb"[ci](?!%s)[^\n]*\n[^\n]*\n" % _JOBLIB]


def counted_bytes(lengths: Iterable[int], width: int) -> bytes:
    """A length of `width` bytes and then that many bytes. An expression can't count, so each length is spelled out."""
    return b"(?:%s)" % b"|".join(re.escape(n.to_bytes(width, "little")) + b".{%d}" % n for n in lengths)


def long_put(ceiling: int) -> bytes:
    """LONG_BINPUT with an index below `ceiling`, which is a power of two."""
    tops = min(ceiling - 1, 0xFFFFFFFF).to_bytes(4, "little")
    return b"r" + b"".join(b"." if top == 0xFF else rb"[\x00-\x%02x]" % top for top in tops)


def _text_put(ceiling: int) -> bytes:
    digits = b"%d" % ceiling
    return rb"p(?:\d{1,%d}|[1-%c]\d{%d})\n" % (len(digits) - 1, digits[0], len(digits) - 1)


@lru_cache(maxsize=64)
def run_pattern(
    ceiling: int, fetches: bool, openings: tuple[bytes, ...] = (), phrases: tuple[bytes, ...] = (), builds: bool = True
) -> re.Pattern[bytes]:
    """Group 1 is a run of harmless opcodes. Then comes one of `phrases`, a diverted opcode, or all the rest.

    The last two are groups too. Memo indices stay near or below `ceiling`. The run ends before any of `openings`, with
    which the phrases start, before any fetch from the memo unless `fetches`, and before BUILD unless `builds`.
    """
    bare = _BARE if builds else _BARE.replace(pickle.BUILD, b"")
    opening = b"|".join(openings) or b"(?!)"
    fetching = [rb"h(?<=(?!%s)h)." % opening, rb"j(?<=(?!%s)j)...." % opening, rb"g\d+\n"]
    with_arguments = [
        *(fetching if fetches else []),
        *_FIXED,
        long_put(ceiling),
        rb"[CU\x8a\x8c](?!.%s)" % _JOBLIB + counted_bytes(range(256), 1),
        rb"[BTX]" + counted_bytes(range(256), 4),
        _text_put(ceiling),
        *_LINES,
    ]
    # What usually lies between two arrays is matched without the loop, which is slow to enter.
    usual = rb"%s*(?:G.{8}%s*|)" % (bare, bare)
    loop = b"(?:(?:%s)%s*)*" % (b"|".join(with_arguments), bare)
    endings = b"|".join([*phrases, b"([%s])" % DIVERTED, b"(.*)"])
    return re.compile(b"(%s(?:(?=%s)|%s))(?:%s)" % (usual, opening, loop, endings), re.DOTALL)


# JOINED: Finds the run of opcodes that a pickle repeats for each of its like arrays, so that they can be made directly.
# JOINED:
# JOINED: The unpickler keeps five throwaway objects for every array until it ends, which is most of the time and the me
# JOINED: a list of transitions takes to load.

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
_LENGTH_WIDTHS = {b"B": 4, b"C": 1, b"T": 4, b"U": 1, b"X": 4, b"\x96": 8}
_LONGEST_TEXT = 1024


@dataclass(frozen=True)
class Phrase:
    """The opcodes of one array, less what differs between arrays: its data, and the indices of its puts."""

    opcodes: tuple[bytes, ...]
    data_at: int
    own_at: int
    """Where the array itself is put in the memo, if it is, for rows that share it."""
    length: int

    @property
    def opening(self) -> bytes:
        return re.escape(b"".join(self.opcodes[:2]))

    @property
    def decode(self) -> Callable[[bytes], bytes | str] | None:
        """What turns the matched data into what the unpickler would have given, unless it is that already."""
        code = self.opcodes[self.data_at]
        if code == pickle.BINUNICODE:
            return partial(_from_text, self.length)
        return _from_python2 if code in (pickle.BINSTRING, pickle.SHORT_BINSTRING) else None

    def pattern(self, ceiling: int) -> bytes:
        """An expression with a group for the data, and one for the array's own put if `keeps_put`."""
        parts = [long_put(ceiling) if opcode == pickle.LONG_BINPUT else re.escape(opcode) for opcode in self.opcodes]
        code = self.opcodes[self.data_at]
        if code == pickle.BINUNICODE:  # protocol 2 has bytes as UTF-8, with one or two for each
            parts[self.data_at] += b"(%s)" % counted_bytes(range(self.length, 2 * self.length + 1), 4)
        else:
            parts[self.data_at] += re.escape(self.length.to_bytes(_LENGTH_WIDTHS[code], "little"))
            parts[self.data_at] += b"(.{%d})" % self.length
        if self.keeps_put:
            parts[self.own_at] = b"(%s)" % parts[self.own_at]
        return b"".join(parts)

    @property
    def keeps_put(self) -> bool:
        return self.opcodes[self.own_at : self.own_at + 1] == (pickle.LONG_BINPUT,)

    @cached_property
    def replacement(self) -> bytes:
        """Opcodes that take a filler, the array and a filler, and leave the array on the stack.

        MEMOIZE numbers values by counting them, so a filler has to be put wherever a throwaway object was.
        """
        own_end = self.own_at + (self.opcodes[self.own_at : self.own_at + 1] == (pickle.MEMOIZE,))
        before, own, after = (
            pickle.NEXT_BUFFER + pickle.MEMOIZE * part.count(pickle.MEMOIZE)
            for part in (self.opcodes[: self.own_at], self.opcodes[self.own_at : own_end], self.opcodes[own_end:])
        )
        return before + pickle.POP + own + after + pickle.POP


def repeated_phrases(window: bytes) -> dict[Phrase, list[bytes]]:
    """The phrases that come twice or more in `window`, which starts at an opcode, each with a sample without puts."""
    opcodes: list[bytes] = []
    with suppress(ValueError):  # damage is reported when the reading gets there
        opcodes.extend(opcode.code.encode("latin1") + argument for opcode, argument in walk(window))
    found = list(_phrases_in(opcodes))
    counts = Counter(phrase for phrase, _ in found)
    return {phrase: sample for phrase, sample in found if counts[phrase] > 1}


def _phrases_in(opcodes: list[bytes]) -> Iterator[tuple[Phrase, list[bytes]]]:
    codes = bytes(opcode[0] for opcode in opcodes)
    for match in (match for form in _FORMS for match in form.finditer(codes)):
        own = opcodes[match.start() : match.end()]
        data_at = match.start("raw" if match["raw"] else "text") - match.start()
        data = own[data_at][1 + _LENGTH_WIDTHS[own[data_at][:1]] :]
        length = len(data.decode(errors="replace") if match["text"] else data)
        # Python has one object for each single byte, so such data is fetched again by later arrays.
        if length < 2 or (match["text"] and length > _LONGEST_TEXT):
            continue
        fixed = [opcode[:1] if at == data_at or opcode[:1] in _PUTS else opcode for at, opcode in enumerate(own)]
        sample = [opcode for opcode in own if opcode[:1] not in _PUTS]
        yield Phrase(tuple(fixed), data_at, match.start("own") - match.start(), length), sample


def _from_python2(data: bytes) -> str:
    return data.decode("latin1")


def _from_text(length: int, counted: bytes) -> bytes:
    data = counted[4:].decode().encode("latin1")
    if len(data) != length:
        raise ValueError("the data of an array does not fit its shape")
    return data
