"""Which fields `--field` means, for edits that do arithmetic on them."""

from __future__ import annotations

import re

from replaycli.errors import UsageError
from replaycli.reporting import Reporter, listed
from replaycli.schema import Field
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
