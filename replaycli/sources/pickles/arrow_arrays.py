"""Pickled Arrow arrays and tables, which pandas keeps text in too, decoded from their buffers without pyarrow."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaycli.sources.pickles.arrays import decoded, objects, with_missing
from replaycli.sources.pickles.instances import Instance
from replaycli.sources.pickles.unsupported import Opaque, opaque

_NUMBERS = {f"{sign}int{bits}": f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}
_NUMBERS |= {"halffloat": "f2", "float": "f4", "double": "f8", "date32[day]": "i4"}
_NUMBERS |= {f"duration[{unit}]": f"m8[{unit}]" for unit in ("s", "ms", "us", "ns")}


class _UnknownTypeError(Exception):
    pass


def arrow_contents(instance: Instance) -> NDArray[Any] | dict[str, Any] | Opaque:
    """An array, of objects where its rows are not alike numbers, or a table as a dict of those."""
    if instance.name in ("_reconstruct_table", "_reconstruct_record_batch"):
        columns, schema = instance.args
        return dict(zip(_names(schema), map(arrow_contents, columns), strict=True))
    if instance.name not in ("chunked_array", "_restore_array"):
        return opaque(instance.kind)
    try:
        chunks = instance.args[0] if instance.name == "chunked_array" else [instance]
        parts = [_array(*chunk.args[0]) for chunk in chunks]
    except _UnknownTypeError as error:
        return opaque(f"pyarrow array of {error}")
    if len({(part.dtype, part.shape[1:]) for part in parts}) == 1:
        return np.concatenate(parts)
    return objects([row for part in parts for row in part])


def _array(
    kind: Instance, count: int, _nulls: int, first: int, buffers: list[Any], children: list[Any], labels: Any = None
) -> NDArray[Any]:
    if min(first, count) < 0:
        raise ValueError("an Arrow array has a negative length")
    validity, *data = [buffer and buffer.args[0] for buffer in buffers]
    end = first + count
    missing = ~_bits(validity, end)[first:] if validity else None
    if kind.name == "dictionary":
        codes = _values(kind.args[0], first, end, data, children)
        return decoded(codes if missing is None else np.where(missing, -1, codes.astype(np.int64)), _array(*labels))
    values: NDArray[Any] = _values(kind, first, end, data, children)
    if len(values) != count:
        raise ValueError("an Arrow array is shorter than it declares")
    return values if missing is None else with_missing(values, missing)


def _values(kind: Instance, first: int, end: int, data: list[Any], children: list[Any]) -> Any:
    name = kind.args[0] if kind.name == "type_for_alias" else kind.name
    if not isinstance(name, str):
        raise ValueError("an Arrow type has no name")
    if name in _NUMBERS or name == "timestamp":
        values = np.frombuffer(data[0] or b"", _NUMBERS.get(name) or "M8[" + kind.args[0] + "]", end)[first:]
        return values.astype("M8[D]") if name.startswith("date") else values
    items: Any
    if name == "bool":
        return _bits(data[0] or b"", end)[first:]
    if name == "struct":
        keys = _names(kind)
        columns = [_array(*child)[first:end] for child in children]
        return objects([dict(zip(keys, row, strict=True)) for row in zip(*columns, strict=True)])
    if name == "list_" and not data:  # of a fixed size
        items, size = _array(*children[0]), int(kind.args[1])
        return items[first * size : end * size].reshape(end - first, size, *items.shape[1:])
    if name.removeprefix("large_") not in ("list", "list_", "string", "binary"):
        raise _UnknownTypeError(name)
    bounds = np.frombuffer(data[0], "i8" if name.startswith("large_") else "i4", end + 1)[first:]
    items = _array(*children[0]) if "list" in name else data[1] or b""
    lengths = np.unique(np.diff(bounds))
    if bounds[0] < 0 or bounds[-1] > len(items) or (lengths < 0).any():
        raise ValueError("an Arrow array has impossible offsets")
    if "list" in name and len(lengths) == 1:
        return items[bounds[0] : bounds[-1]].reshape(end - first, lengths[0], *items.shape[1:])
    rows: list[Any] = [items[start:stop] for start, stop in pairwise(bounds.tolist())]
    return objects([row.decode() for row in rows] if "string" in name else rows)


def _names(group: Instance) -> list[str]:
    names = [field.args[0] for field in group.args[0]]
    if not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
        raise ValueError("its fields do not each have a name of their own")
    return names


def _bits(data: bytes, count: int) -> NDArray[np.bool_]:
    return np.unpackbits(np.frombuffer(data, np.uint8, (count + 7) // 8), bitorder="little")[:count].view(bool)
