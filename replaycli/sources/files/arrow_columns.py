"""Turns Arrow arrays of any type into columns.

Values are taken from the arrays' buffers, since `to_numpy` and `pyarrow.array` would import pandas.
"""

import io
import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from replaycli.dtypes import is_large
from replaycli.errors import InputError
from replaycli.labels import CODE, Labels
from replaycli.schema import Array, absent_value
from replaycli.sources.columns import Column, annotations_of, described
from replaycli.sources.files.records import Leaves, Records
from replaycli.sources.pickles.loader import load_pickle
from replaycli.sources.ragged import padded
from replaycli.sources.texts import as_text
from replaycli.sources.values import KeyPath, UnusableColumn, is_integer, plain

TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
SECONDS_PER_DAY = 86_400
LONGEST_ID_BYTES = 32


def leaves_of(path: KeyPath, field: Any, values: Any, records: Records) -> Leaves:
    """The columns within one field of a batch. `records` knows what its strings have spelled so far."""
    from pyarrow import compute, types

    (extension, note), values = extension_of(field), getattr(values, "storage", values)
    kind = values.type
    if records.is_unusable(path) or (values.null_count == len(values) and not types.is_floating(kind)):
        yield path, None
    elif extension == "ray.data.arrow_pickled_object":
        pickles = values.to_pylist()
        yield from records.leaves(path, [data and plain(load_pickle(io.BytesIO(data))) for data in pickles])
    elif extension in ("ray.data.arrow_variable_shaped_tensor", "arrow.variable_shape_tensor"):
        yield from _tensors(path, values, records)
    elif (files := _files_in(values)) is not None and (pictures := records.pictures(path, _first_of(files))):
        yield path, pictures.add(files.to_pylist())
        if files is not values and (names := values.field("path")).null_count < len(names):
            yield from leaves_of((*path[:-1], f"{path[-1]}.path"), kind.field("path"), names, records)
    elif types.is_struct(kind):
        for child, members in zip(kind, values.flatten(), strict=True):
            yield from leaves_of((*path, child.name), child, members, records)
    elif types.is_map(kind):
        yield from records.leaves(path, [None if pairs is None else dict(pairs) for pairs in values.to_pylist()])
    elif is_list(kind):
        for inner, column in _lists(path, values, records):
            yield inner, _in_stated_shape(column, field, note)
    elif types.is_run_end_encoded(kind):
        yield from leaves_of(path, field, compute.run_end_decode(values), records)
    elif types.is_dictionary(kind) and not _is_string(kind.value_type):
        yield from leaves_of(path, field, values.dictionary_decode(), records)
    elif types.is_dictionary(kind) or _is_string(kind):
        yield from records.strings(path, *_texts_and_codes(values))
    elif "binary" in str(kind) and (found := _texts_in_bytes(values)):
        yield from records.strings(path, *found)
    else:
        yield path, _numbers(values)


def categorical(values: Any, categories: Labels) -> Column:
    """A dictionary array, or integers that count from 0 and are negative for none, as text with the stated codes."""
    if hasattr(values, "dictionary"):
        texts, codes = _texts_and_codes(values)
    else:
        texts, codes = [*categories, None], numbers_in(values).astype(CODE)
        if codes.max(initial=0) >= len(categories):
            raise InputError(f"a class label is {codes.max()}, but only {len(categories)} have names")
        codes[(codes < 0) | _nulls(values)] = len(categories)
    absent = np.array([text is None for text in texts])[codes]
    labels = tuple(text or "" for text in texts)
    return described(codes, labels=labels, categories=categories, absent=absent if absent.any() else None)


def is_list(kind: Any) -> bool:
    return re.match(r"(large_|fixed_size_)?list(_view)?<", str(kind)) is not None


def lengths_of(lists: Any) -> Array:
    """The length of each list, with 0 for a null."""
    from pyarrow import compute

    lengths = numbers_in(compute.list_value_length(lists))
    return np.where(_nulls(lists), 0, lengths) if lists.null_count else lengths


def numbers_in(values: Any, dtype: Any = None) -> Array:
    """The numbers or flags of a flat array, read-only. What nulls hold is undefined."""
    data, start, stop = values.buffers()[1] or b"", values.offset, values.offset + len(values)
    if values.type.bit_width == 1:
        bits = np.unpackbits(np.frombuffer(data, np.uint8)[start // 8 : -(-stop // 8)], bitorder="little")
        return bits[start % 8 :][: len(values)].view(bool)
    letter = {"u": "u", "i": "i"}.get(str(values.type)[0], "f")
    return np.frombuffer(data, dtype or f"{letter}{values.type.bit_width // 8}", stop)[start:]


def _nulls(values: Any) -> Array:
    return numbers_in(values.is_null())


def is_file(kind: Any) -> bool:
    """Whether it is the struct in which HuggingFace's `datasets` keeps a picture."""
    return str(kind).startswith("struct") and sorted(child.name for child in kind) == ["bytes", "path"]


def _files_in(values: Any) -> Any:
    """The bytes that may each be a file, or None if it has none."""
    files = values.flatten()[values.type.get_field_index("bytes")] if is_file(values.type) else values
    return files if str(files.type) in ("binary", "large_binary", "binary_view") else None


def _first_of(values: Any) -> Any:
    return values[int(_nulls(values).argmin())].as_py()


def _is_string(kind: Any) -> bool:
    return str(kind) in ("string", "large_string", "string_view")


def _numbers(values: Any) -> Column | UnusableColumn:
    """Numbers and flags as they are, times as seconds since 1970, and durations and times of day as seconds."""
    from pyarrow import types

    kind, rounded = values.type, False
    if types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind):
        numbers = numbers_in(values)
    elif types.is_decimal(kind):
        numbers, rounded = _decimals(values)
    elif types.is_date32(kind):
        numbers = numbers_in(values, np.int32) * float(SECONDS_PER_DAY)
    elif types.is_temporal(kind) and not types.is_interval(kind):
        ticks = TICKS_PER_SECOND[getattr(kind, "unit", "ms")]
        seconds, rest = np.divmod(numbers_in(values, f"i{kind.bit_width // 8}"), ticks)
        numbers = seconds + rest / ticks
    else:
        return UnusableColumn(
            0,
            "it holds binary data, not numbers or text"
            if "binary" in str(kind)
            else f"it holds values of the type {kind}",
        )
    absent = _nulls(values) if values.null_count else None
    if absent is not None:
        numbers = np.where(absent, np.array(absent_value(numbers.dtype), numbers.dtype), numbers)
    return described(numbers, absent=absent, rounded=rounded, times=types.is_timestamp(kind) or types.is_date(kind))


def _decimals(values: Any) -> tuple[Array, bool]:
    """Whole decimals as int64, and others as the nearest float64; and whether that may round an integer."""
    if values.type.scale <= 0:
        with suppress(ValueError):
            return numbers_in(values.cast("int64")), False
    # A direct cast can be off in the last digit.
    numbers = numbers_in(values.cast("string").cast("float64"))
    return numbers, values.type.scale <= 0 and is_large(numbers)


def _texts_and_codes(values: Any) -> tuple[list[Any], Array]:
    """The distinct strings, with None for a null, and a code for each row."""
    if not hasattr(values, "dictionary"):
        is_view = str(values.type).endswith("_view")
        values = (values.cast(f"large_{str(values.type)[:-5]}") if is_view else values).dictionary_encode()
    elif len(values.dictionary) > len(values):
        return _texts_and_codes(values.dictionary_decode())
    texts, codes = values.dictionary.to_pylist(), numbers_in(values.indices).astype(CODE, copy=False)
    if values.indices.null_count:
        return [*texts, None], np.where(_nulls(values.indices), CODE.type(len(texts)), codes)
    return texts, codes


def _texts_in_bytes(values: Any) -> tuple[list[Any], Array] | None:
    """Short bytes of a fixed size, such as UUIDs, in hexadecimal; and other bytes as text if that is what they are."""
    distinct, codes = _texts_and_codes(values)
    if str(values.type).startswith("fixed") and values.type.byte_width <= LONGEST_ID_BYTES:
        return [data and data.hex() for data in distinct], codes
    texts = [None if data is None else as_text(data) for data in distinct]
    return (texts, codes) if texts.count(None) == distinct.count(None) else None


def _lists(path: KeyPath, values: Any, records: Records) -> Leaves:
    present = ~_nulls(values) if values.null_count else None
    lengths, outer = lengths_of(values), records.row_name
    width, is_ragged = int(lengths.max()), lengths.max() != (lengths if present is None else lengths[present]).min()
    records.row_name = lambda position: outer(int(np.searchsorted(np.cumsum(lengths), position, "right")))
    inner = list(leaves_of(path, values.type.value_field, values.flatten(), records)) if width else [(path, None)]
    records.row_name = outer
    for name, column in inner:
        if column is None or isinstance(column, UnusableColumn):
            yield name, column
        elif not is_ragged:
            yield name, _folded(column, width, present)
        else:
            try:
                yield name, described(padded(column, lengths, outer), absent=None if present is None else ~present)
            except InputError as error:
                yield name, UnusableColumn(0, str(error), ragged=True)


def _folded(flat: Column, width: int, present: Array | None) -> Column:
    """A column whose rows are each `width` of another's. Only the `present` rows have any there."""
    values, absent = flat[:].reshape(-1, width, *flat.shape[1:]), None
    if (holes := annotations_of(flat).absent) is not None:
        # NaN and empty text show which values of a row are absent, and 0 does not.
        shows = values.dtype.kind == "f" or annotations_of(flat).labels is not None
        absent = (np.all if shows else np.any)(holes[:].reshape(-1, width), axis=1)
    labels, lengths = annotations_of(flat).labels, annotations_of(flat).lengths
    if lengths is not None:
        own = lengths[:].reshape(-1, width, *lengths.shape[1:])
        lengths = np.zeros((len(own if present is None else present), *own.shape[1:]), own.dtype)
        lengths[... if present is None else present] = own
    if present is not None:
        filler, labels = (absent_value(values.dtype), None) if labels is None else (len(labels), (*labels, ""))
        values, found = np.full((len(present), *values.shape[1:]), filler, values.dtype), values
        absent, inner = ~present, absent
        values[present], absent[present] = found, False if inner is None else inner
    absent = absent if absent is not None and absent.any() else None
    return described(flat, values=values, labels=labels, absent=absent, lengths=lengths)


def _tensors(path: KeyPath, values: Any, records: Records) -> Leaves:
    """Tensors that each state their shape."""
    members = dict(zip((child.name for child in values.type), values.flatten(), strict=True))
    stated = members["shape"].to_pylist()
    if len(shapes := {tuple(shape) for shape in stated if shape is not None}) > 1:
        rows = zip(members["data"], stated, strict=True)
        yield from records.leaves(path, [shape and numbers_in(row.values).reshape(shape) for row, shape in rows])
        return
    for name, column in _lists(path, members["data"], records):
        yield name, _shaped(column, [list(*shapes)])


def extension_of(field: Any) -> tuple[str, bytes]:
    """An extension type's name and its note, whether or not the library that defines it is loaded."""
    if hasattr(field.type, "extension_name"):
        shape = getattr(field.type, "shape", None)
        is_flat = shape is not None and None not in shape
        return field.type.extension_name, json.dumps(list(shape or ())).encode() if is_flat else b""
    notes: Mapping[bytes, bytes] = field.metadata or {}
    return notes.get(b"ARROW:extension:name", b"").decode(), notes.get(b"ARROW:extension:metadata", b"")


def _in_stated_shape(column: Any, field: Any, extension_note: bytes) -> Any:
    """Lists are flat, so writers note the shape: `[2, 3]`, `2,3`, a pickled tuple, or in Minari 0.5.0 a byte a size."""
    note = (field.metadata or {}).get(b"shape", extension_note)
    if extension_note.startswith(b"\x80") and note is extension_note:
        sizes = plain(load_pickle(io.BytesIO(note)))
        return _shaped(column, [list(sizes)] if isinstance(sizes, tuple | list) and all(map(is_integer, sizes)) else [])
    as_text = re.findall(rb"\d+", note) if re.fullmatch(rb"[\[(]?(\d{1,18}(, *|(?=\D|$)))+[\])]?", note) else []
    column = _shaped(column, [[int(size) for size in as_text], [] if extension_note else list(note[:32])])
    if (order := getattr(field.type, "permutation", None)) and hasattr(column, "shape"):
        if [order[axis] for axis in order] != sorted(order):
            return UnusableColumn(
                0, "its axes are rotated, which pyarrow and Arrow's rules read in opposite ways", True
            )
        return described(column, values=column[:].transpose(0, *(axis + 1 for axis in order)))
    return column


def _shaped(column: Any, shapes: list[list[int]]) -> Any:
    """The column with its rows in the first of some shapes that fits them."""
    if column is None or isinstance(column, UnusableColumn) or annotations_of(column).lengths is not None:
        return column
    shape = next((one for one in shapes if one and math.prod(one) == math.prod(column.shape[1:])), None)
    return column if shape is None else described(column, values=column[:].reshape(-1, *shape))
