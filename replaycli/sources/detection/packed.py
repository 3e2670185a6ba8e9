"""Proposes where to cut an array that holds each row's values side by side."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from replaycli.schema import Array
from replaycli.sources.arranging import packed_column, range_label
from replaycli.sources.columns import head
from replaycli.sources.detection import priors
from replaycli.sources.detection.candidates import Reading
from replaycli.sources.tables.table import PACKED

SAMPLE_ROWS = 2000
# A longer row of single numbers has its vectors spread out.
MOST_SINGLE_NUMBERS = 7
MOST_AFTER_THE_ACTION = 4


def cuts(reading: Reading) -> list[Reading]:
    """The states are where columns chain, and the action starts at the first other column, with any width."""
    table = reading.arranged()
    if (PACKED not in table.slots and len(table.slots) <= MOST_SINGLE_NUMBERS) or (
        column := packed_column(table)
    ) is None:
        return [reading]
    values, width, found = head(column, SAMPLE_ROWS), column.shape[1], []
    changes = values[:-1] != values[1:]
    for size, shift in _chained_ranges(values, changes):
        # A goal changes only between episodes, or seldom and to many places.
        linked = (values[:-1, shift : shift + size] == values[1:, :size]).all(axis=1)
        levels = (np.diff(np.sort(values, axis=0), axis=0) != 0).sum(axis=0) + 1
        is_goal = (levels > 2) & ~changes[linked].any(axis=0) & (linked.mean() > 0.5)
        is_seldom = (levels > priors.FEW_ROWS) & (changes.mean(axis=0) < 1 - priors.MOST)
        others = [n for n in range(size, width) if not shift <= n < shift + size and not is_goal[n]]
        # An action may be as sticky, but is then followed by less than an action and a reward that keep changing.
        if sum(changes[:, n].mean() > 0.5 for n in others) > 1:
            others = [n for n in others if not is_seldom[n]]
        for count in range(max(len(others) - MOST_AFTER_THE_ACTION, 1), len(others)):
            if others[count - 1] - others[0] == count - 1:
                action, singles = (others[0], others[0] + count), [(n, n + 1) for n in others[count:]]
                found.append([(0, size), (shift, shift + size), action, *singles])
    if not found:
        # These are only for a refusal to offer.
        reading = replace(reading, supported=False)
        found = [[(0, size), *((n, n + 1) for n in range(size, width))] for size in (width - 1, width - 2) if size > 0]
    return [reading.having(columns=tuple((range_label(*span), "") for span in spans)) for spans in sorted(found)]


def _chained_ranges(values: Array, changes: Array) -> list[tuple[int, int]]:
    """(size, shift): the first `size` columns of each row are those from `shift` on in the row before."""
    width = values.shape[1]
    moving = np.flatnonzero(
        changes[:, : width // 2].sum(axis=0) >= max(priors.FEW_ROWS / 2, (1 - priors.MOST) * len(changes))
    )
    if not len(moving):
        return []
    first, found = int(moving[0]), []
    follows = (values[:-1, first:] == values[1:, [first]])[changes[:, first]].mean(axis=0) > 0.5
    for shift in np.flatnonzero(follows).tolist():
        if (room := min(shift, width - shift)) > first:
            same = values[:-1, shift : shift + room] == values[1:, :room]
            size = int(np.append(same[same[:, first] & changes[:, first]].mean(axis=0) > priors.MOST, False).argmin())
            # An action that never changes seems to chain with a flag that is never set.
            found += [(n, shift) for n in (size, size - 1) if n > first and (n == size or not changes[:, n].any())]
    return found
