"""Tables from whole columns: a mapping or tuple of arrays or lists with one value a row."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from replaycli.errors import InputError
from replaycli.reporting import counted
from replaycli.schema import Array
from replaycli.sources.columns import spliced
from replaycli.sources.facts import Fact, fact
from replaycli.sources.names import DONES, FINAL_STATE_STEMS, INDEX_WORDS, bare_name, roles_of, stem
from replaycli.sources.tables.buffer_object import Container
from replaycli.sources.tables.stacking import series_slot
from replaycli.sources.tables.table import Slot, Table, bounds_of
from replaycli.sources.values import KeyPath, children, is_array, length_of, plain

PER_ROW_ROLES = ("observations", "next_observations", "actions", "rewards", "costs", "terminals", DONES, "timeouts")
NOT_COLUMNS = ("metadata", "observationspace", "actionspace", "obsshape", "config", "args", "options")


class Columns:
    """The members of a value that have a length, with the roles that their names suggest and the number of `rows`.

    `wanted` are keys that the user has named as columns.
    """

    def __init__(self, node: Any, wanted: Collection[str] = ()) -> None:
        self.named = isinstance(node, Mapping)
        members = children(node).items()
        self.members = {key: _unwrapped(plain(value)) for key, value in members if bare_name(key) not in NOT_COLUMNS}
        self.sizes = {key: size for key, value in self.members.items() if (size := length_of(value))}
        self.roles = {role: keys[0] for role, keys in roles_of(self.sizes).items()}
        self.rows = self._row_count([self.sizes[key] for key in wanted if key in self.sizes])

    def _row_count(self, wanted: list[int]) -> int:
        if wanted or "actions" in self.roles:
            # A flag or a return may have one value for each episode.
            return min(size for size in wanted or [self.sizes[self.roles["actions"]]] if 2 * size >= max(wanted or [0]))
        if not self.sizes:
            return 0
        counts = Counter(self.sizes.values())
        usual = max(counts, key=lambda size: (counts[size] + counts[size + 1], size))
        return usual - 1 if counts[usual - 1] and counts[usual] == 1 else usual

    def divides_rows(self, key: str) -> bool:
        """Whether a member's name and values say that it gives the episodes."""
        name, size = stem(key), self.sizes[key]
        is_index = any(word in name for word in INDEX_WORDS) and (size > 1 or is_array(self.members[key]))
        if not (is_index or name in FINAL_STATE_STEMS) or (lengths := self.lengths_in(key)) is None:
            return False
        # Split points could be any numbers, so they need a column with a final value for each episode.
        has_finals = len(lengths) > 1 and self.rows + len(lengths) in self.sizes.values()
        return has_finals or (len(lengths) == size and (size > 1 or "len" in name))

    def lengths_in(self, key: str) -> Array | None:
        """The episodes' lengths, if a short member holds those, or starts, ends, split points or final states."""
        size, rows = self.sizes.get(key, self.rows), self.rows
        if size >= rows:
            return None
        if stem(key) in FINAL_STATE_STEMS:
            shapes = [
                getattr(self.members.get(one), "shape", ())[1:] for one in (key, self.roles.get("observations", ""))
            ]
            return np.full(size, rows // size) if shapes[0] and shapes[0] == shapes[1] and not rows % size else None
        slot = series_slot(key, self.members[key], [])
        if not slot.is_scalar or slot.column.dtype.kind not in "iu":
            return None
        numbers = slot.column[:].reshape(-1).astype(np.int64)
        if "len" in stem(key) or (np.diff(numbers) <= 0).any():
            return numbers if numbers.sum() == rows and (numbers >= 0).all() else None
        # Ends may name an episode's last row, or the one after it.
        cuts = numbers + 1 if "end" in stem(key) and numbers[-1] == rows - 1 else numbers
        return np.diff(np.unique([0, *cuts, rows])) if cuts[0] >= 0 and cuts[-1] <= rows else None


def table_of_columns(columns: Columns, where: KeyPath, lengths_key: str = "") -> Table:
    """A table of the members with one value a row. `lengths_key` is the one that divides the rows into episodes."""
    facts: list[Fact] = []
    rows, roles, lengths = columns.rows, columns.roles, columns.lengths_in(lengths_key)
    if not rows:
        raise InputError("the buffer is empty")
    bounds = bounds_of([rows] if lengths is None else lengths)
    episodes, slots = len(bounds) - 1, {}
    for key, size in columns.sizes.items():
        if size == rows:
            slots[key] = series_slot(key, columns.members[key], facts)
        elif size == rows + 1 or size == rows + episodes:
            # Each episode, or the whole recording, has one value more than steps.
            edges = bounds if size == rows + episodes else bounds[[0, -1]]
            spans = [(int(edges[piece]) + piece, int(edges[piece + 1]) + piece) for piece in range(len(edges) - 1)]
            slots[key] = series_slot(key, columns.members[key], facts).with_following(spans)
        elif lengths is not None and size == len(lengths) and roles.get("terminals", roles.get(DONES)) == key:
            slot = series_slot(key, columns.members[key], facts)
            slots[key] = replace(slot.with_view(lambda column: np.repeat(column[:], lengths, axis=0)), per_episode=True)
        elif roles.get("rewards") == key and 4 * size <= rows:
            facts.append(fact("returns", key=key, count=size, rows=rows))
        elif roles.get("next_observations") == key and 4 * size <= rows:
            facts.append(
                fact("only_newest", key=key, count=size, rows=rows, flag=roles.get("terminals", roles.get(DONES)))
            )
        elif any(roles.get(role) == key for role in PER_ROW_ROLES):
            raise InputError(f"the columns are ragged: {key} has {counted(size, 'row')}, where others have {rows:,}")
    description = f"{counted(len(slots), 'column')} of {counted(rows, 'row')}"
    table = Table(slots, bounds, description, columns.named, facts=tuple(facts))
    table = table.with_used(*((*where, key) for key in slots))
    if lengths is None:
        return table
    if stem(lengths_key) in FINAL_STATE_STEMS:
        now, finals = slots[roles["observations"]], columns.members[lengths_key]
        pieces = [((now.column, start + 1, stop), (finals, n, n + 1)) for n, (start, stop) in enumerate(table.spans)]
        slots[now.label] = replace(now, after=Slot(now.label, {"": spliced([one for two in pieces for one in two])}))
    table = replace(table, slots=slots, episodic=True).with_used((*where, lengths_key))
    return table.with_fact("divided", key=lengths_key, count=episodes)


def _unwrapped(column: Any) -> Any:
    """The values of a column that is a small ring object of its own, as in keras-rl and OpenAI's DDPG."""
    if not isinstance(column, Mapping) or "maxlen" not in column or "data" not in column:
        return column
    ring = Container((), children(column))
    data = ring.get("data")
    if not ring.has("start", "length") or not (size := length_of(data)):
        return data
    start, length = ring.integer("start", 0, size), ring.integer("length", 0, size)
    return np.roll(data[:], -start, axis=0)[:length] if is_array(data) else [*data[start:], *data[:start]][:length]
