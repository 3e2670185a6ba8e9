"""What a column of zeros and ones says about where episodes end."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from replaycli.schema import Array
from replaycli.sources.columns import rows_where, slices
from replaycli.sources.evidence import Parts, chain, find_breaks, sample
from replaycli.sources.tables.table import Pieces, Slot, Table

# A flag that is set in more rows than this says little by its rarity alone.
RARE = 0.3
LOWEST_DISCOUNT = 0.8


@dataclass(frozen=True)
class Flag:
    """A column with two values at most, and which of them seems to end an episode."""

    slot: Slot
    is_mask: bool
    """Whether 0 ends an episode, rather than 1."""
    marked: Array
    """The rows that hold the value that ends one."""
    marks_breaks: bool
    """Whether the chain of states bears that out."""
    plausible: bool
    reason: str

    @property
    def constant(self) -> bool:
        return not len(self.marked)

    @property
    def is_bool(self) -> bool:
        return self.slot.column.dtype.kind == "b"


def levels_of(slot: Slot) -> set[float] | None:
    """The values of a slot that could be a flag: 0 and 1, or 0 and a discount. None for any other slot."""
    if not slot.is_scalar or slot.missing is not None:
        return None
    levels: set[float] = set()
    for _, rows in slices(slot.column):
        low, high = float(rows.min()), float(rows.max())
        levels |= {low, high}
        if len(levels - {0}) > 1 or not ((rows == low) | (rows == high)).all():
            return None
    return levels if all(level == 0 or LOWEST_DISCOUNT <= level <= 1 for level in levels) else None


def stream_ends(table: Table, now: Parts, after: Parts | None) -> Array | None:
    """The rows that the following row is seen not to continue. None where the data can't show that."""
    piece_ends = table.bounds[1:] - 1 if table.pieces is Pieces.EPISODES else np.empty(0, np.int64)
    if after is None:
        return piece_ends if len(piece_ends) else None
    if not chain(sample(now), sample(after)).beats_chance:
        return None
    return np.union1d(find_breaks(now, after), piece_ends)


def judge_flag(slot: Slot, table: Table, ends: Array | None) -> Flag | None:
    """Read a slot as a flag, given `stream_ends`. None if its values rule that out."""
    levels = levels_of(slot)
    if levels is None:
        return None
    if len(levels) == 1:
        is_mask = 0 not in levels
        # All true would as well fit one-step episodes, unless the states chain.
        plausible = not is_mask or ends is not None or slot.column.dtype.kind != "b"
        reason = f"always {max(levels):g}, so {'a mask with ' if is_mask else ''}no terminal"
        return Flag(slot, is_mask, np.empty(0, np.int64), False, plausible, reason)
    nonzero = sum(int(np.count_nonzero(rows)) for _, rows in slices(slot.column))
    is_mask = max(levels) < 1 or 2 * nonzero > table.rows
    senses = [is_mask] if min(nonzero, table.rows - nonzero) <= RARE * table.rows else [is_mask, not is_mask]
    flags = [_in_sense(slot, table, ends, sense) for sense in senses]
    return max(flags, key=lambda flag: flag.marks_breaks)


def _in_sense(slot: Slot, table: Table, ends: Array | None, is_mask: bool) -> Flag:
    marked = rows_where(slot.column, lambda rows: (rows == 0) == is_mask)
    value, rare = int(not is_mask), len(marked) <= RARE * table.rows
    if ends is None:
        return Flag(slot, is_mask, marked, False, rare, f"{value} in only {len(marked):,} of {table.rows:,} rows")
    at_breaks = int((np.isin(marked, ends) | np.isin(marked + 1, table.bounds)).sum())
    reason = f"{value} in {len(marked):,} {'row' if len(marked) == 1 else 'rows'}, "
    if at_breaks >= 0.9 * len(marked) or (rare and at_breaks >= 0.5 * len(marked)):
        where = "each" if at_breaks == len(marked) else f"{at_breaks:,} of them"
        return Flag(slot, is_mask, marked, True, True, reason + f"{where} where the states break off")
    # Lost lives end an episode without a reset, and a vector environment's autoreset hides every break.
    explains_breaks = bool(np.isin(ends, marked).mean() >= 0.8) if len(ends) else True
    return Flag(slot, is_mask, marked, False, rare and explains_breaks, reason + "though the states go on there")
