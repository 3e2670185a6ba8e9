"""Which fields `--field` means, for edits that do arithmetic on them."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping

import numpy as np

from replaycli.errors import UsageError
from replaycli.reporting import Reporter, listed
from replaycli.schema import Array, Block, Field, known_name, next_partners, root_of
from replaycli.store.buffer import Buffer, field_names

_LABEL = re.compile(r"episode_steps|serial|(.*[_/])?ids?")


def measurements(buffer: Buffer, wanted: list[str], done: str, reporter: Reporter) -> list[str]:
    """The wanted fields, or else the observations. Flags and ids are refused, or passed over within a group."""
    names: list[str] = []
    for one in wanted or ["observations"]:
        found = field_names(buffer, [one])
        labels = [name for name in found if _is_label(name, buffer.fields[name])]
        if labels == found:
            raise UsageError(
                f"{listed(labels)} can't be {done}, since it holds flags or ids; pick other fields with --field, "
                "or rewrite it with replaycli set"
            )
        if labels:
            reporter.note(f"flags and ids are not {done}: {listed(labels)}")
        names += [name for name in found if name not in labels]
    return list(dict.fromkeys(names))


def _is_label(name: str, field: Field) -> bool:
    return field.dtype.kind == "b" or (field.dtype.kind in "iu" and _LABEL.fullmatch(name) is not None)


# JOINED: The fields that an edit must treat along with another: its `next_` partner, and the flag for where it is known

FLAG = Field(np.dtype(bool))


def leaders(fields: Mapping[str, Field]) -> dict[str, str]:
    """For each field, the one whose units it shares: `memory` for `next_memory`, and for most their own name."""
    earlier = {after: now for now, after in next_partners(fields).items()}

    def leader(name: str) -> str:
        return leader(earlier[name]) if name in earlier else name

    return {name: leader(name) for name in fields}


def with_partners(names: Collection[str], fields: Mapping[str, Field]) -> dict[str, str]:
    """The names and all their partners, before or after the step, each with its leader."""
    leading = leaders(fields)
    wanted = {leading[name] for name in names}
    return {name: leader for name, leader in leading.items() if leader in wanted}


def known_flag(name: str, fields: Mapping[str, Field]) -> str | None:
    """The flag that is false where this field holds a placeholder or a filler, if it has one."""
    flag = "next_known" if root_of(name) == "next_observations" else known_name(name)
    return flag if fields.get(flag) == FLAG else None


def known_rows(name: str, block: Block, fields: Mapping[str, Field]) -> Array:
    """The rows where this field holds no placeholder or filler."""
    values, flag = block[name], known_flag(name, fields)
    if flag is None:
        return np.ones(len(values), bool)
    return block[flag] if flag == "next_known" else ~filler_rows(values, block[flag])


def filler_rows(values: Array, flag: Array) -> Array:
    """A user's own `goal_known` can be false beside real goals, so a filler must look like one too."""
    absent = np.isnan(values) if values.dtype.kind == "f" else values == 0
    return np.asarray(~flag & absent.all(axis=tuple(range(1, values.ndim))))
