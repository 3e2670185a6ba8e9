"""The fields of a merged file, or a table of why its inputs don't fit together."""

from collections.abc import Collection, Mapping, Sequence
from functools import reduce

import numpy as np

from replaycli.dtypes import WIDE_INTEGERS, holds
from replaycli.edits.fields import known_stats
from replaycli.edits.output import release
from replaycli.edits.plan import scan
from replaycli.errors import InputError
from replaycli.reporting import Reporter, listed
from replaycli.schema import FLAG, STANDARD_NAMES, Field, format_errors, known_flags, known_name, members, root_of
from replaycli.store.buffer import Buffer
from replaycli.store.joins import SOURCE_IDS, stored_origins


def merged_fields(buffers: Sequence[Buffer], reporter: Reporter, *, common_only: bool, fill: bool) -> dict[str, Field]:
    """The output's fields, each in a type that holds all inputs' values.

    Those that differ are refused, or with `common_only` left out. With `fill`, extra fields that only some inputs have
    are kept.
    """
    names = dict.fromkeys(name for buffer in buffers for name in buffer.fields if root_of(name) != SOURCE_IDS)
    joint = {name: field for name in names if (field := _joint_field(name, buffers, reporter)) is not None}
    flags = known_flags(joint)
    unshared = [name for name in joint if name not in (*flags, "priorities") and _lacking(name, buffers)]
    fillable = [name for name in unshared if _can_be_filled(name, joint, names)]
    # A field with a flag is known to be absent from some rows.
    filled = [name for name in fillable if fill or (name in flags.values() and not common_only)]
    differing = [name for name in names if name not in joint or (name in unshared and name not in filled)]
    differing += [flag for flag, name in flags.items() if name in differing and flag != "next_known"]
    fields = {name: field for name, field in joint.items() if name not in differing}
    if differing and (format_errors(fields) or not common_only):
        keep = " --fill-fields to keep them," if set(differing) <= set(fillable) else ""
        way_out = f"Pass --common-fields to leave out {listed(differing)},{keep} or make them alike with replaycli set."
        if format_errors(fields):
            way_out = "--common-fields can't leave out observations or actions; replaycli set can make them alike."
        raise InputError(f"the inputs' fields differ:\n{_differences(differing, buffers)}\n{way_out}")
    if differing:
        reporter.note(f"leaving out {listed(differing)}, which the inputs don't share")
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


def filler_priority(buffers: Sequence[Buffer], reporter: Reporter) -> float | None:
    """The largest priority present, if there are rows that have none, or that an earlier merge gave one."""
    having = [buffer for buffer in buffers if "priorities" in buffer.fields]
    lacking = _lacking("priorities", buffers)
    if not having or not (lacking or any(map(filled_priorities, having))):
        return None
    found = []
    for buffer in having:
        if (stats := known_stats(buffer, "priorities", reporter)).count:
            found.append(float(stats.max))
        release(buffer)
    largest = max(found, default=1.0)
    whose = [*lacking, *(f"{buffer.path} that came without one" for buffer in having if filled_priorities(buffer))]
    reporter.note(f"the rows of {listed(whose)} get the largest priority present, {largest:g}")
    return largest


def filled_priorities(buffer: Buffer) -> tuple[tuple[range, float], ...]:
    """The source ids whose rows an earlier merge gave a priority, with that priority."""
    origins = stored_origins(buffer.metadata) if {SOURCE_IDS, "priorities"} <= buffer.fields.keys() else []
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
    having = [buffer for buffer in buffers if name in buffer.fields]
    found = [buffer.fields[name] for buffer in having]
    if len({field.shape for field in found}) > 1 and any(field.size > 1 for field in found):
        return None
    dtype = reduce(np.promote_types, (field.dtype for field in found))
    if dtype.kind == "f":
        # numpy makes floats of int64 with uint64, and of int64 with any float, though they may round.
        exact = (_fits_float64(one, name, reporter) for one in having if one.fields[name].dtype in WIDE_INTEGERS)
        if all(field.dtype.kind != "f" for field in found) or not all(exact):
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
        paths_by_type: dict[str, list[object]] = {}
        for buffer in buffers:
            paths_by_type.setdefault(str(buffer.fields.get(name, "missing")), []).append(buffer.path)
        for place, (kind, paths) in enumerate(paths_by_type.items()):
            lines.append(("" if place else name, kind, listed(paths, 4)))
    name_width, kind_width = (max(len(line[column]) for line in lines) for column in (0, 1))
    return "\n".join(f"  {name:{name_width}}  {kind:{kind_width}}  {paths}" for name, kind, paths in lines)
