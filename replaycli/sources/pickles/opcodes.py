"""Parses a pickle's opcodes without running them: one at a time, or in harmless runs by a regular expression.

A put stores a value in the unpickler's memo under an index, and a fetch (GET) refers to it again.
"""

import pickle
import pickletools
import re
from collections.abc import Iterator
from functools import lru_cache

HEAD_BYTES = 512
FIRST_COUNTING_PROTOCOL = 4
JOBLIB_MODULE = "joblib.numpy_pickle"
RESAVE = "load it with the program that wrote it, and save it with a plain pickle.dump"
PERSISTENT_IDS = f"the pickle has persistent ids, which refer to data that is stored outside it; {RESAVE}"
OPCODES = {ord(opcode.code): opcode for opcode in pickletools.opcodes}
_WIDTHS = {
    pickletools.TAKEN_FROM_ARGUMENT1: 1,
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}
# For each opcode whose argument starts with its own length, the bytes that the length takes.
LENGTH_BYTES = {code: _WIDTHS[info.arg.n] for code, info in OPCODES.items() if info.arg and info.arg.n in _WIDTHS}

_LINE_FORMS = {
    "decimalnl_short": re.compile(rb"-?\d+\r?\n"),
    "decimalnl_long": re.compile(rb"-?\d+L?\r?\n"),
    "floatnl": re.compile(rb"[-+.\deinfa]+\r?\n"),
    "stringnl": re.compile(rb"(['\"]).*\1\r?\n"),
    "stringnl_noescape_pair": re.compile(rb"[^\s,;]+\n[\w.<>\x80-\xff]+\n"),
}
_OPENERS = {"MARK", "GLOBAL", "EMPTY_LIST", "EMPTY_DICT"}

# Expressions for harmless opcodes, by the form of their argument.
_NO_ARGUMENT = rb"[\x94(t)\x85-\x89Rb\]ael}N\x81\x8f\x92\x93o012]"
_FIXED_ARGUMENT = [rb"[Kq].", rb"G.{8}", rb"M..", rb"J...."]
# A run ends where joblib is named, since raw bytes may then follow any BUILD. scikit-learn had a copy of it.
_JOBLIB = rb"(?:sklearn\.externals\.)?" + re.escape(JOBLIB_MODULE.encode())
_LINE_ARGUMENT = [rb"[FILSV][^\n]*\n", rb"[ci](?!%s)[^\n]*\n[^\n]*\n" % _JOBLIB]


def call(code: bytes) -> bytes:
    """Opcodes that replace the value on top of the stack by `persistent_load((value, code))`."""
    return pickle.SHORT_BINBYTES + b"\x01" + code + pickle.TUPLE2 + pickle.BINPERSID


# The opcodes that hash values or ask for outside data are intercepted: checked code does their work, in the
# unpickler's place. Each is replaced by opcodes that gather its operands in one value, and call that code.
CALLS = {
    pickle.SETITEM: pickle.TUPLE2 + pickle.TUPLE2 + call(pickle.SETITEM),
    pickle.SETITEMS: pickle.TUPLE + pickle.TUPLE2 + call(pickle.SETITEMS),
    pickle.ADDITEMS: pickle.TUPLE + pickle.TUPLE2 + call(pickle.ADDITEMS),
    pickle.DICT: pickle.TUPLE + call(pickle.DICT),
    pickle.FROZENSET: pickle.TUPLE + call(pickle.FROZENSET),
    pickle.BINPERSID: call(pickle.BINPERSID),
}


def looks_like_pickle(head: bytes) -> bool:
    """Whether a file whose first `HEAD_BYTES` are `head` is likely to be a pickle."""
    # Protocols 2 and later start with their number. The older ones have to show a run of opcodes that make sense.
    if head[:1] == b"\x80":
        return head[1:2] in (b"\x02", b"\x03", b"\x04", b"\x05") and (len(head) == 2 or head[2] in OPCODES)
    names: list[str] = []
    depths = [0]  # the number of values above each mark
    try:
        for opcode, argument in walk(head):
            form = _LINE_FORMS.get(opcode.arg.name) if opcode.arg else None
            if opcode.proto > 1 or (form and not form.fullmatch(argument)) or not _track_stack(opcode, depths):
                return False
            if opcode.name == "GLOBAL" and JOBLIB_MODULE.encode() in argument:
                return True  # raw bytes follow
            names.append(opcode.name)
    except ValueError:
        return False
    if names[-1:] == ["STOP"]:
        return depths == [0]
    return len(names) >= 2 and names[0] in _OPENERS and set(names) != {"MARK"}


def _track_stack(opcode: pickletools.OpcodeInfo, depths: list[int]) -> bool:
    """Count what `opcode` takes from the stack and leaves on it. False if the values are not there."""
    if opcode.name == "MARK":
        depths.append(0)
        return True
    taken = len(opcode.stack_before)
    if pickletools.markobject in opcode.stack_before:
        taken = opcode.stack_before.index(pickletools.markobject)
        depths.pop()
    if not depths or depths[-1] < taken:
        return False
    depths[-1] += len(opcode.stack_after) - taken
    return True


def walk(head: bytes) -> Iterator[tuple[pickletools.OpcodeInfo, bytes]]:
    """Each whole opcode with its raw argument, up to STOP. (`pickletools.genops` rejects Python 2's binary strings.)"""
    position = 0
    while position < len(head):
        opcode = OPCODES.get(head[position])
        if opcode is None:
            raise ValueError(f"{head[position]:#04x} is not an opcode")
        start = position + 1
        position = start if opcode.arg is None else _argument_end(opcode.arg, head, start)
        if position > len(head):
            return
        yield opcode, head[start:position]
        if opcode.name == "STOP":
            return


def _argument_end(argument: pickletools.ArgumentDescriptor, head: bytes, start: int) -> int:
    if argument.n >= 0:
        return start + argument.n
    if width := _WIDTHS.get(argument.n):
        return start + width + int.from_bytes(head[start : start + width], "little")
    end = start
    for _line in range(2 if argument.name == "stringnl_noescape_pair" else 1):
        end = head.find(b"\n", end) + 1
        if end == 0:
            return len(head) + 1
    return end


@lru_cache(maxsize=64)
def run_pattern(memo_limit: int, fetches: bool, builds: bool) -> re.Pattern[bytes]:
    """An expression that passes over harmless opcodes, many times faster than a loop in Python can.

    Its groups are the run, and then an intercepted opcode or else all the rest. Memo indices stay near or below
    `memo_limit`. The run ends before any fetch from the memo unless `fetches`, and before BUILD unless `builds`.
    """
    bare = _NO_ARGUMENT if builds else _NO_ARGUMENT.replace(pickle.BUILD, b"")
    with_arguments = [
        *([rb"h.", rb"j....", rb"g\d+\n"] if fetches else []),
        *_FIXED_ARGUMENT,
        _long_put(memo_limit),
        rb"[CU\x8a\x8c](?!.%s)" % _JOBLIB + _counted_bytes(1),
        rb"[BTX]" + _counted_bytes(4),
        _text_put(memo_limit),
        *_LINE_ARGUMENT,
    ]
    run = b"%s*(?:(?:%s)%s*)*" % (bare, b"|".join(with_arguments), bare)
    return re.compile(b"(%s)(?:([%s])|(.*))" % (run, b"".join(CALLS)), re.DOTALL)


def _counted_bytes(width: int) -> bytes:
    """An expression for a length of `width` bytes, then that many bytes. It can't count, so it lists each short one."""
    return b"(?:%s)" % b"|".join(re.escape(n.to_bytes(width, "little")) + b".{%d}" % n for n in range(256))


def _long_put(memo_limit: int) -> bytes:
    """An expression for LONG_BINPUT with an index below `memo_limit`, which is a power of two."""
    tops = min(memo_limit - 1, 0xFFFFFFFF).to_bytes(4, "little")
    return b"r" + b"".join(b"." if top == 0xFF else rb"[\x00-\x%02x]" % top for top in tops)


def _text_put(memo_limit: int) -> bytes:
    digits = b"%d" % memo_limit
    return rb"p(?:\d{1,%d}|[1-%c]\d{%d})\n" % (len(digits) - 1, digits[0], len(digits) - 1)
