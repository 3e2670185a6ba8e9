"""Regular expressions that pass over harmless opcodes, many times faster than a loop in Python can."""

from __future__ import annotations

import pickle
import re
from collections.abc import Iterable
from functools import lru_cache

from replaycli.sources.pickles.opcodes import JOBLIB_MODULE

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
