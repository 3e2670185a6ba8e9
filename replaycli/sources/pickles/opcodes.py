"""Walks a pickle's opcodes without running them, and tells a pickle from other files by its first few."""

from __future__ import annotations

import pickletools
import re
from collections.abc import Iterator

JOBLIB_MODULE = "joblib.numpy_pickle"
OPCODES = {ord(opcode.code): opcode for opcode in pickletools.opcodes}
LENGTH_BYTES = {
    pickletools.TAKEN_FROM_ARGUMENT1: 1,
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}
_LINE_FORMS = {
    "decimalnl_short": re.compile(rb"-?\d+\r?\n"),
    "decimalnl_long": re.compile(rb"-?\d+L?\r?\n"),
    "floatnl": re.compile(rb"[-+.\deinfa]+\r?\n"),
    "stringnl": re.compile(rb"(['\"]).*\1\r?\n"),
    "stringnl_noescape_pair": re.compile(rb"[^\s,;]+\n[\w.<>\x80-\xff]+\n"),
}
_OPENERS = {"MARK", "GLOBAL", "EMPTY_LIST", "EMPTY_DICT"}


def looks_like_pickle(head: bytes) -> bool:
    """Whether a file that starts with `head`, a few hundred bytes, is likely to be a pickle."""
    # Protocols 2 and later start with their number. The older ones have to show a run of opcodes that make sense.
    if head[:1] == b"\x80":
        return head[1:2] in (b"\x02", b"\x03", b"\x04", b"\x05") and (len(head) == 2 or head[2] in OPCODES)
    names: list[str] = []
    depths = [0]  # the number of values above each mark
    try:
        for opcode, argument in walk(head):
            form = _LINE_FORMS.get(opcode.arg.name) if opcode.arg else None
            if opcode.proto > 1 or (form and not form.fullmatch(argument)) or not _apply(opcode, depths):
                return False
            if opcode.name == "GLOBAL" and JOBLIB_MODULE.encode() in argument:
                return True  # raw bytes follow
            names.append(opcode.name)
    except ValueError:
        return False
    if names[-1:] == ["STOP"]:
        return depths == [0]
    return len(names) >= 2 and names[0] in _OPENERS and set(names) != {"MARK"}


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
    if width := LENGTH_BYTES.get(argument.n):
        return start + width + int.from_bytes(head[start : start + width], "little")
    end = start
    for _line in range(2 if argument.name == "stringnl_noescape_pair" else 1):
        end = head.find(b"\n", end) + 1
        if end == 0:
            return len(head) + 1
    return end


def _apply(opcode: pickletools.OpcodeInfo, depths: list[int]) -> bool:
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
