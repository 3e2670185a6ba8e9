"""Makes a column's marks visible in the output: a fact for each, and a flag where a filler looks like a value."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import numpy as np

from replaycli.schema import STANDARD_NAMES, known_name, members
from replaycli.sources.columns import Column, Mapped, Marked, slices
from replaycli.sources.facts import Fact, fact

FILLERS = {"f": "NaN", "b": "false"}


def shown_marks(
    columns: Mapping[str, tuple[str, Column]], taken: Collection[str], facts: list[Fact], *, are_fields: bool = True
) -> dict[str, Column]:
    """The flags to store beside `columns`, which has the source's label and the column under each output name."""
    flags: dict[str, Column] = {}
    for name, (label, column) in columns.items():
        if not isinstance(column, Marked):
            continue
        fields = [name] if are_fields else []
        if column.rounded:
            facts.append(fact("rounded", column=label, fields=fields))
        if column.absent is None or not (count := sum(int(rows.sum()) for _, rows in slices(column.absent))):
            continue
        flag = None if column.dtype.kind == "f" else _flag_name(name, [*taken, *flags])
        if flag:
            flags[flag] = Mapped(column.absent, np.logical_not)
        filler = FILLERS.get(column.dtype.kind, "0")
        facts.append(fact("absent", column=label, count=count, filler=filler, fields=fields, known=flag))
    return flags


def _flag_name(name: str, taken: Collection[str]) -> str:
    flag = known_name(name)
    while flag in STANDARD_NAMES or members(flag, taken):
        flag += "_"
    return flag
