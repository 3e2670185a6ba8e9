"""Finds a log's episode ids under a name such as `session_id`, or the `seed` that tells reused ones apart.

Items and rooms have ids too. So a column counts only if, within its groups, the steps go on where they otherwise don't.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from replaycli.schema import Array
from replaycli.sources import names
from replaycli.sources.detection import priors
from replaycli.sources.detection.evidence import fingerprints, sample
from replaycli.sources.steps import is_set
from replaycli.sources.tables.joins import with_joins
from replaycli.sources.tables.table import Slot, Table
from replaycli.sources.targets import as_term

# Thousands of units may take turns, and each must come up a few times.
MOST_ROWS, MOST_VALUES = 1 << 17, 1 << 21
# The share of the faults that a column may leave, and of the links that it may cost.
SLACK = 0.1


class Links(NamedTuple):
    """How many rows are followed, within their group, by their next step, and by something else."""

    kept: int
    broken: int


def id_columns(table: Table, roles: Mapping[str, str]) -> list[Slot]:
    """The columns without a role whose names suggest ids."""
    free = (slot for label, slot in table.slots.items() if label not in roles and slot.is_scalar and not slot.after)
    return [slot for slot in free if names.ID_WORDS.search(names.spaced(slot.label)) and not slot.is_time]


def joined_label(key: Slot | None, other: Slot) -> str:
    """How --map spells the ids that a further column divides."""
    return f"{key.label if key.is_joined else as_term(key.label)}+{as_term(other.label)}" if key else other.label


def with_hidden_ids(table: Table, roles: Mapping[str, str], key: Slot | None) -> Table:
    """The table with better ids than its `key` among its known roles, if it has any. `roles` are by label."""
    if not (candidates := [slot for slot in id_columns(table, roles) if not len(slot.absent_rows(nan=True))]):
        return table
    rows = _Rows(table, roles)
    plain = rows.groups(key)
    before = rows.links(plain, may_sort=key is not None)
    found = {slot.label: rows.links(rows.groups(slot, plain), may_sort=True) for slot in candidates}
    label = max(found, key=lambda label: found[label].kept - found[label].broken)
    after = found[label]
    # Next states show the ends by themselves, so beside them only rows that stood apart gain.
    least = before.kept * (1 + SLACK) if rows.have_next_states else before.kept * (1 - SLACK)
    if not (before.broken and after.broken <= SLACK * before.broken and after.kept > max(least, rows.count / 2)):
        return table
    label = joined_label(key, table.slots[label])
    table = with_joins(table, {label: names.EPISODE_LABELS}, usual=False, further=False, complete=True)
    return replace(
        table, known_roles={**table.known_roles, label: (names.EPISODE_LABELS, "its rows follow each other")}
    )


class _Rows:
    """What a table's first rows show of their order: by next states, or else by a counter or a clock, and by flags."""

    def __init__(self, table: Table, roles: Mapping[str, str]) -> None:
        slots = {role: slot for label, role in roles.items() if (slot := table.slot(label)) and slot.parts}
        now, after = slots.get("observations"), slots.get("next_observations")
        self.count = min(table.rows, MOST_ROWS)
        self._states = None
        if now and after and now.shapes == after.shapes:
            self.count = min(self.count, max(MOST_VALUES // now.width, priors.FEW_ROWS))
            self._states = fingerprints(sample(now, self.count), sample(after, self.count))
        self.have_next_states = self._states is not None
        self._pieces = np.searchsorted(table.bounds, np.arange(self.count), "right")
        self._ends = np.zeros(self.count, bool)
        for role in ("terminals", names.DONES, "timeouts", names.EPISODE_ENDS):
            if role in slots and slots[role].is_number:
                self._ends |= is_set(slots[role].keys(0, self.count))
        clock = slots.get(names.STEP) or next(_clocks(table, roles), None)
        self._clock = clock.keys(0, self.count).astype(np.float64) if clock and clock.is_number else None
        self._counts = clock is not None and not clock.is_time and names.stem(clock.label) not in names.TIME_STEMS

    def groups(self, ids: Slot | None, within: Array | None = None) -> Array:
        """A number for each row, by its id within its piece or its group."""
        within = self._pieces if within is None else within
        if ids is None:
            return within
        own = np.unique(ids.keys(0, self.count), return_inverse=True)[1].reshape(-1)
        return np.asarray(np.unique(within * self.count + own, return_inverse=True)[1])

    def links(self, groups: Array, *, may_sort: bool) -> Links:
        """With each group's rows as they stand, or if that is better, by the clock."""
        orders = [np.argsort(groups, kind="stable")]
        orders += [np.lexsort((self._clock, groups))] if may_sort and self._clock is not None and self._counts else []
        return max(self._links_in(order, groups) for order in orders)

    def _links_in(self, order: Array, groups: Array) -> Links:
        rows, following = order[:-1], order[1:]
        is_inner = groups[rows] == groups[following]
        is_tried = is_inner & ~self._ends[rows]
        if self._states is not None:
            goes_on = self._states[1][rows] == self._states[0][following]
        elif self._clock is not None:
            rises = self._clock[following] - self._clock[rows]
            usual = np.median(rises[is_tried & (rises > 0)]) if (is_tried & (rises > 0)).any() else 0
            goes_on = (rises > 0) & ((rises <= 1.5 * usual) | (not self._counts))
        else:
            return Links(0, 0)
        return Links(int((is_tried & goes_on).sum()), int((is_tried & ~goes_on).sum()))


def _clocks(table: Table, roles: Mapping[str, str]) -> Iterator[Slot]:
    free = [slot for label, slot in table.slots.items() if label not in roles and slot.is_number and not slot.after]
    return (slot for stem in names.ORDER_STEMS for slot in free if names.stem(slot.label) == stem)
