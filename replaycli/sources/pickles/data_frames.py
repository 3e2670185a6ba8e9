"""Decodes pickled pandas objects, and the Arrow arrays and tables that pandas keeps text in, without either library."""

from collections.abc import Iterable
from contextlib import suppress
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaycli.labels import CODE, TooManyLabelsError, Vocabulary
from replaycli.sources.columns import described
from replaycli.sources.names import role_of
from replaycli.sources.pickles.arrays import PickledArray, check_array_size, object_array, range_array, with_missing
from replaycli.sources.pickles.stand_ins import Instance, Opaque, UnsupportedError, opaque, stand_in_name

_ARROW_NUMBERS = {f"{sign}int{bits}": f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}
_ARROW_NUMBERS |= {"halffloat": "f2", "float": "f4", "double": "f8", "date32[day]": "i4"}
_ARROW_NUMBERS |= {f"duration[{unit}]": f"m8[{unit}]" for unit in ("s", "ms", "us", "ns")}


class FrameColumns(dict[str, Any]):
    """A DataFrame's columns by name."""


def named_columns(columns: Iterable[tuple[Any, Any]], index: Iterable[tuple[Any, Any]]) -> FrameColumns:
    """A frame's (label, values) by name, nested where labels are tuples, and then the named levels of its index."""
    found = FrameColumns()
    for label, column in columns:
        texts = [str(_scalar(part)) for part in (label if isinstance(label, tuple) else [label])]
        *groups, name = [text for text in texts if text] or [""]
        node: Any = found
        for group in groups:
            node = node.setdefault(group, {}) if isinstance(node, dict) else node
        if not isinstance(node, dict) or name in node:
            raise UnsupportedError(f"a pandas DataFrame has two columns called {name}; rename one")
        node[name] = column
    found.update({name: labels for name, labels in index if isinstance(name, str) and name not in found})
    return found


def categorical_column(codes: NDArray[Any], categories: NDArray[Any]) -> Any:
    """Categories of text as a column that keeps their codes, and any others as their values. Code -1 is absent."""
    texts, absent, vocabulary = categories.tolist(), codes < 0, Vocabulary()
    if texts and all(isinstance(text, str) for text in texts):
        with suppress(TooManyLabelsError):
            # The last entry is the one that -1 picks.
            known = vocabulary.codes([*texts, ""]).astype(CODE)
            labels = vocabulary.labels
            return described(
                known[codes], labels=labels, categories=labels[: len(texts)], absent=absent if absent.any() else None
            )
    return _decode_categories(codes, categories)


def pandas_contents(value: Any, *, is_column: bool = False) -> Any:
    """A frame as a dict of its columns, and a series, an index or an extension array as one array.

    A Categorical that `is_column` keeps its codes.
    """
    if isinstance(value, PickledArray):
        return value.to_array()
    members = value.attributes
    if members.get("_typ") == "series":
        return value.unpacked_once(lambda: _series(members))
    if members.get("_typ") == "dataframe":
        return value.unpacked_once(lambda: _frame(members))
    if value.name in ("_new_Index", "_new_DatetimeIndex"):
        return _index(value.args[1])
    if "_mask" in members:
        return with_missing(members["_data"].to_array(), members["_mask"].to_array())
    if "_sparse_index" in members:
        return _sparse(members)
    if value.name.startswith("Arrow") and value.name.endswith("Array"):
        return arrow_contents(members.get("_pa_array") or members["_data"])
    return _extension_array(value, is_column)


def _frame(members: dict[str, Any]) -> dict[str, Any] | tuple[Any, ...]:
    """A frame's columns by name, with the named levels of its index, or in order where they are only numbered."""
    blocks, (column_axis, row_axis) = _blocks(members)
    by_place: dict[int, Any] = {}
    for block, places in blocks:
        values = pandas_contents(block, is_column=True)
        # Only numpy's own blocks, and those of times, have a line for each column.
        is_lines = isinstance(block, PickledArray) or (getattr(values, "ndim", 1) == 2 and block.args)
        lines = values if is_lines else [values]
        by_place.update(zip(_places(places, len(lines)), lines, strict=True))
    ordered = tuple(by_place[place] for place in range(len(by_place)))
    if "stop" in column_axis:
        return ordered
    names = row_axis.get("names") or [row_axis.get("name")]
    levels = zip(names, _levels(row_axis), strict=True) if any(isinstance(name, str) for name in names) else ()
    return named_columns(zip(_index(column_axis), ordered, strict=True), levels)


def _series(members: dict[str, Any]) -> Any:
    """A series' values as an array, or as a dict by label where it is one step, as `iterrows` gives."""
    [(block, _)], [axis] = _blocks(members)
    values, labels = pandas_contents(block, is_column=True), _index(axis) if "data" in axis else None
    if isinstance(labels, np.ndarray) and labels.dtype.hasobject and isinstance(values, np.ndarray):
        return dict(zip(labels, values, strict=True)) if names_a_step(labels.tolist()) else values
    return values


def names_a_step(labels: list[Any]) -> bool:
    """Whether a series with these labels is a row, rather than a column."""
    names = [label for label in labels if isinstance(label, str)]
    return len(set(names)) == len(labels) and any(map(role_of, names))


def _blocks(members: dict[str, Any]) -> tuple[list[Any], list[Any]]:
    """The (values, places) of each block, and the parts of each axis."""
    manager = members.get("_mgr") or members["_data"]
    if manager.args:
        blocks, axes = [block.args[:2] for block in manager.args[0]], manager.args[1]
    else:  # a series, or a frame from before pandas 1.3
        state = manager.state[3]["0.14.1"]
        blocks, axes = [(block["values"], block["mgr_locs"]) for block in state["blocks"]], state["axes"]
    return blocks, [axis.args[1] for axis in axes]


def _places(places: Any, count: int) -> list[int]:
    if isinstance(places, PickledArray):
        return [int(place) for place in places.to_array()]
    start, _, step = places.args
    return [int(start) + number * int(step or 1) for number in range(count)]


def _scalar(value: Any) -> Any:
    return value.to_array()[()] if isinstance(value, PickledArray) else value


def _index(parts: dict[str, Any]) -> Any:
    """An index's labels, which are tuples where it has levels."""
    if "levels" in parts:
        return object_array(list(zip(*_levels(parts), strict=True)))
    if "data" in parts:
        return pandas_contents(parts["data"])
    if "stop" not in parts:
        return opaque("pandas.IntervalIndex")
    return range_array(range(parts["start"], parts["stop"], parts["step"]))


def _levels(parts: dict[str, Any]) -> list[Any]:
    if "levels" not in parts:
        return [_index(parts)]
    levels = zip(map(pandas_contents, parts["levels"]), parts.get("codes") or parts["labels"], strict=True)
    return [
        labels if isinstance(labels, Opaque) else _decode_categories(codes.to_array(), labels)
        for labels, codes in levels
    ]


def _extension_array(array: Instance, is_column: bool) -> Any:
    kind = stand_in_name(array.args[0]) if array.name == "__pyx_unpickle_NDArrayBacked" else array.kind
    name = str(kind).rpartition(".")[2].removesuffix("Array")
    if name not in ("Categorical", "Datetime", "Timedelta", "String", "NumpyExtension", "Pandas"):
        return opaque(str(kind))
    # Before pandas 1.3 the parts are attributes, under names that changed.
    parts: list[Any] = [array.attributes.get(key) for key in ("_dtype", "_ndarray", "_codes", "_data")]
    dtype, *rest = parts if array.attributes else array.state
    values = next(filter(lambda part: isinstance(part, PickledArray), rest), rest[0]).to_array()
    if name != "Categorical":
        return values
    labels = pandas_contents(dtype.attributes["categories"])
    if isinstance(labels, Opaque):
        return labels
    return categorical_column(values, labels) if is_column else _decode_categories(values, labels)


def _decode_categories(codes: NDArray[Any], labels: NDArray[Any]) -> NDArray[Any]:
    """The label of each code. A negative code is a missing value."""
    labels = labels if len(labels) else object_array([None])
    check_array_size((len(codes), *labels.shape[1:]), labels.dtype, labels.nbytes + codes.nbytes)
    return with_missing(labels[np.maximum(codes, 0)], codes < 0)


def _sparse(members: dict[str, Any]) -> NDArray[Any]:
    values, fill = members["_sparse_values"].to_array(), members["_dtype"].attributes["_fill_value"]
    count, *where = members["_sparse_index"].args
    check_array_size((count,), values.dtype, values.nbytes)
    places, *sizes = (part.to_array() for part in where)
    if sizes:  # runs, each by its first place
        if sizes[0].sum() != len(values):
            raise ValueError("its runs do not fit its values")
        places = np.repeat(places - np.cumsum(sizes[0]) + sizes[0], sizes[0]) + np.arange(len(values))
    dense, gaps = np.zeros(count, values.dtype), np.ones(count, bool)
    dense[places], gaps[places] = values, False
    fill = _scalar(fill)
    if fill is None or fill != fill:
        return with_missing(dense, gaps)
    dense[gaps] = fill if np.isscalar(fill) else float(fill)
    return dense


def arrow_contents(instance: Instance) -> NDArray[Any] | dict[str, Any] | Opaque:
    """An Arrow array as numpy's, of objects unless its rows are numbers of one shape; or a table as a dict of those."""
    if instance.name in ("_reconstruct_table", "_reconstruct_record_batch"):
        columns, schema = instance.args
        return dict(zip(_arrow_names(schema), map(arrow_contents, columns), strict=True))
    if instance.name not in ("chunked_array", "_restore_array"):
        return opaque(instance.kind)
    try:
        chunks = instance.args[0] if instance.name == "chunked_array" else [instance]
        parts = [_arrow_array(*chunk.args[0]) for chunk in chunks]
    except _UnknownTypeError as error:
        return opaque(f"pyarrow array of {error}")
    if len({(part.dtype, part.shape[1:]) for part in parts}) == 1:
        return np.concatenate(parts)
    return object_array([row for part in parts for row in part])


class _UnknownTypeError(Exception):
    """An Arrow type that is not read. The argument is its name."""


def _arrow_array(
    kind: Instance, count: int, _nulls: int, first: int, buffers: list[Any], children: list[Any], labels: Any = None
) -> NDArray[Any]:
    if min(first, count) < 0:
        raise ValueError("an Arrow array has a negative length")
    validity, *data = [buffer and buffer.args[0] for buffer in buffers]
    end = first + count
    missing = ~_bits(validity, end)[first:] if validity else None
    if kind.name == "dictionary":
        codes = _arrow_values(kind.args[0], first, end, data, children)
        codes = codes if missing is None else np.where(missing, -1, codes.astype(np.int64))
        return _decode_categories(codes, _arrow_array(*labels))
    values: NDArray[Any] = _arrow_values(kind, first, end, data, children)
    if len(values) != count:
        raise ValueError("an Arrow array is shorter than it declares")
    return values if missing is None else with_missing(values, missing)


def _arrow_values(kind: Instance, first: int, end: int, data: list[Any], children: list[Any]) -> Any:
    name = kind.args[0] if kind.name == "type_for_alias" else kind.name
    if not isinstance(name, str):
        raise ValueError("an Arrow type has no name")
    if name in _ARROW_NUMBERS or name == "timestamp":
        values = np.frombuffer(data[0] or b"", _ARROW_NUMBERS.get(name) or "M8[" + kind.args[0] + "]", end)[first:]
        return values.astype("M8[D]") if name.startswith("date") else values
    if name == "bool":
        return _bits(data[0] or b"", end)[first:]
    if name == "struct":
        keys = _arrow_names(kind)
        columns = [_arrow_array(*child)[first:end] for child in children]
        return object_array([dict(zip(keys, row, strict=True)) for row in zip(*columns, strict=True)])
    if name == "list_" and not data:  # of a fixed size
        values, size = _arrow_array(*children[0]), int(kind.args[1])
        return values[first * size : end * size].reshape(end - first, size, *values.shape[1:])
    if name.removeprefix("large_") not in ("list", "list_", "string", "binary"):
        raise _UnknownTypeError(name)
    bounds = np.frombuffer(data[0], "i8" if name.startswith("large_") else "i4", end + 1)[first:]
    items: Any = _arrow_array(*children[0]) if "list" in name else data[1] or b""
    lengths = np.unique(np.diff(bounds))
    if bounds[0] < 0 or bounds[-1] > len(items) or (lengths < 0).any():
        raise ValueError("an Arrow array has impossible offsets")
    if "list" in name and len(lengths) == 1:
        return items[bounds[0] : bounds[-1]].reshape(end - first, lengths[0], *items.shape[1:])
    rows: list[Any] = [items[start:stop] for start, stop in pairwise(bounds.tolist())]
    return object_array([row.decode() for row in rows] if "string" in name else rows)


def _arrow_names(group: Instance) -> list[str]:
    names = [field.args[0] for field in group.args[0]]
    if not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
        raise ValueError("its fields do not each have a name of their own")
    return names


def _bits(data: bytes, count: int) -> NDArray[np.bool_]:
    return np.unpackbits(np.frombuffer(data, np.uint8, (count + 7) // 8), bitorder="little")[:count].view(bool)
