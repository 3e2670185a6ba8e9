"""Loads Arrow and Parquet files, through the optional pyarrow, a batch at a time."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from replaycli.errors import InputError
from replaycli.sources.columns import annotate, joined
from replaycli.sources.files.spool import Spool
from replaycli.sources.flat_columns import regrouped
from replaycli.sources.pickles.stand_ins import UnsupportedError
from replaycli.sources.values import nested

ARROW_MAGIC = b"ARROW1"
PARQUET_MAGIC = b"PAR1"
BATCH_BYTES = 1 << 21
TEXT = "text"


class Blobs:
    """A column of byte strings, such as JPEG frames."""

    def __init__(self, data: Any, bounds: Any) -> None:
        self._data, self._bounds = data, bounds
        self.shape, self.dtype = (len(bounds) - 1,), np.dtype(object)

    def __getitem__(self, rows: slice, /) -> Any:
        return [self._data[int(self._bounds[row]) : int(self._bounds[row + 1])] for row in range(self.shape[0])[rows]]


def load_arrow(path: Path, spool: Spool) -> dict[str, Any]:
    """The table's columns by name, with structs as nested mappings. Numeric ones are copied into the spool."""
    try:
        import pyarrow
    except ImportError:
        raise UnsupportedError("Arrow and Parquet files need pyarrow; install it with: pip install pyarrow") from None
    pieces: dict[str, list[Any]] = {}
    try:
        for batch in _batches(path):
            for field, values in zip(batch.schema, batch.columns, strict=True):
                for name, piece in _leaf_columns(field.name, field, values, spool):
                    pieces.setdefault(name, []).append(piece)
        pyarrow.default_memory_pool().release_unused()
    except pyarrow.ArrowNotImplementedError as error:
        raise UnsupportedError(f"it uses a feature that this pyarrow lacks: {error}") from error
    except MemoryError as error:
        raise InputError("one of its batches does not fit in memory") from error
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise InputError(f"it is truncated or damaged: {error}") from error
    return nested(regrouped({name: _join_batches(name, parts) for name, parts in pieces.items()}))


def _batches(path: Path) -> Iterator[Any]:
    import pyarrow.ipc
    import pyarrow.parquet

    with path.open("rb") as file:
        if file.read(len(PARQUET_MAGIC)) == PARQUET_MAGIC:
            parquet = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 16, pre_buffer=False)
            groups = [parquet.metadata.row_group(number) for number in range(parquet.num_row_groups)]
            values = sum(group.column(n).num_values for group in groups for n in range(group.num_columns))
            rows = BATCH_BYTES * max(parquet.metadata.num_rows, 1) // max(8 * values, 1)
            # One group at a time: asked for all, pyarrow holds on to what it has read.
            for number in range(len(groups)):
                yield from parquet.iter_batches(max(rows, 1), row_groups=[number], use_threads=False)
        else:
            reader = pyarrow.ipc.open_file(file)
            yield from map(reader.get_batch, range(reader.num_record_batches))


def _leaf_columns(name: str, field: Any, values: Any, spool: Spool) -> Iterator[tuple[str, Any]]:
    """The (name, piece) of each column within one field of a batch. A piece is a column, a list, or `TEXT`."""
    from pyarrow import types

    if types.is_struct(field.type):
        for child, members in zip(field.type, values.flatten(), strict=True):
            yield from _leaf_columns(f"{name}/{child.name}", child, members, spool)
        return
    if types.is_dictionary(values.type):
        values = values.dictionary_decode()
    if _is_list(values) and values.null_count:
        # Lists, in which None marks the absent rows, are stacked as a pickle's are.
        present = values.drop_null()
        piece = next(_leaf_columns(name, field, present, spool))[1] if len(present) else []
        found = iter(piece if piece is TEXT or isinstance(piece, list) else piece[:])
        are_valid = values.is_valid().to_pylist()
        yield name, TEXT if piece is TEXT else [next(found) if valid else None for valid in are_valid]
        return
    rows, shape = len(values), list[int]()
    while _is_list(values):
        lengths = np.unique(values.value_lengths().to_numpy(zero_copy_only=False))
        if len(lengths) > 1 or values.null_count:
            raise InputError(f"{name} is ragged: its rows have unlike lengths")
        shape.append(int(lengths[0]) if len(lengths) else 0)
        values = values.flatten()
    if types.is_binary(values.type) and not shape and not values.null_count:
        blobs = values.to_pylist()
        data = spool.keep(np.frombuffer(b"".join(blobs), np.uint8))
        yield name, Blobs(data, np.cumsum([0, *map(len, blobs)]))
    elif not (types.is_integer(values.type) or types.is_floating(values.type) or types.is_boolean(values.type)):
        yield name, TEXT
    elif values.null_count and not types.is_floating(values.type):
        yield name, np.array(values.to_pylist(), object).reshape(rows, *_stated_shape(field, shape)).tolist()
    else:
        array = values.to_numpy(zero_copy_only=False)
        nulls = values.is_null().to_numpy(zero_copy_only=False) if values.null_count else None
        absent = None if nulls is None else nulls.reshape(rows, -1).any(axis=1)
        yield name, annotate(spool.keep(array.reshape(rows, *_stated_shape(field, shape))), absent)


def _is_list(values: Any) -> bool:
    from pyarrow import types

    return any(test(values.type) for test in (types.is_list, types.is_large_list, types.is_fixed_size_list))


def _stated_shape(field: Any, shape: list[int]) -> list[int]:
    """Lists are flat, so writers put the shape in metadata: `[2, 3]`, `2,3`, or in Minari 0.5.0 a byte a size."""
    note = (field.metadata or {}).get(b"shape", b"")
    as_text = re.findall(rb"\d+", note) if re.fullmatch(rb"[\[(]?(\d{1,18}(, *|(?=\D|$)))+[\])]?", note) else []
    readings = [int(size) for size in as_text], list(note[:32])
    return next((stated for stated in readings if stated and math.prod(stated) == math.prod(shape)), shape)


def _join_batches(name: str, parts: list[Any]) -> Any:
    if any(part is TEXT for part in parts):
        return np.array([b"text"])
    if isinstance(parts[0], Blobs):
        return parts[0] if len(parts) == 1 else [blob for part in parts for blob in part[:]]
    if any(isinstance(part, list) for part in parts):  # it has missing values, which are None
        return [row for part in parts for row in _rows_of(part)]
    if len({part.shape[1:] for part in parts}) > 1:
        raise InputError(f"{name} is ragged: its rows have unlike lengths")
    return joined(parts)


def _rows_of(part: Any) -> Any:
    """Floats stay arrays, which keep their dtype."""
    return part[:] if isinstance(part, list) or part.dtype.kind == "f" else part[:].tolist()
