"""What edits need to know of fields: which take arithmetic, which go together, and where their values are known."""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress

import numpy as np

from replaycli.edits.plan import scan
from replaycli.errors import ExpressionError, InputError, UsageError
from replaycli.expressions import Expression
from replaycli.labels import partner_groups
from replaycli.moments import FieldStats, Moments
from replaycli.padding import ragged_fields, resized
from replaycli.reporting import Reporter, counted, listed
from replaycli.schema import (
    Array,
    Block,
    Field,
    has_placeholders,
    invalid_priorities,
    known_flag,
    known_flags,
    root_of,
    rows_with,
)
from replaycli.store.buffer import Buffer, field_names
from replaycli.store.derived import warn_of_fragments
from replaycli.store.fillers import EditFillers, is_filler

_ID_NAME = re.compile(r"episode_steps|serial|(.*[_/])?ids?")


def chosen_fields(
    buffer: Buffer, wanted: list[str], verb: str, reporter: Reporter, *, discrete: bool = False
) -> list[str]:
    """The fields that `--field` names, or else the observations. `verb` is for messages, as in "noised".

    Flags, ids and text are refused, or passed over within a group. Lengths are refused.
    An edit of `discrete` values takes text, and any flags that do not say what is known.
    """
    names: list[str] = []
    ragged = ragged_fields(buffer.fields)
    for one in wanted or ["observations"]:
        found = field_names(buffer, [one])
        if lengths := [name for name in found if name in ragged.values()]:
            raise UsageError(f"{listed(lengths)} can't be {verb}, since it says where a ragged field's padding starts")
        texts = [name for name in found if buffer.fields[name].labels is not None]
        marks = [name for name in found if name not in texts and _is_flag_or_id(name, buffer.fields[name])]
        fixed = {*known_flags(buffer.fields), "episode_ids", "episode_steps", "serial"}
        is_discrete = fixed.isdisjoint(found)
        if discrete:
            texts, marks = [], [name for name in found if name in fixed]
        if not (numbers := [name for name in found if name not in (*texts, *marks)]):
            held = " and ".join(["text"] * bool(texts) + ["flags or ids"] * bool(marks))
            raise UsageError(
                f"{listed(found)} can't be {verb}, since it holds {held}; pick other fields with --field, "
                "or rewrite it with replaycli set" + " or noise --mode another" * (verb == "noised" and is_discrete)
            )
        if marks:
            reporter.note(f"flags and ids are not {verb}: {listed(marks)}")
        if texts:
            reporter.note(f"text is not {verb}: {listed(texts)}")
        names += numbers
    return list(dict.fromkeys(names))


def _is_flag_or_id(name: str, field: Field) -> bool:
    return field.dtype.kind == "b" or (field.dtype.kind in "iu" and _ID_NAME.fullmatch(name) is not None)


def with_partners(names: Collection[str], fields: Mapping[str, Field]) -> dict[str, str]:
    """The names and all their partners, each with the field whose units it shares: `memory` for `next_memory`."""
    bases = {name: group[0] for group in partner_groups(fields) if not {*group}.isdisjoint(names) for name in group}
    return {name: bases[name] for name in fields if name in bases}


def known_rows(name: str, block: Block, fields: Mapping[str, Field]) -> Array:
    """(N,) flags for the rows where this field holds no placeholder."""
    return block["next_known"] if has_placeholders(name, fields) else np.ones(len(block[name]), bool)


def shows_absence(field: Field) -> bool:
    """Whether a filler reads as the empty text, and so can't pass for a value."""
    return field.labels is not None and field.labels[:1] == ("",)


def outside_table(codes: Array, labels: int) -> Array:
    """Flags for the codes that a table of this many labels lacks."""
    return np.asarray((codes < 0) | (codes >= labels))


def known_stats(buffer: Buffer, name: str, reporter: Reporter) -> FieldStats:
    """A field's statistics, without its placeholders and fillers, in its `measured_shape`."""
    fillers, placeholders = EditFillers(buffer.fields), ["next_known"] * has_placeholders(name, buffer.fields)
    moments = Moments(Field(buffer.fields[name].dtype, shape := measured_shape(name, buffer.fields)))
    for block in scan(buffer, [name, *placeholders, *fillers.inputs(name)], reporter):
        # Moments leaves out NaN.
        rows = block[name] if (real := fillers.real(name, block)) is None else np.where(real, block[name], np.nan)
        rows = rows[block["next_known"]] if placeholders else rows
        if name in fillers.lengths:
            rows = np.moveaxis(rows, block[fillers.lengths[name]].ndim, 1).reshape(-1, *shape)
        moments.add(rows)
    return moments.result()


def measured_shape(name: str, fields: Mapping[str, Field]) -> tuple[int, ...]:
    """That of a row, but with 1 along a ragged axis: an entity is measured alike wherever it stands in its list."""
    lengths = ragged_fields(fields).get(name)
    return fields[name].shape if lengths is None else resized(fields[name].shape, len(fields[lengths].shape), 1)


def count_placeholders(buffer: Buffer, reporter: Reporter) -> int:
    """How many rows have an unknown next observation."""
    if "next_known" not in buffer.fields:
        return 0
    return sum(int(np.count_nonzero(~block["next_known"])) for block in scan(buffer, ["next_known"], reporter))


def warn_of_unknowns(
    buffer: Buffer, expression: Expression, reporter: Reporter, *, placeholders: bool = True, fragments: bool = True
) -> None:
    """Warn if an expression takes fillers for zeros, `placeholders` for next states, or `fragments` for episodes."""
    _warn_of_fillers(buffer, expression, reporter)
    if fragments:
        warn_of_fragments(buffer, expression, reporter)
    roots = {root_of(name) for name in expression.reads if placeholders}
    if "next_observations" in roots and "next_known" not in roots and (rows := count_placeholders(buffer, reporter)):
        reporter.warn(
            f"`{expression.text}` reads next observations, which are placeholders in {counted(rows, 'row')} of "
            f"{buffer.path}; use next_known in it to say what holds there"
        )


def _warn_of_fillers(buffer: Buffer, expression: Expression, reporter: Reporter) -> None:
    """An absent flag is commonly meant as false, and a condition that a filler fails is false as it is for NaN."""
    for name in expression.reads:
        flag = known_flag(name, buffer.fields) if name in buffer.fields else None
        if flag is None or flag in expression.reads or buffer.fields[name].dtype.kind == "b":
            continue
        if shows_absence(buffer.fields[name]):
            continue
        rows = 0
        for block in scan(buffer, [flag, *(one for one in expression.reads if one in buffer.fields)], reporter):
            fillers = rows_with(is_filler(block[name], block[flag])) & rows_with(block[name] == 0)
            # An earlier assignment may have made or changed one of its inputs, or it may need other rows.
            with suppress(ExpressionError):
                fillers &= Expression.condition(expression.text, buffer.fields).evaluate(block)
            rows += int(np.count_nonzero(fillers))
        if rows:
            reporter.warn(
                f"`{expression.text}` reads {name} as 0 in {counted(rows, 'row')} of {buffer.path} where it is absent; "
                f"use {flag} in it to say what holds there"
            )


def check_priorities(priorities: Array, first_row: int, way_out: str) -> None:
    """Refuse a block of an output's priorities if one is invalid."""
    if len(wrong := np.flatnonzero(invalid_priorities(priorities))):
        raise InputError(
            f"priorities would be {priorities[wrong[0]]:g} in row {first_row + wrong[0]}, "
            f"but must be finite and not negative; {way_out}"
        )
