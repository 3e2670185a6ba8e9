"""The pickles that homemade buffers load: rows in a list or a deque, alone or with their violations set apart.

They are written as opcodes. All rows pickle to the same bytes but for their values, so a block is one matrix of bytes.
This also names numpy's functions as numpy 1 does, which both versions load; a pickle from numpy 2 fails on most of
numpy 1.
"""

import math
import pickle
import pickletools
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from replaycli.episodes.succession import ended
from replaycli.errors import InputError
from replaycli.reporting import listed
from replaycli.schema import DEFAULT_PARTITION_RULE, Array, Block, Field, is_tuple, telling_names
from replaycli.sinks.plan import ExportPlan, slot_fields
from replaycli.sinks.text import checked_codes
from replaycli.store.buffer import Buffer, partition_of

LAYOUTS = ("list", "deque", "flags", "pair", "episodes")
PARTITIONED = ("flags", "pair")
PROTOCOL = 3
PIECE_ROWS = 4096
MOST_BYTES = 2**32 - 1
# The memo holds these first, then the dtypes in this order, and then the labels of each text field.
GLOBALS = (b"numpy.core.multiarray\n_reconstruct\n", b"numpy\nndarray\n", b"numpy.core.multiarray\nscalar\n")
DTYPES = [np.dtype(code) for code in ("?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "g")]
RECONSTRUCT, NDARRAY, SCALAR = (pickle.BINGET + bytes([index]) for index in range(len(GLOBALS)))
NEW_DEQUE = pickle.GLOBAL + b"collections\ndeque\n" + pickle.EMPTY_TUPLE + pickle.REDUCE

Part: TypeAlias = bytes | Array
"""Bytes that all rows share, or a uint8 matrix with each row's own."""


def write_pickle(path: Path, plan: ExportPlan) -> None:
    """Streams, so the rows are never all in memory."""
    writers = {"flags": _with_flags, "pair": _pair, "episodes": _episodes}
    fields = slot_fields(plan.slots, plan.buffer.fields)
    if named := [name for name, field in fields.items() if telling_names(field)]:
        plan.reporter.note(f"a pickle of rows has no place for the names of the dimensions of {listed(named)}")
    with path.open("wb") as file:
        file.write(_preamble(fields))
        file.writelines(writers.get(plan.layout or "list", _sequence)(plan))
        file.write(pickle.STOP)


def default_map(buffer: Buffer, layout: str | None) -> str:
    """The usual five slots. Buffers of violations keep the constraint signal where the reward would be."""
    if layout in PARTITIONED and buffer.partition_rule == DEFAULT_PARTITION_RULE:
        return "obs,action,reward+cost,next_obs,done"
    return "obs,action,reward,next_obs,done" if "rewards" in buffer.fields else "obs,action,next_obs,done"


def check_layout(buffer: Buffer, layout: str | None) -> None:
    """Refuse a layout that needs a partition, where there is none."""
    if layout in PARTITIONED and buffer.partition_rule is None:
        raise InputError(
            f"--layout {layout} sets violations apart, but {buffer.path} has no costs and no partition; "
            "replaycli set FILE --partition EXPR gives it one"
        )


def _sequence(plan: ExportPlan) -> Iterator[bytes]:
    yield NEW_DEQUE if plan.layout == "deque" else pickle.EMPTY_LIST
    for block in plan.blocks():
        yield from (piece.tobytes() for piece in _appends(plan, block))


def _with_flags(plan: ExportPlan) -> Iterator[bytes]:
    rule, flags = partition_of(plan.buffer), list[Array]()
    assert rule is not None
    yield pickle.EMPTY_LIST
    for block in plan.blocks():
        flags.append(rule.evaluate(block))
        yield from (piece.tobytes() for piece in _appends(plan, block))
    before, after = _array_frame(np.dtype(np.float64), (sum(map(len, flags)),))
    yield before
    yield from (piece.astype(np.float64).tobytes() for piece in flags)
    yield after + pickle.TUPLE2


def _pair(plan: ExportPlan) -> Iterator[bytes]:
    rule = partition_of(plan.buffer)
    assert rule is not None
    for wanted in (False, True):
        yield pickle.EMPTY_LIST
        for block in plan.blocks():
            chosen = rule.evaluate(block) == wanted
            yield from (piece.tobytes() for piece in _appends(plan, {name: block[name][chosen] for name in block}))
    yield pickle.TUPLE2


def _episodes(plan: ExportPlan) -> Iterator[bytes]:
    yield pickle.EMPTY_LIST
    between = True
    for block in plan.blocks():
        lines = (line for piece in _appends(plan, block) for line in piece)
        for line, is_last in zip(lines, ended(block).tolist(), strict=True):
            yield pickle.EMPTY_LIST * between + line.tobytes() + pickle.APPEND * is_last
            between = is_last


def _preamble(fields: Mapping[str, Field]) -> bytes:
    """Starts the pickle, and puts what all rows share into its memo."""
    used = {np.dtype(np.float64), *(field.dtype for field in fields.values())}
    entries = {index: pickle.GLOBAL + name for index, name in enumerate(GLOBALS)}
    entries |= {_memo_index(dtype): _constant(dtype) for dtype in used}
    remembered = [entries[index] + pickle.BINPUT + bytes([index]) + pickle.POP for index in sorted(entries)]
    for name, indexes in _label_indexes(fields).items():
        for index, label in zip(indexes, fields[name].labels or (), strict=True):
            text = label.encode(errors="surrogatepass")
            head, tail = struct.pack("<cI", pickle.BINUNICODE, len(text)), struct.pack("<cI", pickle.LONG_BINPUT, index)
            remembered.append(head + text + tail + pickle.POP)
    return pickle.PROTO + bytes([PROTOCOL]) + b"".join(remembered)


def _label_indexes(fields: Mapping[str, Field]) -> dict[str, range]:
    """Where each text field's labels are in the memo. Rows refer to them there, and so all have one size."""
    found, start = {}, len(GLOBALS) + len(DTYPES)
    for name, field in fields.items():
        if field.labels is not None:
            found[name] = range(start, start := start + len(field.labels))
    return found


def _appends(plan: ExportPlan, block: Block) -> Iterator[Array]:
    """Matrices in which each line builds a row, and appends it to the list on top of the stack."""
    indexes = _label_indexes(slot_fields(plan.slots, plan.buffer.fields))

    def leaf(name: str, values: Array) -> list[Part]:
        if (own := indexes.get(name)) is None:
            return _leaf(values)
        return [_remembered(own.start + checked_codes(name, values, len(own)).astype(np.int64))]

    for start in range(0, len(block["terminals"]), PIECE_ROWS):
        piece = {name: values[start : start + PIECE_ROWS] for name, values in block.items()}
        values = [
            (slot.key, _value({suffix: leaf(slot.key + suffix, one) for suffix, one in slot.values(piece).items()}))
            for slot in plan.slots
        ]
        yield _joined([*_container(values, keyed=plan.keyed), pickle.APPEND], len(piece["terminals"]))


def _joined(parts: list[Part], rows: int) -> Array:
    return np.hstack([_for_each_row(part, rows) if isinstance(part, bytes) else part for part in parts])


def _remembered(indexes: Array) -> Array:
    """For each row, the memo's entry at an index, or nested lists of those."""
    if indexes.ndim == 1:
        return _joined([pickle.LONG_BINGET, _bytes_of(indexes.astype("<u4"))], len(indexes))
    members = _remembered(indexes.reshape(-1, *indexes.shape[2:])).reshape(len(indexes), -1)
    return _joined([pickle.MARK, members, pickle.LIST], len(indexes))


def _array_frame(dtype: np.dtype[Any], shape: tuple[int, ...]) -> tuple[bytes, bytes]:
    """What comes before and after an array's own bytes."""
    empty = RECONSTRUCT + NDARRAY + _constant((0,)) + _constant(b"b") + pickle.TUPLE3 + pickle.REDUCE
    state = pickle.MARK + _constant(1) + _constant(shape) + _dtype(dtype) + pickle.NEWFALSE
    return empty + state + _bytes_header(math.prod(shape) * dtype.itemsize), pickle.TUPLE + pickle.BUILD


def _value(members: Mapping[str, list[Part]]) -> list[Part]:
    """A single value; a group as a dict or a tuple; or None for an empty slot."""
    if not members:
        return [pickle.NONE]
    if "" in members:
        return members[""]
    groups: dict[str, dict[str, list[Part]]] = {}
    for suffix, values in members.items():
        key = suffix.split("/")[1]
        groups.setdefault(key, {})[suffix[len(key) + 1 :]] = values
    return _container([(key, _value(group)) for key, group in groups.items()], keyed=not is_tuple("", members))


def _container(values: list[tuple[str, list[Part]]], *, keyed: bool) -> list[Part]:
    if keyed:
        items = (part for key, parts in values for part in (_constant(key), *parts))
        return [pickle.EMPTY_DICT + pickle.MARK, *items, pickle.SETITEMS]
    return [pickle.MARK, *(part for _, parts in values for part in parts), pickle.TUPLE]


def _leaf(values: Array) -> list[Part]:
    """Python's own numbers where they have the same type, and otherwise numpy's."""
    if values.ndim > 1:
        before, after = _array_frame(values.dtype, values.shape[1:])
        return [before, _bytes_of(values), after]
    if values.dtype == bool:
        return [np.where(values, pickle.NEWTRUE[0], pickle.NEWFALSE[0]).astype(np.uint8)[:, None]]
    if values.dtype == np.float64:
        return [pickle.BINFLOAT, _bytes_of(values.astype(">f8"))]
    if values.dtype == np.int64:
        return [pickle.LONG1 + b"\x08", _bytes_of(values.astype("<i8"))]
    header = SCALAR + _dtype(values.dtype) + _bytes_header(values.dtype.itemsize)
    return [header, _bytes_of(values), pickle.TUPLE2 + pickle.REDUCE]


def _bytes_header(size: int) -> bytes:
    if size > MOST_BYTES:
        raise InputError(f"an array of {size:,} bytes is too large for this pickle; export to npz instead")
    return pickle.BINBYTES + struct.pack("<I", size)


def _bytes_of(values: Array) -> Array:
    return np.ascontiguousarray(values).reshape(len(values), -1).view(np.uint8)


def _for_each_row(shared: bytes, rows: int) -> Array:
    return np.broadcast_to(np.frombuffer(shared, np.uint8), (rows, len(shared)))


def _constant(value: object) -> bytes:
    """The opcodes that push a value, without touching the memo."""
    return pickletools.optimize(pickle.dumps(value, PROTOCOL))[2:-1]


def _memo_index(dtype: np.dtype[Any]) -> int:
    return len(GLOBALS) + DTYPES.index(dtype)


def _dtype(dtype: np.dtype[Any]) -> bytes:
    return pickle.BINGET + bytes([_memo_index(dtype)])
