"""The fields of a merged file, or a table of why its inputs don't fit together."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from functools import reduce

import numpy as np

from replaycli.dtypes import holds
from replaycli.edits.output import release
from replaycli.edits.passes import known_stats, scan
from replaycli.errors import InputError
from replaycli.reporting import Reporter, listed
from replaycli.schema import STANDARD_NAMES, Field, absent_value, breaches, known_name, members, root_of
from replaycli.store.buffer import Buffer
from replaycli.store.joining import FLAG, SOURCE_IDS, known_flags, listed_origins


def merged_fields(buffers: Sequence[Buffer], reporter: Reporter, *, common_only: bool, fill: bool) -> dict[str, Field]:
    """The output's fields. With `fill`, those that only some inputs have are kept."""
    names = dict.fromkeys(name for buffer in buffers for name in buffer.fields if root_of(name) != SOURCE_IDS)
    joint = {name: field for name in names if (field := _joint_field(name, buffers, reporter)) is not None}
    flags = known_flags(joint)
    rare = [name for name in joint if name not in (*flags, "priorities") and _lacking(name, buffers)]
    fillable = [name for name in rare if _can_be_filled(name, joint, names)]
    # A field with a flag is known to be absent from some rows.
    filled = [name for name in fillable if fill or (name in flags.values() and not common_only)]
    unlike = [name for name in names if name not in joint or (name in rare and name not in filled)]
    unlike += [flag for flag, name in flags.items() if name in unlike and flag != "next_known"]
    fields = {name: field for name, field in joint.items() if name not in unlike}
    if unlike:
        if breaches(fields):
            way_out = "--common-fields can't leave out observations or actions; replaycli set can make them alike."
            raise InputError(f"the inputs' fields differ:\n{_differences(unlike, buffers)}\n{way_out}")
        if not common_only:
            keep = " --fill-fields to keep them," if set(unlike) <= set(fillable) else ""
            way_out = (
                f"Pass --common-fields to leave out {listed(unlike)},{keep} or make them alike with replaycli set."
            )
            raise InputError(f"the inputs' fields differ:\n{_differences(unlike, buffers)}\n{way_out}")
        reporter.note(f"leaving out {listed(unlike)}, which the inputs don't share")
    for name, field in fields.items():
        if any(buffer.fields.get(name, field).dtype != field.dtype for buffer in buffers):
            reporter.note(f"widening {name} to {field.dtype}")
        if any(buffer.fields.get(name, field).shape != field.shape for buffer in buffers):
            reporter.note(f"storing {name} with the row shape {field.shape}, as its first input does")
    for name in filled:
        sign = "hold NaN"
        if fields[name].dtype.kind != "f":
            fields[known_name(name)], sign = FLAG, f"hold 0, and {known_name(name)} is false there"
        reporter.note(f"the rows of {listed(_lacking(name, buffers))} have no {name}: they {sign}")
    return {**fields, SOURCE_IDS: Field(np.dtype(np.int32))}


def fillers_for(buffer: Buffer, fields: Mapping[str, Field], priority: float | None) -> dict[str, float]:
    """The value to give each of the output's fields if this input lacks it."""
    fillers = {name: absent_value(field.dtype) for name, field in fields.items()}
    fillers |= {flag: bool(members(name, buffer.fields)) for flag, name in known_flags(fields).items()}
    return fillers if priority is None else fillers | {"priorities": priority}


def filler_priority(buffers: Sequence[Buffer], reporter: Reporter) -> float | None:
    """The largest priority present, if there are rows that have none, or that an earlier merge gave one."""
    holders = [buffer for buffer in buffers if "priorities" in buffer.fields]
    lacking = _lacking("priorities", buffers)
    if not holders or not (lacking or any(map(stand_ins, holders))):
        return None
    found = []
    for buffer in holders:
        if (stats := known_stats(buffer, "priorities", reporter)).count:
            found.append(float(stats.max))
        release(buffer)
    largest = max(found, default=1.0)
    whose = [*lacking, *(f"{buffer.path} that came without one" for buffer in holders if stand_ins(buffer))]
    reporter.note(f"the rows of {listed(whose)} get the largest priority present, {largest:g}")
    return largest


def stand_ins(buffer: Buffer) -> tuple[tuple[range, float], ...]:
    """The source ids whose rows an earlier merge gave a priority, with that priority."""
    origins = listed_origins(buffer.metadata) if {SOURCE_IDS, "priorities"} <= buffer.fields.keys() else []
    return tuple((run, one.priority) for one in origins if one.priority is not None for run in one.ids)


def _lacking(name: str, buffers: Sequence[Buffer]) -> list[object]:
    return [buffer.path for buffer in buffers if name not in buffer.fields]


def _can_be_filled(name: str, joint: Mapping[str, Field], names: Collection[str]) -> bool:
    """Whether it is an extra field, whose filler can be told from a value."""
    if root_of(name) in STANDARD_NAMES or any(
        name.startswith(f"{one}/") or one.startswith(f"{name}/") for one in names
    ):
        return False
    flag = known_name(name)
    return joint[name].dtype.kind == "f" or joint.get(flag) == FLAG or not members(flag, names)


def _joint_field(name: str, buffers: Sequence[Buffer], reporter: Reporter) -> Field | None:
    """The type that holds the field's values exactly, from all the inputs that have it, if there is one."""
    holders = [buffer for buffer in buffers if name in buffer.fields]
    found = [buffer.fields[name] for buffer in holders]
    if len({field.shape for field in found}) > 1 and any(field.size > 1 for field in found):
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
    fits = [holds(np.dtype(np.float64), block[name]) for block in scan(buffer, [name], reporter)]
    release(buffer)
    return all(fits)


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
