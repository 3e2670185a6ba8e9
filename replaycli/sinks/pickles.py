"""The pickles that homemade buffers load: rows in a list or a deque, alone or with their violations set apart.

They are written as opcodes. All rows pickle to the same bytes but for their values, so a block is one matrix of bytes.
This also names numpy's functions as numpy 1 does, which both versions load; a pickle from numpy 2 fails on most of
numpy 1. Ragged rows fit the matrix too, with `NO_BYTE` in place of their padding.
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
from replaycli.padding import is_real
from replaycli.parts import PARTS, TIMEOUT_PARTS
from replaycli.reporting import listed
from replaycli.schema import DEFAULT_PARTITION_RULE, Array, Block, Field, is_tuple, keys_of, telling_names
from replaycli.sinks.plan import ExportPlan, slot_fields
from replaycli.sinks.shapes import made_of_parts
from replaycli.sinks.text import checked_codes
from replaycli.store.buffer import Buffer, partition_of

LAYOUTS = ("list", "deque", "flags", "pair", "episodes")
PARTITIONED = ("flags", "pair")
PARTED = (*PARTS.values(), TIMEOUT_PARTS)
PROTOCOL = 3
PIECE_ROWS = 4096
MOST_BYTES = 2**32 - 1
NO_BYTE = 256
# The memo holds these first, then the dtypes in this order, and then the labels of each text field.
GLOBALS = (b"numpy.core.multiarray\n_reconstruct\n", b"numpy\nndarray\n", b"numpy.core.multiarray\nscalar\n")
DTYPES = [np.dtype(code) for code in ("?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "g")]
RECONSTRUCT, NDARRAY, SCALAR = (pickle.BINGET + bytes([index]) for index in range(len(GLOBALS)))
ARRAY_END = pickle.TUPLE + pickle.BUILD
NEW_DEQUE = pickle.GLOBAL + b"collections\ndeque\n" + pickle.EMPTY_TUPLE + pickle.REDUCE

Part: TypeAlias = bytes | Array
"""Bytes that all rows share, or a matrix with each row's own: uint8, or uint16 if it has `NO_BYTE`."""


def write_pickle(path: Path, plan: ExportPlan) -> None:
    """Streams, so the rows are never all in memory."""
    writers = {"flags": _with_flags, "pair": _pair, "episodes": _episodes}
    fields = slot_fields(plan.slots, plan.buffer.fields)
    keyed = _keyed_by_agent(plan)
    if named := [name for name, field in fields.items() if telling_names(field) and name not in keyed]:
        plan.reporter.note(f"a pickle of rows has no place for the names of the dimensions of {listed(named)}")
    with path.open("wb") as file:
        file.write(_preamble(fields))
        file.writelines(writers.get(plan.layout or "list", _sequence)(plan))
        file.write(pickle.STOP)


def default_map(buffer: Buffer, layout: str | None) -> str:
    """The usual five slots. Buffers of violations keep the constraint signal where the reward would be.

    Those of several agents or objectives keep the parts, from which the whole follows.
    """

    def word_for(name: str, whole: str) -> str:
        own = buffer.fields.get(PARTS[name])
        return PARTS[name] if own and (own.names or "agents" in buffer.card) and made_of_parts(buffer, name) else whole

    signal = ["reward+cost"]
    if layout not in PARTITIONED or buffer.partition_rule != DEFAULT_PARTITION_RULE:
        signal = [word_for("rewards", "reward")] * ("rewards" in buffer.fields)
    return ",".join(["obs", "action", *signal, "next_obs", word_for("terminals", "done")])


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
        yield from map(_written, _appends(plan, block))


def _with_flags(plan: ExportPlan) -> Iterator[bytes]:
    rule, flags = partition_of(plan.buffer), list[Array]()
    assert rule is not None
    yield pickle.EMPTY_LIST
    for block in plan.blocks():
        flags.append(rule.evaluate(block))
        yield from map(_written, _appends(plan, block))
    yield _array_start(np.dtype(np.float64), (sum(map(len, flags)),))
    yield from (piece.astype(np.float64).tobytes() for piece in flags)
    yield ARRAY_END + pickle.TUPLE2


def _pair(plan: ExportPlan) -> Iterator[bytes]:
    rule = partition_of(plan.buffer)
    assert rule is not None
    for wanted in (False, True):
        yield pickle.EMPTY_LIST
        for block in plan.blocks():
            chosen = rule.evaluate(block) == wanted
            yield from map(_written, _appends(plan, {name: block[name][chosen] for name in block}))
    yield pickle.TUPLE2


def _episodes(plan: ExportPlan) -> Iterator[bytes]:
    yield pickle.EMPTY_LIST
    between = True
    for block in plan.blocks():
        lines = (line for piece in _appends(plan, block) for line in piece)
        for line, is_last in zip(lines, ended(block).tolist(), strict=True):
            yield pickle.EMPTY_LIST * between + _written(line) + pickle.APPEND * is_last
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


def _keyed_by_agent(plan: ExportPlan) -> dict[str, tuple[str, ...]]:
    """The keys of each slot of parts that is written as a dict, since the observations are a dict by agent too."""
    fields = plan.buffer.fields
    keys = set() if is_tuple("observations", fields) else set(keys_of("observations", fields))
    names = {slot.key: fields[slot.role].names for slot in plan.slots if slot.role in PARTED and slot.role in fields}
    return {key: own for key, own in names.items() if own and keys & {*own} and key not in plan.ragged}


def _appends(plan: ExportPlan, block: Block) -> Iterator[Array]:
    """Matrices in which each line builds a row, and appends it to the list on top of the stack."""
    indexes, keyed = _label_indexes(slot_fields(plan.slots, plan.buffer.fields)), _keyed_by_agent(plan)

    def leaf(name: str, values: Array, piece: Block) -> list[Part]:
        lengths = piece[plan.ragged[name]] if name in plan.ragged else None
        if (own := indexes.get(name)) is not None:
            return [_remembered(own.start + checked_codes(name, values, len(own)).astype(np.int64), lengths)]
        if name in keyed:
            return _container(list(zip(keyed[name], map(_leaf, values.T), strict=True)), keyed=True)
        return _leaf(values) if lengths is None else [_ragged(values, lengths)]

    for start in range(0, len(block["terminals"]), PIECE_ROWS):
        piece = {name: values[start : start + PIECE_ROWS] for name, values in block.items()}
        values = [
            (slot.key, _value({end: leaf(slot.key + end, one, piece) for end, one in slot.values(piece).items()}))
            for slot in plan.slots
        ]
        yield _joined([*_container(values, keyed=plan.keyed), pickle.APPEND], len(piece["terminals"]))


def _joined(parts: list[Part], rows: int) -> Array:
    return np.hstack([_for_each_row(part, rows) if isinstance(part, bytes) else part for part in parts])


def _written(lines: Array) -> bytes:
    return (lines if lines.dtype == np.uint8 else lines[lines != NO_BYTE].astype(np.uint8)).tobytes()


def _cut(items: Array, lengths: Array) -> Array:
    """Each row's bytes, from (rows, items, bytes), with `NO_BYTE` for the items beyond its length."""
    return np.where(is_real(items, lengths), items.astype(np.uint16), NO_BYTE).reshape(len(items), -1)


def _lists(members: Array, rows: int) -> Array:
    """For each row, a list of its share of these lines."""
    return _joined([pickle.MARK, members.reshape(rows, -1), pickle.LIST], rows)


def _remembered(indexes: Array, lengths: Array | None = None) -> Array:
    """For each row, the memo's entry at an index, or nested lists of those."""
    if indexes.ndim == 1:
        return _joined([pickle.LONG_BINGET, _bytes_of(indexes.astype("<u4"))], len(indexes))
    if lengths is not None and lengths.ndim == 1:
        return _lists(_cut(_remembered(_unrolled(indexes)).reshape(*indexes.shape[:2], -1), lengths), len(indexes))
    return _lists(_remembered(_unrolled(indexes), None if lengths is None else _unrolled(lengths)), len(indexes))


def _ragged(values: Array, lengths: Array) -> Array:
    """For each row, an array of its own length, or a list with one for each agent."""
    if lengths.ndim > 1:
        return _lists(_ragged(_unrolled(values), _unrolled(lengths)), len(values))
    items = _bytes_of(values).reshape(*values.shape[:2], -1)
    _size(items[0].size)  # Refuses rows that are too wide.
    length = _bytes_of(lengths.astype("<i4"))
    size = _bytes_of((lengths.astype(np.int64) * items.shape[2]).astype("<u4"))
    shape: list[Part] = [pickle.MARK + pickle.BININT, length, *map(_constant, values.shape[2:]), pickle.TUPLE]
    before, after = _around_shape(values.dtype)
    return _joined([before, *shape, after, size, _cut(items, lengths), ARRAY_END], len(values))


def _unrolled(values: Array) -> Array:
    """With a row for each item of a row."""
    return values.reshape(-1, *values.shape[2:])


def _array_start(dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
    """What comes before an array's own bytes."""
    before, after = _around_shape(dtype)
    return before + _constant(shape) + after + _size(math.prod(shape) * dtype.itemsize)


def _around_shape(dtype: np.dtype[Any]) -> tuple[bytes, bytes]:
    """What comes before an array's shape, and between that and the size of its bytes."""
    empty = RECONSTRUCT + NDARRAY + _constant((0,)) + _constant(b"b") + pickle.TUPLE3 + pickle.REDUCE
    return empty + pickle.MARK + _constant(1), _dtype(dtype) + pickle.NEWFALSE + pickle.BINBYTES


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
        return [_array_start(values.dtype, values.shape[1:]), _bytes_of(values), ARRAY_END]
    if values.dtype == bool:
        return [np.where(values, pickle.NEWTRUE[0], pickle.NEWFALSE[0]).astype(np.uint8)[:, None]]
    if values.dtype == np.float64:
        return [pickle.BINFLOAT, _bytes_of(values.astype(">f8"))]
    if values.dtype == np.int64:
        return [pickle.LONG1 + b"\x08", _bytes_of(values.astype("<i8"))]
    header = SCALAR + _dtype(values.dtype) + pickle.BINBYTES + _size(values.dtype.itemsize)
    return [header, _bytes_of(values), pickle.TUPLE2 + pickle.REDUCE]


def _size(size: int) -> bytes:
    if size > MOST_BYTES:
        raise InputError(f"an array of {size:,} bytes is too large for this pickle; export to npz instead")
    return struct.pack("<I", size)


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
