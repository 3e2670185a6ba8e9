"""The targets that hold typed columns, and so every field as it is: npz and Parquet."""

import json
import math
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from replaycli.errors import OutputError
from replaycli.optional import required
from replaycli.padding import is_real
from replaycli.schema import Array, Block
from replaycli.sinks.plan import ExportPlan, slot_fields, slot_values
from replaycli.sinks.text import as_strings, checked_codes, is_writable
from replaycli.sources.descriptions import description_texts
from replaycli.sources.names import HISTORY_KEY

MOST_COMMENT_BYTES = 2**16 - 1
TEXT_BYTES = 1 << 22


def write_npz(path: Path, plan: ExportPlan) -> None:
    """A zip file's members come one after another, so each field is a pass of its own."""
    fields = slot_fields(plan.slots, plan.buffer.fields)
    strings, texts = as_strings(fields, plan.reporter), description_texts(fields, plan.buffer.card)
    with zipfile.ZipFile(path, "w", compresslevel=1) as archive:
        # Loaders take every member for a column, so these are members only where the comment has no room.
        fits = len(comment := json.dumps(plan.history[-1] | texts).encode()) <= MOST_COMMENT_BYTES
        archive.comment = comment if fits else json.dumps(plan.history[-1]).encode()
        for slot in plan.slots:
            for name, field in slot_fields([slot], plan.buffer.fields).items():
                table = strings.tables.get(name)
                dtype = field.dtype if table is None else np.dtype((str, max([1, *map(len, table)])))
                # Each text is padded to the longest, at four bytes a letter.
                archive.compression = zipfile.ZIP_STORED if table is None else zipfile.ZIP_DEFLATED
                step = plan.rows if table is None else max(TEXT_BYTES // (dtype.itemsize * field.size), 1)
                with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                    header = {"descr": dtype.str, "fortran_order": False, "shape": (plan.rows, *field.shape)}
                    np.lib.format.write_array_header_1_0(entry, header)
                    for block in plan.blocks(f"writing {name}", slot.inputs):
                        values = strings.of(name, slot.values(block)[name.removeprefix(slot.key)])
                        for start in range(0, len(values), step):
                            entry.write(np.asarray(values[start : start + step], dtype).tobytes())
        for key, text in () if fits else texts.items():
            with archive.open(f"{key}.npy", "w", force_zip64=True) as entry:
                np.save(entry, np.array(text.encode()))


def require_pyarrow() -> None:
    required("pyarrow.parquet", "Parquet files need pyarrow", OutputError)


def write_parquet(path: Path, plan: ExportPlan) -> None:
    """An array is a flat list of fixed size, with its shape in the field's metadata. A ragged one is nested lists."""
    import pyarrow
    import pyarrow.parquet

    fields = slot_fields(plan.slots, plan.buffer.fields)
    strings = as_strings(fields, plan.reporter, is_exact=is_writable)
    tables = {name: pyarrow.array(table, pyarrow.string()) for name, table in strings.tables.items()}

    def column(name: str, values: Array, lengths: Array | None) -> Any:
        shape = values.shape[1:]
        if lengths is not None:
            values = values[np.broadcast_to(is_real(values, lengths), values.shape)]
        flat, table = values.reshape(-1), tables.get(name)
        flat = pyarrow.array(flat) if table is None else table.take(checked_codes(name, flat, len(table)))
        if lengths is None:
            return pyarrow.FixedSizeListArray.from_arrays(flat, math.prod(shape)) if shape else flat
        for axis in reversed(range(len(shape))):
            if axis == lengths.ndim - 1:
                flat = pyarrow.ListArray.from_arrays(np.append(0, lengths.cumsum(dtype=np.int64)), flat)
            else:
                flat = pyarrow.FixedSizeListArray.from_arrays(flat, shape[axis])
        return flat

    def columns(block: Block) -> dict[str, Any]:
        lengths = {name: block[own] for name, own in plan.ragged.items()}
        return {name: column(name, rows, lengths.get(name)) for name, rows in slot_values(plan.slots, block).items()}

    def described(name: str, kind: Any) -> Any:
        shape = () if name in plan.ragged else fields[name].shape
        return pyarrow.field(name, kind, False, {"shape": json.dumps(shape)} if shape else None)

    metadata = {HISTORY_KEY: json.dumps(plan.history), **description_texts(fields, plan.buffer.card)}
    empty = columns({name: field.empty(0) for name, field in plan.buffer.fields.items()})
    schema = pyarrow.schema([described(name, values.type) for name, values in empty.items()], metadata)
    # Floats seldom repeat, so a dictionary of them only costs time.
    depths = {name: len(fields[name].shape[: None if name in plan.ragged else 1]) for name in tables}
    coded = [name + ".list.element" * depth for name, depth in depths.items()]
    with path.open("wb") as file, pyarrow.parquet.ParquetWriter(file, schema, use_dictionary=coded) as writer:
        for block in plan.blocks():
            writer.write_batch(pyarrow.record_batch(list(columns(block).values()), schema=schema))
