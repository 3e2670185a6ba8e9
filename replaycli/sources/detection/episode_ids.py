"""Finds a log's episode ids under a name such as `session_id`, or the `seed` that tells reused ones apart.

Items and rooms have ids too. So a column counts only if, within its groups, the rows go on where they otherwise don't.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from replaycli.schema import Array
from replaycli.sources import names
from replaycli.sources.detection import priors
from replaycli.sources.detection.evidence import fingerprints, roughness, sample
from replaycli.sources.flag_values import is_set
from replaycli.sources.tables.joins import with_joins
from replaycli.sources.tables.table import Slot, Table
from replaycli.sources.targets import as_term

# Thousands of units may take turns, and each must come up a few times.
MOST_ROWS, MOST_VALUES = 1 << 17, 1 << 21
MOST_CANDIDATES = 8
# The share of the faults that a column may leave, and of the links that it may cost.
SLACK = 0.1


class Links(NamedTuple):
    """How many rows are followed, within their group, by their next step, and by something else."""

    kept: int
    broken: int


def id_columns(table: Table, roles: Mapping[str, str]) -> list[Slot]:
    """The columns without a role that could hold ids, those with such names first."""
    free = (slot for label, slot in table.slots.items() if label not in roles and slot.is_scalar and not slot.after)
    fitting = [
        slot
        for slot in free
        if (names.names_ids(slot.label) or slot.column.dtype.kind in "iu")
        and names.stem(slot.label) not in names.ORDER_STEMS
    ]
    return sorted(fitting, key=lambda slot: not names.names_ids(slot.label))[:MOST_CANDIDATES]


def joined_label(key: Slot | None, other: Slot) -> str:
    """How --map spells the ids that a further column divides."""
    return f"{key.label if key.is_joined else as_term(key.label)}+{as_term(other.label)}" if key else other.label


def divided(groups: Array, ids: Slot | None) -> Array:
    """A number for each of the first rows, by its group and its id."""
    if ids is None:
        return groups
    own = np.unique(ids.keys(0, len(groups)), return_inverse=True)[1].reshape(-1)
    return np.asarray(np.unique(groups * len(groups) + own, return_inverse=True)[1])


def first_groups(table: Table, key: Slot | None, rows: int) -> Array:
    """A number for each of the first rows, by its piece of the table and its key."""
    return divided(np.searchsorted(table.bounds, np.arange(rows), "right"), key)


def clocks(table: Table, roles: Mapping[str, str]) -> list[Slot]:
    """The columns without a role whose names suggest steps or times, likeliest first."""
    free = [slot for label, slot in table.slots.items() if label not in roles and slot.is_number]
    return [slot for stem in names.ORDER_STEMS for slot in free if names.stem(slot.label) == stem]


def with_hidden_ids(table: Table, roles: Mapping[str, str], key: Slot | None) -> Table:
    """The table with better ids than its `key` among its known roles, if it has any. `roles` are by label."""
    if not (candidates := id_columns(table, roles)):
        return table
    rows = _Rows(table, roles, key)
    found = rows.linking(candidates) or rows.smoothing(candidates)
    if found is None or len(found.absent_rows(nan=True)):
        return table
    if not names.names_ids(found.label):
        # Players take turns within one episode too.
        return table.with_fact("other_ids", column=found.label, map=None)
    label, role = joined_label(key, found), names.EPISODE_LABELS
    table = with_joins(table, {label: role}, usual=False, further=False, complete=True)
    return replace(table, known_roles={**table.known_roles, label: (role, "its rows follow each other")})


class _Rows:
    """What a table's first rows show of their order: by next states, a counter or a clock, or by how states change."""

    def __init__(self, table: Table, roles: Mapping[str, str], key: Slot | None) -> None:
        slots = {role: slot for label, role in roles.items() if (slot := table.slot(label)) and slot.parts}
        self._now, after = slots.get("observations"), slots.get("next_observations")
        most = max(MOST_VALUES // (self._now.width if self._now else 1), priors.FEW_ROWS)
        self._count, self._states = min(table.rows, MOST_ROWS, most), None
        if self._now and after and self._now.shapes == after.shapes:
            self._states = fingerprints(sample(self._now, self._count), sample(after, self._count))
        self._groups, self._has_key = first_groups(table, key, self._count), key is not None
        self._ends = np.zeros(self._count, bool)
        for role in ("terminals", names.DONES, "timeouts", names.EPISODE_ENDS):
            if role in slots and slots[role].is_number:
                self._ends |= is_set(slots[role].keys(0, self._count))
        clock = slots.get(names.STEP) or next((one for one in clocks(table, roles) if not one.after), None)
        self._clock = clock.keys(0, self._count).astype(np.float64) if clock and clock.is_number else None
        self._counts = clock is not None and not clock.is_time and names.stem(clock.label) not in names.TIME_STEMS

    def linking(self, candidates: list[Slot]) -> Slot | None:
        """The column that mends nearly all the links that are broken, and costs hardly any."""
        before = self._links(self._groups, may_sort=self._has_key, evenly=self._counts)
        if not before.broken:
            return None
        # Times rise within any groups, so unless a name speaks for them, they must do so evenly.
        found = [
            self._links(
                divided(self._groups, one), may_sort=True, evenly=self._counts or not names.names_runs(one.label)
            )
            for one in candidates
        ]
        # Where something else shows the ends, a column must link rows that stood apart, and not only cut.
        has_ends = self._states is not None or self._has_key or self._ends.any()
        least = max(before.kept * (1 + SLACK if has_ends else 1 - SLACK), self._count / 2)
        best = max(found, key=lambda links: links.kept - links.broken)
        return candidates[found.index(best)] if best.broken <= SLACK * before.broken and best.kept > least else None

    def smoothing(self, candidates: list[Slot]) -> Slot | None:
        """The column within which the states change far less. Not just any id: states may describe an item."""
        named = [slot for slot in candidates if names.names_runs(slot.label)]
        if not named or self._states is not None or self._now is None:
            return None
        states = sample(self._now, self._count)

        def roughness_in(groups: Array) -> float:
            rows, following = self._pairs(np.argsort(groups, kind="stable"), groups)
            return roughness(states, rows, following) if 2 * len(rows) > self._count > 2 * priors.FEW_ROWS else np.inf

        found = [roughness_in(divided(self._groups, slot)) for slot in named]
        return named[found.index(min(found))] if 2 * min(found) < roughness_in(self._groups) < np.inf else None

    def _links(self, groups: Array, *, may_sort: bool, evenly: bool) -> Links:
        """With each group's rows as they stand, or if that is better, by a counter."""
        orders = [np.argsort(groups, kind="stable")]
        orders += [np.lexsort((self._clock, groups))] if may_sort and self._clock is not None and self._counts else []
        found = [self._go_on(*self._pairs(order, groups), evenly=evenly) for order in orders]
        return max(Links(int(goes_on.sum()), int((~goes_on).sum())) for goes_on in found)

    def _pairs(self, order: Array, groups: Array) -> tuple[Array, Array]:
        """The rows that would be linked, and those that follow them."""
        rows, following = order[:-1], order[1:]
        is_tried = (groups[rows] == groups[following]) & ~self._ends[rows]
        return rows[is_tried], following[is_tried]

    def _go_on(self, rows: Array, following: Array, *, evenly: bool) -> Array:
        """A flag for each pair, or none if nothing can tell."""
        if self._states is not None:
            return np.asarray(self._states[1][rows] == self._states[0][following])
        if self._clock is None:
            return np.zeros(0, bool)
        goes_on = (rises := self._clock[following] - self._clock[rows]) > 0
        return np.asarray(goes_on & (rises <= 1.5 * np.median(rises[goes_on])) if evenly and goes_on.any() else goes_on)
