"""What edits need to know of fields: which take arithmetic, which go together, and where their values are known."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping

import numpy as np

from replaycli.errors import InputError, UsageError
from replaycli.reporting import Reporter, listed
from replaycli.schema import Array, Block, Field, invalid_priorities, known_flag, next_partners
from replaycli.store.buffer import Buffer, field_names

_ID_NAME = re.compile(r"episode_steps|serial|(.*[_/])?ids?")


def chosen_fields(buffer: Buffer, wanted: list[str], verb: str, reporter: Reporter) -> list[str]:
    """The fields that `--field` names, or else the observations. `verb` is for messages, as in "noised".

    Flags and ids are refused, or passed over within a group.
    """
    names: list[str] = []
    for one in wanted or ["observations"]:
        found = field_names(buffer, [one])
        labels = [name for name in found if _is_flag_or_id(name, buffer.fields[name])]
        if labels == found:
            raise UsageError(
                f"{listed(labels)} can't be {verb}, since it holds flags or ids; pick other fields with --field, "
                "or rewrite it with replaycli set"
            )
        if labels:
            reporter.note(f"flags and ids are not {verb}: {listed(labels)}")
        names += [name for name in found if name not in labels]
    return list(dict.fromkeys(names))


def _is_flag_or_id(name: str, field: Field) -> bool:
    return field.dtype.kind == "b" or (field.dtype.kind in "iu" and _ID_NAME.fullmatch(name) is not None)


def base_names(fields: Mapping[str, Field]) -> dict[str, str]:
    """For each field, the one whose units it shares: `memory` for `next_memory`, and for most their own name."""
    earlier = {after: now for now, after in next_partners(fields).items()}

    def base(name: str) -> str:
        return base(earlier[name]) if name in earlier else name

    return {name: base(name) for name in fields}


def with_partners(names: Collection[str], fields: Mapping[str, Field]) -> dict[str, str]:
    """The names and all their partners, before or after the step, each with its entry in `base_names`."""
    bases = base_names(fields)
    wanted = {bases[name] for name in names}
    return {name: base for name, base in bases.items() if base in wanted}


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


def check_priorities(priorities: Array, first_row: int, way_out: str) -> None:
    """Refuse a block of an output's priorities if one is invalid."""
    if len(wrong := np.flatnonzero(invalid_priorities(priorities))):
        raise InputError(
            f"priorities would be {priorities[wrong[0]]:g} in row {first_row + wrong[0]}, "
            f"but must be finite and not negative; {way_out}"
        )
