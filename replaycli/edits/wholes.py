"""Keeps rewards, costs and flags in step with their parts when an edit changes one of the two."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from replaycli.parts import ALL_PARTS, are_sums, parts_in, whole_in, whole_of
from replaycli.reporting import Reporter
from replaycli.schema import END_FLAGS, Array, Block, Field, known_flag, rows_with
from replaycli.store.fillers import is_filler


def following_wholes(
    changed: Collection[str], fields: Mapping[str, Field], verb: str, reporter: Reporter
) -> dict[str, Field]:
    """The wholes to make anew from parts that change, with their types. One that changes itself gets a warning."""
    found = {}
    for whole, parts in parts_in(fields).items():
        if whole in changed:
            reporter.warn(
                f"{whole} is {verb} by itself, so {parts} no longer makes it; with --field {parts} alone, it follows"
            )
        elif parts in changed:
            reporter.note(f"{whole} is made anew from {parts}")
            found[whole] = whole_field(whole, fields)
    return found


def whole_field(whole: str, fields: Mapping[str, Field]) -> Field:
    """The type of a whole that is made from its parts. Floats and flags keep theirs."""
    own = fields[whole]
    if whole in END_FLAGS or own.dtype.kind == "f":
        return own
    return replace(own, dtype=whole_of(whole, fields[ALL_PARTS[whole]].empty(0)).dtype)


def remade_whole(whole: str, block: Block, fields: Mapping[str, Field], rows: Array | bool = True) -> Array:
    """The whole as the block's parts make it in these `rows`. Elsewhere, and where they are absent, it stays."""
    with np.errstate(over="ignore"):
        made = np.where(_has_parts(whole, block, fields) & rows, whole_in(whole, block), block[whole])
        return made.astype(fields[whole].dtype, copy=False)


def unmade_rows(whole: str, block: Block, fields: Mapping[str, Field]) -> Array:
    """(N,) flags for the rows whose parts don't make their whole, beyond rounding. What is not finite passes."""
    parts, stored = block[ALL_PARTS[whole]], block[whole]
    unlike = ~are_sums(stored, whole_in(whole, block), parts)
    return np.asarray(unlike & _has_parts(whole, block, fields) if unlike.any() else unlike)


def _has_parts(whole: str, block: Block, fields: Mapping[str, Field]) -> Array:
    """(N,) flags, which are false where a merge has filled the parts in."""
    parts, flag = block[ALL_PARTS[whole]], known_flag(ALL_PARTS[whole], fields)
    found = rows_with(parts == parts)
    return found if flag is None else found & rows_with(~is_filler(parts, block[flag]))
