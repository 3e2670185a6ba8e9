"""The targets that hold named columns, and so every field as it is: npz, Parquet and CSV."""

import csv
import json
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from replaycli.errors import OutputError
from replaycli.reporting import listed
from replaycli.schema import Array, Field
from replaycli.sinks.plan import ExportPlan, slot_fields
from replaycli.sources.names import HISTORY_KEY

CSV_CELLS = 1 << 17
CSV_DTYPES = ("bool", "int64", "float64")
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def write_npz(path: Path, plan: ExportPlan) -> None:
    """A zip file's members come one after another, so each field is a pass of its own."""
    with zipfile.ZipFile(path, "w") as archive:
        archive.comment = json.dumps(plan.history[-1]).encode()
        for slot in plan.slots:
            for name, field in slot_fields([slot], plan.buffer.fields).items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                    header = {"descr": field.dtype.str, "fortran_order": False, "shape": (plan.rows, *field.shape)}
                    np.lib.format.write_array_header_1_0(entry, header)
                    for block in plan.blocks(f"writing {name}", slot.inputs):
                        entry.write(slot.values(block)[name.removeprefix(slot.key)].tobytes())


def require_pyarrow() -> None:
    try:
        import pyarrow.parquet  # noqa: F401
    except ImportError:
        raise OutputError("Parquet files need pyarrow; install it with: pip install pyarrow") from None


def write_parquet(path: Path, plan: ExportPlan) -> None:
    """An array is a flat list of fixed size, with its shape in the field's metadata."""
    import pyarrow
    import pyarrow.parquet

    def described(name: str, field: Field) -> Any:
        number = pyarrow.from_numpy_dtype(field.dtype)
        if not field.shape:
            return pyarrow.field(name, number, nullable=False)
        return pyarrow.field(name, pyarrow.list_(number, field.size), False, {"shape": json.dumps(field.shape)})

    def column(values: Array) -> Any:
        flat = pyarrow.array(values.reshape(-1))
        return flat if values.ndim == 1 else pyarrow.FixedSizeListArray.from_arrays(flat, values[0].size)

    fields = [described(name, field) for name, field in slot_fields(plan.slots, plan.buffer.fields).items()]
    schema = pyarrow.schema(fields, {HISTORY_KEY: json.dumps(plan.history)})
    # Floats seldom repeat, so a dictionary of them only costs time.
    with path.open("wb") as file, pyarrow.parquet.ParquetWriter(file, schema, use_dictionary=False) as writer:
        for block in plan.columns():
            writer.write_batch(pyarrow.record_batch([column(values) for values in block.values()], schema=schema))


def write_csv(path: Path, plan: ExportPlan) -> None:
    """A column for each value. A float has the digits of a float64, so it reads back equal in any type."""
    fields = slot_fields(plan.slots, plan.buffer.fields)
    names = [
        name + (f"[{','.join(map(str, index))}]" if index else "")
        for name, field in fields.items()
        for index in np.ndindex(field.shape)
    ]
    # A file that has all of format 1's fields is given the type of its steps again.
    typed = {name: field.dtype for name, field in fields.items() if name != "episode_steps"}
    if untyped := [f"{name} ({dtype})" for name, dtype in typed.items() if dtype.name not in CSV_DTYPES]:
        plan.reporter.note(f"CSV holds no types, so {listed(untyped)} will be read back 64 bits wide; npz keeps them")
    # A spreadsheet would run such a name as a formula.
    safe = [f"'{name}" if name.startswith(FORMULA_STARTS) else name for name in names]
    if safe != names:
        plan.reporter.note("put an apostrophe before the column names that a spreadsheet would take for formulas")
    step = max(CSV_CELLS // len(names), 1)
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(safe)
        for block in plan.columns():
            flat = [values.reshape(len(values), -1) for values in block.values()]
            for start in range(0, len(flat[0]), step):
                writer.writerows(np.hstack([values[start : start + step].astype(object) for values in flat]).tolist())
