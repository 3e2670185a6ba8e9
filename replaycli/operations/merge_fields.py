"""The fields of a merged file, or a table of why its inputs don't fit together."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

import numpy as np

from replaycli.errors import InputError
from replaycli.operations.editing import release
from replaycli.operations.surveys import known_stats, scan
from replaycli.reporting import Reporter, listed
from replaycli.schema import Field, breaches, root_of
from replaycli.store.buffer import Buffer
from replaycli.transforms.joining import SOURCE_IDS

FILLED = ("next_known", "priorities")
EXACT_IN_FLOAT64 = 1 << 53


def merged_fields(
    buffers: Sequence[Buffer], reporter: Reporter, *, common_only: bool
) -> tuple[dict[str, Field], dict[str, float]]:
    """The output's fields, and the value to give each of them where an input lacks it."""
    names = dict.fromkeys(name for buffer in buffers for name in buffer.fields if root_of(name) != SOURCE_IDS)
    joint = {name: _joint_field(name, buffers, reporter) for name in names}
    fields = {name: field for name, field in joint.items() if field is not None}
    if unlike := [name for name in names if name not in fields]:
        if breaches(fields):
            way_out = "--common-fields can't leave out observations or actions; replaycli set can make them alike."
            raise InputError(f"the inputs' fields differ:\n{_differences(unlike, buffers)}\n{way_out}")
        if not common_only:
            way_out = f"Pass --common-fields to leave out {listed(unlike)}, or make them alike with replaycli set."
            raise InputError(f"the inputs' fields differ:\n{_differences(unlike, buffers)}\n{way_out}")
        reporter.note(f"leaving out {listed(unlike)}, which the inputs don't share")
    for name, field in fields.items():
        if any(buffer.fields.get(name, field) != field for buffer in buffers):
            reporter.note(f"widening {name} to {field.dtype}")
    fillers: dict[str, float] = {SOURCE_IDS: 0, "next_known": True}
    if "priorities" in fields and (lacking := [buffer.path for buffer in buffers if "priorities" not in buffer.fields]):
        fillers["priorities"] = _largest_priority(buffers, reporter)
        reporter.note(f"the rows of {listed(lacking)} get the largest priority present, {fillers['priorities']:g}")
    return {**fields, SOURCE_IDS: Field(np.dtype(np.int32))}, fillers


def _joint_field(name: str, buffers: Sequence[Buffer], reporter: Reporter) -> Field | None:
    """The type that holds the field's values from all inputs exactly, if there is one."""
    holders = [buffer for buffer in buffers if name in buffer.fields]
    found = [buffer.fields[name] for buffer in holders]
    if (len(holders) < len(buffers) and name not in FILLED) or len({field.shape for field in found}) > 1:
        return None
    dtype = reduce(np.promote_types, (field.dtype for field in found))
    if dtype.kind == "f":
        # numpy makes floats of int64 with uint64, and of int64 with any float, though they may round.
        long_integers = [one for one in holders if one.fields[name].dtype in (np.int64, np.uint64)]
        if all(field.dtype.kind != "f" for field in found):
            return None
        if not all(_fits_float64(buffer, name, reporter) for buffer in long_integers):
            return None
    return Field(dtype, found[0].shape)


def _fits_float64(buffer: Buffer, name: str, reporter: Reporter) -> bool:
    sizes = [max(int(block[name].max()), -int(block[name].min())) for block in scan(buffer, [name], reporter)]
    release(buffer)
    return max(sizes, default=0) <= EXACT_IN_FLOAT64


def _largest_priority(buffers: Sequence[Buffer], reporter: Reporter) -> float:
    largest = []
    for buffer in buffers:
        if "priorities" in buffer.fields and (stats := known_stats(buffer, "priorities", reporter)).count:
            largest.append(float(stats.max))
        release(buffer)
    return max(largest, default=1.0)


def _differences(names: list[str], buffers: Sequence[Buffer]) -> str:
    """A line for each type that each field has, with the inputs that have it so."""
    lines = [("field", "type", "in")]
    for name in names:
        holders: dict[str, list[object]] = {}
        for buffer in buffers:
            holders.setdefault(str(buffer.fields.get(name, "missing")), []).append(buffer.path)
        lines += [
            ("" if place else name, kind, listed(paths, 4)) for place, (kind, paths) in enumerate(holders.items())
        ]
    name_width, kind_width = (max(len(line[column]) for line in lines) for column in (0, 1))
    return "\n".join(f"  {name:{name_width}}  {kind:{kind_width}}  {paths}" for name, kind, paths in lines)
