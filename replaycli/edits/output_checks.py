"""Counts what is likely a mistake in the fields that `set` or `apply` has made, and words the warnings."""

from collections.abc import Collection, Mapping

import numpy as np

from replaycli.edits.fields import shows_absence
from replaycli.edits.plan import Counts
from replaycli.edits.wholes import unmade_rows
from replaycli.episodes.succession import episode_starts
from replaycli.padding import is_real, marks_of, out_of_range, ragged_fields
from replaycli.parts import PARTS, parts_in
from replaycli.reporting import Reporter, counted
from replaycli.schema import END_FLAGS, Array, Block, Field, known_flag, rows_with
from replaycli.store.fillers import is_filler

WARNINGS = {
    "cast_overflow": (
        "the cast for {name} can't hold {values}, and gives its limit for each, or 0 for NaN; "
        "cast to a wider type, or use clip(...) or where(...) inside it"
    ),
    "non_finite": "{name} is NaN or infinite in {rows} of the result",
    "early_end": (
        "{name} is true in {rows} in the middle of an episode, whose ids and steps stay as they were; "
        "replaycli repair --mend inner_flags numbers the episodes anew"
    ),
    "filler": "{name} is absent in {rows}, whose filler of 0 now passes for a value",
    "unmade": (
        "{parts} no longer makes {name} in {rows}; assign to {parts} alone, which {name} then follows, "
        "or add --drop {parts}"
    ),
    "lengths": "the lengths of {name} are negative or beyond its width in {rows}; set them too",
    "padding": "{name} is not zero in the padding of {rows}; its lengths still say which values are real",
}


class OutputChecks:
    """For consecutive blocks with these fields, of which some are `made`. Those in `filled` keep their fillers."""

    def __init__(self, fields: Mapping[str, Field], made: Collection[str], filled: Collection[str]) -> None:
        self._fields, self._made = fields, made
        filled = [name for name in filled if not shows_absence(fields[name])]
        self._flags = {name: flag for name in filled if (flag := known_flag(name, fields))}
        self._wholes = {whole: parts for whole, parts in parts_in(fields).items() if {whole, parts} & {*made}}
        self._ragged = {name: lengths for name, lengths in ragged_fields(fields).items() if {name, lengths} & {*made}}
        marked = [one for name in (*self._wholes.values(), *self._ragged) for one in (name, *marks_of(name, fields))]
        self.inputs = [*made, *filled, *self._flags.values(), *self._wholes, *marked]
        self._open_ends = dict.fromkeys(END_FLAGS, np.empty(0, np.int64))

    def count(self, output: Block, ids: Array, counts: Counts) -> None:
        for name in self._made:
            if output[name].dtype.kind == "f":
                counts["non_finite", name] += _rows_with_any(~np.isfinite(output[name]))
            if name in END_FLAGS:
                counts["early_end", name] += inner_flags(output[name], ids)
                counts["early_end", name] += _rows_with_any(self._open_ends[name] == ids[0])
                self._open_ends[name] = ids[-1:][output[name][-1:]]
        for name, flag in self._flags.items():
            counts["filler", name] += _rows_with_any(is_filler(output[name] != 0, output[flag]))
        for name in self._wholes:
            counts["unmade", name] += _rows_with_any(unmade_rows(name, output, self._fields))
        for name, lengths in self._ragged.items():
            counts["lengths", name] += _rows_with_any(out_of_range(output[name], output[lengths]))
            counts["padding", name] += _rows_with_any((output[name] != 0) & ~is_real(output[name], output[lengths]))


def report_counts(counts: Counts, reporter: Reporter) -> None:
    """Give those of the `WARNINGS` that were counted."""
    for (what, name), count in sorted(counts.items()):
        if count and (template := WARNINGS.get(what)):
            amounts = {"rows": counted(count, "row"), "values": counted(count, "value")}
            reporter.warn(template.format(name=name, parts=PARTS.get(name), **amounts))


def inner_flags(flags: Array, ids: Array) -> int:
    """How many of some rows have the flag, though their episode goes on among them."""
    return _rows_with_any(flags[:-1] & ~episode_starts(ids)[1:])


def _rows_with_any(flags: Array) -> int:
    return int(np.count_nonzero(rows_with(flags)))
