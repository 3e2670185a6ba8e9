"""The fields of a merged file, or a table of why its inputs don't fit together."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np

from replaycli.card import SPACE_KEYS
from replaycli.dtypes import WIDE_INTEGERS, holds
from replaycli.edits.fields import known_stats
from replaycli.edits.merge_shapes import JointShapes, flag_parts, how_to_pad
from replaycli.edits.output import release
from replaycli.edits.plan import scan
from replaycli.errors import InputError
from replaycli.padding import LENGTH, lengths_name, ragged_fields
from replaycli.reporting import Reporter, listed
from replaycli.schema import FLAG, STANDARD_NAMES, Field, format_errors, known_flags, known_name, members, root_of
from replaycli.spaces import leaf_spaces, parse_space
from replaycli.store.buffer import Buffer
from replaycli.store.joined_fields import Orders, kind_of, text_or_numbers, with_joined_labels
from replaycli.store.joins import FORMER_SCALES, NORMALIZATION, SOURCE_IDS, JoinInput, stored_origins


def merged_fields(
    buffers: Sequence[Buffer], teams: Sequence[tuple[str, ...]], reporter: Reporter, *, common_only: bool, fill: bool
) -> tuple[dict[str, Field], JointShapes]:
    """The output's fields, each in a type that holds all inputs' values, and with a table that holds all their text.

    Those that differ are refused, or with `common_only` left out. With `fill`, extra fields and agents that only some
    inputs have are kept.
    """
    shapes = JointShapes.of(buffers, teams, fill=fill)
    fields, filled, differing = _sorted_out(buffers, shapes, reporter, common_only=common_only, fill=fill)
    if differing and (format_errors(fields) or not common_only):
        filling = _sorted_out(
            buffers, JointShapes.of(buffers, teams, fill=True), reporter, common_only=False, fill=True
        )
        way_out = _way_out(differing, fields, buffers, can_fill=not filling[2])
        raise InputError(f"the inputs' fields differ:\n{_differences(differing, buffers)}\n{way_out}")
    fields = with_joined_labels(fields, buffers)
    if differing:
        reporter.note(f"leaving out {listed(differing)}, which the inputs don't share")
    for name, field in fields.items():
        if any(buffer.fields.get(name, field).dtype != field.dtype for buffer in buffers):
            reporter.note(f"widening {name} to {field.dtype}")
        if name not in shapes.shapes and any(buffer.fields.get(name, field).shape != field.shape for buffer in buffers):
            reporter.note(f"storing {name} with the row shape {field.shape}, as its first input does")
    for name in filled:
        sign = "hold NaN"
        if fields[name].dtype.kind != "f" or shapes.holds_zeros(name):
            filler = 0 if fields[name].labels is None or name in shapes.axes else '""'
            fields.setdefault(known_name(name), FLAG)
            sign = f"hold {filler}, and {known_name(name)} is false there"
        if name not in shapes.members:
            reporter.note(f"the rows of {listed(_lacking(name, buffers))} have no {name}: they {sign}")
    for buffer, team in zip(buffers, teams, strict=True):
        if absent := [agent for agent in shapes.agents if agent not in team]:
            reporter.note(f"the rows of {buffer.path} lack {listed(absent)}: they hold 0 beside false _known flags")
    for name in sorted(flag_parts(fields)):
        if lacking := _lacking(name, buffers):
            reporter.note(f"the rows of {listed(lacking)} have no {name}: each agent gets the row's own flag")
    return {**fields, SOURCE_IDS: Field(np.dtype(np.int32))}, shapes


def _sorted_out(
    buffers: Sequence[Buffer], shapes: JointShapes, reporter: Reporter, *, common_only: bool, fill: bool
) -> tuple[dict[str, Field], list[str], list[str]]:
    """The fields that can be joined, the names of those that need fillers, and the names of the others."""
    names = dict.fromkeys(name for buffer in buffers for name in buffer.fields if root_of(name) != SOURCE_IDS)
    joint = {name: field for name in names if (field := _joint_field(name, buffers, shapes, reporter)) is not None}
    flags, lengths = known_flags(joint), [lengths_name(name) for name in shapes.axes]
    implied = {*flags, *lengths, "priorities", *(flag_parts(joint) if fill or not common_only else ())}
    unshared = [name for name in joint if name not in implied and _lacking(name, buffers)]
    fillable = [name for name in unshared if name in shapes.members or _can_be_filled(name, joint, names, shapes)]
    # A field with a flag is known to be absent from some rows.
    filled = [name for name in fillable if fill or (name in flags.values() and not common_only)]
    differing = [name for name in names if name not in joint or (name in unshared and name not in filled)]
    # Padded values and their lengths are of no use apart.
    for pair in {pair: None for buffer in buffers for pair in ragged_fields(buffer.fields).items()}:
        differing += [name for name in pair if name not in differing and not {*pair}.isdisjoint(differing)]
    differing += [flag for flag, name in flags.items() if name in differing and flag != "next_known"]
    for name, axis in shapes.axes.items():
        if (own := joint.get(lengths_name(name))) and np.iinfo(own.dtype).max < shapes.shapes[name][axis]:
            joint[lengths_name(name)] = replace(own, dtype=LENGTH)
    fields = {name: field for name, field in joint.items() if name not in differing}
    return fields, [name for name in filled if name in fields], differing


def _way_out(differing: list[str], fields: Mapping[str, Field], buffers: Sequence[Buffer], *, can_fill: bool) -> str:
    keep = " --fill-fields to keep them," if can_fill else ""
    way_out = f"Pass --common-fields to leave out {listed(differing)},{keep} or make them alike with replaycli set."
    if format_errors(fields):
        other = "--fill-fields keeps every agent" if can_fill else "replaycli set can make them alike"
        way_out = f"--common-fields can't leave out observations or actions; {other}."
    if mixed := [name for name in differing if _mixes_text_and_numbers(name, buffers)]:
        way_out += f"\nAs for {mixed[0]}: {text_or_numbers(mixed[0])}."
    elif padded := [(name, command) for name in differing if (command := how_to_pad(name, buffers))]:
        way_out += (
            f"\nIf {padded[0][0]} is a list whose length varies, it is padded once one input says so: {padded[0][1]}"
        )
    return way_out


def reordered(dataset: JoinInput, orders: Orders, shapes: JointShapes, reporter: Reporter) -> JoinInput:
    """An input with its names, its statistics, its spaces and its agents in the order that its rows get."""
    fields, values, card = dict(dataset.fields), dict(dataset.metadata.values), dict(dataset.metadata.card)
    for name, order in orders.items():
        if names := fields[name].names:
            fields[name] = replace(fields[name], names=tuple(names[place] for place in order))
        for key in (*members(f"{NORMALIZATION}/{name}", values), *members(f"{FORMER_SCALES}/{name}", values)):
            values[key] = values[key][order] if np.shape(values[key]) == (len(order),) else values[key]
        if (space := SPACE_KEYS.get(root_of(name), "")) in card:
            card[space] = _reordered_space(card[space], name, order)
    if shapes.agents:
        card["agents"] = list(shapes.agents)
    for name in {*shapes.by_agent} & fields.keys():
        own = fields[name].names or ()
        places = [own.index(agent) if agent in own else len(own) for agent in shapes.agents]
        for key in members(f"{NORMALIZATION}/{name}", values):
            # An absent agent's zeros are as if scaled with a mean of 0 and a standard deviation of 1.
            if np.shape(values[key]) == (len(own),):
                values[key] = np.append(values[key], key.endswith("/std"))[places]
        fields[name] = replace(fields[name], shape=shapes.shapes[name], names=shapes.agents)
    if orders:
        reporter.note(
            f"{dataset.path} has the dimensions of {listed(orders)} in another order; they are joined by name"
        )
    return replace(dataset, fields=fields, metadata=replace(dataset.metadata, values=values, card=card))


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


def _reordered_space(stored: Any, name: str, order: list[int]) -> Any:
    """A card's space, with the bounds of the field `name` in this order. What is not a space stays as it is."""
    try:
        space = parse_space(stored)
    except ValueError:
        return stored
    leaf = leaf_spaces(space, root_of(name)).get(name, {})
    for key in ("low", "high", "nvec", "start"):
        if np.shape(leaf.get(key, 0)) == (len(order),):
            leaf[key] = [leaf[key][place] for place in order]
    return space


def _mixes_text_and_numbers(name: str, buffers: Sequence[Buffer]) -> bool:
    return len({buffer.fields[name].labels is None for buffer in buffers if name in buffer.fields}) > 1


def _lacking(name: str, buffers: Sequence[Buffer]) -> list[object]:
    return [buffer.path for buffer in buffers if name not in buffer.fields]


def _can_be_filled(name: str, joint: Mapping[str, Field], names: Collection[str], shapes: JointShapes) -> bool:
    """Whether it is an extra field, whose filler can be told from a value."""
    if root_of(name) in STANDARD_NAMES or any(
        name.startswith(f"{one}/") or one.startswith(f"{name}/") for one in names
    ):
        return False
    flag = known_name(name)
    is_nan = joint[name].dtype.kind == "f" and not shapes.holds_zeros(name)
    return is_nan or joint.get(flag) == FLAG or not members(flag, names)


def _joint_field(name: str, buffers: Sequence[Buffer], shapes: JointShapes, reporter: Reporter) -> Field | None:
    """The type that holds the field's values exactly, from all the inputs that have it, if there is one."""
    having = [buffer for buffer in buffers if name in buffer.fields]
    found = [buffer.fields[name] for buffer in having]
    if (
        name not in shapes.shapes
        and len({field.shape for field in found}) > 1
        and any(field.size > 1 for field in found)
    ):
        return None
    if _mixes_text_and_numbers(name, having):
        return None
    dtype = reduce(np.promote_types, (field.dtype for field in found))
    if dtype.kind == "f":
        # numpy makes floats of int64 with uint64, and of int64 with any float, though they may round.
        exact = (_fits_float64(one, name, reporter) for one in having if one.fields[name].dtype in WIDE_INTEGERS)
        if all(field.dtype.kind != "f" for field in found) or not all(exact):
            return None
    return Field(dtype, shapes.shapes.get(name, found[0].shape))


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
            paths_by_type.setdefault(kind_of(buffer.fields.get(name)), []).append(buffer.path)
        for place, (kind, paths) in enumerate(paths_by_type.items()):
            lines.append(("" if place else name, kind, listed(paths, 4)))
    name_width, kind_width = (max(len(line[column]) for line in lines) for column in (0, 1))
    return "\n".join(f"  {name:{name_width}}  {kind:{kind_width}}  {paths}" for name, kind, paths in lines)
