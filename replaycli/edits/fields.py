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
from replaycli.reporting import Reporter, counted, listed
from replaycli.schema import Array, Block, Field, invalid_priorities, known_flag, root_of
from replaycli.store.buffer import Buffer, field_names

_ID_NAME = re.compile(r"episode_steps|serial|(.*[_/])?ids?")


def chosen_fields(buffer: Buffer, wanted: list[str], verb: str, reporter: Reporter) -> list[str]:
    """The fields that `--field` names, or else the observations. `verb` is for messages, as in "noised".

    Flags, ids and text are refused, or passed over within a group.
    """
    names: list[str] = []
    for one in wanted or ["observations"]:
        found = field_names(buffer, [one])
        texts = [name for name in found if buffer.fields[name].labels is not None]
        marks = [name for name in found if name not in texts and _is_flag_or_id(name, buffer.fields[name])]
        if not (numbers := [name for name in found if name not in (*texts, *marks)]):
            held = " and ".join(["text"] * bool(texts) + ["flags or ids"] * bool(marks))
            raise UsageError(
                f"{listed(found)} can't be {verb}, since it holds {held}; pick other fields with --field, "
                "or rewrite it with replaycli set"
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
    """(N,) flags for the rows where this field holds no placeholder or filler."""
    values, flag = block[name], known_flag(name, fields)
    if flag is None:
        return np.ones(len(values), bool)
    return block[flag] if flag == "next_known" else ~filler_rows(values, block[flag])


def filler_rows(values: Array, flag: Array) -> Array:
    """(N,) flags for the rows where `flag` is false and all values are NaN or 0.

    A user's own `goal_known` can be false beside real goals, so the flag alone does not make a filler.
    """
    absent = np.isnan(values) if values.dtype.kind == "f" else values == 0
    return np.asarray(~flag & absent.all(axis=tuple(range(1, values.ndim))))


def shows_absence(field: Field) -> bool:
    """Whether a filler reads as the empty text, and so can't pass for a value."""
    return field.labels is not None and field.labels[:1] == ("",)


def outside_table(codes: Array, labels: int) -> Array:
    """Flags for the codes that a table of this many labels lacks."""
    return np.asarray((codes < 0) | (codes >= labels))


def known_stats(buffer: Buffer, name: str, reporter: Reporter) -> FieldStats:
    """A field's statistics, without its placeholders and fillers."""
    flag, moments = known_flag(name, buffer.fields), Moments(buffer.fields[name])
    for block in scan(buffer, [name] if flag is None else [name, flag], reporter):
        moments.add(block[name] if flag is None else block[name][known_rows(name, block, buffer.fields)])
    return moments.result()


def count_placeholders(buffer: Buffer, reporter: Reporter) -> int:
    """How many rows have an unknown next observation."""
    if "next_known" not in buffer.fields:
        return 0
    return sum(int(np.count_nonzero(~block["next_known"])) for block in scan(buffer, ["next_known"], reporter))


def warn_of_placeholders(buffer: Buffer, expression: Expression, reporter: Reporter) -> None:
    """Warn if an expression takes placeholders for next observations, or an integer's fillers for zeros."""
    _warn_of_fillers(buffer, expression, reporter)
    roots = {root_of(name) for name in expression.inputs}
    if "next_observations" in roots and "next_known" not in roots and (rows := count_placeholders(buffer, reporter)):
        reporter.warn(
            f"`{expression.text}` reads next observations, which are placeholders in {counted(rows, 'row')} of "
            f"{buffer.path}; use next_known in it to say what holds there"
        )


def _warn_of_fillers(buffer: Buffer, expression: Expression, reporter: Reporter) -> None:
    """An absent flag is commonly meant as false, and a condition that a filler fails is false as it is for NaN."""
    for name in expression.inputs:
        flag = known_flag(name, buffer.fields) if name in buffer.fields else None
        if flag is None or flag in ("next_known", *expression.inputs) or buffer.fields[name].dtype.kind not in "iu":
            continue
        if shows_absence(buffer.fields[name]):
            continue
        rows = 0
        for block in scan(buffer, [flag, *(one for one in expression.inputs if one in buffer.fields)], reporter):
            fillers = filler_rows(block[name], block[flag])
            # An earlier assignment may have made or changed one of its inputs.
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
